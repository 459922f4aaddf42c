"""Reading and writing the residual stream. Capture and patching meet it at the same place."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from latentcert.models.language.job import Job
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError

Index = tuple[Any, Any]
"""Tokens of a forward pass: their rows in the batch, and their places in the sequence."""


class _DeepEnough(Exception):
    """Ends a forward pass after the deepest site."""


def to_numpy(tensor: Tensor) -> Array:
    """Always float32, since float16 cannot hold every bfloat16."""
    return tensor.float().cpu().numpy()


def text_blocks(model: Any) -> nn.ModuleList:
    """The blocks of the text decoder, even where a vision tower has as many."""
    count = model.config.get_text_config().num_hidden_layers
    for root in (model.get_decoder(), model):
        for name, module in root.named_modules():
            foreign = any(word in name for word in ("vision", "visual", "audio"))
            if isinstance(module, nn.ModuleList) and len(module) == count and not foreign:
                return module
    raise InputError(
        f"{type(model).__name__} has no list of {count} decoder blocks, so its sites cannot be found. "
        "Capture its activations yourself, and give them as arrays."
    )


def _hook(blocks: nn.ModuleList, depth: int, visit: Callable[[Tensor], Tensor]) -> Any:
    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": visit(kwargs["hidden_states"])}

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return visit(output) if isinstance(output, Tensor) else type(output)([visit(output[0]), *output[1:]])

    if depth == 0:
        return blocks[0].register_forward_pre_hook(before, with_kwargs=True)
    return blocks[depth - 1].register_forward_hook(after)


def tapped_pass(
    model: Any, blocks: nn.ModuleList, inputs: dict[str, Any], job: Job, rows: Array, index: Index
) -> tuple[dict[int, Array], Tensor | None]:
    """One forward pass, in which `index` holds the marked tokens of the job's `rows`.

    Gives their activations, and the model's logits if the job has answers.
    """
    depths = sorted({*job.depths, *([] if job.patch_depth is None else [job.patch_depth])})
    captured: dict[int, Tensor] = {}
    visits: list[int] = []

    def visit(depth: int, hidden: Tensor) -> Tensor:
        visits.append(depth)
        if hidden.shape[:-1] != inputs["input_ids"].shape:
            raise InputError(
                f"h{depth} of {type(model).__name__} has shape {tuple(hidden.shape)}, not one vector a "
                "token. Capture its activations yourself, and give them as arrays."
            )
        if job.vectors is not None and depth == job.patch_depth:
            hidden = hidden.clone()
            hidden[index] = torch.tensor(job.vectors[rows]).to(hidden)
        if depth in job.depths:
            captured[depth] = hidden[index]
        if depth == depths[-1] and not job.asks:
            raise _DeepEnough
        return hidden

    logits = None
    with ExitStack() as hooks, suppress(_DeepEnough):
        for depth in depths:
            hooks.enter_context(_hook(blocks, depth, partial(visit, depth)))
        logits = getattr(model(**inputs, return_dict=True), "logits", None)
    if visits != depths:
        raise InputError(
            f"{type(model).__name__} passed through blocks {visits}, not once through each of {depths}, so "
            "a site names no single vector. Capture its activations yourself, and give them as arrays."
        )
    if job.asks and (logits is None or logits.ndim != 3):
        raise InputError(
            f"{type(model).__name__} gives no logits for a next token, so it cannot answer. "
            "Load it with AutoModelForCausalLM, or leave out the answer column."
        )
    return {depth: to_numpy(hidden) for depth, hidden in captured.items()}, logits
