"""Every kind of site and position, against a forward pass of one prompt with hooks written here."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from latentcert.errors import InputError
from latentcert.lm.jobs import Job, Site
from latentcert.lm.prompts import ModelSettings
from latentcert.lm.runner import Runner
from latentcert.trajectories.closure.language_model import PromptModel
from latentcert.workers.scheduler import Scheduler
from tests.lm.reference import ANSWERS, TEXTS, assert_close, model_of
from tests.tiny_models import BEGIN, BLOCKS, END, tiny_model, tiny_tokenizer

ROTARY = ("model.layers.{}", "self_attn.o_proj", "mlp.down_proj")
MODULES = {
    "llama": ROTARY,
    "qwen3": ROTARY,
    "gemma2": ROTARY,
    "gemma3_text": ROTARY,
    "gpt2": ("transformer.h.{}", "attn.c_proj", "mlp.c_proj"),
    "bert": ("bert.encoder.layer.{}", "attention.output.dense", "output.dense"),
}
SITES = ["h2.attn.1", "h2.attn.3", "h2.attn", "h2.mlp", "h2", "h4.attn", "h4.mlp"]
ANSWER_TOKENS = [tiny_tokenizer().encode(f" {answer}")[0] for answer in ANSWERS]
PLACES = np.arange(len(TEXTS)) % 3 - 1
POSITIONS = {"last": -1, "mean": "mean", "each": PLACES}


@cache
def tokenizer_of(architecture):
    return tiny_tokenizer(f"{BEGIN} $A {END}") if architecture == "bert" else tiny_tokenizer()


@torch.no_grad()
def plain(model, architecture, text, site, position, vector=None):
    """The site's activation, and the logits after `vector` has replaced it."""
    block, attention, mlp = MODULES[architecture]
    depth, *part = site[1:].split(".")
    path = [block.format(int(depth) - 1), *({"attn": attention, "mlp": mlp}[name] for name in part[:1])]
    module, seen = model.get_submodule(".".join(path)), []

    def note(hidden):
        tokens = hidden[0] if position == "mean" else hidden[0, position][None]
        seen.append(tokens.mean(0).numpy().copy())
        if vector is not None:
            tokens += torch.tensor(vector) - tokens.mean(0)

    if len(part) == 2:
        hook = module.register_forward_pre_hook(lambda _, x: note(x[0].unflatten(-1, (4, -1))[:, :, int(part[1])]))
    else:
        hook = module.register_forward_hook(lambda _, __, y: note(y if torch.is_tensor(y) else y[0]))
    with hook:
        logits = model(torch.tensor([tokenizer_of(architecture).encode(text)])).logits[0, -1]
    return seen[0], logits[ANSWER_TOKENS].numpy()


def live(model, architecture, position, **settings):
    each = isinstance(position, np.ndarray)
    settings = {"sites": SITES, "position": -1 if each else position, "batch_size": 2} | settings
    by_row = position.tolist() if each else [position] * len(TEXTS)
    return model_of(model, tokenizer_of(architecture), **settings), position if each else None, by_row


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("architecture", MODULES)
def test_each_site_equals_a_plain_pass_with_hooks(architecture, position):
    model = tiny_model(architecture)
    live_model, positions, by_row = live(model, architecture, POSITIONS[position])
    unasked = live(model, architecture, POSITIONS[position], answers=[])[0]
    readings = [each.answer(TEXTS, Scheduler(), positions=positions) for each in (live_model, unasked)]
    for site in SITES:
        want = np.stack([plain(model, architecture, t, site, at)[0] for t, at in zip(TEXTS, by_row, strict=True)])
        for reading in readings:
            assert_close(reading.activations[site], want)
    assert list(readings[0].activations) == SITES
    assert any("plain forward pass" in note for each in readings for note in each.notes) == (architecture == "bert")


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("architecture", [name for name in MODULES if name != "bert"])
def test_a_self_patch_changes_nothing_and_another_equals_a_plain_pass(architecture, position):
    model, texts = tiny_model(architecture), TEXTS[:3]
    live_model, positions, by_row = live(model, architecture, POSITIONS[position])
    positions = None if positions is None else positions[:3]
    reading = live_model.answer(texts, Scheduler(), positions=positions)
    for site in ("h2.attn.1", "h2.attn", "h4.mlp"):
        own = reading.activations[site]
        assert_close(live_model.patch(texts, site, own, Scheduler(), positions), reading.logits)
        want = [
            plain(model, architecture, t, site, at, -2 * v)[1] for t, at, v in zip(texts, by_row, own, strict=False)
        ]
        assert_close(live_model.patch(texts, site, -2 * own, Scheduler(), positions), np.stack(want), 1e-4)
        assert np.abs(want - reading.logits).max() > 1e-3


@pytest.mark.parametrize("position", [0, None])
def test_a_self_patch_changes_nothing_in_an_encoder(position):
    runner, top = Runner(tiny_model("bert")), Site(BLOCKS)
    prompts = [np.array(tokenizer_of("bert").encode(text)) for text in TEXTS]
    job = Job(prompts, np.empty((len(TEXTS), 0), int), position, (*map(Site.parse, SITES), top))
    captured = runner.run(job)[0].activations
    for site in job.sites[:-1]:
        same, other = (
            runner.run(replace(job, sites=(top,), patch_site=site, vectors=sign * captured[site]))[0].activations[top]
            for sign in (1, -1)
        )
        assert_close(same, captured[top])
        assert np.abs(other - captured[top]).max() > 1e-3


def test_a_saved_encoder_reads_all_its_tokens_and_gives_no_answer(tmp_path):
    model = tiny_model("bert")
    model.save_pretrained(tmp_path)
    tokenizer_of("bert").save_pretrained(tmp_path)
    live_model = PromptModel(ModelSettings(model=str(tmp_path), sites=["h4"], position=0), ANSWERS)
    reading = live_model.answer(TEXTS, Scheduler())
    assert_close(reading.activations["h4"], np.stack([plain(model, "bert", text, "h4", 0)[0] for text in TEXTS]))
    assert (set(reading.final_tokens), reading.logits.size) == ({END}, 0)
    assert "not scored" in live_model.notes()[0]


def test_all_is_every_block_and_may_stand_among_other_sites():
    model = tiny_model("gpt2")
    assert model_of(model, sites="all").sites == ["h1", "h2", "h3", "h4"]
    assert model_of(model, sites=["h2.mlp", "all", "h0"]).sites == ["h0", "h1", "h2.mlp", "h2", "h3", "h4"]


@pytest.mark.parametrize(
    ("architecture", "site", "listing"),
    [
        ("llama", "h2.attn.4", 'heads "hN.attn.0" to "hN.attn.3", for N = 1 to 4; "hN.mlp"'),
        ("llama", "h0.mlp", '"hN.mlp", for N = 1 to 4'),
        ("lfm2", "h1.attn", '"hN.attn.3", for N = 2, 4;'),
        ("mamba", "h1.attn", 'It has "h0" to "h4".$'),
    ],
)
def test_a_site_that_the_architecture_lacks_is_refused_with_those_that_it_has(architecture, site, listing):
    with pytest.raises(InputError, match=f'no site "{site}".*{listing}'):
        model_of(tiny_model(architecture), sites=[site]).validate(TEXTS, TEXTS)
