"""The rules of the substitution certificate: its gates, its checks, and the claims that rest on them.

A *branch* is one sensor that sees one of the two panels of queries. A check is a pure function
`(record, gates, seed) -> list[Check]`. To add one, write it here, give it a gate in `SubstitutionGates` if it needs
one, and list it under its claim in `CHECKS`. A `scope` with a `modality` or a `pair` confines it to the verdicts of
those sensors' pairs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import NOT_FINITE, GateSettings, Interval, beats, check, untestable
from latentcert.checks.records import Check, Positive
from latentcert.checks.resampling import figure_interval, matching_p, unit_means
from latentcert.checks.undecided import entity_noun
from latentcert.checks.verdicts import DEVELOPMENT, Rule

Branch = tuple[str, int]
"""A modality, and the index of a panel."""


class SubstitutionGates(GateSettings):
    """The thresholds of the substitution claims."""

    development_nmmse: Positive = 1.0
    """Every branch's NMMSE on `dev` must be under this."""
    test_nmmse: Positive = 1.0
    """Every branch's NMMSE on `test` must be under this."""
    agreement_ratio: Positive = 1.0
    """The same-entity distance must be under this share of each control's."""


@dataclass(frozen=True)
class Responses:
    """The decoded and the measured responses of one split's entities, as points with the population's at the origin.

    Distances between the points are those between standardised responses to the bridge queries.
    """

    response: str
    """The name of the modality whose responses these are."""
    entities: pl.DataFrame
    """`entity`, `category` and `group`, with one row for each point."""
    decoded: Mapping[Branch, Floats]
    """Each branch's predictions: (entities, rank)."""
    measured: Floats
    """The point of the chart that is nearest to each measured response: (entities, rank)."""
    off_chart: Floats
    """Each measured response's squared distance from that point: (entities,)."""

    def errors(self, points: Floats | float) -> Floats:
        """Each entity's squared error if `points` are the predictions. Pass 0.0 for the population's response."""
        return np.square(points - self.measured).sum(axis=1) + self.off_chart

    def nmmse(self, errors: Floats) -> float | None:
        """The sum of `errors` over the population response's total squared error, or None if that is zero."""
        population = self.errors(0.0).sum()
        return float(errors.sum() / population) if population else None


@dataclass(frozen=True)
class Distances:
    """How far apart two sensors' decoded responses are, for each test entity."""

    pair: tuple[str, str]
    """The two modalities, in sorted order."""
    entities: pl.DataFrame
    """`entity`, `category` and `group`, with one row for each distance."""
    same: Floats
    """The distance between the two sensors' responses for this entity."""
    wrong: Floats
    """The mean distance from one sensor's response for this entity to the other's for another entity."""
    population: Floats
    """The mean distance from the sensors' responses for this entity to the population's response."""


def group_numbers(entities: pl.DataFrame) -> Array:
    """Each entity's group as a number, from 0 in the order of the groups' names."""
    return entities["group"].rank("dense").to_numpy().astype(np.int64) - 1


def development_nmmse(dev: Responses, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check for each branch that Σ‖decoded − measured‖² / Σ‖population − measured‖² on `dev` is under its gate.

    It only says whether the test is worth opening, so it has no interval.
    """
    return [_nmmse_check(dev, branch, gates.development_nmmse, interval=None) for branch in dev.decoded]


def same_under_wrong(distances: Distances, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check that two sensors agree better on one entity than on two: mean(same) < agreement_ratio × mean(wrong)."""
    a, b = distances.pair
    return [
        check(
            "same_under_wrong",
            float(distances.same.mean()),
            "<",
            gates.agreement_ratio * float(distances.wrong.mean()),
            interval=_same_interval(distances, distances.wrong, seed),
            units=distances.entities["group"].n_unique(),
            unit=entity_noun(group_numbers(distances.entities)),
            origin="paper",
            scope={"pair": f"{a}, {b}"},
            measure="distance (gate: two entities)",
            fails=f'"{a}" and "{b}" agree no better on one entity than on two different ones',
        )
    ]


def same_under_population(distances: Distances, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check that two sensors agree better than with the population: mean(same) < agreement_ratio × mean(population)."""
    a, b = distances.pair
    return [
        check(
            "same_under_population",
            float(distances.same.mean()),
            "<",
            gates.agreement_ratio * float(distances.population.mean()),
            interval=_same_interval(distances, distances.population, seed),
            units=distances.entities["group"].n_unique(),
            unit=entity_noun(group_numbers(distances.entities)),
            origin="paper",
            scope={"pair": f"{a}, {b}"},
            measure="distance (gate: the average)",
            fails=f'On one entity, "{a}" and "{b}" are further apart than from the average entity, on average',
        )
    ]


def held_out_nmmse(test: Responses, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check for each branch that Σ‖decoded − measured‖² / Σ‖population − measured‖² on `test` is under its gate."""
    population, groups = test.errors(0.0), group_numbers(test.entities)
    checks = []
    for branch, points in test.decoded.items():
        interval = figure_interval(np.divide, [test.errors(points), population], groups, seed)
        checks.append(_nmmse_check(test, branch, gates.test_nmmse, interval))
    return checks


def beats_population(test: Responses, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check that each branch has less squared error than the population's response: sign-flip p ≤ alpha over groups."""
    return [
        beats(
            "beats_population",
            unit_means(test.errors(0.0) - test.errors(points), group_numbers(test.entities)),
            gates,
            seed,
            origin="ours",
            scope=_scope(branch),
            control="the average entity",
            fails=f"What the sensor {_named(branch)} gains over the average entity's response could be chance",
        )
        for branch, points in test.decoded.items()
    ]


def permutation(test: Responses, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check that each branch tells entities of one category apart: permutation p < alpha.

    p is the share of shuffles of the measured responses, within categories, whose total squared error is no larger.
    """
    categories = test.entities["category"]
    if not categories.count():
        lacks = "There are no categories. Add a category column to the entities table."
        return [untestable("permutation", lacks, origin="ours")]
    ranks = categories.fill_null("").rank("dense").to_numpy()
    _, codes, sizes = np.unique(ranks, return_inverse=True, return_counts=True)
    shuffled = test.entities.filter(sizes[codes] > 1)["group"].n_unique()
    log_shuffles = sum(math.lgamma(size + 1) for size in sizes)
    if shuffled < gates.min_units or log_shuffles <= -math.log(gates.alpha or 1e-300):
        lacks = f"Only {shuffled} test units share a category with another entity, too few to permute. Hold out more."
        return [untestable("permutation", lacks, origin="ours")]
    return [
        check(
            "permutation",
            matching_p(points, test.measured, codes, seed),
            "<",
            gates.alpha,
            origin="ours",
            scope=_scope(branch),
            measure="p against its category",
            form="p",
            fails=f"The sensor {_named(branch)} is not shown to tell entities of one category apart",
        )
        for branch, points in test.decoded.items()
    ]


CHECKS: dict[str, tuple[Callable[[Any, SubstitutionGates, int], list[Check]], ...]] = {
    "development": (development_nmmse,),  # On the `Responses` of `dev`.
    "agreement": (same_under_wrong, same_under_population),  # On the `Distances` of each pair of sensors.
    "accuracy": (held_out_nmmse, beats_population),  # On the `Responses` of `test`.
    "within_category": (permutation,),  # On the `Responses` of `test`, with all folds in one frame.
}
"""Each claim's check functions. A claim is SUPPORTED if every check that they make passes."""

RULES = (
    Rule(
        "development",
        "Does every branch predict development entities better than the population does?",
        "Every branch predicts the development responses better than the population's response.",
        DEVELOPMENT,
    ),
    Rule(
        "agreement",
        "Do two sensors of one unseen entity imply the same responses?",
        "Two sensors of one entity agree better than those of two entities, and than they do with the population.",
        "test_evidence",
    ),
    Rule(
        "accuracy",
        "Are the implied responses the measured ones?",
        "Every branch beats the population's response on unseen entities.",
        "test_responses",
    ),
    Rule(
        "within_category",
        "Do the sensors tell entities of one category apart?",
        "Decoded responses fit their own entity better than others of its category.",
        "test_responses",
    ),
    Rule(
        "substitution",
        "Can one sensor stand in for another, on entities and queries that neither has seen?",
        "Sensors fitted apart agree on unseen entities, and each predicts them better than the population does.",
        "test_responses",
        parts=("agreement", "accuracy"),
    ),
)
"""The claims. The last is the headline."""


def run_checks(claim: str, record: Responses | Distances, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Make every check that `CHECKS` lists for a claim, on one record."""
    return [made for function in CHECKS[claim] for made in function(record, gates, seed)]


def no_distances() -> list[Check]:
    """The stand-in for the checks of `agreement` where the training responses do not vary, so no distance exists."""
    return [untestable("same_under_wrong", "The training responses do not vary. Check the response modality.")]


def describe_checks(gates: SubstitutionGates, sealed: bool) -> str:
    """The sentences of the methods paragraph that say what had to pass. `sealed` is false with cross-fitting."""
    before = " before the test evidence was opened" if sealed else ""
    recorded = ", and was recorded before the test responses were opened" if sealed else ""
    return (
        f"Every branch had to reach a development NMMSE under {gates.development_nmmse:g}{before}. "
        f"Agreement required the same-entity distance between modalities to be under {gates.agreement_ratio:g} times "
        f"both the wrong-entity and the population distances{recorded}. "
        f"Accuracy required every branch to have a test NMMSE under {gates.test_nmmse:g} and to beat the population's "
        f"response (one-sided sign-flip test over groups, p ≤ {gates.alpha:g}). A test figure counted as under its "
        "gate only if its whole 95% bootstrap interval over groups was."
    )


def _nmmse_check(responses: Responses, branch: Branch, gate: float, interval: Interval) -> Check:
    """Check that one branch's NMMSE is under a gate."""
    value = responses.nmmse(responses.errors(responses.decoded[branch]))
    constant = "The measured responses do not differ from the population's. Check the response modality."
    return check(
        "nmmse",
        value,
        "<",
        gate,
        interval=interval,
        units=responses.entities["group"].n_unique(),
        unit=entity_noun(group_numbers(responses.entities)),
        origin="paper",
        scope=_scope(branch),
        measure="NMMSE",
        fails=f'The sensor {_named(branch)} explains too little of how entities differ in "{responses.response}"',
        lacks=constant if value is None else NOT_FINITE,
    )


def _same_interval(distances: Distances, control: Floats, seed: int) -> Interval:
    """The interval of the mean same-entity distance: that of Σ same / Σ control over groups, times mean(control)."""
    ratio = figure_interval(np.divide, [distances.same, control], group_numbers(distances.entities), seed)
    scale = float(control.mean())
    return (scale * ratio[0], scale * ratio[1]) if ratio else None


def _scope(branch: Branch) -> dict[str, str]:
    """The scope of a check that is made on one branch."""
    return {"modality": branch[0], "panel": str(branch[1])}


def _named(branch: Branch) -> str:
    """A branch as a reason names it, such as `"touch" (panel 0)`."""
    return f'"{branch[0]}" (panel {branch[1]})'
