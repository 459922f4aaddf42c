"""Giving a study's inputs short names, so that no path of the user's machine reaches a run folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from latentcert.checks.arrays import Json
from latentcert.inputs.source import IN_MEMORY
from latentcert.method import Method
from latentcert.runs.studies import Draft
from latentcert.workers.machine import user_path


def with_short_names(draft: Draft, method: Method[Any, Any]) -> Draft:
    """The draft with each input that it gives by a whole path renamed to the shortest ending that tells it apart.

    Its `places` then have the whole path of every input that exists.
    """
    settings = draft.catalogue.source(draft.document["certificate"], draft.document["source"].get("kind")).settings_type
    keys = [f"source.{name}" for name in (*settings.paths, *settings.hub_names)]
    keys += [f"protocol.{name}" for name in method.protocol_type.arrays]
    words = {word for each in method.protocol_type.arrays.values() for word in each}

    def renamed(value: Json, rename: Callable[[str], Json], dotted: str = "") -> Json:
        """A study's value with `rename` applied to each input path in it. `dotted` is the value's key."""
        if isinstance(value, dict) and dotted == "models.":
            return {model: renamed(own, rename, "source.") for model, own in value.items()}
        if isinstance(value, dict):
            return {key: renamed(inner, rename, f"{dotted}{key}.") for key, inner in value.items()}
        if isinstance(value, list):
            return [renamed(inner, rename, dotted) for inner in value]
        is_input = dotted.removeprefix("sweep.").removeprefix("primary.").startswith(tuple(f"{key}." for key in keys))
        is_path = is_input and isinstance(value, str) and value not in words and not value.startswith(IN_MEMORY)
        return rename(value) if is_path else value

    written: list[str] = []
    renamed(draft.document, written.append)
    found = {name: place for name in written if (place := draft.locate(name))}
    short = {name: _short_name(name, list(found)) for name in found}
    document = renamed(draft.document, lambda name: short.get(name, name))
    return replace(draft, document=document, places={short[name]: place for name, place in found.items()})


def _short_name(name: str, others: list[str]) -> str:
    """A path that stays inside the study's folder as it is, and any other as its shortest ending that is unique.

    The ending never names a folder that holds all the inputs of that file name.
    """
    path = user_path(name)
    if not path.is_absolute() and ".." not in path.parts:
        return name
    rivals = [user_path(other).parts for other in others if other != name]
    namesakes = [rival for rival in rivals if rival[-1:] == path.parts[-1:]]
    shared = sum(all(rival[:n] == path.parts[:n] for rival in namesakes) for n in range(1, len(path.parts)))
    own = path.parts[max(1, shared) :]
    unique = (own[-n:] for n in range(1, len(own)) if all(rival[-n:] != own[-n:] for rival in namesakes))
    return PurePath(*next(unique, own)).as_posix()
