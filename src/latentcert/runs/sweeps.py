"""From a study's sweep to its cells."""

import itertools
import json
import math

from latentcert.runs.keys import dotted_keys
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError
from latentcert.schema.study import Study

_MOST_CELLS = 5_000
_SWEPT_TABLES = ("source.", "protocol.", "gates.")


def sweep_cells(study: Study) -> list[dict[str, Json]]:
    """Each cell's values on the axes. Without a sweep there is one cell, with no axes."""
    tables = [dotted_keys(table) for table in study.sweep] or [{}]
    for key, values in (axis for table in tables for axis in table.items()):
        if (key != "seed" and not key.startswith(_SWEPT_TABLES)) or key in ("source.kind", "protocol.diagnostics"):
            raise InputError(f'[[sweep]] cannot vary "{key}". Sweep seed, or a key of source, protocol or gates.')
        if not isinstance(values, list) or not values:
            raise InputError(f'[[sweep]] "{key}" is {values!r}. Give a list of one or more values.')
    total = sum(math.prod(map(len, table.values())) for table in tables)
    if total > _MOST_CELLS:
        raise InputError(f"[[sweep]] makes {total:,} cells; the limit is {_MOST_CELLS:,}. Split the study.")
    cells = [dict(zip(t, values, strict=True)) for t in tables for values in itertools.product(*t.values())]
    return list({json.dumps(cell, sort_keys=True, default=str): cell for cell in cells}.values())


def label(settings: dict[str, Json]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
