"""Rollout's diagnostics: are the actions a step off, and does a simple reference pass where the model did not?"""

from dataclasses import replace

from latentcert.checks.arrays import Bundle
from latentcert.checks.check import all_pass, any_fail
from latentcert.checks.findings import measured
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.inputs.forest import Forest, forest_part
from latentcert.method import OPEN_PARTS, Explanation, NotApplicable
from latentcert.stored.records import Diagnostic, Finding
from latentcert.trajectories.alignment import alignment as action_alignment
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.fitting import fit_site
from latentcert.trajectories.rollout.scoring import score_held
from latentcert.trajectories.rollout.settings import OpenedRollout, OwnModels
from latentcert.trajectories.settings import MOST_COLUMNS, narrow_state

_STATE_SITE = "state"
_ENOUGH_EPISODES = "So these episodes are enough for a model to pass."
_BETTER_MODEL = "A better model may settle it without more of them."


def alignment(opened: OpenedRollout) -> Explanation:
    """Diagnose whether the logged actions are one step off from the frames."""
    return action_alignment(opened, opened.fitted.facts["site"], ["state_change", "action_effect"])


def fitted(opened: OpenedRollout) -> Explanation:
    """Diagnose whether linear dynamics of the same representation pass where the user's model did not."""
    own = opened.cell.live_model or OwnModels()
    if own.model is None:
        raise NotApplicable("No model was given, so the fitted dynamics are what the claims are about.")
    part = _part_to_explain(opened)
    linear = replace(opened, cell=replace(opened.cell, live_model=OwnModels(readout=own.readout)))
    cause = Finding(
        weight=0.9,
        text="So the representation is enough, and the model falls short of it.",
        advice="Check how the model takes its actions and history, and train it on longer rollouts.",
    )
    return _explained(linear, part, "linear dynamics fitted on the same representation", cause)


def true_state(opened: OpenedRollout) -> Explanation:
    """Diagnose whether linear dynamics of the true state pass where the model did not."""
    part, state = _part_to_explain(opened), narrow_state(Fitted.from_bundle(opened.fitted).state)

    def of_states(bundle: Bundle) -> Bundle:
        """A copy of a part in which the true state is the representation."""
        table = bundle.tables["observations"]
        return forest_part(table, {_STATE_SITE: state.features(state.encode(table), MOST_COLUMNS)}, {_STATE_SITE: 0.0})

    cell = replace(opened.cell, live_model=None)
    parts = {name: of_states(opened.parts[name]) for name in (*OPEN_PARTS, part)}
    fits, _ = fit_site(cell, Forest(parts["train"], False), Forest(parts["dev"], False), _STATE_SITE)
    has_model = opened.cell.live_model and opened.cell.live_model.model
    cause = Finding(
        weight=0.6,
        text="So the state's change can be foreseen that far, from these episodes.",
        advice="Look to the model or the representation."
        if has_model
        else "The representation does not move as linearly as the state does. Give your own model of it.",
    )
    on_states = replace(opened, cell=cell, parts=parts, fitted=fits.to_bundle())
    return _explained(on_states, part, "linear dynamics of the true state itself", cause)


def _part_to_explain(opened: OpenedRollout) -> str:
    """The part on which `state_change` was judged or rehearsed, and did not pass. Else raises `NotApplicable`."""
    if opened.fitted.facts["state"] is None:
        raise NotApplicable("It needs a state.")
    if "test" in opened.earlier:
        part, passed = "test", all_pass(opened.earlier["test"].checks["state_change"])
    else:
        part, passed = "dev", opened.earlier[DEVELOPMENT].metrics.get("dev.state_change") != 0
    if passed:
        raise NotApplicable("It runs only where state_change was judged, and did not pass.")
    return part


def _explained(reference: OpenedRollout, part: str, subject: str, cause: Finding) -> Explanation:
    """Judge a reference that `subject` names. If it passes where the model was refuted, `cause` is what that shows.

    A reference that does not pass shows nothing of the world, since it may only be too simple.
    """
    protocol = reference.cell.protocol.model_copy(update={"folds": None})
    found = score_held(replace(reference, cell=replace(reference.cell, protocol=protocol)), part)
    if (captured := found.metrics.get("captured")) is None:
        raise NotApplicable(found.checks["state_change"][0].note)
    reach, passes = found.metrics["reach"], all_pass(found.checks["state_change"] + found.checks["state_available"])
    summary = (
        f"On {part}, {subject} {'pass' if passes else 'do not pass'} on the state's change. At the last step they "
        f"capture {captured:.0%} of their worst variable's."
    )
    if part != "test" or not any_fail(reference.earlier["test"].checks["state_change"]):
        cause = Finding(weight=cause.weight / 2, text=_ENOUGH_EPISODES, advice=_BETTER_MODEL)
    last = f"captured.{protocol.horizon}."
    metrics = {f"captured.{n.removeprefix(last)}": v for n, v in found.metrics.items() if n.startswith(last)}
    return Explanation(
        Diagnostic(
            status="done",
            summary=summary,
            metrics=measured({"reach": reach, "captured": captured} | metrics),
            findings=[cause.model_copy(update={"text": f"{summary} {cause.text}"})] if passes else [],
        )
    )


DIAGNOSTICS = {"alignment": alignment, "fitted": fitted, "true_state": true_state}
