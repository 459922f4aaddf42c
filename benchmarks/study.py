"""Whole closure studies, with default diagnostics and their reports: `python -m benchmarks.study [--peer FOLDER]`.

All data is synthetic, and times are processor time on one thread. FOLDER holds the latentcert package of an earlier
release, such as its `src`; with it, a study of continuous actions is timed in both.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

import latentcert
from benchmarks.tall import write_closure, write_continuous
from benchmarks.timing import Laps, hardware, measure, print_table
from latentcert.audit.run import audit_run
from latentcert.stored.records import CertificateRecord
from latentcert.trajectories.closure.settings import Bounds

Row = list[str]
_STEPS, _WIDTH, _BLOCK = 120_000, 512, 8_000


def _folder(root: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=root))


def _run(study: Path, out: Path | None = None) -> CertificateRecord:
    return latentcert.run(study, out or _folder(study.parent), record=False, progress=False)


def _row(laps: Laps, work: str, peer: str) -> Row:
    return [
        work,
        f"{laps.seconds(work)[1]:.3g}",
        peer,
        f"{laps.seconds(peer)[1]:.3g}",
        f"{laps.seconds(work)[1] / laps.seconds(peer)[1]:.2f}",
    ]


def _one_pass(latents: np.ndarray) -> None:
    gram, cross = np.zeros((2, _WIDTH, _WIDTH))
    for start in range(0, _STEPS, _BLOCK):
        x, y = (latents[start + shift : start + shift + _BLOCK].astype(np.float64) for shift in (0, 1))
        gram += x.T @ x
        cross += x.T @ y


def passes(root: Path) -> list[Row]:
    study, laps = write_closure(root, _STEPS, _WIDTH), Laps()
    once, ours = partial(_one_pass, np.load(root / "latents.npy", mmap_mode="r")), "120,000 steps of width 512"
    # A pass is short, so it is timed on both sides of the study.
    laps.time("one pass", once)
    assert laps.time(ours, partial(_run, study, root / "run")).verdict == "SUPPORTED"
    laps.time("one pass", once)
    assert not laps.time("its audit", partial(audit_run, root / "run")).faults
    return [_row(laps, ours, "one pass"), _row(laps, "its audit", ours)]


def actions(root: Path) -> list[Row]:
    studies = {f"{n} actions": partial(_run, write_closure(_folder(root), 16_000, 64, n)) for n in (60, 6)}
    laps = Laps()
    for _ in range(3):
        laps.round(studies)
    return [_row(laps, *studies)]


def continuous(root: Path, peer: Path | None) -> list[Row]:
    if peer is None:
        return []
    study, laps = write_continuous(root, 4_000, 192, 10), Laps()
    ours, theirs = "ten action components", "the release"
    for name, opening in ((ours, ""), (theirs, f"import sys; sys.path.insert(0, {str(peer.resolve())!r}); ")):
        script = f"{opening}import latentcert; latentcert.run({str(study)!r}, {name!r}, record=False)"
        laps.time(name, partial(measure, root, "-c", script))
    return [_row(laps, theirs, ours)]


def scoring(root: Path) -> list[Row]:
    write_closure(root, 1_000, 16)
    data, laps = (root / "observations.parquet", root / "latents.npy"), Laps()
    contenders: dict[str, Callable[[], object]] = {
        "score_closure": partial(latentcert.score_closure, *data),
        "certify_closure": partial(latentcert.certify_closure, *data, record=False, progress=False),
    }
    for _ in range(3):
        laps.round(contenders)
    return [_row(laps, *contenders)]


def sampling(root: Path) -> list[Row]:
    """The same rules, with and without their bounds."""
    studies = {
        "40,000 steps of width 128": write_closure(_folder(root), 40_000, 128),
        "20 actions, 60,000 steps of width 32": write_closure(_folder(root), 60_000, 32, 20),
        "three action components": write_continuous(_folder(root), 12_000, 48, 3),
    }
    rows = []
    for name, study in studies.items():
        bounded = _run(study)
        with patch.multiple(
            Bounds, dev_walks=sys.maxsize, spacing_starts=2_000, probing_starts=2_000, pairs=sys.maxsize
        ):
            whole = _run(study)
        changed = sum(claim.verdict != whole.claims[key].verdict for key, claim in bounded.claims.items())
        moved = bounded.metrics["one_step.relative"] / whole.metrics["one_step.relative"] - 1
        rows.append([name, str(changed), f"{moved:+.3%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path)
    peer = parser.parse_args().peer
    print(hardware("numpy", "polars"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        os.environ["LATENTCERT_HOME"], root = scratch, Path(scratch)
        _run(write_closure(_folder(root), 1_000, 16))  # Imports are paid for once.
        each = (passes, actions, partial(continuous, peer=peer), scoring)
        print_table(["Work", "Seconds", "Peer", "Seconds", "Ratio"], (r for f in each for r in f(_folder(root))))
        print_table(["Bounded against whole", "Verdicts changed", "One-step error"], sampling(root))


if __name__ == "__main__":
    main()
