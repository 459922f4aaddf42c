"""Can a microphone stand in for an accelerometer? It writes synthetic CSV files of struck springs, and reads them.

`python -m examples.two_sensors FOLDER` only writes the files there, for the tutorial.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import latentcert


def write_files(folder, springs=80):
    rng = np.random.default_rng(0)
    stiffness, damping = rng.uniform(1, 3, (springs, 1, 1)), rng.uniform(0.2, 0.8, (springs, 1, 1))
    spring, drive, repeat = np.indices((springs, 12, 2))
    frequency = 0.4 + 0.2 * drive
    response = 1 / (stiffness - frequency**2 + 1j * damping * frequency)
    sensors = {
        "accelerometer": {"gain": np.log(np.abs(response) * frequency**2), "phase": np.angle(response)},
        "microphone": {"loudness": np.log(np.abs(response) * frequency), "ring": np.abs(response.imag) ** 0.5},
    }
    folder.mkdir(parents=True, exist_ok=True)
    keys = {
        "entity": [f"spring{i}" for i in spring.ravel()],
        "query": [f"{f:.1f}Hz" for f in frequency.ravel()],
        "repeat": repeat.ravel(),
    }
    for sensor, features in sensors.items():
        noisy = {name: (values + 0.05 * rng.standard_normal(values.shape)).ravel() for name, values in features.items()}
        pl.DataFrame(keys | noisy).write_csv(folder / f"{sensor}.csv")
    alloys = np.where(damping.ravel() < 0.5, "steel", "bronze")
    pl.DataFrame({"entity": [f"spring{i}" for i in range(springs)], "category": alloys}).write_csv(
        folder / "springs.csv"
    )
    return {sensor: folder / f"{sensor}.csv" for sensor in sensors}


def main():
    with TemporaryDirectory() as folder:
        return latentcert.certify_substitution(write_files(Path(folder)), title="Struck springs (synthetic)")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_files(Path(sys.argv[1]))
    else:
        print(main())
