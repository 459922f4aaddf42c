"""How often one untrained network is called `learned` beside another: `python -m benchmarks.untrained`.

Each trial draws a task, an architecture and a width, and then two sets of random weights. All of it is synthetic.
"""

import argparse
from collections import Counter
from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks.timing import print_table
from latentcert import InputError
from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import binomial_interval
from tests.worlds import judge_closure

# The tests use seeds under this, and the gates were chosen with some of those in view.
FIRST_SEED = 1_000_000
TASKS = ("recent symbols", "no three zeros", "bounded counter", "automaton", "leaky sum")
CELLS = ("tanh", "gru", "lstm")
WIDTHS = (4, 8, 16, 32)


def task_states(task: str, symbols: Array, rng: np.random.Generator) -> Array:
    """The state before and after each symbol: a number for the leaky sum, and otherwise a label."""
    tables = {
        "recent symbols": [[(2 * state + symbol) % 8 for symbol in (0, 1)] for state in range(8)],
        "no three zeros": [[1, 0], [2, 0], [3, 0], [3, 3]],
        "bounded counter": [[0, 1], [0, 2], [1, 3], [2, 3]],
        "automaton": np.column_stack([rng.permutation(4), rng.integers(4, size=4)]),
    }
    states = [np.zeros(len(symbols), float if task == "leaky sum" else int)]
    for column in symbols.T:
        states.append(
            0.8 * states[-1] + column - 0.5 if task == "leaky sum" else np.array(tables[task])[states[-1], column]
        )
    return np.stack(states, axis=1) if task == "leaky sum" else np.stack(states, axis=1).astype(str)


def random_network(cell: str, width: int, gain: float, symbols: Array, rng: np.random.Generator) -> Floats:
    """The hidden states of a recurrent network whose weights are uniform within gain / √width. Torch's gain is 1."""
    own, given, bias = (rng.uniform(-1, 1, (4, rows, width)) * gain / np.sqrt(width) for rows in (width, 8, 1))
    embedding, memory, hidden = rng.standard_normal((2, 8)), 0.0, [np.zeros((len(symbols), width))]
    for column in symbols.T:
        carried, taken = hidden[-1] @ own, embedding[column] @ given + bias
        a, b, c, d = carried + taken
        if cell == "lstm":
            memory = expit(a) * memory + expit(b) * np.tanh(c)
            hidden.append(expit(d) * np.tanh(memory))
        elif cell == "gru":
            hidden.append(expit(a) * hidden[-1] + (1 - expit(a)) * np.tanh(taken[2] + expit(b) * carried[2]))
        else:
            hidden.append(np.tanh(a))
    return np.stack(hidden, axis=1)


def two_untrained(seed: int) -> tuple[dict[str, Any], tuple[str, str, int]]:
    """The arguments of a study of one untrained network against another, and its task, cell and width."""
    rng = np.random.default_rng(seed)
    task, cell, width, gain = (each[rng.integers(len(each))] for each in (TASKS, CELLS, WIDTHS, (1, 2)))
    symbols = rng.integers(2, size=(120, 16))
    first, second = (random_network(cell, width, gain, symbols, rng) for _ in range(2))
    arguments = {"representations": first, "untrained": second, "actions": symbols}
    return arguments | {"states": task_states(task, symbols, rng)}, (task, cell, width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials, tally = parser.parse_args().trials, Counter[str]()
    for seed in range(FIRST_SEED, FIRST_SEED + trials):
        arguments, factors = two_untrained(seed)
        try:
            claims, metrics, _ = judge_closure(arguments, seed=seed)
        except InputError as error:
            tally["refused"] += 1
            print(f"- {seed}: refused {factors}: {error}", flush=True)
            continue
        learned = claims["learned"]
        tally[f"learned {learned.verdict}"] += 1
        tally["closure SUPPORTED"] += claims["closure"].verdict == "SUPPORTED"
        tally["gain's interval over 0"] += (learned.checks[0].interval or (0,))[0] > 0
        if learned.verdict == "SUPPORTED":
            print(f"- {seed}: SUPPORTED {factors}, with a gain of {metrics['state_error.gain']:.2f}", flush=True)
    rows = (
        [name, count, "{:.1%} to {:.1%}".format(*binomial_interval(count, trials))] for name, count in tally.items()
    )
    print_table(["Outcome", f"Of {trials}", "95% interval"], sorted(rows))


if __name__ == "__main__":
    main()
