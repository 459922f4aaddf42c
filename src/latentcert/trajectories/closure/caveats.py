"""What stands beside closure's verdicts: caveats on the headline, remarks on single claims, and notes."""

from collections.abc import Mapping
from itertools import compress
from statistics import fmean

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, norms
from latentcert.checks.check import all_pass
from latentcert.checks.findings import Findings
from latentcert.checks.reasons import borderline, number
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.ridge import TIED_ERROR
from latentcert.errors import listed
from latentcert.inputs.forest import Forest, Moves, lengths, take
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence
from latentcert.trajectories.closure.guards import gated_variables
from latentcert.trajectories.closure.language import flip_remark
from latentcert.trajectories.closure.language_model import LiveLanguageModel
from latentcert.trajectories.closure.settings import HEADLINE_PARTS, Bounds, ClosureCell
from latentcert.trajectories.closure.sites import Fitted, SiteFit
from latentcert.trajectories.own_models import NotFinite
from latentcert.trajectories.probes import add_last_action
from latentcert.trajectories.settings import site_note

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
"""The lengths of word at which the closed-loop error is measured."""
_MOST_ENDS = 100_000
_MISREAD = 0.5
"""Above this mean loss, a variable is read more wrongly than rightly."""
_SAFE_ROUNDING_RATIO = 20
_GEOMETRIC = ("one_step", "composition", "commutativity", "inverse")
_TAUTOLOGY = "At the last block this is a tautology: nothing but the read-out follows the patch."
_READ_OUT = "At the last block this shows only that the read-out sees the subspace."
_STORED_NOTE = (
    "Stored predictions cannot be made again under another action. So their effect is measured only along the "
    "differences that the fitted maps predict between actions. Nor can latentcert tell whether they were made "
    "without seeing the frames that they predict. Give the predictor as a callable for the whole test."
)


def add_caveats(evidence: SiteEvidence, claims: Mapping[str, Claim], found: Findings) -> None:
    """Add to `found` the caveats on closure's headline, with the metrics and evidence that they rest on."""
    found.caveats |= borderline(claims)
    if evidence.fit.state:
        train, held = evidence.evaluation.known[0], evidence.evaluation.held
        add_last_action(evidence.state, gated_variables(evidence), train, held, found)
    if claims["closure"].verdict != Verdict.SUPPORTED:
        return
    if claims["behaviour"].verdict == Verdict.NOT_SUPPORTED:
        worst = min(found.values_of("behaviour", "accuracy").values())
        found.caveats["behaviour"] = (
            f"The model itself gets as few as {worst:.0%} of its answers right, so the maps describe its "
            "representation and do not show that it can do the task."
        )
    if misread := _misread_action(evidence):
        found.caveats["misread_action"] = (
            f'After the action "{misread[0]}", {misread[1]} is mostly misread from the prediction. The checks on the '
            "state pool the actions, so a rare one that the representation gets wrong does not fail them."
        )
    if length := _first_miss(evidence, found):
        found.caveats["diverges"] = (
            f"After {length} steps in a row the error is over its gate, so what holds for two steps does not hold for "
            "long rollouts."
        )


def _misread_action(evidence: SiteEvidence) -> tuple[str, str] | None:
    """The action and variable that are read worst from the predictions, if that is more wrong than right."""
    state, gated, found = evidence.state, gated_variables(evidence), []
    for (action,), rows in evidence.without_repeats("steps").partition_by("key", as_dict=True).items():
        each = state.each(state.from_columns("read", rows), state.from_columns("state", rows))
        for variable, read, truth in compress(each, gated):
            known = variable.known(truth)
            if rows["unit"].filter(known).n_unique() >= evidence.cell.gates.min_units:
                loss = variable.loss(read, truth)[known].mean() / (1 if variable.labels is None else 2)
                found.append((float(loss), str(action), state.called(variable)))
    worst = max(found, default=None)
    return worst[1:] if worst and worst[0] > _MISREAD else None


def _first_miss(evidence: SiteEvidence, found: Findings) -> int | None:
    """The least length of word whose error reaches composition's gate, if any. The errors go into `found`."""
    kept, tables = evidence.without_repeats("steps")["row"].to_numpy(), []
    for length in LENGTHS[2:]:
        if (rows := word_rows(evidence.evaluation, kept, length, Bounds.probing_starts)) is None:
            break
        tables.append(rows)
        found.tables[f"words/{evidence.evaluation.site}"] = pl.concat(tables)
        with np.errstate(over="ignore"):
            error = evidence.metric.error(rows["map"].to_numpy(), rows["moved"].to_numpy())
        found.metrics[f"word_error.{length}"] = error
        if error is not None and error >= evidence.cell.gates.composition_error:
            return length
    return None


def word_rows(evaluation: SiteEvaluation, kept: Array, length: int, most: int) -> pl.DataFrame | None:
    """The table of errors on up to `most` held walks of one length whose first step ends in a `kept` row.

    None where no such walk of scored actions can be predicted.
    """
    held, fit = evaluation.held, evaluation.fit
    rows = held.lineage(evenly_spaced(len(held), _MOST_ENDS), length)
    rows = rows[np.isin(rows[:, 1], kept) & held.ordinary[rows].all(axis=1)]
    rows = rows[evenly_spaced(len(rows), most)]
    if held.inputs is None:
        rows = rows[(held.codes("action", fit.scored)[rows[:, 1:]] >= 0).all(axis=1)]
    if not len(rows) or (ends := _ends(evaluation, rows)) is None:
        return None
    metric, moved = fit.scales.metric("relative"), lengths(evaluation.array, Moves(rows))
    return pl.DataFrame(
        {
            "length": length,
            "row": rows[:, -1].astype(np.int64),
            "moved": metric.divisors(moved, fit.scored),
            "map": norms(ends - evaluation.array[rows[:, -1]]),
        }
    )


def _ends(evaluation: SiteEvaluation, rows: Array) -> Floats | None:
    """The closed-loop predicted ends of walks given as row numbers. They are infinite if the predictor overflows."""
    h, endpoints = take(evaluation.array, rows[:, 0]), evaluation.endpoints
    if endpoints.stored is not None:
        return endpoints.observed(h, ("",) * (rows.shape[1] - 1), Moves(rows))
    try:
        for column in rows.T[1:]:
            h = endpoints.step_each(h, evaluation.held, column)
    except NotFinite:
        return np.full_like(h, np.inf)
    return h


def subspace_caveat(cell: ClosureCell, fit: SiteFit) -> dict[str, str]:
    """The caveat that the claims are about a subspace alone, by its code. Empty for a whole site."""
    if fit.subspace is None:
        return {}
    how = "found on the training rows" if cell.protocol.subspace == "closed" else "that the study gave"
    size = describe_subspace(fit)
    return {"subspace": f"The claims are about a subspace {how} ({size}), and not about the whole representation."}


def describe_subspace(fit: SiteFit) -> str:
    """A phrase that gives the dimensions of a site's subspace and its share of the variance."""
    assert fit.subspace is not None and fit.subspace_variance is not None
    return (
        f"{fit.subspace.rank} of {len(fit.subspace.reader)} dimensions, which account for "
        f"{number(100 * fit.subspace_variance, 2)}% of the variance"
    )


def development_notes(cell: ClosureCell, fitted: Fitted, train: Forest) -> list[str]:
    """The notes that `train` and `dev` give rise to: on the site, rounding, unscored actions and the state."""
    fit = fitted.sites[fitted.primary]
    notes = list(train.bundle.facts.get("notes", []))
    if len(fitted.sites) > 1:
        notes.append(site_note(fitted.primary, fixed=bool(cell.protocol.site)))
    smallest = min(fit.scales.spread, fit.scales.displacement)
    if 0 < smallest < _SAFE_ROUNDING_RATIO * fit.scales.rounding:
        notes.append(
            f"The representation varies by only {smallest / fit.scales.rounding:.3g} times the rounding noise of its "
            "dtype, so rounding may move every figure. Capture or save it in float32."
        )
    for reason in dict.fromkeys(fit.left_out.values()):
        actions = [action for action, why in fit.left_out.items() if why == reason]
        notes.append(f"Not scored, because each {reason}: {listed(actions)}.")
    if not fit.probes:
        notes.append("Without state labels, a code for the last action alone would pass the geometric claims too.")
    notes += fit.state.notes() if fit.state else []
    if fitted.labels and len(fitted.labels) <= fit.scales.source_rank + 1:
        notes.append(
            f"There are {len(fitted.labels)} states and the starts have rank {fit.scales.source_rank}, so an affine "
            "map has room to be a look-up table of states."
        )
    if fitted.scaffold:
        notes.append(f'The wording of inverse prompts, chosen on dev, is "{fitted.scaffold}".')
    return notes + _simplest_family(cell, fitted)


def _simplest_family(cell: ClosureCell, fitted: Fitted) -> list[str]:
    """A note of the lowest rank at which every action meets the one-step gate on `dev`, if there is one."""
    fit = fitted.sites[fitted.primary]
    errors = [fit.map(action).dev_errors for action in fit.scored]
    if errors and all(errors):
        for rank, column in zip(cell.protocol.ranks, zip(*errors, strict=True), strict=True):
            if max(column) < cell.gates.one_step_error:
                error = f"{fmean(column):.3g}" if fmean(column) >= TIED_ERROR else f"under {TIED_ERROR:g}"
                return [f"On dev, the lowest rank at which every action meets the gate is {rank} (mean error {error})."]
    return []


def held_remarks(cell: ClosureCell, fitted: Fitted, found: Findings) -> dict[str, str]:
    """By claim, sentences to add to its reason that say how far a pass reaches."""
    remarks = {}
    if not all_pass(found.checks["state_available"]):
        geometric = [name for name in _GEOMETRIC if all_pass(found.checks[name])]
        remarks = dict.fromkeys(geometric, "This is geometry only: the state is not shown to be in the representation.")
    names = {made.name for made in found.checks["one_step"]}
    if all_pass(found.checks["one_step"]) and "error" in names and "beats_translation" not in names:
        simplest = "The simplest family that meets the gate is a plain translation."
        remarks["one_step"] = f"{simplest} {remarks.get('one_step', '')}".strip()
    if (left_out := fitted.sites[fitted.primary].left_out) and all_pass(found.checks["one_step"]):
        unscored = f"That leaves out {listed(list(left_out))}, with no change to predict."
        remarks["one_step"] = f"{remarks.get('one_step', '')} {unscored}".strip()
        remarks |= {"closure": unscored} if all(all_pass(found.checks[name]) for name in HEADLINE_PARTS) else {}
    causal = [flip_remark(found.metrics)]
    at_the_end = isinstance(cell.live_model, LiveLanguageModel) and fitted.primary == cell.live_model.last_site
    if at_the_end and all_pass(found.checks["causal_use"]):
        causal.append(_READ_OUT if fitted.sites[fitted.primary].subspace else _TAUTOLOGY)
    return remarks | ({"causal_use": " ".join(causal).strip()} if any(causal) else {})


def held_notes(test: Forest, found: Findings, actions: int) -> list[str]:
    """The notes that the held rows give rise to: what was left out or sampled, and whose predictions were judged."""
    notes = list(test.bundle.facts.get("notes", []))
    if repeats := found.metrics.get("one_step.left_out.repeats"):
        notes.append(f"{repeats:,.0f} test steps repeat a train or dev start. They and their paths are left out.")
    if unseen := found.metrics.get("probe.left_out.unseen"):
        notes.append(
            f"{unseen:,.0f} test rows have a label that no training row has. The state's checks leave them out."
        )
    if found.metrics.get("one_step.control.fitted") is not None:
        notes.append(
            "The claims are about your own predictor; the fitted maps are the control named fitted. "
            "latentcert cannot tell whether that predictor was trained on the test rows."
        )
    if test.bundle.under("predicted"):
        notes.append(_STORED_NOTE)
    if test.has("final_token"):
        notes.append(f"The prompts end with the token {listed(test.table['final_token'].unique().sort().to_list())}.")
    pairs = actions * (actions - 1)
    if pairs > Bounds.pairs:
        notes.append(
            f"The {actions} actions make {pairs:,} ordered pairs. Every test path is scored, but at most "
            f"{Bounds.pairs} pairs have a direct map, or a commutator, and the counts of pairs that commute are "
            "of that sample."
        )
    return notes
