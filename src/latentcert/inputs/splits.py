"""Assigning groups of rows, and the entities of a study, to `train`, `dev` and `test`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError, listed
from latentcert.inputs.tables.cells import marked_missing
from latentcert.inputs.tables.table import Table, read_table
from latentcert.method import SPLITS

SHARES = (60, 20, 20)
"""The default proportions of groups in train, dev and test."""
LABELS = ("category", "group", "session", "split")
"""The columns that describe an entity, in whichever table they stand."""

_SPELLINGS = {
    "training": "train",
    "development": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "testing": "test",
}
_ENTITY_COLUMNS = ("entity", *LABELS, "attribute_*")
_NO_LABEL = ('"', "''", "”", "〃", "ditto", "Ditto", "NaT")
"""Ditto marks, and what pandas writes for no date."""
_REAL_CATEGORIES = ("none", "None", "Na")
"""Marks of a missing value that may also name a kind, such as no coating, or sodium."""
_FOR_NONE = {"group": "the entity's own name", "split": "train, dev or test"}
_ROWS_SHOWN = 3
_MOST_ALONE, _LEAST_COMPARED = 0.9, 8
"""A check needs eight test units by default."""


def assign_splits(
    groups: pl.Series, categories: pl.Series | None, seed: int, shares: Sequence[int] = SHARES
) -> pl.Series:
    """Each row's split, "train", "dev" or "test", drawn by the seed so that no group is divided."""
    return pl.Series("split", SPLITS).gather(deal(groups, categories, seed, shares))


def deal(groups: pl.Series, categories: pl.Series | None, seed: int, shares: Sequence[int]) -> pl.Series:
    """Deal whole groups into parts in proportion to `shares`, and return the index of each row's part.

    The groups are ordered by a seeded hash of their names, and each category is dealt in those proportions.
    """
    rows = pl.DataFrame({"group": groups}).with_columns(category=pl.lit("") if categories is None else categories)
    members = rows.group_by("group").agg(pl.col("category").fill_null("").min()).group_by("category").agg("group")
    given = [0] * len(shares)
    split_of: dict[str, int] = {}
    for _, names in sorted(members.iter_rows()):
        # Dealing to whichever split is furthest behind carries each category's rounding into the next.
        dealt = []
        for _ in names:
            total = sum(given) + 1
            behind = [share * total - sum(shares) * count for share, count in zip(shares, given, strict=True)]
            dealt.append(behind.index(max(behind)))
            given[dealt[-1]] += 1
        ordered = sorted(names, key=lambda name: stable_hash(seed, "split", name))
        split_of |= dict(zip(ordered, sorted(dealt), strict=True))
    return groups.replace_strict(split_of, return_dtype=pl.Int64)


def read_splits(table: Table) -> pl.Series:
    """A table's `split` column as "train", "dev" or "test", null where empty. Spellings such as "val" are accepted."""
    splits = table.text("split").str.to_lowercase().replace(_SPELLINGS)
    if len(unknown := (~splits.is_in(SPLITS)).arg_true()):
        row = unknown[0]
        raise InputError(f'{table.place(row)}: the split is "{splits[row]}". Write train, dev or test.')
    return splits


def refuse_straddling(table: Table, groups: pl.Series, splits: pl.Series) -> None:
    """Refuse a table in which one group has rows in more than one split."""
    rows = pl.DataFrame({"group": groups, "split": splits}).with_columns(first=pl.col("split").first().over("group"))
    if len(strays := (rows["split"] != rows["first"]).arg_true()):
        group, split, first = rows.row(strays[0])
        raise InputError(
            f'{table.place(strays[0])}: the group "{group}" is in {split} here, and in {first} earlier. '
            "A group is held out whole: give it one split, or remove the split column."
        )


def read_entities_table(origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> Table:
    """Read the table that gives each entity's category, group, split and attributes."""
    table = read_table(origin, name, expected=_ENTITY_COLUMNS, columns=columns, encoding=encoding)
    for label in LABELS:
        if table.has("entity") and table.has(label):
            _refuse_partly_empty(table, label)
    return table


def _refuse_partly_empty(table: Table, label: str) -> None:
    """Refuse a label that only some rows have. A blank may mean "as above" or "none", and a wrong guess could pass."""
    named, cells = table.text("entity").is_not_null(), table.text(label)
    real = cells.is_in(_REAL_CATEGORIES).fill_null(False) & (label == "category")
    empty = ((marked_missing(cells) | cells.is_in(_NO_LABEL)) & ~real & named).arg_true()
    if 0 < len(empty) < named.sum():
        rows = ", ".join(str(table.rows[index]) for index in empty[:_ROWS_SHOWN])
        mark = cells.gather(empty).drop_nulls().first()
        holds = "" if mark is None else f" or holds only {mark!r}"
        for_none = _FOR_NONE.get(label, 'a label such as "unknown"')
        raise InputError(
            f'{table.name}: the column "{label}" is empty{holds} in {len(empty):,} of {named.sum():,} rows '
            f"({'row' if len(empty) == 1 else 'rows'} {rows}{', …' if len(empty) > _ROWS_SHOWN else ''}). "
            f'If that means "as above", as in merged cells, fill it down. Where there is no {label}, write {for_none}.'
        )


def lacking_labels(table: Table | None) -> list[str]:
    """The labels that an entities table, if there is one, gives to no entity."""
    return [label for label in LABELS if table is None or not (table.has(label) and table.text(label).count())]


def entities_notes(table: Table | None, also: Collection[str] = ()) -> list[str]:
    """A note on which columns of an entities table, if there is one, are read: its labels, and those in `also`."""
    if table is None:
        return []
    lacking = lacking_labels(table)
    read = [column for column in table.columns if column in ("entity", *LABELS, *also) and column not in lacking]
    note = f"In {table.name}, the columns read are {listed(read, len(read))}."
    if others := [column for column in table.columns if column not in read]:
        note += f" These columns were passed over: {listed(others, len(others))}."
        if unnamed := [label for label in lacking if label != "split"]:
            note += f" If one is the {' or '.join(unnamed)}, say so in the setting columns."
    return [note]


def with_labels(table: Table | None, measured: Collection[str], others: Sequence[Table]) -> Table | None:
    """The entities table, with each label that it lacks taken from the tables of measurements that have it.

    An entity's several categories or sessions are joined into one name. Several groups or splits are refused.
    """
    for label in lacking_labels(table):
        given = [_labels_of(other, label) for other in others if label not in lacking_labels(other)]
        if not given:
            continue
        rows = pl.concat(given).unique(["entity", "label"], keep="first", maintain_order=True)
        if label in ("group", "split") and (second := rows.filter(~pl.col("entity").is_first_distinct())).height:
            entity, value, place = second.row(0)
            raise InputError(
                f'{place}: the entity "{entity}" has a second {label}, "{value}". An entity is held out whole: give '
                f'it one {label}, or leave the column out with the setting ignore = ["{label}"].'
            )
        if table is None:
            names = pl.DataFrame({"entity": sorted(measured)})
            table = Table("the list of measured entities", names, np.arange(1, names.height + 1))
        joined = dict(rows.group_by("entity").agg(pl.col("label").sort().str.join(", ")).iter_rows())
        column = pl.Series(label, [joined.get(name) for name in table.text("entity")], pl.String)
        table = replace(table, cells=table.cells.with_columns(column))
    return table


def _labels_of(table: Table, label: str) -> pl.DataFrame:
    """Each `entity` and `label` that a table pairs, with the `place` where it first does."""
    _refuse_partly_empty(table, label)
    values = read_splits(table) if label == "split" else table.text(label)
    rows = pl.DataFrame({"entity": table.text("entity"), "label": values}).with_row_index().drop_nulls()
    rows = rows.unique(["entity", "label"], keep="first", maintain_order=True)
    return rows.select(
        "entity", "label", place=pl.Series([table.place(index) for index in rows["index"]], dtype=pl.String)
    )


def settle_entities(table: Table | None, measured: Collection[str], seed: int, shares: Sequence[int]) -> pl.DataFrame:
    """List the entities with their splits, taken from the entities table or else drawn by the seed.

    One row an entity, sorted by name: `entity`, `category` (may be null), `group`, `split`, `attribute_*`. It holds the
    `measured` entities, and any that only the table lists, for the caller to report or drop.
    """
    if table is None:
        names = pl.Series("entity", sorted(measured), pl.String)
        rows = pl.DataFrame(names).with_columns(category=pl.lit(None, pl.String), group=names)
    else:
        rows = _entity_rows(table)
        if unlisted := sorted(set(measured) - set(rows["entity"])):
            raise InputError(f"{table.name} has no row for {listed(unlisted, 50)}. Add one for each measured entity.")
    if "split" not in rows.columns:
        rows = rows.with_columns(assign_splits(rows["group"], rows["category"], seed, shares))
    return rows.sort("entity")


def _entity_rows(table: Table) -> pl.DataFrame:
    """Check an entities table, and return its entity, group, category, attributes and any split as a frame."""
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


def with_sessions(entities: pl.DataFrame, table: Table | None) -> pl.DataFrame:
    """The entities with the column `session`, if the entities table gives any."""
    if table is None or "session" in lacking_labels(table):
        return entities
    sessions = pl.DataFrame({"entity": table.text("entity"), "session": table.text("session")})
    return entities.join(sessions, on="entity", how="left").sort("entity")


def given_labels(entities: pl.DataFrame, labels: Sequence[str]) -> list[str]:
    """Those of the labels that some entity has."""
    return [label for label in labels if label in entities.columns and entities[label].count()]


def unlabelled_scope(entities: pl.DataFrame, labels: Sequence[str]) -> str:
    """A sentence for the reason of a pass, on those of the labels that no entity has; "" if there are none."""
    lacking = [label for label in labels if label not in given_labels(entities, labels)]
    shared = " or ".join({"category": "a kind", "session": "a day"}[label] for label in lacking)
    return f"No {' or '.join(lacking)} was given, so what {shared} shares is not ruled out." if lacking else ""


def refuse_lone_entities(
    entities: pl.DataFrame, labels: Sequence[str], tested: Sequence[str], unit: str = "entity"
) -> None:
    """Refuse labels that nearly no entity shares with another `unit`, if too few of the `tested` do to be compared."""
    if not (given := given_labels(entities, labels)):
        return
    alone = entities.filter(pl.col(unit).n_unique().over(given) == 1)["entity"]
    if len(alone) >= _MOST_ALONE * entities.height and len(set(tested) - set(alone)) < _LEAST_COMPARED:
        plurals = {"category": "categories", "session": "sessions"}
        sizes = {label: entities[label].n_unique() for label in given}
        counts = [f"{size:,} {plurals[label] if size > 1 else label}" for label, size in sizes.items()]
        finest = max(given, key=sizes.__getitem__)
        advice = "the day alone, with no time of day" if finest == "session" else "a broader kind, such as the material"
        raise InputError(
            f"There are {entities.height:,} entities in {' and '.join(counts)}, so {len(alone):,} share their "
            f"{' and '.join(given)} with no other {unit} and cannot be judged. Give a {finest} that several share: "
            f"{advice}. Or leave that column out with the setting ignore, and a pass will not rule it out."
        )


def entity_counts(entities: pl.DataFrame, split: str) -> dict[str, int]:
    """How many entities and how many groups one split holds."""
    rows = entities.filter(split=split)
    return {"entities": rows.height, "groups": rows["group"].n_unique()}


def after_dropping(count: int) -> str:
    """A sentence for an error message on how many entities were dropped for a missing measurement; "" if none."""
    return f'That is after missing = "drop" left out {count} that lack a measurement. ' if count else ""


def require_entities(entities: pl.DataFrame, least: Mapping[str, int], dropped: int = 0) -> None:
    """Refuse a study in which a split has fewer entities than `least` asks of it."""
    for split, count in least.items():
        if (held := entity_counts(entities, split)["entities"]) < count:
            raise InputError(
                f"The {split} split has {held} entities and needs at least {count}. {after_dropping(dropped)}"
                "Add entities, or move some with the split column of the entities table."
            )
