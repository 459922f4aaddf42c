"""Refusing a slip in the settings `columns` and `ignore`, which would silently change what a study reads."""

import difflib
from collections.abc import Iterable, Mapping

from latentcert.errors import InputError, listed
from latentcert.inputs.splits import LABELS
from latentcert.inputs.tables.cells import IGNORED, normalise
from latentcert.inputs.tables.table import Table

_NEAR, _MISSPELT = 0.5, 0.8
"""How alike two names are, for one to be suggested, and for one to be taken as a slip for the other."""


def require_named_columns(renamed: Mapping[str, str], tables: Iterable[Table | None]) -> None:
    """Refuse each name in `renamed` that none of a study's tables has, and each new name that misspells a label."""
    given = [table for table in tables if table is not None]
    written = {normalise(header): (header, table.name) for table in reversed(given) for header in table.headers}
    faults = []
    for theirs, ours in renamed.items():
        setting = f'source.{"ignore" if ours == IGNORED else "columns"} names "{theirs}"'
        if not given:
            faults.append(f"{setting}, but the study has no table. Remove it.")
        elif normalise(theirs) not in written:
            near = difflib.get_close_matches(normalise(theirs), written, 1, _NEAR)
            known = f"Known: {listed(sorted(header for header, _ in written.values()), 20)}."
            hint = 'Did you mean "{}", in {}?'.format(*written[near[0]]) if near else known
            faults.append(f"{setting}, which is no column of {' or '.join(table.name for table in given)}. {hint}")
        elif (new := normalise(ours)) not in LABELS and (near := difflib.get_close_matches(new, LABELS, 1, _MISSPELT)):
            faults.append(f'{setting} as "{ours}", which is no label. Did you mean "{near[0]}"?')
    if faults:
        raise InputError("\n".join(faults))
