"""The closure certificate's claims, and its stages in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Summary
from latentcert.audit.closure.algebra import Algebra
from latentcert.audit.closure.answers import behaviour, choose_scaffold
from latentcert.audit.closure.bounds import Bounds
from latentcert.audit.closure.carrier import carrier_summary
from latentcert.audit.closure.caveats import caveats
from latentcert.audit.closure.commutators import commutativity
from latentcert.audit.closure.dynamics import Dynamics
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.guards import ByChange
from latentcert.audit.closure.parts import read_parts
from latentcert.audit.closure.patches import causal_use, flip_rates
from latentcert.audit.closure.primary import choose_primary
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.closure.scales import changes_beyond_jitter
from latentcert.audit.closure.site import Fitting, Site, check_site, reader_sample
from latentcert.audit.closure.strata import state_available
from latentcert.audit.closure.subspaces import Reduced, check_subspace
from latentcert.audit.closure.whole_state import ByLevel, WholeState, changes_at_all
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.forest import Forest
from latentcert.audit.held import TEST, Held, add_rehearsal, decide_opened, refuse_other_metrics, under
from latentcert.audit.informative import INFORMATIVE_GATES, informative
from latentcert.audit.learned.events import learned_summary
from latentcert.audit.learned.measures import measures
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.gates import STATE_GATES
from latentcert.audit.verdicts import Decided, Rule

_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_SEALED_CLAIMS, Rule(TEST)),
    "inverse": Rule(TEST, after=("one_step",)),
    "closure": Rule(TEST, parts=("state_available", "one_step", "composition")),
}


@dataclass(frozen=True)
class _Version:
    """All that differs between method versions."""

    fitting: Fitting
    dynamics: type[Dynamics]
    caveats: Callable[[Stage, Cell, SiteRows, Walked, Mapping[str, Decided]], None] = lambda *_: None
    rehearses: bool = False
    counts_flips: bool = False
    refuses_other_metrics: bool = False
    """Else a stored metric that the manual does not define is taken on trust."""


@dataclass(frozen=True)
class _Fit:
    sites: list[Site]
    primary: Site
    scaffold: str | None
    algebra: Algebra


def _stages(version: _Version, cell: Cell) -> Iterator[tuple[str, Stage]]:
    whole, labels = read_parts(cell)
    reduced = _check_subspaces(version.fitting, cell, whole["train"])
    subspaces = {name: each.subspace for name, each in reduced.items() if each}
    parts = {name: part.within(subspaces) for name, part in whole.items()}
    train, dev = parts["train"], parts["dev"]
    fit = _check_fit(version, cell, train, dev, labels, reduced)
    development = _development(cell, fit.primary, len(labels))
    if version.rehearses and cell.unseal == "never" and dev.steps:
        add_rehearsal(_RULES, development, _score(version, cell, fit, Held.rehearsal(cell, parts))[0])
    yield _complete(version, cell, DEVELOPMENT, development)
    if TEST not in parts:
        return
    stage, primary = _score(version, cell, fit, Held.test(cell, parts))
    version.caveats(stage, cell, primary.rows, primary.steps, decide_opened(_RULES, development, stage))
    if cell.identity["source"]["kind"] == "learned":
        stage.metrics |= measures(cell, whole)
    yield _complete(version, cell, TEST, stage)


def _check_subspaces(fitting: Fitting, cell: Cell, train: Forest) -> dict[str, Reduced | None]:
    """For each site, in order."""
    setting, acting = fitting.subspace(cell), fitting.acting(train)
    with cell.about("fitted").reading():
        return {name: check_subspace(cell, name, setting, train, acting) for name in train.bundle.facts["sites"]}


def _check_fit(
    version: _Version, cell: Cell, train: Forest, dev: Forest, labels: list[str], reduced: Mapping[str, Reduced | None]
) -> _Fit:
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    scaffold = choose_scaffold(train, dev)
    here.equal("the list of labels", facts["labels"] or [], labels)
    here.equal("the scaffold", facts["scaffold"], scaffold)
    here.equal("the model", facts["model"], train.bundle.facts["model"])
    sites = [check_site(cell, name, train, dev, scaffold, version.fitting, each) for name, each in reduced.items()]
    allowed = choose_primary(cell, sites, dev)
    chosen = facts["primary"] if facts["primary"] in allowed else allowed[0]
    here.equal("the primary site", facts["primary"], chosen)
    (primary,) = (site for site in sites if site.name == chosen)
    for site in sites:
        if site.readout:
            site.readout.check_reader(partial(reader_sample, cell, site, dev, on_trial=site is primary))
    return _Fit(sites, primary, scaffold, Algebra(cell.protocol, [train, dev], len(labels)))


def _score(version: _Version, cell: Cell, fit: _Fit, held: Held) -> tuple[Stage, Dynamics]:
    """The sealed claims on a held part, and the primary site's rows."""
    scored, by_site = {}, dict[str, float]()
    for site in fit.sites:
        on_trial = site is fit.primary
        told = held.claimed if on_trial else Claimed(metrics=under(f"site.{site.name}.", held.claimed.metrics))
        found = Stage(claimed=told)
        rows = SiteRows(cell, site, held, fit.algebra, on_trial)
        scored[site.name] = found, _sealed(found, version, cell, rows, fit.scaffold)
        own = found.metrics | (site.reduced.metrics if site.reduced else {})
        by_site |= {f"site.{site.name}.{name}": value for name, value in own.items()}
    stage, primary = scored[fit.primary.name]
    if len(fit.sites) > 1:
        stage.metrics |= by_site
    behaviour(stage, cell, held.part)
    return stage, primary


def _complete(version: _Version, cell: Cell, name: str, stage: Stage) -> tuple[str, Stage]:
    if version.refuses_other_metrics:
        refuse_other_metrics(cell, name, stage)
    return name, stage


def _development(cell: Cell, site: Site, states: int) -> Stage:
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


def _sealed(stage: Stage, version: _Version, cell: Cell, rows: SiteRows, scaffold: str | None) -> Dynamics:
    site, probe = rows.site, rows.probe()
    if rows.live:
        rows.here.on_trust("What the live predictor returned: it is scored as stored.")
    state_available(stage, cell, site.readout, rows.part, probe, rows.train)
    patches, here = rows.table("patches"), rows.here.about(f"site {site.name}")
    causal_use(stage, cell, rows.part, patches, here)
    if version.counts_flips and "causal.pairs" in stage.metrics and patches is not None:
        flip_rates(stage, rows.part, patches, here)
    dynamics = version.dynamics(stage, cell, rows, probe)
    dynamics.one_step()
    dynamics.composition()
    commutativity(stage, cell, rows, dynamics.steps)
    dynamics.inverse(scaffold)
    return dynamics


def _summary(cells: list[Outcome]) -> Summary:
    summarise = {"carrier": carrier_summary, "learned": learned_summary}.get(cells[0].identity["source"]["kind"])
    return summarise(cells) if summarise else Summary()


_FIRST = Method(
    rules=_RULES,
    sealed=(TEST,),
    gates=SHARED_GATES
    | INFORMATIVE_GATES
    | {"probe": 0.8, "behaviour": 0.8, "causal_effect": 0.1, "one_step_error": 0.5}
    | {"shared_ratio": 0.75, "composition_error": 0.5, "direct_gap": 0.5, "order_probe_gain": 0.2}
    | {"overwrite_slack": 0.01, "commutator_auroc": 0.8, "commutator_effect": 0.5, "inverse_error": 0.5},
    stages=partial(_stages, _Version(Fitting(WholeState, changes_at_all), ByLevel)),
    summary=_summary,
)

_SECOND = replace(
    _FIRST,
    gates=_FIRST.gates | STATE_GATES | {"least_step": 0.1, "subspace_unexplained": 0.25},
    stages=partial(
        _stages,
        _Version(
            Fitting(
                ByVariable.of_rows,
                changes_beyond_jitter,
                lambda cell: cell.gates["least_step"],
                lambda cell: cell.protocol["subspace"],
                Bounds(radius_starts=256, starts=500, dev_walks=500, pairs=128, direct_in_stages=True),
            ),
            ByChange,
            caveats=caveats,
            rehearses=True,
            counts_flips=True,
            refuses_other_metrics=True,
        ),
    ),
)

CLOSURE = {1: _FIRST, 2: _SECOND}
"""By method version."""
