"""Episodes in an HDF5 file: a group for each, or flat arrays with their lengths, ends, ids or last steps."""

import logging
import re
from typing import Any

import numpy as np

from latentcert.readers.datasets.base import Column, Dataset, decoded_images, no_such_key, runs_of
from latentcert.readers.hdf5 import check_datasets, dataset_keys, is_group, read_rows, reading
from latentcert.readers.table import natural
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError, listed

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


def hdf5_dataset(file: Any, name: str) -> Dataset:
    with reading(name):
        if bounds := [key for key in _BOUNDS if key in file and not is_group(file[key])]:
            return _Flat(file, name, bounds)
        for container in (file.get("data"), file.get("episodes"), file):
            keys = [key for key in container if re.search(r"\d", key)] if is_group(container) else []
            if groups := [container[key] for key in sorted(keys, key=natural) if is_group(container[key])]:
                return _Grouped(groups, name)
        raise InputError(
            f"{name} does not say where its episodes end. It needs a numbered group for each, or one of the keys "
            f"{listed(_BOUNDS, len(_BOUNDS))}; it has {listed(dataset_keys(file), 20) or 'none'}. Arrays of "
            f'(episode, step, ...), or of one recording, can be given to certify_* as "{name}:key".'
        )


def _dataset(group: Any, key: str, place: str) -> Any:
    with reading(place):
        if not getattr(dataset := group.get(key), "shape", None):
            raise no_such_key(place, key, [each for each in dataset_keys(group) if group[each].shape])
    return dataset


def _values(dataset: Any, rows: slice, place: str) -> Array:
    values = read_rows(dataset, rows, place)
    if values.dtype.kind == "O" and len(values) and isinstance(values.flat[0], bytes):
        return values.astype(bytes)
    # Minari keeps JPEG files as rows of bytes: ragged ones, unless they happen to be of one size.
    packed = values.ndim == 2 and values.dtype == np.uint8 and values[:1, : len(_JPEG)].tobytes() == _JPEG
    return decoded_images((row.tobytes() for row in values), place) if packed or values.dtype.kind == "O" else values


class _Grouped(Dataset):
    def __init__(self, groups: list[Any], name: str) -> None:
        self.name, self._groups = name, groups
        names = [group.name.rpartition("/")[2] for group in groups]
        # By their numbers, the episodes fall into the same splits as they would from arrays.
        numbers = [str(int(re.findall(r"\d+", each)[-1])) for each in names]
        self.episodes = numbers if len(set(numbers)) == len(names) else names

    def column(self, key: str, streamed: bool) -> Column:
        places = [f"{self.name}:{group.name.lstrip('/')}" for group in self._groups]
        # Each open data set has a cache of its own, so none stays open for longer than it is read.
        datasets = [_dataset(group, key, place) for group, place in zip(self._groups, places, strict=True)]
        check_datasets(datasets, f"{self.name}:{key}", streamed)
        return Column(
            np.array([len(dataset) for dataset in datasets]),
            lambda episode, rows: _values(self._groups[episode][key], rows, f"{places[episode]}/{key}"),
        )


class _Flat(Dataset):
    def __init__(self, file: Any, name: str, bounds: list[str]) -> None:
        self.name, self._file, self._by = name, file, bounds[0]
        first, names = self._whole(self._by), None
        if self._by in _IDS:
            names, self._counts = runs_of(first, lambda row: f"{name}:{self._by}, row {row}")
        elif self._by in (*_LENGTHS, *_ENDS):
            self._counts = (first if self._by in _LENGTHS else np.diff(first, prepend=0)).astype(np.int64)
        else:
            self._counts = self._between_last_steps(bounds)
        if (self._counts < 0).any() or not self._counts.any():
            raise InputError(f"{name}:{self._by} gives no episode, or one of a negative length. Correct it.")
        self._starts = np.cumsum(self._counts) - self._counts
        if "ep_offset" in file and self._by in _LENGTHS:
            self._starts = self._whole("ep_offset").astype(np.int64)
            if len(self._starts) != len(self._counts) or (self._starts < 0).any():
                raise InputError(f"{name}:ep_offset does not give a first row for each of {self._by}. Correct it.")
        self.episodes = [str(each) for each in (range(len(self._counts)) if names is None else names)]

    def _whole(self, key: str) -> Array:
        dataset, place = _dataset(self._file, key, self.name), f"{self.name}:{key}"
        check_datasets([dataset], place)
        return read_rows(dataset, slice(0, len(dataset)), place).ravel()

    def _between_last_steps(self, keys: list[str]) -> Array:
        flags = {key: self._whole(key) for key in keys}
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
        inner = f"data/{key}" if key not in self._file and f"data/{key}" in self._file else key
        dataset, place = _dataset(self._file, inner, self.name), f"{self.name}:{inner}"
        check_datasets([dataset], place, streamed)
        if len(dataset) != (needed := int((self._starts + self._counts).max())):
            raise InputError(
                f"{place} has {len(dataset):,} rows, and by {self._by} the episodes have {needed:,}. "
                "Give one row for each step, and check that the file was written to its end."
            )

        def read(episode: int, rows: slice) -> Array:
            start = int(self._starts[episode])
            return _values(dataset, slice(start + rows.start, start + rows.stop), place)

        return Column(self._counts, read)
