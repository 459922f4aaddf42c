"""A closure dataset from a user's table of prompts."""

from functools import cached_property

import polars as pl

from latentcert.closure.live_model import positions
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.parts import require_site
from latentcert.method.contract import SPLITS, Reads
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError
from latentcert.sources.base import IN_MEMORY, Inventory, Source
from latentcert.sources.closure_protocol import require_fit
from latentcert.sources.fingerprints import ANY_MODEL
from latentcert.sources.observations import Observations
from latentcert.sources.prompts.model import PromptModel
from latentcert.sources.prompts.reading import prompts_cost, read_prompts
from latentcert.sources.prompts.settings import ModelSettings
from latentcert.sources.settings import TableSettings
from latentcert.sources.understood import understood
from latentcert.work.digests import fingerprints, table_digest
from latentcert.work.scheduler import Scheduler


class PromptsSettings(ModelSettings, TableSettings):
    """A table of prompts, and the model that reads them."""

    paths = ("observations",)
    hub_names = ("model",)
    incidental = (*TableSettings.incidental, "revision", "batch_size")

    observations: str
    """A table with one row for each prompt: its `text`, and optionally the right `answer`."""


class Prompts(Source[PromptsSettings, ClosureProtocol]):
    settings_type = PromptsSettings

    @cached_property
    def _observations(self) -> Observations:
        return Observations.read(
            *self.locate(self.settings.observations),
            self.seed,
            self.settings.renamed,
            self.settings.encoding,
            prompts=True,
            shares=self.settings.shares,
            positions=Reads.POSITIONS in self.reads,
        )

    @cached_property
    def _live_model(self) -> PromptModel:
        rows = self._observations.rows
        answers = rows["answer"].drop_nulls().unique().sort().to_list() if "answer" in rows.columns else []
        loaded = self.locate(self.settings.model)[0] if self.settings.model.startswith(IN_MEMORY) else None
        return PromptModel(self.settings, answers, loaded if isinstance(loaded, tuple) else None)

    def live_model(self) -> PromptModel:
        return self._live_model

    def _require_sound_positions(self) -> None:
        rows, name = self._observations.rows, self._observations.name
        if self.settings.position != -1:
            raise InputError(
                f'source.position is {self.settings.position!r}, and {name} has the column "position", which '
                'gives each row\'s token. Leave the setting out, or set ignore = ["position"].'
            )
        answers = pl.col("answer").drop_nulls().n_unique().over("text")
        if self._live_model.answers and len(ids := rows.filter(answers > 1)["id"]):
            raise InputError(
                f'{name}, row "{ids[0]}": its text has another answer in another row, and the model answers after a '
                "text's last token. End each text at its position, or leave out the answer column."
            )

    def inventory(self, scheduler: Scheduler) -> Inventory[ClosureProtocol]:
        table, live_model = self._observations, self._live_model
        require_fit(table, self.protocol, self.reads)
        require_site(self.protocol.site, live_model.sites)
        if "position" in table.rows.columns:
            self._require_sound_positions()
        live_model.validate(table.rows["text"].to_list(), table.rows["id"].to_list(), positions(table.rows))
        parts = {split: table.part(split)[0] for split in SPLITS}
        weights, counts = live_model.weights_digest, table.counts()
        unseen = set(parts["test"]["text"]).difference(parts["train"]["text"], parts["dev"]["text"])
        return Inventory(
            identity={
                "model": live_model.identity(),
                "prompts": {split: table_digest(rows) for split, rows in parts.items()},
            },
            protocol=self.protocol,
            counts=counts,
            fingerprints=fingerprints(f"{reader}|{text}" for text in unseen for reader in (weights, ANY_MODEL)),
            cost=prompts_cost(live_model, self.protocol, self.reads, parts["train"], counts),
            widths=live_model.widths,
            provenance=live_model.provenance(),
            notes=[*understood(table), *live_model.notes()],
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        return read_prompts(self._live_model, self._observations.part(part)[0], scheduler)
