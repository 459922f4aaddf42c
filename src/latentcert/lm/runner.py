"""Running jobs on a loaded model, by the fast path where it proves equal, and the cached tasks that do so by shard."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.errors import InputError
from latentcert.lm.activations import Anatomy, to_numpy, unwrapped
from latentcert.lm.jobs import Job, Outputs, Site, Trie, build_trie
from latentcert.lm.model_files import Address, Checkpoint, evaluating
from latentcert.lm.passes import disagreement, obstacle, run_plain, run_trie, runs, tolerance
from latentcert.workers.devices import find_device, out_of_memory
from latentcert.workers.scheduler import Scheduler, Task

# Tokens in one pass. Attention over a run of the trie grows with its square, which a CPU feels first.
_TRIE_TOKENS = {"cpu": 256, "other": 2048}
_PLAIN_TOKENS = {"cpu": 2048, "other": 16384}
_ANY_SIZE = 2**62


class _CannotShare(Exception):
    """The fast path failed on this model, for the reason given."""


class Runner:
    """Runs jobs on one loaded model, by the fast path where a self-check proves it equal to the plain pass."""

    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        self.anatomy = Anatomy.of(self.model)
        self._kind = "cpu" if model.device.type == "cpu" else "other"
        self._fits = _ANY_SIZE
        self._failure: str | None = None
        self._checked: dict[object, Array] = {}
        """For each kind of job, the greatest length and displacement at which the fast path was equal."""

    def run(self, job: Job, batch_size: int | None = None) -> tuple[Outputs, str | None]:
        """Compute a job's outputs. Returns them with the reason why the plain pass was used, or None if it was not."""
        with evaluating(self.model):
            reason = obstacle(self.model, job.lengths.max()) or self._failure
            if job.position is None and job.vectors is not None:
                reason = "a patch of the mean changes every token"
            if reason is not None:
                return self._plain(job, batch_size), reason
            try:
                return self._fast(job, batch_size), None
            except _CannotShare as failure:
                reason = str(failure)
            outputs = self._plain(job, batch_size)
            # Only now is it clear that the fault lay with the fast path.
            self._failure = reason
            return outputs, reason

    def embed(self, prompts: list[Array]) -> Array:
        """The mean input embedding of each prompt, as (n, width)."""
        table = self.model.get_input_embeddings()
        with evaluating(self.model):
            ids = (torch.tensor(prompt, device=table.weight.device).long() for prompt in prompts)
            return to_numpy(torch.stack([table(row).float().mean(0) for row in ids]))

    def _plain(self, job: Job, batch_size: int | None) -> Outputs:
        """Compute a job by the ordinary forward pass, in batches that fit in memory."""
        longest = int(job.lengths.max())
        tokens = batch_size * longest if batch_size else _PLAIN_TOKENS[self._kind]
        return self._backing_off(partial(run_plain, self.model, self.anatomy, job), tokens)

    def _fast(self, job: Job, batch_size: int | None) -> Outputs:
        """Compute a job by the fast path, checking a sample against the plain pass, or raise `_CannotShare`."""
        short = self._shortened(job)
        trie = build_trie(short.prompts, short.places, patched=job.vectors is not None)
        tokens = batch_size * -(-len(trie) // len(job)) if batch_size else _TRIE_TOKENS[self._kind]
        try:
            outputs = self._backing_off(partial(run_trie, self.model, self.anatomy, short, trie), tokens)
        except InputError:
            raise
        except Exception as error:  # Each architecture refuses a tree mask in its own way.
            raise _CannotShare(f"the model refuses a tree mask ({type(error).__name__})") from error
        if not outputs.finite:
            # Such a value spreads through a mask to the whole pass, and would be blamed on the wrong prompt.
            raise _CannotShare("sharing tokens gave a value that is not finite")
        # A job is checked only where it goes further than those before it.
        kind = (job.sites, job.patch_site, job.asks, "each" if isinstance(job.position, np.ndarray) else job.position)
        reach = np.stack([job.lengths, _displacements(trie, min(tokens, self._fits))])
        checked = self._checked.get(kind, np.array([-1, -1]))
        rows = np.unique(reach.argmax(1)[reach.max(1) > checked])
        if len(rows):
            plain = self._plain(job.take(rows), None)
            if disagreement(outputs, rows, plain) > tolerance(self.model.dtype):
                raise _CannotShare("sharing tokens changed the results for a sample of prompts")
        self._checked[kind] = np.maximum(checked, reach.max(1))
        return outputs

    def _shortened(self, job: Job) -> Job:
        """The job with its prompts cut down to the tokens that its outputs can depend on."""
        if job.position is None:
            return job
        if not job.asks:
            cut = [prompt[: place + 1] for prompt, place in zip(job.prompts, job.places, strict=True)]
            return replace(job, prompts=cut, position=-1)
        if job.tapped == [job.patch_site] == [Site(len(self.anatomy.blocks))] and (job.places == job.lengths - 1).all():
            return replace(job, prompts=[prompt[-1:] for prompt in job.prompts], position=-1)
        return job

    def _backing_off(self, attempt: Callable[[int], Outputs], tokens: int) -> Outputs:
        """Call `attempt` with a number of tokens a pass, and halve that number for as long as memory runs out."""
        while True:
            tokens = min(tokens, self._fits)
            try:
                return attempt(tokens)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if tokens == 1:
                    self._fits = _ANY_SIZE
                    raise InputError(
                        f"The model runs out of memory on {self.model.device} with a single prompt. "
                        'Set dtype = "bfloat16", or use fewer workers, shorter prompts or a larger device.'
                    ) from error
            # Only out here are the failed pass's tensors free.
            self._fits = tokens // 2
            torch.cuda.empty_cache()


def _displacements(trie: Trie, tokens_a_pass: int) -> Array:
    """For each prompt, the number of other prompts' tokens that precede its last token in its forward pass.

    These are what the tree mask must hide.
    """
    starts = np.array([nodes[0] for nodes in runs(trie, tokens_a_pass)])
    start = starts[np.searchsorted(starts, trie.final, side="right") - 1]
    return trie.final - start + trie.depth[start] - trie.depth[trie.final]


_kept: dict[tuple[str, str, str], Runner] = {}
"""The runner of the one model that this process keeps loaded, under its digest, dtype and device."""


@dataclass(frozen=True)
class Shard:
    """One task's input: a job of a few thousand tokens, and the address of the model that runs it."""

    address: Address
    job: Job
    batch_size: int | None = None
    runner: Runner | None = None
    """The runner of a model that the user has loaded, whose shards never leave this process."""


def _runner_for(shard: Shard, scheduler: Scheduler) -> Runner:
    """The runner for a shard's model, which is loaded unless this process has it already."""
    if shard.runner is not None:
        return shard.runner
    address = shard.address
    key = (address.digest, address.dtype, scheduler.device)
    if key not in _kept:
        device, checkpoint = find_device(scheduler.device), Checkpoint(address)
        if checkpoint.address.digest != address.digest:
            raise InputError(
                f'model = "{address.name}" is not the model that this run began with. '
                "Give every machine the same files, and run again."
            )
        _kept.clear()
        _kept[key] = Runner(checkpoint.load(device))
    return _kept[key]


def _shard_key(shard: Shard) -> Json:
    """The cache key of a shard: the model's content, its dtype, and the job."""
    return {"model": shard.address.digest, "dtype": shard.address.dtype, **shard.job.key()}


def _forward(shard: Shard, scheduler: Scheduler) -> Bundle:
    """Run a shard's job, and bundle its activations, `logits` and `mass` with any reason for the plain pass."""
    outputs, reason = _runner_for(shard, scheduler).run(shard.job, shard.batch_size)
    sites = {str(site): values for site, values in outputs.activations.items()}
    return Bundle({**sites, "logits": outputs.logits, "mass": outputs.mass}, facts={"plain": reason})


def _embed(shard: Shard, scheduler: Scheduler) -> Bundle:
    """Compute the mean input embedding of each of a shard's prompts, and bundle them as `means`."""
    return Bundle({"means": _runner_for(shard, scheduler).embed(list(shard.job.prompts))})


FORWARD = Task("language-forward-1", _forward, _shard_key, on_device=True)
EMBED = Task("language-embed-1", _embed, _shard_key, on_device=True)
