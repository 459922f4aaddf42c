"""Opening stored data sets of episodes, in HDF5, Minari or LeRobot form, so that a key is read episode by episode."""

import io
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from PIL import Image

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs import files
from latentcert.inputs.forest import runs_of
from latentcert.inputs.tables.table import natural

_KEYS_SHOWN = 40
_WINDOW_BYTES = 2**26

# The keys by which a flat HDF5 file may mark its episodes, in order of preference.
_LENGTHS = ("ep_len", "episode_lengths", "lengths")
_ENDS = ("episode_ends", "meta/episode_ends")
_IDS = ("episode_index", "episode_idx", "ep_idx", "episode_id", "episode")
_TERMINATED = ("terminals", "terminal", "terminations", "terminated", "is_terminal")
_TRUNCATED = ("timeouts", "timeout", "truncations", "truncated", "infos/TimeLimit.truncated")
_LAST = ("dones", "done", "is_last")
_FIRST = ("is_first", "episode_starts", "episode_start")
_BOUNDS = (*_LENGTHS, *_ENDS, *_IDS, *_TERMINATED, *_TRUNCATED, *_LAST, *_FIRST)

_JPEG = b"\xff\xd8\xff\xe0"
_log = logging.getLogger("latentcert")
_MINARI_FILE, _MINARI_METADATA, _LEROBOT_INFO = "main_data.hdf5", "metadata.json", "meta/info.json"


@dataclass(frozen=True)
class Column:
    """One key of a stored data set, such as its actions, to be read a few rows at a time."""

    counts: Array
    """How many rows the key has in each episode."""
    read: Callable[[int, slice], Array]
    """Reads a slice of one episode's rows, given the episode's index."""
    discrete: bool = False
    """Whether the data set declares the key's components to be labels."""


class Dataset(ABC):
    """A stored data set of episodes, in any format: the episodes' names, and a column for each key."""

    name: str
    episodes: list[str]

    @abstractmethod
    def column(self, key: str, streamed: bool) -> Column:
        """Open the data set's field `key` as a column. `streamed` says that its rows will be encoded, and not kept."""

    def ending_key(self) -> str | None:
        """The key that flags the steps at which the world itself ended an episode, if there is one."""
        for key in _TERMINATED:
            with suppress(InputError):
                self.column(key, False)
                return key
        return None


@contextmanager
def open_dataset(path: Path) -> Iterator[Dataset]:
    """Open an HDF5 file, a Minari folder or a LeRobot folder as a data set of episodes."""
    minari = next(
        (p for p in (path / "data", path) if any((p / f).is_file() for f in (_MINARI_FILE, _MINARI_METADATA))), None
    )
    file = path if minari is None else minari / _MINARI_FILE
    if file.is_file() or not path.is_dir():
        with files.open_hdf5(file, file.name) as hdf5_file:
            dataset = _hdf5_episodes(hdf5_file, file.name)
            yield _Minari(dataset, file.parent) if file.name == _MINARI_FILE else dataset
    elif minari is not None:
        yield _Minari(_Columnar(minari, _find_files(minari, "[0-9]*/part-*"), None), minari)
    elif paths := _find_files(path, "data/**/*.parquet"):
        yield _LeRobot(path, paths)
    else:
        raise InputError(
            f"{path} is no data set that can be read. Give an HDF5 file, a Minari folder (with "
            f"data/{_MINARI_METADATA}), or a LeRobot folder (with Parquet files under data/)."
        )


def _find_files(folder: Path, pattern: str) -> list[Path]:
    """The files in a folder that match a glob pattern, in natural order and without hidden ones."""
    found = (path for path in folder.glob(pattern) if not path.name.startswith("."))
    return sorted(found, key=lambda path: natural(path.as_posix()))


def _read_metadata(path: Path) -> dict[str, Any]:
    """Read a data set's JSON file of metadata as a dictionary, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    files.check_file(path, files.METADATA_BYTES)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is cut short or damaged ({files.first_line(error)}). Copy it again.") from None


def _no_such_key(place: str, key: str, keys: Collection[str]) -> InputError:
    """The error for a key that a data set lacks, which lists the keys that it has."""
    inside = [each for each in keys if each.startswith(key.rstrip("/") + "/")]
    if inside:
        return InputError(f'{place}: "{key}" is a group. Name one or several of {listed(inside, _KEYS_SHOWN)}.')
    return InputError(f'{place} has no key "{key}". Its keys are {listed(sorted(keys), _KEYS_SHOWN) or "none"}.')


def _decoded_images(images: Iterable[bytes], place: str) -> Array:
    """Decode PNG or JPEG files of one size into one array of pixels."""
    try:
        return np.stack([np.asarray(Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))) for data in images])
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{place} cannot be read as PNG or JPEG images of one size ({files.first_line(error)}). Save it again."
        ) from None


@dataclass(frozen=True)
class _ColumnarFile:
    """One Parquet or Arrow file of a data set."""

    path: Path
    name: str

    @contextmanager
    def scan(self) -> Iterator[pl.LazyFrame]:
        """Open the file as a lazy frame. Errors from damage within the block become an `InputError`."""
        files.check_file(self.path)
        try:
            with self.path.open("rb") as stream:
                yield pl.scan_parquet(stream) if self.path.suffix == ".parquet" else pl.scan_ipc(stream)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(
                f"{self.name} is cut short or damaged ({files.first_line(error)}). Copy or save it again."
            ) from None

    def rows(self) -> int:
        """The number of rows in the file. Refuses a file that declares too many cells."""
        with self.scan() as scan:
            count: int = scan.select(pl.len()).collect().item()
            files.check_parquet(count, len(scan.collect_schema()), self.path.stat().st_size, self.name)
        return count

    def read(self, key: str, start: int = 0, count: int | None = None) -> pl.Series:
        """Read `count` rows of one key of the file from row `start`; by default, all of them."""
        with self.scan() as scan:
            columns = dict(_columns_by_key(scan.collect_schema()))
            if key not in columns:
                raise _no_such_key(self.name, key, columns)
            return scan.select(columns[key]).slice(start, count).collect().to_series()


def _columns_by_key(schema: Mapping[str, pl.DataType], record: pl.Expr | None = None) -> Iterator[tuple[str, pl.Expr]]:
    """Yield (key, expression) for each column of a schema. A record's fields are `column/field`; an image is bytes."""
    for name, dtype in schema.items():
        column = pl.nth(list(schema).index(name)) if record is None else record.struct.field(name)
        fields: Any = dtype.to_schema() if isinstance(dtype, pl.Struct) else None
        if fields is None or set(fields) == {"bytes", "path"}:
            yield name, column if fields is None else column.struct.field("bytes")
        else:
            yield from ((f"{name}/{key}", inner) for key, inner in _columns_by_key(fields, column))


def _as_array(cells: pl.Series, place: str) -> Array:
    """Convert a column of numbers, nested lists or image files to an array with one row for each cell."""
    if cells.dtype == pl.Binary:
        if cells.has_nulls():
            raise InputError(f"{place} has an image that is not stored in it. Save the data with its images embedded.")
        return _decoded_images(cells, place)
    shape = [len(cells)]
    while isinstance(cells.dtype, pl.List | pl.Array):
        lists = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        sizes = lists.list.len().fill_null(0).to_numpy()
        if not sizes.all() or np.ptp(sizes):
            row = int(np.argmax((sizes != sizes[0]) | (sizes == 0))) * shape[0] // len(sizes)
            raise InputError(f"{place}: the list {row} rows on is empty, or of another length. Give all one length.")
        shape.append(int(sizes[0]))
        cells = pl.Series(lists.list.to_array(shape[-1]).reshape((-1,)))
    return cells.to_numpy().reshape(shape)


class _Columnar(Dataset):
    """A data set in Parquet or Arrow files, whose rows, end to end, are the episodes' steps."""

    def __init__(self, folder: Path, paths: Sequence[Path], episode: str | None, step: str | None = None) -> None:
        """Find the episodes by the column named `episode`, or else by each file's folder, and check `step` for gaps."""
        self.name = folder.name
        self._files = [_ColumnarFile(path, path.relative_to(folder.parent).as_posix()) for path in paths]
        self._edges = np.cumsum([0, *(file.rows() for file in self._files)])
        if not self._edges[-1]:
            raise InputError(f"{folder} holds no rows of data. Check that it was copied whole.")
        by_folder = np.repeat([path.parent.name for path in paths], np.diff(self._edges))
        names, self._counts = runs_of(by_folder if episode is None else self._read_all(episode), self._place)
        self._starts, self.episodes = np.cumsum(self._counts) - self._counts, [str(name) for name in names]
        if step is not None:
            steps = self._read_all(step)
            if len(jumps := np.setdiff1d(np.flatnonzero(np.diff(steps) != 1) + 1, self._starts)):
                raise InputError(
                    f"{self._place(jumps[0])}: {step} jumps from {steps[jumps[0] - 1]} to {steps[jumps[0]]}. "
                    "Add the missing steps, or start a new episode here."
                )

    def _read_all(self, key: str) -> Array:
        """Read one key from all the files, as a flat array."""
        return np.concatenate([_as_array(file.read(key), f"{file.name}, {key}").ravel() for file in self._files])

    def _located(self, row: int) -> tuple[int, int]:
        """The index of the file that holds a row of the data set, and the row's index within that file."""
        index = int(np.searchsorted(self._edges, row, side="right")) - 1
        return index, int(row - self._edges[index])

    def _place(self, row: int) -> str:
        """The file and row number of a row of the data set, for messages."""
        index, own = self._located(row)
        return f"{self._files[index].name}, row {own + 1}"

    def column(self, key: str, streamed: bool) -> Column:
        """Open one key for reading across the files, with one window of one file in memory at a time."""
        self._files[0].read(key, 0, 0)
        # A file is decoded in windows, which many short episodes share and which a long one does not fill.
        sizes = [
            max(1, int(rows * _WINDOW_BYTES // file.path.stat().st_size))
            for file, rows in zip(self._files, np.diff(self._edges), strict=True)
        ]
        window = lru_cache(1)(lambda index, number: self._files[index].read(key, number * sizes[index], sizes[index]))

        def read(episode: int, rows: slice) -> Array:
            """Read some rows of one episode, across windows and files."""
            row, stop, pieces = self._starts[episode] + rows.start, self._starts[episode] + rows.stop, []
            while row < stop:
                index, own = self._located(row)
                number, offset = divmod(own, sizes[index])
                cells = window(index, number).slice(offset, int(stop - row))
                pieces.append(_as_array(cells, f'{self._place(row)}, "{key}"'))
                row += len(cells)
            return np.concatenate(pieces)

        return Column(self._counts, read)


def _hdf5_episodes(file: Any, name: str) -> Dataset:
    """Find the episodes of an open HDF5 file, by keys that mark their bounds or else by numbered groups."""
    with files.reading_hdf5(name):
        if bounds := [key for key in _BOUNDS if key in file and not _is_group(file[key])]:
            return _FlatHdf5(file, name, bounds)
        for container in (file.get("data"), file.get("episodes"), file):
            keys = [key for key in container if re.search(r"\d", key)] if _is_group(container) else []
            if groups := [container[key] for key in sorted(keys, key=natural) if _is_group(container[key])]:
                return _GroupedHdf5(groups, name)
        raise InputError(
            f"{name} does not say where its episodes end. It needs a numbered group for each, or one of the keys "
            f"{listed(_BOUNDS, len(_BOUNDS))}; it has {listed(files.dataset_keys(file), 20) or 'none'}. Arrays of "
            f'(episode, step, ...), or of one recording, can be given to certify_* as "{name}:key".'
        )


def _is_group(entry: Any) -> bool:
    """Whether an entry of an HDF5 file is a group."""
    return hasattr(entry, "visititems")


def _dataset(group: Any, key: str, place: str) -> Any:
    """The HDF5 dataset under a key of a group. Refuses a key that is absent, a group or a scalar."""
    with files.reading_hdf5(place):
        if not getattr(dataset := group.get(key), "shape", None):
            raise _no_such_key(place, key, [each for each in files.dataset_keys(group) if group[each].shape])
    return dataset


def _read_values(dataset: Any, rows: slice, place: str) -> Array:
    """Read rows of an HDF5 dataset, and decode them into pixels if they are image files."""
    values = files.read_rows(dataset, rows, place)
    if values.dtype.kind == "O" and len(values) and isinstance(values.flat[0], bytes):
        return values.astype(bytes)
    # Minari keeps JPEG files as rows of bytes: ragged ones, unless they happen to be of one size.
    packed = values.ndim == 2 and values.dtype == np.uint8 and values[:1, : len(_JPEG)].tobytes() == _JPEG
    return _decoded_images((row.tobytes() for row in values), place) if packed or values.dtype.kind == "O" else values


class _GroupedHdf5(Dataset):
    """An HDF5 data set with a numbered group for each episode, as in robomimic and Minari."""

    def __init__(self, groups: list[Any], name: str) -> None:
        self.name, self._groups = name, groups
        names = [group.name.rpartition("/")[2] for group in groups]
        # By their numbers, the episodes fall into the same splits as they would from arrays.
        numbers = [str(int(re.findall(r"\d+", each)[-1])) for each in names]
        self.episodes = numbers if len(set(numbers)) == len(names) else names

    def column(self, key: str, streamed: bool) -> Column:
        """Open one key for reading in every episode's group, once its declared size is checked."""
        places = [f"{self.name}:{group.name.lstrip('/')}" for group in self._groups]
        # Each open data set has a cache of its own, so none stays open for longer than it is read.
        datasets = [_dataset(group, key, place) for group, place in zip(self._groups, places, strict=True)]
        files.check_datasets(datasets, f"{self.name}:{key}", streamed)
        return Column(
            np.array([len(dataset) for dataset in datasets]),
            lambda episode, rows: _read_values(self._groups[episode][key], rows, f"{places[episode]}/{key}"),
        )


class _FlatHdf5(Dataset):
    """An HDF5 data set with its episodes end to end, bounded by lengths, ends, ids or flags, as in D4RL."""

    def __init__(self, file: Any, name: str, bounds: list[str]) -> None:
        self.name, self._file, self._by = name, file, bounds[0]
        first, names = self._read_all(self._by), None
        if self._by in _IDS:
            names, self._counts = runs_of(first, lambda row: f"{name}:{self._by}, row {row}")
        elif self._by in (*_LENGTHS, *_ENDS):
            self._counts = (first if self._by in _LENGTHS else np.diff(first, prepend=0)).astype(np.int64)
        else:
            self._counts = self._lengths_from_flags(bounds)
        if (self._counts < 0).any() or not self._counts.any():
            raise InputError(f"{name}:{self._by} gives no episode, or one of a negative length. Correct it.")
        self._starts = np.cumsum(self._counts) - self._counts
        if "ep_offset" in file and self._by in _LENGTHS:
            self._starts = self._read_all("ep_offset").astype(np.int64)
            if len(self._starts) != len(self._counts) or (self._starts < 0).any():
                raise InputError(f"{name}:ep_offset does not give a first row for each of {self._by}. Correct it.")
        self.episodes = [str(each) for each in (range(len(self._counts)) if names is None else names)]

    def _read_all(self, key: str) -> Array:
        """Read the whole of one key of the file, as a flat array."""
        dataset, place = _dataset(self._file, key, self.name), f"{self.name}:{key}"
        files.check_datasets([dataset], place)
        return files.read_rows(dataset, slice(0, len(dataset)), place).ravel()

    def _lengths_from_flags(self, keys: list[str]) -> Array:
        """The episodes' lengths, from the keys that flag their first or last steps."""
        flags = {key: self._read_all(key) for key in keys}
        if len({len(each) for each in flags.values()}) > 1:
            sizes = ", ".join(f"{key} has {len(each):,}" for key, each in flags.items())
            raise InputError(f"{self.name}: its keys differ in their rows: {sizes}. Give one for each step.")
        if set(keys) <= set(_TERMINATED):
            _log.warning(
                "%s has no timeouts. An episode that ran out of time is taken to go on into the next.", self.name
            )
        elif set(keys) <= set(_TRUNCATED):
            _log.warning("%s has no terminals. An episode that ended early is taken to go on into the next.", self.name)
        last = np.any([np.roll(each, -1) if key in _FIRST else each for key, each in flags.items()], axis=0)
        last[-1:] = True
        return np.diff(np.flatnonzero(last) + 1, prepend=0)

    def column(self, key: str, streamed: bool) -> Column:
        """Open one key for reading by episode. Refuses a key whose rows do not add up to the episodes' lengths."""
        inner = f"data/{key}" if key not in self._file and f"data/{key}" in self._file else key
        dataset, place = _dataset(self._file, inner, self.name), f"{self.name}:{inner}"
        files.check_datasets([dataset], place, streamed)
        if len(dataset) != (needed := int((self._starts + self._counts).max())):
            raise InputError(
                f"{place} has {len(dataset):,} rows, and by {self._by} the episodes have {needed:,}. "
                "Give one row for each step, and check that the file was written to its end."
            )

        def read(episode: int, rows: slice) -> Array:
            """Read some rows of one episode from the flat dataset."""
            start = int(self._starts[episode])
            return _read_values(dataset, slice(start + rows.start, start + rows.stop), place)

        return Column(self._counts, read)


class _LeRobot(_Columnar):
    """A LeRobot data set: Parquet files whose rows have an `episode_index` and a `frame_index`."""

    def __init__(self, folder: Path, paths: list[Path]) -> None:
        super().__init__(folder, paths, "episode_index", "frame_index")
        self._features = _read_metadata(folder / _LEROBOT_INFO).get("features", {})

    def column(self, key: str, streamed: bool) -> Column:
        """Open one key of a LeRobot data set for reading. Refuses a key that is stored as video."""
        if self._features.get(key, {}).get("dtype") == "video":
            raise InputError(
                f'{self.name}: "{key}" is stored as video, which is not read. Encode its frames yourself, in the order '
                "of the data's rows, and give the latents to certify_* with the table that another key yields."
            )
        return super().column(key, streamed)


class _Minari(Dataset):
    """A Minari data set, whose declared spaces give each key's shape and say which whole numbers are labels."""

    def __init__(self, stored: Dataset, folder: Path) -> None:
        self.name, self.episodes, self._stored = stored.name, stored.episodes, stored
        metadata = _read_metadata(folder / _MINARI_METADATA)
        self._spaces = {
            f"{kind}s": json.loads(metadata.get(f"{kind}_space") or "{}") for kind in ("observation", "action")
        }

    def column(self, key: str, streamed: bool) -> Column:
        """Open one key of a Minari data set for reading, in the shape that its space declares."""
        column = self._stored.column(key, streamed)
        space: Any = {"subspaces": self._spaces}
        for part in key.split("/"):
            inner = space.get("subspaces", {})
            space = inner.get(part, {}) if isinstance(inner, dict) else inner[int(part.removeprefix("_index_"))]

        def read(episode: int, rows: slice) -> Array:
            """Read some rows of one episode, in their declared shape."""
            values = column.read(episode, rows)
            return values.reshape(-1, *space["shape"]) if "shape" in space else values

        return replace(column, read=read, discrete=space.get("type") in ("MultiDiscrete", "MultiBinary"))
