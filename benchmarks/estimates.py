"""What `check` expects of a study, against what its run takes: `python -m benchmarks.estimates [names]`."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.tall import write_closure, write_continuous, write_substitution
from benchmarks.timing import hardware, measure, print_table
from latentcert.papers import CATALOGUE
from latentcert.runs.plan import expected_seconds, make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler

_ALL = {"protocol.diagnostics": "all"}
_ROLLOUT = partial(write_continuous, steps=20_000, width=192, components=10, certificate="rollout")
# Name → the study's writer or its preset, and changes to it.
STUDIES: dict[str, tuple[Callable[[Path], Path] | str, dict[str, object]]] = {
    "small": (partial(write_closure, steps=1_000, width=16), {}),
    "6-actions": (partial(write_closure, steps=16_000, width=64, count=6), {}),
    "640-wide": (partial(write_closure, steps=16_000, width=640, count=6), {}),
    "160000-steps": (partial(write_closure, steps=160_000, width=64, count=6), {}),
    "60-actions": (partial(write_closure, steps=16_000, width=64, count=60), {}),
    "256-actions": (partial(write_closure, steps=22_000, width=16, count=256), {}),
    "20000-states": (partial(write_closure, steps=60_000, width=32, labels=20_000), {}),
    "10-components": (partial(write_continuous, steps=4_000, width=192, components=10), {}),
    "50-components": (partial(write_continuous, steps=2_000, width=1_000, components=50), {}),
    "wide": (partial(write_closure, steps=120_000, width=512), {}),
    "tall": (partial(write_closure, steps=2_000_000, width=512), {}),
    "narrow": (partial(write_closure, steps=1_000_000, width=32), {}),
    "diagnostics": (partial(write_closure, steps=4_000, width=128), _ALL),
    "rollout": (_ROLLOUT, {}),
    "rollout-rows": (partial(_ROLLOUT, steps=200_000), {}),
    "rollout-width": (partial(_ROLLOUT, width=1_920), {}),
    "rollout-variables": (partial(_ROLLOUT, variables=60), {}),
    "rollout-components": (partial(_ROLLOUT, components=100), {}),
    "rollout-horizon": (partial(_ROLLOUT, length=125), {"protocol.horizon": 100}),
    "2000-entities": (partial(write_substitution, entities=2_000), {}),
    "substitution": (partial(write_substitution, entities=20_000), {}),
    "carrier": ("carrier", {}),
    "haptic-synthetic": ("haptic-synthetic", {}),
}


def row(name: str) -> list[str]:
    write, changes = STUDIES[name]
    with tempfile.TemporaryDirectory() as scratch:
        study = write if isinstance(write, str) else write(Path(scratch))
        plan = make_plan(read_study(study, changes, CATALOGUE), Scheduler())
        options = (f"--set={key}={value}" for key, value in changes.items())
        seconds, peak = measure(Path(scratch), "-m", "latentcert", "run", study, "--out", "run", *options)
    expected = expected_seconds(plan), max(cell.inventory.cost.memory_bytes for cell in plan.cells) / 1e9
    return [name, f"{seconds:.1f}", f"{seconds / expected[0]:.2f}", f"{peak:.2f}", f"{peak / expected[1]:.2f}"]


if __name__ == "__main__":
    print(hardware("numpy", "polars"), end="\n\n")
    print_table(
        ["Study", "Seconds", "Over the estimate", "Peak GB", "Over the estimate"], map(row, sys.argv[1:] or STUDIES)
    )
