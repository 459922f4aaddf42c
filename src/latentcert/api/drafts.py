"""From arrays, tables and models in memory to a study, which then takes the same pipeline as a study file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict

from latentcert.api.running import PathLike
from latentcert.runs.studies import Draft, read_study
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError, suggestion
from latentcert.schema.study import Study, Unseal
from latentcert.sources.base import IN_MEMORY
from latentcert.sources.files.episodes import Episodes, is_episodes
from latentcert.sources.files.predictor import with_tensors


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


def closure_draft(
    options: Options,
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
) -> Draft:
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
    return draft_of("closure", "files" if model is None else "prompts", inputs, {}, options)


def draft_of(
    certificate: str, kind: str, inputs: Mapping[str, Any], named: Mapping[str, Mapping[str, Any]], options: Options
) -> Draft:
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
    return replace(draft, name=f"certify_{certificate}", attachments=attachments)
