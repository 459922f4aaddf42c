"""The recordings in a folder or a zip, and their bytes as numbers."""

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
