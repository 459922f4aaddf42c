"""Scoring `dev` and then `test`, in float64 and always with the real executor."""

from collections.abc import Sequence

from latentcert.checks.arrays import Bundle, prefixed, rms
from latentcert.checks.check import untestable
from latentcert.checks.findings import Findings
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.execution import figures as exhibits
from latentcert.execution.beliefs import Comparison, Scores, belief_metrics
from latentcert.execution.checks import NUMBERED, fusion_checks, off_diagonal_checks, order_checks, passed_of_sixteen
from latentcert.execution.design import design_checks
from latentcert.execution.neural.frozen import FrozenExecutor
from latentcert.execution.neural.networks import one_thread
from latentcert.execution.oracle import attribute_findings, oracle_checks, oracle_metrics, oracle_rows
from latentcert.execution.parts import script_of, sensitivities
from latentcert.execution.readout_chart import response_chart
from latentcert.execution.settings import OpenedExecution

_BELIEF_CLAIMS = ("attribute_access", "fusion_closure", "ordered_execution", "off_diagonal")
_NO_COMPILERS = "No compiler was trained. Set protocol.compiler_updates above 0."
_ROLLOUTS = "Compilers trained through rollouts, which is slow:"


def _oracle(opened: OpenedExecution, part: Bundle, name: str, words: Sequence[str], found: Findings) -> FrozenExecutor:
    perform = FrozenExecutor(opened.fitted, script_of(part, words), opened.cell.live_model)
    rows = found.tables[f"oracle_{name}"] = oracle_rows(perform, response_chart(opened.fitted), part, words)
    found.metrics |= oracle_metrics(rows, name)
    found.arrays |= prefixed(name, perform.record)
    return perform


def _compare(opened: OpenedExecution, split: str, perform: FrozenExecutor, found: Findings) -> Scores:
    part = opened.parts[split]
    comparison = Comparison(opened.cell, part, perform)
    rows = comparison.rows([*comparison.beliefs, "diagonal", "point", "wrong", "direct"])
    scores = Scores(opened.cell, part.facts["modalities"], rows, comparison.information())
    metrics = belief_metrics(scores)
    found.tables |= {"beliefs": scores.rows, "information": scores.information}
    found.arrays |= prefixed(split, perform.record)
    found.metrics |= metrics if split == "test" else {f"dev.{name}": value for name, value in metrics.items()}
    found.exhibits += [
        exhibits.trajectories(
            part, perform.script, comparison.true, comparison.means["fused"], scores.of("fused", "energy")
        ),
        *exhibits.comparison(list(rows["row"].unique(maintain_order=True)), metrics, split),
    ]
    return scores


@one_thread()
def score_development(opened: OpenedExecution) -> Findings:
    cell, fitted, train, dev = opened.cell, opened.fitted, opened.parts["train"], opened.parts["dev"]
    found = Findings(notes=_notes(opened))
    _oracle(opened, dev, "fit", cell.protocol.fit_words, found)
    perform = _oracle(opened, dev, "dev", cell.protocol.dev_words, found)
    found.checks = {
        "design": design_checks(cell.protocol, train, dev),
        "oracle_development": oracle_checks(found.tables["oracle_dev"], cell.gates, "dev"),
    }
    found.metrics |= {
        "chart.residual": response_chart(fitted).residual(train),
        "executor.updates": fitted.facts["updates"] or None,
        "table.error": fitted.facts.get("table", {}).get("error"),
        "checks.passed": passed_of_sixteen(found.checks["oracle_development"]),
    }
    found.exhibits = [exhibits.oracle(cell, fitted.facts["checkpoints"], found.metrics)]
    if cell.unseal == "never" and fitted.facts["compilers"]:
        _compare(opened, "dev", perform, found)
    return found


@one_thread()
def score_test(opened: OpenedExecution) -> Findings:
    cell, fitted, test, earlier = opened.cell, opened.fitted, opened.parts["test"], opened.earlier[DEVELOPMENT]
    found = attribute_findings(opened) if fitted.facts["compilers"] else Findings()
    perform = _oracle(opened, test, "test", cell.protocol.test_words, found)
    found.checks["oracle_execution"] = oracle_checks(found.tables["oracle_test"], cell.gates, "test")
    true = response_chart(fitted).responses(test, cell.protocol.test_words)
    if (commutators := perform.script.commutators(true)) is not None:
        found.metrics["true_commutator.rms"] = rms(commutators)
    found.metrics |= sensitivities(test.tables["entities"], true)
    found.exhibits = [exhibits.oracle(cell, fitted.facts["checkpoints"], earlier.metrics | found.metrics)]

    if fitted.facts["compilers"]:
        scores = _compare(opened, "test", perform, found)
        found.checks |= {
            "fusion_closure": fusion_checks(scores),
            "ordered_execution": order_checks(scores),
            "off_diagonal": off_diagonal_checks(scores, fitted.facts["rank"]),
        }
        found.exhibits += exhibits.probes(test, found.metrics, cell.gates.attribute_r2)
    else:
        found.checks |= {claim: [untestable("compilers", _NO_COMPILERS)] for claim in _BELIEF_CLAIMS}
    count_checks(opened, found)
    return found


def count_checks(opened: OpenedExecution, found: Findings) -> None:
    stages = (opened.earlier[DEVELOPMENT], found)
    passed = passed_of_sixteen(made for stage in stages for each in stage.checks.values() for made in each)
    found.metrics["checks.passed"] = passed
    found.remarks["execution"] = f"In all, {passed} of {NUMBERED} checks pass."
    fused, diagonal = (found.metrics.get(f"nmse.{row}") for row in ("fused", "diagonal"))
    if fused and diagonal and diagonal < fused / 2:
        found.remarks["execution"] += (
            f" Diagonal beliefs do far better (NMSE {diagonal:.3g} against {fused:.3g}), so the full ones were fitted "
            "badly, and a failed check may be no fault of a sensor. Try another seed, or raise information_rank."
        )


def _notes(opened: OpenedExecution) -> list[str]:
    facts, protocol, notes = opened.fitted.facts, opened.cell.protocol, []
    if facts["executor"] == "own":
        notes.append("Your own executor was judged. Nothing here shows that it was made without the test rows.")
    if facts["rank"] < protocol.chart_rank:
        notes.append(f"The training responses span only {facts['rank']} dimensions, so that is the chart's rank.")
    if (table := facts.get("table")) and table["error"] is None:
        notes.append(f"{_ROLLOUTS} a chart of rank {facts['rank']} is too large to tabulate.")
    elif table and table["error"] > protocol.table_error:
        miss = f"the best table of the executor is {table['error']:.2%} off, and protocol.table_error allows less."
        notes.append(f"Compilers may be weaker than they could be: {miss}" if table["used"] else f"{_ROLLOUTS} {miss}")
    return notes
