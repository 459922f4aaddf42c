"""The rescues: a chart of rank states − 1, and residual MLPs."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

from latentcert.papers.worlds import World
from latentcert.trajectories.closure.method import METHOD
from tests import worlds


def rescues(data, **protocol):
    _, metrics, opened = worlds.judge(data, sources="roots", error="nrmse", **protocol)
    return METHOD.diagnostics["rescues"](opened).diagnostic, metrics


def ring(rng, noise):
    """Four states, coded one-hot beside a context for each tree and twelve columns of noise."""
    world = World.of(range(4), str, {"turn": lambda s: (s + 1) % 4, "flip": lambda s: -s % 4})
    data = worlds.grow(world, rng, trees=100)
    code = np.eye(4)[data.state] + 0.03 * rng.standard_normal((100, 4))[data.tree]
    return data.with_latents(np.hstack([code, noise * rng.standard_normal((len(code), 12))]))


def test_the_chart_drops_noise_outside_the_states_span_and_is_scikit_learns():
    data = ring(np.random.default_rng(0), noise=0.17)
    found, whole = rescues(data)
    assert (found.label, found.metrics["chart.rank"]) == ("CHART_RESCUES", 3)
    assert "leading 3 principal components" in found.findings[0].text

    train = (data.table["split"] == "train").to_numpy()
    starts, ends = (data.latents[train & (data.depth == depth)] for depth in (0, 1))
    chart = PCA(3, svd_solver="full").fit(np.vstack([starts, starts, ends]))
    _, charted, _ = worlds.judge(data.with_latents(chart.transform(data.latents)), sources="roots", error="nrmse")
    for name, metrics in (("affine", whole), ("chart", charted)):
        for kind in ("one_step", "composition"):
            assert found.metrics[f"{name}.{kind}"] == pytest.approx(metrics[f"{kind}.nrmse"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "label"), [(0.0, "NOTHING_TO_RESCUE"), (2.0, "NO_RESCUE")])
def test_an_exact_code_needs_no_rescue_and_a_drowned_one_gets_none(noise, label):
    found, _ = rescues(ring(np.random.default_rng(0), noise))
    assert (found.label, found.findings) == (label, [])


def test_mlps_rescue_a_curved_law_over_two_steps():
    rng = np.random.default_rng(0)
    data = worlds.grow(worlds.setters(2)[0], rng, trees=150)
    laws, latents = (lambda x: 2 * x**2 - 1, lambda x: np.cos(np.pi * x)), rng.uniform(-1, 1, (150, 1))[data.tree]
    for row in np.flatnonzero(data.depth):
        parent = row - 1 if data.depth[row] == 2 else np.searchsorted(data.tree, data.tree[row])
        latents[row] = laws[data.last[row]](latents[parent])
    found, _ = rescues(data.with_latents(latents))
    assert found.label == "MLP_RESCUES"
    assert found.metrics["mlp.composition"] < 0.15 < 0.8 < found.metrics["affine.composition"]
