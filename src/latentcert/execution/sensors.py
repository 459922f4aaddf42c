"""One sensor's evidence as a user gives it: a table or an array, perhaps to be put through their encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError
from latentcert.execution.tables import Sequences
from latentcert.inputs.arrays import read_arrays, split_pick
from latentcert.inputs.encoders import encode


@dataclass(frozen=True)
class Sensor:
    """What one sensor measured of every entity of a study."""

    name: str
    """What messages call its input."""
    values: Floats
    """(entities, steps, features), with NaN for what was lost."""
    steps: Array
    features: list[str]
    notes: list[str]

    @classmethod
    def of_table(cls, table: Sequences, entities: Sequence[str], encoder: Any, labels: Sequence[str]) -> Self:
        """Take the entities' rows of a table. An encoder gets them as (n, steps, features). `labels` are read too."""
        (values, steps), name = table.take(entities), table.table.name
        if encoder is None:
            return cls(name, values, steps, table.features, table.notes(labels))
        return cls._numbered(name, encode(encoder, values, name), table.notes(labels))

    @classmethod
    def of_array(cls, origin: Any, name: str, order: Sequence[str], entities: Sequence[str], encoder: Any) -> Self:
        """Take the entities' recordings from an array whose first axis has those of `order`."""
        stored = next(iter(read_arrays(origin, name).values()))
        values = stored.values
        if values.shape[:1] != (len(order),):
            raise InputError(
                f"{name} has shape {values.shape}, and there are {len(order)} entities. Give one recording for each, "
                "in the order of the entities table, or without one as they first appear in the trajectories."
            )
        if encoder is not None:
            values = encode(encoder, values, name, stored.given_as, origin)
        elif values.ndim > 3:
            raise InputError(
                f"{name} has recordings of shape {values.shape[1:]}. Give encoder=, a function from a batch of them "
                "to features; or give each as (features,) or (steps, features)."
            )
        place = {entity: row for row, entity in enumerate(order)}
        notes = [f'In {name}, the first recording is that of "{order[0]}", and the last that of "{order[-1]}".']
        return cls._numbered(name, np.asarray(values, np.float64)[[place[entity] for entity in entities]], notes)

    @classmethod
    def _numbered(cls, name: str, values: Floats, notes: list[str]) -> Self:
        """A sensor whose steps and features have only numbers. Values with under three axes are one step."""
        values = values if values.ndim == 3 else values.reshape(len(values), 1, -1)
        features = [f"feature_{number}" for number in range(values.shape[2])]
        return cls(name, np.where(np.isfinite(values), values, np.nan), np.arange(values.shape[1]), features, notes)


def is_array(origin: Any) -> bool:
    """Whether an input is an array, a list of them or a `.npy` file, and not a table."""
    if isinstance(origin, str | Path):
        return split_pick(Path(origin))[0].suffix.lower() == ".npy"
    if isinstance(origin, list | tuple) and origin:
        origin = origin[0]
    has_fields = getattr(getattr(origin, "dtype", None), "names", None)
    return hasattr(origin, "ndim") and not hasattr(origin, "columns") and not has_fields


def encoders_by_modality(encoder: Any, modalities: Any) -> Mapping[str, Any]:
    """A user's encoders by modality. A single one serves every modality that is an array, or all if none is."""
    if isinstance(encoder, Mapping):
        return encoder
    given = modalities if isinstance(modalities, Mapping) else {}
    return dict.fromkeys([name for name, origin in given.items() if is_array(origin)] or given, encoder)
