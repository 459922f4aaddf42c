"""`attribute_access`: can the true attributes be read from what the compilers encode?"""

import numpy as np
import polars as pl

from latentcert.claims.checks import check, untestable
from latentcert.claims.findings import Findings
from latentcert.execution.evidence import patched
from latentcert.execution.neural.frozen import Compilers
from latentcert.execution.parts import attribute_names, attribute_values, evidence_of
from latentcert.execution.settings import OpenedExecution
from latentcert.numerics.probes import Probe, fit_probe, probe_score
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle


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
