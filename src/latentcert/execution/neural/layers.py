"""The two kinds of network, as functions of named weights. A matrix is (outputs, inputs)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import linear, silu

from latentcert.schema.base import Array

Weights = Mapping[str, Tensor]
STATE = 32
"""The size of every GRU's state."""


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums then have one order, so no result depends on the number of workers. Networks this small lose nothing."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def tensor(array: Array, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(np.asarray(array), dtype=dtype, device=device)


def tensors(arrays: Mapping[str, Array], device: str = "cpu", dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    return {name: tensor(array, device, dtype) for name, array in arrays.items()}


def _drawn(rng: np.random.Generator, fan: int, *shape: int) -> Array:
    return (rng.uniform(-1, 1, shape) / np.sqrt(fan)).astype(np.float32)


def new_mlp(rng: np.random.Generator, inputs: int, width: int, outputs: int) -> dict[str, Array]:
    weights = {"mlp/skip": np.zeros((outputs, inputs), np.float32)}
    for layer, (fan, size) in enumerate([(inputs, width), (width, width), (width, outputs)], start=1):
        weights |= {f"mlp/w{layer}": _drawn(rng, fan, size, fan), f"mlp/b{layer}": _drawn(rng, fan, size)}
    return weights


def mlp(weights: Weights, x: Tensor) -> Tensor:
    """Two hidden layers beside a linear path, which carries what is linear beyond the range seen in training."""
    hidden = silu(linear(x, weights["mlp/w1"], weights["mlp/b1"]))
    hidden = silu(linear(hidden, weights["mlp/w2"], weights["mlp/b2"]))
    return linear(hidden, weights["mlp/w3"], weights["mlp/b3"]) + linear(x, weights["mlp/skip"])


def new_gru(rng: np.random.Generator, inputs: int, name: str = "gru") -> dict[str, Array]:
    shapes = {"wx": (3 * STATE, inputs), "wh": (3 * STATE, STATE), "bx": (3 * STATE,), "bh": (3 * STATE,)}
    return {f"{name}/{key}": _drawn(rng, max(STATE, inputs), *shape) for key, shape in shapes.items()}


def gru(weights: Weights, sequences: Tensor, name: str = "gru") -> list[Tensor]:
    """The state after each step, from a state of zeros. sequences (n, steps, inputs) → steps × (n, STATE)"""
    cell = [weights[f"{name}/{key}"] for key in ("wx", "wh", "bx", "bh")]
    states = [sequences.new_zeros(len(sequences), STATE)]
    for inputs in sequences.unbind(1):
        states.append(torch.gru_cell(inputs, states[-1], *cell))
    return states[1:]
