"""What a rollout study fits: linear dynamics and probes, in the coordinates of frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Affine, Probe, Ridge, first_best
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State
from latentcert.trajectories.probes import Chosen
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.transitions import ActionCode, actions_at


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
    projected: dict[str, Array] = field(default_factory=dict)
    """For very wide frames, each open part's `rows` that were projected and their `values`, to save doing it again."""

    def coordinates(self, forests: Mapping[str, Forest]) -> dict[int, Coordinates]:
        """The coordinates of these parts, by the `id` of each one's forest, with those that were kept filled in."""
        made = {id(forest): Coordinates(self.frames, forest.at(self.site)) for forest in forests.values()}
        for part in (part for part in forests if f"{part}/rows" in self.projected):
            made[id(forests[part])].fill(self.projected[f"{part}/rows"], self.projected[f"{part}/values"])
        return made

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
        arrays |= prefixed("projected", self.projected)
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
            ActionCode(tuple(facts["actions"]), bundle.arrays["actions/mean"], bundle.arrays["actions/scale"]),
            LinearDynamics(facts["scale"], maps, facts["map_penalties"], bool(facts["actions"])),
            State.from_facts(facts["state"]) if facts["state"] else None,
            {
                name: (Probe(**bundle.under(f"probe/{name}"), labels=None), penalties)
                for name, penalties in facts["probe_penalties"].items()
            },
            bundle.arrays.get("span"),
            bundle.under("projected"),
        )


def within(span: Floats | None, windows: Floats) -> Floats:
    """Windows of coordinates side by side, with each frame projected on a span, if there is one."""
    return windows if span is None else (windows.reshape(-1, len(span)) @ span @ span.T).reshape(windows.shape)
