"""Named weights as one flat vector under AdamW, so that an update costs a few operations."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from latentcert.execution.neural.layers import tensor
from latentcert.models.adam import adam_step
from latentcert.schema.base import Array

_BETAS = (0.9, 0.999)


class AdamW:
    def __init__(self, weights: Mapping[str, Array], device: str, decay: float = 0.0) -> None:
        self._shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        self._decay = decay
        self.flat = tensor(np.concatenate([array.ravel() for array in weights.values()]), device).requires_grad_()
        self.first, self.second = torch.zeros_like(self.flat), torch.zeros_like(self.flat)

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = torch.split(flat, self._sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}

    def arrays(self, flat: Tensor) -> dict[str, Array]:
        return {name: weight.numpy().copy() for name, weight in self.named(flat.detach().cpu()).items()}

    def step(self, loss: Tensor, update: int, rate: float) -> None:
        """`update` counts from 1. What is not finite in the gradient is dropped."""
        (gradient,) = torch.autograd.grad(loss, self.flat)
        with torch.no_grad():
            self.flat.mul_(1 - rate * self._decay)
            adam_step(self.flat, gradient.nan_to_num(0.0, 0.0, 0.0), (self.first, self.second), _BETAS, update, rate)
