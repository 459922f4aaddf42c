"""One site's fit, once it has been checked."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.closure.forest import Forest
from latentcert.audit.closure.probes import Probe, check_probes
from latentcert.audit.closure.refit import MapAudit, Maps
from latentcert.audit.closure.scales import Scales, check_scales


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
    return Site(name, scales, scored, maps, check_probes(cell, name, train, dev, here))
