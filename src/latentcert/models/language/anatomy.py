"""Which of a model's modules each site lies at."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import transformers
from torch import nn

from latentcert.models.language.sites import Site
from latentcert.schema.errors import InputError

_PROJECTIONS = {
    "attn": (
        *("self_attn.o_proj", "self_attn.out_proj", "self_attn.dense", "self_attention.dense", "attn.c_proj"),
        *("attn.out_proj", "attn.attention.out_proj", "attn.Wo", "attention.dense", "attention.output.dense"),
        *("attention.out_lin", "attention.attn.o"),
    ),
    "mlp": (
        *("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "mlp.Wo", "feed_forward.w2"),
        *("output.dense", "ffn.lin2", "ffn.down_proj"),
    ),
}
"""The last linear layer of each part of a block, as the architectures name it."""


def is_encoder(config: Any) -> bool:
    """Whether every token sees the whole text, as in BERT."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or getattr(config, "use_bidirectional_attention", False) is True


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT wrapper, which holds the adapters. A learned prompt lives in the wrapper alone."""
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        return model.get_base_model()
    return model


@dataclass(frozen=True)
class Anatomy:
    blocks: nn.ModuleList
    width: int
    heads: int

    @classmethod
    def of(cls, model: Any) -> Self:
        """The blocks are those of the text decoder, even where a vision tower has as many."""
        config = model.config.get_text_config()
        for root in (model.get_decoder(), model):
            for name, module in root.named_modules():
                foreign = any(word in name for word in ("vision", "visual", "audio"))
                if isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers and not foreign:
                    return cls(module, config.hidden_size, getattr(config, "num_attention_heads", 0))
        raise InputError(
            f"{type(model).__name__} has no list of {config.num_hidden_layers} decoder blocks, so its sites cannot be "
            "found. Capture its activations yourself, and give them as arrays."
        )

    def projection(self, site: Site) -> Any:
        """None where the block has no such part."""
        for path in _PROJECTIONS[site.part] if site.part and 0 < site.depth <= len(self.blocks) else ():
            with suppress(AttributeError):
                return self.blocks[site.depth - 1].get_submodule(path)
        return None

    def has(self, site: Site) -> bool:
        if site.part is None:
            return site.depth <= len(self.blocks)
        return self.projection(site) is not None and (site.head is None or site.head < self.heads)

    def columns(self, site: Site) -> slice:
        """Of the tensor that the site lies in. A head is a slice of its projection's input."""
        if site.head is None:
            return slice(0, self.width)
        projection = self.projection(site)
        size = (getattr(projection, "in_features", None) or projection.nx) // self.heads
        return slice(site.head * size, (site.head + 1) * size)

    def width_of(self, site: Site) -> int:
        columns = self.columns(site)
        return columns.stop - columns.start

    def listing(self) -> str:
        """The sites that there are, in words."""
        depths, kinds = range(1, len(self.blocks) + 1), [f'"h0" to "h{len(self.blocks)}"']
        for part in ("attn", "mlp"):
            if found := [depth for depth in depths if self.has(Site(depth, part))]:
                where = f"1 to {found[-1]}" if len(found) == len(depths) else ", ".join(map(str, found))
                heads = f' and its heads "hN.attn.0" to "hN.attn.{self.heads - 1}"' if part == "attn" else ""
                kinds.append(f'"hN.{part}"{heads}, for N = {where}')
        return "; ".join(kinds)
