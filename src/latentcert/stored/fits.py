"""Builds maps, probes, subspaces, latents and charts from a finished run's bundles.

A `site` of None means the primary site, and a `cell` of None the first primary cell.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.errors import InputError, suggestion
from latentcert.stored import upgrade
from latentcert.stored.charts import PortableChart, ReadoutChart
from latentcert.stored.maps import Latents, Map, StateProbe
from latentcert.stored.predictions import state_columns
from latentcert.stored.run import StoredRun

_FURTHER_SCORES = {"angle": 2, "quaternion": 16, "half_angle": 4}
"""How many scores a probe has for such a quantity, after those of the state's variables."""


def read_maps(run: StoredRun, site: str | None, cell: int | None) -> dict[str, Map]:
    """Return a closure run's fitted maps, by action."""
    fitted, site = _closure_fit(run, "maps", site, cell)
    fit, maps = fitted.facts["sites"][site], {}
    subspace = _fetch(fitted, fit.get("subspace"))
    for stored in fit["maps"]:
        # A combination of arguments that has no map of its own takes the one that the shared parts predict.
        if stored["kind"] == "action" or (stored["kind"] == "held_out" and stored["word"][0] not in maps):
            (action,) = stored["word"]
            step = _fetch(fitted, stored["displacement"]) | _fetch(fitted, stored["design"]) | subspace
            maps[action] = Map((action,), fitted.facts["model"], site, (step,))
    return maps


def read_probe(run: StoredRun, site: str | None, cell: int | None) -> StateProbe:
    """Return the probe by which a closure run judged `state_available`."""
    fitted, site = _closure_fit(run, "a probe to take away", site, cell)
    fit = fitted.facts["sites"][site]
    if not fit["probes"]:
        raise InputError("The run had no states, so it has no probe. Give them, and run it into a new folder.")
    arrays, state = _fetch(fitted, fit["probes"]["true"]) | _fetch(fitted, fit.get("subspace")), fit.get("state")
    if state is None:
        names = state_columns(run.bundle("loaded", cell, "train").tables["observations"])
        arrays, state = upgrade.pooled_probe(arrays, names, fitted.facts["labels"])
    state, first = list(state), 0
    for quantity in fit.get("quantities", []):
        if quantity["turned"]:
            how = {key: quantity[key] for key in ("kind", "period", "low")} | {"first": first}
            state[quantity["variables"][0]] = state[quantity["variables"][0]] | {"turned": how}
        first += _FURTHER_SCORES.get(quantity["kind"], 0)
    return StateProbe(tuple(variable["name"] for variable in state), fitted.facts["model"], site, arrays, state)


def read_subspace(run: StoredRun, site: str | None, cell: int | None, basis: bool = False) -> Floats:
    """Return the directions (width, k) of the subspace that a closure run tested, or its orthonormal `basis`."""
    fitted, site = _closure_fit(run, "a subspace", site, cell)
    subspace = _fetch(fitted, fitted.facts["sites"][site].get("subspace"))
    if not subspace:
        raise InputError('The run tested the whole representation. Set protocol.subspace = "closed" to find one.')
    return subspace["writer" if basis else "reader"]


def read_latents(run: StoredRun, part: str, site: str | None, cell: int | None) -> Latents:
    """Return a closure, rollout or planning run's representations of one opened part."""
    if run.certificate not in ("closure", "rollout", "planning"):
        raise InputError(f"Only closure and rollout runs have latents; this is a {run.certificate} run.")
    fitted, loaded = run.bundle("fitted", cell).facts, run.bundle("loaded", cell, part)
    site = _chosen_site(site, loaded.facts["sites"], fitted["primary" if run.certificate == "closure" else "site"])
    return Latents(loaded.arrays[f"site/{site}"], model=loaded.facts["model"], site=site)


def read_chart(run: StoredRun, cell: int | None) -> PortableChart | ReadoutChart:
    """Return a substitution or execution run's chart. With folds, it is the chart of all entities."""
    if run.certificate == "closure":
        raise InputError("A closure run has no chart. Its fitted maps are in maps().")
    if run.certificate in ("rollout", "planning"):
        raise InputError(f"A {run.certificate} run has no chart. Only substitution and execution runs do.")
    if run.certificate == "execution":
        fitted = run.bundle("fitted", cell)
        return ReadoutChart(tuple(fitted.facts["fit_words"]), _starting_with(fitted, "readout/", "chart/"))
    train, protocol = run.bundle("loaded", cell, "train"), run.protocol(cell)
    arrays = _starting_with(run.bundle("fitted", cell), "standardiser/", "basis/", "chart/")
    if not arrays:
        arrays = upgrade.chart_of_all_entities(
            train.arrays["responses"], protocol["basis_rank"], protocol["chart_rank"]
        )
    return PortableChart(tuple(train.facts["queries"]), arrays)


def _closure_fit(run: StoredRun, wanted: str, site: str | None, cell: int | None) -> tuple[Bundle, str]:
    """Return a closure run's fitted bundle and the site to read. `wanted` says in a refusal what was asked for."""
    if run.certificate != "closure":
        raise InputError(f"Only a closure run has {wanted}; this is a {run.certificate} run.")
    fitted = run.bundle("fitted", cell)
    site = _chosen_site(site, list(fitted.facts["sites"]), fitted.facts["primary"])
    subspace = fitted.facts["sites"][site].get("subspace")
    if subspace and not fitted.arrays[subspace["reader"]].size:
        raise InputError(f'No part of the site "{site}" is closed, so nothing was fitted there.')
    return fitted, site


def _chosen_site(site: str | None, sites: Sequence[str], primary: str) -> str:
    """Return the site that the user named, or else the primary one. An unknown site is an `InputError`."""
    if site is not None and site not in sites:
        raise InputError(f'The run has no site "{site}". {suggestion(site, sites)}')
    return site or primary


def _fetch(fitted: Bundle, names: Mapping[str, str | None] | None) -> dict[str, Array]:
    """Copy out of a bundle the arrays that one of its facts refers to by name, skipping those that are null."""
    return {key: np.array(fitted.arrays[name]) for key, name in (names or {}).items() if name is not None}


def _starting_with(fitted: Bundle, *prefixes: str) -> dict[str, Array]:
    """Copy out of a bundle the arrays whose names start with one of the prefixes."""
    return {name: np.array(array) for name, array in fitted.arrays.items() if name.startswith(prefixes)}
