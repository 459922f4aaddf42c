"""Feature extraction against a plain pandas-and-SciPy loop: `python -m benchmarks.haptic`.

Both sides read the same synthetic files of the real data's size, in turns, on one thread.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    # Polars reads this once, as it starts.
    os.environ["POLARS_MAX_THREADS"] = "1"

import numpy as np
import pandas as pd
import polars as pl
import scipy.interpolate
import scipy.io.wavfile
import scipy.signal
from threadpoolctl import threadpool_limits

from benchmarks.timing import Laps, hardware, print_table, times
from latentcert.checks.arrays import Floats
from latentcert.papers.haptic.features import CHECK, EXTRACT, Batch, hash_members, in_batches
from latentcert.papers.haptic.files import Condition, Member, Scan
from latentcert.papers.haptic.scanned import MODALITIES
from latentcert.papers.haptic.signals import SignalSettings
from latentcert.papers.haptic.synthetic import SUFFIXES, Rig
from latentcert.workers.scheduler import Scheduler

Files = list[dict[str, Path]]
PEER = "pandas and SciPy"


def write_scans(folder: Path, count: int) -> Files:
    """Strokes of 90 mm, at the real data's speeds and directions."""
    rig, files = Rig(seed=0, path_mm=90.0), []
    grid = itertools.cycle(itertools.product(range(0, 360, 45), range(20, 70, 10)))
    for number, (direction, speed) in zip(range(count), grid, strict=False):
        scan = Scan(str(number), Condition(direction, speed, 500), 0)
        files.append({sensor: folder / f"{scan.stem}-{sensor}.{suffix}" for sensor, suffix in SUFFIXES.items()})
        for sensor, path in files[-1].items():
            path.write_bytes(rig.record(sensor, scan))
    return files


def plain_features(files: dict[str, Path]) -> Floats:
    """The default pipeline for one scan, as one would write it with pandas and SciPy. It checks nothing."""
    position = pd.read_csv(files["position"])
    stamps, offsets = position["time"].to_numpy(), position[["X", "Y"]].to_numpy()
    offsets = offsets - offsets[0]
    distances = np.linalg.norm(offsets, axis=1)
    length = distances.max()
    central = np.flatnonzero(np.abs(distances[: distances.argmax()] - length / 2) <= 2 / 3 * length / 2)
    velocity = np.polyfit(stamps[central], offsets[central], 1)[0]
    speed = np.linalg.norm(velocity)
    middle = stamps[central].mean() + (length / 2 - np.linalg.norm(offsets[central].mean(axis=0))) / speed

    accel = pd.read_csv(files["accel"]).groupby("time").mean()
    window, hop = round(20 * 5000 / speed), round(10 * 5000 / speed)
    count = window + hop * math.floor((2 / 3 * length - 20) / 10 + 0.05)
    edges = middle - count / 5000 / 2 + (np.arange(-40, 4 * count + 41) - 0.5) / 20000
    integral = scipy.interpolate.make_interp_spline(accel.index, accel, k=1).antiderivative()
    axes = np.diff(integral(edges).T) * 20000
    x, y, z = scipy.signal.resample_poly(axes, 1, 4, axis=1)[:, 10:-10]
    cos, sin = velocity / speed
    turned = np.array([cos * x + sin * y, cos * y - sin * x, z])
    cycles, densities = scipy.signal.welch(turned, 5000 / speed, nperseg=window, noverlap=window - hop)
    spectra = [np.interp(np.linspace(1, 16, 64), cycles, density) for density in densities]

    rate, sound = scipy.io.wavfile.read(files["audio"])
    seconds = 2 / 3 * length / speed
    first = int((middle - seconds / 2 - stamps[0]) * rate)
    hertz, density = scipy.signal.welch(sound[first : first + int(seconds * rate)] / 2**15, rate, nperseg=4096)
    limits = itertools.pairwise(np.geomspace(100, 18000, 33))
    bands = [density[(hertz >= low) & (hertz < high)].sum() * hertz[1] for low, high in limits]
    return np.log10(np.concatenate([*spectra, bands]))


def checked(files: Files, scheduler: Scheduler) -> list[Batch]:
    """What a study does before it is frozen: hash and check every file."""
    members = [{sensor: Member(path.name, str(path)) for sensor, path in scan.items()} for scan in files]
    hashed, faults = hash_members([member for scan in members for member in scan.values()], scheduler)
    batches = [
        Batch(modality, [(hashed[scan["position"]], hashed[scan[modality]]) for scan in few], SignalSettings())
        for modality in MODALITIES
        for few in in_batches(members)
    ]
    damaged = [fault for check in scheduler.map(CHECK, batches, "") for fault in check.facts["faults"]]
    assert not (faults or damaged), (faults, damaged)
    return batches


def extracted(batches: list[Batch], scheduler: Scheduler) -> Floats:
    """This includes verifying each file's hash, and writing the cache."""
    blocks = [result.arrays["features"] for result in scheduler.map(EXTRACT, batches, "")]
    return np.hstack([np.vstack(blocks[: len(blocks) // 2]), np.vstack(blocks[len(blocks) // 2 :])])


def one_round(files: Files, laps: Laps) -> None:
    """Each step, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache, threadpool_limits(1):
        scheduler = Scheduler(cache=Path(cache))
        theirs = laps.time(PEER, lambda: np.array([plain_features(scan) for scan in files]))
        batches = laps.time("hash and check", lambda: checked(files, scheduler))
        ours = laps.time("extract", lambda: extracted(batches, scheduler))
        laps.time("run again", lambda: extracted(checked(files, scheduler), scheduler))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


def peak_mib(files: Files) -> float:
    """Of this process, after it has checked and extracted the files."""
    with tempfile.TemporaryDirectory() as cache, threadpool_limits(1):
        scheduler = Scheduler(cache=Path(cache))
        extracted(checked(files, scheduler), scheduler)
    if sys.platform == "linux":
        # Here getrusage carries over the peak of the parent process.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        many = write_scans(Path(folder), 5 * options.scans)
        files = many[: options.scans]
        size = sum(path.stat().st_size for scan in files for path in scan.values())
        print(f"{len(files)} scans, {size / 1e6:.0f} MB; one worker, {pl.thread_pool_size()} Polars thread")
        print(hardware("numpy", "scipy", "pandas", "polars"))
        one_round(files[:5], Laps())
        laps = Laps()
        for _ in range(options.rounds):
            one_round(files, laps)
        print(f"Features are equal to 1e-6. Medians of {options.rounds} rounds:\n")
        print_table(
            ["", "ms a scan", "ms of CPU"],
            [[name, *(f"{ms:.1f}" for ms in laps.seconds(name) * 1000 / len(files))] for name in laps.spent],
        )
        for label, steps in (("Extraction", ["extract"]), ("With hash and check", ["hash and check", "extract"])):
            print(f"{label}, against the plain loop (by CPU time): {times(laps.ratio(PEER, *steps))}")
        for chosen in (files, many):
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                print(f"Peak memory with {3 * len(chosen)} files: {fresh.apply(peak_mib, [chosen]):.0f} MiB")


if __name__ == "__main__":
    main()
