"""The error of the table that compilers train through."""

import numpy as np

from latentcert.audit.execution.responses import execute
from latentcert.audit.figures import Near
from latentcert.checks.arrays import Bundle


def table_error(fitted: Bundle, train: Bundle) -> float:
    arrays = fitted.under("table")
    values, probes = arrays["values"].astype(np.float64), arrays["probes"]
    size, low, high = len(values), arrays["low"], arrays["high"]
    interpolated = []
    for place in (probes.clip(low, high) - low) / (high - low) * (size - 1):
        first = np.clip(np.floor(place).astype(int) - 1, 0, size - 4)
        block = values[tuple(slice(start, start + 4) for start in first)]
        for x in place - first:
            lagrange = [np.prod([(x - m) / (k - m) for m in range(4) if m != k]) for k in range(4)]
            block = np.tensordot(lagrange, block, 1)
        interpolated.append(block)
    true = execute(fitted, train, fitted.facts["fit_words"], probes)
    missed = arrays["mean"] + np.array(interpolated) @ arrays["axes"].T - true
    return Near(np.linalg.norm(missed) / np.linalg.norm(true - true.mean(axis=0)), 1e-9)
