"""Converting a user's actions and states to table columns, and actions back to the form that their model takes."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError, listed
from latentcert.inputs.arrays import read_as_stored
from latentcert.inputs.calling import as_given_type
from latentcert.inputs.combinations import Combinations
from latentcert.inputs.forest import MOST_ACTIONS
from latentcert.inputs.in_memory import as_mapping
from latentcert.inputs.observations import LOGGED_FORM, Observations
from latentcert.inputs.state import WHOLE_NUMBER
from latentcert.inputs.tables.cells import is_missing

_POINT_ZERO = re.compile(r"(?<=\d)\.0+$")
_FRACTION = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_JOINED = re.compile(r"\[(.*\|.*)\]", re.DOTALL)
_FORM = re.compile(r"(bool|u?int(?:8|16|32|64)|float(?:16|32|64)) \(([\d, ]*)\)")


def as_numpy(value: Any, name: str) -> Array:
    """Convert a path, tensor, series or list to a NumPy array. Whole numbers, text and masks stay as they are."""
    if isinstance(value, str | os.PathLike):
        return read_as_stored(Path(value), name)
    if as_mapping(value) is not None:
        raise InputError(f"{name} is a dictionary. Join its parts into one array, with a last axis of components.")
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
        if hasattr(value, "to_list") and "int" in str(value.dtype).lower() and np.asarray(value).dtype.kind == "f":
            # A column of whole numbers with a null would turn into floats, and so from labels into numbers.
            return np.array(value.to_list(), object)
        if np.ma.isMaskedArray(value):
            return value
        values = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        return np.stack(list(values)) if holds_vectors(values) else values
    except (ValueError, TypeError, RuntimeError):
        raise InputError(
            f"The rows of {name} differ in shape. Give one array, or a list with one for each episode."
        ) from None


def holds_vectors(values: Array) -> bool:
    """Whether an array is one column of objects that are all lists or arrays, as a data frame's may be."""
    is_column = values.dtype == object and values.ndim == 1 and len(values) > 0
    return is_column and all(isinstance(item, list | tuple) or getattr(item, "ndim", 0) for item in values)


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


def _are_joined(names: Iterable[str]) -> bool:
    """Whether labels are all joined, and of as many parts. Among any others, brackets are only text."""
    sizes = {len(_label_parts(name) or ()) for name in names}
    return len(sizes) == 1 and 0 not in sizes


def form_of(actions: Array) -> str | None:
    """The type and shape of actions, such as "float16 (2, 3)", if their columns would lose either."""
    is_label = actions.ndim == 1 and actions.dtype.kind != "f"
    is_plain = actions.ndim == 2 and (actions.dtype.kind in "iu" or actions.dtype in (np.float32, np.float64))
    return None if is_label or is_plain else f"{actions.dtype.name} {actions.shape[1:]}"


def discrete_actions(values: Array, count: int | None = None) -> Array:
    """Turn multi-discrete actions (n, ...) into one label a row, unless they have too many combinations.

    `count` is the number of combinations, where a space declares it.
    """
    rows = values.reshape(len(values), -1).astype(np.int64)
    if (count or len(np.unique(rows, axis=0))) > MOST_ACTIONS:
        return rows
    return rows[:, 0] if rows.shape[1] == 1 else np.array([joined_label(row) for row in rows.tolist()])


def as_columns(name: str, values: Array) -> dict[str, pl.Series]:
    """An array as table columns: one label a row as `name`; floats or several values a row as `name_0`, `name_1`, …

    Actions that are numbers keep their type, in which they later reach the user's code.
    """
    typed = name == "action" and (values.dtype.kind in "iu" or values.dtype == np.float32)
    if typed and values.ndim == 1 and values.dtype.kind != "f":
        return {name: pl.Series(values)}
    if values.ndim == 1 and values.dtype.kind != "f":
        return {name: pl.Series([_label(value) for value in values.tolist()], dtype=pl.String)}
    columns = values.reshape(len(values), math.prod(values.shape[1:])).T
    try:
        numbers = columns if typed else columns.astype(np.float64)
        return {f"{name}_{index}": pl.Series(column) for index, column in enumerate(numbers)}
    except (ValueError, TypeError):
        if name == "state":
            return {f"state_{index}": as_columns(name, column)[name] for index, column in enumerate(columns)}
        raise InputError(
            f"{name}s with several components must be numbers. Give labels as a dictionary of arrays, by name."
        ) from None


@dataclass(frozen=True)
class OwnActions:
    """Remembers the form in which a user gave their actions, to hand them to the user's model in that form."""

    known: Mapping[str, Any] = field(default_factory=dict)
    """The value that the user gave for each label. Any other label stays text."""
    dtype: np.dtype[Any] | None = None
    """The type of the numbers. Where a file has none, components take that of the representations."""
    shape: tuple[int, ...] = (-1,)
    """The shape of one continuous action."""
    order: tuple[int, ...] = ()
    """For each component in the user's order, its place among the stored ones. Empty if the two are the same."""
    levels: Mapping[int, Floats] = field(default_factory=dict)
    """For each stored component that is always a whole number, the sorted values that it takes."""
    combinations: Combinations | None = None
    """For actions with arguments, the values behind each label, which the user's code gets as a dictionary."""

    @classmethod
    def of_values(cls, values: Array) -> Self:
        """Note the form of actions that were given as an array: their shape, or the value behind each label."""
        dtype = values.dtype if values.dtype.kind in "iufb" else None
        if values.ndim > 1 or values.dtype.kind == "f":
            return cls(dtype=dtype, shape=values.shape[1:])
        known = {unicodedata.normalize("NFC", _label(value).strip()): value for value in set(values.tolist())}
        return cls({} if _are_joined(known) else known, dtype)

    @classmethod
    def of_table(cls, table: Observations) -> Self:
        """Note the form of a table's actions. Labels that are all numbers were given so, unless as typed text."""
        dtype = table.action_type
        if "action" not in table.rows.columns:
            shape: tuple[int, ...] = () if "action" in table.as_labels else (-1,)
            if form := _FORM.fullmatch(table.logged.get(LOGGED_FORM, "")):
                logged = tuple(map(int, re.findall(r"\d+", form[2])))
                numbers = table.rows.select("^action_.*$").drop_nulls().to_numpy()
                # The user may have changed the columns since.
                if math.prod(logged) == numbers.shape[1] and as_given_type(numbers, np.dtype(form[1])).dtype == form[1]:
                    dtype, shape = np.dtype(form[1]), logged
            return cls(dtype=dtype, shape=shape, order=table.order("action_"))
        names: list[str] = table.rows["action"].drop_nulls().unique().to_list()
        if {name.lower() for name in names} <= {"true", "false"}:
            return cls({name: name.lower() == "true" for name in names})
        if any(map(_label_parts, names)) and not _are_joined(names):
            return cls({name: name for name in names})
        if dtype is not None and dtype.kind == "U":
            return cls()
        # A root's empty cell turns a column of whole numbers into floats, which are then saved as "1.0".
        if all(WHOLE_NUMBER.fullmatch(plain_label(name)) for name in names):
            return cls({name: int(plain_label(name)) for name in names}, dtype if dtype and dtype.kind != "f" else None)
        return cls({name: float(name) for name in names}) if all(map(_FRACTION.fullmatch, names)) else cls()

    def taking(self, tables: Sequence[pl.DataFrame]) -> Self:
        """A copy that knows which components are whole numbers in all these tables of observations."""
        levels = {}
        for place, name in enumerate(sorted(name for name in tables[0].columns if name.startswith("action_"))):
            taken = pl.concat([table[name] for table in tables]).drop_nulls()
            if len(taken) and (taken == taken.round()).all():
                levels[place] = taken.unique().sort().to_numpy()
        return replace(self, levels=levels)

    def _value(self, name: str) -> Any:
        """The user's own value for an action's label; for a joined label, an array of its parts."""
        parts = _label_parts(name)
        if name in self.known or parts is None:
            return self.known.get(name, name)
        return np.array([self.known.get(part, int(part) if WHOLE_NUMBER.fullmatch(part) else part) for part in parts])

    def _components(self, actions: Array, frames: Array) -> Array:
        """A copy of stored components (..., components) in the user's order and type.

        A drawn action may fall between the whole numbers that a component takes, and then becomes the nearest.
        """
        actions = np.array(actions, np.float64)
        for place, levels in self.levels.items():
            actions[..., place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, actions[..., place])]
        if self.order:
            # A stride joins several actions, each of which has this order.
            actions = actions.reshape(-1, len(self.order))[:, self.order].reshape(actions.shape)
        dtype = self.dtype or (frames.dtype if frames.dtype.kind == "f" else actions.dtype)
        return actions.astype(dtype) if dtype.kind == "f" else as_given_type(actions, dtype)

    def for_predictor(self, predictor: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Wrap a one-step predictor so that it gets the user's own action: one label, or an array (n, components)."""

        def call(h: Array, action: str | Array) -> Any:
            """Call the predictor with the user's own value for the action."""
            if not isinstance(action, str):
                return predictor(h, self._components(action, h))
            if self.combinations:
                return predictor(h, self.combinations.one(action))
            value = self._value(action)
            return predictor(h, np.tile(value, (len(h), 1)) if isinstance(value, np.ndarray) else value)

        return call

    def as_given(self, actions: Array, frames: Array) -> Any:
        """Stored actions (n, steps, ...) in the user's own values, type and shape. With arguments, a dictionary."""
        if self.combinations:
            return self.combinations.as_given(actions)
        if actions.dtype.kind == "f":
            return self._components(actions, frames).reshape(*actions.shape[:2], *self.shape)
        names, index = np.unique(actions, return_inverse=True)
        own = [self._value(name) for name in names]
        if len({np.shape(each) for each in own}) > 1:
            raise InputError(
                f"The actions {listed(names.tolist())} have different numbers of parts, so they form no array. Give "
                'labels without "|" in brackets.'
            )
        values = np.array(own)
        values = as_given_type(values, self.dtype) if values.dtype.kind == "i" else values
        return values[index.reshape(actions.shape)]

    def as_stored(self, components: Floats) -> Floats:
        """Components (..., components) in the user's order, put in the stored one."""
        if not self.order:
            return components
        return components.reshape(-1, len(self.order))[:, np.argsort(self.order)].reshape(components.shape)

    def knowing(self, labels: Iterable[str]) -> Self:
        """A copy that gives these labels as whole numbers too, if the user's are, though the log may lack them."""
        if not any(type(value) is int for value in self.known.values()):
            return self
        return replace(
            self, known={**{label: int(label) for label in labels if WHOLE_NUMBER.fullmatch(label)}, **self.known}
        )


def plain_label(name: str) -> str:
    """A label without what differs between ways of saving it: "1.0" is "1", and "True" is "true"."""
    return name.lower() if name.lower() in ("true", "false") else _POINT_ZERO.sub("", name)
