"""Fitting a substitution study: the response chart, and then each branch's compiler, once or fold by fold.

The chart gives each training entity a few coordinates that sum up its responses. A compiler predicts those coordinates
from what one sensor measured on one panel of queries.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.method import Parts
from latentcert.substitution.checks import Branch, group_numbers
from latentcert.substitution.settings import Regressors, SubstitutionCell, SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler

RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
"""The penalties among which `ridge = "auto"` chooses."""


def fit(cell: SubstitutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit the chart and the compilers. With folds, fit each fold, and also the chart of all entities for the user."""
    protocol = cell.protocol
    fits = [fit_fold(cell, each) for each in fold_parts(parts, protocol.folds)]
    if protocol.folds is None:
        return fits[0]
    chart, _ = ResponseChart.of(parts["train"].arrays["responses"], protocol.basis_rank, protocol.chart_rank)
    arrays = chart_arrays(chart)
    for number, fitted in enumerate(fits):
        arrays |= prefixed(f"fold/{number}", fitted.arrays)
    return Bundle(arrays, facts={"folds": [fitted.facts for fitted in fits]})


def fit_fold(cell: SubstitutionCell, parts: Parts) -> Bundle:
    """Fit the chart and every branch's compiler on `train`, and keep what a user's compilers predict for `dev`."""
    train, protocol = parts["train"], cell.protocol
    chart, coordinates = ResponseChart.of(train.arrays["responses"], protocol.basis_rank, protocol.chart_rank)
    groups = group_numbers(train.tables["entities"])
    arrays = chart_arrays(chart) | {"coordinates": coordinates}
    compilers = []
    for number, branch in enumerate(branches(train)):
        compiler, ridge = fit_compiler(evidence(train, protocol, branch), coordinates, groups, protocol.ridge)
        arrays |= prefixed(f"compiler/{number}", vars(compiler.standardiser) | {"weights": compiler.weights})
        own = isinstance(cell.live_model, Regressors) and cell.live_model.covers(branch[0])
        compilers.append({"modality": branch[0], "panel": branch[1], "ridge": ridge, "own": own})
        if own:
            arrays[f"own/{number}/dev"] = own_coordinates(cell, train, parts["dev"], branch, coordinates)
    return Bundle(arrays, facts={"compilers": compilers})


def fold_fits(fitted: Bundle) -> list[Bundle]:
    """Split a fitted bundle into one for each fold. A study without folds has one."""
    if "folds" not in fitted.facts:
        return [fitted]
    return [Bundle(fitted.under(f"fold/{number}"), facts=facts) for number, facts in enumerate(fitted.facts["folds"])]


def fold_parts(parts: Parts, folds: int | None) -> list[Parts]:
    """Each fold's parts: it is `test`, the next fold is `dev`, and the rest are `train`. No folds count as one."""
    if folds is None:
        return [parts]
    fold = parts["train"].tables["entities"]["fold"].to_numpy()

    def members(name: str, number: int) -> Array:
        """Which entities are in the named part when fold `number` is the test."""
        test, dev = fold == number, fold == (number + 1) % folds
        return {"train": ~test & ~dev, "dev": dev}.get(name, test)

    return [
        {name: select_entities(part, members(name, number)) for name, part in parts.items()} for number in range(folds)
    ]


def select_entities(part: Bundle, chosen: Array) -> Bundle:
    """A part with only the entities that a boolean mask chooses."""
    arrays = {name: array[chosen] for name, array in part.arrays.items()}
    return Bundle(arrays, {"entities": part.tables["entities"].filter(chosen)}, part.facts)


def branches(part: Bundle) -> list[Branch]:
    """Every pair of a modality and a panel, in the order in which their compilers are numbered."""
    return [(modality, panel) for modality in part.facts["modalities"] for panel in (0, 1)]


def evidence(part: Bundle, protocol: SubstitutionProtocol, branch: Branch) -> Floats:
    """What a branch sees of each entity: one sensor's features on one panel, side by side, as (entities, d)."""
    modality, panel = branch
    first = len((protocol.panels or [[]])[0])
    measured = part.arrays[f"evidence/{modality}"]
    if measured.shape[1] == 1:  # One embedding for each entity serves as both panels.
        return np.asarray(measured[:, 0])
    return (measured[:, first:] if panel else measured[:, :first]).reshape(len(measured), -1)


def own_coordinates(cell: SubstitutionCell, train: Bundle, held: Bundle, branch: Branch, coordinates: Floats) -> Floats:
    """Predict the chart coordinates of a held-out part with the user's regressor, fitted on `train` alone."""
    standardiser = Standardiser.of(features := evidence(train, cell.protocol, branch))
    new = standardiser(evidence(held, cell.protocol, branch))
    return cell.live_model.predict(branch[0], standardiser(features), coordinates, new, cell.seed)


@dataclass(frozen=True, eq=False)
class ResponseChart:
    """A low-rank model of entities' standardised responses to all queries, with a few coordinates an entity."""

    standardiser: Standardiser
    basis: Chart
    """The principal axes of single responses."""
    chart: Chart
    """The principal axes of whole profiles, which are every query's coefficients side by side."""

    @classmethod
    def of(cls, responses: Floats, basis_rank: int, chart_rank: int) -> tuple[Self, Floats]:
        """Fit the chart to training responses (entities, queries, features), and return it with their coordinates."""
        standardiser = Standardiser.of(responses)
        rows = standardiser(responses).reshape(-1, responses.shape[-1])
        basis = Chart.of(rows, basis_rank)
        profiles = basis(rows).reshape(len(responses), -1)
        chart = Chart.of(profiles, chart_rank) if profiles.size else Chart(np.zeros(0), np.zeros((0, 0)))
        return cls(standardiser, basis, chart), chart(profiles)

    def decode(self, coordinates: Floats, queries: int) -> Floats:
        """The standardised responses that coordinates stand for: (n, rank) → (n, queries, features)."""
        profiles = self.chart.decode(coordinates)
        return self.basis.decode(profiles.reshape(len(coordinates), queries, self.basis.axes.shape[1]))


def chart_arrays(chart: ResponseChart) -> dict[str, Array]:
    """A chart's arrays, under the names that they have in a fitted bundle."""
    pieces = {"standardiser": chart.standardiser, "basis": chart.basis, "chart": chart.chart}
    return {name: array for key, piece in pieces.items() for name, array in prefixed(key, vars(piece)).items()}


def stored_chart(fitted: Bundle) -> ResponseChart:
    """Read the response chart from one fold's fitted bundle."""
    return ResponseChart(
        Standardiser(**fitted.under("standardiser")), Chart(**fitted.under("basis")), Chart(**fitted.under("chart"))
    )


@dataclass(frozen=True, eq=False)
class Compiler:
    """Kernel ridge from a branch's evidence to chart coordinates, with K(x, x') = 1 + xᵀx'/d, in its primal form."""

    standardiser: Standardiser
    weights: Floats
    """(1 + d, rank)"""

    @classmethod
    def stored(cls, fitted: Bundle, number: int) -> Self:
        """Read the compiler of the branch with this number from one fold's fitted bundle."""
        arrays = fitted.under(f"compiler/{number}")
        return cls(Standardiser(arrays["mean"], arrays["gain"]), arrays["weights"])

    def __call__(self, evidence: Floats) -> Floats:
        """Predict chart coordinates from evidence: (entities, d) → (entities, rank)."""
        return _kernel_features(self.standardiser(evidence)) @ self.weights


def fit_compiler(features: Floats, coordinates: Floats, groups: Array, ridge: float | str) -> tuple[Compiler, float]:
    """Fit kernel ridge from features to coordinates, and return it with its penalty, which "auto" chooses."""
    standardiser = Standardiser.of(features)
    left, singular, right = np.linalg.svd(_kernel_features(standardiser(features)), full_matrices=False)
    if isinstance(ridge, str):
        ridge = min(
            RIDGES, key=lambda r: _left_out_error(left * singular / np.sqrt(singular**2 + r), coordinates, groups)
        )
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ coordinates))
    return Compiler(standardiser, weights), ridge


def _kernel_features(standardised: Floats) -> Floats:
    """The features [1, x/√d], whose inner products are the kernel 1 + xᵀx'/d."""
    return np.column_stack([np.ones(len(standardised)), standardised / np.sqrt(standardised.shape[1])])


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
        own, in_sample = root[members], residuals[members]
        across = own.swapaxes(1, 2)
        if size <= root.shape[1]:
            left_out = np.linalg.solve(np.eye(size) - own @ across, in_sample)
        else:  # The same inverse, by Woodbury, in the smaller dimension.
            left_out = in_sample + own @ np.linalg.solve(np.eye(root.shape[1]) - across @ own, across @ in_sample)
        total += float(np.square(left_out).sum())
    return total
