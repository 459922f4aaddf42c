"""`design`: is the test a test? It reads the protocol, `train` and `dev`."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from latentcert.claims.checks import check
from latentcert.execution.neighbours import neighbours
from latentcert.execution.settings import ExecutionProtocol
from latentcert.execution.words import adjacencies
from latentcert.schema.bundle import Bundle
from latentcert.schema.claim import Check
from latentcert.schema.errors import listed


def design_checks(protocol: ExecutionProtocol, train: Bundle, dev: Bundle) -> list[Check]:
    known = [("fitting", word) for word in protocol.fit_words] + [("development", word) for word in protocol.dev_words]
    seen = [
        f'The test word "{word}" holds the adjacency "{pair}", and so does the {role} word "{other}"'
        for word in protocol.test_words
        for role, other in known
        for pair in sorted(set(adjacencies(word)) & set(adjacencies(other)))
    ]
    words = protocol.fit_words + protocol.dev_words + protocol.test_words
    twice = sorted({word for word in words if words.count(word) > 1})
    copies = [
        f'The entities "{a}" and "{b}" are in different splits and have the same fitting trajectories'
        for a, b in dev.facts["copies"]
    ]
    return [
        _none_of("seen_adjacencies", "orders seen before", seen, "Remove one."),
        _none_of(
            "shared_words",
            "words in two lists",
            [f"Two lists of words share {listed(twice)}"] * len(twice),
            "Keep each in one.",
        ),
        _none_of("shared_entities", "entities in two splits", copies, "Keep one."),
        *_blindness(protocol, train, dev),
    ]


def _none_of(name: str, measure: str, faults: list[str], advice: str) -> Check:
    return check(
        name, len(faults), "==", 0, origin="paper", measure=measure, fails=faults[0] if faults else "", advice=advice
    )


def _blindness(protocol: ExecutionProtocol, *parts: Bundle) -> Iterator[Check]:
    entities = pl.concat([part.tables["entities"] for part in parts])
    for modality, attributes in sorted(protocol.blind.items()):
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in parts])
        for attribute in attributes:
            gaps = [np.abs(evidence[a] - evidence[b]).max() for a, b in neighbours(entities, attribute)]
            yield check(
                "blindness",
                max(gaps, default=None),
                "==",
                0,
                origin="paper",
                scope={"modality": modality, "attribute": attribute},
                measure="change in blind evidence",
                fails=f'The evidence of "{modality}" changes with "{attribute}", against protocol.blind',
                lacks=f'No two entities differ in "{attribute}" alone. Add a pair, or drop it from protocol.blind.',
            )
