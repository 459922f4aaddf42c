"""The closure source `alchemy`: prompts about dye that is poured into containers, for a language model to read."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Bundle, Json
from latentcert.checks.records import Count
from latentcert.checks.resampling import stream
from latentcert.inputs.fingerprints import ANY_MODEL, fingerprints
from latentcert.inputs.forest import require_site
from latentcert.inputs.observations import Observations
from latentcert.inputs.source import Inventory, Source
from latentcert.lm.prompts import ModelSettings
from latentcert.method import SPLITS
from latentcert.study import SourceSettings
from latentcert.trajectories.closure.language_model import PromptModel
from latentcert.trajectories.closure.prompts import prompts_cost, read_prompts
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.trajectories.closure.source import require_known
from latentcert.workers.scheduler import Scheduler

CONTAINERS = ("bottle", "bowl", "bucket", "cup", "glass", "jar", "pot")
EMPTY = "empty"
STATES = ("blue", EMPTY, "green", "red", "yellow")
ANSWERS = {state: "no" if state == EMPTY else state for state in STATES}
"""State → the word that follows the query, as in "So the jar has no dye"."""
SETTERS = {state if state == EMPTY else f"fill_{state}": state for state in STATES}
"""Action → the state that it sets."""
ON_ANOTHER = "other_"
UNDO = "undo"
SCAFFOLDS = {
    "undone": "Then that step is undone.",
    "restored": "Then the {container} is put back as it was.",
    "retracted": "But that last step never happened.",
}
_NEUTRAL = (
    "The room is quiet for a while.",
    "A clock on the wall keeps time.",
    "Outside, a light rain is falling.",
    "Someone walks past the open front door.",
)
_NEUTRAL_TOKENS = 8

PAIRS = list(itertools.permutations(SETTERS, 2))
_QUERIED = {"train": slice(0, 4), "dev": slice(4, 5), "test": slice(5, 7)}
_COLUMNS = (
    *("id", "parent", "action", "state", "answer", "text", "group", "unit", "split"),
    *("tag_template", "tag_condition", "tag_stratum", "tag_scaffold"),
)
_DEPTHS = ("0_actions", "1_action", "2_actions")

_PROTOCOL_DEFAULTS = {
    "sources": "roots",
    "strata": ["tag_stratum"],
    "matched_pairs": [[a, b, ON_ANOTHER + b] for a, b in PAIRS],
    "inverses": dict.fromkeys(SETTERS, UNDO),
    "families": {action: "empty" if state == EMPTY else "fill" for action, state in SETTERS.items()},
}
"""The protocol settings that describe Alchemy's actions: their families, inverses and matched pairs."""

_VERSION = 1
"""The generator's version, which must be raised when a prompt changes."""


@dataclass(frozen=True)
class Template:
    """One wording of Alchemy's prompts, as format strings for each kind of sentence."""

    opening: str
    holds: str
    fills: str
    empties: str
    query: str

    def action(self, container: str, state: str) -> str:
        """The sentence in which a container is filled with a colour, or emptied."""
        return (self.empties if state == EMPTY else self.fills).format(container=container, state=state)

    def prompt(self, contents: Mapping[str, str], sentences: Sequence[str], container: str, gap: int = 0) -> str:
        """A whole prompt: the containers' contents, the actions' sentences, and the query about one container.

        `gap` puts about that many tokens of neutral text before the query.
        """
        held = [self.holds.format(container=name, state=ANSWERS[state]) for name, state in contents.items()]
        neutral = [_NEUTRAL[index % len(_NEUTRAL)] for index in range(gap // _NEUTRAL_TOKENS)]
        return " ".join([self.opening, *held, *sentences, *neutral, self.query.format(container=container)])


TEMPLATES = {
    "dye": Template(
        "New dye always replaces the old.",
        "The {container} has {state} dye.",
        "Next we put {state} dye in the {container}.",
        "Next we leave no dye in the {container}.",
        "So the {container} has",
    ),
    "ink": Template(
        "No container mixes two inks.",
        "The {container} holds {state} ink.",
        "Then I refill the {container} with {state} ink.",
        "Then I leave the {container} with no ink.",
        "Now the {container} holds",
    ),
}
HELD_TEMPLATE = Template(
    "A painter checks her shelf.",
    "Her {container} contains {state} paint.",
    "She swaps what is in her {container} for {state} paint.",
    "She drains her {container} until no paint is left.",
    "In the end her {container} contains",
)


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
        """The number of contexts in a split."""
        return getattr(self, f"{split}_contexts")

    def paths_in(self, split: str) -> int:
        """The number of two-step paths that each context of a split gets."""
        return len(PAIRS) if split == "test" else self.fit_paths

    def prompts(self, split: str) -> int:
        """The number of prompts in a split."""
        return self.contexts(split) * (1 + 2 * len(SETTERS) + len(SCAFFOLDS) + self.paths_in(split))


class AlchemyModel(PromptModel):
    """A language model that can also read Alchemy's prompts in other wordings, for the `lexical` diagnostic."""

    def __init__(self, settings: AlchemySettings, seed: int) -> None:
        super().__init__(settings, sorted(ANSWERS.values()))
        self._arguments = (settings, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def reworded(self, part: str, variant: str, scheduler: Scheduler) -> Bundle:
        """A part's prompts in a variant (`held_template`, `gap_<tokens>`), with the activations and answers."""
        return read_prompts(self, alchemy_part(*self._arguments, part, variant), scheduler)


class Alchemy(Source[AlchemySettings, ClosureProtocol]):
    """A closure source that generates prompts about containers, and captures a language model's activations on them."""

    settings_type = AlchemySettings
    protocol_defaults = _PROTOCOL_DEFAULTS

    @cached_property
    def _live_model(self) -> AlchemyModel:
        """The study's language model, made once."""
        return AlchemyModel(self.settings, self.seed)

    def live_model(self) -> AlchemyModel:
        """The language model that closure's checks can prompt and patch."""
        return self._live_model

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        """Check the model on a sample of prompts and describe the parts, without loading the weights."""
        settings, live_model = self.settings, self._live_model
        require_site(self.protocol.site, live_model.sites)
        sample = alchemy_table(settings.model_copy(update={"train_contexts": 8}), self.seed, "train")
        require_known(Observations.read(sample, "Alchemy", self.seed).rows, "Alchemy", self.protocol)
        live_model.validate(sample["text"].to_list(), sample["id"].to_list())
        counts = {s: {"observations": settings.prompts(s), "units": settings.contexts(s)} for s in SPLITS}
        models = (live_model.weights_digest, ANY_MODEL)
        items = (
            f"alchemy|{self.seed}|{index}|{reader}" for index in range(settings.test_contexts) for reader in models
        )
        return Inventory(
            identity={"generator": _VERSION, "model": live_model.identity()},
            protocol=self.protocol,
            counts=counts,
            fingerprints=fingerprints(items),
            cost=prompts_cost(live_model, self.protocol, sample, counts),
            widths=live_model.widths,
            provenance=live_model.provenance(),
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's prompts, with the model's activations and answers."""
        return read_prompts(self._live_model, alchemy_part(self.settings, self.seed, part), scheduler)

    def export(self, folder: Path) -> dict[str, Json]:
        """Write all prompts to `prompts.csv`, and return the `[source]` table that runs the same model on them."""
        table = pl.concat([alchemy_table(self.settings, self.seed, split) for split in SPLITS])
        return export_prompts(table, self.settings, folder)


def export_prompts(table: pl.DataFrame, settings: ModelSettings, folder: Path) -> dict[str, Json]:
    """Write a table to `prompts.csv`, and return the `[source]` table that runs the model of these settings on it."""
    table.write_csv(folder / "prompts.csv")
    model = settings.model_dump(mode="json", include=set(ModelSettings.model_fields), exclude_defaults=True)
    return {"kind": "prompts", "observations": "prompts.csv", **model}


def alchemy_part(settings: AlchemySettings, seed: int, split: str, variant: str = "") -> pl.DataFrame:
    """One split's prompts, checked and ordered as a part's table of observations."""
    table = alchemy_table(settings, seed, split, variant)
    return Observations.read(table, "Alchemy", seed, prompts=True).part(split)[0]


def alchemy_table(settings: AlchemySettings, seed: int, split: str, variant: str = "") -> pl.DataFrame:
    """One split's prompts, as the table that a user would write.

    A variant (`held_template`, `gap_<tokens>`) has roots and single steps alone.
    """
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


@dataclass(frozen=True)
class _Context:
    """The starting contents of the containers and the random choices from which one tree of prompts is written."""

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
    """Draw a split's contexts. Each split asks about containers of its own."""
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
    """Yield one context's table rows: its root and single actions, and if `whole` its longer words and controls."""
    start = context.contents[context.queried]

    def sentence(action: str) -> str:
        """The sentence that tells one action, on the queried container or on the other one."""
        container = context.other if action.startswith(ON_ANOTHER) else context.queried
        return template.action(container, SETTERS[action.removeprefix(ON_ANOTHER)])

    def row(
        word: tuple[str, ...], state: str, condition: str, conflict: bool = False, scaffold: str | None = None
    ) -> tuple[str | None, ...]:
        """The row of the observations table for the prompt that tells the actions of `word`."""
        sentences = [
            SCAFFOLDS[scaffold].format(container=context.queried) if scaffold and a == UNDO else sentence(a)
            for a in word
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
