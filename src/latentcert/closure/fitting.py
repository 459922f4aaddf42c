"""Fitting every site, and choosing the primary one on `dev`."""

from statistics import fmean

import polars as pl

from latentcert.claims.checks import all_pass
from latentcert.closure.claims.behaviour import best_scaffold
from latentcert.closure.claims.causal import causal_checks, patch_rows
from latentcert.closure.claims.state import probe_rows, state_checks
from latentcert.closure.fitted import Fitted
from latentcert.closure.forest import Forest
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit, fit_site
from latentcert.method.contract import Parts
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import IntegrityError
from latentcert.work.scheduler import Scheduler


def forests(cell: ClosureCell, parts: Parts) -> dict[str, Forest]:
    if len({part.facts["model"] for part in parts.values()}) > 1:
        raise IntegrityError(
            "The parts come from different weights, as when a run resumes on another device with its cache gone. "
            "Use a new --out folder."
        )
    return {name: Forest(part, cell.protocol.sources == "roots") for name, part in parts.items()}


def fit(cell: ClosureCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    opened = forests(cell, parts)
    train, dev = opened["train"], opened["dev"]
    labels = sorted({*train.table["state"].unique(), *dev.table["state"].unique()}) if train.has("state") else []
    scaffold = best_scaffold(dev if len(dev) else train)
    sites = {
        site: fit_site(cell, train, dev, site, labels, scaffold)
        for site in scheduler.counting(train.sites, "Fitting sites")
    }
    primary, patches = _primary_site(cell, dev, sites, labels, scheduler)
    return Fitted(primary, sites, labels, scaffold, train.bundle.facts["model"], patches).to_bundle()


def _primary_site(
    cell: ClosureCell, dev: Forest, sites: dict[str, SiteFit], labels: list[str], scheduler: Scheduler
) -> tuple[str, dict[str, pl.DataFrame]]:
    """The earliest site that holds the state and is used; else the best probe; else the best maps."""
    if cell.protocol.site or len(sites) == 1:
        return cell.protocol.site or next(iter(sites)), {}
    patches, scores = {}, {}
    for site, fitted in sites.items():
        checks, metrics = state_checks(cell, dev, probe_rows(dev, site, fitted, labels))
        if (score := metrics.get("probe.accuracy")) is not None:
            scores[site] = score
        if all_pass(checks) and (rows := patch_rows(cell, dev, site, None, scheduler)) is not None:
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
