"""How a language model is asked: its settings, and turning texts into jobs."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from latentcert.checks.arrays import Array
from latentcert.checks.records import Settings
from latentcert.errors import InputError
from latentcert.lm.jobs import Encoder, Job
from latentcert.lm.sites import ALL, Site


class ModelSettings(Settings):
    """A Hugging Face causal language model or encoder, and how prompts reach it."""

    model: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder written by `save_pretrained`."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    sites: list[str] | Literal["all"] | None = None
    """Such as `h4` (block 4's output), `h4.attn`, `h4.attn.0` (a head), `h4.mlp`, or `all` blocks. Default: four."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """What the model computes in. Activations are stored in float32 whatever it is."""
    chat_template: bool = False
    """Whether each prompt is put as a user's message in the model's chat template."""
    thinking: bool | None = None
    """The thinking mode. A chat template that has such a switch is refused without it."""
    prefix: str = ""
    """Text put before every prompt, such as worked examples."""
    answer_prefix: str | None = None
    """Text between a prompt and its answer. By default a space, or none after white space or a template."""
    date: Annotated[datetime.date, Field(strict=False)] = datetime.date(2025, 1, 1)
    """What a chat template takes for today, so that tomorrow's prompts are the same."""
    position: int | Literal["mean"] = -1
    """The token that is captured and patched, or the `mean` over all. A negative one counts from the end."""
    batch_size: int | None = Field(default=None, ge=1)
    """Prompts in one forward pass; by default, chosen for the device. It is no part of a study's identity."""

    @field_validator("sites")
    @classmethod
    def _name_blocks(cls, sites: list[str] | str | None) -> list[str] | str | None:
        if sites == []:
            raise ValueError('the list is empty. Name a site, such as "h4", or leave `sites` out')
        for site in sites if isinstance(sites, list) else []:
            if site != ALL and Site.parse(site) is None:
                raise ValueError(
                    f'"{site}" is not a site. Write "h4" for the output of block 4, "h4.attn", "h4.attn.0" or '
                    '"h4.mlp" for a part of it, or "all"'
                )
        return sites

    @model_validator(mode="after")
    def _think_only_in_a_template(self) -> Self:
        if self.thinking is not None and not self.chat_template:
            raise ValueError("`thinking` is a switch of the chat template. Set chat_template = true")
        return self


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
