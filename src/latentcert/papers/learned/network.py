"""A pre-norm decoder-only transformer, as functions of one flat vector of weights."""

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

from latentcert.checks.arrays import Array, row_blocks
from latentcert.papers.learned.recipe import PAD, Recipe, Shape
from latentcert.workers.devices import adam_step


class Transformer:
    def __init__(self, shape: Shape, weights: Tensor) -> None:
        self._shape = shape
        layout = shape.layout()
        pieces = torch.split(weights, [math.prod(size) for size in layout.values()])
        self._parts = {name: piece.view(size) for (name, size), piece in zip(layout.items(), pieces, strict=True)}

    def residuals(self, tokens: Tensor) -> list[Tensor]:
        """The embedding, then each block's raw output. tokens (n, length) → each (n, length, width)"""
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
        return self._linear("head", self._norm("final_norm", last))

    def _attend(self, layer: int, h: Tensor) -> Tensor:
        """Written out, because the fused kernels do not promise the same gradient twice."""
        count, length, width = h.shape
        mixed = self._linear(f"{layer}.attend_in", h).view(count, length, 3, self._shape.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        future = torch.full((length, length), -math.inf, device=h.device).triu(1)
        scores = torch.add(future, query @ key.transpose(2, 3), alpha=query.shape[-1] ** -0.5)
        mean = scores.softmax(-1) @ value
        return self._linear(f"{layer}.attend_out", mean.transpose(1, 2).reshape(count, length, width))

    def _linear(self, name: str, h: Tensor) -> Tensor:
        return functional.linear(h, self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])

    def _norm(self, name: str, h: Tensor) -> Tensor:
        return functional.layer_norm(h, h.shape[-1:], self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])


def read(shape: Shape, weights: Array, tokens: Array, depth: int | None, device: torch.device) -> dict[str, Array]:
    """At each row's last token, in float32: the `answers`, and with a depth the `site`. Rows end in `PAD`s."""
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


_STATE = ("weights", "momentum", "variance")
_BETAS = (0.9, 0.98)
_CPU_SHARD = 64


def advance(recipe: Recipe, state: Mapping[str, Array] | None, steps: range, device: torch.device) -> dict[str, Array]:
    """The weights and the optimiser's moments after these steps. No state means a new model."""
    if state is None:
        first = recipe.shape.initial_weights(recipe.seed)
        state = dict(zip(_STATE, (first, np.zeros_like(first), np.zeros_like(first)), strict=True))
    weights, momentum, variance = (torch.tensor(state[name], device=device) for name in _STATE)
    decays = torch.tensor(recipe.shape.matrices(), device=device).float()
    shard = _CPU_SHARD if device.type == "cpu" else recipe.batch
    with _fixed_order(device) as each:
        for step in steps:
            shards = zip(
                *(torch.split(torch.tensor(a, device=device), shard) for a in recipe.examples(step)), strict=True
            )
            gradient = reduce(Tensor.add_, each(partial(_gradient, recipe, weights), shards))
            rate = recipe.rate(step)
            weights.addcmul_(weights, decays, value=-rate * recipe.weight_decay)
            adam_step(weights, gradient, (momentum, variance), _BETAS, step + 1, rate)
    return {name: values.cpu().numpy() for name, values in zip(_STATE, (weights, momentum, variance), strict=True)}


def _gradient(recipe: Recipe, weights: Tensor, examples: tuple[Tensor, ...]) -> Tensor:
    tokens, states, shares = examples
    leaf = weights.detach().requires_grad_()
    halved = weights.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.enable_grad(), torch.autocast("cuda" if halved else "cpu", torch.bfloat16, enabled=halved):
        model = Transformer(recipe.shape, leaf)
        logits = model.logits(model.residuals(tokens)[-1])
        losses = functional.cross_entropy(logits.flatten(0, 1), states.flatten(), reduction="none")
        loss = (losses * shares.flatten()).sum()
    return torch.autograd.grad(loss, leaf)[0]


@contextmanager
def _fixed_order(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for a batch's shards.

    Torch splits a sum by its number of threads, which would tie the rounding to the number of workers.
    So each shard gets one thread, and the cores are used by running shards side by side.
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
