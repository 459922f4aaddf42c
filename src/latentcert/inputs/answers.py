"""Checking what a user's own code answers. Every complaint shows the call as it was made."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import Layout, OnTensors
from latentcert.inputs.episodes.values import as_numpy
from latentcert.inputs.in_memory import as_mapping, comes_from, from_memory

_SHOWN_PARTS = 3
_KINDS = "A torch module gets tensors of its own type and device. A function gets what your data are."
_WHOLE = " A model is given all the actions at once; a function of one step goes in predictor=."


class Call:
    """One call of a user's function. If it raises, the error gains a note that shows the arguments."""

    def __init__(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> None:
        if isinstance(function, OnTensors):
            arguments = {key: function.converted(value) for key, value in arguments.items()}
        self._name, self._arguments = name, arguments
        try:
            self.result = function(*arguments.values())
        except Exception as error:
            error.add_note(f"The call was {self}. {_KINDS}{_WHOLE * (name == 'model')}")
            raise

    def __str__(self) -> str:
        """The call, such as `cost(latents: float32 tensor (8, 16), goals: float32 tensor (8, 16))`."""
        return f"{self._name}({', '.join(f'{key}: {_described(value)}' for key, value in self._arguments.items())})"

    def refusal(self, wanted: str, advice: str = "") -> InputError:
        """The error that sets what was returned beside what is wanted."""
        if getattr(self.result, "is_meta", False):
            advice = 'A tensor on "meta" has no values. Load the weights, and compute on a real device.'
        return InputError(f"{self} returned {_described(self.result)}; it should return {wanted}. {advice}".strip())

    def values(self, wanted: str) -> Array:
        """The result as one array of NumPy, in which labels stay as they are."""
        if not isinstance(self.result, str):
            with suppress(InputError):
                return as_numpy(self.result, "the result")
        raise self.refusal(wanted)

    def frames(self, layout: Layout, leading: tuple[int, ...], advice: str = "") -> Any:
        """The result as one array or tensor of shape (*leading, *frame). A tensor stays on its device."""
        entries, shape = as_mapping(self.result), (*leading, *layout.shape)
        values = _as_array(next(iter(entries.values())) if entries is not None and len(entries) == 1 else self.result)
        if values is None or tuple(values.shape) != shape or _kind(values) not in "fiub":
            if values is None or isinstance(self.result, tuple):
                advice = "Wrap it in a function that returns only the frames."
            elif tuple(values.shape) == (*leading[::-1], *layout.shape) != shape:
                advice = "The batch comes first, and then time."
            raise self.refusal(f"one array of shape {shape}", advice)
        if layout.has_fractions and _kind(values) != "f":
            raise self.refusal("floats, as the representations are")
        return values

    def flat_frames(self, layout: Layout, leading: tuple[int, ...], advice: str = "") -> Array:
        """The result as floats of NumPy, (*leading, width)."""
        (stored,) = read_arrays(self.frames(layout, leading, advice), f"the {self._name}'s result").values()
        return stored.values.reshape(*leading, -1)

    def encodings(self, count: int) -> Any:
        """The result, if it has a row of numbers for each of so many observations, or is a dictionary of such."""
        sites = as_mapping(self.result)
        for values in map(_as_array, sites.values() if sites else [self.result]):
            if values is None or values.ndim < 2 or len(values) != count or _kind(values) not in "fiub":
                raise self.refusal(f"one row of numbers for each observation, ({count}, ...)")
        return self.result

    def numbers(self, count: int) -> Floats:
        """The result as one float for each of so many frames."""
        return self._column(self.result, count).astype(np.float64)

    def rewards(self, count: int) -> tuple[Floats, Array]:
        """One reward for each of so many frames, and whether the episode ends there, if the result is such a pair."""
        if isinstance(self.result, tuple) and len(self.result) == 2:
            rewards, ends = self.result
            if str(getattr(ends, "dtype", "")).endswith("bool"):
                return self._column(rewards, count).astype(np.float64), self._column(ends, count)
        return self.numbers(count), np.zeros(count, bool)

    def _column(self, part: Any, count: int) -> Array:
        """The result, or a part of it, as one value of NumPy for each frame."""
        values = _as_array(part)
        if values is None or tuple(values.shape) not in ((count,), (count, 1)) or _kind(values) not in "fiub":
            raise self.refusal(f"one number for each frame, ({count},)")
        return from_memory(values, f"the {self._name}'s result")[0].ravel()


def _as_array(value: Any) -> Any:
    """A tensor as it is, or anything else that has an array's form as one of NumPy. None if it holds no values."""
    if comes_from(value, "torch", "Tensor"):
        return None if value.is_meta else value
    if value is not None and as_mapping(value) is None:
        with suppress(InputError):
            return from_memory(value, "the result")[0]
    return None


def _kind(values: Any) -> str:
    """NumPy's letter for the kind of numbers in an array or a tensor."""
    if isinstance(values, np.ndarray):
        return values.dtype.kind
    return "f" if values.is_floating_point() else "c" if values.is_complex() else "i"


def _described(value: Any) -> str:
    """A value's type, shape and device, such as "float32 tensor (8, 16) on cuda:0"."""
    if comes_from(value, "torch", "Tensor"):
        where = "" if value.device.type == "cpu" else f" on {value.device}"
        return f"{str(value.dtype).removeprefix('torch.')} tensor {tuple(value.shape)}{where}"
    if value is None or isinstance(value, str | int | float | np.generic):
        return f"{value.item() if isinstance(value, np.generic) else value!r:.40}"
    if (entries := as_mapping(value)) is not None:
        parts = [f"{key!r}: {_described(entry)}" for key, entry in entries.items()]
    elif isinstance(value, list | tuple):
        parts = [_described(each) for each in value[: _SHOWN_PARTS + 1]]
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.size
        return f"{type(value.flat[0]).__name__ if holds_objects else value.dtype} array {tuple(value.shape)}"
    else:
        return f"a {type(value).__name__}"
    shown = ", ".join(parts[:_SHOWN_PARTS] + ["…"] * (len(parts) > _SHOWN_PARTS))
    return f"a {type(value).__name__} of {len(value if entries is None else entries)} [{shown}]"
