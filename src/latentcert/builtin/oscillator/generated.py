"""What the synthetic systems share: their entities lie on grids, and a part is simulated only when it is loaded."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import polars as pl

from latentcert.execution.cost import execution_cost
from latentcert.execution.parts import ATTRIBUTE, Names, attribute_names, execution_part
from latentcert.execution.settings import ExecutionProtocol
from latentcert.execution.validation import require_an_order, require_names
from latentcert.execution.words import Script
from latentcert.method.contract import SPLITS
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError, listed
from latentcert.sources.base import Inventory, S, Source
from latentcert.work.digests import fingerprints
from latentcert.work.scheduler import Scheduler


class Generated(Source[S, ExecutionProtocol]):
    version: ClassVar[int] = 1
    names: ClassVar[Names]
    primitives: ClassVar[tuple[str, ...]]

    @abstractmethod
    def levels(self, split: str) -> Mapping[str, Floats]:
        """Each attribute's levels. A split's entities are all their combinations."""

    @abstractmethod
    def perform(self, word: str) -> tuple[Floats, Array]:
        """The word's actions, and which of its steps are scored."""

    @abstractmethod
    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats: ...

    @abstractmethod
    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]: ...

    def law(self) -> str:
        """What, beside an entity's attributes and the word, fixes a test observation."""
        return self.settings.kind

    def entities(self, split: str) -> pl.DataFrame:
        levels = self.levels(split)
        values = [grid.ravel() for grid in np.meshgrid(*levels.values(), indexing="ij")]
        names = pl.Series([f"{split}-{number:04d}" for number in range(len(values[0]))])
        attributes = {ATTRIBUTE + name: column for name, column in zip(levels, values, strict=True)}
        return pl.DataFrame({"entity": names, "group": names, **attributes})

    def inventory(self, scheduler: Scheduler) -> Inventory[ExecutionProtocol]:
        protocol, entities = self.protocol, {split: self.entities(split) for split in SPLITS}
        if unknown := sorted(set(protocol.primitives) - set(self.primitives)):
            raise InputError(
                f"The protocol's words hold {listed(unknown)}, and this source's primitives are "
                f'{listed(self.primitives)}. Put spaces between them, as in "A B".'
            )
        require_an_order(protocol)
        require_names(protocol, list(self.names.features), attribute_names(entities["train"]))
        seen = [
            f"{self.law()}|{word}|" + "|".join(f"{value:.9g}" for value in row)
            for row in entities["test"].drop("entity", "group").iter_rows()
            for word in protocol.test_words
        ]
        steps = sum(len(self.perform(word)[1]) for word in protocol.fit_words)
        return Inventory(
            identity={"generator": self.version},
            protocol=protocol,
            counts={s: {"entities": rows.height, "words": len(self._words(s))} for s, rows in entities.items()},
            fingerprints=fingerprints(seen),
            cost=execution_cost(protocol, sum(r.height for r in entities.values()), steps, len(self.names.features)),
            notes=["The data is synthetic: it shows what the test can tell apart, and says nothing of real sensors."],
        )

    def _words(self, split: str) -> list[str]:
        """Training entities perform the development words too, so that `calibrate` can hold any of them out."""
        return self.protocol.words_of("test" if split == "test" else "dev")

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        entities, words = self.entities(part), self._words(part)
        attributes = {name: entities[ATTRIBUTE + name].to_numpy() for name in attribute_names(entities)}
        actions, scored = zip(*map(self.perform, words), strict=True)
        observed = [self.observe(attributes, word) for word in words]
        script = Script(words, list(actions), list(scored))
        return execution_part(entities, script, observed, self.sense(attributes, part), self.names)
