"""When prompts may not share tokens: the cases known from a model's description, and the test of the rest."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import nn

from latentcert.models.language.anatomy import is_encoder
from latentcert.models.language.borrowed import is_hooked
from latentcert.models.language.job import Outputs
from latentcert.schema.base import Array

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size")


def obstacle(model: Any, longest: int) -> str | None:
    """Why a tree mask would give wrong results for prompts of up to `longest` tokens, if that is known."""
    config = model.config.get_text_config()
    if is_encoder(config):
        return "each of the model's tokens sees the whole text"
    kinds = set(getattr(config, "layer_types", None) or [])
    if getattr(model, "_is_stateful", False) or kinds - _ATTENTION:
        return "the model has recurrent or convolutional layers"
    if getattr(config, "alibi", False) or "position_ids" not in inspect.signature(model.forward).parameters:
        return "the model takes no token positions"
    if "local" in getattr(config, "attention_layers", []):
        return "the model's local attention ignores token positions"
    for name in _WINDOWS:
        window = getattr(config, name, None)
        if window and window < longest and kinds != {"full_attention"}:
            return f"the model's attention window of {window} tokens is shorter than a prompt"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0):
        return "the model encodes positions differently in long prompts"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask"
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        return "the model's head is not a linear layer"
    if is_hooked(model):
        # A hook that acts on "the last token" would meet one prompt's alone, and the self-check might sample that one.
        return "the model has hooks or a replaced forward method"
    return None


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that a change in the order of sums can explain."""
    return max(5e-5, 8 * torch.finfo(dtype).eps)


def disagreement(fast: Outputs, rows: Array, plain: Outputs) -> float:
    """The largest relative distance between `rows` of the fast outputs and their plain counterparts."""
    pairs = [(fast.activations[site][rows], values, 1e-30) for site, values in plain.activations.items()]
    # A few logits can all be near zero by chance, while their rounding is not.
    pairs.append((fast.logits[rows], plain.logits, 1.0))
    with np.errstate(invalid="ignore"):
        distances = [
            np.linalg.norm(got.astype(float) - want, axis=1)
            / np.maximum(np.linalg.norm(want.astype(float), axis=1), floor)
            for got, want, floor in pairs
        ]
    return float(np.nan_to_num(distances, nan=np.inf).max())
