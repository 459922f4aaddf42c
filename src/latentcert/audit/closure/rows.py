"""Recomputes a site's rows of evidence: the probe, steps, paths and round trips."""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import polars as pl

from latentcert.audit.blocks import norms, small_blocks, take
from latentcert.audit.cell import Cell
from latentcert.audit.closure.algebra import Algebra
from latentcert.audit.closure.neighbours import repeats
from latentcert.audit.closure.site import Site, has_live_predictor
from latentcert.audit.columns import Columns, as_frame, stacked
from latentcert.audit.forest import Walks, Word
from latentcert.audit.held import Held
from latentcert.audit.tables import Slack
from latentcert.checks.arrays import Array, Floats

Predict = Callable[[Walks, slice], dict[str, Floats]]
"""From walks, and their place in the table, to each contender's endpoints."""

_READS = {"read": "map", "reversed_read": "reversed"}
_OF_THE_STATE = re.compile(r"(read|state)_\d+$")


class SiteRows:
    def __init__(self, cell: Cell, site: Site, held: Held, algebra: Algebra, on_trial: bool) -> None:
        self.site, self.held, self.algebra, self.here = site, held, algebra, held.here
        self.part, self.train, self.points = held.part, held.known[0], held.part.site(site.name)
        self.live = on_trial and has_live_predictor(cell)
        self.given = self.part.bundle.under("predicted") if on_trial else {}
        self.own = self.live or bool(self.given)
        self.repeat = np.zeros(len(self.points), bool)
        """By the row that a step ends on."""
        self.size = site.scales.norm + site.scales.displacement
        self.inverses = cache(self._inverses)
        self._states = site.readout.states(self.part) if site.readout else None

    def _name(self, kind: str) -> str:
        return f"{kind}/{self.site.name}"

    def table(self, kind: str) -> pl.DataFrame | None:
        return self.held.table(self._name(kind))

    def returned(self, name: str) -> Array:
        """What the live predictor gave."""
        return self.held.evidence.arrays[f"{self.held.prefix}predicted/{name}"]

    def stored(self, kind: str, column: str, rows: slice) -> Array | None:
        return self.held.stored(self._name(kind), column, rows)

    def settle(self, kind: str, mine: pl.DataFrame, slack: Slack | Mapping[str, Slack]) -> pl.DataFrame:
        return self.held.settle(self._name(kind), mine, slack)

    def slacks(self, mine: pl.DataFrame) -> dict[str, Slack]:
        readout = self.site.readout
        return {
            name: readout.slack(name, self.size) if readout and _OF_THE_STATE.search(name) else 1e-11 * self.size
            for name in mine.columns
        }

    def _settle(self, kind: str, pieces: list[Columns]) -> pl.DataFrame:
        mine = as_frame(stacked(pieces))
        return self.settle(kind, mine, self.slacks(mine))

    def probe(self) -> pl.DataFrame:
        if self.site.readout is None:
            return pl.DataFrame()
        claimed = partial(self.stored, "probe", rows=slice(0, int(self.part.plain.sum())))
        return self._settle("probe", [self.site.readout.columns(self.part, self.site.name, claimed)])

    def _predicted(self, walks: Walks, place: slice, **names: str) -> dict[str, Floats]:
        """The user's own predictions, for those columns that have any."""
        if self.live:
            return {column: take(self.returned(name), place) for column, name in names.items()}
        return {column: take(self.given[name], walks.end) for column, name in names.items() if name in self.given}

    def _score(self, kind: str, word: Word, walks: Walks, start: int, predict: Predict) -> Columns:
        """The columns that the tables of walks share."""
        blocks: list[Columns] = []
        probe = self.site.readout.reader if self.site.readout and kind != "round_trips" else None
        inputs = 1 if self.part.inputs is None else 1 + 2 * self.part.inputs.shape[1]
        for rows in small_blocks(len(walks), max(inputs * self.points.shape[1], len(probe.bias) if probe else 0)):
            some, place = walks[rows], slice(start + rows.start, start + rows.stop)
            ends = predict(some, place)
            target = take(self.points, some.source if kind == "round_trips" else some.end)
            found = {name: norms(end - target) for name, end in ends.items()}
            if "direct" in ends and "map" in ends:
                found["direct_gap"] = norms(ends["map"] - ends["direct"])
            for column, name in _READS.items():
                if probe and name in ends:
                    found[column] = probe.read(ends[name], self.stored(kind, column, place))
            blocks.append(found)
        columns = stacked(blocks)
        columns |= {"key": np.array([" → ".join(word)], object).repeat(len(walks)), "row": walks.end}
        columns["unit"] = self.part.unit[walks.source]
        columns["moved"] = self.site.scales.divisors(self.points, walks, self.site.scales.largest_step(word))
        columns["repeat"] = self.repeat[walks.rows[:, 1]]
        return columns if self._states is None else columns | {"state": self._states[walks.end]}

    def _one_step(self, action: str, walks: Walks, place: slice) -> dict[str, Floats]:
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
        return self._settle("paths", pieces)

    def _inverses(self) -> dict[str, str]:
        """Of the scored actions whose inverse has a map."""
        found = {action: self.algebra.inverse(action, self.site.scored) for action in self.site.scored}
        maps = self.site.maps
        return {a: b for a, b in found.items() if b is not None and (maps.get("undo", b) or maps.get("action", b))}

    def _round_trip(self, action: str, inverse: str, walks: Walks, place: slice) -> dict[str, Floats]:
        if self.own:
            return self._predicted(walks, place, map="round_trip")
        back = self.site.maps.get("undo", inverse) or self.site.maps.action(inverse)
        return {"map": back(self.site.maps.action(action)(take(self.points, walks.source)))}

    def round_trips(self) -> pl.DataFrame:
        pieces, start = [], 0
        for action, inverse in self.inverses().items():
            if walks := self.part.steps.get(action):
                predict = partial(self._round_trip, action, inverse)
                pieces.append(self._score("round_trips", (action,), walks, start, predict))
                start += len(walks)
        return self._settle("round_trips", pieces)
