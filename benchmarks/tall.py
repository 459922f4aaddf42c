"""Memory and time of whole runs as the rows grow tenfold: `python -m benchmarks.tall`.

Each run and each audit is a process of its own, on synthetic files. Its memory is the peak of its anonymous
resident pages, which leaves out mapped files; Linux alone reports that.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.timing import hardware, measure, print_table

_STEPS, _BLOCK = 10, 2_000


def write_closure(folder: Path, steps: int, width: int, count: int = 4, labels: int = 12) -> Path:
    """Episodes in which each action permutes a one-hot state and leaves a context alone, under a little noise.

    There are `count` actions, and the state has so many `labels`.
    """
    rng, episodes = np.random.default_rng(0), steps // _STEPS
    table = np.array([rng.permutation(labels) for _ in range(count)])
    actions, states = rng.integers(count, size=(episodes, _STEPS)), [rng.integers(labels, size=episodes)]
    for action in actions.T:
        states.append(table[action, states[-1]])
    state = np.stack(states, axis=1)
    episode, step = np.indices(state.shape).reshape(2, -1)
    action = pl.Series(np.pad(actions, ((0, 0), (1, 0))).ravel()).set(pl.Series(step == 0), None)
    rows = pl.DataFrame({"episode": episode, "step": step, "action": action, "state": state.ravel()})
    rows.write_parquet(folder / "observations.parquet")

    rank = width // 16
    code, context = (
        rng.standard_normal((labels, width), np.float32),
        rng.standard_normal((rank, width), np.float32) / 8,
    )
    latents = np.lib.format.open_memmap(folder / "latents.npy", "w+", np.float32, (*state.ravel().shape, width))
    for start in range(0, episodes, _BLOCK):
        own = state[start : start + _BLOCK]
        block = code[own] + (rng.standard_normal((len(own), rank), np.float32) @ context)[:, None]
        block += 0.2 * (rng.random(block.shape, np.float32) - 0.5)
        latents[start * (_STEPS + 1) :][: own.size] = block.reshape(-1, width)
    return _study(folder, "closure", 'observations = "observations.parquet"\nrepresentations = "latents.npy"')


def write_continuous(
    folder: Path,
    steps: int,
    width: int,
    components: int,
    certificate: str = "closure",
    variables: int = 6,
    length: int = _STEPS,
) -> Path:
    """Episodes of `length` steps, in which some numbers leak and are pushed by the action's components."""
    rng, episodes = np.random.default_rng(0), steps // length
    actions, force = rng.standard_normal((episodes, length, components)), rng.standard_normal((components, variables))
    frames = [rng.standard_normal((episodes, variables))]
    for action in actions.swapaxes(0, 1):
        frames.append(0.9 * frames[-1] + 0.4 * action @ force / np.sqrt(components))
    states = np.stack(frames, axis=1)
    latents = states @ rng.standard_normal((variables, width))
    latents += 0.03 * rng.standard_normal(latents.shape)
    np.save(folder / "latents.npy", latents.reshape(-1, width).astype(np.float32))
    episode, step = np.indices(states.shape[:2]).reshape(2, -1)
    numbers = {"action": np.pad(actions, ((0, 0), (1, 0), (0, 0)), constant_values=np.nan), "state": states}
    columns = {f"{name}_{k}": each[..., k].ravel() for name, each in numbers.items() for k in range(each.shape[2])}
    pl.DataFrame({"episode": episode, "step": step} | columns).fill_nan(None).write_parquet(folder / "rows.parquet")
    return _study(folder, certificate, 'observations = "rows.parquet"\nrepresentations = "latents.npy"')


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


# Name → the certificate, the rows, and their writer.
STUDIES = {
    "wide": ("closure", 2_000_000, "steps of width 512", partial(write_closure, width=512)),
    "narrow": ("closure", 1_000_000, "steps of width 32", partial(write_closure, width=32)),
    "entities": ("substitution", 50_000, "entities", write_substitution),
}


def compare_sizes(names: Sequence[str]) -> Iterator[list[str]]:
    for certificate, count, what, write in map(STUDIES.__getitem__, names):
        found: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for size in (count // 10, count):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                arguments = (write(folder, size), "--out", folder / "run", "--require", certificate)
                found[certificate].append(measure(folder, "-m", "latentcert", "run", *arguments))
                found[f"audit of {certificate}"].append(measure(folder, "-m", "latentcert", "audit", folder / "run"))
        for work, ((small, _), (large, peak)) in found.items():
            yield [work, f"{count:,} {what}", f"{large:.0f}", f"{peak:.2f}", f"{small:.1f}", f"{large / small:.1f}"]


def main() -> None:
    print(hardware("numpy", "polars"), end="\n\n")
    header = ["Work", "Rows", "Seconds", "Peak GB", "Seconds for a tenth", "Ratio"]
    print_table(header, compare_sizes(sys.argv[1:] or list(STUDIES)))


if __name__ == "__main__":
    main()
