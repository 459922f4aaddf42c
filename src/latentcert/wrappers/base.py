"""What the wrappers share: the timing of a rollout and of a filter, and the forms of observations and actions."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcert.errors import InputError, listed
from latentcert.inputs.calling import seeded
from latentcert.inputs.episodes.values import as_numpy
from latentcert.inputs.in_memory import as_mapping


class Wrapper(ABC):
    """Another library's world model. It computes where its weights are, and always with their present values."""

    history = 1
    """How many frames the model sees at once."""
    stride = 1
    """How many of the environment's steps make one of the model's."""
    reward_model: Any = None

    def __init__(self, module: Any, expected: str, *parts: str) -> None:
        if not isinstance(module, torch.nn.Module) or not all(_has(module, part) for part in parts):
            raise InputError(f"{type(self).__name__} wraps {expected}, and this {type(module).__name__} is not that.")
        self._module: Any = module

    def model(self, context: Any, actions: Any) -> Tensor:
        """Roll out from `context` (n, frames, ...) under the actions between its frames and then those to come."""
        with self._evaluating(context, actions):
            frames, taken = list(self._tensor(context).unbind(1)), self._actions(self._tensor(actions))
            known = len(frames)
            for step in range(known, taken.shape[1] + 1):
                first = max(step - self.history, 0)
                frames.append(self._next(torch.stack(frames[first:], 1), taken[:, first:step]))
            return torch.stack(frames[known:], 1)

    @abstractmethod
    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """The frame that follows these (n, history, ...), given the action that is taken from each."""

    def _actions(self, actions: Tensor) -> Tensor:
        """The user's actions (n, steps, ...) as the library's model takes them, (n, steps, components)."""
        return actions.reshape(*actions.shape[:2], actions.shape[2:].numel())

    def _tensor(self, values: Any) -> Tensor:
        """Numbers in the type and on the device of the weights."""
        weight = next(self._module.parameters())
        return (values if isinstance(values, Tensor) else torch.tensor(np.ascontiguousarray(values))).to(weight)

    @contextmanager
    def _evaluating(self, *inputs: Any) -> Iterator[None]:
        """Put the module in evaluation mode for a block. Only a planner's inputs can ask for gradients."""
        training = [layer for layer in self._module.modules() if layer.training]
        wanted = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
        try:
            for layer in training:
                layer.training = False
            with torch.set_grad_enabled(wanted):
                yield
        finally:
            for layer in training:
                layer.training = True

    @contextmanager
    def _seeing(self, observations: Any, keys: Sequence[Any], images: Sequence[Any] = ()) -> Iterator[list[Tensor]]:
        """Yield each key's observations, as (n, components), or for images as (n, channels, height, width) up to 255.

        Random numbers are seeded by the observations, so that a study has the same data when it is run again.
        """
        arrays, seed = _by_key(observations, keys), 0
        for array in arrays:
            seed = zlib.crc32(np.ascontiguousarray(array).data, seed)
        shaped = [
            _channels_first(array) if key in images else array.reshape(len(array), -1)
            for key, array in zip(keys, arrays, strict=True)
        ]
        with self._evaluating(), seeded(seed):
            yield [self._tensor(each) for each in shaped]

    def _between(self, actions: Any, frames: int) -> Tensor:
        """One episode's actions as the model takes them, refusing any but one between each two frames."""
        if len(actions) != frames - 1:
            raise InputError(
                f"The encoder got {frames} observations and {len(actions)} actions. Give one episode, with one action "
                "between each two frames: actions[:-1] if row t is taken from frame t, as in sheeprl's buffer, or "
                "actions[1:] if it led to frame t, as in dreamerv3-torch's."
            )
        return self._actions(self._tensor(actions)[None])[0]


def _has(module: Any, path: str) -> bool:
    """Whether an object has an attribute, such as "rssm.imagination"."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module is not None


def _by_key(observations: Any, keys: Sequence[Any]) -> list[Any]:
    """An array for each key, from a dictionary of arrays, from dictionaries in a row, or from one array for one key."""
    named = as_mapping(observations)
    if named is None and isinstance(observations[0], Mapping):
        named = {key: [each[key] for each in observations] for key in keys if key in observations[0]}
    if named is None and len(keys) == 1:
        named = {keys[0]: observations}
    if missing := [str(key) for key in keys if key not in (named or {})]:
        raise InputError(f"The model reads {listed(missing)}. Give observations as dictionaries with those keys.")
    assert named is not None
    return [as_numpy(named[key], "the observations") for key in keys]


def _channels_first(images: Any) -> Any:
    """Images, grey or coloured, stacked or not, and with their channels first or last, as (n, channels, h, w)."""
    if images.dtype != np.uint8 or images.ndim < 3:
        raise InputError(
            f"The images are {images.dtype} of shape {images.shape}. Give them as the environment does, as uint8 from "
            "0 to 255. The wrapper scales them."
        )
    images = np.moveaxis(images, -1, -3) if images.ndim > 3 and images.shape[-1] in (1, 3) else images
    return images.reshape(len(images), -1, *images.shape[-2:])


def require_images(images: Tensor, shape: Sequence[int]) -> None:
    """Refuse images of another size, or with other channels, than the (channels, height, width) of training."""
    if tuple(images.shape[1:]) != tuple(shape):
        raise InputError(
            f"The model takes images of (channels, height, width) = {tuple(shape)}, and these have "
            f"{tuple(images.shape[1:])}. Resize and stack them as in training, such as with Gymnasium's "
            "ResizeObservation and FrameStackObservation."
        )


def one_hot(labels: Tensor, counts: Sequence[int]) -> Tensor:
    """Labels from 0, (..., parts), as one-hot vectors side by side."""
    sizes = labels.new_tensor(counts)
    if labels.shape[-1] != len(counts) or ((labels < 0) | (labels >= sizes) | (labels != labels.round())).any():
        raise InputError(f"The model chooses among {' and '.join(map(str, counts))} actions. Give their numbers.")
    parts = [torch.nn.functional.one_hot(part.long(), n) for part, n in zip(labels.unbind(-1), counts, strict=True)]
    return torch.cat(parts, -1).to(labels)


def from_bins(logits: Tensor, low: float, high: float) -> Tensor:
    """The rewards (n,) that logits stand for, over bins that are evenly spaced in the symmetric logarithm."""
    bins = torch.linspace(low, high, logits.shape[-1]).to(logits)
    return symexp(logits.softmax(-1) @ bins)


def symexp(values: Tensor) -> Tensor:
    """The inverse of the symmetric logarithm."""
    return values.sign() * values.abs().expm1()
