"""The settings and gates of a planning study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from latentcert.checks.check import ModelGates
from latentcert.checks.records import Positive, Share
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings

_FIRST_ROUND = 25


class PlanningProtocol(ProtocolSettings):
    """The task, and how the planners go about it."""

    site: str | None = None
    """The site that the model works on, if there are several."""
    goal: list[str | int] = []
    """The variables of the state that a goal speaks of, by name or position. With none, the task is the return."""
    tolerance: Positive | None = None
    """How near those variables must come to the goal, by Euclidean distance in their own units."""
    history: Annotated[int, Field(ge=1, le=256)] = 1
    """How many frames the model sees."""
    horizon: Annotated[int, Field(ge=1, le=200)] = 10
    """How many steps a plan has. A goal is where that many actions once led, and an attempt may take twice as many."""
    samples: Annotated[int, Field(ge=1, le=256)] | None = None
    """Over how many rollouts of a random model a plan's cost is averaged. Default: enough to tell plans apart."""
    problems: Annotated[int, Field(ge=1, le=10_000)] = 200
    """The most problems that are attempted."""
    early_stop: bool | None = None
    """Whether to add problems in rounds, and stop once the verdict is decided. Default: only in a simulator."""
    replan: Annotated[int, Field(ge=1, le=200)] = 2
    """How many actions of a plan are carried out before the next plan is made."""
    candidates: Annotated[int, Field(ge=4, le=10_000)] = 64
    """How many plans the cross-entropy method tries in each iteration."""
    elites: Annotated[int, Field(ge=2, le=1_000)] = 8
    """How many of the best it learns from."""
    iterations: Annotated[int, Field(ge=1, le=100)] = 4
    """How many iterations make a plan."""

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        """Refuse settings that contradict each other."""
        if bool(self.goal) != (self.tolerance is not None):
            raise ValueError("a goal needs a tolerance, and a tolerance a goal. Give both, or neither for returns.")
        if self.elites >= self.candidates:
            raise ValueError(f"elites is {self.elites}, and candidates {self.candidates}. Give more candidates.")
        return self

    @property
    def steps(self) -> int:
        """The most actions in an attempt."""
        return 2 * self.horizon

    @property
    def rounds(self) -> list[int]:
        """The number of problems attempted by the end of each round. Each round but the last doubles it."""
        early = [_FIRST_ROUND * 2**number for number in range(10)] if self.early_stop else []
        return [*(count for count in early if count < self.problems), self.problems]


class PlanningGates(ModelGates):
    """The thresholds of the planning claims."""

    relative: float = 0.7
    """The model's least gain over the blind planner, as a share of the reference's."""
    separation: Share = 0.1
    """The least share of the problems in which the reference must beat the blind planner."""
    follows: Share = 0.75
    """The least share of paths that a stand-in must follow to within half the tolerance."""
    overlap: Share = 0.05
    """For a stand-in, the least share of each logged action's variance that the state must leave open."""
    encoder_misfit: Positive = 0.05
    """The most that a fitted encoder may be shown to miss, as a share of a frame's squared change."""


PlanningCell = Cell[PlanningProtocol, PlanningGates]
OpenedPlanning = Opened[PlanningProtocol, PlanningGates]
