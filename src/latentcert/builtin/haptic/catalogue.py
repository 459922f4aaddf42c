"""Which recordings a folder or a zip holds, judged by their names alone."""

import re
from dataclasses import dataclass
from pathlib import Path

from latentcert.builtin.haptic.grid import Condition, Scan
from latentcert.builtin.haptic.members import Member, list_members
from latentcert.schema.errors import InputError, listed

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
