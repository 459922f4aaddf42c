"""Checks substitution's parts and folds, and refits its chart and compilers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings, close
from latentcert.audit.inference import codes
from latentcert.audit.probes import check_axes, check_standardiser
from latentcert.checks.arrays import Array, Bundle, Floats

EVIDENCE, RESPONSES = "test_evidence", "test_responses"
DECADES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)


def bridge(cell: Cell) -> list[int]:
    """The places, among the sorted queries, of the bridge queries on which responses are compared."""
    queries, (first, second) = cell.bundle("loaded", "train").facts["queries"], cell.protocol["panels"]
    named = cell.protocol.get("bridge") or set(queries) - {*first, *second}
    return sorted(map(queries.index, named))


def select_entities(part: Bundle, rows: Array) -> Bundle:
    """A part with only the entities in these rows, and without its survey arrays."""
    arrays = {name: array[rows] for name, array in part.arrays.items() if not name.startswith("survey/")}
    return Bundle(arrays, {"entities": part.tables["entities"][rows]}, part.facts)


def on_bridge(cell: Cell, part: Bundle) -> Bundle:
    """A part that has the responses to every query, with only those to the bridge left."""
    return Bundle(part.arrays | {"responses": part.arrays["responses"][:, bridge(cell)]}, part.tables, part.facts)


def check_parts(cell: Cell) -> None:
    """Checks the parts against their frozen counts, and that splits, folds, panels and bridge do not overlap."""
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    folds = cell.protocol.get("folds")
    cell.check_parts(
        {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()},
        {
            column: {part: table[column] for part, table in entities.items() if part != RESPONSES}
            for column in (() if folds else ("entity", "group"))
        },
    )
    here, (first, second) = cell.findings.about("frozen.json"), cell.protocol["panels"]
    here.require(not set(first) & set(second), "the panels share a query")
    here.require(not {*first, *second} & set(cell.protocol.get("bridge") or ()), "the bridge has a query of a panel")
    if RESPONSES in entities:
        same = entities[RESPONSES].equals(entities[EVIDENCE])
        cell.about("loaded", RESPONSES).require(same, f"its entities are not those of {EVIDENCE}")
    if folds:
        with cell.findings.verifying("Folds that share no group, and are the same in every part: {}.", folds):
            _check_folds(cell, entities["train"], folds)
            for part in cell.parts[1:]:
                _check_copy(cell, part)


def _check_folds(cell: Cell, entities: pl.DataFrame, folds: int) -> None:
    """Checks that the entities lie in the frozen number of folds, and no group in two."""
    here = cell.about("loaded", "train")
    here.require(folds >= 3, "under three folds leave none to train on")
    here.require(entities["entity"].is_unique().all(), "holds an entity twice")
    found = entities["fold"].unique().sort().to_list()
    if len(found) != folds or found != list(range(folds)):
        raise here.fatal(f"its folds are not the {folds} that frozen.json fixed")
    torn = entities.filter(pl.col("fold").n_unique().over("group") > 1)["group"].unique().sort()
    if len(torn):
        here.fault(f'the group "{torn[0]}" lies in two folds ({len(torn)} in all)')


def _check_copy(cell: Cell, name: str) -> None:
    """Checks that a cross-fitted part has the same entities, folds and values as the others.

    Otherwise an entity could be scored by a fit that saw it.
    """
    part, train, here = cell.bundle("loaded", name), cell.bundle("loaded", "train"), cell.about("loaded", name)
    here.require(part.tables["entities"].equals(train.tables["entities"]), "its entities or folds are not train's")
    due = cell.bundle("loaded", "dev").arrays | (on_bridge(cell, train) if name == RESPONSES else train).arrays
    for key, array in part.arrays.items():
        same = key in due and np.array_equal(array, due[key], equal_nan=True)
        here.require(same, f"the array {key} is not that of the other parts")


def design(evidence: Floats, mean: Floats, gain: Floats) -> Floats:
    """A compiler's inputs: a constant, and the standardised evidence over the root of its width."""
    return np.column_stack([np.ones(len(evidence)), (evidence - mean) * gain / np.sqrt(evidence.shape[1])])


class Kernel:
    """A compiler's kernel ridge regression, solved as plain ridge with the constant penalised too."""

    def __init__(self, features: Floats, theta: Floats) -> None:
        """Decomposes the training features, for regressing the coordinates `theta` on them."""
        self.left, self.singular, self.right = np.linalg.svd(features, full_matrices=False)
        self.theta = theta

    def weights(self, ridge: float) -> Floats:
        """The compiler's weights when it is fitted with the penalty `ridge`."""
        return self.right.T @ ((self.singular / (self.singular**2 + ridge))[:, None] * (self.left.T @ self.theta))

    def left_out_errors(self, groups: Array) -> Floats:
        """The squared error at each decade of the penalty, with each group left out in turn."""
        order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
        # Groups of one size are solved together.
        batches = [order[sizes[groups[order]] == size].reshape(-1, size) for size in np.unique(sizes)]
        return np.array([self._left_out_error(batches, ridge) for ridge in DECADES])

    def _left_out_error(self, batches: list[Array], ridge: float) -> float:
        """The total squared error of all groups, had each been left out, from the one fit on all."""
        root = self.left * np.sqrt(self.singular**2 / (self.singular**2 + ridge))
        residual = self.theta - root @ (root.T @ self.theta)
        total = 0.0
        for rows in batches:
            own, missed = root[rows], residual[rows]
            turned, (size, width) = own.transpose(0, 2, 1), own.shape[1:]
            if size <= width:
                missed = np.linalg.solve(np.eye(size) - own @ turned, missed)
            else:
                missed += own @ np.linalg.solve(np.eye(width) - turned @ own, turned @ missed)
            total += np.sum(missed**2)
        return total


@dataclass(frozen=True)
class Branch:
    """One modality on one panel of queries, which has a compiler of its own."""

    number: int
    modality: str
    panel: int
    queries: slice
    own: bool

    @property
    def scope(self) -> dict[str, str]:
        """The scope that the branch's checks have."""
        return {"modality": self.modality, "panel": str(self.panel)}

    @property
    def name(self) -> str:
        """The name that the branch has in metrics: `modality.panel`."""
        return f"{self.modality}.{self.panel}"

    def evidence(self, part: Bundle) -> Floats:
        """Each entity's evidence on the branch's panel, side by side."""
        values = part.arrays[f"evidence/{self.modality}"][:, self.queries].astype(np.float64)
        return values.reshape(len(values), -1)


def _branches(cell: Cell, train: Bundle) -> list[Branch]:
    """A cell's branches, by sorted modality and then by panel."""
    first, own = len(cell.protocol["panels"][0]), cell.identity["inputs"].get("compilers") or {}
    found: list[Branch] = []
    for modality in sorted(train.facts["modalities"]):
        embedding = train.arrays[f"evidence/{modality}"].shape[1] == 1
        for panel, queries in enumerate((slice(0, first), slice(first, None))):
            found.append(Branch(len(found), modality, panel, slice(None) if embedding else queries, modality in own))
    return found


@dataclass(frozen=True)
class Fit:
    """One fitted chart with its compilers, and the training entities behind them."""

    train: Bundle
    arrays: dict[str, Array]
    """The fitted arrays, named as in the fitted bundle."""
    branches: list[Branch]
    population: Floats
    """G(0) on the bridge, flat."""
    decoder: Floats
    """G(θ) − G(0) on the bridge is θ times this."""

    @classmethod
    def of(cls, cell: Cell, train: Bundle, arrays: dict[str, Array]) -> "Fit":
        """Builds the decoder on the bridge from the fitted arrays."""
        queries, places = len(train.facts["queries"]), bridge(cell)

        def decoded(profile: Floats) -> Floats:
            """The standardised responses on the bridge that a profile of basis coefficients stands for."""
            return profile.reshape(queries, -1)[places] @ arrays["basis/axes"].T

        population = (decoded(arrays["chart/mean"]) + arrays["basis/mean"]).ravel()
        decoder = np.array([decoded(axis).ravel() for axis in arrays["chart/axes"].T]).reshape(-1, len(population))
        return cls(train, arrays, _branches(cell, train), population, decoder)

    def departure(self, responses: Array) -> Floats:
        """Responses on the bridge less the population's, standardised and flat."""
        values = (responses - self.arrays["standardiser/mean"]) * self.arrays["standardiser/gain"]
        return values.reshape(len(values), len(self.population)) - self.population

    def design(self, branch: Branch, part: Bundle) -> Floats:
        """The inputs of a branch's compiler, for a part's entities."""
        name = f"compiler/{branch.number}"
        return design(branch.evidence(part), self.arrays[f"{name}/mean"], self.arrays[f"{name}/gain"])

    def compiled(self, branch: Branch, part: Bundle) -> Floats:
        """The coordinates that a branch's kernel ridge gives a part's entities."""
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
    """Compares a stored chart and its compilers with refits, and returns the stored fit."""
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
    """Checks one compiler's stored penalty and weights against a refit."""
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


@dataclass(frozen=True)
class Fold:
    """One fit, with the held-out entities that it scores."""

    fit: Fit
    rows: Array
    """The places in the split of the entities that this fit scores."""
    held: Bundle
    """The scored entities' evidence, and their responses on the bridge."""
    thetas: list[Floats]
    """The coordinates that each branch gives the held entities."""

    def measured(self) -> Floats:
        """The held entities' measured responses, less the population's."""
        return self.fit.departure(self.held.arrays["responses"])

    def missed(self, branch: Branch) -> Floats:
        """A branch's decoded responses less the measured ones, for the held entities."""
        return self.thetas[branch.number] @ self.fit.decoder - self.measured()


@dataclass(frozen=True)
class Split:
    """A held-out split, as the fits that score it see it. Without cross-fitting it has one fold."""

    entities: pl.DataFrame
    folds: list[Fold]

    @property
    def branches(self) -> list[Branch]:
        """The branches, which are the same in every fold."""
        return self.folds[0].fit.branches

    @property
    def groups(self) -> Array:
        """The number of each entity's group."""
        return codes(self.entities["group"])

    def pooled(self, figure: Callable[..., Floats], *arguments: object) -> Floats:
        """Joins the rows that `figure(fold, *arguments)` gives for each fold's entities, in the split's order."""
        places = np.concatenate([fold.rows for fold in self.folds])
        return np.concatenate([figure(fold, *arguments) for fold in self.folds])[np.argsort(places)]


def training_rows(folds: Array, count: int) -> Iterator[Array]:
    """Yields each fold's training rows: all but its `test` fold, and the next, which is its `dev`."""
    return (np.flatnonzero((folds - number) % count > 1) for number in range(count))


def check_fits(cell: Cell) -> list[Fit]:
    """Refits the chart and compilers of a cell, or of each of its folds, and returns the stored fits."""
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    if not (count := cell.protocol.get("folds")):
        return [check_fit(cell, train, fitted, here)]
    if here.require("chart/axes" in fitted.arrays, "lacks the chart of all entities"):
        check_chart(cell, train, fitted.arrays, here.about("the chart of all entities"))
    every = zip(training_rows(train.tables["entities"]["fold"].to_numpy(), count), fitted.facts["folds"], strict=True)
    return [
        check_fit(
            cell, select_entities(train, rows), Bundle(fitted.under(f"fold/{k}"), facts=facts), here.about(f"fold {k}")
        )
        for k, (rows, facts) in enumerate(every)
    ]


def stored_split(cell: Cell, fits: list[Fit], name: str, part: Bundle, answers: Bundle) -> Split:
    """The split `dev` or `test`, with each branch's coordinates. `answers` has those of a user's own compilers."""
    count = cell.protocol.get("folds")
    entities = part.tables["entities"].select("entity", "category", "group", *["fold"] * bool(count))
    folds = []
    for number, fit in enumerate(fits):
        rows, prefix = np.arange(entities.height), ""
        if count:
            rows = np.flatnonzero(entities["fold"].to_numpy() == (number + (name == "dev")) % count)
            prefix = f"fold/{number}/"
        held = select_entities(part, rows)
        thetas = [
            answers.arrays[f"{prefix}own/{branch.number}/{name}"].reshape(len(rows), len(fit.decoder))
            if branch.own
            else fit.compiled(branch, held)
            for branch in fit.branches
        ]
        folds.append(Fold(fit, rows, held, thetas))
    if any(branch.own for branch in fits[0].branches):
        cell.findings.on_trust("The coordinates that the user's own regressors gave: they are scored as stored.")
    return Split(entities, folds)
