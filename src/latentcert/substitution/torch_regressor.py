"""Training a user's torch module as a regressor. It is imported only when one is given, since it needs torch."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from latentcert.checks.arrays import Floats
from latentcert.errors import InputError

_UPDATES, _CHECK_EVERY, _BATCH = 600, 10, 256
_RATE, _DECAY = 3e-3, 0.1
_HELD_SHARE = 5
"""One row in so many is kept back to choose the checkpoint."""


def trained(module: nn.Module, features: Floats, targets: Floats, seed: int) -> Callable[[Floats], Floats]:
    """Train copies of a torch module from features to targets, and return the function that predicts with them.

    A module with one output is copied for each target. The user's own is left as it is.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        x, y = (torch.tensor(each, dtype=torch.float32) for each in (features, targets))
        first = _fresh(module, x)
        if (outputs := _outputs(first, x[:2]).shape[1]) >= y.shape[1]:
            copies = [_train(first, x, y)]
        elif outputs == 1:
            copies = [_train(_fresh(module, x), x, column) for column in torch.split(y, 1, dim=1)]
        else:
            raise InputError(f"The compiler gives {outputs} numbers. Give one, or the chart's rank, {y.shape[1]}.")
    return partial(_predict, copies, y.shape[1])


def _fresh(module: nn.Module, x: Tensor) -> nn.Module:
    """Copy a module and reset its trainable layers, since what it has learnt may have come from test entities."""
    fresh = copy.deepcopy(module).to("cpu", torch.float32).eval()
    try:
        with torch.no_grad():
            fresh(x[:2])  # A lazy layer learns its size here.
    except RuntimeError as error:
        raise InputError(
            f"The compiler fails on evidence of shape (entities, {x.shape[1]}), a panel's features side by side "
            f"({error}). Begin it with torch.nn.LazyLinear, which fits any width."
        ) from error
    for layer in fresh.modules():
        if hasattr(layer, "reset_parameters") and any(p.requires_grad for p in layer.parameters(recurse=False)):
            layer.reset_parameters()  # type: ignore[operator]
    if not any(parameter.requires_grad for parameter in fresh.parameters()):
        raise InputError("The compiler has nothing to train. Give it a last layer that can learn the chart.")
    return fresh


def _outputs(module: nn.Module, x: Tensor) -> Tensor:
    """Call a module on a batch, and flatten its answer to (rows, outputs)."""
    return module(x).reshape(len(x), -1)


def _train(module: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    """Train a module by AdamW on squared error, and return its checkpoint that is best on rows kept back."""
    order = torch.randperm(len(x))
    held, rows = order[: max(len(x) // _HELD_SHARE, 1)], order[max(len(x) // _HELD_SHARE, 1) :]

    def loss(chosen: Tensor) -> Tensor:
        """The module's mean squared error on the chosen rows."""
        return nn.functional.mse_loss(_outputs(module, x[chosen])[:, : y.shape[1]], y[chosen])

    optimiser = torch.optim.AdamW((p for p in module.parameters() if p.requires_grad), _RATE, weight_decay=_DECAY)
    least, best = np.inf, copy.deepcopy(module.state_dict())
    for update in range(1, _UPDATES + 1):
        module.train()
        optimiser.zero_grad()
        loss(rows[torch.randperm(len(rows))[:_BATCH]]).backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        if update % _CHECK_EVERY == 0:
            module.eval()
            with torch.no_grad():
                if (error := float(loss(held))) < least:
                    least, best = error, copy.deepcopy(module.state_dict())
    module.load_state_dict(best)
    return module.eval()


def _predict(copies: Sequence[nn.Module], count: int, new: Floats) -> Floats:
    """The first `count` outputs of the trained modules, side by side, for new features."""
    with torch.no_grad():
        x = torch.tensor(new, dtype=torch.float32)
        return torch.hstack([_outputs(module, x) for module in copies])[:, :count].double().numpy()
