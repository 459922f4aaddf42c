"""A fast table of the executor's responses, for GRU compilers to train through. No score comes from it."""

import itertools
import logging
from dataclasses import dataclass

import numpy as np
import torch

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.resampling import stream
from latentcert.checks.spectrum import Chart
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.networks import (
    build_executor,
    execute_in_blocks,
    one_thread,
    standard_nodes,
    table_executor,
    tensor,
)
from latentcert.execution.own_executor import OwnExecutor
from latentcert.execution.parts import merge_bundles, script_of
from latentcert.execution.readout_chart import stored_chart
from latentcert.stored.digests import array_digest, bundle_digest
from latentcert.workers.scheduler import Scheduler, Task

_SIZES, _LEAST_SIZE, _MOST_POINTS = (11, 21, 31), 9, 30_000
_MARGIN, _JITTER, _SAMPLES = 0.75, 0.25, 256
_MOST_AXES = 128
_EXECUTOR = ("readout/", "state/", "action/", "executor/")
_INSTRUMENT_FACTS = ("fit_words", "executor", "primitives", "readout", "rank", "history", "corners")
_log = logging.getLogger("latentcert")


def instrument(fitted: Bundle, train: Bundle, through_chart: bool = False) -> Bundle:
    """Cut a fitted bundle down to what compilers train through, so that nothing else can cause a cache miss.

    That is the table, if one is used; else the chart, if `through_chart`; else the executor.
    """
    kept: tuple[str, ...] = ("chart/",) if through_chart else _EXECUTOR
    if fitted.facts.get("table", {}).get("used"):
        kept = ("table/",)
    arrays = {name: array for name, array in fitted.arrays.items() if name.startswith(kept)}
    for word in fitted.facts["fit_words"]:
        arrays |= {name: train.arrays[name] for name in (f"actions/{word}", f"scored/{word}")}
    return Bundle(arrays, facts={name: fitted.facts[name] for name in _INSTRUMENT_FACTS if name in fitted.facts})


def with_table(fitted: Bundle, train: Bundle, cell: ExecutionCell, scheduler: Scheduler) -> Bundle:
    """Add a table of the executor to a fitted bundle, and warn if none is accurate enough to train through."""
    theta = stored_chart(fitted).coordinates(train)
    table = tabulate(instrument(fitted, train), theta, cell.protocol.table_error, cell.seed, cell.live_model, scheduler)
    if not table.facts["used"]:
        _log.warning(
            "No table of the executor is accurate enough, so compilers train through rollouts, which can take hours. "
            "To avoid that, raise protocol.table_error, keep protocol.chart_rank at 4 or less, or leave "
            'protocol.compiler at "auto". '
            "Scores come from the real executor either way."
        )
    return merge_bundles(fitted, Bundle(prefixed("table", table.arrays), facts={"table": table.facts}))


def tabulate(
    instrument: Bundle, theta: Floats, tolerance: float, seed: int, own: OwnExecutor | None, scheduler: Scheduler
) -> Bundle:
    """Tabulate the executor's responses on a grid of θ, so that compilers can train without rollouts.

    The table is the smallest that is within `tolerance` near the training coordinates `theta`, or else the best tried.
    No score comes from it.
    """
    request = _TableRequest(instrument, theta, tolerance, seed, own)
    # A function has no content to key a cache by.
    return _tabulate(request, scheduler) if own else scheduler.one(_TABULATE, request, "Tabulating the executor")


@dataclass(frozen=True)
class _TableRequest:
    """All that decides a table of the executor."""

    instrument: Bundle
    """The executor and the fitting words."""
    theta: Floats
    tolerance: float
    seed: int
    own: OwnExecutor | None


@one_thread()
def _tabulate(request: _TableRequest, scheduler: Scheduler) -> Bundle:
    """Try ever finer grids until a table is accurate enough, and return the best, with its error."""
    theta, instrument = request.theta, request.instrument
    rank, script = theta.shape[1], script_of(instrument, instrument.facts["fit_words"])
    most = max(size for size in range(1, _SIZES[-1] + 1) if size**rank <= _MOST_POINTS)
    if most < _LEAST_SIZE and request.own is None:
        return Bundle(facts={"used": False, "error": None, "size": None})
    device, dtype = ("cpu", torch.float64) if request.own else (scheduler.device, torch.float32)
    fast = build_executor(instrument, script, request.own, device, dtype)

    rng = stream(request.seed, "table")
    probes, samples = (
        np.vstack([standard_nodes(rank), rng.normal(theta[rng.integers(len(theta), size=_SAMPLES)], jitter)])
        for jitter in (_JITTER, 2 * _JITTER)
    )
    true = execute_in_blocks(build_executor(instrument, script, request.own), probes)
    table = _response_axes(execute_in_blocks(fast, samples, device, dtype), request.tolerance / 10)
    low, high = np.minimum(theta.min(axis=0), -1) - _MARGIN, np.maximum(theta.max(axis=0), 1) + _MARGIN
    table |= {"low": low, "high": high, "probes": probes}
    mean, axes = (tensor(table[name], device, dtype) for name in ("mean", "axes"))

    tried = []
    for size in sorted({min(size, most) for size in _SIZES}):
        grid = np.array(list(itertools.product(*np.linspace(low, high, size).T)))
        values = execute_in_blocks(lambda block: (fast(block) - mean) @ axes, grid, device, dtype).reshape(
            *[size] * rank, -1
        )
        tried.append((table_error(table | {"values": values}, probes, true), size, values))
        if tried[-1][0] <= request.tolerance:
            break
    error, size, values = min(tried, key=lambda attempt: attempt[:2])
    # A user's executor has no gradients, so even a rough table is the only way to train through it.
    used = error <= request.tolerance or request.own is not None
    return Bundle(table | {"values": values}, facts={"used": used, "error": error, "size": size})


def table_error(table: dict[str, Array], theta: Floats, true: Floats) -> float:
    """A table's RMS error at these coordinates, relative to how much the executor's `true` responses vary there."""
    tabled = table["mean"] + execute_in_blocks(table_executor(table, dtype=torch.float64), theta) @ table["axes"].T
    spread = float(np.linalg.norm(true - true.mean(axis=0)))
    return float(np.linalg.norm(tabled - true)) / spread if spread else 0.0


def _response_axes(responses: Floats, tolerance: float) -> dict[str, Array]:
    """The mean, and the fewest principal axes that miss at most this share of the responses' variation."""
    chart = Chart.of(responses, _MOST_AXES)
    total = np.square(responses - chart.mean).sum()
    missed = total - np.square(chart(responses)).sum(axis=0).cumsum()
    axes = chart.axes[:, : 1 + np.count_nonzero(missed > tolerance**2 * total)]
    return {"mean": chart.mean, "axes": np.ascontiguousarray(axes) if axes.size else np.eye(len(chart.mean), 1)}


_TABULATE = Task[_TableRequest](
    "executor-table-2",
    _tabulate,
    key=lambda r: [bundle_digest(r.instrument), array_digest(r.theta), r.tolerance, r.seed],
    on_device=True,
)
