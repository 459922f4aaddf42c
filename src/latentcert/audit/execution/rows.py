"""Recomputes execution's tables of evidence from the stored predictions and the true responses."""

import itertools
from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.execution.fit import coordinates, responses
from latentcert.audit.findings import Slack, close, settle_table
from latentcert.audit.inference import codes, stream
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.checks.arrays import Array, Floats

ATTRIBUTE_PREFIX = "attribute_"


def known_mean(values: Floats, axis: int | None = None) -> Floats:
    """The mean of the values that are not lost; NaN if none is left."""
    return np.nansum(values, axis=axis) / np.sum(~np.isnan(values), axis=axis)


def mse(values: Floats) -> Floats:
    """The mean square along the last axis, without what is lost."""
    return known_mean(values**2, -1)


class Performance:
    """One part's entities performing one list of words: their true responses, and the stored predictions."""

    def __init__(self, cell: Cell, name: str) -> None:
        """Reads the part and the evidence for the list of words `fit`, `dev` or `test`."""
        part, stage = ("test", "test") if name == "test" else ("dev", DEVELOPMENT)
        self.cell, self.name, self.words = cell, name, cell.protocol[f"{name}_words"]
        self.part, self.fitted = cell.bundle("loaded", part), cell.bundle("fitted")
        self.evidence, self.here = cell.bundle("scored", stage), cell.about("scored", stage)
        self.entities = self.part.tables["entities"]
        self.modalities, self.groups = self.part.facts["modalities"], codes(self.entities["group"])
        self.true = responses(self.fitted, self.part, self.words)

    def stored(self, name: str) -> Floats:
        """An array of the evidence, by its call and name. A NaN in it would pass for a lost value, and is a fault."""
        values = self.evidence.arrays[f"{self.name}/{name}"].astype(np.float64)
        self.here.require(np.isfinite(values).all(), f"{self.name}/{name} has a value that is not finite")
        return values

    def commutator(self, response: Floats) -> Floats:
        """The mean square of each word's readout minus its reverse's; NaN if no word has its reverse."""
        return mse(self._differences(response))

    def _differences(self, response: Floats) -> Floats:
        """Each word's readout minus its reverse's, side by side."""
        width = len(self.part.facts["observables"])
        ends = np.cumsum([self.part.arrays[f"scored/{word}"].sum() * width for word in self.words])
        readouts = dict(zip(self.words, np.split(response, ends[:-1], axis=1), strict=True))
        return np.hstack([response[:, :0], *(readouts[a] - readouts[b] for a, b in self._reversals())])

    def _reversals(self) -> list[tuple[str, str]]:
        """The pairs of words that are each other's reverse."""
        return [(a, b) for a, b in itertools.combinations(self.words, 2) if a.split() == b.split()[::-1]]

    def _input_slack(self) -> float:
        """How far apart two inputs may be, and still be the same."""
        return 1e-6 * float(max(np.abs(self.part.arrays[f"actions/{word}"]).max() for word in self.words))

    def isolates_order(self) -> bool:
        """Whether every word shares its tail with its reverse, and differs from it in order alone."""
        actions, scored, slack = self.part.under("actions"), self.part.under("scored"), self._input_slack()

        def alike(a: str, b: str) -> bool:
            """Whether two words have the same scored tail, and the same actions in another order."""
            steps = np.flatnonzero(scored[a])
            if not np.array_equal(steps, np.flatnonzero(scored[b])):
                return False
            # Inputs after the last scored step cannot reach the readout.
            first, second = (actions[word][: steps[-1] + 1] for word in (a, b))
            same_tail = close(first[steps], second[steps], slack, 0)
            return same_tail and close(np.sort(first, axis=0), np.sort(second, axis=0), slack, 0)

        return all(alike(a, b) for a, b in self._reversals())

    def shifted(self) -> bool:
        """Whether the fused commutator meets its gate only thanks to steps that come just after unlike inputs."""
        actions, scored, slack = self.part.under("actions"), self.part.under("scored"), self._input_slack()
        settled = [
            row == 0 or close(actions[a][row - 1], actions[b][row - 1], slack, 0)
            for a, b in self._reversals()
            for row in np.flatnonzero(scored[a])
            for _ in self.part.facts["observables"]
        ]
        error, effect = self._differences(self.stored("fused/responses") - self.true), self._differences(self.true)

        def met(components: Array) -> bool:
            """Whether these components alone meet the gate. With none, both sums are 0, and they do not."""
            above, below = (np.nansum(mse(each[:, components])) for each in (error, effect))
            return bool(above < self.cell.gates["commutator_error"] ** 2 * below)

        return met(np.arange(len(settled))) and not met(np.flatnonzero(settled))

    def frame(self, columns: Mapping[str, Floats]) -> pl.DataFrame:
        """A table of the entities and their groups, with these columns."""
        return self.entities.select("entity", "group").with_columns(**columns)

    def settle(self, name: str, mine: pl.DataFrame, slack: Slack = 1e-12) -> pl.DataFrame:
        """Compares a recomputed table with the stored one, and returns the one to go on from."""
        return settle_table(name, self.evidence.tables, mine, slack, self.here)


def oracle_rows(performance: Performance) -> pl.DataFrame:
    """Checks that the oracle was given the exact coordinates, and recomputes its errors and its controls'."""
    name, true, here = performance.name, performance.true, performance.here
    exact = np.pad(coordinates(performance.fitted, performance.part), ((0, 1), (0, 0)))
    given, predicted = performance.stored("oracle/theta"), performance.stored("oracle/responses")
    if np.isnan(exact).any():
        here.on_trust("The coordinates of entities with lost readouts, which come from filled values.")
    same = close(given, np.where(np.isnan(exact), given, exact), 1e-8)
    here.require(same, f"{name}/oracle/theta is not as recomputed")
    here.on_trust("What the executor returned: its responses are scored as stored.")
    guesses = {"oracle": predicted[:-1], "centre": predicted[-1], "blind": known_mean(true, 0)}
    return performance.settle(f"oracle_{name}", performance.frame({key: mse(x - true) for key, x in guesses.items()}))


def attributes(entities: pl.DataFrame) -> list[str]:
    """The sorted names of the entities' true attributes."""
    return sorted(name.removeprefix(ATTRIBUTE_PREFIX) for name in entities.columns if name.startswith(ATTRIBUTE_PREFIX))


def neighbours(entities: pl.DataFrame, attribute: str) -> tuple[Array, Array]:
    """The pairs of entities that are adjacent in one attribute, and equal in all others: the lower, and the upper."""
    others = entities.select(ATTRIBUTE_PREFIX + name for name in attributes(entities) if name != attribute)
    fixed, values = (
        others.to_numpy().reshape(entities.height, others.width),
        entities[ATTRIBUTE_PREFIX + attribute].to_numpy(),
    )
    order = np.lexsort([values, *fixed.T])
    lower, upper = order[:-1], order[1:]
    adjacent = (fixed[lower] == fixed[upper]).all(axis=1) & (values[lower] != values[upper])
    return lower[adjacent], upper[adjacent]


def _donors(performance: Performance, control: str, modality: str) -> Array:
    """For each entity, the one whose evidence replaces its own under `wrong` or `session`; -1 if there is none."""
    entities, groups, cell = performance.entities, performance.groups, performance.cell
    evidence = performance.part.arrays[f"evidence/{modality}"].reshape(entities.height, -1)
    alike = np.unique(np.where(np.isnan(evidence), np.inf, evidence), axis=0, return_inverse=True)[1].ravel()
    usable = ~np.isnan(evidence).all(axis=1)
    matched = [ATTRIBUTE_PREFIX + name for name in cell.protocol["match_on"]]
    if control == "session":
        matched, usable = ["session"], usable & entities["session"].is_not_null().to_numpy()
    keys = entities.select(pl.repeat(0, entities.height), *matched).rows()
    pools: dict[object, list[int]] = {}
    for entity in np.flatnonzero(usable).tolist():
        pools.setdefault(keys[entity], []).append(entity)
    donors, draws = np.full(entities.height, -1), stream(cell.seed, control, modality).random(entities.height)
    for pool in map(np.array, pools.values()):
        their_groups, their_evidence = groups[pool], alike[pool]
        for entity in pool:
            candidates = pool[(their_groups != groups[entity]) & (their_evidence != alike[entity])]
            if len(candidates):
                donors[entity] = candidates[int(draws[entity] * len(candidates))]
    return donors


def _check_fusion(performance: Performance, call: str, donors: Mapping[str, Array]) -> None:
    """Checks that a call's mean is that of the modalities' beliefs, fused. `donors` replace some modality's."""
    own, unit = np.arange(performance.entities.height), np.eye(performance.fitted.facts["rank"])
    precision, pull, used = unit, np.zeros((len(own), len(unit), 1)), own >= 0
    for name in performance.modalities:
        rows = donors.get(name, own)
        information, mean = (performance.stored(f"modality.{name}/{key}")[rows] for key in ("information", "theta"))
        precision, pull = precision + information, pull + (unit + information) @ mean[:, :, None]
        used &= rows >= 0
    fused = np.linalg.solve(precision, pull)[used, :, 0]
    slack = 1e-8 + 1e-13 * np.abs(precision).max(axis=(1, 2))[used, None] * (1 + np.abs(fused).max(initial=0))
    same = close(performance.stored(f"{call}/theta")[used], fused, slack)
    performance.here.require(same, f"{performance.name}/{call}/theta is not the fusion of the modalities' beliefs")


def _errors(performance: Performance, call: str) -> Floats:
    """Each entity's squared error and commutator error under one call: (2, entities)."""
    error = performance.stored(f"{call}/responses") - performance.true
    return np.array([mse(error), performance.commutator(error)])


def _swapped(performance: Performance, control: str, modality: str) -> Floats:
    """The errors of the fusion in which one modality's evidence is a donor's; NaN without a donor."""
    call, donors = f"{control}.{modality}", _donors(performance, control, modality)
    same = np.array_equal(performance.stored(f"{call}/donors"), donors)
    performance.here.require(same, f"{performance.name}/{call}/donors are not those that the seed draws")
    _check_fusion(performance, call, {modality: donors})
    return np.where(donors >= 0, _errors(performance, call), np.nan)


def belief_rows(performance: Performance) -> pl.DataFrame:
    """Recomputes the table `beliefs`, but for the energy scores of beliefs with several nodes."""
    names, here = performance.modalities, performance.here
    here.on_trust("What the compilers returned, and the energy scores of beliefs, whose nodes are not stored.")
    here.require(np.allclose(performance.stored("prior/theta"), 0), f"{performance.name}/prior/theta is not 0")
    _check_fusion(performance, "fused", {})
    calls = ["prior", *(f"modality.{name}" for name in names), "fused", "diagonal", "point"]
    errors = {call: _errors(performance, call) for call in calls}
    errors["wrong"] = known_mean(np.array([_swapped(performance, "wrong", name) for name in names]), 0)
    if "session" in performance.entities.columns:
        errors |= {f"session.{name}": _swapped(performance, "session", name) for name in names}
    if performance.cell.protocol["compiler"] == "gru":
        errors["direct"] = _errors(performance, "direct")

    energies = performance.evidence.tables["beliefs"]["energy"].to_numpy().reshape(len(errors), -1)
    tables = []
    for (row, (squared, ordered)), stored in zip(errors.items(), energies, strict=True):
        possible = np.where(np.isnan(squared), np.isnan(stored), np.isfinite(stored) & (stored >= -1e-9))
        here.require(possible.all(), f"table beliefs: an energy of {row} is negative, or wrongly lost or present")
        energy = np.sqrt(squared) if row in ("point", "direct") else stored
        columns = {"energy": energy, "squared_error": squared, "commutator_error": ordered}
        tables.append(performance.frame(columns).with_columns(row=pl.lit(row)))
    return performance.settle("beliefs", pl.concat(tables))


def information_rows(performance: Performance) -> pl.DataFrame:
    """Recomputes the table `information` from each modality's stored information matrices."""
    matrices = {f"modality.{n}": performance.stored(f"modality.{n}/information") for n in performance.modalities}
    matrices["fused"] = np.sum(list(matrices.values()), axis=0)
    spectra = {row: np.linalg.eigvalsh(each) for row, each in matrices.items()}
    columns = {f"trace.{row}": np.sum(1 / (1 + values), axis=1) for row, values in spectra.items()}
    columns["least_information"] = spectra["fused"][:, 0]
    columns["commutator"] = performance.commutator(performance.true)
    return performance.settle("information", performance.frame(columns), 1e-12 + 1e-14 * spectra["fused"][:, -1])


def probe_rows(performance: Performance) -> pl.DataFrame:
    """Holds the table `probes` to the test entities and their true attributes. Its readings are taken as stored."""
    entities, read = performance.entities, performance.evidence.tables["probes"]["read"]
    performance.here.on_trust("What the probes read from the compilers' states.")
    performance.here.require(np.isfinite(read.to_numpy()).all(), "table probes: a reading is not finite")
    mine = pl.concat(
        entities.select("entity", representation=pl.lit(row), attribute=pl.lit(name), true=ATTRIBUTE_PREFIX + name)
        for row in [*(f"modality.{name}" for name in performance.modalities), "together"]
        for name in attributes(entities)
    )
    return performance.settle("probes", mine.with_columns(read))
