"""Executors: each gives a coordinate θ its responses to some words."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from latentcert.execution.live_model import OwnStep
from latentcert.execution.neural.layers import Weights, gru, mlp, tensor, tensors
from latentcert.execution.words import Script
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle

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
