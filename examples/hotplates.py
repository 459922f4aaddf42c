"""Synthetic hotplates with a hidden state: do two quick checks predict what an unseen one does in a new order?

`python -m examples.hotplates FOLDER` only writes the tables there, for the tutorial.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import latentcert

DRIVES = {"heat": [1.0] * 3, "chill": [-1.0] * 3, "flash": [2.0, 0.0, 0.0]}
REST = [0.0] * 6
WORDS = {
    "fit_words": [*DRIVES, "heat heat", "chill chill", "chill flash", "flash chill"],
    "dev_words": ["heat flash", "flash heat"],
    "test_words": ["heat chill", "chill heat"],
}


def tables(count=200, seed=0):
    """The current warms an element, which warms the plate. Only the plate has a thermometer."""
    rng, names = np.random.default_rng(seed), np.array([f"plate{number:03d}" for number in range(count)])
    u, v = rng.uniform(-1, 1, (2, count))
    power, loss = 1 + 0.4 * u, 0.25 + 0.12 * v
    frames = []
    for word in (word for words in WORDS.values() for word in words):
        # Every word ends in the same rest, and only that is scored.
        currents = np.array([0.0, *(current for name in word.split() for current in DRIVES[name]), *REST])
        element = plate = np.zeros(count)
        for step, current in enumerate(currents):
            element, plate = 0.7 * element + power * current, (1 - loss) * plate + element
            row = {"word": word, "step": step, "scored": step >= len(currents) - len(REST), "action": current}
            frames.append(pl.DataFrame({"entity": names, **row, "kelvin": plate + 0.01 * rng.standard_normal(count)}))
    checks = {"ammeter": u, "camera": v}
    return {"trajectories": pl.concat(frames)} | {
        name: pl.DataFrame({"entity": names, "step": 0, "reading": seen + 0.25 * rng.standard_normal(count)})
        for name, seen in checks.items()
    }


def write_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables().items():
        table.write_csv(folder / f"{name}.csv")


def main():
    made = tables()
    return latentcert.certify_execution(made.pop("trajectories"), made, protocol=WORDS, title="Hotplates")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_files(Path(sys.argv[1]))
    else:
        print(main())
