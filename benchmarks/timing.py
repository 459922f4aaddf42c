"""Timing contenders in turns, so that a busy moment costs them all alike, and printing what was found."""

import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from latentcert.checks.arrays import Floats

R = TypeVar("R")


def _clocks() -> Floats:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])


class Laps:
    """The wall and CPU seconds of each contender in each round. Every figure is such a pair."""

    def __init__(self) -> None:
        self.spent: dict[str, list[Floats]] = defaultdict(list)

    def time(self, name: str, step: Callable[[], R]) -> R:
        start = _clocks()
        result = step()
        self.spent[name].append(_clocks() - start)
        return result

    def round(self, contenders: Mapping[str, Callable[[], R]]) -> dict[str, R]:
        return {name: self.time(name, step) for name, step in contenders.items()}

    def seconds(self, name: str) -> Floats:
        return np.median(self.spent[name], axis=0)

    def ratio(self, peer: str, *ours: str) -> Floats:
        """How many times as long the peer takes as our steps together: the median over rounds."""
        return np.median(np.array(self.spent[peer]) / np.sum([self.spent[name] for name in ours], axis=0), axis=0)


def measure(folder: Path, *arguments: object) -> tuple[float, float]:
    """Of Python with these arguments: seconds of processor time with one BLAS thread, and peak anonymous gigabytes."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"LATENTCERT_HOME": str(folder / "home"), "OMP_NUM_THREADS": "1"}
    start, peak = os.times(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment, cwd=folder)
    while process.poll() is None:
        with suppress(OSError):
            resident = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(resident[1]) if resident else 0)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system, peak * 1024 / 1e9


def times(ratio: Floats) -> str:
    return f"{ratio[0]:.2f}× ({ratio[1]:.2f}×)"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print(flush=True)


def print_race(laps: Laps, ours: str) -> None:
    rows = [[name, f"{laps.seconds(name)[0]:.2f}", times(laps.ratio(name, ours))] for name in laps.spent]
    print_table(["", "Seconds", f"Against {ours} (by CPU time)"], rows)


def hardware(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = "".join(f", {package} {metadata.version(package)}" for package in packages)
    processor = next(models, platform.machine())
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}; Python {platform.python_version()}{versions}."
