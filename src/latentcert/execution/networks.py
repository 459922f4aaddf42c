"""The networks of the execution certificate, as functions of named weights.

A *compiler* turns one sensor's evidence into a belief about an entity's coordinate θ. The *executor* turns θ and a word
into the entity's response.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, silu

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.execution.own_executor import OwnExecutor
from latentcert.execution.parts import BOUND, Script
from latentcert.execution.state_space import readout_terms

Weights = Mapping[str, Tensor]
"""A network's weights, by the names that they are stored under."""
STATE = 32
"""The size of every GRU's state."""
HEAD_WIDTH = 64
_MOST_CORNER_RANK, _LEAST_PAIRS = 5, 16
_LOG_GAIN = 3.0
"""The bound on a likelihood's log-scale, which keeps the posterior's Cholesky factor safe in float32."""
Executor = Callable[[Tensor], Tensor]
"""A function from coordinates θ (n, rank) to standardised responses (n, width)."""
_BLOCK = 512


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread, so that sums have one order and results do not depend on the workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def tensor(array: Array, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Copy an array into a tensor."""
    return torch.tensor(np.asarray(array), dtype=dtype, device=device)


def tensors(arrays: Mapping[str, Array], device: str = "cpu", dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Copy named arrays into tensors of the same names."""
    return {name: tensor(array, device, dtype) for name, array in arrays.items()}


def _uniform_weights(rng: np.random.Generator, fan: int, *shape: int) -> Array:
    """Draw first weights of this shape, uniformly within ±1/√fan."""
    return (rng.uniform(-1, 1, shape) / np.sqrt(fan)).astype(np.float32)


def new_mlp(rng: np.random.Generator, inputs: int, width: int, outputs: int) -> dict[str, Array]:
    """Draw the first weights of a perceptron with two hidden layers. Its linear path starts at zero."""
    weights = {"mlp/skip": np.zeros((outputs, inputs), np.float32)}
    for layer, (fan, size) in enumerate([(inputs, width), (width, width), (width, outputs)], start=1):
        weights |= {
            f"mlp/w{layer}": _uniform_weights(rng, fan, size, fan),
            f"mlp/b{layer}": _uniform_weights(rng, fan, size),
        }
    return weights


def mlp(weights: Weights, x: Tensor) -> Tensor:
    """Apply a perceptron with two hidden layers, beside a linear path that extrapolates beyond the training range."""
    hidden = silu(linear(x, weights["mlp/w1"], weights["mlp/b1"]))
    hidden = silu(linear(hidden, weights["mlp/w2"], weights["mlp/b2"]))
    return linear(hidden, weights["mlp/w3"], weights["mlp/b3"]) + linear(x, weights["mlp/skip"])


def new_gru(rng: np.random.Generator, inputs: int, name: str = "gru") -> dict[str, Array]:
    """Draw the first weights of a GRU, with `name` before each of their names."""
    shapes = {"wx": (3 * STATE, inputs), "wh": (3 * STATE, STATE), "bx": (3 * STATE,), "bh": (3 * STATE,)}
    return {f"{name}/{key}": _uniform_weights(rng, max(STATE, inputs), *shape) for key, shape in shapes.items()}


def gru(weights: Weights, sequences: Tensor, name: str = "gru") -> list[Tensor]:
    """Run a GRU over sequences (n, steps, inputs) from a state of zeros, and list its state after each step."""
    cell = [weights[f"{name}/{key}"] for key in ("wx", "wh", "bx", "bh")]
    states = [sequences.new_zeros(len(sequences), STATE)]
    for inputs in sequences.unbind(1):
        states.append(torch.gru_cell(inputs, states[-1], *cell))
    return states[1:]


class Likelihood(NamedTuple):
    """What one sensor's evidence says of θ: a Gaussian likelihood, given by its centre and information matrix."""

    centre: Tensor
    """(n, rank)"""
    information: Tensor
    """(n, rank, rank)"""


def new_compiler(rng: np.random.Generator, kind: str, inputs: int, rank: int, columns: int) -> dict[str, Array]:
    """Draw the first weights of a compiler of the kind "point", "diagonal" or "full": a GRU and its head."""
    outputs = {"point": rank, "diagonal": 2 * rank, "full": rank + columns + rank * columns}[kind]
    return new_gru(rng, inputs) | new_mlp(rng, STATE, HEAD_WIDTH, outputs)


def encode(weights: Weights, sequences: Tensor) -> Tensor:
    """The last state of a compiler's GRU, which is its representation of the evidence: (n, STATE)."""
    return gru(weights, sequences)[-1]


def likelihood(weights: Weights, kind: str, sequences: Tensor, rank: int) -> Likelihood:
    """Run a compiler on evidence, and return what it says of θ. A point compiler's information is zero."""
    head = mlp(weights, encode(weights, sequences))
    centre, rest = head[:, :rank], head[:, rank:]
    if kind == "point":
        return Likelihood(centre, centre.new_zeros(len(centre), rank, rank))
    columns = rank if kind == "diagonal" else rest.shape[1] // (rank + 1)
    gains = torch.exp(_LOG_GAIN * torch.tanh(rest[:, :columns] / _LOG_GAIN))
    if kind == "diagonal":
        return Likelihood(centre, torch.diag_embed(gains.square()))
    root = rest[:, columns:].reshape(-1, rank, columns) * gains[:, None]
    return Likelihood(centre, root @ root.mT)


def posterior(likelihoods: Sequence[Likelihood]) -> tuple[Tensor, Tensor]:
    """Multiply likelihoods with the prior N(0, I), and return the mean (n, rank) and covariance (n, rank, rank)."""
    centre = likelihoods[0].centre
    precision = torch.eye(centre.shape[1], dtype=centre.dtype, device=centre.device)
    natural = torch.zeros_like(centre)[..., None]
    for each in likelihoods:
        precision, natural = precision + each.information, natural + each.information @ each.centre[..., None]
    covariance = torch.linalg.inv_ex(precision).inverse
    return (covariance @ natural)[..., 0], covariance


@cache
def standard_nodes(rank: int, corners: bool = True) -> Floats:
    """Equally weighted points with mean 0 and covariance I, at which a belief is executed.

    The paper's are a cube's corners; at high rank, ±√rank on each axis. Those take few values along an axis, which
    moves an energy score by more than a modest sensor does. So without `corners` they are spread as a normal sample is.
    """
    if not corners:
        pairs = max(_LEAST_PAIRS, 1 << (rank - 1).bit_length())
        half = scipy.special.ndtri(scipy.stats.qmc.Sobol(rank, rng=0).random(pairs))
        whitened = scipy.linalg.polar(half)[0] * np.sqrt(pairs)
        return np.vstack([-whitened, whitened])
    if rank <= _MOST_CORNER_RANK:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=rank)))
    return np.sqrt(rank) * np.vstack([-np.eye(rank), np.eye(rank)])


def nodes(kind: str, likelihoods: Sequence[Likelihood], corners: bool = True) -> Tensor:
    """Fuse likelihoods into a belief, given as points (n, nodes, rank). Point compilers fuse to their mean."""
    if kind == "point":
        return torch.stack([each.centre for each in likelihoods]).mean(dim=0)[:, None]
    mean, covariance = posterior(likelihoods)
    standard = mean.new_tensor(standard_nodes(mean.shape[1], corners))
    return mean[:, None] + standard @ torch.linalg.cholesky_ex(covariance).L.mT


def build_executor(
    fitted: Bundle, script: Script, own: OwnExecutor | None, device: str = "cpu", dtype: torch.dtype = torch.float64
) -> Executor:
    """Build the function from θ to the standardised responses to a script, from fitted weights or a user's step."""
    if own is not None:
        return lambda theta: torch.from_numpy(own.responses(fitted, script, theta.numpy()))
    if fitted.facts["executor"] == "state_space":
        return _polynomial(tensor(readout_terms(fitted.under("executor"), script), device, dtype))
    weights = tensors(fitted.under("executor"), device, dtype)
    if fitted.facts["executor"] == "program":
        network = ProgramNetwork(script, fitted.facts["primitives"], fitted.facts["readout"], device, dtype)
        return lambda theta: network(weights, theta)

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
        """Take one step of the script. A state is the last observations side by side, the oldest first."""
        x = torch.cat([state, inputs[step].flatten().expand(len(theta), -1), theta], dim=1)
        following = state[:, -observables:] + spread * mlp(weights, x)
        return torch.cat([state[:, observables:], following], dim=1) if history > 1 else following

    kept = set(read) | {parent for step, parent in enumerate(parents) if parent != step - 1}

    def execute(theta: Tensor) -> Tensor:
        """Roll every θ through the script's tree of steps, and return the standardised readouts."""
        state = start.expand(len(theta), -1)
        states = {-1: state}
        for step, parent in enumerate(parents):
            state = advance(state if parent == step - 1 else states[parent], step, theta).clamp(-BOUND, BOUND)
            if step in kept:
                states[step] = state
        return (torch.stack([states[step][:, -observables:] for step in read], dim=1) * slope + offset).flatten(1)

    return execute


def _polynomial(coefficients: Tensor) -> Executor:
    """The executor whose response is a sum over the state-space executor's `terms` of θ, with these coefficients."""

    def execute(theta: Tensor) -> Tensor:
        """Weigh 1, each coordinate and each product of two."""
        left, right = torch.triu_indices(theta.shape[1], theta.shape[1], device=theta.device)
        terms = torch.cat([torch.ones_like(theta[:, :1]), theta, theta[:, left] * theta[:, right]], dim=1)
        return terms[:, : len(coefficients)] @ coefficients

    return execute


def execute_in_blocks(
    executor: Executor, theta: Floats, device: str = "cpu", dtype: torch.dtype = torch.float64
) -> Floats:
    """Apply an executor to an array θ (..., rank), without gradients and in blocks that fit the CPU's cache."""
    distinct, index = np.unique(theta.reshape(-1, theta.shape[-1]), axis=0, return_inverse=True)
    size = _BLOCK if device == "cpu" else len(distinct)
    with torch.inference_mode():
        blocks = [executor(block).cpu().numpy() for block in torch.split(tensor(distinct, device, dtype), size)]
    return np.concatenate(blocks, dtype=np.float64)[index.ravel()].reshape(*theta.shape[:-1], -1)


class ProgramNetwork:
    """Predicts whole readouts at once from a word's primitives and a context: θ, or the encoded evidence."""

    def __init__(self, script: Script, primitives: Sequence[str], readout: int, device: str, dtype: torch.dtype):
        """Encode the script's words as one-hot primitives. `readout` is the most steps the network gives."""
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
        """Predict the standardised responses (n, width) to the script for contexts (n, inputs)."""
        words = torch.cat(gru(weights, self._tokens, "word")).index_select(0, self._ends)
        inputs = torch.cat([words.expand(len(context), -1, -1), context[:, None].expand(-1, len(words), -1)], dim=2)
        readouts = mlp(weights, inputs).reshape(len(context), len(words) * self._readout, -1)
        return readouts.index_select(1, self._steps).flatten(1)


def table_executor(table: dict[str, Array], device: str = "cpu", dtype: torch.dtype = torch.float32) -> Executor:
    """Build a fast stand-in for the executor, which interpolates a table of its responses on a grid of θ.

    It gives the response's coordinates on the table's axes, and clips θ to the table's box.

    Along each axis it is the cubic through the four nearest grid points. Being local, it confines the error from a
    kink in the executor, or from a wild corner of the box, which a global polynomial spreads everywhere.
    """
    low, high, values = (tensor(table[name], device, dtype) for name in ("low", "high", "values"))
    size, rank, rows = len(values), len(low), values.flatten(0, -2)
    strides = size ** np.arange(rank)[::-1]
    stencil = torch.tensor(np.array(list(itertools.product(range(4), repeat=rank))) @ strides, device=device)
    steps = torch.tensor(strides.copy(), device=device)

    def execute(theta: Tensor) -> Tensor:
        """Interpolate the table at each θ (n, rank)."""
        place = ((theta - low) / (high - low)).nan_to_num().clamp(0, 1) * (size - 1)
        first = (place.detach().floor() - 1).clamp(0, size - 4)
        a, b, c, d = (place - first - point for point in range(4))
        weights, *others = torch.stack([-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6], dim=2).unbind(1)
        for other in others:
            weights = (weights[:, :, None] * other[:, None]).flatten(1)
        index = (first.long() * steps).sum(dim=1, keepdim=True) + stencil
        return embedding_bag(index, rows, mode="sum", per_sample_weights=weights.contiguous())

    return execute


def direct_responses(weights: Weights, network: ProgramNetwork, sequences: Sequence[Tensor]) -> Tensor:
    """Predict responses straight from the evidence and the words: the control with no chart and no executor."""
    states = [gru(weights, each, f"gru{number}")[-1] for number, each in enumerate(sequences)]
    return network(weights, torch.cat(states, dim=1))
