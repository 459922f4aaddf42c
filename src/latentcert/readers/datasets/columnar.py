"""Episodes in Parquet or Arrow files, whose columns hold lists, records or image files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.readers import limits
from latentcert.readers.datasets.base import Column, Dataset, decoded_images, no_such_key, runs_of
from latentcert.readers.parquet import check_extent
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError

_WINDOW_BYTES = 2**26


@dataclass(frozen=True)
class _File:
    path: Path
    name: str

    @contextmanager
    def scan(self) -> Iterator[pl.LazyFrame]:
        limits.check_file(self.path)
        try:
            with self.path.open("rb") as stream:
                yield pl.scan_parquet(stream) if self.path.suffix == ".parquet" else pl.scan_ipc(stream)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise InputError(
                f"{self.name} is cut short or damaged ({limits.first_line(error)}). Copy or save it again."
            ) from None

    def rows(self) -> int:
        with self.scan() as scan:
            count: int = scan.select(pl.len()).collect().item()
            check_extent(count, len(scan.collect_schema()), self.path.stat().st_size, self.name)
        return count

    def read(self, key: str, start: int = 0, count: int | None = None) -> pl.Series:
        with self.scan() as scan:
            columns = dict(_leaves(scan.collect_schema()))
            if key not in columns:
                raise no_such_key(self.name, key, columns)
            return scan.select(columns[key]).slice(start, count).collect().to_series()


def _leaves(schema: Mapping[str, pl.DataType], record: pl.Expr | None = None) -> Iterator[tuple[str, pl.Expr]]:
    """Each column by its key. A record's fields are `column/field`, and an image is its file's bytes."""
    for name, dtype in schema.items():
        column = pl.nth(list(schema).index(name)) if record is None else record.struct.field(name)
        fields: Any = dtype.to_schema() if isinstance(dtype, pl.Struct) else None
        if fields is None or set(fields) == {"bytes", "path"}:
            yield name, column if fields is None else column.struct.field("bytes")
        else:
            yield from ((f"{name}/{key}", inner) for key, inner in _leaves(fields, column))


def _as_array(cells: pl.Series, place: str) -> Array:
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
        cells = pl.Series(lists.list.to_array(shape[-1]).reshape((-1,)))
    return cells.to_numpy().reshape(shape)


class Columnar(Dataset):
    """The rows of its files, end to end, are the episodes' steps."""

    def __init__(self, folder: Path, paths: Sequence[Path], episode: str | None, step: str | None = None) -> None:
        """Without a column for the `episode`, a file's is the name of its folder."""
        self.name = folder.name
        self._files = [_File(path, path.relative_to(folder.parent).as_posix()) for path in paths]
        self._edges = np.cumsum([0, *(file.rows() for file in self._files)])
        if not self._edges[-1]:
            raise InputError(f"{folder} holds no rows of data. Check that it was copied whole.")
        by_folder = np.repeat([path.parent.name for path in paths], np.diff(self._edges))
        names, self._counts = runs_of(by_folder if episode is None else self._whole(episode), self._place)
        self._starts, self.episodes = np.cumsum(self._counts) - self._counts, [str(name) for name in names]
        if step is not None:
            steps = self._whole(step)
            if len(jumps := np.setdiff1d(np.flatnonzero(np.diff(steps) != 1) + 1, self._starts)):
                raise InputError(
                    f"{self._place(jumps[0])}: {step} jumps from {steps[jumps[0] - 1]} to {steps[jumps[0]]}. "
                    "Add the missing steps, or start a new episode here."
                )

    def _whole(self, key: str) -> Array:
        return np.concatenate([_as_array(file.read(key), f"{file.name}, {key}").ravel() for file in self._files])

    def _located(self, row: int) -> tuple[int, int]:
        index = int(np.searchsorted(self._edges, row, side="right")) - 1
        return index, int(row - self._edges[index])

    def _place(self, row: int) -> str:
        index, own = self._located(row)
        return f"{self._files[index].name}, row {own + 1}"

    def column(self, key: str, streamed: bool) -> Column:
        self._files[0].read(key, 0, 0)
        # A file is decoded in windows, which many short episodes share and which a long one does not fill.
        sizes = [
            max(1, int(rows * _WINDOW_BYTES // file.path.stat().st_size))
            for file, rows in zip(self._files, np.diff(self._edges), strict=True)
        ]
        window = lru_cache(1)(lambda index, number: self._files[index].read(key, number * sizes[index], sizes[index]))

        def read(episode: int, rows: slice) -> Array:
            row, stop, pieces = self._starts[episode] + rows.start, self._starts[episode] + rows.stop, []
            while row < stop:
                index, own = self._located(row)
                number, offset = divmod(own, sizes[index])
                cells = window(index, number).slice(offset, int(stop - row))
                pieces.append(_as_array(cells, f'{self._place(row)}, "{key}"'))
                row += len(cells)
            return np.concatenate(pieces)

        return Column(self._counts, read)
