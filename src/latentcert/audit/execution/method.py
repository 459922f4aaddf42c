"""Takes an execution cell through its stages, with the checks on its design and beliefs, and sums up a sweep."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Rule, Summary
from latentcert.audit.execution.fit import check_checkpoint, check_fit, table_error
from latentcert.audit.execution.rows import (
    Performance,
    attribute_access,
    beliefs,
    check_probes,
    mse,
    neighbours,
    oracle,
    sensitivity,
    share_of,
)
from latentcert.audit.figures import Claimed, Near, Stage
from latentcert.audit.inference import Paired, codes
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.checks.arrays import Bundle, Floats

_TEST = "test"
_BELIEF_CLAIMS = ("fusion_closure", "ordered_execution", "off_diagonal")


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes an execution cell, and yields each stage with its name."""
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    counts = {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()}
    cell.check_parts(
        {part: found | {"words": len(cell.bundle("loaded", part).under("observed"))} for part, found in counts.items()},
        {column: {part: table[column] for part, table in entities.items()} for column in ("entity", "group")},
    )
    fitted, development, dev = cell.bundle("fitted"), Stage(), Performance(cell, "dev")
    trained = bool(fitted.facts["compilers"])
    check_fit(cell, development)
    design(cell, development)
    oracle(Performance(cell, "fit"), development)
    oracle(dev, development)
    check_checkpoint(cell, development)
    probes = check_probes(cell) if trained else {}
    if "table/values" in fitted.arrays and fitted.facts["executor"] == "own":
        development.as_stored.add("table.error")
    elif "table/values" in fitted.arrays:
        development.measure("table.error", table_error(fitted, cell.bundle("loaded", "train")))
    if trained and cell.unseal == "never":
        development.metrics |= {f"dev.{name}": value for name, value in Fusion(dev, *beliefs(dev)).figures().items()}
    replayed = {name.rsplit("/", 2)[0] for name in fitted.arrays if name.endswith("/mlp/w1")}
    development.measure("checks.passed", checks_passed(development))
    yield DEVELOPMENT, development
    if _TEST not in entities:
        return

    stage, test = Stage(claimed=Claimed.of(cell.bundle("scored", _TEST).facts)), Performance(cell, _TEST)
    oracle(test, stage)
    sensitivity(test, stage)
    if (commutators := test.commutators(test.true)) is not None:
        stage.measure("true_commutator.rms", Near(np.sqrt(mse(commutators).mean()), 1e-12))
    cell.about("fitted").equal("whether it holds compilers", trained, cell.protocol["compiler_updates"] > 0)
    if trained:
        attribute_access(test, probes, stage)
        fusion = Fusion(test, *beliefs(test))
        stage.metrics |= fusion.figures()
        fusion.check(stage, ordered=test.isolates_order())
    else:
        for claim in ("attribute_access", *_BELIEF_CLAIMS):
            stage.untestable(claim, "compilers")
    stage.measure("checks.passed", checks_passed(development, stage))
    cell.findings.verified("Stored networks replayed in NumPy: {}.", len(replayed))
    yield _TEST, stage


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
    for modality, blind_to in (cell.protocol["blind"] or {}).items():
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in known])
        for attribute in blind_to:
            lower, upper = neighbours(entities, attribute)
            gap = np.abs(evidence[lower] - evidence[upper]).max() if len(lower) else None
            stage.check("design", "blindness", gap, "==", 0, scope={"modality": modality, "attribute": attribute})


def _fingerprints(part: Bundle, words: list[str]) -> list[bytes]:
    """A hash of each entity's trajectories under these words."""
    observed = [part.arrays[f"observed/{word}"].astype(np.float32) + np.float32(0) for word in words]
    return [
        hashlib.sha256(b"".join(piece.tobytes() for piece in each)).digest() for each in zip(*observed, strict=True)
    ]


def _copies(cell: Cell) -> int:
    """The number of entities whose trajectories copy those of an entity in an earlier part."""
    first: dict[bytes, str] = {}
    found = sum(
        first.setdefault(fingerprint, part) != part
        for part in cell.parts
        for fingerprint in _fingerprints(cell.bundle("loaded", part), cell.protocol["fit_words"])
    )
    if "test" in cell.parts:
        return found
    cell.findings.on_trust("Whether a sealed entity copies another: its trajectories are not stored.")
    return max(found, len(cell.bundle("loaded", "dev").facts["copies"]))


class Fusion:
    """The metrics and checks of the executed beliefs, from the tables `beliefs` and `information`."""

    def __init__(self, performance: Performance, beliefs: pl.DataFrame, information: pl.DataFrame) -> None:
        """Splits the table of beliefs by contender."""
        self.performance, self.information = performance, information
        self.rows = {table["row"][0]: table for table in beliefs.partition_by("row")}
        self.rows["zero"] = information.select(commutator_error="commutator")
        self.modalities = performance.part.facts["modalities"]

    def _column(self, row: str, score: str) -> Floats:
        """One contender's score for each entity."""
        return self.rows[row][score].cast(pl.Float64).to_numpy()

    def _relative(self, row: str, control: str, score: str) -> float | None:
        """The ratio of a contender's total score to a control's, over the entities that the contender scores."""
        values = self._column(row, score)
        known = np.isfinite(values)
        return share_of(values[known].sum(), self._column(control, score)[known].sum())

    def figures(self) -> dict[str, float]:
        """The metrics of all contenders, by name."""
        found = Stage()
        for row in self.rows.keys() - {"zero"}:
            energy, ordered = self._column(row, "energy"), self._relative(row, "zero", "commutator_error")
            found.measure(f"energy.{row}", share_of(np.nansum(energy), np.isfinite(energy).sum()))
            found.measure(f"nmse.{row}", self._relative(row, "prior", "squared_error"))
            found.measure(f"commutator.{row}", None if ordered is None else np.sqrt(ordered))
        for column in self.information:
            if column.name.startswith("trace."):
                found.measure(column.name, column.to_numpy().mean())
        found.measure("information.least", self.information["least_information"].to_numpy().min())
        return dict(sorted(found.metrics.items()))

    def check(self, stage: Stage, ordered: bool) -> None:
        """Adds the paper's checks 3 to 16. `ordered` says whether a commutator can show an effect of order."""
        cell, figures, groups = self.performance.cell, self.figures(), codes(self.performance.entities["group"])
        gates = cell.gates

        def beats(claim: str, name: str, number: int, row: str, control: str, score: str, **scope: str) -> None:
            """Adds the numbered check that one contender beats a control in a score."""
            worse, better = self._column(control, score), self._column(row, score)
            known = np.isfinite(worse - better)
            p = Paired.of(worse[known], better[known], groups[known]).p(gates["min_units"])
            scope["check"] = str(number)
            if known.any():
                stage.check(claim, name, p, "<=", gates["alpha"], scope=scope)
            else:
                stage.untestable(claim, name, scope)

        claim = "fusion_closure"
        for place, name in enumerate(self.modalities):
            row = f"modality.{name}"
            beats(claim, "modality_beats_prior", 4 if place else 3, row, "prior", "energy", modality=name)
            beats(claim, "fused_beats_modality", 5, "fused", row, "energy", modality=name)
            beats(claim, "fused_mean_beats_modality", 9, "fused", row, "squared_error", modality=name)
        for number, control in enumerate(("prior", "wrong", "point"), 6):
            beats(claim, f"fused_beats_{control}", number, "fused", control, "energy")
        narrowest = min(figures[f"trace.modality.{name}"] for name in self.modalities)
        gate = Near((1 - 1e-9) * narrowest, 0)
        stage.check(claim, "trace_falls", figures["trace.fused"], "<", gate, scope={"check": "10"})
        least = figures["information.least"]
        stage.check(claim, "full_rank", least, ">", gates["information_floor"], scope={"check": "11"})
        if ordered:
            for number, control in enumerate(("zero", "prior", "point"), 12):
                beats("ordered_execution", f"commutator_beats_{control}", number, "fused", control, "commutator_error")
        else:
            stage.untestable("ordered_execution", "shared_tail", origin="ours")
        if self.performance.fitted.facts["rank"] == 1:
            stage.untestable("off_diagonal", "beats_diagonal")
        else:
            beats("off_diagonal", "fused_beats_diagonal", 15, "fused", "diagonal", "energy")
            beats("off_diagonal", "commutator_beats_diagonal", 16, "fused", "diagonal", "commutator_error")


def checks_passed(*stages: Stage) -> int:
    """How many of the paper's numbered checks pass in all their parts."""
    outcomes: dict[str, list[bool | None]] = {}
    for check in (check for stage in stages for checks in stage.checks.values() for check in checks):
        if "check" in check.scope:
            outcomes.setdefault(check.scope["check"], []).append(check.as_check().passed)
    return sum(map(all, outcomes.values()))


def _summary(cells: list[Outcome]) -> Summary:
    """Recomputes a sweep's median oracle error by executor and budget, and the budget at which it crosses the gate."""
    protocols = [cell.identity["protocol"] for cell in cells]
    if len({(protocol["executor"], protocol["executor_updates"]) for protocol in protocols}) < 2:
        return Summary()
    curves: dict[str, dict[int, list[float]]] = {}
    for cell, protocol in zip(cells, protocols, strict=True):
        for words in ("fit", "dev", "test"):
            if (metric := f"oracle.nmse.{words}") in cell.metrics:
                curve = curves.setdefault(f"{protocol['executor']}.{words}", {})
                curve.setdefault(protocol["executor_updates"], []).append(cell.figure(metric))
    found, gate = Stage(), cells[0].identity["gates"]["oracle_nmse"]
    for name, curve in curves.items():
        medians = {budget: float(np.median(curve[budget])) for budget in sorted(curve)}
        for budget, median in medians.items():
            found.measure(f"sweep.{name}.{budget}", median)
        if name.endswith(".fit"):
            continue
        before = max((budget for budget, median in medians.items() if median >= gate), default=None)
        after = min((budget for budget in medians if before is None or budget > before), default=None)
        found.measure(f"crossing.{name}.after", after)
        found.measure(f"crossing.{name}.before", None if after is None else before)
    return Summary(found.metrics)


EXECUTION = Method(
    rules={
        "design": Rule(DEVELOPMENT),
        "attribute_access": Rule(_TEST),
        "oracle_development": Rule(DEVELOPMENT),
        "oracle_execution": Rule(_TEST),
        **dict.fromkeys(_BELIEF_CLAIMS, Rule(_TEST, after=("oracle_execution",))),
        "execution": Rule(_TEST, after=("oracle_execution",), parts=_BELIEF_CLAIMS),
    },
    sealed=(_TEST,),
    gates=SHARED_GATES | {"oracle_nmse": 0.8, "attribute_r2": 0.8, "information_floor": 0.001},
    stages=_stages,
    summary=_summary,
)
