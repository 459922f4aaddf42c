"""Reading the caches of activations that TransformerLens and nnsight make, as dictionaries of sites.

Neither library is imported.
"""

import re
from collections import Counter
from typing import Any

from latentcert.errors import InputError
from latentcert.inputs.in_memory import as_mapping

_LENS_BLOCK = re.compile(r"blocks\.\d+\.hook_resid_post")
_NUMBERED = re.compile(r"(.+)\.\d+")


def cache_library(value: Any) -> str | None:
    """The name of the library whose cache this is, or None if it is no such cache."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__} & {"transformer_lens", "nnsight"}
    return libraries.pop() if libraries and as_mapping(value) is not None else None


def cached_sites(value: Any, name: str) -> Any:
    """One of those libraries' caches as a dictionary of tensors by site. Any other value is returned as it is.

    A cache of everything also holds token ids, attention patterns, logits and many copies, so it gives the output of
    each block alone. A cache of chosen hooks or modules gives them all.
    """
    if (library := cache_library(value)) is None:
        return value
    keys = list(value.keys())
    if library == "transformer_lens":
        is_whole = "hook_embed" in keys and any(key.endswith(".hook_pattern") for key in keys)
        return {key: value[key] for key in keys if not is_whole or _LENS_BLOCK.fullmatch(key)}
    # Only a cache of every module has the model itself, whose path has no dot.
    stacks = Counter(match[1] for key in keys if (match := _NUMBERED.fullmatch(key)))
    if stacks and any("." not in key for key in keys):
        stack = max(stacks, key=lambda stack: (-stack.count("."), stacks[stack]))
        keys = [key for key in keys if (match := _NUMBERED.fullmatch(key)) and match[1] == stack]
    return {key: _activation(value[key].output, f"{name}:{key}") for key in keys}


def _activation(output: Any, name: str) -> Any:
    """The tensor in a module's output, which comes first where the module returns several things."""
    if isinstance(output, list):
        raise InputError(
            f"{name} was run {len(output)} times, as in generation or a trace of several invokes. Cache one forward "
            "pass over the whole batch."
        )
    if isinstance(output, dict):
        output = tuple(output.values())
    tensor = output[0] if isinstance(output, tuple) and output else output
    if not hasattr(tensor, "shape"):
        raise InputError(f"{name} has no output that is a tensor. Leave that module out, and keep include_output.")
    return tensor
