"""Checks 3 to 16, from the beliefs' scores alone."""

from collections.abc import Iterable

import numpy as np

from latentcert.checks.check import beats, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import unit_means
from latentcert.execution.beliefs import Scores

NUMBERED = 16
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
"""By the check's name, or else by its control."""


def _beats(scores: Scores, number: int, name: str, ours: str, control: str, score: str, fails: str) -> Check:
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


def fusion_checks(scores: Scores) -> list[Check]:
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


def order_checks(scores: Scores) -> list[Check]:
    controls = {12: ("zero", "assuming none"), 13: ("prior", "the prior"), 14: ("point", "point estimates")}
    fails = "The sensors together are not shown to predict the effect of order better than"
    return [
        _beats(scores, number, f"commutator_beats_{row}", "fused", row, "commutator_error", f"{fails} {what}")
        for number, (row, what) in controls.items()
    ]


def off_diagonal_checks(scores: Scores, rank: int) -> list[Check]:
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
    """A numbered check may have several parts, such as one for each modality. It passes if they all do."""
    outcomes: dict[str, bool] = {}
    for made in checks:
        if number := made.scope.get("check"):
            outcomes[number] = outcomes.get(number, True) and bool(made.passed)
    return sum(outcomes.values())
