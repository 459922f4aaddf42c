"""Where torch computes."""

import torch

from latentcert.schema.errors import InputError


def find_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each missing backend raises a type of its own.
        known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise InputError(f'The device "{name}" is not available here. Use {" or ".join(known)}.') from error
    return torch.device(name)
