"""A closure dataset from a table of observations and an array of their representations."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from latentcert.claims.verdicts import DEVELOPMENT
from latentcert.closure.cost import closure_cost
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.forest import Forest
from latentcert.dynamics.parts import require_site
from latentcert.method.contract import OPEN_PARTS, Parts
from latentcert.readers.arrays import read_arrays
from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows, row_blocks
from latentcert.schema.errors import InputError
from latentcert.sources.base import Inventory, OwnCode
from latentcert.sources.files.calling import Layout
from latentcert.sources.files.forests import ForestFiles, ForestSettings, flattened
from latentcert.sources.files.predictor import Predictor
from latentcert.work.scheduler import Scheduler

_NO_DEV_PREDICTIONS = (
    "The stored predictions do not cover the dev rows, so whatever is chosen or rehearsed on dev uses the fitted maps "
    "in their place. Fill them in to explore your own."
)


class ClosureFilesSettings(ForestSettings):
    """A table of observations, and their representations."""

    paths = ("observations", "representations", "predictions", "two_step_predictions", "predictor")

    predictions: str | None = None
    """Your own model's prediction of each row from its parent. It is judged in place of the fitted maps."""
    two_step_predictions: str | None = None
    """Its closed-loop prediction of each row from its grandparent."""
    predictor: str | None = None
    """A callable in place of `predictions`. Only `certify_closure` can give one."""


class ClosureFiles(ForestFiles[ClosureFilesSettings, ClosureProtocol]):
    settings_type = ClosureFilesSettings
    own_code = OwnCode("predictor", {DEVELOPMENT: "dev/predicted/*", "test": "predicted/*"})

    @property
    def _primary(self) -> str:
        return self._own_site(self.protocol.site)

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
            shape = self._given_sites[self._primary].values.shape
            if others or stored.values.shape != shape:
                raise InputError(
                    f"{stored.name} must be one array of the representations' shape, {shape}; "
                    f"it has {stored.values.shape}."
                )
            stored = flattened(stored)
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
        advice = "certify_closure can pass. In a study file, give its outputs as source.predictions."
        if (function := self._callable(self.settings.predictor, "predictor", advice)) is None:
            return None
        return Predictor(function, Layout.of(self._given_sites[self._primary].values))

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        self._observations.require_fit(self.protocol, self.reads)
        require_site(self.protocol.site, list(self._sites))
        settings = self.settings
        if (settings.predictor and settings.predictions) or (
            settings.two_step_predictions and not settings.predictions
        ):
            raise InputError("Give either a predictor, or predictions with or without two_step_predictions.")
        predictor = self.live_model()
        own = predictor is not None or settings.predictions is not None
        lacking = settings.predictions and "dev_predictions" in self.reads and not self._dev_predictions
        digest = predictor and predictor.digest(Forest(self.load("train", scheduler), False), self._primary)
        protocol = self.protocol.model_copy(update={"site": self._primary}) if own else self.protocol
        whose = "A predictor" if predictor else "Stored predictions"
        return replace(
            self._inventory(scheduler, {"predictor": digest}, protocol, closure_cost),
            notes=[_NO_DEV_PREDICTIONS] if lacking else [],
            methods=f"{whose} of our own stood in for the maps." if own else "",
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        table, original = self._observations.part(part)
        if part == "test":
            return self._part(table, original, self._predictions(table, original))
        return self._part(table, original, self._dev_predictions if part == "dev" else None)

    @classmethod
    def write(cls, parts: Parts, protocol: ClosureProtocol, folder: Path) -> dict[str, Json]:
        table_of = super().write(parts, protocol, folder)
        before = sum(parts[split].tables["observations"].height for split in OPEN_PARTS)
        for use, key in (("one_step", "predictions"), ("two_step", "two_step_predictions")):
            if (test := parts["test"].arrays.get(f"predicted/{use}")) is not None:
                np.save(folder / f"{key}.npy", np.pad(test[:], ((before, 0), (0, 0))))
                table_of[key] = f"{key}.npy"
        return table_of
