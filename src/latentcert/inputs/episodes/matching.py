"""Putting a simulator's branches in the terms of a log: its columns, its labels and its sites."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.errors import InputError, listed
from latentcert.inputs.calling import Layout
from latentcert.inputs.episodes.branching import Branches
from latentcert.inputs.episodes.framing import Framing
from latentcert.inputs.episodes.values import as_columns, plain_label
from latentcert.inputs.episodes.variables import Variables
from latentcert.inputs.observations import Observations

BRANCHES = "branches"
"""The name of a part's table of branches, and the prefix of their arrays."""


def branch_bundle(branches: Branches, log: Observations, layouts: Mapping[str, Layout]) -> Bundle:
    """The table and arrays that a part holds of its branches. Refuses a simulator that does not match the log."""
    has_parent = branches.parent >= 0
    led_by = pl.Series(np.cumsum(has_parent) - 1).set(pl.Series(~has_parent), None)
    actions = {name: column.gather(led_by) for name, column in _actions(branches.actions, log).items()}
    table = pl.DataFrame({"parent": branches.parent, **actions, **_states(branches, log)})
    sites = {f"{BRANCHES}/site/{site}": _site(branches.latents, site, layouts) for site in layouts}
    return Bundle({f"{BRANCHES}/rows": branches.rows, **sites}, {BRANCHES: table})


def _actions(drawn: Array, log: Observations) -> dict[str, pl.Series]:
    """The drawn actions as the log's columns."""
    own = list(as_columns("action", drawn).values())
    if "action" in log.rows.columns:
        logged = log.rows["action"].drop_nulls().unique().sort()
        labels = _like(own[0], logged, "action") if drawn.ndim == 1 else None
        if labels is None or not labels.is_in(logged.implode()).any():
            theirs = "numbers" if labels is None else listed(labels.unique().sort().to_list())
            raise InputError(
                f"The log's actions are the labels {listed(logged.to_list())}, and the simulator's are {theirs}. "
                "Log the actions that the simulator takes."
            )
        return {"action": labels}
    names = sorted(name for name in log.rows.columns if name.startswith("action_"))
    names = [names[place] for place in log.order("action_")] or names
    if len(own) != len(names):
        raise InputError(
            f"The log's actions have {len(names)} components, and the simulator's have {len(own)}. "
            "Log the actions that the simulator takes."
        )
    return {name: _like(column, log.rows[name], "action") for name, column in zip(names, own, strict=True)}


def _states(branches: Branches, log: Observations) -> dict[str, pl.Series]:
    """The simulator's states as the log's columns: by name where both have names, and else in the user's order."""
    columns = log.variables
    names = [log.names.get(column, column) for column in columns]
    advice = f"Give state=, a function from an observation to the log's variables: {listed(names, len(names))}."
    if branches.states is None:
        raise InputError(f"The simulator's observations are no state. {advice}")
    found = Variables.of(
        branches.states, "the simulator's states", Framing.of_lengths(np.array([len(branches.parent)]), True)
    )
    own = list(found.columns.values())
    if found.names and not all(name.partition("_")[2].isdigit() and name.startswith("state_") for name in names):
        by_name = {n.removeprefix("state_"): each for n, each in zip(found.names.values(), own, strict=True)}
        if lacking := [name for name in names if name.removeprefix("state_") not in by_name and name != "state"]:
            raise InputError(f"The simulator's state lacks {listed(lacking)}. {advice}")
        own = own if names == ["state"] else [by_name[name.removeprefix("state_")] for name in names]
    if len(own) != len(columns):
        raise InputError(f"The simulator's state has {len(own)} variables, and the log's has {len(columns)}. {advice}")
    return {c: _like(each, log.rows[c], f'"{name}"') for c, name, each in zip(columns, names, own, strict=True)}


def _like(values: pl.Series, logged: pl.Series, what: str) -> pl.Series:
    """A simulator's values as numbers if the log's are, and else as labels that are spelt as the log spells them."""
    if logged.dtype != pl.String:
        if (numbers := values.cast(pl.Float64, strict=False)).has_nulls():
            raise InputError(f"The simulator's {what} is text, and the log's is a number. Give both in one form.")
        return numbers
    spelt = {plain_label(name): name for name in logged.drop_nulls().unique().sort()}
    text = values.cast(pl.String)
    return text.replace({name: spelt.get(plain_label(name), plain_label(name)) for name in text.unique()})


def _site(latents: Mapping[str, Array], site: str, layouts: Mapping[str, Layout]) -> Array:
    """The branches' flat frames at one of the log's sites."""
    values = next(iter(latents.values())) if len(latents) == len(layouts) == 1 else latents.get(site)
    if values is None:
        raise InputError(f"The encoder must return the log's sites: {listed(list(layouts))}.")
    if values.shape[1:] != layouts[site].shape:
        raise InputError(
            f"The encoder's frames have shape {values.shape[1:]}, and the log's have {layouts[site].shape}. "
            "Give the encoder that made the log's representations."
        )
    if not np.isfinite(values).all():
        raise InputError("The encoder returned a value that is not finite for an observation of the simulator.")
    return values.reshape(len(values), -1).astype(layouts[site].dtype, copy=False)
