"""The rules of the substitution certificate: its gates, its checks, and the claims that rest on them.

A *branch* is one sensor that sees one of the two panels of queries. A check is a pure function
`(record, gates, seed) -> list[Check]`. To add one, write it here, give it a gate in `SubstitutionGates` if it needs
one, and list it under its claim in `CHECKS`. A `scope` with a `modality` or a `pair` confines it to the verdicts of
those sensors' pairs.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import NOT_FINITE, GateSettings, Interval, all_pass, check, untestable
from latentcert.checks.reasons import figure_text
from latentcert.checks.records import Check, Positive, Share
from latentcert.checks.resampling import figure_interval, ratio_interval
from latentcert.checks.undecided import entity_noun
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.inputs.splits import given_labels

Branch = tuple[str, int]
"""A modality, and the index of a panel."""
STRATA = ("category", "session")
"""The columns of the entities table that a sensor must see beyond."""
LEAST_TRAINED = 30
"""A fit on fewer groups than this can fail for want of them, so its failure refutes nothing."""
_ALLOWANCE = 5.0
"""Over the number of free groups in a fit: how far its share may fall short for want of data, or be flattered."""

_CONTROLS = {
    "explained": (
        "beyond a level that all queries share",
        "What moves every query alike could be a drift, and does not count. Waveforms as responses need an encoder.",
    ),
    "within_category": (
        "within a {strata}",
        "The {strata} may be all that it knows. Look for features that differ within one.",
    ),
    "typical": (
        "among typical entities of one kind",
        "Look for a few entities on which both sensors failed, or that are of another kind.",
    ),
    "unfamiliar": (
        "once the entities most like the tested one are left out of its training",
        "Look for one object under several names, and give those one group.",
    ),
}
"""Each control's check, in order, with its wording and its advice."""


class SubstitutionGates(GateSettings):
    """The thresholds of the substitution claims."""

    development_nmmse: Positive = 1.0
    """Every branch's NMMSE on `dev` must be under this."""
    test_nmmse: Positive = 1.0
    """Every branch's NMMSE on `test` must be under this."""
    agreement_ratio: Positive = 1.0
    """The same-entity distance must be under this share of each control's."""
    explained: Share = 0.1
    """Under every control, each sensor must explain more than this share of the repeatable variation."""


@dataclass(frozen=True)
class Responses:
    """The squared errors of one split's entities, over their standardised responses to the bridge queries."""

    response: str
    """The name of the modality whose responses these are."""
    entities: pl.DataFrame
    """`entity`, `category` and `group`, with one row for each error."""
    errors: Mapping[Branch, Floats]
    """Those of each branch's predictions."""
    population: Floats
    """Those of the population's response."""
    floor: Floats
    """Those of the point of the chart that is nearest to each measured response."""

    def nmmse(self, errors: Floats) -> float | None:
        """The sum of `errors` over the population response's total squared error, or None if that is zero."""
        return float(errors.sum() / self.population.sum()) if self.population.any() else None


@dataclass(frozen=True)
class Controls:
    """What each sensor gains on the test responses when it is fitted afresh under each control."""

    test: Responses
    terms: pl.DataFrame
    """For each `control`, `modality` and entity, its `gain`, its `repeatable` part, and whether it is `copied`."""
    refits: pl.DataFrame
    """For each `control`, `modality` and fold, the `free` groups fitted on, and their left-out mean `gain`."""
    queries: int
    """How many are in the bridge."""
    repeat_share: float = 0.0
    """The share of the responses' variance that comes from which repeats each entity has lost."""
    own: Collection[str] = ()
    """The modalities whose compiler is the user's."""

    @property
    def strata(self) -> str:
        """The labels that the test entities have, in words: "category", "session", both or neither."""
        return " and ".join(given_labels(self.test.entities, STRATA))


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
    return [_nmmse_check(dev, branch, gates.development_nmmse, interval=None) for branch in dev.errors]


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
            measure="sensor gap vs two entities' gap",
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
            measure="sensor gap vs gap to average",
            fails=f'On one entity, "{a}" and "{b}" are further apart than from the average entity, on average',
        )
    ]


def held_out_nmmse(test: Responses, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check for each branch that Σ‖decoded − measured‖² / Σ‖population − measured‖² on `test` is under its gate."""
    groups, checks = group_numbers(test.entities), []
    for branch, errors in test.errors.items():
        interval = figure_interval(np.divide, [errors, test.population], groups, seed)
        checks.append(_nmmse_check(test, branch, gates.test_nmmse, interval))
    return checks


def under_controls(controls: Controls, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Check for each sensor and control that Σ gain / Σ repeatable is over the gate `explained`.

    A sensor that passes them all must also pass `stability`, and `lost_repeats` where repeats were lost.
    """
    if controls.queries < 2:
        lacks = "With one query in the bridge, a shared offset would pass. Score two queries or more."
        return [untestable("explained", lacks, origin="ours")]
    checks, modalities = [], controls.refits["modality"].unique(maintain_order=True)
    for modality in modalities:
        made: list[Check] = []
        for name in _CONTROLS:
            if name in controls.refits["control"]:
                made.append(_explained(controls, name, modality, gates, made))
        if modality in controls.own and not made[0].passed:
            why = "The controls fit kernel ridge, which cannot read this sensor. Give your network as an encoder."
            made = [_left_undecided(each, why) for each in made]
        checks += [*made, *(_doubts(controls, modality, gates) if all_pass(made) else [])]
    # A reason quotes the first kind of check that fails, which must be the first control that does.
    order = [*_CONTROLS, "stability", "lost_repeats"]
    return sorted(checks, key=lambda made: order.index(made.name))


def within_category(controls: Controls, gates: SubstitutionGates, seed: int) -> list[Check]:
    """The checks of the control `within_category` alone, or a placeholder where that was not made."""
    made = [each for each in under_controls(controls, gates, seed) if each.name == "within_category"]
    lacks = "It needs a category or a session column in the entities table, and two queries in the bridge."
    return made or [untestable("within_category", lacks, origin="ours")]


def _explained(controls: Controls, name: str, modality: str, gates: SubstitutionGates, earlier: list[Check]) -> Check:
    """Check what one sensor explains under one control, with a t interval over the test groups.

    Each control keeps the `earlier` ones, so the advice is that of the first under which the share fell short.
    """
    rows, scope = controls.terms.filter(control=name, modality=modality), {"modality": modality}
    strata, groups = controls.strata, group_numbers(rows)
    gain, repeatable = (np.bincount(groups, rows[key].to_numpy()).astype(float) for key in ("gain", "repeatable"))
    where, advice = (text.format(strata=strata) for text in _CONTROLS[name])
    if short := [each.name for each in earlier if each.value is not None and each.value <= gates.explained]:
        advice = "It already falls short {}. {}".format(*_CONTROLS[short[0]]).format(strata=strata)
    copies = _on_copies(rows, controls.test.entities)
    if len(gain) < gates.min_units:
        alone = f" An entity that is alone in its {strata} does not count." if strata and name != "explained" else ""
        lacks = (
            f'What "{modality}" explains {where} rests on {len(gain)} test units, and needs {gates.min_units}.{alone}'
            f"{copies} Hold out at least {gates.min_units - len(gain)} more, or set protocol.folds."
        )
        return untestable(name, lacks, scope, origin="ours")
    value, low, high = map(float, ratio_interval(gain, repeatable)) if repeatable.any() else (0.0, 0.0, 0.0)
    allowance = _ALLOWANCE / min(controls.refits.filter(control=name, modality=modality)["free"])
    # The form of the fit was chosen on the known entities, so a test entity with a copy among them had a say in it.
    low, high = low - allowance * float(rows["copied"].to_numpy().mean()), max(high, 0.0) + allowance
    made = check(
        name,
        value,
        ">",
        gates.explained,
        interval=(low, high),
        units=len(gain),
        unit=entity_noun(groups if len(gain) < rows.height else group_numbers(controls.test.entities)),
        origin="ours",
        scope=scope,
        measure=f"share explained ({name.replace('_', ' ')})" if name != "explained" else "share explained",
        form="percent",
        fails=f'The sensor "{modality}" explains too little of what repeats in "{controls.test.response}", {where}',
        advice=f"{copies} {advice}".strip(),
    )
    if not made.undecided:
        return made
    return made.model_copy(update={"note": made.note + copies + (f" {advice}" if value <= gates.explained else "")})


def _on_copies(rows: pl.DataFrame, entities: pl.DataFrame) -> str:
    """A sentence, after a space, on how many of a control's test entities it counted as copies; "" if none."""
    given = rows.join(entities.select("entity", given="group"), on="entity")
    count = given.filter(pl.col("copied") | (pl.col("given").n_unique().over("group") > 1)).height
    if not count:
        return ""
    return (
        f" It counted {count} of its {rows.height} test entities as copies of others, which leaves "
        f"{rows['group'].n_unique()} units: their readings are nearly alike, as those of one object or of a sensor "
        "with coarse steps are."
    )


def _doubts(controls: Controls, modality: str, gates: SubstitutionGates) -> list[Check]:
    """The checks that can only leave a sensor's pass undecided: that it owes nothing to the split, or to lost repeats.

    `stability` is the control `unfamiliar` on the open entities, each group left out in turn. `lost_repeats` asks that
    they account for under half of what the sensor's weaker branch explains.
    """
    gain = controls.refits.filter(control="unfamiliar", modality=modality)["gain"].to_numpy().mean()
    repeatable = controls.terms.filter(control="unfamiliar", modality=modality)["repeatable"].to_numpy().mean()
    common: dict[str, Any] = {"origin": "ours", "scope": {"modality": modality}, "form": "percent"}
    lucky = f'The split may be lucky: "{modality}" explains too little of the entities in train and dev'
    share = float(gain / repeatable)
    measure = "share explained in train and dev"
    stable = check("stability", share, ">", gates.explained, measure=measure, fails=lucky, **common)
    checks = [_left_undecided(stable, "About twice as many entities, or protocol.folds, would likely settle it.")]
    if controls.repeat_share:
        worst = max(controls.test.nmmse(controls.test.errors[modality, panel]) or 0.0 for panel in (0, 1))
        lost = f'The repeats differ, and which of them an entity has lost may be what "{modality}" reads'
        share, most = controls.repeat_share, (1 - worst) / 2
        made = check("lost_repeats", share, "<", most, measure="their share of the variation", fails=lost, **common)
        checks.append(_left_undecided(made, "Use repeats that all entities have."))
    return checks


def undecided_if_few(checks: list[Check], trained: int, tested: int, gates: SubstitutionGates) -> list[Check]:
    """The checks, with each failure left undecided if it rests on too few training groups or test groups."""
    for count, least, role in ((trained, LEAST_TRAINED, "fitted on"), (tested, gates.min_units, "tested on")):
        if count < least:
            times = least / max(count, 1)
            why = (
                f"But that was {role} {count} independent units, and a refusal needs {least}. "
                f"About {times + 0.05:.1f} times as many entities would give those."
            )
            checks = [_left_undecided(made, why) for made in checks]
    return checks


def _left_undecided(made: Check, why: str) -> Check:
    """The check as it is unless it failed, and otherwise undecided, with this sentence after its figure."""
    if made.passed is not False:
        return made
    return made.model_copy(update={"passed": None, "note": f"{made.note} ({figure_text(made)}). {why}", "advice": ""})


CHECKS: dict[str, tuple[Callable[[Any, SubstitutionGates, int], list[Check]], ...]] = {
    "development": (development_nmmse,),  # On the `Responses` of `dev`.
    "agreement": (same_under_wrong, same_under_population),  # On the `Distances` of each pair of sensors.
    "accuracy": (held_out_nmmse,),  # On the `Responses` of `test`.
    "individual": (under_controls,),  # On the `Controls`, as is the next.
    "within_category": (within_category,),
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
        "individual",
        "Is it the individual entity that the sensors know?",
        "Each sensor explains an entity's own responses: beyond a shared level and any labels given, "
        "among typical entities, and with its near copies left out.",
        "test_responses",
    ),
    Rule(
        "within_category",
        "Do the sensors tell apart entities that have the same labels?",
        "Each sensor explains how an entity differs from the others that have its labels.",
        "test_responses",
    ),
    Rule(
        "substitution",
        "Can one sensor stand in for another, on entities and queries that neither has seen?",
        "Sensors fitted apart agree on unseen entities, and each predicts what is particular to an entity.",
        "test_responses",
        parts=("agreement", "accuracy", "individual"),
        paper_parts=("agreement", "accuracy"),
    ),
)
"""The claims. The last is the headline."""


def run_checks(claim: str, record: Any, gates: SubstitutionGates, seed: int) -> list[Check]:
    """Make every check that `CHECKS` lists for a claim, on one record."""
    return [made for function in CHECKS[claim] for made in function(record, gates, seed)]


def no_distances() -> list[Check]:
    """The placeholder for the checks of `agreement` where the training responses do not vary, so no distance exists."""
    return [untestable("same_under_wrong", "The training responses do not vary. Check the response modality.")]


def describe_checks(gates: SubstitutionGates, sealed: bool) -> str:
    """The sentences of the methods paragraph that say what had to pass. `sealed` is false with cross-fitting."""
    before = " before the test evidence was opened" if sealed else ""
    recorded = ", and was recorded before the test responses were opened" if sealed else ""
    return (
        f"Every branch had to reach a development NMMSE under {gates.development_nmmse:g}{before}. "
        f"Agreement required the same-entity distance between modalities to be under {gates.agreement_ratio:g} times "
        f"both the wrong-entity and the population distances{recorded}. "
        f"Accuracy required every branch to have a test NMMSE under {gates.test_nmmse:g}. Each sensor, fitted afresh "
        f"on the training and development entities, also had to explain over {gates.explained:.0%} of the repeatable "
        "variation of the test responses under cumulative controls: beyond each entity's level over the queries, "
        "within any category and session given, without outlying entities and within clusters, and with each "
        "test entity's nearest tenth left out of the fit. A test figure counted only if its whole 95% interval over "
        "groups cleared its gate."
    )


def _nmmse_check(responses: Responses, branch: Branch, gate: float, interval: Interval) -> Check:
    """Check that one branch's NMMSE is under a gate."""
    value = responses.nmmse(responses.errors[branch])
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
