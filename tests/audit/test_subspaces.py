import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from latentcert.audit.closure.subspaces import _before_a_tie, _left_out
from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, edit, edit_array, edit_json, facts, nudge, rewrite_all

SITE = ["facts", "sites", "latent"]
TURN = np.array([[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]])


def edit_subspace(run, change, matrices=("reader", "writer")):
    fitted = bundle(run, "fitted")
    for name in {facts(fitted)["sites"]["latent"]["subspace"][matrix] for matrix in matrices}:
        edit_array(fitted, name, lambda matrix: np.ascontiguousarray(change(matrix)))
    rewrite_all(run)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("closed", {"subspace.rank": 3}),
        ("closed_continuous_sites", {"site.hiss.subspace.rank": 0, "site.mixed.subspace.rank": 3}),
        ("nothing_closed", {"subspace.rank": 0}),
        ("closed_on_dev", {"subspace.rank": 10, "dev.site.all.subspace.rank": 10}),
        ("directions", {"subspace.rank": 3}),
    ],
)
def test_the_rank_is_recomputed(built, name, ranks):
    audit = audit_run(built(name))
    assert audit.faults == []
    assert {key: audit.recomputed[key] for key in ranks} == ranks


@pytest.mark.parametrize(
    ("name", "change", "matrices", "words"),
    [
        ("closed", lambda m: m[:, :2], ("reader", "writer"), "has rank 2, but the search finds 3"),
        ("closed", lambda m: m + 1e-4 * np.roll(m, 1, axis=0), ("reader",), "not the one that the search finds"),
        ("closed", nudge, ("reader", "writer"), "writer is not orthonormal"),
        ("closed", nudge, ("reader",), "not the regression"),
        ("closed", lambda m: m * [1, 1, 0], ("reader",), "not the one that the search finds"),
        ("closed", lambda m: m @ TURN, ("reader", "writer"), "in uncorrelated coordinates"),
        ("closed", lambda m: m[:, ::-1], ("reader", "writer"), "order of their singular values"),
        ("closed", lambda m: np.roll(m, 1, axis=0), ("writer",), "not the regression"),
        ("nothing_closed", lambda m: np.eye(12, 1), ("reader", "writer"), "has rank 1, but the search finds 0"),
        ("directions", lambda m: m[:, :2], ("reader", "writer"), "has rank 2, but the directions span 3"),
        ("directions", lambda m: np.roll(m, 1, axis=0), ("reader", "writer"), "not the span of the directions"),
        ("directions", nudge, ("reader", "writer"), "orthonormal"),
    ],
)
def test_another_subspace(copy, name, change, matrices, words):
    run = copy(name)
    edit_subspace(run, change, matrices)
    assert caught(run, "fitted/", words)


def test_white_coordinates_in_place_of_the_sites_own(copy):
    run = copy("closed")
    fitted = bundle(run, "fitted")
    reader = load_file(fitted / "arrays.safetensors")[facts(fitted)["sites"]["latent"]["subspace"]["reader"]]
    train = load_file(bundle(run, "loaded", "train") / "arrays.safetensors")["site/latent"]
    deviations = np.std(train @ reader, axis=0)
    # The span, WᵀR = I and every patch stay as they were: only distances change.
    edit_subspace(run, lambda matrix: matrix / deviations, ["reader"])
    edit_subspace(run, lambda matrix: matrix * deviations, ["writer"])
    assert caught(run, "fitted/", "writer is not orthonormal")


def test_other_directions_with_their_own_span(copy):
    run = copy("directions")
    edit_array(bundle(run, "fitted"), "directions", lambda given: np.roll(given, 1, axis=0))
    edit_subspace(run, lambda matrix: np.roll(matrix, 1, axis=0))
    assert caught(run, "fitted/", "directions is not the one that frozen.json fixed")


@pytest.mark.parametrize(
    ("name", "keys", "new", "words"),
    [
        ("closed", ["subspace_variance"], nudge, "subspace_variance"),
        ("closed", ["scales", "rounding"], nudge, "the scale rounding"),
        ("closed", ["subspace"], None, "holds no subspace"),
        ("noisy", ["subspace"], {"reader": "0", "writer": "0"}, "the study is of the whole site"),
    ],
)
def test_an_altered_fit(copy, name, keys, new, words):
    run = copy(name)
    edit(bundle(run, "fitted") / "bundle.json", SITE + keys, new)
    rewrite_all(run)
    assert caught(run, "fitted/", words)


@pytest.mark.parametrize("metric", ["subspace.rank", "subspace.variance", "site.hiss.subspace.rank"])
def test_an_altered_metric(copy, metric):
    run = copy("closed_continuous_sites")
    edit(run / "certificate.json", ["metrics", metric], lambda value: value + 1)
    rewrite_all(run)
    assert caught(run, "certificate.json", metric)


def test_a_dropped_caveat(copy):
    run = copy("closed")
    edit_json(run / "certificate.json", lambda record: record["caveats"].pop("subspace"))
    edit(bundle(run, "scored", "development") / "bundle.json", ["facts", "caveats"], {})
    rewrite_all(run)
    assert caught(run, "evidence/", "caveats", "subspace")
    assert caught(run, "certificate.json", "caveats", "subspace")


def test_a_dropped_check_of_the_rank(copy):
    run = copy("nothing_closed")
    path = bundle(run, "scored", "development") / "bundle.json"
    edit(path, ["facts", "checks", "informative"], lambda checks: checks[1:])
    rewrite_all(run)
    assert caught(run, "subspace_rank", "is missing")


def test_a_changed_gate_must_be_told(copy):
    run = copy("closed_continuous_sites")
    assert list(json.loads((run / "certificate.json").read_text())["gates_changed"]) == ["subspace_unexplained"]
    edit(run / "certificate.json", ["gates_changed"], {})
    rewrite_all(run)
    assert caught(run, "gates_changed", "subspace_unexplained")


@pytest.mark.parametrize(("name", "told"), [("directions", "whole"), ("written_directions", np.eye(12, 2).tolist())])
def test_a_study_that_tells_of_other_directions(copy, name, told):
    run = copy(name)
    edit(run / "frozen.json", ["study", "protocol", "subspace"], told)
    rewrite_all(run)
    assert caught(run, "frozen.json", "the study's protocol.subspace")


def test_left_out_residuals_are_those_of_refits():
    inputs, targets = np.random.default_rng(0).standard_normal((2, 12, 3))
    design, penalty = np.column_stack([inputs, np.ones(12)]), np.diag([1e-3 * 12] * 3 + [0])
    for row, residual in enumerate(_left_out(inputs, targets)):
        x, y = np.delete(design, row, axis=0), np.delete(targets, row, axis=0)
        assert residual == pytest.approx(targets[row] - design[row] @ np.linalg.solve(x.T @ x + penalty, x.T @ y))


def test_no_cut_splits_a_tie():
    values = np.array([3, 2, 2 - 1e-7, 2 - 2e-7, 1])
    assert [_before_a_tie(values, count) for count in range(6)] == [0, 1, 1, 1, 4, 5]
