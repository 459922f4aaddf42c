"""Heat maps of a sweep: each site's figures against the settings that the cells vary, such as position or model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from latentcert.checks.arrays import Json
from latentcert.checks.exhibits import Exhibit, Figure, Grid, Panel
from latentcert.checks.records import Verdict
from latentcert.checks.verdicts import weakest
from latentcert.method import Outcome
from latentcert.trajectories.closure.maps import ERROR_NAMES

_OF_THE_ROWS = ("source.sites", "protocol.site")
"""Axes that only choose among the sites, which are the rows already."""
_DEPTH = re.compile(r"[0-9]{1,6}")

Columns = Mapping[str, Sequence[Outcome]]
"""The cells of each column, by its label."""


def heat_maps(outcomes: Sequence[Outcome]) -> list[Exhibit]:
    """The figure `heat-maps`, if the cells have several sites and vary in something that is not a replicate or a gate.

    A column is one value of that setting, or one combination of several, and an entry is the mean over its cells.
    """
    named = dict.fromkeys(site for outcome in outcomes for site in outcome.sites)
    sites = sorted(named, key=lambda site: int(depth[0]) if (depth := _DEPTH.search(site)) else -1)
    axes = [
        axis
        for axis in dict.fromkeys(axis for outcome in outcomes for axis in outcome.condition)
        if axis not in _OF_THE_ROWS
        and not axis.startswith("gates.")
        and len({repr(outcome.condition.get(axis)) for outcome in outcomes}) > 1
    ]
    if len(sites) < 2 or not axes:
        return []
    columns: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        columns[", ".join(_text(outcome.condition.get(axis)) for axis in axes)].append(outcome)
    across = " and ".join(axis.rpartition(".")[2] for axis in axes)
    is_opened = any(outcome.result.unsealed for outcome in outcomes)
    panels = _value_panels(outcomes, sites, columns, across, "" if is_opened else "dev.")
    caption = (
        f"The main figure of each claim, on {'test' if is_opened else 'dev'} rows, as a mean over any replicates. Blue "
        "meets its gate, orange does not, and a blank was not measured. A claim has further checks, and is decided at "
        "each cell's primary site alone."
    )
    verdicts = [_verdict_panel(columns, across)] if is_opened else []
    title = f"By site and {across}"
    return [Figure(name="heat-maps", title=title, caption=caption, panels=panels + verdicts)] if panels else []


def _text(value: Json) -> str:
    """A cell's value on an axis, as a label. Where sweeps are joined, a cell may lack an axis."""
    return "default" if value is None else str(value)


def _value_panels(
    outcomes: Sequence[Outcome], sites: list[str], columns: Columns, across: str, prefix: str
) -> list[Panel]:
    """A grid of sites by columns for each claim's main figure that was measured. `prefix` begins its metrics' names."""
    kind = outcomes[0].protocol.error
    same = all(outcome.protocol.error == kind for outcome in outcomes)
    figures = [
        ("state_available", "probe score", "probe.accuracy", "probe", True),
        ("causal_use", "effect of a patch, logits", "causal.effect", "causal_effect", True),
        (
            "one_step",
            f"worst action's {ERROR_NAMES[kind] if same else 'error'}",
            "one_step.worst_action",
            "one_step_error",
            False,
        ),
        ("composition", ERROR_NAMES[kind], f"composition.{kind}", "composition_error", False),
        ("commutativity", "AUROC", "commutativity.auroc", "commutator_auroc", True),
        ("inverse", "round trip's error", "inverse.error", "inverse_error", False),
    ]
    panels: list[Panel] = []
    for claim, measure, metric, gate, is_floor in figures:
        values = [[_mean(cells, site, prefix, metric) for cells in columns.values()] for site in sites]
        if any(value is not None for row in values for value in row):
            gates = [getattr(outcome.gates, gate) for outcome in outcomes]
            panels.append(
                Grid(
                    title=f"{claim}, by site and {across}",
                    axis=measure,
                    rows=sites,
                    columns=list(columns),
                    values=values,
                    # Of several gates, the strictest is drawn, so that blue never flatters.
                    gate=max(gates) if is_floor else min(gates),
                    higher_passes=is_floor,
                )
            )
    return panels


def _mean(cells: Sequence[Outcome], site: str, prefix: str, metric: str) -> float | None:
    """A site's metric, averaged over the cells that have that site. None unless they all measured it."""
    values = [
        cell.result.metrics.get(f"{prefix}site.{site}.{metric}" if len(cell.sites) > 1 else prefix + metric)
        for cell in cells
        if site in cell.sites
    ]
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured and len(measured) == len(values) else None


def _verdict_panel(columns: Columns, across: str) -> Panel:
    """The grid of each claim's weakest verdict in each column."""
    claims, verdicts = list(next(iter(columns.values()))[0].result.claims), list(Verdict)
    return Grid(
        title=f"Verdicts at the primary site, by {across}",
        rows=claims,
        columns=list(columns),
        values=[
            [verdicts.index(weakest(cell.result.claims[claim].verdict for cell in cells)) for cells in columns.values()]
            for claim in claims
        ],
        legend=[verdict.replace("_", " ").lower() for verdict in verdicts],
    )
