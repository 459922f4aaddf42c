"""Reads bundles, large arrays by memory map."""

import numpy as np
import polars as pl
from safetensors import SafetensorError
from safetensors.numpy import load_file

from latentcert.audit.findings import Fault
from latentcert.audit.folder import Folder
from latentcert.checks.arrays import Array, Bundle


def bundle_files(folder: Folder, path: str) -> set[str]:
    index = folder.json(f"{path}/bundle.json")
    return {f"{path}/{file}" for file in ("bundle.json", *index["arrays"].values(), *index["tables"].values())}


def read_bundle(folder: Folder, path: str) -> Bundle:
    index = folder.json(f"{path}/bundle.json")
    packed: dict[str, dict[str, Array]] = {}
    arrays, tables = {}, {}
    file = f"{path}/bundle.json"
    try:
        for name, short in index["arrays"].items():
            file = f"{path}/{short}"
            if file.endswith(".npy"):
                # A memory map cannot hold objects, so nothing is unpickled.
                arrays[name] = np.asarray(np.lib.format.open_memmap(folder.path(file), mode="r"))
                continue
            if file not in packed:
                packed[file] = load_file(folder.path(file))
            arrays[name] = packed[file][name]
        for name, short in index["tables"].items():
            file = f"{path}/{short}"
            tables[name] = pl.read_parquet(folder.path(file).read_bytes())
    except (ValueError, KeyError, TypeError, OSError, SafetensorError, pl.exceptions.PolarsError) as error:
        raise Fault(file, f"cannot be read ({type(error).__name__}: {str(error)[:200]})") from None
    return Bundle(arrays, tables, index["facts"])
