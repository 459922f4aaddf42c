"""Data sets in Parquet or Arrow files, and Minari's, which may be in those or in HDF5."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs import files
from latentcert.inputs.datasets.dataset import Column, Dataset, decoded_images, no_such_key, read_metadata
from latentcert.inputs.forest import runs_of

MINARI_FILE, MINARI_METADATA = "main_data.hdf5", "metadata.json"

_WINDOW_BYTES = 2**26


@dataclass(frozen=True)
class ColumnarFile:
    """One Parquet or Arrow file of a data set."""

    path: Path
    name: str

    @contextmanager
    def scan(self) -> Iterator[pl.LazyFrame]:
        """Open the file as a lazy frame. Errors from damage within the block become an `InputError`."""
        files.check_file(self.path)
        try:
            with self.path.open("rb") as stream:
                yield pl.scan_parquet(stream) if self.path.suffix.lower() == ".parquet" else pl.scan_ipc(stream)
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

    def keys(self) -> list[str]:
        """The file's keys."""
        with self.scan() as scan:
            return list(dict(_columns_by_key(scan.collect_schema())))

    def read(self, key: str, start: int = 0, count: int | None = None) -> pl.Series:
        """Read `count` rows of one key of the file from row `start`; by default, all of them."""
        with self.scan() as scan:
            columns = dict(_columns_by_key(scan.collect_schema()))
            if key not in columns:
                raise no_such_key(self.name, key, columns)
            return scan.select(columns[key]).slice(start, count).collect().to_series()


def _columns_by_key(schema: Mapping[str, pl.DataType], record: pl.Expr | None = None) -> Iterator[tuple[str, pl.Expr]]:
    """Yield (key, expression) for each column of a schema. A record's fields are `column/field`; an image is bytes."""
    for name, dtype in schema.items():
        column = pl.nth(list(schema).index(name)) if record is None else record.struct.field(name)
        if hasattr(dtype, "ext_storage"):
            # An extension type, such as that of a feature with two axes, is read as the lists that store it.
            column, dtype = column.ext.storage(), dtype.ext_storage()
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
        return decoded_images(cells, place)
    shape = [len(cells)]
    while isinstance(cells.dtype, pl.List | pl.Array):
        lists = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
        sizes = lists.list.len().fill_null(0).to_numpy()
        if not sizes.all() or np.ptp(sizes):
            row = int(np.argmax((sizes != sizes[0]) | (sizes == 0))) * shape[0] // len(sizes)
            raise InputError(f"{place}: the list {row} rows on is empty, or of another length. Give all one length.")
        shape.append(int(sizes[0]))
        cells = _items(lists, shape[-1])
    return cells.to_numpy().reshape(shape)


def _items(lists: pl.Series, size: int) -> pl.Series:
    """The items of lists of one size, end to end. They may be lists themselves."""
    if lists.dtype.inner.is_nested():  # type: ignore[attr-defined]
        places = np.arange(len(lists) * size).reshape(size, -1).T.ravel()
        return pl.concat([lists.list.get(index) for index in range(size)]).gather(places)
    return pl.Series(lists.list.to_array(size).reshape((-1,)))


class Columnar(Dataset):
    """A data set in Parquet or Arrow files, whose rows, end to end, are the episodes' steps."""

    layout = "Parquet or Arrow"

    def __init__(self, folder: Path, paths: Sequence[Path], episode: str | None, only: Collection[str] = ()) -> None:
        """Find the episodes by the column named `episode`, or else by each file's folder. `only` picks some of them."""
        self.name = folder.name
        self._files = [ColumnarFile(path, path.relative_to(folder.parent).as_posix()) for path in paths]
        self._edges = np.cumsum([0, *(file.rows() for file in self._files)])
        if not self._edges[-1]:
            raise InputError(f"{folder} holds no rows of data. Check that it was copied whole.")
        by_folder = np.repeat([path.parent.name for path in paths], np.diff(self._edges))
        names, self._counts = runs_of(by_folder if episode is None else self._read_all(episode), self._place)
        picked = np.array([not only or str(name) in only for name in names])
        self._starts, self._counts = (np.cumsum(self._counts) - self._counts)[picked], self._counts[picked]
        self.recordings, self.keys = [str(name) for name in names[picked]], self._files[0].keys()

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

    def column(self, key: str, streamed: bool = False) -> Column:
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


class Minari(Dataset):
    """A Minari data set, whose declared spaces give each key's shape and say which whole numbers are labels."""

    def __init__(self, stored: Dataset, folder: Path) -> None:
        self.name, self.recordings, self.keys, self._stored = stored.name, stored.recordings, stored.keys, stored
        self.layout = f"Minari, in {stored.layout.partition(',')[0]}"
        metadata = read_metadata(folder / MINARI_METADATA)
        if metadata.get("total_episodes", len(self.recordings)) != len(self.recordings):
            absent = sorted(set(range(metadata["total_episodes"])) - {int(n) for n in self.recordings if n.isdigit()})
            raise InputError(
                f"{folder / MINARI_METADATA} counts {metadata['total_episodes']:,} episodes, and the data has "
                f"{len(self.recordings):,}{f': it lacks {listed(absent)}' * bool(absent)}. Copy the data set again."
            )
        self._spaces = {
            f"{kind}s": json.loads(metadata.get(f"{kind}_space") or "{}") for kind in ("observation", "action")
        }

    def column(self, key: str, streamed: bool = False) -> Column:
        """Open one key of a Minari data set for reading, in the shape that its space declares."""
        column = self._stored.column(key, streamed)
        space: Any = {"subspaces": self._spaces}
        for part in key.split("/"):
            inner = space.get("subspaces", {})
            space = inner.get(part, {}) if isinstance(inner, dict) else inner[int(part.removeprefix("_index_"))]

        def read(episode: int, rows: slice) -> Array:
            """Read some rows of one episode, in their declared shape."""
            values = column.read(episode, rows)
            return values.reshape(len(values), *space["shape"]) if "shape" in space else values

        return replace(column, read=read, discrete=space.get("type") in ("MultiDiscrete", "MultiBinary"))
