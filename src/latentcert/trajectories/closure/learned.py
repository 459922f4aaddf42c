"""The side claim `learned`: do the maps move the state better than those of the same network before training?

Both networks predict the same held-out walks, a probe reads the state from each prediction, and the losses are paired.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import ChecksAndMetrics, check, untestable
from latentcert.checks.exhibits import Figure, dots
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced, ratio_interval
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest, Moves, Word, all_rows, take
from latentcert.inputs.state import UNSEEN
from latentcert.method import Parts
from latentcert.trajectories.availability import reading_losses
from latentcert.trajectories.closure.evidence import Endpoints
from latentcert.trajectories.closure.fitting import fit_steps, forests, sampled_walks
from latentcert.trajectories.closure.language_model import Reinitialising
from latentcert.trajectories.closure.scoring import ScoringContext
from latentcert.trajectories.closure.settings import ClosureGates, ClosureProtocol
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.closure.subspace import Subspace, closed_subspace
from latentcert.trajectories.closure.untrained import UNTRAINED, untrained_parts, whitening
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.probes import NO_STATE
from latentcert.trajectories.space import Space

_WHITENED_ROWS, _MOST_COMPONENTS, _STEPS_A_COMPONENT = 6_000, 512, 3
_CONSTANT = 1e-12
_MOST_DRAWN = 24

Walks = Mapping[Word, Moves]


@dataclass(frozen=True)
class _Network:
    """One network's maps and probes at one site, with the parts in the coordinates that they take."""

    site: str
    how: str
    """Its coordinates, in words."""
    fit: SiteFit
    parts: Mapping[str, Forest]

    def read(self, part: str, walks: Walks) -> Floats:
        """The encoded states (walks, variables) that are read where the fitted maps end these walks."""
        assert self.fit.probes is not None
        array, maps, read = self.parts[part].at(self.site), Endpoints(self.fit), []
        for word, every in walks.items():
            width = array.shape[1] * (1 if every.inputs is None else 1 + every.inputs[0].size)
            for moves in (every[block] for block in row_blocks(len(every), width)):
                ends = maps.after(take(array, moves.start), word, moves.inputs)
                assert ends is not None
                read.append(self.fit.probes.read(ends))
        return np.vstack(read)


def with_learned(context: ScoringContext, found: Findings) -> Findings:
    """Add the claim `learned` to the findings of the held part: its checks, metrics, evidence and figure."""
    site, gates = context.fitted.primary, context.opened.cell.gates
    trained = _Network(site, "", context.fitted.sites[site], context.parts)
    if not _has_control(context):
        found.checks["learned"] = [_no_control(context)]
        return found
    if trained.fit.probes is None:
        found.checks["learned"] = [untestable("gain", NO_STATE, origin="ours")]
        return found
    held, space, walks = context.parts[context.held], trained.fit.probes.space, _new_walks(context)
    if not walks:
        found.checks["learned"] = [_too_few(0, gates)]
        return found
    try:
        parts = untrained_parts(context.opened)
    except InputError as error:  # The test rows are open by now, so a side claim must not stop the run.
        found.checks["learned"] = [_no_control(context, str(error))]
        return found
    assert parts is not None
    control = _best_control(context, parts, space)
    starts, ends = (np.concatenate([moves.rows[:, at] for moves in walks.values()]) for at in (0, -1))
    states = {
        "state": space.state.encode(held.table)[ends],
        "read": trained.read(context.held, walks),
        "untrained_read": control.read(context.held, walks),
    }
    lengths = np.repeat([len(word) for word in walks], [len(moves) for moves in walks.values()])
    columns = {
        key: each for name, values in states.items() for key, each in space.state.as_columns(name, values).items()
    }
    found.tables["learned"] = pl.DataFrame({"length": lengths, "row": ends, "unit": held.units[starts]} | columns)
    losses = state_losses(space, *states.values())
    found.checks["learned"], metrics = learned_checks(losses, held.units[starts], gates)
    found.metrics |= metrics
    if metrics:
        found.exhibits.append(_figure(space, losses, control))
        found.remarks["learned"] = (
            f"As a share of a constant guess's error, the maps' error in the state is {metrics['state_error']:.0%}, "
            f"and the untrained network's {metrics['state_error.untrained']:.0%}."
        )
    return found


def state_losses(space: Space, truth: Floats, trained: Floats, untrained: Floats) -> Floats:
    """The losses (3, walks, variables) of two readings of the states, and then of the best constant.

    A variable that no training step changes has none. Where the untrained reading of one is worse than the constant,
    it gets the constant's losses, since beating it would show nothing.
    """
    columns, losses = [space.embed(each) for each in (truth, trained, untrained)], np.zeros((3, len(truth), len(space)))
    for place, quantity in enumerate(space.quantities):
        is_label = quantity.kind == "label"
        known = truth[:, quantity.variables[0]] != UNSEEN if is_label else np.ones(len(truth), bool)
        if known.any() and any(space.state.variables[each].changes for each in quantity.variables):
            true, *read = (each[known][:, space.owner == place] for each in columns)
            ours, theirs, constant, _ = reading_losses(true, read, is_label)
            losses[:, known, place] = ours, constant if theirs.sum() > constant.sum() else theirs, constant
    return losses


def learned_checks(losses: Floats, units: Array, gates: ClosureGates) -> ChecksAndMetrics:
    """`gain`: Σ(u − t) ÷ Σc, and `error_ratio`: Σt ÷ Σu, of the trained, untrained and constant losses t, u and c.

    Two draws of random weights differ too, so each must clear a wide margin, and not merely zero.
    """
    ours, theirs, constant = (unit_sums(each.sum(axis=1), units) for each in losses)
    if len(ours) < gates.min_units:
        return [_too_few(len(ours), gates)], {}
    if constant.sum() <= _CONSTANT * len(units):
        return [untestable("gain", "The state does not vary on the test rows. Hold out more.", origin="ours")], {}
    gate = partial(check, origin="ours", units=len(ours))
    gain, *interval = map(float, ratio_interval(theirs - ours, constant, tail=gates.tail))
    checks = [
        gate(
            "gain",
            gain,
            ">=",
            gates.learned_gain,
            measure="gain over untrained",
            fails="The maps do not move the state clearly better than those of the untrained network",
            interval=(interval[0], interval[1]),
        )
    ]
    if theirs.sum() > _CONSTANT * len(units):
        ratio, *interval = map(float, ratio_interval(ours, theirs, tail=gates.tail))
        checks.append(
            gate(
                "error_ratio",
                ratio,
                "<",
                gates.learned_ratio,
                measure="state's error ÷ untrained",
                fails="The maps keep too much of the untrained network's error in the state",
                interval=(max(interval[0], 0.0), interval[1]),
            )
        )
    errors = {"state_error": ours.sum() / constant.sum(), "state_error.untrained": theirs.sum() / constant.sum()}
    return checks, errors | {"state_error.gain": gain}


def _has_control(context: ScoringContext) -> bool:
    """Whether the study gave an untrained network's rows, or its language model is to be run with random weights."""
    live_model, train = context.opened.cell.live_model, context.parts["train"]
    if isinstance(live_model, Reinitialising):
        return live_model.wants_untrained(train.table["text"].to_list())
    return bool(train.bundle.under(UNTRAINED))


def _no_control(context: ScoringContext, failure: str = "") -> Check:
    """The only check without an untrained network. It is a prerequisite, so the claim is NOT_TESTED."""
    fails = "No untrained network was compared, so nothing here says that training made what was found"
    advice = "Give untrained=, the same rows from the network with random weights."
    if isinstance(context.opened.cell.live_model, Reinitialising):
        advice = "Set source.untrained = true, which reads every prompt again with random weights."
    if failure:
        advice = f"The model could not be run with random weights: {failure}"
    wording = {"measure": "untrained networks", "fails": fails, "advice": advice}
    return check("control", 0, ">", 0, origin="ours", prerequisite=True, **wording)  # type: ignore[arg-type]


def _too_few(units: int, gates: ClosureGates) -> Check:
    """The placeholder where too few units have a walk from a new start."""
    lacks = f"The test rows have new starts in {units} independent units, and {gates.min_units} are needed."
    return untestable("gain", f"{lacks} Hold out more.", origin="ours")


def _new_walks(context: ScoringContext) -> Walks:
    """The held steps and then paths of the scored actions, without those that repeat a known start."""
    evaluation, held = context.evaluation(context.fitted.primary), context.parts[context.held]
    scored = {w: m for w, m in (held.walks(1) | held.paths()).items() if set(w) <= set(evaluation.fit.scored)}
    kept = {word: moves[~evaluation.repeats[moves.rows[:, 1]]] for word, moves in scored.items()}
    return {word: moves for word, moves in kept.items() if len(moves)}


def _best_control(context: ScoringContext, parts: Parts, space: Space) -> _Network:
    """Of all the fits of the untrained network, the one that best moves the state on `dev`, or else on `train`."""
    fit = context.fitted.sites[context.fitted.primary]
    for part in ("dev", "train"):
        forest = context.parts[part]
        walks = sampled_walks(fit, forest, forest.walks(1), 1) | sampled_walks(fit, forest, forest.paths(), 2)
        if walks:
            break
    truth = space.state.encode(forest.table)[np.concatenate([moves.target for moves in walks.values()])]

    def loss(network: _Network) -> float:
        """The network's summed loss on those walks."""
        read = network.read(part, walks)
        return float(state_losses(space, truth, read, read)[1].sum())

    return min(_controls(context, parts, list(fit.left_out)), key=loss)


def _controls(context: ScoringContext, parts: Parts, idle: list[str]) -> Iterator[_Network]:
    """The untrained network at each of its sites: fitted as the trained one is, and then with no handicap of scale.

    Where the study is in a subspace, it also gets a search of its own. Given directions would be another network's.
    """
    cell = replace(context.opened.cell, live_model=None)
    unbounded = {"penalties": ClosureProtocol().penalties, "ranks": ["full"], "target_noise": 0.0}
    freed = replace(cell, protocol=cell.protocol.model_copy(update=unbounded))
    train = forests(cell, parts, {})["train"]
    steps = [moves for action, moves in train.steps().items() if action not in idle]
    rows = np.unique(all_rows(steps, 1))
    most = min(_MOST_COMPONENTS, max(sum(map(len, steps)) // (_STEPS_A_COMPONENT * len(steps)), 1))
    for site in context.opened.scheduler.counting(train.sites, "Fitting the untrained network"):
        white = whitening(take(train.at(site), rows[evenly_spaced(len(rows), _WHITENED_ROWS)]), most)
        views = [("as it is", cell, {}), ("whitened", freed, {site: Subspace(white, white)})]
        if cell.protocol.subspace != "whole":
            closed = closed_subspace(train, site, idle, cell.gates.subspace_unexplained)
            views.append(("in its closed subspace", cell, {site: closed}))
        for how, own, subspaces in views:
            seen = forests(own, parts, subspaces)
            yield _Network(site, how, fit_steps(own, seen["train"], seen["dev"], site, idle), seen)


def _figure(space: Space, losses: Floats, control: _Network) -> Figure:
    """The figure of each variable's error under the two networks. Of many variables, it has those that gain most."""
    ours, theirs, constant = losses.sum(axis=1)
    varying = np.flatnonzero(constant > _CONSTANT * losses.shape[1])
    shown = np.sort(varying[np.argsort((ours - theirs)[varying] / constant[varying], kind="stable")][:_MOST_DRAWN])
    errors = {"trained": ours[shown] / constant[shown], "untrained": theirs[shown] / constant[shown]}
    axis = "error in the state, as a share of a constant guess's"
    panel = dots(axis, [space.quantities[place].name for place in shown], {n: e.tolist() for n, e in errors.items()})
    caption = (
        "The state that is read where each network's fitted maps end, over one step and two. Lower is better. The "
        f"untrained network did best on dev at {control.site}, {control.how}."
    )
    if len(varying) > _MOST_DRAWN:
        caption += f" These are the {_MOST_DRAWN} of {len(varying)} variables that gain most."
    return Figure(name="learned", title="Against the untrained network", caption=caption, panels=[panel])
