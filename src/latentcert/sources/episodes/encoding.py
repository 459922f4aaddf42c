"""A user's encoder, called batch by batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from latentcert.readers.arrays import read_arrays
from latentcert.readers.spool import Spool
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError


def encoded(encoder: Callable[[Array], Any], batches: Iterable[Array]) -> Array | dict[str, Array]:
    """The representations of all the batches; by site, where the encoder gives a dictionary of several."""
    with ExitStack() as files:
        spools: dict[str, Spool] = defaultdict(lambda: Spool(files))
        first = None
        for batch in batches:
            count, sites = len(batch), read_arrays(encoder(batch), "the encoder's result")
            shapes = {site: stored.values.shape for site, stored in sites.items()}
            first = first or shapes
            for site, shape in shapes.items():
                if len(shape) < 2 or shape[0] != count or sites[site].values.dtype.kind != "f":
                    raise InputError(
                        f"The encoder returned shape {shape} for {count} observations. Return one row of numbers each."
                    )
                if shapes.keys() != first.keys() or shape[1:] != first[site][1:]:
                    raise InputError(f"The encoder returned {shapes}, and earlier {first}. Return rows of one shape.")
                spools[site].add(sites[site].values)
        arrays = {site: spool.array() for site, spool in spools.items()}
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))
