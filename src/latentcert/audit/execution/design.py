"""The claim `design`, and who neighbours whom."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.checks.arrays import Array, Bundle

PREFIX = "attribute_"


def attributes(entities: pl.DataFrame) -> list[str]:
    return sorted(name.removeprefix(PREFIX) for name in entities.columns if name.startswith(PREFIX))


def neighbours(entities: pl.DataFrame, attribute: str) -> tuple[Array, Array]:
    others = entities.select(PREFIX + name for name in attributes(entities) if name != attribute)
    fixed, values = others.to_numpy().reshape(entities.height, others.width), entities[PREFIX + attribute].to_numpy()
    order = np.lexsort([values, *fixed.T])
    lower, upper = order[:-1], order[1:]
    adjacent = (fixed[lower] == fixed[upper]).all(axis=1) & (values[lower] != values[upper])
    return lower[adjacent], upper[adjacent]


def design(cell: Cell, stage: Stage) -> None:
    lists = [cell.protocol[f"{name}_words"] for name in ("fit", "dev", "test")]
    adjacent = {word: set(itertools.pairwise(word.split())) for words in lists for word in words}
    seen = sum(len(adjacent[test] & adjacent[other]) for test in lists[2] for other in lists[0] + lists[1])
    listed = Counter(word for words in lists for word in set(words))
    stage.check("design", "seen_adjacencies", seen, "==", 0)
    stage.check("design", "shared_words", sum(count > 1 for count in listed.values()), "==", 0)
    stage.check("design", "shared_entities", _copies(cell), "==", 0)
    known = [cell.bundle("loaded", part) for part in ("train", "dev")]
    entities = pl.concat(part.tables["entities"] for part in known)
    for modality, blind_to in (cell.protocol["blind"] or {}).items():
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in known])
        for attribute in blind_to:
            lower, upper = neighbours(entities, attribute)
            gap = np.abs(evidence[lower] - evidence[upper]).max() if len(lower) else None
            stage.check("design", "blindness", gap, "==", 0, scope={"modality": modality, "attribute": attribute})


def _fingerprints(part: Bundle, words: list[str]) -> list[bytes]:
    observed = [part.arrays[f"observed/{word}"].astype(np.float32) + np.float32(0) for word in words]
    return [
        hashlib.sha256(b"".join(piece.tobytes() for piece in each)).digest() for each in zip(*observed, strict=True)
    ]


def _copies(cell: Cell) -> int:
    first: dict[bytes, str] = {}
    found = sum(
        first.setdefault(fingerprint, part) != part
        for part in cell.parts
        for fingerprint in _fingerprints(cell.bundle("loaded", part), cell.protocol["fit_words"])
    )
    if "test" in cell.parts:
        return found
    cell.findings.on_trust("Whether a sealed entity copies another: its trajectories are not stored.")
    return max(found, len(cell.bundle("loaded", "dev").facts["copies"]))
