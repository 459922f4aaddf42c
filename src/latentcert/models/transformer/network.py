"""A pre-norm decoder-only transformer, as functions of one flat vector of weights."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentcert.models.transformer.layout import PAD, Shape
from latentcert.schema.base import Array
from latentcert.schema.bundle import row_blocks


class Transformer:
    def __init__(self, shape: Shape, weights: Tensor) -> None:
        self._shape = shape
        layout = shape.layout()
        pieces = torch.split(weights, [math.prod(size) for size in layout.values()])
        self._parts = {name: piece.view(size) for (name, size), piece in zip(layout.items(), pieces, strict=True)}

    def residuals(self, tokens: Tensor) -> list[Tensor]:
        """The embedding, then each block's raw output. tokens (n, length) → each (n, length, width)"""
        table = self._parts["tokens"]
        # A product's gradient is summed in a fixed order on every device; a look-up's need not be.
        chosen = (tokens[..., None] == torch.arange(len(table), device=tokens.device)).to(table.dtype)
        stream = [chosen @ table + self._parts["positions"][: tokens.shape[1]]]
        for layer in range(self._shape.layers):
            h = stream[-1] + self._attend(layer, self._norm(f"{layer}.attend_norm", stream[-1]))
            inner = functional.gelu(self._linear(f"{layer}.mix_in", self._norm(f"{layer}.mix_norm", h)))
            stream.append(h + self._linear(f"{layer}.mix_out", inner))
        return stream

    def logits(self, last: Tensor) -> Tensor:
        return self._linear("head", self._norm("final_norm", last))

    def _attend(self, layer: int, h: Tensor) -> Tensor:
        """Written out, because the fused kernels do not promise the same gradient twice."""
        count, length, width = h.shape
        mixed = self._linear(f"{layer}.attend_in", h).view(count, length, 3, self._shape.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        future = torch.full((length, length), -math.inf, device=h.device).triu(1)
        scores = torch.add(future, query @ key.transpose(2, 3), alpha=query.shape[-1] ** -0.5)
        mean = scores.softmax(-1) @ value
        return self._linear(f"{layer}.attend_out", mean.transpose(1, 2).reshape(count, length, width))

    def _linear(self, name: str, h: Tensor) -> Tensor:
        return functional.linear(h, self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])

    def _norm(self, name: str, h: Tensor) -> Tensor:
        return functional.layer_norm(h, h.shape[-1:], self._parts[f"{name}.weight"], self._parts[f"{name}.bias"])


def read(shape: Shape, weights: Array, tokens: Array, depth: int | None, device: torch.device) -> dict[str, Array]:
    """At each row's last token, in float32: the `answers`, and with a depth the `site`. Rows end in `PAD`s."""
    model = Transformer(shape, torch.tensor(weights, device=device))
    lengths = (tokens != PAD).sum(axis=1)
    answers = np.empty(len(tokens), np.int64)
    site = np.empty((len(tokens), 0 if depth is None else shape.width), np.float32)
    with torch.inference_mode():
        for length in np.unique(lengths):
            same = np.flatnonzero(lengths == length)
            for block in row_blocks(len(same), int(length) * max(shape.width, shape.states)):
                rows = same[block]
                stream = model.residuals(torch.tensor(tokens[rows, :length], device=device))
                answers[rows] = model.logits(stream[-1][:, -1]).argmax(-1).cpu().numpy()
                if depth is not None:
                    site[rows] = stream[depth][:, -1].cpu().numpy()
    return {"answers": answers} | ({} if depth is None else {"site": site})
