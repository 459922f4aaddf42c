"""From arrays, tables and models in memory to a study, which then takes the same pipeline as a study file."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from latentcert.checks.arrays import Json
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError, suggestion
from latentcert.inputs.caches import cached_sites
from latentcert.inputs.calling import OnTensors, with_tensors
from latentcert.inputs.episodes.ends import Jumps
from latentcert.inputs.episodes.framing import is_listed
from latentcert.inputs.episodes.playing import Log, SharedEnvironment, Simulator
from latentcert.inputs.episodes.repeating import global_noise
from latentcert.inputs.in_memory import as_mapping
from latentcert.inputs.loading import OnDemand, once
from latentcert.inputs.observations import Timing
from latentcert.inputs.source import IN_MEMORY
from latentcert.runs.by_model import by_model
from latentcert.runs.studies import Draft, read_study, refuse_retired
from latentcert.study import Study, Unseal, validated
from latentcert.trajectories.rollout.settings import RolloutProtocol

PathLike = str | os.PathLike[str]

_EPISODES, _EPISODES_FOR_PLANNING, _STEPS = 200, 100, 30


class Options(TypedDict, total=False):
    """The keywords that every `certify_*` function takes."""

    out: PathLike
    """The run folder. By default a new one in the cache, so give it for a run that you will cite."""
    title: str
    """Shown at the top of the report."""
    seed: int
    """Deals the splits, and seeds every draw. By default 0."""
    unseal: Unseal
    """The default, "if-ready", opens the test rows if the claims on `dev` pass. Or "always", or "never"."""
    source: Mapping[str, Any]
    """As `[source]` in a study file, such as `{"ignore": ["Time"]}`."""
    protocol: Mapping[str, Any]
    """As `[protocol]` in a study file, such as `{"folds": 5}`."""
    gates: Mapping[str, Any]
    """Thresholds that differ from the defaults."""
    follows: PathLike
    """An earlier run that this one builds on; the standing is then `outcome_aware`."""
    record: bool
    """Whether to consult and extend the record of opened holdouts."""
    workers: int
    """Processes on this machine."""
    device: str
    """Where torch computes, such as "cuda"."""
    ray: str | None
    """The address of a Ray cluster to work on."""
    progress: bool
    """Whether to show progress, on standard error."""


class EpisodeOptions(Options, total=False):
    """The further keywords of the functions that take trajectories."""

    lengths: Any
    """For padded episodes, each one's number of real frames."""
    episode: Any
    """For flat arrays, each row's episode."""
    action_timing: Timing
    """With one action for each frame: whether it is taken "from" that frame, or led "to" it."""
    stride: int
    """Keep every so-many-th frame."""
    blocks: int
    """Cut a few long recordings into so many episodes."""
    jumps: Jumps
    """With "keep", no episode is ended at padding, at a gap in a clock, or at a reset that only the data shows."""
    models: bool
    """Whether a dictionary of arrays is by model, and not by site, where no other argument shows that."""


@by_model("closure")
def closure_draft(
    options: EpisodeOptions,
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    predictor: Any = None,
    predictions: Any = None,
    two_step_predictions: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    untrained: Any = None,
) -> Draft:
    """The study that the arguments of `certify_closure` or `score_closure` describe."""
    inputs, others = _trajectories(closure_draft, options, observations, representations, actions, states)
    if model is not None and actions is not None:
        raise InputError("Closure's model is a language model, for prompts. Give a model of dynamics as predictor.")
    if (inputs["representations"] is None) == (model is None) or (model is not None and observations is None):
        raise InputError("Give observations with either representations or a model, or give trajectories and actions.")
    if isinstance(model, OnDemand):
        raise InputError("Give each language model by its name or folder. They are then loaded one at a time.")
    if model is not None and not isinstance(model, str | os.PathLike):
        if tokenizer is None:
            raise InputError("A loaded model needs its tokenizer. Pass tokenizer=...")
        model = (model, tokenizer)
    if untrained is not None and isinstance(untrained, bool) == (model is None):
        raise InputError(
            "untrained takes the same rows from an untrained network, beside representations; and True or False, "
            "beside a language model."
        )
    if model is None:
        inputs["untrained"] = cached_sites(untrained, "untrained")
    else:
        others = others | {"source": _merged(others, "source", {"untrained": untrained})}
    if predictor is not None:
        predictor = with_tensors(predictor, _first(inputs["representations"]))
    inputs |= {
        "model": model,
        "predictor": predictor,
        "predictions": predictions,
        "two_step_predictions": two_step_predictions,
    }
    return draft_of("closure", "files" if model is None else "prompts", inputs, {}, others)


@by_model("rollout")
def rollout_draft(
    options: EpisodeOptions,
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    model: Any = None,
    predictor: Any = None,
    readout: Any = None,
    history: int | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    simulator: Any = None,
    encoder: Any = None,
    state: Callable[[Any], Any] | None = None,
    policy: Callable[[Any], Any] | None = None,
    episodes: int | None = None,
    steps: int | None = None,
) -> Draft:
    """The study that the arguments of `certify_rollout` or `score_rollout` describe."""
    inputs, others = _trajectories(rollout_draft, options, observations, representations, actions, states)
    protocol = _merged(others, "protocol", {"history": history, "horizon": horizon, "samples": samples})
    like = _first(inputs["representations"])
    if simulator is None:
        _refuse_without_simulator(encoder=encoder, state=state, policy=policy, episodes=episodes, steps=steps)
    else:
        world = _simulator(simulator, encoder, state, policy, steps, protocol)
        if all(value is None for value in inputs.values()):
            inputs, log = _played(world, _EPISODES if episodes is None else episodes, others.get("seed", 0))
            like = _first(log.like)
        elif episodes is not None:
            raise InputError("episodes is the size of a log that the simulator plays, and you gave one. Leave it out.")
        inputs["simulator"] = world
    if inputs["representations"] is None:
        raise InputError("Give trajectories with their actions, or a table of observations and its representations.")
    inputs |= _own_functions(like, model=model, predictor=predictor, readout=readout)
    return draft_of("rollout", "files", inputs, {}, others | {"protocol": protocol})


@by_model("planning")
def planning_draft(
    options: EpisodeOptions,
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    rewards: Any = None,
    terminated: Any = None,
    model: Any = None,
    predictor: Any = None,
    goal: str | int | Sequence[str | int] | None = None,
    tolerance: float | None = None,
    cost: Any = None,
    reward_model: Any = None,
    planner: Any = None,
    history: int | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    problems: int | None = None,
    simulator: Any = None,
    encoder: Any = None,
    state: Callable[[Any], Any] | None = None,
    policy: Callable[[Any], Any] | None = None,
    steps: int | None = None,
) -> Draft:
    """The study that the arguments of `certify_planning` or `score_planning` describe."""
    inputs, others = _trajectories(planning_draft, options, observations, representations, actions, states)
    inputs |= {"rewards": rewards, "terminated": terminated}
    named = None if goal is None else np.atleast_1d(np.array(goal, object)).tolist()
    settings = {"goal": named, "tolerance": tolerance, "history": history, "horizon": horizon, "samples": samples}
    protocol = _merged(others, "protocol", settings | {"problems": problems})
    if simulator is None:
        _refuse_without_simulator(state=state, policy=policy, steps=steps)
        if inputs["representations"] is None:
            raise InputError("Give trajectories with their actions and true states, or simulator= and encoder=.")
        like = _first(inputs["representations"])
        inputs |= _own_functions(_first(states), encoder=encoder)
    else:
        given = [name for name, value in {**inputs, **others["source"]}.items() if value is not None]
        if given:
            raise InputError(
                f"A simulator plays the episodes that planning needs, so it takes no log. Leave out {given[0]}."
            )
        world = _simulator(simulator, encoder, state, policy, steps, protocol)
        inputs, log = _played(world, _EPISODES_FOR_PLANNING, others.get("seed", 0))
        inputs, like = (
            inputs | {"rewards": log.rewards, "terminated": log.terminated, "simulator": world},
            _first(log.like),
        )
    code = _own_functions(like, model=model, predictor=predictor, planner=planner, cost=cost, reward_model=reward_model)
    # A cost or a reward model is handed the model's own results, without their leaving its device.
    if isinstance(computing := code.get("model", code.get("planner")), OnTensors):
        code = {name: f if isinstance(f, OnTensors) else replace(computing, function=f) for name, f in code.items()}
    if isinstance(code.get("planner"), OnTensors):
        code["planner"] = replace(code["planner"], gradients=True)
    return draft_of("planning", "files", inputs | code, {}, others | {"protocol": protocol})


def _own_functions(like: Any, **functions: Any) -> dict[str, Any]:
    """The functions that a user gave, by name, each wrapped so that it gets tensors if it should."""
    given = {name: function for name, function in functions.items() if function is not None}
    for name, function in given.items():
        if not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}. Give a function, or a torch module.")
    return {name: with_tensors(function, like) for name, function in given.items()}


def _refuse_without_simulator(**playing: Any) -> None:
    """Refuse any of these arguments that was given, since only a simulator would use it."""
    for name in (name for name, value in playing.items() if value is not None):
        near = {"state": " The true states of a log are states=.", "episodes": " Flat arrays take episode=."}
        raise InputError(f"{name} is for a simulator, and there is none. Give simulator=env.{near.get(name, '')}")


def _simulator(
    env: Any, encoder: Any, state: Any, policy: Any, steps: int | None, protocol: Mapping[str, Any]
) -> Simulator:
    """A user's environment, set to play episodes that are long enough for the protocol."""
    if not callable(encoder):
        raise InputError("A simulator needs encoder=, from observations to representations, such as lambda x: x.")
    sizes = {key: protocol[key] for key in protocol.keys() & {"history", "horizon"}}
    settled = validated(RolloutProtocol, sizes, "protocol")
    steps = max(_STEPS, settled.history + 2 * settled.horizon) if steps is None else steps
    parts = vars(env) if isinstance(env, SharedEnvironment) else {"env": env}
    return Simulator(encoder=with_tensors(encoder, None), state=state, policy=policy, steps=steps, **parts)


def _played(simulator: Simulator, episodes: int, seed: int) -> tuple[dict[str, Any], Log]:
    """The inputs of a log that a simulator plays, and that log."""
    with global_noise(stable_hash(seed, "log")):
        log = once(simulator.shared, "log", lambda: simulator.play(episodes, seed))
    return {"representations": log.latents, "actions": log.actions, "states": log.states, "lengths": log.lengths}, log


def _trajectories(
    draft: Callable[..., Draft],
    options: EpisodeOptions,
    observations: Any,
    representations: Any,
    actions: Any,
    states: Any,
) -> tuple[dict[str, Any], Options]:
    """Sort the arguments into the source's inputs and the other options, with those of episodes moved to `source`."""
    if representations is None and (actions is not None or getattr(observations, "ndim", 0) > 2):
        observations, representations = None, observations
    others: Any = dict(options)
    if (sites := cached_sites(representations, "representations")) is not representations:
        representations = sites
        if observations is None and sites and others.get("lengths") is None and others.get("episode") is None:
            # Such a cache has the batch first. Its lengths say so, where prompts in sorted order would look time-major.
            others["lengths"] = np.full(*_first(sites).shape[:2])
    _refuse_unknown(others, EpisodeOptions.__annotations__, list(inspect.signature(draft).parameters)[1:])
    inputs = {"observations": observations, "representations": representations, "actions": actions, "states": states}
    inputs |= {name: others.pop(name, None) for name in ("lengths", "episode")}
    settings = {name: others.pop(name, None) for name in ("action_timing", "stride", "blocks", "jumps")}
    return inputs, others | {"source": _merged(others, "source", settings)}


def _refuse_unknown(options: Iterable[str], known: Collection[str], others: Collection[str] = ()) -> None:
    """Refuse a keyword that is not known, and suggest the nearest of the known ones and the function's `others`."""
    refuse_retired(options)
    for name in options:
        if name not in known:
            raise InputError(
                f'There is no argument "{name}". Settings go in source=, protocol= or gates=. '
                + suggestion(name, [*known, *others])
            )


def _merged(options: Mapping[str, Any], table: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options' table of settings, with the settings that were given as arguments of their own."""
    if not isinstance(given := options.get(table, {}), Mapping):
        raise InputError(f"{table} must be a dictionary of settings.")
    settings = dict(given)
    for name, value in arguments.items():
        value = value.item() if isinstance(value, np.generic) else value
        if value is not None and settings.setdefault(name, value) != value:
            raise InputError(f"{name} is {value}, and {table} gives it as {settings[name]}. Give it once.")
    return settings


def _first(representations: Any) -> Any:
    """The first array of representations that are given by site or by episode."""
    if (sites := as_mapping(representations)) is not None:
        representations = next(iter(sites.values()), None)
    return representations[0] if is_listed(representations) else representations


def draft_of(
    certificate: str, kind: str, inputs: Mapping[str, Any], named: Mapping[str, Mapping[str, Any]], options: Options
) -> Draft:
    """A study whose source reads these paths or objects in memory. `named` holds those that come in a table by name."""
    _refuse_unknown(options, Options.__annotations__)
    if not isinstance(options.get("source", {}), Mapping):
        raise InputError('source must be a dictionary of settings, such as {"missing": "drop"}.')
    attachments: dict[str, Any] = {}

    def setting(name: str, value: Any) -> str:
        """An input as a study names it: its path, or the name under which an object in memory is attached."""
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        attachments[name] = value
        return IN_MEMORY + name

    source: dict[str, Json] = {"kind": kind} | {key: setting(key, v) for key, v in inputs.items() if v is not None}
    for key, each in named.items():
        if not isinstance(each, Mapping):
            raise InputError(f'{key} must be a dictionary by name, such as {{"audio": ..., "touch": ...}}.')
        source[key] = {str(name): setting(f"{key}[{name}]", value) for name, value in each.items()}
    study = {key: value for key, value in options.items() if key in Study.model_fields}
    # As a setting's own text, a wide array would swell the study's files.
    if isinstance(protocol := options.get("protocol"), Mapping) and "subspace" in protocol:
        subspace = "whole" if protocol["subspace"] is None else protocol["subspace"]
        study["protocol"] = {**protocol, "subspace": setting("subspace", subspace)}
    draft = read_study(study | {"certificate": certificate, "source": {**options.get("source", {}), **source}}, {})
    return replace(draft, name=f"certify_{certificate}", attachments=attachments)
