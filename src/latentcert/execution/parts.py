"""The dataset of an execution study: one bundle for each of `train`, `dev` and `test`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.execution.words import Script
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle

ATTRIBUTE = "attribute_"


@dataclass(frozen=True)
class Names:
    """The columns behind the last axis of each array."""

    observables: list[str]
    actions: list[str]
    features: dict[str, list[str]]
    """By modality."""


def execution_part(
    entities: pl.DataFrame,
    script: Script,
    observed: Sequence[Floats],
    evidence: Mapping[str, Floats],
    names: Names,
    copies: Sequence[Sequence[str]] = (),
) -> Bundle:
    """observed: for each word, (entities, steps + 1, observables). evidence: (entities, steps, features).

    `copies` names pairs of entities, in different splits, whose fitting trajectories are the same.
    """
    arrays = {f"evidence/{modality}": evidence[modality] for modality in sorted(evidence)}
    for word, actions, scored, seen in zip(script.words, script.actions, script.scored, observed, strict=True):
        arrays |= {f"observed/{word}": seen, f"actions/{word}": actions, f"scored/{word}": scored}
    facts = {
        "words": script.words,
        "modalities": sorted(evidence),
        "observables": names.observables,
        "actions": names.actions,
        "features": names.features,
        "copies": [list(pair) for pair in copies],
    }
    rows = entities.select("entity", "group", *(ATTRIBUTE + name for name in attribute_names(entities)))
    return Bundle(arrays, {"entities": rows}, facts)


def script_of(part: Bundle, words: Sequence[str]) -> Script:
    actions, scored = ([np.asarray(part.arrays[f"{kind}/{word}"]) for word in words] for kind in ("actions", "scored"))
    return Script(list(words), actions, scored)


def readouts_of(part: Bundle, words: Sequence[str]) -> Floats:
    """The scored observations in the user's units: (entities, scored steps, observables)."""
    return np.concatenate([part.arrays[f"observed/{w}"][:, 1:][:, part.arrays[f"scored/{w}"]] for w in words], axis=1)


def evidence_of(part: Bundle) -> list[Floats]:
    return [np.asarray(part.arrays[f"evidence/{modality}"]) for modality in part.facts["modalities"]]


def attribute_names(entities: pl.DataFrame) -> list[str]:
    return sorted(name.removeprefix(ATTRIBUTE) for name in entities.columns if name.startswith(ATTRIBUTE))


def attribute_values(entities: pl.DataFrame, names: Sequence[str]) -> Floats:
    """(entities, len(names))"""
    return np.array([entities[ATTRIBUTE + name].to_numpy() for name in names]).reshape(len(names), entities.height).T


def classes(rows: Array) -> Array:
    """For each row, a number that exactly the equal rows share. Numbers rise in order of first appearance."""
    seen: dict[bytes, int] = {}
    # Adding zero turns −0 into 0.
    return np.array([seen.setdefault((row + 0.0).tobytes(), len(seen)) for row in rows], np.int64)
