"""The claim `state_available`, and the guards that stop a drift or a code for the last action from passing."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, Metrics, all_pass, check, joined, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix
from latentcert.inputs.forest import Forest, all_rows, take
from latentcert.trajectories.change import Change, Walks, captured_shares, change_checks, changes
from latentcert.trajectories.closure.evidence import SiteEvidence
from latentcert.trajectories.closure.sites import MOTIONLESS
from latentcert.trajectories.effect import (
    GUESSES,
    MOST_STARTS,
    ActionCode,
    Effects,
    Responses,
    Starts,
    advantages,
    effect_checks,
    match,
    missed_checks,
    surprises,
)
from latentcert.trajectories.probes import NO_STATE, Readings, availability_checks, score, score_interval

_TABLES = {"one_step": "steps", "composition": "paths"}
_WALKS = {"one_step": "a predicted step", "composition": "two predicted steps"}
_BLIND = {
    "guard_action": (
        "wrong_action",
        "error ÷ a wrong action's",
        "The predictor does about as well when it is told the wrong action, so it follows a drift",
    ),
    "guard_shared": (
        "shared",
        "error ÷ a blind map's",
        "One map that is blind to the action does about as well, so the maps follow a drift, not the actions",
    ),
}
_NAME = "guard_effect"
_NEGLIGIBLE = 0.05

Stratum = dict[str, str] | None


def state_checks(evidence: SiteEvidence, every_stratum: bool = True) -> ChecksAndMetrics:
    """The checks of `state_available`: a probe reads the state on all held rows, and in each stratum.

    With `every_stratum`, a stratum of `train` that the held rows lack is untestable, so leaving it out gains nothing.
    """
    if (rows := evidence.tables.get("probe")) is None:
        return [untestable("probe", NO_STATE)], {}
    held, train = evidence.evaluation.held, evidence.evaluation.known[0]
    checks, metrics = _probe_checks(evidence, rows, None)
    for column in evidence.cell.protocol.strata:
        tags = held.table[column].gather(rows["row"])
        for value in tags.drop_nulls().unique().sort():
            stratum, figures = _probe_checks(evidence, rows.filter(tags.eq_missing(value)), {column: value})
            checks += stratum
            metrics[f"probe.{column}.{value}"] = figures["probe.accuracy"]
        trained = set(train.table[column].filter(train.ordinary).drop_nulls().unique()) if every_stratum else set()
        for value in sorted(trained - set(tags.drop_nulls().unique())):
            absent = f'No test row has {column} "{value}", which protocol.strata gates. Hold some out.'
            checks.append(untestable("probe", absent, {column: value}, "ours"))
    return checks, metrics


def _probe_checks(evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
    """Check the probe of each gated variable on some rows of the table of probe readings."""
    state, cell = evidence.state, evidence.cell
    readings = Readings.of(state, rows, evidence.evaluation.held.units[rows["row"].to_numpy()])
    return availability_checks(state, gated_variables(evidence), readings, cell.gates, cell.seed, stratum)


def gated_variables(evidence: SiteEvidence) -> Array:
    """A mask of the state's variables that the checks gate: those that change."""
    return evidence.evaluation.held.gated_variables(evidence.state, evidence.truth)


def guard_checks(evidence: SiteEvidence, claim: str, state_available: bool) -> ChecksAndMetrics:
    """The guards of the claim `one_step` or `composition`. Those on the state gate only if the state is available."""
    blind = _blind_guards(evidence, claim)
    if not evidence.fit.state or not evidence.without_repeats("steps").height:
        return blind
    if "guards" not in evidence.cache:
        read = (name for name, table in _TABLES.items() if "read_0" in evidence.tables[table].columns)
        changes = {name: _walk_changes(evidence, name) for name in read}
        evidence.cache["guards"] = changes, *_effect_guards(evidence, changes)
    found, effect, missed = evidence.cache["guards"]
    on_state = joined(_state_guards(evidence, claim), _change_guards(evidence, claim, found[claim]))
    if claim == "one_step":
        on_state = joined(on_state, (_motionless_actions(evidence), {}), effect, missed)
    # Beside a large drift, an action-blind map is nearly as good as an exact one.
    waived = state_available and bool(effect[0]) and all_pass(effect[0])
    return joined(_gating(on_state, state_available), _gating(blind, not waived))


def _gating(found: ChecksAndMetrics, gates: bool) -> ChecksAndMetrics:
    """The checks and metrics as given if `gates` is true, and otherwise the metrics alone."""
    return found if gates else ([], found[1])


def _blind_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """Check RMS error ÷ an action-blind map's < `shared_ratio`, and for a live predictor ÷ a wrong action's too."""
    rows, metric, checks = evidence.without_repeats(_TABLES[claim]), evidence.metric, []

    def floored_ratio(ours: Floats, weights: Floats, theirs: Floats) -> Floats:
        """The ratio of two weighted mean distances, with the floor added to each."""
        return (ours / weights + metric.floor) / (theirs / weights + metric.floor)

    # A curved predictor can beat the affine action-blind map while it ignores the action.
    for name in _BLIND if evidence.evaluation.endpoints.dynamics is not None else ["guard_shared"]:
        control, measure, fails = _BLIND[name]
        if (ratio := metric.rms_ratio(rows, control)) is not None:
            terms = [*metric.rms.terms(rows, "map"), metric.rms.terms(rows, control)[0]]
            interval, gate = evidence.interval(floored_ratio, terms, rows), evidence.cell.gates.shared_ratio
            checks.append(check(name, ratio, "<", gate, origin="ours", measure=measure, fails=fails, interval=interval))
    return checks, {f"{claim}.shared_ratio": metric.rms_ratio(rows, "shared")}


def _state_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The checks `guard_state`: each gated variable is read from the predicted endpoints with a score ≥ `probe`."""
    state, cell, rows = evidence.state, evidence.cell, evidence.without_repeats(_TABLES[claim])
    each = state.each(state.from_columns("read", rows), state.from_columns("state", rows))
    checks = [
        check(
            "guard_state",
            value,
            ">=",
            cell.gates.probe,
            origin="ours",
            scope=state.scope(variable),
            measure=f"end state's {variable.score_name}",
            form=variable.score_form,
            fails=f"The true value of {state.called(variable)} cannot be read after {_WALKS[claim]}",
            interval=score_interval(variable, read, truth, rows["unit"].to_numpy(), cell.seed),
        )
        for gated, (variable, read, truth) in zip(gated_variables(evidence), each, strict=True)
        if gated and (value := score(variable, read, truth)) is not None
    ]
    return checks, {f"{claim}.probe": min((made.value for made in checks if made.value is not None), default=None)}


def _walk_changes(evidence: SiteEvidence, claim: str) -> list[Change]:
    """For each variable, how much of its change over a claim's walks is shown and is captured by the predictions."""
    state, rows = evidence.state, evidence.without_repeats(_TABLES[claim])
    ends = rows["row"].to_numpy()
    starts = evidence.evaluation.held.lineage(ends, 1 if claim == "one_step" else 2)[:, 0]
    read_start, read_end = evidence.natural_readings(starts), evidence.natural_readings(ends)
    predicted, units = state.from_columns("read", rows), rows["unit"].to_numpy()
    walks = Walks(evidence.truth[starts], evidence.truth[ends], read_start, read_end, predicted, units)
    return changes(state, walks, evidence.cell.gates, evidence.cell.seed)


def _change_guards(evidence: SiteEvidence, claim: str, found: list[Change]) -> ChecksAndMetrics:
    """The checks `guard_change`: the predictions capture at least `captured` of each variable's squared change."""
    captured = captured_shares(found)
    metrics: Metrics = {f"{claim}.captured": min(captured.values(), default=None)}
    if len(evidence.state) > 1:
        metrics |= {f"{claim}.captured.{name}": value for name, value in captured.items()}
    when = " over two steps" if claim == "composition" else ""
    return change_checks("guard_change", evidence.state, found, evidence.cell.gates, when), metrics


def _motionless_actions(evidence: SiteEvidence) -> list[Check]:
    """An untestable `guard_change` for each action that changes the state and never moves the representation."""
    return [
        untestable(
            "guard_change",
            f'The action "{action}" changes the state and never moves the representation, so no map can carry it. '
            "Use a representation that shows it.",
            {"action": action},
            "ours",
        )
        for action, reason in evidence.fit.left_out.items()
        if reason == MOTIONLESS
    ]


def _pool(evidence: SiteEvidence) -> Array:
    """An even sample of the scored actions' training steps (steps, 2), from which matched actions are drawn."""
    train = evidence.evaluation.known[0]
    steps = all_rows((train.steps()[action] for action in evidence.fit.scored), 1)
    return steps[evenly_spaced(len(steps), MOST_STARTS)]


def effect_tables(evidence: SiteEvidence) -> dict[str, pl.DataFrame | None]:
    """The tables of the state read after each held step's own action, and after an action matched on the state.

    There are none without a state, a new step, or another action to match.
    """
    evaluation, fit, steps = evidence.evaluation, evidence.fit, evidence.without_repeats("steps")
    if not fit.state or not steps.height or not fit.maps["shared"]:
        return {}
    state, train, held, pool = fit.state, evaluation.known[0], evaluation.held, _pool(evidence)
    steps, code = steps[evenly_spaced(steps.height, MOST_STARTS)], ActionCode.of(train, pool[:, 1])
    ends = steps["row"].to_numpy()
    starts, taken, actions = held.parent[ends], code(train, pool[:, 1]), code(held, ends)
    known = Starts(state.encode(train.table[pool[:, 0]]), taken)
    matching = match(state, known, Starts(evidence.truth[starts], actions), evidence.cell.seed)
    matched, read = pool[matching.matched, 1], state.from_columns("read", steps)
    action_surprise = surprises(
        Matrix.of(train.at(evaluation.site), pool[:, 0]), taken, Matrix.of(evaluation.array, starts), actions
    )
    rows = pl.DataFrame(
        {"row": ends, "unit": steps["unit"], "matched_row": matched}
        | matching.unexplained
        | {f"surprise_{index}": column for index, column in enumerate(action_surprise.T)}
        | state.as_columns("read", read)
        | state.as_columns(
            "own_read", read if evaluation.endpoints.stored is None else _reading(evidence, starts, (held, ends))
        )
        | state.as_columns("matched_read", _reading(evidence, starts, (train, matched), use="matched"))
    )
    return {"effects": rows, "later_effects": _later_rows(evidence, rows)}


def _reading(evidence: SiteEvidence, starts: Array, *actions: tuple[Forest, Array], use: str | None = None) -> Floats:
    """The state read where each held start is predicted to end, under the actions that led to given rows of forests."""
    array, endpoints, inputs = evidence.evaluation.array, evidence.evaluation.endpoints, evidence.evaluation.held.inputs
    readings = []
    for block in row_blocks(len(starts), array.shape[1] * (1 if inputs is None else 1 + inputs.shape[1])):
        h = take(array, starts[block])
        for index, (forest, rows) in enumerate(actions, start=1):
            h = endpoints.step_each(h, forest, rows[block], use if index == len(actions) else None)
        readings.append(evidence.fit.read(h))
    return np.vstack(readings)


def _later_rows(evidence: SiteEvidence, first: pl.DataFrame) -> pl.DataFrame | None:
    """The table of effects one step further along each step's first path, for an action that shows only then."""
    evaluation, state, paths = evidence.evaluation, evidence.state, evidence.without_repeats("paths")
    if evaluation.endpoints.stored is not None or not paths.height:
        return None
    held, ends = evaluation.held, paths["row"].to_numpy()
    following = paths.select(pl.col(r"^read_\d+$"), end="row", row=held.parent[ends]).unique("row", keep="first")
    rows = first.select(pl.exclude(r"^.*read_\d+$")).join(following, on="row", maintain_order="left")
    if not rows.height:
        return None
    matched, ends = (evaluation.known[0], rows["matched_row"].to_numpy()), rows["end"].to_numpy()
    other = _reading(evidence, held.parent[rows["row"].to_numpy()], matched, (held, ends), use="matched_later")
    own = state.as_columns("own_read", state.from_columns("read", rows))
    return rows.drop("end").with_columns(row=ends, **own, **state.as_columns("matched_read", other))


def _effects(evidence: SiteEvidence, rows: pl.DataFrame, found: list[Change], at: str = "read") -> Effects | None:
    """The real and the predicted advantage of each row's own action over its matched one. None if no variable moves."""
    state, moving = evidence.state, np.array([change.moves for change in found])
    truth = evidence.truth[rows["row"].to_numpy()]
    own, matched, predicted = (state.from_columns(name, rows) for name in ("own_read", "matched_read", at))
    counted = moving & np.column_stack([variable.known(values) for variable, values in state.each(truth)])
    real, expected = ((advantages(state, own, matched, end) * counted).sum(axis=1) for end in (truth, predicted))
    unexplained = {name: evidence.tables["effects"][name].to_numpy() for name in (*GUESSES, "unit")}
    action_surprise = evidence.tables["effects"].select(pl.col("^surprise_.*$")).to_numpy()
    return Effects(real, expected, unexplained, action_surprise, rows["unit"].to_numpy()) if moving.any() else None


def _effect_guards(
    evidence: SiteEvidence, found: Mapping[str, list[Change]]
) -> tuple[ChecksAndMetrics, ChecksAndMetrics]:
    """The checks `guard_effect` (real over predicted effect is within its gates), and apart from them `guard_missed`.

    `found` has the changes over each claim's walks.
    """
    if (first := evidence.tables.get("effects")) is None:
        return ([], {}), ([], {})
    cell, judged, effects = evidence.cell, [first], _effects(evidence, first, found["one_step"])
    if (second := evidence.tables.get("later_effects")) is not None:
        later = _effects(evidence, second, found["composition"])
        if effects and later and effects.predicted.mean() < _NEGLIGIBLE * later.predicted.mean():
            judged, effects = [first, second], later
    checks, metrics = effect_checks(_NAME, effects, cell.gates, cell.seed)
    if evidence.evaluation.endpoints.stored is not None and len(checks) > 1:
        of_maps = _effects(evidence, first, found["one_step"], "own_read")
        if not effect_checks(_NAME, of_maps, cell.gates, cell.seed)[0][0].passed:
            lacks = (
                "Stored predictions cannot be made again under another action, and the fitted maps find no effect of "
                "the actions to compare them with. Give the predictor as a callable."
            )
            checks = [untestable(_NAME, lacks, origin="ours")]
    missed, more = _missed_guard(evidence, judged)
    metrics |= {"effect.steps": len(judged) if effects else None}
    return (checks, {f"one_step.{name}": value for name, value in (metrics | more).items()}), (missed, {})


def _missed_guard(evidence: SiteEvidence, tables: list[pl.DataFrame]) -> ChecksAndMetrics:
    """The checks `guard_missed`: no action's effect is shown to be missed by `missed_effect` of its size."""
    held, gates, steps = evidence.evaluation.held, evidence.cell.gates, []
    code = ActionCode.of(evidence.evaluation.known[0], _pool(evidence)[:, 1])
    actions = code.judged(held, tables[0]["row"].to_numpy(), gates.min_units)
    for length, rows in enumerate(tables, start=1):
        walks = held.lineage(rows["row"].to_numpy(), length)
        start, end = evidence.natural_readings(walks[:, 0]), evidence.natural_readings(walks[:, -1])
        action_surprise = rows.select(pl.col("^surprise_.*$")).to_numpy()
        steps.append(
            Responses(
                actions, action_surprise, start, end, evidence.state.from_columns("read", rows), rows["unit"].to_numpy()
            )
        )
    return missed_checks("guard_missed", "action's effect missed", evidence.state, steps, gates)
