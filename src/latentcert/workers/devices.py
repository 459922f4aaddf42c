"""Where torch computes, and how a device says that it is full."""

import torch
from torch import Tensor

from latentcert.errors import InputError

# Only a GPU's own allocator raises a type of its own. The CPU's and the libraries' errors are known by their text.
_FULL = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")


def out_of_memory(error: Exception) -> bool:
    """Whether an exception says that the CPU or a GPU ran out of memory."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(words in str(error) for words in _FULL)


def find_device(name: str) -> torch.device:
    """The torch device of this name, or an `InputError` that lists the devices which this machine has."""
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each missing backend raises a type of its own.
        known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise InputError(f'The device "{name}" is not available here. Use {" or ".join(known)}.') from error
    return torch.device(name)


_EPSILON = 1e-8
_LONGEST_GRADIENT = 1.0


def adam_step(
    weights: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    betas: tuple[float, float],
    update: int,
    rate: float,
) -> None:
    """In place, and it uses up the gradient, which is first clipped to length 1. `update` counts from 1."""
    first, second = moments
    gradient /= gradient.norm().clamp(min=_LONGEST_GRADIENT)
    first.lerp_(gradient, 1 - betas[0])
    second.lerp_(gradient.square_(), 1 - betas[1])
    scale = (second / (1 - betas[1] ** update)).sqrt_().add_(_EPSILON)
    weights.addcdiv_(first, scale, value=-rate / (1 - betas[0] ** update))
