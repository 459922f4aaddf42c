"""What the pipeline asks of a certificate, what it hands one, and judging a cell in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.checks.check import GateSettings
from latentcert.checks.exhibits import Exhibit
from latentcert.checks.findings import Findings
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.verdicts import DEVELOPMENT, Rule, decide, weakest
from latentcert.stored.records import CellResult, Diagnostic, Event
from latentcert.study import ProtocolSettings, Unseal
from latentcert.workers.scheduler import Scheduler

OPEN_PARTS = ("train", "dev")
SPLITS = (*OPEN_PARTS, "test")

_LOG_RANGE, _HALVINGS = 12.0, 9

P = TypeVar("P", bound=ProtocolSettings)
G = TypeVar("G", bound=GateSettings)
Parts = Mapping[str, Bundle]


@dataclass(frozen=True)
class Cell(Generic[P, G]):
    """The settings of one cell of a study, as a certificate's code gets them."""

    seed: int
    unseal: Unseal
    protocol: P
    gates: G
    live_model: Any = None
    """The user's own code or the language model that the certificate may call, where the source has one."""
    arrays: Mapping[str, Floats] = field(default_factory=dict)
    """The matrices that the protocol gives, by setting. A stored run's cell has none, since its fit holds them."""


@dataclass(frozen=True)
class Cost:
    """A rough estimate of the time, memory and disk that one cell takes on one core."""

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
    sites: tuple[str, ...] = ()
    """The names of its representation's sites, where the source knows them beforehand."""


@dataclass
class Summary:
    """What a source or certificate finds across all the cells of a sweep, such as events and replication."""

    events: dict[str, Event] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    diagnostics: dict[str, Diagnostic] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class NotApplicable(Exception):
    """Raised by a diagnostic that the data gives no way to run. The message says what is lacking."""


@dataclass(frozen=True)
class Explanation:
    """What one diagnostic found, with its figures and tables."""

    diagnostic: Diagnostic
    exhibits: list[Exhibit] = field(default_factory=list)


@dataclass(frozen=True)
class Opened(Generic[P, G]):
    """All that a certificate's code may read when it scores or diagnoses a cell."""

    cell: Cell[P, G]
    parts: Parts
    """`train`, `dev` and the sealed parts opened so far."""
    fitted: Bundle
    earlier: Mapping[str, Findings]
    """What each earlier stage found."""
    scheduler: Scheduler


class TrialResult(StrEnum):
    """How one trial of `calibrate` ended."""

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
    """Runs the trial with this number."""
    applies: Callable[[Opened[Any, Any]], bool] = lambda opened: True


@dataclass(frozen=True)
class Power:
    """A way to plant an exact system in a run's `train` and `dev`."""

    description: str
    trial: Callable[["Method[Any, Any]", Opened[Any, Any], int, float], TrialResult]
    """Runs the trial with this number, at this level of noise."""
    noises: Callable[["Method[Any, Any]", Opened[Any, Any]], tuple[Sequence[float], float | None]]
    """The levels to try, and the run's own, where that can be estimated."""


@dataclass(frozen=True)
class Trials:
    """The trials that `calibrate` runs for a certificate."""

    nulls: tuple[Null, ...]
    """The first breaks every link, and always applies. The others keep a confound."""
    power: Power | None = None
    count: int = 100
    """The default number of trials of each null."""


@dataclass(frozen=True)
class Guide:
    """What the first screen of a certificate's report says and shows, beside the verdict."""

    subject: Callable[[Cell[Any, Any]], str]
    """What was on trial, as a sentence without its full stop."""
    shown: Mapping[str, tuple[str, ...]]
    """By the claim that decides the verdict, the names of the exhibits that explain it; by default the headline's."""
    advice: Mapping[str, str]
    """By the claim that fails, what to try if neither its check nor a diagnostic knows better."""
    after_a_pass: str


def _no_summary(outcomes: Sequence[Outcome]) -> Summary:
    """The summary of a certificate that finds nothing across cells."""
    return Summary()


@dataclass(frozen=True)
class Method(Generic[P, G]):
    """A certificate's rules. Each certificate's `method.py` gives one, as `METHOD`."""

    protocol_type: type[P]
    gates_type: type[G]
    rules: tuple[Rule, ...]
    """The claims, in order. The last is the headline."""
    sealed: tuple[str, ...]
    """The sealed parts, in the order in which they are opened."""
    fit: Callable[[Cell[P, G], Parts, Scheduler], Bundle]
    """Fits a cell. It is handed `train` and `dev` alone."""
    stages: Mapping[str, Callable[[Opened[P, G]], Findings]]
    """How to score `development`, and each sealed part."""
    describe: Callable[[Cell[P, G]], str]
    """A methods paragraph, but for the first sentence, which names the software and its version."""
    tests: str
    """What a methods paragraph says was tested, with the paper that states the method."""
    limits: tuple[str, ...]
    """What the certificate does not prove."""
    guide: Guide
    trials: Trials | None = None
    """What `calibrate` runs, if it serves this certificate."""
    diagnostics: Mapping[str, Callable[[Opened[P, G]], Explanation]] = field(default_factory=dict)
    cheap: tuple[str, ...] = ()
    """The diagnostics that run by default."""
    summarise: Callable[[Sequence[Outcome]], Summary] = _no_summary
    rehearsal: Callable[[Opened[P, G]], Findings | None] | None = None
    """Scores `dev` as if it were the sealed part. It gives None where `dev` has nothing to score."""
    validate: Callable[[Cell[P, G], Mapping[str, int]], None] | None = None
    """Refuses, before the freeze, a cell whose settings do not go together or do not suit the sites' widths."""
    ranked_by: str | None = None
    """The metric by which several models are ranked, if one study can judge several."""
    several_protocol: Mapping[str, Json] = field(default_factory=dict)
    """The settings without which several models would not meet the same test."""


def claims_of(method: Method[P, G], found: Mapping[str, Findings], failure: str = "") -> dict[str, Claim]:
    """Decide every claim of a cell from the stages that it has reached. `failure` is an error that stopped it."""
    checks = {claim: made for stage in found.values() for claim, made in stage.checks.items()}
    remarks = {claim: text for stage in found.values() for claim, text in stage.remarks.items()}
    claims = decide(method.rules, checks, found, remarks)
    stopped = (rule.name for rule in method.rules if failure and rule.stage not in found)
    return claims | {name: claims[name].model_copy(update={"reason": f"It failed. {failure}"}) for name in stopped}


def judge_in_memory(method: Method[P, G], cell: Cell[P, G], parts: Parts, scheduler: Scheduler) -> Opened[P, G]:
    """Fit and score every stage with no folder and no seal. It is for made-up splits, never for a holdout."""
    fitted = method.fit(cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
    found: dict[str, Findings] = {}
    opened = Opened(cell, parts, fitted, found, scheduler)
    for stage in (DEVELOPMENT, *method.sealed):
        found[stage] = method.stages[stage](opened)
    return opened


def trial_result(claims: Sequence[Claim], units: int, min_units: int) -> TrialResult:
    """How a trial ended that passes if all these claims do, and whose fresh test split has so many units."""
    verdict = weakest(claim.verdict for claim in claims)
    if verdict == Verdict.SUPPORTED:
        return TrialResult.PASSED
    if units < min_units:
        return TrialResult.TOO_SMALL
    return TrialResult.UNDECIDED if verdict == Verdict.UNTESTABLE else TrialResult.FAILED


def matching_noise(error: Callable[[float], float | None], own: float | None, most: float) -> float | None:
    """The noise, up to `most`, at which a planted system's error equals the run's `own`, found by bisection."""
    if own is None or (error(most) or 0.0) < own:
        return None
    low, high = -_LOG_RANGE, 0.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if (error(most * 2**middle) or 0.0) < own else (low, middle)
    return 0.0 if low == -_LOG_RANGE else float(f"{most * 2**low:.2g}")
