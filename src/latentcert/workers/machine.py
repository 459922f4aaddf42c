"""What latentcert uses of this machine: its folders, memory and threads."""

import math
import os
from pathlib import Path

import platformdirs
import psutil

from latentcert.errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` for the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~old.csv)


def cache_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "cache" if home else platformdirs.user_cache_path("latentcert")


def data_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "data" if home else platformdirs.user_data_path("latentcert")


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


_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("POLARS_MAX_THREADS", "RAYON_NUM_THREADS"),
)


def thread_limits(threads: int) -> dict[str, str]:
    """The environment that limits BLAS, torch, Polars and the tokenizers. Each reads it once, as it starts."""
    return dict.fromkeys(_VARIABLES, str(threads))
