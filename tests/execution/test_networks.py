"""The networks, their training, and the table of the executor, against plain computations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit

from latentcert.checks.arrays import Bundle
from latentcert.errors import InputError
from latentcert.execution.evaluation import FrozenExecutor
from latentcert.execution.fitting import compiler_training, fit
from latentcert.execution.networks import (
    STATE,
    Likelihood,
    gru,
    likelihood,
    new_compiler,
    new_gru,
    nodes,
    posterior,
    table_executor,
    tensors,
)
from latentcert.execution.parts import Script, as_patches, evidence_scaling, merge_bundles, script_of
from latentcert.execution.readout_chart import stored_chart
from latentcert.execution.tabulating import instrument, table_error, tabulate
from latentcert.execution.training import (
    Learner,
    belief_loss,
    checkpoints,
    executor_training,
    start_of_training,
)
from latentcert.workers.scheduler import Scheduler
from tests.execution import tanks
from tests.lm.conftest import device as device


@pytest.fixture
def opened(networks):
    return networks.opened


def changed(cell, **protocol):
    return replace(cell, protocol=cell.protocol.model_copy(update=protocol))


@pytest.mark.slow
def test_the_papers_networks_earn_the_claims_and_are_scored_beside_the_direct_control(networks):
    assert (networks.verdict, networks.facts["compilers"]) == ("SUPPORTED", {"drip": "gru", "hum": "gru"})
    assert networks.metrics["nmse.fused"] < networks.metrics["nmse.direct"]


def test_the_gru_is_that_of_torch():
    weights, sequences = tensors(new_gru(np.random.default_rng(0), 5)), torch.randn(3, 7, 5)
    theirs = torch.nn.GRU(5, STATE, batch_first=True)
    names = {"weight_ih_l0": "wx", "weight_hh_l0": "wh", "bias_ih_l0": "bx", "bias_hh_l0": "bh"}
    theirs.load_state_dict({name: weights[f"gru/{ours}"] for name, ours in names.items()})
    torch.testing.assert_close(torch.stack(gru(weights, sequences), dim=1), theirs(sequences)[0])


def test_the_optimiser_is_adamw_with_clipping():
    start = np.array([2.0, -1.0, 0.1], np.float32)
    ours, theirs = Learner({"w": start}, "cpu", rate=0.1, decay=0.1), torch.tensor(start, requires_grad=True)
    reference = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.1)
    for _ in range(29):
        ours.step(ours.flat.pow(4).sum())
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 1.0)
        reference.step()
    torch.testing.assert_close(ours.flat, theirs)


def test_fusing_two_blind_sensors_gives_the_covariances_of_the_proposition():
    noise, readings = 0.25, torch.tensor([[1.0, -2.0]], dtype=torch.float64)
    sensors = [Likelihood(readings, torch.diag(axis)[None] / noise) for axis in torch.eye(2, dtype=torch.float64)]
    alpha = noise / (1 + noise)
    assert posterior(sensors[:1])[1][0].numpy() == pytest.approx(np.diag([alpha, 1]))
    mean, covariance = posterior(sensors)
    assert covariance[0].numpy() == pytest.approx(alpha * np.eye(2))
    assert mean.numpy() == pytest.approx(readings.numpy() / (1 + noise))


@pytest.mark.parametrize(
    ("rank", "corners", "count"),
    [(1, True, 2), (3, True, 8), (7, True, 14), (1, False, 32), (16, False, 32), (17, False, 64)],
)
def test_the_nodes_have_the_mean_and_covariance_of_the_belief(rank, corners, count):
    rng, columns = np.random.default_rng(0), max(1, rank - 1)
    weights = tensors(new_compiler(rng, "full", 2, rank, columns), dtype=torch.float64)
    belief = [likelihood(weights, "full", torch.from_numpy(rng.standard_normal((1, 4, 2))), rank)]
    (points,), (mean, covariance) = nodes("full", belief, corners).numpy(), posterior(belief)
    assert (len(points), np.linalg.matrix_rank(belief[0].information[0].numpy())) == (count, columns)
    assert points.mean(axis=0) == pytest.approx(mean[0].numpy())
    assert np.cov(points.T, bias=True) == pytest.approx(covariance[0].numpy().squeeze())


def test_shared_prefixes_are_stepped_once():
    actions = [np.array(each, float)[:, None] for each in ([1, 2, 0], [1, 2, 3, 0], [2, 2])]
    parents, inputs, read = Script(list("abc"), actions, [each[:, 0] != 1 for each in actions]).tree
    assert (parents, inputs[:, 0].tolist()) == ([-1, 0, 1, 1, 3, -1, 5], [1, 2, 0, 3, 0, 2, 2])
    assert read == [1, 2, 1, 3, 4, 5, 6]


@pytest.mark.slow
def test_rollouts_equal_the_stored_equations_word_by_word(opened):
    a, dev, theta = opened.fitted.arrays, opened.parts["dev"], np.array([0.7, -1.1])
    w, expected = opened.fitted.under("executor/mlp"), []
    for word in tanks.FIT:
        state = (a["state/start"] - a["state/mean"]) * a["state/gain"]
        for action, scored in zip(dev.arrays[f"actions/{word}"], dev.arrays[f"scored/{word}"], strict=True):
            hidden = x = np.concatenate([state, (action - a["action/mean"]) * a["action/gain"], theta])
            for layer in "12":
                hidden = w[f"w{layer}"] @ hidden + w[f"b{layer}"]
                hidden = hidden * expit(hidden)
            state = state + a["state/spread"] * (w["w3"] @ hidden + w["b3"] + w["skip"] @ x)
            if scored:
                expected += list((state / a["state/gain"] + a["state/mean"] - a["readout/mean"]) * a["readout/gain"])
    executed = FrozenExecutor(opened.fitted, script_of(dev, tanks.FIT), None)("any", theta[None])
    assert executed[0] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("executor", ["step", "program"])
@pytest.mark.slow
def test_a_resumed_checkpoint_is_the_one_trained_straight_through(opened, tmp_path, device, executor):
    def last(count, folder):
        cell = changed(opened.cell, executor=executor, executor_updates=150, executor_checkpoints=count)
        training = executor_training(opened.parts["train"], opened.fitted, cell.protocol, 0)
        return dict(checkpoints(training, Scheduler(device=device, cache=tmp_path / folder)))

    straight, resumed = last(1, "a"), last(3, "b")
    assert list(resumed) == [50, 100, 150]
    assert all(np.array_equal(straight[150][name], weight) for name, weight in resumed[150].items())
    assert not np.array_equal(resumed[100]["mlp/w1"], resumed[150]["mlp/w1"])


@pytest.mark.parametrize("rank", [1, 3])
def test_the_table_reproduces_a_cubic_exactly_up_to_its_edges(rank):
    def cubic(theta):
        return np.prod(theta**3 - np.arange(rank) * theta + 1, axis=-1, keepdims=True)

    low, high = np.full(rank, -1.0), 1.0 + np.arange(rank)
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 6).T, indexing="ij"), axis=-1)
    execute = table_executor({"low": low, "high": high, "values": cubic(grid)}, dtype=torch.float64)
    theta = np.random.default_rng(0).uniform(low - 0.2, high + 0.2, (50, rank))
    assert execute(torch.from_numpy(theta)).numpy() == pytest.approx(cubic(theta.clip(low, high)))


@pytest.mark.slow
def test_the_table_is_as_accurate_as_recorded_at_new_coordinates(opened):
    fitted, theta = opened.fitted, stored_chart(opened.fitted).coordinates(opened.parts["dev"])
    true = FrozenExecutor(fitted, script_of(opened.parts["dev"], tanks.FIT), None)("any", theta)
    assert 0 < table_error(fitted.under("table"), theta, true) < 2 * fitted.facts["table"]["error"] < 0.01


@pytest.mark.slow
def test_the_loss_and_its_gradient_through_the_table_are_those_through_rollouts(opened, device):
    results = []
    for used in (True, False):
        fitted = merge_bundles(opened.fitted, Bundle(facts={"table": {"used": used}}))
        training = compiler_training("full", [0], fitted, opened.parts["train"], opened.parts["dev"], opened.cell)
        (loss, count), learner = (
            belief_loss(training, "train", device),
            Learner(start_of_training(training)[0], device, 0.1),
        )
        value = loss(learner.weights, np.arange(count))
        results.append((value.item(), torch.autograd.grad(value, learner.flat)[0]))
    (tabled, gradient), (rolled, true_gradient) = results
    assert tabled != rolled
    assert tabled == pytest.approx(rolled, rel=1e-3)
    assert (gradient - true_gradient).norm() < 0.01 * true_gradient.norm()


@pytest.mark.slow
def test_an_inaccurate_table_gives_way_to_rollouts(opened, device, caplog):
    cell = changed(opened.cell, executor_updates=20, compiler_updates=2, table_error=0.0)
    fitted = fit(replace(cell, unseal="always"), opened.parts, Scheduler(device=device))
    assert (fitted.facts["table"]["used"], fitted.facts["table"]["size"] > 5) == (False, True)
    assert "executor/mlp/w1" in instrument(fitted, opened.parts["train"]).arrays
    assert fitted.under("full/1") and fitted.under("direct")
    assert "through rollouts" in caplog.text


@pytest.mark.slow
def test_a_chart_of_high_rank_is_not_tabulated(opened):
    through = instrument(opened.fitted, opened.parts["train"])
    assert tabulate(through, np.zeros((9, 6)), 0.005, 0, None, Scheduler()).facts["used"] is False


def test_long_evidence_is_read_in_patches_and_a_shared_feature_is_zero():
    measured = np.random.default_rng(0).standard_normal((6, 41, 2))
    measured[:, :, 1] = 0.1 * np.arange(41)
    (evidence,) = as_patches([measured], Bundle(evidence_scaling([measured])))
    assert evidence.shape == (6, 14, 6)
    steps, centred = evidence.reshape(6, 42, 2), measured[:, :, 0] - measured[:, :, 0].mean(axis=0)
    assert not steps[:, 0].any()
    assert not steps[:, :, 1].any()
    assert steps[:, 1:, 0] == pytest.approx(centred / centred.std())


@pytest.mark.slow
def test_an_absent_device_is_named(opened):
    with pytest.raises(InputError, match='"cuda:99"'):
        fit(opened.cell, opened.parts, Scheduler(device="cuda:99"))


def test_a_gradient_that_is_not_finite_leaves_the_weights_finite():
    learner = Learner({"w": np.array([0.0, 4.0], np.float32)}, "cpu", rate=0.1)
    learner.step(learner.weights["w"].sqrt().sum())
    assert learner.arrays(learner.flat)["w"] == pytest.approx([0.0, 3.9])
