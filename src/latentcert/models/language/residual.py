"""Reading and writing activations. Capture and patching meet them at the same place."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from latentcert.models.language.anatomy import Anatomy
from latentcert.models.language.job import Job
from latentcert.models.language.sites import Site
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError


class _DeepEnough(Exception):
    """Ends a forward pass after the deepest site."""


@dataclass(frozen=True)
class Marked:
    """One token for each of some prompts: their rows in the batch, and their places in the sequence."""

    index: tuple[Any, Any]

    def read(self, hidden: Tensor) -> Tensor:
        return hidden[self.index]

    def write(self, hidden: Tensor, vectors: Tensor) -> None:
        hidden[self.index] = vectors.to(hidden.dtype)


class Mean:
    """The mean over each row of a batch. A patch shifts all its tokens alike."""

    def read(self, hidden: Tensor) -> Tensor:
        return hidden.float().mean(1)

    def write(self, hidden: Tensor, vectors: Tensor) -> None:
        hidden += (vectors - self.read(hidden))[:, None]


@dataclass(frozen=True)
class Weighted:
    """Sums over the tokens of one sequence, each with a row of weights."""

    weights: Tensor

    def read(self, hidden: Tensor) -> Tensor:
        return self.weights.to(hidden.device) @ hidden[0].float()


def to_numpy(tensor: Tensor) -> Array:
    """Always float32, since float16 cannot hold every bfloat16."""
    return tensor.float().cpu().numpy()


def _hook(anatomy: Anatomy, site: Site, visit: Callable[[Tensor], Tensor]) -> Any:
    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": visit(kwargs["hidden_states"])}

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return visit(output) if isinstance(output, Tensor) else type(output)([visit(output[0]), *output[1:]])

    module = anatomy.projection(site) if site.part else anatomy.blocks[max(site.depth - 1, 0)]
    if site.depth == 0 or site.head is not None:
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)


def tapped_pass(
    model: Any, anatomy: Anatomy, inputs: dict[str, Any], job: Job, rows: Array, tokens: Marked | Mean | Weighted
) -> tuple[dict[Site, Array], Tensor | None]:
    """One forward pass, in which `tokens` are those of the job's `rows`.

    Gives their activations, and the model's logits if the job has answers.
    """
    sites = job.tapped
    captured: dict[Site, Tensor] = {}
    visits: list[Site] = []

    def visit(site: Site, hidden: Tensor) -> Tensor:
        visits.append(site)
        if hidden.shape[:-1] != inputs["input_ids"].shape:
            raise InputError(
                f"{site} of {type(model).__name__} has shape {tuple(hidden.shape)}, not one vector a "
                "token. Capture its activations yourself, and give them as arrays."
            )
        columns = anatomy.columns(site) if site.head is not None else slice(None)
        if job.vectors is not None and site == job.patch_site:
            assert not isinstance(tokens, Weighted)
            hidden = hidden.clone()
            tokens.write(hidden[..., columns], torch.tensor(job.vectors[rows], device=hidden.device))
        if site in job.sites:
            captured[site] = tokens.read(hidden[..., columns])
        if len(visits) >= len(sites) and not job.asks:
            raise _DeepEnough
        return hidden

    logits = None
    with ExitStack() as hooks, suppress(_DeepEnough):
        for site in sites:
            hooks.enter_context(_hook(anatomy, site, partial(visit, site)))
        logits = getattr(model(**inputs, return_dict=True), "logits", None)
    if sorted(visits) != sites:
        raise InputError(
            f"{type(model).__name__} passed through {', '.join(map(str, visits)) or 'no site'}, and not once through "
            f"each of {', '.join(map(str, sites))}, so a site names no single vector. Capture its activations "
            "yourself, and give them as arrays."
        )
    if job.asks and (logits is None or logits.ndim != 3):
        raise InputError(
            f"{type(model).__name__} gives no logits for a next token, so it cannot answer. "
            "Load it with AutoModelForCausalLM, or leave out the answer column."
        )
    return {site: to_numpy(hidden) for site, hidden in captured.items()}, logits
