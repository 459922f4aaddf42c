"""Adam's update on flat vectors. Its whole state is two arrays, so training can pause and resume anywhere."""

from torch import Tensor

_EPSILON = 1e-8
_LONGEST_GRADIENT = 1.0


def adam_step(
    weights: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    betas: tuple[float, float],
    update: int,
    rate: float,
) -> None:
    """In place, and it uses up the gradient, which is first clipped to length 1. `update` counts from 1."""
    first, second = moments
    gradient /= gradient.norm().clamp(min=_LONGEST_GRADIENT)
    first.lerp_(gradient, 1 - betas[0])
    second.lerp_(gradient.square_(), 1 - betas[1])
    scale = (second / (1 - betas[1] ** update)).sqrt_().add_(_EPSILON)
    weights.addcdiv_(first, scale, value=-rate / (1 - betas[0] ** update))
