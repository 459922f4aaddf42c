"""Whether a table of observations suits a closure study."""

from collections.abc import Collection

import polars as pl

from latentcert.closure.settings import ClosureProtocol
from latentcert.method.contract import Reads
from latentcert.schema.errors import InputError, suggestion
from latentcert.sources.observations import Observations


def require_fit(table: Observations, protocol: ClosureProtocol, reads: Collection[Reads]) -> None:
    """Refuse a table that cannot be fitted and tested, or that lacks what the protocol names."""
    labels = [c.name for c in table.rows.select(pl.col("^state_.*$")) if c.dtype == pl.String]
    if labels and Reads.LABEL_VARIABLES not in reads:
        raise InputError(
            f'{table.name}: the column "{labels[0]}" holds text, and method version 1 takes one label or else '
            "numbers. Correct it, or use method_version = 2 in a new run folder."
        )
    table.require_steps()
    require_known(table.rows, table.name, protocol)


def require_known(rows: pl.DataFrame, table: str, protocol: ClosureProtocol) -> None:
    tags = [name for name in rows.columns if name.startswith("tag_")]
    for column in protocol.strata:
        if column not in tags:
            raise InputError(
                f'protocol.strata names "{column}", no tag_* column of {table}. {suggestion(column, tags)}'
            )
    actions = set(rows["action"].drop_nulls().unique()) if "action" in rows.columns else set()
    named = {
        "commuting": protocol.commuting or [],
        "matched_pairs": protocol.matched_pairs or [],
        "inverses": (protocol.inverses or {}).items(),
        "families": [protocol.families],
    }
    for key, groups in named.items():
        for action in (action for group in groups for action in group if action not in actions):
            raise InputError(f'protocol.{key} names "{action}", no action of {table}. {suggestion(action, actions)}')
