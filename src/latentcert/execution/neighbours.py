"""Entities that differ in one attribute alone, and how much their responses differ."""

from itertools import pairwise

import numpy as np
import polars as pl

from latentcert.execution.parts import attribute_names, attribute_values, classes
from latentcert.schema.base import Floats


def neighbours(entities: pl.DataFrame, attribute: str) -> list[tuple[int, int]]:
    """Pairs of rows that agree on every other attribute, and follow one another in this one."""
    others = classes(attribute_values(entities, [name for name in attribute_names(entities) if name != attribute]))
    values = attribute_values(entities, [attribute])[:, 0]
    order = np.lexsort((values, others))
    return [(a, b) for a, b in pairwise(order) if others[a] == others[b] and values[a] != values[b]]


def sensitivities(entities: pl.DataFrame, responses: Floats) -> dict[str, float | None]:
    """The RMS change in the response between neighbouring levels of each attribute."""
    return {
        f"sensitivity.{name}": float(np.sqrt(np.mean([np.square(responses[a] - responses[b]) for a, b in pairs])))
        for name in attribute_names(entities)
        if (pairs := neighbours(entities, name))
    }
