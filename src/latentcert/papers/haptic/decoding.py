"""Decoding."""

import bisect
import io
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import soundfile

from latentcert.checks.arrays import Floats
from latentcert.errors import InputError
from latentcert.inputs.files import first_line
from latentcert.inputs.tables.cells import normalise
from latentcert.inputs.tables.table import read_table


@contextmanager
def as_file(content: bytes, name: str) -> Iterator[Path]:
    """A passing copy, for the readers that take a path."""
    with tempfile.TemporaryDirectory(prefix="latentcert-") as folder:
        path = Path(folder, Path(name).name)
        path.write_bytes(content)
        yield path


SAMPLES = 2**24
"""The most that one scan may hold, or be resampled to."""
_COLUMNS = {"time", "time_ns", "x", "y", "z"}
_LARGEST = 1e30
_UNKNOWN_LENGTH = 0xFFFFFFFF
# Under this size, starting Polars takes longer than NumPy needs to finish.
_SMALL_BYTES = 2**14


class Log(NamedTuple):
    name: str
    times: Floats
    """(samples,), in seconds."""
    values: Floats
    """(axes, samples)"""


def log_renames(columns: Mapping[str, str]) -> dict[str, str]:
    """Those of the user's names that decide what is read from a log."""
    names = {normalise(theirs): normalise(ours) for theirs, ours in columns.items()}
    return {theirs: ours for theirs, ours in names.items() if theirs != ours and ours in _COLUMNS}


def read_log(
    content: bytes, name: str, axes: Sequence[str], columns: Mapping[str, str], encoding: str | None = None
) -> Log:
    quick = _plain_parquet if name.lower().endswith(".parquet") else _plain_csv
    try:
        # The quick readers take each header at its word.
        numbers = quick(content, name, axes) if _COLUMNS.isdisjoint(log_renames(columns)) else None
    except InputError:
        raise
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError):
        numbers = None
    if numbers is None or not np.isfinite(numbers).all():
        # The general reader copes with a file that was saved again, and names the row of any fault.
        numbers = _any_table(content, name, [axis.lower() for axis in axes], columns, encoding)
    if numbers.shape[1] < 2:
        raise InputError(f"{name} has fewer than two rows.")
    if (largest := max(numbers.max(), -numbers.min())) > _LARGEST:
        raise InputError(f"{name} holds a value of size {largest:.3g}, which no sensor gives.")
    return Log(name, numbers[0], numbers[1:])


def rows_between(content: bytes, axes: Sequence[str], first: float, last: float) -> bytes:
    """A plain CSV with only the rows that span these times, found by bisection. Any other file stays whole."""
    if not (body := _plain_body(content, axes)):
        return content

    def row_at(offset: int) -> int:
        return content.rfind(b"\n", 0, offset) + 1

    def stamp(offset: int) -> float:
        return float(content[row_at(offset) : content.index(b",", row_at(offset))])

    try:
        start = bisect.bisect_left(range(len(content)), first, body, key=stamp)
        end = bisect.bisect_right(range(len(content)), last, body, key=stamp)
    except ValueError:
        return content
    return content[:body] + content[row_at(max(start - 1, body)) : content.find(b"\n", end) + 1 or None]


def _plain_body(content: bytes, axes: Sequence[str]) -> int:
    """Where the rows start, if the file has the data set's own header and a number follows. Otherwise 0."""
    header = re.match(",".join(["time", *axes]).encode() + rb"\r?\n(?=[-0-9])", content)
    return header.end() if header else 0


def _plain_csv(content: bytes, name: str, axes: Sequence[str]) -> Floats | None:
    if not _plain_body(content, axes):
        return None
    if len(content) < _SMALL_BYTES:
        rows = np.loadtxt(io.BytesIO(content), delimiter=",", comments=None, skiprows=1, ndmin=2)
        return np.ascontiguousarray(rows.T) if rows.shape[1] == 1 + len(axes) else None
    frame = pl.read_csv(content, schema=dict.fromkeys(["time", *axes], pl.Float64), quote_char=None)
    return np.stack([column.to_numpy() for column in frame])


def _plain_parquet(content: bytes, name: str, axes: Sequence[str]) -> Floats | None:
    frame = pl.scan_parquet(io.BytesIO(content))
    if (rows := frame.select(pl.len()).collect().item()) > SAMPLES:
        raise InputError(f"{name} has {rows:,} rows; the limit for a scan is {SAMPLES:,}.")
    numbers = frame.select(pl.col("time_ns", *axes).cast(pl.Float64)).collect().to_numpy(writable=True).T
    numbers[0] /= 1e9
    return numbers


def _any_table(
    content: bytes, name: str, axes: Sequence[str], columns: Mapping[str, str], encoding: str | None = None
) -> Floats:
    with as_file(content, name) as path:
        table = read_table(path, name, expected=("time", "time_ns", *axes), columns=columns, encoding=encoding)
    clock, per_second = ("time_ns", 1e9) if table.has("time_ns") else ("time", 1.0)
    numbers = table.numbers([clock, *axes]).T
    numbers[0] /= per_second
    return numbers


@contextmanager
def open_sound(content: bytes, name: str) -> Iterator[Any]:
    """A `soundfile.SoundFile` that is as long as its header says."""
    # The library reads a WAV that was cut short without a word.
    promised = int.from_bytes(content[4:8], "little")
    if content.startswith(b"RIFF") and len(content) < promised < _UNKNOWN_LENGTH:
        raise InputError(f"{name} is cut short: it has {len(content):,} of {promised + 8:,} bytes.")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            if not 0 < sound.frames * sound.channels <= SAMPLES:
                raise InputError(f"{name} has {sound.frames:,} samples; a scan needs 1 to {SAMPLES:,}.")
            if sound.format == "FLAC":
                sound.seek(sound.frames - 1)
                sound.read(1)
            yield sound
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", "").rstrip(".") or first_line(error)
        raise InputError(f"{name} is cut short, or is no WAV or FLAC ({reason}).") from None


def read_stretch(sound: Any, name: str, start: int, count: int, channel: int) -> Floats:
    if channel >= sound.channels:
        raise InputError(f"{name} has no channel {channel}. Set source.audio_channel under {sound.channels}.")
    sound.seek(start)
    samples = sound.read(count, always_2d=True)[:, channel]
    if len(samples) < count or not np.abs(samples).max() <= _LARGEST:
        raise InputError(f"{name} has samples that are missing or not finite.")
    return samples
