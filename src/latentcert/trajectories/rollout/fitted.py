"""What a rollout study fits: the coordinates of frames, linear dynamics and probes."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Affine, Probe, Ridge, first_best
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State
from latentcert.trajectories.probes import Chosen
from latentcert.trajectories.transitions import ActionCode, actions_at

_MOST_COLUMNS, _MOST_COMPONENTS, _SAMPLE = 1_024, 512, 2_048
# The Gram matrix squares the condition number, so a smaller component would be mostly rounding.
_LEAST_EIGENVALUE = 1e-10


def is_projected(history: int, width: int) -> bool:
    """Whether a window of frames of this width is too wide to be used without projecting them."""
    return history * width > _MOST_COLUMNS


def most_components(history: int) -> int:
    """The most principal axes on which frames are projected, with this many frames in a window."""
    return min(_MOST_COMPONENTS, _MOST_COLUMNS // history)


@dataclass(frozen=True)
class Frames:
    """The coordinates in which frames are fitted and read: as they are, or on principal axes if they are wide."""

    mean: Floats | None = None
    axes: Floats | None = None
    """(width, components), orthonormal."""

    @classmethod
    def of(cls, array: Array, history: int) -> Self:
        """Choose the coordinates for training frames, from a sample that is read a block of columns at a time."""
        width = array.shape[1]
        if not is_projected(history, width):
            return cls()
        sample = np.asarray(array[evenly_spaced(len(array), _SAMPLE)])
        mean, blocks = sample.mean(axis=0, dtype=np.float64), list(row_blocks(width, len(sample)))
        gram = np.zeros((len(sample), len(sample)))
        for block in blocks:
            centred = sample[:, block] - mean[block]
            gram += centred @ centred.T
        values, vectors = np.linalg.eigh(gram)
        kept = np.flatnonzero(values > _LEAST_EIGENVALUE * max(values[-1], 0))[::-1]
        kept = kept[: most_components(history)]
        if not len(kept):
            return cls(mean, np.eye(width, 1))
        mix, axes = vectors[:, kept] / np.sqrt(values[kept]), np.empty((width, len(kept)))
        for block in blocks:
            axes[block] = (sample[:, block] - mean[block]).T @ mix
        return cls(mean, axes)

    def __call__(self, frames: Array) -> Floats:
        """Project frames on the coordinates: (..., width) → (..., components)."""
        if self.axes is None:
            return np.asarray(frames, np.float64)
        return ((frames - self.mean).reshape(-1, len(self.axes)) @ self.axes).reshape(*frames.shape[:-1], -1)

    def decode(self, coordinates: Floats) -> Floats:
        """The whole frames that have these coordinates: (..., components) → (..., width)."""
        return coordinates if self.axes is None or self.mean is None else self.mean + coordinates @ self.axes.T


class Coordinates:
    """The coordinates of the frames that some windows hold. Each is projected once, however many hold it."""

    def __init__(self, frames: Frames, array: Array, *windows: Array) -> None:
        """Project the rows of `array` that occur in any of `windows`, if the frames are projected at all."""
        self._values, self._rows = array, None
        if frames.axes is not None:
            self._rows = np.unique(np.concatenate([each.ravel() for each in windows]))
            self._values = np.empty((len(self._rows), frames.axes.shape[1]))
            for block in row_blocks(len(self._rows), array.shape[1]):
                self._values[block] = frames(array[self._rows[block]])

    def __getitem__(self, rows: Array) -> Floats:
        """The coordinates of the frames at these row numbers: (...) → (..., components)."""
        return np.asarray(self._values[rows if self._rows is None else np.searchsorted(self._rows, rows)], np.float64)

    @property
    def width(self) -> int:
        """The number of coordinates of one frame."""
        return self._values.shape[1]

    def side_by_side(self, windows: Array) -> Matrix:
        """A matrix with a row for each window: its frames' coordinates side by side, the oldest first."""
        width = windows.shape[1] * self.width
        return Matrix(len(windows), width, lambda block: self[windows[block]].reshape(-1, width))


@dataclass(frozen=True)
class Steps:
    """The single steps of one part, as windows of `history` + 1 frames, with those frames' coordinates."""

    forest: Forest
    coordinates: Coordinates
    windows: Array


@dataclass(frozen=True)
class LinearDynamics:
    """A ridge model of the next frame's displacement, from the last frames and their actions."""

    scale: float
    """The RMS of the frames about their mean, for each coordinate. It puts them on a par with the actions."""
    maps: list[Affine]
    """One for each discrete action, or one for continuous actions."""
    penalties: list[float]
    discrete: bool

    @classmethod
    def fit(cls, code: ActionCode, train: Steps, dev: Steps) -> Self:
        """Fit the maps on `train`, choosing each one's penalty on `dev`."""
        starts = train.coordinates.side_by_side(train.windows[:, -2:-1])
        scale = float(np.sqrt(starts.scatter(starts.mean()) / starts.width)) or 1.0
        dynamics = cls(scale, [], [], bool(code.names))
        for fitting, choosing in zip(dynamics._by_map(code, train), dynamics._by_map(code, dev), strict=True):
            ridge = Ridge.of(Spectrum.of(fitting[0]), fitting[1])
            dynamics.penalties.append(_best_penalty(ridge, *choosing))
            dynamics.maps.append(ridge.fit(dynamics.penalties[-1]))
        return dynamics

    def _features(self, frames: Floats, actions: Floats) -> Floats:
        """A map's inputs, from frames (n, history, components) and actions (n, history, columns).

        A discrete last action is no input, since it picks the map.
        """
        actions = actions[:, :-1] if self.discrete else actions
        return np.hstack([frames.reshape(len(frames), -1) / self.scale, actions.reshape(len(frames), -1)])

    def _by_map(self, code: ActionCode, steps: Steps) -> list[tuple[Matrix, Matrix]]:
        """The inputs and the target displacements of the steps that belong to each map."""
        forest, at, frames = steps.forest, steps.coordinates, steps.windows.shape[1] - 1
        width = frames * at.width + (frames - self.discrete) * len(code.names or code.mean)

        def matrices(rows: Array) -> tuple[Matrix, Matrix]:
            """The inputs and the target displacements of these windows, read on demand."""
            return (
                Matrix(
                    len(rows), width, lambda b: self._features(at[rows[b, :-1]], code(actions_at(forest, rows[b, 1:])))
                ),
                Matrix(len(rows), at.width, lambda b: at[rows[b, -1]] - at[rows[b, -2]]),
            )

        if not self.discrete:
            return [matrices(steps.windows)]
        last = forest.action_codes(tuple(code.names))[steps.windows[:, -1]]
        return [matrices(steps.windows[last == index]) for index in range(len(code.names))]

    def roll(self, context: Floats, actions: Floats) -> Floats:
        """Predict k frames (n, k, components) from a context (n, history, components) and its actions.

        The actions are (n, history − 1 + k, columns). A discrete action with no map leaves the frame as it is.
        """
        history, steps = context.shape[1], actions.shape[1] - context.shape[1] + 1
        frames = np.concatenate([context, np.empty((len(context), steps, context.shape[2]))], axis=1)
        for step in range(steps):
            features = self._features(frames[:, step : step + history], actions[:, step : step + history])
            following = frames[:, step + history]
            following[:] = frames[:, step + history - 1]
            for index, fitted in enumerate(self.maps):
                rows = actions[:, step + history - 1, index] > 0 if self.discrete else slice(None)
                following[rows] += fitted(features[rows])
        return frames[:, history:]


def _best_penalty(ridge: Ridge, features: Matrix, moved: Matrix) -> float:
    """The ridge penalty with the lowest relative error on these steps, or a default if none of them moves."""
    missed, total = np.zeros(len(PENALTIES)), 0.0
    for block in features.slices():
        targets = moved.read(block)
        missed += ridge.squared_errors(features.read(block), targets, PENALTIES, [None]).sum(axis=(1, 2))
        total += float(np.square(targets).sum())
    return PENALTIES[first_best(np.sqrt(missed / total))[0]] if total else PENALTY_WITHOUT_DEV


@dataclass(frozen=True)
class Fitted:
    """Everything that a rollout study fits on `train` and `dev`, at the site on trial."""

    site: str
    sizes: dict[str, float]
    """The training steps' `spread`, `displacement` and `rounding`."""
    frames: Frames
    code: ActionCode
    dynamics: LinearDynamics
    state: State | None
    probes: Chosen
    """The probes `true`, `permuted` and `reader`, where there is a state."""
    span: Floats | None = None
    """(components, rank), orthonormal: the only directions that the reader uses, if the model outputs no others."""

    def to_bundle(self) -> Bundle:
        """Pack the fits as arrays and JSON facts, for storing."""
        records: dict[str, Any] = {"frames": self.frames}
        records |= {f"map/{index}": fitted for index, fitted in enumerate(self.dynamics.maps)}
        records |= {f"probe/{name}": probe for name, (probe, _) in self.probes.items()}
        arrays = {
            f"{name}/{each.name}": array
            for name, record in records.items()
            for each in (fields(record) if record else ())
            if (array := getattr(record, each.name)) is not None
        }
        facts = {
            "site": self.site,
            "sizes": self.sizes,
            "actions": list(self.code.names),
            "scale": self.dynamics.scale,
            "map_penalties": self.dynamics.penalties,
            "state": self.state and self.state.to_facts(),
            "probe_penalties": {name: penalties for name, (_, penalties) in self.probes.items()},
        }
        arrays |= {} if self.span is None else {"span": self.span}
        return Bundle(arrays | {"actions/mean": self.code.mean, "actions/scale": self.code.scale}, facts=facts)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Rebuild the fits that `to_bundle` packed."""
        facts = bundle.facts
        maps = [Affine(**bundle.under(f"map/{index}")) for index in range(len(facts["map_penalties"]))]
        return cls(
            facts["site"],
            facts["sizes"],
            Frames(**bundle.under("frames")),
            ActionCode(tuple(facts["actions"]), **bundle.under("actions")),
            LinearDynamics(facts["scale"], maps, facts["map_penalties"], bool(facts["actions"])),
            State.from_facts(facts["state"]) if facts["state"] else None,
            {
                name: (Probe(**bundle.under(f"probe/{name}"), labels=None), penalties)
                for name, penalties in facts["probe_penalties"].items()
            },
            bundle.arrays.get("span"),
        )


def within(span: Floats | None, windows: Floats) -> Floats:
    """Windows of coordinates side by side, with each frame projected on a span, if there is one."""
    return windows if span is None else (windows.reshape(-1, len(span)) @ span @ span.T).reshape(windows.shape)
