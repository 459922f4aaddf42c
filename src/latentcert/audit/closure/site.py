"""One site's fit, once it has been checked."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import Tall, take
from latentcert.audit.cell import Cell
from latentcert.audit.closure.refit import MapAudit, Maps
from latentcert.audit.closure.scales import Scales, changes_beyond_jitter, check_scales
from latentcert.audit.closure.subspaces import Reduced
from latentcert.audit.forest import Forest, spread_evenly
from latentcert.audit.state.by_variable import ByVariable, Sample


def acting_actions(train: Forest) -> list[str]:
    """The actions whose training steps change the state; all of them where there is no state."""
    stateless = not train.variables.width
    return [action for action, steps in train.steps.items() if stateless or changes_beyond_jitter(train, steps)]


@dataclass(frozen=True)
class Site:
    name: str
    scales: Scales
    scored: list[str]
    hidden: list[str]
    """The actions that change the state, and never move."""
    maps: Maps
    readout: ByVariable | None
    """None without a state."""
    reduced: Reduced | None
    """None on the whole site."""

    def dev_error(self) -> float | None:
        errors = [self.maps.dev_error[action] for action in self.scored if action in self.maps.dev_error]
        return float(np.mean(errors)) if errors else None


def has_live_predictor(cell: Cell) -> bool:
    return cell.identity["inputs"].get("predictor") is not None


def check_site(
    cell: Cell, name: str, train: Forest, dev: Forest, scaffold: str | None, reduced: Reduced | None
) -> Site:
    """In a subspace, the parts give its coordinates."""
    here, facts = cell.about("fitted").about(f"site {name}"), cell.bundle("fitted").facts["sites"][name]
    acting, rounding = acting_actions(train), reduced.rounding if reduced else None
    scales, scored = check_scales(train, name, facts, acting, cell.gates["least_step"], rounding, here)
    maps = MapAudit(cell, name, train, dev, scales, here).run(scored, scaffold)
    if not train.variables.width:
        here.require(not facts["probes"], "holds probes, though there is no state to read")
        return Site(name, scales, scored, [], maps, None, reduced)
    hidden = [action for action in acting if action not in scored]
    return Site(name, scales, scored, hidden, maps, ByVariable.of_rows(cell, name, facts, train, dev, here), reduced)


def reader_sample(cell: Cell, site: Site, dev: Forest, on_trial: bool) -> Sample:
    """The true and the predicted endpoints of at most 4,000 walks."""
    stored, points = dev.bundle.under("predicted") if on_trial else {}, dev.site(site.name)
    ends, predicted = [np.zeros(0, np.int64)], []
    for name, every in (("one_step", dev.steps_of(site.scored)), ("two_step", dev.paths_of(site.scored))):
        walks = every[spread_evenly(len(every))]
        if not len(walks) or (stored and name not in stored):
            continue
        if on_trial and has_live_predictor(cell):
            here, returned = cell.about("fitted"), cell.bundle("fitted").arrays[f"predicted/{name}"]
            here.on_trust("What the live predictor returned: it is scored as stored.")
            here.equal(f"the number of rows of predicted/{name}", len(returned), len(walks))
            predicted.append(take(returned, np.arange(len(walks))))
        else:
            predicted.append(take(stored[name], walks.end) if stored else site.maps.follow(dev, site.name, walks))
        ends.append(walks.end)
    rows = np.concatenate(ends)
    pooled = np.vstack([take(points, rows), *predicted])
    return Sample(Tall(len(pooled), points.shape[1], pooled.__getitem__), np.tile(rows, 2))
