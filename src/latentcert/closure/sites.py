"""Fitting everything that one site needs: its scales, maps, controls and probes."""

from dataclasses import dataclass

import numpy as np

from latentcert.closure.errors import STILL, Ruler
from latentcert.closure.forest import Forest, Moves, Word, lengths
from latentcert.closure.maps import ActionMap, MapFitter, Sample
from latentcert.closure.settings import ClosureCell, ErrorKind
from latentcert.numerics.neighbours import median_spacing
from latentcert.numerics.probes import Probe, fit_probe
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats

_REPEAT_SHARE = 0.1
_COPY_SHARE, _COPY_GAP = 0.03, 4


@dataclass(frozen=True)
class Scales:
    """Of a site's training rows."""

    norm: float
    """The RMS length of the sources."""
    spread: float
    """Their RMS distance from their mean."""
    displacement: float
    """The RMS length of a step."""
    rounding: float
    """The error that the dtype alone can put in a source."""
    variance: float
    """Of the scored actions' targets, summed over coordinates."""
    repeat_radius: float
    source_rank: int

    def ruler(self, kind: ErrorKind) -> Ruler:
        return Ruler.of(kind, self.displacement, self.variance)


@dataclass(frozen=True)
class SiteFit:
    scales: Scales
    left_out: dict[str, str]
    """Actions that are not scored, with the reason."""
    maps: dict[str, dict[Word, ActionMap]]
    """By kind: `action`, `random`, `translation`, `shared` (the empty word), `direct`, `undo`."""
    target_means: dict[str, Floats]
    """Of each scored action, in sorted order."""
    probes: dict[str, Probe]
    """`true` and `permuted`, where there are states."""
    probe_penalties: dict[str, float]

    @property
    def scored(self) -> list[str]:
        return list(self.target_means)

    def map(self, action: str, kind: str = "action") -> ActionMap:
        return self.maps[kind][action,]


def fit_site(
    cell: ClosureCell, train: Forest, dev: Forest, site: str, labels: list[str], scaffold: str | None
) -> SiteFit:
    array = train.at(site)
    steps = train.steps()
    moved = {action: lengths(array, moves) for action, moves in steps.items()}
    displacement = float(np.sqrt(np.square(np.concatenate(list(moved.values()))).mean()))
    left_out = _left_out(train, labels, moved, STILL * displacement)
    scored = {action: moves for action, moves in steps.items() if action not in left_out}
    pooled = Moves.joined(list((scored or steps).values()))
    targets = Matrix.of(array, pooled.target)
    ruler = Ruler.of(cell.protocol.error, displacement, targets.scatter(targets.mean()))

    fitter = MapFitter(array, cell.protocol, ruler, cell.seed)
    sources = np.unique(pooled.source)
    spectrum = fitter.spectrum(sources)
    spread = float(np.sqrt(spectrum.values.sum() / len(sources)))
    norm = float(np.hypot(spread, np.linalg.norm(spectrum.mean)))
    scales = Scales(
        norm=norm,
        spread=spread,
        displacement=displacement,
        rounding=train.bundle.facts["precision"][site] / 2 * norm,
        variance=ruler.variance,
        repeat_radius=max(_REPEAT_SHARE * _spacing(array, sources, train.units[sources], displacement), ruler.floor),
        source_rank=spectrum.rank,
    )
    probes = _probes(cell, train, dev, site, labels)
    return SiteFit(
        scales,
        left_out,
        _maps(cell, fitter, train, dev, site, scored, scaffold),
        {action: Matrix.of(array, moves.target).mean() for action, moves in scored.items()},
        {name: probe for name, (probe, _) in probes.items()},
        {name: penalty for name, (_, penalty) in probes.items()},
    )


def _spacing(array: Array, sources: Array, units: Array, displacement: float) -> float:
    """How far apart different sources lie.

    Near copies inside `train` would shrink that to their jitter, and hide the same copies in `test`. They show as
    tight clumps with a gap around them, which sources that are merely dense do not have.
    """
    spacing, clump = median_spacing(array, sources, units), _COPY_SHARE * displacement
    if spacing < clump and (apart := median_spacing(array, sources, units, clump)) > _COPY_GAP * clump:
        return apart
    return spacing


def _left_out(train: Forest, labels: list[str], moved: dict[str, Floats], floor: float) -> dict[str, str]:
    states = train.states(labels)
    reasons = {}
    for action, moves in train.steps().items():
        if states is not None and np.array_equal(states[moves.source], states[moves.target]):
            reasons[action] = "never changes the state"
        elif not np.any((moved[action] >= floor) & (moved[action] > 0)):
            reasons[action] = "moves no training row"
    return reasons


def _maps(
    cell: ClosureCell,
    fitter: MapFitter,
    train: Forest,
    dev: Forest,
    site: str,
    scored: dict[str, Moves],
    scaffold: str | None,
) -> dict[str, dict[Word, ActionMap]]:
    def held(*each: Moves | None) -> Sample | None:
        present = [moves for moves in each if moves is not None]
        return (dev.at(site), Moves.joined(present)) if present else None

    dev_steps, dev_paths, dev_undoing = dev.steps(), dev.paths(), dev.undoing(scaffold)
    maps: dict[str, dict[Word, ActionMap]] = {kind: {} for kind in ("action", "random", "translation", "shared")}
    for action, moves in train.steps().items():
        chosen = maps["action"][action,] = fitter.select(moves, held(dev_steps.get(action)), action)
        if action in scored and chosen.penalty is not None:
            order = stream(cell.seed, "random-map", action).permutation(len(moves))
            maps["random"][action,] = fitter.refit(moves, chosen.penalty, chosen.rank, order)
            maps["translation"][action,] = fitter.translation(moves)
    if len(scored) > 1 or (scored and train.inputs is not None):
        pooled = Moves.joined(list(scored.values()))
        maps["shared"][()] = fitter.select(pooled, held(*map(dev_steps.get, scored)), blind=True)
    maps["direct"] = {
        word: fitter.select(moves, held(dev_paths.get(word)), "|".join(word))
        for word, moves in train.paths().items()
        if all(action in scored for action in word)
    }
    maps["undo"] = {
        (action,): fitter.select(moves, held(dev_undoing.get(action)), action)
        for action, moves in train.undoing(scaffold).items()
    }
    return maps


def _probes(
    cell: ClosureCell, train: Forest, dev: Forest, site: str, labels: list[str]
) -> dict[str, tuple[Probe, float]]:
    states, dev_states = train.states(labels), dev.states(labels)
    if states is None or dev_states is None:
        return {}
    rows, dev_rows = np.flatnonzero(train.ordinary), np.flatnonzero(dev.ordinary)
    spectrum = Spectrum.of(Matrix.of(train.at(site), rows))
    truths = {
        "true": states[rows],
        "permuted": states[rows][stream(cell.seed, "permuted-labels").permutation(len(rows))],
    }
    held = Matrix.of(dev.at(site), dev_rows)
    return {name: fit_probe(spectrum, truth, held, dev_states[dev_rows]) for name, truth in truths.items()}
