"""How far do linear dynamics carry a measured rotary pendulum? `python -m examples.qube FOLDER`

The folder is `dataset/controller_20230828` of github.com/decargroup/closed_loop_koopman (the DECAR group,
arXiv 2303.15318): a Quanser QUBE-Servo under feedback with an added test signal, at 500 Hz.
"""

import sys
from pathlib import Path

import numpy as np

import latentcert

STRIDE, HISTORY = 5, 4


def read(folder):
    """Seconds 2 to 8 of each file: both angles at every fifth row, and the five inputs applied from that row on."""
    logs = [np.genfromtxt(file, delimiter=",", names=True) for file in sorted(Path(folder).glob("*.csv"))]
    if not logs:
        raise SystemExit(f"{folder} holds no CSV file. Give the folder of the recordings.")
    rows = np.stack([log[log["t"] >= 2][:3000] for log in logs])
    angles = np.stack([rows["theta"], rows["alpha"]], axis=-1)[:, ::STRIDE]
    return angles, rows["plant_input"].reshape(len(rows), -1, STRIDE)[:, :-1]


def main(folder):
    angles, inputs = read(folder)
    noise = np.random.default_rng(0).normal(scale=inputs.std(), size=inputs.shape)
    studies = {"10 steps": (inputs, 10), "20 steps": (inputs, 20), "noise for the input": (noise, 10)}
    return [
        latentcert.certify_rollout(
            angles, actions=actions, states=angles, history=HISTORY, horizon=horizon, title=f"QUBE-Servo: {name}"
        )
        for name, (actions, horizon) in studies.items()
    ]


if __name__ == "__main__":
    print(*main(sys.argv[1]), sep="\n\n")
