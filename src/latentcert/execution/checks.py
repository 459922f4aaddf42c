"""The checks of the execution certificate on the executor and on the beliefs.

Each claim has one pure function that makes its checks: `attribute_checks`, `oracle_checks` (for both oracle claims),
`fusion_checks`, `order_checks`, `form_checks` and `off_diagonal_checks`. Add a check to the list that it returns.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import NOT_FINITE, by_value, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import ratio_interval
from latentcert.checks.undecided import entity_noun
from latentcert.execution.claims import ExecutionGates
from latentcert.execution.gaps import mean_present

NUMBERED_CHECKS = 16
"""The paper makes sixteen checks, and each of ours that is one of them has its number in its scope."""
_NO_PAIR = 'No two of these words are each other\'s reverse. Hold out such a pair, like "A B" and "B A".'
_NO_DONOR = {
    "wrong": "Too few entities have another that agrees on protocol.match_on and has other evidence. "
    "Match on fewer attributes, or hold out more.",
    "session": "Too few test entities share a session with another, so they cannot be told from their sessions. "
    "Hold out more, or measure several entities in each session.",
}
_CONTROLS = {
    "prior": "the prior's",
    "modality": "one sensor's",
    "wrong": "a wrong entity's",
    "session": "that of another entity of its session",
    "point": "point estimates'",
    "zero": "that of no effect",
    "diagonal": "a diagonal's",
}
_SCORES = {"energy": "energy score", "squared_error": "squared error", "commutator_error": "squared error on order"}


@dataclass(frozen=True)
class Scores:
    """How well each belief and each control predicts the responses of every held-out entity."""

    gates: ExecutionGates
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


@dataclass(frozen=True)
class _Ratio:
    """The ratio of two sums over the entities that have both terms, with its t interval over their groups."""

    ends: Floats | None
    """The value, then the interval's low and high ends. None if the denominator is not positive."""
    units: int
    unit: str

    @classmethod
    def of(cls, above: Floats, below: Floats, groups: Array, gates: ExecutionGates) -> "_Ratio":
        """Measure it from each entity's two terms, neither of which is negative."""
        known = ~np.isnan(above + below)
        names, index = np.unique(groups[known], return_inverse=True)
        sums = [np.bincount(index, terms[known]).astype(np.float64) for terms in (above, below)]
        # A claim needs every check to pass and just one to fail, so only a fifth of alpha lies below the interval.
        ends = np.maximum(ratio_interval(sums[0], sums[1], tries=4, tail=0.8 * gates.alpha), 0)
        return cls(ends if sums[1].sum() > 0 else None, len(names), entity_noun(groups))

    def judged(self, ends: Floats | None = None) -> dict[str, Any]:
        """The arguments that give `check` this figure, or another with these `ends` on the same units."""
        value, *interval = [None] if self.ends is None else (self.ends if ends is None else ends).tolist()
        return {"value": value, "interval": tuple(sorted(interval)) or None, "units": self.units, "unit": self.unit}


def attribute_checks(
    readings: Mapping[str, tuple[Floats, Floats]], groups: Array, gates: ExecutionGates
) -> list[Check]:
    """Check that a linear probe of all the sensors' states reads each true attribute: test R² ≥ attribute_r2.

    `readings` has, by attribute, what the probe reads of each test entity and the true value.
    """
    if not readings:
        lacks = "There are no true attributes to probe. Add attribute_* columns to the entities table."
        return [untestable("attribute_r2", lacks)]
    checks = []
    for name, (read, true) in readings.items():
        # About the first entity, so that equal values have a spread of exactly zero.
        missed = _Ratio.of(np.square(read - true), np.square(true - true[0] - (true - true[0]).mean()), groups, gates)
        constant = f'Every test entity has the same "{name}". Hold out some that differ, or remove the column.'
        checks.append(
            check(
                "attribute_r2",
                **missed.judged(None if missed.ends is None else 1 - missed.ends),
                op=">=",
                threshold=gates.attribute_r2,
                origin="ours",
                scope={"attribute": name},
                measure="probe R²",
                fails=f'Not even the sensors together let a linear probe read "{name}"',
                lacks=constant if missed.ends is None else NOT_FINITE,
            )
        )
    return checks


def oracle_checks(rows: pl.DataFrame, gates: ExecutionGates, split: str, advice: str = "") -> list[Check]:
    """Check that, given exact coordinates, the executor's error over each baseline's is under oracle_nmse.

    The baselines are the entity-blind mean and its own prediction at θ = 0. These are checks 1 (`dev`) and 2 (`test`).
    Only those on `test` have intervals: `dev` chose the executor, and only says whether the test is worth opening.
    """
    alike = f"The {split} entities all respond alike to the {split} words. Use entities or words that differ."
    checks = []
    for name, baseline, short, what in (
        ("nmse_against_mean", "blind", "mean", "an entity-blind mean"),
        ("nmse_against_centre", "centre", "centre", "its own prediction at the chart's centre"),
    ):
        nmse = _Ratio.of(rows["oracle"].to_numpy(), rows[baseline].to_numpy(), rows["group"].to_numpy(), gates)
        figure = nmse.judged()
        if split != "test":
            figure["interval"] = None
        checks.append(
            check(
                name,
                **figure,
                op="<",
                threshold=gates.oracle_nmse,
                origin="paper" if baseline == "centre" else "ours",
                scope={"check": "1" if split == "dev" else "2"},
                measure=f"error ÷ the {short}'s",
                fails=f"Even with exact coordinates, the executor does not clearly beat {what} on the {split} words",
                advice=advice or "The executor does not carry over to these words, so they say nothing of the sensors.",
                lacks=alike if nmse.ends is None else NOT_FINITE,
            )
        )
    return checks


def fusion_checks(scores: Scores) -> list[Check]:
    """Check that fusing the sensors helps (3 to 10).

    In energy score, each sensor beats the prior, and the fusion beats each sensor, the prior, a wrong entity and point
    estimates. The fused score is also under fusion_gain of each sensor's, and of its own when that sensor's evidence
    comes from another entity of the same session. Its squared error and its posterior trace are under each sensor's.
    """
    singles, gain = [f"modality.{name}" for name in scores.modalities], scores.gates.fusion_gain
    sessions = [row for name in scores.modalities if (row := f"session.{name}") in scores.rows["row"]]
    on_energy = {
        6: ("prior", "The sensors together predict no better than the prior"),
        7: ("wrong", "The sensors together do no better than with one's evidence from a wrong entity"),
        8: ("point", "Fusing the sensors does no better than averaging their single best guesses"),
    }
    alone = 'The sensor "{}" alone predicts no better than the prior'
    fused = 'The sensors together predict no better than "{}" alone'
    little = 'The other sensors add too little to what "{}" tells alone'
    session = 'The sensor "{}" tells little more of an entity than which session it was measured in'
    return [
        *(
            _beats(scores, 4 if i else 3, "modality_beats_prior", s, "prior", "energy", alone)
            for i, s in enumerate(singles)
        ),
        *(_beats(scores, 5, "fused_beats_modality", "fused", single, "energy", fused) for single in singles),
        *(_beats(scores, n, f"fused_beats_{row}", "fused", row, "energy", why) for n, (row, why) in on_energy.items()),
        *(_beats(scores, 9, "fused_mean_beats_modality", "fused", s, "squared_error", fused) for s in singles),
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
        *(_beats(scores, None, "fusion_gain", "fused", s, "energy", little, gain) for s in singles),
        *(_beats(scores, None, "within_session", "fused", s, "energy", session, gain) for s in sessions),
    ]


def order_checks(scores: Scores, false_order: str | None = None) -> list[Check]:
    """Check that the fused commutator's relative RMS error is under commutator_error, and beats two controls (12, 13).

    `false_order` says why the test words would show an order on any device. The claim is then untestable.
    """
    if false_order:
        return [untestable("shared_tail", false_order, origin="ours")]
    missed, lacks = _compared(scores, "fused", "zero", "commutator_error")
    return [
        check(
            "commutator_error",
            **missed.judged(None if missed.ends is None else np.sqrt(missed.ends)),
            op="<",
            threshold=scores.gates.commutator_error,
            origin="ours",
            measure="error ÷ the effect of order",
            fails="The sensors together miss too much of what reversing the order changes",
            lacks=lacks,
        ),
        _beats_on_order(scores, 12, "zero", "assuming none"),
        _beats_on_order(scores, 13, "prior", "the prior"),
    ]


def form_checks(scores: Scores, false_order: str | None = None) -> list[Check]:
    """Check that every fused information has full rank (11), and the commutator beats point estimates' (14)."""
    full_rank = check(
        "full_rank",
        scores.information["least_information"].to_numpy().min(),
        ">",
        scores.gates.information_floor,
        origin="paper",
        scope={"check": "11"},
        measure="least information",
        fails="For at least one test entity, the sensors' beliefs say nothing of some direction of the chart",
    )
    if false_order:
        return [full_rank, untestable("shared_tail", false_order, origin="ours")]
    return [full_rank, _beats_on_order(scores, 14, "point", "point estimates")]


def off_diagonal_checks(scores: Scores, rank: int) -> list[Check]:
    """Check that full beliefs beat diagonal ones, in energy score and in commutator error (15 and 16)."""
    if rank == 1:
        return [untestable("beats_diagonal", "A chart of rank 1 has nothing off the diagonal.")]
    fails = "Beliefs that mix the chart's coordinates predict the responses no better than diagonal ones"
    return [
        _beats(scores, 15, "fused_beats_diagonal", "fused", "diagonal", "energy", fails),
        _beats_on_order(scores, 16, "diagonal", "diagonal beliefs"),
    ]


def passed_of_sixteen(checks: Iterable[Check]) -> int:
    """Count the numbered checks that pass by their values, as in the paper. One with several parts needs them all."""
    outcomes: dict[str, bool] = {}
    for made in by_value(checks):
        if number := made.scope.get("check"):
            outcomes[number] = outcomes.get(number, True) and bool(made.passed)
    return sum(outcomes.values())


def oracle_nmse(rows: pl.DataFrame, *against: str) -> float | None:
    """The executor's mean squared error with exact coordinates, over that of the best of the named baselines.

    The default is both, "centre" and "blind", since an untrained executor's own prediction at θ = 0 is easy to beat.
    """
    names = ("oracle", *(against or ("centre", "blind")))
    error, *baselines = (float(mean_present(rows[name].to_numpy())) for name in names)
    return ratio(error, min(baselines))


def ratio(top: float, bottom: float) -> float | None:
    """`top / bottom`, or None if `bottom` is not positive."""
    return top / bottom if bottom > 0 else None


def _compared(scores: Scores, ours: str, control: str, score: str) -> tuple[_Ratio, str]:
    """The ratio of the row `ours` to the row `control` in one score, and what is lacking if it has no value."""
    above, below, gates = scores.of(ours, score), scores.of(control, score), scores.gates
    made, kind = _Ratio.of(above, below, scores.information["group"].to_numpy(), gates), control.partition(".")[0]
    if made.units >= gates.min_units:
        is_orderless = made.ends is None and kind == "zero"
        return (
            made,
            "The order of these words has no effect. Hold out some where it has." if is_orderless else NOT_FINITE,
        )
    lacks = f"The test has {made.units} independent units and needs {gates.min_units}. Hold out more."
    if score == "commutator_error" and not made.units:
        lacks = _NO_PAIR
    elif kind in _NO_DONOR and np.isnan(below).sum() > np.isnan(above).sum():
        lacks = _NO_DONOR[kind]
    return _Ratio(None, made.units, made.unit), lacks


def _beats(
    scores: Scores, number: int | None, name: str, ours: str, control: str, score: str, fails: str, gate: float = 1.0
) -> Check:
    """Check that the `score` of the row `ours`, over that of the row `control`, is under the gate.

    `number` is the check's among the paper's sixteen, or None for one of ours.
    """
    scope = {"check": str(number)} if number else {}
    if sensor := ours.partition(".")[2] or control.partition(".")[2]:
        scope["modality"] = sensor
    made, lacks = _compared(scores, ours, control, score)
    return check(
        name,
        **made.judged(),
        op="<",
        threshold=gate,
        origin="paper" if number else "ours",
        scope=scope,
        measure=f"{_SCORES[score]} ÷ {_CONTROLS[control.partition('.')[0]]}",
        fails=fails.format(scope.get("modality")),
        lacks=lacks,
    )


def _beats_on_order(scores: Scores, number: int, control: str, called: str) -> Check:
    """Check that the fused belief has less commutator error than a control."""
    fails = f"The sensors together predict the effect of order no better than {called}"
    return _beats(scores, number, f"commutator_beats_{control}", "fused", control, "commutator_error", fails)
