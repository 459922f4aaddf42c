"""Reads a cell's parts, and checks them against what was frozen."""

from latentcert.audit.cell import Cell
from latentcert.audit.closure.answers import check_answers
from latentcert.audit.forest import Forest, state_labels
from latentcert.audit.parts import check_forests

_MOST_TUPLES = 20_000


def read_parts(cell: Cell) -> tuple[dict[str, Forest], list[str]]:
    """The parts, and the state labels of train and dev."""
    bundles = {part: cell.bundle("loaded", part) for part in cell.parts}
    tables = {part: bundle.tables["observations"] for part, bundle in bundles.items()}
    known = [state_labels(tables[part]) for part in ("train", "dev")]
    labels = sorted({label for column in known if column is not None for label in column.drop_nulls().unique()})
    if len(labels) > _MOST_TUPLES and "state" not in tables["train"].columns:
        labels = []
    parts = {part: Forest(bundle, labels, cell.protocol["sources"] == "roots") for part, bundle in bundles.items()}
    check_forests(cell, parts)
    for part, forest in parts.items():
        check_answers(forest, cell.about("loaded", part))
    return parts, labels
