"""Refits the chart and the compilers, and compares them with the stored ones."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.axes import check_axes, check_standardiser
from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings
from latentcert.audit.inference import codes
from latentcert.audit.substitution.kernel import DECADES, Kernel, design
from latentcert.audit.substitution.parts import bridge
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Bundle, Floats


@dataclass(frozen=True)
class Branch:
    number: int
    modality: str
    panel: int
    queries: slice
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


def _branches(cell: Cell, train: Bundle) -> list[Branch]:
    first, own = len(cell.protocol["panels"][0]), cell.identity["inputs"].get("compilers") or {}
    found: list[Branch] = []
    for modality in sorted(train.facts["modalities"]):
        embedding = train.arrays[f"evidence/{modality}"].shape[1] == 1
        for panel, queries in enumerate((slice(0, first), slice(first, None))):
            found.append(Branch(len(found), modality, panel, slice(None) if embedding else queries, modality in own))
    return found


@dataclass(frozen=True)
class Fit:
    train: Bundle
    arrays: dict[str, Array]
    """As in the fitted bundle."""
    branches: list[Branch]
    population: Floats
    """G(0) on the bridge, flat."""
    decoder: Floats
    """G(θ) − G(0) on the bridge is θ times this."""

    @classmethod
    def of(cls, cell: Cell, train: Bundle, arrays: dict[str, Array]) -> "Fit":
        queries, places = len(train.facts["queries"]), bridge(cell)

        def decoded(profile: Floats) -> Floats:
            return profile.reshape(queries, -1)[places] @ arrays["basis/axes"].T

        population = (decoded(arrays["chart/mean"]) + arrays["basis/mean"]).ravel()
        decoder = np.array([decoded(axis).ravel() for axis in arrays["chart/axes"].T]).reshape(-1, len(population))
        return cls(train, arrays, _branches(cell, train), population, decoder)

    def departure(self, responses: Array) -> Floats:
        """Of responses on the bridge from the population's, standardised and flat."""
        values = (responses - self.arrays["standardiser/mean"]) * self.arrays["standardiser/gain"]
        return values.reshape(len(values), len(self.population)) - self.population

    def design(self, branch: Branch, part: Bundle) -> Floats:
        name = f"compiler/{branch.number}"
        return design(branch.evidence(part), self.arrays[f"{name}/mean"], self.arrays[f"{name}/gain"])

    def compiled(self, branch: Branch, part: Bundle) -> Floats:
        return self.design(branch, part) @ self.arrays[f"compiler/{branch.number}/weights"]


def check_chart(cell: Cell, train: Bundle, arrays: dict[str, Array], here: Findings) -> Floats:
    """Compares the stored standardiser, basis and chart with a refit, and returns the entities' coordinates."""
    responses = train.arrays["responses"].astype(np.float64)
    with here.verifying("Response charts refitted from train: {}."):
        flat = responses.reshape(-1, responses.shape[2])
        check_standardiser("standardiser", flat, arrays, here)
        flat = (flat - arrays["standardiser/mean"]) * arrays["standardiser/gain"]
        profiles = check_axes("basis", flat, cell.protocol["basis_rank"], arrays, here).reshape(len(responses), -1)
        theta = check_axes("chart", profiles, cell.protocol["chart_rank"], arrays, here)
        same = close(arrays.get("coordinates", theta), theta, 1e-10 * np.abs(profiles).max(initial=0))
        here.require(same, "the array coordinates is not the chart's scores of the training entities")
    return theta


def check_fit(cell: Cell, train: Bundle, fitted: Bundle, here: Findings) -> Fit:
    """The stored fit, once each of its steps has been compared with a refit."""
    arrays = fitted.arrays
    here.require("coordinates" in arrays, "lacks the array coordinates")
    theta = check_chart(cell, train, arrays, here)
    fit = Fit.of(cell, train, arrays)
    for entry, branch in zip(fitted.facts["compilers"], fit.branches, strict=True):
        about = here.about(f"compiler {branch.number}")
        with here.verifying("Compilers refitted from train, with their choice of penalty: {}."):
            stored = (entry["modality"], entry["panel"], entry["own"])
            about.equal("the branch", stored, (branch.modality, branch.panel, branch.own))
            check_standardiser(f"compiler/{branch.number}", branch.evidence(train), arrays, here)
            _check_compiler(cell, fit, branch, entry["ridge"], theta, about)
    return fit


def _check_compiler(cell: Cell, fit: Fit, branch: Branch, ridge: float, theta: Floats, here: Findings) -> None:
    kernel = Kernel(fit.design(branch, fit.train), theta)
    if cell.protocol["ridge"] != "auto":
        here.equal("the penalty", ridge, cell.protocol["ridge"])
    else:
        errors = kernel.left_out_errors(codes(fit.train.tables["entities"]["group"]))
        best = [each for each, error in zip(DECADES, errors, strict=True) if error <= errors.min() * (1 + 1e-6)]
        here.require(ridge in best, f"has the penalty {ridge}, but leaving groups out gives {best}")
    weights = kernel.weights(ridge)
    conditioning = kernel.singular[0] ** 2 / (kernel.singular[-1] ** 2 + ridge)
    slack = (1e-9 + 1e-14 * conditioning) * max(np.abs(weights).max(initial=0), np.abs(theta).max(initial=0))
    here.require(close(fit.arrays[f"compiler/{branch.number}/weights"], weights, slack), "is not the refit")
