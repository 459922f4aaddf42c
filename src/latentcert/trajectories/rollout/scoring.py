"""The claims of a rollout study, and the stages that score them from the rollouts' evidence."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.check import ChecksAndMetrics, Metrics, any_fail, check, joined, untestable
from latentcert.checks.findings import Findings, decide_all, with_rehearsal
from latentcert.checks.reasons import borderline, worst
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced, figure_interval
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import Variable
from latentcert.trajectories.change import bounded_ratio, overall_ratio
from latentcert.trajectories.effect import (
    GUESSES,
    Effects,
    Responses,
    advantages,
    apart_from_start,
    effect_checks,
    missed_checks,
)
from latentcert.trajectories.probes import (
    INFORMATIVE,
    NO_STATE,
    STATE_AVAILABLE,
    Readings,
    add_last_action,
    availability_checks,
    informative_checks,
)
from latentcert.trajectories.rollout.evidence import Evaluation, Rollouts, latent_metrics
from latentcert.trajectories.rollout.figures import latent_figure, state_figures
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.settings import OpenedRollout, OwnModels, start_windows
from latentcert.trajectories.settings import site_note

RULES = (
    INFORMATIVE,
    STATE_AVAILABLE,
    Rule(
        "state_change",
        "At the horizon and on the way, has every variable changed as it does in the world?",
        "The rollouts capture the change in every variable that moves, and keep those that do not.",
        "test",
    ),
    Rule(
        "action_effect",
        "Is that change because of the actions?",
        "Other actions from like states change the rollouts as they change the world, to within the gates.",
        "test",
    ),
    Rule(
        "rollout",
        "Rolled out to the horizon, does the model move every variable as the world does, because of the actions?",
        "The state can be read, and the rollouts move it to the horizon as the world does, because of the actions.",
        "test",
        parts=("state_available", "state_change", "action_effect"),
    ),
)
_ALL_REPEATS = "Every test start repeats a training one. Hold out new episodes, or use a longer horizon."
_MEASURES = {"throughout": "change captured on the way", "kept": "still state kept"}
_FAILURES = {
    "throughout": "On the way to the horizon, the predictions do not change {} as the world does",
    "kept": "At the horizon the true frames still show {}, which hardly moves, and the predictions lose it",
}
_CONSTANT = 1e-12
_JUDGED_STEPS = 16


def score_development(opened: OpenedRollout) -> Findings:
    """The development stage: check that the representation is informative, and rehearse if nothing is unsealed."""
    fitted = Fitted.from_bundle(opened.fitted)
    checks, metrics = informative_checks(opened.cell.gates, **fitted.sizes)
    found = Findings(checks={"informative": checks}, metrics=metrics, notes=_development_notes(opened, fitted))
    return with_rehearsal(found, score_dev(opened) if opened.cell.unseal == "never" else None, RULES)


def _development_notes(opened: OpenedRollout, fitted: Fitted) -> list[str]:
    """Notes for the report on the site, on which model is on trial, and on how frames and states are taken."""
    own, notes = opened.cell.live_model or OwnModels(), []
    if len(opened.parts["train"].facts["sites"]) > 1:
        notes.append(site_note(fitted.site, fixed=bool(opened.cell.protocol.site)))
    notes.append(
        "The claims are about your own model. latentcert cannot tell whether it was trained on the test episodes."
        if own.model
        else "No model was given, so the claims are about linear dynamics fitted on the representation."
    )
    if fitted.frames.axes is not None:
        notes.append(f"Frames are read, fitted and compared in their {fitted.frames.axes.shape[1]} leading components.")
    return notes + (fitted.state.notes() if fitted.state else [])


def score_dev(opened: OpenedRollout) -> Findings | None:
    """Score the sealed claims on `dev`, as a rehearsal. None where no episode of `dev` is long enough."""
    protocol = opened.cell.protocol
    has_starts = len(start_windows(Forest(opened.parts["dev"], False), protocol.history, protocol.horizon))
    return _score_held(evaluation_of(opened, "dev")) if has_starts else None


def score_test(opened: OpenedRollout) -> Findings:
    """The test stage: score the sealed claims on `test`, and add the caveats."""
    evaluation = evaluation_of(opened, "test")
    found = _score_held(evaluation)
    found.caveats |= borderline(decide_all(RULES, opened.earlier[DEVELOPMENT], found))
    if state := evaluation.fitted.state:
        gated = evaluation.held.gated_variables(state, evaluation.truth)
        add_last_action(state, gated, evaluation.train, evaluation.held, found)
    return found


def evaluation_of(opened: OpenedRollout, part: str) -> Evaluation:
    """Set up the evaluation of a cell's model on one of its opened parts."""
    train, held = Forest(opened.parts["train"], False), Forest(opened.parts[part], False)
    own = opened.cell.live_model or OwnModels()
    return Evaluation(opened.cell, Fitted.from_bundle(opened.fitted), own, train, held, opened.scheduler)


def _score_held(evaluation: Evaluation) -> Findings:
    """Roll the model out on a held-out part, and gather the checks, metrics, evidence and figures of its claims."""
    state, judged_starts = evaluation.fitted.state, len(evaluation.windows)
    repeats = len(evaluation.candidates) - judged_starts
    found = Findings(metrics={"starts": judged_starts, "left_out.repeats": repeats})
    if repeats:
        found.notes.append(f"{repeats:,} test starts repeat a training window's frames and actions, and are left out.")
    lacks = NO_STATE if state is None else _ALL_REPEATS
    judged: dict[str, ChecksAndMetrics] = {
        "state_available": _state_available(evaluation, found),
        "state_change": ([untestable("change", lacks, origin="ours")], {}),
        "action_effect": ([untestable("effect", lacks, origin="ours")], {}),
    }
    if judged_starts:
        starts = found.tables["starts"] = evaluation.start_rows()
        steps, frames = evaluation.step_rows(starts["matched_row"].to_numpy() if state else None)
        steps = steps.hstack(evaluation.surprise_columns()) if state else steps
        found.tables |= {"steps": steps, "choices": evaluation.choice_rows()}
        found.arrays |= {"predicted/frames": frames} if evaluation.own.model else {}
        found.metrics |= latent_metrics(steps, found.tables["choices"])
        if state is not None:
            judged |= _on_the_state(evaluation, Rollouts(evaluation.cell, state, starts, steps), found)
        found.exhibits.append(latent_figure(evaluation.cell, found.metrics))
    for claim, (checks, metrics) in judged.items():
        # No paper states this certificate, so none of it is theirs.
        found.checks[claim] = [made.model_copy(update={"origin": "ours"}) for made in checks]
        found.metrics |= metrics
    return found


def _state_available(evaluation: Evaluation, found: Findings) -> ChecksAndMetrics:
    """The checks of `state_available` on a held-out part. Their table and notes are added to `found`."""
    state, cell, rows = evaluation.fitted.state, evaluation.cell, evaluation.probe_rows()
    if state is None or rows is None:
        return [untestable("probe", NO_STATE)], {}
    found.tables["probe"] = rows
    gated = evaluation.held.gated_variables(state, evaluation.truth)
    readings = Readings.of(state, rows, rows["unit"].to_numpy())
    checks, metrics = availability_checks(state, gated, readings, cell.gates, cell.seed)
    if evaluation.own.readout and any_fail(checks):
        found.remarks["state_available"] = "Your readout stood in for the probe: check its units and its order."
    unread = [
        v.name
        for v, g in zip(state, gated, strict=True)
        if not g and (metrics[f"probe.{v.name}"] or 1) < cell.gates.probe
    ]
    if unread:
        found.notes.append(f"No claim is about {listed(unread)}: it never changes, and cannot be read.")
    return checks, metrics


def _on_the_state(evaluation: Evaluation, rollouts: Rollouts, found: Findings) -> dict[str, ChecksAndMetrics]:
    """The checks of `state_change` and `action_effect`, by claim. Their remarks and figures are added to `found`."""
    code, held, history = evaluation.fitted.code, evaluation.held, evaluation.history
    overlap = found.tables["overlap"] = evaluation.overlap_rows(rollouts.state)
    checks, metrics = state_change(rollouts)
    if evaluation.own.model is None and held.inputs is None:
        taken = held.table["action"].gather(evaluation.windows[:, history:].ravel()).unique().sort()
        if unknown := [action for action in taken if action not in code.names]:
            lacks = f"There is no training step of {listed(unknown)}, so the dynamics lack it. Put some in train."
            checks, metrics = [untestable("change", lacks)], {}
    diverged = rollouts.steps.filter("diverged")["step"].to_numpy()
    remarks = [_reach_in_words(rollouts)] if metrics else []
    if len(diverged):
        share = f"{np.sum(diverged == diverged.max())} of {rollouts.starts.height:,} starts"
        remarks.append(f"The model diverges to NaN or infinity from step {diverged.min()}, on {share} by the last.")
    found.remarks |= dict.fromkeys(("state_change", "rollout"), " ".join(remarks).strip())
    found.exhibits += state_figures(rollouts, held.table["id"].gather(rollouts.starts["row"]).to_list())

    def actions(step: int) -> list[str | None]:
        """The action names, with None for each that too few units take at this step."""
        return code.judged(held, evaluation.windows[:, history + step - 1], evaluation.cell.gates.min_units)

    return {"state_change": (checks, metrics), "action_effect": action_effect(rollouts, overlap, actions)}


def _reach_in_words(rollouts: Rollouts) -> str:
    """Sentences that give the reach, which variable fails first after it, and any failure before it."""
    reach, horizon = rollouts.reach, rollouts.cell.protocol.horizon
    failures = {}
    for step, checks in enumerate(rollouts.change_checks, start=1):
        made = worst(checks)
        if made and not made.passed:
            failures[step] = f'"{made.scope["variable"]}"' if made.scope else "the state"
    sentences = [f"The reach is {reach} of {horizon} steps"]
    if later := [step for step in failures if step > reach]:
        unjudged = ", and the steps between cannot be judged" * (later[0] > reach + 1)
        sentences[0] += f": {failures[later[0]]} fails at step {later[0]}{unjudged}"
    if earlier := [step for step in failures if step < reach]:
        sentences.append(f"Before it begins to hold, {failures[earlier[-1]]} fails, as late as step {earlier[-1]}")
    return ". ".join(sentences) + "."


def state_change(rollouts: Rollouts) -> ChecksAndMetrics:
    """Check that rollouts capture each moving variable's change, at the horizon and on the way, and keep the rest.

    Each value is (L_blind − L_predicted) / (L_blind − L_true), and must reach the gate `captured`.
    """
    horizon = rollouts.cell.protocol.horizon
    metrics: Metrics = {"reach": rollouts.reach}
    for step in range(1, horizon + 1):
        captured = rollouts.captured(step)
        metrics[f"captured.{step}"] = min(captured.values(), default=None)
        if len(rollouts.state) > 1:
            metrics |= {f"captured.{step}.{name}": value for name, value in captured.items()}
    metrics["captured"] = metrics[f"captured.{horizon}"]
    checks = sorted(rollouts.change_checks[-1], key=lambda made: np.inf if made.value is None else made.value)
    checks = [made.model_copy(update={"scope": made.scope | {"step": str(horizon)}}) for made in checks]
    for name, gains in (("throughout", _gains_on_the_way(rollouts)), ("kept", _gains_of_still_variables(rollouts))):
        made = [_share_check(rollouts, name, *each) for each in gains]
        checks, metrics[name] = checks + made, min((each.value or 0.0 for each in made), default=None)
    return checks, metrics


def _share_check(rollouts: Rollouts, name: str, variable: Variable, gains: Floats) -> Check:
    """Check that Σ predicted gain / Σ true gain ≥ `captured` for one variable, where `gains` is (2, starts)."""
    state, terms = rollouts.state, [*gains, np.ones(gains.shape[1])]
    return check(
        name,
        overall_ratio(terms),
        ">=",
        rollouts.cell.gates.captured,
        origin="ours",
        scope=state.scope(variable),
        measure=_MEASURES[name],
        form="percent",
        fails=_FAILURES[name].format(state.called(variable)),
        interval=figure_interval(bounded_ratio, terms, rollouts.units, rollouts.cell.seed),
    )


def _gains_on_the_way(rollouts: Rollouts) -> Iterator[tuple[Variable, Floats]]:
    """Yield each variable that moves before the horizon, with its gains summed over the steps at which it moves.

    They make the check `throughout`, since a model may be right at the horizon alone.
    """
    for index, variable in enumerate(rollouts.state):
        if rollouts.counted[:-1, :, index].any():
            yield variable, rollouts.summed_gains[index]


def _gains_of_still_variables(rollouts: Rollouts) -> Iterator[tuple[Variable, Floats]]:
    """Yield each readable variable that does not move, with its gains over a constant guess at the horizon.

    They make the check `kept`, since a model may lose what stands still, such as a goal.
    """
    if len(np.unique(rollouts.units)) < rollouts.cell.gates.min_units:
        return  # With so few, even a variable that travels far is not shown to move.
    horizon = rollouts.cell.protocol.horizon
    ends = rollouts.state.each(*(rollouts.at(name, horizon) for name in ("state", "read", "true_read")))
    for change, (variable, truth, *readings) in zip(rollouts.changes[-1], ends, strict=True):
        known = variable.known(truth)
        blind = variable.loss(variable.commonest, truth) * known
        gains = np.stack([blind - variable.loss(read, truth) * known for read in readings])
        if not change.moves and blind.mean() > _CONSTANT and gains[1].sum() >= rollouts.cell.gates.probe * blind.sum():
            yield variable, gains


def action_effect(
    rollouts: Rollouts, overlap: pl.DataFrame, actions: Callable[[int], list[str | None]]
) -> ChecksAndMetrics:
    """Check that the rollouts respond to actions as the world does: overall, and for each action at each step.

    `actions` gives the names of the actions that can be judged at a step.
    """
    state, gates, horizon, units = rollouts.state, rollouts.cell.gates, rollouts.cell.protocol.horizon, rollouts.units
    true, own = list(rollouts.by_step("true_read")), list(rollouts.by_step("read"))
    surprises = rollouts.steps.select("^surprise_.*$").to_numpy().reshape(len(units), horizon, -1).swapaxes(0, 1)

    def summed(targets: Iterable[Floats]) -> Floats:
        """Each start's advantage of its own over matched actions at `targets`, summed over steps and variables."""
        steps = zip(own, rollouts.by_step("matched_read"), targets, rollouts.counted, strict=True)
        return np.sum([(advantages(state, *step) * counted).sum(axis=1) for *step, counted in steps], axis=0)

    def responses(step: int, last: int) -> list[Responses]:
        """The responses to the action that led to `step`, at each step from that one until `last`."""
        start = true[step - 2] if step > 1 else state.from_columns("true_read", rollouts.starts)
        taken = actions(step), apart_from_start(state, surprises[step - 1], start)
        stood = own[step - 2] if step > 1 else None
        return [Responses(*taken, start, true[at], own[at], units, stood) for at in range(step - 1, min(last, horizon))]

    guesses = {name: overlap[name].to_numpy() for name in (*GUESSES, "unit")}
    effects = Effects(summed(rollouts.by_step("state")), summed(own), guesses, surprises[0], units)
    judged = (horizon - evenly_spaced(horizon, _JUDGED_STEPS))[::-1].tolist()
    each_step = [at for step in judged for at in responses(step, step + 1)]
    return joined(
        effect_checks("effect", effects if rollouts.counted.any() else None, gates, rollouts.cell.seed),
        missed_checks("missed", "first action's effect missed", state, responses(1, horizon), gates),
        missed_checks("missed_step", "any action's effect missed", state, each_step, gates),
    )
