"""Certificates for arrays, tables and models in memory. They take the same pipeline as a study file."""

import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from latentcert.api.certificate import Certificate
from latentcert.api.running import PathLike, make_scheduler, run_draft
from latentcert.runs.studies import read_study
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError, suggestion
from latentcert.schema.study import Study, Unseal
from latentcert.sources.base import IN_MEMORY
from latentcert.sources.files.episodes import Episodes, is_episodes
from latentcert.sources.files.predictor import with_tensors
from latentcert.work.folders import cache_folder, user_path


class Options(TypedDict, total=False):
    """What every `certify_*` function takes. The first seven are as in a study file, and the rest as in `run`."""

    method_version: int
    title: str
    seed: int
    unseal: Unseal
    source: Mapping[str, Any]
    protocol: Mapping[str, Any]
    gates: Mapping[str, Any]
    out: PathLike
    follows: PathLike
    record: bool
    workers: int
    device: str
    progress: bool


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
    **options: Unpack[Options],
) -> Certificate:
    """Are actions reusable maps on a representation?

    Give a table of `observations` and their `representations` (rows, width), or a dictionary of them by site. Or
    give trajectories: `representations` (episode, step, width), `actions` (episode, step − 1) and optionally `states`
    (episode, step); a last axis of components, or a float dtype, makes either numeric. Or give a table of prompts
    and a `model`: a hub name, a folder, or a loaded Hugging Face model with its `tokenizer`.

    `predictor(h, action)`, or its stored `predictions`, is judged in place of the fitted maps.
    """
    if representations is None and is_episodes(observations):
        observations, representations = None, observations
    if predictor is not None:
        predictor = with_tensors(predictor, representations)
    if observations is None and representations is not None:
        episodes = Episodes.of(representations, actions, states)
        observations, representations = episodes.table, episodes.representations
        predictions, two_step_predictions = episodes.rows(predictions, 1), episodes.rows(two_step_predictions, 2)
        predictor = predictor and episodes.in_own_terms(predictor)
    elif actions is not None or states is not None:
        raise InputError(
            "actions and states go with (episode, step, width) trajectories. Put them in the table instead."
        )
    if observations is None or (representations is None) == (model is None):
        raise InputError("Give observations with either representations or a model, or give trajectories and actions.")
    if model is not None and not isinstance(model, str | os.PathLike):
        if tokenizer is None:
            raise InputError("A loaded model needs its tokenizer. Pass tokenizer=...")
        model = (model, tokenizer)
    inputs = {
        "observations": observations,
        "representations": representations,
        "model": model,
        "predictor": predictor,
        "predictions": predictions,
        "two_step_predictions": two_step_predictions,
    }
    return _certify("closure", "files" if model is None else "prompts", inputs, {}, options)


def certify_substitution(
    modalities: Mapping[str, Any], entities: Any = None, *, compiler: Any = None, **options: Unpack[Options]
) -> Certificate:
    """Do two sensors, fitted apart, imply the same responses of an unseen entity?

    Each modality is a table (`entity`, `query`, optional `repeat`, features) or an array in that order.
    `compiler` is a scikit-learn regressor, or a dictionary of them by modality, in place of kernel ridge.
    """
    compilers = (
        compiler if isinstance(compiler, Mapping) else {} if compiler is None else dict.fromkeys(modalities, compiler)
    )
    return _certify(
        "substitution", "files", {"entities": entities}, {"modalities": modalities, "compilers": compilers}, options
    )


def certify_execution(
    trajectories: Any,
    modalities: Mapping[str, Any],
    entities: Any = None,
    *,
    executor: Any = None,
    **options: Unpack[Options],
) -> Certificate:
    """Does fused evidence predict what happens when familiar actions come in a new order?

    `protocol` must list `fit_words`, `dev_words` and `test_words`. `executor` is judged in place of the trained one.
    """
    inputs = {"trajectories": trajectories, "entities": entities, "executor": executor}
    return _certify("execution", "files", inputs, {"modalities": modalities}, options)


def _certify(
    certificate: str, kind: str, inputs: Mapping[str, Any], named: Mapping[str, Mapping[str, Any]], options: Options
) -> Certificate:
    for name in options.keys() - Options.__annotations__.keys():
        raise InputError(
            f'certify_{certificate} has no argument "{name}". Settings go in source=, protocol= or gates=. '
            + suggestion(name, Options.__annotations__)
        )
    if not isinstance(options.get("source", {}), Mapping):
        raise InputError('source must be a dictionary of settings, such as {"missing": "drop"}.')
    attachments: dict[str, Any] = {}

    def setting(name: str, value: Any) -> str:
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
    draft = read_study(study | {"certificate": certificate, "source": {**options.get("source", {}), **source}}, {})
    draft = replace(draft, name=f"certify_{certificate}", attachments=attachments)
    scheduler = make_scheduler(
        options.get("workers", 1), options.get("device", "cpu"), progress=options.get("progress", True)
    )
    out = options.get("out") or cache_folder() / "runs" / f"{certificate}-{secrets.token_hex(4)}"
    follows = user_path(followed) if (followed := options.get("follows")) else None
    return run_draft(draft, user_path(out), follows, options.get("record", True), scheduler)
