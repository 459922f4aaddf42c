"""The `[protocol]` table of an execution study, its estimated cost, and whether it suits the data."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from latentcert.checks.records import Share
from latentcert.errors import InputError, listed, suggestion
from latentcert.execution.parts import ATTRIBUTE, adjacencies
from latentcert.method import Cost
from latentcert.study import ProtocolSettings

HIGHEST_TABLE_RANK = 7
"""The highest rank at which a table of the executor can hold the four points an axis that a cubic needs."""
Rank = Annotated[int, Field(ge=1, le=64)]
Size = Annotated[int, Field(ge=1, le=4096)]
Rate = Annotated[float, Field(gt=0, le=1)]


def _tidy_words(words: list[str]) -> list[str]:
    """Put single spaces between each word's primitives, and refuse a word that is empty or listed twice."""
    tidy = [" ".join(word.split()) for word in words]
    if "" in tidy or len(set(tidy)) < len(tidy):
        raise ValueError('a word is empty or listed twice. List each once, with spaces between its primitives: "A B"')
    return tidy


Words = Annotated[list[str], Field(min_length=1), AfterValidator(_tidy_words)]


class ExecutionProtocol(ProtocolSettings):
    """The words, and how the chart, the executor and the compilers are fitted."""

    fit_words: Words
    """The words that everything is fitted on. Spaces separate a word's primitives, as in `"A B"`."""
    dev_words: Words
    """The words on which the executor is chosen and must pass before anything is unsealed."""
    test_words: Words
    """The sealed words. Two that are each other's reverse give a commutator."""
    chart_rank: Rank | Literal["auto"] = "auto"
    """Coordinates of an entity. By default, as many as the development entities bear out; 3 for your own executor."""
    executor: Literal["auto", "step", "program"] = "auto"
    """`step` is a network that predicts one step at a time; `program` one that predicts a whole readout from the
    word's primitives. `auto` chooses on `dev` between a small state-space executor and the checkpoints of `step`."""
    history: Annotated[int, Field(ge=1, le=64)] = 1
    """How many of its last observations and actions the step network sees. Raise it where some state is hidden."""
    executor_updates: Annotated[int, Field(ge=1, le=10**7)] = 30_000
    """The network's training budget. With `auto`, it stops sooner where `dev` shows no gain."""
    executor_checkpoints: Annotated[int, Field(ge=1, le=100)] = 2
    """`dev` chooses among this many checkpoints, evenly spaced up to the budget. `auto` adds its halvings."""
    executor_width: Size = 128
    """The width of each of the executor's two hidden layers."""
    executor_batch: Size = 256
    """Examples in one update of the executor."""
    executor_rate: Rate = 1e-3
    """The executor's learning rate."""
    executor_decay: Share = 0.01
    """The executor's weight decay."""
    compiler: Literal["auto", "gru"] = "auto"
    """`gru` trains a GRU for each sensor through the executor. `auto` chooses on `dev`: a GRU, or kernel ridge."""
    compiler_updates: Annotated[int, Field(ge=0, le=10**7)] = 1_000
    """Each GRU's training budget. With 0 no compiler of any kind is fitted, and the study stops at the oracle."""
    compiler_rate: Rate = 5e-3
    """The GRUs' first learning rate, which falls to zero along a cosine."""
    information_rank: Rank | None = None
    """The rank of the information matrix that one modality's GRU gives. Default: the chart's."""
    table_error: Share = 0.005
    """With `compiler = "gru"`, training goes through a table of the executor if one is this accurate."""
    match_on: list[str] = []
    """Attributes on which a wrong entity must agree with the right one."""
    blind: dict[str, list[str]] = {}
    """Modality → the attributes to which its evidence must be exactly invariant."""

    @model_validator(mode="after")
    def _history_is_for_steps(self) -> Self:
        """Refuse a `history` for any executor but the step executor, which alone uses one."""
        if self.history > 1 and self.network != "step":
            raise ValueError('history is for the step executor. Set executor = "step", or leave it out.')
        return self

    @property
    def network(self) -> str:
        """The kind of network that is trained as the executor, if any is."""
        return "program" if self.executor == "program" else "step"

    @property
    def primitives(self) -> list[str]:
        """The sorted names of all the actions that the words are made of."""
        return sorted({name for word in self.fit_words + self.dev_words + self.test_words for name in word.split()})

    def words_of(self, split: str) -> list[str]:
        """The words that every entity of a split needs."""
        held = {"train": [], "dev": self.dev_words, "test": self.test_words}[split]
        return list(dict.fromkeys(self.fit_words + held))


def execution_cost(protocol: ExecutionProtocol, entities: int, steps: int, modalities: int) -> Cost:
    """Estimate a study's time, memory and disk. `steps` is the length of all the fitting words together.

    The network is taken to use its whole budget, and GRUs to train through a table of it.
    """
    executor_update = 5e-4 + 4e-6 * protocol.executor_batch * (protocol.executor_width / 128) ** 2
    seconds = 5.0 + protocol.executor_updates * executor_update
    if protocol.compiler_updates and protocol.compiler == "gru":
        seconds += protocol.compiler_updates * 1.2e-2 * (3 * modalities + 1) + 7e-3 * steps
    else:
        seconds += protocol.compiler_updates * 3e-3 * modalities
    return Cost(seconds, 8e8 + 300.0 * entities * steps, 2e6 + 40.0 * entities * steps)


def require_names(protocol: ExecutionProtocol, modalities: Sequence[str], attributes: Sequence[str]) -> None:
    """Refuse a protocol whose `blind` or `match_on` names a modality or an attribute that the data lacks."""
    for modality in sorted(protocol.blind):
        if modality not in modalities:
            hint = suggestion(modality, modalities)
            raise InputError(f'protocol.blind names "{modality}", which is no modality. {hint}')
    named = {"match_on": protocol.match_on, "blind": [name for names in protocol.blind.values() for name in names]}
    for setting, names in named.items():
        if unknown := sorted(set(names) - set(attributes)):
            raise InputError(
                f'protocol.{setting} names "{unknown[0]}", and the entities have no column "{ATTRIBUTE}{unknown[0]}". '
                f"{suggestion(unknown[0], attributes)}"
            )


def require_no_network(protocol: ExecutionProtocol) -> None:
    """Refuse a setting of our executor beside the user's own. A default may stay, as stored study files list them."""
    changed = [name for name in protocol.model_dump(exclude_defaults=True) if name.startswith("executor_")]
    if unused := ["executor"] * (protocol.network != "step") + changed:
        names = ", ".join(f"protocol.{name}" for name in unused)
        raise InputError(f"Your own executor stands in for ours, so nothing would use {names}. Leave that out.")


def require_an_order(protocol: ExecutionProtocol) -> None:
    """Refuse test words of one primitive each. They hold no order, so `design` would always pass."""
    if not any(map(adjacencies, protocol.test_words)):
        raise InputError(
            f"Each of the test words {listed(protocol.test_words)} is one primitive, so they hold no order to test. "
            'Put spaces between the primitives of every word, as in "A B", or hold out a longer word.'
        )
