"""Text to tokens. A prompt is always tokenised whole, and an answer after its prompt."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latentcert.schema.base import Array
from latentcert.schema.errors import InputError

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
