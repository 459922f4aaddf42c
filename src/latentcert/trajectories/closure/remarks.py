"""What stands beside closure's verdicts: the scope of a subspace, remarks on single claims, and notes."""

from statistics import fmean

from latentcert.checks.check import all_pass, any_fail
from latentcert.checks.findings import Findings
from latentcert.checks.reasons import number
from latentcert.checks.ridge import TIED_ERROR
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.trajectories.closure.language import flip_remark
from latentcert.trajectories.closure.language_model import LiveLanguageModel
from latentcert.trajectories.closure.level import is_readable
from latentcert.trajectories.closure.settings import HEADLINE_PARTS, Bounds, ClosureCell
from latentcert.trajectories.closure.sites import Fitted, SiteFit
from latentcert.trajectories.settings import site_note

_SAFE_ROUNDING_RATIO = 20
_GEOMETRIC = ("one_step", "composition", "commutativity", "inverse")
_TAUTOLOGY = "At the last block this is a tautology: nothing but the read-out follows the patch."
_READ_OUT = "At the last block this shows only that the read-out sees the subspace."
_STORED_NOTE = (
    "Stored predictions cannot be made again under other actions, so the size of their effect is that of a learner "
    "which imitates them, and long words are not tried. Nor can latentcert tell whether they were made without seeing "
    "the frames that they predict. Give the predictor as a callable for the whole test."
)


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
    if errors and all(len(each) == len(cell.protocol.ranks) for each in errors):
        for rank, column in zip(cell.protocol.ranks, zip(*errors, strict=True), strict=True):
            if max(column) < cell.gates.one_step_error:
                error = f"{fmean(column):.3g}" if fmean(column) >= TIED_ERROR else f"under {TIED_ERROR:g}"
                return [f"On dev, the lowest rank at which every action meets the gate is {rank} (mean error {error})."]
    return []


def held_remarks(cell: ClosureCell, fitted: Fitted, found: Findings) -> dict[str, str]:
    """By claim, sentences to add to its reason that say how far a pass reaches."""
    remarks = {}
    if not is_readable(found.checks["state_available"]):
        geometric = [name for name in _GEOMETRIC if all_pass(found.checks[name])]
        remarks = dict.fromkeys(geometric, "This is geometry only: the state is not shown to be in the representation.")
        closes = {"one_step", "composition"} <= set(geometric) and any_fail(found.checks["state_available"])
        if closes and fitted.sites[fitted.primary].subspace:
            remarks["closure"] = (
                "The maps do close in this subspace, so its geometry is of something other than this state."
            )
    names = {made.name for made in found.checks["one_step"]}
    if all_pass(found.checks["one_step"]) and "error" in names and "beats_translation" not in names:
        simplest = "The simplest family that meets the gate is a plain translation."
        remarks["one_step"] = f"{simplest} {remarks.get('one_step', '')}".strip()
    if (left_out := fitted.sites[fitted.primary].left_out) and all_pass(found.checks["one_step"]):
        unscored = f"The errors leave out {listed(list(left_out))}, with no change to predict."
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
