import numpy as np
import pytest
import torch

from latentcert.errors import InputError
from latentcert.workers.scheduler import Scheduler
from tests.lm.reference import (
    SITES,
    TEXTS,
    assert_close,
    assert_reads_as_reference,
    blocks_of,
    model_of,
)
from tests.tiny_models import END, WIDTH, tiny_model, tiny_multimodal, tiny_tokenizer


def hooks_on(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neo"])
def test_a_short_and_a_long_prompt_each_equal_their_result_alone(architecture, device):
    model, texts = tiny_model(architecture).to(device), ["the jar", "the cup is red and " * 2 + "the jar"]
    assert [len(tiny_tokenizer().encode(text)) for text in texts] == [2, 12]
    assert_reads_as_reference(model_of(model).answer(texts, Scheduler()), model, texts)


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_the_final_token_is_found_with_no_pad_token_and_an_end_token_inside(architecture, device):
    model, texts = tiny_model(architecture).to(device), [f"red{END}the jar is", f"the{END}", "the cup"]
    reading = model_of(model).answer(texts, Scheduler())
    assert reading.final_tokens == [" is", END, " cup"]
    assert_reads_as_reference(reading, model, texts)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_self_patch_changes_no_logit_at_any_site(architecture, device):
    live_model = model_of(tiny_model(architecture).to(device))
    reading = live_model.answer(TEXTS[:3], Scheduler())
    for site in SITES:
        assert_close(live_model.patch(TEXTS[:3], site, reading.activations[site], Scheduler()), reading.logits)


@pytest.mark.parametrize("architecture", ["qwen3", "bloom"])
def test_patching_one_row_of_three_leaves_the_others(architecture, device):
    live_model, texts = model_of(tiny_model(architecture).to(device)), [TEXTS[0]] * 3
    reading = live_model.answer(texts, Scheduler())
    vectors = reading.activations["h2"] * np.array([[1], [-1], [1]])
    patched = live_model.patch(texts, "h2", vectors, Scheduler())
    assert_close(patched[[0, 2]], reading.logits[[0, 2]])
    assert np.abs(patched[1] - reading.logits[1]).max() > 0.01


def test_a_patch_that_raises_leaves_no_hook():
    model = tiny_model("llama")
    live_model = model_of(model)

    def fail(*_):
        raise ZeroDivisionError

    with blocks_of(model)[2].register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        live_model.patch(TEXTS, "h1", np.ones((len(TEXTS), WIDTH)), Scheduler())
    assert hooks_on(model) == 0
    reading = live_model.answer(TEXTS, Scheduler())
    assert reading.notes == []
    assert_reads_as_reference(reading, model, TEXTS)


def test_a_loaded_model_is_run_without_dropout_and_left_as_it_was_found(device):
    model = tiny_model("gpt2", attention="eager").to(device).train()
    blocks_of(model)[1].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return modes, model.device, model.config._attn_implementation, hooks_on(model)

    before = state()
    reading = model_of(model).answer(TEXTS, Scheduler(workers=2))
    assert state() == before
    assert_reads_as_reference(reading, model.eval(), TEXTS)


def test_a_large_bfloat16_activation_is_widened(device):
    model = tiny_model("llama").to(device, torch.bfloat16)
    model.model.embed_tokens.weight.data[:, 0] = 99_840
    reading = model_of(model).answer(TEXTS, Scheduler())
    assert reading.activations["h0"].dtype == np.float32
    assert (reading.activations["h0"][:, 0] == 99_840).all()
    assert reading.precision == torch.finfo(torch.bfloat16).eps


def test_a_value_that_is_not_finite_names_its_site_and_row_only(device):
    model = tiny_model("llama").to(device)
    model.model.embed_tokens.weight.data[tiny_tokenizer().encode(" red")[0]] = torch.inf
    with pytest.raises(InputError, match=r"Prompt 2 \('the red jar'\): a value of h1 is not finite"):
        model_of(model).answer(["the blue jar", "the red jar", "the green jar"], Scheduler())


def test_the_text_decoder_of_a_multimodal_model_is_the_one_read(device):
    model = tiny_multimodal().to(device)
    reading = model_of(model).answer(TEXTS, Scheduler())
    assert reading.notes == []
    assert_reads_as_reference(reading, model, TEXTS)


def test_a_block_that_runs_twice_is_refused():
    model = tiny_model("llama")
    blocks_of(model)[2] = blocks_of(model)[1]
    with pytest.raises(InputError, match="not once through each"):
        model_of(model, sites=["h2"]).answer(TEXTS, Scheduler())
