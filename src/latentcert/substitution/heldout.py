"""Applying the fits to held-out entities, fold by fold, to make the records that the checks read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, row_blocks
from latentcert.checks.records import Check
from latentcert.method import Parts
from latentcert.substitution.checks import (
    Branch,
    Controls,
    Distances,
    Responses,
    no_distances,
    run_checks,
    undecided_if_few,
)
from latentcert.substitution.compilers import Form
from latentcert.substitution.controls import run_controls
from latentcert.substitution.fitting import (
    ResponseChart,
    branches,
    chart_screen,
    evidence,
    fit_fold,
    fold_fits,
    fold_parts,
    own_coordinates,
    ridge_coordinates,
)
from latentcert.substitution.screening import Screen
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell

DISTANCES = ("same", "wrong", "population")
"""The columns of the table of distances, after the entity and the pair of sensors."""
_EVIDENCE_PART = {"dev": "dev", "test": "test_evidence"}
_RESPONSE_PART = {"dev": "dev", "test": "test_responses"}


@dataclass(frozen=True, eq=False)
class Bridge:
    """A response chart on the scored queries alone. Responses to them are flat offsets from the population's."""

    chart: ResponseChart
    screen: Screen
    queries: Array
    """Which of all the queries are in the bridge."""

    @cached_property
    def _affine(self) -> tuple[Floats, Floats]:
        """The population's response, and what a unit of each coordinate adds to it."""
        return self.chart.on_bridge(self.queries)

    def scored(self, measured: Floats) -> Floats:
        """The responses to the bridge, of those that are given for the bridge or for all queries."""
        return measured[:, self.queries] if measured.shape[1] > self.queries.sum() else measured

    def standardised(self, measured: Floats) -> Floats:
        """Screen and standardise measured responses, given for the bridge or for all queries, and keep the bridge's."""
        return self.chart.standardiser(self.screen(self.scored(measured), self.queries))

    def offsets(self, measured: Floats) -> Floats:
        """Measured responses as flat offsets from the population's. NaN where one is lost."""
        return self.standardised(measured).reshape(len(measured), -1) - self._affine[0]

    def place(self, coordinates: Floats) -> Floats:
        """Turn chart coordinates into short points whose distances are those of the decoded responses."""
        return coordinates @ np.linalg.qr(self._affine[1].T).R.T

    def errors(self, measured: Floats, predicted: Sequence[Floats]) -> Floats:
        """Each entity's squared errors: of the population, of the chart's floor, and of each of these coordinates.

        A lost response is not scored. The result is (2 + len(predicted), entities).
        """
        directions, blocks = self._affine[1], []
        solver = np.linalg.pinv(directions)
        for block in row_blocks(len(measured), 8 * directions.shape[1]):
            offsets = self.offsets(measured[block])
            nearest = np.nan_to_num(offsets) @ solver
            tried = [0 * nearest, nearest, *(each[block] for each in predicted)]
            blocks.append([np.nansum(np.square(offsets - each @ directions), axis=1) for each in tried])
        return np.hstack(blocks)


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
        queries = np.array(self.cell.protocol.in_bridge(self.parts["train"].facts["queries"]))
        return Bridge(ResponseChart.stored(self.fitted), chart_screen(self.cell, self.fitted), queries)

    def predict(self, split: str, kind: str) -> dict[str, Floats]:
        """The coordinates that the compilers of a kind, "ridge" or "own", give a split, by stored name."""
        train, held = self.parts["train"], self.parts[_EVIDENCE_PART[split]]
        targets, answers = self.fitted.arrays["coordinates"], {}
        for number, (branch, how) in enumerate(zip(branches(held), self.fitted.facts["compilers"], strict=True)):
            name = f"{self.prefix}{kind}/{number}/{split}"
            if kind == "ridge":
                seen = evidence(train, self.cell.protocol, branch), evidence(held, self.cell.protocol, branch)
                answers[name] = ridge_coordinates(*seen, targets, Form(how["view"], how["kernel"]), how["ridge"])
            elif how["own"]:
                answers[name] = own_coordinates(self.cell, train, held, branch, targets)
        return answers

    def coordinates(self, split: str, answers: Mapping[str, Array]) -> dict[Branch, Floats]:
        """Each branch's predicted coordinates for a split: the user's where `answers` has them, else kernel ridge's."""
        return {
            branch: answers.get(f"{self.prefix}own/{number}/{split}", answers[f"{self.prefix}ridge/{number}/{split}"])
            for number, branch in enumerate(branches(self.parts["train"]))
        }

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
    """The coordinates that the compilers have given so far, by their stored names."""

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        """Read the folds of a fitted cell, with the stored answers of its compilers."""
        cell, earlier = opened.cell, opened.earlier.get("test_evidence")
        folds = _folds(cell, fold_parts(opened.parts, cell.protocol.folds), fold_fits(opened.fitted))
        return cls(cell, folds, opened.fitted.arrays | (earlier.arrays if earlier else {}))

    @classmethod
    def fit(cls, cell: SubstitutionCell, parts: Parts) -> Self:
        """Fit the study afresh with kernel ridge on made-up parts. It is never for a real holdout."""
        cell, parts_by_fold = replace(cell, live_model=None), fold_parts(parts, cell.protocol.folds)
        folds = _folds(cell, parts_by_fold, [fit_fold(cell, each) for each in parts_by_fold])
        answers = {fold.prefix + name: array for fold in folds for name, array in fold.fitted.arrays.items()}
        return cls(cell, folds, answers | cls(cell, folds).predict("test", "ridge"))

    def checks(self, claim: str) -> list[Check]:
        """Make all the checks of one claim, on the records that it reads."""
        gates, seed = self.cell.gates, self.cell.seed
        if claim == "development":
            return run_checks(claim, self.dev, gates, seed)
        if claim in ("individual", "within_category"):
            return run_checks(claim, self.controls, gates, seed)
        if claim == "accuracy":
            made = run_checks(claim, self.test, gates, seed)
        elif self.distances is None:
            return no_distances()
        else:
            made = [each for pair in _by_pair(self.distances) for each in run_checks(claim, pair, gates, seed)]
        trained = min(fold.parts["train"].tables["entities"]["group"].n_unique() for fold in self.folds)
        tested = sum(fold.parts["test_evidence"].tables["entities"]["group"].n_unique() for fold in self.folds)
        return undecided_if_few(made, trained, tested, gates)

    def predict(self, split: str, kind: str) -> dict[str, Floats]:
        """The coordinates that every fold's compilers of a kind, "ridge" or "own", give a split, by stored name."""
        return {name: answer for fold in self.folds for name, answer in fold.predict(split, kind).items()}

    def large_entities(self, *parts: str) -> list[str]:
        """The names of the entities in these parts whose responses to the bridge are far outside the training range."""
        names: set[str] = set()
        for fold in self.folds:
            # The stored screen has no limits where extremes repeat.
            screen, bridge = Screen.of_outliers(fold.parts["train"].arrays["responses"]), fold.bridge
            for part in (fold.parts[name] for name in parts):
                large = screen.large(bridge.scored(part.arrays["responses"]), bridge.queries)
                names.update(part.tables["entities"]["entity"].filter(large))
        return sorted(names)

    @property
    def own_modalities(self) -> set[str]:
        """The modalities whose compiler is a user's regressor."""
        return {compiler["modality"] for compiler in self.folds[0].fitted.facts["compilers"] if compiler["own"]}

    @cached_property
    def dev(self) -> Responses:
        """The squared errors on the development entities."""
        return self._responses("dev")

    @cached_property
    def test(self) -> Responses:
        """The squared errors on the test entities."""
        return self._responses("test")

    def _responses(self, split: str) -> Responses:
        """Score a split of every fold, and join the folds' entities, sorted by name."""
        held = [fold.parts[_RESPONSE_PART[split]] for fold in self.folds]
        entities = pl.concat(part.tables["entities"] for part in held)
        order = entities["entity"].arg_sort().to_numpy()
        errors = [
            fold.bridge.errors(part.arrays["responses"], list(fold.coordinates(split, self.answers).values()))
            for fold, part in zip(self.folds, held, strict=True)
        ]
        population, floor, *each = np.hstack(errors)[:, order]
        by_branch = dict(zip(branches(held[0]), each, strict=True))
        return Responses(str(self.cell.protocol.response), entities[order], by_branch, population, floor)

    @cached_property
    def distances(self) -> pl.DataFrame | None:
        """The table of distances of all test entities, or None if some fold's training responses do not vary."""
        tables = [fold.distances(self.answers) for fold in self.folds]
        known = [rows for rows in tables if rows is not None]
        return pl.concat(known).sort("a", "b", "entity") if len(known) == len(tables) else None

    @cached_property
    def controls(self) -> Controls:
        """What each sensor explains of the test responses under each control, in all folds."""
        protocol, first = self.cell.protocol, self.folds[0]
        made = [run_controls(protocol, fold.parts, Screen(**fold.fitted.under("screen"))) for fold in self.folds]
        terms, refits = (pl.concat(tables) for tables in zip(*made, strict=True))
        repeats = first.parts["train"].facts.get("repeat_share", 0.0)
        queries = int(first.bridge.queries.sum())
        return Controls(self.test, terms, refits, queries, repeats, frozenset(self.own_modalities))


def _folds(cell: SubstitutionCell, parts: Sequence[Parts], fits: Sequence[Bundle]) -> list[Fold]:
    """Join each fold's parts to its fit."""
    return [
        Fold(cell, own_parts, fitted, f"fold/{number}/" if cell.protocol.folds else "")
        for number, (own_parts, fitted) in enumerate(zip(parts, fits, strict=True))
    ]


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
