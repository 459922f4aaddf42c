"""The claims of a rollout study, and the stages that score them from the rollouts' evidence."""

from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, prefixed
from latentcert.checks.check import all_pass, untestable
from latentcert.checks.findings import Findings, with_rehearsal
from latentcert.checks.reasons import deciding
from latentcert.checks.records import Check
from latentcert.checks.verdicts import Rule
from latentcert.errors import listed
from latentcert.inputs.episodes.matching import BRANCHES
from latentcert.inputs.forest import Forest
from latentcert.method import OPEN_PARTS
from latentcert.trajectories.availability import Readings, probe_checks
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.figures import state_exhibits
from latentcert.trajectories.probes import INFORMATIVE, NO_STATE, informative_checks
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.intervention import INTERVENTION, Branched, intervention_checks, not_drawn
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.settings import OpenedRollout, OwnModels, RolloutGates, windows
from latentcert.trajectories.rollout.starts import Starts, latent_figure, latent_metrics
from latentcert.trajectories.settings import site_note
from latentcert.trajectories.skill import SAMPLING, add_skill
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
from latentcert.trajectories.trial import try_model, units_of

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
        "The rollouts capture the change that can be foreseen, to within the gate, and keep still what stays still.",
        "test",
    ),
    Rule(
        "action_effect",
        "Does the model respond to the logged actions as the world does?",
        "Where the logged actions differ by chance, the rollouts differ as the world does, to within the gates.",
        "test",
    ),
    INTERVENTION,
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
_CLAIM_OF = {
    "reading": "state_available",
    "change": "state_change",
    "effect": "action_effect",
    "unexplained": "state_change",
}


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
    predictor = Predictor.of(cell, fitted, own, forests, opened.scheduler)
    starts = Starts.of(predictor, forests, cell.protocol.folds if part == "test" else None)
    held, reader, found = starts.held, predictor.reader, _unjudged_findings(predictor, starts)
    lacks = (
        NO_STATE
        if reader is None
        else _ALL_REPEATS
        if not len(held)
        else _unfitted_actions(predictor, held.forest.table, held.future.ravel())
    )
    if lacks or reader is None:
        found.checks = {claim: [untestable("captured", lacks, origin="ours")] for claim in _CLAIM_OF.values()}
        drawn = BRANCHES in opened.parts[part].tables
        found.checks["intervention"] = [untestable("captured", lacks, origin="ours") if drawn else not_drawn()]
        return found
    evidence = try_model(predictor, reader.space, starts.open, held, cell.gates.captured, cell.seed, starts.folds)
    evidence = _with_intervention(found, predictor, evidence, opened.parts[part])
    found.arrays |= prefixed("state", evidence.arrays())
    found.tables |= evidence.tables(reader.unfinished, reader.flexible)
    shares = captured_shares(evidence, cell.gates)
    _add_checks(found, predictor, evidence, shares, held)
    if predictor.samples > 1:
        found.arrays[SAMPLING] = np.concatenate([predictor.logged(each).sampling for each in starts.judged.values()])
    add_skill(found, evidence, cell.gates)
    found.exhibits[:0] = state_exhibits(evidence, shares, starts.column("id"), starts.column("unit"), cell.gates)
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
    if folds := opened.cell.protocol.folds:
        notes.append(
            f"The episodes of train, dev and test are all judged, in {folds} folds. That is sound only if your model "
            "saw none of them."
        )
    if fitted.frames.axes is not None:
        notes.append(f"Frames are read, fitted and compared in their {fitted.frames.axes.shape[1]} leading components.")
    return notes + (fitted.state.notes() if fitted.state else [])


def _with_intervention(found: Findings, predictor: Predictor, evidence: Evidence, part: Bundle) -> Evidence:
    """Add the findings on a part's branches, and return the evidence with what they settle of it."""
    table = part.tables.get(BRANCHES)
    lacks = "" if table is None else _unfitted_actions(predictor, table, np.flatnonzero(table["parent"] >= 0))
    if table is None or lacks:
        found.checks["intervention"] = [untestable("captured", lacks, origin="ours") if lacks else not_drawn()]
        return evidence
    branched = Branched.of(predictor, evidence.space, part, predictor.cell.protocol.history)
    found.checks["intervention"], metrics = intervention_checks(branched, evidence.excusable, predictor.cell.gates)
    found.metrics |= metrics
    found.arrays |= prefixed("intervention", {"read": branched.read, "predicted": branched.predicted})
    # An unexplained error matters for what it may hide of the actions' effect, which real branches measure outright.
    is_measured = all_pass(found.checks["intervention"])
    suspects = [each for each in evidence.suspects if not (is_measured and each.what == "unexplained")]
    return replace(evidence, exact=branched.exact, suspects=suspects)


def _unfitted_actions(predictor: Predictor, table: pl.DataFrame, rows: Array) -> str:
    """Why fitted dynamics cannot be judged, if an action that training never took leads to one of these rows."""
    if predictor.own.model or "action" not in table.columns:
        return ""
    taken = table["action"].gather(rows).unique().sort()
    unknown = [action for action in taken if action not in predictor.fitted.code.names]
    return f"There is no training step of {listed(unknown)}, so the dynamics lack it. Put some in train." * bool(
        unknown
    )


def _unjudged_findings(predictor: Predictor, starts: Starts) -> Findings:
    """What the rollouts show before any check: their tables, counts and errors in the representation."""
    found = Findings(metrics={"starts": 0, "left_out.repeats": starts.left_out, "samples": predictor.samples})
    if starts.left_out:
        found.notes.append(
            f"{starts.left_out:,} test starts repeat a training window's frames and actions, and are left out."
        )
    if len(starts.held):
        found.tables |= starts.tables(predictor)
        found.arrays |= {"predicted/frames": predictor.logged(starts.held).frames} if predictor.own.model else {}
        found.metrics |= {"starts": found.tables["starts"].height} | latent_metrics(found.tables["steps"])
        found.exhibits.append(latent_figure(found.metrics, predictor.cell.protocol.horizon))
    return found


def _add_checks(found: Findings, predictor: Predictor, evidence: Evidence, shares: Shares, held: Transitions) -> None:
    """Add the checks of the three sealed claims, their metrics, and the table `probe`."""
    assert predictor.reader is not None
    gates, steps = predictor.cell.gates, range(held.valid.shape[1])
    forest, space, unfinished = held.forest, evidence.space, predictor.reader.unfinished
    rows = windows(forest, predictor.cell.protocol.history)[:, -1]
    truth, read = space.state.encode(forest.table[rows]), space.nearest(predictor.read(forest, rows))
    readings = Readings(truth, read, predictor.read_permuted(forest, rows), units_of(forest, rows, len(steps)))
    found.tables["probe"] = readings.table(space.state, rows)
    who = "Your readout" if predictor.own.readout else "The reader"
    available, metrics = probe_checks(
        space, readings, evidence.excusable, unfinished, gates, who, None, evidence.jitter
    )
    found.notes += space.notes() + _outside_the_claim(evidence, readings, available)
    checks = {
        "state_available": [*available, *shown_checks(evidence, shares, unfinished, gates)],
        "state_change": [wild_check(evidence, steps), *captured_checks(evidence, shares, steps, gates)],
        "action_effect": effect_checks(evidence, gates),
    }
    for suspect in evidence.suspects:
        checks[_CLAIM_OF[suspect.what]].append(suspect_check(evidence, suspect, unfinished, gates))
    # No paper states this certificate, so none of it is theirs.
    found.checks |= {claim: [c.model_copy(update={"origin": "ours"}) for c in made] for claim, made in checks.items()}
    found.metrics |= metrics | state_metrics(evidence, shares, available, checks["action_effect"])
    found.metrics["reach"] = reach = _reach(evidence, shares, checks, gates)
    found.remarks["rollout"] = f"{_where_else(checks)}The reach is {reach} of {len(steps)} steps."


def _where_else(checks: dict[str, list[Check]]) -> str:
    """A sentence on the part in which the model fails worst, unless a claim's own reason names a part."""
    failed = [[made for made in each if made.passed is False] for each in checks.values()]
    in_parts = [made for each in failed for made in each if "where" in made.scope]
    if not in_parts or any("where" in made.scope for made in map(deciding, failed) if made):
        return ""
    worst = min(in_parts, key=lambda made: made.value or 0.0).scope
    return f"It is worst at step {worst['step']}, where {worst['where']}. "


def _outside_the_claim(evidence: Evidence, readings: Readings, probes: list[Check]) -> list[str]:
    """A note that names the variables which vary and are not read, but were excused from the check `probe`."""
    space, checked = evidence.space, [made.scope for made in probes]
    names = [
        quantity.name
        for place, quantity in enumerate(space.quantities)
        if evidence.excusable[place]
        and space.scope(place) not in checked
        and np.ptp(readings.truth[:, quantity.variables], axis=0).any()
    ]
    why = "it is not shown to be readable, and is a clock, noise, or a variable whose change nothing foresees"
    return [f"Outside the claim: {listed(names)}. For each, {why}. The model must still not move it."] if names else []


def _reach(evidence: Evidence, shares: Shares, checks: dict[str, list[Check]], gates: RolloutGates) -> int:
    """The number of steps for which the headline would hold: none, unless the level is read and the effect holds."""
    holds = (shares.low >= gates.captured).all(axis=1) & (shares.units >= gates.min_units) & ~evidence.wild.any(axis=0)
    for made in (made for each in checks.values() for made in each if not made.passed):
        if made.name not in ("captured", "shown", "wild"):
            holds[int(made.scope.get("step", 1)) - 1] = False
    return int(np.logical_and.accumulate(holds).sum())
