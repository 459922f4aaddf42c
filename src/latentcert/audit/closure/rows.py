"""Recomputes a site's rows of evidence (the probe, steps, paths and round trips), and the errors that they give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.scales import Scales, repeats
from latentcert.audit.closure.site import Site, has_live_predictor, probe_table
from latentcert.audit.figures import finite
from latentcert.audit.findings import Columns, Slack, as_frame, stacked, states_in
from latentcert.audit.forest import Forest, Held, Walks, Word
from latentcert.audit.inference import ROUNDING, Paired, Resampled, Summed, codes, means_within, ratio
from latentcert.audit.ridge import Tall, norms, small_blocks, take
from latentcert.checks.arrays import Array, Floats, Json

Predict = Callable[[Walks, slice], dict[str, Floats]]
"""From walks, and their place in the table, to each contender's endpoints."""
_READS = {"read": "map", "reversed_read": "reversed"}


class Algebra:
    """Which actions commute, overwrite or undo each other: as the study declares, or as train and dev show."""

    def __init__(self, protocol: dict[str, Json], parts: list[Forest], states: int) -> None:
        """Builds each action's table from state to state. `states` is the number of state labels."""
        self.discrete = parts[0].inputs is None
        declared = protocol["commuting"]
        self._declared = None if declared is None else {frozenset(pair) for pair in declared}
        self._inverses = protocol["inverses"]
        # One more entry, always unknown, so that looking up -1 gives -1.
        self._unknown = np.full(states + 1, -1)
        self._every = np.append(np.arange(states), -1)
        self._next: dict[str, Array] = {}
        seen: dict[str, list[Array]] = {}
        for part in parts:
            if part.labels is not None and self.discrete:
                for (action,), walks in part.by_word(part.walks(1, roots_only=False)):
                    seen.setdefault(action, []).append(part.labels[walks.rows])
        for action, pairs in seen.items():
            before, after = np.concatenate(pairs).T
            table = self._next[action] = self._unknown.copy()
            table[before] = after
            table[before[table[before] != after]] = table[-1] = -1
        # There is a table for each pair, so keeping them all would take actions² × states of memory.
        self._after = lru_cache(16)(self._walk)

    def _walk(self, *word: str) -> Array:
        """The state in which a word of actions ends, from each state; -1 where that is unknown."""
        states = self._every
        for action in word:
            states = self._next.get(action, self._unknown)[states]
        return states

    def _orders_agree(self, a: str, b: str) -> Array:
        """Whether both orders of two actions end alike, for each state from which both are known."""
        one, other = self._after(a, b), self._after(b, a)
        return (one == other)[(one >= 0) & (other >= 0)]

    def commute(self, a: str, b: str) -> bool | None:
        """Whether two actions commute; None if nothing is known."""
        if self._declared is not None:
            return frozenset((a, b)) in self._declared
        agree = self._orders_agree(a, b)
        return bool(agree.all()) if len(agree) else None

    def order_matters(self, a: str, b: str, starts: Array, ends: Array) -> Array:
        """Whether the reverse order would have ended elsewhere, for each path of `a` and then `b`."""
        if not self.discrete:
            return np.zeros(len(starts), bool)
        if self._declared is not None:
            otherwise = frozenset((a, b)) not in self._declared
        else:
            agree = self._orders_agree(a, b)
            otherwise = len(agree) > 0 and not agree.any()
        reversed_ends = self._after(b, a)[starts]
        return np.where(reversed_ends >= 0, reversed_ends != ends, otherwise)

    def overwrites(self, a: str, b: str) -> bool:
        """Whether `b` after `a` ends where `b` alone does, from every state that `a` changes."""
        both, alone = self._after(a, b), self._after(b)
        known = (both >= 0) & (alone >= 0) & (self._after(a) != self._after())
        return bool(known.sum() >= 2 and (both == alone)[known].all())

    def inverse(self, a: str, scored: list[str]) -> str | None:
        """The action that undoes `a`, if one is known."""
        if self._inverses is not None:
            return self._inverses.get(a) if self.discrete else None
        starts = np.flatnonzero(self._after(a) >= 0)
        between = self._after(a)[starts]
        for b in scored:
            ends = self._next.get(b, self._unknown)[between]
            if np.count_nonzero(ends >= 0) == np.count_nonzero(ends == starts) >= 2:
                return b
        return None


class SiteRows:
    """Recomputes one site's tables of evidence on a held part, and compares them with the stored ones."""

    def __init__(self, cell: Cell, site: Site, held: Held, algebra: Algebra, on_trial: bool) -> None:
        """Sets up the site. A user's predictions count only where it is `on_trial`, as the primary one."""
        self.site, self.held, self.algebra, self.here = site, held, algebra, held.here
        self.part, self.train, self.points = held.part, held.known[0], held.part.site(site.name)
        self.on_trial, self.live = on_trial, on_trial and has_live_predictor(cell)
        self.given = self.part.bundle.under("predicted") if on_trial else {}
        self.own = self.live or bool(self.given)
        self.repeat = np.zeros(len(self.points), bool)
        """Whether the step that ends in each row repeats one of an earlier part."""
        self.size = site.scales.norm + site.scales.displacement
        self.inverses = cache(self._inverses)
        self.map_width = self.points.shape[1] * (1 if self.part.inputs is None else 1 + 2 * self.part.inputs.shape[1])
        """The most inputs that a map takes."""
        self._states = site.probes.states(self.part) if site.probes else None

    def _name(self, kind: str) -> str:
        """The name under which one of this site's tables is stored: `<kind>/<site>`."""
        return f"{kind}/{self.site.name}"

    def table(self, kind: str) -> pl.DataFrame | None:
        """This site's stored table `<kind>/<site>`; None if there is none."""
        return self.held.table(self._name(kind))

    def returned(self, name: str) -> Array:
        """The answers of the user's live predictor that are stored as `predicted/<name>`."""
        return self.held.evidence.arrays[f"{self.held.prefix}predicted/{name}"]

    def stored(self, kind: str, column: str, rows: slice) -> Array | None:
        """Some rows of a column of this site's stored table; None if it lacks them."""
        return self.held.stored(self._name(kind), column, rows)

    def settle(self, kind: str, mine: pl.DataFrame, slack: Slack | Mapping[str, Slack]) -> pl.DataFrame:
        """Compares a recomputed table with this site's stored one, and returns the one to go on from."""
        return self.held.settle(self._name(kind), mine, slack)

    def slacks(self, mine: pl.DataFrame) -> dict[str, Slack]:
        """How far rounding could move each column of a recomputed table."""
        slacks: dict[str, Slack] = dict.fromkeys(mine.columns, 1e-11 * self.size)
        for place, part in enumerate(self.site.probes.readers["reader"].parts if self.site.probes else ()):
            slack = 0.0 if part.labels is not None else part.blur(np.full((1, 1), 10 * self.size))[0]
            slacks |= {f"state_{place}": 1e-12} | {f"{column}_{place}": slack for column in _READS}
        return slacks

    def _settle(self, kind: str, pieces: list[Columns]) -> pl.DataFrame:
        """Stacks recomputed pieces into a table, and compares it with the stored one."""
        mine = as_frame(stacked(pieces))
        return self.settle(kind, mine, self.slacks(mine))

    def probe(self) -> pl.DataFrame:
        """Recomputes the table of the probes' readings; empty without a state."""
        return probe_table(self.site, self.part, self.held)

    def _predicted(self, walks: Walks, place: slice, **names: str) -> dict[str, Floats]:
        """The user's own predictions for these walks, by column, for each name that has any."""
        if self.live:
            return {column: take(self.returned(name), place) for column, name in names.items()}
        return {column: take(self.given[name], walks.end) for column, name in names.items() if name in self.given}

    def _score(self, kind: str, word: Word, walks: Walks, start: int, predict: Predict) -> Columns:
        """The columns that all tables of walks share, with each contender's distance from the true end."""
        blocks: list[Columns] = []
        probes = self.site.probes if kind != "round_trips" else None
        for rows in small_blocks(len(walks), self.map_width):
            some, place = walks[rows], slice(start + rows.start, start + rows.stop)
            ends = predict(some, place)
            target = take(self.points, some.source if kind == "round_trips" else some.end)
            found = {name: norms(end - target) for name, end in ends.items()}
            if "direct" in ends and "map" in ends:
                found["direct_gap"] = norms(ends["map"] - ends["direct"])
            for column, name in _READS.items():
                if probes and name in ends:
                    points = Tall(len(some), self.points.shape[1], ends[name].__getitem__)
                    found[column] = probes.read("reader", points, 0.0, self.stored(kind, column, place)).values
            blocks.append(found)
        columns = stacked(blocks)
        columns |= {"key": np.array([" → ".join(word)], object).repeat(len(walks)), "row": walks.end}
        columns["unit"] = self.part.unit[walks.source]
        columns["moved"] = self.site.scales.divisors(self.points, walks, self.site.scales.largest_step(word))
        columns["repeat"] = self.repeat[walks.rows[:, 1]]
        return columns if self._states is None else columns | {"state": self._states[walks.end]}

    def _one_step(self, action: str, walks: Walks, place: slice) -> dict[str, Floats]:
        """The ends that the map and each control predict for some steps of one action."""
        maps, scored = self.site.maps, self.site.scored
        h, v, ours = take(self.points, walks.source), self.part.inputs_of(walks), maps.action(action)
        ends = {"map": ours(h, v), "identity": h, "target_mean": maps.target_means[action]}
        for kind, word in (("random", [action]), ("translation", [action]), ("shared", [])):
            if control := maps.get(kind, *word):
                ends[kind] = control(h, v)
        if ours.design and v is not None:
            ends["wrong_action"] = ours(h, 2 * ours.design.input_mean - v)
        elif len(scored) > 1:
            ends["wrong_action"] = maps.action(scored[(scored.index(action) + 1) % len(scored)])(h)
        if self.own:
            ends["fitted"] = ends.pop("map")
            ends |= self._predicted(walks, place, map="one_step")
            if self.live and "wrong_action" in ends:
                ends |= self._predicted(walks, place, wrong_action="wrong_action")
        return ends

    def steps(self) -> pl.DataFrame:
        """Recomputes the table of steps, and marks those that repeat an earlier part's."""
        pieces, start, train = [], 0, self.train
        for action in self.site.scored:
            if not (walks := self.part.steps.get(action)):
                continue
            columns = self._score("steps", (action,), walks, start, partial(self._one_step, action))
            pool = [(part.site(self.site.name), part.steps_of([action]).source) for part in self.held.known]
            claimed = self.stored("steps", "repeat", slice(start, start + len(walks)))
            claimed = np.zeros(len(walks), bool) if claimed is None else claimed.astype(bool)
            radius = self.site.scales.repeat_radius
            columns["repeat"], unchecked = repeats(self.points, walks.source, pool, radius, claimed, columns["map"])
            self.repeat[walks.end] = columns["repeat"]
            if unchecked:
                self.here.on_trust("Near repeats among more than 20,000 sources: a sample was checked, worst first.")
            if self.part.labels is not None and train.labels is not None and train.inputs is None:
                columns["seen"] = np.isin(self.part.labels[walks.source], train.labels[train.steps[action].source])
            pieces.append(columns)
            start += len(walks)
        return self._settle("steps", pieces)

    def _two_steps(self, word: Word, walks: Walks, place: slice) -> dict[str, Floats]:
        """The ends that the composed maps and each control predict for some paths of two actions."""
        maps, h, both = self.site.maps, take(self.points, walks.source), self.part.inputs_of(walks)
        a, b = (maps.action(action) for action in word)
        u, v = (None, None) if both is None else np.hsplit(both, 2)
        last = b(h, v)
        ends = {"map": b(a(h, u), v), "reversed": a(last, u), "last": last}
        if shared := maps.get("shared"):
            ends["shared"] = shared(shared(h))
        direct = maps.get("direct", *word)
        ends["direct"] = direct(h, both) if direct else np.full_like(h, np.nan)
        if self.own:
            ends["fitted"] = ends.pop("map")
            del ends["reversed"], ends["last"]
            ends |= self._predicted(walks, place, map="two_step", reversed="reversed", last="last")
        return ends

    def paths(self) -> pl.DataFrame:
        """Recomputes the table of paths of two different actions."""
        pieces, start, places = [], 0, {action: place for place, action in enumerate(self.site.scored)}
        labels = np.full(len(self.points), -1) if self.part.labels is None else self.part.labels
        for word, walks in self.part.paths.items():
            if set(word) <= places.keys():
                a, b = word
                first, second = sorted((places[a], places[b]))
                columns = self._score("paths", word, walks, start, partial(self._two_steps, word))
                columns["order_matters"] = self.algebra.order_matters(a, b, labels[walks.source], labels[walks.end])
                columns["overwrites"] = np.full(len(walks), self.algebra.overwrites(a, b))
                columns["unordered"] = np.full(len(walks), first * len(places) + second)
                pieces.append(columns)
                start += len(walks)
        if all(np.isnan(columns["direct"]).all() for columns in pieces):
            pieces = [{name: each[name] for name in each if not name.startswith("direct")} for each in pieces]
        return self._settle("paths", pieces)

    def _inverses(self) -> dict[str, str]:
        """The inverse of each scored action whose inverse has a map."""
        found = {action: self.algebra.inverse(action, self.site.scored) for action in self.site.scored}
        maps = self.site.maps
        return {a: b for a, b in found.items() if b is not None and (maps.get("undo", b) or maps.get("action", b))}

    def _round_trip(self, action: str, inverse: str, walks: Walks, place: slice) -> dict[str, Floats]:
        """The points that an action and then its inverse lead to, from the starts of these steps."""
        if self.own:
            return self._predicted(walks, place, map="round_trip")
        back = self.site.maps.get("undo", inverse) or self.site.maps.action(inverse)
        return {"map": back(self.site.maps.action(action)(take(self.points, walks.source)))}

    def round_trips(self) -> pl.DataFrame:
        """Recomputes the table of round trips through each action and its inverse."""
        pieces, start = [], 0
        for action, inverse in self.inverses().items():
            if walks := self.part.steps.get(action):
                predict = partial(self._round_trip, action, inverse)
                pieces.append(self._score("round_trips", (action,), walks, start, predict))
                start += len(walks)
        return self._settle("round_trips", pieces)


@dataclass(frozen=True)
class Walked:
    """The rows of a table of steps, paths or round trips, from which errors are taken."""

    columns: dict[str, Array]
    """The table's columns. States in numbered columns are matrices, and `key` holds places in `keys`."""
    keys: list[str]
    scales: Scales
    kind: str
    """The protocol's kind of error: `relative` or `nrmse`."""

    @classmethod
    def of(cls, table: pl.DataFrame, scales: Scales, kind: str) -> "Walked":
        """Reads a table of walks. `kind` is the protocol's error."""
        if table.is_empty():
            return cls({}, [], scales, kind)
        names = dict.fromkeys(name.rstrip("0123456789").removesuffix("_") for name in table.columns if name != "key")
        columns = {name: states_in(table, name) for name in names} | {"key": codes(table["key"])}
        return cls(columns, table["key"].unique().sort().to_list(), scales, kind)

    def __len__(self) -> int:
        """The number of rows."""
        return len(self["key"])

    def __getitem__(self, column: str) -> Array:
        """The values of a column; empty if the table is."""
        return self.columns[column] if self.columns else np.zeros(0, bool)

    def has(self, column: str) -> bool:
        """Whether these rows have a column called `column`."""
        return column in self.columns

    def where(self, keep: Array) -> "Walked":
        """The rows that a mask or an index picks."""
        return replace(self, columns={name: values[keep] for name, values in self.columns.items()})

    def by_key(self) -> dict[str, "Walked"]:
        """The rows of each action, or of each pair of actions."""
        order = np.argsort(self["key"], kind="stable")
        keys, starts = np.unique(self["key"][order], return_index=True)
        return {self.keys[key]: self.where(rows) for key, rows in zip(keys, np.split(order, starts)[1:], strict=True)}

    @cached_property
    def kept(self) -> "Walked":
        """The rows that repeat no step of an earlier part."""
        return self.where(~self["repeat"])

    @cached_property
    def moving(self) -> "Walked":
        """The rows whose true move is above rounding."""
        return self.where(self.scales.moves(self["moved"]))

    def counted(self, kind: str | None = None) -> "Walked":
        """The rows that count in an error: those that move if its `kind` is "relative", and otherwise all."""
        return self.moving if (kind or self.kind) == "relative" else self

    def counts(self, kind: str) -> Array:
        """A mask of the rows that count in an error: those that move if `kind` is "relative", and otherwise all."""
        return self.scales.moves(self["moved"]) | (kind != "relative")

    def _terms(self, column: str, kind: str) -> Floats:
        """Each row's term in an error: its distance over its move, or its squared distance over the variance."""
        return self[column] / self["moved"] if kind == "relative" else self[column] ** 2 / self.scales.variance

    def error(self, column: str = "map", kind: str | None = None) -> float | None:
        """A contender's error, averaged over actions or pairs; None if it cannot be computed."""
        kind = kind or self.kind
        rows = self.counted(kind)
        if not len(rows) or not rows.has(column):
            return None
        means = means_within(rows._terms(column, kind), rows["key"])
        return finite(float(np.mean(means if kind == "relative" else np.sqrt(means))))

    def summands(self, column: str, kind: str, counts: Array) -> Floats:
        """Two columns, the ratio of whose sums is the error over the rows that count. A guard's kind is `rms`."""
        rows, found = self.where(counts), np.zeros((len(self), 2))
        key = np.unique(rows["key"], return_inverse=True)[1]
        terms = rows[column] ** 2 if kind == "rms" else rows._terms(column, kind)
        if kind != "relative":
            root = np.sqrt(means_within(terms, key))[key]
            terms = np.where(root > 0, (terms / root + root) / 2, 0.0)
        found[counts] = np.column_stack([terms, np.ones(len(terms))]) / np.bincount(key)[key, None]
        return found

    def interval(self, kind: str, column: str, less: str | None = None) -> Resampled | None:
        """The bootstrap interval of a column's error, or of that error minus the error of the column `less`."""
        terms, weights = self.summands(column, kind, self.counts(kind)).T
        others = self.summands(less, kind, self.counts(kind))[:, 0] if less else np.zeros(len(self))

        def error(first: Floats, second: Floats, weight: Floats) -> tuple[Floats, Floats]:
            """The difference of the two errors, and how far rounding could move it."""
            return (first - second) / weight, ROUNDING * (first + second) / weight

        return Summed([terms, others, weights], self["unit"], error).interval()

    def advantage(self, control: str, units: str = "unit") -> Paired:
        """Each unit's mean advantage of the map over a control."""
        rows = self.counted()
        return Paired.of(rows._terms(control, self.kind), rows._terms("map", self.kind), rows[units])

    def ratio_to(self, control: str) -> float | None:
        """The ratio of the map's distance to a control's: RMS within an action or pair, and averaged across them."""
        if not len(self):
            return None
        keys = self["key"]
        ours, theirs = (np.sqrt(means_within(self[column] ** 2, keys)).mean() for column in ("map", control))
        return finite((ours + self.scales.floor) / (theirs + self.scales.floor))

    def ratio_interval(self, control: str) -> Resampled | None:
        """The bootstrap interval of `ratio_to`."""
        every, floor = np.ones(len(self), bool), self.scales.floor
        (ours, weights), (theirs, _) = (self.summands(column, "rms", every).T for column in ("map", control))
        return ratio(ours + floor * weights, theirs + floor * weights, self["unit"]).interval()
