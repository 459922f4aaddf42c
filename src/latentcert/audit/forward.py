"""Loads a language model and runs one prompt through it, with hooks. Only recapture imports this, and so torch."""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.utils import cached_file

from latentcert.checks.arrays import Floats, Json
from latentcert.errors import InputError

_SITE = re.compile(r"h(\d+)(?:\.(mlp|attn)(?:\.(\d+))?)?")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_ELSEWHERE = re.compile(r"cross|expert|moe", re.IGNORECASE)
# The last linear layer of each part, by the end of its path within a block.
_LAST = {
    "attn": re.compile(r"(^|\.)(o_proj|c_proj|out_proj|out_lin|dense|proj|Wo|wo|o)$"),
    "mlp": re.compile(r"(^|\.)(down_proj|c_proj|output\.dense|dense_4h_to_h|fc2|fc_out|lin2|Wo|wo|w2)$"),
}
_DATE = "2025-01-01"


def is_encoder(config: Any) -> bool:
    """Whether a model's configuration is that of one which attends in both directions."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or getattr(config.get_text_config(), "use_bidirectional_attention", False) is True


def load_model(name: str, revision: str | None, dtype: torch.dtype, template: bool, device: str) -> tuple[Any, Any]:
    """Loads a model and its tokenizer, with a chat template if one is asked for."""
    revision = revision or "main"

    def load(loader: Callable[..., Any], *file: str, **more: Any) -> Any:
        """Calls one of transformers' loaders on the local cache, and on the hub if that fails."""
        try:
            return loader(name, *file, revision=revision, local_files_only=True, **more)
        except OSError:
            return loader(name, *file, revision=revision, **more)

    try:
        config = load(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
        # With its own folder given, transformers puts an adapter on the weights beside it, and not on a hub's.
        folder = Path(load(cached_file, "config.json")).parent
        if (folder / "adapter_config.json").is_file():
            if not find_spec("peft"):
                raise ImportError("its adapter needs the package peft")
            name = str(folder)
        tokenizer = load(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
        if template and not tokenizer.chat_template:
            file = Path(load(cached_file, "chat_template.json"))
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
        return load(_loader(config).from_pretrained, **options).to(device).eval(), tokenizer
    except Exception as error:
        raise InputError(
            f'Recapture could not load the model "{name}" on the device "{device}" ({str(error)[:200]}). '
            "Give its folder or hub name as the model."
        ) from error


def _loader(config: Any) -> Any:
    """The class of transformers that loads a model with this configuration."""
    if is_encoder(config):
        return transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


@dataclass(frozen=True)
class Tap:
    """Where in a model a site is: a module's input or output, or one head's share of it."""

    module: torch.nn.Module
    at_input: bool = False
    head: int = 0
    heads: int = 1

    def view(self, hidden: torch.Tensor) -> torch.Tensor:
        """The site's part of a hidden tensor, as (tokens, width), sharing its memory."""
        return (hidden[0] if hidden.ndim == 3 else hidden).chunk(self.heads, dim=-1)[self.head]


def blocks_of(model: Any, encoder: bool) -> torch.nn.ModuleList:
    """The list of a model's transformer blocks."""
    count = model.config.get_text_config().num_hidden_layers
    modules = (model if encoder else model.get_decoder()).modules()
    return next(each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) == count)


def find_tap(blocks: torch.nn.ModuleList, config: Any, site: str) -> Tap:
    """Finds the module of a site with a name such as `h3`, `h3.mlp` or `h3.attn.1`."""
    match = _SITE.fullmatch(site)
    if site == "h0":
        return Tap(blocks[0], at_input=True)
    if match and 1 <= int(match[1]) <= len(blocks):
        block, part, head = blocks[int(match[1]) - 1], match[2], match[3]
        if part is None:
            return Tap(block)
        layers = [
            module
            for path, module in block.named_modules()
            if _LAST[part].search(path)
            and bool(_ATTENTION.search(path)) == (part == "attn")
            and not _ELSEWHERE.search(path)
        ]
        if len(layers) == 1 and head is None:
            return Tap(layers[0])
        if len(layers) == 1 and part == "attn":
            heads = config.get_text_config().num_attention_heads
            if int(head) < heads:
                return Tap(layers[0], at_input=True, head=int(head), heads=heads)
    raise InputError(f'Recapture cannot find the site "{site}" in this model. Give the model that the study ran.')


@dataclass(frozen=True)
class Tokens:
    """Turns texts and answers into tokens, under a study's settings."""

    tokenizer: Any
    settings: dict[str, Json]
    encoder: bool

    def of(self, text: str) -> list[int]:
        """The tokens that the model reads for a text."""
        return self._encode(self._prompt(text))

    def answers(self, text: str, answers: list[str]) -> list[int]:
        """The first token of each answer, as it would follow that text."""
        prompt, gap = self._prompt(text), self.settings["answer_prefix"]
        if gap is None:
            gap = "" if self.settings["chat_template"] or prompt[-1].isspace() else " "
        place = len(self._encode(prompt))
        return [self._encode(prompt + gap + answer)[place] for answer in answers]

    def _prompt(self, text: str) -> str:
        """A text with the study's prefix, in the chat template if one is used."""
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
        """The tokenizer's ids for a text, with or without its special tokens."""
        return self.tokenizer(text, add_special_tokens=special)["input_ids"]

    def _encode(self, prompt: str) -> list[int]:
        """A prompt's tokens. A decoder's have the beginning tokens once, and no end token."""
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


class PlainModel:
    """A language model that runs one prompt at a time, without batching, padding or a cache."""

    def __init__(self, name: str, revision: str | None, settings: dict[str, Json], device: str) -> None:
        """Loads the model with that folder or hub name, under a study's settings."""
        self.settings, self.dtype = settings, getattr(torch, settings["dtype"])
        self.model, tokenizer = load_model(name, revision, self.dtype, settings["chat_template"], device)
        self.encoder = is_encoder(self.model.config)
        self.tokens = Tokens(tokenizer, settings, self.encoder)
        self.blocks = blocks_of(self.model, self.encoder)

    @property
    def tolerance(self) -> float:
        """The relative difference that another device, kernel or order of sums may make."""
        return max(5e-4, 16 * torch.finfo(self.dtype).eps)

    def run(
        self, row: dict[str, Json], sites: list[str], donor: Floats | None = None
    ) -> tuple[dict[str, Floats], Floats]:
        """Runs a row's prompt, and returns its sites and the next token's logits (none for an encoder).

        A donor is written over the sites.
        """
        seen: dict[str, Floats] = {}
        position = self.settings["position"] if row.get("position") is None else row["position"]

        def visit(site: str, tap: Tap, hidden: torch.Tensor) -> None:
            """Records a site's activations, and writes the donor over them if there is one."""
            tokens = tap.view(hidden)
            wide = tokens.cpu().double()
            seen[site] = np.array((wide.mean(dim=0) if position == "mean" else wide[position]).numpy())
            if donor is not None and position == "mean":
                tokens.copy_(wide + torch.tensor(donor - seen[site]))
            elif donor is not None:
                tokens[position] = torch.tensor(donor).to(tokens)

        def before(site: str, tap: Tap, _: object, args: Any, kwargs: Any) -> None:
            """The hook that visits a module's input."""
            visit(site, tap, args[0] if args else kwargs["hidden_states"])

        def after(site: str, tap: Tap, _: object, __: object, output: Any) -> None:
            """The hook that visits a module's output."""
            visit(site, tap, output if torch.is_tensor(output) else output[0])

        with ExitStack() as hooks, torch.no_grad():
            for site in sites:
                tap = find_tap(self.blocks, self.model.config, site)
                hooks.enter_context(
                    tap.module.register_forward_pre_hook(partial(before, site, tap), with_kwargs=True)
                    if tap.at_input
                    else tap.module.register_forward_hook(partial(after, site, tap))
                )
            tokens = torch.tensor([self.tokens.of(row["text"])], device=self.model.device)
            if self.encoder:
                self.model(input_ids=tokens)
                return seen, np.zeros(0)
            logits = self.model(input_ids=tokens, use_cache=False).logits[0, -1]
        return seen, logits.cpu().double().numpy()
