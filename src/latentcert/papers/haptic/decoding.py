"""Decoding a recording's bytes: sensor logs from CSV or Parquet, and sound from WAV or FLAC."""

import bisect
import io
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy.io.wavfile

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError
from latentcert.inputs.files import first_line
from latentcert.inputs.tables.cells import normalise
from latentcert.inputs.tables.table import read_table

SAMPLES = 2**24
"""The most samples that one scan may hold, or be resampled to."""
_COLUMNS = {"time", "time_ns", "x", "y", "z"}
_LARGEST = 1e30
_UNKNOWN_LENGTH = 0xFFFFFFFF
# Under this size, starting Polars takes longer than NumPy needs to finish.
_SMALL_BYTES = 2**14


class Log(NamedTuple):
    """A sensor's samples with their time stamps, and the name of their file."""

    name: str
    times: Floats
    """(samples,), in seconds."""
    values: Floats
    """(axes, samples)"""


class Sound(NamedTuple):
    """A decoded audio file."""

    name: str
    rate: int
    """In Hz."""
    samples: Array
    """(frames, channels): integers as the file stores them, or floats with a full scale of 1."""

    def excerpt(self, start: int, count: int, channel: int) -> Floats:
        """`count` samples of one channel from frame `start` on, with a full scale of 1."""
        if channel >= (channels := self.samples.shape[1]):
            raise InputError(f"{self.name} has no channel {channel}. Set source.audio_channel under {channels}.")
        samples = self.samples[start : start + count, channel].astype(np.float64)
        if self.samples.dtype.kind in "iu":
            lowest, full_scale = np.iinfo(self.samples.dtype).min, 2 ** (8 * self.samples.itemsize - 1)
            samples -= lowest + full_scale
            samples /= full_scale
        if len(samples) < count or not np.abs(samples).max() <= _LARGEST:
            raise InputError(f"{self.name} has samples that are missing or not finite.")
        return samples


def read_log(
    content: bytes, name: str, axes: Sequence[str], columns: Mapping[str, str], encoding: str | None = None
) -> Log:
    """Decode a CSV or Parquet log into its times and the given axes. `columns` maps the user's names to ours."""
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


def log_renames(columns: Mapping[str, str]) -> dict[str, str]:
    """The user's column renamings that change what is read from a log: those onto the clock or an axis."""
    names = {normalise(theirs): normalise(ours) for theirs, ours in columns.items()}
    return {theirs: ours for theirs, ours in names.items() if theirs != ours and ours in _COLUMNS}


def rows_between(content: bytes, axes: Sequence[str], first: float, last: float) -> bytes:
    """Cut a plain CSV log down to the rows that span two times, found by bisection. Any other file stays whole."""
    if not (body := _plain_body(content, axes)):
        return content

    def row_at(offset: int) -> int:
        """The offset at which the line that holds this byte begins."""
        return content.rfind(b"\n", 0, offset) + 1

    def stamp(offset: int) -> float:
        """The time stamp of the line that holds this byte."""
        return float(content[row_at(offset) : content.index(b",", row_at(offset))])

    try:
        start = bisect.bisect_left(range(len(content)), first, body, key=stamp)
        end = bisect.bisect_right(range(len(content)), last, body, key=stamp)
    except ValueError:
        return content
    return content[:body] + content[row_at(max(start - 1, body)) : content.find(b"\n", end) + 1 or None]


def _plain_body(content: bytes, axes: Sequence[str]) -> int:
    """The offset of a CSV log's first row, if it has the data set's own header and a number follows. Otherwise 0."""
    header = re.match(",".join(["time", *axes]).encode() + rb"\r?\n(?=[-0-9])", content)
    return header.end() if header else 0


def _plain_csv(content: bytes, name: str, axes: Sequence[str]) -> Floats | None:
    """Quickly parse a CSV log that has the data set's own header, as (1 + axes, samples). None for any other."""
    if not _plain_body(content, axes):
        return None
    if len(content) < _SMALL_BYTES:
        rows = np.loadtxt(io.BytesIO(content), delimiter=",", comments=None, skiprows=1, ndmin=2)
        return np.ascontiguousarray(rows.T) if rows.shape[1] == 1 + len(axes) else None
    frame = pl.read_csv(content, schema=dict.fromkeys(["time", *axes], pl.Float64), quote_char=None)
    return np.stack([column.to_numpy() for column in frame])


def _plain_parquet(content: bytes, name: str, axes: Sequence[str]) -> Floats | None:
    """Quickly read a Parquet log that has the data set's own columns, as (1 + axes, samples), in seconds."""
    frame = pl.scan_parquet(io.BytesIO(content))
    if (rows := frame.select(pl.len()).collect().item()) > SAMPLES:
        raise InputError(f"{name} has {rows:,} rows; the limit for a scan is {SAMPLES:,}.")
    numbers = frame.select(pl.col("time_ns", *axes).cast(pl.Float64)).collect().to_numpy(writable=True).T
    numbers[0] /= 1e9
    return numbers


def _any_table(
    content: bytes, name: str, axes: Sequence[str], columns: Mapping[str, str], encoding: str | None = None
) -> Floats:
    """Read a log in any table format or dialect, as (1 + axes, samples), naming the row of any fault."""
    with as_file(content, name) as path:
        table = read_table(path, name, expected=("time", "time_ns", *axes), columns=columns, encoding=encoding)
    clock, per_second = ("time_ns", 1e9) if table.has("time_ns") else ("time", 1.0)
    numbers = table.numbers([clock, *axes]).T
    numbers[0] /= per_second
    return numbers


@contextmanager
def as_file(content: bytes, name: str) -> Iterator[Path]:
    """Write bytes to a temporary file of this name, for functions that need a path, and remove it afterwards."""
    with tempfile.TemporaryDirectory(prefix="latentcert-") as folder:
        path = Path(folder, Path(name).name)
        path.write_bytes(content)
        yield path


def read_sound(content: bytes, name: str) -> Sound:
    """Decode an audio file. Anything but an uncompressed WAV needs soundfile, and raises ImportError without it."""
    # Both libraries would decode a WAV that was cut short.
    promised = int.from_bytes(content[4:8], "little")
    if content.startswith(b"RIFF") and len(content) < promised < _UNKNOWN_LENGTH:
        raise InputError(f"{name} is cut short: it has {len(content):,} of {promised + 8:,} bytes.")
    return _plain_wav(content, name) or _any_sound(content, name)


def _plain_wav(content: bytes, name: str) -> Sound | None:
    """An uncompressed WAV of a permitted length, decoded by SciPy. None for any other content."""
    # SciPy raises errors of many types on a damaged header, and warns of harmless metadata.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        rate, samples = scipy.io.wavfile.read(io.BytesIO(content))
        if rate > 0 and 0 < samples.size <= SAMPLES:
            return Sound(name, rate, samples.reshape(len(samples), -1))
    return None


def _any_sound(content: bytes, name: str) -> Sound:
    """Decode FLAC, or any other audio that soundfile knows, or raise an error that says what is wrong with it."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            if not 0 < sound.frames * sound.channels <= SAMPLES:
                raise InputError(f"{name} has {sound.frames:,} samples; a scan needs 1 to {SAMPLES:,}.")
            samples = sound.read(sound.frames, always_2d=True)
            if len(samples) < sound.frames:
                raise InputError(f"{name} is cut short: it has {len(samples):,} of {sound.frames:,} samples.")
            return Sound(name, sound.samplerate, samples)
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", "").rstrip(".") or first_line(error)
        raise InputError(f"{name} is cut short, or is no WAV or FLAC ({reason}).") from None
