"""What a reader of substitution's headline alone would wrongly conclude, with the figures that show it."""

from collections.abc import Mapping

import numpy as np
import scipy.spatial

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.check import all_pass, beats
from latentcert.checks.findings import Findings
from latentcert.checks.reasons import borderline, worst
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.resampling import evenly_spaced, stream, unit_means
from latentcert.errors import listed
from latentcert.substitution.accuracy import Responses, accuracy_checks
from latentcert.substitution.agreement import agreement_checks
from latentcert.substitution.fitting import fit
from latentcert.substitution.held import Fold, Held, Pool
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell

_WEAK = 0.90
_FRESH_SPLITS, _MOST_GROUPS = 20, 1_000
_ABOUT_AS_NEAR, _TELLING = 1.2, 0.5
_LEAST_COMPARED, _MOST_COMPARED = 8, 500


def add_caveats(opened: OpenedSubstitution, held: Held, claims: Mapping[str, Claim], found: Findings) -> None:
    cell, test = opened.cell, held.responses("test")
    found.caveats |= borderline(claims)
    if claims["substitution"].verdict == Verdict.SUPPORTED:
        _add_stability(opened, held, found)
        _add_offset_only(cell, held, found)
        # Less than this cannot lift a branch out of `weak`.
        if (share := opened.parts["train"].facts.get("repeat_share", 0.0)) > 1 - _WEAK:
            found.caveats["lost_repeats"] = (
                f"The repeats differ from one another, and which of them an entity has lost accounts for {share:.0%} "
                "of the variation among entities, so the sensors may share only that. Use repeats that all have."
            )
    weakest = worst([made for made in found.checks["accuracy"] if made.name == "nmmse"])
    if weakest and (error := weakest.value or 0.0) > _WEAK:
        found.caveats["weak"] = (
            f'On one panel, "{weakest.scope["modality"]}" explains {max(1 - error, 0):.1%} of the variation among '
            "unseen entities, so it is little better than the population's response."
        )
    if test.entities["category"].count():
        _add_category_only(cell, held, test, claims["within_category"], found)
    _add_near_copies(held, found)


def _add_stability(opened: OpenedSubstitution, held: Held, found: Findings) -> None:
    """A user's compiler is fitted once, and with many groups the intervals say enough."""
    cell, groups = opened.cell, opened.parts["test_responses"].tables["entities"]["group"].n_unique()
    if held.folds[0].own_numbers or (pool := Pool.of(opened)).groups.max() >= _MOST_GROUPS:
        return
    if not cell.protocol.folds and 2 * groups > pool.groups.max() + 1:
        return
    passes = 0
    for trial in range(_FRESH_SPLITS):
        order = pool.shuffled(stream(cell.seed, "stability", trial))
        parts = (
            pool.dealt(order, k)
            if (k := cell.protocol.folds)
            else pool.parts(order[groups:], order[:0], order[:groups])
        )
        fresh = Held.of(cell, parts, fit(cell, parts, opened.scheduler), {})
        distances = fresh.distances()
        agree = distances is not None and all_pass(agreement_checks(cell, distances))
        passes += agree and all_pass(accuracy_checks(cell, fresh.responses("test")))
    found.metrics["stability"] = passes / _FRESH_SPLITS
    if 2 * passes < _FRESH_SPLITS:
        found.caveats["borderline"] = (
            f"The split was lucky: the same study passes on only {passes} of {_FRESH_SPLITS} fresh splits of the "
            "entities that were open."
        )


def _add_offset_only(cell: SubstitutionCell, held: Held, found: Findings) -> None:
    if held.folds[0].bridge.queries.sum() < 2:
        found.remarks["substitution"] += " With one query in the bridge, that may be a shared offset alone."
        return
    checks = accuracy_checks(cell, held.responses("test", without_offsets=True))
    errors = [made.value for made in checks if made.name == "nmmse" and made.value is not None]
    found.metrics["nmmse.without_offsets"] = max(errors, default=None)
    if not all_pass(checks):
        found.caveats["offset_only"] = (
            "With each entity's mean over the queries removed, some branch no longer beats the population, so the "
            "sensors may share only an offset, such as a clock or a drift between days of recording."
        )


def _category_errors(fold: Fold) -> dict[str, float]:
    """Each test entity's, for the mean training response of its category, or else the population's."""
    train, test = fold.parts["train"], fold.parts["test_responses"]
    known, errors = _flat(fold, train), {}
    entities, categories = test.tables["entities"], train.tables["entities"]["category"]
    means = {name: known[(categories == name).fill_null(False)].mean(axis=0) for name in set(categories) - {None}}
    for (name, category), measured in zip(entities.select("entity", "category").rows(), _flat(fold, test), strict=True):
        errors[name] = float(np.square(means.get(category, fold.bridge.centre) - measured).sum())
    return errors


def _flat(fold: Fold, part: Bundle, name: str = "responses") -> Floats:
    return fold.bridge.standardised(part.arrays[name]).reshape(-1, len(fold.bridge.centre))


def _add_category_only(cell: SubstitutionCell, held: Held, test: Responses, within: Claim, found: Findings) -> None:
    by_name = {name: error for fold in held.folds for name, error in _category_errors(fold).items()}
    errors = np.array([by_name[name] for name in test.entities["entity"]])
    found.metrics["nmmse.category_mean"] = test.nmmse(errors)
    if within.verdict == Verdict.SUPPORTED:
        return
    unshown = set()
    for (modality, _), points in test.decoded.items():
        advantages = unit_means(errors - test.errors(points), test.groups)
        if not beats("", advantages, cell.gates, cell.seed, origin="ours", control="", fails="").passed:
            unshown.add(modality)
    if unshown:
        found.caveats["category_only"] = (
            f"These test entities do not show that {listed(sorted(unshown))} can do better than the category's mean "
            "response, so the category may be all that is known."
        )


def _near_copies(fold: Fold) -> list[bool]:
    """For each test entity with a whole second repeat: is that about as near a training entity as its own first?"""
    test = fold.parts["test_responses"]
    if "repeated" not in test.arrays:
        return []
    again, own = _flat(fold, test, "repeated"), _flat(fold, test)
    rows = np.flatnonzero(np.isfinite(again).all(axis=1))
    rows = rows[evenly_spaced(len(rows), _MOST_COMPARED)]
    to_own = np.square(again[rows] - own[rows]).sum(axis=1)
    to_known = scipy.spatial.distance.cdist(again[rows], _flat(fold, fold.parts["train"]), "sqeuclidean")
    # Where noise is most of every distance, all entities are about as near as a repeat, and that shows no copy.
    return list((to_known.min(axis=1) <= _ABOUT_AS_NEAR * to_own) & (to_own < _TELLING * to_known.mean(axis=1)))


def _add_near_copies(held: Held, found: Findings) -> None:
    if len(near := [each for fold in held.folds for each in _near_copies(fold)]) < _LEAST_COMPARED:
        return
    share = found.metrics["near_copies"] = float(np.mean(near))
    if share > 0.5:
        found.caveats["near_copies"] = (
            f"{share:.0%} of the test entities are about as near a training entity as they are to their own repeat, so "
            "they may be no new objects. Give copies one group."
        )
