"""The figures of a closure report: each beside its gate and its controls."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from latentcert.claims.drawing import dots, series
from latentcert.claims.findings import Findings
from latentcert.closure.claims.causal import DONORS
from latentcert.closure.claims.commutativity import by_pair
from latentcert.closure.claims.one_step import CONTROLS
from latentcert.closure.evidence import without_repeats
from latentcert.closure.fitted import Fitted
from latentcert.closure.metrics import ERROR_NAMES, ErrorMetric
from latentcert.closure.scan import LEAST_SITES, SiteChecks, scan_figure
from latentcert.closure.settings import ClosureCell
from latentcert.schema.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel, Series

_MOST_ACTIONS, _WORST_ACTIONS = 16, 8
_KINDS = {True: "commute", False: "do not commute", None: "not known"}


def held_figures(cell: ClosureCell, fitted: Fitted, found: Findings, by_site: SiteChecks) -> list[Exhibit]:
    scan = [scan_figure(by_site, fitted.primary)] if len(by_site) >= LEAST_SITES else []
    metric = fitted.sites[fitted.primary].scales.metric(cell.protocol.error)
    steps = without_repeats(found.tables[f"steps/{fitted.primary}"])
    commutators = found.tables.get(f"commutators/{fitted.primary}")
    figures = [
        (
            "state",
            "Is the state there, and is it used?",
            "The probe and the model's own answers, on test rows.",
            _state(cell, found),
        ),
        (
            "one-step",
            "One step",
            "Each action's map against its controls, on unseen starts. Lower is better.",
            _one_step(cell, metric, steps),
        ),
        (
            "composition",
            "Two steps",
            "Two maps applied in turn, against their controls. Lower is better.",
            _composition(cell, found),
        ),
        (
            "commutators",
            "Commutators",
            "How far the two orders of a pair of maps end apart, beside which pairs are known to commute.",
            _commutators(cell, commutators),
        ),
        (
            "inverse",
            "Round trips",
            "Where an action's map and then its inverse's end, as a share of the outward step.",
            _inverse(cell, found),
        ),
        (
            "sites",
            "By site",
            f"Every figure at every site. The claims rest on {fitted.primary} alone.",
            [] if scan else _sites(cell, fitted, found),
        ),
    ]
    return [*(Figure(name=n, title=t, caption=c, panels=panels) for n, t, c, panels in figures if panels), *scan]


def _state(cell: ClosureCell, found: Findings) -> list[Panel]:
    panels: list[Panel] = []
    if scores := found.values_of("state_available", "probe"):
        controls = [
            c.threshold
            for c in found.checks["state_available"]
            if c.name == "probe_over_permuted" and c.value is not None
        ]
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
    if flips := {
        f"{n} donor": rate for n in DONORS if (rate := found.metrics.get(f"causal.flip_rate.{n}")) is not None
    }:
        axis = "share of answers that flip to the target's"
        panels.append(dots(axis, list(flips), {"patch": list(flips.values())}, title="Flips"))
    return panels


def _one_step(cell: ClosureCell, metric: ErrorMetric, steps: pl.DataFrame) -> list[Panel]:
    errors = {name.replace("_", " "): metric.by_key(steps, name) for name in ("map", *CONTROLS)}
    return _by_action(ERROR_NAMES[metric.kind], errors, cell.gates.one_step_error)


def _by_action(axis: str, errors: Mapping[str, Mapping[str, float]], gate: float) -> list[Panel]:
    """The first errors are on trial. Too many actions for a row each get curves, and rows for the worst."""
    own = next(iter(errors.values()))

    def rows(actions: Sequence[str], title: str = "") -> Panel:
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
    return series(name, sorted(values), range(1, len(values) + 1), role)


def _composition(cell: ClosureCell, found: Findings) -> list[Panel]:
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
    others = {
        text: v
        for name, text in controls.items()
        if (v := found.metrics.get(f"composition.control.{name}")) is not None
    }
    names = [*values, *others]
    shown = {"on trial": [values.get(name) for name in names], "control": [others.get(name) for name in names]}
    return [dots(ERROR_NAMES[kind], names, shown, cell.gates.composition_error)]


def _commutators(cell: ClosureCell, rows: pl.DataFrame | None) -> list[Panel]:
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


def _inverse(cell: ClosureCell, found: Findings) -> list[Panel]:
    errors = found.values_of("inverse", "round_trip")
    distances = {"round trip": errors, "no way back": dict.fromkeys(errors, 1.0)}
    return _by_action("distance from the start", distances, cell.gates.inverse_error)


def _sites(cell: ClosureCell, fitted: Fitted, found: Findings) -> list[Panel]:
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
