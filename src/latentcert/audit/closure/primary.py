"""The choice of the primary site, on dev."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.patches import causal_use
from latentcert.audit.closure.site import Site
from latentcert.audit.closure.strata import state_available
from latentcert.audit.columns import as_frame
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.forest import Forest


def choose_primary(cell: Cell, sites: list[Site], dev: Forest) -> list[str]:
    """The site that the rule gives, and then any that ties with it up to rounding."""
    if cell.protocol["site"] is not None or len(sites) == 1:
        return [cell.protocol["site"] or sites[0].name]
    losses = []
    for site in sites:
        if site.readout is None:
            losses.append(site.dev_error())
            continue
        stage = Stage(claimed=Claimed.outcome("causal_use", cell.bundle("fitted").facts["primary"] == site.name))
        state_available(stage, cell, site.readout, dev, as_frame(site.readout.columns(dev, site.name)))
        if stage.passes("state_available") and "answer_logits" in dev.bundle.arrays:
            patches: pl.DataFrame | None = cell.bundle("fitted").tables.get(f"patches/{site.name}")
            causal_use(stage, cell, dev, patches, cell.about("fitted").about(f"site {site.name}"))
            if stage.passes("causal_use"):
                return [site.name]
        losses.append(-stage.metrics["probe.accuracy"] if "probe.accuracy" in stage.metrics else None)
    known = np.array([np.inf if loss is None else loss for loss in losses])
    best = int(known.argmin())
    near = np.flatnonzero((known != known[best]) & (known <= known[best] + 1e-12))
    return [sites[place].name for place in (best, *near)]
