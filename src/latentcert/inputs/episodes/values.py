"""Converting a user's actions and states to table columns, and actions back to the form that their model takes."""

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
    """Convert a path, tensor, series or list to a NumPy array. Whole numbers, text and masks stay as they are."""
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


def require_complete(values: Array, name: str, place: Callable[[int], str]) -> Array:
    """An array without its mask. Refuses a masked, None or non-finite value, whose row `place` names."""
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


def _label(value: object) -> str:
    """A value as the text of a label. Bytes are decoded."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def joined_label(parts: Iterable[object]) -> str:
    """Join the components of a discrete action, or the actions within a stride, into one label such as "[0|1]"."""
    return f"[{'|'.join(part for each in map(_label, parts) for part in _label_parts(each) or [each])}]"


def _label_parts(name: str) -> list[str] | None:
    """The parts of a joined label such as "[0|1]", or None for a plain label."""
    return joined[1].split("|") if (joined := _JOINED.fullmatch(name)) else None


def discrete_actions(values: Array, count: int | None = None) -> Array:
    """Turn multi-discrete actions (n, ...) into one label a row, unless they have too many combinations.

    `count` is the number of combinations, where a space declares it.
    """
    rows = values.reshape(len(values), -1).astype(np.int64)
    if (count or len(np.unique(rows, axis=0))) > MOST_ACTIONS:
        return rows
    return rows[:, 0] if rows.shape[1] == 1 else np.array([joined_label(row) for row in rows.tolist()])


def as_columns(name: str, values: Array) -> dict[str, pl.Series]:
    """An array as table columns: one label a row as `name`; floats or several values a row as `name_0`, `name_1`, …"""
    if values.ndim == 1 and values.dtype.kind != "f":
        return {name: pl.Series([_label(value) for value in values.tolist()], dtype=pl.String)}
    columns = values.reshape(len(values), math.prod(values.shape[1:])).T
    try:
        return {f"{name}_{index}": pl.Series(column) for index, column in enumerate(columns.astype(np.float64))}
    except (ValueError, TypeError):
        if name == "state":
            return {f"state_{index}": as_columns(name, column)[name] for index, column in enumerate(columns)}
        raise InputError(f"{name}s with several components must be numbers. Join labels into one text.") from None


@dataclass(frozen=True)
class OwnActions:
    """Remembers the form in which a user gave their actions, to hand them to the user's model in that form."""

    known: Mapping[str, Any] = field(default_factory=dict)
    """The value that the user gave for each label. Any other label stays text."""
    shape: tuple[int, ...] = (-1,)
    """The shape of one continuous action."""
    whole_numbers: bool = False
    """Whether a continuous action's components were given as integers."""
    joined_as_floats: bool = False
    """Whether a predictor gets the whole numbers of a joined label as floats."""

    @classmethod
    def of_values(cls, values: Array) -> Self:
        """Note the form of actions that were given as an array: their shape, or the value behind each label."""
        if values.ndim > 1 or values.dtype.kind == "f":
            return cls(shape=values.shape[1:], whole_numbers=values.dtype.kind in "iu")
        return cls({unicodedata.normalize("NFC", _label(value).strip()): value for value in set(values.tolist())})

    @classmethod
    def of_labels(cls, names: Collection[str]) -> Self:
        """Infer the form of actions from a table's labels: booleans or integers if all are such, and else text."""
        if {name.lower() for name in names} <= {"true", "false"}:
            return cls({name: name.lower() == "true" for name in names})
        return cls({name: int(name) for name in names} if all(map(WHOLE_NUMBER.fullmatch, names)) else {})

    def _value(self, name: str) -> Any:
        """The user's own value for an action's label; for a joined label, an array of its parts."""
        parts = _label_parts(name)
        if name in self.known or parts is None:
            return self.known.get(name, name)
        return np.array([self.known.get(part, int(part) if WHOLE_NUMBER.fullmatch(part) else part) for part in parts])

    def for_predictor(self, predictor: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap a one-step predictor so that it gets the user's own action: one label, or an array (n, components)."""

        def call(h: Array, action: str | Array) -> Any:
            """Call the predictor with the user's own value for the action."""
            if not isinstance(action, str):
                return predictor(h, action)
            value = self._value(action)
            if isinstance(value, np.ndarray):
                as_floats = self.joined_as_floats and value.dtype.kind == "i"
                value = np.tile(value.astype(h.dtype) if as_floats else value, (len(h), 1))
            return predictor(h, value)

        return call

    def for_model(self, model: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap a world model so that it gets the actions (n, steps, ...) in the user's own type and shape."""

        def call(context: Array, actions: Array) -> Any:
            """Call the model with the user's own values for the actions."""
            if actions.dtype.kind == "f":
                actions = actions.astype(np.int64) if self.whole_numbers else actions
                return model(context, actions.reshape(*actions.shape[:2], *self.shape))
            names, index = np.unique(actions, return_inverse=True)
            return model(context, np.array([self._value(name) for name in names])[index.reshape(actions.shape)])

        return call
