"""Alchemy's table of prompts. Each context is a tree."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from pydantic import Field

from latentcert.builtin.alchemy.wording import (
    ANSWERS,
    CONTAINERS,
    EMPTY,
    HELD_TEMPLATE,
    ON_ANOTHER,
    SCAFFOLDS,
    SETTERS,
    STATES,
    TEMPLATES,
    UNDO,
    Template,
)
from latentcert.numerics.seeds import stream
from latentcert.schema.study import Count, SourceSettings
from latentcert.sources.observations import Observations
from latentcert.sources.prompts.settings import ModelSettings

PAIRS = list(itertools.permutations(SETTERS, 2))
_QUERIED = {"train": slice(0, 4), "dev": slice(4, 5), "test": slice(5, 7)}
_COLUMNS = (
    *("id", "parent", "action", "state", "answer", "text", "group", "unit", "split"),
    *("tag_template", "tag_condition", "tag_stratum", "tag_scaffold"),
)
_DEPTHS = ("0_actions", "1_action", "2_actions")


class AlchemySettings(ModelSettings, SourceSettings):
    """Generated prompts about containers, and the model that reads them."""

    hub_names = ("model",)
    incidental = ("revision", "batch_size", "gap_share")

    train_contexts: Count = Field(default=150, le=100_000)
    """Contexts about the four training containers. Each gives one pair for every action."""
    dev_contexts: Count = Field(default=30, le=100_000)
    """Contexts about the development container."""
    test_contexts: Count = Field(default=60, le=100_000)
    """Contexts about the two test containers."""
    fit_paths: int = Field(default=5, ge=1, le=len(PAIRS))
    """Of the 20 two-step paths, how many each `train` and `dev` context gets. A test context gets all."""
    gap_share: float = Field(default=0.25, gt=0, le=1)
    """The share of contexts that the `lexical` diagnostic tells again with gaps, which make long prompts."""

    def contexts(self, split: str) -> int:
        return getattr(self, f"{split}_contexts")

    def paths_in(self, split: str) -> int:
        return len(PAIRS) if split == "test" else self.fit_paths

    def prompts(self, split: str) -> int:
        return self.contexts(split) * (1 + 2 * len(SETTERS) + len(SCAFFOLDS) + self.paths_in(split))


@dataclass(frozen=True)
class _Context:
    name: str
    split: str
    template: str
    contents: dict[str, str]
    queried: str
    other: str
    paths: list[tuple[str, ...]]
    undone: str
    """The action that the inverse prompts undo."""


def _contexts(settings: AlchemySettings, seed: int, split: str) -> Iterator[_Context]:
    queried = [CONTAINERS[i] for i in stream(seed, "alchemy-containers").permutation(len(CONTAINERS))][_QUERIED[split]]
    for index in range(settings.contexts(split)):
        rng = stream(seed, "alchemy-context", split, index)
        contents = {CONTAINERS[i]: STATES[rng.integers(len(STATES))] for i in rng.permutation(len(CONTAINERS))}
        # Container, template and state cycle with coprime periods, so every combination is as frequent.
        container = queried[index % len(queried)]
        contents[container] = state = STATES[index % len(STATES)]
        others = [name for name in CONTAINERS if name != container]
        changes = [action for action, target in SETTERS.items() if target != state]
        yield _Context(
            f"{split}-{index:05d}",
            split,
            list(TEMPLATES)[index // len(queried) % len(TEMPLATES)],
            contents,
            container,
            others[rng.integers(len(others))],
            undone=changes[rng.integers(len(changes))],
            paths=[PAIRS[i] for i in rng.permutation(len(PAIRS))[: settings.paths_in(split)]],
        )


def _rows(context: _Context, template: Template, gap: int, whole: bool) -> Iterator[tuple[str | None, ...]]:
    start = context.contents[context.queried]

    def told(action: str) -> str:
        container = context.other if action.startswith(ON_ANOTHER) else context.queried
        return template.action(container, SETTERS[action.removeprefix(ON_ANOTHER)])

    def row(
        word: tuple[str, ...], state: str, condition: str, conflict: bool = False, scaffold: str | None = None
    ) -> tuple[str | None, ...]:
        sentences = [
            SCAFFOLDS[scaffold].format(container=context.queried) if scaffold and a == UNDO else told(a) for a in word
        ]
        return (
            "/".join([context.name, *word]) + (f"/{scaffold}" if scaffold else ""),
            "/".join([context.name, *word[:-1]]) if word else None,
            word[-1] if word else None,
            state,
            ANSWERS[state],
            template.prompt(context.contents, sentences, context.queried, gap),
            *(context.queried, context.name, context.split),
            *(context.template, condition, "conflict" if conflict else "plain", scaffold),
        )

    for word in [(), *((action,) for action in SETTERS), *(context.paths if whole else ())]:
        yield row(word, SETTERS[word[-1]] if word else start, _DEPTHS[len(word)])
    if whole:
        for action, mentioned in SETTERS.items():
            yield row((ON_ANOTHER + action,), start, "another_entity", conflict=mentioned != start)
        for scaffold in SCAFFOLDS:
            yield row((context.undone, UNDO), start, UNDO, scaffold=scaffold)


def alchemy_table(settings: AlchemySettings, seed: int, split: str, variant: str = "") -> pl.DataFrame:
    """One split, as a user's table. A variant (`held_template`, `gap_<tokens>`) has roots and single steps alone."""
    gap = int(variant.removeprefix("gap_")) if variant.startswith("gap_") else 0
    count = math.ceil(settings.contexts(split) * settings.gap_share) if gap else None
    rows = [
        row
        for context in itertools.islice(_contexts(settings, seed, split), count)
        for row in _rows(
            context,
            HELD_TEMPLATE if variant == "held_template" else TEMPLATES[context.template],
            gap,
            not variant,
        )
    ]
    return pl.DataFrame(rows, schema=dict.fromkeys(_COLUMNS, pl.String), orient="row")


def alchemy_part(settings: AlchemySettings, seed: int, split: str, variant: str = "") -> pl.DataFrame:
    table = alchemy_table(settings, seed, split, variant)
    return Observations.read(table, "Alchemy", seed, prompts=True).part(split)[0]


WORLD = {
    "sources": "roots",
    "strata": ["tag_stratum"],
    "matched_pairs": [[a, b, ON_ANOTHER + b] for a, b in PAIRS],
    "inverses": dict.fromkeys(SETTERS, UNDO),
    "families": {action: "empty" if state == EMPTY else "fill" for action, state in SETTERS.items()},
}
"""What the protocol should know of this world."""
