"""The closure source `boxes`: prompts about objects that move between boxes, whose actions have arguments."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Json
from latentcert.checks.records import Count
from latentcert.checks.resampling import stream
from latentcert.inputs.observations import Observations
from latentcert.method import SPLITS
from latentcert.papers.alchemy import export_prompts
from latentcert.trajectories.closure.prompts import ModelSourceSettings, TableOfPrompts

BOXES = ("black", "blue", "green", "red", "white")
OBJECTS = ("ball", "bell", "book", "coin", "doll", "fork", "hat", "key", "map", "pen", "ring", "shoe")

Action = tuple[str, str | None, str]
"""A verb, the box that it takes from (None for `put`), and the box that it leads to."""
ACTIONS: list[Action] = [
    *((verb, *pair) for verb in ("move", "swap") for pair in itertools.permutations(BOXES, 2)),
    *(("put", None, box) for box in BOXES),
]

_ASKED = {"train": slice(0, 8), "dev": slice(8, 10), "test": slice(10, 12)}
_OTHER_OBJECTS, _STEPS, _PATHS = 2, 9, 3
_COLUMNS = (
    *("id", "parent", "action_verb", "action_source", "action_target"),
    *("state", "answer", "text", "group", "unit", "split", "tag_stratum"),
)
WORDING = {
    "holds": "The {object} is in the {target} box.",
    "move": "Everything in the {source} box goes to the {target} box.",
    "swap": "The {source} box and the {target} box trade contents.",
    "put": "The {object} goes to the {target} box.",
    "query": "So the {object} is in the",
}


class BoxesSettings(ModelSourceSettings):
    """Generated prompts about objects in boxes, and the model that reads them."""

    incidental = ("revision", "batch_size")

    train_contexts: Count = Field(default=120, le=100_000)
    """Contexts about the eight training objects. Each gives nine steps and three two-step paths."""
    dev_contexts: Count = Field(default=30, le=100_000)
    """Contexts about the two development objects."""
    test_contexts: Count = Field(default=60, le=100_000)
    """Contexts about the two test objects."""


class Boxes(TableOfPrompts[BoxesSettings]):
    """A closure source that generates prompts about boxes, and captures a language model's activations on them."""

    settings_type = BoxesSettings
    protocol_defaults = {"sources": "roots", "strata": ["tag_stratum"]}

    @cached_property
    def _observations(self) -> Observations:
        """All the prompts, read as a user's table is."""
        return Observations.read(boxes_table(self.settings, self.seed), "Boxes", self.seed, prompts=True)

    def export(self, folder: Path) -> dict[str, Json]:
        """Write all prompts to `prompts.csv`, and return the `[source]` table that runs the same model on them."""
        return export_prompts(boxes_table(self.settings, self.seed), self.settings, folder)


def after(box: str, action: Action) -> str:
    """The box that the asked object is in after an action, given the box that it was in."""
    verb, source, target = action
    if verb == "put" or box == source:
        return target
    return source if verb == "swap" and box == target and source else box


def boxes_table(settings: BoxesSettings, seed: int) -> pl.DataFrame:
    """All the prompts, as the table that a user would write. Each split asks about objects of its own."""
    objects, rows = (
        [OBJECTS[i] for i in stream(seed, "boxes-objects").permutation(len(OBJECTS))],
        list[tuple[str | None, ...]](),
    )
    for split in SPLITS:
        for index in range(getattr(settings, f"{split}_contexts")):
            rng = stream(seed, "boxes-context", split, index)
            # Object and box cycle with coprime periods, so every pairing is as frequent.
            asked = objects[_ASKED[split]][index % len(objects[_ASKED[split]])]
            context = _Context.of(f"{split}-{index:05d}", split, asked, BOXES[index % len(BOXES)], rng)
            rows += map(context.row, _words(context.places[asked], rng))
    return pl.DataFrame(rows, schema=dict.fromkeys(_COLUMNS, pl.String), orient="row")


@dataclass(frozen=True)
class _Context:
    """Where some objects are at first, and the one that a tree of prompts asks about."""

    name: str
    split: str
    asked: str
    places: dict[str, str]

    @classmethod
    def of(cls, name: str, split: str, asked: str, box: str, rng: np.random.Generator) -> Self:
        """Draw the other objects, their boxes, and the order in which all are told."""
        others = rng.choice([each for each in OBJECTS if each != asked], _OTHER_OBJECTS, replace=False).tolist()
        places = [(asked, box), *((each, BOXES[rng.integers(len(BOXES))]) for each in others)]
        return cls(name, split, asked, dict(places[i] for i in rng.permutation(len(places))))

    def row(self, word: tuple[Action, ...]) -> tuple[str | None, ...]:
        """The table's row for the prompt that tells these actions. It is a conflict if the last names another box."""
        box, ids = self.places[self.asked], [self.name, *(str(ACTIONS.index(action)) for action in word)]
        told = [WORDING["holds"].format(object=each, target=place) for each, place in self.places.items()]
        for action in word:
            box = after(box, action)
            told.append(WORDING[action[0]].format(object=self.asked, source=action[1], target=action[2]))
        return (
            *("/".join(ids), "/".join(ids[:-1]) or None, *(word[-1] if word else (None,) * 3)),
            *(box, box, " ".join([*told, WORDING["query"].format(object=self.asked)])),
            *(self.asked, self.name, self.split, "conflict" if word and word[-1][2] != box else "plain"),
        )


def _words(start: str, rng: np.random.Generator) -> Iterator[tuple[Action, ...]]:
    """Yield a context's words: the empty one, some single actions, and a second action after the first few of those."""

    def drawn(box: str, count: int) -> list[Action]:
        """Different actions, about half of which move the asked object. Of all the actions, about a third would."""
        weights = np.array([1.0 if after(box, action) == box else 2.0 for action in ACTIONS])
        return [ACTIONS[i] for i in rng.choice(len(ACTIONS), count, replace=False, p=weights / weights.sum())]

    yield ()
    for place, first in enumerate(drawn(start, _STEPS)):
        yield (first,)
        if place < _PATHS:
            yield (first, *drawn(after(start, first), 1))
