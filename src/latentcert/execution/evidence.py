"""A modality's measurements, as its GRU reads them."""

import math
from collections.abc import Sequence

import numpy as np

from latentcert.numerics.charts import Standardiser
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle

Evidence = list[Floats]
"""For each modality, in sorted order: (entities, patches, patch length × features)."""
_MOST_PATCHES = 20


def evidence_units(measured: Sequence[Floats]) -> dict[str, Array]:
    """Each step is centred by itself: the course that all entities share would dwarf their differences."""
    arrays: dict[str, Array] = {}
    for number, sequences in enumerate(measured):
        # About the first entity, so that a feature which all entities share becomes exactly zero.
        mean = sequences[0] + (sequences - sequences[0]).mean(axis=0)
        arrays |= {f"evidence/{number}/mean": mean, f"evidence/{number}/gain": Standardiser.of(sequences - mean).gain}
    return arrays


def patched(measured: Sequence[Floats], fitted: Bundle) -> Evidence:
    """Standardised, and cut into at most 20 patches. A GRU's cost lies in its number of steps, not in their width."""
    evidence = []
    for number, sequences in enumerate(measured):
        units, (entities, steps, features) = fitted.under(f"evidence/{number}"), sequences.shape
        length = math.ceil(steps / _MOST_PATCHES)
        padded = np.pad((sequences - units["mean"]) * units["gain"], ((0, 0), (-steps % length, 0), (0, 0)))
        evidence.append(padded.reshape(entities, -1, length * features))
    return evidence
