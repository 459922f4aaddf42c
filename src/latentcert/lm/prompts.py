"""Turning texts into jobs for a language model: its settings, chat template, tokens and answers' tokens."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from latentcert.checks.arrays import Array
from latentcert.checks.records import Settings
from latentcert.errors import InputError
from latentcert.lm.jobs import ALL, Job, Site

_TEXTS_AT_ONCE = 1024
_ENDING_TOKENS = 3
_TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")

_LENGTH_LIMITS = ("max_position_embeddings", "max_seq_len")

Place = Callable[[int], str]
"""A function that names a row, given its number, in an error message."""


class ModelSettings(Settings):
    """A Hugging Face causal language model or encoder, and how prompts reach it."""

    model: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder written by `save_pretrained`."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    sites: list[str] | Literal["all"] | None = None
    """What to capture: `h4` (block 4's output), `h4.attn`, `h4.attn.0` (a head), `h4.mlp`, `all`. Default: 4 blocks."""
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
    untrained: bool | None = None
    """Whether to read the prompts again with random weights, for the claim `learned`. Default: if that is cheap."""
    batch_size: int | None = Field(default=None, ge=1)
    """Prompts in one forward pass; by default, chosen for the device. It is no part of a study's identity."""

    @field_validator("sites")
    @classmethod
    def _name_blocks(cls, sites: list[str] | str | None) -> list[str] | str | None:
        """Refuse an empty list of sites, and any name that is no site's."""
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
        """Raise an error if `thinking` is set without `chat_template`."""
        if self.thinking is not None and not self.chat_template:
            raise ValueError("`thinking` is a switch of the chat template. Set chat_template = true")
        return self

    @property
    def public_name(self) -> str:
        """The model's name for a published run: a hub name whole, and a local folder by its last component."""
        folder = Path(self.model).expanduser()
        return folder.resolve().name if folder.is_dir() or folder.is_absolute() else self.model


def places(texts: Sequence[str], ids: Sequence[object] | None = None) -> Place:
    """A function that names a row in error messages: by its id if there are ids, or else by the end of its text."""
    return lambda row: f"Prompt {row + 1} ({texts[row][-40:]!r})" if ids is None else f'Row "{ids[row]}"'


class JobMaker:
    """Makes jobs from texts for one model, and refuses prompts that the model cannot read."""

    def __init__(self, settings: ModelSettings, tokenizer: Any, config: Any, is_encoder: bool, model: Any) -> None:
        self.encoder = PromptEncoder(
            tokenizer,
            settings.prefix,
            settings.chat_template,
            settings.thinking,
            settings.answer_prefix,
            settings.date,
            is_encoder,
        )
        self._position = None if settings.position == "mean" else settings.position
        self._longest = next(filter(None, (getattr(config, name, None) for name in _LENGTH_LIMITS)), 0)
        if is_encoder and self._longest:
            # Some number their positions from the padding token on, and so read fewer.
            tables = (table for name, table in model.named_modules() if name.endswith("position_embeddings"))
            padding = next((getattr(table, "padding_idx", None) for table in tables), None)
            self._longest = min(self._longest - (0 if padding is None else padding + 1), tokenizer.model_max_length)
        self._vocabulary = getattr(config, "vocab_size", None) or np.inf

    def job(self, texts: Sequence[str], answers: Sequence[str], place: Place, positions: Array | None = None) -> Job:
        """Tokenise texts and answers into a job that has no sites yet. `positions` gives each prompt its own."""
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
        """A job of the `last` tokens of each text, without the chat template, whose tokens would crowd them out."""
        tails = [prompt[-last:] for prompt in replace(self.encoder, chat_template=False).encode(texts)]
        return Job(tails, np.empty((len(tails), 0), np.int64), -1)

    def _prompts(self, texts: Sequence[str], place: Place, positions: Array) -> list[Array]:
        """Tokenise texts, refusing one that is empty, too long for the model, or too short for its position."""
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


@dataclass(frozen=True)
class PromptEncoder:
    """Turns texts into the tokens that a model reads, with the prefix, the chat template and special tokens."""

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
        """The chat template with the study's date written in, since transformers lets nothing replace its clock."""
        template = _TODAY.sub(lambda call: json.dumps(self.date.strftime(call[2])), self.tokenizer.get_chat_template())
        if re.search(r"strftime_now\s*\(", template):
            raise ValueError("it reads the clock with a format that it computes")
        return template

    def _chat(self, text: str, **switches: bool) -> str:
        """Put a text into the chat template as a user's message, ending where the reply begins."""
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
        """The whole string that the model reads for a text: after the prefix, and in any chat template."""
        if not self.chat_template:
            return self.prefix + text
        switches = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return self._chat(self.prefix + text, **switches)

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens to put before each prompt. There are none where a template or the tokenizer adds them."""
        if self.chat_template or self.closed:
            return []
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        return marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]

    def _tokenise(self, texts: list[str]) -> list[Array]:
        """The tokens of each rendered string, with the opening tokens exactly once."""
        opening, prompts = self._opening, []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[start : start + _TEXTS_AT_ONCE]
            for ids in self.tokenizer(batch, add_special_tokens=self.closed, verbose=False)["input_ids"]:
                prompts.append(np.array(ids if ids[: len(opening)] == opening else opening + ids, np.int32))
        return prompts

    def encode(self, texts: Sequence[str]) -> list[Array]:
        """The tokens that the model reads for each text."""
        distinct = list(dict.fromkeys(texts))
        tokens = dict(zip(distinct, self._tokenise([self.render(text) for text in distinct]), strict=True))
        return [tokens[text] for text in texts]

    def tokens_at(self, prompts: Sequence[Array], places: Array) -> list[str]:
        """The text of one token of each prompt, at the given index."""
        ids = [int(prompt[place]) for prompt, place in zip(prompts, places, strict=True)]
        names = {token: self.tokenizer.decode([token]) for token in set(ids)}
        return [names[token] for token in ids]

    def answer_tokens(self, texts: Sequence[str], prompts: list[Array], answers: Sequence[str], place: Place) -> Array:
        """The first token of each answer after each prompt, as (n, k). Prompts that end alike share the work."""
        tokens = np.empty((len(prompts), len(answers)), np.int64)
        known: dict[bytes, list[int]] = {}
        for row, prompt in enumerate(prompts if answers else []):
            ending = prompt[-_ENDING_TOKENS:].tobytes()
            if ending not in known:
                known[ending] = self._first_tokens(self.render(texts[row]), prompt, answers, place(row))
            tokens[row] = known[ending]
        return tokens

    def _first_tokens(self, text: str, prompt: Array, answers: Sequence[str], place: str) -> list[int]:
        """The first token of each answer after one prompt. Refuses answers that merge with it or begin alike."""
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
