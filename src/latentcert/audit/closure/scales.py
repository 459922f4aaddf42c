"""A site's scales and its scored actions, from train."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import Tall, norms, rows_of, take
from latentcert.audit.closure.forest import Forest, Walks, joined
from latentcert.audit.closure.neighbours import repeat_radius
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.ridge import CUT_FACTORS, spans
from latentcert.schema.base import Array, Floats, Json


@dataclass(frozen=True)
class Scales:
    norm: float
    spread: float
    displacement: float
    rounding: float
    variance: float
    repeat_radius: float
    source_rank: float

    @property
    def floor(self) -> float:
        return 1e-6 * self.displacement

    def moves(self, lengths: Floats) -> Array:
        return (lengths > 0) & (lengths >= self.floor)


def displacements(site: Array, walks: Walks) -> Tall:
    return Tall(len(walks), site.shape[1], lambda rows: take(site, walks.end[rows]) - take(site, walks.source[rows]))


def lengths(site: Array, walks: Walks) -> Floats:
    return np.concatenate([[], *(norms(block) for _, block in displacements(site, walks).blocks())])


def reach(site: Array, walks: Walks) -> Floats:
    """What a relative error is divided by: for a path, the larger of its net move and its first step."""
    net = lengths(site, walks)
    return net if walks.rows.shape[1] == 2 else np.maximum(net, lengths(site, Walks(walks.rows[:, :2])))


def check_scales(train: Forest, name: str, stored: Json, here: Findings) -> tuple[Scales, list[str]]:
    site = train.site(name)
    moved = {action: lengths(site, walks) for action, walks in train.steps.items()}
    displacement = np.sqrt(np.mean(np.concatenate(list(moved.values())) ** 2))

    def changes_state(walks: Walks) -> bool:
        return train.states is None or bool((train.states[walks.source] != train.states[walks.end]).any())

    scored = [
        action
        for action, walks in train.steps.items()
        if changes_state(walks) and moved[action].max() > 0 and moved[action].max() >= 1e-6 * displacement
    ]
    here.equal("the list of actions left out", sorted(stored["left_out"]), [a for a in train.steps if a not in scored])
    steps = train.steps_of(scored) if scored else joined(list(train.steps.values()))
    rows = np.unique(steps.source)
    sources, ends = rows_of(site, rows), rows_of(site, steps.end)
    span = spans(sources)
    norm, spread = np.sqrt(sources.mean_square()), np.sqrt(sources.mean_square(span(0).mean))
    variance = ends.mean_square(ends.mean())

    radius = repeat_radius(site, rows, train.unit, displacement)
    ranks = [len(span(trial).values) for trial in range(len(CUT_FACTORS))]
    blur = 1e-13 * norm
    mine = {
        "norm": norm,
        "spread": Near(spread, blur),
        "displacement": displacement,
        "rounding": norm * train.bundle.facts["precision"][name] / 2,
        "variance": Near(variance, blur * (2 * np.sqrt(variance) + blur)),
        # A distance found through inner products is good to the root of the rounding error.
        "repeat_radius": Near(radius, min(1e-13 * spread**2 / radius, 1e-7 * spread) if radius else 0),
        "source_rank": Near(ranks[0], max(ranks) - min(ranks)),
    }
    settled = {}
    with here.verifying("Sites whose scales were recomputed: {}."):
        for key, value in mine.items():
            theirs = stored["scales"][key]
            same = here.require(agrees(theirs, value), f"the scale {key} is {theirs}, recomputed as {value}")
            settled[key] = np.float64(theirs if same else value)
    return Scales(**settled), scored
