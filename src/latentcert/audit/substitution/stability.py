"""How often the method, fitted afresh on other splits of the open entities, passes."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Sampled, Stage
from latentcert.audit.inference import codes, stream
from latentcert.audit.substitution.accuracy import check_accuracy, squared_error, squared_population
from latentcert.audit.substitution.agreement import check_agreement, distances
from latentcert.audit.substitution.fit import Fit
from latentcert.audit.substitution.folds import Fold, Split, training_rows
from latentcert.audit.substitution.kernel import DECADES, Kernel
from latentcert.audit.substitution.parts import on_bridge, take
from latentcert.checks.arrays import Array, Bundle, Floats

_TRIALS, _MOST_GROUPS = 20, 1000


def stability(cell: Cell, test: Split) -> float | None:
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
    parts = [cell.bundle("loaded", name) for name in (("train",) if cell.protocol["folds"] else ("train", "dev"))]
    names = [name for name in parts[0].arrays if name == "responses" or name.startswith("evidence/")]
    arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in names}
    return Bundle(arrays, {"entities": pl.concat(part.tables["entities"] for part in parts)}, parts[0].facts)


def _trial(cell: Cell, known: Bundle, sides: list[tuple[Array, Array]]) -> Stage:
    """`sides` has each fit's training rows, and a mask of those that it scores."""
    tested, folds = np.any([mask for _, mask in sides], axis=0), []
    for rows, mask in sides:
        fit, held = _refit(cell, take(known, rows)), on_bridge(cell, take(known, np.flatnonzero(mask)))
        thetas = [fit.compiled(branch, held) for branch in fit.branches]
        folds.append(Fold(fit, np.flatnonzero(mask[tested]), held, thetas))
    stage, split = Stage(), Split(known.tables["entities"].filter(tested), folds)
    check_agreement(stage, cell, distances(split), intervals=False)
    population = split.pooled(squared_population)
    for branch in split.branches:
        check_accuracy(stage, cell, branch, split.pooled(squared_error, branch), population, split.groups)
    return stage


def _refit(cell: Cell, train: Bundle) -> Fit:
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
    mean, deviation = values.mean(axis=0), values.std(axis=0)
    gain = np.where(deviation <= 1e-12 * np.abs(values).max(axis=0), 0, 1 / deviation)
    arrays |= {f"{name}/mean": mean, f"{name}/gain": gain}
    return (values - mean) * gain


def _scores(name: str, values: Floats, most: int, arrays: dict[str, Array]) -> Floats:
    """No figure depends on the axes' signs, so they are left as they come."""
    mean = values.mean(axis=0)
    _, singular, right = np.linalg.svd(values - mean, full_matrices=False)
    axes = right[singular**2 > 1e-14 * singular.max(initial=0) ** 2][:most].T
    arrays |= {f"{name}/mean": mean, f"{name}/axes": axes}
    return (values - mean) @ axes
