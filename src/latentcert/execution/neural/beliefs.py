"""Gaussian beliefs over θ: a compiler's information factor, fusion, and the nodes that stand for a belief."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentcert.execution.neural.layers import STATE, Weights, gru, mlp, new_gru, new_mlp
from latentcert.schema.base import Array, Floats

HEAD_WIDTH = 64
_MOST_CORNER_RANK = 5
_LOG_GAIN = 3.0
"""Bounds a factor's log-scale, which keeps the posterior's Cholesky factor safe in float32."""


class Factor(NamedTuple):
    """What evidence says of θ: the Gaussian likelihood with information Λ and natural mean Λ · centre."""

    centre: Tensor
    """(n, rank)"""
    information: Tensor
    """(n, rank, rank)"""


def new_compiler(rng: np.random.Generator, kind: str, inputs: int, rank: int, columns: int) -> dict[str, Array]:
    outputs = {"point": rank, "diagonal": 2 * rank, "full": rank + columns + rank * columns}[kind]
    return new_gru(rng, inputs) | new_mlp(rng, STATE, HEAD_WIDTH, outputs)


def encode(weights: Weights, sequences: Tensor) -> Tensor:
    return gru(weights, sequences)[-1]


def factor(weights: Weights, kind: str, sequences: Tensor, rank: int) -> Factor:
    """A point compiler's information is zero and is not used."""
    head = mlp(weights, encode(weights, sequences))
    centre, rest = head[:, :rank], head[:, rank:]
    if kind == "point":
        return Factor(centre, centre.new_zeros(len(centre), rank, rank))
    columns = rank if kind == "diagonal" else rest.shape[1] // (rank + 1)
    gains = torch.exp(_LOG_GAIN * torch.tanh(rest[:, :columns] / _LOG_GAIN))
    if kind == "diagonal":
        return Factor(centre, torch.diag_embed(gains.square()))
    root = rest[:, columns:].reshape(-1, rank, columns) * gains[:, None]
    return Factor(centre, root @ root.mT)


def posterior(factors: Sequence[Factor]) -> tuple[Tensor, Tensor]:
    """The product of the factors and the prior N(0, I): its mean (n, rank) and covariance (n, rank, rank)."""
    centre = factors[0].centre
    precision = torch.eye(centre.shape[1], dtype=centre.dtype, device=centre.device)
    natural = torch.zeros_like(centre)[..., None]
    for each in factors:
        precision, natural = precision + each.information, natural + each.information @ each.centre[..., None]
    covariance = torch.linalg.inv_ex(precision).inverse
    return (covariance @ natural)[..., 0], covariance


def standard_nodes(rank: int) -> Floats:
    """Equally weighted points with mean 0 and covariance I: a cube's corners, or at high rank ±√rank on each axis."""
    if rank <= _MOST_CORNER_RANK:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=rank)))
    return np.sqrt(rank) * np.vstack([-np.eye(rank), np.eye(rank)])


def nodes(kind: str, factors: Sequence[Factor]) -> Tensor:
    """The fused belief as points: (n, nodes, rank). Point compilers fuse to the mean of their points."""
    if kind == "point":
        return torch.stack([each.centre for each in factors]).mean(dim=0)[:, None]
    mean, covariance = posterior(factors)
    return mean[:, None] + mean.new_tensor(standard_nodes(mean.shape[1])) @ torch.linalg.cholesky_ex(covariance).L.mT
