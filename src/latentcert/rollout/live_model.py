"""What rollout asks of a user's own world model and readout."""

from collections.abc import Callable
from dataclasses import dataclass

from latentcert.schema.base import Array, Floats


@dataclass(frozen=True)
class OwnModels:
    model: Callable[[Array, Array, int], Array] | None = None
    """Frames (n, history, width), actions (n, history − 1 + k) as names or with an axis of components, and a seed
    → frames (n, k, width), which need not be finite."""
    readout: Callable[[Floats], Array] | None = None
    """Frames (n, width) → states (n, variables), in the user's own units and labels."""
