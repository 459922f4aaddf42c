"""The fast path: each node of the token trie is computed once.

Nodes go through the model in runs, in depth-first order. Whatever a run needs from earlier ones is an
ancestor of its first node, so the cache of keys and values never holds more than one prompt and one run.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from latentcert.models.language.anatomy import Anatomy
from latentcert.models.language.job import Job, Outputs
from latentcert.models.language.residual import Marked, Weighted, tapped_pass, to_numpy
from latentcert.models.language.sites import Site
from latentcert.models.language.trie import Trie
from latentcert.schema.base import Array

_MASS_EVERY = 16


@contextmanager
def _narrow_head(head: nn.Linear, places: Array, answers: Array, sampled: Array) -> Iterator[None]:
    """Make the head give the answers' logits at `places`, then whole rows for the `sampled` ones, flat.

    The model goes on to scale or cap these as it would any logits.
    """
    tokens, columns = np.unique(answers, return_inverse=True)
    weight, bias = head.weight[tokens], None if head.bias is None else head.bias[tokens]
    held: list[Tensor] = []

    def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        held.append(args[0][0, places])
        return held[0][None, sampled]

    def after(_: nn.Module, args: tuple[Tensor, ...], whole: Tensor) -> Tensor:
        chosen = torch.as_tensor(columns.reshape(answers.shape), device=weight.device)
        narrow = nn.functional.linear(held[0], weight, bias).gather(1, chosen)
        return torch.cat([narrow.flatten(), whole.flatten()])[None, None]

    with head.register_forward_pre_hook(before), head.register_forward_hook(after):
        yield


@contextmanager
def _sparse_mlp(mlp: nn.Module, places: Array, size: int) -> Iterator[None]:
    """In the deepest block, no later token reads the feed-forward output, so compute it only at `places`."""

    def after(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        full = output.new_zeros(1, size, output.shape[-1])
        full[:, places] = output
        return full

    with mlp.register_forward_pre_hook(lambda _, args: args[0][:, places]), mlp.register_forward_hook(after):
        yield


def _last_mlp(blocks: nn.ModuleList, job: Job) -> nn.Module | None:
    """The deepest feed-forward part, unless it routes among experts, takes more than the tokens or is read whole."""
    depth = len(blocks) if job.asks else job.tapped[-1].depth
    if job.position is None or Site(depth, "mlp") in job.tapped:
        return None
    mlp = getattr(blocks[depth - 1], "mlp", None) if depth else None
    if mlp is None or hasattr(mlp, "experts") or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    return mlp


def _inputs(model: Any, trie: Trie, nodes: Array, keys: Array) -> dict[str, Any]:
    # An additive mask, because eager attention would add a boolean one as zeros and ones.
    hidden = torch.tensor(~trie.sees(nodes, keys), device=model.device)
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, torch.finfo(model.dtype).min)
    return {
        "input_ids": torch.tensor(trie.token[nodes], device=model.device)[None],
        "position_ids": torch.tensor(trie.depth[nodes], device=model.device)[None],
        "attention_mask": mask[None, None],
        "use_cache": True,
    }


def runs(trie: Trie, tokens_a_pass: int) -> list[Array]:
    """The nodes of each forward pass."""
    return np.array_split(np.arange(len(trie)), -(-len(trie) // tokens_a_pass))


def run_trie(model: Any, anatomy: Anatomy, job: Job, trie: Trie, tokens_a_pass: int) -> Outputs:
    outputs = Outputs.blank(job, anatomy.width_of)
    mlp, lengths = _last_mlp(anatomy.blocks, job), job.lengths
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, keys = transformers.DynamicCache(), np.empty(0, np.int64)
    for nodes in runs(trie, tokens_a_pass):
        start, stop = nodes[0], nodes[-1] + 1
        kept = np.flatnonzero(trie.end[keys] > start)
        on_device = torch.tensor(kept, device=model.device)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, on_device], layer.values[:, :, on_device]
        keys = np.concatenate([keys[kept], nodes])
        marked = np.flatnonzero((start <= trie.marked) & (trie.marked < stop))
        ending = np.flatnonzero((start <= trie.final) & (trie.final < stop))
        marks, ends = trie.marked[marked] - start, trie.final[ending] - start
        tokens: Marked | Weighted = Marked((0, marks))
        if job.position is None:
            # A prompt's tokens may lie in several runs, each of which adds its share of the mean.
            marked = np.flatnonzero((start <= trie.final) & (trie.final < trie.end[nodes].max()))
            shares = trie.sees(trie.final[marked], nodes) / lengths[marked, None]
            tokens = Weighted(torch.tensor(shares, dtype=torch.float32))
        sampled = np.flatnonzero((ending % _MASS_EVERY == 0) & (job.vectors is None))
        with ExitStack() as hooks:
            if mlp is not None:
                # Node 0 is there so that the set is never empty.
                hooks.enter_context(_sparse_mlp(mlp, np.unique([0, *marks, *ends]), len(nodes)))
            if job.asks:
                head = model.get_output_embeddings()
                hooks.enter_context(_narrow_head(head, ends, job.answers[ending], sampled))
            inputs = _inputs(model, trie, nodes, keys) | {cache_name: cache}
            activations, logits = tapped_pass(model, anatomy, inputs, job, marked, tokens)
        for site, values in activations.items():
            outputs.activations[site][marked] += values
        if logits is not None and len(ending):
            _read_answers(logits[0, 0].float(), ending, sampled, outputs)
    return outputs


def _read_answers(flat: Tensor, rows: Array, sampled: Array, outputs: Outputs) -> None:
    count = len(rows) * outputs.logits.shape[1]
    logits = flat[:count].view(len(rows), -1)
    outputs.logits[rows] = to_numpy(logits)
    if len(sampled):
        total = flat[count:].view(len(sampled), -1).logsumexp(1)
        outputs.mass[rows[sampled]] = to_numpy((logits[sampled].logsumexp(1) - total).exp().clamp(max=1))
