"""The claims `one_step`, `composition`, `inverse` and `commutativity`, from their rows of evidence."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
from scipy.stats import mannwhitneyu

from latentcert.audit.cell import Cell
from latentcert.audit.closure.arguments import by_value, values_of
from latentcert.audit.closure.combinations import among, search
from latentcert.audit.closure.rows import SiteRows, Walked
from latentcert.audit.closure.scales import MOST_WORD_STARTS, Pair, commutator_pairs
from latentcert.audit.closure.state import State
from latentcert.audit.closure.words import long_words
from latentcert.audit.figures import Near, Stage, difference, passes_by_value
from latentcert.audit.forest import spread_evenly
from latentcert.audit.inference import Paired, Summed, adjusted, bounded_ratio, widened
from latentcert.audit.ridge import norms, squares, take
from latentcert.audit.state.variables import changing
from latentcert.checks.arrays import Array, Floats
from latentcert.checks.records import Origin

_STEP_CONTROLS = ("identity", "random", "translation", "shared", "target_mean", "wrong_action", "fitted")
_PATH_CONTROLS = ("reversed", "last", "shared", "fitted")
_COMMUTATIVITY = "commutativity"


class Dynamics:
    """Adds the checks of `one_step`, `composition` and `inverse` at one site to a stage."""

    def __init__(self, stage: Stage, cell: Cell, rows: SiteRows) -> None:
        """Recomputes the site's steps, paths and round trips, and adds the checks of `state_available`."""
        self.stage, self.cell, self.rows, self.gates = stage, cell, rows, cell.gates
        self.site, self.train, self.test = rows.site, rows.train, rows.part
        self._models = cell.gates["models"]
        self._declared = cell.protocol["commuting"] is not None
        self.steps, self.paths, self._trips = (
            Walked.of(table, self.site.scales, cell.protocol["error"])
            for table in (rows.steps(), rows.paths(), rows.round_trips())
        )
        self._state = State(stage, cell, rows)
        self._tests: list[tuple[str, dict[str, str], float]] = []
        """The name, scope and p-value of each test that waits to be adjusted across actions."""

    @property
    def readable(self) -> bool:
        """Whether the state can be read at this site."""
        return self._state.readable

    def _guard(self, claim: str, rows: Walked) -> None:
        """Adds a claim's checks on the state or, where it is not readable, those that stop a drift from passing."""
        self._state.check(1 if claim == "one_step" else 2)
        if rows.has("shared"):
            self.stage.measure(f"{claim}.shared_ratio", rows.ratio_to("shared"))
        controls = {"guard_shared": "shared"} | ({"guard_action": "wrong_action"} if self.rows.live else {})
        for name, control in controls.items():
            if rows.has(control) and not self._state.readable:
                value, interval = rows.ratio_to(control), widened(rows.ratio_interval(control), self._models)
                self.stage.check(claim, name, value, "<", self.gates["shared_ratio"], "ours", interval=interval)
        if short := self._state.short_of_steps():
            enough = set(self.site.scored) - short
            self.stage.checks[claim] = [
                replace(check, excused=check.scope.get("action") not in enough) for check in self.stage.checks[claim]
            ]

    def _error(
        self, claim: str, name: str, rows: Walked, kind: str, gate: str, scope: dict[str, str] | None = None
    ) -> None:
        """Adds the check that the map's error on these rows is under a gate."""
        error = rows.error(kind=kind)
        interval = None if error is None else widened(rows.interval(kind, "map"), self._models)
        self.stage.check(claim, name, error, "<", self.gates[gate], scope=scope, interval=interval)

    def _errors(self, claim: str, rows: Walked, controls: tuple[str, ...]) -> None:
        """Records as metrics the map's relative error and NRMSE on these rows, and each control's error."""
        for kind in ("relative", "nrmse"):
            self.stage.measure(f"{claim}.{kind}", rows.error(kind=kind))
        for control in filter(rows.has, controls):
            self.stage.measure(f"{claim}.control.{control}", rows.error(control))

    def one_step(self) -> None:
        """Adds the checks and metrics of the claim `one_step`."""
        stage, kept = self.stage, self.steps.kept
        by_action = kept.by_key()
        errors = {action: rows.error() for action, rows in by_action.items()}
        rare = False
        checked, searched = self._checked(kept, by_action)
        for action, rows in checked.items():
            scope = {"action": action}
            if rows is None or rows.error() is None:
                stage.untestable("one_step", "error", scope)
                continue
            self._error("one_step", "error", rows, rows.kind, "one_step_error", scope)
            if len(np.unique(rows.counted()["unit"])) < self.gates["min_units"]:
                rare = True
            else:
                self._controls(rows, scope)
        if rare:
            self._controls(kept, {})
        self._across_actions()
        if searched:
            search(stage, self.cell, "one_step", searched)
        if "one_step" not in stage.checks:
            stage.untestable("one_step", "error")
        self._guard("one_step", kept)
        self._errors("one_step", kept, _STEP_CONTROLS)
        stage.measure("one_step.worst_action", max((e for e in errors.values() if e is not None), default=None))
        stage.measure("one_step.steps", len(kept))
        stage.measure("one_step.left_out.repeats", len(self.steps) - len(kept))
        stage.measure("one_step.left_out.still", len(kept) - len(kept.moving))
        stage.measure("one_step.left_out.actions", len(self.train.steps) - len(self.site.scored))
        if len(kept) and kept.has("seen"):
            stage.measure("one_step.seen_share", kept["seen"].mean())
            stage.measure("one_step.unseen_error", kept.where(~kept["seen"]).error())

    def _checked(self, kept: Walked, by_action: dict[str, Walked]) -> tuple[dict[str, Walked | None], Walked | None]:
        """The steps of each action that is checked, or of each value of an argument; and those that are searched."""
        untrained = dict.fromkeys(sorted(self.test.steps.keys() - {*self.train.steps, *self.site.maps.held_out}))
        if not (values := values_of(self.test)):
            return {action: by_action.get(action) for action in self.site.scored} | untrained, None
        checked = {value: among(kept, set(labels)) for value, labels in by_value(values, self.site.scored).items()}
        return untrained | checked, among(kept, by_action.keys() - checked.keys())

    def _controls(self, rows: Walked, scope: dict[str, str]) -> None:
        """Adds the checks that the map beats its controls, on one action's steps or with no scope on all."""
        gate = self.gates["one_step_error"]
        translation = rows.error("translation")
        waived = translation is not None and translation < gate
        if translation is not None and abs(translation - gate) <= 1e-12 * gate:
            made = [(check["name"], check["scope"]) for check in self.stage.claimed.checks.get("one_step", [])]
            waived = ("beats_random", scope) not in made
        for control in ("identity",) if waived else ("identity", "random", "translation"):
            p = rows.advantage(control).p(self.gates["min_units"])
            if scope and p is not None:
                self._tests.append((f"beats_{control}", scope, p))
            else:
                origin: Origin = "paper" if scope else "ours"
                self.stage.check("one_step", f"beats_{control}", p, "<=", self.gates["alpha"], origin, scope)

    def _across_actions(self) -> None:
        """Adds the waiting tests as checks of their q-values. Actions that are short of steps are adjusted apart."""
        short = self._state.short_of_steps()
        families: dict[tuple[str, bool], list[tuple[dict[str, str], float]]] = {}
        for name, scope, p in self._tests:
            families.setdefault((name, scope["action"] in short), []).append((scope, p))
        for (name, _), tests in families.items():
            for (scope, _), q in zip(tests, adjusted([p for _, p in tests]), strict=True):
                self.stage.check("one_step", name, q, "<=", self.gates["alpha"], scope=scope)

    def composition(self) -> None:
        """Adds the checks and metrics of the claim `composition`."""
        stage, kept = self.stage, self.paths.kept
        if kept.error() is None:
            stage.untestable("composition", "error")
            return
        self._error("composition", "error", kept, kept.kind, "composition_error")
        if self.rows.on_trial and passes_by_value(stage.checks["composition"][0]):
            long_words(stage, self.cell, self.rows)
        self._errors("composition", kept, _PATH_CONTROLS)
        stage.measure("composition.paths", len(kept))
        self._direct(kept)
        self._order(kept.counted())
        overwritten = kept.where(kept["overwrites"])
        if len(overwritten.counted()):
            cost = difference(overwritten.error(), overwritten.error("last"))
            stage.measure("composition.overwrite_cost", cost)
            interval = None if cost is None else widened(overwritten.interval(kept.kind, "map", "last"), self._models)
            gate = self.gates["overwrite_slack"]
            stage.check("composition", "overwrite_cost", cost, "<=", gate, "ours", interval=interval)
        self._guard("composition", kept)

    def _direct(self, kept: Walked) -> None:
        """Adds the check on the gap between two composed maps and the map that was fitted directly on their pair."""
        if kept.has("direct"):
            self.stage.measure("composition.control.direct", kept.where(np.isfinite(kept["direct"])).error("direct"))
        fitted_on = {" → ".join(word): len(walks) for word, walks in self.train.paths.items()}
        gaps, left_out, doubtful = {}, 0, []
        for key, rows in kept.by_key().items():
            direct, ours, gap = rows.error("direct"), rows.error(), rows.error("direct_gap")
            if ours is None:
                continue
            if direct is None or gap is None:
                left_out += 1
                continue
            underfitted = fitted_on[key] <= self.site.scales.source_rank
            if underfitted and abs(direct - ours) <= 1e-14 * ours and (rows["direct"] != rows["map"]).any():
                doubtful.append(gap)
            if underfitted and direct > ours:
                left_out += 1
            else:
                gaps[kept.keys.index(key)] = gap
        self.stage.measure("composition.left_out.direct_pairs", Near(left_out, len(doubtful)))
        if gaps:
            values = list(gaps.values())
            gap = Near(np.mean(values), np.ptp(values + doubtful) * min(1, len(doubtful) / len(gaps)))
            self.stage.measure("composition.direct_gap", gap)
            if not self.rows.own:
                counted = kept.where(np.isin(kept["key"], list(gaps)))
                interval = widened(counted.interval(kept.kind, "direct_gap"), self._models)
                self.stage.check("composition", "direct_gap", gap, "<", self.gates["direct_gap"], interval=interval)

    def _order(self, counted: Walked) -> None:
        """Adds the checks that the maps predict better in the true order than in the reverse."""
        stage, gates = self.stage, self.gates
        units = len(np.unique(counted.where(counted["order_matters"])["unit"]))
        gated = units >= (1 if self._declared else max(gates["min_units"], 1))
        if not counted.has("reversed"):
            if gated:
                stage.untestable("composition", "beats_reversed")
            return
        rows = counted.where(counted["order_matters"]) if gated else counted
        advantage = rows.advantage(
            "reversed", "unordered" if len(set(rows["unordered"])) >= gates["min_units"] else "unit"
        )
        found = self._order_gain(rows)
        gain, interval = (found.value(), widened(found.interval(), self._models)) if found else (None, None)
        stage.measure("composition.order_advantage", difference(rows.error("reversed"), rows.error()))
        stage.measure("composition.order_p", advantage.p())
        stage.measure("composition.order_dz", advantage.dz())
        stage.measure("composition.order_probe_gain", gain)
        if rows.kind == "relative":
            stage.measure_interval("composition.order_advantage", advantage.interval())
        if gated:
            p = advantage.p(gates["min_units"])
            stage.check("composition", "beats_reversed", p, "<=", gates["alpha"])
            if self._state.readable:
                stage.check("composition", "order_probe_gain", gain, ">=", gates["order_probe_gain"], interval=interval)

    def _order_gain(self, rows: Walked) -> Summed | None:
        """How much better the state is read from the true order's prediction than from the reverse's."""
        if (probes := self.site.probes) is None or not rows.has("read"):
            return None
        changes, judged = (
            changing(probes.variables, self.train) | changing(probes.variables, self.test),
            probes.space.judged,
        )
        counted = [each for each in judged if changes[each.places].any()] or judged
        ours, theirs = (
            np.sum([squares(each.columns(rows["state"]) - each.columns(rows[name])) for each in counted], axis=0)
            for name in ("read", "reversed_read")
        )
        if all(variable.labels for variable in probes.variables):
            gained = np.subtract(ours == 0, theirs == 0, dtype=float)
            return bounded_ratio(gained, np.ones(len(rows)), np.zeros(len(rows)), rows["unit"])
        return bounded_ratio(theirs - ours, theirs, theirs + ours, rows["unit"])

    def inverse(self, scaffold: str | None) -> None:
        """Adds the checks and metrics of the claim `inverse`: an action and its inverse lead back to the start."""
        stage, test, inverses = self.stage, self.test, self.rows.inverses()
        if not inverses:
            stage.untestable("inverse", "round_trip")
            return
        kept = self._trips.kept
        by_action = kept.by_key()
        for action in inverses:
            walked = by_action.get(action, replace(kept, columns={}))
            self._error("inverse", "round_trip", walked, "relative", "inverse_error", {"action": action})
        stage.measure("inverse.error", kept.error(kind="relative"))
        stage.measure("inverse.nrmse", kept.error(kind="nrmse"))
        if not test.has_answers:
            return
        rows = np.flatnonzero(test.in_scaffold(scaffold))
        if scaffold is None:
            undone = [walks.end for (a, b), walks in test.by_word(test.walks(2, False)) if inverses.get(a) == b]
            rows = np.concatenate([rows, *undone])
        stage.measure("inverse.behaviour", test.accuracy(rows))
        stage.check("inverse", "behaviour", test.accuracy(rows), ">=", self.gates["behaviour"], prerequisite=True)


def commutativity(stage: Stage, cell: Cell, rows: SiteRows, steps: Walked) -> None:
    """Adds the checks that the maps' commutators are larger for actions that do not commute."""
    maps, triples = rows.site.maps, cell.protocol["matched_pairs"]
    if triples:
        triples = [triple for triple in triples if all(maps.get("action", action) for action in triple)]
        pairs = {(a, other): other == c for a, b, c in triples for other in (b, c)}
        known: dict[Pair, bool | None] = dict(pairs)
    else:
        known = {pair: rows.algebra.commute(*pair) for pair in itertools.combinations(rows.site.scored, 2)}
        known = commutator_pairs(known, cell.seed)
    sources = np.unique(rows.part.parent[steps.kept["row"].astype(np.int64)])
    sources = sources[spread_evenly(len(sources), MOST_WORD_STARTS)]
    if not rows.algebra.discrete or not len(sources) or (rows.own and not rows.live):
        known = {}
    table = _table(rows, known, sources)
    values = dict(zip(known, table["commutator"].to_numpy().reshape(len(known), -1), strict=True)) if known else {}
    if triples and values:
        _matched(stage, cell, [(values[a, b], values[a, c]) for a, b, c in triples], rows.part.unit[sources])
        return
    apart, together = (
        np.array([values[pair].mean() for pair in known if known[pair] is kind]) for kind in (False, True)
    )
    if not len(apart) or not len(together):
        stage.untestable(_COMMUTATIVITY, "auroc")
        return
    auroc, p = _ranking(stage, apart, together)
    stage.measure(f"{_COMMUTATIVITY}.p", p)
    if 1 / math.comb(len(apart) + len(together), len(apart)) >= cell.gates["alpha"]:
        stage.untestable(_COMMUTATIVITY, "rank_test", origin="ours")
        return
    stage.check(_COMMUTATIVITY, "auroc", auroc, ">=", cell.gates["commutator_auroc"])
    stage.check(_COMMUTATIVITY, "rank_test", p, "<", cell.gates["alpha"], "ours")


def _table(rows: SiteRows, known: dict[Pair, bool | None], sources: Array) -> pl.DataFrame:
    """Recomputes the table of commutators: for each pair and start, the relative distance between its two orders."""
    h, maps, scales = take(rows.points, sources), rows.site.maps, rows.site.scales
    moved = cache(lambda action: maps.action(action)(h))
    found, slack = [np.zeros(0)], [np.zeros(0)]
    for number, (a, b) in enumerate(known):
        one, other = maps.action(b)(moved(a)), maps.action(a)(moved(b))
        composed, single = (
            np.mean([norms(end - h) for end in ends], axis=0) for ends in ((one, other), (moved(a), moved(b)))
        )
        divisor = np.maximum(np.maximum(composed, single), scales.floor)
        commutator = norms(one - other) / divisor
        if rows.live:
            rows.here.on_trust("The live predictor's commutators: its outputs for them are not stored.")
            claimed = rows.stored("commutators", "commutator", slice(number * len(h), (number + 1) * len(h)))
            commutator = commutator if claimed is None else claimed
        slack.append(1e-11 * (scales.norm + scales.displacement) / divisor)
        found.append(commutator)
    pairs = pl.DataFrame(
        [(a, b, commute) for (a, b), commute in known.items()],
        {"a": pl.String, "b": pl.String, "commute": pl.Boolean},
        orient="row",
    )
    mine = pairs[np.arange(len(known)).repeat(len(h))].with_columns(
        row=np.tile(sources, len(known)),
        unit=np.tile(rows.part.unit[sources], len(known)),
        commutator=np.concatenate(found),
    )
    return rows.settle("commutators", mine, np.concatenate(slack))


def _ranking(stage: Stage, apart: Floats, together: Floats) -> tuple[float, float]:
    """Records and returns the AUROC of non-commuting over commuting pairs, with its Mann-Whitney p-value.

    Means that differ only in their last digits may rank either way, or tie.
    """
    method = "exact" if len(apart) * len(together) <= 2500 else "asymptotic"
    untied = [values * (1 + 1e-13 * np.linspace(0, 1, len(values))) for values in (apart, together)]
    readings = [(apart, together), (untied[0] * (1 - 1e-12), untied[1]), (untied[0] * (1 + 1e-12), untied[1])]
    readings += [(apart.round(12), together.round(12))] * (method == "asymptotic")
    tests = [mannwhitneyu(*reading, alternative="greater", method=method) for reading in readings]
    areas, ps = [test.statistic / (len(apart) * len(together)) for test in tests], [test.pvalue for test in tests]
    auroc = Near(areas[0], np.ptp(areas))
    stage.measure(f"{_COMMUTATIVITY}.auroc", auroc)
    stage.measure(f"{_COMMUTATIVITY}.commuting", together.mean())
    stage.measure(f"{_COMMUTATIVITY}.non_commuting", apart.mean())
    return auroc, Near(ps[0], np.ptp(ps))


def _matched(stage: Stage, cell: Cell, triples: list[tuple[Floats, Floats]], units: Array) -> None:
    """Adds the paired checks on commutators, where the study matches each non-commuting pair with a commuting one."""
    apart, together = np.array(triples).transpose(1, 0, 2)
    _ranking(stage, apart.mean(axis=1), together.mean(axis=1))
    gap = Paired.of(apart.ravel(), together.ravel(), np.tile(units, len(triples)))
    stage.measure(f"{_COMMUTATIVITY}.difference", gap.mean())
    stage.measure_interval(f"{_COMMUTATIVITY}.difference", gap.interval())
    stage.measure(f"{_COMMUTATIVITY}.dz", gap.dz())
    stage.measure(f"{_COMMUTATIVITY}.share_positive", np.mean(apart > together))
    stage.check(_COMMUTATIVITY, "beats_matched", gap.p(cell.gates["min_units"]), "<=", cell.gates["alpha"])
    stage.check(_COMMUTATIVITY, "effect_size", gap.dz(), ">=", cell.gates["commutator_effect"], "ours")
