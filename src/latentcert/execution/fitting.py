"""Fitting an execution study: the chart, the executor, a fast table of it, and then the compilers."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.check import all_pass
from latentcert.checks.resampling import stream
from latentcert.checks.ridge import fit_probe
from latentcert.checks.spectrum import Chart, Matrix, Spectrum
from latentcert.execution.checks import ExecutionCell, design_checks, oracle_checks, oracle_nmse
from latentcert.execution.evaluation import FrozenExecutor, oracle_rows, representations
from latentcert.execution.networks import (
    build_executor,
    execute_in_blocks,
    one_thread,
    standard_nodes,
    table_executor,
    tensor,
)
from latentcert.execution.parts import (
    as_patches,
    attribute_names,
    attribute_values,
    evidence_of,
    evidence_scaling,
    script_of,
)
from latentcert.execution.readout_chart import ReadoutChart, stored_chart
from latentcert.execution.settings import OwnStep
from latentcert.execution.training import (
    KINDS,
    checkpoints,
    compiler_trainings,
    executor_training,
    step_scaling,
    train_compilers,
)
from latentcert.method import Parts
from latentcert.stored.digests import array_digest, bundle_digest
from latentcert.workers.devices import find_device
from latentcert.workers.scheduler import Scheduler, Task

_SIZES, _LEAST_SIZE, _MOST_POINTS = (11, 21, 31), 9, 30_000
_MARGIN, _JITTER, _SAMPLES = 0.75, 0.25, 256
_MOST_AXES = 128
_EXECUTOR = ("readout/", "state/", "action/", "executor/")
_INSTRUMENT_FACTS = ("fit_words", "executor", "primitives", "readout", "rank", "history")
_log = logging.getLogger("latentcert")


@one_thread()
def fit(cell: ExecutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit the chart and the executor, and then the compilers and their probes if the development checks pass."""
    find_device(scheduler.device)
    protocol, train, dev = cell.protocol, parts["train"], parts["dev"]
    chart = ReadoutChart.of(train, protocol.fit_words, protocol.chart_rank)
    facts: dict[str, Json] = {
        "fit_words": protocol.fit_words,
        "executor": "own" if cell.live_model else protocol.executor,
        "primitives": protocol.primitives,
        "readout": max(script_of(train, protocol.fit_words).readouts),
        "rank": chart.rank,
        "compilers": {},
        **({"history": protocol.history} if protocol.history > 1 else {}),
    }
    frame = Bundle(chart.arrays, facts=facts)
    frame.arrays.update(step_scaling(train, frame))

    fitted, rows = _fit_executor(frame, train, dev, cell, scheduler)

    development = design_checks(protocol, train, dev) + oracle_checks(rows, cell.gates, "dev", cell.seed)
    if not protocol.compiler_updates or not (cell.unseal == "always" or all_pass(development)):
        return fitted
    fitted = fit_compilers((*KINDS, "direct"), with_table(fitted, train, cell, scheduler), train, dev, cell, scheduler)
    return merge_bundles(fitted, Bundle(_fit_probes(fitted, train, dev)))


def _fit_executor(
    frame: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler
) -> tuple[Bundle, pl.DataFrame]:
    """Add the executor's checkpoint that is best on `dev` to the fitted `frame`, and return it with its errors."""
    words, chart = cell.protocol.dev_words, stored_chart(frame)
    trained: Iterable[tuple[int, dict[str, Array]]] = [(0, {})]  # A user's executor has no weights of ours.
    if not cell.live_model:
        trained = checkpoints(executor_training(train, frame, cell.protocol, cell.seed), scheduler)
    tried = []
    for updates, weights in trained:
        fitted = merge_bundles(frame, Bundle(prefixed("executor", weights), facts={"updates": updates}))
        executor = FrozenExecutor(fitted, script_of(dev, words), cell.live_model)
        tried.append((fitted, oracle_rows(executor, chart, dev, words)))
    errors = [oracle_nmse(rows) for _, rows in tried]
    fitted, rows = tried[int(np.argmin([math.inf if error is None else error for error in errors]))]
    fitted.facts["checkpoints"] = [[each.facts["updates"], e] for (each, _), e in zip(tried, errors, strict=True)]
    return fitted, rows


def fit_compilers(
    kinds: Sequence[str], fitted: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler
) -> Bundle:
    """Add compilers of these kinds to a fitted bundle, trained on `train` and chosen on `dev`."""
    chart, fitted = stored_chart(fitted), merge_bundles(fitted, Bundle(evidence_scaling(evidence_of(train))))
    splits = {
        split: (as_patches(evidence_of(part), fitted), chart.responses(part, chart.words))
        for split, part in (("train", train), ("dev", dev))
    }
    trainings = compiler_trainings(kinds, instrument(fitted, train), splits, cell.protocol, cell.seed)
    return merge_bundles(fitted, train_compilers(trainings, scheduler))


def _fit_probes(fitted: Bundle, train: Bundle, dev: Bundle) -> dict[str, Array]:
    """Fit a linear probe of each true attribute from each representation, as arrays `probe/<number>/<number>/…`."""
    names = attribute_names(train.tables["entities"])
    if not names:
        return {}
    arrays: dict[str, Array] = {}
    truths = [attribute_values(part.tables["entities"], names) for part in (train, dev)]
    states = zip(representations(fitted, train).values(), representations(fitted, dev).values(), strict=True)
    for number, (seen, held) in enumerate(states):
        spectrum = Spectrum.of(Matrix.of(seen))
        for column in range(len(names)):
            probe, _ = fit_probe(spectrum, truths[0][:, [column]], Matrix.of(held), truths[1][:, [column]])
            stored = {"centre": probe.centre, "weights": probe.weights, "bias": probe.bias}
            arrays |= prefixed(f"probe/{number}/{column}", stored)
    return arrays


def instrument(fitted: Bundle, train: Bundle) -> Bundle:
    """Cut a fitted bundle down to what compilers train through, so that nothing else can cause a cache miss."""
    kept = ("table/",) if fitted.facts.get("table", {}).get("used") else _EXECUTOR
    arrays = {name: array for name, array in fitted.arrays.items() if name.startswith(kept)}
    for word in fitted.facts["fit_words"]:
        arrays |= {name: train.arrays[name] for name in (f"actions/{word}", f"scored/{word}")}
    return Bundle(arrays, facts={name: fitted.facts[name] for name in _INSTRUMENT_FACTS if name in fitted.facts})


def merge_bundles(*bundles: Bundle) -> Bundle:
    """One bundle with the arrays and the facts of all these. A later one wins where names are shared."""
    return Bundle(
        {name: array for bundle in bundles for name, array in bundle.arrays.items()},
        facts={name: fact for bundle in bundles for name, fact in bundle.facts.items()},
    )


def with_table(fitted: Bundle, train: Bundle, cell: ExecutionCell, scheduler: Scheduler) -> Bundle:
    """Add a table of the executor to a fitted bundle, and warn if none is accurate enough to train through."""
    theta = stored_chart(fitted).coordinates(train)
    table = tabulate(instrument(fitted, train), theta, cell.protocol.table_error, cell.seed, cell.live_model, scheduler)
    if not table.facts["used"]:
        _log.warning(
            "No table of the executor is accurate enough, so compilers train through rollouts, which can take hours. "
            "To avoid that, raise protocol.table_error or keep protocol.chart_rank at 4 or less. "
            "Scores come from the real executor either way."
        )
    return merge_bundles(fitted, Bundle(prefixed("table", table.arrays), facts={"table": table.facts}))


def tabulate(
    instrument: Bundle, theta: Floats, tolerance: float, seed: int, own: OwnStep | None, scheduler: Scheduler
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
    own: OwnStep | None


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
