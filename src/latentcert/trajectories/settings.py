"""What closure and rollout both declare about the state: its gates, its widest form, and shared notes."""

from typing import Annotated

from pydantic import Field

from latentcert.checks.check import ModelGates
from latentcert.checks.records import Positive, Share
from latentcert.inputs.state import State
from latentcert.method import NotApplicable

ACTIONS_AS_CAUSES = (
    "It takes the logged actions as causes. Whatever drove both an action and its outcome, and is in neither "
    "the state nor the representation, passes as the action's effect. Random actions rule that out."
)
MOST_COLUMNS = 512
"""The most columns, with labels one-hot, that a diagnostic may use in place of the representation."""


class StateGates(ModelGates):
    """The thresholds of the checks on the state. Each holds for every variable singly, but those on the actions."""

    rounding_ratio: Positive = 1.0
    """Spread and displacement must exceed this many times the rounding noise."""
    probe: float = 0.80
    """The probe's least score."""
    probe_gain: Annotated[float, Field(le=1)] = 0.50
    """For a label, the least share of the commonest label's mistakes that the probe must avoid."""
    unseen_labels: Share = 0.20
    """The largest share of test rows that may have a label which no training row has."""
    captured: Annotated[float, Field(le=1)] = 0.75
    """The least share of a variable's squared change that predictions must capture. 0.75 allows an RMS miss of half."""
    effect_low: float = 0.5
    """The actions' real effect over the predicted one must be at least this."""
    effect_high: Positive = 2.0
    """The actions' real effect over the predicted one must be at most this."""


def site_note(site: str, fixed: bool) -> str:
    """A sentence for the report that names the site on trial, and says how it was picked."""
    return f"The claims are about the site {site}, {'fixed by the study' if fixed else 'chosen on dev'}."


def narrow_state(state: State | None) -> State:
    """Return the state, or raise `NotApplicable` if there is none or it is too wide for a diagnostic."""
    if state is None or sum(state.widths) > MOST_COLUMNS:
        raise NotApplicable(f"It needs a state of at most {MOST_COLUMNS} numbers and labels.")
    return state
