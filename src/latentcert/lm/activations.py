"""Finding each site among a model's modules, and reading and writing its activations."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.lm.jobs import Job, Site

_PROJECTIONS = {
    "attn": (
        *("self_attn.o_proj", "self_attn.out_proj", "self_attn.dense", "self_attention.dense", "attn.c_proj"),
        *("attn.out_proj", "attn.attention.out_proj", "attn.Wo", "attention.dense", "attention.output.dense"),
        *("attention.out_lin", "attention.attn.o"),
    ),
    "mlp": (
        *("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "mlp.Wo", "feed_forward.w2"),
        *("output.dense", "ffn.lin2", "ffn.down_proj"),
    ),
}
"""The last linear layer of each part of a block, as the architectures name it."""


@dataclass(frozen=True)
class Anatomy:
    """A model's blocks, width and number of heads, from which each site's module and size are found."""

    blocks: nn.ModuleList
    width: int
    heads: int

    @classmethod
    def of(cls, model: Any) -> Self:
        """Find a model's blocks: those of the text decoder, even where a vision tower has as many."""
        config = model.config.get_text_config()
        for root in (model.get_decoder(), model):
            for name, module in root.named_modules():
                foreign = any(word in name for word in ("vision", "visual", "audio"))
                if isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers and not foreign:
                    return cls(module, config.hidden_size, getattr(config, "num_attention_heads", 0))
        raise InputError(
            f"{type(model).__name__} has no list of {config.num_hidden_layers} decoder blocks, so its sites cannot be "
            "found. Capture its activations yourself, and give them as arrays."
        )

    def projection(self, site: Site) -> Any:
        """The last linear layer of the attention or feed-forward part that a site names, or None if there is none."""
        if site.part is None or not 0 < site.depth <= len(self.blocks):
            return None
        for path in _PROJECTIONS[site.part]:
            with suppress(AttributeError):
                return self.blocks[site.depth - 1].get_submodule(path)
        return None

    def has(self, site: Site) -> bool:
        """Whether the model has this site."""
        if site.part is None:
            return site.depth <= len(self.blocks)
        return self.projection(site) is not None and (site.head is None or site.head < self.heads)

    def columns(self, site: Site) -> slice:
        """The columns that a site takes up in its hooked tensor. A head is a slice of its projection's input."""
        if site.head is None:
            return slice(0, self.width)
        projection = self.projection(site)
        size = (getattr(projection, "in_features", None) or projection.nx) // self.heads
        return slice(site.head * size, (site.head + 1) * size)

    def width_of(self, site: Site) -> int:
        """The number of values in a site's activation."""
        columns = self.columns(site)
        return columns.stop - columns.start

    def listing(self) -> str:
        """The model's sites in words, for an error message."""
        depths, kinds = range(1, len(self.blocks) + 1), [f'"h0" to "h{len(self.blocks)}"']
        for part in ("attn", "mlp"):
            if found := [depth for depth in depths if self.has(Site(depth, part))]:
                where = f"1 to {found[-1]}" if len(found) == len(depths) else ", ".join(map(str, found))
                heads = f' and its heads "hN.attn.0" to "hN.attn.{self.heads - 1}"' if part == "attn" else ""
                kinds.append(f'"hN.{part}"{heads}, for N = {where}')
        return "; ".join(kinds)


@dataclass(frozen=True)
class Marked:
    """Reads and patches one token of each prompt, given its row in the batch and its place in the sequence."""

    index: tuple[Any, Any]

    def read(self, hidden: Tensor) -> Tensor:
        """The marked tokens' activations. hidden (batch, length, width) → (prompts, width)"""
        return hidden[self.index]

    def write(self, hidden: Tensor, vectors: Tensor) -> None:
        """Replace the marked tokens' activations by `vectors`, in place."""
        hidden[self.index] = vectors.to(hidden.dtype)


class Mean:
    """Reads and patches the mean over all tokens of each prompt in a batch."""

    def read(self, hidden: Tensor) -> Tensor:
        """Each prompt's mean activation. hidden (batch, length, width) → (batch, width)"""
        return hidden.float().mean(1)

    def write(self, hidden: Tensor, vectors: Tensor) -> None:
        """Shift all of each prompt's activations alike, in place, so that their mean becomes its vector."""
        hidden += (vectors - self.read(hidden))[:, None]


@dataclass(frozen=True)
class Weighted:
    """Reads weighted sums over the tokens of one sequence, with a row of weights for each prompt."""

    weights: Tensor

    def read(self, hidden: Tensor) -> Tensor:
        """Each prompt's weighted sum of activations. hidden (1, length, width) → (prompts, width)"""
        return self.weights.to(hidden.device) @ hidden[0].float()


class _PassFinished(Exception):
    """Ends a forward pass after the deepest site."""


def tapped_pass(
    model: Any, anatomy: Anatomy, inputs: dict[str, Any], job: Job, rows: Array, tokens: Marked | Mean | Weighted
) -> tuple[dict[Site, Array], Tensor | None]:
    """Run one forward pass that captures and patches a job's sites, for the prompts in `rows`.

    `tokens` says where those prompts are read. Returns their activations, and the logits if the job has answers.
    """
    sites = job.tapped
    captured: dict[Site, Tensor] = {}
    visits: list[Site] = []

    def visit(site: Site, hidden: Tensor) -> Tensor:
        """Patch and capture a site's activations as the job asks, and end the pass once nothing more is needed."""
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
            raise _PassFinished
        return hidden

    logits = None
    with ExitStack() as hooks, suppress(_PassFinished):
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


def _hook(anatomy: Anatomy, site: Site, visit: Callable[[Tensor], Tensor]) -> Any:
    """Register a hook that passes a site's tensor through `visit`, and return the handle that removes it."""

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Pass a module's input through `visit`, whether it comes by position or by name."""
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": visit(kwargs["hidden_states"])}

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Pass a module's output, or the first of its outputs, through `visit`."""
        return visit(output) if isinstance(output, Tensor) else type(output)([visit(output[0]), *output[1:]])

    module = anatomy.projection(site) if site.part else anatomy.blocks[max(site.depth - 1, 0)]
    if site.depth == 0 or site.head is not None:
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)


def is_encoder(config: Any) -> bool:
    """Whether a model's config is that of an encoder such as BERT, in which every token sees the whole text."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or getattr(config, "use_bidirectional_attention", False) is True


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT wrapper, adapters included, or else the model as given.

    A wrapper with a learned prompt is kept, because the prompt lives in the wrapper alone.
    """
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        return model.get_base_model()
    return model


def to_numpy(tensor: Tensor) -> Array:
    """A tensor as a NumPy array in float32, since float16 cannot hold every bfloat16."""
    return tensor.float().cpu().numpy()
