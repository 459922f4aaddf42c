"""The rules of the execution certificate: its gates, its claims, and the checks that decide them.

Each claim has one pure function that makes its checks: `design_checks`, `attribute_checks`, `oracle_checks` (for both
oracle claims), `fusion_checks`, `order_checks` and `off_diagonal_checks`. Add a check to the list that it returns.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.check import NOT_FINITE, GateSettings, beats, check, untestable
from latentcert.checks.records import Check, Positive, Share
from latentcert.checks.resampling import figure_interval, unit_means
from latentcert.checks.ridge import probe_score
from latentcert.checks.undecided import entity_noun
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.errors import listed
from latentcert.execution.parts import (
    adjacencies,
    neighbours,
)
from latentcert.execution.settings import ExecutionProtocol
from latentcert.method import Cell, Opened

_ORACLE = ("oracle_execution",)
RULES = (
    Rule(
        "design",
        "Are the test words' orders, and the held-out entities, really unseen?",
        "No test adjacency occurs in a fitting or development word, and the splits are disjoint.",
        DEVELOPMENT,
    ),
    Rule(
        "attribute_access",
        "Can the true attributes be read from what the sensors encode?",
        "Together, the modalities let a linear probe read every attribute of unseen entities.",
        "test",
    ),
    Rule(
        "oracle_development",
        "Given an entity's exact coordinate, does the executor predict the development words?",
        "With exact coordinates, the executor beats entity-blind predictions of the development words.",
        DEVELOPMENT,
    ),
    Rule(
        "oracle_execution",
        "Given an entity's exact coordinate, does the executor predict the unseen orders?",
        "With exact coordinates, the executor beats entity-blind predictions of the test words.",
        "test",
    ),
    Rule(
        "fusion_closure",
        "Do the sensors together predict an unseen entity better than each alone?",
        "Each modality beats the prior, and their fusion beats each, wrong-entity fusion and point estimates.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "ordered_execution",
        "Does the fused belief predict what reversing the order changes?",
        "The fused belief predicts the commutator better than zero, the prior and point estimates do.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "off_diagonal",
        "Does the full information matrix do better than a diagonal one?",
        "The full information matrix beats a diagonal one, on the responses and on the commutator.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "execution",
        "Does evidence from several sensors predict what an unseen entity does in an unseen order?",
        "Fused beliefs predict unseen entities in unseen orders better than each sensor and each gated control.",
        "test",
        requires=_ORACLE,
        parts=("fusion_closure", "ordered_execution", "off_diagonal"),
    ),
)
NUMBERED_CHECKS = 16
"""The paper numbers its checks, and each of ours that is one of them has the number in its scope."""
_NO_PAIR = 'No two of these words are each other\'s reverse. Hold out such a pair, like "A B" and "B A".'
_NO_DONOR = (
    "Too few entities have another that agrees on protocol.match_on and has other evidence. "
    "Match on fewer attributes, or hold out more."
)
_CONTROLS = {
    "modality_beats_prior": "the prior, each alone",
    "fused_beats_modality": "each sensor",
    "fused_mean_beats_modality": "each sensor's mean",
    "commutator_beats_diagonal": "a diagonal, on order",
    "prior": "the prior",
    "wrong": "a wrong entity",
    "point": "point estimates",
    "zero": "no effect of order",
    "diagonal": "a diagonal",
}
"""How a reason names each control, by the check's name or else by the control's row."""


class ExecutionGates(GateSettings):
    """The thresholds of the execution claims."""

    oracle_nmse: Positive = 0.8
    """Given an entity's exact coordinate, the executor's NMSE must be under this, on `dev` and on `test`."""
    attribute_r2: Share = 0.8
    """The modalities together must reach this R² on every attribute."""
    information_floor: Positive = 1e-3
    """The fused information has full rank if its least eigenvalue is above this. The prior's is 1."""


ExecutionCell = Cell[ExecutionProtocol, ExecutionGates]
OpenedExecution = Opened[ExecutionProtocol, ExecutionGates]


@dataclass(frozen=True)
class Scores:
    """How well each belief and each control predicts the responses of every held-out entity."""

    cell: ExecutionCell
    modalities: Sequence[str]
    rows: pl.DataFrame
    """`energy`, `squared_error` and `commutator_error` for each `row`, which is a belief or a control, and entity."""
    information: pl.DataFrame
    """Each entity's posterior traces, `least_information` and true `commutator`, in the same order of entities."""

    def of(self, row: str, score: str) -> Floats:
        """One row's score for each entity, or NaN where it has none. The row `zero` predicts no effect of order."""
        if row == "zero":
            return self.information["commutator"].to_numpy()
        values = self.rows.filter(row=row)[score].to_numpy()
        return values if len(values) else np.full(self.information.height, np.nan)

    def mean(self, name: str) -> float:
        """The mean over entities of a column of `information`."""
        return float(self.information[name].to_numpy().mean())


def design_checks(protocol: ExecutionProtocol, train: Bundle, dev: Bundle) -> list[Check]:
    """Check that the test is a real one: no test adjacency, word or entity was seen, and blind sensors are blind."""
    known = [("fitting", word) for word in protocol.fit_words] + [("development", word) for word in protocol.dev_words]
    seen = [
        f'The test word "{word}" holds the adjacency "{pair}", and so does the {role} word "{other}"'
        for word in protocol.test_words
        for role, other in known
        for pair in sorted(set(adjacencies(word)) & set(adjacencies(other)))
    ]
    words = protocol.fit_words + protocol.dev_words + protocol.test_words
    twice = sorted({word for word in words if words.count(word) > 1})
    copies = [
        f'The entities "{a}" and "{b}" are in different splits and have the same fitting trajectories'
        for a, b in dev.facts["copies"]
    ]
    return [
        _no_faults("seen_adjacencies", "orders seen before", seen, "Remove one."),
        _no_faults(
            "shared_words",
            "words in two lists",
            [f"Two lists of words share {listed(twice)}"] * len(twice),
            "Keep each in one.",
        ),
        _no_faults("shared_entities", "entities in two splits", copies, "Keep one."),
        *_blindness(protocol, train, dev),
    ]


def attribute_checks(
    readings: Mapping[str, tuple[Floats, Floats]], groups: Array, gates: ExecutionGates, seed: int
) -> list[Check]:
    """Check that a linear probe of all the sensors' states reads each true attribute: test R² ≥ attribute_r2.

    `readings` has, by attribute, what the probe reads of each test entity and the true value.
    """
    if not readings:
        lacks = "There are no true attributes to probe. Add attribute_* columns to the entities table."
        return [untestable("attribute_r2", lacks)]
    checks = []
    for name, (read, true) in readings.items():
        value, terms = probe_score(read[:, None], true[:, None]), np.square([read - true, true - true.mean()])
        constant = f'Every test entity has the same "{name}". Hold out some that differ, or remove the column.'
        checks.append(
            check(
                "attribute_r2",
                value,
                ">=",
                gates.attribute_r2,
                interval=figure_interval(lambda error, spread: 1 - error / spread, list(terms), groups, seed),
                units=len(np.unique(groups)),
                unit=entity_noun(groups),
                origin="ours",
                scope={"attribute": name},
                measure="probe R²",
                fails=f'Not even the sensors together let a linear probe read "{name}"',
                lacks=constant if value is None else NOT_FINITE,
            )
        )
    return checks


def oracle_checks(rows: pl.DataFrame, gates: ExecutionGates, split: str, seed: int, advice: str = "") -> list[Check]:
    """Check that, given exact coordinates, the executor's error over each baseline's is under oracle_nmse.

    The baselines are the entity-blind mean and its own prediction at θ = 0. These are checks 1 (`dev`) and 2 (`test`).
    Only those on `test` have intervals: `dev` chose the executor, and only says whether the test is worth opening.
    """
    usual_advice = {
        "dev": "Raise protocol.executor_updates, or protocol.chart_rank if the chart's residual is high.",
        "test": "The executor does not carry over to these words, so they say nothing of the representation.",
    }
    alike = f"The {split} entities all respond alike to the {split} words. Use entities or words that differ."
    groups, checks = rows["group"].rank("dense").to_numpy(), []
    for name, baseline, short, what in (
        ("nmse_against_mean", "blind", "mean", "an entity-blind mean"),
        ("nmse_against_centre", "centre", "centre", "its own prediction at the chart's centre"),
    ):
        value, terms = oracle_nmse(rows, baseline), [rows["oracle"].to_numpy(), rows[baseline].to_numpy()]
        checks.append(
            check(
                name,
                value,
                "<",
                gates.oracle_nmse,
                interval=figure_interval(np.divide, terms, groups, seed) if split == "test" else None,
                units=len(np.unique(groups)),
                unit=entity_noun(groups),
                origin="paper" if baseline == "centre" else "ours",
                scope={"check": "1" if split == "dev" else "2"},
                measure=f"error ÷ the {short}'s",
                fails=f"Even with exact coordinates, the executor does not clearly beat {what} on the {split} words",
                advice=advice or usual_advice[split],
                lacks=alike if value is None else NOT_FINITE,
            )
        )
    return checks


def fusion_checks(scores: Scores) -> list[Check]:
    """Check that fusing the sensors helps (3 to 11).

    In energy score, each sensor beats the prior, and the fusion beats each sensor, the prior, a wrong entity and point
    estimates. Its mean beats each sensor's in squared error. Its mean posterior trace is under each sensor's, and the
    least eigenvalue of its information is over information_floor.
    """
    singles = [f"modality.{name}" for name in scores.modalities]
    on_energy = {
        6: ("prior", "The sensors together are not shown to predict better than the prior"),
        7: ("wrong", "The sensors together are not shown to do better than with one's evidence from a wrong entity"),
        8: ("point", "Fusing the sensors is not shown to beat averaging their single best guesses"),
    }
    alone = 'The sensor "{}" alone is not shown to predict better than the prior'
    fused = 'The sensors together are not shown to predict better than "{}" alone'
    return [
        *(
            _beats(scores, 4 if i else 3, "modality_beats_prior", s, "prior", "energy", alone)
            for i, s in enumerate(singles)
        ),
        *(_beats(scores, 5, "fused_beats_modality", "fused", single, "energy", fused) for single in singles),
        *(_beats(scores, n, f"fused_beats_{row}", "fused", row, "energy", why) for n, (row, why) in on_energy.items()),
        *(
            _beats(scores, 9, "fused_mean_beats_modality", "fused", single, "squared_error", fused)
            for single in singles
        ),
        check(
            "trace_falls",
            scores.mean("trace.fused"),
            "<",
            # Rounding alone must not pass it where a modality adds nothing.
            (1 - 1e-9) * min(scores.mean(f"trace.{single}") for single in singles),
            origin="paper",
            scope={"check": "10"},
            measure="uncertainty after fusion",
            fails="Together the sensors leave no less uncertainty than one alone",
        ),
        check(
            "full_rank",
            scores.information["least_information"].to_numpy().min(),
            ">",
            scores.cell.gates.information_floor,
            origin="paper",
            scope={"check": "11"},
            measure="least information",
            fails="For at least one test entity, the sensors' beliefs say nothing of some direction of the chart",
        ),
    ]


def order_checks(scores: Scores, false_order: str | None = None) -> list[Check]:
    """Check that the fused belief has less commutator error than zero, the prior and point estimates (12 to 14).

    `false_order` says why the test words would show an order on any device. The claim is then untestable.
    """
    if false_order:
        return [untestable("shared_tail", false_order, origin="ours")]
    controls = {12: ("zero", "assuming none"), 13: ("prior", "the prior"), 14: ("point", "point estimates")}
    fails = "The sensors together are not shown to predict the effect of order better than"
    return [
        _beats(scores, number, f"commutator_beats_{row}", "fused", row, "commutator_error", f"{fails} {what}")
        for number, (row, what) in controls.items()
    ]


def off_diagonal_checks(scores: Scores, rank: int) -> list[Check]:
    """Check that full beliefs beat diagonal ones, in energy score and in commutator error (15 and 16)."""
    if rank == 1:
        return [untestable("beats_diagonal", "A chart of rank 1 has nothing off the diagonal. Raise its rank.")]
    fails = "Beliefs that mix the chart's coordinates are not shown to predict {} better than diagonal ones"
    return [
        _beats(scores, 15, "fused_beats_diagonal", "fused", "diagonal", "energy", fails.format("the responses")),
        _beats(
            scores,
            16,
            "commutator_beats_diagonal",
            "fused",
            "diagonal",
            "commutator_error",
            fails.format("the effect of order"),
        ),
    ]


def passed_of_sixteen(checks: Iterable[Check]) -> int:
    """Count the paper's numbered checks that pass. One with several parts passes if they all do."""
    outcomes: dict[str, bool] = {}
    for made in checks:
        if number := made.scope.get("check"):
            outcomes[number] = outcomes.get(number, True) and bool(made.passed)
    return sum(outcomes.values())


def hidden_state_advice(fit_nmse: float | None, protocol: ExecutionProtocol, gates: ExecutionGates) -> str:
    """The advice for a step executor that fails even on its fitting words, or "" for any other executor."""
    if protocol.executor != "step" or (fit_nmse or 0.0) < gates.oracle_nmse:
        return ""
    return (
        f"It even fails on the words that it was fitted on (NMSE {fit_nmse:.3g}), "
        "so the observations may hide part of the state. Set protocol.history, to "
        f"{protocol.history + 2} say; if that does not help, raise protocol.executor_updates."
    )


def oracle_nmse(rows: pl.DataFrame, *against: str) -> float | None:
    """The executor's mean squared error with exact coordinates, over that of the best of the named baselines.

    The default is both, "centre" and "blind", since an untrained executor's own prediction at θ = 0 is easy to beat.
    """
    error, *baselines = (float(rows[name].to_numpy().mean()) for name in ("oracle", *(against or ("centre", "blind"))))
    return ratio(error, min(baselines))


def ratio(top: float, bottom: float) -> float | None:
    """`top / bottom`, or None if `bottom` is not positive."""
    return top / bottom if bottom > 0 else None


def _no_faults(name: str, measure: str, faults: list[str], advice: str) -> Check:
    """Check that a list of faults is empty. If it is not, the first one is the reason."""
    return check(
        name, len(faults), "==", 0, origin="paper", measure=measure, fails=faults[0] if faults else "", advice=advice
    )


def _blindness(protocol: ExecutionProtocol, *parts: Bundle) -> Iterator[Check]:
    """Check that a modality's evidence is exactly equal for entities that differ only in a `blind` attribute."""
    entities = pl.concat([part.tables["entities"] for part in parts])
    for modality, attributes in sorted(protocol.blind.items()):
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in parts])
        for attribute in attributes:
            gaps = [np.abs(evidence[a] - evidence[b]).max() for a, b in neighbours(entities, attribute)]
            yield check(
                "blindness",
                max(gaps, default=None),
                "==",
                0,
                origin="paper",
                scope={"modality": modality, "attribute": attribute},
                measure="change in blind evidence",
                fails=f'The evidence of "{modality}" changes with "{attribute}", against protocol.blind',
                lacks=f'No two entities differ in "{attribute}" alone. Add a pair, or drop it from protocol.blind.',
            )


def _beats(scores: Scores, number: int, name: str, ours: str, control: str, score: str, fails: str) -> Check:
    """Check that the row `ours` has a lower `score` than the row `control`: sign-flip p ≤ alpha over groups."""
    advantages, scope = scores.of(control, score) - scores.of(ours, score), {"check": str(number)}
    for row in (ours, control):
        if row.startswith("modality."):
            scope["modality"] = row.removeprefix("modality.")
    known = ~np.isnan(advantages)
    if score == "commutator_error" and not known.any():
        return untestable(name, _NO_PAIR, scope)
    units = unit_means(advantages[known], scores.information["group"].rank("dense").to_numpy()[known])
    if control == "wrong" and not known.all() and len(units) < scores.cell.gates.min_units:
        return untestable(name, _NO_DONOR, scope)
    called = _CONTROLS.get(name) or _CONTROLS[control]
    return beats(
        name,
        units,
        scores.cell.gates,
        scores.cell.seed,
        origin="paper",
        control=called,
        fails=fails.format(scope.get("modality")),
        scope=scope,
    )
