"""What a closure study is expected to cost. It counts the arithmetic; `benchmarks.estimates` checks the constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from latentcert.inputs.state import state_columns
from latentcert.method import SPLITS, Cost
from latentcert.trajectories.closure.diagnostics import EXPENSIVE
from latentcert.trajectories.closure.diagnostics.context import MOST_ROWS
from latentcert.trajectories.closure.diagnostics.refits import HALVINGS, MOST_CURVE_ROWS
from latentcert.trajectories.closure.fitting import MOST_WALKS
from latentcert.trajectories.closure.settings import Bounds, ClosureProtocol
from latentcert.trajectories.closure.words import LENGTHS

_FLOP, _VALUE, _EIGEN = 2.6e-11, 2e-9, 2e-10
"""Seconds for an operation of a matrix product, for a pass over one number, and for the cube of a decomposed size."""
_REFITS = {"refit_bridge": 8, "references": 12, "entity_conditioning": 12}
"""About how often an expensive diagnostic fits the maps again. The others count as once."""
_USUAL_WORK, _USUAL_SIZE = 0.25, 0.6
"""A map of continuous actions counts as these shares of one of full rank, since `dev` often chooses a low rank."""
_MOST_STARTS = 2_400
"""About how many open starts, and how many held-out ones, the checks on the state take at most."""
_EXPENSIVE = {each.__name__ for each in EXPENSIVE}


@dataclass(frozen=True)
class Variety:
    """How many actions, action components and state variables a dataset has, which its cost grows with."""

    actions: int
    components: int = 0
    scores: int = 0
    """How many scores a probe gives: one for each number of the state, and one for each value of a label."""
    variables: int = 1

    @classmethod
    def of(cls, observations: pl.DataFrame) -> Self:
        """Count the actions, action components and state variables of a table of observations."""
        states = observations.select(state_columns(observations))
        return cls(
            observations["action"].drop_nulls().n_unique() if "action" in observations.columns else 1,
            observations.select(pl.col("^action_.*$")).width,
            sum(column.n_unique() if column.dtype == pl.String else 1 for column in states),
            states.width,
        )


def closure_cost(
    protocol: ClosureProtocol,
    variety: Variety,
    counts: Mapping[str, Mapping[str, int]],
    widths: Sequence[int],
    untrained: bool = False,
) -> Cost:
    """Estimate a cell's time, memory and disk, with diagnostics, from its splits' counts and its sites' widths."""
    # Where steps leave roots alone, most rows are the ends of paths.
    share = 3 if protocol.sources == "roots" else 1
    train, dev, test = (counts[part].get("steps", counts[part]["observations"]) // share for part in SPLITS)
    units = counts["test"]["units"]
    sites = [_SiteCost(protocol, variety, width, train, dev, test, units) for width in widths]
    widest, rows = max(sites, key=lambda site: site.width), sum(count["observations"] for count in counts.values())
    seconds = 0.6 + rows * (1.5e-5 + 2.5e-8 * sum(widths)) + sum(site.seconds for site in sites)
    seconds += widest.as_primary + widest.diagnostics
    # An untrained network is fitted twice at each site, with no direct maps and hardly any scoring.
    seconds += untrained * sum(site.seconds for site in sites)
    maps, evidence = sum(site.maps for site in sites), sum(site.evidence for site in sites)
    of_maps = "Use fewer action components" if variety.components > 1 else "Use a narrower representation"
    starts = bool(variety.scores) * (min(train + dev, _MOST_STARTS) + min(test, _MOST_STARTS))
    memory = {
        "Use fewer rows": 450.0 * rows,
        f"Use fewer than {len(sites)} sites" if len(sites) > 1 else of_maps: 1.3 * maps + widest.room,
        "Use a state with fewer labels": variety.scores * (300.0 * widest.width + 12 * starts),
        "Use fewer actions": 550.0 * variety.actions * starts,
        "Use fewer test rows": 2 * evidence,
    }
    disk = maps + evidence / 2 + rows * (60.0 + 4 * sum(widths))
    return Cost(seconds, 2e8 + sum(memory.values()), disk, max(memory, key=memory.__getitem__))


@dataclass(frozen=True)
class _MapCost:
    """The cost of one map, which is fitted on `rows` rows and takes `features` inputs to `width` outputs."""

    rows: float
    features: int
    width: int

    @property
    def rank(self) -> float:
        """The largest rank that the map's training inputs can have."""
        return min(self.rows, self.features)

    @property
    def _is_tridiagonal(self) -> bool:
        """Whether the map can do without principal axes, as one of continuous actions with enough rows can."""
        return self.rank > self.width

    @property
    def size(self) -> float:
        """The bytes that the fitted map takes."""
        share = _USUAL_SIZE if self.features > self.width else 1.0
        return share * 8 * min(self.rank * (self.features + self.width), self.features * self.width)

    @property
    def room(self) -> float:
        """The bytes that are held for a while to decompose the map's training inputs."""
        is_whole = self.rows <= self.features and not self._is_tridiagonal
        return 8 * (4 * self.rank**2 + (2 * self.rows * self.features if is_whole else 0))

    @property
    def step(self) -> float:
        """The seconds to apply the map to one row."""
        flops = 2 * min(self.rank * (self.features + self.width), self.features * self.width)
        share = _USUAL_WORK if self.features > self.width else 1.0
        return share * (_FLOP * flops + 2 * _VALUE * (self.features + self.width))

    def fit(self) -> float:
        """The seconds to fit the map once."""
        is_wide = self.rows <= self.features
        if self._is_tridiagonal:
            gram = self.rows * (self.width * self.rows if is_wide else self.features**2)
            lifted = 2 * self.rows * self.features
            products, cubed = gram + self.width * (_USUAL_WORK * lifted + 6 * self.rank**2), _EIGEN / 3
        else:
            products, cubed = self.rows * self.rank * (self.features * (3 if is_wide else 1) + 2 * self.width), _EIGEN
        return 5e-4 + _FLOP * products + cubed * self.rank**3 + 4 * _VALUE * self.rows * (self.features + self.width)

    def choose(self, dev: float, penalties: int, decomposed: int) -> float:
        """The seconds to score `penalties` penalties on `dev` rows, with `decomposed` of them tried at every rank."""
        least = min(self.rank, self.width)
        along = self.rank if self._is_tridiagonal else self.features
        errors = 2 * _FLOP * dev * self.rank * (along + self.width + penalties * least)
        return errors + decomposed * (3e-4 + 5e-8 * least**2 + _FLOP * least**2 * (self.rank + 2 * least))


@dataclass(frozen=True)
class _SiteCost:
    """The cost of fitting, scoring and diagnosing one site."""

    protocol: ClosureProtocol
    variety: Variety
    width: int
    train: int
    """The number of steps in `train`. The next two fields count those of `dev` and `test`."""
    dev: int
    test: int
    test_units: int

    def _map(self, rows: float, length: int = 1) -> _MapCost:
        """The cost of a map of words of this length, fitted on so many rows."""
        components = length * self.variety.components
        return _MapCost(max(rows, 1), self.width * (1 + components) + components, self.width)

    @property
    def _action(self) -> _MapCost:
        """The cost of one action's map."""
        return self._map(self.train / self.variety.actions)

    @property
    def _pairs(self) -> int:
        """The number of ordered pairs of distinct actions, and at least 1."""
        return max(self.variety.actions * (self.variety.actions - 1), 1)

    @property
    def _direct(self) -> tuple[int, _MapCost]:
        """How many direct two-action maps are fitted, and the cost of one."""
        return min(self._pairs, self.train, Bounds.pairs), self._map(0.9 * self.train / self._pairs, 2)

    @property
    def _commutators(self) -> int:
        """The number of rows in the table of commutators."""
        return min(self._pairs // 2, Bounds.pairs) * min(self.test, Bounds.probing_starts)

    @property
    def maps(self) -> float:
        """The bytes that all of the site's fitted maps take."""
        count, direct = self._direct
        each = self.variety.actions * 2 * self._action.size
        return each + count * direct.size + 16 * self.width * min(self.width, self.train)

    @property
    def room(self) -> float:
        """The bytes that are held for a while by the site's largest decomposition."""
        return max(self._action.room, self._direct[1].room, _MapCost(self.train, self.width, self.width).room)

    @property
    def evidence(self) -> float:
        """The bytes that the site's tables of evidence take."""
        return 250.0 * self.test + 60.0 * self._commutators

    def _selected(self, fitted: _MapCost, dev: float, every_penalty: bool = True) -> float:
        """The seconds to fit a map and choose its settings on `dev` rows, trying ranks at every penalty or at one."""
        penalties = len(self.protocol.penalties)
        return fitted.fit() + fitted.choose(min(dev, Bounds.dev_walks), penalties, penalties if every_penalty else 1)

    @property
    def seconds(self) -> float:
        """The seconds to fit and score the site."""
        actions, action, (count, direct) = self.variety.actions, self._action, self._direct
        plain = _MapCost(self.train, self.width, self.width)
        fitting = (
            actions * (self._selected(action, self.dev / actions) + action.fit() / 3)
            + count * self._selected(direct, self.dev / self._pairs, every_penalty=False)
            + self._selected(plain, self.dev)
        )
        walks = min(self.dev, MOST_WALKS)
        applied = 9 * self.test + 2 * self._commutators + 3 * walks
        read = 18 * self.dev + 36 * walks + 7 * self.test
        searched = Bounds.spacing_starts * self.train * (2 * _FLOP * self.width + _VALUE)
        return (
            fitting
            + applied * action.step
            + self.test * direct.step
            + read * self.variety.scores * (2 * _FLOP * self.width + _VALUE)
            + searched
            + self.test * min(self.train / actions, 20_000) * 2e-9
            + 5e-4 * (min(self._pairs, self.test) + 2 * min(self._pairs // 2, Bounds.pairs))
            + 0.01 * actions
            + 0.01 * self.variety.variables
        )

    @property
    def as_primary(self) -> float:
        """The further seconds that the site takes if it is the primary one: the state's change, and long words."""
        walks = {length: max(self.test - (length - 1) * self.test_units, 0) for length in LENGTHS[2:]}
        applied = sum(length * min(count, Bounds.probing_starts) for length, count in walks.items())
        if not self.variety.variables:
            return applied * self._action.step
        starts = min(self.train + self.dev, _MOST_STARTS) + min(self.test, _MOST_STARTS)
        reader = _FLOP * 700 * min(self.train, _MOST_STARTS) * self.width
        challenger = 0.2 + starts * (6e-5 + 6e-6 * min(self.variety.scores, 24 * self.variety.variables))
        return (applied + 4 * starts) * self._action.step + reader + challenger

    @property
    def diagnostics(self) -> float:
        """The seconds that the protocol's diagnostics take at this site."""
        wanted, actions = self.protocol.diagnostics, self.variety.actions
        every = wanted == "all"
        named = _EXPENSIVE if every else set() if isinstance(wanted, str) else set(wanted)
        sample, dev = self._map(min(self.train / actions, MOST_ROWS)), min(self.dev / actions, MOST_ROWS)
        seconds = actions * self._selected(sample, dev) * sum(_REFITS.get(name, name in _EXPENSIVE) for name in named)
        seconds += len(named & {"references", "rescues"}) * actions * sample.rows * (1.5e-3 + 1e-5 * self.width)
        if isinstance(wanted, str) or "learning_curve" in wanted:
            counts = (min(self._action.rows, MOST_CURVE_ROWS) / divisor for divisor in HALVINGS)
            fewer = [self._map(count) for count in counts if count < self._action.rows]
            seconds += actions * sum(m.fit() + m.choose(0, 1, 1) for m in fewer)
        if wanted:
            # Longer words have been measured for the claims.
            words = sum(LENGTHS[:2]) * min(self.test, Bounds.probing_starts) + 2 * actions * sample.rows
            seconds += words * self._action.step + 2e-4 * min(self._pairs, self.test) + 0.01 * actions
        return seconds
