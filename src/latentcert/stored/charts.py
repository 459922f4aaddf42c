"""The charts that a user takes away from a substitution or an execution run, from responses to coordinates and back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError
from latentcert.stored.pickles import public


@public
@dataclass(frozen=True, eq=False, repr=False)
class PortableChart:
    """A substitution run's chart. Call it on responses (..., queries, features) in their units, for coordinates."""

    queries: tuple[str, ...]
    """The queries, in the order in which the chart takes their responses."""
    _arrays: dict[str, Array]
    """`standardiser/mean` and `/gain`; then `mean` and `axes` under `basis/`, for one response, and `chart/`."""

    def __repr__(self) -> str:
        """Name the chart's queries and rank."""
        return f"PortableChart(queries={self.queries!r}, rank={self.rank})"

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return self._arrays["chart/axes"].shape[1]

    def __call__(self, responses: ArrayLike) -> Floats:
        """Return the coordinates (..., rank) of responses (..., queries, features)."""
        values, arrays = np.asarray(responses, np.float64), self._arrays
        shape = (len(self.queries), len(arrays["standardiser/mean"]))
        if values.shape[-2:] != shape:
            raise InputError(f"The responses have shape {values.shape}. End it with (queries, features) = {shape}.")
        coefficients = _project(arrays, "basis", _standardise(arrays, "standardiser", values))
        return _project(arrays, "chart", coefficients.reshape(*values.shape[:-2], -1))

    def decode(self, coordinates: ArrayLike) -> Floats:
        """Return the responses (..., queries, features), in their own units, at coordinates (..., rank)."""
        arrays = self._arrays
        profiles = _expand(arrays, "chart", _coordinates(coordinates, self.rank))
        coefficients = profiles.reshape(*profiles.shape[:-1], len(self.queries), arrays["basis/axes"].shape[1])
        return _restore(arrays, "standardiser", _expand(arrays, "basis", coefficients))


@public
@dataclass(frozen=True, eq=False, repr=False)
class ReadoutChart:
    """An execution run's chart. Call it on readouts (..., scored steps, observables), in their own units, for θ.

    Each coordinate of θ has mean 0 and SD 1 over the training entities.
    """

    words: tuple[str, ...]
    """The fitting words, whose readouts the chart takes end to end."""
    _arrays: dict[str, Array]
    """`readout/mean` and `/gain`; `chart/mean`, `/axes` and `/scales`."""

    def __repr__(self) -> str:
        """Name the chart's words and rank."""
        return f"ReadoutChart(words={self.words!r}, rank={self.rank})"

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return len(self._arrays["chart/scales"])

    def __call__(self, readouts: ArrayLike) -> Floats:
        """Return the coordinates θ (..., rank) of readouts (..., scored steps, observables)."""
        values, arrays = np.asarray(readouts, np.float64), self._arrays
        steps, observables = self._shape
        if values.shape[-2:] != (steps, observables):
            raise InputError(
                f"The readouts have shape {values.shape}, and the chart takes (..., {steps}, {observables}). "
                "Give the scored steps of every fitting word, end to end."
            )
        flat = _standardise(arrays, "readout", values).reshape(*values.shape[:-2], -1)
        return _project(arrays, "chart", flat) / arrays["chart/scales"]

    def decode(self, theta: ArrayLike) -> Floats:
        """Return the readouts (..., scored steps, observables), in their own units, at coordinates θ (..., rank)."""
        arrays = self._arrays
        flat = _expand(arrays, "chart", _coordinates(theta, self.rank) * arrays["chart/scales"])
        return _restore(arrays, "readout", flat.reshape(*flat.shape[:-1], *self._shape))

    @property
    def _shape(self) -> tuple[int, int]:
        """The shape of one entity's readouts: (scored steps, observables)."""
        observables = len(self._arrays["readout/mean"])
        return len(self._arrays["chart/mean"]) // observables, observables


def _coordinates(given: ArrayLike, rank: int) -> Floats:
    """Return a user's coordinates as floats, or raise an `InputError` if their last axis is not the chart's rank."""
    values = np.asarray(given, np.float64)
    if values.shape[-1:] != (rank,):
        raise InputError(f"The coordinates have shape {values.shape}. End it with the chart's rank, {rank}.")
    return values


def _standardise(arrays: dict[str, Array], name: str, values: Floats) -> Floats:
    """Centre and scale the last axis of `values` with the arrays `<name>/mean` and `<name>/gain`."""
    return (values - arrays[f"{name}/mean"]) * arrays[f"{name}/gain"]


def _restore(arrays: dict[str, Array], name: str, values: Floats) -> Floats:
    """Return standardised values in their original units. A feature whose gain is 0 gets its mean."""
    gain = arrays[f"{name}/gain"]
    return arrays[f"{name}/mean"] + np.divide(values, gain, out=np.zeros(values.shape), where=gain > 0)


def _project(arrays: dict[str, Array], name: str, values: Floats) -> Floats:
    """Return the coordinates of `values` along the principal axes `<name>/axes`, about `<name>/mean`."""
    return (values - arrays[f"{name}/mean"]) @ arrays[f"{name}/axes"]


def _expand(arrays: dict[str, Array], name: str, coordinates: Floats) -> Floats:
    """Return the points that have these coordinates along the principal axes `<name>/axes`, about `<name>/mean`."""
    return arrays[f"{name}/mean"] + coordinates @ arrays[f"{name}/axes"].T
