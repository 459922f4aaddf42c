"""Matrices that a protocol gives, in its own text, in a file or in memory."""

from typing import Any

import numpy as np

from latentcert.readers.arrays import first_non_finite, read_arrays
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError, listed
from latentcert.schema.study import ProtocolSettings
from latentcert.sources.base import Source

_MOST_VALUES = 2**26


def given_arrays(protocol: ProtocolSettings) -> dict[str, Any]:
    """The settings that hold a matrix or its path, and not one of their words."""
    return {name: value for name, words in protocol.arrays.items() if (value := getattr(protocol, name)) not in words}


def read_given(protocol: ProtocolSettings, source: Source[Any, Any]) -> dict[str, Floats]:
    arrays = {}
    for key, value in given_arrays(protocol).items():
        origin, name = source.locate(value) if isinstance(value, str) else (value, key)
        try:
            arrays[key] = _matrix(origin, name)
        except InputError as error:
            raise InputError(f"protocol.{key} takes {listed(protocol.arrays[key])} or an array. {error}") from None
    return arrays


def _matrix(origin: object, name: str) -> Floats:
    first, *others = read_arrays(origin, name).values()
    values = first.values
    if others:
        raise InputError(f'{name} holds several arrays. Pick one, as in "{first.name}".')
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or not 0 < values.size <= _MOST_VALUES:
        raise InputError(
            f"{name} has the shape {values.shape} and the type {values.dtype}. "
            f"Give a matrix of at most {_MOST_VALUES:,} numbers."
        )
    if (place := first_non_finite(values)) is not None:
        raise InputError(f"{name} has {values[place]} at {place}. Give finite numbers.")
    return np.array(values, np.float64, order="C").reshape(len(values), -1)
