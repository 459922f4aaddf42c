"""Time and memory of whole rollout certificates, on synthetic episodes: `python -m benchmarks.rollout`.

It runs 20,000 steps of width 192, and then ten times the rows, the variables and the horizon in turn. Then it
times a score of 100 short episodes, and a certificate of 6 GB of patch tokens. With `--peer FOLDER`, the first and the
last two are run too by the latentcert package in FOLDER, such as the `src` of an earlier release.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.timing import hardware, measure, print_table

_COMPONENTS = 10
_MOST_TIMES_THE_PEER, _MOST_GIGABYTES, _MOST_GROWTH = 2.0, 1.5, 10.0
_SCORE_TIMES_THE_PEER, _TOKENS_TIMES_THE_PEER, _TOKENS_GIGABYTES = 1.5, 1 / 3, 2.0

# Each runs in a process of its own, in the folder of the data. The model is trivial: it shrinks and pushes.
_STUDY = """
import numpy as np, latentcert
latents, push = np.load("latents.npy", mmap_mode="r"), np.load("push.npy")
data = dict(actions=np.load("actions.npy"), states=np.load("states.npy"), progress=False, record=False)
def step(h, action):
    return np.float32(0.9) * h + (action.astype(np.float32) @ push).reshape(h.shape)
"""
_CERTIFY = """
found = latentcert.certify_rollout(latents, predictor=step, horizon={horizon}, out="run", **data)
assert found.verdict == "SUPPORTED", found
"""
# The first call pays for the imports, and is left out.
_SCORE = """
import time, timeit
def score():
    latentcert.score_rollout(latents, predictor=step, horizon={horizon}, **data)
np.save("seconds.npy", timeit.repeat(score, "import gc; gc.enable()", time.process_time, repeat=8, number=1)[1:])
"""


@dataclass(frozen=True)
class Size:
    """The size of one study."""

    episodes: int = 400
    frames: int = 50
    latent: tuple[int, ...] = (192,)
    variables: int = 6
    horizon: int = 10


_BASE = Size()
_LARGER = {
    "10× the rows": replace(_BASE, episodes=4_000),
    "10× the variables": replace(_BASE, variables=60),
    "10× the horizon": replace(_BASE, episodes=160, frames=125, horizon=100),
}
_SCORED = replace(_BASE, episodes=100, frames=21, latent=(32,))
_TOKENS = replace(_BASE, latent=(196, 384))


def write(folder: Path, size: Size) -> None:
    """A state that leaks and is pushed, spread over the latent, under noise that gives the latent its full rank."""
    rng, width = np.random.default_rng(0), int(np.prod(size.latent))
    actions = rng.standard_normal((size.episodes, size.frames - 1, _COMPONENTS))
    force, code = rng.standard_normal((_COMPONENTS, size.variables)) / 7, rng.standard_normal((size.variables, width))
    frames = [rng.standard_normal((size.episodes, size.variables))]
    for action in actions.swapaxes(0, 1):
        frames.append(0.9 * frames[-1] + action @ force)
    states, shape = np.stack(frames, axis=1), (size.episodes, size.frames, *size.latent)
    latents = np.lib.format.open_memmap(folder / "latents.npy", "w+", np.float32, shape)
    for episode, own in enumerate(states):
        noise = 0.1 * (rng.random((size.frames, width), np.float32) - 0.5)
        latents[episode] = (own @ code + noise).reshape(shape[1:])
    for name, array in {"actions": actions, "states": states, "push": (force @ code).astype(np.float32)}.items():
        np.save(folder / f"{name}.npy", array)


def _runs(script: str, size: Size, packages: Sequence[Path | None]) -> Iterator[tuple[Path, tuple[float, float]]]:
    """Write the data once, and run a script on it with each latentcert package. None is the installed one."""
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch), size)
        for package in packages:
            path = f"import sys; sys.path.insert(0, {str(package.resolve())!r})" if package else ""
            yield folder, measure(folder, "-c", path + _STUDY + script.format(horizon=size.horizon))
            for made in ("run", "home"):
                shutil.rmtree(folder / made, ignore_errors=True)


def certify(size: Size, packages: Sequence[Path | None] = (None,)) -> list[tuple[float, float]]:
    """The CPU seconds and peak gigabytes of one certificate, by each package."""
    return [cost for _, cost in _runs(_CERTIFY, size, packages)]


def score(size: Size, packages: Sequence[Path | None] = (None,)) -> list[tuple[float, float]]:
    """The median CPU seconds of a score, and the peak gigabytes, by each package."""
    return [(float(np.median(np.load(at / "seconds.npy"))), peak) for at, (_, peak) in _runs(_SCORE, size, packages)]


def main() -> None:
    """Run every size, and print its cost and whether each target is met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path)
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument("--no-tokens", action="store_true", help="leave out the 6 GB of patch tokens")
    tokens.add_argument("--only-tokens", action="store_true", help="leave out all else")
    arguments = parser.parse_args()
    print(hardware("numpy", "polars"), end="\n\n")
    packages, found, targets = [None, arguments.peer] if arguments.peer else [None], {}, []

    def compare(name: str, costs: list[tuple[float, float]], most: float) -> tuple[float, float]:
        """Note our cost and any peer's, with the target for the ratio of their times, and return ours."""
        found[name] = costs[0]
        if arguments.peer:
            found[f"{name}, by the peer"] = costs[1]
            targets.append((f"{name}: time over the peer's", costs[0][0] / costs[1][0], most))
        return costs[0]

    if not arguments.only_tokens:
        seconds, peak = compare("20,000 steps of width 192", certify(_BASE, packages), _MOST_TIMES_THE_PEER)
        targets.append(("Peak GB", peak, _MOST_GIGABYTES))
        for name, size in _LARGER.items():
            (found[name],) = certify(size)
            targets.append((f"Growth in time at {name}", found[name][0] / seconds, _MOST_GROWTH))
            targets.append((f"Growth in memory at {name}", found[name][1] / peak, _MOST_GROWTH))
        compare("A score of 100 episodes of 20 steps", score(_SCORED, packages), _SCORE_TIMES_THE_PEER)
    if not arguments.no_tokens:
        _, peak = compare("Patch tokens, 196 × 384", certify(_TOKENS, packages), _TOKENS_TIMES_THE_PEER)
        targets.append(("Patch tokens: peak GB", peak, _TOKENS_GIGABYTES))
    print_table(["Study", "CPU seconds", "Peak GB"], ([n, f"{t:.2f}", f"{gb:.2f}"] for n, (t, gb) in found.items()))
    rows = ([name, f"{value:.3f}", f"{most:.3g}", "yes" if value <= most else "NO"] for name, value, most in targets)
    print_table(["Target", "Found", "At most", "Met"], rows)


if __name__ == "__main__":
    main()
