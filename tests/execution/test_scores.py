"""The energy score, the training loss that stands for it, and the choice of wrong entities."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy import integrate
from scipy.spatial.distance import cdist

from latentcert.execution.evaluation import donors, energy_score
from latentcert.execution.training import energy_loss

NODES, OBSERVED = np.array([[0.0], [2.0]]), np.array([1.0])
WEIGHTED = [((0.5, 0.5), 0.5), ((0.75, 0.25), 0.625)]


@pytest.mark.parametrize(("weights", "expected"), WEIGHTED)
def test_the_energy_score_is_weighted_and_has_no_fair_correction(weights, expected):
    assert energy_score(NODES, np.array(weights), OBSERVED) == expected


@pytest.mark.parametrize(("weights", "expected"), WEIGHTED)
def test_a_large_offset_leaves_the_energy_score_unchanged(weights, expected):
    assert energy_score(NODES + 500_000, np.array(weights), OBSERVED + 500_000) == expected


def test_a_large_offset_leaves_the_training_loss_unchanged_in_float32():
    points, target = (torch.tensor(each[None] + 500_000, dtype=torch.float32) for each in (NODES, OBSERVED))
    assert energy_loss(points, torch.tensor([0]), target, torch.zeros(1)).item() == 0.5


def test_in_one_dimension_it_is_the_integral_that_defines_the_crps():
    rng = np.random.default_rng(0)
    nodes, weights, observed = rng.standard_normal(5), rng.dirichlet(np.ones(5)), 0.3
    integral, _ = integrate.quad(lambda x: (weights @ (nodes <= x) - (observed <= x)) ** 2, -9, 9, points=[*nodes, 0.3])
    assert energy_score(nodes[:, None], weights, np.array([observed])) == pytest.approx(integral)


def test_it_equals_scipy_distances_for_a_batch():
    rng = np.random.default_rng(1)
    nodes, weights, observed = rng.standard_normal((4, 8, 9)), rng.dirichlet(np.ones(8)), rng.standard_normal((4, 9))
    expected = [
        cdist([y], x)[0] @ weights - weights @ cdist(x, x) @ weights / 2 for x, y in zip(nodes, observed, strict=True)
    ]
    assert energy_score(nodes, weights, observed) == pytest.approx(np.array(expected) / 3)


@pytest.mark.parametrize("count", [1, 8])
def test_the_training_loss_in_a_subspace_is_the_score_in_the_whole_space(count):
    rng = np.random.default_rng(2)
    axes = np.linalg.qr(rng.standard_normal((16, 3)))[0]
    points, true, owner = rng.standard_normal((2, count, 3)), rng.standard_normal((5, 16)), np.array([0, 1, 1, 0, 1])
    outside = np.square(true - true @ axes @ axes.T).sum(axis=1)
    loss = energy_loss(*map(torch.from_numpy, (points, owner, true @ axes, outside)))
    assert loss.numpy() / 4 == pytest.approx(energy_score(points[owner] @ axes.T, np.full(count, 1 / count), true))


def test_a_donor_matches_and_has_another_group_and_other_evidence():
    entities = pl.DataFrame({"group": list("aabcd"), "attribute_k": [1.0, 1.0, 1.0, 1.0, 2.0]})
    measured = np.array([0.0, 1.0, 0.0, 2.0, 3.0])
    drawn = np.array(
        [
            donors(entities, measured, entities["attribute_k"].to_numpy(), np.random.default_rng(seed))
            for seed in range(30)
        ]
    )
    assert [set(column) for column in drawn.T.tolist()] == [{3}, {2, 3}, {1, 3}, {0, 1, 2}, {-1}]
