"""Which rows are `train`, `dev` and `test`."""

from collections.abc import Sequence

import polars as pl

from latentcert.method.contract import SPLITS
from latentcert.numerics.seeds import stable_hash
from latentcert.readers.table import Table
from latentcert.schema.errors import InputError

SHARES = (60, 20, 20)
_SPELLINGS = {
    "training": "train",
    "development": "dev",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "testing": "test",
}


def assign_splits(
    groups: pl.Series, categories: pl.Series | None, seed: int, shares: Sequence[int] = SHARES
) -> pl.Series:
    """Each row's split."""
    return pl.Series("split", SPLITS).gather(deal(groups, categories, seed, shares))


def deal(groups: pl.Series, categories: pl.Series | None, seed: int, shares: Sequence[int]) -> pl.Series:
    """Each row's place among the shares. A group goes whole, in the order of its hash, and each category gets its
    shares.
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
    """The `split` column, null where it is empty."""
    splits = table.text("split").str.to_lowercase().replace(_SPELLINGS)
    if len(unknown := (~splits.is_in(SPLITS)).arg_true()):
        row = unknown[0]
        raise InputError(f'{table.place(row)}: the split is "{splits[row]}". Write train, dev or test.')
    return splits


def refuse_straddling(table: Table, groups: pl.Series, splits: pl.Series) -> None:
    rows = pl.DataFrame({"group": groups, "split": splits}).with_columns(first=pl.col("split").first().over("group"))
    if len(strays := (rows["split"] != rows["first"]).arg_true()):
        group, split, first = rows.row(strays[0])
        raise InputError(
            f'{table.place(strays[0])}: the group "{group}" is in {split} here, and in {first} earlier. '
            "A group is held out whole: give it one split, or remove the split column."
        )
