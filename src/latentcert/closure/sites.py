"""Fitting everything that one site needs: its scales, maps, controls and probes."""

from dataclasses import dataclass

import numpy as np

from latentcert.closure.forest import Forest, Moves, Word, lengths
from latentcert.closure.maps import ActionMap, MapFitter, Sample
from latentcert.closure.metrics import STILL, ErrorMetric
from latentcert.closure.scales import Scales, repeat_radius
from latentcert.closure.settings import ClosureCell
from latentcert.numerics.probes import Probe, fit_probe
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats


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
    metric = ErrorMetric.of(cell.protocol.error, displacement, targets.scatter(targets.mean()))

    fitter = MapFitter(array, cell.protocol, metric, cell.seed)
    starts = np.unique(pooled.start)
    spectrum = fitter.spectrum(starts)
    spread = float(np.sqrt(spectrum.values.sum() / len(starts)))
    norm = float(np.hypot(spread, np.linalg.norm(spectrum.mean)))
    scales = Scales(
        norm=norm,
        spread=spread,
        displacement=displacement,
        rounding=train.bundle.facts["precision"][site] / 2 * norm,
        variance=metric.variance,
        repeat_radius=repeat_radius(array, starts, train.units[starts], displacement),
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


def _left_out(train: Forest, labels: list[str], moved: dict[str, Floats], floor: float) -> dict[str, str]:
    states = train.states(labels)
    reasons = {}
    for action, moves in train.steps().items():
        if states is not None and np.array_equal(states[moves.start], states[moves.target]):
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
