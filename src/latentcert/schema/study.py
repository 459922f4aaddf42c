"""The study file, and the bases of its `[source]`, `[protocol]` and `[gates]` tables."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from latentcert.schema.base import Json, Settings

Unseal = Literal["if-ready", "always", "never"]
Seed = Annotated[int, Field(ge=0, lt=2**53)]
Count = Annotated[int, Field(ge=1, le=2**40)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Study(Settings):
    """A study file. The source's kind and the certificate say what its three tables may hold."""

    format: Literal[1] = 1
    """The version of the study file's layout."""
    method_version: Count | None = None
    """Which rules judge the study. Default: the newest, or that of a run folder which is already frozen."""
    certificate: str
    """`closure`, `rollout`, `substitution` or `execution`."""
    title: str = ""
    """Shown at the top of the report."""
    seed: Seed = 0
    """Fixes splits, controls and generated data."""
    unseal: Unseal = "if-ready"
    """Open the test rows if the development claims hold (`if-ready`), `always`, or `never`."""
    source: dict[str, Json]
    """Where the data comes from."""
    protocol: dict[str, Json] = Field(default_factory=dict)
    """The method's settings."""
    gates: dict[str, Json] = Field(default_factory=dict)
    """Thresholds that differ from the defaults."""
    sweep: list[dict[str, Json]] = Field(default_factory=list)
    """Tables of `"dotted.key" = [values]`. Each gives one cell a combination; the cells are their union."""
    replicates: list[str] = Field(default_factory=lambda: ["seed"])
    """The sweep's axes that repeat one experiment. Figures are averaged over them."""
    primary: dict[str, Json] = Field(default_factory=dict)
    """Axis values that pick the cells on which the certificate's own claims rest. Default: every cell."""


class SourceSettings(Settings):
    """The base of every `[source]` table."""

    paths: ClassVar[tuple[str, ...]] = ()
    """Fields that hold a path, or a table of paths. Inputs count by content, never by path."""
    hub_names: ClassVar[tuple[str, ...]] = ()
    """Fields that hold a folder or else a name on a model hub."""
    incidental: ClassVar[tuple[str, ...]] = ()
    """Other fields that are no part of the study's identity."""

    kind: str
    """Which source this is."""


class ProtocolSettings(Settings):
    """The base of every `[protocol]` table."""

    arrays: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Fields that hold a matrix or its path, each with the words that it may hold instead."""

    diagnostics: Literal["all", "cheap"] | list[str] = "cheap"
    """Which diagnostics to run: `cheap`, `all` or a list of names. They never change a claim."""


class GateSettings(Settings):
    """The base of every `[gates]` table."""

    alpha: Share = 0.05
    """The p-value at or under which a control is beaten."""
    min_units: Annotated[int, Field(ge=2, le=2**40)] = 8
    """The fewest independent units on which a control can be beaten."""
