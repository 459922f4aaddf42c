"""The records of a result: a certificate and its parts, the dossier behind its report, and a score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Json
from latentcert.checks.exhibits import Exhibit, Table
from latentcert.checks.records import Check, Claim, Record, Verdict
from latentcert.errors import InputError, plain
from latentcert.stored.pickles import public

Standing = Literal["first_look", "outcome_aware", "unrecorded"]

# Users hold these too, inside the records below. The package takes them from here.
public(Check)
public(Claim)
public(Table)
public(Verdict)


@public
class GateChange(Record):
    """A threshold that the study moved."""

    default: float
    """The threshold that latentcert would have used."""
    value: float
    """The study's threshold."""


@public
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


@public
class Finding(Record):
    """A likely cause of the verdict."""

    weight: float
    """From 0 to 1: how much of the verdict this cause accounts for. It ranks the findings."""
    text: str
    """The cause, with its figure."""
    advice: str
    """What to try next."""


@public
class Diagnostic(Record):
    """A measurement that explains a verdict and never changes one."""

    status: Literal["done", "failed", "not_applicable"]
    """Whether the diagnostic ran."""
    summary: str
    """What the diagnostic found, or why it did not run."""
    label: str | None = None
    """The name of the outcome, for a diagnostic that chooses among named ones."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The diagnostic's figures, by name."""
    findings: list[Finding] = Field(default_factory=list)
    """The likely causes that the diagnostic adds to "Why this verdict"."""


@public
class CellResult(Record):
    """One cell of a sweep."""

    settings: dict[str, Json]
    """The cell's values on the sweep's axes."""
    primary: bool
    """Whether the certificate's own claims rest on this cell."""
    unsealed: bool
    """Whether the cell's test rows were opened."""
    claims: dict[str, Claim]
    """The cell's own claims, by name."""
    caveats: dict[str, str] = Field(default_factory=dict)
    """The caveats of the cell's headline, by code."""
    metrics: dict[str, float]
    """The cell's own figures, by name."""
    diagnostics: dict[str, Diagnostic] = Field(default_factory=dict)
    """The cell's own diagnostics, by name."""


@public
class RankedModel(Record):
    """One of several models, as the ranking has it. One that could not be ranked has no figures."""

    model: str
    """Its name."""
    cell: int | None
    """Its place among the certificate's `cells`; null in a score, or if it failed before the freeze."""
    verdict: Verdict
    """That of its headline."""
    reason: str
    """Why."""
    value: float | None = None
    """Its `skill`, or for planning its `relative`. Higher is better."""
    low: float | None = None
    """The low end of that figure's interval."""
    high: float | None = None
    """The high end."""
    tied_with_best: bool = False
    """Whether no other model is shown to be better."""
    difference: float | None = None
    """Its value less the first model's."""
    difference_low: float | None = None
    """The low end of that paired difference's interval."""
    difference_high: float | None = None
    """The high end."""


def ranking_frame(models: Sequence[RankedModel], whole: bool) -> pl.DataFrame:
    """A ranking as a frame. The `whole` one also has the paired differences and the reasons."""
    if not models:
        raise InputError(
            'Only a study of several models has a ranking. Give them by name, as in model={"e10": f10, "e20": f20}. '
            "A dictionary of arrays alone is read as one model's sites, unless you add models=True."
        )
    schema: dict[str, type[pl.DataType]] = {"model": pl.String, "verdict": pl.String}
    schema |= {"value": pl.Float64, "low": pl.Float64, "high": pl.Float64, "tied_with_best": pl.Boolean}
    if whole:
        schema |= dict.fromkeys(("difference", "difference_low", "difference_high"), pl.Float64) | {"reason": pl.String}
    return pl.DataFrame([each.model_dump(mode="json", include=set(schema)) for each in models], schema)


class CertificateRecord(Record):
    """The content of `certificate.json`."""

    format: Literal[1, 2] = 2
    """The version of this layout."""
    release: str = ""
    """The release of latentcert whose rules gave the verdicts."""
    method_version: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """Which of its two sets of rules release 0.2.0 applied. Later releases have one set, and leave this out."""
    certificate: str
    """`closure`, `rollout`, `planning`, `substitution` or `execution`."""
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
    """A sweep's cells; empty without a sweep. Each of several models is a cell."""
    models: list[RankedModel] = Field(default_factory=list, exclude_if=lambda value: not value)
    """Several models, best first. The claims, metrics and figures are then those of the first."""
    events: dict[str, Event]
    """Events over training, by name."""
    diagnostics: dict[str, Diagnostic]
    """One entry for each diagnostic requested."""
    notes: list[str]
    """Warnings and limits that belong to this run."""

    @property
    def judged_by(self) -> str:
        """The release that judged the run, in words, such as `latentcert 0.2.0`."""
        older_rules = self.method_version == 1 and self.release != "0.1.0"
        return f"latentcert {self.release}{' with the rules of 0.1.0' if older_rules else ''}"


class Opening(Record):
    """What a report's first screen has beside the verdict and its reason."""

    tested: str = ""
    """What was on trial, and on how much held-out data."""
    next: str = ""
    """What to do now."""
    exhibits: list[str] = Field(default_factory=list)
    """The names of the figures and tables that explain the verdict, as far as the run has them."""


class Dossier(Record):
    """The content of `dossier.json`: what a report shows beside the certificate."""

    opening: Opening = Opening()
    """The first screen."""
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


@public
@dataclass(frozen=True)
class Score:
    """What the claims would be, were `dev` the holdout. It is no certificate, and has no standing.

    Its fits were chosen on `dev`, so it flatters them a little. With the same episodes and `seed`, a later certificate
    holds out the episodes that no score saw.
    """

    metrics: dict[str, float]
    """The figures on `dev`, under the certificate's names. One that cannot be computed is absent."""
    claims: dict[str, Claim]
    """The claims by name; the last is the headline."""
    notes: list[str]
    """How the input was understood, and any sign that it was stored otherwise."""
    models: Sequence[RankedModel] = ()
    """Several models, best first. The metrics and claims are then those of the first."""

    def ranking(self, whole: bool = False) -> pl.DataFrame:
        """Several models as `Certificate.ranking` gives them, but judged on `dev`."""
        return ranking_frame(self.models, whole)

    @property
    def verdict(self) -> Verdict:
        """The verdict of the headline claim."""
        return list(self.claims.values())[-1].verdict

    def __repr__(self) -> str:
        """Give the headline's verdict and reason."""
        name, claim = list(self.claims.items())[-1]
        return plain(f"<Score: on dev, {name} would be {claim.verdict}. {claim.reason}>")
