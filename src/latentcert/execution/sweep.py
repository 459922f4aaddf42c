"""What a sweep of budgets shows: oracle error against updates, where it crosses the gate, and each executor's reach."""

from collections.abc import Sequence
from statistics import median

from latentcert.checks.exhibits import Figure, Panel, Row, Table
from latentcert.execution.figures import WORD_SETS, budget_lines
from latentcert.method import Outcome, Summary

_AXES = ("protocol.executor", "protocol.executor_updates", "protocol.compiler_updates")
Curves = dict[str, dict[int, float]]
"""Set of words → updates → the median oracle NMSE."""


def summarise(outcomes: Sequence[Outcome]) -> Summary:
    """Cells count if they differ from the first primary one only in replicate, executor and budgets."""
    first = next(outcome for outcome in outcomes if outcome.result.primary)
    alike = [outcome for outcome in outcomes if _others(outcome) == _others(first)]
    summary, gate = Summary(), first.gates.oracle_nmse
    if len({(o.protocol.executor, o.protocol.executor_updates) for o in alike}) < 2:
        return summary
    panels: list[Panel] = []
    rows: list[Row] = []
    for executor in dict.fromkeys(outcome.protocol.executor for outcome in alike):
        cells = [outcome for outcome in alike if outcome.protocol.executor == executor]
        curves = _curves(cells)
        panels.append(budget_lines(f"{executor} executor", {WORD_SETS[w]: c for w, c in curves.items()}, gate))
        for updates in sorted({cell.protocol.executor_updates for cell in cells}):
            rows.append([executor, updates, *(curves.get(words, {}).get(updates) for words in WORD_SETS)])
        for words, curve in curves.items():
            summary.metrics |= {f"sweep.{executor}.{words}.{updates}": error for updates, error in curve.items()}
            if words != "fit":
                _crossing(summary, executor, words, curve, gate)
    caption = (
        "Medians over replicates, on held-out entities. An entity-blind predictor scores 1 at best. "
        "An executor that is accurate on the fitting words alone has learned those words, not their primitives."
    )
    columns = ["executor", "updates", *WORD_SETS.values()]
    summary.exhibits = [
        Figure(name="budgets", title="Oracle error against budget", caption=caption, panels=panels),
        Table(name="budget-medians", title="The same medians, as numbers", columns=columns, rows=rows),
    ]
    return summary


def _others(outcome: Outcome) -> dict[str, object]:
    return {key: value for key, value in outcome.condition.items() if key not in _AXES}


def _curves(cells: Sequence[Outcome]) -> Curves:
    """A budget at which some replicate stayed sealed is left out, or its median would describe the luckier ones."""
    curves: Curves = {}
    for updates in sorted({cell.protocol.executor_updates for cell in cells}):
        repeats = {c.replicate: c.result.metrics for c in cells if c.protocol.executor_updates == updates}.values()
        for words in WORD_SETS:
            if all(f"oracle.nmse.{words}" in metrics for metrics in repeats):
                curves.setdefault(words, {})[updates] = median(metrics[f"oracle.nmse.{words}"] for metrics in repeats)
    return curves


def _crossing(summary: Summary, executor: str, words: str, curve: dict[int, float], gate: float) -> None:
    """The least budget from which every larger one is under the gate, and the budget before it."""
    before = max((updates for updates, error in curve.items() if error >= gate), default=None)
    after = min((updates for updates in curve if updates > (before or 0)), default=None)
    subject = f"On the {WORD_SETS[words]}, the {executor} executor"
    if after is None:
        summary.notes.append(
            f"{subject} is still over the oracle gate at {before:,} updates, the largest budget scored."
        )
        return
    summary.metrics |= {f"crossing.{executor}.{words}.before": before, f"crossing.{executor}.{words}.after": after}
    summary.notes.append(
        f"{subject} crosses the oracle gate between {before:,} and {after:,} updates."
        if before
        else f"{subject} is under the oracle gate from {after:,} updates, the smallest budget scored."
    )
