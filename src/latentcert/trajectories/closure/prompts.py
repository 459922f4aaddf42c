"""The source `prompts`: a closure dataset from a table of prompts, and a language model that reads them."""

from abc import abstractmethod
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, Json
from latentcert.errors import InputError
from latentcert.inputs.description import understood
from latentcert.inputs.fingerprints import ANY_MODEL, fingerprints
from latentcert.inputs.forest import forest_part, require_site
from latentcert.inputs.observations import Observations
from latentcert.inputs.source import IN_MEMORY, Inventory, Source, TableSettings
from latentcert.lm.prompts import ModelSettings
from latentcert.method import SPLITS, Cost
from latentcert.stored.digests import table_digest
from latentcert.study import SourceSettings
from latentcert.trajectories.closure.cost import Variety, closure_cost
from latentcert.trajectories.closure.language_model import PromptModel, positions
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.trajectories.closure.sharing import SHARED_PARTS
from latentcert.trajectories.closure.source import require_fit
from latentcert.workers.scheduler import Scheduler

_FLOPS = 9e10
"""The operations a second that a small model sustains in float32 on two cores."""


class ModelSourceSettings(ModelSettings, SourceSettings):
    """The settings of any source whose prompts a language model reads."""

    hub_names = ("model",)


M = TypeVar("M", bound=ModelSourceSettings)


class PromptsSettings(ModelSourceSettings, TableSettings):
    """A table of prompts, and the model that reads them."""

    paths = ("observations",)
    incidental = (*TableSettings.incidental, "revision", "batch_size")

    observations: str
    """A table with one row for each prompt: its `text`, and optionally the right `answer`."""


class TableOfPrompts(Source[M, ClosureProtocol]):
    """The base of the sources that run a language model on one whole table of prompts."""

    @cached_property
    @abstractmethod
    def _observations(self) -> Observations:
        """The table of prompts, checked and split."""

    @cached_property
    def _live_model(self) -> PromptModel:
        """The language model, which knows the table's distinct answers."""
        rows = self._observations.rows
        answers = rows["answer"].drop_nulls().unique().sort().to_list() if "answer" in rows.columns else []
        loaded = self.locate(self.settings.model)[0] if self.settings.model.startswith(IN_MEMORY) else None
        return PromptModel(self.settings, answers, loaded if isinstance(loaded, tuple) else None)

    def live_model(self) -> PromptModel:
        """The language model that scoring asks and patches."""
        return self._live_model

    def _require_sound_positions(self) -> None:
        """Refuse a `position` column beside the setting of that name, or beside a text with two answers."""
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
        """Check the prompts, and describe the study's inputs, size and cost, without running the model."""
        table, live_model = self._observations, self._live_model
        require_fit(table, self.protocol)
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
                **table.action_facts,
            },
            protocol=self.protocol,
            counts=counts,
            fingerprints=fingerprints(f"{reader}|{text}" for text in unseen for reader in (weights, ANY_MODEL)),
            cost=prompts_cost(live_model, self.protocol, parts["train"], counts),
            widths=live_model.widths,
            provenance=live_model.provenance(),
            notes=[*understood(table), *live_model.notes()],
            methods=SHARED_PARTS if table.combinations else "",
        )

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Run the model on one split's prompts, and return that part."""
        return read_prompts(
            self._live_model, self._observations.part(part)[0], scheduler, **self._observations.action_facts
        )


class Prompts(TableOfPrompts[PromptsSettings]):
    """The source that makes a closure dataset by running a language model on a user's table of prompts."""

    settings_type = PromptsSettings

    @cached_property
    def _observations(self) -> Observations:
        """The table of prompts, checked and split."""
        return Observations.read(
            *self.locate(self.settings.observations),
            self.seed,
            self.settings.renamed,
            self.settings.encoding,
            prompts=True,
            shares=self.settings.shares,
        )


def read_prompts(live_model: PromptModel, table: pl.DataFrame, scheduler: Scheduler, **facts: Json) -> Bundle:
    """Run the model on a table of prompts, and return a part with its activations, answers and further `facts`."""
    # In the order of their text, prompts that share a prefix are neighbours.
    order = table["text"].arg_sort().to_numpy()
    back = np.argsort(order)
    ordered = table[order]
    reading = live_model.answer(ordered["text"].to_list(), scheduler, ordered["id"].to_list(), positions(ordered))
    answers, logits, notes = live_model.answers, reading.logits[back], reading.notes
    if len(answers) == 1:
        # The only answer would be the likeliest whatever the model did.
        notes = [*notes, f'Every answer is "{answers[0]}", so there was no choice to score. Give two or more.']
        answers, logits = [], logits[:, :0]
    columns = {"final_token": pl.Series(reading.final_tokens, dtype=pl.String).gather(back)}
    if answers:
        columns["model_answer"] = pl.Series(answers).gather(logits.argmax(axis=1))
        columns["answer_mass"] = pl.Series(reading.answer_mass[back], dtype=pl.Float64).fill_nan(None)
    return forest_part(
        table.with_columns(**columns),
        {site: activations[back] for site, activations in reading.activations.items()},
        dict.fromkeys(reading.activations, reading.precision),
        model=f"sha256:{live_model.weights_digest[:16]}",
        arrays={"answer_logits": logits},
        answers=answers,
        notes=notes,
        **facts,
    )


def prompts_cost(
    live_model: PromptModel,
    protocol: ClosureProtocol,
    sample: pl.DataFrame,
    counts: dict[str, dict[str, int]],
) -> Cost:
    """Estimate the cost of a study of prompts from a sample of whole trees. Patching is taken as a quarter more."""
    size = live_model.cost(sorted(sample["text"]))
    rows = sum(count["observations"] for count in counts.values())
    twin = live_model.wants_untrained(sample["text"].to_list(), counts["train"]["observations"] / len(sample))
    tokens = (1.25 + twin) * size["trie_tokens"] * rows / len(sample)
    widths = list(live_model.widths.values())
    maps, cached = closure_cost(protocol, Variety.of(sample), counts, widths, twin), 4.0 * rows * sum(widths)
    cached *= 1 + twin
    weights = (1.25 + twin) * size["bytes"]
    return Cost(
        maps.seconds + 2 * size["parameters"] * tokens / _FLOPS,
        maps.memory_bytes + weights + cached,
        maps.disk_bytes + cached,
        "Use a smaller model, or fewer sites" if weights > maps.memory_bytes else maps.cut,
        weights,
    )
