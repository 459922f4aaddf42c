"""Finding the header among a file's first rows, and turning the user's column names into ours."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from latentcert.readers.cells import blank
from latentcert.readers.limits import check_columns
from latentcert.schema.errors import InputError

IGNORED = "(ignored)"
"""A column that is renamed to this is dropped."""
_PANDAS_UNNAMED = re.compile(r"unnamed:_\d+(\.\d+)?")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def normalise(header: str) -> str:
    """Lower case, with underscores for spaces and hyphens. NumPy starts a header with "#"."""
    bare = unicodedata.normalize("NFC", header).strip().lstrip("\ufeff").removeprefix("# ")
    return "_".join(bare.lower().split()).replace("-", "_")


def is_saved_index(header: str) -> bool:
    """What pandas and polars call the row numbers of a frame that was saved with them."""
    name = normalise(header)
    return name in ("", "unnamed:_0") or bool(_PANDAS_INDEX.fullmatch(name)) or name.startswith("unnamed:_0.")


class Naming:
    """The columns that we look for, and what the user calls them."""

    def __init__(self, expected: Collection[str], columns: Mapping[str, str]) -> None:
        self._plain = {normalise(name) for name in expected if not name.endswith("*")}
        self._prefixes = tuple(normalise(name[:-1]) for name in expected if name.endswith("*"))
        self._renamed = {normalise(theirs): normalise(ours) for theirs, ours in columns.items()}

    def ours(self, header: str) -> str:
        name = normalise(header)
        return self._renamed.get(name, name)

    def matches(self, row: Sequence[str | None]) -> int:
        """How many of the expected names and patterns this row holds."""
        names = {self.ours(cell) for cell in row if cell}
        patterns = sum(any(name.startswith(prefix) for name in names) for prefix in self._prefixes)
        return len(names & self._plain) + patterns

    def likeness(self, row: Sequence[str | None]) -> tuple[int, int]:
        """Greatest for the header. With nothing recognised, the fullest row serves to name what is there."""
        matches = self.matches(row)
        filled = sum(bool(cell and cell.strip()) for cell in row)
        return matches, min(filled, 2) if matches else filled

    def apply(self, columns: Sequence[pl.Series], headers: Sequence[str], name: str) -> pl.DataFrame:
        """The columns under our names, less the empty unnamed ones and a saved index."""
        check_columns(len(headers), name)
        kept: dict[str, pl.Series] = {}
        written: dict[str, str] = {}
        for position, (header, cells) in enumerate(zip(headers, columns, strict=True), start=1):
            ours = self.ours(header)
            if ours == IGNORED or _PANDAS_INDEX.fullmatch(ours):
                continue
            if not ours or _PANDAS_UNNAMED.fullmatch(ours):
                if kept and not (empty := blank(cells)).all():
                    raise InputError(
                        f'{name}: column {position} holds "{cells.filter(~empty)[0]}" but has no header. '
                        "Name the column or delete it."
                    )
                continue
            if ours in kept:
                raise InputError(
                    f'{name}: the columns "{written[ours]}" and "{header}" both mean "{ours}". Rename or delete one.'
                )
            kept[ours], written[ours] = cells, header
        return pl.DataFrame(kept)
