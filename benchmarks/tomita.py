"""The Tomita networks, whole, in closed subspaces and against random weights: `python -m benchmarks.tomita FOLDER`."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table
from examples import tomita
from tests.worlds import judge_closure

_FIGURES = ("subspace.rank", "subspace.variance", "probe.accuracy", "one_step.relative", "composition.relative")


def row(folder: Path, grammar: int, subspace: str) -> list[object]:
    episodes = tomita.episodes(folder, grammar, np.random.default_rng(0)) | {"untrained": None}
    claims, metrics, _ = judge_closure(episodes, protocol={"subspace": subspace})
    figures = ("" if metrics.get(name) is None else f"{metrics[name]:.2g}" for name in _FIGURES)
    return [grammar, subspace, claims["closure"].verdict, *figures]


def learned_row(folder: Path, grammar: int, trained: bool) -> list[object]:
    claims, metrics, _ = judge_closure(tomita.episodes(folder, grammar, np.random.default_rng(0), trained=trained))
    errors = (f"{metrics[name]:.2f}" for name in ("state_error", "state_error.untrained"))
    gain = claims["learned"].checks[0]
    verdicts = (claims[name].verdict for name in ("closure", "learned"))
    spread = "{:.2f} ({:.2f} to {:.2f})".format(gain.value, *gain.interval)
    return [grammar, "trained" if trained else "random", *verdicts, *errors, spread]


if __name__ == "__main__":
    rows = (row(Path(sys.argv[1]), grammar, subspace) for grammar in range(3, 8) for subspace in ("whole", "closed"))
    print_table(["Grammar", "Subspace", "closure", *_FIGURES], rows)
    rows = (learned_row(Path(sys.argv[1]), grammar, trained) for trained in (True, False) for grammar in range(3, 8))
    print_table(["Grammar", "Weights", "closure", "learned", "Error", "Untrained", "Gain"], rows)
