"""Fitting a substitution study: the response chart and each branch's compiler, once or fold by fold.

The chart gives each training entity a few coordinates that sum up its responses. A compiler predicts those coordinates
from what one sensor measured on one panel of queries.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.method import Parts
from latentcert.substitution.checks import Branch, group_numbers
from latentcert.substitution.compilers import (
    PAPERS_FORM,
    RIDGES,
    Form,
    Ridge,
    best_setting,
    designs,
    viewed,
    with_constant,
)
from latentcert.substitution.screening import Screen, filled
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol, has_papers_fit, papers_ranks
from latentcert.workers.scheduler import Scheduler

_BASIS_RANKS, _MOST_COORDINATES = (4, 16, 64), 32
_NEGLIGIBLE = 0.005
"""A larger chart is taken only if it lowers the mean `dev` NMMSE by this much."""
_MOST_TO_CHOOSE_ON = 1_000


@dataclass(frozen=True, eq=False)
class ResponseChart:
    """A low-rank model of entities' standardised responses to all queries, with a few coordinates an entity."""

    standardiser: Standardiser
    basis: Chart
    """The principal axes of single responses."""
    chart: Chart
    """The principal axes of whole profiles, which are every query's coefficients side by side."""

    @classmethod
    def of(cls, responses: Floats, live: Array, basis_rank: int, chart_rank: int) -> Self:
        """Fit the chart to whole training responses (entities, queries, features), of which `live` features count."""
        standardiser = Standardiser.of(responses)
        standardiser = replace(standardiser, gain=standardiser.gain * live)
        rows = standardiser(responses).reshape(-1, responses.shape[-1])
        basis = Chart.of(rows, basis_rank)
        profiles = basis(rows).reshape(len(responses), -1)
        chart = Chart.of(profiles, chart_rank) if profiles.size else Chart(np.zeros(0), np.zeros((0, 0)))
        return cls(standardiser, basis, chart)

    @classmethod
    def stored(cls, fitted: Bundle) -> Self:
        """Read the chart from one fold's fitted bundle."""
        pieces = Chart(**fitted.under("basis")), Chart(**fitted.under("chart"))
        return cls(Standardiser(**fitted.under("standardiser")), *pieces)

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return self.chart.axes.shape[1]

    def __call__(self, responses: Floats) -> Floats:
        """The coordinates of whole responses: (n, queries, features) → (n, rank)."""
        return self.chart(self.basis(self.standardiser(responses)).reshape(len(responses), -1))

    def decode(self, coordinates: Floats, queries: int) -> Floats:
        """The standardised responses that coordinates stand for: (n, rank) → (n, queries, features)."""
        profiles = self.chart.decode(coordinates)
        return self.basis.decode(profiles.reshape(len(coordinates), queries, self.basis.axes.shape[1]))

    def on_bridge(self, bridge: Array) -> tuple[Floats, Floats]:
        """The population's standardised response to the bridge, flat, and what a unit of each coordinate adds."""
        corners = self.decode(np.eye(self.rank + 1)[:, 1:], len(bridge))[:, bridge].reshape(self.rank + 1, -1)
        return corners[0], corners[1:] - corners[0]

    def arrays(self) -> dict[str, Array]:
        """The chart's arrays, under the names that they have in a fitted bundle."""
        pieces = {"standardiser": self.standardiser, "basis": self.basis, "chart": self.chart}
        return {name: array for key, piece in pieces.items() for name, array in prefixed(key, vars(piece)).items()}


class _Compiler(NamedTuple):
    """A branch's kernel ridge as it was chosen, ready to predict `dev`."""

    form: Form
    penalty: float
    ridge: Ridge
    dev: Floats


def fit(cell: SubstitutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit the chart and the compilers. With folds, fit each fold, and also the chart of all entities for the user."""
    fits = [fit_fold(cell, each) for each in fold_parts(parts, cell.protocol.folds)]
    if cell.protocol.folds is None:
        return fits[0]
    screen = chart_screen(cell, fits[0])
    responses = screen(parts["train"].arrays["responses"])
    ranks = (max(1, *(fitted.arrays[f"{name}/axes"].shape[1] for fitted in fits)) for name in ("basis", "chart"))
    arrays = ResponseChart.of(filled(responses, responses), screen.live, *ranks).arrays()
    for number, fitted in enumerate(fits):
        arrays |= prefixed(f"fold/{number}", fitted.arrays)
    return Bundle(arrays, facts={"folds": [fitted.facts for fitted in fits]})


def fit_fold(cell: SubstitutionCell, parts: Parts) -> Bundle:
    """Choose the ranks and the compilers on `dev`, fit them on `train`, and keep what they predict for `dev`."""
    train, dev, protocol = parts["train"], parts["dev"], cell.protocol
    bridge = np.array(protocol.in_bridge(train.facts["queries"]))
    found = Screen.of_responses(train.arrays["responses"], dev.arrays["responses"], dev.arrays.get("repeated"), bridge)
    arrays = prefixed("screen", vars(found))
    screen = chart_screen(cell, Bundle(arrays))
    responses = screen(train.arrays["responses"])
    known, held = filled(responses, responses), filled(screen(dev.arrays["responses"]), responses)
    charts = _candidate_charts(cell, known, screen.live)
    chart, compilers = _choose(cell, parts, charts, known, held, bridge)
    coordinates, facts = chart(known), []
    arrays |= chart.arrays() | {"coordinates": coordinates}
    for number, (branch, (form, penalty, _, _)) in enumerate(zip(branches(train), compilers, strict=True)):
        own = cell.live_model is not None and cell.live_model.covers(branch[0])
        facts.append({"modality": branch[0], "panel": branch[1], **form._asdict(), "ridge": penalty, "own": own})
        evidences = evidence(train, protocol, branch), evidence(dev, protocol, branch)
        arrays[f"ridge/{number}/dev"] = ridge_coordinates(*evidences, coordinates, form, penalty)
        if own:
            arrays[f"own/{number}/dev"] = own_coordinates(cell, train, dev, branch, coordinates)
    return Bundle(arrays, facts={"compilers": facts})


def chart_screen(cell: SubstitutionCell, fitted: Bundle) -> Screen:
    """The screen that responses pass before the chart takes them. The paper's fit screens nothing out."""
    screen = Screen(**fitted.under("screen"))
    return Screen.none(screen.low[None]) if has_papers_fit(cell) else screen


def _candidate_charts(cell: SubstitutionCell, responses: Floats, live: Array) -> list[ResponseChart]:
    """A chart for each rank of the basis that is tried, from the lowest, with as many coordinates as are tried."""
    protocol = cell.protocol
    if has_papers_fit(cell):
        return [ResponseChart.of(responses, live, *papers_ranks(protocol))]
    tried = sorted({min(rank, int(live.sum())) for rank in _BASIS_RANKS})
    coordinates = _MOST_COORDINATES if protocol.chart_rank == "auto" else protocol.chart_rank
    ranks = tried if protocol.basis_rank == "auto" else [protocol.basis_rank]
    return [ResponseChart.of(responses, live, rank, coordinates) for rank in ranks]


def _choose(
    cell: SubstitutionCell, parts: Parts, charts: list[ResponseChart], known: Floats, held: Floats, bridge: Array
) -> tuple[ResponseChart, list[_Compiler]]:
    """Choose each branch's compiler on the largest chart, and then the chart. The responses are `known` and `held`."""
    protocol, papers = cell.protocol, has_papers_fit(cell)
    rows, new = (evenly_spaced(len(each), _MOST_TO_CHOOSE_ON) for each in (known, held))
    known, held, groups = known[rows], held[new], group_numbers(parts["train"].tables["entities"])[rows]
    penalties = RIDGES if protocol.ridge == "auto" else [protocol.ridge]
    targets, wanted, compilers = charts[-1](known), charts[-1](held), []
    for branch in branches(parts["train"]):
        seen = evidence(parts["train"], protocol, branch)[rows], evidence(parts["dev"], protocol, branch)[new]
        scored = []
        for form, ours, theirs in designs(*seen, PAPERS_FORM if papers else None):
            ridge, dev = Ridge.of(with_constant(ours)), with_constant(theirs)
            # `dev` alone is too small to tell many candidates apart, so each training group is left out in turn too.
            misses = np.array([wanted - ridge.predict(dev, targets, penalty) for penalty in penalties])
            errors = np.square(misses).sum(axis=1) + np.square(ridge.left_out(targets, groups, penalties)).sum(axis=1)
            gain, best, _ = best_setting(np.square(wanted).sum(axis=0) + np.square(targets).sum(axis=0) - errors)
            scored.append((gain, _Compiler(form, penalties[best], ridge, dev)))
        compilers.append(max(scored, key=lambda each: each[0])[1])
    if papers or not charts[-1].rank:
        return charts[-1], compilers
    options = []
    for chart in charts:
        shares = _explained_by_rank(chart, compilers, known, held, bridge)
        ranks = range(1, chart.rank + 1) if protocol.chart_rank == "auto" else [chart.rank]
        options += [(shares[rank - 1], rank, chart) for rank in ranks if rank]
    enough = max(share for share, _, _ in options) - _NEGLIGIBLE
    _, rank, chart = min((each for each in options if each[0] >= enough), key=lambda each: each[1])
    return replace(chart, chart=Chart(chart.chart.mean, chart.chart.axes[:, :rank].copy())), compilers


def _explained_by_rank(
    chart: ResponseChart, compilers: list[_Compiler], known: Floats, held: Floats, bridge: Array
) -> Floats:
    """One less the branches' mean `dev` NMMSE, with the chart cut to 1, 2, … of its coordinates."""
    centre, directions = chart.on_bridge(bridge)
    offsets = chart.standardiser(held[:, bridge]).reshape(len(held), -1) - centre
    targets, along, overlaps = chart(known), offsets @ directions.T, directions @ directions.T
    gains = np.zeros(chart.rank)
    for compiler in compilers:
        predicted = compiler.ridge.predict(compiler.dev, targets, compiler.penalty)
        lengths = (predicted.T @ predicted * overlaps).cumsum(axis=0).cumsum(axis=1).diagonal()
        gains += 2 * (predicted * along).sum(axis=0).cumsum() - lengths
    return gains / (len(compilers) * np.square(offsets).sum() or 1.0)


def ridge_coordinates(known: Floats, new: Floats, coordinates: Floats, form: Form, penalty: float) -> Floats:
    """Predict chart coordinates from `new` evidence, by kernel ridge of this form on the `known` entities' evidence."""
    ((_, ours, theirs),) = designs(known, new, form)
    return Ridge.of(with_constant(ours)).predict(with_constant(theirs), coordinates, penalty)


def own_coordinates(cell: SubstitutionCell, train: Bundle, held: Bundle, branch: Branch, coordinates: Floats) -> Floats:
    """Predict the chart coordinates of a held-out part with the user's regressor, fitted on `train` alone."""
    known, new = viewed(evidence(train, cell.protocol, branch), evidence(held, cell.protocol, branch), PAPERS_FORM.view)
    return cell.live_model.predict(branch[0], known, coordinates, new, cell.seed)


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
    """What a branch sees of each entity: one sensor's features on one panel, as (entities, queries, features)."""
    modality, panel = branch
    first = len((protocol.panels or [[]])[0])
    measured = np.asarray(part.arrays[f"evidence/{modality}"])
    if measured.shape[1] == 1:  # One embedding for each entity serves as both panels.
        return measured
    return measured[:, first:] if panel else measured[:, :first]
