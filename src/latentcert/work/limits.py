"""How much of this machine latentcert may use, in bytes."""

import math
import os

import psutil

from latentcert.schema.errors import InputError

CACHE_SETTING, MEMORY_SETTING = "LATENTCERT_CACHE_GB", "LATENTCERT_MEMORY_GB"


def cache_bound() -> float:
    return _gigabytes(CACHE_SETTING, 50e9)


def memory_bound() -> float:
    return _gigabytes(MEMORY_SETTING, psutil.virtual_memory().total)


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _gigabytes(setting: str, default: float) -> float:
    if not (text := os.environ.get(setting)):
        return default
    try:
        if (value := float(text)) >= 0:
            return 1e9 * value
    except ValueError:
        pass
    raise InputError(f'{setting} is "{text}". Give a number of gigabytes, such as 20, or inf.')
