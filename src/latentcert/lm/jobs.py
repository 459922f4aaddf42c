"""Tokenised prompts, what is asked of a model about them, and what comes back."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Json
from latentcert.errors import InputError
from latentcert.lm.sites import Site
from latentcert.stored.digests import array_digest


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Array]
    answers: Array
    """(n, k): the first token of each answer after each prompt."""
    position: int | Array | None
    """The token that is read and patched: in every prompt, or in each. None is the mean over all tokens."""
    sites: tuple[Site, ...] = ()
    """Those to capture."""
    patch_site: Site | None = None
    vectors: Array | None = None
    """(n, width): what replaces the activation at `patch_site`."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def lengths(self) -> Array:
        return np.array([len(prompt) for prompt in self.prompts], np.int64)

    @property
    def asks(self) -> bool:
        return self.answers.shape[1] > 0

    @property
    def places(self) -> Array:
        """Of each prompt's marked token, from its start. For a mean it is the last, up to which that reads."""
        return (-1 if self.position is None else self.position) % self.lengths

    @property
    def tapped(self) -> list[Site]:
        return sorted({*self.sites, *([] if self.patch_site is None else [self.patch_site])})

    def take(self, rows: Array | slice) -> "Job":
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            prompts=[self.prompts[int(row)] for row in index],
            answers=self.answers[index],
            position=self.position[index] if isinstance(self.position, np.ndarray) else self.position,
            vectors=None if self.vectors is None else self.vectors[index],
        )

    def key(self) -> Json:
        return {
            "tokens": array_digest(np.concatenate(self.prompts)),
            "lengths": array_digest(self.lengths),
            "answers": self.answers.tolist(),
            "position": np.asarray(self.position).tolist(),
            "depths": [_key(site) for site in self.sites],
            "patch": [_key(self.patch_site), array_digest(self.vectors)]
            if self.patch_site and self.vectors is not None
            else None,
        }


def _key(site: Site) -> int | str:
    return str(site) if site.part else site.depth


@dataclass(frozen=True)
class Outputs:
    activations: dict[Site, Array]
    """Site → (n, width)."""
    logits: Array
    mass: Array

    @classmethod
    def blank(cls, job: Job, width_of: Callable[[Site], int]) -> "Outputs":
        def missing(*shape: int) -> Array:
            return np.full(shape, np.nan, np.float32)

        activations = {site: np.zeros((len(job), width_of(site)), np.float32) for site in job.sites}
        return cls(activations, missing(*job.answers.shape), missing(len(job)))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (*self.activations.values(), self.logits))


_TEXTS_AT_ONCE = 1024
_ENDING_TOKENS = 3
_TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    prefix: str
    chat_template: bool
    thinking: bool | None
    answer_prefix: str | None
    date: datetime.date
    """What a chat template takes for today."""
    closed: bool = False
    """Whether a text keeps the tokens that the tokenizer closes it with, as an encoder expects."""

    def __post_init__(self) -> None:
        if not self.chat_template:
            return
        if not self.tokenizer.chat_template:
            raise InputError("chat_template = true, but this model has no chat template. Set it to false.")
        has_switch = self._chat("a", enable_thinking=True) != self._chat("a", enable_thinking=False)
        if has_switch and self.thinking is None:
            raise InputError(
                "This model's chat template has a thinking switch, which changes the token that a prompt "
                "ends on. Set thinking = false to read the answer at once, or thinking = true."
            )
        if self.thinking and not has_switch:
            raise InputError("thinking = true, but this chat template has no such switch. Leave it out.")

    @cached_property
    def _template(self) -> str:
        """With the study's date written in, since transformers lets no argument stand in for its clock."""
        template = _TODAY.sub(lambda call: json.dumps(self.date.strftime(call[2])), self.tokenizer.get_chat_template())
        if re.search(r"strftime_now\s*\(", template):
            raise ValueError("it reads the clock with a format that it computes")
        return template

    def _chat(self, text: str, **switches: bool) -> str:
        messages = [{"role": "user", "content": text}]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, chat_template=self._template, **switches
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"This model's chat template fails on a single user's message ({error}). "
                "Set chat_template = false, and write the template's text into the prompts."
            ) from error

    def render(self, text: str) -> str:
        if not self.chat_template:
            return self.prefix + text
        switches = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return self._chat(self.prefix + text, **switches)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. A template has its own, and a closing token is unwanted."""
        if self.chat_template or self.closed:
            return []
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        return marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]

    def _tokenise(self, texts: list[str]) -> list[Array]:
        opening, prompts = self._opening, []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[start : start + _TEXTS_AT_ONCE]
            for ids in self.tokenizer(batch, add_special_tokens=self.closed, verbose=False)["input_ids"]:
                prompts.append(np.array(ids if ids[: len(opening)] == opening else opening + ids, np.int32))
        return prompts

    def encode(self, texts: Sequence[str]) -> list[Array]:
        distinct = list(dict.fromkeys(texts))
        tokens = dict(zip(distinct, self._tokenise([self.render(text) for text in distinct]), strict=True))
        return [tokens[text] for text in texts]

    def tokens_at(self, prompts: Sequence[Array], places: Array) -> list[str]:
        ids = [int(prompt[place]) for prompt, place in zip(prompts, places, strict=True)]
        names = {token: self.tokenizer.decode([token]) for token in set(ids)}
        return [names[token] for token in ids]

    def answer_tokens(
        self, texts: Sequence[str], prompts: list[Array], answers: Sequence[str], place: Callable[[int], str]
    ) -> Array:
        """(n, k): the first token of each answer. Prompts that end alike are followed alike."""
        tokens = np.empty((len(prompts), len(answers)), np.int64)
        known: dict[bytes, list[int]] = {}
        for row, prompt in enumerate(prompts if answers else []):
            ending = prompt[-_ENDING_TOKENS:].tobytes()
            if ending not in known:
                known[ending] = self._first_tokens(self.render(texts[row]), prompt, answers, place(row))
            tokens[row] = known[ending]
        return tokens

    def _first_tokens(self, text: str, prompt: Array, answers: Sequence[str], place: str) -> list[int]:
        gap = self.answer_prefix
        if gap is None:
            gap = "" if self.chat_template or text[-1].isspace() else " "
        first: dict[int, str] = {}
        continued = self._tokenise([text + gap + answer for answer in answers])
        for answer, tokens in zip(answers, continued, strict=True):
            if len(tokens) <= len(prompt) or not np.array_equal(tokens[: len(prompt)], prompt):
                raise InputError(
                    f"{place}: the answer {gap + answer!r} starts no new token after {text[-20:]!r}. "
                    'End the prompt without a space and leave answer_prefix out, or set it to " ".'
                )
            token = int(tokens[len(prompt)])
            if token in first:
                raise InputError(
                    f'{place}: the answers "{first[token]}" and "{answer}" both begin with the token '
                    f"{self.tokenizer.decode([token])!r}, so one logit cannot tell them apart. "
                    "Reword them, or move what they share to the end of the prompt."
                )
            first[token] = answer
        return list(first)


_SHARD_TOKENS = (3000, 6000)


def shared_length(first: Array, second: Array) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


@dataclass(frozen=True)
class Trie:
    """Nodes in depth-first order, so node i sees node j exactly when j ≤ i < end[j]."""

    token: Array
    depth: Array
    end: Array
    """One past the last node of each node's subtree."""
    marked: Array
    """For each prompt, the node of its token at `position`."""
    final: Array
    """For each prompt, the node of its last token."""

    def __len__(self) -> int:
        return len(self.token)

    def sees(self, queries: Array, keys: Array) -> Array:
        """(queries, keys): whether the key is the query itself or comes before it in a prompt."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])


def _shareable(prompts: Sequence[Array], position: int | Array, patched: bool) -> list[Array]:
    """A patched token, and all that follows it, belongs to one row only."""
    places = np.broadcast_to(position, len(prompts))
    return [prompt[:place] if patched else prompt for prompt, place in zip(prompts, places, strict=True)]


def build_trie(prompts: Sequence[Array], position: int | Array = -1, patched: bool = False) -> Trie:
    stems, places = _shareable(prompts, position, patched), np.broadcast_to(position, len(prompts))
    order = sorted(range(len(prompts)), key=lambda row: stems[row].tobytes())
    before = [stems[0][:0], *(stems[row] for row in order[:-1])]
    shares = [shared_length(stem, stems[row]) for stem, row in zip(before, order, strict=True)]
    size = sum(map(len, prompts)) - sum(shares)
    token, depth, end = np.empty((3, size), np.int64)
    marked, final = np.empty((2, len(prompts)), np.int64)
    path, count = np.empty(0, np.int64), 0
    for row, shared in zip(order, shares, strict=True):
        own = prompts[row][shared:]
        nodes = np.arange(count, count + len(own))
        count += len(own)
        token[nodes], depth[nodes] = own, np.arange(shared, shared + len(own))
        path = np.concatenate([path[:shared], nodes])
        end[path] = count
        marked[row], final[row] = path[places[row]], path[-1]
    return Trie(token, depth, end, marked, final)


def shards(prompts: Sequence[Array], position: int | Array = -1, patched: bool = False) -> list[slice]:
    """Runs of prompts with a few thousand tokens to compute, cut where neighbours share the least."""
    stems = _shareable(prompts, position, patched)
    shared = np.array([0, *map(shared_length, stems, stems[1:])])[: len(prompts)]
    # A repeated prompt counts for one token, which bounds a shard's rows as well.
    computed = np.cumsum(np.maximum(np.array([len(prompt) for prompt in prompts]) - shared, 1))
    cuts, start = [], 0
    while start < len(prompts):
        least, most = np.searchsorted(computed, computed[start] + np.array(_SHARD_TOKENS))
        stop = len(prompts) if most == len(prompts) else int(most - np.argmin(shared[least : most + 1][::-1]))
        cuts.append(slice(start, stop))
        start = stop
    return cuts
