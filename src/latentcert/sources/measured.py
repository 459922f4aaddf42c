"""What every source of a substitution study shares: settling the protocol, and cutting the parts."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.method.contract import Cost
from latentcert.numerics.seeds import stable_hash
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError, listed, suggestion
from latentcert.sources.base import S, Source
from latentcert.sources.entities import entity_counts, require_entities
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.work.scheduler import Scheduler

PARTS = {"train": "train", "dev": "dev", "test_evidence": "test", "test_responses": "test"}
"""Each part's split."""
_QUERIES_PER_PANEL_QUERY = 6


@dataclass(frozen=True)
class Request:
    """Measurements that a part needs, of every entity in its split."""

    name: str
    """The array's name in the part."""
    modality: str
    queries: list[str]
    repeat: int
    optional: bool = False
    """If so, what is missing may be NaN."""


@dataclass(frozen=True)
class Layout:
    """What was measured."""

    modalities: list[str]
    queries: list[str]
    """In sorted order."""
    repeats: list[int]
    """Of the response modality, in rising order."""

    def settle(self, protocol: SubstitutionProtocol, seed: int) -> SubstitutionProtocol:
        """The protocol with its defaults filled in. An error lists every fault at once."""
        size = max(1, len(self.queries) // _QUERIES_PER_PANEL_QUERY)
        dealt = sorted(self.queries, key=lambda query: stable_hash(seed, "panel", query))
        defaults = {
            "response": self.modalities[0],
            "panels": [sorted(dealt[:size]), sorted(dealt[size : 2 * size])],
            "evidence_repeat": self.repeats[0],
            "response_repeat": self.repeats[:2][-1],
        }
        settled = protocol.model_copy(update={k: v for k, v in defaults.items() if getattr(protocol, k) is None})
        chosen, faults = settled.panel_queries, []
        if settled.response not in self.modalities:
            faults.append(
                f'protocol.response "{settled.response}" is no modality. '
                f"{suggestion(str(settled.response), self.modalities)}"
            )
        faults += [
            f'protocol.panels names "{query}", which is no query. {suggestion(query, self.queries)}'
            for query in chosen
            if query not in self.queries
        ]
        if twice := [query for query, count in Counter(chosen).items() if count > 1]:
            faults.append(
                f"protocol.panels holds {listed(twice, len(twice))} twice. The panels must be disjoint: keep each once."
            )
        if not set(self.queries) - set(chosen):
            faults.append(
                f"The panels cover all {len(self.queries)} queries, so the bridge is empty. "
                "Leave at least one query out of both."
            )
        if faults:
            raise InputError("\n".join(faults))
        return settled

    def requests(self, part: str, protocol: SubstitutionProtocol) -> list[Request]:
        """A settled protocol's needs. Only `train` gives responses to the panels' own queries."""
        response, repeat = str(protocol.response), protocol.response_repeat or 0
        bridge = [query for query in self.queries if query not in protocol.panel_queries]
        evidence = [
            Request(f"evidence/{modality}", modality, protocol.panel_queries, protocol.evidence_repeat or 0)
            for modality in sorted(self.modalities)
        ]
        responses = [Request("responses", response, self.queries if part == "train" else bridge, repeat)]
        again = [
            Request("repeated", response, bridge, other, optional=True) for other in self.repeats if other != repeat
        ]
        return {
            "train": evidence + responses,
            "dev": evidence + responses + again[:1],
            "test_evidence": evidence,
            "test_responses": responses,
        }[part]


class MeasuredSource(Source[S, SubstitutionProtocol]):
    """A source of measurements by entity, query and repeat. `identity` returns `layout.settle(...)` as its protocol."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def entities(self) -> pl.DataFrame:
        """As `settle_entities` gives them."""

    @abstractmethod
    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        """For each request, (entities, queries, features). Nothing else may be read."""

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        rows = self.entities.filter(split=PARTS[part]).select("entity", "category", "group")
        requests = self.layout.requests(part, self.protocol)
        measured = self.measure(rows["entity"].to_list(), requests, scheduler)
        arrays = {
            request.name: np.asarray(array, np.float64) for request, array in zip(requests, measured, strict=True)
        }
        return Bundle(
            arrays, {"entities": rows}, {"modalities": sorted(self.layout.modalities), "queries": self.layout.queries}
        )

    def counts(self) -> dict[str, dict[str, int]]:
        """For the inventory. It refuses splits that are too small to fit or to compare."""
        require_entities(self.entities, {"train": 3, "dev": 1, "test": 2})
        return {part: entity_counts(self.entities, split) for part, split in PARTS.items()}

    def cost(self, features: Mapping[str, int]) -> Cost:
        """Of fitting and scoring, given each modality's number of features."""
        values = self.entities.height * len(self.layout.queries) * max(features.values())
        return Cost(2.0 + 3e-7 * values, 3e8 + 50.0 * values, 1e6 + 10.0 * values)
