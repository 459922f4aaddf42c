"""The closure certificate's claims, and its stages in order."""

from collections.abc import Iterator

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Outcome, Summary
from latentcert.audit.closure.algebra import Algebra
from latentcert.audit.closure.answers import behaviour, choose_scaffold
from latentcert.audit.closure.carrier import carrier_summary
from latentcert.audit.closure.commutators import commutativity
from latentcert.audit.closure.dynamics import Dynamics
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.parts import read_parts
from latentcert.audit.closure.patches import causal_use
from latentcert.audit.closure.primary import choose_primary
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.closure.site import Site, check_site
from latentcert.audit.closure.state import state_available
from latentcert.audit.figures import Stage
from latentcert.audit.learned.events import learned_summary
from latentcert.audit.learned.measures import measures
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.verdicts import Rule

_TEST = "test"


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    parts, labels = read_parts(cell)
    train, dev = parts["train"], parts["dev"]
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    scaffold = choose_scaffold(train, dev)
    here.equal("the list of labels", facts["labels"] or [], labels)
    here.equal("the scaffold", facts["scaffold"], scaffold)
    here.equal("the model", facts["model"], train.bundle.facts["model"])
    sites = [check_site(cell, name, train, dev, scaffold) for name in train.bundle.facts["sites"]]
    allowed = choose_primary(cell, sites, dev)
    chosen = facts["primary"] if facts["primary"] in allowed else allowed[0]
    here.equal("the primary site", facts["primary"], chosen)
    (primary,) = (site for site in sites if site.name == chosen)
    yield DEVELOPMENT, _development(cell, primary, len(labels))
    if _TEST not in parts:
        return
    algebra = Algebra(cell.protocol, [train, dev], len(labels))
    stage = Stage()
    for site in sites:
        found = _sealed(cell, SiteRows(cell, site, parts, algebra, on_trial=site is primary), scaffold)
        if site is primary:
            stage.checks = found.checks
            stage.metrics |= found.metrics
        if len(sites) > 1:
            stage.metrics |= {f"site.{site.name}.{name}": value for name, value in found.metrics.items()}
    behaviour(stage, cell, parts[_TEST])
    if cell.identity["source"]["kind"] == "learned":
        stage.metrics |= measures(cell, parts)
    yield _TEST, stage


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


def _sealed(cell: Cell, rows: SiteRows, scaffold: str | None) -> Stage:
    stage, site = Stage(), rows.site
    if rows.live:
        rows.here.on_trust("What the live predictor returned: it is scored as stored.")
    state_available(stage, cell, rows.test, rows.probe(), rows.parts["train"])
    patches = rows.evidence.tables.get(f"patches/{site.name}")
    causal_use(stage, cell, rows.test, patches, rows.here.about(f"site {site.name}"))
    available, stored = stage.passes("state_available"), rows.evidence.facts["checks"]
    dynamics = Dynamics(stage, site, rows.parts["train"], rows.test, cell.gates, cell.seed, available, stored)
    steps, paths, trips = (
        Walked.of(table, site.scales, cell.protocol["error"])
        for table in (rows.steps(), rows.paths(), rows.round_trips())
    )
    dynamics.one_step(steps, rows.live)
    dynamics.composition(paths)
    commutativity(stage, cell, rows, steps)
    dynamics.inverse(trips, rows.inverses(), scaffold)
    return stage


def _summary(cells: list[Outcome]) -> Summary:
    summarise = {"carrier": carrier_summary, "learned": learned_summary}.get(cells[0].identity["source"]["kind"])
    return summarise(cells) if summarise else Summary()


_SEALED_CLAIMS = ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity")

_FIRST = Method(
    rules={
        "informative": Rule(DEVELOPMENT),
        **dict.fromkeys(_SEALED_CLAIMS, Rule(_TEST)),
        "inverse": Rule(_TEST, after=("one_step",)),
        "closure": Rule(_TEST, parts=("state_available", "one_step", "composition")),
    },
    sealed=(_TEST,),
    gates=SHARED_GATES
    | {"rounding_ratio": 1.0, "probe": 0.8, "behaviour": 0.8, "causal_effect": 0.1, "one_step_error": 0.5}
    | {"shared_ratio": 0.75, "composition_error": 0.5, "direct_gap": 0.5, "order_probe_gain": 0.2}
    | {"overwrite_slack": 0.01, "commutator_auroc": 0.8, "commutator_effect": 0.5, "inverse_error": 0.5},
    stages=_stages,
    summary=_summary,
)

CLOSURE = {1: _FIRST, 2: _FIRST}
"""By method version."""
