"""The choice of the primary site, on dev."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.columns import as_frame
from latentcert.audit.closure.forest import Forest
from latentcert.audit.closure.patches import causal_use
from latentcert.audit.closure.site import Site
from latentcert.audit.closure.state import state_available
from latentcert.audit.figures import Stage
from latentcert.audit.probes import read_rows


def choose_primary(cell: Cell, sites: list[Site], dev: Forest) -> list[str]:
    """The site that the rule gives, and then any that ties with it up to rounding."""
    if cell.protocol["site"] is not None or len(sites) == 1:
        return [cell.protocol["site"] or sites[0].name]
    losses = []
    for site in sites:
        if dev.states is None:
            losses.append(site.dev_error())
            continue
        rows, stage = np.flatnonzero(dev.plain), Stage()
        reads = {kind: read_rows(probe, dev.site(site.name), rows) for kind, probe in site.probes.items()}
        columns = {"row": rows, "state": dev.states[rows], "read": reads["true"], "permuted_read": reads["permuted"]}
        state_available(stage, cell, dev, as_frame(columns))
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
