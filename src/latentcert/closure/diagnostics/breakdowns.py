"""The test evidence, cut in other ways: by threshold, by displacement, by stratum and by family."""

import numpy as np
import polars as pl

from latentcert.claims.drawing import dots, series
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding, required
from latentcert.closure.evidence import pair_name, read_score, without_repeats
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.schema.exhibits import Lines, Row, Table

_MOST_STRATA = 24
_FIFTHS = ("smallest fifth", "second", "third", "fourth", "largest fifth")


def thresholds(context: DiagnosticContext) -> Explanation:
    errors = np.array(list(context.metric.by_key(context.evidence("steps"), "map").values()))
    worst = required(float(errors.max()) if len(errors) else None)
    gates = np.arange(1, 21) / 20
    shares = [float(np.mean(errors < gate)) for gate in gates]
    findings = []
    if context.gate <= worst < 1.2 * context.gate:
        text = f"The miss is narrow: the worst action's error is {worst:.3g}, against a gate of {context.gate:g}."
        findings.append(
            finding(
                0.3,
                text,
                "Report it as partial structure, and gather new test rows; a gate moved now is outcome-aware.",
            )
        )
    panel = Lines(x_axis="one-step gate", axis="share of actions that pass", series=[series("actions", shares, gates)])
    return done(
        f"{np.sum(errors < context.gate)} of {len(errors)} actions are under the gate of {context.gate:g}; "
        f"all are under any gate above {worst:.3g}.",
        {"all_pass_above": worst} | {f"share.{gate:g}": share for gate, share in zip(gates, shares, strict=True)},
        figure("thresholds", "Threshold sensitivity", "How the one-step verdict depends on its gate.", panel),
        findings=findings,
    )


def quintiles(context: DiagnosticContext) -> Explanation:
    rows = context.evidence("steps")
    edges = np.quantile(
        np.concatenate([steps.moved for steps in context.steps("train").values()]), [0.2, 0.4, 0.6, 0.8]
    )
    quintile = np.searchsorted(edges, rows["moved"].to_numpy())
    errors = {f"q{index + 1}": context.metric.overall(rows.filter(quintile == index), "map") for index in range(5)}
    known = [error for error in errors.values() if error is not None]
    small, large = required(next(iter(known), None)), known[-1]
    findings = []
    if context.failed("one_step") and large < context.gate <= small:
        text = (
            f"The error is {small:.3g} on the smallest steps and {large:.3g} on the largest, so small steps carry "
            "the miss."
        )
        findings.append(
            finding(
                (small - large) / small / 2, text, 'Look for actions that change nothing, or judge by error = "nrmse".'
            )
        )
    panel = dots("one-step error", _FIFTHS, {"map": list(errors.values())}, context.gate)
    return done(
        f"From the smallest steps to the largest, the error goes from {small:.3g} to {large:.3g}.",
        errors,
        figure("quintiles", "Error by size of step", "The quintiles' edges come from the training steps.", panel),
        findings=findings,
    )


def strata(context: DiagnosticContext) -> Explanation:
    table, probes = context.test.table, context.found.tables.get(f"probe/{context.site}")
    steps = without_repeats(context.found.tables[f"steps/{context.site}"])
    columns = {name: table[name] for name in table.columns if name.startswith("tag_") or name == "group"}
    columns["row"] = pl.Series(np.where(context.test.parent < 0, "root", "after an action"))
    figures: dict[tuple[str, str], tuple[float | None, float | None]] = {}
    for name, tags in columns.items():
        values = tags.filter(context.test.ordinary).drop_nulls().unique().sort()
        for value in values if 1 < len(values) <= _MOST_STRATA else ():
            inside = tags.eq_missing(value)
            probe = None if probes is None else read_score(probes.filter(inside.gather(probes["row"])), "read")
            figures[name, value] = probe, context.metric.overall(steps.filter(inside.gather(steps["row"])), "map")
    scores = {key: probe for key, (probe, _) in figures.items() if probe is not None}
    findings = []
    if probes is not None and scores and context.failed("state_available"):
        several = "state_1" in probes.columns
        (name, value), lowest = min(scores.items(), key=lambda item: item[1])
        text = (
            f"The state is not reliably there: the probe scores {read_score(probes, 'read') or 0:.3g} overall, "
            f'and {lowest:.3g} where {name} is "{value}"{", as a mean over the variables" * several}.'
        )
        advice = "No map can carry a state that the site lacks. Try other sites, or a model that does the task."
        findings.append(finding(0.7 + 0.3 * (1 - lowest), text, advice))
    rows: list[Row] = [[*key, *pair] for key, pair in figures.items()]
    metrics = {
        f"{kind}.{n}.{v}": x
        for (n, v), pair in figures.items()
        for kind, x in zip(("probe", "error"), pair, strict=True)
    }
    return done(
        f"The probe and the one-step error in {len(figures)} strata.",
        metrics,
        Table(name="strata", title="By stratum", columns=["column", "value", "probe", "one-step error"], rows=rows),
        findings=findings,
    )


def families(context: DiagnosticContext) -> Explanation:
    family = context.cell.protocol.families
    if not family:
        raise NotApplicable('No families are named. Give protocol.families, such as { fill_red = "fill" }.')
    steps, paths = context.evidence("steps"), without_repeats(context.found.tables[f"paths/{context.site}"])
    metrics: dict[str, float | None] = {}
    rows: list[Row] = []
    for name in sorted({family.get(action, action) for action in context.fit.scored}):
        members = [action for action in context.fit.scored if family.get(action, action) == name]
        metrics[f"one_step.{name}"] = context.metric.overall(steps.filter(pl.col("key").is_in(members)), "map")
        rows.append([name, metrics[f"one_step.{name}"], None, None])
    kinds = {
        pair_name(word): " with ".join(sorted(family.get(action, action) for action in word))
        for word in context.test.paths()
    }
    for kind in sorted(set(kinds.values())):
        own = paths.filter(pl.col("key").is_in([key for key in kinds if kinds[key] == kind]))
        error, reverse = context.metric.overall(own, "map"), context.metric.overall(own, "reversed")
        right, wrong = read_score(own, "read"), read_score(own, "reversed_read")
        figures = {
            "composition": error,
            "order_advantage": None if error is None or reverse is None else reverse - error,
            "probe_gain": None if right is None or wrong is None else right - wrong,
        }
        metrics |= {f"{name}.{kind}": value for name, value in figures.items()}
        rows += [[kind, *figures.values()]] if error is not None else []
    columns = ["family, or pair of families", "error", "order advantage", "probe gain"]
    return done(
        "The errors and the order effect, by family of action.",
        metrics,
        Table(name="families", title="By family", columns=columns, rows=rows),
    )
