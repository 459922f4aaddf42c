"""The `[protocol]` table of a substitution study, and the types of its cells. The gates lie beside the checks."""

from typing import Annotated, Literal, Protocol, Self, runtime_checkable

from pydantic import Field, model_validator

from latentcert.checks.arrays import Floats
from latentcert.checks.records import Count, Positive
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings
from latentcert.substitution.checks import SubstitutionGates

Panel = Annotated[list[str], Field(min_length=1)]
Repeat = Annotated[int, Field(ge=0, le=2**31)]
Repeats = Repeat | Annotated[list[Repeat], Field(min_length=1, max_length=1_000)]


def as_list(repeats: int | list[int] | None) -> list[int]:
    """A repeat setting as a sorted list of repeats. One that is not set is repeat 0."""
    return sorted(repeats) if isinstance(repeats, list) else [repeats or 0]


class SubstitutionProtocol(ProtocolSettings):
    """How the chart and the compilers are fitted."""

    response: str | None = None
    """The modality whose measurements are the responses. Default: the first one listed."""
    panels: Annotated[list[Panel], Field(min_length=2, max_length=2)] | None = None
    """Two disjoint lists of queries that give the evidence. Default: chosen by the seed, and frozen."""
    bridge: Panel | None = None
    """The queries that are scored. Default: all that are in neither panel."""
    evidence_repeat: Repeats | None = None
    """The repeat that evidence comes from, or a list to average. Default: the first."""
    response_repeat: Repeats | None = None
    """The repeat that responses come from, or a list to average. Default: the second, where there is one."""
    folds: Annotated[int, Field(ge=3, le=100)] | None = None
    """Cross-fitting: so many folds of groups are each `test` once. Nothing stays sealed, whatever `split` says."""
    basis_rank: Count = 4
    """Coefficients kept of each response."""
    chart_rank: Count = 3
    """Coordinates of an entity."""
    ridge: Positive | Literal["auto"] = "auto"
    """The compilers' penalty. `auto` chooses it for each by leaving out one training group at a time."""

    @model_validator(mode="after")
    def _list_each_once(self) -> Self:
        """Refuse a list of bridge queries or of repeats that holds something twice."""
        for name in ("bridge", "evidence_repeat", "response_repeat"):
            if isinstance(listed := getattr(self, name), list) and len(set(listed)) < len(listed):
                raise ValueError(f"{name} lists something twice. Keep each once.")
        return self

    def in_bridge(self, queries: list[str]) -> list[bool]:
        """For each query, whether it is scored: it is in `bridge`, or by default in neither panel."""
        return [query in self.bridge if self.bridge else query not in self.panel_queries for query in queries]

    @property
    def panel_queries(self) -> list[str]:
        """Both panels' queries, in the order in which evidence is stored."""
        return [query for panel in self.panels or [] for query in panel]


SubstitutionCell = Cell[SubstitutionProtocol, SubstitutionGates]
OpenedSubstitution = Opened[SubstitutionProtocol, SubstitutionGates]


@runtime_checkable
class Regressors(Protocol):
    """A user's regressors, which replace the kernel ridge compilers of some modalities."""

    def covers(self, modality: str) -> bool:
        """Whether the user gave a regressor for this modality."""

    def description(self) -> str:
        """Each modality's kind of regressor, in words for the methods paragraph."""

    def predict(self, modality: str, features: Floats, coordinates: Floats, new: Floats, seed: int) -> Floats:
        """Fit a modality's regressor from `features` to `coordinates`, and predict the coordinates of `new`."""
