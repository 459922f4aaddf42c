"""The recordings in a folder or a zip, and their bytes as numbers."""

import bisect
import io
import os
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import soundfile

from latentcert.checks.arrays import Floats
from latentcert.errors import InputError, listed
from latentcert.inputs import files as limits
from latentcert.inputs.files import first_line, seek_content
from latentcert.inputs.tables.cells import normalise
from latentcert.inputs.tables.table import read_table
from latentcert.substitution.parts import Layout
from latentcert.substitution.settings import SubstitutionProtocol

MODALITIES = ("accel", "audio")


class Condition(NamedTuple):
    """One query: degrees, mm/s and mN."""

    direction: float
    speed: float
    force: float

    @property
    def query(self) -> str:
        """Padded, so that names sort as the numbers do."""
        return f"d{self.direction:03.12g}_v{self.speed:03.12g}_f{self.force:04.12g}"


class Scan(NamedTuple):
    surface: str
    condition: Condition
    repeat: int

    @property
    def stem(self) -> str:
        """The name of each of its files, without the suffix."""
        return "_".join([self.surface, *(f"{value:.12g}" for value in self.condition), str(self.repeat)])


def grid_layout(conditions: Collection[Condition], repeats: Collection[int]) -> Layout:
    return Layout(list(MODALITIES), sorted(condition.query for condition in conditions), sorted(repeats))


def with_axis_panels(
    protocol: SubstitutionProtocol, conditions: Collection[Condition], reference: Sequence[float]
) -> SubstitutionProtocol:
    """Unless the study names panels, the reference and its single changes go to the two alternately."""
    if protocol.panels is not None:
        return protocol
    centre = Condition(*reference)
    if centre not in conditions:
        known = listed([", ".join(f"{value:g}" for value in condition) for condition in sorted(conditions)])
        raise InputError(
            f"source.reference is [{', '.join(f'{value:g}' for value in centre)}], but no scan has that "
            f"direction, speed and force. Choose one of {known}."
        )
    axis = [
        condition.query
        for condition in sorted(conditions)
        if sum(ours != theirs for ours, theirs in zip(condition, centre, strict=True)) <= 1
    ]
    if len(axis) < 2:
        raise InputError(
            f'No scan differs from the reference "{centre.query}" in just one of direction, speed and force. '
            "Choose another source.reference, or list protocol.panels."
        )
    return protocol.model_copy(update={"panels": [axis[0::2], axis[1::2]]})


FILE_BYTES = 2**28
# A short silence packs a thousandfold and harms nobody.
_RATIO_APPLIES_FROM_BYTES = 2**24
_DEEPEST = 6


class Entry(NamedTuple):
    """Where a member lies in its zip. With this, a worker need not read the zip's long directory."""

    offset: int
    packed: int
    size: int
    crc: int
    readable: bool
    deflated: bool


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    """What messages call it."""
    file: str
    """The file itself, or its zip."""
    entry: Entry | None = None

    def read(self) -> bytes:
        try:
            if self.entry:
                return self._unpack(self.entry)
            limits.check_file(Path(self.file), FILE_BYTES)
            return Path(self.file).read_bytes()
        except (OSError, ValueError, struct.error, zlib.error) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self.name} cannot be read ({limits.first_line(error)}).") from None

    def _unpack(self, entry: Entry) -> bytes:
        if not entry.readable:
            raise InputError(f"{self.name} is encrypted, or packed by a rare method. Unzip the archive.")
        allowed = min(FILE_BYTES, max(_RATIO_APPLIES_FROM_BYTES, limits.PACKING_RATIO * entry.packed))
        if (size := max(entry.size, entry.packed)) > allowed:
            raise InputError(
                f"{self.name} unpacks to {limits.amount(size)}; the limit for a member of its packed size "
                f"is {limits.amount(allowed)}."
            )
        with Path(self.file).open("rb") as archive:
            seek_content(archive, entry.offset)
            content = archive.read(entry.packed)
        if entry.deflated:
            # The directory may lie about the size, so unpacking stops just beyond it.
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, entry.size + 1)
        if len(content) != entry.size or zlib.crc32(content) != entry.crc:
            raise InputError(f"{self.name} does not match its checksum in the zip.")
        return content


def list_members(path: Path) -> Iterator[tuple[tuple[str, ...], str, Entry | None]]:
    """Each file's path inside, the file to open, and its place there. Hidden files are left out."""
    for parts, file, entry in _in_folder(path, (), frozenset()) if path.is_dir() else _in_zip(path):
        if all(map(_is_plain, parts)):
            yield parts, file, entry


@contextmanager
def as_file(content: bytes, name: str) -> Iterator[Path]:
    """A passing copy, for the readers that take a path."""
    with tempfile.TemporaryDirectory(prefix="latentcert-") as folder:
        path = Path(folder, Path(name).name)
        path.write_bytes(content)
        yield path


def _is_plain(part: str) -> bool:
    """An absolute name starts with an empty part, or with a drive."""
    return bool(part) and not part.startswith(".") and not part.endswith(":") and part != "__MACOSX"


def _in_folder(
    folder: Path, above: tuple[str, ...], visited: frozenset[Path]
) -> Iterator[tuple[tuple[str, ...], str, None]]:
    if (real := folder.resolve()) in visited or len(above) > _DEEPEST:
        return
    try:
        with os.scandir(real) as listing:
            children = sorted((child.name, child.path, child.is_dir()) for child in listing)
    except OSError as error:
        if above:
            return  # Such as lost+found. Any recording in it is reported as missing.
        raise InputError(f"{folder} cannot be listed: {limits.first_line(error)}.") from None
    for name, file, is_folder in children:
        if not is_folder:
            yield (*above, name), file, None
        elif _is_plain(name):
            yield from _in_folder(Path(file), (*above, name), visited | {real})


def _in_zip(path: Path) -> Iterator[tuple[tuple[str, ...], str, Entry]]:
    limits.check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{path.name} is no folder and no whole zip ({limits.first_line(error)}). "
            "If it was downloaded, download it again."
        ) from None
    file = str(path.absolute())
    for info in infos:
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        readable = (deflated or info.compress_type == zipfile.ZIP_STORED) and not info.flag_bits & 1
        entry = Entry(info.header_offset, info.compress_size, info.file_size, info.CRC, readable, deflated)
        yield tuple(info.filename.replace("\\", "/").removeprefix("./").split("/")), file, entry


_NUMBER = r"(-?[0-9]{1,9}(?:\.[0-9]{1,3})?)"
_SCAN = re.compile(rf"(\w[\w.-]{{0,63}})_{_NUMBER}_{_NUMBER}_{_NUMBER}_([0-9]{{1,6}})\.(\w+)", re.ASCII)
_SUFFIXES = {"accel": ("csv", "parquet"), "position": ("csv", "parquet"), "audio": ("wav", "flac")}
_TEXTURE_LISTS = ("texture_list.xlsx", "texture_list.csv")


@dataclass(frozen=True)
class Catalogue:
    files: dict[str, dict[Scan, Member]]
    """For `accel`, `position` and `audio`."""
    texture_list: Member | None


def read_catalogue(path: Path, audio_folder: str) -> Catalogue:
    sensors = {"accel": "accel", "position": "position", audio_folder.lower(): "audio"}
    files: dict[str, dict[Scan, Member]] = {sensor: {} for sensor in _SUFFIXES}
    lists, twice = [], []
    for parts, file, entry in list_members(path):
        *above, name = parts
        if name.lower() in _TEXTURE_LISTS:
            lists.append((len(above), name, Member(name, file, entry)))
        # The sensor's folder holds its files, or else a folder for each surface.
        folder = next((folder for folder in reversed(above[-2:]) if folder.lower() in sensors), None)
        if folder is None or not (match := _SCAN.fullmatch(name)):
            continue
        sensor = sensors[folder.lower()]
        surface, direction, speed, force, repeat, suffix = match.groups()
        if suffix.lower() in _SUFFIXES[sensor]:
            scan = Scan(surface, Condition(float(direction), float(speed), float(force)), int(repeat))
            if scan in files[sensor]:
                twice.append("/".join(parts))
            files[sensor][scan] = Member(f"{folder}/{name}", file, entry)
    if twice:
        raise InputError(
            f"{path.name} holds some recordings twice: {listed(twice)}. "
            "Point source.path at one copy of the data, in one format."
        )
    if empty := [folder for folder, sensor in sensors.items() if not files[sensor]]:
        raise InputError(
            f"{path.name} has no recordings under {listed(empty)}. Point source.path at the folder or zip "
            "that holds sensor_data/accel, audio and position, with files named like 0_135_40_500_0.csv."
        )
    if not lists and path.is_dir() and (inner := path.resolve()).name == "sensor_data":
        beside = (inner.parent / name for name in _TEXTURE_LISTS)
        lists = [(0, file.name, Member(file.name, str(file))) for file in beside if file.is_file()]
    return Catalogue(files, min(lists, key=lambda found: found[:2])[2] if lists else None)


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
