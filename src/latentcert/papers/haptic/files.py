"""Finding the recordings in a folder or a zip of the Cluster Haptic layout, and reading their bytes."""

import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from latentcert.errors import InputError, listed
from latentcert.inputs import files as limits
from latentcert.inputs.files import seek_content

_MAX_FILE_BYTES = 2**28
# A short silence packs a thousandfold and harms nobody.
_RATIO_APPLIES_FROM_BYTES = 2**24
_MAX_FOLDER_DEPTH = 6

_NUMBER = r"(-?[0-9]{1,9}(?:\.[0-9]{1,3})?)"
_SCAN = re.compile(rf"(\w[\w.-]{{0,63}})_{_NUMBER}_{_NUMBER}_{_NUMBER}_([0-9]{{1,6}})\.(\w+)", re.ASCII)
_SUFFIXES = {"accel": ("csv", "parquet"), "position": ("csv", "parquet"), "audio": ("wav", "flac")}
_TEXTURE_LISTS = ("texture_list.xlsx", "texture_list.csv")


class Condition(NamedTuple):
    """How a surface is stroked: the direction in degrees, the speed in mm/s and the force in mN."""

    direction: float
    speed: float
    force: float

    @property
    def query(self) -> str:
        """The condition's name as a query, such as `d135_v040_f0500`, padded so that names sort as the numbers do."""
        return f"d{self.direction:03.12g}_v{self.speed:03.12g}_f{self.force:04.12g}"


class Scan(NamedTuple):
    """One stroke over one surface, which each sensor records in a file of its own."""

    surface: str
    condition: Condition
    repeat: int

    @property
    def stem(self) -> str:
        """The name of each of the scan's files without the suffix, such as `7_135_40_500_0`."""
        return "_".join([self.surface, *(f"{value:.12g}" for value in self.condition), str(self.repeat)])


class Entry(NamedTuple):
    """Where a file lies in its zip, so that a worker need not read the zip's long directory."""

    offset: int
    packed: int
    size: int
    crc: int
    readable: bool
    deflated: bool


@dataclass(frozen=True, slots=True)
class Member:
    """One file of the data set, on disk or inside a zip."""

    name: str
    """The name that messages use for the file."""
    file: str
    """The path of the file itself, or of its zip."""
    entry: Entry | None = None

    def read(self) -> bytes:
        """The file's bytes. Raises an InputError if it is unreadable, damaged or too large."""
        try:
            if self.entry:
                return self._unpack(self.entry)
            limits.check_file(Path(self.file), _MAX_FILE_BYTES)
            return Path(self.file).read_bytes()
        except (OSError, ValueError, struct.error, zlib.error) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self.name} cannot be read ({limits.first_line(error)}).") from None

    def _unpack(self, entry: Entry) -> bytes:
        """Extract the file from its zip, checking its size and its checksum."""
        if not entry.readable:
            raise InputError(f"{self.name} is encrypted, or packed by a rare method. Unzip the archive.")
        allowed = min(_MAX_FILE_BYTES, max(_RATIO_APPLIES_FROM_BYTES, limits.PACKING_RATIO * entry.packed))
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


@dataclass(frozen=True)
class Catalogue:
    """The files that a data set holds: each sensor's recordings, and the list of textures if there is one."""

    files: dict[str, dict[Scan, Member]]
    """Sensor (`accel`, `position` or `audio`) → scan → its file."""
    texture_list: Member | None


def read_catalogue(path: Path, audio_folder: str) -> Catalogue:
    """Find the recordings in a folder or a zip by their names. Refuses duplicates, and a sensor with no file."""
    sensors = {"accel": "accel", "position": "position", audio_folder.lower(): "audio"}
    files: dict[str, dict[Scan, Member]] = {sensor: {} for sensor in _SUFFIXES}
    lists, duplicates = [], []
    for parts, file, entry in _list_members(path):
        *above, name = parts
        if name.lower() in _TEXTURE_LISTS:
            lists.append((len(above), name, Member(name, file, entry)))
        # The sensor's folder holds its files, or else a folder for each surface.
        folder = next((folder for folder in reversed(above[-2:]) if folder.lower() in sensors), None)
        match = _SCAN.fullmatch(name)
        if folder is None or match is None:
            continue
        sensor = sensors[folder.lower()]
        surface, direction, speed, force, repeat, suffix = match.groups()
        if suffix.lower() in _SUFFIXES[sensor]:
            scan = Scan(surface, Condition(float(direction), float(speed), float(force)), int(repeat))
            if scan in files[sensor]:
                duplicates.append("/".join(parts))
            files[sensor][scan] = Member(f"{folder}/{name}", file, entry)
    if duplicates:
        raise InputError(
            f"{path.name} holds some recordings twice: {listed(duplicates)}. "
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


def _list_members(path: Path) -> Iterator[tuple[tuple[str, ...], str, Entry | None]]:
    """For each file in a folder or a zip that is not hidden: its inner path, the file to open, and its zip entry."""
    for parts, file, entry in _in_folder(path, (), frozenset()) if path.is_dir() else _in_zip(path):
        if all(map(_is_visible, parts)):
            yield parts, file, entry


def _is_visible(part: str) -> bool:
    """Whether a path's component is an ordinary name: not hidden, `..`, `__MACOSX`, a root or a drive."""
    return bool(part) and not part.startswith(".") and not part.endswith(":") and part != "__MACOSX"


def _in_folder(
    folder: Path, above: tuple[str, ...], visited: frozenset[Path]
) -> Iterator[tuple[tuple[str, ...], str, None]]:
    """Walk a folder to a bounded depth, following links but not their loops, and yield each file's paths."""
    if (real := folder.resolve()) in visited or len(above) > _MAX_FOLDER_DEPTH:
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
        elif _is_visible(name):
            yield from _in_folder(Path(file), (*above, name), visited | {real})


def _in_zip(path: Path) -> Iterator[tuple[tuple[str, ...], str, Entry]]:
    """Yield the inner path, the archive's path and the entry of everything that a zip's directory lists."""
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
