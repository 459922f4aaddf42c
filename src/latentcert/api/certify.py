"""Certificates for arrays, tables and models in memory."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from latentcert.api.certificate import Certificate
from latentcert.api.drafts import EpisodeOptions, Options, closure_draft, draft_of, rollout_draft
from latentcert.api.running import make_scheduler, run_draft
from latentcert.runs.studies import Draft
from latentcert.work.eviction import UNNAMED_RUNS
from latentcert.work.folders import cache_folder, user_path


def certify_closure(
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    predictor: Callable[[Any, Any], Any] | None = None,
    predictions: Any = None,
    two_step_predictions: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    **options: Unpack[EpisodeOptions],
) -> Certificate:
    """Are actions reusable maps on a representation?

    Give a table of `observations` and their `representations` (rows, width), or a dictionary of them by site. Or
    give trajectories: `representations` (episode, step, width), `actions` (episode, step − 1) and optionally `states`
    (episode, step); a last axis of components, or a float dtype, makes either numeric. Or give a table of prompts
    and a `model`: a hub name, a folder, or a loaded Hugging Face model with its `tokenizer`.

    Trajectories may also be lists of episodes, padded with their `lengths`, or flat with each row's `episode`.

    Args:
        observations: A table with a row for each observation or prompt. Without a table, the trajectories come first.
        representations: An array, or a dictionary of them by site.
        actions: With trajectories: labels, or numbers.
        states: With trajectories: the truth at each frame. Without it, `closure` is UNTESTABLE.
        predictor: `predictor(h, action)` is judged in place of the fitted maps. It gets a batch `h` (n, width), and
            either one discrete action or (n, components) numbers. It gets tensors, under `no_grad`, if it is a torch
            module or the representations are tensors (but for a dictionary or an even list of them), and NumPy arrays
            otherwise. Put a module in `eval()` mode first.
        predictions: A predictor's stored outputs, shaped like the representations. They cannot be run in another
            order, so the order checks, `commutativity` and `inverse` are untestable, and the actions' effect is tested
            only in part.
        two_step_predictions: Likewise, each from two frames before.
        model: A language model, for prompts. Its settings, such as `sites`, go in `source`.
        tokenizer: That of a loaded model.
        **options: See [EpisodeOptions][latentcert.api.drafts.EpisodeOptions].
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
    )
    return _certify(draft, options)


def certify_rollout(
    observations: Any = None,
    representations: Any = None,
    *,
    actions: Any = None,
    states: Any = None,
    model: Callable[[Any, Any], Any] | None = None,
    predictor: Callable[[Any, Any], Any] | None = None,
    readout: Callable[[Any], Any] | None = None,
    history: int | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    **options: Unpack[EpisodeOptions],
) -> Certificate:
    """For how many steps does a world model move the state as the world does, because of the actions?

    The data is as for `certify_closure`, and latents may have several axes, such as patch tokens. With no `model` or
    `predictor`, linear dynamics are fitted.

    Args:
        model: `model(context, actions)` gets `context` (n, history, ...) and `actions` (n, history − 1 + k, ...),
            those between the context's frames and then the k to come. It returns the next k latents, (n, k, ...).
            It gets tensors if it is a torch module or the representations are a tensor.
        predictor: In its place, a Markov `predictor(h, action)`, as for closure.
        readout: From single latents to states, in place of the linear probe.
        history: The frames that the model sees; by default 1.
        horizon: The steps that it predicts; by default 10.
        samples: For a model with noise of its own, the rollouts to average from each start; by default 1.
        **options: See [EpisodeOptions][latentcert.api.drafts.EpisodeOptions].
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
    )
    return _certify(draft, options)


def certify_substitution(
    modalities: Mapping[str, Any], entities: Any = None, *, compiler: Any = None, **options: Unpack[Options]
) -> Certificate:
    """Do two sensors, fitted apart, imply the same responses of an unseen entity?

    Args:
        modalities: By the sensor's name, a table (`entity`, `query`, optional `repeat`, features) or an array in that
            order. One that is only evidence may have no query: one embedding for each entity.
        entities: A table with `entity`, and any of `category`, `group` and `split`.
        compiler: A scikit-learn regressor or a torch module, or a dictionary of them by modality, in place of kernel
            ridge.
        **options: See [Options][latentcert.api.drafts.Options].
    """
    compilers = (
        compiler if isinstance(compiler, Mapping) else {} if compiler is None else dict.fromkeys(modalities, compiler)
    )
    named = {"modalities": modalities, "compilers": compilers}
    return _certify(draft_of("substitution", "files", {"entities": entities}, named, options), options)


def certify_execution(
    trajectories: Any,
    modalities: Mapping[str, Any],
    entities: Any = None,
    *,
    executor: Any = None,
    **options: Unpack[Options],
) -> Certificate:
    """Does fused evidence predict what happens when familiar actions come in a new order?

    Args:
        trajectories: A table with `entity`, `word`, `step`, `scored`, the action and what was observed.
        modalities: By the sensor's name, a table with `entity`, `step` and features.
        entities: A table with `entity`, and any of `category`, `group`, `split` and `attribute_*`.
        executor: `executor(observation, action, theta)` gives the next observation, in place of the trained network.
        **options: See [Options][latentcert.api.drafts.Options]. `protocol` must list `fit_words`, `dev_words` and
            `test_words`.
    """
    inputs = {"trajectories": trajectories, "entities": entities, "executor": executor}
    return _certify(draft_of("execution", "files", inputs, {"modalities": modalities}, options), options)


def _certify(draft: Draft, options: Options) -> Certificate:
    scheduler = make_scheduler(
        options.get("workers", 1), options.get("device", "cpu"), options.get("ray"), options.get("progress", True)
    )
    out = (
        options.get("out") or cache_folder() / UNNAMED_RUNS / f"{draft.document['certificate']}-{secrets.token_hex(4)}"
    )
    follows = user_path(followed) if (followed := options.get("follows")) else None
    return run_draft(draft, user_path(out), follows, options.get("record", True), scheduler)
