"""The fitting stage of a planning study: the stand-in if there is no simulator, and dynamics if there is no model."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.resampling import evenly_spaced, stable_hash, stream
from latentcert.inputs.calling import Layout, seeded
from latentcert.inputs.forest import REWARD, Forest
from latentcert.method import Parts
from latentcert.trajectories.learner import GROUPS, Inputs, Learner
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.encoding import FittedEncoder
from latentcert.trajectories.planning.logged import Encode, logged_problems, whole_windows
from latentcert.trajectories.planning.model import Model, OwnCode
from latentcert.trajectories.planning.network import FIT_NETWORK, Examples, Network, fit_line
from latentcert.trajectories.planning.settings import PlanningCell
from latentcert.trajectories.planning.stand_in import LoggedSteps, StandIn, stand_in_examples, state_columns_at
from latentcert.trajectories.planning.task import Problems, Task
from latentcert.trajectories.rollout.fitted import Fitted, LinearDynamics, Steps
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.rollout.settings import windows
from latentcert.trajectories.space import Space
from latentcert.trajectories.transitions import ActionCode
from latentcert.workers.scheduler import Scheduler

MOST_FRAMES = 8_000
"""The most logged frames on which the encoder is fitted or checked."""
_ENCODER_UPDATES, _POLICY_ROWS = 1_200, 3_000
_TRIAL_PROBLEMS, _TRIAL_PLANS, _TRIAL_SAMPLES = 16, 32, 3
_SAMPLING_SHARE, _MOST_SAMPLES = 0.1, 32


@dataclass(frozen=True)
class Setup:
    """What a planning study knows once it is fitted."""

    cell: PlanningCell
    train: Forest
    fitted: Fitted
    """The site, the frames' coordinates and the state; and linear dynamics, if the user gave no model."""
    space: Space | None
    task: Task
    own: OwnCode
    networks: dict[str, Network]
    samples: int = 1

    @classmethod
    def of(cls, cell: PlanningCell, train: Forest, fitted: Fitted | None = None) -> Self:
        """The setup before any network is fitted."""
        site = cell.protocol.site or train.sites[0]
        if fitted is None:
            steps, none = train.ordinary_walks(1), LinearDynamics(1.0, [], [], train.inputs is None)
            state = train.fitted_state(np.arange(len(train)))
            fitted = Fitted(site, {}, Frames(), ActionCode.of(train, steps[:, 1]), none, state, {})
        space = None if fitted.state is None else Space.of_forest(fitted.state, train)
        layout = Layout(train.at(site).shape[1:], train.at(site).dtype)
        own = cell.live_model or OwnCode(layout, ActionSet.of_log(train))
        return cls(cell, train, fitted, space, Task.of(space, cell.protocol.goal, cell.protocol.tolerance), own, {})

    @classmethod
    def from_bundle(cls, cell: PlanningCell, train: Forest, bundle: Bundle) -> Self:
        """Rebuild what `fit` stored."""
        networks = {name: Network(**bundle.under(f"network/{name}")) for name in bundle.facts["networks"]}
        setup = cls.of(cell, train, Fitted.from_bundle(bundle))
        return replace(setup, networks=networks, samples=bundle.facts["samples"])

    @property
    def model(self) -> Model:
        """The user's model, or else the fitted linear dynamics."""
        model = Model(self.own, self.task.has_goal, self.samples)
        return model if self.own.roll or self.own.planner else model.with_roll(self._roll_linearly)

    def _roll_linearly(self, context: Any, actions: Array) -> Floats:
        """The frames that the fitted linear dynamics predict."""
        fitted, flat = self.fitted, context.reshape(*context.shape[:2], -1)
        rolled = fitted.dynamics.roll(fitted.frames(flat), fitted.code(self.own.actions.as_stored(actions)))
        return fitted.frames.decode(rolled).reshape(*rolled.shape[:2], *context.shape[2:])

    def stand_in(self, which: str = "stand_in") -> StandIn:
        """The stand-in, or its "twin"."""
        assert self.space is not None
        networks = {name.split("/")[1]: each for name, each in self.networks.items() if name.startswith(f"{which}/")}
        earned = np.zeros(1) if self.task.has_goal else self.train.table[REWARD].drop_nulls().to_numpy()
        return StandIn(self.space, self.own.actions, self.task, networks, (float(earned.min()), float(earned.max())))

    @property
    def encode(self) -> Encode:
        """From a stand-in's states to frames: by the user's encoder, or else by the fitted one."""
        space, encoder = self.space, self.own.encoder
        assert space is not None
        if encoder is None:
            fits = self.networks["encoder"], self.networks.get("memory")
            return FittedEncoder(space, self.own.actions, self.fitted.frames, self.fitted.site, *fits)
        # The fit knows an angle only on the circle, and the encoder expects it in the range of the log.
        periods = {each.variables[0]: each.period for each in space.quantities if each.kind == "angle"}
        logged = space.state.encode(self.train.table) if periods else np.zeros((1, len(space.state)))
        middle = (logged.min(axis=0) + logged.max(axis=0)) / 2

        def encode(columns: Array) -> Array:
            """Call the user's encoder on the states that have these columns."""
            states = space.nearest(columns)
            for place, period in periods.items():
                turn = period / space.state.variables[place].scale
                states[:, place] -= turn * np.round((states[:, place] - middle[place]) / turn)
            return encoder(space.state.decode(states))

        return encode

    def frames_and_states(self, forest: Forest) -> tuple[Floats, Floats]:
        """The coordinates of an even sample of a split's frames, and the columns of their true states."""
        assert self.space is not None
        rows = evenly_spaced(len(forest), MOST_FRAMES)
        return self.coordinates(forest, rows), state_columns_at(self.space, forest, rows)

    def coordinates(self, forest: Forest, rows: Array) -> Floats:
        """The coordinates of the frames at these rows."""
        return Coordinates(self.fitted.frames, forest.at(self.fitted.site), rows)[rows]

    def trial_problems(self) -> Problems:
        """A few problems of `train`, on which the user's code is tried."""
        found = whole_windows(self.train, self.space, self.task, self.cell.protocol)
        found = found[evenly_spaced(len(found), _TRIAL_PROBLEMS)]
        return logged_problems(found, self.fitted.site, self.space, self.task, self.own.actions)

    def trial_costs(self, seed: int, steps: int | None = None) -> Floats:
        """The costs that the model gives to fixed random plans for those problems, with its noise from this seed."""
        problems, model, horizon = self.trial_problems(), self.model, steps or self.cell.protocol.horizon
        plans = self.own.actions.drawn(stream(0, "trial-plans"), len(problems), _TRIAL_PLANS, horizon)
        with seeded(seed), np.errstate(all="ignore"):
            cost = model.cost(problems.target_frames, problems.context)
            return model.scored(problems.context, problems.past, cost)(plans)


def fit(cell: PlanningCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit whatever the user did not give, and find how many samples a random model needs."""
    train, dev = Forest(parts["train"], False), Forest(parts["dev"], False)
    setup, history = Setup.of(cell, train), cell.protocol.history
    own, fitted = setup.own, replace(setup.fitted, frames=Frames.of(train.at(setup.fitted.site), history))
    if own.roll is None and own.planner is None:
        rows = [windows(forest, history + 1) for forest in (train, dev)]
        steps = (
            Steps(f, Coordinates(fitted.frames, f.at(fitted.site), r), r)
            for f, r in zip((train, dev), rows, strict=True)
        )
        fitted = replace(fitted, dynamics=LinearDynamics.fit(fitted.code, *steps))
    setup, networks, overlap = replace(setup, fitted=fitted), {}, None
    if own.environment is None:
        assert setup.space is not None
        networks = _fit_stand_in(setup, setup.space, dev, scheduler)
        overlap = open_share(LoggedSteps.of(train, setup.space, own.actions), own.actions)
    bundle = fitted.to_bundle()
    for name, network in networks.items():
        bundle.arrays.update(prefixed(f"network/{name}", network.arrays()))
    samples = cell.protocol.samples or (_samples_needed(setup) if own.roll and not own.planner else 1)
    return replace(bundle, facts=bundle.facts | {"networks": list(networks), "samples": samples, "overlap": overlap})


def _fit_stand_in(setup: Setup, space: Space, dev: Forest, scheduler: Scheduler) -> dict[str, Network]:
    """The networks of the stand-in, of its twin, and of the encoder unless the user gave one."""
    train, seed = setup.train, setup.cell.seed
    examples = stand_in_examples(train, dev, space, setup.own.actions, setup.task, seed)
    if setup.own.encoder is None:
        (frames, states), (dev_frames, dev_states) = map(setup.frames_and_states, (train, dev))
        examples["encoder"] = Examples(
            states, frames, dev_states, dev_frames, _ENCODER_UPDATES, stable_hash(seed, "encoder")
        )
    fits = scheduler.map(FIT_NETWORK, [*examples.values()], "Fitting the stand-in")
    networks = {name: Network(**fit.arrays) for name, fit in zip(examples, fits, strict=True)}
    if isinstance(encoder := replace(setup, networks=networks).encode, FittedEncoder):
        rows = np.flatnonzero(train.parent >= 0)
        networks["memory"] = fit_line(*encoder.logged_steps(train, rows[evenly_spaced(len(rows), MOST_FRAMES)]))
    return networks


def open_share(steps: LoggedSteps, actions: ActionSet) -> float:
    """The share of the actions' variance that a learner cannot foretell from the state.

    For numbers it is that of the least open direction, since components that move together hide each one's effect.
    """
    rows = evenly_spaced(len(steps.rows), _POLICY_ROWS)
    states, taken, is_choice = (
        steps.before[rows],
        steps.actions[rows],
        bool(actions.labels) or actions.choices is not None,
    )
    taken = np.unique(taken, axis=0, return_inverse=True)[1].reshape(-1, 1) if is_choice else taken
    taken = 1.0 * (taken == np.arange(taken.max() + 1)) if is_choice else taken
    # A component that never varies is one that no planner varies either.
    if not (taken := taken[:, np.ptp(taken, axis=0) > 0]).size:
        return 0.0
    taken = (taken - taken.mean(axis=0)) / (np.sqrt(taken.var(axis=0).sum()) if is_choice else taken.std(axis=0))
    owner, units = np.arange(taken.shape[1]) * (not is_choice), steps.units[rows]
    inputs, groups = Inputs(0 * taken, states, [states]), np.unique(units, return_inverse=True)[1] % GROUPS
    left = taken - Learner.of(inputs, taken, owner, units, groups)(inputs, groups)
    variances = np.linalg.eigvalsh(left.T @ left / len(left))
    return float(np.clip(variances.sum() if is_choice else variances[0], 0, 1))


def _samples_needed(setup: Setup) -> int:
    """How many samples leave a random model's costs with little noise, beside how much plans differ."""
    drawn = [setup.trial_costs(0), setup.trial_costs(1)]
    if np.allclose(drawn[0], drawn[1], rtol=1e-3, atol=0, equal_nan=True):
        return 1
    costs = np.stack([*drawn, *map(setup.trial_costs, range(2, _TRIAL_SAMPLES))])
    costs = costs[:, np.isfinite(costs).all(axis=(0, 2))]
    if not costs.size:
        return 1
    noise = costs.var(axis=0, ddof=1).mean()
    signal = costs.mean(axis=0).var(axis=1, ddof=1).mean() - noise / _TRIAL_SAMPLES
    return int(np.clip(np.ceil(noise / (_SAMPLING_SHARE * max(signal, 1e-300))), 1, _MOST_SAMPLES))
