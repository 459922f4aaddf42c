"""Whether a stand-in has earned its place: it follows held-out episodes, and a twin agrees where planners went."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, norms, rms
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced, stream, unit_means
from latentcert.trajectories.planning.checks import Outcomes, encoder_check, following_check, overlap_check
from latentcert.trajectories.planning.fitting import Setup
from latentcert.trajectories.planning.logged import LoggedWorld
from latentcert.trajectories.planning.loop import Attempts
from latentcert.trajectories.planning.network import MOST_ROWS, fit_line
from latentcert.trajectories.planning.stand_in import LoggedSteps, StandIn, carry_out
from latentcert.trajectories.planning.task import Problems
from latentcert.trajectories.space import per_variable
from latentcert.trajectories.trial import units_of

_NUDGE, _CHAOTIC = 1e-2, 10.0
_UNREAD = 5.0
_FEW_STEPS, _STILL_LEARNING = 500, 1.3


@dataclass(frozen=True)
class Trust:
    """The evidence on a stand-in, with a row for each problem."""

    logged: Floats
    """The result that the stand-in gives to the plan that was really carried out."""
    twin: Mapping[str, Floats]
    """By planner: the result that the twin gives to the actions of the attempt's first horizon. It is NaN where the
    attempt takes an action beyond the log's, of which no fit can speak."""
    encoder_noise: Floats | None
    """The squared misreading of the state that the fitted encoder adds, as a share of the state's change."""

    @classmethod
    def of(cls, setup: Setup, world: LoggedWorld, problems: Problems, attempts: Mapping[str, Attempts]) -> Self:
        """Carry out the logged plans in the stand-in, and the planners' own in its twin."""
        states, twin, horizon = world.states(problems.origins), setup.stand_in("twin"), world.protocol.horizon
        logged, trails = carry_out(world.stand_in, world.task, states, problems.plan)
        retraced = {}
        for name in ("model", "reference"):
            taken, lengths = attempts[name].actions, attempts[name].lengths
            results = carry_out(twin, world.task, states, taken[:, :horizon], lengths)[0]
            strays = world.actions.strays(taken) & (np.arange(taken.shape[1]) < lengths[:, None])
            retraced[name] = np.where(strays.any(axis=1, keepdims=True), np.nan, results)
        noise = _encoder_noise(setup, world, problems, trails[:, -1] - states) if setup.own.encoder is None else None
        return cls(logged, retraced, noise)

    def arrays(self) -> dict[str, Array]:
        """The evidence by name, for storing."""
        arrays = {"logged": self.logged} | {f"twin/{name}": results for name, results in self.twin.items()}
        return arrays if self.encoder_noise is None else arrays | {"encoder_noise": self.encoder_noise}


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
    precision = np.full(len(problems), outcomes.precision(task.tolerance))
    fails = f"The stand-in does not follow held-out episodes for {horizon} steps. {_cause(setup, world, problems)}"
    misses = task.distance(trust.logged, problems.target)
    checks = [overlap_check(overlap, gates), following_check("follows", misses, precision, outcomes, gates, fails)]
    if trust.encoder_noise is not None:
        checks.append(encoder_check(trust.encoder_noise, outcomes, gates))
    aims = problems.target if task.has_goal else attempts["reference"].paths[:, horizon]
    for name, retraced in trust.twin.items():
        # An attempt that went far astray has failed, wherever exactly it ended.
        ended = attempts[name].paths[:, horizon]
        allowed = np.maximum(precision, task.distance(ended, aims))
        fails = (
            f"The {name}'s planner goes where the log says too little: two stand-ins that were fitted apart disagree "
            "there. Log more episodes, with actions as bold as a planner's"
        )
        if (beyond := np.isnan(retraced).any(axis=1).mean()) > 1 - gates.follows:
            fails = (
                f"In {beyond:.0%} of the problems the {name}'s planner takes actions beyond any in the log, which "
                "cannot show what they do. Keep it within the log's range, or log such actions"
            )
        checks.append(following_check("agrees", task.distance(retraced, ended), allowed, outcomes, gates, fails, name))
    return checks


def _encoder_noise(setup: Setup, world: LoggedWorld, problems: Problems, changes: Floats) -> Floats:
    """How much worse a line reads the states of each problem's unit, once a frame has another frame's residual.

    Noise does no more harm in one frame than in another. What the fit merely missed of the encoder does. The harm is
    measured against each variable's change, and against how badly the real frames are read as it is.
    """
    space, (frames, states) = world.stand_in.space, setup.frames_and_states(setup.train)
    reader = fit_line(frames, states)
    units = units_of(world.held, np.arange(len(world.held)), world.protocol.horizon)
    rows = np.flatnonzero(np.isin(units, problems.units))
    rows = np.union1d(rows[evenly_spaced(len(rows), MOST_ROWS)], problems.origins)
    truth, real = world.states(rows), reader(setup.coordinates(world.held, rows))
    fitted = reader(setup.networks["encoder"](truth))
    misread, left = fitted - truth, real - fitted
    # The mean of (misread + another's left)², less that of (misread + left)².
    added = per_variable(2 * misread * (left.mean(axis=0) - left), space.owner)
    change, unread = (per_variable(np.square(each).mean(axis=0), space.owner) for each in (changes, real - truth))
    moves = np.array([space.state.variables[each.variables[0]].changes for each in space.quantities]) & (change > 0)
    means = unit_means((added[:, moves] / (change + _UNREAD * unread)[moves]).sum(axis=1), units[rows])
    return means[np.unique(problems.units, return_inverse=True)[1]]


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
