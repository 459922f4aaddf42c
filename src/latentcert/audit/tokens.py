"""The tokens that a model reads for a text, and those of its answers."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from unittest import mock

from latentcert.checks.arrays import Json

_DATE = "2025-01-01"


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    settings: dict[str, Json]
    encoder: bool

    def of(self, text: str) -> list[int]:
        return self._encode(self._prompt(text))

    def answers(self, text: str, answers: list[str]) -> list[int]:
        prompt, gap = self._prompt(text), self.settings["answer_prefix"]
        if gap is None:
            gap = "" if self.settings["chat_template"] or prompt[-1].isspace() else " "
        place = len(self._encode(prompt))
        return [self._encode(prompt + gap + answer)[place] for answer in answers]

    def _prompt(self, text: str) -> str:
        text = self.settings["prefix"] + text
        if not self.settings["chat_template"]:
            return text
        switch = {} if self.settings["thinking"] is None else {"enable_thinking": self.settings["thinking"]}
        message = [{"role": "user", "content": text}]
        day = datetime.fromisoformat(self.settings.get("date") or _DATE)
        # A template cannot be handed a function, so the clock behind its `strftime_now` is stopped.
        with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: day)):
            return self.tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True, **switch)

    def _ids(self, text: str, special: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special)["input_ids"]

    def _encode(self, prompt: str) -> list[int]:
        if self.settings["chat_template"]:
            return self._ids(prompt, special=False)
        if self.encoder:
            return self._ids(prompt, special=True)
        own = self._ids(prompt, special=False)
        return own if own[: len(self._beginning)] == self._beginning else self._beginning + own

    @cached_property
    def _beginning(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        wrapped = self._ids("a", special=True)
        return wrapped[: wrapped.index(self._ids("a", special=False)[0])]
