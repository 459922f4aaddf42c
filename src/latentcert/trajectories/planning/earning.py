"""Whether a stand-in has earned its place: it follows held-out episodes, and a twin agrees where planners went."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats, norms, rms
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced, stream, unit_means
from latentcert.inputs.forest import Forest
from latentcert.trajectories.planning.checks import Outcomes, encoder_check, following_check, overlap_check
from latentcert.trajectories.planning.encoding import FittedEncoder
from latentcert.trajectories.planning.fitting import MOST_FRAMES, Setup
from latentcert.trajectories.planning.logged import LoggedWorld
from latentcert.trajectories.planning.loop import Attempts
from latentcert.trajectories.planning.stand_in import LoggedSteps, StandIn, carry_out
from latentcert.trajectories.planning.task import Problems
from latentcert.trajectories.trial import units_of

_NUDGE, _CHAOTIC = 1e-2, 10.0
_FEW_STEPS, _STILL_LEARNING = 500, 1.3


@dataclass(frozen=True)
class Trust:
    """The evidence on a stand-in, with a row for each problem."""

    logged: Floats
    """The result that the stand-in gives to the plan that was really carried out."""
    twin: Mapping[str, Floats]
    """By planner, (problems, 2, ...): the twin's result for the actions of each horizon of the attempt, from where that
    began. It is NaN where the attempt takes an action beyond the log's, of which no fit can speak."""
    encoder_misfit: Floats | None
    """What a fitted encoder misses of the frames, as a share of their squared change."""

    @classmethod
    def of(cls, setup: Setup, world: LoggedWorld, problems: Problems, attempts: Mapping[str, Attempts]) -> Self:
        """Carry out the logged plans in the stand-in, and the planners' own in its twin."""
        states, twin, task, encoder = world.states(problems.origins), setup.stand_in("twin"), world.task, world.encode
        horizon, retraced = world.protocol.horizon, {}
        for name in ("model", "reference"):
            taken, lengths = attempts[name].actions, attempts[name].lengths
            halfway = carry_out(world.stand_in, task, states, taken[:, :horizon], lengths)[1][:, -1]
            first = carry_out(twin, task, states, taken[:, :horizon], lengths)[0]
            second = carry_out(twin, task, halfway, taken[:, horizon:], lengths - horizon)[0]
            results = np.stack([first, second if task.has_goal else attempts[name].paths[:, horizon] + second], axis=1)
            results[(world.actions.strays(taken) & (np.arange(2 * horizon) < lengths[:, None])).any(axis=1)] = np.nan
            retraced[name] = results
        misfit = _encoder_misfit(encoder, setup.train, world, problems) if isinstance(encoder, FittedEncoder) else None
        return cls(carry_out(world.stand_in, task, states, problems.plan)[0], retraced, misfit)

    def arrays(self) -> dict[str, Array]:
        """The evidence by name, for storing."""
        arrays = {"logged": self.logged} | {f"twin/{name}": results for name, results in self.twin.items()}
        return arrays if self.encoder_misfit is None else arrays | {"encoder_misfit": self.encoder_misfit}


def stand_in_checks(
    setup: Setup,
    world: LoggedWorld,
    problems: Problems,
    attempts: Mapping[str, Attempts],
    outcomes: Outcomes,
    trust: Trust,
    overlap: float,
) -> list[Check]:
    """The checks of the claim `stand_in`."""
    task, gates, horizon = world.task, setup.cell.gates, world.protocol.horizon
    precision = outcomes.precision(task.tolerance)
    fails = f"The stand-in does not follow held-out episodes for {horizon} steps. {_cause(setup, world, problems)}"
    followed = task.distance(trust.logged, problems.target) <= precision / 2
    checks = [overlap_check(overlap, gates), following_check("follows", followed, outcomes, gates, fails)]
    if trust.encoder_misfit is not None:
        checks.append(encoder_check(trust.encoder_misfit, outcomes, gates))
    aims = problems.target[:, None] if task.has_goal else attempts["reference"].paths[:, horizon::horizon]
    for name, retraced in trust.twin.items():
        # An attempt that went far astray has failed, wherever exactly it ended.
        ended = attempts[name].paths[:, horizon::horizon]
        allowed = np.maximum(precision, task.distance(ended, aims))
        fails = (
            f"The {name}'s planner goes where the log says too little: two stand-ins that were fitted apart disagree "
            "there. Log more episodes, with actions as bold as a planner's"
        )
        if (beyond := np.isnan(retraced).any(axis=(1, 2)).mean()) > 1 - gates.follows:
            fails = (
                f"In {beyond:.0%} of the problems the {name}'s planner takes actions beyond any in the log, which "
                "cannot show what they do. Keep it within the log's range, or log such actions"
            )
        agreed = (task.distance(retraced, ended) <= allowed / 2).min(axis=1)
        checks.append(following_check("agrees", agreed, outcomes, gates, fails, name))
    return checks


def _encoder_misfit(encoder: FittedEncoder, train: Forest, world: LoggedWorld, problems: Problems) -> Floats:
    """For each problem's unit, how much of its frames the fit missed, as a share of a frame's squared change.

    Two frames of nearly the same state share what was missed of the encoder, and do not share their noise. So it is
    the product of a held-out frame's residual with that of the nearest training state.
    """
    units = units_of(world.held, np.arange(len(world.held)), world.protocol.horizon)
    rows = np.flatnonzero(np.isin(units, problems.units))
    rows = np.union1d(rows[evenly_spaced(len(rows), MOST_FRAMES)], problems.origins)
    known, theirs = encoder.logged(train, evenly_spaced(len(train), MOST_FRAMES))
    states, ours = encoder.logged(world.held, rows)
    shared = (ours * theirs[scipy.spatial.KDTree(known).query(states, eps=0.5)[1]]).sum(axis=1)
    change = np.square(encoder.frames(problems.target_frames) - encoder.frames(problems.context[:, -1])).sum(axis=1)
    return unit_means(shared / (change.mean() or 1.0), units[rows])[np.unique(problems.units, return_inverse=True)[1]]


def _cause(setup: Setup, world: LoggedWorld, problems: Problems) -> str:
    """The likeliest reason that a stand-in strays, if it does, as a sentence without its full stop."""
    stand_in, states = world.stand_in, world.states(problems.origins)
    held, logged = LoggedSteps.of(world.held, stand_in.space, world.actions), int((setup.train.parent >= 0).sum())
    nudge = _NUDGE * stream(0, "nudge").standard_normal(states.shape)
    ends = [carry_out(stand_in, world.task, each, problems.plan)[1][:, -1] for each in (states, states + nudge)]
    growth = float(np.median(norms(ends[1] - ends[0]) / norms(nudge)))

    def step_error(fit: StandIn) -> float:
        """The RMS error of a fit's single steps on the held-out episodes."""
        return rms(fit.step(held.before, held.actions)[0] - held.after)

    if logged >= _FEW_STEPS and growth > _CHAOTIC:
        return (
            f"The world is chaotic or unstable: a small error grows {growth:.0f} times in them. Try a shorter horizon"
        )
    if logged < _FEW_STEPS or step_error(setup.stand_in("twin")) > _STILL_LEARNING * step_error(stand_in):
        return f"It has too few episodes to learn from, with {logged:,} training steps. Log more"
    return "More episodes would hardly help, so a hidden variable, or noise, moves the world. Add what the state lacks"
