"""What informs the reader of a substitution report and changes no verdict: caveats, pairs, and each query's worth."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.spatial

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.check import all_pass, any_fail, beats, by_value
from latentcert.checks.exhibits import Figure, Grid, Row, Table
from latentcert.checks.findings import Findings, measured
from latentcert.checks.reasons import worst
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.checks.resampling import evenly_spaced, stream, unit_means
from latentcert.errors import listed
from latentcert.method import Explanation, NotApplicable
from latentcert.stored.records import Diagnostic
from latentcert.substitution.checks import group_numbers
from latentcert.substitution.fitting import fit_compiler
from latentcert.substitution.heldout import Fold, HeldOut, Pool
from latentcert.substitution.settings import OpenedSubstitution

_WEAK = 0.90
"""A branch whose test NMMSE is over this is little better than the population's response."""
_FRESH_SPLITS, _MOST_GROUPS = 20, 1_000
_ABOUT_AS_NEAR, _CLEARLY_NEARER = 1.2, 0.5
_LEAST_COMPARED, _MOST_COMPARED = 8, 500
_MOST_QUERIES, _MOST_ENTITIES, _LEAST_ENTITIES = 100, 500, 3


def add_caveats(opened: OpenedSubstitution, held: HeldOut, claims: Mapping[str, Claim], found: Findings) -> None:
    """Add to the findings each caveat that applies to the headline, and the metrics that show it."""
    headline = claims["substitution"]
    if headline.verdict == Verdict.SUPPORTED:
        _add_stability(opened, held, headline.parts, found)
        _add_offset_only(held, found)
        _add_lost_repeats(opened.parts["train"], found)
    _add_weak(claims["accuracy"], found)
    if held.test.entities["category"].count():
        _add_category_only(held, claims["within_category"], found)
    _add_near_copies(held, found)


def _add_stability(opened: OpenedSubstitution, held: HeldOut, claims: Sequence[str], found: Findings) -> None:
    """Measure how often these claims' values pass on fresh splits of the open entities, and warn if under half do."""
    cell, pool = opened.cell, Pool.of(opened)
    open_groups, test_groups = pool.groups.max() + 1, held.test.entities["group"].n_unique()
    # A user's compiler is fitted only once, and with many groups the intervals say enough.
    if held.has_own_compilers or open_groups > _MOST_GROUPS:
        return
    if not cell.protocol.folds and 2 * test_groups > open_groups:
        return
    passes = 0
    for trial in range(_FRESH_SPLITS):
        order = pool.shuffled_groups(stream(cell.seed, "stability", trial))
        if cell.protocol.folds:
            parts = pool.fold_into(order, cell.protocol.folds)
        else:
            parts = pool.split(train=order[test_groups:], dev=order[:0], test=order[:test_groups])
        fresh = HeldOut.fit(cell, parts)
        passes += all(all_pass(by_value(fresh.checks(claim))) for claim in claims)
    found.metrics["stability"] = passes / _FRESH_SPLITS
    if 2 * passes < _FRESH_SPLITS:
        found.caveats["borderline"] = (
            f"The split was lucky: the same study passes on only {passes} of {_FRESH_SPLITS} fresh splits of the "
            "entities that were open."
        )


def _add_offset_only(held: HeldOut, found: Findings) -> None:
    """Warn if accuracy fails once each entity's mean over the queries is removed from its responses."""
    if held.folds[0].bridge.queries.sum() < 2:
        found.remarks["substitution"] += " With one query in the bridge, that may be a shared offset alone."
        return
    checks = held.accuracy_without_offsets
    errors = [made.value for made in checks if made.name == "nmmse" and made.value is not None]
    found.metrics["nmmse.without_offsets"] = max(errors, default=None)
    if not all_pass(by_value(checks)):
        found.caveats["offset_only"] = (
            "With each entity's mean over the queries removed, some branch no longer beats the population, so the "
            "sensors may share only an offset, such as a clock or a drift between days of recording."
        )


def _add_lost_repeats(train: Bundle, found: Findings) -> None:
    """Warn if much of the variation among entities comes from which repeats each of them has lost."""
    share = train.facts.get("repeat_share", 0.0)
    if share > 1 - _WEAK:  # Less than this cannot lift a branch out of `weak`.
        found.caveats["lost_repeats"] = (
            f"The repeats differ from one another, and which of them an entity has lost accounts for {share:.0%} "
            "of the variation among entities, so the sensors may share only that. Use repeats that all have."
        )


def _add_weak(accuracy: Claim, found: Findings) -> None:
    """Warn if some branch explains under a tenth of the variation among the test entities."""
    weakest = worst(by_value(made for made in accuracy.checks if made.name == "nmmse"))
    if weakest and (error := weakest.value or 0.0) > _WEAK:
        found.caveats["weak"] = (
            f'On one panel, "{weakest.scope["modality"]}" explains {max(1 - error, 0):.1%} of the variation among '
            "unseen entities, so it is little better than the population's response."
        )


def _add_category_only(held: HeldOut, within_category: Claim, found: Findings) -> None:
    """Score the category's mean response as a baseline, and warn of sensors that are not shown to beat it."""
    cell, test = held.cell, held.test
    by_name = {name: error for fold in held.folds for name, error in _category_errors(fold).items()}
    errors = np.array([by_name[name] for name in test.entities["entity"]])
    found.metrics["nmmse.category_mean"] = test.nmmse(errors)
    if within_category.verdict == Verdict.SUPPORTED:
        return
    no_better = set()
    for (modality, _), points in test.decoded.items():
        advantages = unit_means(errors - test.errors(points), group_numbers(test.entities))
        if not beats("", advantages, cell.gates, cell.seed, origin="ours", control="", fails="").passed:
            no_better.add(modality)
    if no_better:
        found.caveats["category_only"] = (
            f"These test entities do not show that {listed(sorted(no_better))} can do better than the category's mean "
            "response, so the category may be all that is known."
        )


def _category_errors(fold: Fold) -> dict[str, float]:
    """Each test entity's squared error if its category's mean training response is the prediction, by name.

    An entity whose category has no training entity gets the population's response.
    """
    train, test = fold.parts["train"], fold.parts["test_responses"]
    known, categories = _flat_responses(fold, train), train.tables["entities"]["category"]
    means = {name: known[(categories == name).fill_null(False)].mean(axis=0) for name in set(categories) - {None}}
    rows = test.tables["entities"].select("entity", "category").rows()
    return {
        name: float(np.square(means.get(category, fold.bridge.centre) - response).sum())
        for (name, category), response in zip(rows, _flat_responses(fold, test), strict=True)
    }


def _add_near_copies(held: HeldOut, found: Findings) -> None:
    """Measure the share of test entities that nearly copy a training entity, and warn if it is over half."""
    near = [is_copy for fold in held.folds for is_copy in _near_copies(fold)]
    if len(near) < _LEAST_COMPARED:
        return
    share = found.metrics["near_copies"] = float(np.mean(near))
    if share > 0.5:
        found.caveats["near_copies"] = (
            f"{share:.0%} of the test entities are about as near a training entity as they are to their own repeat, so "
            "they may be no new objects. Give copies one group."
        )


def _near_copies(fold: Fold) -> list[bool]:
    """For each test entity with a second repeat, whether that is about as near a training entity as its own first."""
    test = fold.parts["test_responses"]
    if "repeated" not in test.arrays:
        return []
    again, own = _flat_responses(fold, test, "repeated"), _flat_responses(fold, test)
    rows = np.flatnonzero(np.isfinite(again).all(axis=1))
    rows = rows[evenly_spaced(len(rows), _MOST_COMPARED)]
    to_own = np.square(again[rows] - own[rows]).sum(axis=1)
    to_known = scipy.spatial.distance.cdist(again[rows], _flat_responses(fold, fold.parts["train"]), "sqeuclidean")
    # Where noise is most of every distance, all entities are about as near as a repeat, and that shows no copy.
    return list((to_known.min(axis=1) <= _ABOUT_AS_NEAR * to_own) & (to_own < _CLEARLY_NEARER * to_known.mean(axis=1)))


def _flat_responses(fold: Fold, part: Bundle, name: str = "responses") -> Floats:
    """A part's standardised responses to the bridge, with one flat row for each entity."""
    return fold.bridge.standardised(part.arrays[name]).reshape(-1, len(fold.bridge.centre))


def add_pairs(modalities: Sequence[str], held: HeldOut, claims: Mapping[str, Claim], found: Findings) -> None:
    """Add a verdict for each pair of sensors to the findings: the headline's, on the checks that concern that pair."""
    headline = claims["substitution"]
    # Those of single sensors come first, in the table's list of failures too.
    deciding = [made for name in (*headline.requires, *reversed(headline.parts)) for made in claims[name].checks]
    rows: list[Row] = []
    for a, b in itertools.combinations(modalities, 2):
        checks = _of_pair(deciding, a, b)
        passes = all_pass(checks)
        verdict = Verdict.SUPPORTED if passes else Verdict.NOT_SUPPORTED if any_fail(checks) else Verdict.UNTESTABLE
        found.metrics[f"pair.{a}.{b}"] = float(passes)
        offset_only = passes and not all_pass(by_value(_of_pair(held.accuracy_without_offsets, a, b)))
        failing = ", ".join(dict.fromkeys(made.name for made in checks if not made.passed))
        rows.append([f"{a}, {b}", str(verdict), failing, "offset_only" if offset_only else ""])
    verdicts = "; ".join(f"{pair} is {verdict}" for pair, verdict, *_ in rows)
    found.notes.append(f"Of the pairs of sensors, {verdicts}.")
    caption = "No correction is made for the number of pairs, so confirm the one that you pick on new entities."
    columns = ["pair", "verdict", "checks that do not pass", "caveat"]
    found.exhibits.append(
        Table(name="pairs", title="Each pair of sensors", caption=caption, columns=columns, rows=rows)
    )


def _of_pair(checks: Sequence[Check], a: str, b: str) -> list[Check]:
    """The checks that concern two sensors: all but those whose scope names another modality or another pair."""
    pair = f"{a}, {b}"
    return [made for made in checks if made.scope.get("modality", a) in (a, b) and made.scope.get("pair", pair) == pair]


def query_worth(opened: OpenedSubstitution) -> Explanation:
    """The diagnostic `queries`: how much of the `dev` responses each sensor explains from each query alone."""
    modalities = list(opened.parts["train"].under("survey"))
    if not modalities:
        raise NotApplicable("It needs tables or arrays. Recordings outside the panels are not read for it.")
    names, folds = opened.parts["train"].facts["queries"], HeldOut.of(opened).folds
    worth: dict[str, list[float | None]] = {}
    for query in evenly_spaced(len(names), _MOST_QUERIES).tolist():
        sums = np.sum([_single_query_errors(fold, query, modalities) for fold in folds], axis=0)
        worth[names[query]] = [1 - error / population if population else None for error, population in sums.tolist()]
    metrics = measured(
        {f"{m}.{name}": share for name, row in worth.items() for m, share in zip(modalities, row, strict=True)}
    )
    if not metrics:
        raise NotApplicable("No query leaves another to be scored.")
    best = []
    for modality in modalities:
        shares = [(metrics[f"{modality}.{name}"], name) for name in worth if f"{modality}.{name}" in metrics]
        if shares:
            share, name = max(shares)
            best.append(f'"{name}" with {modality} ({max(share, 0):.0%})')
    grid = Grid(axis="share explained", rows=list(worth), columns=modalities, values=list(worth.values()))
    caption = (
        "The share of the dev responses to the other bridge queries that kernel ridge explains from one query alone. "
        "Panels that are chosen by it suit dev a little better than they will suit test."
    )
    summary = f"On dev, the queries that explain most are {', '.join(best)}."
    return Explanation(
        Diagnostic(status="done", summary=summary, metrics=metrics),
        [Figure(name="worth", title="What each query is worth", caption=caption, panels=[grid])],
    )


def _single_query_errors(fold: Fold, query: int, modalities: list[str]) -> Floats:
    """The summed `dev` errors of a compiler that sees one query alone, and of the population: (modalities, 2).

    The query itself is not scored, or a sensor would earn something by repeating it.
    """
    train, dev, sums = fold.parts["train"], fold.parts["dev"], np.zeros((len(modalities), 2))
    bridge = replace(fold.bridge, queries=fold.bridge.queries & (np.arange(len(fold.bridge.queries)) != query))
    if not bridge.queries.any():
        return sums
    known, held = (evenly_spaced(part.tables["entities"].height, _MOST_ENTITIES) for part in (train, dev))
    points, off_chart = bridge.locate(dev.arrays["responses"][held])
    groups = group_numbers(train.tables["entities"])
    for total, modality in zip(sums, modalities, strict=True):
        seen, new = (part.arrays[f"survey/{modality}"][rows, query] for part, rows in ((train, known), (dev, held)))
        fitting, scored = (np.isfinite(each).all(axis=1) for each in (seen, new))
        if fitting.sum() >= _LEAST_ENTITIES:
            targets, units = fold.fitted.arrays["coordinates"][known[fitting]], groups[known[fitting]]
            compiler, _ = fit_compiler(seen[fitting], targets, units, fold.cell.protocol.ridge)
            misses = (bridge.place(compiler(new[scored])) - points[scored], points[scored])
            total += [np.square(miss).sum() + off_chart[scored].sum() for miss in misses]
    return sums
