"""Time and memory of whole rollout certificates, on synthetic episodes: `python -m benchmarks.rollout`.

Its peer is closure, on the same data and model. With `--peer FOLDER`, that closure is run by
the latentcert package in FOLDER, such as the `src` of an earlier release.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import hardware, measure, print_table

_EPISODES, _STEPS, _WIDTH, _COMPONENTS, _VARIABLES = 400, 50, 192, 10, 6
_TOKENS = (196, 384)

# Each runs in a process of its own, in the folder of the data. The model is trivial: it shrinks and pushes.
_LOAD = """
import numpy as np, latentcert
latents, push = np.load("latents.npy", mmap_mode="r"), np.load("push.npy")
data = dict(actions=np.load("actions.npy"), states=np.load("states.npy"), progress=False, record=False)
def step(h, action):
    return np.float32(0.9) * h + (action.astype(np.float32) @ push).reshape(h.shape)
"""
_ROLLOUT = "assert latentcert.certify_rollout(latents, predictor=step, out='rollout', **data).verdict == 'SUPPORTED'"
_CLOSURE = "latentcert.certify_closure(latents, predictor=step, out='closure', **data)"


def write(folder: Path, shape: tuple[int, ...]) -> None:
    """A state that leaks and is pushed, spread over the latent, under noise that gives the latent its full rank."""
    rng, width = np.random.default_rng(0), int(np.prod(shape))
    actions = rng.standard_normal((_EPISODES, _STEPS - 1, _COMPONENTS))
    force, code = rng.standard_normal((_COMPONENTS, _VARIABLES)) / 7, rng.standard_normal((_VARIABLES, width))
    frames = [rng.standard_normal((_EPISODES, _VARIABLES))]
    for action in actions.swapaxes(0, 1):
        frames.append(0.9 * frames[-1] + action @ force)
    states = np.stack(frames, axis=1)
    latents = np.lib.format.open_memmap(folder / "latents.npy", "w+", np.float32, (_EPISODES, _STEPS, *shape))
    for episode, own in enumerate(states):
        noise = 0.1 * (rng.random((_STEPS, width), np.float32) - 0.5)
        latents[episode] = (own @ code + noise).reshape(_STEPS, *shape)
    for name, array in {"actions": actions, "states": states, "push": (force @ code).astype(np.float32)}.items():
        np.save(folder / f"{name}.npy", array)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--no-tokens", action="store_true", help="leave out the 6 GB of patch tokens")
    arguments = parser.parse_args()
    print(hardware("numpy", "polars"), end="\n\n")
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder, (_WIDTH,))
        found["rollout"] = measure(folder, "-c", _LOAD + _ROLLOUT)
        found["its audit"] = measure(folder, "-m", "latentcert", "audit", "rollout")
        peer = f"import sys; sys.path.insert(0, {str(arguments.peer.resolve())!r})" if arguments.peer else ""
        found["closure"] = measure(folder, "-c", peer + _LOAD + _CLOSURE)
    if not arguments.no_tokens:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch), _TOKENS)
            found["rollout, patch tokens"] = measure(Path(scratch), "-c", _LOAD + _ROLLOUT)
    ours = found["rollout"][0]
    rows = ([name, f"{time:.1f}", f"{peak:.2f}", f"{time / ours:.1f}×"] for name, (time, peak) in found.items())
    print_table(["Work", "Seconds", "Peak GB", "Against rollout"], rows)


if __name__ == "__main__":
    main()
