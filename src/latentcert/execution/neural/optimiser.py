"""AdamW on one flat vector. It costs a few operations an update, and its whole state is three arrays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from latentcert.execution.neural.layers import tensor
from latentcert.schema.base import Array

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8
_LONGEST_GRADIENT = 1.0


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
        """`update` counts from 1. The gradient is clipped to length 1, and what is not finite in it is dropped."""
        (gradient,) = torch.autograd.grad(loss, self.flat)
        with torch.no_grad():
            gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
            gradient = gradient / gradient.norm().clamp(min=_LONGEST_GRADIENT)
            self.first.lerp_(gradient, 1 - _FIRST)
            self.second.lerp_(gradient.square(), 1 - _SECOND)
            scale = (self.second / (1 - _SECOND**update)).sqrt_().add_(_EPSILON)
            self.flat.mul_(1 - rate * self._decay).addcdiv_(self.first, scale, value=-rate / (1 - _FIRST**update))
