"""What is fitted at each site, and how that is stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed, rms
from latentcert.checks.neighbours import median_spacing
from latentcert.checks.resampling import stream
from latentcert.checks.ridge import Affine, Probe, Ridge
from latentcert.checks.spectrum import Matrix
from latentcert.inputs.forest import Forest, Moves, Word, all_rows, lengths
from latentcert.inputs.state import State
from latentcert.trajectories.closure.maps import STILL, ActionMap, Design, ErrorMetric, MapFitter, Sample
from latentcert.trajectories.closure.settings import ClosureCell, ErrorKind, Sampling
from latentcert.trajectories.closure.subspace import Subspace
from latentcert.trajectories.probes import read_state

_REPEAT_SHARE = 0.1
_COPY_SHARE, _COPY_GAP = 0.03, 4


@dataclass(frozen=True)
class Scales:
    """Of a site's training rows."""

    norm: float
    """The RMS length of the starts."""
    spread: float
    """Their RMS distance from their mean."""
    displacement: float
    """The RMS length of a step."""
    rounding: float
    """The error that the dtype alone can put in a start."""
    variance: float
    """Of the scored actions' targets, summed over coordinates."""
    repeat_radius: float
    source_rank: int
    least_share: float = 0.0
    step_sizes: dict[str, float] = field(default_factory=dict)
    """As in `ErrorMetric`."""

    def metric(self, kind: ErrorKind) -> ErrorMetric:
        return ErrorMetric(kind, STILL * self.displacement, self.variance, self.least_share, self.step_sizes)


def repeat_radius(array: Array, starts: Array, units: Array, displacement: float, most: int) -> float:
    """How near a known start a test start must lie to count as the same one."""
    return max(_REPEAT_SHARE * _spacing(array, starts, units, displacement, most), STILL * displacement)


def _spacing(array: Array, starts: Array, units: Array, displacement: float, most: int) -> float:
    """How far apart different starts lie.

    Near copies inside `train` would shrink that to their jitter, and hide the same copies in `test`. They show as
    tight clumps with a gap around them, which starts that are merely dense do not have.
    """
    spacing, clump = median_spacing(array, starts, units, most), _COPY_SHARE * displacement
    if spacing < clump and (apart := median_spacing(array, starts, units, most, clump)) > _COPY_GAP * clump:
        return apart
    return spacing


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


_KINDS = ("action", "random", "translation", "shared", "direct", "undo")


@dataclass(frozen=True)
class Fitted:
    primary: str
    sites: dict[str, SiteFit]
    labels: list[str]
    """The states of `train` and `dev`, sorted."""
    scaffold: str | None
    """The wording of inverse prompts that did best on `dev`."""
    model: str | None
    """What made the representations, where that is known."""
    dev_patches: dict[str, pl.DataFrame]
    """By site: the patches on `dev` that chose the primary site."""
    dev_predictions: dict[str, Array]
    """What a live predictor made of the `dev` walks that chose the reader."""
    directions: Floats | None = None
    """Those that the study gave for its subspace."""

    @property
    def subspaces(self) -> dict[str, Subspace]:
        return {site: fit.subspace for site, fit in self.sites.items() if fit.subspace}

    def to_bundle(self) -> Bundle:
        table = _ArrayTable()
        facts = {
            "primary": self.primary,
            "labels": self.labels,
            "scaffold": self.scaffold,
            "model": self.model,
            "sites": {site: _site_facts(fit, table) for site, fit in self.sites.items()},
        }
        return Bundle(
            table.arrays
            | prefixed("predicted", self.dev_predictions)
            | ({} if self.directions is None else {"directions": self.directions}),
            {f"patches/{site}": rows for site, rows in self.dev_patches.items()},
            facts,
        )

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        facts = bundle.facts
        return cls(
            facts["primary"],
            {site: _site_fit(stored, bundle.arrays) for site, stored in facts["sites"].items()},
            facts["labels"],
            facts["scaffold"],
            facts["model"],
            {name.removeprefix("patches/"): rows for name, rows in bundle.tables.items()},
            bundle.under("predicted"),
            bundle.arrays.get("directions"),
        )


class _ArrayTable:
    """Numbers arrays as they come. Maps that share a decomposition store its axes once."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[int, str] = {}

    def put(self, array: Array) -> str:
        name = self._names.setdefault(id(array), str(len(self._names)))
        self.arrays[name] = array
        return name

    def put_fields(self, record: Any) -> dict[str, str | None] | None:
        if record is None:
            return None
        values = {field.name: getattr(record, field.name) for field in fields(record)}
        return {name: None if array is None else self.put(array) for name, array in values.items()}


def _site_facts(fit: SiteFit, table: _ArrayTable) -> dict[str, Json]:
    return {
        "scales": asdict(fit.scales),
        "left_out": fit.left_out,
        "target_means": {action: table.put(mean) for action, mean in fit.target_means.items()},
        "probes": {name: table.put_fields(probe) for name, probe in fit.probes.items()},
        "probe_penalties": fit.probe_penalties,
        **({"state": fit.state.to_facts()} if fit.state else {}),
        **(
            {"subspace": table.put_fields(fit.subspace), "subspace_variance": fit.subspace_variance}
            if fit.subspace
            else {}
        ),
        "maps": [
            {
                "kind": kind,
                "word": list(word),
                "penalty": fitted.penalty,
                "rank": fitted.rank,
                "rows": fitted.rows,
                "dev_errors": fitted.dev_errors,
                "displacement": table.put_fields(fitted.displacement),
                "design": table.put_fields(fitted.design),
            }
            for kind, maps in fit.maps.items()
            for word, fitted in maps.items()
        ],
    }


def _site_fit(facts: dict[str, Json], arrays: dict[str, Array]) -> SiteFit:
    def fetched(names: dict[str, str | None]) -> dict[str, Any]:
        return {field: None if name is None else arrays[name] for field, name in names.items()}

    maps: dict[str, dict[Word, ActionMap]] = {kind: {} for kind in _KINDS}
    for stored in facts["maps"]:
        maps[stored["kind"]][tuple(stored["word"])] = ActionMap(
            Affine(**fetched(stored["displacement"])),
            Design(**fetched(stored["design"])) if stored["design"] else None,
            *(stored[name] for name in ("penalty", "rank", "rows", "dev_errors")),
        )
    return SiteFit(
        Scales(**facts["scales"]),
        facts["left_out"],
        maps,
        fetched(facts["target_means"]),
        {name: Probe(**fetched(names)) for name, names in facts["probes"].items()},
        facts["probe_penalties"],
        State.from_facts(facts["state"]) if "state" in facts else None,
        Subspace(**fetched(facts["subspace"])) if "subspace" in facts else None,
        facts.get("subspace_variance"),
    )
