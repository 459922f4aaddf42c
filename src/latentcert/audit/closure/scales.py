"""A site's scales and its scored actions, from train."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from latentcert.audit.blocks import rows_of
from latentcert.audit.closure.bounds import MOST_RADIUS_STARTS
from latentcert.audit.closure.neighbours import repeat_radius
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings, brief
from latentcert.audit.forest import Forest, Walks, joined
from latentcert.audit.informative import lengths
from latentcert.audit.ridge import CUT_FACTORS, spans
from latentcert.checks.arrays import Array, Floats, Json


@dataclass(frozen=True)
class Scales:
    norm: float
    spread: float
    displacement: float
    rounding: float
    variance: float
    repeat_radius: float
    source_rank: float
    least_share: float = 0.0
    step_sizes: dict[str, float] = field(default_factory=dict)

    @property
    def floor(self) -> float:
        return 1e-6 * self.displacement

    def moves(self, lengths: Floats) -> Array:
        return (lengths > 0) & (lengths >= self.floor)

    def largest_step(self, actions: Iterable[str]) -> float:
        return max(self.step_sizes.get(action, 0.0) for action in actions)

    def divisors(self, site: Array, walks: Walks, step_size: float) -> Floats:
        """What relative errors are divided by: for a longer walk, the larger of its net move and its first step."""
        found = lengths(site, walks)
        if walks.length > 1:
            found = np.maximum(found, lengths(site, Walks(walks.rows[:, :2])))
        return np.maximum(found, self.least_share * step_size)


def changes_beyond_jitter(train: Forest, steps: Walks) -> bool:
    """Whether these steps change a label, or a number by over a twentieth of what all steps do."""
    every = joined(list(train.steps.values()))
    for column in train.variables:
        if column.dtype.is_numeric():
            values = column.cast(pl.Float64).to_numpy()
            own, usual = (np.mean((values[each.end] - values[each.source]) ** 2) for each in (steps, every))
            if own > 0.05**2 * usual:
                return True
        elif (column.gather(steps.source) != column.gather(steps.end)).any():
            return True
    return False


def check_scales(
    train: Forest,
    name: str,
    stored: Json,
    acting: list[str],
    least_share: float,
    rounding: float | None,
    here: Findings,
) -> tuple[Scales, list[str]]:
    """Also gives the scored actions: those of `acting` that move. `rounding` is given in a subspace."""
    site = train.site(name)
    moved = {action: lengths(site, walks) for action, walks in train.steps.items()}
    displacement = np.sqrt(np.mean(np.concatenate(list(moved.values())) ** 2))
    scored = [action for action in acting if moved[action].max() > 0 and moved[action].max() >= 1e-6 * displacement]
    here.equal("the list of actions left out", sorted(stored["left_out"]), [a for a in train.steps if a not in scored])
    steps = train.steps_of(scored) if scored else joined(list(train.steps.values()))
    rows = np.unique(steps.source)
    sources, ends = rows_of(site, rows), rows_of(site, steps.end)
    span = spans(sources)
    norm, spread = np.sqrt(sources.mean_square()), np.sqrt(sources.mean_square(span(0).mean))
    variance = ends.mean_square(ends.mean())

    radius = repeat_radius(site, rows, train.unit, displacement, MOST_RADIUS_STARTS)
    ranks = [len(span(trial).values) for trial in range(len(CUT_FACTORS))]
    blur = 1e-13 * norm
    mine = {
        "norm": norm,
        "spread": Near(spread, blur),
        "displacement": displacement,
        "rounding": norm * train.bundle.facts["precision"][name] / 2 if rounding is None else rounding,
        "variance": Near(variance, blur * (2 * np.sqrt(variance) + blur)),
        # A distance found through inner products is good to the root of the rounding error.
        "repeat_radius": Near(radius, min(1e-13 * spread**2 / radius, 1e-7 * spread) if radius else 0),
        "source_rank": Near(ranks[0], max(ranks) - min(ranks)),
    }
    settled: dict[str, float] = {}
    with here.verifying("Sites whose scales were recomputed: {}."):
        for key, value in mine.items():
            theirs = stored["scales"][key]
            same = here.require(agrees(theirs, value), f"the scale {key} is {theirs}, recomputed as {value}")
            settled[key] = np.float64(theirs if same else value)
        sizes = {action: float(np.sqrt(np.mean(each**2))) for action, each in moved.items()}
        if least_share:
            here.equal("the scale least_share", stored["scales"]["least_share"], least_share)
            theirs = stored["scales"]["step_sizes"]
            same = theirs.keys() == sizes.keys() and all(agrees(theirs[action], sizes[action]) for action in sizes)
            here.require(same, f"the step sizes are {brief(theirs)}, recomputed as {brief(sizes)}")
    return Scales(**settled, least_share=least_share, step_sizes=sizes), scored
