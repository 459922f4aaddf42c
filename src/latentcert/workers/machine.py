"""What latentcert uses of this machine: its folders, memory and threads."""

import math
import os
from pathlib import Path

import platformdirs
import psutil

from latentcert.errors import InputError

CACHE_SETTING, MEMORY_SETTING = "LATENTCERT_CACHE_GB", "LATENTCERT_MEMORY_GB"
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("POLARS_MAX_THREADS", "RAYON_NUM_THREADS"),
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path that a user gave, with a leading `~` replaced by the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~old.csv)


def cache_folder() -> Path:
    """The folder of cached results: in `LATENTCERT_HOME` if that is set, or else the user's cache folder."""
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "cache" if home else platformdirs.user_cache_path("latentcert")


def data_folder() -> Path:
    """The folder of lasting records: in `LATENTCERT_HOME` if that is set, or else the user's data folder."""
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "data" if home else platformdirs.user_data_path("latentcert")


def cache_bound() -> float:
    """The most bytes that the cache may hold: `LATENTCERT_CACHE_GB`, or 50 GB."""
    return _bytes_setting(CACHE_SETTING, 50e9)


def memory_bound() -> float:
    """The most bytes of memory that a run may plan to use: `LATENTCERT_MEMORY_GB`, or all that the machine has."""
    return _bytes_setting(MEMORY_SETTING, psutil.virtual_memory().total)


def size_text(count: float) -> str:
    """A number of bytes as text, such as "264 MB" or "3.2 GB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _bytes_setting(setting: str, default: float) -> float:
    """The bytes that an environment variable gives in gigabytes, or `default` bytes if it is not set."""
    text = os.environ.get(setting)
    if not text:
        return default
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise InputError(f'{setting} is "{text}". Give a number of gigabytes, such as 20, or inf.')
    return 1e9 * gigabytes


def thread_limits(threads: int) -> dict[str, str]:
    """The environment variables that limit BLAS, torch, Polars and the tokenizers in a new process to `threads`."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))
