"""What the pipeline asks of a certificate, and the work that it hands one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Generic, TypeVar

import polars as pl

from latentcert.claims.findings import Findings
from latentcert.claims.verdicts import Rule
from latentcert.schema.base import Floats, Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.certificate import CellResult, Diagnostic, Event
from latentcert.schema.exhibits import Exhibit
from latentcert.schema.study import GateSettings, ProtocolSettings, Unseal
from latentcert.work.scheduler import Scheduler

OPEN_PARTS = ("train", "dev")
SPLITS = (*OPEN_PARTS, "test")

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
    live_model: Any = None
    """A live model or predictor, where the source has one."""
    arrays: Mapping[str, Floats] = field(default_factory=dict)
    """The matrices that the protocol gives, by setting. A stored run's cell has none, since its fit holds them."""


@dataclass(frozen=True)
class Cost:
    """A rough estimate, for one cell on one core."""

    seconds: float = 0.0
    memory_bytes: float = 0.0
    disk_bytes: float = 0.0
    cut: str = "Use fewer rows, or narrower ones"
    """What would save the most memory, as advice."""
    model_bytes: float = 0.0
    """The part of `memory_bytes` that a GPU would hold instead."""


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
    averaged: bool = False
    """Whether it is one of the replicates that the run's metrics are means over."""


@dataclass
class Summary:
    """What spans cells: replication, events, crossings."""

    events: dict[str, Event] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    diagnostics: dict[str, Diagnostic] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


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
    scheduler: Scheduler


class TrialResult(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    """The method could not tell, so the trial did not pass."""
    TOO_SMALL = "too small"
    """The fresh split had too few units to pass, which says nothing of the method."""


@dataclass(frozen=True)
class Null:
    """A way to remake a run's `train` and `dev` without the link that the certificate claims."""

    name: str
    description: str
    trial: Callable[["Method[Any, Any]", Opened[Any, Any], int], TrialResult]
    """It is given the trial's number."""
    applies: Callable[[Opened[Any, Any]], bool] = lambda opened: True


@dataclass(frozen=True)
class Power:
    """A way to plant an exact system in a run's `train` and `dev`."""

    description: str
    trial: Callable[["Method[Any, Any]", Opened[Any, Any], int, float], TrialResult]
    """It is given the trial's number and the noise."""
    noises: Callable[["Method[Any, Any]", Opened[Any, Any]], tuple[Sequence[float], float | None]]
    """The levels to try, and the run's own, where that can be estimated."""


@dataclass(frozen=True)
class Trials:
    """What `calibrate` runs."""

    nulls: tuple[Null, ...]
    """The first breaks every link, and always applies. The others keep a confound."""
    power: Power | None = None
    count: int = 100
    """The default number of trials of each null."""


class Reads(StrEnum):
    """What a method version may ask of its source that version 1 does not."""

    BOUNDED_WORK = auto()
    """A cost estimate for fits that sample their walks and pairs of actions."""
    DEV_PREDICTIONS = auto()
    """Stored predictions of the `dev` rows, where they are filled in."""
    LABEL_VARIABLES = auto()
    """Text in `state_*` columns, as labels."""
    MEASUREMENTS_AS_USED = auto()
    """Only those measurements, and repeats of them, that the protocol uses."""
    PLAIN_FEATURES = auto()
    """A refusal of a measurement that is no plain number, and a note of a value far outside the rest."""
    POSITIONS = auto()
    """A `position` column, which gives the token to read in each prompt."""
    SAMPLED_ANSWERS = auto()
    """A digest of what the user's code answers, as part of the study's identity."""
    SHARED_TAILS = auto()
    """A note, before the run, that reversed test words differ in more than their order."""
    SITES_UNLIKE_STATE = auto()
    """A refusal to choose among sites of which one is the state itself."""


def _no_summary(outcomes: Sequence[Outcome]) -> Summary:
    return Summary()


@dataclass(frozen=True)
class Method(Generic[P, G]):
    """One version of a certificate's rules. Its module's `VERSIONS` lists them by number."""

    protocol_type: type[P]
    gates_type: type[G]
    rules: tuple[Rule, ...]
    """The last is the headline."""
    sealed: tuple[str, ...]
    """The sealed parts, in the order in which they are opened."""
    fit: Callable[[Cell[P, G], Parts, Scheduler], Bundle]
    """It is handed `train` and `dev` alone."""
    stages: Mapping[str, Callable[[Opened[P, G]], Findings]]
    """How to score `development`, and each sealed part."""
    describe: Callable[[Cell[P, G]], str]
    """A methods paragraph, but for the first sentence, which names the software and its version."""
    tests: str
    """What that sentence says was tested, with the paper that states the method."""
    limits: tuple[str, ...]
    """What the certificate does not prove."""
    trials: Trials
    diagnostics: Mapping[str, Callable[[Opened[P, G]], Explanation]] = field(default_factory=dict)
    cheap: tuple[str, ...] = ()
    """The diagnostics that run by default."""
    summarise: Callable[[Sequence[Outcome]], Summary] = _no_summary
    rehearsal: Callable[[Opened[P, G]], Findings | None] | None = None
    """Scores `dev` as if it were the sealed part. It gives None where `dev` has nothing to score."""
    losses: Callable[[Opened[P, G]], pl.DataFrame] | None = None
    """For comparing runs: each test `item`, its `unit` and its `loss`. An item has one name in every run."""
    predictions: Callable[[Opened[P, G]], pl.DataFrame | None] | None = None
    """The main table of test evidence, for a user to read."""
    own_spaces: str = ""
    """For comparing runs on different data: why their losses may not be on one scale."""
    key_metrics: tuple[str, ...] = ()
    """Patterns of the metrics that a comparison shows."""
    require_widths: Callable[[Cell[P, G], Mapping[str, int]], None] | None = None
    """Refuses, before the freeze, a cell that does not suit sites of these widths."""
    reads: frozenset[Reads] = frozenset()
    """All that it asks of a source beyond version 1, whichever version first asked it."""
