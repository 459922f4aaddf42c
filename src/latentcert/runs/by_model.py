"""Splitting a call whose arguments are dictionaries by model into one draft for each model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec

from latentcert.errors import InputError, listed
from latentcert.inputs.caches import cache_library
from latentcert.inputs.episodes.playing import SharedEnvironment
from latentcert.inputs.in_memory import as_mapping
from latentcert.inputs.loading import SHARED, OnDemand, is_loader, load, new_token, refuse_late_binding
from latentcert.runs.studies import Draft, read_study

A = ParamSpec("A")

_CODE = ("model", "predictor", "readout", "encoder", "cost", "reward_model", "planner", "tokenizer")
"""The arguments for which a dictionary can only be by model."""
_ARRAYS = ("representations", "predictions", "two_step_predictions", "untrained")
"""The arguments for which it may also be by site."""


def by_model(certificate: str) -> Callable[[Callable[A, Draft]], Callable[A, Draft]]:
    """Let a function that drafts one model's study of this certificate draft that of several."""

    def decorate(draft: Callable[A, Draft]) -> Callable[A, Draft]:
        """Wrap the function."""

        @wraps(draft)
        def of_any_number(*positional: A.args, **keywords: A.kwargs) -> Draft:
            """The one model's draft, or a draft that can make each model's when its turn comes."""
            given = dict(inspect.signature(draft).bind(*positional, **keywords).arguments)
            if given.get("representations") is None and given.get("actions") is not None:
                given["observations"], given["representations"] = None, given.get("observations")
            given["options"] = options = dict(given["options"])
            entries = _entries(given, options.pop("models", False))
            if not entries:
                return draft(**given)  # type: ignore[call-arg]
            if isinstance(given.get("history"), Mapping):
                raise InputError(
                    "The models share their starts, and so one history. Give the longest, and let a model that needs "
                    "fewer frames take the last ones."
                )
            common = {key: value for key, value in given.items() if key not in next(iter(entries.values()))}
            has_own_latents = not {*_ARRAYS, "encoder"}.isdisjoint(given.keys() - common.keys())
            shared: dict[str, Any] | None = None if has_own_latents else {}
            if given.get("simulator") is not None:
                common["simulator"] = SharedEnvironment(given["simulator"], new_token(), shared)
            models = {name: partial(_one_draft, draft, common, own, shared) for name, own in entries.items()}
            return replace(read_study({"certificate": certificate}, {}), name=f"certify_{certificate}", models=models)

        return of_any_number

    return decorate


def _entries(given: Mapping[str, Any], keys_are_models: bool) -> dict[str, dict[str, Any]]:
    """For each model by name, the arguments that are its own. There are none if the call is about one model."""
    tables: dict[str, Mapping[Any, Any]] = {key: dict(given[key].items()) for key in _CODE if _is_table(given.get(key))}
    arrays = {key: table for key in _ARRAYS if (table := as_mapping(given.get(key))) is not None}
    arrays = {key: table for key, table in arrays.items() if not cache_library(given[key])}  # A cache is by site.
    names = {str(name) for table in tables.values() for name in table}
    for key, table in arrays.items():
        are_whole = any(callable(table[name]) or as_mapping(table[name]) is not None for name in table)
        if are_whole or (keys_are_models and not names) or not names.isdisjoint(map(str, table)):
            tables[key], names = table, names | set(map(str, table))
    if keys_are_models and not tables:
        raise InputError('With models=True, give the representations by model, such as {"e10": z10, "e20": z20}.')
    named = {key: {str(name): table[name] for name in table} for key, table in tables.items()}
    for key, table in named.items():
        if not table or len(table) < len(tables[key]) or not all(name.strip() for name in table):
            raise InputError(f"{key} must name one or more models, each with a different name that is not blank.")
        if lacking := sorted(names - table.keys()):
            raise InputError(f"{key} has no entry for {listed(lacking)}. Name the same models in every dictionary.")
        refuse_late_binding(key, table)
    order = named.get("representations") or next(iter(named.values()), {})
    return {name: {key: table[name] for key, table in named.items()} for name in order}


def _is_table(value: Any) -> bool:
    """Whether an argument that takes code was given a dictionary of it. A `ModuleDict` is one."""
    return isinstance(value, Mapping) or type(value).__name__ == "ModuleDict"


def _one_draft(
    draft: Callable[..., Draft], common: Mapping[str, Any], own: Mapping[str, Any], shared: dict[str, Any] | None
) -> Draft:
    """One model's draft. Its arrays are loaded now, and its code whenever it is called."""
    token, arguments = new_token(), dict(common)
    for key, entry in own.items():
        if key in _ARRAYS and callable(entry):
            entry = load(entry)
        elif is_loader(entry):
            entry = OnDemand(entry, key, token)
        arguments[key] = entry
    made = draft(**arguments)
    return replace(made, attachments={**made.attachments, SHARED: shared})
