"""The `[protocol]` and `[gates]` tables of a rollout study."""

from typing import Annotated

from pydantic import Field

from latentcert.dynamics.gates import StateGates
from latentcert.method.contract import Cell, Opened
from latentcert.schema.study import ProtocolSettings


class RolloutProtocol(ProtocolSettings):
    """How a model is rolled out."""

    site: str | None = None
    """The site that the claims are about. Default: the only one, or the one whose probe does best on `dev`."""
    history: Annotated[int, Field(ge=1, le=256)] = 1
    """How many frames the model and the reader see."""
    horizon: Annotated[int, Field(ge=1, le=1_000)] = 10
    """How many steps are predicted from each start."""
    samples: Annotated[int, Field(ge=1, le=256)] = 1
    """How many times a stochastic model is rolled out. Its readings are averaged."""


class RolloutGates(StateGates):
    """The thresholds of the rollout claims."""


RolloutCell = Cell[RolloutProtocol, RolloutGates]
OpenedRollout = Opened[RolloutProtocol, RolloutGates]
