"""A planning study's data from a user's trajectories or simulator, and their own code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.reasons import number
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError, listed
from latentcert.inputs import source
from latentcert.inputs.answers import Call
from latentcert.inputs.calling import Layout, OnTensors, seeded
from latentcert.inputs.episodes.arguments import planned_labels
from latentcert.inputs.episodes.playing import Simulator
from latentcert.inputs.episodes.reading import EpisodeSettings
from latentcert.inputs.episodes.values import OwnActions, as_numpy
from latentcert.inputs.forest import REWARD, SCAFFOLD, TERMINATED, Forest, leaves, require_site, roots_and_depths
from latentcert.inputs.state import state_columns
from latentcert.method import Cell, Cost
from latentcert.trajectories.own_models import MarkovModel, Predictor, rollout_advice
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.fitting import Setup
from latentcert.trajectories.planning.logged import whole_windows
from latentcert.trajectories.planning.model import OwnCode
from latentcert.trajectories.planning.planners import own_plans
from latentcert.trajectories.planning.settings import PlanningCell, PlanningGates, PlanningProtocol
from latentcert.trajectories.planning.simulated import Environment
from latentcert.trajectories.planning.stand_in import state_columns_at
from latentcert.trajectories.planning.task import goal_names
from latentcert.trajectories.source import ForestFiles
from latentcert.trajectories.transitions import Transitions
from latentcert.workers.scheduler import Scheduler

_CODE = ("model", "predictor", "cost", "reward_model", "planner", "encoder")
_ONLY_IN_PYTHON = "certify_planning can pass. A study file never names code to run."
_TRIED_FRAMES = 256


class PlanningFilesSettings(EpisodeSettings):
    """A table of observations with their true states, and their representations."""

    paths = (*EpisodeSettings.paths, *_CODE, "simulator")

    model: str | None = None
    """Your own `model(context, actions)`. Only `certify_planning` can give one."""
    predictor: str | None = None
    """A Markov `predictor(h, action)` in its place, likewise."""
    cost: str | None = None
    """Your own `cost(latents, goals)`, likewise."""
    reward_model: str | None = None
    """Your own `reward_model(latents)`, likewise."""
    planner: str | None = None
    """Your own `planner(context, actions, goals)`, likewise."""
    encoder: str | None = None
    """Without a simulator, your own `encoder(states)`, likewise."""
    simulator: str | None = None
    """A Gymnasium environment to plan in, likewise."""


class PlanningFiles(ForestFiles[PlanningFilesSettings, PlanningProtocol]):
    """A planning study's data from a user's trajectories, or from those that their simulator played."""

    settings_type = PlanningFilesSettings
    # A closed loop magnifies the last digits in which processors differ, so code is known by its open-loop answers.
    own_code = source.OwnCode("model", (), ())

    @cached_property
    def _code(self) -> dict[str, Any]:
        """The functions that the user gave, by name."""
        named = {name: self._callable(getattr(self.settings, name), name, _ONLY_IN_PYTHON) for name in _CODE}
        return {name: function for name, function in named.items() if function is not None}

    @cached_property
    def _order(self) -> list[int]:
        """The place in the stored state of each variable, in the order in which the user gave them."""
        return [state_columns(self._observations.rows).index(column) for column in self._observations.variables]

    @cached_property
    def _own(self) -> OwnCode:
        """The user's code, wrapped so that it takes plans and flat frames."""
        site, code = self._own_site(self.protocol.site), self._code
        layout, actions, environment = self._layout(site), ActionSet.of_log(self._train), None
        if self.settings.simulator is not None:
            if not isinstance(simulator := self.locate(self.settings.simulator)[0], Simulator):
                raise InputError(f"source.simulator must be an environment, which only {_ONLY_IN_PYTHON}")
            environment = Environment.of(simulator, actions, site, self._order)
            actions = environment.actions
        form = _ActionForm(
            replace(self._episodes.actions.knowing(actions.labels), levels=actions.levels), actions, layout
        )
        own = OwnCode(layout, actions, form.given, form.taken, environment=environment)
        own = replace(own, cost=code.get("cost"), reward_model=code.get("reward_model"), planner=code.get("planner"))
        if isinstance(computing := code.get("model", code.get("planner")), OnTensors):
            own = replace(own, convert=computing.converted)
        if "model" in code:
            own = replace(own, roll=partial(_roll_model, code["model"], form, layout))
        if "predictor" in code:
            markov = MarkovModel(Predictor.of(code["predictor"], form.own, layout))
            own = replace(own, roll=partial(_roll_predictor, markov, actions))
        if "encoder" in code:
            own = replace(own, encoder=partial(_encode_states, code["encoder"], self._order, layout))
        return own

    def live_model(self) -> OwnCode | None:
        """The user's code and simulator, or None if they gave neither."""
        return self._own if self._code or self.settings.simulator else None

    def inventory(self, scheduler: Scheduler) -> source.Inventory[PlanningProtocol]:
        """Refuse a task that cannot be planned for, name the goal's variables in full, and hash the splits."""
        self._observations.require_steps()
        require_site(self.protocol.site, list(self._sites))
        simulated, train = self.settings.simulator is not None, self._train
        _require_fitting_code(self._code, bool(self.protocol.goal))
        protocol = settled(self.protocol, train, self._order, simulated)
        protocol = protocol.model_copy(update={"site": self._own_site(protocol.site)})
        if "encoder" in self._code:
            _require_same_encoder(Setup.of(Cell(self.seed, "never", protocol, PlanningGates(), self._own), train))
        given = dict.fromkeys([*self._code, *["simulator"] * simulated], True)
        cost = partial(planning_cost, protocol, simulated)
        return self._inventory(scheduler, given, protocol, protocol.site, cost)

    def sampled_answers(self, cell: PlanningCell, scheduler: Scheduler) -> Bundle | None:
        """What the user's code makes of some training problems: the costs of random plans, and their own plans."""
        own, answers = cell.live_model, {}
        if own is None:
            return None
        setup = Setup.of(cell, self._train)
        problems = setup.trial_problems()
        with seeded(0):
            if own.planner:
                goals = problems.target_frames if cell.protocol.goal else None
                answers["planner"] = own_plans(own, problems.context, problems.past, goals)
            if own.cost or own.reward_model:
                cost = setup.model.cost(problems.target_frames, problems.context)
                answers["cost"] = cost(
                    own.placed(problems.context[:, -1:]), problems.plan[:, :1], np.arange(len(problems))
                )
        if own.roll and (cell.protocol.goal or own.reward_model):
            answers["model"] = setup.trial_costs(0)
            setup.trial_costs(0, steps=1)  # Plans grow this short, and a model that squeezes its axes then fails.
        with np.errstate(over="ignore"):
            return Bundle({name: each.astype(np.float32) for name, each in answers.items()})

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's observations and representations."""
        table, original = self._observations.part(part)
        return self._part(table.drop(SCAFFOLD, strict=False), original)


def settled(protocol: PlanningProtocol, train: Forest, order: Sequence[int], simulated: bool) -> PlanningProtocol:
    """The protocol with its goal's variables named in full. It refuses a task that these episodes cannot pose."""
    state, how = train.fitted_state(np.arange(len(train))), "state=" if simulated else "states="
    if state is None and protocol.goal:
        raise InputError(f"A goal speaks of the true state, and there is none. Give {how}, or plan for returns.")
    if state is None and not simulated:
        raise InputError("A stand-in is fitted on the true states, and there are none. Give states=, or simulator=.")
    if not protocol.goal:
        _require_returns(train, simulated)
    goal = goal_names(state, protocol.goal, order) if state else []
    early_stop = simulated if protocol.early_stop is None else protocol.early_stop
    protocol = protocol.model_copy(update={"goal": goal, "early_stop": early_stop})
    setup = Setup.of(Cell(0, "never", protocol, PlanningGates()), train)
    if len(whole_windows(train, setup.space, setup.task, protocol)):
        return protocol
    windows = Transitions.of(train, protocol.history, protocol.horizon, len(train))
    windows = windows[windows.valid[:, -1]]
    if state is None or not len(windows):
        longest = roots_and_depths(train.parent)[1].max() + 1
        raise InputError(
            f"A history of {protocol.history} and a horizon of {protocol.horizon} need episodes of "
            f"{protocol.history + protocol.horizon} frames, and the longest of train has {longest}. Lower them, or "
            f"{'give a policy= that lasts longer' if simulated else 'record longer ones'}."
        )
    results = setup.task.result(state.encode(train.table))
    moved = setup.task.distance(results[windows.start], results[windows.future[:, -1]])
    raise InputError(
        f"Every start is already within the tolerance of {protocol.tolerance:g}: in {protocol.horizon} steps, "
        f"{listed(goal)} never moves by more than {number(float(moved.max()))}. Lower the tolerance, or raise the "
        "horizon."
    )


def _require_returns(train: Forest, simulated: bool) -> None:
    """Refuse a task of returns whose rewards, or whose endings, are not known."""
    if not train.has(REWARD):
        how = "The simulator gives no single finite reward for a step." if simulated else "Or give rewards=."
        raise InputError(f"There is no task. Give goal= and tolerance=. {how}")
    lengths = roots_and_depths(train.parent)[1][leaves(train.parent)]
    if not train.has(TERMINATED) and np.ptp(lengths):
        raise InputError(
            f"The episodes have from {lengths.min()} to {lengths.max()} steps, and a return depends on whether the "
            "world ended them or the log did. Give terminated=, with a flag for each episode."
        )


def _require_fitting_code(code: Mapping[str, Any], has_goal: bool) -> None:
    """Refuse a function that the task would not use, and a task that lacks one."""
    if "model" in code and "predictor" in code:
        raise InputError("Give either a model or a predictor, and not both.")
    if has_goal and "reward_model" in code:
        raise InputError("Give either a goal, or a reward_model to plan for returns, and not both.")
    if not has_goal and "cost" in code:
        raise InputError("cost(latents, goals) is for a goal, and there is none. Give goal=, or only a reward_model.")
    if not has_goal and not code.keys() & {"reward_model", "planner"}:
        raise InputError("There is no task. Give goal= and tolerance=, or a reward_model= to plan for returns.")


def _require_same_encoder(setup: Setup) -> None:
    """Refuse an encoder that does not give the logged states about their logged frames."""
    assert setup.space is not None
    rows = evenly_spaced(len(setup.train), _TRIED_FRAMES)
    with seeded(0):
        made = setup.encode(state_columns_at(setup.space, setup.train, rows))
    logged = np.asarray(setup.train.at(setup.fitted.site)[rows], np.float64)
    if not np.square(made - logged).mean(axis=0).sum() <= logged.var(axis=0).sum():
        raise InputError(
            "From the logged states, the encoder does not give the logged representations. Without a simulator it "
            "takes true states, (n, variables). If yours takes observations, leave it out, and one is fitted."
        )


def planning_cost(
    protocol: PlanningProtocol, simulated: bool, counts: Mapping[str, Mapping[str, int]], widths: Sequence[int]
) -> Cost:
    """Estimate one cell's time, peak memory and disk on one core, the user's model and simulator aside."""
    rows, width = sum(count["observations"] for count in counts.values()), max(widths)
    plans = protocol.problems * protocol.candidates * protocol.iterations * protocol.steps / protocol.replan
    seconds = (
        2 + 6e-8 * rows * width + plans * protocol.horizon * 5e-7 + (0 if simulated else 6 if protocol.goal else 9)
    )
    batch = protocol.problems * (protocol.candidates * protocol.horizon * 200 + 32 * (protocol.history + 1) * width)
    return Cost(
        seconds, 3.5e8 + rows * 500 + 16e3 * width + batch, rows * (100 + 4 * sum(widths)), "Use fewer problems"
    )


class _ActionForm:
    """Converts between plans and the form in which the user gave their actions."""

    def __init__(self, own: OwnActions, actions: ActionSet, layout: Layout) -> None:
        self.own, self._actions, self._like = own, actions, np.zeros(0, layout.dtype)
        self._values = own.as_given(np.array(actions.labels), self._like) if actions.labels else None

    def given(self, plans: Array) -> Any:
        """Plans (n, steps, ...) in the user's own values, shape and type. With arguments, a dictionary of them."""
        if isinstance(self._values, dict):
            return {name: values[plans] for name, values in self._values.items()}
        if self._values is not None:
            return self._values[plans]
        shape = self.own.as_given(self._actions.low[None, None], self._like).shape[2:]
        return self.own.as_given(plans, self._like) if plans.size else np.zeros((*plans.shape[:2], *shape), np.float32)

    def taken(self, call: Call, count: int) -> Floats:
        """What a user's planner answered for so many problems, as plans in floats."""
        if self.own.combinations:
            return planned_labels(call.result, count, self.own.combinations, self._actions.labels)
        one = self.given(self._actions.idle(np.random.default_rng(0), 1, 1))
        wanted = f"actions of shape ({', '.join(map(str, (count, 'steps', *one.shape[2:])))}), with at least one step"
        values = call.values(wanted)
        if values.ndim != one.ndim or len(values) != count or values.shape[2:] != one.shape[2:] or not values.size:
            raise call.refusal(wanted)
        flat = values.reshape(*values.shape[:2], -1)
        if self._values is None:
            return self.own.as_stored(flat.astype(np.float64))
        matches = (flat[:, :, None] == self._values.reshape(len(self._values), -1)).all(axis=3)
        is_nan = (flat != flat).any(axis=2)
        if len(unknown := values[~matches.any(axis=2) & ~is_nan]):
            raise call.refusal(f"only {listed(self._actions.labels)}", f"It returned the action {unknown[0]}.")
        return np.where(is_nan, np.nan, matches.argmax(axis=2))


def _roll_model(model: Callable[[Any, Any], Any], form: _ActionForm, layout: Layout, context: Any, plans: Array) -> Any:
    """Call the user's model, and check its frames."""
    steps = plans.shape[1] - context.shape[1] + 1
    call = Call("model", model, context=context, actions=form.given(plans))
    return call.frames(layout, (len(context), steps), rollout_advice(context.shape[1], steps))


def _roll_predictor(markov: MarkovModel, actions: ActionSet, context: Any, plans: Array) -> Array:
    """Roll the user's one-step predictor out, with fresh noise if it is random."""
    frames = as_numpy(context, "the context").reshape(*context.shape[:2], -1)
    rolled = markov(frames, actions.as_stored(plans), int(np.random.randint(2**31)))
    return rolled.reshape(*rolled.shape[:2], *context.shape[2:])


def _encode_states(encoder: Callable[[Any], Any], order: Sequence[int], layout: Layout, states: Array) -> Array:
    """Call the user's encoder on states in their own order, and return flat frames."""
    advice = "Without a simulator it takes true states, (n, variables), and returns one representation for each."
    try:
        call = Call("encoder", encoder, states=states[:, order] if states.ndim > 1 else states)
    except Exception as error:
        error.add_note(advice)
        raise
    return call.flat_frames(layout, (len(states),), advice)
