"""The two stages of a rollout study: development, and the test rows."""

import numpy as np
import polars as pl

from latentcert.claims.caveats import borderline
from latentcert.claims.checks import ChecksAndMetrics, any_fail, untestable
from latentcert.claims.findings import Findings
from latentcert.claims.rehearsal import decide_all, with_rehearsal
from latentcert.claims.verdicts import DEVELOPMENT, Rule
from latentcert.dynamics.availability import NO_STATE, STATE_AVAILABLE, Readings, availability_checks
from latentcert.dynamics.forest import Forest
from latentcert.dynamics.informative import INFORMATIVE, informative_checks
from latentcert.dynamics.last_action import add_last_action
from latentcert.dynamics.predictions import as_predictions, item_name
from latentcert.dynamics.wording import site_note
from latentcert.rollout.action_effect import action_effect
from latentcert.rollout.evidence import Evaluation
from latentcert.rollout.figures import latent_figure, state_figures
from latentcert.rollout.fitted import Fitted
from latentcert.rollout.live_model import OwnModels
from latentcert.rollout.rollouts import Rollouts, latent_metrics
from latentcert.rollout.settings import OpenedRollout
from latentcert.rollout.state_change import course, state_change
from latentcert.rollout.windows import start_windows
from latentcert.schema.errors import listed

_ALL_REPEATS = "Every test start repeats a training one. Hold out new episodes, or use a longer horizon."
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


def evaluation_of(opened: OpenedRollout, part: str) -> Evaluation:
    train, held = Forest(opened.parts["train"], False), Forest(opened.parts[part], False)
    own = opened.cell.live_model or OwnModels()
    return Evaluation(opened.cell, Fitted.from_bundle(opened.fitted), own, train, held, opened.scheduler)


def score_development(opened: OpenedRollout) -> Findings:
    fitted = Fitted.from_bundle(opened.fitted)
    checks, metrics = informative_checks(opened.cell.gates, **fitted.sizes)
    found = Findings(checks={"informative": checks}, metrics=metrics, notes=_development_notes(opened, fitted))
    return with_rehearsal(found, score_dev(opened) if opened.cell.unseal == "never" else None, RULES)


def _development_notes(opened: OpenedRollout, fitted: Fitted) -> list[str]:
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
    protocol = opened.cell.protocol
    has_starts = len(start_windows(Forest(opened.parts["dev"], False), protocol.history, protocol.horizon))
    return _score_held(evaluation_of(opened, "dev")) if has_starts else None


def score_test(opened: OpenedRollout) -> Findings:
    evaluation = evaluation_of(opened, "test")
    found = _score_held(evaluation)
    found.caveats |= borderline(decide_all(RULES, opened.earlier[DEVELOPMENT], found))
    if state := evaluation.fitted.state:
        gated = evaluation.held.gated_variables(state, evaluation.truth)
        add_last_action(state, gated, evaluation.train, evaluation.held, found)
    return found


def _score_held(evaluation: Evaluation) -> Findings:
    state, kept = evaluation.fitted.state, len(evaluation.windows)
    repeats = len(evaluation.candidates) - kept
    found = Findings(metrics={"starts": kept, "left_out.repeats": repeats})
    if repeats:
        found.notes.append(f"{repeats:,} test starts repeat a training window's frames and actions, and are left out.")
    lacks = NO_STATE if state is None else _ALL_REPEATS
    judged: dict[str, ChecksAndMetrics] = {
        "state_available": _state_available(evaluation, found),
        "state_change": ([untestable("change", lacks, origin="ours")], {}),
        "action_effect": ([untestable("effect", lacks, origin="ours")], {}),
    }
    if kept:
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
    code, held, history = evaluation.fitted.code, evaluation.held, evaluation.history
    overlap = found.tables["overlap"] = evaluation.overlap_rows(rollouts.state)
    checks, metrics = state_change(rollouts)
    if evaluation.own.model is None and held.inputs is None:
        taken = held.table["action"].gather(evaluation.windows[:, history:].ravel()).unique().sort()
        if unknown := [action for action in taken if action not in code.names]:
            lacks = f"There is no training step of {listed(unknown)}, so the dynamics lack it. Put some in train."
            checks, metrics = [untestable("change", lacks)], {}
    diverged = rollouts.steps.filter("diverged")["step"].to_numpy()
    remarks = [course(rollouts)] if metrics else []
    if len(diverged):
        share = f"{np.sum(diverged == diverged.max())} of {rollouts.starts.height:,} starts"
        remarks.append(f"The model diverges to NaN or infinity from step {diverged.min()}, on {share} by the last.")
    found.remarks |= dict.fromkeys(("state_change", "rollout"), " ".join(remarks).strip())
    found.exhibits += state_figures(rollouts, held.table["id"].gather(rollouts.starts["row"]).to_list())

    def actions(step: int) -> list[str | None]:
        return code.judged(held, evaluation.windows[:, history + step - 1], evaluation.cell.gates.min_units)

    return {"state_change": (checks, metrics), "action_effect": action_effect(rollouts, overlap, actions)}


def step_predictions(opened: OpenedRollout) -> pl.DataFrame | None:
    if (steps := opened.earlier["test"].tables.get("steps")) is None:
        return None
    return as_predictions(steps, opened.parts["test"].tables["observations"], Fitted.from_bundle(opened.fitted).state)


def start_losses(opened: OpenedRollout) -> pl.DataFrame:
    """Each kept test start's loss at the horizon. It is in the state's terms, so different latents can be compared."""
    state, tables, table = (
        Fitted.from_bundle(opened.fitted).state,
        opened.earlier["test"].tables,
        opened.parts["test"].tables["observations"],
    )
    if state is None or "steps" not in tables:
        return pl.DataFrame(schema={"item": pl.String, "unit": pl.String, "loss": pl.Float64})
    last = tables["steps"].filter(step=(horizon := opened.cell.protocol.horizon))
    losses = state.losses(state.from_columns("read", last), state.from_columns("state", last))
    return table[last["row"]].select("unit", item=item_name(pl.lit(horizon)), loss=np.mean(losses, axis=1))
