"""Fitting the chart, and then each compiler from its own evidence alone, once or fold by fold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.spectrum import Standardiser
from latentcert.method import Parts
from latentcert.substitution.response_chart import ResponseChart, chart_arrays
from latentcert.substitution.settings import Regressors, SubstitutionCell, SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler

RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)

Branch = tuple[str, int]
"""A modality, and the index of a panel."""


@dataclass(frozen=True, eq=False)
class Compiler:
    """Kernel ridge with K(x, x') = 1 + xᵀx'/d, held in its primal form."""

    standardiser: Standardiser
    weights: Floats
    """(1 + d, rank)"""

    def __call__(self, evidence: Floats) -> Floats:
        return kernel_features(self.standardiser(evidence)) @ self.weights


def kernel_features(standardised: Floats) -> Floats:
    return np.column_stack([np.ones(len(standardised)), standardised / np.sqrt(standardised.shape[1])])


def compiler_arrays(number: int, compiler: Compiler) -> dict[str, Array]:
    return prefixed(f"compiler/{number}", vars(compiler.standardiser) | {"weights": compiler.weights})


def stored_compiler(fitted: Bundle, number: int) -> Compiler:
    arrays = fitted.under(f"compiler/{number}")
    return Compiler(Standardiser(arrays["mean"], arrays["gain"]), arrays["weights"])


def fit_compiler(features: Floats, coordinates: Floats, groups: Array, ridge: float | str) -> tuple[Compiler, float]:
    standardiser = Standardiser.of(features)
    left, singular, right = np.linalg.svd(kernel_features(standardiser(features)), full_matrices=False)
    if isinstance(ridge, str):
        ridge = min(
            RIDGES, key=lambda r: _left_out_error(left * singular / np.sqrt(singular**2 + r), coordinates, groups)
        )
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ coordinates))
    return Compiler(standardiser, weights), ridge


def _left_out_error(root: Floats, coordinates: Floats, groups: Array) -> float:
    """The squared chart error with each group left out in turn, for the hat matrix H = root · rootᵀ.

    A group's left-out residuals are (I − H_gg)⁻¹ times its fitted residuals, so nothing is refitted.
    """
    residuals = coordinates - root @ (root.T @ coordinates)
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    total = 0.0
    for size in np.unique(sizes):
        members = order[starts[sizes == size, None] + np.arange(size)]
        own, missed = root[members], residuals[members]
        across = own.swapaxes(1, 2)
        if size <= root.shape[1]:
            left_out = np.linalg.solve(np.eye(size) - own @ across, missed)
        else:  # The same inverse, by Woodbury, in the smaller dimension.
            left_out = missed + own @ np.linalg.solve(np.eye(root.shape[1]) - across @ own, across @ missed)
        total += float(np.square(left_out).sum())
    return total


def some_entities(part: Bundle, chosen: Array) -> Bundle:
    arrays = {name: array[chosen] for name, array in part.arrays.items()}
    return Bundle(arrays, {"entities": part.tables["entities"].filter(chosen)}, part.facts)


def fold_parts(parts: Parts, folds: int | None) -> list[Parts]:
    """Each fold is `test` once, with the next as `dev` and the others as `train`. Without folds, there is one."""
    if folds is None:
        return [parts]
    fold = parts["train"].tables["entities"]["fold"].to_numpy()

    def role(name: str, number: int) -> Array:
        test, dev = fold == number, fold == (number + 1) % folds
        return {"train": ~test & ~dev, "dev": dev}.get(name, test)

    return [{name: some_entities(part, role(name, number)) for name, part in parts.items()} for number in range(folds)]


def prefix(number: int, folds: int | None) -> str:
    """Of the names of a fold's arrays."""
    return "" if folds is None else f"fold/{number}/"


def joined_fits(fits: Sequence[Bundle], folds: int | None) -> Bundle:
    arrays = {prefix(k, folds) + name: array for k, fit in enumerate(fits) for name, array in fit.arrays.items()}
    return Bundle(arrays, facts=fits[0].facts if folds is None else {"folds": [fit.facts for fit in fits]})


def fold_fits(fitted: Bundle) -> list[Bundle]:
    if "folds" not in fitted.facts:
        return [fitted]
    return [Bundle(fitted.under(f"fold/{number}"), facts=facts) for number, facts in enumerate(fitted.facts["folds"])]


def side_by_side(points: Sequence[Array]) -> Array:
    """Folds' rows end to end. A chart of lower rank gets zeros, which change no distance."""
    width = max(each.shape[1] for each in points)
    return np.vstack([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in points])


def branches(part: Bundle) -> list[Branch]:
    return [(modality, panel) for modality in part.facts["modalities"] for panel in (0, 1)]


def evidence(part: Bundle, protocol: SubstitutionProtocol, branch: Branch) -> Floats:
    """One panel's features, side by side: (entities, d)."""
    modality, panel = branch
    first = len((protocol.panels or [[]])[0])
    measured = part.arrays[f"evidence/{modality}"]
    if measured.shape[1] == 1:  # One embedding for each entity serves as both panels.
        return np.asarray(measured[:, 0])
    return (measured[:, first:] if panel else measured[:, :first]).reshape(len(measured), -1)


def fit(cell: SubstitutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    folds = cell.protocol.folds
    return joined_fits([fit_fold(cell, each) for each in fold_parts(parts, folds)], folds)


def fit_fold(cell: SubstitutionCell, parts: Parts) -> Bundle:
    train, protocol = parts["train"], cell.protocol
    chart, coordinates = ResponseChart.of(train.arrays["responses"], protocol.basis_rank, protocol.chart_rank)
    groups = train.tables["entities"]["group"].rank("dense").to_numpy()
    arrays = chart_arrays(chart) | {"coordinates": coordinates}
    compilers = []
    for number, branch in enumerate(branches(train)):
        features = evidence(train, protocol, branch)
        compiler, ridge = fit_compiler(features, coordinates, groups, protocol.ridge)
        arrays |= compiler_arrays(number, compiler)
        own = isinstance(cell.live_model, Regressors) and cell.live_model.covers(branch[0])
        compilers.append({"modality": branch[0], "panel": branch[1], "ridge": ridge, "own": own})
        if own:
            arrays[f"own/{number}/dev"] = own_coordinates(cell, train, parts["dev"], branch, coordinates)
    return Bundle(arrays, facts={"compilers": compilers})


def own_coordinates(cell: SubstitutionCell, train: Bundle, held: Bundle, branch: Branch, coordinates: Floats) -> Floats:
    """What the user's regressor, fitted on `train` alone, makes of a part's evidence."""
    standardiser = Standardiser.of(features := evidence(train, cell.protocol, branch))
    new = standardiser(evidence(held, cell.protocol, branch))
    return cell.live_model.predict(branch[0], standardiser(features), coordinates, new, cell.seed)
