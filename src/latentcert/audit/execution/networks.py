"""The stored networks, replayed in NumPy."""

import numpy as np
from scipy.special import expit

from latentcert.checks.arrays import Array, Bundle, Floats


class Network:
    """The weights under one name in the fitted bundle."""

    def __init__(self, fitted: Bundle, name: str) -> None:
        self._weights = {key: array.astype(np.float64) for key, array in fitted.under(name).items()}

    def _layer(self, x: Floats, weight: str, bias: str) -> Floats:
        return x @ self._weights[weight].T + self._weights[bias]

    def mlp(self, x: Floats) -> Floats:
        hidden = x
        for layer in (1, 2):
            hidden = self._layer(hidden, f"mlp/w{layer}", f"mlp/b{layer}")
            hidden *= expit(hidden)
        return self._layer(hidden, "mlp/w3", "mlp/b3") + x @ self._weights["mlp/skip"].T

    def gru(self, name: str, sequences: Floats) -> Floats:
        """The last state, from (sequences, steps, inputs)."""
        state = np.zeros((len(sequences), self._weights[f"{name}/wh"].shape[1]))
        for x in sequences.transpose(1, 0, 2):
            new = np.hsplit(self._layer(x, f"{name}/wx", f"{name}/bx"), 3)
            old = np.hsplit(self._layer(state, f"{name}/wh", f"{name}/bh"), 3)
            reset, keep = expit(new[0] + old[0]), expit(new[1] + old[1])
            state = keep * state + (1 - keep) * np.tanh(new[2] + reset * old[2])
        return state


def patched(evidence: Array, fitted: Bundle, modality: int) -> Floats:
    """Standardised evidence, in the patches that a GRU reads."""
    values = (evidence - fitted.arrays[f"evidence/{modality}/mean"]) * fitted.arrays[f"evidence/{modality}/gain"]
    entities, length, features = values.shape
    size = -(-length // 20)
    return np.pad(values, ((0, 0), (-length % size, 0), (0, 0))).reshape(entities, -1, size * features)


def program(network: Network, fitted: Bundle, part: Bundle, words: list[str], condition: Floats) -> Floats:
    """Responses straight from each word and a condition, as the program executor and `direct` give them."""
    primitives, rows = fitted.facts["primitives"], fitted.facts["readout"]
    pieces = []
    for word in words:
        spelt = np.eye(len(primitives))[[primitives.index(name) for name in word.split()]]
        code = network.gru("word", spelt[None]).repeat(len(condition), axis=0)
        readout = network.mlp(np.hstack([code, condition])).reshape(len(condition), rows, -1)
        pieces.append(readout[:, np.arange(part.arrays[f"scored/{word}"].sum()).clip(max=rows - 1)])
    return np.concatenate(pieces, axis=1).reshape(len(condition), -1)


def rollout(network: Network, fitted: Bundle, part: Bundle, words: list[str], theta: Floats) -> Floats:
    """The step executor's responses. Words are run together for as long as their actions are the same."""
    scale, history = fitted.arrays, fitted.facts.get("history", 1)
    # Before the word, the action is 0 in the user's units.
    padded = {word: np.pad(part.arrays[f"actions/{word}"], ((history - 1, 0), (0, 0))) for word in words}
    actions = {word: (each - scale["action/mean"]) * scale["action/gain"] for word, each in padded.items()}
    readouts: dict[str, list[Floats]] = {word: [] for word in words}
    start = (scale["state/start"] - scale["state/mean"]) * scale["state/gain"]
    pending = [(0, [np.tile(start, (len(theta), 1))] * history, list(actions))]
    while pending:
        step, before, together = pending.pop()
        by_action: dict[bytes, list[str]] = {}
        for word in together:
            if step + history <= len(actions[word]):
                by_action.setdefault(actions[word][step : step + history].tobytes(), []).append(word)
        for alike in by_action.values():
            recent = actions[alike[0]][step : step + history].reshape(1, -1).repeat(len(theta), axis=0)
            change = network.mlp(np.hstack([*before, recent, theta]))
            state = np.clip(before[-1] + scale["state/spread"] * change, -1e4, 1e4)
            for word in alike:
                if part.arrays[f"scored/{word}"][step]:
                    observation = state / scale["state/gain"] + scale["state/mean"]
                    readouts[word].append((observation - scale["readout/mean"]) * scale["readout/gain"])
            pending.append((step + 1, [*before[1:], state], alike))
    return np.hstack([readout for word in words for readout in readouts[word]])
