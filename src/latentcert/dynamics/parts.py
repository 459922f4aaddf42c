"""What a source needs in order to yield the dataset of trajectories."""

from collections.abc import Mapping, Sequence

import polars as pl

from latentcert.dynamics.forest import Forest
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


def require_site(site: str | None, sites: Sequence[str]) -> None:
    if site is not None and site not in sites:
        raise InputError(f'protocol.site is "{site}", which the source lacks. {suggestion(site, sites)}')
