"""The sizes of a site's training rows, against which errors, rounding and repeats are measured."""

from dataclasses import dataclass, field

from latentcert.closure.metrics import STILL, ErrorMetric
from latentcert.closure.settings import ErrorKind
from latentcert.numerics.neighbours import median_spacing
from latentcert.schema.base import Array

_REPEAT_SHARE = 0.1
_COPY_SHARE, _COPY_GAP = 0.03, 4


@dataclass(frozen=True)
class Scales:
    """Of a site's training rows."""

    norm: float
    """The RMS length of the starts."""
    spread: float
    """Their RMS distance from their mean."""
    displacement: float
    """The RMS length of a step."""
    rounding: float
    """The error that the dtype alone can put in a start."""
    variance: float
    """Of the scored actions' targets, summed over coordinates."""
    repeat_radius: float
    source_rank: int
    least_share: float = 0.0
    step_sizes: dict[str, float] = field(default_factory=dict)
    """As in `ErrorMetric`."""

    def metric(self, kind: ErrorKind) -> ErrorMetric:
        return ErrorMetric(kind, STILL * self.displacement, self.variance, self.least_share, self.step_sizes)


def repeat_radius(array: Array, starts: Array, units: Array, displacement: float, most: int) -> float:
    """How near a known start a test start must lie to count as the same one."""
    return max(_REPEAT_SHARE * _spacing(array, starts, units, displacement, most), STILL * displacement)


def _spacing(array: Array, starts: Array, units: Array, displacement: float, most: int) -> float:
    """How far apart different starts lie.

    Near copies inside `train` would shrink that to their jitter, and hide the same copies in `test`. They show as
    tight clumps with a gap around them, which starts that are merely dense do not have.
    """
    spacing, clump = median_spacing(array, starts, units, most), _COPY_SHARE * displacement
    if spacing < clump and (apart := median_spacing(array, starts, units, most, clump)) > _COPY_GAP * clump:
        return apart
    return spacing
