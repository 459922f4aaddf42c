"""Where latentcert keeps what outlives a run. The cache may be deleted; the record of looks may not."""

import os
from pathlib import Path

import platformdirs


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` for the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~old.csv)


def cache_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "cache" if home else platformdirs.user_cache_path("latentcert")


def data_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return user_path(home).absolute() / "data" if home else platformdirs.user_data_path("latentcert")
