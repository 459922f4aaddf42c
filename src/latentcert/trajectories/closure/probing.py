"""Closure's linear probes: fitting them, and reading states with them. An angle may be read by its cosine and sine."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.ridge import Probe
from latentcert.checks.spectrum import Matrix, Moments
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.probes import Labelled, fit_probes, read_state
from latentcert.trajectories.space import Quantity, Space, per_variable


@dataclass(frozen=True)
class Probes:
    """A site's linear probes of the state.

    Each has the scores of the state's variables, and after them those of the columns of each angle and quaternion.
    """

    space: Space
    lows: tuple[float, ...]
    """For each quantity, where the range of an angle begins in the user's data."""
    turned: tuple[bool, ...]
    """For each quantity, whether it is read from the scores of its columns, and not from its own."""
    fitted: dict[str, Probe] = field(default_factory=dict)
    """The `true` probe, its `permuted` control, and the `reader`, which reads predictions."""
    penalties: dict[str, list[float]] = field(default_factory=dict)
    """Each probe's penalty for each variable, and then for each further column."""

    @classmethod
    def of(
        cls,
        state: State,
        train: Forest,
        dev: Forest,
        site: str,
        walks: Sequence[Labelled],
        seed: int,
        moments: Moments | None,
    ) -> Self:
        """Fit the probes on `train`. `true` and `permuted` are chosen on `dev`, and `reader` on the ends of `walks`.

        `moments` are those of the ordinary rows of `train`, if they are known.
        """
        states = state.encode(train.table)
        space = Space.of(state, states[train.ordinary_walks(1)])
        blank = cls(space, tuple(_low(space, each, states) for each in space.quantities), (False,) * len(space))
        known, held = (_ordinary_rows(state, forest, site) for forest in (train, dev))
        known = replace(known[0], moments=moments), known[1]
        candidates, chosen = fit_probes(blank._scored, *blank._extended(known), blank._extended(held), seed)
        chosen["reader"] = candidates.best([blank._extended(each) for each in walks])
        fitted, penalties = ({name: each[part] for name, each in chosen.items()} for part in (0, 1))
        plain = cls(space, blank.lows, blank.turned, fitted, penalties)  # type: ignore[arg-type]
        if not plain._is_round.any():
            return plain
        # A latent may hold the wrapped angle itself, of which the cosine and sine are no linear function.
        turned, rows = replace(plain, turned=tuple(plain._is_round.tolist())), held if len(held[1]) else known
        return replace(plain, turned=tuple((turned._losses(rows) < plain._losses(rows)).tolist()))

    @classmethod
    def from_facts(
        cls, state: State, quantities: list[Json] | None, fitted: dict[str, Probe], penalties: dict[str, list[float]]
    ) -> Self:
        """Rebuild the probes from stored `quantities`. An earlier release stored none, and knew no angles."""
        stored = quantities or [
            {"name": variable.name, "kind": "number" if variable.labels is None else "label", "variables": [place]}
            | {"period": 0.0, "scale": 1.0, "low": 0.0, "turned": False}
            for place, variable in enumerate(state)
        ]
        found = (Quantity(q["name"], q["kind"], tuple(q["variables"]), q["period"], q["scale"]) for q in stored)
        lows, turned = (tuple(each[key] for each in stored) for key in ("low", "turned"))
        return cls(Space(state, tuple(found)), lows, turned, fitted, penalties)

    def quantities(self) -> list[Json]:
        """What is judged as one variable, and how each is read, as JSON for storing."""
        return [
            asdict(quantity) | {"variables": list(quantity.variables), "low": low, "turned": turned}
            for quantity, low, turned in zip(self.space.quantities, self.lows, self.turned, strict=True)
        ]

    def columns(self) -> list[Array]:
        """For each quantity, the places of the scores from which it is read."""
        owners = np.repeat(np.arange(len(self.space.state)), self.space.state.widths)
        further = self.space.owner[self._is_round[self.space.owner]]
        return [
            len(owners) + np.flatnonzero(further == place)
            if turned
            else np.flatnonzero(np.isin(owners, each.variables))
            for place, (each, turned) in enumerate(zip(self.space.quantities, self.turned, strict=True))
        ]

    def read(self, h: Floats, probe: str = "reader") -> Floats:
        """The encoded states (n, variables) that the named probe reads from representations h."""
        state, scores = self.space.state, read_state(self._scored, self.fitted[probe], h)
        states = scores[:, : len(state)]
        if not any(self.turned):
            return states
        columns = self.space.embed(states)
        columns[:, self._is_round[self.space.owner]] = np.nan_to_num(scores[:, len(state) :])
        nearest = self.space.nearest(columns)
        for quantity, low, turned in zip(self.space.quantities, self.lows, self.turned, strict=True):
            if turned:
                states[:, quantity.variables] = nearest[:, quantity.variables]
            if turned and quantity.kind == "angle":
                variable, angles = state.variables[quantity.variables[0]], states[:, quantity.variables[0]]
                angles[:] = ((variable.decode(angles) - low) % quantity.period + low - variable.mean) / variable.scale
        return states

    @cached_property
    def _is_round(self) -> Array:
        """Which quantities are angles or quaternions."""
        return np.array([quantity.kind not in ("number", "label") for quantity in self.space.quantities])

    @cached_property
    def _scored(self) -> State:
        """All that the probes give a score for: the state's variables, and a number for each further column."""
        return State(self.space.state.variables + (Variable(""),) * int(self._is_round[self.space.owner].sum()))

    def _extended(self, sample: Labelled) -> Labelled:
        """A sample whose states are followed by the columns of their angles and quaternions."""
        rows, states = sample
        further = self._is_round[self.space.owner]
        if not further.any() or not len(states):
            return rows, np.hstack([states, np.empty((len(states), further.sum()))])
        return rows, np.hstack([states, self.space.embed(states)[:, further]])

    def _losses(self, sample: Labelled) -> Floats:
        """For each quantity, the summed squared distance between these rows' states and what `true` reads."""
        rows, states = sample
        read = np.vstack([self.read(rows.read(block), "true") for block in rows.slices()])
        return per_variable(np.square(self.space.embed(read) - self.space.embed(states)).sum(axis=0), self.space.owner)


def _ordinary_rows(state: State, forest: Forest, site: str) -> Labelled:
    """The representations and encoded states of a forest's ordinary rows."""
    rows = np.flatnonzero(forest.ordinary)
    return Matrix.of(forest.at(site), rows), state.encode(forest.table)[rows]


def _low(space: Space, quantity: Quantity, states: Floats) -> float:
    """Where an angle's range begins in these training states: at the nearest half turn. 0 for any other quantity."""
    if quantity.kind != "angle":
        return 0.0
    place, half = quantity.variables[0], quantity.period / 2
    middle = np.quantile(space.state.variables[place].decode(states[:, place]), [0.002, 0.998]).mean()
    return float((np.round(middle / half) - 1) * half)
