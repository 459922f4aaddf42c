"""Takes a closure cell through its stages, and recomputes its caveats."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from latentcert.audit.cell import SHARED_GATES, Cell, Decided, Method, Rule, preset_summary
from latentcert.audit.closure.dynamics import Dynamics, commutativity
from latentcert.audit.closure.rows import Algebra, SiteRows, Walked
from latentcert.audit.closure.scales import MOST_WORD_STARTS
from latentcert.audit.closure.site import (
    Site,
    acting_actions,
    behaviour,
    causal_use,
    check_answers,
    check_site,
    choose_primary,
    choose_scaffold,
    flip_rates,
    reader_sample,
    state_available,
)
from latentcert.audit.closure.subspaces import Reduced, check_subspace
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.findings import Columns, as_frame, stacked
from latentcert.audit.forest import (
    INFORMATIVE_GATES,
    TEST,
    Forest,
    Held,
    Walks,
    add_rehearsal,
    check_forests,
    decide_opened,
    informative,
    spread_evenly,
    state_labels,
    under,
)
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ridge import norms, small_blocks, take
from latentcert.audit.state.change import last_action
from latentcert.audit.state.readers import STATE_GATES
from latentcert.checks.arrays import Floats
from latentcert.checks.records import Verdict

_MOST_TUPLES = 20_000
_LENGTHS = (3, 4, 6, 8, 12, 16)
_MISREAD = 0.5
_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_SEALED_CLAIMS, Rule(TEST)),
    "inverse": Rule(TEST, after=("one_step",)),
    "closure": Rule(TEST, parts=("state_available", "one_step", "composition")),
}


@dataclass(frozen=True)
class _Fit:
    """Everything that a closure cell fitted, once it has been checked."""

    sites: list[Site]
    primary: Site
    scaffold: str | None
    algebra: Algebra


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a closure cell, and yields each stage with its name."""
    whole, labels = read_parts(cell)
    reduced = _check_subspaces(cell, whole["train"])
    subspaces = {name: each.subspace for name, each in reduced.items() if each}
    parts = {name: part.within(subspaces) for name, part in whole.items()}
    train, dev = parts["train"], parts["dev"]
    fit = _check_fit(cell, train, dev, labels, reduced)
    development = _development(cell, fit.primary, len(labels))
    if cell.unseal == "never" and dev.steps:
        add_rehearsal(_RULES, development, _score(cell, fit, Held.rehearsal(cell, parts))[0])
    yield DEVELOPMENT, development
    if TEST not in parts:
        return
    stage, primary = _score(cell, fit, Held.test(cell, parts))
    caveats(stage, cell, primary.rows, primary.steps, decide_opened(_RULES, development, stage))
    yield TEST, stage


def read_parts(cell: Cell) -> tuple[dict[str, Forest], list[str]]:
    """Reads and checks a cell's parts. Returns them as forests, with the state labels of train and dev."""
    bundles = {part: cell.bundle("loaded", part) for part in cell.parts}
    tables = {part: bundle.tables["observations"] for part, bundle in bundles.items()}
    known = [state_labels(tables[part]) for part in ("train", "dev")]
    labels = sorted({label for column in known if column is not None for label in column.drop_nulls().unique()})
    if len(labels) > _MOST_TUPLES and "state" not in tables["train"].columns:
        labels = []
    parts = {part: Forest(bundle, labels, cell.protocol["sources"] == "roots") for part, bundle in bundles.items()}
    check_forests(cell, parts)
    for part, forest in parts.items():
        check_answers(forest, cell.about("loaded", part))
    return parts, labels


def _check_subspaces(cell: Cell, train: Forest) -> dict[str, Reduced | None]:
    """Checks each site's stored subspace. A site that is used whole has None."""
    setting, acting = cell.protocol["subspace"], acting_actions(train)
    with cell.about("fitted").reading():
        return {name: check_subspace(cell, name, setting, train, acting) for name in train.bundle.facts["sites"]}


def _check_fit(
    cell: Cell, train: Forest, dev: Forest, labels: list[str], reduced: Mapping[str, Reduced | None]
) -> _Fit:
    """Refits every site, and checks the choices of the scaffold and the primary site."""
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    scaffold = choose_scaffold(train, dev)
    here.equal("the list of labels", facts["labels"] or [], labels)
    here.equal("the scaffold", facts["scaffold"], scaffold)
    here.equal("the model", facts["model"], train.bundle.facts["model"])
    sites = [check_site(cell, name, train, dev, scaffold, each) for name, each in reduced.items()]
    allowed = choose_primary(cell, sites, dev)
    chosen = facts["primary"] if facts["primary"] in allowed else allowed[0]
    here.equal("the primary site", facts["primary"], chosen)
    (primary,) = (site for site in sites if site.name == chosen)
    for site in sites:
        if site.readout:
            site.readout.check_reader(partial(reader_sample, cell, site, dev, on_trial=site is primary))
    return _Fit(sites, primary, scaffold, Algebra(cell.protocol, [train, dev], len(labels)))


def _development(cell: Cell, site: Site, states: int) -> Stage:
    """Recomputes the development stage, from the primary site's scales."""
    scales = site.scales
    stage = informative(cell, scales.norm, scales.spread, scales.displacement, scales.rounding)
    if site.reduced:
        stage.check("informative", "subspace_rank", site.reduced.subspace.rank, ">=", 1.0, "ours")
        stage.metrics |= site.reduced.metrics
        stage.caveats.add("subspace")
    stage.measure("chart.rank", scales.source_rank)
    stage.measure("states", states or None)
    stage.measure("one_step.dev", site.dev_error())
    return stage


def _score(cell: Cell, fit: _Fit, held: Held) -> tuple[Stage, Dynamics]:
    """Recomputes the sealed claims on a held part. Also returns the primary site's dynamics."""
    scored, by_site = {}, dict[str, float]()
    for site in fit.sites:
        on_trial = site is fit.primary
        told = held.claimed if on_trial else Claimed(metrics=under(f"site.{site.name}.", held.claimed.metrics))
        found = Stage(claimed=told)
        rows = SiteRows(cell, site, held, fit.algebra, on_trial)
        scored[site.name] = found, _sealed(found, cell, rows, fit.scaffold)
        own = found.metrics | (site.reduced.metrics if site.reduced else {})
        by_site |= {f"site.{site.name}.{name}": value for name, value in own.items()}
    stage, primary = scored[fit.primary.name]
    if len(fit.sites) > 1:
        stage.metrics |= by_site
    behaviour(stage, cell, held.part)
    return stage, primary


def _sealed(stage: Stage, cell: Cell, rows: SiteRows, scaffold: str | None) -> Dynamics:
    """Adds the sealed claims that belong to one site to a stage, and returns that site's dynamics."""
    site, probe = rows.site, rows.probe()
    if rows.live:
        rows.here.on_trust("What the live predictor returned: it is scored as stored.")
    state_available(stage, cell, site.readout, rows.part, probe, rows.train)
    patches, here = rows.table("patches"), rows.here.about(f"site {site.name}")
    causal_use(stage, cell, rows.part, patches, here)
    if "causal.pairs" in stage.metrics and patches is not None:
        flip_rates(stage, rows.part, patches, here)
    dynamics = Dynamics(stage, cell, rows, probe)
    dynamics.one_step()
    dynamics.composition()
    commutativity(stage, cell, rows, dynamics.steps)
    dynamics.inverse(scaffold)
    return dynamics


def caveats(stage: Stage, cell: Cell, rows: SiteRows, steps: Walked, claims: Mapping[str, Decided]) -> None:
    """Adds closure's own caveats to the test stage, with the metrics behind them."""
    if rows.site.readout and rows.algebra.discrete:
        stage.caveats = last_action(stage, rows.site.readout, rows.train, rows.part)
    supported = claims["closure"].verdict == Verdict.SUPPORTED
    errors = _word_errors(cell, rows, _LENGTHS if supported and not rows.given else ())
    for length, error in errors.items():
        stage.measure(f"word_error.{length}", error)
    due = {
        "behaviour": supported and claims["behaviour"].verdict == Verdict.NOT_SUPPORTED,
        "misread_action": supported and _misreads_an_action(cell, rows, steps),
        "diverges": not all(error < cell.gates["composition_error"] for error in errors.values()),
    }
    stage.caveats |= {code for code, holds in due.items() if holds}


def _misreads_an_action(cell: Cell, rows: SiteRows, steps: Walked) -> bool:
    """Whether, after some action, the state that is read from the predictions is mostly wrong."""
    readout = rows.site.readout
    if readout is None:
        return False
    for own, place in product(steps.kept.by_key().values(), readout.gated(rows.part)):
        variable, true = readout.variables[place], own["state"][:, place]
        seen = variable.seen(true)
        losses = variable.loss(true, own["read"][:, place])[seen] / (2 if variable.labels else 1)
        if len(np.unique(own["unit"][seen])) >= max(cell.gates["min_units"], 1) and losses.mean() > _MISREAD:
            return True
    return False


def _word_errors(cell: Cell, rows: SiteRows, lengths: tuple[int, ...]) -> dict[int, float]:
    """Recomputes the table `words`, and returns the maps' error by length of word, up to the first that fails."""
    part, site, scales = rows.part, rows.site, rows.site.scales
    kept = np.zeros(len(part.parent), bool)
    kept[part.steps_of(site.scored).end] = True
    kept &= ~rows.repeat
    scored = part.action.is_in(site.scored).fill_null(False).to_numpy()
    pieces: list[Columns] = []
    errors, start = {}, 0
    for length in lengths:
        walks = part.walks(length, roots_only=False, ends=spread_evenly(len(kept), 100_000))
        walks = walks[kept[walks.rows[:, 1]]]
        walks = walks[spread_evenly(len(walks), MOST_WORD_STARTS)]
        walks = walks[np.flatnonzero(scored[walks.rows[:, 1:]].all(axis=1))]
        if not len(walks):
            break
        missed, slack = _distances(rows, walks)
        claimed = rows.stored("words", "map", slice(start, start + len(walks)))
        if rows.live:
            rows.here.on_trust("The live predictor's errors on longer words: its outputs for them are not stored.")
        moved = scales.divisors(rows.points, walks, scales.largest_step(site.scored))
        if claimed is not None:
            missed = np.where(rows.live | (np.abs(claimed - missed) <= slack), claimed, missed)
        pieces.append({"length": np.full(len(walks), length), "row": walks.end, "moved": moved, "map": missed})
        start += len(walks)
        if cell.protocol["error"] == "nrmse":
            errors[length] = math.sqrt(np.mean(missed**2) / scales.variance)
        elif (moves := scales.moves(moved)).any():
            errors[length] = float(np.mean(missed[moves] / moved[moves]))
        if not errors.get(length, math.inf) < cell.gates["composition_error"]:
            break
    mine = as_frame(stacked(pieces))
    rows.settle("words", mine, rows.slacks(mine))
    return errors


def _distances(rows: SiteRows, walks: Walks) -> tuple[Floats, Floats]:
    """The distances of the maps' predicted ends from the true ones, and how far rounding could move each."""
    maps, random, found = rows.site.maps, np.random.default_rng(0), []
    inputs = 1 if rows.part.inputs is None else 1 + rows.part.inputs.shape[1]
    for block in small_blocks(len(walks), inputs * rows.points.shape[1]):
        some = walks[block]
        plain = shaken = take(rows.points, some.source)
        for step in some.rows.T[1:]:
            shaken = shaken + 1e-13 * rows.size * random.standard_normal(shaken.shape)
            plain, shaken = maps.apply(plain, rows.part, step), maps.apply(shaken, rows.part, step)
        found.append([norms(plain - take(rows.points, some.end)), norms(plain - shaken) + 1e-11 * rows.size])
    missed, slack = np.hstack(found)
    return missed, slack


CLOSURE = Method(
    rules=_RULES,
    sealed=(TEST,),
    gates=SHARED_GATES
    | INFORMATIVE_GATES
    | STATE_GATES
    | {"least_step": 0.1, "subspace_unexplained": 0.25, "behaviour": 0.8, "causal_effect": 0.1, "one_step_error": 0.5}
    | {"shared_ratio": 0.75, "composition_error": 0.5, "direct_gap": 0.5, "order_probe_gain": 0.2}
    | {"overwrite_slack": 0.01, "commutator_auroc": 0.8, "commutator_effect": 0.5, "inverse_error": 0.5},
    stages=_stages,
    summary=preset_summary,
)
