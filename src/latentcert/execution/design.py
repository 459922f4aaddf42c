"""The checks of the claim `design`: that the test words and the held-out entities are really unseen."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle
from latentcert.checks.check import check
from latentcert.checks.records import Check
from latentcert.errors import listed
from latentcert.execution.parts import adjacencies, neighbours
from latentcert.execution.settings import ExecutionProtocol


def design_checks(protocol: ExecutionProtocol, train: Bundle, dev: Bundle) -> list[Check]:
    """Check that the test is a real one: no test adjacency, word or entity was seen, and blind sensors are blind."""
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
        _no_faults("seen_adjacencies", "orders seen before", seen, "Remove one."),
        _no_faults(
            "shared_words",
            "words in two lists",
            [f"Two lists of words share {listed(twice)}"] * len(twice),
            "Keep each in one.",
        ),
        _no_faults("shared_entities", "entities in two splits", copies, "Keep one."),
        *_blindness(protocol, train, dev),
    ]


def _no_faults(name: str, measure: str, faults: list[str], advice: str) -> Check:
    """Check that a list of faults is empty. If it is not, the first one is the reason."""
    return check(
        name, len(faults), "==", 0, origin="paper", measure=measure, fails=faults[0] if faults else "", advice=advice
    )


def _blindness(protocol: ExecutionProtocol, *parts: Bundle) -> Iterator[Check]:
    """Check that a modality's evidence is exactly equal for entities that differ only in a `blind` attribute."""
    entities = pl.concat([part.tables["entities"] for part in parts])
    for modality, attributes in sorted(protocol.blind.items()):
        evidence = np.concatenate([part.arrays[f"evidence/{modality}"] for part in parts])
        for attribute in attributes:
            differences = [np.abs(evidence[a] - evidence[b]) for a, b in neighbours(entities, attribute)]
            gaps = [np.nanmax(each) for each in differences if not np.isnan(each).all()]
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
