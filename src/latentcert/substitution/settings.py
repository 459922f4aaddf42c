"""The `[protocol]` table of a substitution study, and the types of its cells. The gates lie beside the checks."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from latentcert.checks.records import Count, Positive
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings
from latentcert.substitution.checks import SubstitutionGates


def _as_name(query: object) -> object:
    """A query that is given as a number, as text. Anything else stays as it is."""
    return str(query) if isinstance(query, int | float) and not isinstance(query, bool) else query


Query = Annotated[str, BeforeValidator(_as_name, json_schema_input_type=str | float)]
Panel = Annotated[list[Query], Field(min_length=1)]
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
    basis_rank: Count | Literal["auto"] = "auto"
    """Coefficients kept of each response. `auto` chooses on `dev`, or is 4 in the paper's fit."""
    chart_rank: Count | Literal["auto"] = "auto"
    """Coordinates of an entity. `auto` chooses on `dev`, or is 3 in the paper's fit."""
    ridge: Positive | Literal["auto"] = "auto"
    """The compilers' penalty. `auto` chooses it and each compiler's form. A number asks for the paper's fit."""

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


def has_papers_fit(cell: SubstitutionCell) -> bool:
    """Whether the chart and kernel ridge are the paper's, and not chosen: `ridge` is a number, or a user's compiler."""
    return cell.protocol.ridge != "auto" or cell.live_model is not None


def papers_ranks(protocol: SubstitutionProtocol) -> tuple[int, int]:
    """The ranks of the basis and of the chart in the paper's fit: those that are set, or else 4 and 3."""
    basis, chart = protocol.basis_rank, protocol.chart_rank
    return 4 if basis == "auto" else basis, 3 if chart == "auto" else chart
