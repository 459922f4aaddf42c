"""The entities of a substitution or execution study, with their categories, groups and splits."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from latentcert.readers.table import Table
from latentcert.readers.tables import read_table
from latentcert.schema.errors import InputError, listed
from latentcert.sources.splits import assign_splits, read_splits, refuse_straddling

_COLUMNS = ("entity", "category", "group", "split", "attribute_*")


def read_entities_table(origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> Table:
    return read_table(origin, name, expected=_COLUMNS, columns=columns, encoding=encoding)


def settle_entities(table: Table | None, measured: Collection[str], seed: int, shares: Sequence[int]) -> pl.DataFrame:
    """One row an entity, sorted by name: `entity`, `category` (may be null), `group`, `split`, `attribute_*`.

    It holds the `measured` entities, and any that only the table lists, for the caller to report or drop.
    """
    if table is None:
        names = pl.Series("entity", sorted(measured), pl.String)
        rows = pl.DataFrame(names).with_columns(category=pl.lit(None, pl.String), group=names)
    else:
        rows = _described(table)
        if unlisted := sorted(set(measured) - set(rows["entity"])):
            raise InputError(f"{table.name} has no row for {listed(unlisted, 50)}. Add one for each measured entity.")
    if "split" not in rows.columns:
        rows = rows.with_columns(assign_splits(rows["group"], rows["category"], seed, shares))
    return rows.sort("entity")


def _described(table: Table) -> pl.DataFrame:
    names = table.text("entity", required=True)
    if len(repeats := (~names.is_first_distinct()).arg_true()):
        raise InputError(f'{table.place(repeats[0])}: the entity "{names[repeats[0]]}" is listed twice. Keep one row.')
    groups = table.text("group").fill_null(names) if table.has("group") else names
    rows = pl.DataFrame({"entity": names, "group": groups}).with_columns(
        category=table.text("category") if table.has("category") else pl.lit(None, pl.String)
    )
    if table.has("split"):
        table.text("split", required=True)
        rows = rows.with_columns(split=read_splits(table))
        refuse_straddling(table, groups, rows["split"])
    attributes = table.starting("attribute_")
    return rows.with_columns(pl.Series(n, v) for n, v in zip(attributes, table.numbers(attributes).T, strict=True))


def entity_counts(entities: pl.DataFrame, split: str) -> dict[str, int]:
    rows = entities.filter(split=split)
    return {"entities": rows.height, "groups": rows["group"].n_unique()}


def after_dropping(count: int) -> str:
    return f'That is after missing = "drop" left out {count} that lack a measurement. ' if count else ""


def require_entities(entities: pl.DataFrame, least: Mapping[str, int], dropped: int = 0) -> None:
    for split, count in least.items():
        if (held := entity_counts(entities, split)["entities"]) < count:
            raise InputError(
                f"The {split} split has {held} entities and needs at least {count}. {after_dropping(dropped)}"
                "Add entities, or move some with the split column of the entities table."
            )
