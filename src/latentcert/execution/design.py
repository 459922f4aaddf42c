"""`design`: is the test a test? It reads the protocol, `train` and `dev`."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle
from latentcert.checks.check import check
from latentcert.checks.records import Check
from latentcert.errors import InputError, listed, suggestion
from latentcert.execution.parts import ATTRIBUTE, Script, adjacencies, neighbours, reverse_pairs
from latentcert.execution.settings import ExecutionProtocol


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


def require_names(protocol: ExecutionProtocol, modalities: Sequence[str], attributes: Sequence[str]) -> None:
    for modality in sorted(protocol.blind.keys() - set(modalities)):
        raise InputError(f'protocol.blind names "{modality}", which is no modality. {suggestion(modality, modalities)}')
    named = {"match_on": protocol.match_on, "blind": [name for names in protocol.blind.values() for name in names]}
    for setting, names in named.items():
        for name in sorted(set(names) - set(attributes)):
            raise InputError(
                f'protocol.{setting} names "{name}", and the entities have no column "{ATTRIBUTE}{name}". '
                f"{suggestion(name, attributes)}"
            )


def require_an_order(protocol: ExecutionProtocol) -> None:
    """With no test adjacency, `design` would pass whatever had been fitted."""
    if not any(map(adjacencies, protocol.test_words)):
        raise InputError(
            f"Each of the test words {listed(protocol.test_words)} is one primitive, so they hold no order to test. "
            'Put spaces between the primitives of every word, as in "A B", or hold out a longer word.'
        )


def require_new_actions(test: Script, known: Script, table: str) -> None:
    """`design` reads the words' names, so a name must not disguise an input that was fitted."""
    for word, actions in zip(test.words, test.actions, strict=True):
        for other, others in zip(known.words, known.actions, strict=True):
            openly = word == other or set(adjacencies(word)) & set(adjacencies(other))
            if not openly and np.array_equal(actions, others[: len(actions)]):
                raise InputError(
                    f'{table}: the test word "{word}" has the actions that "{other}" begins with, '
                    "so it tests nothing new. Correct its actions, or hold out another word."
                )


def require_equal_readouts(script: Script, table: str) -> None:
    lengths = dict(zip(script.words, script.readouts, strict=True))
    for a, b in reverse_pairs(script.words):
        if lengths[a] != lengths[b]:
            raise InputError(
                f'{table}: "{a}" has {lengths[a]} scored steps and its reverse "{b}" has {lengths[b]}. '
                "Their readouts are subtracted, so score as many of each."
            )
