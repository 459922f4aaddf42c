"""The figures and tables of how a model moves the state, for closure and rollout alike."""

from latentcert.checks.exhibits import Exhibit
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.state_checks import Shares


def state_exhibits(
    evidence: Evidence, shares: Shares, starts: list[str], episodes: list[str], gates: StateGates
) -> list[Exhibit]:
    """The figures and tables of the evidence. `starts` and `episodes` name each judged start and its episode."""
    return []
