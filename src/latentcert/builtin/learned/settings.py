"""The `[source]` table of a learned world."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from latentcert.builtin.finite.worlds import World
from latentcert.models.transformer.layout import Shape
from latentcert.models.transformer.recipe import Recipe
from latentcert.schema.study import Count, Share
from latentcert.sources.settings import TableSettings

Test = Literal["endpoints", "loops", "routes"]
# Layers, width and heads.
_SCALES = {"tiny": (4, 64, 4), "small": (4, 256, 4), "medium": (8, 512, 8), "large": (12, 768, 12)}


class LearnedSettings(TableSettings):
    """A transformer that is given a start state and some actions, and learns to name the end state."""

    paths: ClassVar[tuple[str, ...]] = ("table",)

    world: Literal["s4", "s5", "z11"] = "s4"
    """A built-in world."""
    table: str | None = None
    """Your own world in its place: a table with the columns `state`, `action` and `next_state`."""
    scale: Literal["tiny", "small", "medium", "large"] = "tiny"
    """The model's size: about 0.2, 3.2, 25 or 85 million parameters."""
    layers: Annotated[int, Field(ge=1, le=128)] | None = None
    """In place of the scale's."""
    width: Annotated[int, Field(ge=2, le=8_192)] | None = None
    """In place of the scale's."""
    heads: Annotated[int, Field(ge=1, le=128)] | None = None
    """In place of the scale's."""
    control: bool = False
    """A capacity control is reported, and stays out of the events."""

    examples: Annotated[int, Field(ge=1, le=2**32)] = 393_216
    """The training budget, rounded up to whole batches."""
    checkpoint: Share = 1.0
    """Which model is tested, as a share of the budget. 0 is the untrained one."""
    batch: Annotated[int, Field(ge=1, le=2**16)] = 128
    """Examples in a step."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 3e-3
    """At its peak."""
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.1
    """Of the matrices."""
    supervise: Literal["endpoint", "prefixes"] = "endpoint"
    """Train on a word's end state alone, or on the state after each of its actions."""
    length: Annotated[int, Field(ge=2, le=64)] = 6
    """The most actions in a training word. Words up to twice as long are tested."""

    test_cases: Annotated[int, Field(ge=1, le=2**14)] = 256
    """In each behavioural test, at each length."""
    tree_paths: Count = 90
    """The most two-step paths from each start state."""
    event_tests: Annotated[list[Test], Field(min_length=1)] = ["endpoints", "loops", "routes"]
    """The behavioural tests that E needs."""
    event_longer: bool | None = None
    """Whether E needs them on longer words too. Default: in `z11` alone."""
    event_accuracy: Share = 0.95
    """For E, the least accuracy in each of those tests."""
    event_probe: Share = 0.80
    """For E, the state probe's least accuracy."""
    event_order: Share = 0.95
    """For D, the least share of non-commuting pairs with both orders right."""
    event_chart: Share = 0.80
    """For J, the least share of held states identified, at each depth."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        _, width, heads = self.size
        if width % heads:
            raise ValueError(f"{heads} heads do not divide the width, {width}. Change source.heads or source.width.")
        return self

    @property
    def size(self) -> tuple[int, int, int]:
        layers, width, heads = _SCALES[self.scale]
        return self.layers or layers, self.width or width, self.heads or heads

    @property
    def steps(self) -> int:
        return math.ceil(self.examples / self.batch)

    @property
    def step(self) -> int:
        """The checkpoint's step. It is rounded up, so that only 0 is untrained."""
        return math.ceil(self.checkpoint * self.steps)

    @property
    def seen(self) -> int:
        """Training examples before the checkpoint."""
        return self.step * self.batch

    @property
    def needs_longer(self) -> bool:
        return self.world == "z11" and self.table is None if self.event_longer is None else self.event_longer

    @property
    def training(self) -> str:
        """With the seed, this tells one training run from another."""
        fields = {"world", "table", "batch", "learning_rate", "weight_decay", "supervise", "length"}
        return f"{self.size}|{self.steps}|{self.model_dump_json(include=fields)}"

    def recipe(self, world: World, seed: int) -> Recipe:
        shape = Shape(len(world.states), len(world.actions), 2 * self.length + 1, *self.size)
        rates = (self.learning_rate, self.weight_decay)
        return Recipe(world.table, shape, seed, self.steps, self.batch, self.length, self.supervise, *rates)
