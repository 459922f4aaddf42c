"""Why a verdict fell as it did: the actions' alignment, and linear dynamics of the representation and the state."""

from dataclasses import replace

import polars as pl

from latentcert.claims.checks import all_pass, any_fail
from latentcert.claims.findings import measured
from latentcert.dynamics.alignment import alignment as action_alignment
from latentcert.dynamics.forest import Forest
from latentcert.dynamics.parts import forest_part
from latentcert.dynamics.true_state import MOST_COLUMNS, narrow_state
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.rollout.evidence import Evaluation
from latentcert.rollout.fitting import fit_site
from latentcert.rollout.live_model import OwnModels
from latentcert.rollout.rollouts import Rollouts
from latentcert.rollout.scoring import evaluation_of
from latentcert.rollout.settings import OpenedRollout
from latentcert.schema.certificate import Diagnostic, Finding

_SITE = "state"


def _held(opened: OpenedRollout) -> Evaluation:
    evaluation = evaluation_of(opened, "test" if "test" in opened.parts else "dev")
    if evaluation.fitted.state is None:
        raise NotApplicable("It needs a state.")
    return evaluation


def _rolled(evaluation: Evaluation, subject: str) -> tuple[Rollouts, Diagnostic]:
    state, horizon = evaluation.fitted.state, evaluation.cell.protocol.horizon
    if state is None or not len(evaluation.windows):
        raise NotApplicable("There is no new start to roll out from.")
    rollouts = Rollouts(evaluation.cell, state, evaluation.start_rows(), evaluation.step_rows()[0])
    if not (captured := rollouts.captured(horizon)):
        raise NotApplicable("No variable is seen to move.")
    worst = min(captured, key=captured.__getitem__)
    summary = (
        f'At step {horizon}, {subject} capture {captured[worst]:.2g} of the change in "{worst}", their worst variable, '
        f"and their reach is {rollouts.reach}."
    )
    metrics = {"reach": rollouts.reach, "captured": captured[worst]} | {f"captured.{n}": v for n, v in captured.items()}
    return rollouts, Diagnostic(status="done", summary=summary, metrics=measured(metrics))


def _change_failed(opened: OpenedRollout) -> bool:
    return "test" in opened.earlier and any_fail(opened.earlier["test"].checks["state_change"])


def alignment(opened: OpenedRollout) -> Explanation:
    return action_alignment(opened, opened.fitted.facts["site"], ["state_change", "action_effect"])


def fitted(opened: OpenedRollout) -> Explanation:
    evaluation = _held(opened)
    if evaluation.own.model is None:
        raise NotApplicable("No model was given, so the fitted dynamics are what the claims are about.")
    linear = replace(evaluation, own=OwnModels(readout=evaluation.own.readout))
    rollouts, diagnostic = _rolled(linear, "linear dynamics fitted on the same representation")
    findings = []
    if _change_failed(opened) and all_pass(rollouts.change_checks[-1]):
        text = f"{diagnostic.summary} So the representation is enough, and the model falls short of it."
        advice = "Check how the model takes its actions and history, and train it on longer rollouts."
        findings.append(Finding(weight=0.9, text=text, advice=advice))
    return Explanation(diagnostic.model_copy(update={"findings": findings}))


def true_state(opened: OpenedRollout) -> Explanation:
    evaluation = _held(opened)
    state = narrow_state(evaluation.fitted.state)

    def of_states(table: pl.DataFrame) -> Forest:
        features = state.features(state.encode(table), MOST_COLUMNS)
        return Forest(forest_part(table, {_SITE: features}, {_SITE: 0.0}), False)

    cell = replace(opened.cell, live_model=None)
    train, dev, held = map(
        of_states, (evaluation.train.table, opened.parts["dev"].tables["observations"], evaluation.held.table)
    )
    on_states = Evaluation(cell, fit_site(cell, train, dev, _SITE)[0], OwnModels(), train, held, opened.scheduler)
    rollouts, diagnostic = _rolled(on_states, "linear dynamics of the true state itself")
    findings = []
    if _change_failed(opened):
        holds = all_pass(rollouts.change_checks[-1])
        meaning = (
            "So the world can be predicted that far."
            if holds
            else "So the world is random, or curved, or the state leaves something out. Even the best model captures "
            "only the share of a change that can be predicted."
        )
        advice = (
            "Look to the model or the representation."
            if holds
            else "Try a shorter horizon or a longer history, and leave out of the state what changes at random."
        )
        findings.append(Finding(weight=0.6 if holds else 0.8, text=f"{diagnostic.summary} {meaning}", advice=advice))
    return Explanation(diagnostic.model_copy(update={"findings": findings}))
