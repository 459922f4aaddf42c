"""What every source of a substitution study shares: settling the protocol, and cutting the parts."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.measurements import first_present, mean_of_present, repeat_share
from latentcert.inputs.source import S, Source
from latentcert.inputs.splits import after_dropping, deal, refuse_lone_entities, require_entities
from latentcert.method import Cost, Parts
from latentcert.substitution.checks import STRATA
from latentcert.substitution.settings import SubstitutionProtocol, as_list
from latentcert.workers.scheduler import Scheduler

PARTS = {"train": "train", "dev": "dev", "test_evidence": "test", "test_responses": "test"}
"""The split whose entities each part holds."""
_QUERIES_PER_PANEL_QUERY = 6
_GROUPS_IN_A_FOLD, _LEAST_GROUPS = 2, 9
_LEAST_TESTED = 10
"""A check needs eight test groups by default, and the controls set a few aside as not typical."""


@dataclass(frozen=True)
class Request:
    """One repeat of one modality on some queries, which a part needs of every entity in its split."""

    name: str
    """The array's name in the part."""
    modality: str
    queries: list[str]
    repeat: int
    optional: bool = False
    """Whether a missing measurement may be given as NaN, and is no fault."""


@dataclass(frozen=True)
class Layout:
    """The modalities, queries and repeats that a data set has."""

    modalities: list[str]
    queries: list[str]
    """The queries of the response modality, sorted."""
    repeats: list[int]
    """The repeats of the response modality, in rising order."""
    common: list[str] | None = None
    """The queries that every modality has, where that is not all."""
    embedded: Collection[str] = ()
    """The modalities that have one measurement of each entity, and no query."""

    def settle(self, protocol: SubstitutionProtocol, seed: int) -> SubstitutionProtocol:
        """Fill in the protocol's default response, panels and repeats, or raise one error that lists every fault."""
        panels = protocol.panels and [self._as_written(panel) for panel in protocol.panels]
        bridge = protocol.bridge and self._as_written(protocol.bridge)
        protocol = protocol.model_copy(update={"panels": panels, "bridge": bridge})
        free = [query for query in self.common or self.queries if query not in (protocol.bridge or ())]
        size = max(1, min(len(self.queries) // _QUERIES_PER_PANEL_QUERY, len(free) // 2))
        dealt = sorted(free, key=lambda query: stable_hash(seed, "panel", query))
        defaults = {
            "response": self.modalities[0],
            "panels": [sorted(dealt[:size]), sorted(dealt[size : 2 * size])],
            "evidence_repeat": self._repeat_besides(protocol.response_repeat, self.repeats[0]),
            "response_repeat": self._repeat_besides(protocol.evidence_repeat, self.repeats[:2][-1]),
        }
        settled = protocol.model_copy(update={k: v for k, v in defaults.items() if getattr(protocol, k) is None})
        if faults := list(self._faults(settled)):
            raise InputError("\n".join(faults))
        return settled

    def _as_written(self, names: list[str]) -> list[str]:
        """The names, with each number spelt as the one query that has its value is: "1" may stand for "1.0"."""
        numbers = pl.Series(self.queries, dtype=pl.String).cast(pl.Float64, strict=False).to_numpy()
        wanted = pl.Series(names, dtype=pl.String).cast(pl.Float64, strict=False).to_numpy()
        matches = (np.flatnonzero(numbers == number) for number in wanted)
        return [self.queries[at[0]] if len(at) == 1 else name for name, at in zip(names, matches, strict=True)]

    def _repeat_besides(self, other: int | list[int] | None, usual: int) -> int:
        """The first repeat that the `other` setting does not use, trying `usual` first and falling back on it."""
        taken = [] if other is None else as_list(other)
        return next((repeat for repeat in (usual, *self.repeats) if repeat not in taken), usual)

    def _faults(self, protocol: SubstitutionProtocol) -> Iterator[str]:
        """Yield a message for each way in which a protocol does not suit the measurements."""
        chosen = protocol.panel_queries
        if protocol.response not in self.modalities:
            yield (
                f'protocol.response "{protocol.response}" is no modality. '
                f"{suggestion(str(protocol.response), self.modalities)}"
            )
        for key, names in (("panels", chosen), ("bridge", protocol.bridge or [])):
            for query in names:
                if query not in self.queries:
                    yield f'protocol.{key} names "{query}", which is no query. {suggestion(query, self.queries)}'
        if twice := [query for query, count in Counter(chosen).items() if count > 1]:
            yield f"protocol.panels holds {listed(twice, len(twice))} twice. Keep the panels disjoint."
        if scored := [query for query in chosen if query in (protocol.bridge or ())]:
            yield f"protocol.bridge holds {listed(scored)}, which a panel holds too. Keep each in one."
        if not set(self.queries) - set(chosen):
            yield (
                f"The panels cover all {len(self.queries)} queries, so the bridge is empty. "
                "Leave at least one query out of both."
            )
        elif not all(protocol.panels or ()):
            yield "Two panels need two queries that every modality has, outside protocol.bridge. Record more."
        repeats = protocol.evidence_repeat, protocol.response_repeat
        if any(isinstance(each, list) for each in repeats) and set(as_list(repeats[0])) & set(as_list(repeats[1])):
            yield "protocol.evidence_repeat and protocol.response_repeat share a repeat. Keep it in one list."

    def requests(self, part: str, protocol: SubstitutionProtocol) -> list[Request]:
        """The measurements that a part needs under a settled protocol. Requests of one name become one array."""
        response, repeats = str(protocol.response), as_list(protocol.response_repeat)
        bridge = list(compress(self.queries, protocol.in_bridge(self.queries)))

        def for_repeats(name: str, modality: str, queries: list[str], repeats: list[int]) -> list[Request]:
            """One request for each repeat. Where there are several, any may be missing."""
            asked = queries[:1] if modality in self.embedded else queries
            return [Request(name, modality, asked, repeat, optional=len(repeats) > 1) for repeat in repeats]

        evidence = [
            request
            for modality in sorted(self.modalities)
            for request in for_repeats(
                f"evidence/{modality}", modality, protocol.panel_queries, as_list(protocol.evidence_repeat)
            )
        ]
        # `dev` has the responses to all queries, so that a fresh split can train on its entities.
        responses = for_repeats("responses", response, bridge if part == "test_responses" else self.queries, repeats)
        again = [Request("repeated", response, bridge, r, optional=True) for r in self.repeats if r not in repeats]
        return {
            "train": evidence + responses,
            "dev": evidence + responses + again,
            "test_evidence": evidence,
            "test_responses": responses + again,
        }[part]


class MeasuredSource(Source[S, SubstitutionProtocol]):
    """A source of measurements by entity, query and repeat. Its inventory has `settled()` as its protocol."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """The modalities, queries and repeats that were measured."""

    @property
    @abstractmethod
    def listed(self) -> pl.DataFrame:
        """Every entity with its category, group, split and any session, including those that will be dropped."""

    @property
    def dropped(self) -> Collection[str]:
        """The names of the entities that are left out because they lack a measurement."""
        return ()

    @abstractmethod
    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        """Read what each request asks of these entities, and nothing else, as (entities, queries, features)."""

    @property
    def entities(self) -> pl.DataFrame:
        """The table of the entities that the study uses: those listed, less those dropped."""
        return self.listed.filter(~pl.col("entity").is_in(list(self.dropped)))

    def settled(self) -> SubstitutionProtocol:
        """The study's protocol, with its defaults filled in from the data."""
        return self._settled(self.protocol)

    def _settled(self, protocol: SubstitutionProtocol) -> SubstitutionProtocol:
        """Fill in the defaults of the given protocol from this source's layout and seed."""
        return self.layout.settle(protocol, self.seed)

    def requests(self, part: str) -> list[Request]:
        """The measurements that the named part needs."""
        return self.layout.requests(part, self.protocol)

    def members(self, part: str, among: pl.DataFrame | None = None) -> pl.DataFrame:
        """The table of a part's entities. With folds, every part has every entity, with its `fold`."""
        rows = self.entities if among is None else among
        columns = ["entity", "category", "group", *{"session"} & {*rows.columns}]
        if (folds := self.protocol.folds) is None:
            return rows.filter(split=PARTS[part]).select(columns)
        return rows.select(*columns, fold=deal(rows["group"], rows["category"], self.seed, [1] * folds))

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """Read one part, with each list of repeats averaged over those that are present."""
        rows, requests = self.members(part), self.requests(part)
        repeats = defaultdict(list)
        for request, array in zip(requests, self.measure(rows["entity"].to_list(), requests, scheduler), strict=True):
            repeats[request.name].append(array)
        facts: dict[str, Any] = {"modalities": sorted(self.layout.modalities), "queries": self.layout.queries}
        if part == "train" and len(repeats["responses"]) > 1:
            facts["repeat_share"] = repeat_share(repeats["responses"])
        arrays = {
            name: first_present(each) if name == "repeated" else mean_of_present(each) for name, each in repeats.items()
        }
        return Bundle(arrays, {"entities": rows}, facts)

    def counts(self) -> dict[str, dict[str, int]]:
        """Count each part's entities and groups, and refuse splits or strata too small to fit or to compare."""
        if (folds := self.protocol.folds) is None:
            require_entities(self.entities, {"train": 3, "dev": 1, "test": 2}, len(self.dropped))
        elif (groups := self.entities["group"].n_unique()) < _GROUPS_IN_A_FOLD * folds or groups < _LEAST_GROUPS:
            raise InputError(
                f"There are {groups} groups, and {folds} folds need {max(_GROUPS_IN_A_FOLD * folds, _LEAST_GROUPS)}. "
                f"{after_dropping(len(self.dropped))}Lower protocol.folds, or add entities."
            )
        members = {part: self.members(part) for part in PARTS}
        refuse_lone_entities(self.entities, STRATA, members["test_responses"]["entity"].to_list())
        return {part: {"entities": rows.height, "groups": rows["group"].n_unique()} for part, rows in members.items()}

    def split_notes(self) -> list[str]:
        """Notes for the user on entities that were dropped, on folds, and on a test split that is too small."""
        dropped, notes = sorted(self.dropped), []
        if dropped:
            notes.append(f"{len(dropped)} entities lack a measurement and are dropped: {listed(dropped, 20)}.")
        if folds := self.protocol.folds:
            notes.append(
                f"The groups are dealt into {folds} folds, so every part lists them all and no fit sees what it is "
                "scored on. A split column is not used, and nothing stays sealed: all entities count as looked at, "
                "those marked test too. To keep a holdout, leave out protocol.folds."
            )
        elif (units := self.members("test_responses")["group"].n_unique()) < _LEAST_TESTED:
            notes.append(
                f"Test has {units} independent units, which is too few to judge. Set protocol.folds, such as 5."
            )
        return notes

    def dropped_sentence(self) -> str:
        """The sentence of the methods paragraph that counts the dropped entities, or "" if there are none."""
        count = len(self.dropped)
        return f"Of {self.listed.height} entities, {count} lacked a measurement and were left out." if count else ""

    def cost(self, features: Mapping[str, int]) -> Cost:
        """Estimate the time, memory and disk of fitting and scoring, from each modality's number of features."""
        values = self.entities.height * len(self.layout.queries) * max(features.values())
        controls = 1.2e-5 * min(self.entities.height, 750) ** 2 * (self.protocol.folds or 1)
        return Cost(0.5 + controls + 7e-7 * values, 1.6e8 + 60.0 * values, 1e6 + 10.0 * values)


def write_measurements(parts: Parts, protocol: SubstitutionProtocol, folder: Path) -> dict[str, Json]:
    """Write parts as a table for each modality and one of entities, and return the `[source]` table that reads them.

    A part holds only what its protocol used, with several repeats averaged, so each of those is written as the mean.
    """
    facts, response = parts["train"].facts, str(protocol.response)
    bridge = list(compress(facts["queries"], protocol.in_bridge(facts["queries"])))
    evidence, responses = as_list(protocol.evidence_repeat), as_list(protocol.response_repeat)
    other = min({*evidence, max(responses) + 1} - set(responses))
    tables: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for part in parts.values():
        entities = part.tables["entities"]["entity"]
        for modality, values in part.under("evidence").items():
            tables[modality] += [_measurement_rows(values, entities, protocol.panel_queries, r) for r in evidence]
        for name, repeats in (("responses", responses), ("repeated", [other])):
            if name in part.arrays:
                values = part.arrays[name]
                queries = bridge if values.shape[1] == len(bridge) else facts["queries"]
                tables[response] += [_measurement_rows(values, entities, queries, repeat) for repeat in repeats]
    files = {modality: f"modality-{number}.parquet" for number, modality in enumerate(sorted(tables))}
    for modality, file in files.items():
        pl.concat(tables[modality]).unique(maintain_order=True).write_parquet(folder / file)
    splits = [parts[part].tables["entities"].with_columns(split=pl.lit(split)) for part, split in PARTS.items()]
    rows = pl.concat(splits).unique("entity", maintain_order=True).drop("fold", strict=False)
    rows.drop(["split"] if protocol.folds else []).write_parquet(folder / "entities.parquet")
    return {"kind": "files", "modalities": files, "entities": "entities.parquet"}


def _measurement_rows(values: Floats, entities: pl.Series, queries: list[str], repeat: int) -> pl.DataFrame:
    """Measurements (entities, queries, features) as a user's table, without those that are missing."""
    count, asked, width = values.shape
    keys = {"entity": entities.gather(np.repeat(np.arange(count), asked))}
    if asked == len(queries):  # An embedding has one row for each entity, and no query.
        keys |= {"query": pl.Series(queries * count), "repeat": pl.Series([repeat] * count * asked)}
    features = {f"feature_{index:06}": pl.Series(column) for index, column in enumerate(values.reshape(-1, width).T)}
    return pl.DataFrame(keys | features).filter(~np.isnan(values).all(axis=2).ravel())
