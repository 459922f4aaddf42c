"""A language model's work as cached tasks. A process loads the model once and keeps it."""

from dataclasses import dataclass

from latentcert.models.devices import find_device
from latentcert.models.language.checkpoint import Address, Checkpoint
from latentcert.models.language.job import Job
from latentcert.models.language.runner import Runner
from latentcert.schema.base import Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError
from latentcert.work.scheduler import Scheduler, Task

_kept: dict[tuple[str, str, str], Runner] = {}


@dataclass(frozen=True)
class Shard:
    address: Address
    job: Job
    batch_size: int | None = None
    runner: Runner | None = None
    """Set for a model that the user has loaded, whose shards never leave this process."""


def _runner(shard: Shard, scheduler: Scheduler) -> Runner:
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


def _key(shard: Shard) -> Json:
    return {"model": shard.address.digest, "dtype": shard.address.dtype, **shard.job.key()}


def _forward(shard: Shard, scheduler: Scheduler) -> Bundle:
    outputs, reason = _runner(shard, scheduler).run(shard.job, shard.batch_size)
    sites = {str(site): values for site, values in outputs.activations.items()}
    return Bundle({**sites, "logits": outputs.logits, "mass": outputs.mass}, facts={"plain": reason})


def _embed(shard: Shard, scheduler: Scheduler) -> Bundle:
    return Bundle({"means": _runner(shard, scheduler).embed(list(shard.job.prompts))})


FORWARD = Task("language-forward-1", _forward, _key, on_device=True)
EMBED = Task("language-embed-1", _embed, _key, on_device=True)
