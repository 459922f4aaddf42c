"""Diagnostics that break the errors down: by gate, size of step, stratum, family, depth and length of word."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats, finite, norms
from latentcert.checks.exhibits import Gate, Lines, Row, Table, dots, series
from latentcert.inputs.forest import Forest, Moves, take
from latentcert.method import Explanation, NotApplicable
from latentcert.trajectories.closure.diagnostics.context import (
    DiagnosticContext,
    Steps,
    done,
    figure,
    finding,
    mean,
    required,
)
from latentcert.trajectories.closure.evidence import pair_name, read_score, without_repeats
from latentcert.trajectories.closure.maps import ActionMap
from latentcert.trajectories.closure.settings import Bounds
from latentcert.trajectories.closure.words import LENGTHS, word_rows

_MOST_STRATA = 24
_FIFTHS = ("smallest fifth", "second", "third", "fourth", "largest fifth")


def thresholds(context: DiagnosticContext) -> Explanation:
    """Give the share of actions whose one-step error is under each gate from .05 to 1."""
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
    """Give the one-step test error in each fifth of the step lengths, with edges from `train`."""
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
    """Give the probe's score and the one-step error in each value of each tag column, and of `group`."""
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
    """Give the one- and two-step errors, and the effect of order, for each of the protocol's families of actions."""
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


def seen_sources(context: DiagnosticContext) -> Explanation:
    """Compare the fitted maps' one-step error on training starts with that on test starts."""
    seen, held = (
        required(mean(context.errors(context.maps, context.steps(part)).values())) for part in ("train", "test")
    )
    findings = []
    if seen < context.gate <= held:
        text = f"The maps fit the starts that they saw ({seen:.3g}) and not new ones ({held:.3g})."
        findings.append(
            finding(
                0.6 * (1 - seen / held),
                text,
                "Add training starts, or check whether the held-out ones lie outside their span.",
            )
        )
    summary = f"The fitted maps' one-step error is {seen:.3g} on training starts and {held:.3g} on held ones."
    return done(summary, {"seen": seen, "held": held}, findings=findings)


def teacher_forcing(context: DiagnosticContext) -> Explanation:
    """Compare the two-step error in the closed loop with that of a second step from the true first one."""
    evaluation, steps = context.evaluation(context.site), context.found.tables[f"steps/{context.site}"]
    closed, scored = required(context.metric.overall(context.evidence("paths"), "map")), np.zeros(len(context.test))
    scored[steps["row"].to_numpy()] = steps["map"].to_numpy()

    def from_the_middle(word: tuple[str, ...], moves: Moves) -> Floats | None:
        """How far one step from the paths' true middle rows lands from their ends."""
        if not context.test.roots_only:  # Those steps have been scored.
            return scored[moves.target]
        second = Moves(moves.rows[:, 1:], None if moves.inputs is None else moves.inputs[:, 1:])
        ends = evaluation.endpoints.observed(take(evaluation.array, second.start), word[1:], second)
        return None if ends is None else norms(ends - evaluation.array[moves.target])

    forced = required(context.path_error(from_the_middle))
    findings, gate = [], context.cell.gates.composition_error
    if closed >= gate > forced:
        text = (
            f"Errors pile up in the closed loop: {closed:.3g}, against {forced:.3g} when the second map starts "
            "from the true first step."
        )
        findings.append(
            finding(
                0.7 * (1 - forced / closed),
                text,
                "Make the first step more accurate, with more rows or a stronger penalty.",
            )
        )
    elif closed >= gate and not context.failed("one_step"):
        text = (
            f"The second step misses even from the true first step ({forced:.3g}), so the maps do not hold after "
            "an action."
        )
        findings.append(
            finding(0.6, text, 'Fit on steps at every depth with sources = "all", if no state is held out.')
        )
    summary = f"Two steps have an error of {closed:.3g} in the closed loop, and {forced:.3g} from the true first step."
    return done(summary, {"closed_loop": closed, "teacher_forced": forced}, findings=findings)


def depth_one(context: DiagnosticContext) -> Explanation:
    """Compare the study's maps with maps fitted at depth one, on the test steps that start one action from a root."""
    train, dev, test = (
        _from_depth(context, forest, 1) for forest in (context.parts["train"], context.parts["dev"], context.test)
    )
    lack = "It needs steps that leave an observation at depth one, in train and in test."
    own = required(mean(context.errors(context.select_each(train, dev), test).values()), lack)
    usual = required(mean(context.errors(context.maps, test).values()), lack)
    summary = (
        f"From depth one, the study's maps have an error of {usual:.3g}, and maps fitted at that depth {own:.3g}. "
        "Held-out states may return as starts there."
    )
    return done(summary, {"study_maps": usual, "depth_one_maps": own})


def both_depths(context: DiagnosticContext) -> Explanation:
    """Compare the two-step error of maps fitted on roots with that of maps fitted at depths zero and one."""
    if not context.test.roots_only:
        raise NotApplicable("The study's maps are already fitted at every depth.")
    usual = _composed(context, context.maps)
    train, dev = (_from_depth(context, context.parts[part], 0, 1) for part in ("train", "dev"))
    both = _composed(context, context.select_each(train, dev))
    findings = []
    if context.failed("composition") and both < 0.8 * usual:
        text = (
            f"Maps fitted at both depths cut the composition error from {usual:.3g} to {both:.3g}: a root is "
            "unlike a state reached by an action."
        )
        findings.append(
            finding(1.2 * (1 - both / usual), text, 'Run a new study with sources = "all", if no state is held out.')
        )
    summary = (
        f"The composition error is {usual:.3g} with maps fitted on roots, and {both:.3g} with maps fitted at both "
        "depths."
    )
    return done(summary, {"roots": usual, "both_depths": both}, findings=findings)


def _from_depth(context: DiagnosticContext, forest: Forest, *depths: int) -> dict[str, Steps]:
    """The scored actions' steps whose start lies at one of these depths."""
    depth = forest.depths(max(depths) + 1)
    walks = {a: moves[np.isin(depth[moves.start], depths)] for a, moves in forest.steps(anywhere=True).items()}
    return {
        a: Steps.of(forest.at(context.site), moves)
        for a, moves in walks.items()
        if a in context.fit.scored and len(moves)
    }


def _composed(context: DiagnosticContext, maps: Mapping[str, ActionMap]) -> float:
    """The two-step test error of these one-step maps, applied in turn."""
    array = context.test.at(context.site)

    def distances(word: tuple[str, ...], moves: Moves) -> Floats:
        """How far the two actions' maps, applied in turn, land from the paths' ends."""
        ends = maps[word[1]](maps[word[0]](take(array, moves.start), moves.input(0)), moves.input(1))
        return norms(ends - array[moves.target])

    return required(context.path_error(distances))


def word_length(context: DiagnosticContext) -> Explanation:
    """Give the closed-loop test error for words of 1 to 16 actions."""
    evaluation, kept = context.evaluation(context.site), context.evidence("steps")["row"].to_numpy()
    errors: dict[int, float] = {}
    words = context.found.tables.get(f"words/{context.site}")
    stored = {} if words is None else words.partition_by("length", as_dict=True)
    for length in LENGTHS:
        rows = stored.get((length,))
        if rows is None:
            rows = word_rows(evaluation, kept, length, Bounds.probing_starts)
        if rows is not None:
            with np.errstate(over="ignore"):
                error = finite(context.metric.error(rows["map"].to_numpy(), rows["moved"].to_numpy()))
            errors |= {} if error is None else {length: error}
    if len(errors) < 2:
        raise NotApplicable("It needs test walks of two or more steps.")
    gates = [Gate(label="gate", value=context.cell.gates.composition_error)]
    panel = Lines(
        x_axis="actions in the word", axis="error", series=[series("closed loop", errors.values(), errors)], gates=gates
    )
    return done(
        f"The error goes from {errors[min(errors)]:.3g} after one action to {errors[max(errors)]:.3g} after "
        f"{max(errors)}.",
        {f"length.{length}": error for length, error in errors.items()},
        figure("word-length", "Error against word length", "The maps are applied in turn; walks are pooled.", panel),
    )
