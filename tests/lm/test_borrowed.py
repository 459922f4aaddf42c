"""A model that the user has loaded, with whatever they have done to it."""

import numpy as np
import pytest
import torch
import transformers

from latentcert.errors import InputError
from latentcert.lm.model_files import Borrowed
from latentcert.lm.runner import Runner
from latentcert.workers.scheduler import Scheduler
from tests.lm.reference import TEXTS, assert_close, assert_reads_as_reference, blocks_of, model_of, reference
from tests.tiny_models import tiny_model, tiny_tokenizer


def test_an_unchanged_model_is_captured_once(monkeypatch):
    model = tiny_model("llama")
    first = model_of(model).answer(TEXTS, Scheduler())
    model(torch.tensor([[3, 4]]), output_hidden_states=True)
    monkeypatch.delattr(Runner, "run")
    again = model_of(model)
    assert np.array_equal(again.answer(TEXTS, Scheduler()).logits, first.logits)
    assert again.notes() == []


class Switchable(torch.nn.Module):
    """As with an adapter, no weight shows whether it is on."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.on = inner, True

    def forward(self, hidden):
        return self.inner(hidden) * self.on


def test_an_adapter_that_is_switched_off_misses_the_cache():
    model = tiny_model("llama")
    adapter = blocks_of(model)[1].mlp = Switchable(blocks_of(model)[1].mlp)
    for adapter.on in (True, False):
        assert_reads_as_reference(model_of(model).answer(TEXTS, Scheduler()), model, TEXTS)


def test_a_toy_model_of_three_tokens_and_positions_has_an_address():
    models = [tiny_model("gpt2", seed, vocab_size=3, n_positions=3) for seed in (0, 0, 1)]
    first, same, other = (Borrowed(model, tiny_tokenizer()).address for model in models)
    assert first == same != other


@pytest.mark.parametrize("by", ["hook", "forward"])
def test_steering_the_last_token_reaches_every_prompt_and_is_never_cached(by):
    # The last is both the longest and the last in the trie, so the self-check samples no other.
    texts = sorted(["the jar is", "the cup is"], key=lambda text: np.int32(tiny_tokenizer().encode(text)).tobytes())
    texts[-1] += " red"
    model = tiny_model("llama")
    block, forward = blocks_of(model)[1], blocks_of(model)[1].forward

    def steer(hidden):
        hidden[:, -1] += strength
        return hidden

    if by == "hook":
        block.register_forward_hook(lambda _, __, hidden: steer(hidden))
    else:
        block.forward = lambda *args, **kwargs: steer(forward(*args, **kwargs))
    for strength in (1.0, -1.0):  # noqa: B007
        assert_reads_as_reference(model_of(model).answer(texts, Scheduler()), model, texts)
    assert "use a new out folder" in model_of(model).notes()[0]


def test_a_callers_autocast_does_not_reach_the_model():
    model = tiny_model("llama")
    with torch.autocast("cpu", torch.bfloat16):
        reading = model_of(model).answer(TEXTS, Scheduler())
    assert_reads_as_reference(reading, model, TEXTS)


def test_a_model_without_a_head_is_captured_but_cannot_answer():
    model = tiny_model("llama")
    reading = model_of(model.model, answers=[]).answer(TEXTS, Scheduler())
    assert_close(reading.activations["h2"], reference(model, TEXTS)[0][:, 2])
    with pytest.raises(InputError, match="LlamaModel gives no logits for a next token"):
        model_of(model.model).answer(TEXTS, Scheduler())


def test_what_is_no_causal_model_or_no_tokenizer_is_refused():
    # Its decoder would be given each prompt shifted by one, and so predict the prompt's own last token.
    with torch.device("meta"):
        bart = transformers.BartForConditionalGeneration(transformers.BartConfig(encoder_layers=1, decoder_layers=1))
    for model in (torch.nn.Linear(2, 2), bart):
        with pytest.raises(InputError, match=f"{type(model).__name__}, not a Hugging Face causal language model"):
            model_of(model).identity()
    with pytest.raises(InputError, match="The tokenizer is a str"):
        model_of(tiny_model("llama"), "gpt2").identity()
