"""Memory and time of whole runs as the rows grow tenfold: `python -m benchmarks.tall`.

Each run and each audit is a process of its own, on synthetic files. Its memory is the peak of its anonymous
resident pages, which leaves out mapped files; Linux alone reports that.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

_STEPS, _STATES, _ACTIONS, _BLOCK = 10, 12, 4, 2_000


def write_closure(folder: Path, steps: int, width: int) -> Path:
    """Episodes in which each action permutes a one-hot state and leaves a context alone, under a little noise."""
    rng, episodes = np.random.default_rng(0), steps // _STEPS
    table = np.array([rng.permutation(_STATES) for _ in range(_ACTIONS)])
    actions, states = rng.integers(_ACTIONS, size=(episodes, _STEPS)), [rng.integers(_STATES, size=episodes)]
    for action in actions.T:
        states.append(table[action, states[-1]])
    state = np.stack(states, axis=1)
    episode, step = np.indices(state.shape).reshape(2, -1)
    action = pl.Series(np.pad(actions, ((0, 0), (1, 0))).ravel()).set(pl.Series(step == 0), None)
    rows = pl.DataFrame({"episode": episode, "step": step, "action": action, "state": state.ravel()})
    rows.write_parquet(folder / "observations.parquet")

    code, context = rng.standard_normal((_STATES, width), np.float32), rng.standard_normal((32, width), np.float32) / 8
    latents = np.lib.format.open_memmap(folder / "latents.npy", "w+", np.float32, (*state.ravel().shape, width))
    for start in range(0, episodes, _BLOCK):
        own = state[start : start + _BLOCK]
        block = code[own] + (rng.standard_normal((len(own), 32), np.float32) @ context)[:, None]
        block += 0.2 * (rng.random(block.shape, np.float32) - 0.5)
        latents[start * (_STEPS + 1) :][: own.size] = block.reshape(-1, width)
    return _study(folder, "closure", 'observations = "observations.parquet"\nrepresentations = "latents.npy"')


def write_substitution(folder: Path, entities: int) -> Path:
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((entities, 3))
    for name in ("touch", "sound"):
        clean = np.einsum("ek,kqf->eqf", latent, rng.standard_normal((3, 24, 16)))
        np.save(folder / f"{name}.npy", clean[:, :, None] + 0.3 * rng.standard_normal((entities, 24, 2, 16)))
    pl.DataFrame({"entity": range(entities), "category": np.arange(entities) % 7}).write_csv(folder / "entities.csv")
    return _study(
        folder, "substitution", 'entities = "entities.csv"\nmodalities = { touch = "touch.npy", sound = "sound.npy" }'
    )


def _study(folder: Path, certificate: str, source: str) -> Path:
    (folder / "study.toml").write_text(f'certificate = "{certificate}"\n[source]\nkind = "files"\n{source}\n')
    return folder / "study.toml"


def measure(folder: Path, *arguments: object) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    command = [sys.executable, "-m", "latentcert", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | {"LATENTCERT_HOME": str(folder / "home")}
    )
    while process.poll() is None:
        with suppress(OSError):
            resident = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(resident[1]) if resident else 0)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
    return time.perf_counter() - start, peak * 1024 / 1e9


def main(steps: int = 2_000_000, width: int = 512, entities: int = 50_000) -> None:
    studies = {
        "closure": (steps, "steps", lambda folder, count: write_closure(folder, count, width)),
        "substitution": (entities, "entities", write_substitution),
    }
    print("| Work | Rows | Seconds | Peak GB | A tenth of the rows | Ratio of times |\n|---|---|---|---|---|---|")
    for name, (count, what, write) in studies.items():
        found = {}
        for size in (count // 10, count):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                found[name, size] = measure(
                    folder, "run", write(folder, size), "--out", folder / "run", "--require", name
                )
                found[f"audit of {name}", size] = measure(folder, "audit", folder / "run")
        for work in (name, f"audit of {name}"):
            (small, _), (large, peak) = found[work, count // 10], found[work, count]
            print(
                f"| {work} | {count:,} {what} | {large:.0f} | {peak:.2f} | {small:.1f} s | {large / small:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("steps", 2_000_000), ("width", 512), ("entities", 50_000)):
        parser.add_argument(f"--{option}", type=int, default=default)
    main(**vars(parser.parse_args()))
