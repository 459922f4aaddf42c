"""Proper scores of predictive distributions."""

import numpy as np

from latentcert.schema.base import Floats


def energy_score(nodes: Floats, weights: Floats, observed: Floats) -> Floats:
    """Energy score of a finite distribution, per √dimension. Lower is better.

    Σ_s w_s ‖x_s − y‖ − ½ Σ_st w_s w_t ‖x_s − x_t‖. The distribution is the forecast itself, so no "fair"
    correction for sampling applies. Distances come from differences, so a common offset changes nothing.

    nodes (..., m, d), weights (m,), observed (..., d) → (...)
    """

    def mean_distance(point: Floats) -> Floats:
        return np.linalg.norm(nodes - point[..., None, :], axis=-1) @ weights

    spread = sum(weight * mean_distance(nodes[..., node, :]) for node, weight in enumerate(weights))
    return (mean_distance(observed) - spread / 2) / np.sqrt(nodes.shape[-1])
