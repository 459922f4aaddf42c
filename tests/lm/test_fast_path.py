import numpy as np
import pytest
import torch

from latentcert.errors import InputError
from latentcert.lm import passes, runner
from latentcert.lm.jobs import build_trie
from latentcert.workers.scheduler import Scheduler
from tests.lm.reference import (
    TEXTS,
    assert_close,
    assert_reads_as_reference,
    blocks_of,
    model_of,
    reference,
)
from tests.tiny_models import ARCHITECTURES, BLOCKS, WIDTH, tiny_model, tiny_tokenizer

SHARING = {"llama", "qwen3", "gpt2", "gemma2", "gemma3_text", "granite"}
VECTORS = np.random.default_rng(0).normal(size=(len(TEXTS), WIDTH)).astype(np.float32)
TOKENS = [np.array(tiny_tokenizer().encode(text)) for text in TEXTS]


@pytest.fixture(autouse=True)
def _hooks_only_watch(monkeypatch):
    """The hooks here count tokens, and would otherwise send the model down the plain path."""
    monkeypatch.setattr(passes, "is_hooked", lambda _: False)


def tokens_through(module):
    """A list that grows by the number of tokens in each call of the module."""
    counts = []
    module.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2].numel()))
    return counts


def fell_back(reading):
    return any("plain forward pass" in note for note in reading.notes)


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "bert"])
def test_capture_and_patch_equal_the_plain_forward_pass(architecture, device):
    model = tiny_model(architecture).to(device)
    live_model = model_of(model, position=-2, batch_size=4)
    patched = live_model.patch(TEXTS, "h2", VECTORS, Scheduler())
    reading = live_model.answer(TEXTS, Scheduler())
    assert_reads_as_reference(reading, model, TEXTS, -2)
    assert_close(patched, reference(model, TEXTS, -2, 2, VECTORS)[1])
    # A patch that had fallen back would have taken the later capture with it.
    assert fell_back(reading) == (architecture not in SHARING)


@pytest.mark.parametrize(("position", "depth"), [(-1, 0), (-1, 3), (-1, BLOCKS), (1, 1), (1, BLOCKS)])
def test_a_patch_is_right_at_any_token_and_depth(position, depth, device):
    model = tiny_model("gpt2").to(device)
    live_model = model_of(model, position=position)
    patched = live_model.patch(TEXTS, f"h{depth}", VECTORS, Scheduler())
    assert_close(patched, reference(model, TEXTS, position, depth, VECTORS)[1])
    assert not fell_back(live_model.answer(TEXTS, Scheduler()))


def test_eager_attention_shares_tokens_too(device):
    model = tiny_model("llama", attention="eager").to(device)
    reading = model_of(model).answer(TEXTS, Scheduler())
    assert reading.notes == []
    assert_reads_as_reference(reading, model, TEXTS)


@pytest.mark.parametrize("architecture", ["mistral", "gpt_neo", "bloom", "mamba", "lfm2"])
def test_the_self_check_alone_catches_windows_and_recurrent_state(architecture, device, monkeypatch):
    monkeypatch.setattr(runner, "obstacle", lambda *_: None)
    model = tiny_model(architecture).to(device)
    reading = model_of(model).answer(TEXTS, Scheduler())
    assert "plain forward pass" in reading.notes[0]
    assert_reads_as_reference(reading, model, TEXTS)
    patched = model_of(model).patch(TEXTS, "h1", VECTORS, Scheduler())
    assert_close(patched, reference(model, TEXTS, -1, 1, VECTORS)[1])


def test_a_longer_prompt_is_checked_again(monkeypatch):
    monkeypatch.setattr(runner, "obstacle", lambda *_: None)
    live_model = model_of(tiny_model("mistral"))
    assert live_model.answer(["the jar is", "the cup is"], Scheduler()).notes == []
    assert "changed the results" in live_model.answer(TEXTS[:1], Scheduler()).notes[0]


def test_a_value_that_is_not_finite_is_blamed_on_its_own_prompt_after_the_self_check_has_passed():
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data[tiny_tokenizer().encode(" red")[0]] = torch.inf
    live_model = model_of(model)
    assert live_model.answer([f"the {vessel} is blue" for vessel in ("jar", "cup", "bowl")], Scheduler()).notes == []
    with pytest.raises(InputError, match='Row "b": a value of h0 is not finite'):
        live_model.answer(["the blue", "the red"], Scheduler(), ["a", "b"])


def test_a_short_window_is_named_and_matters_only_to_longer_prompts():
    live_model = model_of(tiny_model("mistral"))
    assert "window of 4 tokens" in live_model.answer(TEXTS, Scheduler()).notes[0]
    assert live_model.answer(["the jar is red", "the jar is blue"], Scheduler()).notes == []


def test_each_distinct_beginning_is_computed_once():
    model = tiny_model("llama")
    first, head = tokens_through(blocks_of(model)[0]), tokens_through(model.lm_head)
    last_mlp = tokens_through(blocks_of(model)[-1].mlp.down_proj)
    reading = model_of(model, batch_size=2).answer(TEXTS, Scheduler())
    beginnings = len({tuple(tokens[: size + 1]) for tokens in TOKENS for size in range(len(tokens))})
    assert len(head) > 2
    assert beginnings < sum(first) <= beginnings + 2 * max(map(len, TOKENS))
    assert sum(last_mlp) < sum(first) - beginnings / 2
    assert 0 < np.isfinite(reading.answer_mass).sum() < len(TEXTS)


def test_a_repeated_prompt_costs_one_token_a_donor():
    model = tiny_model("llama")
    counts = tokens_through(blocks_of(model)[0])
    model_of(model).patch([TEXTS[4]] * len(VECTORS), "h2", VECTORS, Scheduler())
    assert counts[0] == len(TOKENS[4]) - 1 + len(VECTORS)


@pytest.mark.parametrize("site", ["h0", "h2"])
def test_without_answers_nothing_runs_past_the_deepest_site_or_the_position(site, device):
    model = tiny_model("llama").to(device)
    want = reference(model, TEXTS, -2)[0][:, int(site[1:])]
    first, third = tokens_through(model.model.embed_tokens), tokens_through(blocks_of(model)[2])
    reading = model_of(model, answers=[], sites=[site], position=-2).answer(TEXTS, Scheduler())
    assert_close(reading.activations[site], want)
    assert (reading.logits.shape, fell_back(reading), third) == ((len(TEXTS), 0), False, [])
    assert first[0] == len(build_trie([tokens[:-1] for tokens in TOKENS]))


def run_short_of_memory(model, room, error, **settings):
    def allocate(_, args):
        if args[0].shape[:2].numel() > room:
            raise error

    blocks_of(model)[1].register_forward_pre_hook(allocate)
    return model_of(model, **settings).answer(TEXTS, Scheduler())


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize(
    ("error", "batch_size"),
    [
        (torch.OutOfMemoryError("CUDA"), None),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), None),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), 64),
    ],
)
def test_passes_shrink_until_they_fit_in_memory(architecture, error, batch_size):
    model = tiny_model(architecture)
    reading = run_short_of_memory(model, max(map(len, TOKENS)), error, batch_size=batch_size)
    assert_reads_as_reference(reading, model, TEXTS)
    assert fell_back(reading) == (architecture not in SHARING)


def test_no_room_for_one_prompt_is_an_input_error():
    with pytest.raises(InputError, match="out of memory on cpu with a single prompt"):
        run_short_of_memory(tiny_model("llama"), 0, MemoryError())
