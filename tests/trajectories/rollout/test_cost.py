"""A rollout study stays near its estimate of memory, or is refused before any look is spent."""

import tracemalloc

import numpy as np
import pytest

import latentcert
from latentcert.trajectories.rollout.cost import rollout_cost
from latentcert.trajectories.rollout.settings import RolloutProtocol


def episodes(count, frames, variables):
    """A random walk that two actions push, whose representation is its state."""
    rng = np.random.default_rng(0)
    actions = rng.standard_normal((count, frames, 2))
    states = np.cumsum(actions @ rng.standard_normal((2, variables)), axis=1)
    return {"representations": states.astype(np.float32), "actions": actions[:, 1:], "states": states}


def estimate(count, frames, variables, **protocol):
    shares = {"train": 3 * count // 5, "dev": count // 5, "test": count // 5}
    counts = {part: {"observations": units * frames, "units": units} for part, units in shares.items()}
    return rollout_cost(RolloutProtocol(**protocol), variables, counts, [variables]).memory_bytes


def test_a_long_horizon_on_many_variables_is_refused_before_the_freeze(monkeypatch, tmp_path):
    monkeypatch.setenv("LATENTCERT_MEMORY_GB", "1")
    with pytest.raises(latentcert.InputError, match=r"needs about 1\.\d GB of memory.*shorter horizon"):
        latentcert.certify_rollout(**episodes(500, 170, 50), horizon=100, out=tmp_path / "run")
    assert not list(tmp_path.rglob("frozen.json"))


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("shape", "protocol"), [((50, 64, 12), {"horizon": 30}), ((40, 30, 8), {"horizon": 10, "samples": 8})]
)
def test_a_study_allocates_within_a_factor_of_two_of_its_estimate(shape, protocol, tmp_path):
    def stay(context, actions):
        return np.repeat(context, actions.shape[1], axis=1)

    data = episodes(*shape) | ({"model": stay} if "samples" in protocol else {})
    latentcert.certify_rollout(**episodes(40, 6, 1), horizon=2, out=tmp_path / "imports")
    tracemalloc.start()
    try:
        latentcert.certify_rollout(**data, **protocol, protocol={"diagnostics": []}, out=tmp_path / "run")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The estimate of an empty study is the interpreter and its libraries, which are not traced.
    assert 0.5 < peak / (estimate(*shape, **protocol) - estimate(0, 0, 1)) < 2
