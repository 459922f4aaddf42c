"""Tiny random language models, and a tokenizer for any text. Nothing is downloaded."""

from functools import cache

import pytest

pytest.importorskip("transformers")

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

END, BEGIN = "<|end|>", "<|begin|>"
BLOCKS, WIDTH, LIMIT = 4, 32, 512

# Each of these words is one token. Any other text falls apart into smaller pieces, down to bytes.
_WORDS = """the a an of in is are was to and with from into now then it its what which has holds contains
red green blue yellow purple orange black white brown pink empty full light dark colour color liquid
beaker jar cup bowl flask vial bottle container pour fill filled paint turn make set becomes
first second third fourth fifth sixth seventh one two three four five six seven yes no"""

_ROTARY = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": LIMIT,
}
ARCHITECTURES = {
    "llama": _ROTARY,
    "qwen3": _ROTARY,
    "gpt2": {"n_embd": WIDTH, "n_layer": BLOCKS, "n_head": 4, "n_positions": LIMIT},
    "gpt_neo": {
        "hidden_size": WIDTH,
        "num_layers": BLOCKS,
        "num_heads": 4,
        "attention_types": [[["global", "local"], BLOCKS // 2]],
        "window_size": 16,
        "max_position_embeddings": LIMIT,
    },
    "mistral": {**_ROTARY, "sliding_window": 4},
    "gemma2": {**_ROTARY, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": _ROTARY,
    "bert": {**_ROTARY, "pad_token_id": 0},
    "granite": {**_ROTARY, "logits_scaling": 4.0},
    "bloom": {"hidden_size": WIDTH, "n_layer": BLOCKS, "n_head": 4},
    "mamba": {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "state_size": 4},
    "lfm2": {**_ROTARY, "layer_types": ["conv", "full_attention"] * (BLOCKS // 2)},
}


@cache
def _trained() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=[END, BEGIN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    forms = [form for word in _WORDS.split() for form in (word, f" {word}", f" {word.title()}")]
    tokenizer.train_from_iterator(forms, trainer)
    return tokenizer.to_str()


def tiny_tokenizer(wrap="$A", chat_template=None):
    """It has no pad token, and its end token has id 0. `wrap` says which special tokens it adds."""
    tokenizer = Tokenizer.from_str(_trained())
    tokenizer.post_processor = processors.TemplateProcessing(wrap, special_tokens=[(END, 0), (BEGIN, 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, bos_token=BEGIN, chat_template=chat_template
    )


def tiny_config(architecture, **changes):
    # Weights larger than the usual make attention sharp, so that a wrong mask or position shows.
    common = {"vocab_size": len(tiny_tokenizer()), "initializer_range": 0.15}
    tokens = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    return transformers.AutoConfig.for_model(architecture, **common | tokens | ARCHITECTURES[architecture] | changes)


def tiny_model(architecture, seed=0, attention=None, **changes):
    config = tiny_config(architecture, **changes)
    attention = "eager" if architecture == "gemma2" else attention
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        kind = transformers.AutoModelForMaskedLM if architecture == "bert" else transformers.AutoModelForCausalLM
        return kind.from_config(config, attn_implementation=attention).eval()


def tiny_multimodal():
    """A LLaVA whose vision tower has as many blocks as its text decoder, and the same width."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=BLOCKS,
        num_attention_heads=4,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("llama"), image_token_index=1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.LlavaForConditionalGeneration(config).eval()


def save_tiny(architecture, folder, seed=0, **changes):
    """Write a model and its tokenizer to a folder that serves as a study's `model`."""
    tiny_model(architecture, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
