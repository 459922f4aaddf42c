"""Responses, true and executed, and the coordinates that a stored chart gives them."""

import numpy as np

from latentcert.audit.execution.networks import Network, program, rollout
from latentcert.checks.arrays import Bundle, Floats, row_blocks


def readouts(part: Bundle, words: list[str]) -> Floats:
    pieces = [part.arrays[f"observed/{word}"][:, 1:][:, part.arrays[f"scored/{word}"]] for word in words]
    return np.concatenate(pieces, axis=1).astype(np.float64)


def responses(fitted: Bundle, part: Bundle, words: list[str]) -> Floats:
    values = (readouts(part, words) - fitted.arrays["readout/mean"]) * fitted.arrays["readout/gain"]
    return values.reshape(len(values), -1)


def coordinates(fitted: Bundle, part: Bundle) -> Floats:
    centred = responses(fitted, part, fitted.facts["fit_words"]) - fitted.arrays["chart/mean"]
    return centred @ fitted.arrays["chart/axes"] / fitted.arrays["chart/scales"]


def execute(fitted: Bundle, part: Bundle, words: list[str], theta: Floats) -> Floats:
    """The stored executor's responses, for coordinates on the last axis."""
    network, run = Network(fitted, "executor"), rollout if fitted.facts["executor"] == "step" else program
    flat = theta.reshape(-1, theta.shape[-1])
    found = [run(network, fitted, part, words, flat[rows]) for rows in row_blocks(len(flat), 1024)]
    return np.concatenate(found).reshape(*theta.shape[:-1], -1)
