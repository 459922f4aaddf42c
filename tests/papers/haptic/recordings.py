"""Small sets of recordings for the tests, and ways to read and repack them."""

import shutil
import zipfile

import polars as pl
import pytest

from latentcert.papers import CATALOGUE
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.substitution.parts import PARTS
from latentcert.workers.scheduler import Scheduler

# Four queries: three on the axes, and one bridge.
TINY = {"surfaces": 10, "directions": [0, 90], "speeds": [40, 60], "forces": [500], "path_mm": 12.0}
SIGNAL = {"window_mm": 4.0, "hop_mm": 2.0}


def plan_of(source, scheduler=None, **protocol):
    study = {"certificate": "substitution", "source": source, "protocol": protocol}
    return make_plan(read_study(study, {}, CATALOGUE), scheduler or Scheduler())


def digest_of(path, **settings):
    """The digest of a study of the recordings at `path`."""
    return plan_of({"kind": "haptic", "path": str(path), **SIGNAL, **settings}).digest


def planned(path, scheduler=None, **settings):
    """The one cell of a study of the recordings at `path`."""
    return plan_of({"kind": "haptic", "path": str(path), **SIGNAL, **settings}, scheduler).cells[0]


def features(cell, scheduler=None):
    parts = {part: cell.source.load(part, scheduler or Scheduler()) for part in PARTS}
    return {f"{part}/{name}": array for part, bundle in parts.items() for name, array in bundle.arrays.items()}


def first_of(cell, split):
    return cell.source.entities.filter(split=split)["entity"][0]


def file_of(root, sensor, surface, scan="0_40_500_0"):
    suffix = "wav" if sensor == "audio" else "csv"
    return root / "sensor_data" / sensor / surface / f"{surface}_{scan}.{suffix}"


def zipped(root, path, rename=lambda name: f"any name/{name}", compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for file in sorted(root.rglob("*.*")):
            archive.write(file, rename(file.relative_to(root).as_posix()))
    return path


def mirror_file(file):
    """Replace a CSV by Parquet with whole nanoseconds, or a WAV by FLAC."""
    if file.suffix == ".wav":
        soundfile = pytest.importorskip("soundfile")
        soundfile.write(new := file.with_suffix(".flac"), *soundfile.read(file, dtype="int16"))
    else:
        frame = pl.read_csv(file, infer_schema_length=None)
        stamps = (pl.col("time") * 1e9).round().cast(pl.Int64).alias("time_ns")
        frame.select(stamps, pl.exclude("time")).write_parquet(new := file.with_suffix(".parquet"))
    file.unlink()
    return new


def mirrored(root, path):
    shutil.copytree(root, path)
    for file in sorted((path / "sensor_data").rglob("*.*")):
        mirror_file(file)
    return path
