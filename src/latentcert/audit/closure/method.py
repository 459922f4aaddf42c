"""Takes a closure cell through its stages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Rule, preset_summary
from latentcert.audit.closure.arguments import check_combinations
from latentcert.audit.closure.combinations import combinations
from latentcert.audit.closure.dynamics import Dynamics, commutativity
from latentcert.audit.closure.learned import LEARNED_GATES, learned
from latentcert.audit.closure.rows import Algebra, SiteRows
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
)
from latentcert.audit.closure.subspaces import Reduced, check_subspace
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.forest import (
    INFORMATIVE_GATES,
    TEST,
    Forest,
    Held,
    add_rehearsal,
    check_forests,
    informative,
    state_labels,
    under,
)
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.state.checks import STATE_GATES
from latentcert.audit.state.starts import units_of

_MOST_TUPLES = 20_000
_PRIMARY_ONLY = ("combinations", "skill", "state_error")
_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_SEALED_CLAIMS, Rule(TEST)),
    "inverse": Rule(TEST, after=("one_step",)),
    "combinations": Rule(TEST, after=("state_available", "one_step")),
    "learned": Rule(TEST),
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
        add_rehearsal(_RULES, development, _score(cell, fit, Held.rehearsal(cell, parts)))
    yield DEVELOPMENT, development
    if TEST in parts:
        yield TEST, _score(cell, fit, Held.test(cell, parts))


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
    check_combinations(cell, parts)
    for part, forest in parts.items():
        check_answers(forest, cell.about("loaded", part))
        forest.unit = np.unique(units_of(forest, horizon=2), return_inverse=True)[1] + 1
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
    return _Fit(sites, primary, scaffold, Algebra(cell.protocol, [train, dev], len(labels)))


def _development(cell: Cell, site: Site, states: int) -> Stage:
    """Recomputes the development stage, from the primary site's scales."""
    scales = site.scales
    stage = informative(cell, scales.spread, scales.displacement, scales.rounding)
    if site.reduced:
        stage.check("informative", "subspace_rank", site.reduced.subspace.rank, ">=", 1.0, "ours")
        stage.metrics |= site.reduced.metrics
        stage.caveats.add("subspace")
    stage.measure("chart.rank", scales.source_rank)
    stage.measure("states", states or None)
    stage.measure("one_step.dev", site.dev_error())
    return stage


def _score(cell: Cell, fit: _Fit, held: Held) -> Stage:
    """Recomputes the sealed claims on a held part."""
    scored, by_site = {}, dict[str, float]()
    for site in fit.sites:
        on_trial = site is fit.primary
        told = held.claimed if on_trial else Claimed(metrics=under(f"site.{site.name}.", held.claimed.metrics))
        found = Stage(claimed=told)
        rows = SiteRows(cell, site, held, fit.algebra, on_trial)
        _sealed(found, cell, rows, fit.scaffold)
        scored[site.name] = found
        own = {name: value for name, value in found.metrics.items() if name.split(".")[0] not in _PRIMARY_ONLY}
        own |= site.reduced.metrics if site.reduced else {}
        by_site |= {f"site.{site.name}.{name}": value for name, value in own.items()}
    stage = scored[fit.primary.name]
    if len(fit.sites) > 1:
        stage.metrics |= by_site
        stage.as_stored |= {f"site.{fit.primary.name}.{name}" for name in stage.as_stored}
    behaviour(stage, cell, held.part)
    return stage


def _sealed(stage: Stage, cell: Cell, rows: SiteRows, scaffold: str | None) -> None:
    """Adds the sealed claims that belong to one site to a stage."""
    if rows.live:
        rows.here.on_trust("What the live predictor returned: it is scored as stored.")
    patches, here = rows.table("patches"), rows.here.about(f"site {rows.site.name}")
    causal_use(stage, cell, rows.part, patches, here)
    if "causal.pairs" in stage.metrics and patches is not None:
        flip_rates(stage, rows.part, patches, here)
    dynamics = Dynamics(stage, cell, rows)
    dynamics.one_step()
    dynamics.composition()
    commutativity(stage, cell, rows, dynamics.steps)
    dynamics.inverse(scaffold)
    if rows.on_trial:
        combinations(stage, cell, rows, dynamics.steps.kept, dynamics.readable)
        learned(stage, cell, rows, dynamics.steps, dynamics.paths)


CLOSURE = Method(
    rules=_RULES,
    sealed=(TEST,),
    gates=SHARED_GATES
    | INFORMATIVE_GATES
    | STATE_GATES
    | LEARNED_GATES
    | {"least_step": 0.1, "subspace_unexplained": 0.25, "behaviour": 0.8, "causal_effect": 0.1, "one_step_error": 0.5}
    | {"shared_ratio": 0.75, "composition_error": 0.5, "direct_gap": 0.5, "order_probe_gain": 0.2}
    | {"overwrite_slack": 0.01, "commutator_auroc": 0.8, "commutator_effect": 0.5, "inverse_error": 0.5},
    stages=_stages,
    summary=preset_summary,
)
