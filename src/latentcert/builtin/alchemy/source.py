"""Alchemy as a source: it generates a table of prompts, and a language model reads them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from latentcert.builtin.alchemy.prompts import WORLD, AlchemySettings, alchemy_part, alchemy_table
from latentcert.builtin.alchemy.wording import ANSWERS
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.parts import require_site
from latentcert.method.contract import SPLITS
from latentcert.schema.base import Json
from latentcert.schema.bundle import Bundle
from latentcert.sources.base import Inventory, Source
from latentcert.sources.closure_protocol import require_known
from latentcert.sources.fingerprints import ANY_MODEL
from latentcert.sources.observations import Observations
from latentcert.sources.prompts.model import PromptModel
from latentcert.sources.prompts.reading import prompts_cost, read_prompts
from latentcert.sources.prompts.settings import ModelSettings
from latentcert.work.digests import fingerprints
from latentcert.work.scheduler import Scheduler

_VERSION = 1
"""Raise it when a prompt changes."""


class AlchemyModel(PromptModel):
    def __init__(self, settings: AlchemySettings, seed: int) -> None:
        super().__init__(settings, sorted(ANSWERS.values()))
        self._told = (settings, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._told

    def reworded(self, part: str, variant: str, scheduler: Scheduler) -> Bundle:
        return read_prompts(self, alchemy_part(*self._told, part, variant), scheduler)


class Alchemy(Source[AlchemySettings, ClosureProtocol]):
    settings_type = AlchemySettings
    protocol_defaults = WORLD

    @cached_property
    def _live_model(self) -> AlchemyModel:
        return AlchemyModel(self.settings, self.seed)

    def live_model(self) -> AlchemyModel:
        return self._live_model

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        settings, live_model = self.settings, self._live_model
        require_site(self.protocol.site, live_model.sites)
        sample = alchemy_table(settings.model_copy(update={"train_contexts": 8}), self.seed, "train")
        require_known(Observations.read(sample, "Alchemy", self.seed).rows, "Alchemy", self.protocol)
        live_model.validate(sample["text"].to_list(), sample["id"].to_list())
        counts = {s: {"observations": settings.prompts(s), "units": settings.contexts(s)} for s in SPLITS}
        readers = (live_model.weights_digest, ANY_MODEL)
        items = (
            f"alchemy|{self.seed}|{index}|{reader}" for index in range(settings.test_contexts) for reader in readers
        )
        return Inventory(
            identity={"generator": _VERSION, "model": live_model.identity()},
            protocol=self.protocol,
            counts=counts,
            fingerprints=fingerprints(items),
            cost=prompts_cost(live_model, self.protocol, self.reads, sample, counts),
            widths=live_model.widths,
            provenance=live_model.provenance(),
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        return read_prompts(self._live_model, alchemy_part(self.settings, self.seed, part), scheduler)

    def export(self, folder: Path) -> dict[str, Json]:
        pl.concat([alchemy_table(self.settings, self.seed, split) for split in SPLITS]).write_csv(
            folder / "prompts.csv"
        )
        model = self.settings.model_dump(mode="json", include=set(ModelSettings.model_fields), exclude_defaults=True)
        return {"kind": "prompts", "observations": "prompts.csv", **model}
