"""Where latentcert keeps what outlives a run. The cache may be deleted; the record of looks may not."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return Path(home).absolute() / "cache" if home else platformdirs.user_cache_path("latentcert")


def data_folder() -> Path:
    home = os.environ.get("LATENTCERT_HOME")
    return Path(home).absolute() / "data" if home else platformdirs.user_data_path("latentcert")
