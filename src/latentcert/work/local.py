"""Worker processes on this machine."""

import warnings
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import joblib

from latentcert.work.threads import thread_limits

T = TypeVar("T")
R = TypeVar("R")


def run_locally(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Results in order. The cores are shared among the workers, whatever the environment asks for."""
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
