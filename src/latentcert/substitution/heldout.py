"""Applying the fits to held-out entities, fold by fold, to make the records that the checks read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.records import Check
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.method import OPEN_PARTS, Parts
from latentcert.substitution.checks import Branch, Distances, Responses, group_numbers, no_distances, run_checks
from latentcert.substitution.fitting import (
    Compiler,
    ResponseChart,
    branches,
    evidence,
    fit_fold,
    fold_fits,
    fold_parts,
    own_coordinates,
    select_entities,
    stored_chart,
)
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell

DISTANCES = ("same", "wrong", "population")
"""The columns of the table of distances, after the entity and the pair of sensors."""
_EVIDENCE_PART = {"dev": "dev", "test": "test_evidence"}
_RESPONSE_PART = {"dev": "dev", "test": "test_responses"}


@dataclass(frozen=True, eq=False)
class Bridge:
    """A response chart on the scored queries alone, which turns responses into points with the same distances.

    The chart is affine, so a point needs only as many numbers as the chart has coordinates.
    """

    chart: ResponseChart
    queries: Array
    """Which of all the queries are in the bridge."""
    without_offsets: bool = False
    """Whether each response, decoded or measured, loses its mean over those queries."""

    def decode(self, coordinates: Floats) -> Floats:
        """The standardised responses to the bridge of chart coordinates: (n, rank) → (n, queries, features)."""
        return self._levelled(self.chart.decode(coordinates, len(self.queries))[:, self.queries])

    def standardised(self, measured: Floats) -> Floats:
        """Standardise measured responses, given for the bridge or for all queries, and keep the bridge's."""
        on_bridge = measured[:, self.queries] if measured.shape[1] > self.queries.sum() else measured
        return self._levelled(self.chart.standardiser(on_bridge))

    def _levelled(self, responses: Floats) -> Floats:
        """Subtract each response's mean over the queries, if this bridge is `without_offsets`."""
        return responses - responses.mean(axis=1, keepdims=True) if self.without_offsets else responses

    @cached_property
    def centre(self) -> Floats:
        """The population's response to the bridge, flattened: what the coordinate 0 decodes to."""
        return self.decode(np.zeros((1, self.chart.chart.axes.shape[1]))).ravel()

    @cached_property
    def _frame(self) -> tuple[Floats, Floats]:
        """An orthonormal basis of the decoded responses, and the matrix that takes coordinates into it."""
        rank = self.chart.chart.axes.shape[1]
        directions = self.decode(np.eye(rank)).reshape(rank, len(self.centre)) - self.centre
        frame, triangle = np.linalg.qr(directions.T)
        return frame, triangle.T

    def place(self, coordinates: Floats) -> Floats:
        """Turn chart coordinates into points whose distances are those of the decoded responses."""
        return coordinates @ self._frame[1]

    def locate(self, measured: Floats) -> tuple[Floats, Floats]:
        """Project measured responses on the chart: the nearest points, and the squared distances to them."""
        rows = Matrix.of(measured.reshape(len(measured), -1))
        points, off = [], []
        for block in rows.slices():
            offsets = self.standardised(measured[block]).reshape(-1, len(self.centre)) - self.centre
            points.append(offsets @ self._frame[0])
            off.append(np.square(offsets - points[-1] @ self._frame[0].T).sum(axis=1))
        return np.concatenate(points), np.concatenate(off)


@dataclass(frozen=True)
class Fold:
    """One fit, with the parts that it was fitted on and is scored on. A study without folds has one."""

    cell: SubstitutionCell
    parts: Parts
    fitted: Bundle
    prefix: str
    """What the names of this fold's stored arrays begin with."""

    @cached_property
    def bridge(self) -> Bridge:
        """This fold's chart, on the queries that are scored."""
        queries = self.parts["train"].facts["queries"]
        return Bridge(stored_chart(self.fitted), np.array(self.cell.protocol.in_bridge(queries)))

    @property
    def own_branches(self) -> list[int]:
        """The numbers of the branches whose compiler is a user's regressor."""
        return [number for number, compiler in enumerate(self.fitted.facts["compilers"]) if compiler["own"]]

    def ask_own(self, split: str) -> dict[str, Floats]:
        """Call the user's compilers on a split, and return their coordinates by stored name."""
        train, held = self.parts["train"], self.parts[_EVIDENCE_PART[split]]
        targets, answers = self.fitted.arrays["coordinates"], {}
        for number in self.own_branches:
            name = f"{self.prefix}own/{number}/{split}"
            answers[name] = own_coordinates(self.cell, train, held, branches(held)[number], targets)
        return answers

    def coordinates(self, split: str, answers: Mapping[str, Array]) -> dict[Branch, Floats]:
        """Each branch's predicted coordinates for a split: the user's where `answers` has them, else kernel ridge's."""
        held, predicted = self.parts[_EVIDENCE_PART[split]], {}
        for number, branch in enumerate(branches(held)):
            name = f"{self.prefix}own/{number}/{split}"
            if name in answers:
                predicted[branch] = answers[name]
            else:
                predicted[branch] = Compiler.stored(self.fitted, number)(evidence(held, self.cell.protocol, branch))
        return predicted

    def responses(self, split: str, answers: Mapping[str, Array], without_offsets: bool = False) -> Responses:
        """The decoded and measured responses of this fold's `dev` or `test` entities."""
        held = self.parts[_RESPONSE_PART[split]]
        bridge = replace(self.bridge, without_offsets=True) if without_offsets else self.bridge
        decoded = {branch: bridge.place(each) for branch, each in self.coordinates(split, answers).items()}
        measured, off_chart = bridge.locate(held.arrays["responses"])
        return Responses(str(self.cell.protocol.response), held.tables["entities"], decoded, measured, off_chart)

    def distances(self, answers: Mapping[str, Array]) -> pl.DataFrame | None:
        """The table of distances of this fold's test entities, or None if the training responses do not vary."""
        normaliser = float(_squared_length(self.bridge.place(self.fitted.arrays["coordinates"])).mean())
        if not normaliser:
            return None
        points = {branch: self.bridge.place(each) for branch, each in self.coordinates("test", answers).items()}
        return distance_rows(self.parts["test_evidence"].tables["entities"], points, normaliser)


@dataclass(frozen=True)
class HeldOut:
    """Every fold's predictions for its held-out entities, pooled, and the checks that are made on them."""

    cell: SubstitutionCell
    folds: list[Fold]
    answers: Mapping[str, Array] = field(default_factory=dict)
    """The coordinates that the user's compilers have given so far, by their stored names."""

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        """Read the folds of a fitted cell, with the stored answers of the user's compilers."""
        cell, earlier = opened.cell, opened.earlier.get("test_evidence")
        folds = _folds(cell, fold_parts(opened.parts, cell.protocol.folds), fold_fits(opened.fitted))
        return cls(cell, folds, opened.fitted.arrays | (earlier.arrays if earlier else {}))

    @classmethod
    def fit(cls, cell: SubstitutionCell, parts: Parts) -> Self:
        """Fit the study afresh with kernel ridge on made-up parts. It is never for a real holdout."""
        cell, parts_by_fold = replace(cell, live_model=None), fold_parts(parts, cell.protocol.folds)
        return cls(cell, _folds(cell, parts_by_fold, [fit_fold(cell, each) for each in parts_by_fold]))

    def checks(self, claim: str) -> list[Check]:
        """Make all the checks of one claim, on the records that it reads."""
        gates, seed = self.cell.gates, self.cell.seed
        if claim == "development":
            return run_checks(claim, self.dev, gates, seed)
        if claim == "agreement":
            if self.distances is None:
                return no_distances()
            return [made for pair in _by_pair(self.distances) for made in run_checks(claim, pair, gates, seed)]
        return run_checks(claim, self._in_one_frame() if claim == "within_category" else self.test, gates, seed)

    def ask_own(self, split: str) -> dict[str, Floats]:
        """Call the user's compilers on a split of every fold, and return their coordinates by stored name."""
        return {name: answer for fold in self.folds for name, answer in fold.ask_own(split).items()}

    @property
    def has_own_compilers(self) -> bool:
        """Whether any branch's compiler is a user's regressor."""
        return bool(self.folds[0].own_branches)

    @cached_property
    def dev(self) -> Responses:
        """The decoded and measured responses of the development entities."""
        return _pooled([fold.responses("dev", self.answers) for fold in self.folds])

    @cached_property
    def test(self) -> Responses:
        """The decoded and measured responses of the test entities."""
        return _pooled([fold.responses("test", self.answers) for fold in self.folds])

    @cached_property
    def accuracy_without_offsets(self) -> list[Check]:
        """The checks of `accuracy`, made with every response less its own mean over the bridge queries."""
        levelled = _pooled([fold.responses("test", self.answers, without_offsets=True) for fold in self.folds])
        return run_checks("accuracy", levelled, self.cell.gates, self.cell.seed)

    @cached_property
    def distances(self) -> pl.DataFrame | None:
        """The table of distances of all test entities, or None if some fold's training responses do not vary."""
        tables = [fold.distances(self.answers) for fold in self.folds]
        known = [rows for rows in tables if rows is not None]
        return pl.concat(known).sort("a", "b", "entity") if len(known) == len(tables) else None

    def _in_one_frame(self) -> Responses:
        """The test responses in the first fold's units, so that entities of different folds can be compared."""
        first = self.folds[0]
        if len(self.folds) == 1 or not self.test.entities["category"].count():
            return self.test

        def converted(fold: Fold, standardised: Floats) -> Floats:
            """Turn a fold's standardised responses into flat offsets from the first fold's population response."""
            ours = first.bridge.chart.standardiser(fold.bridge.chart.standardiser.restore(standardised))
            return ours.reshape(len(ours), -1) - first.bridge.centre

        # All that is decoded lies in the span of the folds' centres and axes.
        corners = [np.eye(f.fitted.arrays["coordinates"].shape[1] + 1)[:, 1:] for f in self.folds]
        spanning = np.vstack([converted(f, f.bridge.decode(at)) for f, at in zip(self.folds, corners, strict=True)])
        frame, each = Spectrum.of(Matrix.of(spanning)).axes, []
        for fold in self.folds:
            held, coordinates = fold.parts["test_responses"], fold.coordinates("test", self.answers)
            decoded = {branch: converted(fold, fold.bridge.decode(at)) @ frame for branch, at in coordinates.items()}
            measured = converted(fold, fold.bridge.standardised(held.arrays["responses"]))
            off_frame = _squared_length(measured - measured @ frame @ frame.T)
            each.append(Responses(self.test.response, held.tables["entities"], decoded, measured @ frame, off_frame))
        return _pooled(each)


def _folds(cell: SubstitutionCell, parts: Sequence[Parts], fits: Sequence[Bundle]) -> list[Fold]:
    """Join each fold's parts to its fit."""
    return [
        Fold(cell, own_parts, fitted, f"fold/{number}/" if cell.protocol.folds else "")
        for number, (own_parts, fitted) in enumerate(zip(parts, fits, strict=True))
    ]


def _pooled(folds: Sequence[Responses]) -> Responses:
    """Join the folds' responses, sorted by entity. Each fold has its own chart, so rows cannot be compared."""
    entities = pl.concat(fold.entities for fold in folds)
    order = entities["entity"].arg_sort().to_numpy()
    width = max(fold.measured.shape[1] for fold in folds)

    def stacked(points: Sequence[Floats]) -> Floats:
        """Join the folds' points in the order of the entities, padding lower ranks with zeros."""
        return np.vstack([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in points])[order]

    return Responses(
        folds[0].response,
        entities[order],
        {branch: stacked([fold.decoded[branch] for fold in folds]) for branch in folds[0].decoded},
        stacked([fold.measured for fold in folds]),
        np.concatenate([fold.off_chart for fold in folds])[order],
    )


def distance_rows(entities: pl.DataFrame, points: Mapping[Branch, Floats], normaliser: float) -> pl.DataFrame:
    """Tabulate the same-entity, wrong-entity and population distances for each entity and each pair of sensors.

    Panel 0 of one sensor is crossed with panel 1 of the other. Squared distances are divided by `normaliser`.
    """
    frames = []
    for a, b in itertools.combinations(sorted({modality for modality, _ in points}), 2):
        crossed = [(points[a, panel], points[b, 1 - panel]) for panel in (0, 1)]
        both_ways = crossed + [(v, u) for u, v in crossed]
        distances = {
            "same": [_squared_length(u - v) for u, v in crossed],
            "wrong": [_mean_distance_to_others(u, v) for u, v in both_ways],
            "population": [_squared_length(u) for u, _ in both_ways],
        }
        columns = {name: np.mean(terms, axis=0) / normaliser for name, terms in distances.items()}
        frames.append(entities.with_columns(a=pl.lit(a), b=pl.lit(b), **columns))
    return pl.concat(frames)


def _by_pair(distances: pl.DataFrame) -> list[Distances]:
    """Split the table of distances into one record for each pair of sensors."""
    return [
        Distances((a, b), rows.drop("a", "b", *DISTANCES), *(rows[name].to_numpy() for name in DISTANCES))
        for (a, b), rows in distances.partition_by("a", "b", as_dict=True).items()
    ]


def _squared_length(points: Floats) -> Floats:
    """The squared length of each row."""
    return np.square(points).sum(axis=1)


def _mean_distance_to_others(own: Floats, others: Floats) -> Floats:
    """For each row i, the mean over j ≠ i of ‖own_i − others_j‖², without forming every pair."""
    count, centre = len(own), others.mean(axis=0)
    every = count * _squared_length(own - centre) + _squared_length(others - centre).sum()
    return np.maximum(every - _squared_length(own - others), 0.0) / (count - 1)


@dataclass(frozen=True)
class Pool:
    """All the open entities of a study together, from which fresh splits are drawn."""

    entities: pl.DataFrame
    evidence: dict[str, Floats]
    """Each modality's evidence on both panels."""
    responses: Floats
    """The responses to all queries. They are NaN off the bridge where a stored `dev` part holds only the bridge."""
    bridge: Array
    """Which of all the queries are in the bridge."""
    facts: dict[str, Json]

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        """Gather the entities of a cell's `train` and `dev`. With folds, `train` already has them all."""
        protocol, facts = opened.cell.protocol, opened.parts["train"].facts
        parts = [opened.parts[name] for name in OPEN_PARTS[: 1 if protocol.folds else 2]]
        bridge = np.array(protocol.in_bridge(facts["queries"]))

        def widened(responses: Floats) -> Floats:
            """Pad responses to the bridge with NaN, so that they cover all queries."""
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
        """Each entity's group as a number, from 0 in the order of the groups' names."""
        return group_numbers(self.entities)

    def shuffled_groups(self, rng: np.random.Generator) -> Array:
        """The numbers of all groups, in a random order."""
        return rng.permutation(self.groups.max() + 1)

    def split(self, train: Array, dev: Array, test: Array) -> Parts:
        """Cut the pool into a study's four parts, given the numbers of each split's groups."""
        whole = Bundle(
            prefixed("evidence", self.evidence) | {"responses": self.responses}, {"entities": self.entities}, self.facts
        )
        held = replace(whole, arrays=whole.arrays | {"responses": self.responses[:, self.bridge]})
        chosen = {"train": train, "dev": dev, "test_evidence": test, "test_responses": test}
        return {
            name: select_entities(whole if name == "train" else held, np.isin(self.groups, groups))
            for name, groups in chosen.items()
        }

    def fold_into(self, order: Array, folds: int) -> Parts:
        """Make the parts of a cross-fitted study, by dealing the groups to the folds in this order."""
        fold = np.argsort(order)[self.groups] % folds
        return replace(self, entities=self.entities.with_columns(fold=fold)).split(order, order, order)
