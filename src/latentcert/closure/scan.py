"""One figure for a scan of sites: every gated value against depth."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from latentcert.claims.checks import any_fail
from latentcert.claims.drawing import dots, series
from latentcert.schema.claim import Check
from latentcert.schema.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel

SiteChecks = Mapping[str, Mapping[str, Sequence[Check]]]
"""Site → claim → checks."""

LEAST_SITES = 5
_MOST_CURVES = 6
_DEPTH = re.compile(r"[0-9]{1,6}")


def scan_figure(checks: SiteChecks, primary: str) -> Exhibit:
    gated: dict[str, dict[str, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for site, claims in checks.items():
        for claim, made in ((claim, made) for claim, each in claims.items() for made in each):
            bound = f" ({made.scope['bound']})" if "bound" in made.scope else ""
            gated[f"{claim}: {made.name}{bound}"][site].append(made)
    claims_in_order = list(checks[primary])
    names = sorted(gated, key=lambda name: claims_in_order.index(name.partition(":")[0]))
    names = [name for name in names if any(made.passed is not None for each in gated[name].values() for made in each)]
    outcomes = [
        Grid(
            title=f"{claim}: every check",
            rows=[name.partition(": ")[2] for name in own],
            columns=list(checks),
            values=[[_outcome(gated[name].get(site)) for site in checks] for name in own],
            legend=["supported", "not supported", "untestable"],
        )
        for claim in claims_in_order
        if (own := [name for name in names if name.startswith(f"{claim}: ")])
    ]
    # A p-value, or a score against its own control, says no more than the grids do.
    drawn = [name for name in names if not re.search("beats_|_over_permuted|rank_test", name)]
    return Figure(
        name="sites",
        title="By depth",
        caption=f"Each check's worst value at each site, beside its gate. The claims rest on {primary} alone.",
        panels=[*(_panel(name, gated[name], list(checks), primary) for name in drawn), *outcomes],
    )


def _outcome(checks: Sequence[Check] | None) -> float | None:
    return None if not checks else 1 if any_fail(checks) else 0 if all(made.passed for made in checks) else 2


def _panel(name: str, checks: Mapping[str, Sequence[Check]], sites: Sequence[str], primary: str) -> Panel:
    first = next(made for each in checks.values() for made in each if made.passed is not None)
    worst, needs = (max, "under") if first.op.startswith("<") else (min, "at least")
    values = {
        s: worst((made.value for made in checks.get(s, ()) if made.value is not None), default=None) for s in sites
    }
    curves: dict[str, dict[int, float | None]] = defaultdict(dict)
    depths = {site: int(match[0]) for site in sites if (match := _DEPTH.search(site))}
    for site, depth in depths.items():
        curves[_DEPTH.sub("N", site, count=1)][depth] = values[site]
    if len(depths) < len(sites) or len(curves) > _MOST_CURVES:
        return dots(f"must be {needs} the gate", sites, {"": list(values.values())}, first.threshold, name)
    return Lines(
        title=name,
        x_axis="depth N" if len(curves) > 1 else "depth",
        axis=f"must be {needs} the gate",
        series=[series(kind if len(curves) > 1 else "", curve.values(), curve) for kind, curve in curves.items()],
        gates=[Gate(label="gate", value=first.threshold)],
        marks=[Gate(label=primary, value=depths[primary])],
    )
