"""The frozen executor's responses to the fitting words, on a grid of θ with cubic interpolation.

Compilers are trained through it, at a small share of the cost of rollouts. No score comes from it.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.resampling import stream
from latentcert.checks.spectrum import Chart
from latentcert.execution.neural.networks import Executor, executor_of, one_thread, run, standard_nodes, tensor
from latentcert.execution.parts import script_of
from latentcert.execution.settings import OwnStep
from latentcert.stored.digests import array_digest, bundle_digest
from latentcert.workers.scheduler import Scheduler, Task

_SIZES, _LEAST_SIZE, _MOST_POINTS = (11, 21, 31), 9, 30_000
_MARGIN, _JITTER, _SAMPLES = 0.75, 0.25, 256
_MOST_AXES = 128


def table_executor(table: dict[str, Array], device: str = "cpu", dtype: torch.dtype = torch.float32) -> Executor:
    """θ (n, rank) → the response's coordinates on the table's axes. θ is clipped to the table's box.

    Along each axis it is the cubic through the four nearest grid points. Being local, it confines the error from a
    kink in the executor, or from a wild corner of the box, which a global polynomial spreads everywhere.
    """
    low, high, values = (tensor(table[name], device, dtype) for name in ("low", "high", "values"))
    size, rank, rows = len(values), len(low), values.flatten(0, -2)
    strides = size ** np.arange(rank)[::-1]
    stencil = torch.tensor(np.array(list(itertools.product(range(4), repeat=rank))) @ strides, device=device)
    steps = torch.tensor(strides.copy(), device=device)

    def execute(theta: Tensor) -> Tensor:
        place = ((theta - low) / (high - low)).nan_to_num().clamp(0, 1) * (size - 1)
        first = (place.detach().floor() - 1).clamp(0, size - 4)
        a, b, c, d = (place - first - point for point in range(4))
        weights, *others = torch.stack([-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6], dim=2).unbind(1)
        for other in others:
            weights = (weights[:, :, None] * other[:, None]).flatten(1)
        index = (first.long() * steps).sum(dim=1, keepdim=True) + stencil
        return embedding_bag(index, rows, mode="sum", per_sample_weights=weights.contiguous())

    return execute


def table_error(table: dict[str, Array], theta: Floats, true: Floats) -> float:
    """The RMS error, relative to how much the executor's responses vary among these coordinates."""
    tabled = table["mean"] + run(table_executor(table, dtype=torch.float64), theta) @ table["axes"].T
    spread = float(np.linalg.norm(true - true.mean(axis=0)))
    return float(np.linalg.norm(tabled - true)) / spread if spread else 0.0


@dataclass(frozen=True)
class _Request:
    instrument: Bundle
    """The executor and the fitting words."""
    theta: Floats
    tolerance: float
    seed: int
    own: OwnStep | None


@one_thread()
def _tabulate(request: _Request, scheduler: Scheduler) -> Bundle:
    theta, instrument = request.theta, request.instrument
    rank, script = theta.shape[1], script_of(instrument, instrument.facts["fit_words"])
    most = max(size for size in range(1, _SIZES[-1] + 1) if size**rank <= _MOST_POINTS)
    if most < _LEAST_SIZE and request.own is None:
        return Bundle(facts={"used": False, "error": None, "size": None})
    device, dtype = ("cpu", torch.float64) if request.own else (scheduler.device, torch.float32)
    fast = executor_of(instrument, script, request.own, device, dtype)

    rng = stream(request.seed, "table")
    probes, samples = (
        np.vstack([standard_nodes(rank), rng.normal(theta[rng.integers(len(theta), size=_SAMPLES)], jitter)])
        for jitter in (_JITTER, 2 * _JITTER)
    )
    true = run(executor_of(instrument, script, request.own), probes)
    table = _axes(run(fast, samples, device, dtype), request.tolerance / 10)
    low, high = np.minimum(theta.min(axis=0), -1) - _MARGIN, np.maximum(theta.max(axis=0), 1) + _MARGIN
    table |= {"low": low, "high": high, "probes": probes}
    mean, axes = (tensor(table[name], device, dtype) for name in ("mean", "axes"))

    tried = []
    for size in sorted({min(size, most) for size in _SIZES}):
        grid = np.array(list(itertools.product(*np.linspace(low, high, size).T)))
        values = run(lambda block: (fast(block) - mean) @ axes, grid, device, dtype).reshape(*[size] * rank, -1)
        tried.append((table_error(table | {"values": values}, probes, true), size, values))
        if tried[-1][0] <= request.tolerance:
            break
    error, size, values = min(tried, key=lambda attempt: attempt[:2])
    # A user's executor has no gradients, so even a rough table is the only way to train through it.
    used = error <= request.tolerance or request.own is not None
    return Bundle(table | {"values": values}, facts={"used": used, "error": error, "size": size})


def _axes(responses: Floats, tolerance: float) -> dict[str, Array]:
    """The fewest principal axes that miss at most this share of the responses' variation."""
    chart = Chart.of(responses, _MOST_AXES)
    total = np.square(responses - chart.mean).sum()
    missed = total - np.square(chart(responses)).sum(axis=0).cumsum()
    axes = chart.axes[:, : 1 + np.count_nonzero(missed > tolerance**2 * total)]
    return {"mean": chart.mean, "axes": np.ascontiguousarray(axes) if axes.size else np.eye(len(chart.mean), 1)}


_TABULATE = Task[_Request](
    "executor-table-2",
    _tabulate,
    key=lambda r: [bundle_digest(r.instrument), array_digest(r.theta), r.tolerance, r.seed],
    on_device=True,
)


def tabulate(
    instrument: Bundle, theta: Floats, tolerance: float, seed: int, own: OwnStep | None, scheduler: Scheduler
) -> Bundle:
    """The smallest table that is within `tolerance` near the training coordinates `theta`, or else the best tried."""
    request = _Request(instrument, theta, tolerance, seed, own)
    # A function has no content to key a cache by.
    return _tabulate(request, scheduler) if own else scheduler.one(_TABULATE, request, "Tabulating the executor")
