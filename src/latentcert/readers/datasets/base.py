"""What every format gives: named episodes, and columns that are read a few rows at a time."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from latentcert.readers import limits
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError, listed

_KEYS_SHOWN = 40


@dataclass(frozen=True)
class Column:
    counts: Array
    """Its rows in each episode."""
    read: Callable[[int, slice], Array]
    """An episode's place among them all, and some of its rows → their values."""
    discrete: bool = False
    """Whether the data set declares its components to be labels."""


class Dataset(ABC):
    name: str
    episodes: list[str]

    @abstractmethod
    def column(self, key: str, streamed: bool) -> Column:
        """`streamed` says that its rows will be encoded, and not kept."""


def no_such_key(place: str, key: str, keys: Collection[str]) -> InputError:
    inside = [each for each in keys if each.startswith(key.rstrip("/") + "/")]
    if inside:
        return InputError(f'{place}: "{key}" is a group. Name one or several of {listed(inside, _KEYS_SHOWN)}.')
    return InputError(f'{place} has no key "{key}". Its keys are {listed(sorted(keys), _KEYS_SHOWN) or "none"}.')


def runs_of(ids: Array, place: Callable[[int], str]) -> tuple[Array, Array]:
    """The episodes of a flat log in their order, and their lengths. `place` names a row."""
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])
    first = np.unique(ids[starts], return_index=True)[1]
    if len(again := np.setdiff1d(np.arange(len(starts)), first)):
        row = int(starts[again[0]])
        raise InputError(
            f'{place(row)}: the episode "{ids[row]}" returns after others. Give each episode an id of its own, '
            "and keep its rows together, in time order."
        )
    return ids[starts], np.diff(np.r_[starts, len(ids)])


def decoded_images(files: Iterable[bytes], place: str) -> Array:
    try:
        return np.stack([np.asarray(Image.open(io.BytesIO(file), formats=("PNG", "JPEG"))) for file in files])
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{place} cannot be read as PNG or JPEG images of one size ({limits.first_line(error)}). Save it again."
        ) from None
