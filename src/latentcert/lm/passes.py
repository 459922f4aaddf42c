"""The two forward passes: the model's ordinary one, and a fast one that computes shared prefixes once."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from latentcert.checks.arrays import Array
from latentcert.lm.activations import Anatomy, Marked, Mean, Weighted, is_encoder, tapped_pass, to_numpy
from latentcert.lm.jobs import Job, Outputs, Site, Trie
from latentcert.lm.model_files import is_hooked

_MASS_EVERY = 16

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size")


def run_plain(model: Any, anatomy: Anatomy, job: Job, tokens_a_pass: int) -> Outputs:
    """Compute a job by the model's ordinary forward pass, in batches of prompts of equal length."""
    outputs = Outputs.blank(job, anatomy.width_of)
    lengths, places = job.lengths, job.places
    with ExitStack() as hooks:
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]))
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            size = max(1, tokens_a_pass // length)
            for rows in np.split(alike, range(size, len(alike), size)):
                ids = torch.tensor(np.stack([job.prompts[row] for row in rows]), device=model.device).long()
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
                tokens = Mean() if job.position is None else Marked((np.arange(len(rows)), places[rows]))
                activations, logits = tapped_pass(model, anatomy, inputs, job, rows, tokens)
                for site, values in activations.items():
                    outputs.activations[site][rows] = values
                if logits is not None:
                    final = logits[:, -1].float()
                    answers = torch.tensor(job.answers[rows], device=final.device)
                    outputs.logits[rows] = to_numpy(final.gather(1, answers))
                    outputs.mass[rows] = to_numpy(final.softmax(1).gather(1, answers).sum(1))
    return outputs


def run_trie(model: Any, anatomy: Anatomy, job: Job, trie: Trie, tokens_a_pass: int) -> Outputs:
    """Compute a job by the fast path: each node of its token trie once, under a tree-shaped attention mask."""
    outputs = Outputs.blank(job, anatomy.width_of)
    mlp, lengths = _skippable_mlp(anatomy.blocks, job), job.lengths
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
            inputs = _trie_inputs(model, trie, nodes, keys) | {cache_name: cache}
            activations, logits = tapped_pass(model, anatomy, inputs, job, marked, tokens)
        for site, values in activations.items():
            outputs.activations[site][marked] += values
        if logits is not None and len(ending):
            _read_answers(logits[0, 0].float(), ending, sampled, outputs)
    return outputs


def runs(trie: Trie, tokens_a_pass: int) -> list[Array]:
    """Cut a trie's nodes into consecutive runs of at most `tokens_a_pass`, one for each forward pass."""
    return np.array_split(np.arange(len(trie)), -(-len(trie) // tokens_a_pass))


def _trie_inputs(model: Any, trie: Trie, nodes: Array, keys: Array) -> dict[str, Any]:
    """The model's keyword arguments for a pass over some nodes of a trie, which attend to the nodes in `keys`."""
    # An additive mask, because eager attention would add a boolean one as zeros and ones.
    hidden = torch.tensor(~trie.sees(nodes, keys), device=model.device)
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, torch.finfo(model.dtype).min)
    return {
        "input_ids": torch.tensor(trie.token[nodes], device=model.device)[None],
        "position_ids": torch.tensor(trie.depth[nodes], device=model.device)[None],
        "attention_mask": mask[None, None],
        "use_cache": True,
    }


def _skippable_mlp(blocks: nn.ModuleList, job: Job) -> nn.Module | None:
    """The deepest feed-forward part that a job needs, if it may be computed at only some tokens, or else None.

    It may not if it routes among experts, takes more than the tokens, or is read whole.
    """
    depth = len(blocks) if job.asks else job.tapped[-1].depth
    if job.position is None or Site(depth, "mlp") in job.tapped:
        return None
    mlp = getattr(blocks[depth - 1], "mlp", None) if depth else None
    if mlp is None or hasattr(mlp, "experts") or len(inspect.signature(mlp.forward).parameters) != 1:
        return None
    return mlp


@contextmanager
def _sparse_mlp(mlp: nn.Module, places: Array, size: int) -> Iterator[None]:
    """Make a feed-forward part compute only the tokens at `places`, and give zeros for the rest.

    In the deepest block, no later token reads the feed-forward output.
    """

    def after(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Put the computed tokens' outputs back at their places, among zeros."""
        full = output.new_zeros(1, size, output.shape[-1])
        full[:, places] = output
        return full

    with mlp.register_forward_pre_hook(lambda _, args: args[0][:, places]), mlp.register_forward_hook(after):
        yield


@contextmanager
def _narrow_head(head: nn.Linear, places: Array, answers: Array, sampled: Array) -> Iterator[None]:
    """Make the head give the answers' logits at `places`, then whole rows for the `sampled` ones, flat.

    The model goes on to scale or cap these as it would any logits.
    """
    tokens, columns = np.unique(answers, return_inverse=True)
    weight, bias = head.weight[tokens], None if head.bias is None else head.bias[tokens]
    held: list[Tensor] = []

    def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        """Keep the hidden states at `places`, and give the head only the `sampled` ones."""
        held.append(args[0][0, places])
        return held[0][None, sampled]

    def after(_: nn.Module, args: tuple[Tensor, ...], whole: Tensor) -> Tensor:
        """Return the answers' logits and then the sampled whole rows, as one flat tensor."""
        chosen = torch.as_tensor(columns.reshape(answers.shape), device=weight.device)
        narrow = nn.functional.linear(held[0], weight, bias).gather(1, chosen)
        return torch.cat([narrow.flatten(), whole.flatten()])[None, None]

    with head.register_forward_pre_hook(before), head.register_forward_hook(after):
        yield


def _read_answers(flat: Tensor, rows: Array, sampled: Array, outputs: Outputs) -> None:
    """Store the answers' logits, and the sampled rows' answer mass, from the flat output of a narrowed head."""
    count = len(rows) * outputs.logits.shape[1]
    logits = flat[:count].view(len(rows), -1)
    outputs.logits[rows] = to_numpy(logits)
    if len(sampled):
        total = flat[count:].view(len(sampled), -1).logsumexp(1)
        outputs.mass[rows[sampled]] = to_numpy((logits[sampled].logsumexp(1) - total).exp().clamp(max=1))


def obstacle(model: Any, longest: int) -> str | None:
    """The reason why the fast path would be wrong for this model on prompts of `longest` tokens, or None."""
    config = model.config.get_text_config()
    if is_encoder(config):
        return "each of the model's tokens sees the whole text"
    kinds = set(getattr(config, "layer_types", None) or [])
    if getattr(model, "_is_stateful", False) or kinds - _ATTENTION:
        return "the model has recurrent or convolutional layers"
    if getattr(config, "alibi", False) or "position_ids" not in inspect.signature(model.forward).parameters:
        return "the model takes no token positions"
    if "local" in getattr(config, "attention_layers", []):
        return "the model's local attention ignores token positions"
    for name in _WINDOWS:
        window = getattr(config, name, None)
        if window and window < longest and kinds != {"full_attention"}:
            return f"the model's attention window of {window} tokens is shorter than a prompt"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0):
        return "the model encodes positions differently in long prompts"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"{config._attn_implementation} attention takes no tree mask"
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        return "the model's head is not a linear layer"
    if is_hooked(model):
        # A hook that acts on "the last token" would meet one prompt's alone, and the self-check might sample that one.
        return "the model has hooks or a replaced forward method"
    return None


def tolerance(dtype: torch.dtype) -> float:
    """The largest relative difference between the fast and the plain pass that rounding in this dtype explains."""
    return max(5e-5, 8 * torch.finfo(dtype).eps)


def disagreement(fast: Outputs, rows: Array, plain: Outputs) -> float:
    """The largest relative distance between `rows` of the fast outputs and their plain counterparts."""
    pairs = [(fast.activations[site][rows], values, 1e-30) for site, values in plain.activations.items()]
    # A few logits can all be near zero by chance, while their rounding is not.
    pairs.append((fast.logits[rows], plain.logits, 1.0))
    with np.errstate(invalid="ignore"):
        distances = [
            np.linalg.norm(got.astype(float) - want, axis=1)
            / np.maximum(np.linalg.norm(want.astype(float), axis=1), floor)
            for got, want, floor in pairs
        ]
    return float(np.nan_to_num(distances, nan=np.inf).max())
