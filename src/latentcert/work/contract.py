"""What the road asks of a source and of a certificate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import polars as pl

from latentcert.claims.verdicts import Rule
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.certificate import CellResult, Diagnostic, Event
from latentcert.schema.exhibits import Exhibit
from latentcert.schema.study import GateSettings, ProtocolSettings, SourceSettings, Unseal
from latentcert.work.findings import Findings
from latentcert.work.tasks import Work

OPEN_PARTS = ("train", "dev")
IN_MEMORY = "memory:"

S = TypeVar("S", bound=SourceSettings)
P = TypeVar("P", bound=ProtocolSettings)
G = TypeVar("G", bound=GateSettings)
Parts = Mapping[str, Bundle]


@dataclass(frozen=True)
class Cell(Generic[P, G]):
    """What a certificate knows of the cell that it works on."""

    seed: int
    unseal: Unseal
    protocol: P
    gates: G
    subject: Any = None
    """A live model or predictor, where the source has one."""


@dataclass(frozen=True)
class Cost:
    """A rough estimate, for one cell on two cores."""

    seconds: float = 0.0
    memory_bytes: float = 0.0
    disk_bytes: float = 0.0


@dataclass(frozen=True)
class Inventory(Generic[P]):
    """What a source can say without opening a part: hashes and counts."""

    identity: Json
    """Hashes of the inputs, or a generator's version. With the settings, it fixes the data."""
    protocol: P
    """The protocol, with whatever the data or the world settles filled in."""
    counts: dict[str, dict[str, int]]
    """Part → what it holds, such as `{"observations": 900}`."""
    fingerprints: Array
    """One uint64 for each test observation."""
    cost: Cost
    part_digests: dict[str, str] = field(default_factory=dict)
    """Where they are known beforehand, each part's bundle digest. The road holds the source to them."""
    provenance: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """A finished cell, as a summary across cells sees it."""

    result: CellResult
    replicate: str
    """Its values on the replicate axes, as a label."""
    condition: dict[str, Json]
    """Its values on the other axes."""
    seed: int
    source: Any
    protocol: Any
    gates: Any


@dataclass
class Summary:
    """What spans cells: replication, events, crossings."""

    events: dict[str, Event] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    diagnostics: dict[str, Diagnostic] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Source(ABC, Generic[S, P]):
    """Data in parts. Only the road calls `load`, so a sealed part is not made or copied early."""

    settings_type: ClassVar[type[SourceSettings]]
    protocol_defaults: ClassVar[Mapping[str, Json]] = {}
    """Protocol settings that suit this source. The study's own win."""
    exportable: ClassVar[bool] = True
    """False where the data already is the user's own files."""
    generated: ClassVar[bool] = False
    """Whether a part is quickly made from small settings, so that a sweep's workers may each make their own."""

    def __init__(self, settings: S, protocol: P, seed: int, attachments: Mapping[str, Any]) -> None:
        self.settings = settings
        self.protocol = protocol
        self.seed = seed
        self.attachments = attachments

    def locate(self, setting: str) -> tuple[Any, str]:
        """The file or the object in memory that a path setting stands for, and its name for messages."""
        if setting.startswith(IN_MEMORY) and (name := setting.removeprefix(IN_MEMORY)) in self.attachments:
            return self.attachments[name], name
        return Path(setting), Path(setting).name

    @abstractmethod
    def identity(self, work: Work) -> Inventory[P]:
        """Check the inputs, and describe them. The road then sets `protocol` to the inventory's."""

    @abstractmethod
    def load(self, part: str, work: Work) -> Bundle:
        """One part, as the certificate's dataset."""

    def subject(self) -> Any:
        return None

    def export(self, folder: Path) -> dict[str, Json] | None:
        """Write files that need no part loaded, and return their `[source]` table. None: export the parts."""
        return None

    @classmethod
    def write(cls, parts: Parts, protocol: P, folder: Path) -> dict[str, Json]:
        """For a `files` source: write parts as the files that it reads, and return their `[source]` table."""
        raise NotImplementedError

    @classmethod
    def prepare(cls, sources: Sequence[Self], work: Work) -> None:
        """Heavy work that several cells share, such as training. It touches no sealed row."""

    @classmethod
    def summarise(cls, outcomes: Sequence[Outcome]) -> Summary:
        return Summary()


class NotApplicable(Exception):
    """Raised by a diagnostic that the data gives no way to run. The message says what is lacking."""


@dataclass(frozen=True)
class Explanation:
    """What one diagnostic found."""

    diagnostic: Diagnostic
    exhibits: list[Exhibit] = field(default_factory=list)


@dataclass(frozen=True)
class Opened(Generic[P, G]):
    """All that a cell has when it is scored or diagnosed."""

    cell: Cell[P, G]
    parts: Parts
    """`train`, `dev` and the sealed parts opened so far."""
    fitted: Bundle
    earlier: Mapping[str, Findings]
    """What each earlier stage found."""
    work: Work


def _no_summary(outcomes: Sequence[Outcome]) -> Summary:
    return Summary()


@dataclass(frozen=True)
class Method(Generic[P, G]):
    """A certificate."""

    protocol_type: type[P]
    gates_type: type[G]
    rules: tuple[Rule, ...]
    """The last is the headline."""
    sealed: tuple[str, ...]
    """The sealed parts, in the order in which they are opened."""
    fit: Callable[[Cell[P, G], Parts, Work], Bundle]
    """It is handed `train` and `dev` alone."""
    stages: Mapping[str, Callable[[Opened[P, G]], Findings]]
    """How to score `development`, and each sealed part."""
    describe: Callable[[Cell[P, G]], str]
    """A methods paragraph."""
    limits: tuple[str, ...]
    """What the certificate does not prove."""
    diagnostics: Mapping[str, Callable[[Opened[P, G]], Explanation]] = field(default_factory=dict)
    cheap: tuple[str, ...] = ()
    """The diagnostics that run by default."""
    summarise: Callable[[Sequence[Outcome]], Summary] = _no_summary
    losses: Callable[[Opened[P, G]], pl.DataFrame] | None = None
    """For comparing runs: each test `item`, its `unit` and its `loss`. An item has one name in every run."""
    key_metrics: tuple[str, ...] = ()
    """Patterns of the metrics that a comparison shows."""
