"""A model that the user has loaded. It is described from memory, and left as it was found."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from latentcert.models.language.anatomy import unwrapped
from latentcert.models.language.checkpoint import Address
from latentcert.schema.errors import InputError
from latentcert.work.digests import json_digest

_NOT_CONTENT = ("_name_or_path", "transformers_version", "architectures")
_SAMPLE_TOKENS = 3
"""So few that even a toy model has the tokens and the positions."""


def _text_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}|{tuple(tensor.shape)}|".encode())
    digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _config_content(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): _config_content(value) for key, value in config.items() if key not in _NOT_CONTENT}


def _tokenizer_content(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call of a tokenizer overwrites its padding and truncation.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    return [rules, tokenizer.special_tokens_map, tokenizer.chat_template]


def is_hooked(model: Any) -> bool:
    """Whether the user's own code runs inside the model. No hash can stand for that."""
    for module in model.modules():
        # Transformers leaves idle hooks of its own after a call with output_hidden_states.
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                return True
        # A device_map replaces `forward` too, but only to move tensors.
        if "forward" in vars(module) and type(getattr(module, "_hf_hook", None)).__name__ != "AlignDevicesHook":
            return True
    return False


class Borrowed:
    """The counterpart of a `Checkpoint`. The model keeps its own device and dtype."""

    revision = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        config: Any = getattr(model, "config", None)
        if not hasattr(config, "get_text_config") or config.is_encoder_decoder:
            raise InputError(
                f"The model is a {type(model).__name__}, not a Hugging Face causal language model or encoder. Load "
                "one with AutoModelForCausalLM or AutoModel, or give its activations as arrays."
            )
        if not hasattr(tokenizer, "special_tokens_map"):
            raise InputError(f"The tokenizer is a {type(tokenizer).__name__}. Load one with AutoTokenizer.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError(
                "Some of the model's weights are offloaded, or were never loaded, so they cannot be hashed. "
                'Load it whole, perhaps with dtype="bfloat16", or capture its activations yourself.'
            )
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.skeleton = unwrapped(model)
        self._stamp: list[tuple[int, int]] | None = None
        self._digests: dict[str, str] = {}

    @property
    def dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def digests(self) -> dict[str, str]:
        """Hashed again whenever torch has seen a weight change, as in a step of training."""
        state = self.model.state_dict()
        stamp = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in state.values()]
        if stamp != self._stamp:
            self._stamp = stamp
            self._digests = {
                "weights": json_digest({name: _tensor_digest(tensor) for name, tensor in state.items()}),
                "config": _text_digest(_config_content(self.config.to_dict())),
                "tokenizer": _text_digest(_tokenizer_content(self.tokenizer)),
            }
        return self._digests

    @property
    def hooked(self) -> bool:
        return is_hooked(self.model)

    @property
    def address(self) -> Address:
        content = [self.digests["weights"], self.digests["config"], None if self.hooked else self._sample_digest()]
        return Address("", None, self.dtype, json_digest(content))

    def _sample_digest(self) -> str:
        """Of one small pass. It shows what the weights do not, such as an adapter that is switched off."""
        ids = torch.arange(_SAMPLE_TOKENS, device=self.model.device)[None]
        with evaluating(self.model):
            return _tensor_digest(self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0])


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout, no gradients and no caller's autocast. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True
