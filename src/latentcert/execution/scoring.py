"""The two stages of an execution study, `development` and `test`. Both use the real executor, never its table."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, prefixed
from latentcert.checks.check import all_pass, untestable
from latentcert.checks.findings import Findings
from latentcert.checks.ridge import Probe, probe_score
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.execution import figures
from latentcert.execution.checks import (
    NUMBERED_CHECKS,
    Scores,
    attribute_checks,
    form_checks,
    fusion_checks,
    off_diagonal_checks,
    oracle_checks,
    oracle_nmse,
    order_checks,
    passed_of_sixteen,
    ratio,
)
from latentcert.execution.claims import OpenedExecution
from latentcert.execution.design import design_checks
from latentcert.execution.evaluation import SCORES, Comparison, FrozenExecutor, oracle_rows, representations
from latentcert.execution.executors import oracle_advice
from latentcert.execution.gaps import mean_present
from latentcert.execution.networks import one_thread
from latentcert.execution.parts import attribute_names, attribute_values, script_of, sensitivities
from latentcert.execution.readout_chart import stored_chart
from latentcert.inputs.splits import unlabelled_scope

_BELIEF_CLAIMS = ("attribute_access", "fusion_closure", "ordered_execution", "belief_form", "off_diagonal")
_NO_COMPILERS = "No compiler was trained. Set protocol.compiler_updates above 0."
_EXECUTORS = {
    "state_space": "The executor is a small state-space model, chosen on the development words.",
    "own": "Your own executor was judged. Nothing here shows that it was made without the test rows.",
}


@one_thread()
def score_development(opened: OpenedExecution) -> Findings:
    """Check the design, and the executor with exact coordinates on `dev`. When exploring, score beliefs too."""
    cell, fitted, train, dev = opened.cell, opened.fitted, opened.parts["train"], opened.parts["dev"]
    found = Findings(notes=_notes(opened))
    _score_oracle(opened, dev, "fit", cell.protocol.fit_words, found)
    executor = _score_oracle(opened, dev, "dev", cell.protocol.dev_words, found)
    advice = oracle_advice(fitted.facts, found.metrics["oracle.nmse.fit"], cell)
    found.checks = {
        "design": design_checks(cell.protocol, train, dev),
        "oracle_development": oracle_checks(found.tables["oracle_dev"], cell.gates, "dev", advice),
    }
    found.metrics |= {
        "chart.rank": fitted.facts["rank"],
        "chart.residual": stored_chart(fitted).residual(train),
        "executor.updates": fitted.facts["updates"] or None,
        "executor.state_space": fitted.facts["state_space"],
        "table.error": fitted.facts.get("table", {}).get("error"),
        "checks.passed": passed_of_sixteen(found.checks["oracle_development"]),
    }
    found.exhibits = [figures.oracle_figure(cell, fitted.facts["checkpoints"], found.metrics)]
    if cell.unseal == "never" and fitted.facts["compilers"]:
        _score_beliefs(opened, "dev", executor, found)
    return found


@one_thread()
def score_test(opened: OpenedExecution) -> Findings:
    """Score the executor, the attribute probes and every belief on the test entities and the test words."""
    cell, fitted, test, earlier = opened.cell, opened.fitted, opened.parts["test"], opened.earlier[DEVELOPMENT]
    found = _score_attributes(opened) if fitted.facts["compilers"] else Findings()
    executor = _score_oracle(opened, test, "test", cell.protocol.test_words, found)
    found.checks["oracle_execution"] = oracle_checks(found.tables["oracle_test"], cell.gates, "test")
    true = stored_chart(fitted).responses(test, cell.protocol.test_words)
    if (commutators := executor.script.commutators(true)) is not None:
        found.metrics["true_commutator.rms"] = float(mean_present(mean_present(np.square(commutators)))) ** 0.5
    found.metrics |= sensitivities(test.tables["entities"], true)
    found.exhibits = [figures.oracle_figure(cell, fitted.facts["checkpoints"], earlier.metrics | found.metrics)]

    if fitted.facts["compilers"]:
        scores = _score_beliefs(opened, "test", executor, found)
        script, fused = executor.script, executor.record["fused/responses"]
        false_order = script.false_order() or script.shifted_order(fused, true, cell.gates.commutator_error)
        found.checks |= {
            "fusion_closure": fusion_checks(scores),
            "ordered_execution": order_checks(scores, false_order),
            "belief_form": form_checks(scores, false_order),
            "off_diagonal": off_diagonal_checks(scores, fitted.facts["rank"]),
        }
        found.exhibits += figures.probe_exhibits(test, found.metrics, cell.gates.attribute_r2)
    else:
        found.checks |= {claim: [untestable("compilers", _NO_COMPILERS)] for claim in _BELIEF_CLAIMS}
    _count_checks(opened, found)
    if all_pass([*found.checks["fusion_closure"], *found.checks["ordered_execution"]]):
        scope = unlabelled_scope(test.tables["entities"], ["session"])
        found.remarks["execution"] = f"{scope} {found.remarks['execution']}".strip()
    return found


def _score_oracle(
    opened: OpenedExecution, part: Bundle, name: str, words: Sequence[str], found: Findings
) -> FrozenExecutor:
    """Add the executor's errors on these words, given exact coordinates, to the findings, and return it."""
    executor = FrozenExecutor(opened.fitted, script_of(part, words), opened.cell.live_model)
    rows = found.tables[f"oracle_{name}"] = oracle_rows(executor, stored_chart(opened.fitted), part, words)
    found.metrics[f"oracle.nmse.{name}"] = oracle_nmse(rows)
    found.metrics |= {f"oracle.{baseline}.{name}": oracle_nmse(rows, baseline) for baseline in ("centre", "blind")}
    found.arrays |= prefixed(name, executor.record)
    return executor


def _score_beliefs(opened: OpenedExecution, split: str, executor: FrozenExecutor, found: Findings) -> Scores:
    """Add the scores, metrics and figures of every belief and control on a split, and return the scores."""
    part = opened.parts[split]
    comparison = Comparison(opened.cell, part, executor)
    direct = ["direct"] if opened.cell.protocol.compiler == "gru" else []
    rows = comparison.rows([*comparison.beliefs, "diagonal", "point", *comparison.swaps, *direct])
    scores = Scores(opened.cell.gates, part.facts["modalities"], rows, comparison.information())
    metrics = _belief_metrics(scores)
    found.tables |= {"beliefs": scores.rows, "information": scores.information}
    found.arrays |= prefixed(split, executor.record | comparison.factors())
    found.metrics |= metrics if split == "test" else {f"dev.{name}": value for name, value in metrics.items()}
    found.exhibits += [
        figures.trajectory_figure(
            part, executor.script, comparison.true, executor.record["fused/responses"], scores.of("fused", "energy")
        ),
        *figures.belief_exhibits(list(rows["row"].unique(maintain_order=True)), metrics, split),
    ]
    return scores


def _belief_metrics(scores: Scores) -> dict[str, float | None]:
    """Each row's mean energy score, NMSE and commutator error, and the mean uncertainty of the beliefs."""
    metrics: dict[str, float | None] = {}
    prior, zero = scores.of("prior", "squared_error"), scores.of("zero", "commutator_error")
    for row in scores.rows["row"].unique(maintain_order=True):
        energy, error, commutator = (scores.of(row, score) for score in SCORES)
        metrics[f"energy.{row}"] = float(mean_present(energy))
        metrics[f"nmse.{row}"] = ratio(np.nansum(error), prior[~np.isnan(error)].sum())
        metrics[f"commutator.{row}"] = ratio(np.nansum(commutator) ** 0.5, zero[~np.isnan(commutator)].sum() ** 0.5)
    metrics |= {name: scores.mean(name) for name in scores.information.columns if name.startswith("trace.")}
    return metrics | {"information.least": scores.information["least_information"].to_numpy().min()}


def _score_attributes(opened: OpenedExecution) -> Findings:
    """Read each true attribute of the test entities with the fitted probes, and check `attribute_access`."""
    test, found, frames = opened.parts["test"], Findings(), []
    entities = test.tables["entities"]
    names, together = attribute_names(entities), {}
    for number, (source, states) in enumerate(representations(opened.fitted, test).items()):
        for column, name in enumerate(names):
            probe = Probe(**opened.fitted.under(f"probe/{number}/{column}"), labels=None)
            read, true = probe(states), attribute_values(entities, [name])
            found.metrics[f"probe.{source}.{name}"] = probe_score(read, true)
            if source == "together":
                together[name] = read[:, 0], true[:, 0]
            labels = {"representation": pl.lit(source), "attribute": pl.lit(name)}
            frames.append(entities.select("entity").with_columns(**labels, true=true[:, 0], read=read[:, 0]))
    if frames:
        found.tables["probes"] = pl.concat(frames)
    groups = entities["group"].rank("dense").to_numpy()
    found.checks["attribute_access"] = attribute_checks(together, groups, opened.cell.gates)
    return found


def _count_checks(opened: OpenedExecution, found: Findings) -> None:
    """Add how many of the paper's sixteen checks pass to the findings, as a metric and in the headline's reason."""
    stages = (opened.earlier[DEVELOPMENT], found)
    passed = passed_of_sixteen(made for stage in stages for each in stage.checks.values() for made in each)
    found.metrics["checks.passed"] = passed
    found.remarks["execution"] = f"By their values, {passed} of the paper's {NUMBERED_CHECKS} checks pass."


def _notes(opened: OpenedExecution) -> list[str]:
    """Notes for the reader on which executor and compilers were used, and on a chart of lower rank than asked."""
    facts, protocol = opened.fitted.facts, opened.cell.protocol
    notes = [_EXECUTORS[facts["executor"]]] if facts["executor"] in _EXECUTORS else []
    if protocol.chart_rank != "auto" and facts["rank"] < protocol.chart_rank:
        notes.append(f"The training responses span only {facts['rank']} dimensions, so that is the chart's rank.")
    if protocol.compiler == "auto" and facts["compilers"]:
        families = {"ridge": "kernel ridge", "gru": "a GRU"}
        chosen = ", ".join(f'{families[family]} for "{name}"' for name, family in facts["compilers"].items())
        notes.append(f"The compilers chosen on dev are {chosen}.")
    return notes
