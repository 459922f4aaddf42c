"""What every stored data set offers, whatever its format: recordings, and keys that are read a few rows at a time."""

import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs import files
from latentcert.inputs.tables.table import natural

# The last parts of the keys by which logs mark their episodes, in any group.
LENGTHS = ("ep_len", "episode_lengths", "lengths", "traj_lengths")
ENDS = ("episode_ends",)
IDS = (
    *("episode_index", "episode_idx", "ep_idx", "episode_id", "episode_ids", "episode"),
    *("traj_ids", "traj_id", "trajectory_id", "trajectory_ids"),
)
TERMINATED = ("terminals", "terminal", "terminations", "termination", "terminated", "terminateds", "is_terminal")
TRUNCATED = ("timeouts", "timeout", "time_outs", "truncations", "truncation", "truncated", "truncateds")
LAST = (*TERMINATED, *TRUNCATED, "dones", "done", "is_last", "episode_terminals", "episode_done", "end_of_episode")
FIRST = ("is_first", "is_init", "episode_starts", "episode_start")

_KEYS_SHOWN = 40
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")
_SMALLEST_IMAGE_BYTES = 60


@dataclass(frozen=True)
class Column:
    """One key of a stored data set, such as its actions, to be read a few rows at a time."""

    counts: Array
    """How many rows the key has in each recording."""
    read: Callable[[int, slice], Array]
    """Reads a slice of one recording's rows, given the recording's index."""
    discrete: bool = False
    """Whether the data set declares the key's components to be labels."""
    names: Sequence[str] = ()
    """What the data set calls each component, if it says."""

    def first_row(self) -> Array:
        """The first row that there is, as a batch of one."""
        return self.read(int(np.argmax(self.counts > 0)), slice(0, 1))


class Dataset(ABC):
    """A stored data set, as recordings: runs of rows in time order, each of which holds one episode or several."""

    name: str
    layout: str
    """How it is stored, in words."""
    recordings: list[str]
    """Their names."""
    keys: list[str]
    by_episode: bool = True
    """Whether the format gives each episode a recording of its own."""

    @abstractmethod
    def column(self, key: str, streamed: bool = False) -> Column:
        """Open the data set's field `key` as a column. `streamed` says that its rows will be encoded, and not kept."""

    def place(self, recording: int) -> str:
        """Where a recording is, for messages."""
        kind = "episode" if self.by_episode else "recording"
        return f"{self.name}, {kind} {self.recordings[recording]}" if len(self.recordings) > 1 else self.name


def keys_called(keys: Iterable[str], names: Collection[str]) -> list[str]:
    """The keys whose last part is one of these names, such as "infos/TimeLimit.truncated" for "truncated"."""
    return [key for key in keys if re.split(r"[/.]", key)[-1].lower() in names]


def next_key(key: str, keys: Collection[str]) -> str | None:
    """The key of what `key` showed one step later, such as "next_obs/image" for "obs/image", if there is one."""
    group, slash, last = key.rpartition("/")
    top, separator, rest = key.partition("/")
    spellings = [f"next{mark}{key}" for mark in "_/."] + [f"{group}{slash}next_{last}", f"{top}_next{separator}{rest}"]
    return next((each for each in spellings if each in keys), None)


def no_such_key(place: str, key: str, keys: Collection[str]) -> InputError:
    """The error for a key that a data set lacks, which lists the keys that it has."""
    inside = [each for each in keys if each.startswith(key.rstrip("/") + "/")]
    if inside:
        return InputError(f'{place}: "{key}" is a group. Name one or several of {listed(inside, _KEYS_SHOWN)}.')
    return InputError(f'{place} has no key "{key}". Its keys are {listed(sorted(keys), _KEYS_SHOWN) or "none"}.')


def find_files(folder: Path, *patterns: str) -> list[Path]:
    """The files in a folder that match any of these glob patterns, in natural order and without hidden ones.

    An extension matches in either case.
    """
    either = (re.sub(r"[a-z](?=\w*$)", lambda letter: f"[{letter[0]}{letter[0].upper()}]", each) for each in patterns)
    found = {path for pattern in either for path in folder.glob(pattern)}
    shown = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(shown, key=lambda path: natural(path.as_posix()))


def read_metadata(path: Path) -> dict[str, Any]:
    """Read a data set's JSON file of metadata as a dictionary, which is empty if there is no such file."""
    return json_object(files.read_text(path, files.METADATA_BYTES), str(path)) if path.is_file() else {}


def json_object(text: str, place: str) -> dict[str, Any]:
    """Parse a JSON object, and refuse anything else."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{place} is cut short or damaged ({files.first_line(error)}). Copy it again.") from None


def decoded(values: Array, place: str) -> Array:
    """Rows that are image files, stored as bytes in any way, as pixels. Other rows stay as they are."""
    is_text = values.dtype.kind == "S" or (values.dtype.kind == "O" and all(type(v) is bytes for v in values.flat))
    if not len(values) or not (is_text or values.dtype.kind == "O" or (values.ndim == 2 and values.dtype == np.uint8)):
        return values
    # Taking an item of fixed-width bytes would drop the zeros that end it.
    rows = values.reshape(len(values), -1) if values.dtype.kind == "S" else values
    first = _as_bytes(rows[0])
    if len(first) >= _SMALLEST_IMAGE_BYTES and first.startswith(_IMAGE_STARTS):
        return decoded_images(map(_as_bytes, rows), place)
    if values.dtype.kind == "O" and not is_text:
        raise InputError(f"{place} has rows of unequal size that are no image files. Save it as one array.")
    return values.astype(bytes) if is_text else values


def _as_bytes(row: Any) -> bytes:
    """The bytes of one stored row."""
    return row if isinstance(row, bytes) else np.asarray(row).tobytes()


def decoded_images(images: Iterable[bytes], place: str) -> Array:
    """Decode image files of one size into one array of pixels."""
    try:
        return np.stack([np.asarray(Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF"))) for data in images])
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{place} cannot be read as PNG, JPEG or TIFF images of one size ({files.first_line(error)}). "
            "Save it again."
        ) from None
