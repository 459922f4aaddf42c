"""The figures and tables of an execution report, for one cell and for a sweep of budgets."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, finite
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Lines, Panel, Row, Table, dots, series
from latentcert.checks.resampling import evenly_spaced
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.parts import Script, attribute_names, reverse_pairs
from latentcert.method import Outcome, Summary

Metrics = Mapping[str, float | None]
WORD_SETS = {"fit": "fitting words", "dev": "development words", "test": "test words"}
_MOST_OBSERVABLES, _MOST_POINTS = 3, 200
_LABELS = {
    "prior": "population prior",
    "modality": "{} alone",
    "session": "{} swapped within a session",
    "diagonal": "diagonal, fused",
    "point": "points, averaged",
    "wrong": "fused with a wrong entity",
    "direct": "direct, no chart",
}
_COLUMNS = {"energy": "energy score", "nmse": "NMSE", "commutator": "commutator error"}
_AXES = ("protocol.executor", "protocol.executor_updates", "protocol.compiler_updates")
Curves = dict[str, dict[int, float]]
"""For each set of words, the median oracle NMSE at each number of updates."""


def oracle_figure(cell: ExecutionCell, checkpoints: Sequence[tuple[int, float | None]], metrics: Metrics) -> Figure:
    """The figure of the executor's error with exact coordinates, and of its checkpoints if there are several."""
    shown = [name for name in WORD_SETS if f"oracle.nmse.{name}" in metrics]
    values = {
        label: [metrics.get(f"oracle.{baseline}.{name}") for name in shown]
        for baseline, label in (("blind", "against the entity-blind mean"), ("centre", "against the chart's centre"))
    }
    errors = dots("oracle NMSE", [WORD_SETS[n] for n in shown], values, cell.gates.oracle_nmse, "The chosen executor")
    panels: list[Panel] = [errors.model_copy(update={"log": True})]
    if len(checkpoints) > 1:
        panels.append(
            _budget_lines("The network's checkpoints", {WORD_SETS["dev"]: dict(checkpoints)}, cell.gates.oracle_nmse)
        )
    caption = (
        "The executor is given each held-out entity's exact coordinate. Unless it is under the gate, "
        "nothing that is executed through it is evidence about the sensors."
    )
    return Figure(name="oracle", title="Does the instrument work?", caption=caption, panels=panels)


def belief_exhibits(rows: Sequence[str], metrics: Metrics, split: str) -> list[Exhibit]:
    """The table and the figure that compare the scores of every belief and control."""
    title = f"Beliefs and controls on the {WORD_SETS[split]}"
    caption = (
        "Lower is better. NMSE is that of the belief's mean response, relative to the prior's. "
        "A commutator error of 1 is that of predicting no effect of order."
    ) + (" The direct network enters no check." if "direct" in rows else "")
    labels = [_label(row) for row in rows]
    values = {name: [finite(metrics.get(f"{name}.{row}")) for row in rows] for name in _COLUMNS}
    drawn = [dots(axis, labels, {"": values[name]}) for name, axis in _COLUMNS.items()]
    panels: list[Panel] = [panel.model_copy(update={"log": True}) for panel in drawn if panel.series]
    cells = [list(line) for line in zip(labels, *values.values(), strict=True)]
    return [
        Table(name="belief-scores", title=title, caption=caption, columns=["belief", *_COLUMNS.values()], rows=cells),
        Figure(name="beliefs", title="Each sensor, and all fused", caption=caption, panels=panels),
    ]


def trajectory_figure(part: Bundle, script: Script, true: Floats, predicted: Floats, errors: Floats) -> Figure:
    """The figure of measured and predicted readouts for the entity with the median error."""
    middle = np.count_nonzero(~np.isnan(errors)) // 2
    entity, observables = int(np.argsort(errors, kind="stable")[middle]), part.facts["observables"]
    pairs = reverse_pairs(script.words)
    panels: list[Panel] = []
    for column, observable in enumerate(observables[:_MOST_OBSERVABLES]):
        drawn = []
        for word in pairs[0] if pairs else script.words[:2]:
            for name, responses, role in (("measured", true, "truth"), ("predicted", predicted, "subject")):
                values = script.readout(responses[entity], word)[column :: len(observables)]
                steps = evenly_spaced(len(values), _MOST_POINTS)
                drawn.append(series(f"{word}, {name}", values[steps], steps + 1, role))
        panels.append(Lines(title=observable, x_axis="readout step", axis="standardised", series=drawn))
    name = part.tables["entities"]["entity"][entity]
    caption = f'The held-out entity with the median fused score, "{name}", and the mean response of its fused belief.'
    if len(observables) > _MOST_OBSERVABLES:
        caption += f" These are the first {_MOST_OBSERVABLES} of {len(observables)} observables."
    return Figure(name="trajectories", title="True and predicted readouts", caption=caption, panels=panels)


def probe_exhibits(test: Bundle, metrics: Metrics, gate: float) -> list[Exhibit]:
    """The figure of how well probes read each true attribute, in a list that is empty if none was read."""
    names = attribute_names(test.tables["entities"])
    sources = ["together", *(f"modality.{name}" for name in test.facts["modalities"])]
    values = {_label(source): [metrics.get(f"probe.{source}.{name}") for name in names] for source in sources}
    panel = dots("R² on test entities", names, values, gate)
    caption = "Linear probes of the compilers' states. Reading an attribute is the first rung, and implies no other."
    figure = Figure(name="attributes", title="Attribute access", caption=caption, panels=[panel])
    return [figure] if panel.series else []


def summarise(outcomes: Sequence[Outcome]) -> Summary:
    """Sum up a sweep of budgets: oracle error against updates for each executor, and where it crosses the gate.

    Cells count if they differ from the first primary one only in replicate, executor and budgets.
    """
    first = next(outcome for outcome in outcomes if outcome.result.primary)
    alike = [outcome for outcome in outcomes if _other_axes(outcome) == _other_axes(first)]
    summary, gate = Summary(), first.gates.oracle_nmse
    if len({(o.protocol.executor, o.protocol.executor_updates) for o in alike}) < 2:
        return summary
    panels: list[Panel] = []
    rows: list[Row] = []
    for executor in dict.fromkeys(outcome.protocol.executor for outcome in alike):
        cells = [outcome for outcome in alike if outcome.protocol.executor == executor]
        curves = _median_curves(cells)
        panels.append(_budget_lines(f"{executor} executor", {WORD_SETS[w]: c for w, c in curves.items()}, gate))
        for updates in sorted({cell.protocol.executor_updates for cell in cells}):
            rows.append([executor, updates, *(curves.get(words, {}).get(updates) for words in WORD_SETS)])
        for words, curve in curves.items():
            summary.metrics |= {f"sweep.{executor}.{words}.{updates}": error for updates, error in curve.items()}
            if words != "fit":
                _add_crossing(summary, executor, words, curve, gate)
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


def _budget_lines(title: str, curves: Mapping[str, Mapping[int, float | None]], gate: float) -> Lines:
    """A panel of oracle NMSE against the executor's updates, with one line for each named curve."""
    drawn = [series(name, curve.values(), curve) for name, curve in curves.items()]
    gates = [Gate(label="gate", value=gate)]
    return Lines(
        title=title, x_axis="executor updates", axis="oracle NMSE", series=drawn, gates=gates, log_x=True, log=True
    )


def _label(row: str) -> str:
    """The name that a figure gives to a belief or a control."""
    kind, _, sensor = row.partition(".")
    return _LABELS.get(kind, row).format(sensor)


def _other_axes(outcome: Outcome) -> dict[str, object]:
    """A cell's values on the sweep's axes, but for the executor and the budgets."""
    return {key: value for key, value in outcome.condition.items() if key not in _AXES}


def _median_curves(cells: Sequence[Outcome]) -> Curves:
    """The median oracle NMSE over replicates, for each set of words and each budget.

    A budget at which some replicate stayed sealed is left out, or its median would describe the luckier ones.
    """
    curves: Curves = {}
    for updates in sorted({cell.protocol.executor_updates for cell in cells}):
        repeats = {c.replicate: c.result.metrics for c in cells if c.protocol.executor_updates == updates}.values()
        for words in WORD_SETS:
            if all(f"oracle.nmse.{words}" in metrics for metrics in repeats):
                curves.setdefault(words, {})[updates] = median(metrics[f"oracle.nmse.{words}"] for metrics in repeats)
    return curves


def _add_crossing(summary: Summary, executor: str, words: str, curve: dict[int, float], gate: float) -> None:
    """Add to a summary the least budget from which a curve stays under the gate, and the budget before it."""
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
