"""Refits the chart and the compilers, and compares them with the stored ones."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.axes import check_axes, check_standardiser
from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings
from latentcert.audit.inference import codes
from latentcert.audit.tables import close
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle

_DECADES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)


@dataclass(frozen=True)
class Branch:
    number: int
    modality: str
    panel: int
    queries: slice
    ridge: float
    own: bool

    @property
    def scope(self) -> dict[str, str]:
        return {"modality": self.modality, "panel": str(self.panel)}

    @property
    def name(self) -> str:
        return f"{self.modality}.{self.panel}"

    def evidence(self, part: Bundle) -> Floats:
        values = part.arrays[f"evidence/{self.modality}"][:, self.queries].astype(np.float64)
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class Fit:
    """The stored fit, once each of its steps has been compared with a refit."""

    arrays: dict[str, Array]
    branches: list[Branch]
    population: Floats
    """G(0) on the bridge, flat."""
    decoder: Floats
    """G(θ) − G(0) on the bridge is θ times this."""

    def standardised(self, responses: Array) -> Floats:
        values = (responses - self.arrays["standardiser/mean"]) * self.arrays["standardiser/gain"]
        return values.reshape(len(values), -1)

    def design(self, branch: Branch, part: Bundle) -> Floats:
        name = f"compiler/{branch.number}"
        return _design(branch.evidence(part), self.arrays[f"{name}/mean"], self.arrays[f"{name}/gain"])

    def compiled(self, branch: Branch, part: Bundle) -> Floats:
        return self.design(branch, part) @ self.arrays[f"compiler/{branch.number}/weights"]


def _design(evidence: Floats, mean: Floats, gain: Floats) -> Floats:
    return np.column_stack([np.ones(len(evidence)), (evidence - mean) * gain / np.sqrt(evidence.shape[1])])


def check_fit(cell: Cell) -> Fit:
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    arrays, protocol = fitted.arrays, cell.protocol
    responses = train.arrays["responses"].astype(np.float64)
    entities, queries, features = responses.shape
    with here.verifying("Response charts refitted from train: {}."):
        flat = responses.reshape(-1, features)
        check_standardiser("standardiser", flat, arrays, here)
        flat = (flat - arrays["standardiser/mean"]) * arrays["standardiser/gain"]
        profiles = check_axes("basis", flat, protocol["basis_rank"], arrays, here).reshape(entities, -1)
        theta = check_axes("chart", profiles, protocol["chart_rank"], arrays, here)
        same = close(arrays["coordinates"], theta, 1e-10 * np.abs(profiles).max(initial=0))
        here.require(same, "the array coordinates is not the chart's scores of the training entities")

    panels = protocol["panels"]
    bridge = [n for n, query in enumerate(train.facts["queries"]) if query not in panels[0] + panels[1]]
    cell.findings.about("frozen.json").require(not set(panels[0]) & set(panels[1]), "the panels share a query")

    def on_bridge(profile: Floats) -> Floats:
        return profile.reshape(queries, -1)[bridge] @ arrays["basis/axes"].T

    population = (on_bridge(arrays["chart/mean"]) + arrays["basis/mean"]).ravel()
    decoder = np.array([on_bridge(axis).ravel() for axis in arrays["chart/axes"].T]).reshape(-1, len(population))
    fit = Fit(arrays, [], population, decoder)
    halves = (slice(0, len(panels[0])), slice(len(panels[0]), None))
    due = [(modality, panel) for modality in sorted(train.facts["modalities"]) for panel in (0, 1)]
    own = cell.identity["inputs"].get("compilers") or {}
    for number, (entry, (modality, panel)) in enumerate(zip(fitted.facts["compilers"], due, strict=True)):
        branch = Branch(number, modality, panel, halves[panel], entry["ridge"], modality in own)
        about = here.about(f"compiler {number}")
        with here.verifying("Compilers refitted from train, with their choice of penalty: {}."):
            about.equal("the branch", (entry["modality"], entry["panel"], entry["own"]), (modality, panel, branch.own))
            check_standardiser(f"compiler/{number}", branch.evidence(train), arrays, here)
            _check_compiler(cell, fit, branch, theta, about)
        fit.branches.append(branch)
    return fit


def _check_compiler(cell: Cell, fit: Fit, branch: Branch, theta: Floats, here: Findings) -> None:
    train = cell.bundle("loaded", "train")
    # Kernel ridge with this kernel is plain ridge on the design, with the constant penalised too.
    left, singular, right = np.linalg.svd(fit.design(branch, train), full_matrices=False)
    if cell.protocol["ridge"] != "auto":
        here.equal("the penalty", branch.ridge, cell.protocol["ridge"])
    else:
        groups = codes(train.tables["entities"]["group"])
        errors = np.array([_left_out_error(left, singular, theta, groups, ridge) for ridge in _DECADES])
        best = [ridge for ridge, error in zip(_DECADES, errors, strict=True) if error <= errors.min() * (1 + 1e-6)]
        here.require(branch.ridge in best, f"has the penalty {branch.ridge}, but leaving groups out gives {best}")
    weights = right.T @ ((singular / (singular**2 + branch.ridge))[:, None] * (left.T @ theta))
    conditioning = singular[0] ** 2 / (singular[-1] ** 2 + branch.ridge)
    slack = (1e-9 + 1e-14 * conditioning) * max(np.abs(weights).max(initial=0), np.abs(theta).max(initial=0))
    here.require(close(fit.arrays[f"compiler/{branch.number}/weights"], weights, slack), "is not the refit")


def _left_out_error(left: Floats, singular: Floats, theta: Floats, groups: Array, ridge: float) -> float:
    """Each group's residual, had it been left out, from the one fit on all."""
    root = left * np.sqrt(singular**2 / (singular**2 + ridge))
    residual = theta - root @ (root.T @ theta)
    total = 0.0
    for rows in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        own, missed = root[rows], residual[rows]
        if len(rows) <= own.shape[1]:
            missed[:] = np.linalg.solve(np.eye(len(rows)) - own @ own.T, missed)
        else:
            missed += own @ np.linalg.solve(np.eye(own.shape[1]) - own.T @ own, own.T @ missed)
        total += np.sum(missed**2)
    return total
