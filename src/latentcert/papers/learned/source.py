"""One checkpoint of one training trajectory, as a closure dataset."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.errors import InputError
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.forest import forest_part, require_site
from latentcert.inputs.source import Inventory, Source
from latentcert.method import SPLITS, Cost, Outcome, Summary
from latentcert.papers.learned.events import summarise_training
from latentcert.papers.learned.measures import (
    LearnedSettings,
    behaviour_measures,
    chart_measures,
    part_trees,
    questions,
    start_states,
)
from latentcert.papers.learned.recipe import Model, Recipe, train, trained
from latentcert.papers.worlds import NO_ACTION, WORLDS, Trees, World, read_world, with_algebra
from latentcert.stored.digests import array_digest, json_digest
from latentcert.trajectories.closure.cost import Variety, closure_cost
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.workers.scheduler import Scheduler

_VERSION = 1
# One core trains the tiny model at 2.5e10, and a second does not quite double that.
_FLOPS_PER_SECOND = 4e10
_REQUIRED = {
    "sources": ("roots", "held-out states would come back as sources after one step"),
    "error": ("nrmse", "K is defined by NRMSE, and both errors are reported anyway"),
}


class Learned(Source[LearnedSettings, ClosureProtocol]):
    settings_type = LearnedSettings
    generated = True
    protocol_defaults = {key: value for key, (value, _) in _REQUIRED.items()}

    @cached_property
    def world(self) -> World:
        if self.settings.table is None:
            return WORLDS[self.settings.world]()
        return read_world(*self.locate(self.settings.table), self.settings.renamed, self.settings.encoding)

    @cached_property
    def recipe(self) -> Recipe:
        return self.settings.recipe(self.world, self.seed)

    @property
    def _site(self) -> str:
        return self.protocol.site or f"h{self.recipe.shape.layers}"

    def _trees(self, part: str) -> tuple[Array, Trees]:
        return part_trees(self.world, self.seed, part, self.settings.tree_paths)

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        world, settings, shape = self.world, self.settings, self.recipe.shape
        require_site(self.protocol.site, [f"h{depth}" for depth in range(shape.layers + 1)])
        for key, (value, why) in _REQUIRED.items():
            if (given := getattr(self.protocol, key)) != value:
                raise InputError(f'protocol.{key} is "{given}", but in a learned world {why}. Use "{value}".')
        states = {part: start_states(world, self.seed, part) for part in SPLITS}
        counts = {p: {"observations": self._trees(p)[1].table.height, "units": len(states[p])} for p in SPLITS}
        # The weights do not exist yet, and the recipe and the step stand for them.
        items = [f"learned|{self.recipe.digest}|{settings.step}|{state}" for state in states["test"]]
        return Inventory(
            identity={
                "generator": _VERSION,
                "world": json_digest([world.states, world.actions, array_digest(world.table)]),
            },
            protocol=with_algebra(self.protocol, world),
            counts=counts,
            fingerprints=fingerprints(items),
            cost=self._cost(counts),
            notes=self._notes(),
        )

    def _notes(self) -> list[str]:
        world = self.world
        notes = ["The world is synthetic. The models train on every state; a held state is new only as a map's source."]
        if "loops" in self.settings.event_tests and not world.inverses():
            notes.append(
                "No action has an inverse, so there are no loops to test, and E and K cannot be observed. "
                'Set source.event_tests = ["endpoints", "routes"] to judge without them.'
            )
        if len(world.commuting()) == len(world.actions) * (len(world.actions) - 1) // 2:
            notes.append("All actions commute, so there is no order to tell apart, and D cannot be observed.")
        return notes

    def _cost(self, counts: Mapping[str, Mapping[str, int]]) -> Cost:
        settings, recipe = self.settings, self.recipe
        variety = Variety(len(self.world.actions), scores=len(self.world.states))
        parameters = recipe.shape.parameters
        scoring = closure_cost(self.protocol, variety, counts, [recipe.shape.width])
        asked = questions(self.world, self.seed, settings.length, settings.test_cases).table
        rows = sum(count["observations"] for count in counts.values())
        flops = 2.0 * parameters * (3 * rows + int(asked["length"].sum()) + asked.height)
        return Cost(
            scoring.seconds + flops / _FLOPS_PER_SECOND,
            scoring.memory_bytes + 48.0 * parameters,
            scoring.disk_bytes + 12.0 * parameters + 4.0 * rows * recipe.shape.width,
            "Use a smaller model",
            48.0 * parameters,
        )

    @classmethod
    def prepare(cls, sources: Sequence[Self], scheduler: Scheduler) -> None:
        train([(source.recipe, source.settings.step) for source in sources], scheduler)

    @classmethod
    def preparing_seconds(cls, sources: Sequence[Self]) -> float:
        """A trajectory is trained once, as far as its last checkpoint."""
        in_order = sorted(sources, key=lambda source: source.settings.step)
        flops = {source.recipe.digest: source.settings.step * source.recipe.step_flops for source in in_order}
        return sum(flops.values()) / _FLOPS_PER_SECOND

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        model = trained(self.recipe, self.settings.step, scheduler)
        read, site = self._read(model, part, scheduler), self._site
        table = self._trees(part)[1].table.with_columns(
            answer=pl.col("state"), model_answer=pl.Series(self.world.states).gather(read["answers"])
        )
        bundle = forest_part(table, {site: read["site"]}, {site: float(np.finfo(np.float32).eps)}, model.digest)
        return self._with_tests(bundle, model, scheduler) if part == "test" else bundle

    def _read(self, model: Model, part: str, scheduler: Scheduler) -> dict[str, Array]:
        starts, trees = self._trees(part)
        return model.read(model.shape.tokens(starts, trees.word), int(self._site.removeprefix("h")), scheduler)

    def _with_tests(self, part: Bundle, model: Model, scheduler: Scheduler) -> Bundle:
        world, settings = self.world, self.settings
        asked = questions(world, self.seed, settings.length, settings.test_cases)
        answers = model.read(model.shape.tokens(asked.starts, asked.words), None, scheduler)["answers"]
        rows = asked.table.with_columns(model_answer=answers)
        starts, trees = zip(*map(self._trees, SPLITS), strict=True)
        chart = chart_measures(
            site=np.concatenate([self._read(model, each, scheduler)["site"] for each in SPLITS]),
            start=np.concatenate(starts),
            depth=np.concatenate([(each.word != NO_ACTION).sum(axis=1) for each in trees]),
            state=np.concatenate([each.state for each in trees]),
            train=start_states(world, self.seed, "train"),
            held=start_states(world, self.seed, "test"),
        )
        sizes = {"learned.examples": settings.seen, "learned.parameters": model.shape.parameters}
        facts = {
            "states": list(world.states),
            "actions": list(world.actions),
            "measures": sizes | behaviour_measures(rows, settings.length) | chart,
        }
        return Bundle(part.arrays | {"transitions": world.table}, part.tables | {"behaviour": rows}, part.facts | facts)

    @classmethod
    def summarise(cls, outcomes: Sequence[Outcome]) -> Summary:
        return summarise_training(outcomes)
