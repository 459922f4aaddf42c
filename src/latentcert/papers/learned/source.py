"""The closure source `learned` and its settings: one checkpoint of a small transformer trained on a finite world."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.records import Count, Share
from latentcert.checks.resampling import stream
from latentcert.errors import InputError
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.forest import forest_part, require_site
from latentcert.inputs.observations import Observations, user_table
from latentcert.inputs.source import Inventory, Source, TableSettings
from latentcert.method import SPLITS, Cost, Outcome, Summary
from latentcert.papers.learned.events import summarise_training
from latentcert.papers.learned.measures import (
    behaviour_measures,
    chart_measures,
    questions,
)
from latentcert.papers.learned.recipe import Recipe, Shape
from latentcert.papers.learned.training import Model, train, trained
from latentcert.papers.worlds import NO_ACTION, WORLDS, Trees, World, grow_trees, read_world, with_algebra
from latentcert.stored.digests import array_digest, json_digest
from latentcert.trajectories.closure.cost import Variety, closure_cost
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.workers.scheduler import Scheduler

_EventTest = Literal["endpoints", "loops", "routes"]
# Layers, width and heads.
_SCALES = {"tiny": (4, 64, 4), "small": (4, 256, 4), "medium": (8, 512, 8), "large": (12, 768, 12)}

_VERSION = 1
# One core trains the tiny model at 2.5e10, and a second does not quite double that.
_FLOPS_PER_SECOND = 4e10
_REQUIRED_PROTOCOL = {
    "sources": ("roots", "held-out states would come back as sources after one step"),
    "error": ("nrmse", "K is defined by NRMSE, and both errors are reported anyway"),
}


class LearnedSettings(TableSettings):
    """A transformer that is given a start state and some actions, and learns to name the end state."""

    paths: ClassVar[tuple[str, ...]] = ("table",)

    world: Literal["s4", "s5", "z11"] = "s4"
    """A built-in world."""
    table: str | None = None
    """Your own world, in place of `world`: a table with the columns `state`, `action` and `next_state`."""
    scale: Literal["tiny", "small", "medium", "large"] = "tiny"
    """The model's size: about 0.2, 3.2, 25 or 85 million parameters."""
    layers: Annotated[int, Field(ge=1, le=128)] | None = None
    """The number of blocks. Default: that of the `scale`."""
    width: Annotated[int, Field(ge=2, le=8_192)] | None = None
    """The width of the residual stream. Default: that of the `scale`."""
    heads: Annotated[int, Field(ge=1, le=128)] | None = None
    """The number of attention heads. Default: that of the `scale`."""
    control: bool = False
    """Whether this model is a capacity control, which is reported but stays out of the events."""

    examples: Annotated[int, Field(ge=1, le=2**32)] = 393_216
    """The training budget, rounded up to whole batches."""
    checkpoint: Share = 1.0
    """Which model is tested, as a share of the budget. 0 is the untrained one."""
    batch: Annotated[int, Field(ge=1, le=2**16)] = 128
    """The number of examples in a training step."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 3e-3
    """The peak learning rate."""
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.1
    """AdamW's weight decay, which applies to matrices only."""
    supervise: Literal["endpoint", "prefixes"] = "endpoint"
    """Train on a word's end state alone, or on the state after each of its actions."""
    length: Annotated[int, Field(ge=2, le=64)] = 6
    """The most actions in a training word. Words up to twice as long are tested."""

    test_cases: Annotated[int, Field(ge=1, le=2**14)] = 256
    """The number of cases in each behavioural test, at each length."""
    tree_paths: Count = 90
    """The most two-step paths from each start state."""
    event_tests: Annotated[list[_EventTest], Field(min_length=1)] = ["endpoints", "loops", "routes"]
    """The behavioural tests that the event E needs."""
    event_longer: bool | None = None
    """Whether the event E needs its tests on longer words too. Default: in `z11` alone."""
    event_accuracy: Share = 0.95
    """The least accuracy in each behavioural test, for the event E."""
    event_probe: Share = 0.80
    """The state probe's least accuracy, for the event E."""
    event_order: Share = 0.95
    """The least share of non-commuting pairs with both orders right, for the event D."""
    event_chart: Share = 0.80
    """The least share of held states identified at each depth, for the event J."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        """Refuse a width that the number of heads does not divide."""
        _, width, heads = self.size
        if width % heads:
            raise ValueError(f"{heads} heads do not divide the width, {width}. Change source.heads or source.width.")
        return self

    @property
    def size(self) -> tuple[int, int, int]:
        """The model's layers, width and heads: those of the scale, unless they are set."""
        layers, width, heads = _SCALES[self.scale]
        return self.layers or layers, self.width or width, self.heads or heads

    @property
    def steps(self) -> int:
        """The number of training steps in the whole budget."""
        return math.ceil(self.examples / self.batch)

    @property
    def step(self) -> int:
        """The training step of the tested checkpoint, rounded up so that only a share of 0 is untrained."""
        return math.ceil(self.checkpoint * self.steps)

    @property
    def seen(self) -> int:
        """The number of examples that the model has been trained on at the checkpoint."""
        return self.step * self.batch

    @property
    def needs_longer(self) -> bool:
        """Whether the event E also needs accuracy on words longer than those of training."""
        if self.event_longer is not None:
            return self.event_longer
        return self.world == "z11" and self.table is None

    @property
    def training(self) -> str:
        """A text of the settings that affect training. With the seed, it identifies a training run."""
        fields = {"world", "table", "batch", "learning_rate", "weight_decay", "supervise", "length"}
        return f"{self.size}|{self.steps}|{self.model_dump_json(include=fields)}"

    def recipe(self, world: World, seed: int) -> Recipe:
        """The training run that these settings define for a world and a seed."""
        shape = Shape(len(world.states), len(world.actions), 2 * self.length + 1, *self.size)
        rates = (self.learning_rate, self.weight_decay)
        return Recipe(world.table, shape, seed, self.steps, self.batch, self.length, self.supervise, *rates)


class Learned(Source[LearnedSettings, ClosureProtocol]):
    """A closure source that trains a small transformer on a finite world, and gives one checkpoint's activations."""

    settings_type = LearnedSettings
    generated = True
    protocol_defaults = {key: value for key, (value, _) in _REQUIRED_PROTOCOL.items()}

    @cached_property
    def world(self) -> World:
        """The finite world: the user's table if there is one, or else the built-in world."""
        if self.settings.table is None:
            return WORLDS[self.settings.world]()
        return read_world(*self.locate(self.settings.table), self.settings.renamed, self.settings.encoding)

    @cached_property
    def recipe(self) -> Recipe:
        """The training run to which this checkpoint belongs."""
        return self.settings.recipe(self.world, self.seed)

    @property
    def _site(self) -> str:
        """The name of the captured site, by default the last block's output."""
        return self.protocol.site or f"h{self.recipe.shape.layers}"

    def _part_trees(self, part: str) -> tuple[Array, Trees]:
        """The start state of each of a part's rows, and the part's trees of words."""
        return _grow_part(self.world, self.seed, part, self.settings.tree_paths)

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        """Check the protocol against the world and the model, and describe the parts without training."""
        world, settings, shape = self.world, self.settings, self.recipe.shape
        require_site(self.protocol.site, [f"h{depth}" for depth in range(shape.layers + 1)])
        for key, (value, why) in _REQUIRED_PROTOCOL.items():
            if (given := getattr(self.protocol, key)) != value:
                raise InputError(f'protocol.{key} is "{given}", but in a learned world {why}. Use "{value}".')
        states = {part: _start_states(world, self.seed, part) for part in SPLITS}
        counts = {p: {"observations": self._part_trees(p)[1].table.height, "units": len(states[p])} for p in SPLITS}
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
        """The certificate's notes on the world, such as the events that cannot be observed in it."""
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
        """Estimate the time, memory and disk to run and score this checkpoint, training aside."""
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
        """Train the models of all the cells, each run once for all of its checkpoints."""
        train([(source.recipe, source.settings.step) for source in sources], scheduler)

    @classmethod
    def preparing_seconds(cls, sources: Sequence[Self]) -> float:
        """Estimate the seconds of training for all the cells, counting each run once, to its last checkpoint."""
        in_order = sorted(sources, key=lambda source: source.settings.step)
        flops = {source.recipe.digest: source.settings.step * source.recipe.step_flops for source in in_order}
        return sum(flops.values()) / _FLOPS_PER_SECOND

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One part's trees, with the checkpoint's activations and answers. `test` also has the behavioural tests."""
        model = trained(self.recipe, self.settings.step, scheduler)
        read, site = self._run_model(model, part, scheduler), self._site
        table = self._part_trees(part)[1].table.with_columns(
            answer=pl.col("state"), model_answer=pl.Series(self.world.states).gather(read["answers"])
        )
        bundle = forest_part(table, {site: read["site"]}, {site: float(np.finfo(np.float32).eps)}, model.digest)
        return self._with_tests(bundle, model, scheduler) if part == "test" else bundle

    def _run_model(self, model: Model, part: str, scheduler: Scheduler) -> dict[str, Array]:
        """The model's `answers`, and its activations as `site`, for each row of a part."""
        starts, trees = self._part_trees(part)
        return model.read(model.shape.tokens(starts, trees.word), int(self._site.removeprefix("h")), scheduler)

    def _with_tests(self, part: Bundle, model: Model, scheduler: Scheduler) -> Bundle:
        """Add the model's answers in the behavioural tests, and the checkpoint's measures, to the test part."""
        world, settings = self.world, self.settings
        asked = questions(world, self.seed, settings.length, settings.test_cases)
        answers = model.read(model.shape.tokens(asked.starts, asked.words), None, scheduler)["answers"]
        rows = asked.table.with_columns(model_answer=answers)
        starts, trees = zip(*map(self._part_trees, SPLITS), strict=True)
        chart = chart_measures(
            site=np.concatenate([self._run_model(model, each, scheduler)["site"] for each in SPLITS]),
            start=np.concatenate(starts),
            depth=np.concatenate([(each.word != NO_ACTION).sum(axis=1) for each in trees]),
            state=np.concatenate([each.state for each in trees]),
            train=_start_states(world, self.seed, "train"),
            held=_start_states(world, self.seed, "test"),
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
        """The events, the H5 correlation and the training curves of a sweep over checkpoints."""
        return summarise_training(outcomes)


def _start_states(world: World, seed: int, part: str) -> Array:
    """The states from which a part's trees start: a third are `test`, and a tenth of the rest are `dev`."""
    order = stream(seed, "learned-states").permutation(len(world.states))
    held = len(order) // 3
    fitting = held + math.ceil((len(order) - held) / 10)
    return np.sort({"test": order[:held], "dev": order[held:fitting], "train": order[fitting:]}[part])


@lru_cache(maxsize=16)
def _grow_part(world: World, seed: int, part: str, paths: int) -> tuple[Array, Trees]:
    """Grow a part's trees of words, round trips included. Returns each row's start state, and the trees."""
    starts = _start_states(world, seed, part)
    trees = grow_trees(world, starts, [f"s{start}" for start in starts], paths, stream(seed, "learned-paths", part))
    trees = _with_round_trips(trees, world)
    return starts[trees.root], trees


def _with_round_trips(trees: Trees, world: World) -> Trees:
    """Add the word "an action, then its inverse" wherever a tree lacks it, for the `inverse` claim."""
    undo = world.undoing()
    first, second = trees.word.T
    steps = np.flatnonzero((first != NO_ACTION) & (second == NO_ACTION) & (undo[first] != NO_ACTION))
    rows = user_table(trees.table, "train")
    ids = rows["id"].gather(steps) + "/" + pl.Series(undo[first[steps]]).cast(pl.String)
    new = ~ids.is_in(rows["id"].implode()).to_numpy()
    steps = steps[new]
    back = undo[first[steps]]
    state = world.table[trees.state[steps], back]
    added = rows[steps].with_columns(
        id=ids.filter(new),
        parent=pl.col("id"),
        action=pl.Series(world.actions).gather(back),
        state=pl.Series(world.states).gather(state),
    )
    table, order = Observations.read(pl.concat([rows, added]), "the world", 0).part("train")
    return Trees(
        table,
        np.concatenate([trees.root, trees.root[steps]])[order],
        np.concatenate([trees.word, np.column_stack([first[steps], back])])[order],
        np.concatenate([trees.state, state])[order],
    )
