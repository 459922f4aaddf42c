"""Whole sweeps with two local workers against one: `python -m benchmarks.workers`.

Each run is a fresh command with an empty cache, timed from Python's start to the finished report.
Every process is limited to one thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Laps, hardware, print_table
from latentcert import Certificate, load
from latentcert.workers.machine import thread_limits

SWEEPS = {
    "Training 2 transformers, 3 checkpoints each": [
        "learned-s4",
        "--set=source.examples=131072",
        '--set=sweep=[{seed = [0, 1], "source.checkpoint" = [0.0, 0.5, 1.0]}]',
    ],
    # Cells of about a second: what stays in the driver decides this one.
    "The carrier, 6 small cells": ["carrier"],
}


def run(study: list[str], workers: int) -> Certificate:
    with tempfile.TemporaryDirectory() as home:
        out = Path(home, "run")
        # Workers share the cores that joblib counts, so each of two gets one on any machine.
        environment = os.environ | thread_limits(1) | {"LATENTCERT_HOME": home, "LOKY_MAX_CPU_COUNT": "2"}
        command = [sys.executable, "-m", "latentcert", "run", *study, f"--out={out}", f"--workers={workers}"]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert (out / "SUCCESS").is_file(), ended.stderr
        return load(out)


def assert_same(one: Certificate, two: Certificate) -> None:
    for first, second in zip(one.cells, two.cells, strict=True):
        assert [claim.verdict for claim in first.claims.values()] == [claim.verdict for claim in second.claims.values()]
        assert first.metrics.keys() == second.metrics.keys()
        np.testing.assert_allclose(list(first.metrics.values()), list(second.metrics.values()), rtol=1e-9, atol=1e-12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    print(f"Whole runs, one thread a process; rounds: {rounds}. Both give the same verdicts and figures.")
    print(hardware("numpy", "torch", "joblib"), end="\n\n")
    rows = []
    for name, study in SWEEPS.items():
        laps = Laps()
        for _ in range(rounds):
            assert_same(*laps.round({"one": partial(run, study, 1), "two": partial(run, study, 2)}).values())
        seconds = [f"{laps.seconds(side)[0]:.1f} s ({laps.seconds(side)[1]:.1f} s)" for side in ("one", "two")]
        rows.append([name, *seconds, f"{laps.ratio('one', 'two')[0]:.2f}×"])
    print_table(["Sweep", "One worker (CPU time)", "Two workers (CPU time)", "Speed-up"], rows)


if __name__ == "__main__":
    main()
