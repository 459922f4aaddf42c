"""Scoring a closure study: the development stage, and then every claim at every site on the held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import polars as pl

from latentcert.checks.arrays import prefixed
from latentcert.checks.check import ChecksAndMetrics, joined
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.method import OPEN_PARTS
from latentcert.trajectories.closure.algebra import Algebra
from latentcert.trajectories.closure.composition import composition_checks
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvaluation, SiteEvidence, endpoints_for
from latentcert.trajectories.closure.figures import held_figures
from latentcert.trajectories.closure.fitting import forests
from latentcert.trajectories.closure.guards import excused
from latentcert.trajectories.closure.held_out import judge_held_out
from latentcert.trajectories.closure.language import behaviour_checks, causal_checks, patch_rows
from latentcert.trajectories.closure.level import is_readable, level_checks
from latentcert.trajectories.closure.on_the_state import state_findings, try_site
from latentcert.trajectories.closure.one_step import action_table, map_table, one_step_checks
from latentcert.trajectories.closure.relations import (
    commutativity_checks,
    commutator_rows,
    inverse_checks,
    round_trip_rows,
)
from latentcert.trajectories.closure.remarks import development_notes, held_notes, held_remarks, subspace_caveat
from latentcert.trajectories.closure.settings import OpenedClosure
from latentcert.trajectories.closure.sites import Fitted
from latentcert.trajectories.closure.subspace import ProjectedForest, subspace_checks
from latentcert.trajectories.closure.words import word_checks
from latentcert.trajectories.probes import informative_checks


@dataclass(frozen=True)
class ScoringContext:
    """An opened cell, with its stored fit and parts decoded into closure's own types."""

    opened: OpenedClosure
    held: str = "test"
    """The name of the part that is judged, which is `dev` in a rehearsal."""

    @cached_property
    def fitted(self) -> Fitted:
        """The scales, maps and probes of every site."""
        return Fitted.from_bundle(self.opened.fitted)

    @cached_property
    def parts(self) -> dict[str, ProjectedForest]:
        """The opened parts by name, each seen through the sites' subspaces."""
        return forests(self.opened.cell, self.opened.parts, self.fitted.subspaces)

    @cached_property
    def algebra(self) -> Algebra:
        """What the protocol, `train` and `dev` say of how the actions combine."""
        return Algebra.implied(self.opened.cell.protocol, [self.parts["train"], self.parts["dev"]], self.fitted.labels)

    def evaluation(self, site: str) -> SiteEvaluation:
        """The maker of one site's evidence on the held part. A user's predictor is judged at the primary site alone."""
        fit, held, primary = self.fitted.sites[site], self.parts[self.held], site == self.fitted.primary
        endpoints = endpoints_for(fit, held, self.opened.cell.live_model) if primary else Endpoints(fit)
        known = tuple(self.parts[name] for name in OPEN_PARTS if name != self.held)
        return SiteEvaluation(site, fit, endpoints, self.algebra, self.fitted.labels, known, held)

    def site_evidence(self, evaluation: SiteEvaluation, tables: Mapping[str, pl.DataFrame | None]) -> SiteEvidence:
        """One site's evidence, from those of these tables that exist."""
        present = {name: rows for name, rows in tables.items() if rows is not None}
        return SiteEvidence(self.opened.cell, evaluation, present)


def score_development(context: ScoringContext) -> Findings:
    """Check the claim `informative` at the primary site, and report the fits, from `train` and `dev` alone."""
    opened = context.opened
    fit = context.fitted.sites[context.fitted.primary]
    checks, metrics = informative_checks(
        opened.cell.gates, fit.scales.spread, fit.scales.displacement, fit.scales.rounding
    )
    errors = [min(fit.map(action).dev_errors) for action in fit.scored if fit.map(action).dev_errors]
    checks, metrics = joined(subspace_checks(fit.subspace, fit.subspace_variance), (checks, metrics))
    return Findings(
        checks={"informative": checks},
        metrics={"chart.rank": fit.scales.source_rank}
        | metrics
        | {"states": len(context.fitted.labels) or None, "one_step.dev": fmean(errors) if errors else None},
        exhibits=map_table(opened.cell, fit),
        notes=development_notes(opened.cell, context.fitted, context.parts["train"]),
        caveats=subspace_caveat(opened.cell, fit),
    )


def score_held(context: ScoringContext) -> Findings:
    """Check every sealed claim on the held part. The primary site's checks count, and other sites add metrics."""
    opened, found = context.opened, Findings()
    test, sites = context.parts[context.held], context.fitted.sites
    by_site: dict[str, dict[str, list[Check]]] = {site: {} for site in sites}
    for site in opened.scheduler.counting(list(sites), "Scoring sites"):
        for claim, (checks, metrics) in _judge_site(context, site, found).items():
            by_site[site][claim] = checks
            if site == context.fitted.primary:
                found.checks[claim] = checks
                found.metrics |= metrics
            if len(sites) > 1:
                found.metrics |= {f"site.{site}.{name}": value for name, value in metrics.items()}
        if len(sites) > 1:
            _, metrics = subspace_checks(sites[site].subspace, sites[site].subspace_variance)
            found.metrics |= {f"site.{site}.{name}": value for name, value in metrics.items()}
    found.checks["behaviour"], metrics = behaviour_checks(opened.cell, test)
    found.metrics |= metrics | test.bundle.facts.get("measures", {})
    found.exhibits[:0] = held_figures(opened.cell, context.fitted, found, by_site)
    found.exhibits += action_table(opened.cell, context.fitted, found)
    found.remarks = held_remarks(opened.cell, context.fitted, found)
    judge_held_out(stored_evidence(context, found, context.fitted.primary), found)
    found.notes = held_notes(test, found, len(sites[context.fitted.primary].scored))
    return found


def _judge_site(context: ScoringContext, site: str, found: Findings) -> dict[str, ChecksAndMetrics]:
    """Make one site's evidence, add it to `found`, and return each claim's checks and metrics."""
    cell, evaluation = context.opened.cell, context.evaluation(site)
    steps = evaluation.step_rows()
    tables = {
        "probe": evaluation.probe_rows(),
        "steps": steps,
        "paths": evaluation.path_rows(),
        "round_trips": round_trip_rows(evaluation),
        "commutators": commutator_rows(cell, evaluation, steps),
        "patches": patch_rows(cell, context.parts[context.held], site, evaluation.fit, context.opened.scheduler),
    }
    evidence = context.site_evidence(evaluation, tables)
    found.tables |= {f"{name}/{site}": rows for name, rows in evidence.tables.items()}
    found.arrays |= prefixed("predicted", evaluation.endpoints.recordings())
    headline = _judge_headline(evidence, site == context.fitted.primary, found)
    return {
        "state_available": headline["state_available"],
        "causal_use": causal_checks(cell, tables["patches"]),
        "one_step": headline["one_step"],
        "composition": headline["composition"],
        "commutativity": commutativity_checks(cell, tables["commutators"]),
        "inverse": inverse_checks(evidence, context.fitted.scaffold),
    }


def _judge_headline(evidence: SiteEvidence, is_primary: bool, found: Findings) -> dict[str, ChecksAndMetrics]:
    """The checks and metrics of the headline's parts at one site.

    The state's change and long words are dear, so they are tried at the primary site alone. Their evidence goes into
    `found`.
    """
    tried = try_site(evidence) if is_primary else None
    level = level_checks(evidence, tried.evidence.excusable if tried else None)
    readable = is_readable(level[0])
    parts = {
        "state_available": level,
        "one_step": one_step_checks(evidence, readable),
        "composition": composition_checks(evidence, readable),
    }
    if tried:
        tried.store(found)
        found.exhibits += tried.exhibits(evidence.cell.gates) if readable else []
    if is_primary:
        error = parts["composition"][0][0]
        if error.value is not None and error.value < error.threshold:
            of_words, rows = word_checks(evidence)
            parts["composition"] = joined(parts["composition"], of_words)
            found.tables |= {} if rows is None else {f"words/{evidence.evaluation.site}": rows}
        for claim, more in state_findings(evidence, tried, level[0], readable).items():
            if claim != "composition" or error.value is not None:
                parts[claim] = joined(parts[claim], more)
    for claim in ("one_step", "composition"):
        parts[claim] = excused(evidence, parts[claim][0]), parts[claim][1]
    return parts


def stored_evidence(context: ScoringContext, found: Findings, site: str) -> SiteEvidence:
    """One site's evidence, from findings that were scored earlier."""
    named = {name.partition("/"): rows for name, rows in found.tables.items()}
    return context.site_evidence(context.evaluation(site), {n: rows for (n, _, s), rows in named.items() if s == site})
