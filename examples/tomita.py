"""Are symbols reusable maps on recurrent networks that others trained? `python -m examples.tomita FOLDER`

The folder holds `tomita_N_GRU_layers_2_dim_50.rnn`, in DyNet's text format, and the automaton `tomita_N.dot`, for N
from 3 to 7. They are in github.com/DES-Lab/Extracting-FSM-From-RNNs (Muškardin and co-authors).
"""

import re
import sys
from pathlib import Path

import numpy as np
from scipy.special import expit

import latentcert


def _parameters(path):
    lines = path.read_text().splitlines()
    found = {}
    for header, values in zip(lines[::2], lines[1::2], strict=True):
        number, shape = re.search(r"/_(\d+) \{([\d,]+)\}", header).groups()
        found[int(number)] = np.array(values.split(), float).reshape([int(n) for n in shape.split(",")], order="F")
    return found


def _automaton(path):
    text = path.read_text()
    moves = {(start, int(symbol)): end for start, end, symbol in re.findall(r"(\w+) -> (\w+) +\[label=(\d)\]", text)}
    return re.search(r"__start0 -> (\w+)", text)[1], moves


def _random_like(parameters, rng):
    """Weights of the same shapes, each uniform within √(6 / the sum of its sides), as in Glorot's initialisation."""
    return {key: rng.uniform(-1, 1, each.shape) * np.sqrt(6 / sum(each.shape)) for key, each in parameters.items()}


def _hidden_states(p, symbols):
    hidden = [np.tile(np.clip(p[first + 9], -1, 1), (len(symbols), 1)) for first in (3, 13)]
    latents = [np.hstack(hidden)]
    for column in symbols.T:
        x = p[0].T[column]
        for layer, first in enumerate((3, 13)):
            z, c = (x @ p[at].T + hidden[layer] @ p[at + 1].T + p[at + 2] for at in (first, first + 6))
            x = hidden[layer] = expit(z) * hidden[layer] + (1 - expit(z)) * np.tanh(c)
        latents.append(np.hstack(hidden))
    return np.stack(latents, axis=1)


def episodes(folder, grammar, rng, words=300, length=40, trained=True):
    """Random words: both layers' hidden states, the symbols, the automaton's states, and an untrained GRU's states."""
    p = _parameters(folder / f"tomita_{grammar}_GRU_layers_2_dim_50.rnn")
    start, moves = _automaton(folder / f"tomita_{grammar}.dot")
    symbols, states = rng.integers(2, size=(words, length)), [[start] * words]
    for column in symbols.T:
        states.append([moves[pair] for pair in zip(states[-1], column.tolist(), strict=True)])
    return {
        "untrained": _hidden_states(_random_like(p, rng), symbols),
        "representations": _hidden_states(p if trained else _random_like(p, rng), symbols),
        "actions": symbols,
        "states": np.array(states).T,
    }


def main(folder, grammars=range(3, 8)):
    return [
        latentcert.certify_closure(
            **episodes(Path(folder), grammar, np.random.default_rng(0)), title=f"A GRU for Tomita grammar {grammar}"
        )
        for grammar in grammars
    ]


if __name__ == "__main__":
    print(*main(sys.argv[1]), sep="\n\n")
