"""The oracle: does the executor predict an entity's responses from its exact coordinate?"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.check import check, untestable
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.ridge import Probe, fit_probe, probe_score
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.execution.neural.frozen import Compilers
from latentcert.execution.parts import attribute_names, attribute_values, evidence_of, patched
from latentcert.execution.readout_chart import ReadoutChart
from latentcert.execution.settings import ExecutionGates, OpenedExecution

Execute = Callable[[str, Floats], Floats]
"""A name for the record and θ (..., rank) → responses (..., width), from the real executor in float64."""


def squared_error(predicted: Floats, true: Floats) -> Floats:
    return np.square(predicted - true).mean(axis=-1)


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom > 0 else None


def oracle_rows(execute: Execute, chart: ReadoutChart, part: Bundle, words: Sequence[str]) -> pl.DataFrame:
    """Each entity's squared error with its own θ, with θ = 0, and for the mean of the part's true responses."""
    true = chart.responses(part, words)
    executed = execute("oracle", np.vstack([chart.coordinates(part), np.zeros(chart.rank)]))
    # About the first entity, so that equal responses have a variance of exactly zero.
    shifted = true - true[0]
    errors = {
        "oracle": squared_error(executed[:-1], true),
        "centre": squared_error(executed[-1], true),
        "blind": squared_error(shifted.mean(axis=0), shifted),
    }
    return part.tables["entities"].select("entity", "group").with_columns(**errors)


def oracle_nmse(rows: pl.DataFrame, *against: str) -> float | None:
    """By default against the better baseline: an untrained executor's own G(0) is easy to beat."""
    error, *baselines = (float(rows[name].to_numpy().mean()) for name in ("oracle", *(against or ("centre", "blind"))))
    return ratio(error, min(baselines))


def oracle_metrics(rows: pl.DataFrame, name: str) -> dict[str, float | None]:
    each = {f"oracle.{baseline}.{name}": oracle_nmse(rows, baseline) for baseline in ("centre", "blind")}
    return {f"oracle.nmse.{name}": oracle_nmse(rows), **each}


def oracle_checks(rows: pl.DataFrame, gates: ExecutionGates, split: str) -> list[Check]:
    advice = {
        "dev": "Raise protocol.executor_updates, or protocol.chart_rank if the chart's residual is high.",
        "test": "The executor does not carry over to these words, so they say nothing of the representation.",
    }[split]
    return [
        check(
            name,
            oracle_nmse(rows, baseline),
            "<",
            gates.oracle_nmse,
            origin="paper" if baseline == "centre" else "ours",
            scope={"check": "1" if split == "dev" else "2"},
            measure=f"error ÷ the {short}'s",
            fails=f"Even with exact coordinates, the executor does not clearly beat {what} on the {split} words",
            advice=advice,
            lacks=f"The {split} entities all respond alike to the {split} words. Use entities or words that differ.",
        )
        for name, baseline, short, what in (
            ("nmse_against_mean", "blind", "mean", "an entity-blind mean"),
            ("nmse_against_centre", "centre", "centre", "its own prediction at the chart's centre"),
        )
    ]


def _representations(fitted: Bundle, part: Bundle) -> dict[str, Floats]:
    states = Compilers(fitted, patched(evidence_of(part), fitted)).states()
    each = {f"modality.{name}": state for name, state in zip(part.facts["modalities"], states, strict=True)}
    return each | {"together": np.hstack(states)}


def fit_probes(fitted: Bundle, train: Bundle, dev: Bundle) -> dict[str, Array]:
    """`probe/<representation>/<attribute>/…`, both by number."""
    names = attribute_names(train.tables["entities"])
    arrays: dict[str, Array] = {}
    truths = [attribute_values(part.tables["entities"], names) for part in (train, dev)]
    states = zip(_representations(fitted, train).values(), _representations(fitted, dev).values(), strict=True)
    for number, (seen, held) in enumerate(states if names else ()):
        spectrum = Spectrum.of(Matrix.of(seen))
        for column in range(len(names)):
            probe, _ = fit_probe(spectrum, truths[0][:, [column]], Matrix.of(held), truths[1][:, [column]])
            stored = {"centre": probe.centre, "weights": probe.weights, "bias": probe.bias}
            arrays |= {f"probe/{number}/{column}/{name}": array for name, array in stored.items()}
    return arrays


def attribute_findings(opened: OpenedExecution) -> Findings:
    test = opened.parts["test"]
    entities = test.tables["entities"]
    if not (names := attribute_names(entities)):
        lacks = "There are no true attributes to probe. Add attribute_* columns to the entities table."
        return Findings(checks={"attribute_access": [untestable("attribute_r2", lacks)]})
    found, frames = Findings(), []
    for number, (source, states) in enumerate(_representations(opened.fitted, test).items()):
        for column, name in enumerate(names):
            probe = Probe(**opened.fitted.under(f"probe/{number}/{column}"), labels=None)
            read, true = probe(states), attribute_values(entities, [name])
            found.metrics[f"probe.{source}.{name}"] = probe_score(read, true)
            labels = {"representation": pl.lit(source), "attribute": pl.lit(name)}
            frames.append(entities.select("entity").with_columns(**labels, true=true[:, 0], read=read[:, 0]))
    found.tables["probes"] = pl.concat(frames)
    found.checks["attribute_access"] = [
        check(
            "attribute_r2",
            found.metrics[f"probe.together.{name}"],
            ">=",
            opened.cell.gates.attribute_r2,
            origin="ours",
            scope={"attribute": name},
            measure="probe R²",
            fails=f'Not even the sensors together let a linear probe read "{name}"',
            lacks=f'Every test entity has the same "{name}". Hold out some that differ, or remove the column.',
        )
        for name in names
    ]
    return found
