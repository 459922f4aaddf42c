"""AdamW on the small transformer. Where training pauses, and on how many cores it runs, changes no bit."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentcert.models.adam import adam_step
from latentcert.models.transformer.network import Transformer
from latentcert.models.transformer.recipe import Recipe
from latentcert.schema.base import Array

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
