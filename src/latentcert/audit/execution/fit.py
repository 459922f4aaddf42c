"""Refits what has a closed form in an execution fit, and replays its stored networks in NumPy."""

import numpy as np
from scipy.special import expit

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, Stage
from latentcert.audit.findings import Findings, close
from latentcert.audit.probes import check_axes, check_standardiser
from latentcert.checks.arrays import Array, Bundle, Floats, row_blocks


class Network:
    """The stored weights of one network, with its layers in NumPy."""

    def __init__(self, fitted: Bundle, name: str) -> None:
        """Reads a network's weights, stored under `name` in the fitted bundle."""
        self._weights = {key: array.astype(np.float64) for key, array in fitted.under(name).items()}

    def _layer(self, x: Floats, weight: str, bias: str) -> Floats:
        """Applies the linear layer with the named weight and bias."""
        return x @ self._weights[weight].T + self._weights[bias]

    def mlp(self, x: Floats) -> Floats:
        """Applies the network's two hidden SiLU layers and its output layer, with the linear skip."""
        hidden = x
        for layer in (1, 2):
            hidden = self._layer(hidden, f"mlp/w{layer}", f"mlp/b{layer}")
            hidden *= expit(hidden)
        return self._layer(hidden, "mlp/w3", "mlp/b3") + x @ self._weights["mlp/skip"].T

    def gru(self, name: str, sequences: Floats) -> Floats:
        """Runs the named GRU over (sequences, steps, inputs), and returns its last state."""
        state = np.zeros((len(sequences), self._weights[f"{name}/wh"].shape[1]))
        for x in sequences.transpose(1, 0, 2):
            new = np.hsplit(self._layer(x, f"{name}/wx", f"{name}/bx"), 3)
            old = np.hsplit(self._layer(state, f"{name}/wh", f"{name}/bh"), 3)
            reset, keep = expit(new[0] + old[0]), expit(new[1] + old[1])
            state = keep * state + (1 - keep) * np.tanh(new[2] + reset * old[2])
        return state


def patched(evidence: Array, fitted: Bundle, modality: int) -> Floats:
    """A modality's evidence, standardised and cut into the patches of time that its GRU reads."""
    values = (evidence - fitted.arrays[f"evidence/{modality}/mean"]) * fitted.arrays[f"evidence/{modality}/gain"]
    entities, length, features = values.shape
    size = -(-length // 20)
    return np.pad(values, ((0, 0), (-length % size, 0), (0, 0))).reshape(entities, -1, size * features)


def program(network: Network, fitted: Bundle, part: Bundle, words: list[str], condition: Floats) -> Floats:
    """The responses that a network gives straight from each word and a condition, without stepping."""
    primitives, rows = fitted.facts["primitives"], fitted.facts["readout"]
    pieces = []
    for word in words:
        spelt = np.eye(len(primitives))[[primitives.index(name) for name in word.split()]]
        code = network.gru("word", spelt[None]).repeat(len(condition), axis=0)
        readout = network.mlp(np.hstack([code, condition])).reshape(len(condition), rows, -1)
        pieces.append(readout[:, np.arange(part.arrays[f"scored/{word}"].sum()).clip(max=rows - 1)])
    return np.concatenate(pieces, axis=1).reshape(len(condition), -1)


def rollout(network: Network, fitted: Bundle, part: Bundle, words: list[str], theta: Floats) -> Floats:
    """The step executor's responses to each word. Words are run together for as long as their actions are the same."""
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


def readouts(part: Bundle, words: list[str]) -> Floats:
    """The observations at the words' scored steps: (entities, steps, observables)."""
    pieces = [part.arrays[f"observed/{word}"][:, 1:][:, part.arrays[f"scored/{word}"]] for word in words]
    return np.concatenate(pieces, axis=1).astype(np.float64)


def responses(fitted: Bundle, part: Bundle, words: list[str]) -> Floats:
    """Each entity's true response to the words: its standardised readouts, side by side."""
    values = (readouts(part, words) - fitted.arrays["readout/mean"]) * fitted.arrays["readout/gain"]
    return values.reshape(len(values), -1)


def coordinates(fitted: Bundle, part: Bundle) -> Floats:
    """Each entity's true coordinates in the stored chart."""
    centred = responses(fitted, part, fitted.facts["fit_words"]) - fitted.arrays["chart/mean"]
    return centred @ fitted.arrays["chart/axes"] / fitted.arrays["chart/scales"]


def execute(fitted: Bundle, part: Bundle, words: list[str], theta: Floats) -> Floats:
    """The stored executor's responses to the words, at the coordinates on the last axis of `theta`."""
    network, run = Network(fitted, "executor"), rollout if fitted.facts["executor"] == "step" else program
    flat = theta.reshape(-1, theta.shape[-1])
    found = [run(network, fitted, part, words, flat[rows]) for rows in row_blocks(len(flat), 1024)]
    return np.concatenate(found).reshape(*theta.shape[:-1], -1)


def check_fit(cell: Cell, stage: Stage) -> None:
    """Refits the chart and the standardisers from train, and records the chart's residual."""
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    protocol, arrays, words = cell.protocol, fitted.arrays, cell.protocol["fit_words"]
    own = cell.identity["inputs"].get("executor") is not None
    every_word = words + protocol["dev_words"] + protocol["test_words"]
    with here.verifying("Response charts and standardisers refitted from train: {}."):
        expected = {
            "fit_words": words,
            "executor": "own" if own else protocol["executor"],
            "primitives": sorted({name for word in every_word for name in word.split()}),
            "readout": max(train.arrays[f"scored/{word}"].sum() for word in words),
            "rank": arrays["chart/axes"].shape[1],
        }
        for fact, value in expected.items():
            here.equal(f"the fact {fact}", fitted.facts[fact], value)
        here.equal("the fact history", fitted.facts.get("history", 1), protocol.get("history", 1))
        check_standardiser("readout", np.concatenate(readouts(train, words)), arrays, here, flat=1)
        profiles = responses(fitted, train, words)
        scores = check_axes("chart", profiles, protocol["chart_rank"], arrays, here)
        here.require(
            close(arrays["chart/scales"], scores.std(axis=0), relative=1e-7), "chart/scales is not the refit's"
        )
        _check_steps(train, words, fitted, here)
        for number, name in enumerate(train.facts["modalities"] if fitted.facts["compilers"] else []):
            _check_evidence(f"evidence/{number}", train.arrays[f"evidence/{name}"].astype(np.float64), fitted, here)
    centred = profiles - arrays["chart/mean"]
    missed = np.linalg.norm(centred - scores @ arrays["chart/axes"].T)
    stage.measure("chart.residual", Near(missed / np.linalg.norm(centred), 1e-12))


def _check_steps(train: Bundle, words: list[str], fitted: Bundle, here: Findings) -> None:
    """Checks the stored scales of observations, actions and changes, and the stored start, against train."""
    arrays = fitted.arrays
    observed = [train.arrays[f"observed/{word}"].astype(np.float64) for word in words]
    current = np.concatenate([np.concatenate(each[:, :-1]) for each in observed])
    check_standardiser("state", current, arrays, here, flat=1)
    check_standardiser("action", np.concatenate([train.arrays[f"actions/{word}"] for word in words]), arrays, here, 1)
    changes = np.concatenate([np.concatenate(np.diff(each, axis=1)) for each in observed]) * arrays["state/gain"]
    spread, size = changes.std(axis=0), np.abs(current).max(axis=0)
    flat = (spread <= 1e-11 * size * arrays["state/gain"]) & (arrays["state/spread"] == 1)
    here.require(close(arrays["state/spread"], np.where(flat, 1, spread)), "state/spread is not the refit's")
    start = np.mean([each[:, 0] for each in observed], axis=(0, 1))
    here.require(close(arrays["state/start"], start, 1e-12 * size), "state/start is not the refit's")


def _check_evidence(name: str, evidence: Floats, fitted: Bundle, here: Findings) -> None:
    """Checks the stored standardiser of one modality's evidence against train."""
    mean, gain, size = fitted.arrays[f"{name}/mean"], fitted.arrays[f"{name}/gain"], np.abs(evidence).max(axis=(0, 1))
    here.require(close(mean, evidence.mean(axis=0), 1e-12 * size), f"{name}/mean is not the refit's")
    deviation = (evidence - mean).std(axis=(0, 1))
    flat = (deviation <= 1e-11 * size) & (gain == 0)
    same = close(gain, np.where(flat, 0, 1 / deviation), np.where(flat, 0, 1e-14 * size / deviation**2))
    here.require(same, f"{name}/gain is not the refit's")


def check_checkpoint(cell: Cell, stage: Stage) -> None:
    """Checks that the kept executor is the first best of those recorded, and scores on dev as recorded."""
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    if facts["executor"] == "own":
        here.on_trust("What the user's executor returned: it is scored as stored, at recomputed coordinates.")
        return
    here.on_trust("The training of the networks, and the scores of checkpoints whose weights were not kept.")
    updates, nmse = min(facts["checkpoints"], key=lambda each: np.inf if each[1] is None else each[1])
    here.equal("the executor's checkpoint", facts["updates"], updates)
    here.equal("the last checkpoint", facts["checkpoints"][-1][0], cell.protocol["executor_updates"])
    found = stage.metrics.get("oracle.nmse.dev")
    same = nmse is found if nmse is None or found is None else abs(nmse - found) <= 1e-6 * found
    here.require(same, f"the kept checkpoint's dev NMSE is {nmse}, recomputed as {found}")
    stage.measure("executor.updates", updates)


def table_error(fitted: Bundle, train: Bundle) -> float:
    """The relative error of the interpolation table, through which compilers train, against the executor."""
    arrays = fitted.under("table")
    values, probes = arrays["values"].astype(np.float64), arrays["probes"]
    size, low, high = len(values), arrays["low"], arrays["high"]
    interpolated = []
    for place in (probes.clip(low, high) - low) / (high - low) * (size - 1):
        first = np.clip(np.floor(place).astype(int) - 1, 0, size - 4)
        block = values[tuple(slice(start, start + 4) for start in first)]
        for x in place - first:
            lagrange = [np.prod([(x - m) / (k - m) for m in range(4) if m != k]) for k in range(4)]
            block = np.tensordot(lagrange, block, 1)
        interpolated.append(block)
    true = execute(fitted, train, fitted.facts["fit_words"], probes)
    missed = arrays["mean"] + np.array(interpolated) @ arrays["axes"].T - true
    return Near(np.linalg.norm(missed) / np.linalg.norm(true - true.mean(axis=0)), 1e-9)
