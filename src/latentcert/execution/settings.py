"""The `[protocol]` and `[gates]` tables of an execution study."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.check import GateSettings
from latentcert.checks.records import Positive, Share
from latentcert.execution.readout_chart import ReadoutChart
from latentcert.method import Cell, Cost, Opened
from latentcert.study import ProtocolSettings

HIGHEST_TABLE_RANK = 7
"""Above it, a table of the executor cannot hold the four points an axis that a cubic needs."""


def _spelled(words: list[str]) -> list[str]:
    tidy = [" ".join(word.split()) for word in words]
    if "" in tidy or len(set(tidy)) < len(tidy):
        raise ValueError('a word is empty or listed twice. List each once, with spaces between its primitives: "A B"')
    return tidy


Words = Annotated[list[str], Field(min_length=1), AfterValidator(_spelled)]
Rank = Annotated[int, Field(ge=1, le=64)]
Size = Annotated[int, Field(ge=1, le=4096)]
Rate = Annotated[float, Field(gt=0, le=1)]


class ExecutionProtocol(ProtocolSettings):
    """The words, and how the chart, the executor and the compilers are fitted."""

    fit_words: Words
    """The words that everything is fitted on. Spaces separate a word's primitives, as in `"A B"`."""
    dev_words: Words
    """The words on which the executor is chosen and must pass before anything is unsealed."""
    test_words: Words
    """The sealed words. Two that are each other's reverse give a commutator."""
    chart_rank: Rank = 3
    """Coordinates of an entity."""
    executor: Literal["step", "program"] = "step"
    """`step` predicts one step at a time; `program` predicts a whole readout from the word's primitives."""
    history: Annotated[int, Field(ge=1, le=64)] = 1
    """How many of its last observations and actions the step executor sees. Raise it where some state is hidden."""
    executor_updates: Annotated[int, Field(ge=1, le=10**7)] = 30_000
    """The executor's training budget."""
    executor_checkpoints: Annotated[int, Field(ge=1, le=100)] = 2
    """`dev` chooses among this many checkpoints, evenly spaced up to the budget."""
    executor_width: Size = 128
    """Of each of the executor's two hidden layers."""
    executor_batch: Size = 256
    """Examples in one update of the executor."""
    executor_rate: Rate = 1e-3
    """The executor's learning rate."""
    executor_decay: Share = 0.01
    """The executor's weight decay."""
    compiler_updates: Annotated[int, Field(ge=0, le=10**7)] = 1_000
    """Each compiler's training budget. With 0 none is trained, and the study stops at the oracle."""
    compiler_rate: Rate = 5e-3
    """The compilers' first learning rate, which falls to zero along a cosine."""
    information_rank: Rank | None = None
    """The rank of one modality's information matrix. Default: one less than the chart's, and at least 1."""
    table_error: Share = 0.005
    """Compilers train through a table of the executor if one is this accurate, and otherwise through rollouts."""
    match_on: list[str] = []
    """Attributes on which a wrong entity must agree with the right one."""
    blind: dict[str, list[str]] = {}
    """Modality → the attributes to which its evidence must be exactly invariant."""

    @model_validator(mode="after")
    def _history_is_for_steps(self) -> Self:
        if self.history > 1 and self.executor != "step":
            raise ValueError('history is for the step executor. Set executor = "step", or leave it out.')
        return self

    @property
    def primitives(self) -> list[str]:
        return sorted({name for word in self.fit_words + self.dev_words + self.test_words for name in word.split()})

    def words_of(self, split: str) -> list[str]:
        """The words that every entity of a split needs."""
        held = {"train": [], "dev": self.dev_words, "test": self.test_words}[split]
        return list(dict.fromkeys(self.fit_words + held))


class ExecutionGates(GateSettings):
    """The thresholds of the execution claims."""

    oracle_nmse: Positive = 0.8
    """Given an entity's exact coordinate, the executor's NMSE must be under this, on `dev` and on `test`."""
    attribute_r2: Share = 0.8
    """The modalities together must reach this R² on every attribute."""
    information_floor: Positive = 1e-3
    """The fused information has full rank if its least eigenvalue is above this. The prior's is 1."""


ExecutionCell = Cell[ExecutionProtocol, ExecutionGates]
OpenedExecution = Opened[ExecutionProtocol, ExecutionGates]


def execution_cost(protocol: ExecutionProtocol, entities: int, steps: int, modalities: int) -> Cost:
    """`steps` is the length of all the fitting words together. Compilers are taken to train through a table."""
    executor = protocol.executor_updates * (
        5e-4 + 4e-6 * protocol.executor_batch * (protocol.executor_width / 128) ** 2
    )
    compilers = protocol.compiler_updates * 1.2e-2 * (3 * modalities + 1) + 7e-3 * steps * bool(
        protocol.compiler_updates
    )
    return Cost(5.0 + executor + compilers, 8e8 + 300.0 * entities * steps, 2e6 + 40.0 * entities * steps)


OwnStep = Callable[[Floats, Floats, Floats], Floats]
"""observation (n, d), action (n, k), theta (n, rank) → the next observation (n, d), in the user's units.

With a history, the first two are (n, history, d) and (n, history, k), the oldest first.
"""


class Transitions(NamedTuple):
    """One row for each step of each fitting word of each training entity, in the user's units."""

    observation: Floats
    action: Floats
    theta: Floats
    next_observation: Floats


def transitions(train: Bundle, chart: ReadoutChart, history: int = 1) -> Transitions:
    """Rows run over entities, then words, then steps. Before a word, the system rests, with actions of zero."""
    if history > 1:
        observed = [_windows(train.arrays[f"observed/{word}"][:, :-1], history, "edge") for word in chart.words]
        taken = np.concatenate(
            [_windows(train.arrays[f"actions/{w}"][None], history, "constant")[0] for w in chart.words]
        )
        before = np.concatenate(observed, axis=1)
        return transitions(train, chart)._replace(
            observation=before.reshape(-1, *before.shape[2:]), action=np.tile(taken, (len(before), 1, 1))
        )
    observed = [train.arrays[f"observed/{word}"] for word in chart.words]
    before, after = (np.concatenate([each[:, cut] for each in observed], axis=1) for cut in (np.s_[:-1], np.s_[1:]))
    actions = np.concatenate([train.arrays[f"actions/{word}"] for word in chart.words])
    entities, steps, observables = before.shape
    return Transitions(
        before.reshape(-1, observables),
        np.tile(actions, (entities, 1)),
        np.repeat(chart.coordinates(train), steps, axis=0),
        after.reshape(-1, observables),
    )


def _windows(values: Floats, history: int, before: Literal["edge", "constant"]) -> Floats:
    """(n, steps, width) → (n, steps, history, width)"""
    padded = np.pad(values, ((0, 0), (history - 1, 0), (0, 0)), before)
    return np.lib.stride_tricks.sliding_window_view(padded, history, axis=1).swapaxes(2, 3)
