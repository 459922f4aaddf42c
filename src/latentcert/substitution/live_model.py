"""What substitution asks of a user's own compilers."""

from typing import Protocol, runtime_checkable

from latentcert.schema.base import Floats


@runtime_checkable
class Regressors(Protocol):
    """Stand-ins for the kernel ridge compilers of some modalities."""

    def covers(self, modality: str) -> bool: ...

    def description(self) -> str:
        """For a methods paragraph."""

    def predict(self, modality: str, features: Floats, coordinates: Floats, new: Floats, seed: int) -> Floats:
        """The coordinates of `new`, by a fit on these training features and coordinates alone."""
