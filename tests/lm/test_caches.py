"""Caches that TransformerLens and nnsight make, passed as they are, give the figures of our own capture."""

import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import latentcert
from latentcert import InputError
from latentcert.runs.arguments import closure_draft
from tests.tiny_models import BLOCKS, save_tiny, tiny_model, tiny_tokenizer
from tests.worlds import judge_closure

WHY = "TransformerLens and nnsight pin their own transformers, so only `make test-peers` has them"
SYMBOLS = np.random.default_rng(0).integers(3, size=(100, 8))
SYMBOLS = SYMBOLS[np.lexsort(SYMBOLS.T[::-1])]  # As prompts are when they are enumerated.
WORDS = np.array(["red", "green", "blue"])[SYMBOLS]
STATES = np.char.add(np.roll(WORDS, 1, axis=1), " before")
STATES[:, 0] = "none"
TEXTS = ["".join(f" {word}" for word in words) for words in WORDS]
EPISODES = {"actions": WORDS, "states": STATES}

# The peers use what their own dependencies deprecate.
pytestmark = pytest.mark.filterwarnings("ignore")


def tokens():
    return torch.tensor(tiny_tokenizer()(TEXTS)["input_ids"])


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def peers(request, tmp_path_factory):
    """A tiny model as each library wraps it, and what our own capture makes of that model."""
    nnsight = pytest.importorskip("nnsight", reason=WHY)
    bridge = pytest.importorskip("transformer_lens.model_bridge", reason=WHY).TransformerBridge
    folder = str(save_tiny(request.param, tmp_path_factory.mktemp("model")))
    episode, step = np.indices(SYMBOLS.shape).reshape(2, -1)
    table = pl.DataFrame({"episode": episode, "step": step, "position": step, "state": STATES.ravel()}).with_columns(
        text=pl.Series(TEXTS).gather(episode), action=pl.Series(WORDS.ravel()).set(pl.Series(step == 0), None)
    )
    ours = judge_closure({"observations": table, "model": folder, "untrained": False}, source={"sites": "all"})
    lens = bridge.boot_transformers(folder, device="cpu", dtype=torch.float32)
    return lens, nnsight.NNsight(tiny_model(request.param)), ours


def assert_same_figures(cache, ours, **more):
    """The cache has every block's output, under names of its own."""
    claims, metrics, opened = judge_closure({"representations": cache} | EPISODES | more, action_timing="to")
    sites = opened.parts["train"].facts["sites"]
    assert len(sites) == BLOCKS
    for name in ("state_available", "one_step", "composition", "closure"):
        assert claims[name].verdict == ours[0][name].verdict
    for depth, site in enumerate(sites, start=1):
        for figure in ("probe.accuracy", "one_step.relative", "composition.relative", "one_step.control.shared"):
            assert metrics[f"site.{site}.{figure}"] == pytest.approx(ours[1][f"site.h{depth}.{figure}"], rel=1e-4)
    return claims


def blocks_of(traced):
    return list(traced.transformer.h if hasattr(traced._module, "transformer") else traced.model.layers)


def test_a_whole_cache_of_transformer_lens(peers):
    lens, _, ours = peers
    cache = lens.run_with_cache(tokens())[1]
    assert assert_same_figures(cache, ours, untrained=cache)["learned"].verdict == "NOT_SUPPORTED"


def test_chosen_hooks_of_transformer_lens(peers):
    lens, _, ours = peers
    assert_same_figures(lens.run_with_cache(tokens(), names_filter=lambda name: name.endswith("resid_post"))[1], ours)


@pytest.mark.parametrize("whole", [True, False])
def test_a_cache_of_nnsight(peers, whole):
    _, traced, ours = peers
    modules = None if whole else blocks_of(traced)
    with traced.trace(tokens()) as tracer:
        cache = tracer.cache(modules=modules)
    assert_same_figures(cache, ours)


def test_an_nnsight_module_that_returns_several_things_gives_its_activation(peers):
    _, traced, _ = peers
    block = blocks_of(traced)[0]
    attention = block.attn if hasattr(block._module, "attn") else block.self_attn
    with traced.trace(tokens()) as tracer:
        cache = tracer.cache(modules=[attention])
    (site,) = closure_draft({}, cache, **EPISODES).attachments["representations"].values()
    assert torch.equal(site, cache[attention.path].output[0])
    with traced.trace(tokens()) as tracer:
        inputs = tracer.cache(modules=[attention], include_output=False, include_inputs=True)
    with pytest.raises(InputError, match="no output that is a tensor"):
        closure_draft({}, inputs, **EPISODES)


@pytest.mark.parametrize(("library", "place"), [("transformer_lens", 0), ("nnsight", 1)])
def test_the_manuals_example_runs(library, place, tmp_path, no_report):
    pytest.importorskip(library, reason=WHY)
    page = (Path(__file__).parents[2] / "docs/reference/language-models.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", page.partition("## Caches of other libraries")[2], re.DOTALL)[place]
    # nnsight reads a trace's block from its file.
    script = tmp_path / "example.py"
    script.write_text(code.replace("openai-community/gpt2", str(save_tiny("gpt2", tmp_path / "model"))), "utf-8")
    names = runpy.run_path(str(script), {"latentcert": latentcert, "tokens": tokens(), "states": STATES})
    assert sum(name.endswith(".one_step.relative") for name in names["certificate"].metrics) == BLOCKS
