"""The certificate: what a run concluded, and on what figures."""

from typing import Literal

from pydantic import Field

from latentcert.checks.arrays import Json
from latentcert.checks.exhibits import Exhibit
from latentcert.checks.records import Claim, Record

Standing = Literal["first_look", "outcome_aware", "unrecorded"]


class GateChange(Record):
    """A threshold that the study moved."""

    default: float
    """The threshold that latentcert would have used."""
    value: float
    """The study's threshold."""


class Event(Record):
    """Something that becomes true during training, and stays true."""

    status: Literal["OBSERVED", "RIGHT_CENSORED"]
    """OBSERVED only where every replicate reached it within the frozen budget."""
    meaning: str
    """What the event is."""
    time: float | None
    """Training examples at which the last replicate reached it."""
    replicates: dict[str, float | None]
    """Each replicate's own time; null where it is censored."""


class Finding(Record):
    """A likely cause of the verdict."""

    weight: float
    """From 0 to 1: how much of the verdict it accounts for. It ranks the findings."""
    text: str
    """The cause, with its figure."""
    advice: str
    """What to try next."""


class Diagnostic(Record):
    """A measurement that explains a verdict and never changes one."""

    status: Literal["done", "failed", "not_applicable"]
    """Whether it ran."""
    summary: str
    """What it found, or why it did not run."""
    label: str | None = None
    """Its outcome by name, for a labelled diagnostic."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """Its figures."""
    findings: list[Finding] = Field(default_factory=list)
    """What it adds to "Why this verdict"."""


class CellResult(Record):
    """One cell of a sweep."""

    settings: dict[str, Json]
    """The cell's values on the sweep's axes."""
    primary: bool
    """Whether the certificate's own claims rest on this cell."""
    unsealed: bool
    """Whether its test rows were opened."""
    claims: dict[str, Claim]
    """Its claims."""
    caveats: dict[str, str] = Field(default_factory=dict)
    """The caveats of its headline."""
    metrics: dict[str, float]
    """Its figures."""
    diagnostics: dict[str, Diagnostic] = Field(default_factory=dict)
    """Its diagnostics."""


class CertificateRecord(Record):
    """The content of `certificate.json`."""

    format: Literal[1, 2] = 2
    """The version of this layout."""
    release: str = ""
    """The release of latentcert whose rules gave the verdicts."""
    method_version: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """Which of its two sets of rules release 0.2.0 applied. Later releases have one set, and leave this out."""
    certificate: str
    """`closure`, `rollout`, `substitution` or `execution`."""
    title: str
    """The study's title."""
    digest: str
    """SHA-256 of the frozen study and its inputs."""
    earlier_digest: str | None = None
    """The digest that an earlier release gave this study, if that release froze it."""
    headline: str
    """The claim that answers the certificate's question."""
    caveats: dict[str, str] = Field(default_factory=dict)
    """By code: what a reader of the headline alone would wrongly conclude. A caveat never changes a verdict."""
    standing: Standing
    """Whether the test rows were new to this user when the study was frozen."""
    unsealed: bool
    """Whether any test rows were opened."""
    claims: dict[str, Claim]
    """Every claim, in order; the last is the headline."""
    metrics: dict[str, float]
    """The primary site's figures, averaged over replicates. What was not measured is absent."""
    gates_changed: dict[str, GateChange]
    """Thresholds that differ from the defaults."""
    cells: list[CellResult]
    """A sweep's cells; empty without a sweep."""
    events: dict[str, Event]
    """Events over training, by name."""
    diagnostics: dict[str, Diagnostic]
    """One entry for each diagnostic requested."""
    notes: list[str]
    """Warnings and limits that belong to this run."""


class Dossier(Record):
    """The content of `dossier.json`: what a report shows beside the certificate."""

    methods: str
    """A methods paragraph for a paper, with this study's settings."""
    limits: list[str]
    """What a certificate of this kind does not prove."""
    exhibits: list[Exhibit]
    """Figures and tables behind the claims."""
    diagnostic_exhibits: dict[str, list[Exhibit]]
    """Figures and tables of each diagnostic."""
    provenance: dict[str, str]
    """Versions, hardware, time and memory, as labelled lines."""
