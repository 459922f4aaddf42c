"""The data of an execution study: words, trajectories and evidence, in a bundle for each split.

A *word* is a sequence of named actions, its *primitives*. Its *readout* is the observations on its scored steps.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.spectrum import Standardiser
from latentcert.execution.gaps import Filler, mean_present

_SAME_INPUT = 1e-6
ATTRIBUTE = "attribute_"
Evidence = list[Floats]
"""What the compilers read of each modality, in sorted order: (entities, patches, patch length × features)."""
_MOST_PATCHES = 20
BOUND = 1e4
"""Standardised states are clipped here, so that an unstable executor scores badly and stays finite."""


def adjacencies(word: str) -> list[str]:
    """The pairs of consecutive primitives in a word: "A B C" gives "A B" and "B C"."""
    return [" ".join(pair) for pair in pairwise(word.split())]


def reverse_pairs(words: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of words that are each other's reverse, in the order of the list."""
    return [(a, b) for a, b in combinations(words, 2) if a.split() == b.split()[::-1]]


@dataclass(frozen=True, eq=False)
class Script:
    """The inputs of some words, which every entity performs alike. A *response* is their readouts, end to end."""

    words: list[str]
    actions: list[Floats]
    """For each word, (steps, components)."""
    scored: list[Array]
    """For each word, (steps,): whether the observation after that step is in the readout."""

    @cached_property
    def readouts(self) -> list[int]:
        """The number of scored steps of each word."""
        return [int(marks.sum()) for marks in self.scored]

    @cached_property
    def tree(self) -> tuple[list[int], Floats, list[int]]:
        """Merge the words' shared prefixes into a tree of steps, so that each is executed once.

        Returns each step's parent (−1 at the start), each step's action, and the scored steps, word after word.
        """
        numbers: dict[tuple[int, bytes], int] = {}
        inputs: list[Floats] = []
        read = []
        for actions, marks in zip(self.actions, self.scored, strict=True):
            step = -1
            for action, mark in zip(actions, marks[: np.flatnonzero(marks)[-1] + 1], strict=False):
                step = numbers.setdefault((step, action.tobytes()), len(numbers))
                if step == len(inputs):
                    inputs.append(action)
                if mark:
                    read.append(step)
        return [parent for parent, _ in numbers], np.array(inputs), read

    def recent_actions(self, history: int) -> Floats:
        """The last `history` actions at each step of the tree, the oldest first: (steps, history, components).

        Before a word starts, the actions are zero.
        """
        parents, actions, _ = self.tree
        above, padded = np.array([*parents, -1]), np.vstack([actions, np.zeros(actions.shape[1])])
        steps = [np.arange(len(parents))]
        for _ in range(history - 1):
            steps.insert(0, above[steps[0]])
        return padded[np.column_stack(steps)]

    @property
    def _rounding(self) -> float:
        """The difference up to which two inputs are the same."""
        return _SAME_INPUT * float(max(np.abs(actions).max() for actions in self.actions))

    def false_order(self) -> str | None:
        """Explain why two reversed words would differ even on a device that ignores order, or return None."""
        inputs = dict(zip(self.words, self.actions, strict=True))
        steps = {word: np.flatnonzero(marks) for word, marks in zip(self.words, self.scored, strict=True)}
        for a, b in reverse_pairs(self.words):
            if np.abs(inputs[a][steps[a]] - inputs[b][steps[b]]).max() > self._rounding:
                return (
                    f'"{a}" and "{b}" have different inputs on their scored steps, so even a device with no memory '
                    "would show an effect of order. End both with one shared tail, such as a rest, and score only that."
                )
            one, other = (np.sort(inputs[word][: steps[word][-1] + 1], axis=0) for word in (a, b))
            if not np.array_equal(steps[a], steps[b]) or np.abs(one - other).max() > self._rounding:
                return (
                    f'"{a}" and "{b}" differ in the size or the length of their inputs, so even a device that only '
                    "adds them up would show an effect of order. Give both the same inputs before their shared tail."
                )
        return None

    def shifted_order(self, predicted: Floats, true: Floats, gate: float) -> str | None:
        """Explain why a log that is one row out would give this pass on the commutator, or return None.

        It would if the error of the `predicted` responses is under the gate only thanks to steps that come straight
        after different inputs. The reversed words must have no `false_order`.
        """
        effect, missed = self.commutators(true), self.commutators(predicted - true)
        if effect is None or missed is None:
            return None
        inputs, marks = (dict(zip(self.words, each, strict=True)) for each in (self.actions, self.scored))
        settled = []
        for a, b in reverse_pairs(self.words):
            before = np.maximum(np.flatnonzero(marks[a]) - 1, 0)
            settled += list(np.abs(inputs[a][before] - inputs[b][before]).max(axis=1) <= self._rounding)
        later = np.repeat(settled, effect.shape[1] // len(settled))

        def passes(columns: Array | slice) -> bool:
            """Whether the relative RMS error on these components is under the gate."""
            error, size = (np.nansum(mean_present(np.square(each[:, columns]))) for each in (missed, effect))
            return bool(error < gate**2 * size)

        if passes(later) or not passes(slice(None)):
            return None
        return (
            "The effect of order is predicted only on the first step of the shared tail. A device with no memory shows "
            "one there if each row holds the action taken from it. Give each row the input that led to it; if it has "
            "that already, start scoring one step later."
        )

    def readout(self, responses: Floats, word: str) -> Floats:
        """Cut one word's readout out of responses (..., width) to all the words."""
        index = self.words.index(word)
        edges = np.cumsum([0, *self.readouts]) * (responses.shape[-1] // sum(self.readouts))
        return responses[..., edges[index] : edges[index + 1]]

    def commutators(self, responses: Floats) -> Floats | None:
        """The effect of order: readout(word) − readout(its reverse) for each such pair, or None without one."""
        gaps = [self.readout(responses, a) - self.readout(responses, b) for a, b in reverse_pairs(self.words)]
        return np.concatenate(gaps, axis=-1) if gaps else None


@dataclass(frozen=True)
class Names:
    """The names of the user's columns, which label the last axis of a part's arrays."""

    observables: list[str]
    actions: list[str]
    features: dict[str, list[str]]
    """Each modality's feature columns."""


def execution_part(
    entities: pl.DataFrame,
    script: Script,
    observed: Sequence[Floats],
    evidence: Mapping[str, Floats],
    names: Names,
    copies: Sequence[Sequence[str]] = (),
) -> Bundle:
    """Pack one split's entities, trajectories and evidence into a bundle.

    `observed` has (entities, steps + 1, observables) for each word, and `evidence` has (entities, steps, features) for
    each modality, with NaN for what was lost. `copies` names pairs of entities, in different splits, whose fitting
    trajectories are the same.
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
    attributes = [ATTRIBUTE + name for name in attribute_names(entities)]
    return Bundle(arrays, {"entities": entities.select("entity", "group", "^session$", *attributes)}, facts)


def merge_bundles(*bundles: Bundle) -> Bundle:
    """One bundle with the arrays and the facts of all these. A later one wins where names are shared."""
    return Bundle(
        {name: array for bundle in bundles for name, array in bundle.arrays.items()},
        facts={name: fact for bundle in bundles for name, fact in bundle.facts.items()},
    )


def script_of(part: Bundle, words: Sequence[str]) -> Script:
    """Read the actions and the scored steps of these words from a part."""
    actions, scored = ([np.asarray(part.arrays[f"{kind}/{word}"]) for word in words] for kind in ("actions", "scored"))
    return Script(list(words), actions, scored)


def readouts_of(part: Bundle, words: Sequence[str]) -> Floats:
    """The scored observations in the user's units: (entities, scored steps, observables)."""
    return np.concatenate([part.arrays[f"observed/{w}"][:, 1:][:, part.arrays[f"scored/{w}"]] for w in words], axis=1)


def evidence_of(part: Bundle) -> list[Floats]:
    """Each modality's measured sequences in a part, in sorted order: (entities, steps, features)."""
    return [np.asarray(part.arrays[f"evidence/{modality}"]) for modality in part.facts["modalities"]]


def is_sensed(part: Bundle) -> Array:
    """Whether each modality has any evidence of each entity: (modalities, entities)."""
    return np.array([~np.isnan(measured).all(axis=(1, 2)) for measured in evidence_of(part)])


def filled_evidence(part: Bundle, fitted: Bundle) -> list[Floats]:
    """Each modality's evidence in a part, with its lost values filled in as the training entities suggest."""
    return [
        Filler(**fitted.under(f"filler/{number}"))(measured.reshape(len(measured), -1)).reshape(measured.shape)
        for number, measured in enumerate(evidence_of(part))
    ]


def attribute_names(entities: pl.DataFrame) -> list[str]:
    """The sorted names of the true attributes in an entities table, without their `attribute_` prefix."""
    return sorted(name.removeprefix(ATTRIBUTE) for name in entities.columns if name.startswith(ATTRIBUTE))


def attribute_values(entities: pl.DataFrame, names: Sequence[str]) -> Floats:
    """The values of the named attributes for each entity: (entities, attributes)."""
    return np.array([entities[ATTRIBUTE + name].to_numpy() for name in names]).reshape(len(names), entities.height).T


def equality_classes(rows: Array) -> Array:
    """For each row, a number that exactly the equal rows share. Numbers rise in order of first appearance."""
    seen: dict[bytes, int] = {}
    # Adding zero turns −0 into 0.
    return np.array([seen.setdefault((row + 0.0).tobytes(), len(seen)) for row in rows], np.int64)


def evidence_scaling(measured: Sequence[Floats]) -> dict[str, Array]:
    """The means and gains that standardise each modality's evidence, under their stored names.

    Each step is centred by itself, since the course that all entities share would dwarf their differences.
    """
    arrays: dict[str, Array] = {}
    for number, sequences in enumerate(measured):
        # About the first entity, so that a feature which all entities share becomes exactly zero.
        mean = sequences[0] + (sequences - sequences[0]).mean(axis=0)
        arrays |= {f"evidence/{number}/mean": mean, f"evidence/{number}/gain": Standardiser.of(sequences - mean).gain}
    return arrays


def as_patches(measured: Sequence[Floats], fitted: Bundle) -> Evidence:
    """Standardise each modality's evidence, and cut it into at most 20 patches of consecutive steps.

    A GRU's cost lies in its number of steps, not in their width.
    """
    evidence = []
    for number, sequences in enumerate(measured):
        units, (entities, steps, features) = fitted.under(f"evidence/{number}"), sequences.shape
        length = math.ceil(steps / _MOST_PATCHES)
        padded = np.pad((sequences - units["mean"]) * units["gain"], ((0, 0), (-steps % length, 0), (0, 0)))
        evidence.append(padded.reshape(entities, -1, length * features))
    return evidence


def neighbours(entities: pl.DataFrame, attribute: str) -> list[tuple[int, int]]:
    """The pairs of entities (by row) that are at neighbouring levels of one attribute, and equal in all others."""
    others = equality_classes(
        attribute_values(entities, [name for name in attribute_names(entities) if name != attribute])
    )
    values = attribute_values(entities, [attribute])[:, 0]
    order = np.lexsort((values, others))
    return [(a, b) for a, b in pairwise(order) if others[a] == others[b] and values[a] != values[b]]


def sensitivities(entities: pl.DataFrame, responses: Floats) -> dict[str, float | None]:
    """The RMS change in the response between neighbouring levels of each attribute."""
    metrics: dict[str, float | None] = {}
    for name in attribute_names(entities):
        if pairs := neighbours(entities, name):
            changes = np.concatenate([np.square(responses[a] - responses[b]) for a, b in pairs])
            metrics[f"sensitivity.{name}"] = float(np.sqrt(mean_present(changes)))
    return metrics
