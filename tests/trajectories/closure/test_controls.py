"""Every family of controls gets its right verdict. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import os
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests import worlds
from tests.worlds import carried, judge

SEEDS = [
    0,
    *(
        pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(1, int(os.environ.get("LATENTCERT_TEST_SEEDS", "2")))
    ),
]

GROUPS = {
    "s4": lambda: worlds.permutations(4),
    "s5": lambda: worlds.permutations(5),
    "dihedral": worlds.dihedral,
    "abelian": worlds.abelian,
}
EXACT = {
    **{name: lambda rng, make=make: carried(*make(), rng) for name, make in GROUPS.items()},
    **{
        f"{name}_noisy": lambda rng, make=make: carried(*make(), rng, trees=200, noise=0.1)
        for name, make in GROUPS.items()
    },
    "walled_grid": lambda rng: carried(*worlds.walled_grid(), rng, trees=200),
    "no_op": lambda rng: carried(*worlds.with_no_op(), rng),
    "more_columns_than_rows": lambda rng: carried(*worlds.dihedral(), rng, trees=50, width=400),
}
RESCALINGS = (lambda x: x * 1e6, lambda x: x * 1e-6, lambda x: x + 1e4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", EXACT)
def test_a_linear_representation_is_supported_at_any_scale(family, seed):
    data = EXACT[family](np.random.default_rng(seed))
    rescalings = RESCALINGS if len(SEEDS) > 2 else [RESCALINGS[(seed + len(family)) % 3]]
    for rescale in (lambda x: x, *rescalings):
        claims, _, _ = judge(data.with_latents(rescale(data.latents)), seed, sources="roots")
        assert claims["closure"].verdict == "SUPPORTED", claims["closure"].reason


@pytest.mark.parametrize("seed", SEEDS)
def test_pure_translations_transfer_and_compose(seed):
    rng = np.random.default_rng(seed)
    data = worlds.grow(worlds.abelian()[0], rng)
    shifts, latents = rng.standard_normal((3, 12)), rng.standard_normal((100, 12))[data.tree]
    for row, name in enumerate(data.table["id"]):
        latents[row] += sum(shifts[int(action)] for action in name.split("/")[1:])
    for rescale in (lambda x: x, *RESCALINGS):
        claims, _, _ = judge(data.with_latents(rescale(latents)), seed)
        assert [claims[name].verdict for name in ("one_step", "composition")] == ["SUPPORTED"] * 2
        assert "translation" in claims["one_step"].reason


def _noise(data, rng):
    return rng.standard_normal((len(data.state), 20))


def _drift(data, rng):
    return (
        3 * data.depth[:, None] * rng.standard_normal(20)
        + rng.standard_normal((100, 20))[data.tree]
        + 0.3 * _noise(data, rng)
    )


def _decay(data, rng):
    return 0.3 ** data.depth[:, None] * 10 * rng.standard_normal((100, 20))[data.tree] + 0.3 * _noise(data, rng)


def _nuisance(data, rng):
    return 1e3 * rng.standard_normal(100)[data.tree, None] * rng.standard_normal(20) + _noise(data, rng)


def _code_of_held_states(data, rng):
    return np.hstack([rng.standard_normal((24, 20))[data.state], rng.standard_normal((100, 4))[data.tree]])


HOLLOW = {
    "noise": _noise,
    "constant": lambda data, rng: np.full((len(data.state), 20), 0.1),
    "drift": _drift,
    "decay": _decay,
    "nuisance": _nuisance,
    "random_code": _code_of_held_states,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("decodable", [False, True])
@pytest.mark.parametrize("family", HOLLOW)
@pytest.mark.slow
def test_a_representation_that_no_map_moves_is_never_supported(family, decodable, seed):
    rng = np.random.default_rng(seed)
    data = worlds.grow(worlds.permutations(4)[0], rng, hold_states=family == "random_code")
    latents = HOLLOW[family](data, rng)
    if decodable:
        # 24 random points in three dimensions: a probe tells them apart, and no affine map permutes them.
        latents = np.hstack([latents, rng.standard_normal((24, 3))[data.state]])
    for error in ("relative", "nrmse"):
        sources = "roots" if family == "random_code" or seed % 2 else "all"
        claims, _, _ = judge(data.with_latents(latents), seed, error=error, sources=sources)
        assert claims["closure"].verdict != "SUPPORTED"
        assert claims["one_step"].verdict != "SUPPORTED"
        assert not decodable or family == "constant" or claims["state_available"].verdict == "SUPPORTED"


def _last_action_code(data, rng):
    return data.with_latents(np.hstack([np.eye(7)[data.last], rng.standard_normal((100, 4))[data.tree]]))


def _repeated_trees(jitter):
    def spoil(data, rng):
        # A table of random vectors, which wide maps can only memorise: each test tree copies a training one.
        size = np.count_nonzero(data.tree == 0)
        copied = np.where(data.is_test, data.tree - 4, data.tree) * size + np.arange(len(data.tree)) % size
        table = data.table.with_columns(data.table["action", "state"][copied])
        latents = np.hstack([rng.standard_normal((len(copied), 200)), 5 * np.eye(24)[data.state]])[copied]
        return replace(data, table=table, latents=latents + jitter * rng.standard_normal(latents.shape))

    return spoil


def _shuffled_actions(data, rng):
    actions = data.table["action"].to_list()
    steps = np.flatnonzero(data.depth > 0)
    for row, other in zip(steps, rng.permutation(steps), strict=True):
        actions[row] = data.table["action"][int(other)]
    return replace(data, table=data.table.with_columns(action=pl.Series(actions)))


def _rotated_test(data, rng):
    rotation = np.linalg.qr(rng.standard_normal((40, 40)))[0]
    return data.with_latents(np.where(data.is_test[:, None], data.latents @ rotation, data.latents))


SPOILED = {
    "last_action_code": _last_action_code,
    "repeated_trees": _repeated_trees(0.0),
    "jittered_trees": _repeated_trees(0.01),
    "shuffled_actions": _shuffled_actions,
    "rotated_test": _rotated_test,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", SPOILED)
def test_a_spoiled_study_is_never_supported(family, seed):
    rng = np.random.default_rng(seed)
    data = SPOILED[family](carried(*worlds.permutations(4), rng), rng)
    claims, metrics, _ = judge(data, seed, sources="roots")
    assert claims["closure"].verdict != "SUPPORTED"
    if "trees" in family:
        assert metrics["one_step.left_out.repeats"] == 120
        assert claims["one_step"].verdict == "UNTESTABLE"
