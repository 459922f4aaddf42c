"""The closure certificate's claims, and its stages in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Summary
from latentcert.audit.closure.algebra import Algebra
from latentcert.audit.closure.answers import behaviour, choose_scaffold
from latentcert.audit.closure.carrier import carrier_summary
from latentcert.audit.closure.caveats import caveats
from latentcert.audit.closure.commutators import commutativity
from latentcert.audit.closure.dynamics import Dynamics
from latentcert.audit.closure.guards import ByChange
from latentcert.audit.closure.parts import read_parts
from latentcert.audit.closure.patches import causal_use
from latentcert.audit.closure.primary import choose_primary
from latentcert.audit.closure.rows import Held, SiteRows
from latentcert.audit.closure.scales import changes_beyond_jitter
from latentcert.audit.closure.site import Fitting, Site, check_site, reader_sample
from latentcert.audit.closure.strata import state_available
from latentcert.audit.closure.whole_state import ByLevel, WholeState, changes_at_all
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.forest import Forest
from latentcert.audit.learned.events import learned_summary
from latentcert.audit.learned.measures import measures
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.gates import STATE_GATES
from latentcert.audit.verdicts import Decided, Rule, decide
from latentcert.schema.claim import Verdict

_TEST = "test"
_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")
_RULES = {
    "informative": Rule(DEVELOPMENT),
    **dict.fromkeys(_SEALED_CLAIMS, Rule(_TEST)),
    "inverse": Rule(_TEST, after=("one_step",)),
    "closure": Rule(_TEST, parts=("state_available", "one_step", "composition")),
}


@dataclass(frozen=True)
class _Version:
    """All that differs between method versions."""

    fitting: Fitting
    dynamics: type[Dynamics]
    caveats: Callable[[Stage, Cell, SiteRows, Mapping[str, Decided]], None] = lambda *_: None
    rehearses: bool = False
    refuses_other_metrics: bool = False
    """Else a stored metric that the manual does not define is taken on trust."""


@dataclass(frozen=True)
class _Fit:
    sites: list[Site]
    primary: Site
    scaffold: str | None
    algebra: Algebra


def _stages(version: _Version, cell: Cell) -> Iterator[tuple[str, Stage]]:
    parts, labels = read_parts(cell)
    train, dev = parts["train"], parts["dev"]
    fit = _check_fit(version, cell, train, dev, labels)
    development = _development(cell, fit.primary, len(labels))
    if version.rehearses and cell.unseal == "never" and dev.steps:
        held = Held(dev, [train], cell.bundle("scored", DEVELOPMENT), cell.about("scored", DEVELOPMENT), "dev/")
        stage, _ = _score(version, cell, fit, held, _under("dev.", held.evidence.facts["metrics"]))
        for name, claim in _decide(development, stage).items():
            if _RULES[name].stage == _TEST:
                stage.measure(name, float(claim.verdict == Verdict.SUPPORTED))
        development.metrics |= {f"dev.{name}": value for name, value in stage.metrics.items()}
    yield _complete(version, cell, DEVELOPMENT, development)
    if _TEST not in parts:
        return
    held = Held(parts[_TEST], [train, dev], cell.bundle("scored", _TEST), cell.about("scored", _TEST))
    stage, rows = _score(version, cell, fit, held, held.evidence.facts["metrics"])
    version.caveats(stage, cell, rows, _decide(development, stage))
    if cell.identity["source"]["kind"] == "learned":
        stage.metrics |= measures(cell, parts)
    yield _complete(version, cell, _TEST, stage)


def _check_fit(version: _Version, cell: Cell, train: Forest, dev: Forest, labels: list[str]) -> _Fit:
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    scaffold = choose_scaffold(train, dev)
    here.equal("the list of labels", facts["labels"] or [], labels)
    here.equal("the scaffold", facts["scaffold"], scaffold)
    here.equal("the model", facts["model"], train.bundle.facts["model"])
    sites = [check_site(cell, name, train, dev, scaffold, version.fitting) for name in train.bundle.facts["sites"]]
    allowed = choose_primary(cell, sites, dev)
    chosen = facts["primary"] if facts["primary"] in allowed else allowed[0]
    here.equal("the primary site", facts["primary"], chosen)
    (primary,) = (site for site in sites if site.name == chosen)
    for site in sites:
        if site.readout:
            site.readout.check_reader(partial(reader_sample, cell, site, dev, on_trial=site is primary))
    return _Fit(sites, primary, scaffold, Algebra(cell.protocol, [train, dev], len(labels)))


def _score(
    version: _Version, cell: Cell, fit: _Fit, held: Held, claimed: Mapping[str, float]
) -> tuple[Stage, SiteRows]:
    """The sealed claims on a held part, and the primary site's rows. `claimed` are its stored metrics."""
    scored, by_site = {}, dict[str, float]()
    for site in fit.sites:
        on_trial = site is fit.primary
        told = Claimed(held.evidence.facts["checks"], claimed)
        found = Stage(claimed=told if on_trial else Claimed(metrics=_under(f"site.{site.name}.", claimed)))
        rows = SiteRows(cell, site, held, fit.algebra, on_trial)
        _sealed(found, version, cell, rows, fit.scaffold)
        scored[site.name] = found, rows
        by_site |= {f"site.{site.name}.{name}": value for name, value in found.metrics.items()}
    stage, rows = scored[fit.primary.name]
    if len(fit.sites) > 1:
        stage.metrics |= by_site
    behaviour(stage, cell, held.part)
    return stage, rows


def _under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def _decide(*stages: Stage) -> dict[str, Decided]:
    checks = {claim: stage.outcomes(claim) for stage in stages for claim in stage.checks}
    return decide(_RULES, checks, (DEVELOPMENT, _TEST))


def _complete(version: _Version, cell: Cell, name: str, stage: Stage) -> tuple[str, Stage]:
    if version.refuses_other_metrics:
        given = {metric for part in cell.parts for metric in cell.bundle("loaded", part).facts.get("measures", {})}
        for metric in sorted(cell.bundle("scored", name).facts["metrics"].keys() - stage.metrics.keys() - given):
            cell.about("scored", name).fault(f"metric {metric} is not one that the method gives here")
    return name, stage


def _development(cell: Cell, site: Site, states: int) -> Stage:
    stage, scales = Stage(), site.scales
    for name, length in (("spread", scales.spread), ("displacement", scales.displacement)):
        ratio = min(length / scales.rounding, 1e18) if scales.norm and length else 0.0
        stage.check("informative", f"{name}_over_rounding", ratio, ">", cell.gates["rounding_ratio"], "ours")
    stage.measure("chart.rank", scales.source_rank)
    stage.measure("displacement.rms", scales.displacement)
    stage.measure("displacement.rounding", scales.rounding)
    stage.measure("states", states or None)
    stage.measure("one_step.dev", site.dev_error())
    return stage


def _sealed(stage: Stage, version: _Version, cell: Cell, rows: SiteRows, scaffold: str | None) -> None:
    site, probe = rows.site, rows.probe()
    if rows.live:
        rows.here.on_trust("What the live predictor returned: it is scored as stored.")
    state_available(stage, cell, site.readout, rows.part, probe, rows.train)
    causal_use(stage, cell, rows.part, rows.table("patches"), rows.here.about(f"site {site.name}"))
    dynamics = version.dynamics(stage, cell, rows, probe)
    dynamics.one_step()
    dynamics.composition()
    commutativity(stage, cell, rows, dynamics.steps)
    dynamics.inverse(scaffold)


def _summary(cells: list[Outcome]) -> Summary:
    summarise = {"carrier": carrier_summary, "learned": learned_summary}.get(cells[0].identity["source"]["kind"])
    return summarise(cells) if summarise else Summary()


_FIRST = Method(
    rules=_RULES,
    sealed=(_TEST,),
    gates=SHARED_GATES
    | {"rounding_ratio": 1.0, "probe": 0.8, "behaviour": 0.8, "causal_effect": 0.1, "one_step_error": 0.5}
    | {"shared_ratio": 0.75, "composition_error": 0.5, "direct_gap": 0.5, "order_probe_gain": 0.2}
    | {"overwrite_slack": 0.01, "commutator_auroc": 0.8, "commutator_effect": 0.5, "inverse_error": 0.5},
    stages=partial(_stages, _Version(Fitting(WholeState, changes_at_all), ByLevel)),
    summary=_summary,
)

_SECOND = replace(
    _FIRST,
    gates=_FIRST.gates | STATE_GATES | {"least_step": 0.1},
    stages=partial(
        _stages,
        _Version(
            Fitting(ByVariable, changes_beyond_jitter, lambda cell: cell.gates["least_step"]),
            ByChange,
            caveats=caveats,
            rehearses=True,
            refuses_other_metrics=True,
        ),
    ),
)

CLOSURE = {1: _FIRST, 2: _SECOND}
"""By method version."""
