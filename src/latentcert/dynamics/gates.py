"""The thresholds of the checks on the state."""

from typing import Annotated

from pydantic import Field

from latentcert.schema.base import Since
from latentcert.schema.study import GateSettings, Positive, Share


class StateGates(GateSettings):
    """Each holds for every variable of the state singly, but for those of the actions' effect."""

    rounding_ratio: Positive = 1.0
    """Spread and displacement must exceed this many times the rounding noise."""
    probe: float = 0.80
    """The probe's least score, on natural and on predicted endpoints."""
    probe_gain: Annotated[float, Field(le=1), Since(2)] = 0.50
    """For a label, the least share of the commonest label's mistakes that the probe must avoid."""
    unseen_labels: Annotated[Share, Since(2)] = 0.20
    """The largest share of test rows that may have a label which no training row has."""
    shown_change: Annotated[float, Field(le=1), Since(2)] = 0.50
    """The least share of a variable's change that the true representations must show."""
    captured: Annotated[float, Field(le=1), Since(2)] = 0.50
    """The least share of that change which the predictions must capture."""
    effect_low: Annotated[float, Since(2)] = 0.5
    """The actions' real effect over the predicted one must be at least this."""
    effect_high: Annotated[Positive, Since(2)] = 2.0
    """And at most this."""
    missed_effect: Annotated[Positive, Since(2)] = 0.50
    """The share of any one action's effect that the predictions miss must not be shown to reach this."""
    overlap: Annotated[Share, Since(2)] = 0.10
    """The least share of the actions' variance that the state must leave open. The representation: a tenth of it."""
