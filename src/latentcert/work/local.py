"""Worker processes on this machine."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import joblib

T = TypeVar("T")
R = TypeVar("R")


def run_locally(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Results in order. The cores are shared among the workers, whatever the environment asks for."""
    threads = max(1, joblib.cpu_count() // workers)
    with joblib.parallel_config(backend="loky", inner_max_num_threads=threads):
        parallel = joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
    yield from parallel(joblib.delayed(function)(item) for item in items)
