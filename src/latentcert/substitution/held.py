"""What the fits make of held entities: fold by fold, and pooled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.method.contract import Parts
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.substitution.accuracy import Responses
from latentcert.substitution.agreement import distance_rows
from latentcert.substitution.compilers import Branch, stored_compiler
from latentcert.substitution.fitting import branches, evidence, own_coordinates
from latentcert.substitution.folds import fold_fits, fold_parts, prefix
from latentcert.substitution.model import Bridge, stored_chart
from latentcert.substitution.settings import SubstitutionCell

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
