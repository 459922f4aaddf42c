"""Loads a study's model for recapture."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from latentcert.errors import InputError


def is_encoder(config: Any) -> bool:
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or getattr(config.get_text_config(), "use_bidirectional_attention", False) is True


def load_model(name: str, revision: str | None, dtype: torch.dtype, template: bool, device: str) -> tuple[Any, Any]:
    """The model and its tokenizer, which has a chat template if one is asked for."""
    revision = revision or "main"

    def load(loader: Callable[..., Any], *file: str, **more: Any) -> Any:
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
    if is_encoder(config):
        return transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText
