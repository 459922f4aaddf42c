"""Checks stored standardisers and principal axes against the training data."""

import numpy as np

from latentcert.audit.findings import Findings
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Floats


def check_standardiser(name: str, values: Floats, arrays: dict[str, Array], here: Findings, flat: float = 0) -> None:
    """`flat` is the gain of a constant column."""
    size, deviation, gain = np.abs(values).max(axis=0), values.std(axis=0), arrays[f"{name}/gain"]
    here.require(close(arrays[f"{name}/mean"], values.mean(axis=0), 1e-12 * size, 0), f"{name}/mean is not the refit's")
    constant = np.ptp(values, axis=0) == 0
    dropped = (gain == flat) & (deviation <= 1e-11 * size)
    scaled = ~constant & (np.abs(gain * deviation - 1) <= 1e-9 + 1e-14 * size / deviation)
    here.require(np.all(dropped | scaled), f"{name}/gain is not the refit's")


def check_axes(name: str, values: Floats, most: int, arrays: dict[str, Array], here: Findings) -> Floats:
    """The scores on the stored axes. Tied axes are not unique, so they are checked as eigenvectors."""
    axes, mean = arrays[f"{name}/axes"], arrays[f"{name}/mean"]
    same = close(mean, values.mean(axis=0), 1e-11 * np.abs(values).max(initial=0), 0)
    here.require(same, f"{name}/mean is not the refit's")
    centred = values - mean
    spectrum = np.linalg.svd(centred, compute_uv=False) ** 2
    largest, rank = spectrum.max(initial=0), axes.shape[1]
    fewest, allowed = (min(most, int(np.sum(spectrum > cut * largest))) for cut in (2e-14, 0.5e-14))
    scores = centred @ axes
    if here.require(fewest <= rank <= allowed, f"{name}/axes has {rank} axes, not {fewest}"):
        leading = close(centred.T @ scores, axes * spectrum[:rank], 1e-8 * largest, 0)
        orthonormal = close(axes.T @ axes, np.eye(rank), 1e-8)
        upright = np.all(axes.max(axis=0, initial=0) >= -axes.min(axis=0, initial=0) - 1e-6)
        here.require(leading and orthonormal and upright, f"{name}/axes are not the leading principal axes of train")
    return scores
