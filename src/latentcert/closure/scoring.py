"""The two stages of a closure study: development, and the test rows."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import polars as pl

from latentcert.claims.checks import all_pass
from latentcert.claims.findings import Findings
from latentcert.closure.algebra import Algebra
from latentcert.closure.claims.behaviour import behaviour_checks
from latentcert.closure.claims.causal import causal_checks, patch_rows
from latentcert.closure.claims.commutativity import commutativity_checks, commutator_rows
from latentcert.closure.claims.composition import composition_checks
from latentcert.closure.claims.informative import informative_checks
from latentcert.closure.claims.inverse import inverse_checks, round_trip_rows
from latentcert.closure.claims.one_step import one_step_checks
from latentcert.closure.claims.shared import ChecksAndMetrics
from latentcert.closure.claims.state import probe_rows, state_checks
from latentcert.closure.endpoints import Endpoints, endpoints_for
from latentcert.closure.evidence import SiteEvaluation
from latentcert.closure.figures import held_figures
from latentcert.closure.fitted import Fitted
from latentcert.closure.fitting import forests
from latentcert.closure.forest import Forest
from latentcert.closure.notes import development_notes, held_notes, held_remarks
from latentcert.closure.settings import OpenedClosure
from latentcert.closure.tables import action_table, map_table


@dataclass(frozen=True)
class ScoringContext:
    """An opened cell, in closure's own types."""

    opened: OpenedClosure

    @cached_property
    def fitted(self) -> Fitted:
        return Fitted.from_bundle(self.opened.fitted)

    @cached_property
    def parts(self) -> dict[str, Forest]:
        return forests(self.opened.cell, self.opened.parts)

    @cached_property
    def algebra(self) -> Algebra:
        return Algebra.implied(self.opened.cell.protocol, [self.parts["train"], self.parts["dev"]], self.fitted.labels)

    def evaluation(self, site: str) -> SiteEvaluation:
        fit, test = self.fitted.sites[site], self.parts["test"]
        endpoints = (
            endpoints_for(fit, test, self.opened.cell.live_model) if site == self.fitted.primary else Endpoints(fit)
        )
        return SiteEvaluation(
            site, fit, endpoints, self.algebra, self.fitted.labels, (self.parts["train"], self.parts["dev"]), test
        )


def score_development(opened: OpenedClosure) -> Findings:
    context = ScoringContext(opened)
    fit = context.fitted.sites[context.fitted.primary]
    checks, metrics = informative_checks(opened.cell, fit.scales)
    errors = [min(fit.map(action).dev_errors) for action in fit.scored if fit.map(action).dev_errors]
    return Findings(
        checks={"informative": checks},
        metrics=metrics
        | {"states": len(context.fitted.labels) or None, "one_step.dev": fmean(errors) if errors else None},
        exhibits=map_table(opened.cell, fit),
        notes=development_notes(opened.cell, context.fitted, context.parts["train"]),
    )


def score_test(opened: OpenedClosure) -> Findings:
    context, found = ScoringContext(opened), Findings()
    test, sites = context.parts["test"], context.fitted.sites
    for site in opened.scheduler.counting(list(sites), "Scoring sites"):
        for claim, (checks, metrics) in _judge_site(context, site, found).items():
            if site == context.fitted.primary:
                found.checks[claim] = checks
                found.metrics |= metrics
            if len(sites) > 1:
                found.metrics |= {f"site.{site}.{name}": value for name, value in metrics.items()}
    found.checks["behaviour"], metrics = behaviour_checks(opened.cell, test)
    found.metrics |= metrics | test.bundle.facts.get("measures", {})
    found.exhibits = held_figures(opened.cell, context.fitted, found) + action_table(opened.cell, context.fitted, found)
    found.remarks = held_remarks(opened.cell, context.fitted, found)
    found.notes = held_notes(test, found)
    return found


def _judge_site(context: ScoringContext, site: str, found: Findings) -> dict[str, ChecksAndMetrics]:
    """One site's checks and figures. Its evidence goes into `found`."""
    cell, evaluation = context.opened.cell, context.evaluation(site)
    probes = probe_rows(evaluation.held, site, evaluation.fit, evaluation.labels)
    steps, paths, trips = evaluation.step_rows(), evaluation.path_rows(), round_trip_rows(evaluation)
    commutators = commutator_rows(cell, evaluation, steps)
    patches = patch_rows(cell, evaluation.held, site, evaluation.fit, context.opened.scheduler)
    evidence = {
        "probe": probes,
        "steps": steps,
        "paths": paths,
        "round_trips": trips,
        "commutators": commutators,
        "patches": patches,
    }
    found.tables |= {f"{name}/{site}": rows for name, rows in evidence.items() if rows is not None}
    found.arrays |= evaluation.endpoints.recordings()

    state = state_checks(cell, evaluation.held, probes, context.parts["train"])
    available = all_pass(state[0])
    return {
        "state_available": state,
        "causal_use": causal_checks(cell, patches),
        "one_step": one_step_checks(cell, evaluation, steps, available),
        "composition": composition_checks(cell, evaluation.fit, paths, available),
        "commutativity": commutativity_checks(cell, commutators),
        "inverse": inverse_checks(cell, evaluation, trips, context.fitted.scaffold),
    }


def step_losses(opened: OpenedClosure) -> pl.DataFrame:
    """Each kept test step's relative error, named by all that says which step it is."""
    context = ScoringContext(opened)
    metric, table = context.fitted.sites[context.fitted.primary].scales.metric("relative"), context.parts["test"].table
    steps = opened.earlier["test"].tables[f"steps/{context.fitted.primary}"]
    steps = steps.filter(~steps["repeat"].to_numpy() & metric.counts(steps["moved"].to_numpy()))
    naming = pl.concat_str(pl.col("^(id|text|action.*|state.*)$").cast(pl.String), separator="|")
    return table[steps["row"]].select(
        "unit", item=naming, loss=steps.get_column("map", default=steps["moved"]) / steps["moved"]
    )
