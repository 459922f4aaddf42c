"""The claim `within_category`: whether shuffling responses within categories does as well as the truth."""

import math

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.audit.inference import own_draws, sampled_p, stream
from latentcert.audit.substitution.folds import Split
from latentcert.checks.arrays import Floats, row_blocks


def within_category(stage: Stage, cell: Cell, split: Split) -> None:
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


def _factors(split: Split) -> tuple[Floats, Floats]:
    """Only the product of a decoded and a measured response depends on the pairing. These are its few-numbered sides.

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
