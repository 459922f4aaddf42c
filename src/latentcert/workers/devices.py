"""Where torch computes, and how a device says that it is full."""

import torch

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
