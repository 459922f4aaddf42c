"""Fitting the chart, and then each compiler from its own evidence alone."""

import numpy as np

from latentcert.numerics.charts import Standardiser
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.substitution.model import (
    Branch,
    Compiler,
    ResponseChart,
    chart_arrays,
    compiler_arrays,
    kernel_features,
)
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol
from latentcert.substitution.subject import Regressors
from latentcert.work.contract import Parts
from latentcert.work.tasks import Work

RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)


def branches(part: Bundle) -> list[Branch]:
    return [(modality, panel) for modality in part.facts["modalities"] for panel in (0, 1)]


def evidence(part: Bundle, protocol: SubstitutionProtocol, branch: Branch) -> Floats:
    """One panel's features, side by side: (entities, d)."""
    modality, panel = branch
    first = len((protocol.panels or [[]])[0])
    measured = part.arrays[f"evidence/{modality}"]
    return (measured[:, first:] if panel else measured[:, :first]).reshape(len(measured), -1)


def fit(cell: SubstitutionCell, parts: Parts, work: Work) -> Bundle:
    train, protocol = parts["train"], cell.protocol
    chart, coordinates = ResponseChart.of(train.arrays["responses"], protocol.basis_rank, protocol.chart_rank)
    groups = train.tables["entities"]["group"].rank("dense").to_numpy()
    arrays = chart_arrays(chart) | {"coordinates": coordinates}
    compilers = []
    for number, branch in enumerate(branches(train)):
        features = evidence(train, protocol, branch)
        compiler, ridge = fit_compiler(features, coordinates, groups, protocol.ridge)
        arrays |= compiler_arrays(number, compiler)
        own = isinstance(cell.subject, Regressors) and cell.subject.covers(branch[0])
        compilers.append({"modality": branch[0], "panel": branch[1], "ridge": ridge, "own": own})
        if own:
            arrays[f"own/{number}/dev"] = own_coordinates(cell, train, parts["dev"], branch, coordinates)
    return Bundle(arrays, facts={"compilers": compilers})


def own_coordinates(cell: SubstitutionCell, train: Bundle, held: Bundle, branch: Branch, coordinates: Floats) -> Floats:
    """What the user's regressor, fitted on `train` alone, makes of a part's evidence."""
    standardiser = Standardiser.of(features := evidence(train, cell.protocol, branch))
    new = standardiser(evidence(held, cell.protocol, branch))
    return cell.subject.predict(branch[0], standardiser(features), coordinates, new, cell.seed)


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
