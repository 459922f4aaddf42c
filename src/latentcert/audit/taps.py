"""Where in a model each site is."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from latentcert.errors import InputError

_SITE = re.compile(r"h(\d+)(?:\.(mlp|attn)(?:\.(\d+))?)?")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_ELSEWHERE = re.compile(r"cross|expert|moe", re.IGNORECASE)
# The last linear layer of each part, by the end of its path within a block.
_LAST = {
    "attn": re.compile(r"(^|\.)(o_proj|c_proj|out_proj|out_lin|dense|proj|Wo|wo|o)$"),
    "mlp": re.compile(r"(^|\.)(down_proj|c_proj|output\.dense|dense_4h_to_h|fc2|fc_out|lin2|Wo|wo|w2)$"),
}


@dataclass(frozen=True)
class Tap:
    module: torch.nn.Module
    at_input: bool = False
    head: int = 0
    heads: int = 1

    def view(self, hidden: torch.Tensor) -> torch.Tensor:
        """(tokens, width) of the one prompt, sharing the tensor's memory. Some layers are given no batch axis."""
        return (hidden[0] if hidden.ndim == 3 else hidden).chunk(self.heads, dim=-1)[self.head]


def blocks_of(model: Any, encoder: bool) -> torch.nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    modules = (model if encoder else model.get_decoder()).modules()
    return next(each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) == count)


def find_tap(blocks: torch.nn.ModuleList, config: Any, site: str) -> Tap:
    match = _SITE.fullmatch(site)
    if site == "h0":
        return Tap(blocks[0], at_input=True)
    if match and 1 <= int(match[1]) <= len(blocks):
        block, part, head = blocks[int(match[1]) - 1], match[2], match[3]
        if part is None:
            return Tap(block)
        layers = [
            module
            for path, module in block.named_modules()
            if _LAST[part].search(path)
            and bool(_ATTENTION.search(path)) == (part == "attn")
            and not _ELSEWHERE.search(path)
        ]
        if len(layers) == 1 and head is None:
            return Tap(layers[0])
        if len(layers) == 1 and part == "attn" and int(head) < (heads := config.get_text_config().num_attention_heads):
            return Tap(layers[0], at_input=True, head=int(head), heads=heads)
    raise InputError(f'Recapture cannot find the site "{site}" in this model. Give the model that the study ran.')
