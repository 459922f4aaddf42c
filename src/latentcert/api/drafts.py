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
from latentcert.sources.files.calling import with_tensors
from latentcert.sources.files.episodes import Episodes, is_episodes, table_actions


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
    observations, representations, episodes = _trajectories(observations, representations, actions, states)
    if predictor is not None:
        predictor = with_tensors(predictor, representations)
    if episodes is not None:
        predictions, two_step_predictions = episodes.rows(predictions, 1), episodes.rows(two_step_predictions, 2)
        predictor = predictor and episodes.in_own_terms(predictor)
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


def rollout_draft(
    options: Options,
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
) -> Draft:
    observations, representations, episodes = _trajectories(observations, representations, actions, states)
    if observations is None or representations is None:
        raise InputError("Give trajectories with their actions, or a table of observations and its representations.")
    own = {}
    for name, function in (("model", model), ("predictor", predictor), ("readout", readout)):
        if function is not None and not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}. Give a function, or a torch module.")
        own[name] = None if function is None else with_tensors(function, representations)
    if (own_model := own["model"]) is not None:
        own_actions = episodes.own_actions if episodes else table_actions
        own["model"] = lambda context, taken: own_model(context, own_actions(taken))
    if own["predictor"] is not None and episodes:
        own["predictor"] = episodes.in_own_terms(own["predictor"])
    protocol = dict(options.get("protocol", {}))
    for name, value in (("history", history), ("horizon", horizon), ("samples", samples)):
        if value is not None and protocol.setdefault(name, value) != value:
            raise InputError(f"{name} is {value}, and protocol gives it as {protocol[name]}. Give it once.")
    inputs = {"observations": observations, "representations": representations, **own}
    return draft_of("rollout", "files", inputs, {}, options | {"protocol": protocol})


def _trajectories(
    observations: Any, representations: Any, actions: Any, states: Any
) -> tuple[Any, Any, Episodes | None]:
    """A table and its representations, from either form of input."""
    if representations is None and is_episodes(observations):
        observations, representations = None, observations
    if observations is None and representations is not None:
        episodes = Episodes.of(representations, actions, states)
        return episodes.table, episodes.representations, episodes
    if actions is not None or states is not None:
        raise InputError(
            "actions and states go with (episode, step, width) trajectories. Put them in the table instead."
        )
    return observations, representations, None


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
