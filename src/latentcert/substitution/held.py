"""What the fits make of held entities: fold by fold, and pooled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.method import OPEN_PARTS, Parts
from latentcert.substitution.accuracy import Responses
from latentcert.substitution.agreement import distance_rows
from latentcert.substitution.fitting import (
    Branch,
    branches,
    evidence,
    fold_fits,
    fold_parts,
    own_coordinates,
    prefix,
    some_entities,
    stored_compiler,
)
from latentcert.substitution.response_chart import Bridge, stored_chart
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell

EVIDENCE = {"dev": "dev", "test": "test_evidence"}
RESPONSES = {"dev": "dev", "test": "test_responses"}


@dataclass(frozen=True)
class Fold:
    """One fit, with its own rows. A study without folds has one."""

    cell: SubstitutionCell
    parts: Parts
    fitted: Bundle
    prefix: str

    @cached_property
    def bridge(self) -> Bridge:
        queries = self.parts["train"].facts["queries"]
        return Bridge(stored_chart(self.fitted), np.array(self.cell.protocol.in_bridge(queries)))

    @property
    def own_numbers(self) -> list[int]:
        """Of the branches that have a user's compiler."""
        return [number for number, compiler in enumerate(self.fitted.facts["compilers"]) if compiler["own"]]

    def ask_own(self, split: str) -> dict[str, Floats]:
        """The answers of the user's compilers, under the names by which they are stored."""
        train, held, trained = self.parts["train"], self.parts[EVIDENCE[split]], self.fitted.arrays["coordinates"]
        return {
            f"{self.prefix}own/{number}/{split}": own_coordinates(
                self.cell, train, held, branches(held)[number], trained
            )
            for number in self.own_numbers
        }

    def coordinates(self, split: str, answers: Mapping[str, Array]) -> dict[Branch, Floats]:
        """By kernel ridge, but where `answers` has those of a user's compiler."""
        held = self.parts[EVIDENCE[split]]
        return {
            branch: answers[name]
            if (name := f"{self.prefix}own/{number}/{split}") in answers
            else stored_compiler(self.fitted, number)(evidence(held, self.cell.protocol, branch))
            for number, branch in enumerate(branches(held))
        }

    def responses(self, split: str, answers: Mapping[str, Array], bridge: Bridge | None = None) -> Responses:
        held, bridge = self.parts[RESPONSES[split]], bridge or self.bridge
        decoded = {branch: bridge.place(each) for branch, each in self.coordinates(split, answers).items()}
        return Responses(held.tables["entities"], decoded, *bridge.locate(held.arrays["responses"]))

    def distances(self, answers: Mapping[str, Array]) -> pl.DataFrame | None:
        """None where the training responses do not vary."""
        if not (
            normaliser := float(np.square(self.bridge.place(self.fitted.arrays["coordinates"])).sum(axis=1).mean())
        ):
            return None
        points = {branch: self.bridge.place(each) for branch, each in self.coordinates("test", answers).items()}
        return distance_rows(self.parts["test_evidence"].tables["entities"], points, normaliser)


@dataclass(frozen=True)
class Held:
    folds: list[Fold]
    answers: Mapping[str, Array]
    """Of the user's compilers, so far."""

    @classmethod
    def of(cls, cell: SubstitutionCell, parts: Parts, fitted: Bundle, answers: Mapping[str, Array]) -> Self:
        count = cell.protocol.folds
        each = zip(fold_parts(parts, count), fold_fits(fitted), strict=True)
        return cls([Fold(cell, *both, prefix(k, count)) for k, both in enumerate(each)], {**fitted.arrays, **answers})

    def responses(self, split: str, without_offsets: bool = False) -> Responses:
        bridges = (replace(fold.bridge, without_offsets=True) if without_offsets else None for fold in self.folds)
        return Responses.pooled([f.responses(split, self.answers, b) for f, b in zip(self.folds, bridges, strict=True)])

    def distances(self) -> pl.DataFrame | None:
        each = [rows for fold in self.folds if (rows := fold.distances(self.answers)) is not None]
        return pl.concat(each).sort("a", "b", "entity") if len(each) == len(self.folds) else None

    def in_one_frame(self) -> Responses:
        """The test responses, such that those of different folds can be compared: in the first fold's units."""
        first = self.folds[0]
        if len(self.folds) == 1:
            return first.responses("test", self.answers)

        def flat(fold: Fold, standardised: Floats) -> Floats:
            ours = first.bridge.chart.standardiser(fold.bridge.chart.standardiser.restore(standardised))
            return ours.reshape(len(ours), -1) - first.bridge.centre

        # All that is decoded lies in the span of the folds' centres and axes.
        corners = [np.eye(f.fitted.arrays["coordinates"].shape[1] + 1)[:, 1:] for f in self.folds]
        spanning = np.vstack([flat(f, f.bridge.decode(at)) for f, at in zip(self.folds, corners, strict=True)])
        frame, each = Spectrum.of(Matrix.of(spanning)).axes, []
        for fold in self.folds:
            held, coordinates = fold.parts["test_responses"], fold.coordinates("test", self.answers)
            decoded = {branch: flat(fold, fold.bridge.decode(at)) @ frame for branch, at in coordinates.items()}
            measured = flat(fold, fold.bridge.standardised(held.arrays["responses"]))
            off = np.square(measured - measured @ frame @ frame.T).sum(axis=1)
            each.append(Responses(held.tables["entities"], decoded, measured @ frame, off))
        return Responses.pooled(each)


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
