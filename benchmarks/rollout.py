"""Time and memory of whole rollout certificates, on synthetic episodes: `python -m benchmarks.rollout`.

It runs 20,000 steps of width 192, and then ten times the rows, the variables and the horizon in turn. With
`--peer FOLDER`, the first is run too by the latentcert package in FOLDER, such as the `src` of an earlier release.
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.timing import hardware, measure, print_table

_COMPONENTS = 10
_MOST_TIMES_THE_PEER, _MOST_GIGABYTES, _MOST_GROWTH = 2.0, 1.5, 10.0

# Each runs in a process of its own, in the folder of the data. The model is trivial: it shrinks and pushes.
_RUN = """
import numpy as np, latentcert
latents, push = np.load("latents.npy", mmap_mode="r"), np.load("push.npy")
data = dict(actions=np.load("actions.npy"), states=np.load("states.npy"), progress=False, record=False)
def step(h, action):
    return np.float32(0.9) * h + (action.astype(np.float32) @ push).reshape(h.shape)
found = latentcert.certify_rollout(latents, predictor=step, horizon={horizon}, out="run", **data)
assert found.verdict == "SUPPORTED", found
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


def certify(size: Size, package: Path | None = None) -> tuple[float, float]:
    """The CPU seconds and peak gigabytes of one certificate, by the installed latentcert or the one in `package`."""
    path = f"import sys; sys.path.insert(0, {str(package.resolve())!r})" if package else ""
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), size)
        return measure(Path(scratch), "-c", path + _RUN.format(horizon=size.horizon))


def main() -> None:
    """Run every size, and print its cost and whether each target is met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--no-tokens", action="store_true", help="leave out the 6 GB of patch tokens")
    arguments = parser.parse_args()
    print(hardware("numpy", "polars"), end="\n\n")
    seconds, peak = certify(_BASE)
    found = {"20,000 steps of width 192": (seconds, peak)} | {name: certify(size) for name, size in _LARGER.items()}
    targets = [("Peak GB", peak, _MOST_GIGABYTES)]
    if arguments.peer:
        found["The peer, at the first size"] = peer = certify(_BASE, arguments.peer)
        targets.insert(0, ("Time over the peer's", seconds / peer[0], _MOST_TIMES_THE_PEER))
    for name in _LARGER:
        targets.append((f"Growth in time at {name}", found[name][0] / seconds, _MOST_GROWTH))
        targets.append((f"Growth in memory at {name}", found[name][1] / peak, _MOST_GROWTH))
    if not arguments.no_tokens:
        found["Patch tokens, 196 × 384"] = certify(_TOKENS)
    print_table(["Study", "CPU seconds", "Peak GB"], ([n, f"{t:.1f}", f"{gb:.2f}"] for n, (t, gb) in found.items()))
    rows = ([name, f"{value:.2f}", f"{most:g}", "yes" if value <= most else "NO"] for name, value, most in targets)
    print_table(["Target", "Found", "At most", "Met"], rows)


if __name__ == "__main__":
    main()
