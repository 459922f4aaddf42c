"""The claims of a rollout study, and the stages that score them from the rollouts' evidence."""

import numpy as np
import polars as pl

from latentcert.checks.arrays import prefixed
from latentcert.checks.check import untestable
from latentcert.checks.findings import Findings, with_rehearsal
from latentcert.checks.records import Check
from latentcert.checks.verdicts import Rule
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.method import OPEN_PARTS
from latentcert.trajectories.availability import Readings, probe_checks
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.probes import INFORMATIVE, NO_STATE, informative_checks
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.settings import OpenedRollout, OwnModels, RolloutGates, repeats, windows
from latentcert.trajectories.settings import site_note
from latentcert.trajectories.state_checks import (
    Shares,
    captured_checks,
    captured_shares,
    effect_checks,
    shown_checks,
    state_metrics,
    suspect_check,
    wild_check,
)
from latentcert.trajectories.transitions import Transitions
from latentcert.trajectories.trial import most_starts, try_model, units_of

RULES = (
    INFORMATIVE,
    Rule(
        "state_available",
        "Can the state, and its change, be read from the representation?",
        "The state and its change are read from unseen frames.",
        "test",
    ),
    Rule(
        "state_change",
        "At every step to the horizon, does every variable change as it does in the world?",
        "The rollouts capture all the change that can be foreseen, to within the gate, and keep still what stays still.",
        "test",
    ),
    Rule(
        "action_effect",
        "Does the model respond to the logged actions as the world does?",
        "Where the logged actions differ by chance, the rollouts differ as the world does, to within the gates.",
        "test",
    ),
    Rule(
        "rollout",
        "Under the logged actions, does the model move every variable as the world does, at every step to the horizon?",
        "The state can be read, and under the logged actions the rollouts move it as the world does, to the horizon.",
        "test",
        parts=("state_available", "state_change", "action_effect"),
    ),
)

_ALL_REPEATS = (
    "Every test start repeats the frames and actions of a training one, so the episodes are copies or the world is "
    "very small. Hold out new episodes, or use a longer horizon."
)
_STATELESS_STARTS = 2_000
_CLAIM_OF = {"reading": "state_available", "change": "state_change", "effect": "action_effect"}


def score_development(opened: OpenedRollout) -> Findings:
    """The development stage: check that the representation is informative, and rehearse if nothing is unsealed."""
    fitted = Fitted.from_bundle(opened.fitted)
    sizes = (fitted.sizes[name] for name in ("spread", "displacement", "rounding"))
    checks, metrics = informative_checks(opened.cell.gates, *sizes)
    found = Findings(checks={"informative": checks}, metrics=metrics, notes=_development_notes(opened, fitted))
    return with_rehearsal(found, score_dev(opened) if opened.cell.unseal == "never" else None, RULES)


def score_dev(opened: OpenedRollout) -> Findings | None:
    """Score the sealed claims on `dev`, as a rehearsal. None where no episode of `dev` is long enough."""
    protocol = opened.cell.protocol
    has_starts = len(windows(Forest(opened.parts["dev"], False), protocol.history + protocol.horizon))
    return score_held(opened, "dev") if has_starts else None


def score_test(opened: OpenedRollout) -> Findings:
    """The test stage: score the sealed claims on `test`."""
    return score_held(opened, "test")


def score_held(opened: OpenedRollout, part: str) -> Findings:
    """Roll the model out on a held-out part, and gather the checks, metrics and evidence of its claims."""
    cell, fitted, own = opened.cell, Fitted.from_bundle(opened.fitted), opened.cell.live_model or OwnModels()
    forests = {name: Forest(opened.parts[name], False) for name in (*OPEN_PARTS, part)}
    predictor = Predictor.of(cell, fitted, own, forests["train"], opened.scheduler)
    history, horizon, reader = cell.protocol.history, cell.protocol.horizon, predictor.reader
    most = most_starts(reader.space, horizon) if reader else _STATELESS_STARTS
    folds = cell.protocol.folds if part == "test" else None
    rows = sum(len(forest) for name, forest in forests.items() if name != part)
    counts = {name: most if name == part else most * len(forest) // rows + 1 for name, forest in forests.items()}
    starts = {name: Transitions.of(forests[name], history, horizon, count) for name, count in counts.items()}
    held = starts[part][~repeats(forests["train"], starts[part], fitted.site)]
    left_out = len(starts.pop(part)) - len(held)
    found = Findings(metrics={"starts": len(held), "left_out.repeats": left_out, "samples": predictor.samples})
    if left_out:
        found.notes.append(f"{left_out:,} test starts repeat a training window's frames and actions, and are left out.")
    lacks = NO_STATE if reader is None else _ALL_REPEATS if not len(held) else _unfitted_actions(predictor, held)
    if len(held):
        _add_steps(found, predictor, held)
    if lacks or reader is None:
        found.checks = {claim: [untestable("captured", lacks, origin="ours")] for claim in _CLAIM_OF.values()}
        return found
    evidence = try_model(predictor, reader.space, list(starts.values()), held, cell.gates.captured, cell.seed, folds)
    found.arrays |= prefixed("state", evidence.arrays())
    found.tables |= evidence.tables(reader.unfinished, reader.flexible)
    if folds:
        found.arrays |= {f"state/rows/{name}": each.rows for name, each in starts.items()}
    _add_checks(found, predictor, evidence, held)
    return found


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


def _unfitted_actions(predictor: Predictor, held: Transitions) -> str:
    """Why fitted dynamics cannot be judged, if the held-out starts take an action that training never did."""
    if predictor.own.model or held.forest.inputs is not None:
        return ""
    taken = held.forest.table["action"].gather(held.future.ravel()).unique().sort()
    unknown = [action for action in taken if action not in predictor.fitted.code.names]
    return f"There is no training step of {listed(unknown)}, so the dynamics lack it. Put some in train." * bool(
        unknown
    )


def _add_steps(found: Findings, predictor: Predictor, held: Transitions) -> None:
    """Add the tables `starts` and `steps`, and each step's error in the representation as a metric."""
    made, valid, forest = predictor.logged(held), held.valid, held.forest
    (start, step), diverged = np.nonzero(valid), np.isnan(made.states[valid, 0])
    columns = {"start": start, "step": step + 1, "row": held.future[valid], "diverged": diverged}
    columns |= {"error": made.error[valid], "staying": made.staying[valid]}
    if predictor.reader:
        space, read = predictor.reader.space, np.nan_to_num(made.states[valid])
        columns |= space.state.as_columns("state", space.state.encode(forest.table)[held.future[valid]])
        columns |= space.state.as_columns("read", space.nearest(read))
    found.tables["starts"] = pl.DataFrame({"row": held.start, "unit": units_of(forest, held.start, valid.shape[1])})
    found.tables["steps"] = pl.DataFrame(columns)
    found.arrays |= {"predicted/frames": made.frames} if predictor.own.model else {}
    for number, (error, staying) in enumerate(
        zip(*((each * valid).sum(axis=0) for each in (made.error, made.staying)), strict=True)
    ):
        found.metrics[f"latent.{number + 1}"] = float(np.sqrt(error / staying)) if staying else None


def _add_checks(found: Findings, predictor: Predictor, evidence: Evidence, held: Transitions) -> None:
    """Add the checks of the three sealed claims, their metrics, and the table `probe`."""
    assert predictor.reader is not None
    gates, steps, shares = predictor.cell.gates, range(held.valid.shape[1]), captured_shares(evidence)
    forest, space, unfinished = held.forest, evidence.space, predictor.reader.unfinished
    rows = windows(forest, predictor.cell.protocol.history)[:, -1]
    truth, read = space.state.encode(forest.table[rows]), space.nearest(predictor.read(forest, rows))
    readings = Readings(truth, read, predictor.read_permuted(forest, rows), units_of(forest, rows, len(steps)))
    found.tables["probe"] = readings.table(space.state, rows)
    who = "Your readout" if predictor.own.readout else "The reader"
    available, metrics = probe_checks(space, readings, evidence.excusable, unfinished, gates, who)
    checks = {
        "state_available": [*available, *shown_checks(evidence, shares, unfinished, gates)],
        "state_change": [wild_check(evidence, steps), *captured_checks(evidence, shares, steps, gates)],
        "action_effect": effect_checks(evidence, gates),
    }
    for suspect in evidence.suspects:
        checks[_CLAIM_OF[suspect.what]].append(suspect_check(evidence, suspect, unfinished, gates))
    # No paper states this certificate, so none of it is theirs.
    found.checks = {claim: [c.model_copy(update={"origin": "ours"}) for c in made] for claim, made in checks.items()}
    found.metrics |= metrics | state_metrics(evidence, shares, available, checks["action_effect"])
    found.metrics["reach"] = reach = _reach(evidence, shares, checks, gates)
    found.remarks |= dict.fromkeys(("state_change", "rollout"), f"The reach is {reach} of {len(steps)} steps.")


def _reach(evidence: Evidence, shares: Shares, checks: dict[str, list[Check]], gates: RolloutGates) -> int:
    """The number of steps for which the headline would hold: none, unless the level is read and the effect holds."""
    holds = (shares.low >= gates.captured).all(axis=1) & (shares.units >= gates.min_units) & ~evidence.wild.any(axis=0)
    for made in (made for each in checks.values() for made in each if not made.passed):
        if made.name not in ("captured", "shown", "wild"):
            holds[int(made.scope.get("step", 1)) - 1] = False
    return int(np.logical_and.accumulate(holds).sum())
