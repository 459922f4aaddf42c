"""Fitting every site, and choosing the primary one on `dev`."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.check import all_pass
from latentcert.errors import IntegrityError
from latentcert.inputs.forest import MOST_STATES, Forest
from latentcert.method import Parts
from latentcert.trajectories.closure.algebra import Algebra
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvaluation, SiteEvidence, endpoints_for
from latentcert.trajectories.closure.language import best_scaffold, causal_checks, patch_rows
from latentcert.trajectories.closure.rules import FirstRules
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import Fitted, SiteFit, fit_site
from latentcert.trajectories.closure.subspace import ProjectedForest, Subspace, closed_subspace, require_directions
from latentcert.workers.scheduler import Scheduler


def forests(cell: ClosureCell, parts: Parts, subspaces: Mapping[str, Subspace]) -> dict[str, ProjectedForest]:
    if len({part.facts["model"] for part in parts.values()}) > 1:
        raise IntegrityError(
            "The parts come from different weights, as when a run resumes on another device with its cache gone. "
            "Use a new --out folder."
        )
    return {name: ProjectedForest(part, cell.protocol.sources == "roots", subspaces) for name, part in parts.items()}


def fit(rules: FirstRules, cell: ClosureCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    whole = forests(cell, parts, {})["train"]
    idle = rules.idle_actions(whole)
    subspaces = _subspaces(cell, whole, idle, scheduler)
    opened = forests(cell, parts, subspaces)
    train, dev = opened["train"], opened["dev"]
    labels, scaffold = _labels(train, dev), best_scaffold(dev if len(dev) else train)
    sites: dict[str, SiteFit] = {}
    predictions: dict[str, Array] = {}
    for site in scheduler.counting(train.sites, "Fitting sites"):
        maps = fit_site(cell, train, dev, site, scaffold, rules.least_share(cell.gates), idle, rules.sampling)
        if subspace := subspaces.get(site):
            share, rounding = subspace.sizes(whole, site)
            scales = replace(maps.scales, rounding=rounding)
            maps = replace(maps, scales=scales, subspace=subspace, subspace_variance=share)
        # A user's predictor always comes with its site named.
        endpoints = endpoints_for(maps, dev, cell.live_model) if site == cell.protocol.site else Endpoints(maps)
        sites[site] = rules.with_probes(endpoints, train, dev, site, labels, cell.seed)
        predictions |= endpoints.recordings()
    primary, patches = _primary_site(rules, cell, train, dev, sites, labels, scheduler)
    model, directions = train.bundle.facts["model"], cell.arrays.get("subspace")
    return Fitted(primary, sites, labels, scaffold, model, patches, predictions, directions).to_bundle()


def require_widths(cell: ClosureCell, widths: Mapping[str, int]) -> None:
    if "subspace" in cell.arrays:
        require_directions(cell.arrays["subspace"], widths)


def _subspaces(cell: ClosureCell, train: Forest, idle: list[str], scheduler: Scheduler) -> dict[str, Subspace]:
    if cell.protocol.subspace == "whole":
        return {}
    if cell.protocol.subspace == "closed":
        sites = scheduler.counting(train.sites, "Finding subspaces")
        return {site: closed_subspace(train, site, idle, cell.gates.subspace_unexplained) for site in sites}
    require_widths(cell, {site: train.at(site).shape[1] for site in train.sites})
    return dict.fromkeys(train.sites, Subspace.spanned_by(cell.arrays["subspace"]))


def _labels(train: Forest, dev: Forest) -> list[str]:
    """Tuples of several labels may be too many for a table of transitions, and then hardly any recurs."""
    if train.label is None or dev.label is None:
        return []
    labels = sorted({*train.label.unique(), *dev.label.unique()})
    return labels if len(labels) <= MOST_STATES else []


def _primary_site(
    rules: FirstRules,
    cell: ClosureCell,
    train: Forest,
    dev: ProjectedForest,
    sites: dict[str, SiteFit],
    labels: list[str],
    scheduler: Scheduler,
) -> tuple[str, dict[str, pl.DataFrame]]:
    """The earliest site that holds the state and is used; else the best probe; else the best maps."""
    if cell.protocol.site or len(sites) == 1:
        return cell.protocol.site or next(iter(sites)), {}
    patches, scores = {}, {}
    for site, fitted in sites.items():
        evaluation = SiteEvaluation(site, fitted, Endpoints(fitted), Algebra(cell.protocol, {}), labels, (train,), dev)
        tables = {} if (probed := evaluation.probe_rows()) is None else {"probe": probed}
        checks, metrics = rules.state_available(SiteEvidence(cell, evaluation, tables, False), every_stratum=False)
        if (score := metrics.get("probe.accuracy")) is not None:
            scores[site] = score
        if all_pass(checks) and (rows := patch_rows(cell, dev, site, None, scheduler, flips=False)) is not None:
            patches[site] = rows
            if all_pass(causal_checks(cell, rows)[0]):
                return site, patches
    if not scores:
        errors = {
            site: [min(m.dev_errors) for m in fit.maps["action"].values() if m.dev_errors]
            for site, fit in sites.items()
        }
        scores = {site: -fmean(each) for site, each in errors.items() if each}
    return max(scores or sites, key=lambda site: scores.get(site, 0.0)), patches
