"""Actions and states: from what the user gave to a table's columns, and from their labels back."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.arrays import read_as_stored
from latentcert.inputs.forest import MOST_ACTIONS
from latentcert.inputs.state import WHOLE_NUMBER
from latentcert.inputs.tables.cells import is_missing

_JOINED = re.compile(r"\[(.*\|.*)\]", re.DOTALL)


def as_numpy(value: Any, name: str) -> Array:
    """Whole numbers and text stay as they are, and so does a mask."""
    if isinstance(value, str | os.PathLike):
        return read_as_stored(Path(value), name)
    if isinstance(value, Mapping):
        raise InputError(f"{name} is a dictionary. Join its parts into one array, with a last axis of components.")
    try:
        if hasattr(value, "detach"):
            # Some devices have no float64, so the values leave theirs first.
            value = value.detach().cpu()
            return (value.double() if value.is_floating_point() else value).numpy()
        if hasattr(value, "to_list") and "int" in str(value.dtype).lower() and np.asarray(value).dtype.kind == "f":
            # A column of whole numbers with a null would turn into floats, and so from labels into numbers.
            return np.array(value.to_list(), object)
        return (
            value if np.ma.isMaskedArray(value) else np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        )
    except (ValueError, TypeError, RuntimeError):
        raise InputError(
            f"The rows of {name} differ in shape. Give one array, or a list with one for each episode."
        ) from None


def complete(values: Array, name: str, place: Callable[[int], str]) -> Array:
    """Plain values. A masked or absent one is refused, since it would pass for a label."""
    plain, missing = np.ma.getdata(values), np.ma.getmaskarray(values)
    if plain.dtype.kind == "O":
        missing = missing | np.fromiter(map(is_missing, plain.flat), bool).reshape(plain.shape)
        if any(isinstance(item, Mapping | list | np.ndarray) for item in plain.flat):
            raise InputError(f"{name} holds dictionaries or lists. Join their parts into one array of components.")
    elif plain.dtype.kind == "f":
        missing = missing | ~np.isfinite(plain)
    elif plain.dtype.kind not in "iubUST":
        raise InputError(f"{name} has the type {plain.dtype}. Give labels, or real numbers.")
    if missing.any():
        row = int(np.argwhere(missing)[0, 0])
        raise InputError(
            f"{name}, {place(row)}: the value is masked, None or not finite. Fill it in, or end the episode before it. "
            "If it is padding, give lengths."
        )
    # Objects that are all numbers were so only for a None beside them.
    is_numeric = plain.dtype.kind == "O" and all(isinstance(item, int | float | np.number) for item in plain.flat)
    return np.array(plain.tolist()) if is_numeric else plain


def label(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def joined_label(parts: Iterable[object]) -> str:
    """One label for several: the components of a discrete action, or the actions within a stride."""
    return f"[{'|'.join(part for each in map(label, parts) for part in _parts(each) or [each])}]"


def _parts(name: str) -> list[str] | None:
    return joined[1].split("|") if (joined := _JOINED.fullmatch(name)) else None


def discrete_actions(values: Array, count: int | None = None) -> Array:
    """(n, ...) components that are declared to be labels, as one label a row. Too many stay numbers."""
    rows = values.reshape(len(values), -1).astype(np.int64)
    if (count or len(np.unique(rows, axis=0))) > MOST_ACTIONS:
        return rows
    return rows[:, 0] if rows.shape[1] == 1 else np.array([joined_label(row) for row in rows.tolist()])


def described(name: str, values: Array) -> dict[str, pl.Series]:
    """One value a row as the column `name`; floats, or several numbers a row, as `name_0`, `name_1`, …"""
    if values.ndim == 1 and values.dtype.kind != "f":
        return {name: pl.Series([label(value) for value in values.tolist()], dtype=pl.String)}
    columns = values.reshape(len(values), math.prod(values.shape[1:])).T
    try:
        return {f"{name}_{index}": pl.Series(column) for index, column in enumerate(columns.astype(np.float64))}
    except (ValueError, TypeError):
        if name == "state":
            return {f"state_{index}": described(name, column)[name] for index, column in enumerate(columns)}
        raise InputError(f"{name}s with several components must be numbers. Join labels into one text.") from None


@dataclass(frozen=True)
class OwnActions:
    """How a user's own code gets the actions."""

    known: Mapping[str, Any] = field(default_factory=dict)
    """Each label → the value that the user gave. Any other label stays text."""
    shape: tuple[int, ...] = (-1,)
    """Of a continuous action."""
    whole_numbers: bool = False
    """Whether its components were given as integers."""
    joined_as_floats: bool = False

    @classmethod
    def of_values(cls, values: Array) -> Self:
        if values.ndim > 1 or values.dtype.kind == "f":
            return cls(shape=values.shape[1:], whole_numbers=values.dtype.kind in "iu")
        return cls({unicodedata.normalize("NFC", label(value).strip()): value for value in set(values.tolist())})

    @classmethod
    def of_labels(cls, names: Collection[str]) -> Self:
        """A table's labels are text. Where all are whole numbers they become such, to index an embedding."""
        if {name.lower() for name in names} <= {"true", "false"}:
            return cls({name: name.lower() == "true" for name in names})
        return cls({name: int(name) for name in names} if all(map(WHOLE_NUMBER.fullmatch, names)) else {})

    def _value(self, name: str) -> Any:
        if name in self.known or (parts := _parts(name)) is None:
            return self.known.get(name, name)
        return np.array([self.known.get(part, int(part) if WHOLE_NUMBER.fullmatch(part) else part) for part in parts])

    def for_predictor(self, predictor: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """It gets one plain label, or (n, components)."""

        def call(h: Array, action: str | Array) -> Any:
            if isinstance(action, str) and isinstance(action := self._value(action), np.ndarray):
                as_floats = self.joined_as_floats and action.dtype.kind == "i"
                action = np.tile(action.astype(h.dtype) if as_floats else action, (len(h), 1))
            return predictor(h, action)

        return call

    def for_model(self, model: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """It gets (n, steps, ...)."""

        def call(context: Array, actions: Array) -> Any:
            if actions.dtype.kind == "f":
                actions = actions.astype(np.int64) if self.whole_numbers else actions
                return model(context, actions.reshape(*actions.shape[:2], *self.shape))
            names, index = np.unique(actions, return_inverse=True)
            return model(context, np.array([self._value(name) for name in names])[index.reshape(actions.shape)])

        return call
