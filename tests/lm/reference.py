"""The plain forward pass, one prompt at a time, written apart from the code that it judges."""

import numpy as np
import torch

from latentcert.lm.prompts import ModelSettings
from latentcert.trajectories.closure.language_model import PromptModel
from tests.tiny_models import BLOCKS, tiny_tokenizer

ANSWERS = ["blue", "green", "red"]
SITES = [f"h{depth}" for depth in range(BLOCKS + 1)]
TEXTS = [
    f"the {vessel} is red and the cup is blue.{action} the {asked} is"
    for vessel in ("jar", "bowl")
    for action in ("", " paint the cup green.", " paint the cup green. fill the jar with blue.")
    for asked in ("jar", "cup")
] + ["the jar", "the jar is red", "the jar is red"]


def model_of(model, tokenizer=None, answers=ANSWERS, **settings):
    settings = ModelSettings(**{"model": "tiny", "sites": SITES} | settings)
    return PromptModel(settings, answers, (model, tokenizer or tiny_tokenizer()))


def blocks_of(model):
    paths = ("model.language_model.layers", "model.layers", "transformer.h", "backbone.layers")
    modules = dict(model.named_modules())
    return next(modules[path] for path in paths if path in modules)


@torch.no_grad()
def forward(model, ids, position=-1, depth=None, vector=None):
    """The residuals at every depth, and the last token's logits."""
    residuals = []

    def note(hidden):
        if len(residuals) == depth:
            hidden[0, position] = torch.tensor(vector).to(hidden)
        residuals.append(hidden[0, position].float().cpu().numpy().copy())

    blocks = blocks_of(model)
    handles = [blocks[0].register_forward_pre_hook(lambda _, args: note(args[0]))]
    for block in blocks:
        handles.append(block.register_forward_hook(lambda _, __, y: note(y if torch.is_tensor(y) else y[0])))
    logits = model(torch.tensor([ids], device=model.device)).logits[0, -1].float().cpu()
    for handle in handles:
        handle.remove()
    return np.stack(residuals), logits


def reference(model, texts, position=-1, depth=None, vectors=None, tokenizer=None, gap=" "):
    """Residuals (n, depths, width), answer logits (n, k) and answer mass (n,)."""
    tokenizer = tokenizer or tiny_tokenizer()
    answers = [tokenizer.encode(gap + answer, add_special_tokens=False)[0] for answer in ANSWERS]
    vectors = [None] * len(texts) if vectors is None else vectors
    passes = [
        forward(model, tokenizer.encode(text), position, depth, vector)
        for text, vector in zip(texts, vectors, strict=True)
    ]
    logits = torch.stack([logits for _, logits in passes])
    mass = logits.softmax(1)[:, answers].sum(1)
    return np.stack([residuals for residuals, _ in passes]), logits[:, answers].numpy(), mass.numpy()


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


def assert_reads_as_reference(reading, model, texts, position=-1, **options):
    residuals, logits, mass = reference(model, texts, position, **options)
    for site, values in reading.activations.items():
        assert_close(values, residuals[:, int(site[1:])])
    assert_close(reading.logits, logits)
    measured = ~np.isnan(reading.answer_mass)
    assert_close(reading.answer_mass[measured], mass[measured], 1e-4)
