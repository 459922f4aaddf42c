"""The `[protocol]` and `[gates]` tables of a substitution study."""

from typing import Annotated, Literal

from pydantic import Field

from latentcert.method.contract import Cell, Opened
from latentcert.schema.study import Count, GateSettings, Positive, ProtocolSettings

Panel = Annotated[list[str], Field(min_length=1)]
Repeat = Annotated[int, Field(ge=0, le=2**31)]


class SubstitutionProtocol(ProtocolSettings):
    """How the chart and the compilers are fitted."""

    response: str | None = None
    """The modality whose measurements are the responses. Default: the first one listed."""
    panels: Annotated[list[Panel], Field(min_length=2, max_length=2)] | None = None
    """Two disjoint lists of queries that give the evidence. Default: chosen by the seed, and frozen."""
    evidence_repeat: Repeat | None = None
    """The repeat that evidence comes from. Default: the first."""
    response_repeat: Repeat | None = None
    """The repeat that responses come from. Default: the second, where there is one."""
    basis_rank: Count = 4
    """Coefficients kept of each response."""
    chart_rank: Count = 3
    """Coordinates of an entity."""
    ridge: Positive | Literal["auto"] = "auto"
    """The compilers' penalty. `auto` chooses it for each by leaving out one training group at a time."""

    @property
    def panel_queries(self) -> list[str]:
        """Both panels' queries, in the order in which evidence is stored."""
        return [query for panel in self.panels or [] for query in panel]


class SubstitutionGates(GateSettings):
    """The thresholds of the substitution claims."""

    development_nmmse: Positive = 1.0
    """Every branch's NMMSE on `dev` must be under this."""
    test_nmmse: Positive = 1.0
    """Every branch's NMMSE on `test` must be under this."""
    agreement_ratio: Positive = 1.0
    """The same-entity distance must be under this share of each control's."""


SubstitutionCell = Cell[SubstitutionProtocol, SubstitutionGates]
OpenedSubstitution = Opened[SubstitutionProtocol, SubstitutionGates]
