"""A plain forward pass of one prompt, with one hook. Only recapture imports it, so the rest needs no torch."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers

from latentcert.schema.base import Floats, Json
from latentcert.schema.errors import InputError


class PlainModel:
    def __init__(self, name: str, revision: str | None, settings: dict[str, Json], device: str) -> None:
        self.settings, options = settings, {"revision": revision or "main", "trust_remote_code": False}

        def load(loader: Any, **more: Any) -> Any:
            try:
                return loader.from_pretrained(name, local_files_only=True, **options, **more)
            except OSError:
                return loader.from_pretrained(name, **options, **more)

        try:
            config = load(transformers.AutoConfig)
            causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            loader = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
            self.tokenizer = load(transformers.AutoTokenizer)
            self.dtype = getattr(torch, settings["dtype"])
            self.model = load(loader, dtype=self.dtype, attn_implementation="eager").to(device).eval()
        except Exception as error:
            raise InputError(
                f'Recapture could not load the model "{name}" on the device "{device}" ({str(error)[:200]}). '
                "Give its folder or hub name as the model."
            ) from error
        count = config.get_text_config().num_hidden_layers
        stacks = (module for module in self.model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
        self.blocks = next(stack for stack in stacks if len(stack) == count)

    @property
    def tolerance(self) -> float:
        """The relative difference that another device, kernel or order of sums may make."""
        return max(5e-4, 16 * torch.finfo(self.dtype).eps)

    def _prompt(self, text: str) -> str:
        text = self.settings["prefix"] + text
        if not self.settings["chat_template"]:
            return text
        switch = {} if self.settings["thinking"] is None else {"enable_thinking": self.settings["thinking"]}
        message = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True, **switch)

    def _tokens(self, prompt: str) -> list[int]:
        return self.tokenizer(prompt, add_special_tokens=not self.settings["chat_template"])["input_ids"]

    def answer_tokens(self, text: str, answers: list[str]) -> list[int]:
        prompt, gap = self._prompt(text), self.settings["answer_prefix"]
        if gap is None:
            gap = "" if self.settings["chat_template"] or prompt[-1].isspace() else " "
        return [self._tokens(prompt + gap + answer)[len(self._tokens(prompt))] for answer in answers]

    def run(self, text: str, sites: list[str], donor: Floats | None = None) -> tuple[dict[str, Floats], Floats]:
        """The sites, and the next token's logits. A donor is written over the sites."""
        seen: dict[str, Floats] = {}
        position = self.settings["position"]

        def visit(site: str, hidden: torch.Tensor) -> None:
            seen[site] = hidden[0, position].double().cpu().numpy()
            if donor is not None:
                hidden[0, position] = torch.tensor(donor).to(hidden)

        def after(site: str) -> Callable[..., None]:
            return lambda _, __, output: visit(site, output if torch.is_tensor(output) else output[0])

        def before(_: object, args: Any, kwargs: Any) -> None:
            visit("h0", args[0] if args else kwargs["hidden_states"])

        with ExitStack() as hooks, torch.no_grad():
            for site in sites:
                if site == "h0":
                    hooks.enter_context(self.blocks[0].register_forward_pre_hook(before, with_kwargs=True))
                else:
                    hooks.enter_context(self.blocks[int(site[1:]) - 1].register_forward_hook(after(site)))
            tokens = torch.tensor([self._tokens(self._prompt(text))], device=self.model.device)
            logits = self.model(input_ids=tokens, use_cache=False).logits[0, -1]
        return seen, np.asarray(logits.double().cpu())
