"""How many threads a worker process may start."""

_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("POLARS_MAX_THREADS", "RAYON_NUM_THREADS"),
)


def thread_limits(threads: int) -> dict[str, str]:
    """The environment that limits BLAS, torch, Polars and the tokenizers. Each reads it once, as it starts."""
    return dict.fromkeys(_VARIABLES, str(threads))
