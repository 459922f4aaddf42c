"""A run's open entities, to be split afresh."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from latentcert.method.contract import OPEN_PARTS, Parts
from latentcert.schema.base import Array, Floats, Json
from latentcert.schema.bundle import Bundle, prefixed
from latentcert.substitution.folds import some_entities
from latentcert.substitution.settings import OpenedSubstitution


@dataclass(frozen=True)
class Pool:
    entities: pl.DataFrame
    evidence: dict[str, Floats]
    responses: Floats
    """To all queries. Version 1 loads only a `dev` entity's responses to the bridge, so it cannot be in `train`."""
    bridge: Array
    facts: dict[str, Json]

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        protocol, facts = opened.cell.protocol, opened.parts["train"].facts
        parts = [opened.parts[name] for name in OPEN_PARTS[: 1 if protocol.folds else 2]]
        bridge = np.array(protocol.in_bridge(facts["queries"]))

        def widened(responses: Floats) -> Floats:
            if responses.shape[1] == len(bridge):
                return responses
            whole = np.full((len(responses), len(bridge), responses.shape[2]), np.nan)
            whole[:, bridge] = responses
            return whole

        return cls(
            pl.concat(part.tables["entities"] for part in parts),
            {m: np.concatenate([part.arrays[f"evidence/{m}"] for part in parts]) for m in facts["modalities"]},
            np.concatenate([widened(part.arrays["responses"]) for part in parts]),
            bridge,
            facts,
        )

    @property
    def groups(self) -> Array:
        """Each entity's, numbered from 0 in the order of their names."""
        return self.entities["group"].rank("dense").to_numpy().astype(np.int64) - 1

    def shuffled(self, rng: np.random.Generator) -> Array:
        return rng.permutation(self.groups.max() + 1)

    def parts(self, train: Array, dev: Array, test: Array) -> Parts:
        """From each split's groups."""
        whole = Bundle(
            prefixed("evidence", self.evidence) | {"responses": self.responses}, {"entities": self.entities}, self.facts
        )
        held = replace(whole, arrays=whole.arrays | {"responses": self.responses[:, self.bridge]})
        chosen = {"train": train, "dev": dev, "test_evidence": test, "test_responses": test}
        return {
            name: some_entities(whole if name == "train" else held, np.isin(self.groups, groups))
            for name, groups in chosen.items()
        }

    def dealt(self, order: Array, folds: int) -> Parts:
        """The groups in this order go to the folds in turn."""
        fold = np.argsort(order)[self.groups] % folds
        return replace(self, entities=self.entities.with_columns(fold=fold)).parts(order, order, order)
