"""A closure dataset from a table of observations and an array of their representations."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.claims.verdicts import DEVELOPMENT
from latentcert.closure.parts import closure_cost, forest_part, require_site
from latentcert.closure.portable import Latents
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.forest import Forest
from latentcert.method.contract import Parts
from latentcert.readers.arrays import StoredArray, first_non_finite, read_arrays
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows, row_blocks
from latentcert.schema.errors import InputError
from latentcert.sources.base import Inventory, OwnCode, Source
from latentcert.sources.files.observations import Observations, user_table
from latentcert.sources.files.predictor import Predictor
from latentcert.sources.files.settings import TableSettings
from latentcert.sources.files.tree_fingerprints import tree_fingerprints
from latentcert.sources.fingerprints import site_fingerprints
from latentcert.sources.splits import SPLITS
from latentcert.work.digests import bundle_digest
from latentcert.work.scheduler import Scheduler

_WIDEST = 2**20
_NO_DEV_PREDICTIONS = (
    "The stored predictions do not cover the dev rows, so whatever is chosen or rehearsed on dev uses the fitted maps "
    "in their place. Fill them in to explore your own."
)


class ClosureFilesSettings(TableSettings):
    """A table of observations, and their representations."""

    paths = ("observations", "representations", "predictions", "two_step_predictions", "predictor")

    observations: str
    """A table with one row for each observation."""
    representations: str
    """(observations, width), in the table's row order. Each array in the file is a site."""
    predictions: str | None = None
    """Your own model's prediction of each row from its parent. It is judged in place of the fitted maps."""
    two_step_predictions: str | None = None
    """Its closed-loop prediction of each row from its grandparent."""
    predictor: str | None = None
    """A callable in place of `predictions`. Only `certify_closure` can give one."""


class ClosureFiles(Source[ClosureFilesSettings, ClosureProtocol]):
    settings_type = ClosureFilesSettings
    exportable = False
    own_code = OwnCode("predictor", {DEVELOPMENT: "dev/predicted/*", "test": "predicted/*"})

    @cached_property
    def _observations(self) -> Observations:
        return Observations.read(
            *self.locate(self.settings.observations), self.seed, self.settings.columns, self.settings.encoding
        )

    @cached_property
    def _sites(self) -> dict[str, StoredArray]:
        origin, name = self.locate(self.settings.representations)
        sites = read_arrays(origin, name)
        if isinstance(origin, Latents) and origin.site:
            sites = dict(zip([origin.site], sites.values(), strict=True))
        for stored in sites.values():
            self._require_rows(stored)
            self._require_finite(stored, np.arange(len(stored.values)))
        depth = {site: [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", site))] for site in sites}
        return {site: sites[site] for site in sorted(sites, key=depth.__getitem__)}

    def _require_rows(self, stored: StoredArray) -> None:
        shape, table = stored.values.shape, self._observations
        if stored.values.dtype.kind != "f" or len(shape) != 2 or not 0 < shape[1] <= _WIDEST:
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

    @cached_property
    def _primary(self) -> str:
        """The site that a user's own predictor is for."""
        if self.protocol.site is None and len(self._sites) > 1:
            raise InputError("A predictor is for one site, and there are several. Name it in protocol.site.")
        return self.protocol.site or next(iter(self._sites))

    def _predictions(self, table: pl.DataFrame, original: Array) -> dict[str, Rows]:
        """Rows with no parent, or no grandparent, may hold anything: they stand in for nothing."""
        parent = table["parent"].to_numpy()
        given = {
            "one_step": (self.settings.predictions, parent >= 0),
            "two_step": (self.settings.two_step_predictions, (parent >= 0) & (parent[parent] >= 0)),
        }
        arrays = {}
        for use, (setting, needed) in given.items():
            if setting is None or not needed.any():
                continue
            stored, *others = read_arrays(*self.locate(setting)).values()
            if others or stored.values.shape != self._sites[self._primary].values.shape:
                raise InputError(
                    f"{stored.name} must be one array of the representations' shape, "
                    f"{self._sites[self._primary].values.shape}; it has {stored.values.shape}."
                )
            self._require_finite(stored, original[needed])
            arrays[f"predicted/{use}"] = Rows(stored.values, np.where(needed, original, original[needed][0]))
        return arrays

    @cached_property
    def _dev_predictions(self) -> dict[str, Rows]:
        """Only those of `test` are required, so these may have been left as NaN or zeros."""
        if "dev_predictions" not in self.reads:
            return {}
        try:
            arrays = self._predictions(*self._observations.part("dev"))
        except InputError:  # A fault of the whole array is raised again for `test`.
            return {}
        filled = all(any(rows[block].any() for block in row_blocks(*rows.shape)) for rows in arrays.values())
        return arrays if filled else {}

    def live_model(self) -> Predictor | None:
        if self.settings.predictor is None:
            return None
        function, _ = self.locate(self.settings.predictor)
        if not callable(function):
            raise InputError(
                "source.predictor must be a callable, which only certify_closure can pass. "
                "In a study file, give its outputs as source.predictions."
            )
        return Predictor(function, self._sites[self._primary].values.dtype)

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        self._observations.require_fit(self.protocol, self.reads)
        require_site(self.protocol, list(self._sites))
        settings = self.settings
        if (settings.predictor and settings.predictions) or (
            settings.two_step_predictions and not settings.predictions
        ):
            raise InputError("Give either a predictor, or predictions with or without two_step_predictions.")
        predictor = self.live_model()
        own = predictor is not None or settings.predictions is not None
        counts = self._observations.counts()
        lacking = settings.predictions and "dev_predictions" in self.reads and not self._dev_predictions
        rows = self._observations.rows
        groups, test = rows["group"].rank("dense").to_numpy(), (rows["split"] == "test").to_numpy()
        seen, coincidences = site_fingerprints((site.values for site in self._sites.values()), groups, test)
        return Inventory(
            identity={
                "predictor": predictor and predictor.digest(Forest(self.load("train", scheduler), False), self._primary)
            },
            protocol=self.protocol.model_copy(update={"site": self._primary}) if own else self.protocol,
            counts=counts,
            fingerprints=np.concatenate([seen, tree_fingerprints(rows, groups, test)]),
            coincidences=coincidences,
            cost=closure_cost(counts, [site.values.shape[1] for site in self._sites.values()]),
            part_digests={split: bundle_digest(self.load(split, scheduler)) for split in SPLITS},
            notes=[_NO_DEV_PREDICTIONS] if lacking else [],
            methods=f"{'A predictor' if predictor else 'Stored predictions'} of our own stood in for the maps."
            if own
            else "",
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        table, original = self._observations.part(part)
        origin, _ = self.locate(self.settings.representations)
        return forest_part(
            table,
            {site: Rows(stored.values, original) for site, stored in self._sites.items()},
            {site: stored.precision for site, stored in self._sites.items()},
            origin.model if isinstance(origin, Latents) else None,
            self._predictions(table, original) if part == "test" else self._dev_predictions if part == "dev" else None,
        )

    @classmethod
    def write(cls, parts: Parts, protocol: ClosureProtocol, folder: Path) -> dict[str, Json]:
        table = pl.concat([user_table(parts[split].tables["observations"], split) for split in SPLITS])
        table.write_csv(folder / "observations.csv")
        names = {f"site/{site}": site for site in parts["train"].facts["sites"]}
        sites = {
            site: np.concatenate([parts[split].arrays[name][:] for split in SPLITS]) for name, site in names.items()
        }
        np.savez(folder / "latents.npz", **sites)  # type: ignore[arg-type]
        table_of = {"kind": "files", "observations": "observations.csv", "representations": "latents.npz"}
        for use, key in (("one_step", "predictions"), ("two_step", "two_step_predictions")):
            if (test := parts["test"].arrays.get(f"predicted/{use}")) is not None:
                np.save(folder / f"{key}.npy", np.pad(test[:], ((table.height - len(test), 0), (0, 0))))
                table_of[key] = f"{key}.npy"
        return table_of
