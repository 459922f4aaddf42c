"""What the sources of trajectories share: a table of observations, and arrays of their representations."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from latentcert.closure.portable import Latents
from latentcert.dynamics.parts import forest_part
from latentcert.method.contract import Cost, P, Parts
from latentcert.readers.arrays import StoredArray, first_non_finite, read_arrays
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows
from latentcert.schema.errors import InputError
from latentcert.sources.base import Inventory, Source
from latentcert.sources.files.observations import Observations, user_table
from latentcert.sources.files.settings import TableSettings
from latentcert.sources.files.tree_fingerprints import tree_fingerprints
from latentcert.sources.fingerprints import site_fingerprints
from latentcert.sources.splits import SPLITS
from latentcert.work.digests import bundle_digest
from latentcert.work.scheduler import Scheduler

_WIDEST = 2**20


class ForestSettings(TableSettings):
    observations: str
    """A table with one row for each observation."""
    representations: str
    """(observations, width), in the table's row order. More axes are flattened. Each array in the file is a site."""


F = TypeVar("F", bound=ForestSettings)


def flattened(stored: StoredArray) -> StoredArray:
    return replace(stored, values=stored.values.reshape(len(stored.values), -1))


class ForestFiles(Source[F, P]):
    exportable = False

    @cached_property
    def _observations(self) -> Observations:
        return Observations.read(
            *self.locate(self.settings.observations), self.seed, self.settings.columns, self.settings.encoding
        )

    @cached_property
    def _given_sites(self) -> dict[str, StoredArray]:
        """In the user's shape."""
        origin, name = self.locate(self.settings.representations)
        sites = read_arrays(origin, name)
        if isinstance(origin, Latents) and origin.site:
            sites = dict(zip([origin.site], sites.values(), strict=True))
        for stored in sites.values():
            self._require_rows(stored)
        depth = {site: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", site))] for site in sites}
        return {site: sites[site] for site in sorted(sites, key=depth.__getitem__)}

    @cached_property
    def _sites(self) -> dict[str, StoredArray]:
        sites = {site: flattened(stored) for site, stored in self._given_sites.items()}
        for stored in sites.values():
            self._require_finite(stored, np.arange(len(stored.values)))
        return sites

    def _require_rows(self, stored: StoredArray) -> None:
        shape, table = stored.values.shape, self._observations
        if stored.values.dtype.kind != "f" or len(shape) < 2 or not 0 < math.prod(shape[1:]) <= _WIDEST:
            raise InputError(
                f"{stored.name} has shape {shape} and type {stored.values.dtype}. "
                f"Give numbers as (observations, width), at most {_WIDEST:,} wide, "
                'or pick one array of the file, as in "latents.npz:name".'
            )
        if shape[0] != table.rows.height:
            raise InputError(
                f"{stored.name} has {shape[0]:,} rows, and {table.name} has {table.rows.height:,}. "
                "Give one row of the array for each row of the table, in the same order."
            )

    def _require_finite(self, stored: StoredArray, rows: Array) -> None:
        values: Any = Rows(stored.values, rows)
        if place := first_non_finite(values):
            row = int(rows[place[0]])
            raise InputError(
                f'{stored.name}, row {row} (id "{self._observations.rows["id"][row]}"), column {place[1]}: '
                f"the value is {stored.values[row, place[1]]}. Give finite numbers under 1e100, or remove that tree."
            )

    def _own_site(self, named: str | None) -> str:
        """The site that a user's own code is for."""
        if named is None and len(self._sites) > 1:
            raise InputError("A predictor is for one site, and there are several. Name it in protocol.site.")
        return named or next(iter(self._sites))

    def _callable(self, setting: str | None, name: str, advice: str) -> Callable[..., Any] | None:
        function = None if setting is None else self.locate(setting)[0]
        if function is not None and not callable(function):
            raise InputError(f"source.{name} must be a callable, which only {advice}")
        return function

    def _inventory(
        self,
        scheduler: Scheduler,
        identity: Json,
        protocol: P,
        cost: Callable[[Mapping[str, Mapping[str, int]], Sequence[int]], Cost],
    ) -> Inventory[P]:
        rows, counts = self._observations.rows, self._observations.counts()
        groups, test = rows["group"].rank("dense").to_numpy(), (rows["split"] == "test").to_numpy()
        seen, coincidences = site_fingerprints((site.values for site in self._sites.values()), groups, test)
        return Inventory(
            identity=identity,
            protocol=protocol,
            counts=counts,
            fingerprints=np.concatenate([seen, tree_fingerprints(rows, groups, test)]),
            coincidences=coincidences,
            cost=cost(counts, [site.values.shape[1] for site in self._sites.values()]),
            part_digests={split: bundle_digest(self.load(split, scheduler)) for split in SPLITS},
        )

    def _part(self, table: pl.DataFrame, original: Array, arrays: Mapping[str, Rows] | None = None) -> Bundle:
        origin, _ = self.locate(self.settings.representations)
        return forest_part(
            table,
            {site: Rows(stored.values, original) for site, stored in self._sites.items()},
            {site: stored.precision for site, stored in self._sites.items()},
            origin.model if isinstance(origin, Latents) else None,
            arrays,
        )

    @classmethod
    def write(cls, parts: Parts, protocol: P, folder: Path) -> dict[str, Json]:
        table = pl.concat([user_table(parts[split].tables["observations"], split) for split in SPLITS])
        table.write_csv(folder / "observations.csv")
        names = {f"site/{site}": site for site in parts["train"].facts["sites"]}
        sites = {
            site: np.concatenate([parts[split].arrays[name][:] for split in SPLITS]) for name, site in names.items()
        }
        np.savez(folder / "latents.npz", **sites)  # type: ignore[arg-type]
        return {"kind": "files", "observations": "observations.csv", "representations": "latents.npz"}
