"""What is fitted at one site, and the fitting of its scales, maps and controls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from latentcert.closure.maps import ActionMap, MapFitter, Sample
from latentcert.closure.metrics import STILL, ErrorMetric
from latentcert.closure.sampling import Sampling
from latentcert.closure.scales import Scales, repeat_radius
from latentcert.closure.settings import ClosureCell
from latentcert.closure.subspace import Subspace
from latentcert.dynamics.forest import Forest, Moves, Word, all_rows, lengths
from latentcert.dynamics.readers import read_state
from latentcert.dynamics.state import State
from latentcert.numerics.norms import rms
from latentcert.numerics.probes import Probe
from latentcert.numerics.ridge import Ridge
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix
from latentcert.schema.base import Array, Floats

MOTIONLESS = "moves no training row"
Maps = dict[str, dict[Word, ActionMap]]


@dataclass(frozen=True)
class SiteFit:
    scales: Scales
    left_out: dict[str, str]
    """Actions that are not scored, with the reason."""
    maps: Maps
    """By kind: `action`, `random`, `translation`, `shared` (the empty word), `direct`, `undo`."""
    target_means: dict[str, Floats]
    """Of each scored action, in sorted order."""
    probes: dict[str, Probe] = field(default_factory=dict)
    """Where there are states: `true` and `permuted`, and perhaps a `reader` of predictions."""
    probe_penalties: dict[str, float | list[float]] = field(default_factory=dict)
    state: State | None = None
    """Where the probes read each variable singly."""
    subspace: Subspace | None = None
    """If there is one, all else is in its coordinates."""
    subspace_variance: float | None = None

    @cached_property
    def scored(self) -> list[str]:
        return list(self.target_means)

    def map(self, action: str, kind: str = "action") -> ActionMap:
        return self.maps[kind][action,]

    def truth(self, forest: Forest, labels: Sequence[str]) -> Array | None:
        """Each row's state, as the probes give it."""
        return self.state.encode(forest.table) if self.state else forest.states(labels)

    def read(self, h: Floats, probe: str | None = None) -> Array:
        """By default, with the probe that reads predictions."""
        chosen = self.probes[probe or ("reader" if "reader" in self.probes else "true")]
        return read_state(self.state, chosen, h) if self.state else chosen(h)

    def as_columns(self, name: str, states: Array) -> dict[str, Array]:
        """States, true or read, as columns `name_0`, `name_1`, … or, for pooled labels, the one column `name`."""
        if self.state:
            return self.state.as_columns(name, states)
        return {name: states} if states.ndim == 1 else {f"{name}_{k}": column for k, column in enumerate(states.T)}


def fit_site(
    cell: ClosureCell,
    train: Forest,
    dev: Forest,
    site: str,
    scaffold: str | None,
    least_share: float,
    idle: Collection[str],
    sampling: Sampling,
) -> SiteFit:
    array = train.at(site)
    steps = train.steps()
    moved = {action: lengths(array, moves) for action, moves in steps.items()}
    displacement = rms(np.concatenate(list(moved.values())))
    left_out = _left_out(idle, moved, STILL * displacement)
    scored = {action: moves for action, moves in steps.items() if action not in left_out}
    pooled = Moves.joined(list((scored or steps).values()))
    targets = Matrix.of(array, pooled.target)
    metric = ErrorMetric(cell.protocol.error, STILL * displacement, targets.scatter(targets.mean()), least_share)

    fitter, starts = MapFitter(array, cell.protocol, metric, cell.seed, sampling), np.unique(pooled.start)
    ridges = {action: fitter.ridge(moves, action) for action, moves in steps.items()}
    blind = fitter.blind_ridge(pooled, [ridges[action] for action in scored or steps])
    spectrum = blind.spectrum if len(starts) == len(pooled) else fitter.spectrum(starts)
    spread = float(np.sqrt(spectrum.values.sum() / len(starts)))
    norm = float(np.hypot(spread, np.linalg.norm(spectrum.mean)))
    scales = Scales(
        norm=norm,
        spread=spread,
        displacement=displacement,
        rounding=train.rounding(site, norm),
        variance=metric.variance,
        repeat_radius=repeat_radius(array, starts, train.units[starts], displacement, sampling.spacing_starts),
        source_rank=spectrum.rank,
        least_share=least_share,
        step_sizes={action: rms(each) for action, each in moved.items()},
    )
    return SiteFit(
        scales,
        left_out,
        _step_maps(cell, fitter, train, dev, site, {a: moved[a] for a in scored}, ridges, blind)
        | _longer_maps(cell, fitter, train, dev, site, scored, scaffold),
        {action: Matrix.of(array, moves.target).mean() for action, moves in scored.items()},
    )


def _left_out(idle: Collection[str], moved: dict[str, Floats], floor: float) -> dict[str, str]:
    reasons = {}
    for action in moved:
        if action in idle:
            reasons[action] = "never changes the state"
        elif not np.any((moved[action] >= floor) & (moved[action] > 0)):
            reasons[action] = MOTIONLESS
    return reasons


def _held(dev: Forest, site: str, *each: Moves | None) -> Sample | None:
    present = [moves for moves in each if moves is not None]
    return (dev.at(site), Moves.joined(present)) if present else None


def _step_maps(
    cell: ClosureCell,
    fitter: MapFitter,
    train: Forest,
    dev: Forest,
    site: str,
    scored: Mapping[str, Floats],
    ridges: Mapping[str, Ridge],
    blind: Ridge,
) -> Maps:
    """`scored` has the lengths of each scored action's steps."""
    steps, dev_steps = train.steps(), dev.steps()
    maps: Maps = {kind: {} for kind in ("action", "random", "translation", "shared")}
    for action, moves in steps.items():
        size = rms(scored[action]) if action in scored else None
        held = _held(dev, site, dev_steps.get(action))
        chosen = maps["action"][action,] = fitter.select(moves, held, ridge=ridges[action], size=size)
        if action in scored and chosen.penalty is not None:
            order = stream(cell.seed, "random-map", action).permutation(len(moves))
            maps["random"][action,] = fitter.refit(moves, chosen.penalty, chosen.rank, order)
            maps["translation"][action,] = fitter.translation(moves)
    if len(scored) > 1 or (scored and train.inputs is not None):
        pooled, size = Moves(all_rows(map(steps.__getitem__, scored), 1)), rms(np.concatenate(list(scored.values())))
        maps["shared"][()] = fitter.select(pooled, _held(dev, site, *map(dev_steps.get, scored)), "", blind, size)
    return maps


def _longer_maps(
    cell: ClosureCell,
    fitter: MapFitter,
    train: Forest,
    dev: Forest,
    site: str,
    scored: Collection[str],
    scaffold: str | None,
) -> Maps:
    dev_paths, dev_undoing = dev.paths(), dev.undoing(scaffold)
    paths = {word: moves for word, moves in train.paths().items() if all(action in scored for action in word)}
    return {
        "direct": {
            word: fitter.select(moves, _held(dev, site, dev_paths.get(word)), "|".join(word))
            for word, moves in fitter.sampling.direct(paths, cell.seed).items()
        },
        "undo": {
            (action,): fitter.select(moves, _held(dev, site, dev_undoing.get(action)), action)
            for action, moves in train.undoing(scaffold).items()
        },
    }
