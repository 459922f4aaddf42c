"""Takes a substitution cell through its stages, and recomputes its caveats. The checks are in `checks`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.audit.cell import Cell, Decided, Method, decide
from latentcert.audit.figures import Claimed, Near, Sampled, Stage, agrees
from latentcert.audit.forest import spread_evenly
from latentcert.audit.inference import codes, stream
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ridge import squares
from latentcert.audit.substitution.checks import (
    GATES,
    RULES,
    accuracy,
    agreement,
    beats,
    check_accuracy,
    check_agreement,
    development,
    distances,
    pairs_of,
    squared_error,
    squared_population,
    within_category,
)
from latentcert.audit.substitution.fit import (
    DECADES,
    EVIDENCE,
    RESPONSES,
    Branch,
    Fit,
    Fold,
    Kernel,
    Split,
    bridge,
    check_fits,
    check_parts,
    on_bridge,
    select_entities,
    stored_split,
    training_rows,
)
from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.records import Verdict

_TRIALS, _MOST_GROUPS = 20, 1000


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a substitution cell, and yields each stage with its name."""
    stages: dict[str, Stage] = {}

    def begin(name: str) -> Stage:
        """Starts the stage `name`, with what its stored evidence claims."""
        facts = cell.bundle("scored", name).facts
        return stages.setdefault(name, Stage(claimed=Claimed.of(facts)))

    check_parts(cell)
    fits, dev = check_fits(cell), on_bridge(cell, cell.bundle("loaded", "dev"))
    development(begin(DEVELOPMENT), cell, stored_split(cell, fits, "dev", dev, cell.bundle("fitted")))
    yield DEVELOPMENT, stages[DEVELOPMENT]
    if EVIDENCE not in cell.parts:
        return

    part = cell.bundle("loaded", EVIDENCE)
    part = replace(part, arrays=part.arrays | cell.bundle("loaded", RESPONSES).arrays)
    test = stored_split(cell, fits, "test", part, cell.bundle("scored", EVIDENCE))
    distances = agreement(begin(EVIDENCE), cell, test)
    yield EVIDENCE, stages[EVIDENCE]

    last = begin(RESPONSES)
    accuracy(last, cell, test, distances)
    within_category(last, cell, test)
    claims = decide(RULES, {claim: each.outcomes(claim) for each in stages.values() for claim in each.checks}, stages)
    caveats(last, cell, test, claims)
    _judge_pairs(last, test, claims)
    yield RESPONSES, stages[RESPONSES]


def _judge_pairs(stage: Stage, test: Split, claims: Mapping[str, Decided]) -> None:
    """Records whether each pair of modalities passes its own checks, where there are three or more."""
    pairs = pairs_of(test)
    checks = [check for claim in ("development", "agreement", "accuracy") for check in claims[claim].checks]
    for a, b in pairs if len(pairs) > 1 else ():
        # The stand-in of `agreement` has no scope, and counts for every pair.
        own = [c for c in checks if c.scope.get("modality", a) in (a, b) and c.scope.get("pair") in (None, f"{a}, {b}")]
        stage.measure(f"pair.{a}.{b}", float(all(check.passed for check in own)))


def caveats(stage: Stage, cell: Cell, split: Split, claims: Mapping[str, Decided]) -> None:
    """Adds substitution's own caveats to the last stage, with the metrics behind them."""
    supported = claims["substitution"].verdict == Verdict.SUPPORTED
    if supported:
        stage.measure("stability", stability(cell, split))
    stage.measure("near_copies", _near_copies(cell, split))

    def figure(name: str) -> float:
        """A metric, with its stored last digits where they agree; NaN if it is absent."""
        mine, stored = stage.metrics.get(name, np.nan), stage.claimed.metrics.get(name, np.nan)
        return stored if agrees(stored, mine) else mine

    share = cell.bundle("loaded", "train").facts.get("repeat_share")
    if share is not None:
        cell.findings.on_trust("The fact repeat_share, which decides lost_repeats: the single repeats are not stored.")
    categories = split.entities["category"].is_not_null().any()
    due = {
        "borderline": figure("stability") < 0.5,
        "weak": any(figure(f"nmmse.test.{branch.name}") > 0.9 for branch in split.branches),
        "category_only": categories
        and not _beats_categories(stage, cell, split)
        and claims["within_category"].verdict != Verdict.SUPPORTED,
        "offset_only": supported and len(bridge(cell)) > 1 and not _passes_without_offsets(stage, cell, split),
        "near_copies": figure("near_copies") > 0.5,
        "lost_repeats": supported and share is not None and share > 0.1,
    }
    stage.caveats |= {code for code, holds in due.items() if holds}


def stability(cell: Cell, test: Split) -> float | None:
    """The share of 20 fresh splits of the open entities on which a refit passes; None where it is not measured."""
    count, known = cell.protocol["folds"], _open_entities(cell)
    groups = codes(known.tables["entities"]["group"])
    total, tested = int(groups.max()) + 1, test.entities["group"].n_unique()
    if any(branch.own for branch in test.branches) or total > _MOST_GROUPS or (not count and 2 * tested > total):
        return None
    outcomes = []
    for trial in range(_TRIALS):
        place = np.argsort(stream(cell.seed, "stability", trial).permutation(total))[groups]
        if count:
            sides = [(rows, place % count == k) for k, rows in enumerate(training_rows(place % count, count))]
        else:
            sides = [(np.flatnonzero(place >= tested), place < tested)]
        checks = [check for each in _trial(cell, known, sides).checks.values() for check in each]
        passed, doubtful = np.array([(bool(check.as_check().passed), check.at_its_gate) for check in checks]).T
        outcomes.append((passed.all(), (passed & ~doubtful).all(), (passed | doubtful).all()))
    cell.findings.verified("Fresh splits refitted for stability: {}.", _TRIALS)
    return Sampled(*np.mean(outcomes, axis=0))


def _open_entities(cell: Cell) -> Bundle:
    """The entities of `train` and `dev` as one part, each taken once."""
    parts = [cell.bundle("loaded", name) for name in (("train",) if cell.protocol["folds"] else ("train", "dev"))]
    names = [name for name in parts[0].arrays if name == "responses" or name.startswith("evidence/")]
    arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in names}
    return Bundle(arrays, {"entities": pl.concat(part.tables["entities"] for part in parts)}, parts[0].facts)


def _trial(cell: Cell, known: Bundle, sides: list[tuple[Array, Array]]) -> Stage:
    """Refits and checks one fresh split. `sides` has each fit's training rows, and a mask of those that it scores."""
    tested, folds = np.any([mask for _, mask in sides], axis=0), []
    for rows, mask in sides:
        fit, held = (
            _refit(cell, select_entities(known, rows)),
            on_bridge(cell, select_entities(known, np.flatnonzero(mask))),
        )
        thetas = [fit.compiled(branch, held) for branch in fit.branches]
        folds.append(Fold(fit, np.flatnonzero(mask[tested]), held, thetas))
    stage, split = Stage(), Split(known.tables["entities"].filter(tested), folds)
    check_agreement(stage, cell, distances(split), intervals=False)
    population = split.pooled(squared_population)
    check_accuracy(stage, cell, split, [(split.pooled(squared_error, branch), population) for branch in split.branches])
    return stage


def _refit(cell: Cell, train: Bundle) -> Fit:
    """Fits a chart and its compilers afresh on these training entities."""
    arrays: dict[str, Array] = {}
    responses, protocol = train.arrays["responses"].astype(np.float64), cell.protocol
    flat = _standardise("standardiser", responses.reshape(-1, responses.shape[2]), arrays)
    profiles = _scores("basis", flat, protocol["basis_rank"], arrays).reshape(len(responses), -1)
    theta = arrays["coordinates"] = _scores("chart", profiles, protocol["chart_rank"], arrays)
    fit, groups = Fit.of(cell, train, arrays), codes(train.tables["entities"]["group"])
    for branch in fit.branches:
        _standardise(f"compiler/{branch.number}", branch.evidence(train), arrays)
        kernel, ridge = Kernel(fit.design(branch, train), theta), protocol["ridge"]
        if ridge == "auto":
            ridge = DECADES[np.argmin(kernel.left_out_errors(groups))]
        arrays[f"compiler/{branch.number}/weights"] = kernel.weights(ridge)
    return fit


def _standardise(name: str, values: Floats, arrays: dict[str, Array]) -> Floats:
    """Returns the columns standardised, and puts their mean and gain in `arrays` under `name`."""
    mean, deviation = values.mean(axis=0), values.std(axis=0)
    gain = np.where(deviation <= 1e-12 * np.abs(values).max(axis=0), 0, 1 / deviation)
    arrays |= {f"{name}/mean": mean, f"{name}/gain": gain}
    return (values - mean) * gain


def _scores(name: str, values: Floats, most: int, arrays: dict[str, Array]) -> Floats:
    """The values' scores on their leading principal axes, which go in `arrays` under `name`."""
    mean = values.mean(axis=0)
    _, singular, right = np.linalg.svd(values - mean, full_matrices=False)
    axes = right[singular**2 > 1e-14 * singular.max(initial=0) ** 2][:most].T
    arrays |= {f"{name}/mean": mean, f"{name}/axes": axes}
    return (values - mean) @ axes


def _trained(fold: Fold, cell: Cell) -> Floats:
    """The training entities' responses on the bridge, less the population's."""
    return fold.fit.departure(fold.fit.train.arrays["responses"][:, bridge(cell)])


def _category_error(fold: Fold, cell: Cell) -> Floats:
    """Each held entity's squared error when its category's mean training response is the prediction."""
    trained, missed = _trained(fold, cell), fold.measured()
    known, held = (part.tables["entities"]["category"].cast(pl.String) for part in (fold.fit.train, fold.held))
    for name in set(known.drop_nulls()) & set(held):
        missed[held.eq_missing(name).to_numpy()] -= trained[known.eq_missing(name).to_numpy()].mean(axis=0)
    return squares(missed)


def _beats_categories(stage: Stage, cell: Cell, split: Split) -> bool:
    """Whether every branch beats the category's mean response. Also records that mean's NMMSE."""
    control = split.pooled(_category_error, cell)
    stage.measure("nmmse.category_mean", Near(control.sum() / split.pooled(squared_population).sum(), 1e-15))
    trial = Stage(claimed=Claimed.outcome("accuracy", "category_only" not in stage.claimed.caveats))
    for branch in split.branches:
        p = beats(cell, split.pooled(squared_error, branch), control, split.groups)
        trial.check("accuracy", "beats_category", p, "<=", cell.gates["alpha"])
    return trial.passes("accuracy")


def _without_offsets(fold: Fold, branch: Branch | None) -> Floats:
    """Each entity's squared error, of a branch or else the population, less each feature's mean on the bridge."""
    missed = fold.missed(branch) if branch else fold.measured()
    by_query = missed.reshape(fold.held.arrays["responses"].shape)
    return np.sum((by_query - by_query.mean(axis=1, keepdims=True)) ** 2, axis=(1, 2))


def _passes_without_offsets(stage: Stage, cell: Cell, split: Split) -> bool:
    """Whether the checks of `accuracy` pass without offsets. Also records the worst NMMSE."""
    trial = Stage(claimed=Claimed.outcome("accuracy", "offset_only" not in stage.claimed.caveats))
    population = split.pooled(_without_offsets, None)
    errors = [split.pooled(_without_offsets, branch) for branch in split.branches]
    check_accuracy(trial, cell, split, [(error, population) for error in errors])
    stage.measure("nmmse.without_offsets", Near(max(error.sum() for error in errors) / population.sum(), 1e-15))
    return trial.passes("accuracy")


def _near_copies(cell: Cell, split: Split) -> float | None:
    """The share of test entities whose other repeat is about as near to a training entity as to themselves."""
    if "repeated" not in split.folds[0].held.arrays:
        return None
    found = []
    for fold in split.folds:
        again = fold.fit.departure(fold.held.arrays["repeated"])
        whole = np.flatnonzero(np.isfinite(again).all(axis=1))
        rows = whole[spread_evenly(len(whole), 500)]
        own, others = squares((again - fold.measured())[rows]), cdist(again[rows], _trained(fold, cell), "sqeuclidean")
        least, mean = others.min(axis=1), others.mean(axis=1)
        # On exact data both distances may be rounding alone.
        found.append([(least <= 1.2 * own + side * 1e-12 * mean) & (own < mean / 2) for side in (-1, 0, 1)])
    low, copies, high = np.hstack(found)
    return Near(copies.mean(), high.mean() - low.mean()) if len(copies) >= 8 else None


SUBSTITUTION = Method(
    rules=RULES,
    sealed=(EVIDENCE, RESPONSES),
    gates=GATES,
    stages=_stages,
)
