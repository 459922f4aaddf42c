"""The guards, which stop a drift, or a code for the last action, from passing as dynamics."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, Metrics, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix
from latentcert.inputs.forest import Forest, all_rows, take
from latentcert.trajectories.change import Change, Walks, captured_shares, change_checks, changes
from latentcert.trajectories.closure.evidence import SiteEvidence, read_score
from latentcert.trajectories.closure.probes import gated_variables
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
from latentcert.trajectories.probes import score, score_interval

TABLES = {"one_step": "steps", "composition": "paths"}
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


def blind_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps know which action was taken."""
    rows, metric, checks = evidence.kept(TABLES[claim]), evidence.metric, []

    def floored_ratio(ours: Floats, weights: Floats, theirs: Floats) -> Floats:
        return (ours / weights + metric.floor) / (theirs / weights + metric.floor)

    # A curved predictor can beat the affine action-blind map while it ignores the action.
    for name in _BLIND if evidence.evaluation.endpoints.dynamics is not None else ["guard_shared"]:
        control, measure, fails = _BLIND[name]
        if (ratio := metric.rms_ratio(rows, control)) is not None:
            terms = [*metric.rms.terms(rows, "map"), metric.rms.terms(rows, control)[0]]
            interval, gate = evidence.interval(floored_ratio, terms, rows), evidence.cell.gates.shared_ratio
            checks.append(check(name, ratio, "<", gate, origin="ours", measure=measure, fails=fails, interval=interval))
    return checks, {f"{claim}.shared_ratio": metric.rms_ratio(rows, "shared")}


def pooled_state_guard(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps land in the right state."""
    read = read_score(evidence.kept(TABLES[claim]), "read")
    fails = "The probe cannot read the true end state from the predicted endpoint, so the maps miss the state"
    made = check(
        "guard_state", read, ">=", evidence.cell.gates.probe, origin="ours", measure="end state's score", fails=fails
    )
    return [made], {f"{claim}.probe": read}


def variable_state_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps land on the right value of each variable that varies among the endpoints."""
    state, cell, rows = evidence.state, evidence.cell, evidence.kept(TABLES[claim])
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


def walk_changes(evidence: SiteEvidence, claim: str) -> list[Change]:
    state, rows = evidence.state, evidence.kept(TABLES[claim])
    ends = rows["row"].to_numpy()
    starts = evidence.evaluation.held.lineage(ends, 1 if claim == "one_step" else 2)[:, 0]
    read_start, read_end = evidence.natural_readings(starts), evidence.natural_readings(ends)
    predicted, units = state.from_columns("read", rows), rows["unit"].to_numpy()
    walks = Walks(evidence.truth[starts], evidence.truth[ends], read_start, read_end, predicted, units)
    return changes(state, walks, evidence.cell.gates, evidence.cell.seed)


def change_guards(evidence: SiteEvidence, claim: str, found: list[Change]) -> ChecksAndMetrics:
    """The maps change each variable as the world does."""
    captured = captured_shares(found)
    metrics: Metrics = {f"{claim}.captured": min(captured.values(), default=None)}
    if len(evidence.state) > 1:
        metrics |= {f"{claim}.captured.{name}": value for name, value in captured.items()}
    when = " over two steps" if claim == "composition" else ""
    return change_checks("guard_change", evidence.state, found, evidence.cell.gates, when), metrics


def unfelt_actions(evidence: SiteEvidence) -> list[Check]:
    """An action that leaves the representation where it is has no steps on trial, and yet it changes the state."""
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


_NAME = "guard_effect"
_NEGLIGIBLE = 0.05


def _pool(evidence: SiteEvidence) -> Array:
    train = evidence.evaluation.known[0]
    steps = all_rows((train.steps()[action] for action in evidence.fit.scored), 1)
    return steps[evenly_spaced(len(steps), MOST_STARTS)]


def effect_tables(evidence: SiteEvidence) -> dict[str, pl.DataFrame | None]:
    """There are none where there is no state, no kept step, or no other action to match."""
    evaluation, fit, steps = evidence.evaluation, evidence.fit, evidence.kept("steps")
    if not fit.state or not steps.height or not fit.maps["shared"]:
        return {}
    state, train, held, pool = fit.state, evaluation.known[0], evaluation.held, _pool(evidence)
    steps, code = steps[evenly_spaced(steps.height, MOST_STARTS)], ActionCode.of(train, pool[:, 1])
    ends = steps["row"].to_numpy()
    starts, taken, actions = held.parent[ends], code(train, pool[:, 1]), code(held, ends)
    known = Starts(state.encode(train.table[pool[:, 0]]), taken)
    matching = match(state, known, Starts(evidence.truth[starts], actions), evidence.cell.seed)
    matched, read = pool[matching.matched, 1], state.from_columns("read", steps)
    unforetold = surprises(
        Matrix.of(train.at(evaluation.site), pool[:, 0]), taken, Matrix.of(evaluation.array, starts), actions
    )
    rows = pl.DataFrame(
        {"row": ends, "unit": steps["unit"], "matched_row": matched}
        | matching.unexplained
        | {f"surprise_{index}": column for index, column in enumerate(unforetold.T)}
        | state.as_columns("read", read)
        | state.as_columns(
            "own_read", read if evaluation.endpoints.stored is None else _reading(evidence, starts, (held, ends))
        )
        | state.as_columns("matched_read", _reading(evidence, starts, (train, matched), use="matched"))
    )
    return {"effects": rows, "later_effects": _later_rows(evidence, rows)}


def _reading(evidence: SiteEvidence, starts: Array, *actions: tuple[Forest, Array], use: str | None = None) -> Floats:
    """The reader's word on where each start ends, under the actions that led to some rows of some forests."""
    array, endpoints, inputs = evidence.evaluation.array, evidence.evaluation.endpoints, evidence.evaluation.held.inputs
    readings = []
    for block in row_blocks(len(starts), array.shape[1] * (1 if inputs is None else 1 + inputs.shape[1])):
        h = take(array, starts[block])
        for index, (forest, rows) in enumerate(actions, start=1):
            h = endpoints.step_each(h, forest, rows[block], use if index == len(actions) else None)
        readings.append(evidence.fit.read(h))
    return np.vstack(readings)


def _later_rows(evidence: SiteEvidence, first: pl.DataFrame) -> pl.DataFrame | None:
    """One step on, along each step's first path, for an action that shows in the state only then."""
    evaluation, state, paths = evidence.evaluation, evidence.state, evidence.kept("paths")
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
    state, moving = evidence.state, np.array([change.moves for change in found])
    truth = evidence.truth[rows["row"].to_numpy()]
    own, matched, predicted = (state.from_columns(name, rows) for name in ("own_read", "matched_read", at))
    counted = moving & np.column_stack([variable.known(values) for variable, values in state.each(truth)])
    real, expected = ((advantages(state, own, matched, end) * counted).sum(axis=1) for end in (truth, predicted))
    unexplained = {name: evidence.tables["effects"][name].to_numpy() for name in (*GUESSES, "unit")}
    unforetold = evidence.tables["effects"].select(pl.col("^surprise_.*$")).to_numpy()
    return Effects(real, expected, unexplained, unforetold, rows["unit"].to_numpy()) if moving.any() else None


def effect_guards(
    evidence: SiteEvidence, found: Mapping[str, list[Change]]
) -> tuple[ChecksAndMetrics, ChecksAndMetrics]:
    """`guard_effect`, and `guard_missed`. `found` has the changes of each claim's walks."""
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
    held, gates, steps = evidence.evaluation.held, evidence.cell.gates, []
    code = ActionCode.of(evidence.evaluation.known[0], _pool(evidence)[:, 1])
    actions = code.judged(held, tables[0]["row"].to_numpy(), gates.min_units)
    for length, rows in enumerate(tables, start=1):
        walks = held.lineage(rows["row"].to_numpy(), length)
        start, end = evidence.natural_readings(walks[:, 0]), evidence.natural_readings(walks[:, -1])
        unforetold = rows.select(pl.col("^surprise_.*$")).to_numpy()
        steps.append(
            Responses(
                actions, unforetold, start, end, evidence.state.from_columns("read", rows), rows["unit"].to_numpy()
            )
        )
    return missed_checks("guard_missed", "action's effect missed", evidence.state, steps, gates)
