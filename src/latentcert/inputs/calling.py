"""Calling a user's own code with arrays like those that the user gave."""

import inspect
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.arrays import StoredArray

_ROUNDING, _SAMPLED_FRAMES = 1e-4, 16

_log = logging.getLogger("latentcert")


@dataclass(frozen=True)
class Layout:
    """The shape and dtype of one frame, as the user has it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    given_as: np.dtype[Any] | None = None
    """The narrower type that the user gave, such as whole numbers, where `dtype` is a float that holds it."""
    has_fractions: bool = False
    """Whether the frames are known to hold other than whole numbers, so that whole numbers cannot predict them."""

    @classmethod
    def of(cls, stored: StoredArray) -> Self:
        """The layout of one row of this array."""
        values = stored.values
        some = np.nan_to_num(values[evenly_spaced(len(values), _SAMPLED_FRAMES)])
        return cls(values.shape[1:], values.dtype, stored.given_as, bool((some != np.trunc(some)).any()))

    def given(self, flat: Array) -> Array:
        """A copy of flat frames (..., width) in the user's shape and dtype, which their code is free to alter."""
        return as_given_type(np.array(flat, self.dtype), self.given_as).reshape(*flat.shape[:-1], *self.shape)


def as_given_type(values: Array, dtype: np.dtype[Any] | None) -> Array:
    """Values in the user's own type. They stay as they are if it cannot hold them, like a mean of whole numbers."""
    if dtype is None:
        return values
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    return converted if np.array_equal(converted, values) else values


class Deferred(ABC):
    """Stands for a user's function that is not kept in memory."""

    @abstractmethod
    def loaded(self) -> Callable[..., Any]:
        """The function itself."""


def _itself(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, loaded if it is deferred, to be looked at and not kept."""
    return function.loaded() if isinstance(function, Deferred) else function


def with_tensors(function: Callable[..., Any], representations: object) -> Callable[..., Any]:
    """Wrap a user's function so that it gets tensors, if it is a torch module or the representations are a tensor."""
    module, torch = _itself(function), sys.modules.get("torch")
    if torch is None:
        return function
    like: Any = representations if isinstance(representations, torch.Tensor) else None
    if isinstance(module, torch.nn.Module):
        like = next((t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()), like)
        modal = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd)
        if any(layer.training and isinstance(layer, modal) and getattr(layer, "p", 1) for layer in module.modules()):
            _log.warning("The module has dropout or batch normalisation, and is in training mode. Call eval() first.")
    elif like is None:
        return function
    return OnTensors(function, None if like is None else like.detach().new_empty(0))


@dataclass(frozen=True)
class OnTensors:
    """A user's function that is called without gradients, and with its numeric arrays as tensors."""

    function: Callable[..., Any]
    like: Any
    """A tensor with the device and the type of floats that the function takes, or None for torch's own choice."""
    gradients: bool = False
    """Whether it may take gradients all the same, as a planner may."""

    def converted(self, value: Any) -> Any:
        """A numeric array or a tensor as a tensor like `like`, also within a dictionary. Others pass through."""
        if isinstance(value, dict):
            return {key: self.converted(each) for key, each in value.items()}
        torch = sys.modules["torch"]
        if not (value.dtype.kind in "fiub" if isinstance(value, np.ndarray) else isinstance(value, torch.Tensor)):
            return value
        tensor, like = torch.as_tensor(value), self.like
        if like is None:
            return tensor
        return tensor.to(like if tensor.is_floating_point() and like.is_floating_point() else like.device)

    def __call__(self, *arguments: Any) -> Any:
        """Call the function."""
        with sys.modules["torch"].set_grad_enabled(self.gradients):
            return self.function(*map(self.converted, arguments))


def takes(function: Callable[..., Any], place: int, name: str) -> bool:
    """Whether a user's function or torch module wants an argument at this place: it needs one, or has this name."""
    inner = _itself(function.function if isinstance(function, OnTensors) else function)
    try:
        found = list(inspect.signature(getattr(inner, "forward", inner)).parameters.values())[place]
    except (TypeError, ValueError, IndexError):
        return False
    return found.kind <= found.POSITIONAL_OR_KEYWORD and (found.name == name or found.default is found.empty)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed NumPy's and torch's global generators for the length of a block, and then put them back as they were."""
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
            kind = torch.accelerator.current_accelerator().type if count else "cuda"
            stack.enter_context(torch.random.fork_rng(range(count), device_type=kind))
            torch.manual_seed(seed)
        yield


def same_answers(again: Array, stored: Array) -> bool:
    """Whether two sets of a user's answers agree but for the rounding by which processors differ.

    The tolerance follows each value and a typical row's distance from the median row, so that neither a few wild
    answers nor a large constant coordinate hides a change in the others.
    """
    if again.shape != stored.shape:
        return False
    if stored.size == 0:
        return True
    rows = np.nan_to_num(stored, posinf=0, neginf=0).astype(np.float64)
    rows = rows.reshape(-1, stored.shape[-1] if stored.ndim > 1 else 1)
    # A large coordinate still passes its own rounding on to the others, at the precision of float32.
    scale = max(_typical_size(rows - np.median(rows, axis=0)), _typical_size(rows) / 100, 1e-6)
    return np.allclose(again, stored, rtol=_ROUNDING, atol=_ROUNDING * scale, equal_nan=True)


def _typical_size(rows: Array) -> float:
    """The median, over the rows that are not zero, of a row's largest absolute value."""
    largest = np.abs(rows).max(axis=1)
    return float(np.median(largest[largest > 0])) if largest.any() else 0.0
