"""The probes of true attributes, and the responses' sensitivity to them."""

import numpy as np
import polars as pl

from latentcert.audit.blocks import rows_of
from latentcert.audit.cell import Cell
from latentcert.audit.execution.design import PREFIX, attributes, neighbours
from latentcert.audit.execution.networks import Network, patched
from latentcert.audit.execution.performance import Performance
from latentcert.audit.figures import Stage
from latentcert.audit.probes import Labelled, Probe, score, settle_probe
from latentcert.audit.ridge import spans
from latentcert.checks.arrays import Bundle, Floats

Probes = dict[tuple[int, str], Probe]
"""By representation and attribute."""


def _representations(fitted: Bundle, part: Bundle) -> list[Floats]:
    """Each modality's, and last all together."""
    states = [
        Network(fitted, f"full/{number}").gru("gru", patched(part.arrays[f"evidence/{name}"], fitted, number))
        for number, name in enumerate(part.facts["modalities"])
    ]
    return [*states, np.hstack(states)]


def _values(part: Bundle, attribute: str) -> Floats:
    return part.tables["entities"].select(PREFIX + attribute).to_numpy().astype(np.float64)


def check_probes(cell: Cell) -> Probes:
    fitted, train, dev = cell.bundle("fitted"), cell.bundle("loaded", "train"), cell.bundle("loaded", "dev")
    probes = {}
    for number, (known, held) in enumerate(zip(*(_representations(fitted, p) for p in (train, dev)), strict=True)):
        span = spans(rows_of(known, np.arange(len(known))))
        for place, attribute in enumerate(attributes(train.tables["entities"])):
            name = f"probe/{number}/{place}"
            stored = Probe(**fitted.under(name), labels=None)
            selection, here = Labelled(held, np.arange(len(held)), _values(dev, attribute)), cell.about("fitted")
            probes[number, attribute] = settle_probe(
                stored, None, span, _values(train, attribute), selection, here.about(name)
            )
    return probes


def attribute_access(performance: Performance, probes: Probes, stage: Stage) -> None:
    if not probes:
        stage.untestable("attribute_access", "attribute_r2", origin="ours")
        return
    names = [f"modality.{name}" for name in performance.part.facts["modalities"]] + ["together"]
    states = _representations(performance.fitted, performance.part)
    mine = pl.concat(
        performance.entities.select("entity").with_columns(
            representation=pl.lit(names[number]),
            attribute=pl.lit(attribute),
            true=_values(performance.part, attribute)[:, 0],
            read=probe.read(states[number])[:, 0],
        )
        for (number, attribute), probe in probes.items()
    )
    blur = np.concatenate([probe.blur(states[number]) for (number, _), probe in probes.items()])
    for rows in performance.settle("probes", mine, read=blur).partition_by("representation", "attribute"):
        name, attribute = rows.select("representation", "attribute").row(0)
        r2 = score(rows.select("true").to_numpy(), rows.select("read").to_numpy())
        stage.measure(f"probe.{name}.{attribute}", r2)
        if name == "together":
            gate = performance.cell.gates["attribute_r2"]
            stage.check("attribute_access", "attribute_r2", r2, ">=", gate, "ours", {"attribute": attribute})


def sensitivity(performance: Performance, stage: Stage) -> None:
    for attribute in attributes(performance.entities):
        lower, upper = neighbours(performance.entities, attribute)
        if len(lower):
            stage.measure(
                f"sensitivity.{attribute}", np.sqrt(np.mean((performance.true[lower] - performance.true[upper]) ** 2))
            )
