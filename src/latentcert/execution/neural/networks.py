"""The executor and compiler networks, as functions of named weights."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import linear, silu

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.execution.parts import Script
from latentcert.execution.settings import OwnStep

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


HEAD_WIDTH = 64
_MOST_CORNER_RANK = 5
_LOG_GAIN = 3.0
"""Bounds a factor's log-scale, which keeps the posterior's Cholesky factor safe in float32."""


class Factor(NamedTuple):
    """What evidence says of θ: the Gaussian likelihood with information Λ and natural mean Λ · centre."""

    centre: Tensor
    """(n, rank)"""
    information: Tensor
    """(n, rank, rank)"""


def new_compiler(rng: np.random.Generator, kind: str, inputs: int, rank: int, columns: int) -> dict[str, Array]:
    outputs = {"point": rank, "diagonal": 2 * rank, "full": rank + columns + rank * columns}[kind]
    return new_gru(rng, inputs) | new_mlp(rng, STATE, HEAD_WIDTH, outputs)


def encode(weights: Weights, sequences: Tensor) -> Tensor:
    return gru(weights, sequences)[-1]


def factor(weights: Weights, kind: str, sequences: Tensor, rank: int) -> Factor:
    """A point compiler's information is zero and is not used."""
    head = mlp(weights, encode(weights, sequences))
    centre, rest = head[:, :rank], head[:, rank:]
    if kind == "point":
        return Factor(centre, centre.new_zeros(len(centre), rank, rank))
    columns = rank if kind == "diagonal" else rest.shape[1] // (rank + 1)
    gains = torch.exp(_LOG_GAIN * torch.tanh(rest[:, :columns] / _LOG_GAIN))
    if kind == "diagonal":
        return Factor(centre, torch.diag_embed(gains.square()))
    root = rest[:, columns:].reshape(-1, rank, columns) * gains[:, None]
    return Factor(centre, root @ root.mT)


def posterior(factors: Sequence[Factor]) -> tuple[Tensor, Tensor]:
    """The product of the factors and the prior N(0, I): its mean (n, rank) and covariance (n, rank, rank)."""
    centre = factors[0].centre
    precision = torch.eye(centre.shape[1], dtype=centre.dtype, device=centre.device)
    natural = torch.zeros_like(centre)[..., None]
    for each in factors:
        precision, natural = precision + each.information, natural + each.information @ each.centre[..., None]
    covariance = torch.linalg.inv_ex(precision).inverse
    return (covariance @ natural)[..., 0], covariance


def standard_nodes(rank: int) -> Floats:
    """Equally weighted points with mean 0 and covariance I: a cube's corners, or at high rank ±√rank on each axis."""
    if rank <= _MOST_CORNER_RANK:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=rank)))
    return np.sqrt(rank) * np.vstack([-np.eye(rank), np.eye(rank)])


def nodes(kind: str, factors: Sequence[Factor]) -> Tensor:
    """The fused belief as points: (n, nodes, rank). Point compilers fuse to the mean of their points."""
    if kind == "point":
        return torch.stack([each.centre for each in factors]).mean(dim=0)[:, None]
    mean, covariance = posterior(factors)
    return mean[:, None] + mean.new_tensor(standard_nodes(mean.shape[1])) @ torch.linalg.cholesky_ex(covariance).L.mT


Executor = Callable[[Tensor], Tensor]
"""θ (n, rank) → standardised responses (n, width)."""

BOUND = 1e4
"""Standardised states are clipped here, so that an unstable executor scores badly and stays finite."""
_BLOCK = 512


def executor_of(
    fitted: Bundle, script: Script, own: OwnStep | None, device: str = "cpu", dtype: torch.dtype = torch.float64
) -> Executor:
    weights = tensors(fitted.under("executor"), device, dtype)
    if fitted.facts["executor"] == "program":
        reader = WordReader(script, fitted.facts["primitives"], fitted.facts["readout"], device, dtype)
        return lambda theta: reader(weights, theta)

    # Changes of units are made in float64, where a large offset costs no digits.
    mean, gain = fitted.arrays["state/mean"], fitted.arrays["state/gain"]
    readout, parents, _, read = fitted.under("readout"), *script.tree
    history = fitted.facts.get("history", 1)
    actions, observables = script.recent_actions(history), len(mean)
    start, spread, slope, offset, inputs = (
        tensor(array, device, dtype)
        for array in (
            np.tile((fitted.arrays["state/start"] - mean) * gain, history),
            fitted.arrays["state/spread"],
            readout["gain"] / gain,
            (mean - readout["mean"]) * readout["gain"],
            (actions - fitted.arrays["action/mean"]) * fitted.arrays["action/gain"],
        )
    )

    def advance(state: Tensor, step: int, theta: Tensor) -> Tensor:
        """A state is the last observations side by side, the oldest first."""
        if own is None:
            x = torch.cat([state, inputs[step].flatten().expand(len(theta), -1), theta], dim=1)
            following = state[:, -observables:] + spread * mlp(weights, x)
        else:
            seen = state.numpy().reshape(len(theta), history, observables) / gain + mean
            taken, shown = np.tile(actions[step], (len(theta), 1, 1)), np.s_[:] if history > 1 else np.s_[:, 0]
            answer = own(seen[shown], taken[shown], theta.numpy())
            following = torch.from_numpy((answer - mean) * gain)
        return torch.cat([state[:, observables:], following], dim=1) if history > 1 else following

    kept = set(read) | {parent for step, parent in enumerate(parents) if parent != step - 1}

    def execute(theta: Tensor) -> Tensor:
        states = {-1: (state := start.expand(len(theta), -1))}
        for step, parent in enumerate(parents):
            state = advance(state if parent == step - 1 else states[parent], step, theta).clamp(-BOUND, BOUND)
            if step in kept:
                states[step] = state
        return (torch.stack([states[step][:, -observables:] for step in read], dim=1) * slope + offset).flatten(1)

    return execute


def run(executor: Executor, theta: Floats, device: str = "cpu", dtype: torch.dtype = torch.float64) -> Floats:
    """Without gradients, in blocks that stay in the processor's cache. θ (..., rank) → (..., width)"""
    distinct, index = np.unique(theta.reshape(-1, theta.shape[-1]), axis=0, return_inverse=True)
    size = _BLOCK if device == "cpu" else len(distinct)
    with torch.inference_mode():
        blocks = [executor(block).cpu().numpy() for block in torch.split(tensor(distinct, device, dtype), size)]
    return np.concatenate(blocks, dtype=np.float64)[index.ravel()].reshape(*theta.shape[:-1], -1)


class WordReader:
    """Predicts whole readouts from a word's primitives and a context: θ, or for `direct` the encoded evidence."""

    def __init__(self, script: Script, primitives: Sequence[str], readout: int, device: str, dtype: torch.dtype):
        words = [[primitives.index(name) for name in word.split()] for word in script.words]
        tokens = np.zeros((len(words), max(map(len, words)), len(primitives)))
        for row, word in zip(tokens, words, strict=True):
            row[np.arange(len(word)), word] = 1
        self._tokens, self._readout = tensor(tokens, device, dtype), readout
        ends = [(len(word) - 1) * len(words) + index for index, word in enumerate(words)]
        # A readout longer than any in training repeats the last step that the network can give.
        steps = [i * readout + min(step, readout - 1) for i, size in enumerate(script.readouts) for step in range(size)]
        self._ends, self._steps = (torch.tensor(index, device=device) for index in (ends, steps))

    def __call__(self, weights: Weights, context: Tensor) -> Tensor:
        words = torch.cat(gru(weights, self._tokens, "word")).index_select(0, self._ends)
        inputs = torch.cat([words.expand(len(context), -1, -1), context[:, None].expand(-1, len(words), -1)], dim=2)
        readouts = mlp(weights, inputs).reshape(len(context), len(words) * self._readout, -1)
        return readouts.index_select(1, self._steps).flatten(1)
