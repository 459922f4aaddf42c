"""The figures of a closure report, as plain data for `report` to draw."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.check import any_fail
from latentcert.checks.exhibits import Arrows, Exhibit, Figure, Gate, Grid, Lines, Panel, Point, Series, dots, series
from latentcert.checks.findings import Findings, measured
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import all_rows, take
from latentcert.trajectories.closure.evidence import SiteEvidence, without_repeats
from latentcert.trajectories.closure.language import DONORS
from latentcert.trajectories.closure.maps import ERROR_NAMES, ErrorMetric
from latentcert.trajectories.closure.one_step import CONTROLS
from latentcert.trajectories.closure.relations import by_pair
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import Fitted

_LEAST_SITES = 5
"""With this many sites, the figure by site gives way to one by depth."""
_MOST_CURVES = 6
_DEPTH = re.compile(r"[0-9]{1,6}")
_MOST_ACTIONS, _WORST_ACTIONS = 16, 8
_KINDS = {True: "commute", False: "do not commute", None: "not known"}

# The most that the figure of the steps draws, and the training steps that fix its plane.
_ARROW_PANELS, _ARROWS, _POINTS, _FITTED_STEPS = 6, 12, 120, 120
_DECIMALS = 3

SiteChecks = Mapping[str, Mapping[str, Sequence[Check]]]
"""Site → claim → checks."""


def held_figures(cell: ClosureCell, fitted: Fitted, found: Findings, by_site: SiteChecks) -> list[Exhibit]:
    """The figures of the claims on the held rows, and of all sites. One with nothing to show is left out."""
    scan = [_scan_figure(by_site, fitted.primary)] if len(by_site) >= _LEAST_SITES else []
    metric = fitted.sites[fitted.primary].scales.metric(cell.protocol.error)
    steps = without_repeats(found.tables[f"steps/{fitted.primary}"])
    commutators = found.tables.get(f"commutators/{fitted.primary}")
    figures = [
        (
            "state",
            "Is the state there, and is it used?",
            "The probe and the model's own answers, on held-out rows.",
            _state_panels(cell, found),
        ),
        (
            "one-step",
            "One step",
            "Each action's map against its controls, on unseen starts. Lower is better.",
            _one_step_panels(cell, metric, steps),
        ),
        (
            "composition",
            "Two steps",
            "Two maps applied in turn, against their controls. Lower is better.",
            _composition_panels(cell, found),
        ),
        (
            "commutators",
            "Commutators",
            "How far the two orders of a pair of maps end apart, beside which pairs are known to commute.",
            _commutator_panels(cell, commutators),
        ),
        (
            "inverse",
            "Round trips",
            "Where an action's map and then its inverse's end, as a share of the outward step.",
            _inverse_panels(cell, found),
        ),
        (
            "sites",
            "By site",
            f"Every figure at every site. The claims rest on {fitted.primary} alone.",
            [] if scan else _site_panels(cell, fitted, found),
        ),
    ]
    return [*(Figure(name=n, title=t, caption=c, panels=panels) for n, t, c, panels in figures if panels), *scan]


def _state_panels(cell: ClosureCell, found: Findings) -> list[Panel]:
    """The panels of the probe, the model's accuracy and the patches, where each was measured."""
    panels: list[Panel] = []
    if scores := found.values_of("state_available", "probe"):
        made = [c for c in found.checks["state_available"] if c.value is not None]
        permuted = {str(c.scope): c.threshold for c in made if c.name == "probe_over_permuted"}
        controls = [permuted.get(str(c.scope)) for c in made if c.name == "probe"]
        read: dict[str, Sequence[float | None]] = {"probe": list(scores.values()), "permuted labels": controls}
        panels.append(dots("probe score", list(scores), read, cell.gates.probe, "Probe"))
    if scores := found.values_of("behaviour", "accuracy"):
        panels.append(
            dots("accuracy", list(scores), {"model": list(scores.values())}, cell.gates.behaviour, "Behaviour")
        )
    if "causal.effect" in found.metrics:
        rises = {f"{n} donor": found.metrics.get(f"causal.rise.{n}") for n in DONORS}
        values = {"target − wrong": found.metrics["causal.effect"]} | rises
        panels.append(
            dots(
                "rise in the logit margin",
                list(values),
                {"patch": list(values.values())},
                cell.gates.causal_effect,
                "Patching",
            )
        )
    flips = measured({f"{n} donor": found.metrics.get(f"causal.flip_rate.{n}") for n in DONORS})
    if flips:
        axis = "share of answers that flip to the target's"
        panels.append(dots(axis, list(flips), {"patch": list(flips.values())}, title="Flips"))
    return panels


def _one_step_panels(cell: ClosureCell, metric: ErrorMetric, steps: pl.DataFrame) -> list[Panel]:
    """The panels of each action's one-step error, beside its controls'."""
    errors = {name.replace("_", " "): metric.by_key(steps, name) for name in ("map", *CONTROLS)}
    return _by_action(ERROR_NAMES[metric.kind], errors, cell.gates.one_step_error)


def _by_action(axis: str, errors: Mapping[str, Mapping[str, float]], gate: float) -> list[Panel]:
    """Panels of named errors by action, of which the first is judged and the rest are controls.

    Too many actions for a row each get curves, and rows for the worst.
    """
    own = next(iter(errors.values()))

    def rows(actions: Sequence[str], title: str = "") -> Panel:
        """A panel with one row of dots for each of these actions."""
        return dots(axis, actions, {name: [each.get(a) for a in actions] for name, each in errors.items()}, gate, title)

    if len(own) <= _MOST_ACTIONS:
        return [rows(list(own))] if own else []
    curves = [
        _ranked(name, each.values(), "subject" if each is own else "control") for name, each in errors.items() if each
    ]
    return [
        Lines(
            title=f"The {len(own)} actions that were scored",
            x_axis="actions, each curve from its best to its worst",
            axis=axis,
            series=curves,
            gates=[Gate(label="gate", value=gate)],
        ),
        rows(sorted(own, key=lambda action: -own[action])[:_WORST_ACTIONS], f"The worst {_WORST_ACTIONS}"),
    ]


def _ranked(name: str, values: Collection[float], role: str = "subject") -> Series:
    """A curve of the values in rising order, against their rank."""
    return series(name, sorted(values), range(1, len(values) + 1), role)


def _composition_panels(cell: ClosureCell, found: Findings) -> list[Panel]:
    """The panel of the two-step error beside its controls', if it was measured."""
    kind = cell.protocol.error
    if found.metrics.get(f"composition.{kind}") is None:
        return []
    controls = {
        "direct": "direct two-action map",
        "reversed": "reversed order",
        "last": "last action alone",
        "shared": "action-blind map",
        "fitted": "fitted maps",
    }
    values = {
        "composed maps": found.metrics[f"composition.{kind}"],
        "gap to the direct map": found.metrics.get("composition.direct_gap"),
    }
    values = {name: value for name, value in values.items() if value is not None}
    others = {text: found.metrics.get(f"composition.control.{name}") for name, text in controls.items()}
    others = {text: value for text, value in others.items() if value is not None}
    names = [*values, *others]
    shown = {"on trial": [values.get(name) for name in names], "control": [others.get(name) for name in names]}
    return [dots(ERROR_NAMES[kind], names, shown, cell.gates.composition_error)]


def _commutator_panels(cell: ClosureCell, rows: pl.DataFrame | None) -> list[Panel]:
    """The panels of the pairs' commutators: dots for matched pairs, grids for a few actions, and curves for many."""
    if rows is None:
        return []
    pairs = {(a, b): (size, commute) for a, b, commute, size in by_pair(rows).iter_rows()}
    if matched := cell.protocol.matched_pairs:
        shown = {
            name: [pairs[t[0], t[i]][0] for t in matched]
            for i, name in ((1, "same entity"), (2, "matched, on two entities"))
        }
        return [dots("commutator", [f"{a}, {b}" for a, b, _ in matched], shown)]
    actions = sorted({action for pair in pairs for action in pair})
    if len(actions) > _MOST_ACTIONS:
        kinds = {name: [size for size, commute in pairs.values() if commute is kind] for kind, name in _KINDS.items()}
        curves = [_ranked(name, each) for name, each in kinds.items() if each]
        return [Lines(title=f"{len(pairs)} pairs", x_axis="pairs, from the least", axis="commutator", series=curves)]
    if len(pairs) == 1 and not any(commute is not None for _, commute in pairs.values()):
        return []
    pairs |= {(b, a): value for (a, b), value in pairs.items()}
    cells = [[pairs.get((a, b), (None, None)) for b in actions] for a in actions]
    sizes = [[size for size, _ in row] for row in cells]
    truth = [[None if commute is None else float(commute) for _, commute in row] for row in cells]
    panels: list[Panel] = [Grid(title="The maps", axis="commutator", rows=actions, columns=actions, values=sizes)]
    if any(value is not None for row in truth for value in row):
        panels.append(
            Grid(title="The world", rows=actions, columns=actions, values=truth, legend=["do not commute", "commute"])
        )
    return panels


def _inverse_panels(cell: ClosureCell, found: Findings) -> list[Panel]:
    """The panels of each action's round-trip error."""
    errors = found.values_of("inverse", "round_trip")
    distances = {"round trip": errors, "no way back": dict.fromkeys(errors, 1.0)}
    return _by_action("distance from the start", distances, cell.gates.inverse_error)


def _site_panels(cell: ClosureCell, fitted: Fitted, found: Findings) -> list[Panel]:
    """The panels of the probe, the patches and the errors, each with a row for every site."""
    kind, gates = cell.protocol.error, cell.gates
    strata = {name.removeprefix("probe."): name for name in found.metrics if name.startswith("probe.tag_")}
    panels = [
        (
            "Probe",
            "probe score",
            gates.probe,
            {"all rows": "probe.accuracy", **strata, "permuted labels": "probe.control"},
        ),
        ("Patching", "specific effect, logits", gates.causal_effect, {"target − wrong donor": "causal.effect"}),
        (
            "One step",
            ERROR_NAMES[kind],
            gates.one_step_error,
            {
                "map": f"one_step.{kind}",
                "wrong action": "one_step.control.wrong_action",
                "action-blind": "one_step.control.shared",
            },
        ),
        (
            "Two steps",
            ERROR_NAMES[kind],
            gates.composition_error,
            {"composed": f"composition.{kind}", "direct map": "composition.control.direct"},
        ),
    ]
    drawn = [
        dots(
            axis,
            list(fitted.sites),
            {n: [found.metrics.get(f"site.{s}.{m}") for s in fitted.sites] for n, m in shown.items()},
            gate,
            title,
        )
        for title, axis, gate, shown in panels
    ]
    return [panel for panel in drawn if panel.series]


def _scan_figure(checks: SiteChecks, primary: str) -> Exhibit:
    """The figure of a scan over many sites: each check's worst value against depth, and grids of the outcomes."""
    gated: dict[str, dict[str, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for site, claims in checks.items():
        for claim, each in claims.items():
            for made in each:
                bound = f" ({made.scope['bound']})" if "bound" in made.scope else ""
                gated[f"{claim}: {made.name}{bound}"][site].append(made)
    claims_in_order = list(checks[primary])
    names = sorted(gated, key=lambda name: claims_in_order.index(name.partition(":")[0]))
    names = [name for name in names if any(made.passed is not None for each in gated[name].values() for made in each)]
    outcomes = []
    for claim in claims_in_order:
        own = [name for name in names if name.startswith(f"{claim}: ")]
        if own:
            rows = [name.partition(": ")[2] for name in own]
            values = [[_outcome(gated[name].get(site)) for site in checks] for name in own]
            legend = ["supported", "not supported", "untestable"]
            title = f"{claim}: every check"
            outcomes.append(Grid(title=title, rows=rows, columns=list(checks), values=values, legend=legend))
    # A p-value, or a score against its own control, says no more than the grids do.
    drawn = [name for name in names if not re.search("beats_|_over_permuted|rank_test", name)]
    return Figure(
        name="sites",
        title="By depth",
        caption=f"Each check's worst value at each site, beside its gate. The claims rest on {primary} alone.",
        panels=[*(_scan_panel(name, gated[name], list(checks), primary) for name in drawn), *outcomes],
    )


def _outcome(checks: Sequence[Check] | None) -> float | None:
    """A grid's code for some checks: 0 if all pass, 1 if any fails, 2 if untestable, and None without checks."""
    return None if not checks else 1 if any_fail(checks) else 0 if all(made.passed for made in checks) else 2


def _scan_panel(name: str, checks: Mapping[str, Sequence[Check]], sites: Sequence[str], primary: str) -> Panel:
    """The panel of one check's worst value at each site: curves against depth, or dots if sites have no depths."""
    first = next(made for each in checks.values() for made in each if made.passed is not None)
    worst, needs = (max, "under") if first.op.startswith("<") else (min, "at least")
    values = {
        s: worst((made.value for made in checks.get(s, ()) if made.value is not None), default=None) for s in sites
    }
    curves: dict[str, dict[int, float | None]] = defaultdict(dict)
    matches = {site: _DEPTH.search(site) for site in sites}
    depths = {site: int(match[0]) for site, match in matches.items() if match}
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


def arrows_figure(evidence: SiteEvidence) -> list[Exhibit]:
    """The figure of some test steps and their predictions as arrows, in the plane of the largest motion."""
    evaluation, new = evidence.evaluation, evidence.without_repeats("steps")["row"].to_numpy()
    train, array, scored = evaluation.known[0], evaluation.array, evaluation.fit.scored
    walks = {a: m[np.isin(m.target, new)] for a, m in evaluation.held.steps().items() if a in scored}
    actions = [action for action, moves in walks.items() if len(moves)]
    if not actions:
        return []
    rows = all_rows((train.steps()[action] for action in scored), 1)
    steps = np.diff(take(train.at(evaluation.site), rows[evenly_spaced(len(rows), _FITTED_STEPS)]), axis=1)[:, 0]
    # With each step's opposite beside it, centring takes away no drift.
    spectrum = Spectrum.of(Matrix.of(np.vstack([steps, -steps])))
    if not spectrum.rank:
        return []
    others = take(array, evenly_spaced(len(array), _POINTS))
    plane = np.pad(spectrum.axes, ((0, 0), (0, 1)))[:, :2] / evaluation.fit.scales.displacement

    def placed(h: Floats) -> list[Point]:
        """The points in the figure's plane at which representations h lie."""
        return [(x, y) for x, y in ((h - others[0]) @ plane).round(_DECIMALS).tolist()]

    shown = actions
    if len(actions) > _ARROW_PANELS:
        errors = evidence.metric.by_key(evidence.without_repeats("steps"), "map")
        ranked = sorted(actions, key=lambda action: -errors.get(action, 0.0))
        shown = [ranked[round(at)] for at in np.linspace(0, len(ranked) - 1, _ARROW_PANELS)]
    panels: list[Panel] = []
    for action in shown:
        moves = walks[action][evenly_spaced(len(walks[action]), _ARROWS)]
        starts = take(array, moves.start)
        if (predicted := evaluation.endpoints.observed(starts, (action,), moves)) is not None:
            panels.append(
                Arrows(
                    title="" if moves.inputs is not None else f'Action "{action}"',
                    axis=f"the plane that holds {spectrum.values[:2].sum() / spectrum.values.sum():.0%} of the motion",
                    points=placed(others),
                    starts=placed(starts),
                    ends=placed(take(array, moves.target)),
                    predicted=placed(predicted),
                )
            )
    caption = (
        "Some test steps, in the two directions along which training steps are longest. A prediction is right where "
        "its arrow ends in the ring. The errors count every direction, and this shows two."
    )
    if len(actions) > _ARROW_PANELS:
        caption += f" These are {_ARROW_PANELS} of {len(actions)} actions, from the worst to the best."
    return [Figure(name="arrows", title="The steps", caption=caption, panels=panels)] if panels else []
