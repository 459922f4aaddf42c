"""Nearest-neighbour searches, against measuring every distance."""

import numpy as np
import pytest
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st

from latentcert.checks import neighbours
from latentcert.checks.spectrum import Matrix


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("exact_rows", [10, 10_000])
def test_repeats_are_found_by_either_search(rng, monkeypatch, exact_rows):
    monkeypatch.setattr(neighbours, "_EXACT_ROWS", exact_rows)
    known = rng.standard_normal((500, 30)) + 1e4
    queries = np.vstack(
        [known[:5], known[5:10] + 0.01 * rng.standard_normal((5, 30)), rng.standard_normal((5, 30)) + 1e4]
    )
    assert (
        neighbours.has_neighbour(Matrix.of(queries), known, np.arange(500), 0.3).tolist() == [True] * 10 + [False] * 5
    )
    assert (
        neighbours.has_neighbour(Matrix.of(queries), known, np.arange(500), 1e-9).tolist() == [True] * 5 + [False] * 10
    )


@given(
    st.integers(1, 90), st.sampled_from([1e-9, 1e-4, 0.3, 3.0]), st.sampled_from([1e-30, 1.0, 1e30]), st.integers(0, 99)
)
def test_the_projected_search_equals_measuring_every_distance(width, radius, unit, seed):
    rng = np.random.default_rng(seed)
    known = rng.standard_normal((200, width)) + 50 * rng.integers(2, size=(200, 1))
    offsets = rng.standard_normal((80, width))
    offsets *= radius * rng.choice([0, 0.99, 1.01, 5], (80, 1)) / np.linalg.norm(offsets, axis=1, keepdims=True)
    queries = known[:80] + offsets
    found = neighbours.has_neighbour(Matrix.of(unit * queries), unit * known, np.arange(200), unit * radius)
    assert found.tolist() == (scipy.spatial.distance.cdist(queries, known).min(axis=1) <= radius).tolist()


def test_spacing_ignores_neighbours_of_the_same_unit():
    points = np.array([[0.0], [0.1], [5.0], [5.1]])
    assert neighbours.median_spacing(points, np.arange(4), np.array([0, 0, 1, 1]), 4) == pytest.approx(4.95)
