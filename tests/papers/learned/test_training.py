"""The small transformer, and training that resumes to the same bits."""

import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from latentcert.errors import InputError
from latentcert.papers.learned import training
from latentcert.papers.learned.network import Transformer, advance, read
from latentcert.papers.learned.recipe import PAD
from latentcert.papers.learned.source import LearnedSettings
from latentcert.papers.learned.training import TRAIN, Stop, train, trained
from latentcert.papers.worlds import WORLDS
from latentcert.workers.scheduler import Scheduler

SMALL = {"kind": "learned", "layers": 2, "width": 32, "batch": 160, "examples": 1600}


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


def recipe(seed=0, **changes):
    return LearnedSettings(**SMALL | changes).recipe(WORLDS["s4"](), seed)


def same(state, other):
    return all(np.array_equal(state[name], other[name]) for name in ("weights", "momentum", "variance"))


def test_the_site_and_the_answer_equal_those_of_torchs_own_layers(device):
    shape, rng = recipe().shape, np.random.default_rng(0)
    weights = shape.initial_weights(0) + rng.normal(0, 0.1, shape.parameters).astype(np.float32)
    pieces = np.split(weights, np.cumsum([np.prod(size) for size in shape.layout().values()])[:-1])
    part = {name: torch.tensor(p.reshape(size)) for (name, size), p in zip(shape.layout().items(), pieces, strict=True)}
    names = {"self_attn.in_proj_": "attend_in", "self_attn.out_proj.": "attend_out", "linear1.": "mix_in"}
    names |= {"linear2.": "mix_out", "norm1.": "attend_norm", "norm2.": "mix_norm"}
    blocks = [torch.nn.TransformerEncoderLayer(32, 4, 128, 0.0, "gelu", norm_first=True) for _ in range(2)]
    for layer, block in enumerate(blocks):
        block.load_state_dict({k + e: part[f"{layer}.{v}.{e}"] for k, v in names.items() for e in ("weight", "bias")})

    words = np.array([[3, 1, 4, 1], [PAD] * 4, [5, 2, PAD, PAD], [0, 2, PAD, PAD]])
    tokens = shape.tokens(np.array([7, 23, 0, 11]), words)
    captured = [read(shape, weights, tokens, depth, torch.device(device)) for depth in range(3)]
    for row, padded in enumerate(tokens):
        alone = padded[padded != PAD]
        stream = [part["tokens"][alone] + part["positions"][: len(alone)]]
        for block in blocks:
            stream.append(block(stream[-1], torch.nn.Transformer.generate_square_subsequent_mask(len(alone))).detach())
        for ours, plain in zip(captured, stream, strict=True):
            np.testing.assert_allclose(ours["site"][row], plain[-1].numpy(), atol=1e-4)
        last = torch.nn.functional.layer_norm(stream[-1][-1], [32], part["final_norm.weight"], part["final_norm.bias"])
        assert captured[0]["answers"][row] == (part["head.weight"] @ last + part["head.bias"]).argmax()


def test_a_later_action_changes_no_earlier_position(device):
    shape = recipe().shape
    model = Transformer(shape, torch.tensor(shape.initial_weights(0), device=device))
    one, other = (model.residuals(torch.tensor([[5, 24, 25, last, 27]], device=device))[-1][0] for last in (26, 29))
    assert (one == other).all(dim=1).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("supervise", ["endpoint", "prefixes"])
@pytest.mark.slow
def test_training_learns_one_action_and_its_labels_are_the_worlds(supervise, device):
    world, plan = WORLDS["s4"](), recipe(supervise=supervise, length=2, batch=64, examples=12800, learning_rate=1e-2)
    tokens, states, shares = plan.examples(3)
    assert np.array_equal(states[:, -1], world.after(tokens[:, 0], tokens[:, 1:] - 24))
    assert set((shares > 0).sum(axis=1)) == {1 if supervise == "endpoint" else 3}

    weights = advance(plan, None, range(plan.steps), torch.device(device))["weights"]
    answers = read(plan.shape, weights, tokens[:, :2], None, torch.device(device))["answers"]
    assert np.mean(answers == states[:, 1]) > 0.25  # Chance is 1 in 24.


def test_training_equals_torchs_adamw_with_decay_on_the_matrices_alone():
    plan = recipe(weight_decay=5.0)
    sizes = plan.shape.layout().values()
    pieces = torch.tensor(plan.shape.initial_weights(0)).split([int(np.prod(size)) for size in sizes])
    parts = [piece.clone().requires_grad_() for piece in pieces]
    groups = [{"params": part, "weight_decay": 5.0 * (len(size) == 2)} for part, size in zip(parts, sizes, strict=True)]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for step in range(plan.steps):
        tokens, states, shares = map(torch.tensor, plan.examples(step))
        model = Transformer(plan.shape, torch.cat(parts))
        logits = model.logits(model.residuals(tokens)[-1])
        optimiser.zero_grad()
        (torch.nn.functional.cross_entropy(logits.mT, states, reduction="none") * shares).sum().backward()
        torch.nn.utils.clip_grad_norm_(parts, 1.0)
        for group in optimiser.param_groups:
            group["lr"] = plan.rate(step)
        optimiser.step()
    ours = advance(plan, None, range(plan.steps), torch.device("cpu"))["weights"]
    # A key's bias has no gradient but rounding error, which Adam magnifies, so a few weights differ more.
    assert np.quantile(np.abs(ours - torch.cat(parts).detach().numpy()), 0.99) < 1e-6


def test_neither_pauses_nor_threads_change_a_bit(device):
    plan, where, threads = recipe(), torch.device(device), torch.get_num_threads()
    whole = advance(plan, None, range(10), where)
    torch.set_num_threads(3 if threads == 1 else 1)
    try:
        paused = advance(plan, advance(plan, None, range(3), where), range(3, 10), where)
    finally:
        torch.set_num_threads(threads)
    assert same(whole, paused)
    assert not same(whole, advance(replace(plan, seed=1), None, range(10), where))


KILLED = f"""
import os, signal, sys
from latentcert.papers.learned import training
from latentcert.papers.learned.recipe import Recipe
from latentcert.papers.learned.source import LearnedSettings
from latentcert.papers.worlds import WORLDS
from latentcert.workers.scheduler import Scheduler
rate = Recipe.rate
Recipe.rate = lambda self, step: os.kill(os.getpid(), signal.SIGKILL) if step == 7 else rate(self, step)
training._MAX_STRETCH_STEPS = 3
training.train([(LearnedSettings(**{SMALL}).recipe(WORLDS["s4"](), 0), 10)], Scheduler(device=sys.argv[1]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_killed_training_resumes_from_its_last_stop_to_the_same_weights(device, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED, device], check=False).returncode == -signal.SIGKILL
    plan, scheduler, stretches = recipe(), Scheduler(device=device), []
    monkeypatch.setattr(training, "_MAX_STRETCH_STEPS", 3)
    monkeypatch.setattr(
        "latentcert.papers.learned.network.advance", lambda *given: stretches.append(given[2]) or advance(*given)
    )
    resumed = trained(plan, 10, scheduler)
    assert stretches == [range(6, 9), range(9, 10)]
    assert np.array_equal(resumed.weights, advance(plan, None, range(10), torch.device(device))["weights"])
    assert [path.name for path in (scheduler.cache / TRAIN.name).iterdir()] == [Stop(plan, 10, checkpoint=True).entry]


@pytest.mark.slow
def test_workers_and_a_damaged_checkpoint_change_nothing(device):
    plans, scheduler = [recipe(0), recipe(1)], Scheduler(workers=2, device=device)
    train([(plan, step) for plan in plans for step in (0, 4)], scheduler)
    for file in (scheduler.cache / TRAIN.name / Stop(plans[0], 4, checkpoint=True).entry).glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-8] + bytes(range(8)))
    train([(plan, step) for plan in plans for step in (0, 4, 10)], scheduler)
    for plan in plans:
        expected = advance(plan, None, range(10), torch.device(device))["weights"]
        assert np.array_equal(trained(plan, 10, scheduler).weights, expected)


def test_a_batch_too_large_for_memory_is_an_input_error(monkeypatch):
    monkeypatch.setattr(Transformer, "residuals", Mock(side_effect=torch.OutOfMemoryError("CUDA")))
    with pytest.raises(InputError, match=r"batches of 160 runs out of memory on cpu.*lower source\.batch"):
        trained(recipe(), 1, Scheduler())


def test_divergence_and_a_missing_device_are_input_errors():
    with pytest.raises(InputError, match=r"diverged.*Lower source\.learning_rate"):
        trained(recipe(learning_rate=1.0, weight_decay=100.0, batch=2, examples=80), 40, Scheduler())
    with pytest.raises(InputError, match='"cuda:99" is not available'):
        trained(recipe(), 1, Scheduler(device="cuda:99"))
