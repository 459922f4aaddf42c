"""One site's fit, once it has been checked."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import rows_of
from latentcert.audit.cell import Cell
from latentcert.audit.closure.forest import Forest
from latentcert.audit.closure.refit import MapAudit, Maps
from latentcert.audit.closure.scales import Scales, check_scales
from latentcert.audit.findings import Findings
from latentcert.audit.inference import stream
from latentcert.audit.probes import Labelled, Probe, settle_probe
from latentcert.audit.ridge import spans


@dataclass(frozen=True)
class Site:
    name: str
    scales: Scales
    scored: list[str]
    maps: Maps
    probes: dict[str, Probe]

    def dev_error(self) -> float | None:
        errors = [self.maps.dev_error[action] for action in self.scored if action in self.maps.dev_error]
        return float(np.mean(errors)) if errors else None


def check_site(cell: Cell, name: str, train: Forest, dev: Forest, scaffold: str | None) -> Site:
    here = cell.about("fitted").about(f"site {name}")
    scales, scored = check_scales(train, name, cell.bundle("fitted").facts["sites"][name], here)
    maps = MapAudit(cell, name, train, dev, scales, here).run(scored, scaffold)
    return Site(name, scales, scored, maps, _probes(cell, name, train, dev, here))


def _probes(cell: Cell, name: str, train: Forest, dev: Forest, here: Findings) -> dict[str, Probe]:
    fitted = cell.bundle("fitted")
    facts, rows = fitted.facts["sites"][name], np.flatnonzero(train.plain)
    if train.states is None or dev.states is None:
        here.require(not facts["probes"], "holds probes, though there is no state to read")
        return {}
    span = spans(rows_of(train.site(name), rows))
    order = stream(cell.seed, "permuted-labels").permutation(len(rows))
    held, probes = Labelled(dev.site(name), np.flatnonzero(dev.plain), dev.states[dev.plain]), {}
    for kind, states in (("true", train.states[rows]), ("permuted", train.states[rows[order]])):
        stored = Probe(**{key: array and fitted.arrays[array] for key, array in facts["probes"][kind].items()})
        penalty = facts["probe_penalties"][kind]
        probes[kind] = settle_probe(stored, penalty, span, states, held, here.about(f"the {kind} probe"))
    return probes
