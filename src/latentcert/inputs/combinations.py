"""Actions with arguments. Each combination of values becomes one label, such as "verb=pour, source=2, target=5"."""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Json
from latentcert.errors import InputError
from latentcert.inputs.state import WHOLE_NUMBER
from latentcert.inputs.tables.cells import is_missing
from latentcert.inputs.tables.table import Table

MOST_COMBINATIONS = 1_024
_MOST_FRACTIONS = 16


@dataclass(frozen=True)
class Combinations:
    """The combinations of a verb and its arguments that some actions take. A verb is one more name, like any other."""

    values: Mapping[str, Mapping[str, str]]
    """For each label, in sorted order, the text of its value under each name. A blank is left out."""
    given: Mapping[str, Array]
    """For each name, in the user's order, each label's value as the user gave it, blanks included."""

    @classmethod
    def of(cls, given: Mapping[str, Array], name: str) -> tuple[Self, pl.Series]:
        """The combinations in some flat arrays of values, and each row's label. That is null if all are blank."""
        texts = pl.DataFrame({key: _texts(values) for key, values in given.items()})
        for column in texts:
            numbers = column.unique().cast(pl.Float64, strict=False).drop_nulls()
            if (numbers % 1 != 0).sum() > _MOST_FRACTIONS:
                raise InputError(
                    f'{name}: the argument "{column.name}" takes {len(numbers):,} different numbers, and arguments are '
                    "labels. Round it to a few, or give the whole action as numbers, with one-hot labels."
                )
        labels = _joined(texts)
        first = texts.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        firsts = (first & labels.is_not_null()).arg_true()
        rows = firsts.gather(labels.gather(firsts).arg_sort()).to_numpy()
        if len(rows) > MOST_COMBINATIONS:
            raise InputError(
                f"{name} has {len(rows):,} different combinations of arguments; the limit is {MOST_COMBINATIONS:,}. "
                "Keep the episodes of fewer values, or give each argument as one-hot components of a continuous action."
            )
        distinct = labels.gather(rows)
        if len(twice := distinct.filter(distinct.is_duplicated())):
            raise InputError(f'{name}: two combinations are both written "{twice[0]}". Give values without "=".')
        values = ({key: text for key, text in row.items() if text is not None} for row in texts[rows].to_dicts())
        return cls(dict(zip(distinct, values, strict=True)), {key: each[rows] for key, each in given.items()}), labels

    @classmethod
    def of_table(cls, table: Table, is_text: Callable[[str], bool]) -> tuple[Self, pl.Series]:
        """The same for a table's `action_*` columns. `is_text` says whether the user gave a column as text."""
        columns = [column for column in table.columns if column.startswith("action_")]
        return cls.of({c.removeprefix("action_"): _typed(table, c, is_text(c)) for c in columns}, table.name)

    def facts(self, labels: pl.Series) -> Json:
        """The values of each combination among these labels, as a part of a run stores them."""
        return {label: dict(self.values[label]) for label in labels.drop_nulls().unique().sort()}

    def as_given(self, labels: Array) -> dict[str, Array]:
        """The user's own values for some labels: by name, an array of the labels' shape."""
        distinct, index = np.unique(labels, return_inverse=True)
        places = {label: place for place, label in enumerate(self.values)}
        rows = np.array([places[label] for label in distinct], np.int64)[index.reshape(labels.shape)]
        return {key: values[rows] for key, values in self.given.items()}

    def one(self, label: str) -> dict[str, Any]:
        """The user's own values for one label, as plain Python values by name."""
        return {key: values.tolist()[0] for key, values in self.as_given(np.array([label])).items()}

    def labels_of(self, given: Mapping[str, Array]) -> Array:
        """The label of each row of some flat arrays of values, which have every name."""
        return _joined(pl.DataFrame({key: _texts(given[key]) for key in self.given})).to_numpy()


def value_name(name: str, value: str) -> str:
    """How one value is written, in a label and in a check's scope."""
    return f"{name}={value}"


def _joined(texts: pl.DataFrame) -> pl.Series:
    """Each row's label: the names and values that are not blank, in the order of the columns."""
    named = [pl.lit(value_name(column.name, "")) + column for column in texts]
    return pl.select(pl.concat_str(named, separator=", ", ignore_nulls=True).replace("", None)).to_series()


def _texts(values: Array) -> pl.Series:
    """Some values as the text of labels. None, NaN, a masked value and empty text are blanks, and become null."""
    return pl.Series([_text(value) for value in values.tolist()], dtype=pl.String)


def _text(value: Any) -> str | None:
    """One value as the text of a label, or None for a blank. A whole float is written as the whole number."""
    if is_missing(value):
        return None
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).strip()) or None


def _typed(table: Table, column: str, is_text: bool) -> Array:
    """A column of labels in the user's own type. With a blank among them, they are objects, and it is None."""
    cells, texts = table.cells[column], table.names(column)
    if cells.dtype.is_integer() or cells.dtype == pl.Boolean:
        return np.array(cells.to_list(), object) if cells.has_nulls() else cells.to_numpy()
    if not is_text and all(map(WHOLE_NUMBER.fullmatch, texts.drop_nulls().unique())):
        return np.array([None if text is None else int(text) for text in texts], object)
    return np.array((cells.fill_nan(None) if cells.dtype.is_float() else texts).to_list(), object)
