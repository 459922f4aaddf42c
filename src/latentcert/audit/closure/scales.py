"""A site's scales, its scored actions and repeated steps, and the samples that bound the work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings, brief
from latentcert.audit.forest import Forest, Walks, Word, joined, lengths, spread_evenly
from latentcert.audit.inference import stream, stream_seed
from latentcert.audit.ridge import CUT_FACTORS, norms, rows_of, spans, squares, take
from latentcert.checks.arrays import Array, Floats, Json, row_blocks

EXACT_SEARCH = 20_000
_SPOT_CHECKS = 200

Pool = list[tuple[Array, Array]]
"""Sites, each with chosen rows."""
Pair = tuple[str, str]
MOST_RADIUS_STARTS = 256
MOST_WORD_STARTS = 500
"""The most starts for the commutators, and for each length of word."""
_MOST_DEV_WALKS, _MOST_PAIRS = 500, 128


def nearest(
    points: Floats, site: Array, rows: Array, units: tuple[Array, Array] | None = None, least: float = 0.0
) -> Floats:
    """Each point's distance to the nearest of the rows that is at least `least` away, or infinity if none is.

    With the units of both, only rows in another unit count.
    """
    centre = points.mean(axis=0)
    centred, found, each = points - centre, np.full(len(points), np.inf), np.arange(len(points))
    # A score is the squared distance less the point's own square.
    doubled, own = -2 * centred, squares(centred)
    for block, others in rows_of(site, rows).blocks(len(points)):
        shifted = others - centre
        scores = doubled @ shifted.T
        scores += squares(shifted)
        if units is not None:
            scores[units[0][:, None] == units[1][block]] = np.inf
        if least:
            scores[scores < (least**2 - own)[:, None]] = np.inf
        best = scores.argmin(axis=1)
        # The expansion loses small distances, so a winner that could be the nearest so far is measured directly.
        doubt = 1e-10 * (own + squares(shifted)[best])
        closer = np.flatnonzero(scores[each, best] + own - doubt < found**2)
        found[closer] = np.minimum(found[closer], norms(points[closer] - others[best[closer]]))
    return found


def repeat_radius(site: Array, sources: Array, unit: Array, displacement: float, most: int) -> float:
    """The distance within which a start repeats another: a tenth of the usual spacing between units' starts.

    `sources` are the distinct starts of train's scored steps, and `unit` is by row.
    """
    sample = sources[spread_evenly(len(sources), most)]
    points, units = take(site, sample), (unit[sample], unit[sources])

    def spacing(least: float) -> float:
        """The median distance to the nearest start of another unit, at least `least` away; 0 if one has none."""
        gaps = nearest(points, site, sources, units, least)
        return float(np.median(gaps)) if np.isfinite(gaps).all() else 0.0

    usual, jitter = spacing(0.0), 0.03 * displacement
    if usual < jitter and (between_clumps := spacing(jitter)) > 0.12 * displacement:
        usual = between_clumps
    return max(1e-6 * displacement, usual / 10)


def _to_pool(site: Array, rows: Array, pool: Pool) -> Floats:
    """Each row's distance to the nearest row of the pool."""
    found = np.full(len(rows), np.inf)
    for block in row_blocks(len(rows), max(site.shape[1], 2048)):
        points = take(site, rows[block])
        for other, chosen in pool:
            found[block] = np.minimum(found[block], nearest(points, other, chosen))
    return found


def _fingerprints(site: Array, rows: Array) -> Array:
    """A 64-bit hash of each row's values, by which exact repeats are found."""
    # Python's hash of bytes is a keyed 64-bit one. Adding zero makes -0.0 and 0.0 the same bytes.
    hashes = (hash(row.tobytes()) for _, block in rows_of(site, rows).blocks() for row in block + 0.0)
    return np.fromiter(hashes, np.int64, len(rows))


def repeats(site: Array, rows: Array, pool: Pool, radius: float, claimed: Array, errors: Floats) -> tuple[Array, int]:
    """Which rows repeat one of the pool, and how many of the `claimed` repeats were not looked into.

    A claim is followed wherever rounding, or an approximate search, could have gone either way.
    """
    if sum(len(chosen) for _, chosen in pool) <= EXACT_SEARCH:
        distances = _to_pool(site, rows, pool)
        return np.where((np.abs(distances - radius) < 1e-6 * radius), claimed, distances <= radius), 0
    exact = np.isin(_fingerprints(site, rows), np.concatenate([_fingerprints(*each) for each in pool]))
    # A missed near repeat is allowed. Leaving out a step that is none is not, and pays most where the error is largest.
    doubtful = np.flatnonzero(claimed & ~exact)
    worst = doubtful[np.argsort(-errors[doubtful])[:_SPOT_CHECKS]]
    sample = np.union1d(worst, np.random.default_rng(0).permutation(doubtful)[:_SPOT_CHECKS])
    found = claimed | exact
    found[sample] = _to_pool(site, rows[sample], pool) <= radius * (1 + 1e-6)
    return found, len(doubtful) - len(sample)


def dev_sample(walks: Walks, seed: int) -> Walks:
    """The dev walks, at most 500, on which a map's penalty and rank are chosen."""
    if len(walks) <= _MOST_DEV_WALKS:
        return walks
    return walks[stream(seed, "dev-sample").permutation(len(walks))[:_MOST_DEV_WALKS]]


def direct_pairs(paths: Mapping[Word, Walks], scored: list[str], seed: int) -> list[Word]:
    """The pairs of scored actions, at most 128, that get a map fitted directly on their paths."""
    words = [word for word, walks in paths.items() if len(walks) and set(scored).issuperset(word)]
    return sorted(sorted(words, key=lambda word: stream_seed(seed, "pair", *word))[:_MOST_PAIRS])


def commutator_pairs(known: dict[Pair, bool | None], seed: int) -> dict[Pair, bool | None]:
    """The pairs of actions, at most 128, whose commutators are measured. `known` says which pairs commute."""
    if len(known) <= _MOST_PAIRS:
        return known
    ranked = sorted(known, key=lambda pair: stream_seed(seed, "pair", *pair))
    kinds = ([pair for pair in ranked if known[pair] is kind] for kind in (True, False))
    chosen = {pair for pairs in kinds for pair in pairs[: _MOST_PAIRS // 2]} or {ranked[0]}
    return {pair: commute for pair, commute in known.items() if pair in chosen}


@dataclass(frozen=True)
class Scales:
    """The sizes of a site's training rows and steps, against which errors are measured."""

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
        """The least move that is more than rounding."""
        return 1e-6 * self.displacement

    def moves(self, lengths: Floats) -> Array:
        """Whether each length is a real move, and more than rounding."""
        return (lengths > 0) & (lengths >= self.floor)

    def largest_step(self, actions: Iterable[str]) -> float:
        """The largest RMS step of any of these actions."""
        return max(self.step_sizes.get(action, 0.0) for action in actions)

    def divisors(self, site: Array, walks: Walks, step_size: float) -> Floats:
        """The divisor of each walk's relative error: its net move, or its first step where that is larger."""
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
    """Recomputes a site's scales. Returns them with the scored actions: those of `acting` that move the site.

    `rounding` is given in a subspace.
    """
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
