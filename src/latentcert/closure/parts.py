"""What a source needs in order to yield closure's dataset."""

from collections.abc import Mapping, Sequence

import polars as pl

from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.forest import Forest
from latentcert.method.contract import Cost
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows
from latentcert.schema.errors import InputError, suggestion


def forest_part(
    observations: pl.DataFrame,
    sites: Mapping[str, Array | Rows],
    precision: Mapping[str, float],
    model: str | None = None,
    arrays: Mapping[str, Array | Rows] | None = None,
    **facts: Json,
) -> Bundle:
    """`model` says what made the representations, where that is known.

    Optional facts: `notes` for the reader; `measures`, figures of the world's own to add to the metrics;
    `answers`, the names of the columns of the array `answer_logits`.
    """
    return Bundle(
        {f"site/{site}": array for site, array in sites.items()} | dict(arrays or {}),
        {"observations": observations},
        {"sites": list(sites), "precision": dict(precision), "model": model, **facts},
    )


def bare_forest(observations: pl.DataFrame, roots_only: bool = False) -> Forest:
    """The trees alone, for questions that need no representation."""
    return Forest(forest_part(observations, {}, {}), roots_only)


def require_site(protocol: ClosureProtocol, sites: Sequence[str]) -> None:
    if protocol.site is not None and protocol.site not in sites:
        raise InputError(
            f'protocol.site is "{protocol.site}", which the source lacks. {suggestion(protocol.site, sites)}'
        )


def closure_cost(counts: Mapping[str, Mapping[str, int]], widths: Sequence[int]) -> Cost:
    """Of fitting and scoring. The constants were measured on two cores."""
    rows = sum(count["observations"] for count in counts.values())
    seconds = 1.0 + sum(rows * (2e-5 + width * (1e-7 + 4e-10 * min(rows, width))) for width in widths)
    maps = sum(240.0 * width * min(rows / 8, width) for width in widths)
    return Cost(seconds, 4e8 + 500.0 * rows + maps, maps + rows * (60.0 + 4 * sum(widths)))
