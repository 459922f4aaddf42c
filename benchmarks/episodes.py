"""Time and memory of encoding a 5 GB HDF5 file of synthetic images: `python -m benchmarks.episodes`."""

import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import hardware, measure, print_table

_EPISODES, _FRAMES, _IMAGE = 340, 100, (224, 224, 3)
_ENCODER = """
import h5py, numpy as np
def encoder(images):
    return images[:, ::14, ::14].astype(np.float32).reshape(len(images), -1)
"""
# Each saves its latents, so that they can be compared.
_WAYS = {
    "read_episodes": """
import latentcert
_, latents = latentcert.read_episodes("images.h5", observation="pixels", action="action", encoder=encoder)
""",
    "h5py, an episode at a time": """
pixels = h5py.File("images.h5")["pixels"]
latents = np.concatenate([encoder(pixels[start : start + 100]) for start in range(0, len(pixels), 100)])
""",
}


def write(path: Path) -> None:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(_FRAMES, *_IMAGE), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        pixels = file.create_dataset("pixels", (_EPISODES * _FRAMES, *_IMAGE), np.uint8, chunks=(1, *_IMAGE))
        for episode in range(_EPISODES):
            pixels[episode * _FRAMES : (episode + 1) * _FRAMES] = images + np.uint8(episode % 256)
        file["action"], file["ep_len"] = rng.standard_normal((len(pixels), 2)), np.full(_EPISODES, _FRAMES)


def main() -> None:
    print(hardware("h5py"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder / "images.h5")
        print(f"The file has {(folder / 'images.h5').stat().st_size / 1e9:.1f} GB.\n")
        found = {
            name: measure(folder, "-c", f"{_ENCODER}{code}np.save('{index}.npy', latents)")
            for index, (name, code) in enumerate(_WAYS.items())
        }
        np.testing.assert_array_equal(*(np.load(folder / f"{index}.npy") for index in range(2)))
    print_table(
        ["", "Seconds", "Peak GB"], ([name, f"{time:.1f}", f"{peak:.2f}"] for name, (time, peak) in found.items())
    )


if __name__ == "__main__":
    main()
