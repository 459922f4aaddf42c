"""The two stages of a closure study: development, and the test rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import polars as pl

from latentcert.checks.arrays import prefixed
from latentcert.checks.check import ChecksAndMetrics, all_pass, joined
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.ridge import TIED_ERROR
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.method import OPEN_PARTS
from latentcert.stored.predictions import as_predictions, item_name
from latentcert.trajectories.closure.algebra import Algebra
from latentcert.trajectories.closure.composition import commutativity_checks, commutator_rows
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvaluation, SiteEvidence, endpoints_for
from latentcert.trajectories.closure.figures import action_table, held_figures, map_table
from latentcert.trajectories.closure.fitting import forests
from latentcert.trajectories.closure.language import behaviour_checks, causal_checks, flip_remark, patch_rows
from latentcert.trajectories.closure.live_model import LiveLanguageModel
from latentcert.trajectories.closure.one_step import inverse_checks, round_trip_rows
from latentcert.trajectories.closure.probes import subspace_caveat, subspace_checks
from latentcert.trajectories.closure.rules import FirstRules
from latentcert.trajectories.closure.settings import HEADLINE_PARTS, ClosureCell, OpenedClosure
from latentcert.trajectories.closure.sites import Fitted
from latentcert.trajectories.closure.subspace import ProjectedForest
from latentcert.trajectories.probes import informative_checks
from latentcert.trajectories.settings import site_note

_SAFE_ROUNDING_RATIO = 20
_GEOMETRIC = ("one_step", "composition", "commutativity", "inverse")
_TAUTOLOGY = "At the last block this is a tautology: nothing but the read-out follows the patch."
_READ_OUT = "At the last block this shows only that the read-out sees the subspace."


def development_notes(cell: ClosureCell, fitted: Fitted, train: Forest) -> list[str]:
    fit = fitted.sites[fitted.primary]
    notes = list(train.bundle.facts.get("notes", []))
    if len(fitted.sites) > 1:
        notes.append(site_note(fitted.primary, fixed=bool(cell.protocol.site)))
    smallest = min(fit.scales.spread, fit.scales.displacement)
    if 0 < smallest < _SAFE_ROUNDING_RATIO * fit.scales.rounding:
        notes.append(
            f"The representation varies by only {smallest / fit.scales.rounding:.3g} times the rounding noise of its "
            "dtype, so rounding may move every figure. Capture or save it in float32."
        )
    for reason in dict.fromkeys(fit.left_out.values()):
        actions = [action for action, why in fit.left_out.items() if why == reason]
        notes.append(f"Not scored, because each {reason}: {listed(actions)}.")
    if not fit.probes:
        notes.append("Without state labels, a code for the last action alone would pass the geometric claims too.")
    notes += fit.state.notes() if fit.state else []
    if fitted.labels and len(fitted.labels) <= fit.scales.source_rank + 1:
        notes.append(
            f"There are {len(fitted.labels)} states and the starts have rank {fit.scales.source_rank}, so an affine "
            "map has room to be a look-up table of states."
        )
    if fitted.scaffold:
        notes.append(f'The wording of inverse prompts, chosen on dev, is "{fitted.scaffold}".')
    return notes + _simplest_family(cell, fitted)


def _simplest_family(cell: ClosureCell, fitted: Fitted) -> list[str]:
    fit = fitted.sites[fitted.primary]
    errors = [fit.map(action).dev_errors for action in fit.scored]
    if errors and all(errors):
        for rank, column in zip(cell.protocol.ranks, zip(*errors, strict=True), strict=True):
            if max(column) < cell.gates.one_step_error:
                error = f"{fmean(column):.3g}" if fmean(column) >= TIED_ERROR else f"under {TIED_ERROR:g}"
                return [f"On dev, the lowest rank at which every action meets the gate is {rank} (mean error {error})."]
    return []


def held_remarks(cell: ClosureCell, fitted: Fitted, found: Findings) -> dict[str, str]:
    remarks = {}
    if not all_pass(found.checks["state_available"]):
        geometric = [name for name in _GEOMETRIC if all_pass(found.checks[name])]
        remarks = dict.fromkeys(geometric, "This is geometry only: the state is not shown to be in the representation.")
    names = {made.name for made in found.checks["one_step"]}
    if all_pass(found.checks["one_step"]) and "error" in names and "beats_translation" not in names:
        simplest = "The simplest family that meets the gate is a plain translation."
        remarks["one_step"] = f"{simplest} {remarks.get('one_step', '')}".strip()
    if (left_out := fitted.sites[fitted.primary].left_out) and all_pass(found.checks["one_step"]):
        unscored = f"That leaves out {listed(list(left_out))}, with no change to predict."
        remarks["one_step"] = f"{remarks.get('one_step', '')} {unscored}".strip()
        remarks |= {"closure": unscored} if all(all_pass(found.checks[name]) for name in HEADLINE_PARTS) else {}
    causal = [flip_remark(found.metrics)]
    at_the_end = isinstance(cell.live_model, LiveLanguageModel) and fitted.primary == cell.live_model.last_site
    if at_the_end and all_pass(found.checks["causal_use"]):
        causal.append(_READ_OUT if fitted.sites[fitted.primary].subspace else _TAUTOLOGY)
    return remarks | ({"causal_use": " ".join(causal).strip()} if any(causal) else {})


def held_notes(test: Forest, found: Findings, stored_note: str) -> list[str]:
    notes = list(test.bundle.facts.get("notes", []))
    if repeats := found.metrics.get("one_step.left_out.repeats"):
        notes.append(f"{repeats:,.0f} test steps repeat a train or dev start. They and their paths are left out.")
    if unseen := found.metrics.get("probe.left_out.unseen"):
        notes.append(
            f"{unseen:,.0f} test rows have a label that no training row has. The state's checks leave them out."
        )
    if found.metrics.get("one_step.control.fitted") is not None:
        notes.append(
            "The claims are about your own predictor; the fitted maps are the control named fitted. "
            "latentcert cannot tell whether that predictor was trained on the test rows."
        )
    if test.bundle.under("predicted"):
        notes.append(stored_note)
    if test.has("final_token"):
        notes.append(f"The prompts end with the token {listed(test.table['final_token'].unique().sort().to_list())}.")
    return notes


@dataclass(frozen=True)
class ScoringContext:
    """An opened cell, in closure's own types."""

    rules: FirstRules
    opened: OpenedClosure
    held: str = "test"
    """The part on trial. It is `dev` in a rehearsal."""

    @cached_property
    def fitted(self) -> Fitted:
        return Fitted.from_bundle(self.opened.fitted)

    @cached_property
    def parts(self) -> dict[str, ProjectedForest]:
        return forests(self.opened.cell, self.opened.parts, self.fitted.subspaces)

    @cached_property
    def algebra(self) -> Algebra:
        return Algebra.implied(self.opened.cell.protocol, [self.parts["train"], self.parts["dev"]], self.fitted.labels)

    def evaluation(self, site: str) -> SiteEvaluation:
        fit, held, primary = self.fitted.sites[site], self.parts[self.held], site == self.fitted.primary
        endpoints = endpoints_for(fit, held, self.opened.cell.live_model) if primary else Endpoints(fit)
        known = tuple(self.parts[name] for name in OPEN_PARTS if name != self.held)
        return SiteEvaluation(site, fit, endpoints, self.algebra, self.fitted.labels, known, held)

    def site_evidence(self, evaluation: SiteEvaluation, tables: Mapping[str, pl.DataFrame | None]) -> SiteEvidence:
        present = {name: rows for name, rows in tables.items() if rows is not None}
        return SiteEvidence(self.opened.cell, evaluation, present, self.rules.intervals)


def score_development(context: ScoringContext) -> Findings:
    opened = context.opened
    fit = context.fitted.sites[context.fitted.primary]
    checks, metrics = informative_checks(
        opened.cell.gates, fit.scales.spread, fit.scales.displacement, fit.scales.rounding
    )
    errors = [min(fit.map(action).dev_errors) for action in fit.scored if fit.map(action).dev_errors]
    checks, metrics = joined(subspace_checks(fit), (checks, metrics))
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
            found.metrics |= {f"site.{site}.{name}": value for name, value in subspace_checks(sites[site])[1].items()}
    found.checks["behaviour"], metrics = behaviour_checks(opened.cell, test)
    found.metrics |= metrics | test.bundle.facts.get("measures", {})
    found.exhibits = held_figures(opened.cell, context.fitted, found, by_site) + action_table(
        opened.cell, context.fitted, found
    )
    found.remarks = held_remarks(opened.cell, context.fitted, found)
    found.notes = held_notes(test, found, context.rules.stored_note)
    found.notes += context.rules.sampling.notes(len(sites[context.fitted.primary].scored))
    return found


def _judge_site(context: ScoringContext, site: str, found: Findings) -> dict[str, ChecksAndMetrics]:
    """One site's checks and figures. Its evidence goes into `found`."""
    cell, rules, evaluation = context.opened.cell, context.rules, context.evaluation(site)
    steps = evaluation.step_rows()
    tables = {
        "probe": evaluation.probe_rows(),
        "steps": steps,
        "paths": evaluation.path_rows(),
        "round_trips": round_trip_rows(evaluation),
        "commutators": commutator_rows(cell, evaluation, steps, rules.sampling),
        "patches": patch_rows(
            cell, context.parts[context.held], site, evaluation.fit, context.opened.scheduler, rules.flips
        ),
    }
    tables |= rules.further_tables(context.site_evidence(evaluation, tables))
    evidence = context.site_evidence(evaluation, tables)
    found.tables |= {f"{name}/{site}": rows for name, rows in evidence.tables.items()}
    found.arrays |= prefixed("predicted", evaluation.endpoints.recordings())
    state = rules.state_available(evidence)
    available = all_pass(state[0])
    return {
        "state_available": state,
        "causal_use": causal_checks(cell, tables["patches"]),
        "one_step": rules.one_step(evidence, available),
        "composition": rules.composition(evidence, available),
        "commutativity": commutativity_checks(cell, tables["commutators"]),
        "inverse": inverse_checks(evidence, context.fitted.scaffold),
    }


def stored_evidence(context: ScoringContext, found: Findings, site: str) -> SiteEvidence:
    """One site's evidence, from findings that were scored earlier."""
    named = {name.partition("/"): rows for name, rows in found.tables.items()}
    return context.site_evidence(context.evaluation(site), {n: rows for (n, _, s), rows in named.items() if s == site})


def step_predictions(context: ScoringContext) -> pl.DataFrame:
    site = context.fitted.primary
    steps = context.opened.earlier["test"].tables[f"steps/{site}"].drop("key")
    return as_predictions(steps, context.parts["test"].table, context.fitted.sites[site].state)


def step_losses(context: ScoringContext) -> pl.DataFrame:
    """Each kept test step's relative error, named by all that says which step it is."""
    opened = context.opened
    metric, table = context.fitted.sites[context.fitted.primary].scales.metric("relative"), context.parts["test"].table
    steps = opened.earlier["test"].tables[f"steps/{context.fitted.primary}"]
    steps = steps.filter(~steps["repeat"].to_numpy() & metric.counts(steps["moved"].to_numpy()))
    return table[steps["row"]].select(
        "unit", item=item_name(), loss=steps.get_column("map", default=steps["moved"]) / steps["moved"]
    )
