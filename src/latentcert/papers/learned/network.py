"""The small transformer in torch: its forward pass and its training steps, on one flat vector of weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adamw import adamw

from latentcert.checks.arrays import Array, row_blocks
from latentcert.papers.learned.recipe import PAD, Recipe, Shape

_STATE = ("weights", "momentum", "variance")
_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
_MAX_GRADIENT_NORM = 1.0
_CPU_SHARD = 64


class Transformer:
    """A pre-norm decoder-only transformer whose parameters are views of one flat vector."""

    def __init__(self, shape: Shape, weights: Tensor) -> None:
        self._shape = shape
        layout = shape.layout()
        pieces = torch.split(weights, [math.prod(size) for size in layout.values()])
        self._parts = {name: piece.view(size) for (name, size), piece in zip(layout.items(), pieces, strict=True)}

    def residuals(self, tokens: Tensor) -> list[Tensor]:
        """The residual stream after the embedding and each block. tokens (n, length) → each (n, length, width)"""
        table = self._parts["tokens"]
        # A product's gradient is summed in a fixed order on every device; a look-up's need not be.
        chosen = (tokens[..., None] == torch.arange(len(table), device=tokens.device)).to(table.dtype)
        stream = [chosen @ table + self._parts["positions"][: tokens.shape[1]]]
        for layer in range(self._shape.layers):
            h = stream[-1] + self._attend(layer, self._norm(f"{layer}.attend_norm", stream[-1]))
            inner = functional.gelu(self._linear(f"{layer}.mix_in", self._norm(f"{layer}.mix_norm", h)))
            stream.append(h + self._linear(f"{layer}.mix_out", inner))
        return stream

    def logits(self, last: Tensor) -> Tensor:
        """The logits over states, from the last block's output."""
        return self._linear("head", self._norm("final_norm", last))

    def _attend(self, layer: int, h: Tensor) -> Tensor:
        """The output of one block's causal multi-head self-attention. h (n, length, width)"""
        # Written out, because the fused kernels do not promise the same gradient twice.
        count, length, width = h.shape
        mixed = self._linear(f"{layer}.attend_in", h).view(count, length, 3, self._shape.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        future = torch.full((length, length), -math.inf, device=h.device).triu(1)
        scores = torch.add(future, query @ key.transpose(2, 3), alpha=query.shape[-1] ** -0.5)
        mean = scores.softmax(-1) @ value
        return self._linear(f"{layer}.attend_out", mean.transpose(1, 2).reshape(count, length, width))

    def _linear(self, name: str, h: Tensor) -> Tensor:
        """Apply the linear layer of this name."""
        return functional.linear(h, self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])

    def _norm(self, name: str, h: Tensor) -> Tensor:
        """Apply the layer norm of this name."""
        return functional.layer_norm(h, h.shape[-1:], self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])


def read(shape: Shape, weights: Array, tokens: Array, depth: int | None, device: torch.device) -> dict[str, Array]:
    """Run the model in float32 on rows of tokens, and return what it computes at each row's last token.

    `answers` is the predicted state. With a depth, `site` is the residual stream there. Rows may end in `PAD`s.
    """
    model = Transformer(shape, torch.tensor(weights, device=device))
    lengths = (tokens != PAD).sum(axis=1)
    answers = np.empty(len(tokens), np.int64)
    site = np.empty((len(tokens), 0 if depth is None else shape.width), np.float32)
    with torch.inference_mode():
        for length in np.unique(lengths):
            same = np.flatnonzero(lengths == length)
            for block in row_blocks(len(same), int(length) * max(shape.width, shape.states)):
                rows = same[block]
                stream = model.residuals(torch.tensor(tokens[rows, :length], device=device))
                answers[rows] = model.logits(stream[-1][:, -1]).argmax(-1).cpu().numpy()
                if depth is not None:
                    site[rows] = stream[depth][:, -1].cpu().numpy()
    return {"answers": answers} | ({} if depth is None else {"site": site})


def advance(recipe: Recipe, state: Mapping[str, Array] | None, steps: range, device: torch.device) -> dict[str, Array]:
    """Train for these steps, and return the weights and AdamW's moments. With no state, start from a new model."""
    if state is None:
        first = recipe.shape.initial_weights(recipe.seed)
        state = dict(zip(_STATE, (first, np.zeros_like(first), np.zeros_like(first)), strict=True))
    weights, momentum, variance = (torch.tensor(state[name], device=device) for name in _STATE)
    decays = torch.tensor(recipe.shape.matrices(), device=device).float()
    shard = _CPU_SHARD if device.type == "cpu" else recipe.batch
    with _shard_mapper(device) as map_shards:
        for step in steps:
            shards = [torch.split(torch.tensor(array, device=device), shard) for array in recipe.examples(step)]
            gradient = reduce(Tensor.add_, map_shards(partial(_gradient, recipe, weights), *shards))
            gradient /= (gradient.norm() / _MAX_GRADIENT_NORM).clamp(min=1)
            rate, done = recipe.rate(step), torch.tensor(float(step), device=device)
            # AdamW would decay all of the flat vector, and only the matrices should shrink.
            weights.addcmul_(weights, decays, value=-rate * recipe.weight_decay)
            # The functional form takes the moments and the step as arguments, so resuming needs no other state.
            adamw([weights], [gradient], [momentum], [variance], [], [done], lr=rate, weight_decay=0.0, **_ADAMW)
    return {name: values.cpu().numpy() for name, values in zip(_STATE, (weights, momentum, variance), strict=True)}


def _gradient(recipe: Recipe, weights: Tensor, tokens: Tensor, states: Tensor, shares: Tensor) -> Tensor:
    """The gradient, by the flat weights, of the cross-entropy on some examples, weighted by `shares`."""
    leaf = weights.detach().requires_grad_()
    use_bfloat16 = weights.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.enable_grad(), torch.autocast("cuda" if use_bfloat16 else "cpu", torch.bfloat16, enabled=use_bfloat16):
        model = Transformer(recipe.shape, leaf)
        logits = model.logits(model.residuals(tokens)[-1])
        losses = functional.cross_entropy(logits.flatten(0, 1), states.flatten(), reduction="none")
        loss = (losses * shares.flatten()).sum()
    return torch.autograd.grad(loss, leaf)[0]


@contextmanager
def _shard_mapper(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """Give a `map` over a batch's shards whose results do not depend on the number of threads.

    Torch splits a sum by its number of threads, which would tie the rounding to the number of workers. So each shard
    gets one thread, and the cores are used by running shards side by side.
    """
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        if cores == 1 or device.type != "cpu":
            yield map
        else:
            with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                yield pool.map
    finally:
        torch.set_num_threads(cores)
