"""The public functions: certify, score or run a study."""

import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack, cast

from latentcert.errors import InputError, suggestion
from latentcert.execution.sensors import encoders_by_modality
from latentcert.inputs.loading import unload
from latentcert.papers import CATALOGUE
from latentcert.report.certificate import Certificate, load
from latentcert.runs.arguments import (
    EpisodeOptions,
    Options,
    PathLike,
    closure_draft,
    draft_of,
    planning_draft,
    rollout_draft,
)
from latentcert.runs.pipeline import run_plan
from latentcert.runs.placing import default_folder
from latentcert.runs.scores import score_draft
from latentcert.runs.several import plan_study
from latentcert.runs.studies import Draft, read_study
from latentcert.stored.records import Score
from latentcert.workers.cache import UNNAMED_RUNS, leased
from latentcert.workers.cluster import connect
from latentcert.workers.machine import cache_folder, user_path
from latentcert.workers.scheduler import Scheduler

OwnFunction = Callable[..., Any] | Mapping[Any, Callable[..., Any] | None] | None
"""A user's function, or a dictionary of them by model, in which each may be a function that loads it."""


def certify_closure(
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    predictor: OwnFunction = None,
    predictions: Any = None,
    two_step_predictions: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    untrained: Any = None,
    **options: Unpack[EpisodeOptions],
) -> Certificate:
    """Are actions reusable maps on a representation?

    Give a table of `observations` and their `representations` (rows, width), or a dictionary of them by site. Or
    give trajectories: `representations` (episode, step, width), `actions` (episode, step − 1) and optionally `states`
    (episode, step); a last axis of components, or a float dtype, makes either numeric. Or give a table of prompts
    and a `model`: a hub name, a folder, or a loaded Hugging Face model with its `tokenizer`.

    Trajectories may also be lists of episodes, padded with their `lengths`, or flat with each row's `episode`.

    To rank several models, give their representations or functions as dictionaries by name. An entry may be a function
    of no arguments that loads it. So it is for `certify_rollout`, `certify_planning` and the scores.

    Args:
        observations: A table with a row for each observation or prompt. Without a table, the trajectories come first.
        representations: An array, or a dictionary of them by site.
        actions: With trajectories: labels, or numbers; or a dictionary of labels by name, for a verb with arguments.
        states: With trajectories: the truth at each frame, or a dictionary or data frame of its variables by name.
            Without it, `closure` is UNTESTABLE.
        predictor: `predictor(h, action)` is judged in place of the fitted maps. It gets a batch `h` (n, width), and
            either one discrete action or (n, components) numbers. It gets tensors, under `no_grad`, if it is a torch
            module or the representations are tensors, and NumPy arrays otherwise. Put a module in `eval()` mode first.
        predictions: A predictor's stored outputs, shaped like the representations. They cannot be run in another
            order, so the order checks, `commutativity` and `inverse` are untestable, and the actions' effect is tested
            only in part.
        two_step_predictions: Likewise, each from two frames before.
        model: A language model, for prompts. Its settings, such as `sites`, go in `source`.
        tokenizer: That of a loaded model.
        untrained: For the claim `learned`: the same rows and sites from the network with random weights. For a
            language model, True or False; by default it is run with random weights where that is cheap.
        **options: See [EpisodeOptions][latentcert.runs.arguments.EpisodeOptions].
    """
    draft = closure_draft(
        options,
        observations,
        representations,
        actions=actions,
        states=states,
        predictor=predictor,
        predictions=predictions,
        two_step_predictions=two_step_predictions,
        model=model,
        tokenizer=tokenizer,
        untrained=untrained,
    )
    return _certify(draft, options)


def certify_rollout(
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    model: OwnFunction = None,
    predictor: OwnFunction = None,
    readout: OwnFunction = None,
    history: int | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    simulator: Any = None,
    encoder: OwnFunction = None,
    state: Callable[[Any], Any] | None = None,
    policy: Callable[[Any], Any] | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    **options: Unpack[EpisodeOptions],
) -> Certificate:
    """For how many steps does a world model move the state as the world does?

    The data is as for `certify_closure`, and latents may have several axes, such as patch tokens. With no `model` or
    `predictor`, linear dynamics are fitted. A `simulator` adds the claim `intervention`, and plays the log if there
    is none.

    Args:
        model: `model(context, actions)` gets `context` (n, history, ...) and `actions` (n, history − 1 + k, ...),
            those between the context's frames and then the k to come. It returns the next k latents, (n, k, ...).
            It gets tensors if it is a torch module or the representations are a tensor.
        predictor: In its place, a Markov `predictor(h, action)`, as for closure.
        readout: From single latents to states, as an array or by name, in place of the fitted reader.
        history: The frames that the model sees; by default 1.
        horizon: The steps that it predicts; by default 10.
        samples: For a model with noise of its own, the rollouts to average from each start; by default enough.
        simulator: A Gymnasium environment of the log's world, which is branched under actions that are drawn at random.
        encoder: With a simulator: from one episode's stacked observations to their representations.
        state: With a simulator: from an observation to the true state, as for `collect_forest`.
        policy: From an observation to an action, for the log and the way to each branch. By default, at random.
        episodes: How many episodes the simulator plays for the log; by default 200.
        steps: The most actions in each; by default 30, or the history and twice the horizon.
        **options: See [EpisodeOptions][latentcert.runs.arguments.EpisodeOptions].
    """
    draft = rollout_draft(
        options,
        observations,
        representations,
        actions=actions,
        states=states,
        model=model,
        predictor=predictor,
        readout=readout,
        history=history,
        horizon=horizon,
        samples=samples,
        simulator=simulator,
        encoder=encoder,
        state=state,
        policy=policy,
        episodes=episodes,
        steps=steps,
    )
    return _certify(draft, options)


def certify_planning(
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    rewards: Any = None,
    terminated: Any = None,
    model: OwnFunction = None,
    predictor: OwnFunction = None,
    goal: str | int | Sequence[str | int] | None = None,
    tolerance: float | None = None,
    cost: OwnFunction = None,
    reward_model: OwnFunction = None,
    planner: OwnFunction = None,
    history: int | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    problems: int | None = None,
    simulator: Any = None,
    encoder: OwnFunction = None,
    state: Callable[[Any], Any] | None = None,
    policy: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    **options: Unpack[EpisodeOptions],
) -> Certificate:
    """Does a planner do nearly as well with this model as with the world's own dynamics?

    Give a log with true states, as for `certify_rollout`, and the loop is closed in a stand-in that is fitted on it.
    Or give a `simulator` and an `encoder`, and no log. The task is a `goal` with a `tolerance`, or else the return.

    Args:
        rewards: For returns from a log: one for each action.
        terminated: For each episode of a log, whether the world itself ended it.
        model: As for `certify_rollout`, and so are `predictor`, `history` and `samples`. It is asked for up to
            `horizon` steps. With no model or planner, linear dynamics are fitted.
        goal: The variables of the state that must come near their goal, by name or by position.
        tolerance: How near, by Euclidean distance in their own units.
        cost: `cost(latents, goals)` gives a number for each of n pairs of frames, in place of their distance.
        reward_model: `reward_model(latents)` gives the reward of each of n frames. With a second parameter, it also
            gets the actions that led to them, and with a third the frames before. It may return a pair of the rewards
            and booleans that say where the episode ends.
        planner: `planner(context, actions, goals)` in place of our search. It gets the model's context, the actions
            between those frames, and the goals' frames or None. It returns the actions to come, (n, steps, ...).
        horizon: The steps of a plan; by default 10. An attempt may take twice as many.
        problems: The most problems to attempt; by default 200.
        simulator: A Gymnasium environment to plan in.
        encoder: With a simulator: from one episode's stacked observations to their representations. With a second
            parameter, it gets the actions between them too. With a log: from true states to representations.
        state: With a simulator: from an observation to the true state, as for `collect_forest`.
        policy: From an observation to an action, for the episodes that give starts and goals. By default, at random.
        steps: The most actions in each of those; by default 30, or the history and twice the horizon.
        **options: See [EpisodeOptions][latentcert.runs.arguments.EpisodeOptions].
    """
    draft = planning_draft(
        options,
        observations,
        representations,
        actions=actions,
        states=states,
        rewards=rewards,
        terminated=terminated,
        model=model,
        predictor=predictor,
        goal=goal,
        tolerance=tolerance,
        cost=cost,
        reward_model=reward_model,
        planner=planner,
        history=history,
        horizon=horizon,
        samples=samples,
        problems=problems,
        simulator=simulator,
        encoder=encoder,
        state=state,
        policy=policy,
        steps=steps,
    )
    return _certify(draft, options)


def certify_substitution(
    modalities: Mapping[str, Any],
    entities: Any = None,
    *,
    compiler: Any = None,
    encoder: Any = None,
    **options: Unpack[Options],
) -> Certificate:
    """Do two sensors, fitted apart, imply the same responses of an unseen entity?

    Args:
        modalities: By the sensor's name, a table (`entity`, `query`, optional `repeat`, features) or an array in that
            order. One that is only evidence may have no query: one embedding for each entity.
        entities: A table with `entity`, and any of `category`, `session`, `group` and `split`.
        compiler: A scikit-learn regressor or a torch module, or a dictionary of them by modality, in place of kernel
            ridge.
        encoder: A function or torch module from a batch of recordings, such as images, to features; or "spectrum",
            for waveforms; or a dictionary of them by modality. Its array is (entity, query, repeat, ...). A single one
            serves every array of five axes or more, or all modalities if there is none.
        **options: See [Options][latentcert.runs.arguments.Options].
    """
    compilers = (
        compiler if isinstance(compiler, Mapping) else {} if compiler is None else dict.fromkeys(modalities, compiler)
    )
    named = {"modalities": modalities, "compilers": compilers}
    if encoder is not None and isinstance(modalities, Mapping):
        raw = [name for name, each in modalities.items() if getattr(each, "ndim", 0) > 4] or modalities
        named["encoders"] = encoder if isinstance(encoder, Mapping) else dict.fromkeys(raw, encoder)
    return _certify(draft_of("substitution", "files", {"entities": entities}, named, options), options)


def certify_execution(
    trajectories: Any,
    modalities: Mapping[str, Any],
    entities: Any = None,
    *,
    executor: Any = None,
    encoder: Any = None,
    **options: Unpack[Options],
) -> Certificate:
    """Does fused evidence predict what happens when familiar actions come in a new order?

    Args:
        trajectories: A table with `entity`, `word`, `step`, `scored`, the action and what was observed.
        modalities: By the sensor's name, a table with `entity`, `step` and features; or an array with a recording for
            each entity, in the order of `entities`, or else as they first appear in `trajectories`.
        entities: A table with `entity`, and any of `category`, `group`, `session`, `split` and `attribute_*`.
        executor: `executor(observation, action, theta)` gives the next observation, in place of ours. With a fourth
            parameter, `state`, it returns the next observation and its next state.
        encoder: A function or torch module from a batch of recordings, such as images, to features; or a dictionary
            of them by modality. A single one serves every modality that is an array, or all if none is.
        **options: See [Options][latentcert.runs.arguments.Options]. `protocol` must list `fit_words`, `dev_words` and
            `test_words`.
    """
    inputs = {"trajectories": trajectories, "entities": entities, "executor": executor}
    named = {"modalities": modalities}
    if encoder is not None:
        named["encoders"] = encoders_by_modality(encoder, modalities)
    return _certify(draft_of("execution", "files", inputs, named, options), options)


def score_closure(observations: Any = None, representations: Any = None, **arguments: Any) -> Score:
    """Judge `dev` as `certify_closure` would judge the test rows, for a training loop. It takes the same arguments.

    It writes no run and scores no test row. The episodes that it used go in the record of looks, so a later certificate
    that holds one of them out, as after another `seed` or more data, is `outcome_aware`.
    """
    return _score(closure_draft, observations, representations, arguments)


def score_rollout(observations: Any = None, representations: Any = None, **arguments: Any) -> Score:
    """Judge `dev` as `certify_rollout` would judge the test rows, for a training loop. It takes the same arguments.

    It writes no run and scores no test row. The episodes that it used go in the record of looks, so a later certificate
    that holds one of them out, as after another `seed` or more data, is `outcome_aware`.
    """
    return _score(rollout_draft, observations, representations, arguments)


def score_planning(observations: Any = None, representations: Any = None, **arguments: Any) -> Score:
    """Judge `dev` as `certify_planning` would judge the test rows, for a training loop. It takes the same arguments.

    It writes no run and attempts no test problem. It leaves a record of looks as `score_rollout` does. The stand-in
    and the reference's attempts in it are cached, so later scores on the same log are quicker.
    """
    return _score(planning_draft, observations, representations, arguments, keeps_cache=True)


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    follows: PathLike | None = None,
    record: bool = True,
    workers: int = 1,
    device: str = "cpu",
    ray: str | None = None,
    progress: bool = True,
) -> Certificate:
    """Freeze, fit, unseal, score and decide a study. Called again with the same `out`, it resumes.

    Args:
        study: A TOML file, a preset's name, or the same content as a dictionary.
        out: The run folder. By default, one under `./runs` that is named after the study.
        set: Dotted keys to change, such as `{"gates.one_step_error": 0.4}`.
        follows: An earlier run that this one builds on; the standing is then `outcome_aware`.
        record: Whether to consult and extend the record of opened holdouts.
        workers: Processes on this machine. Like `device` and `ray`, it never changes the study's identity.
        device: Where torch computes, such as "cuda".
        ray: The address of a Ray cluster to work on.
        progress: Whether to show progress, on standard error.
    """
    scheduler = make_scheduler(workers, device, ray, progress)
    folder, followed = None if out is None else user_path(out), user_path(follows) if follows else None
    return run_draft(read_study(study, set or {}, CATALOGUE), folder, followed, record, scheduler)


def make_scheduler(workers: int = 1, device: str = "cpu", ray: str | None = None, progress: bool = True) -> Scheduler:
    """Check the options that say where work is done, and return the scheduler that does it there."""
    if workers < 1:
        raise InputError(f"workers is {workers}. Give 1 or more.")
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", device):
        raise InputError(f'The device is "{device}". Give one such as cpu, cuda, cuda:1 or mps.')
    if ray:
        connect(ray)  # A wrong address is better heard of now than after the data is loaded.
    return Scheduler(workers, device, ray, progress)


def run_draft(
    draft: Draft,
    out: Path | None,
    follows: Path | None,
    record: bool,
    scheduler: Scheduler,
    required: Sequence[str] = (),
) -> Certificate:
    """Plan and run a study. `required` names claims that it must have, so that a misspelt one costs no look."""
    from latentcert.report.files import report_files  # Only a run pays for importing matplotlib.

    plan = plan_study(draft, scheduler)
    claims = [rule.name for rule in plan.method.rules]
    for name in required:
        if name not in claims:
            hint = suggestion(name, claims)
            raise InputError(f'--require names "{name}", no claim of {plan.study.certificate}. {hint}')
    out = out or default_folder(plan, follows, record, scheduler)
    try:
        with leased(scheduler.cache):
            return load(run_plan(plan, out, scheduler, report_files, follows, record))
    finally:
        unload()


def _scheduler_of(options: Options, progress: bool) -> Scheduler:
    """The scheduler that a call's keywords ask for. `progress` is the default of that keyword."""
    where = options.get("workers", 1), options.get("device", "cpu"), options.get("ray")
    return make_scheduler(*where, options.get("progress", progress))


def _certify(draft: Draft, options: Options) -> Certificate:
    """Run the study of a `certify_*` call, in its `out` or else in a new folder of the cache."""
    unnamed = cache_folder() / UNNAMED_RUNS / f"{draft.document['certificate']}-{secrets.token_hex(4)}"
    out, follows = user_path(options.get("out") or unnamed), options.get("follows")
    scheduler = _scheduler_of(options, progress=True)
    return run_draft(draft, out, user_path(follows) if follows else None, options.get("record", True), scheduler)


def _score(
    draft_of: Callable[..., Draft],
    observations: Any,
    representations: Any,
    arguments: dict[str, Any],
    keeps_cache: bool = False,
) -> Score:
    """Fit a study on `train` and judge it on `dev`, in memory. Work outlasts the call only with `keeps_cache`."""
    for name in ("out", "follows"):
        if arguments.get(name) is not None:
            raise InputError(f'A score writes nothing of a run, so it takes no "{name}". Leave it out, or certify.')
    inputs = {name: arguments.pop(name) for name in inspect.unwrap(draft_of).__kwdefaults__ if name in arguments}
    options = cast(EpisodeOptions, arguments | {"unseal": "always"})
    with TemporaryDirectory() as cache:
        scheduler = _scheduler_of(options, progress=False)
        scheduler = scheduler if keeps_cache else replace(scheduler, cache=Path(cache))
        draft = draft_of(options, observations, representations, **inputs)
        return score_draft(draft, scheduler, options.get("record", True))
