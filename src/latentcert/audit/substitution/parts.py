"""The stored parts: that they are held out from each other, and which of their rows and queries are read."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.checks.arrays import Array, Bundle

EVIDENCE, RESPONSES = "test_evidence", "test_responses"


def bridge(cell: Cell) -> list[int]:
    """Its places among the sorted queries."""
    queries, (first, second) = cell.bundle("loaded", "train").facts["queries"], cell.protocol["panels"]
    named = cell.protocol.get("bridge") or set(queries) - {*first, *second}
    return sorted(map(queries.index, named))


def take(part: Bundle, rows: Array) -> Bundle:
    arrays = {name: array[rows] for name, array in part.arrays.items() if not name.startswith("survey/")}
    return Bundle(arrays, {"entities": part.tables["entities"][rows]}, part.facts)


def on_bridge(cell: Cell, part: Bundle) -> Bundle:
    """For a part that has the responses to every query."""
    return Bundle(part.arrays | {"responses": part.arrays["responses"][:, bridge(cell)]}, part.tables, part.facts)


def check_parts(cell: Cell) -> None:
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    folds = cell.protocol.get("folds")
    cell.check_parts(
        {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()},
        {
            column: {part: table[column] for part, table in entities.items() if part != RESPONSES}
            for column in (() if folds else ("entity", "group"))
        },
    )
    here, (first, second) = cell.findings.about("frozen.json"), cell.protocol["panels"]
    here.require(not set(first) & set(second), "the panels share a query")
    here.require(not {*first, *second} & set(cell.protocol.get("bridge") or ()), "the bridge has a query of a panel")
    if RESPONSES in entities:
        same = entities[RESPONSES].equals(entities[EVIDENCE])
        cell.about("loaded", RESPONSES).require(same, f"its entities are not those of {EVIDENCE}")
    if folds:
        with cell.findings.verifying("Folds that share no group, and are the same in every part: {}.", folds):
            _check_folds(cell, entities["train"], folds)
            for part in cell.parts[1:]:
                _check_copy(cell, part)


def _check_folds(cell: Cell, entities: pl.DataFrame, folds: int) -> None:
    here = cell.about("loaded", "train")
    here.require(folds >= 3, "under three folds leave none to train on")
    here.require(entities["entity"].is_unique().all(), "holds an entity twice")
    found = entities["fold"].unique().sort().to_list()
    if len(found) != folds or found != list(range(folds)):
        raise here.fatal(f"its folds are not the {folds} that frozen.json fixed")
    torn = entities.filter(pl.col("fold").n_unique().over("group") > 1)["group"].unique().sort()
    if len(torn):
        here.fault(f'the group "{torn[0]}" lies in two folds ({len(torn)} in all)')


def _check_copy(cell: Cell, name: str) -> None:
    """An entity with other values, or another fold, in one part could be scored by a fit that saw it."""
    part, train, here = cell.bundle("loaded", name), cell.bundle("loaded", "train"), cell.about("loaded", name)
    here.require(part.tables["entities"].equals(train.tables["entities"]), "its entities or folds are not train's")
    due = cell.bundle("loaded", "dev").arrays | (on_bridge(cell, train) if name == RESPONSES else train).arrays
    for key, array in part.arrays.items():
        same = key in due and np.array_equal(array, due[key], equal_nan=True)
        here.require(same, f"the array {key} is not that of the other parts")
