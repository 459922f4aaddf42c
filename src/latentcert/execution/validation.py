"""Refusing, before anything is frozen, a protocol that the data cannot bear out."""

from collections.abc import Sequence

import numpy as np

from latentcert.execution.parts import ATTRIBUTE
from latentcert.execution.settings import ExecutionProtocol
from latentcert.execution.words import Script, adjacencies, reverse_pairs
from latentcert.schema.errors import InputError, listed, suggestion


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
