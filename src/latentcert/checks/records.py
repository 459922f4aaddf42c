"""The plain records of a result: a check, a claim and a verdict, and the bases of every record and settings table."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from latentcert.checks.arrays import Json

Operator = Literal["<", "<=", ">", ">=", "=="]
Origin = Literal["paper", "ours"]
Form = Literal["number", "percent", "p"]

Seed = Annotated[int, Field(ge=0, lt=2**53)]
Count = Annotated[int, Field(ge=1, le=2**40)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    """The base of every immutable result. Its field docstrings become the JSON Schema's descriptions."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Settings(Record):
    """The base of every table of the study file. No value is coerced, and an unknown key is an error."""

    model_config = ConfigDict(strict=True, validate_default=True)

    def as_json(self, *without: str, **options: Any) -> dict[str, Json]:
        """The settings as JSON, leaving out those named. `options` are those of pydantic's `model_dump`."""
        return self.model_dump(mode="json", exclude=set(without), **options)


class Verdict(StrEnum):
    """What the evidence says of a claim. Each member equals its name as a string."""

    SUPPORTED = "SUPPORTED"
    NOT_SUPPORTED = "NOT_SUPPORTED"
    UNTESTABLE = "UNTESTABLE"
    NOT_TESTED = "NOT_TESTED"


class Check(Record):
    """One figure against one threshold."""

    name: str
    """What is checked, such as `error` or `beats_identity`."""
    scope: dict[str, str] = Field(default_factory=dict)
    """Where it is checked, such as one action."""
    origin: Origin
    """Whether a paper states this check, or we added it."""
    value: float | None
    """The figure; null where it cannot be computed."""
    interval: tuple[float, float] | None = None
    """The figure's 95% interval over units, where the method gives one."""
    op: Operator
    """The check passes when `value op threshold`; with an interval, when both its ends do."""
    threshold: float
    """The gate."""
    passed: bool | None
    """Null where the figure cannot be computed, or is undecided, as when just one end of its interval passes."""
    measure: str = ""
    """The figure's name in plain words, such as `probe accuracy`."""
    form: Form = "number"
    """How the figure is written: as it is, as a percentage, or as a p-value."""
    note: str = ""
    """What a failure means, or what would make the check computable or settle it."""
    advice: str = ""
    """What to try after a failure."""
    prerequisite: bool = False
    """If true, a failure leaves the claim NOT_TESTED: the experiment could not be made."""

    @property
    def undecided(self) -> bool:
        """Whether the check has a value, but neither passes nor fails, as when its interval holds the gate."""
        return self.passed is None and self.value is not None


class Claim(Record):
    """A conjunction of checks, with prerequisites."""

    verdict: Verdict
    """The outcome."""
    reason: str
    """Why, in words that a reader can act on."""
    question: str
    """What the claim asks."""
    requires: list[str]
    """Claims that must be SUPPORTED before this one is judged."""
    parts: list[str] = Field(default_factory=list)
    """For a headline, the claims that it joins."""
    checks: list[Check]
    """Every check, whether it passed or not."""
    paper_verdict: Verdict
    """The verdict that the papers' checks alone would have given, each judged by its value."""
