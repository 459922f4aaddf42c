"""The frozen executor's responses to the fitting words, as a Chebyshev series in θ.

Compilers are trained through it, at a small share of the cost of rollouts. No score comes from it.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebpts1, chebvander
from torch import Tensor

from latentcert.execution.neural.beliefs import standard_nodes
from latentcert.execution.neural.executors import Executor, executor_of, run
from latentcert.execution.neural.layers import one_thread, tensor, tensors
from latentcert.execution.parts import script_of
from latentcert.execution.settings import MOST_TABLE_POINTS
from latentcert.execution.subject import OwnStep
from latentcert.numerics.charts import Chart
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.work.digests import array_digest, bundle_digest
from latentcert.work.tasks import Task, Work

_SIZES, _LEAST_SIZE = (9, 13, 19), 5
_MARGIN, _JITTER, _SAMPLES = 0.75, 0.25, 256
_MOST_AXES = 128


def table_executor(table: dict[str, Array], device: str = "cpu", dtype: torch.dtype = torch.float32) -> Executor:
    """θ (n, rank) → the response's coordinates on the table's axes. θ is clipped to the table's box."""
    parts = tensors({name: table[name] for name in ("middle", "radius", "series")}, device, dtype)
    size, series = len(parts["series"]), parts["series"].flatten(0, -2)
    degrees = torch.arange(size, device=device, dtype=dtype)
    edge = 1 - 1e-6  # The arccosine's slope is infinite at ±1.

    def execute(theta: Tensor) -> Tensor:
        angles = torch.acos(((theta - parts["middle"]) / parts["radius"]).clamp(-edge, edge))
        first, *others = torch.cos(angles[..., None] * degrees).unbind(1)
        terms = others.pop() if others else first.new_ones(len(theta), 1)
        for other in reversed(others):
            terms = (other[:, :, None] * terms[:, None]).flatten(1)
        # Summing over the first axis last keeps the largest array a `size`-th as large.
        return (first[:, :, None] * (terms @ series.view(size, terms.shape[1], -1)).transpose(0, 1)).sum(dim=1)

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
def _tabulate(request: _Request, work: Work) -> Bundle:
    theta, instrument = request.theta, request.instrument
    rank, script = theta.shape[1], script_of(instrument, instrument.facts["fit_words"])
    most = max(size for size in range(1, _SIZES[-1] + 1) if size**rank <= MOST_TABLE_POINTS)
    if most < _LEAST_SIZE and request.own is None:
        return Bundle(facts={"used": False, "error": None, "size": None})
    device, dtype = ("cpu", torch.float64) if request.own else (work.device, torch.float32)
    fast = executor_of(instrument, script, request.own, device, dtype)

    rng = stream(request.seed, "table")
    probes, samples = (
        np.vstack([standard_nodes(rank), rng.normal(theta[rng.integers(len(theta), size=_SAMPLES)], jitter)])
        for jitter in (_JITTER, 2 * _JITTER)
    )
    true = run(executor_of(instrument, script, request.own), probes)
    table = _axes(run(fast, samples, device, dtype), request.tolerance / 10)
    low, high = np.minimum(theta.min(axis=0), -1) - _MARGIN, np.maximum(theta.max(axis=0), 1) + _MARGIN
    table |= {"middle": (high + low) / 2, "radius": (high - low) / 2, "probes": probes}
    mean, axes = (tensor(table[name], device, dtype) for name in ("mean", "axes"))

    tried = []
    for size in sorted({min(size, most) for size in _SIZES}):
        points = chebpts1(size)
        grid = table["middle"] + table["radius"] * np.array(list(itertools.product(points, repeat=rank)))
        series = run(lambda block: (fast(block) - mean) @ axes, grid, device, dtype).reshape(*[size] * rank, -1)
        for axis in range(rank):
            series = np.moveaxis(np.tensordot(np.linalg.inv(chebvander(points, size - 1)), series, (1, axis)), 0, axis)
        tried.append((table_error(table | {"series": series}, probes, true), size, np.ascontiguousarray(series)))
        if tried[-1][0] <= request.tolerance:
            break
    error, size, series = min(tried, key=lambda attempt: attempt[:2])
    # A user's executor has no gradients, so even a rough table is the only way to train through it.
    used = error <= request.tolerance or request.own is not None
    return Bundle(table | {"series": series}, facts={"used": used, "error": error, "size": size})


def _axes(responses: Floats, tolerance: float) -> dict[str, Array]:
    """The fewest principal axes that miss at most this share of the responses' variation."""
    chart = Chart.of(responses, _MOST_AXES)
    total = np.square(responses - chart.mean).sum()
    missed = total - np.square(chart(responses)).sum(axis=0).cumsum()
    axes = chart.axes[:, : 1 + np.count_nonzero(missed > tolerance**2 * total)]
    return {"mean": chart.mean, "axes": np.ascontiguousarray(axes) if axes.size else np.eye(len(chart.mean), 1)}


_TABULATE = Task[_Request](
    "executor-table-1",
    _tabulate,
    key=lambda r: [bundle_digest(r.instrument), array_digest(r.theta), r.tolerance, r.seed],
    on_device=True,
)


def tabulate(instrument: Bundle, theta: Floats, tolerance: float, seed: int, own: OwnStep | None, work: Work) -> Bundle:
    """The smallest table that is within `tolerance` near the training coordinates `theta`, or else the best tried."""
    request = _Request(instrument, theta, tolerance, seed, own)
    # A function has no content to key a cache by.
    return _tabulate(request, work) if own else work.one(_TABULATE, request, "Tabulating the executor")
