"""Checks substitution's parts and folds, and refits its chart and the paper's compilers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings, close
from latentcert.audit.inference import codes
from latentcert.audit.probes import check_axes, check_standardiser
from latentcert.audit.ridge import squares
from latentcert.checks.arrays import Array, Bundle, Floats, Json

EVIDENCE, RESPONSES = "test_evidence", "test_responses"
_DECADES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)
_PAPER_RANKS = {"basis": 4, "chart": 3}
_LIMIT, _LARGE = 8, 3
"""In robust SDs: how far the limits are from their middle, and the size over which an entity is large."""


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


def _is_papers(cell: Cell) -> bool:
    """Whether the cell has the paper's fit, and not one that was chosen on dev."""
    return cell.protocol["ridge"] != "auto" or bool(cell.identity["inputs"].get("compilers"))


def _usable(values: Array) -> Floats:
    """The values in float64, with NaN for each that is lost in either fit."""
    wide = values.astype(np.float64)
    return np.where(np.abs(wide) < 1e100, wide, np.nan)


def _middle(values: Floats) -> Floats:
    """The lower median over the queries of the values that are not NaN, by entity and feature; NaN with none."""
    place = np.maximum(np.sum(~np.isnan(values), axis=1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=1), place, axis=1)


def _mostly_equal(values: Floats) -> Array:
    """Whether over half of the values that are not NaN are exactly equal, by entity and feature."""
    # A value that over half of them have is also their median.
    equal, present = (np.sum(each, axis=1, keepdims=True) for each in (values == _middle(values), ~np.isnan(values)))
    return np.asarray(2 * equal > present)


@dataclass(frozen=True)
class Screen:
    """The limits outside which a response may be a stray, by query and feature, and which features count."""

    low: Floats
    high: Floats
    live: Array

    @classmethod
    def of(cls, cell: Cell, arrays: dict[str, Array]) -> "Screen":
        """A fit's stored screen, or for the paper's fit one that lets everything through."""
        low, high, live = (arrays[f"screen/{name}"] for name in ("low", "high", "live"))
        if _is_papers(cell):
            return cls(np.full(low.shape, -np.inf), np.full(high.shape, np.inf), np.full(live.shape, True))
        cell.findings.on_trust("What was learnt of the responses: the screen, and each rank that was left at auto.")
        return cls(low, high, live.astype(bool))

    def kept(self, responses: Array, queries: list[int] | slice = slice(None)) -> Floats:
        """One repeat's responses to these queries, with NaN for each that is lost. They alone say who is large."""
        values, low, high = _usable(responses), self.low[queries], self.high[queries]
        with np.errstate(invalid="ignore", divide="ignore"):
            distance = _LIMIT * np.abs(2 * values - low - high) / (high - low)
        size = _middle(distance)
        large = (size > _LARGE) & ~_mostly_equal(np.where(np.isnan(distance), np.nan, values))
        stray = ((values < low) | (values > high)) & ~(large & (distance <= _LIMIT * size))
        return np.where(stray, np.nan, values)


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
        """Each entity's evidence on the branch's panel, side by side, with NaN where it is lost."""
        values = _usable(part.arrays[f"evidence/{self.modality}"][:, self.queries])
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


def _check_chart(
    train: Bundle, screen: Screen, ranks: dict[str, int], arrays: dict[str, Array], here: Findings
) -> Floats:
    """Compares the stored standardiser, basis and chart with a refit, and returns the entities' coordinates."""
    responses = screen.kept(train.arrays["responses"])
    lost = np.isnan(responses)
    responses = np.where(lost, np.nansum(responses, axis=0) / np.maximum(np.sum(~lost, axis=0), 1), responses)
    with here.verifying("Response charts refitted from train: {}."):
        flat = responses.reshape(-1, responses.shape[2])
        mean, gain = arrays["standardiser/mean"], arrays["standardiser/gain"]
        # A feature that is not live has the gain of a constant one.
        check_standardiser("standardiser", np.where(screen.live, flat, flat.mean(axis=0)), arrays, here)
        profiles = check_axes("basis", (flat - mean) * gain, ranks["basis"], arrays, here).reshape(len(responses), -1)
        return check_axes("chart", profiles, ranks["chart"], arrays, here)


@dataclass(frozen=True)
class Fit:
    """One fitted chart, with the training entities behind it and what is stored of its compilers."""

    train: Bundle
    arrays: dict[str, Array]
    """The fitted arrays, named as in the fitted bundle."""
    compilers: list[Json]
    branches: list[Branch]
    screen: Screen
    bridge: list[int]
    population: Floats
    """G(0) on the bridge, flat."""
    decoder: Floats
    """G(θ) − G(0) on the bridge is θ times this."""

    def departure(self, responses: Array) -> Floats:
        """Responses on the bridge less the population's, standardised and flat, with NaN where they are lost."""
        kept = self.screen.kept(responses, self.bridge)
        values = (kept - self.arrays["standardiser/mean"]) * self.arrays["standardiser/gain"]
        return values.reshape(len(values), len(self.population)) - self.population


def _check_fit(cell: Cell, train: Bundle, arrays: dict[str, Array], facts: Json, here: Findings) -> Fit:
    """Compares a stored chart with a refit and its compilers with the frozen study, and returns the stored fit."""
    papers, screen, places, ranks = _is_papers(cell), Screen.of(cell, arrays), bridge(cell), {}
    for name, default in _PAPER_RANKS.items():
        given = cell.protocol[f"{name}_rank"]
        ranks[name] = given if given != "auto" else default if papers else arrays[f"{name}/axes"].shape[1]
    theta = _check_chart(train, screen, ranks, arrays, here)
    same = close(arrays["coordinates"], theta, 1e-10 * (1 + np.abs(theta).max(initial=0)))
    here.require(same, "the array coordinates is not the chart's scores of the training entities")

    branches, ridge = _branches(cell, train), cell.protocol["ridge"]
    for entry, branch in zip(facts["compilers"], branches, strict=True):
        about, due = here.about(f"compiler {branch.number}"), vars(branch) | {"view": "raw", "kernel": "linear"}
        for key in ("modality", "panel", "own", *(("view", "kernel") if papers else ())):
            about.equal(f"the {key}", entry[key], due[key])
        about.require(entry["ridge"] in (_DECADES if ridge == "auto" else [ridge]), "its penalty is not the study's")

    def decoded(profile: Floats) -> Floats:
        """The standardised responses on the bridge that a profile of basis coefficients stands for."""
        return profile.reshape(len(train.facts["queries"]), -1)[places] @ arrays["basis/axes"].T

    population = (decoded(arrays["chart/mean"]) + arrays["basis/mean"]).ravel()
    decoder = np.array([decoded(axis).ravel() for axis in arrays["chart/axes"].T]).reshape(-1, len(population))
    return Fit(train, arrays, facts["compilers"], branches, screen, places, population, decoder)


def check_fits(cell: Cell) -> list[Fit]:
    """Refits the chart of a cell, or of each of its folds, and returns the stored fits."""
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    with here.reading():
        if not (count := cell.protocol.get("folds")):
            return [_check_fit(cell, train, fitted.arrays, fitted.facts, here)]
        fits, folds = [], train.tables["entities"]["fold"].to_numpy()
        for k, facts in zip(range(count), fitted.facts["folds"], strict=True):
            trained = select_entities(train, np.flatnonzero((folds - k) % count > 1))
            fits.append(_check_fit(cell, trained, fitted.under(f"fold/{k}"), facts, here.about(f"fold {k}")))
        if here.require("chart/axes" in fitted.arrays, "lacks the chart of all entities"):
            ranks = {name: max(fit.arrays[f"{name}/axes"].shape[1] for fit in fits) for name in _PAPER_RANKS}
            _check_chart(train, fits[0].screen, ranks, fitted.arrays, here.about("the chart of all entities"))
        return fits


def _check_ridge(cell: Cell, fit: Fit, branch: Branch, held: Bundle, stored: Floats, here: Findings) -> None:
    """Compares the coordinates that the paper's kernel ridge gave a held-out split with those of a refit."""
    known, new, theta = branch.evidence(fit.train), branch.evidence(held), fit.arrays["coordinates"]
    if not _is_papers(cell):
        here.on_trust("The compilers that were chosen on dev: their coordinates are scored as stored.")
        return
    whole = np.isfinite(new).all(axis=1) & np.isfinite(known).all()
    if not whole.all():
        here.on_trust("The coordinates that rest on a guess at lost evidence: they are scored as stored.")
    if not whole.any():
        return
    gain = np.where(np.ptp(known, axis=0) > 0, 1 / known.std(axis=0), 0) / np.sqrt(known.shape[1])
    x, x_new = (np.column_stack([np.ones(len(rows)), (rows - known.mean(axis=0)) * gain]) for rows in (known, new))
    # Kernel ridge with this kernel is plain ridge that penalises the constant too.
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    shrunk = singular**2 + fit.compilers[branch.number]["ridge"]
    mine = x_new[whole] @ right.T @ ((singular / shrunk)[:, None] * (left.T @ theta))
    condition = shrunk[0] / shrunk[-1]
    rounding = 1e-9 + 1e-14 * (condition + np.max(np.abs(known) * gain) * np.sqrt(condition))
    slack = rounding * np.abs(theta).max(initial=0) * np.linalg.norm(x_new[whole], axis=1, keepdims=True)
    with here.verifying("Compilers of the paper's fit that were refitted, once for each held-out split: {}."):
        here.require(
            close(stored[whole], mine, slack), f"compiler {branch.number}: its coordinates are not the refit's"
        )


@dataclass(frozen=True)
class Fold:
    """One fit, with the held-out entities that it scores."""

    fit: Fit
    rows: Array
    """The places in the split of the entities that this fit scores."""
    held: Bundle
    """The scored entities' evidence, and their responses on the bridge."""
    measured: Floats
    """Those responses less the population's, standardised and flat, with NaN where they are lost."""
    thetas: list[Floats]
    """The coordinates that each branch gives the held entities."""
    ridged: list[Floats]
    """Those of kernel ridge, which differ where a branch has the user's own compiler."""

    def error(self, theta: Array) -> Floats:
        """Each held entity's ‖G(θ) − measured‖², over its responses that are not lost."""
        return squares(np.where(np.isnan(self.measured), 0, theta @ self.fit.decoder - self.measured))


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


def stored_split(cell: Cell, fits: list[Fit], name: str, part: Bundle) -> Split:
    """The split `dev` or `test`, with each branch's stored coordinates. Those that have a closed form are checked."""
    count, entities, folds = cell.protocol.get("folds"), part.tables["entities"], []
    source = ("fitted", "") if name == "dev" else ("scored", EVIDENCE)
    for k, fit in enumerate(fits):
        rows, answers, here = np.arange(entities.height), cell.bundle(*source).arrays, cell.about(*source)
        if count:
            rows = np.flatnonzero(entities["fold"].to_numpy() == (k + (name == "dev")) % count)
            answers, here = cell.bundle(*source).under(f"fold/{k}"), here.about(f"fold {k}")
        held, shape, thetas, ridged = select_entities(part, rows), (len(rows), len(fit.decoder)), [], []
        with here.reading():
            for branch in fit.branches:
                ridged.append(answers[f"ridge/{branch.number}/{name}"].reshape(shape))
                thetas.append(answers[f"own/{branch.number}/{name}"].reshape(shape) if branch.own else ridged[-1])
                _check_ridge(cell, fit, branch, held, ridged[-1], here)
        folds.append(Fold(fit, rows, held, fit.departure(held.arrays["responses"]), thetas, ridged))
    if any(branch.own for branch in fits[0].branches):
        cell.findings.on_trust("The coordinates that the user's own regressors gave: they are scored as stored.")
    return Split(entities, folds)
