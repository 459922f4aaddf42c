"""The closure certificate's claims, and its stages in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from latentcert.audit.cell import SHARED_GATES, Cell, Method
from latentcert.audit.closure.algebra import Algebra
from latentcert.audit.closure.answers import behaviour, choose_scaffold
from latentcert.audit.closure.caveats import caveats
from latentcert.audit.closure.commutators import commutativity
from latentcert.audit.closure.dynamics import Dynamics
from latentcert.audit.closure.parts import read_parts
from latentcert.audit.closure.patches import causal_use, flip_rates
from latentcert.audit.closure.primary import choose_primary
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.closure.site import Site, acting_actions, check_site, reader_sample
from latentcert.audit.closure.strata import state_available
from latentcert.audit.closure.subspaces import Reduced, check_subspace
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.forest import Forest
from latentcert.audit.held import TEST, Held, add_rehearsal, decide_opened, under
from latentcert.audit.informative import INFORMATIVE_GATES, informative
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.stages import preset_summary
from latentcert.audit.state.gates import STATE_GATES
from latentcert.audit.verdicts import Rule

_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_SEALED_CLAIMS, Rule(TEST)),
    "inverse": Rule(TEST, after=("one_step",)),
    "closure": Rule(TEST, parts=("state_available", "one_step", "composition")),
}


@dataclass(frozen=True)
class _Fit:
    sites: list[Site]
    primary: Site
    scaffold: str | None
    algebra: Algebra


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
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


def _check_subspaces(cell: Cell, train: Forest) -> dict[str, Reduced | None]:
    """For each site, in order."""
    setting, acting = cell.protocol["subspace"], acting_actions(train)
    with cell.about("fitted").reading():
        return {name: check_subspace(cell, name, setting, train, acting) for name in train.bundle.facts["sites"]}


def _check_fit(
    cell: Cell, train: Forest, dev: Forest, labels: list[str], reduced: Mapping[str, Reduced | None]
) -> _Fit:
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


def _score(cell: Cell, fit: _Fit, held: Held) -> tuple[Stage, Dynamics]:
    """The sealed claims on a held part, and the primary site's rows."""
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


def _sealed(stage: Stage, cell: Cell, rows: SiteRows, scaffold: str | None) -> Dynamics:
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
