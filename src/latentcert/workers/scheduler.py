"""Running a task over a list of items, with its results cached: in this process, in local workers, or on Ray."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import joblib

from latentcert.checks.arrays import Bundle, Json
from latentcert.stored.digests import json_digest
from latentcert.workers.cache import Cache
from latentcert.workers.cluster import connect, run_on_cluster
from latentcert.workers.machine import cache_folder, thread_limits
from latentcert.workers.progress import progress

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Task(Generic[T]):
    """A pure function from an item to a bundle, with what a scheduler needs in order to cache and place it."""

    name: str
    """The task's folder in the cache, if it has a `key`. End it with a number, to raise when its results change."""
    run: Callable[[T, "Scheduler"], Bundle]
    """The function. It is given a scheduler for any tasks that it starts itself."""
    key: Callable[[T], Json] | None = None
    """Gives everything that an item's result depends on, by content. Without it, results are not cached."""
    on_device: bool = False
    """Whether the task computes on `Scheduler.device`, so that a cluster must give it a GPU."""
    pack: Callable[[T], T] | None = None
    """Replaces an item's references to local files by their content, before it goes to another machine."""


@dataclass(frozen=True)
class Scheduler:
    """Where tasks are run and cached, and whether progress is shown. None of this is part of a study's identity."""

    workers: int = 1
    device: str = "cpu"
    ray: str | None = None
    progress: bool = False
    cache: Path = field(default_factory=cache_folder)

    def map(self, task: Task[T], items: Sequence[T], label: str) -> Iterator[Bundle]:
        """Yield the task's result for each item, in order. A cached result is reused, and a new one cached at once."""
        cache = Cache(self.cache / task.name)
        keys = [json_digest(task.key(item)) if task.key else None for item in items]
        todo = _first_uncached(keys, cache)
        fresh = self._compute(task, [items[index] for index in sorted(todo)])
        with closing(fresh), progress(label, len(todo), self.progress and bool(todo)) as advance:
            for index, key in enumerate(keys):
                result = cache.get(key) if key and index not in todo else None
                if result is None:
                    result = next(fresh if index in todo else self._compute(task, [items[index]]))
                    if key:
                        cache.put(key, result)
                    advance()
                yield result
            next(fresh, None)  # Lets the workers' pool see that nothing is left.

    def one(self, task: Task[T], item: T, label: str) -> Bundle:
        """The task's result for a single item, from the cache if it is there."""
        (result,) = self.map(task, [item], label)
        return result

    def counting(self, items: Sequence[T], label: str) -> Iterator[T]:
        """Yield the items while showing progress, for a loop that must stay in this process."""
        with progress(label, len(items), self.progress and len(items) > 1) as advance:
            for item in items:
                yield item
                advance()

    def _compute(self, task: Task[T], items: list[T]) -> Generator[Bundle, None, None]:
        """Compute the task's results in order, without the cache: on Ray, in local workers, or in this process."""
        # A lone item stays here, and keeps the workers for the tasks that it starts, unless it needs their GPU.
        if self.ray and items:
            connect(self.ray)
            gpu = task.on_device and self.device != "cpu"
            if gpu or len(items) > 1:
                packed = map(task.pack, items) if task.pack else items
                return run_on_cluster(partial(_run_on_node, task, self.device), packed, self.ray, gpu)
        if len(items) < 2 or self.workers == 1:
            return (task.run(item, self) for item in items)
        return run_locally(partial(_run, task, replace(self, workers=1, progress=False)), items, self.workers)


def run_locally(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, from worker processes that share this machine's cores equally."""
    # Loky takes a worker that has loaded a model for a leak and replaces it, which loses no task. Were its warning
    # an error, the pool would hang, so the filter goes in front of any that was set since the import.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs were given", UserWarning)
    threads = max(1, joblib.cpu_count() // workers)
    backend = joblib.parallel.LokyBackend()
    # Its own list leaves out Polars and the tokenizers.
    backend.MAX_NUM_THREADS_VARS = sorted({*backend.MAX_NUM_THREADS_VARS, *thread_limits(threads)})
    with joblib.parallel_config(backend=backend, inner_max_num_threads=threads):
        parallel = joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
    yield from parallel(joblib.delayed(function)(item) for item in items)


def _run(task: Task[T], scheduler: Scheduler, item: T) -> Bundle:
    """Run a task on one item in a local worker."""
    return task.run(item, scheduler)


def _run_on_node(task: Task[T], device: str, item: T) -> Bundle:
    """Run a task on one item on a node of a cluster, with that node's own cache and GPU."""
    # The cache is the node's own. Ray shows a worker only its own GPU, so an index would miss it.
    scheduler = Scheduler(device=device.partition(":")[0])
    scheduler.cache.mkdir(parents=True, exist_ok=True)
    return task.run(item, scheduler)


def _first_uncached(keys: list[str | None], cache: Cache) -> set[int]:
    """The indices of the items that must be computed. Of several items with one key, only the first is."""
    first = {key: index for index, key in reversed(list(enumerate(keys)))}
    return {i for i, key in enumerate(keys) if key is None or (first[key] == i and not cache.has(key))}
