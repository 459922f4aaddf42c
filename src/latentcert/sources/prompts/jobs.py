"""From texts to a model's jobs. What the model cannot read or answer is refused here, without its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentcert.models.language.encoding import Encoder
from latentcert.models.language.job import Job
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.prompts.settings import ModelSettings

_LENGTH_LIMITS = ("max_position_embeddings", "max_seq_len")

Place = Callable[[int], str]
"""Names a row in a message."""


def places(texts: Sequence[str], ids: Sequence[object] | None = None) -> Place:
    return lambda row: f"Prompt {row + 1} ({texts[row][-40:]!r})" if ids is None else f'Row "{ids[row]}"'


class JobMaker:
    def __init__(self, settings: ModelSettings, tokenizer: Any, config: Any, is_encoder: bool) -> None:
        s = settings
        self.encoder = Encoder(tokenizer, s.prefix, s.chat_template, s.thinking, s.answer_prefix, s.date, is_encoder)
        self._position = None if s.position == "mean" else s.position
        self._longest = next(filter(None, (getattr(config, name, None) for name in _LENGTH_LIMITS)), 0)
        if is_encoder and self._longest:
            # Some number their positions from the padding token on, and so read fewer.
            self._longest = min(self._longest, tokenizer.model_max_length)
        self._vocabulary = getattr(config, "vocab_size", None) or np.inf

    def job(self, texts: Sequence[str], answers: Sequence[str], place: Place, positions: Array | None = None) -> Job:
        """A job that captures and patches nothing yet. `positions` gives each prompt its own."""
        position = self._position if positions is None else positions
        prompts = self._prompts(texts, place, np.broadcast_to(-1 if position is None else position, len(texts)))
        tokens = self.encoder.answer_tokens(texts, prompts, answers, place)
        for row, prompt in enumerate(prompts):
            if (token := tokens[row].max(initial=prompt.max())) >= self._vocabulary:
                raise InputError(
                    f"{place(row)}: the tokenizer gives the token {token}, but the model knows only "
                    f"{self._vocabulary}. Use the tokenizer that the model was trained with."
                )
        return Job(prompts, tokens, position)

    def own_words(self, texts: Sequence[str], last: int) -> Job:
        """The last tokens of each text, without a template, whose own would fill the window."""
        tails = [prompt[-last:] for prompt in replace(self.encoder, chat_template=False).encode(texts)]
        return Job(tails, np.empty((len(tails), 0), np.int64), -1)

    def _prompts(self, texts: Sequence[str], place: Place, positions: Array) -> list[Array]:
        for row, text in enumerate(texts):
            if not text or text.isspace():
                raise InputError(f"{place(row)}: the prompt is empty. Give it text, or remove the row.")
        prompts = self.encoder.encode(texts)
        for row, prompt in enumerate(prompts):
            if 0 < self._longest < len(prompt):
                raise InputError(
                    f"{place(row)}: the prompt has {len(prompt)} tokens; the model reads at most {self._longest}. "
                    "Shorten it or the prefix; nothing is truncated."
                )
            if not -len(prompt) <= positions[row] < len(prompt):
                raise InputError(
                    f"{place(row)}: position = {positions[row]} is outside the prompt's {len(prompt)} tokens. "
                    "Count tokens from 0, or back from -1 for the last."
                )
        return prompts
