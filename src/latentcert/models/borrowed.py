"""A model that the user has loaded. It is described from memory, and left as it was found."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from latentcert.models.checkpoint import Address
from latentcert.work.digests import json_digest

_NOT_CONTENT = ("_name_or_path", "transformers_version", "architectures")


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


class Borrowed:
    """The counterpart of a `Checkpoint`. The model keeps its own device and dtype."""

    revision = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, model.config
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
    def address(self) -> Address:
        digests = self.digests
        return Address("", None, self.dtype, json_digest([digests["weights"], digests["config"]]))


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
