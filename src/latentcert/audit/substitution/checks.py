"""Substitution's claims, default gates and checks.

Each claim has a function of its name here, which adds its checks with `stage.check` and its metrics with
`stage.measure`. To audit a new check, add it there, and put its gate in `GATES`. A check of `agreement` or `accuracy`
belongs in `check_agreement` or `check_accuracy`, which the caveats call again on other data.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from latentcert.audit.cell import SHARED_GATES, Cell, Rule
from latentcert.audit.figures import Interval, Near, Stage
from latentcert.audit.findings import settle_table
from latentcert.audit.inference import Paired, codes, mean_interval, means_within, own_draws, ratio, sampled_p, stream
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ridge import squares
from latentcert.audit.substitution.fit import EVIDENCE, RESPONSES, Branch, Fold, Split
from latentcert.checks.arrays import Array, Floats, row_blocks

_KINDS = ("same", "wrong", "population")
RULES = {
    "development": Rule(DEVELOPMENT),
    "agreement": Rule(EVIDENCE),
    "accuracy": Rule(RESPONSES),
    "within_category": Rule(RESPONSES),
    "substitution": Rule(RESPONSES, parts=("agreement", "accuracy")),
}
GATES = SHARED_GATES | {"development_nmmse": 1.0, "test_nmmse": 1.0, "agreement_ratio": 1.0}
"""The default of each gate."""


def development(stage: Stage, cell: Cell, split: Split) -> None:
    """Adds the checks and metrics of `development`: each branch's NMMSE on dev is under its gate."""
    errors = _errors(cell, split, DEVELOPMENT)
    for branch, rows in zip(split.branches, errors, strict=True):
        stage.measure(f"nmmse.dev.{branch.name}", _nmmse(rows))
        stage.check("development", "nmmse", _nmmse(rows), "<", cell.gates["development_nmmse"], scope=branch.scope)
        if not branch.own and len(split.folds) == 1:
            stage.measure(f"ridge.{branch.name}", cell.bundle("fitted").facts["compilers"][branch.number]["ridge"])
    stage.measure("floor.dev", _nmmse(errors[0], "floor"))
    stage.measure("chart.rank", min(len(fold.fit.decoder) for fold in split.folds))
    if "repeated" in split.folds[0].held.arrays:
        missed = split.pooled(lambda fold: squares(fold.fit.departure(fold.held.arrays["repeated"]) - fold.measured()))
        whole = np.isfinite(missed)
        stage.measure("ceiling.dev", Near(missed[whole].sum() / split.pooled(squared_population)[whole].sum(), 1e-15))


def agreement(stage: Stage, cell: Cell, split: Split) -> pl.DataFrame | None:
    """Adds the checks and metrics of `agreement`, and returns the table of distances that they rest on."""
    table = distances(split)
    if table is not None:
        size = np.nan_to_num(table["population"].to_numpy()).max(initial=0)
        slack = {kind: 1e-11 * np.sqrt(table[kind].to_numpy().clip(0) * size) + 1e-13 * size for kind in _KINDS}
        stored, here = cell.bundle("scored", EVIDENCE).tables, cell.about("scored", EVIDENCE)
        table = settle_table("distances", stored, table, slack, here)
        _measure(stage, "distance", table)
        if len(pairs := pairs_of(split)) > 1:
            for a, b in pairs:
                _measure(stage, f"distance.{a}.{b}", table.filter(a=a, b=b))
    check_agreement(stage, cell, table, intervals=True)
    return table


def check_agreement(stage: Stage, cell: Cell, table: pl.DataFrame | None, intervals: bool) -> None:
    """Adds each pair's checks of `agreement`: its same distance is under the wrong and the population's."""
    if table is None:
        stage.untestable("agreement", "same_under_wrong")
        return
    for rows in table.partition_by("a", "b"):
        scope, same = {"pair": f"{rows['a'][0]}, {rows['b'][0]}"}, rows["same"].to_numpy().mean()
        for other in ("wrong", "population"):
            gate = Near(cell.gates["agreement_ratio"] * rows[other].to_numpy().mean(), 0)
            bounds = _interval(rows, other) if intervals else None
            stage.check("agreement", f"same_under_{other}", same, "<", gate, scope=scope, interval=bounds)


def accuracy(stage: Stage, cell: Cell, split: Split, distances: pl.DataFrame | None) -> None:
    """Adds the checks and metrics of `accuracy`, from each branch's errors on the test responses."""
    errors = _errors(cell, split, RESPONSES)
    terms = [(rows["error"].to_numpy(), rows["population"].to_numpy()) for rows in errors]
    intervals = [ratio(error, population, split.groups).interval() for error, population in terms]
    check_accuracy(stage, cell, split, terms, intervals)
    for branch, rows, bounds in zip(split.branches, errors, intervals, strict=True):
        stage.measure(f"nmmse.test.{branch.name}", _nmmse(rows))
        stage.measure_interval(f"nmmse.test.{branch.name}", bounds)
        if any(each.own for each in split.branches):
            fitted = split.pooled(_kernel_error, branch).sum() / rows["population"].to_numpy().sum()
            stage.measure(f"fitted.nmmse.test.{branch.name}", Near(fitted, 1e-15))
    stage.measure("floor.test", _nmmse(errors[0], "floor"))
    if distances is None:
        return
    same = distances["same"].to_numpy().reshape(-1, split.entities.height).mean(axis=0)
    error = np.mean([rows["error"].to_numpy() for rows in errors], axis=0)
    if len(same) > 1 and same.std() > 0 and error.std() > 0:
        doubt = 1e-12 * (same.max() / same.std() + error.max() / error.std())
        stage.measure("distance.error_correlation", Near(np.corrcoef(same, error)[0, 1], doubt))


def check_accuracy(
    stage: Stage,
    cell: Cell,
    split: Split,
    terms: Sequence[tuple[Floats, Floats]],
    intervals: Sequence[Interval | None] = (),
) -> None:
    """Adds every check of `accuracy`: each branch's NMMSE is under the gate, and it beats the population.

    `terms` has each branch's squared errors, entity by entity, beside the population's.
    """
    for branch, (error, population), bounds in itertools.zip_longest(split.branches, terms, intervals):
        nmmse, p = error.sum() / population.sum(), beats(cell, error, population, split.groups)
        stage.check("accuracy", "nmmse", nmmse, "<", cell.gates["test_nmmse"], scope=branch.scope, interval=bounds)
        stage.check("accuracy", "beats_population", p, "<=", cell.gates["alpha"], "ours", branch.scope)


def within_category(stage: Stage, cell: Cell, split: Split) -> None:
    """Adds the checks of `within_category`: the true pairing beats shuffles of responses within categories."""
    category = split.entities["category"].rank("dense").fill_null(0).to_numpy().astype(np.int64)
    sizes = np.bincount(category)
    groups = split.entities["group"].filter(sizes[category] > 1).n_unique()
    # Twenty factorial is past any 1 / alpha that matters, and keeps the product small.
    possible = math.prod(math.factorial(min(int(size), 20)) for size in np.sort(sizes)[-64:])
    if not category.any() or groups < cell.gates["min_units"] or possible * cell.gates["alpha"] <= 1:
        stage.untestable("within_category", "permutation", origin="ours")
        return
    order = np.argsort(category, kind="stable")
    category = np.unique(category[order], return_inverse=True)[1]
    points, targets = _factors(split)
    points, targets = points[:, order], targets[order]
    count, random = len(order), stream(0, "audit")
    changes = []
    for rows in row_blocks(own_draws(count), count * max(targets.shape[1], 1)):
        shuffles = np.argsort(category + random.random((rows.stop - rows.start, count)), axis=1)
        changes.append(np.tensordot(points, targets - targets[shuffles], axes=([1, 2], [1, 2])))
    for branch, change, own in zip(split.branches, np.concatenate(changes, axis=1), points, strict=True):
        size = np.linalg.norm(own) * np.linalg.norm(targets)
        fewest, hits, most = (int(np.sum(change <= cut * size)) for cut in (1e-15, 1e-12, 1e-9))
        p = sampled_p(fewest, hits, most, count)
        gate = cell.gates["alpha"]
        stage.check("within_category", "permutation", p, "<", gate, "ours", branch.scope)


def beats(cell: Cell, error: Floats, control: Floats, groups: Array) -> float | None:
    """The p-value with which errors are lower than a control's, with groups as units; None with too few."""
    return Paired.of(control, error, groups).p(cell.gates["min_units"])


def squared_error(fold: Fold, branch: Branch) -> Floats:
    """Each entity's ‖decoded − measured‖² on the bridge, for one branch."""
    return squares(fold.missed(branch))


def squared_population(fold: Fold) -> Floats:
    """Each entity's ‖G(0) − measured‖² on the bridge: the error of the population's response."""
    return squares(fold.measured())


def _floor(fold: Fold) -> Floats:
    """Each entity's squared error at its best possible coordinate, beside how far rounding could move it."""
    decoder, measured = fold.fit.decoder, fold.measured()
    # A coordinate that the bridge sees only through rounding may count toward the floor, or not.
    floor, lowest = (
        squares(np.linalg.lstsq(decoder.T, measured.T, cut)[0].T @ decoder - measured) for cut in (1e-7, 1e-15)
    )
    tilt = min(1.0, 1e-15 / np.linalg.svd(decoder, compute_uv=False).min(initial=1))
    slack = 2 * np.abs(floor - lowest).max(initial=0) + tilt * floor.max(initial=0)
    return np.column_stack([floor, np.full(len(floor), slack)])


def _errors(cell: Cell, split: Split, stage: str) -> list[pl.DataFrame]:
    """Recomputes a stage's table `errors`, and returns each branch's rows."""
    population, (floor, doubt) = split.pooled(squared_population), split.pooled(_floor).T
    mine = pl.concat(
        split.entities.with_columns(
            modality=pl.lit(branch.modality),
            panel=pl.lit(branch.panel),
            error=split.pooled(squared_error, branch),
            population=population,
            floor=floor,
        )
        for branch in split.branches
    )
    width = len(split.folds[0].fit.population)
    slack = dict.fromkeys(("error", "population", "floor"), 1e-12 * (population.max(initial=0) + width))
    slack["floor"] += doubt.max(initial=0)
    table = settle_table("errors", cell.bundle("scored", stage).tables, mine, slack, cell.about("scored", stage))
    return [table.filter(modality=branch.modality, panel=branch.panel) for branch in split.branches]


def _nmmse(rows: pl.DataFrame, column: str = "error") -> float:
    """The sum of a column of squared errors, over that of the population's."""
    return rows[column].to_numpy().sum() / rows["population"].to_numpy().sum()


def _kernel_error(fold: Fold, branch: Branch) -> Floats:
    """Each entity's squared error with kernel ridge, which is reported beside a user's own compiler."""
    return squares(fold.fit.compiled(branch, fold.held) @ fold.fit.decoder - fold.measured())


def pairs_of(split: Split) -> list[tuple[str, str]]:
    """The sorted pairs of different modalities."""
    return list(itertools.combinations(sorted({branch.modality for branch in split.branches}), 2))


def distances(split: Split) -> pl.DataFrame | None:
    """Recomputes the table `distances`; None where some fit's normaliser is 0."""
    if not all((fold.fit.arrays["coordinates"] @ fold.fit.decoder).any() for fold in split.folds):
        return None
    return pl.concat(
        split.entities.with_columns(
            a=pl.lit(a), b=pl.lit(b), **dict(zip(_KINDS, split.pooled(_between, a, b).T, strict=True))
        )
        for a, b in pairs_of(split)
    )


def _between(fold: Fold, a: str, b: str) -> Floats:
    """Each entity's same, wrong and population distance between two modalities' decoded responses."""
    # Decoding is linear, so lengths on the bridge are lengths of a few numbers for each entity.
    fit = fold.fit
    metric = fit.decoder @ np.linalg.qr(fit.decoder.T)[0]
    metric = metric / np.sqrt(squares(fit.arrays["coordinates"] @ metric).mean())
    points = {(branch.modality, branch.panel): fold.thetas[branch.number] @ metric for branch in fit.branches}
    crossings = [(points[a, panel], points[b, 1 - panel]) for panel in (0, 1)]
    same = [squares(x - y) for x, y in crossings]
    wrong = [_to_others(*sides) for x, y in crossings for sides in ((x, y), (y, x))]
    population = [squares(x) for sides in crossings for x in sides]
    return np.column_stack([np.mean(terms, axis=0) for terms in (same, wrong, population)])


def _to_others(points: Floats, others: Floats) -> Floats:
    """Each point's mean squared distance to the other entities' points, without a table of all pairs."""
    count, centre = len(others), others.mean(axis=0)
    to_all = count * squares(points - centre) + squares(others - centre).sum()
    return (to_all - squares(points - others)) / (count - 1) if count > 1 else np.full(count, np.nan)


def _interval(rows: pl.DataFrame, other: str) -> Interval | None:
    """The bootstrap interval of the same distance: that of Σ same / Σ control, times the control's mean."""
    control = rows[other].to_numpy()
    if not (bounds := ratio(rows["same"].to_numpy(), control, codes(rows["group"])).interval()):
        return None
    low, high = (bound.through(lambda share: share * control.mean()) for bound in bounds)
    return low, high


def _measure(stage: Stage, prefix: str, rows: pl.DataFrame) -> None:
    """Records the mean distances with their intervals, and how the same distance compares with the wrong one."""
    for kind in _KINDS:
        values = rows[kind].to_numpy()
        stage.measure(f"{prefix}.{kind}", values.mean())
        stage.measure_interval(f"{prefix}.{kind}", mean_interval(means_within(values, codes(rows["group"]))))
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    stage.measure(f"{prefix}.wins", float(np.mean(same < wrong)))
    stage.measure(f"{prefix}.median_ratio", float(np.median(wrong / same)))


def _factors(split: Split) -> tuple[Floats, Floats]:
    """Two thin factors of the product of decoded and measured responses, which alone depends on their pairing.

    They are (branches, entities, m) and (entities, m), in fold 0's units and from fold 0's population.
    """
    first, count = split.folds[0].fit, split.entities.height
    queries = len(first.population) // len(first.arrays["standardiser/mean"])
    measured, points, bases = np.empty((count, len(first.population))), [], []
    for fold in split.folds:
        fit, thetas = fold.fit, np.stack(fold.thetas)
        gain = fit.arrays["standardiser/gain"]
        deviation = np.where(gain > 0, 1 / gain, 0)
        scale = np.tile(deviation * first.arrays["standardiser/gain"], queries)
        basis, offset = fit.decoder * scale, np.zeros(len(scale))
        if fit is not first:
            centre = fit.population.reshape(1, queries, -1) * deviation + fit.arrays["standardiser/mean"]
            offset = first.departure(centre)[0]
            basis, thetas = np.vstack([basis, offset]), np.dstack([thetas, np.ones(thetas.shape[:2])])
        measured[fold.rows] = fold.measured() * scale + offset
        points.append(np.zeros((len(thetas), count, len(basis))))
        points[-1][:, fold.rows] = thetas
        bases.append(basis)
    return np.dstack(points), measured @ np.vstack(bases).T
