"""Closure of the Tomita networks, whole and in their closed subspaces: `python -m benchmarks.tomita FOLDER`."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table
from examples import tomita
from tests.worlds import judge_closure

_FIGURES = ("subspace.rank", "subspace.variance", "probe.accuracy", "one_step.relative", "composition.relative")


def row(folder: Path, grammar: int, subspace: str) -> list[object]:
    episodes = tomita.episodes(folder, grammar, np.random.default_rng(0))
    claims, metrics, _ = judge_closure(episodes, protocol={"subspace": subspace})
    figures = ("" if metrics.get(name) is None else f"{metrics[name]:.2g}" for name in _FIGURES)
    return [grammar, subspace, claims["closure"].verdict, *figures]


if __name__ == "__main__":
    rows = (row(Path(sys.argv[1]), grammar, subspace) for grammar in range(3, 8) for subspace in ("whole", "closed"))
    print_table(["Grammar", "Subspace", "closure", *_FIGURES], rows)
