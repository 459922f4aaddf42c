"""Turns what earlier releases stored or pickled into today's forms. No other reader knows an old form."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json, prefixed
from latentcert.stored.files import read_json
from latentcert.stored.folder import PROVENANCE, verify_files

Fields = dict[str, Any]

# Release 0.2.0's tolerances for the principal axes of a chart, as shares of an eigenvalue or of a loading.
_ZERO, _TIE = 1e-14, 1e-9


def certificate_fields(run: Path, stored: Fields) -> Fields:
    """Return the content of a run's `certificate.json`, with the release and method version that format 1 left out."""
    if stored.get("format") != 1:
        return stored
    verify_files(run, PROVENANCE)
    return {"method_version": 1, "release": read_json(run / PROVENANCE)["latentcert"]} | stored


def pooled_probe(
    probe: Mapping[str, Array], variables: Sequence[str], labels: Sequence[str]
) -> tuple[dict[str, Array], list[Json]]:
    """Convert a probe fitted by the rules of 0.1.0, which stored no `state`, into today's arrays and `state`.

    It read numbers in their own units, or one label, with scores only for those of `labels` that training saw.
    """
    if "labels" not in probe:
        return dict(probe), [{"name": name, "labels": None, "mean": 0.0, "scale": 1.0} for name in variables]
    weights, bias = np.zeros((len(probe["centre"]), len(labels))), np.full(len(labels), -np.inf)
    weights[:, probe["labels"]], bias[probe["labels"]] = probe["weights"], probe["bias"]
    return {"centre": probe["centre"], "weights": weights, "bias": bias}, [{"name": variables[0], "labels": [*labels]}]


def chart_of_all_entities(responses: Floats, basis_rank: int, chart_rank: int) -> dict[str, Array]:
    """Compute the chart's arrays from responses (entities, queries, features), for a run in folds of release 0.2.0.

    That release stored only each fold's chart, and fitted this one whenever it was asked for.
    """
    rows = np.asarray(responses, np.float64).reshape(-1, responses.shape[-1])
    mean = rows.mean(axis=0)
    gain = np.divide(1.0, rows.std(axis=0), out=np.zeros(len(mean)), where=np.ptp(rows, axis=0) > 0)
    standardised = (rows - mean) * gain
    basis = _principal_axes(standardised, basis_rank)
    profiles = ((standardised - basis["mean"]) @ basis["axes"]).reshape(len(responses), -1)
    chart = _principal_axes(profiles, chart_rank)
    return prefixed("standardiser", {"mean": mean, "gain": gain}) | prefixed("basis", basis) | prefixed("chart", chart)


def _principal_axes(rows: Floats, rank: int) -> dict[str, Array]:
    """Return the rows' `mean` and at most `rank` leading `axes` (width, rank), oriented as release 0.2.0 did."""
    mean = rows.mean(axis=0)
    _, singular, right = np.linalg.svd(rows - mean, full_matrices=False)
    values = np.square(singular)
    rank = min(rank, int(np.count_nonzero(values > _ZERO * values.max(initial=0.0))))
    axes, start = right.T.copy(), 0
    while start < rank:
        stop = int(np.count_nonzero(values >= values[start] * (1 - _TIE)))
        # Signs, and axes of equal variance, are free. Each in turn points along the coordinate that it holds most of.
        span = axes[:, start:stop].copy()
        for column in range(start, stop):
            lengths = np.linalg.norm(span, axis=1)
            best = np.argmax(lengths >= lengths.max() * (1 - _TIE))
            mix = span[best] / lengths[best]
            axes[:, column] = span @ mix
            span -= np.outer(axes[:, column], mix)
        start = stop
    return {"mean": mean, "axes": axes[:, :rank]}


def _arrays(*parts: object) -> dict[str, Array]:
    """Gather by name the arrays that these parts of an old pickle hold. A part may be None."""
    held = {name: value for part in parts if part is not None for name, value in vars(part).items()}
    return {name: np.array(value) for name, value in held.items() if value is not None and name != "matrix"}


def _origin(state: Fields) -> Fields:
    """Return the model and the site on which a pickled map or probe was fitted."""
    return {"model": state["model"], "site": state["site"]}


def _map(state: Fields) -> Fields:
    """Convert an old pickle's state into the arguments of `Map`."""
    subspaces = state.get("_subspaces") or [None] * len(state["_steps"])
    pairs = zip(state["_steps"], subspaces, strict=True)
    steps = tuple(_arrays(step.displacement, step.design, subspace) for step, subspace in pairs)
    return {"actions": state["actions"], "_steps": steps} | _origin(state)


def _probe(state: Fields) -> Fields:
    """Convert an old pickle's state into the arguments of `StateProbe`."""
    fit = state["_fit"]
    arrays = _arrays(fit.probes["true"], fit.subspace)
    if fit.state:
        variables = [vars(variable) for variable in fit.state.variables]
    else:
        arrays, variables = pooled_probe(arrays, state["variables"], state["_labels"])
    return {"variables": state["variables"], "_arrays": arrays, "_state": variables} | _origin(state)


def _portable_chart(state: Fields) -> Fields:
    """Convert an old pickle's state into the arguments of `PortableChart`."""
    arrays: dict[str, Array] = {}
    for name, part in vars(state["_chart"]).items():
        arrays |= prefixed(name, _arrays(part))
    return {"queries": state["queries"], "_arrays": arrays}


def _readout_chart(state: Fields) -> Fields:
    """Convert an old pickle's state into the arguments of `ReadoutChart`."""
    chart = _arrays(state["chart"]) | {"scales": state["scales"]}
    arrays = prefixed("readout", _arrays(state["standardiser"])) | prefixed("chart", chart)
    return {"words": state["words"], "_arrays": arrays}


def _record(state: Fields) -> Fields:
    """Return the fields of a pickled pydantic record. Building it from them fills in those that were added since."""
    return state["__dict__"]


def _certificate(state: Fields) -> Fields:
    """Convert an old pickle's state into the arguments of `Certificate`, with the release that judged it."""
    # Only release 0.2.0 wrote a method version. It gave the runs of 0.1.0 a default, which does not count as set.
    release = "0.2.0" if "method_version" in state["__pydantic_fields_set__"] else "0.1.0"
    return {"method_version": 1, "release": release} | _record(state)


PICKLED_FIELDS: dict[str, Callable[[Fields], Fields]] = {
    "Map": _map,
    "StateProbe": _probe,
    "PortableChart": _portable_chart,
    "ReadoutChart": _readout_chart,
    "Certificate": _certificate,
    "CellResult": _record,
    "Check": _record,
}
"""For each public class whose fields have changed: from an old pickle's state to the arguments of today's class."""
