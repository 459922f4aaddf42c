"""Execution's metrics and checks: of the design, the oracle, the probes and the executed beliefs."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.execution.rows import (
    Performance,
    attributes,
    belief_rows,
    information_rows,
    known_mean,
    neighbours,
    oracle_rows,
    probe_rows,
)
from latentcert.audit.figures import Near, Stage
from latentcert.audit.state.ratios import Estimate, ratio
from latentcert.checks.arrays import Floats
from latentcert.checks.records import Origin

_ORACLE_CHECKS: tuple[tuple[str, str, Origin], ...] = (
    ("nmse_against_mean", "blind", "ours"),
    ("nmse_against_centre", "centre", "paper"),
)


def design(cell: Cell, stage: Stage) -> None:
    """Adds the checks of `design`: test words and entities are new, and modalities are as blind as is said."""
    lists = [cell.protocol[f"{name}_words"] for name in ("fit", "dev", "test")]
    adjacent = {word: set(itertools.pairwise(word.split())) for words in lists for word in words}
    seen = sum(len(adjacent[test] & adjacent[other]) for test in lists[2] for other in lists[0] + lists[1])
    listed = Counter(word for words in lists for word in set(words))
    stage.check("design", "seen_adjacencies", seen, "==", 0)
    stage.check("design", "shared_words", sum(count > 1 for count in listed.values()), "==", 0)
    stage.check("design", "shared_entities", _copies(cell), "==", 0)
    known = [cell.bundle("loaded", part) for part in ("train", "dev")]
    entities = pl.concat(part.tables["entities"] for part in known)
    for modality, blind_to in cell.protocol["blind"].items():
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in known])
        for attribute in blind_to:
            lower, upper = neighbours(entities, attribute)
            gap = np.fmax.reduce(np.abs(evidence[lower] - evidence[upper]), axis=None, initial=np.nan)
            stage.check("design", "blindness", gap, "==", 0, scope={"modality": modality, "attribute": attribute})


def _copies(cell: Cell) -> int:
    """The number of entities whose trajectories copy those of an entity in an earlier part."""
    first: dict[bytes, str] = {}
    found = 0
    for part in cell.parts:
        observed = [cell.bundle("loaded", part).arrays[f"observed/{word}"] for word in cell.protocol["fit_words"]]
        for pieces in zip(*observed, strict=True):
            # Zeros of either sign, and all NaNs, get the same bytes.
            values = np.nan_to_num(np.concatenate(pieces).astype(np.float32) + np.float32(0), nan=np.inf)
            found += first.setdefault(hashlib.sha256(values.tobytes()).digest(), part) != part
    if "test" in cell.parts:
        return found
    cell.findings.on_trust("Whether a sealed entity copies another: its trajectories are not stored.")
    return max(found, len(cell.bundle("loaded", "dev").facts["copies"]))


def _ratio(performance: Performance, above: Floats, below: Floats, fewest: int = 1) -> Estimate:
    """Σ above ÷ Σ below over the entities that have both, with its interval. It is NaN with under `fewest` groups."""
    known, alpha = ~np.isnan(above + below), performance.cell.gates["alpha"]
    groups = performance.groups[known]
    found = ratio(above[known], below[known], groups, tails=(0.2 * alpha, 0.8 * alpha))
    defined = below[known].sum() > 0 and len(np.unique(groups)) >= fewest
    return Estimate(*np.where(defined, np.maximum([found.value, found.low, found.high], 0), np.nan))


def oracle(performance: Performance, stage: Stage) -> None:
    """Adds the metrics and checks of the executor at the exact coordinates."""
    table, words = oracle_rows(performance), performance.name
    found = {key: _ratio(performance, table["oracle"].to_numpy(), table[key].to_numpy()) for key in ("centre", "blind")}
    for key, estimate in found.items():
        stage.measure(f"oracle.{key}.{words}", float(estimate.value))
    stage.measure(f"oracle.nmse.{words}", np.max([estimate.value for estimate in found.values()]))
    if words == "fit":
        return
    claim, number = ("oracle_development", "1") if words == "dev" else ("oracle_execution", "2")
    gate = performance.cell.gates["oracle_nmse"]
    for name, key, origin in _ORACLE_CHECKS:
        interval = found[key].interval if words == "test" else None
        stage.check(claim, name, found[key].figure, "<", gate, origin, {"check": number}, interval=interval)


def describe_responses(performance: Performance, stage: Stage) -> None:
    """Records how far the true responses differ between reversed words, and between neighbours in each attribute."""
    true = performance.true
    stage.measure("true_commutator.rms", Near(np.sqrt(known_mean(performance.commutator(true))), 1e-12))
    for attribute in attributes(performance.entities):
        lower, upper = neighbours(performance.entities, attribute)
        stage.measure(f"sensitivity.{attribute}", float(np.sqrt(known_mean((true[lower] - true[upper]) ** 2))))


def attribute_access(performance: Performance, stage: Stage) -> None:
    """Adds the probes' metrics, and the checks that each attribute can be read from the modalities together."""
    if not attributes(performance.entities):
        stage.untestable("attribute_access", "attribute_r2")
        return
    gate = performance.cell.gates["attribute_r2"]
    for rows in probe_rows(performance).partition_by("representation", "attribute"):
        name, attribute = rows.select("representation", "attribute").row(0)
        true, read = rows["true"].to_numpy(), rows["read"].to_numpy()
        # The mean of a constant may be off by rounding, which would leave it a variance.
        r2 = _ratio(performance, (read - true) ** 2, (true - true.mean()) ** 2 * (np.ptp(true) > 0)).share()
        stage.measure(f"probe.{name}.{attribute}", r2.figure)
        if name == "together":
            scope = {"attribute": attribute}
            stage.check("attribute_access", "attribute_r2", r2.figure, ">=", gate, "ours", scope, interval=r2.interval)


class Beliefs:
    """The metrics and checks of the executed beliefs, from the tables `beliefs` and `information`."""

    def __init__(self, performance: Performance, stage: Stage) -> None:
        """Recomputes both tables, and adds their metrics to the stage."""
        self.performance, self.stage = performance, stage
        self.information, prefix = information_rows(performance), "dev." * (performance.name == "dev")
        self.rows = {table["row"][0]: table for table in belief_rows(performance).partition_by("row")}
        for row, table in self.rows.items():
            found = {
                "energy": known_mean(table["energy"].to_numpy()),
                "nmse": self._over(row, "prior", "squared_error").value,
                "commutator": np.sqrt(self._over(row, "zero", "commutator_error").value),
            }
            for name, value in found.items():
                stage.measure(f"{prefix}{name}.{row}", float(value))
        for column in self.information.select(pl.selectors.starts_with("trace.")):
            stage.measure(prefix + column.name, column.to_numpy().mean())
        stage.measure(f"{prefix}information.least", self.information["least_information"].to_numpy().min())

    def _over(self, row: str, control: str, score: str, fewest: int = 1) -> Estimate:
        """The ratio of one row's score to a control's."""
        below = self.information["commutator"] if control == "zero" else self.rows[control][score]
        return _ratio(self.performance, self.rows[row][score].to_numpy(), below.to_numpy(), fewest)

    def _beats(
        self, claim: str, name: str, number: int, control: str, score: str = "energy", row: str = "fused"
    ) -> None:
        """Adds the check that a row beats a control. The number 0 marks one of ours, whose gate is `fusion_gain`."""
        gates = self.performance.cell.gates
        found = self._over(row, control, score, gates["min_units"])
        modality = row.partition(".")[2] or control.partition(".")[2]
        scope = ({"check": str(number)} if number else {}) | ({"modality": modality} if modality else {})
        origin: Origin = "paper" if number else "ours"
        gate = 1 if number else gates["fusion_gain"]
        self.stage.check(claim, name, found.figure, "<", gate, origin, scope, interval=found.interval)

    def fusion_closure(self) -> None:
        """Adds checks 3 to 10, and ours on the gain from fusion."""
        claim, names, metrics = "fusion_closure", self.performance.modalities, self.stage.metrics
        for place, name in enumerate(names):
            row = f"modality.{name}"
            self._beats(claim, "modality_beats_prior", 4 if place else 3, "prior", row=row)
            self._beats(claim, "fused_beats_modality", 5, row)
            self._beats(claim, "fused_mean_beats_modality", 9, row, "squared_error")
            self._beats(claim, "fusion_gain", 0, row)
            if f"session.{name}" in self.rows:
                self._beats(claim, "within_session", 0, f"session.{name}")
        for number, control in enumerate(("prior", "wrong", "point"), 6):
            self._beats(claim, f"fused_beats_{control}", number, control)
        gate = Near((1 - 1e-9) * min(metrics[f"trace.modality.{name}"] for name in names), 0)
        self.stage.check(claim, "trace_falls", metrics["trace.fused"], "<", gate, scope={"check": "10"})

    def order_and_form(self) -> None:
        """Adds the checks of `ordered_execution`, `belief_form` and `off_diagonal`."""
        stage, gates, score = self.stage, self.performance.cell.gates, "commutator_error"
        least = stage.metrics["information.least"]
        stage.check("belief_form", "full_rank", least, ">", gates["information_floor"], scope={"check": "11"})
        if self.performance.isolates_order() and not self.performance.shifted():
            squared = self._over("fused", "zero", score, gates["min_units"])
            root = Estimate(*np.sqrt([squared.value, squared.low, squared.high]))
            stage.check("ordered_execution", score, root.figure, "<", gates[score], "ours", interval=root.interval)
            self._beats("ordered_execution", "commutator_beats_zero", 12, "zero", score)
            self._beats("ordered_execution", "commutator_beats_prior", 13, "prior", score)
            self._beats("belief_form", "commutator_beats_point", 14, "point", score)
        else:
            for claim in ("ordered_execution", "belief_form"):
                stage.untestable(claim, "shared_tail", origin="ours")
        if self.performance.fitted.facts["rank"] == 1:
            stage.untestable("off_diagonal", "beats_diagonal")
        else:
            self._beats("off_diagonal", "fused_beats_diagonal", 15, "diagonal")
            self._beats("off_diagonal", "commutator_beats_diagonal", 16, "diagonal", score)
