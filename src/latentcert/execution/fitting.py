"""Fitting the chart, then the executor, and only if that instrument works, the compilers."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from latentcert.checks.arrays import Bundle, Json, prefixed
from latentcert.checks.check import all_pass
from latentcert.execution.design import design_checks
from latentcert.execution.neural.compiler_training import KINDS, compiler_trainings, train_compilers
from latentcert.execution.neural.executor_training import checkpoints, executor_training, units
from latentcert.execution.neural.frozen import FrozenExecutor
from latentcert.execution.neural.networks import one_thread
from latentcert.execution.neural.table import tabulate
from latentcert.execution.oracle import fit_probes, oracle_checks, oracle_nmse, oracle_rows
from latentcert.execution.parts import evidence_of, evidence_units, patched, script_of
from latentcert.execution.readout_chart import ReadoutChart, response_chart
from latentcert.execution.settings import ExecutionCell
from latentcert.method import Parts
from latentcert.workers.devices import find_device
from latentcert.workers.scheduler import Scheduler

_EXECUTOR = ("readout/", "state/", "action/", "executor/")
_INSTRUMENT_FACTS = ("fit_words", "executor", "primitives", "readout", "rank", "history")
_log = logging.getLogger("latentcert")


def joined(*bundles: Bundle) -> Bundle:
    return Bundle(
        {name: array for bundle in bundles for name, array in bundle.arrays.items()},
        facts={name: fact for bundle in bundles for name, fact in bundle.facts.items()},
    )


@one_thread()
def fit(cell: ExecutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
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
    frame = Bundle(chart.arrays(), facts=facts)
    frame.arrays.update(units(train, frame))

    trained = (
        [(0, {})] if cell.live_model else checkpoints(executor_training(train, frame, protocol, cell.seed), scheduler)
    )
    script, tried = script_of(dev, protocol.dev_words), []
    for updates, weights in trained:
        fitted = joined(frame, Bundle(prefixed("executor", weights), facts={"updates": updates}))
        tried.append(
            (fitted, oracle_rows(FrozenExecutor(fitted, script, cell.live_model), chart, dev, protocol.dev_words))
        )
    errors = [oracle_nmse(rows) for _, rows in tried]
    fitted, rows = tried[int(np.argmin([math.inf if error is None else error for error in errors]))]
    fitted.facts["checkpoints"] = [[each.facts["updates"], e] for (each, _), e in zip(tried, errors, strict=True)]

    development = design_checks(protocol, train, dev) + oracle_checks(rows, cell.gates, "dev")
    if not protocol.compiler_updates or not (cell.unseal == "always" or all_pass(development)):
        return fitted
    fitted = fit_compilers((*KINDS, "direct"), with_table(fitted, train, cell, scheduler), train, dev, cell, scheduler)
    return joined(fitted, Bundle(fit_probes(fitted, train, dev)))


def with_table(fitted: Bundle, train: Bundle, cell: ExecutionCell, scheduler: Scheduler) -> Bundle:
    theta = response_chart(fitted).coordinates(train)
    table = tabulate(instrument(fitted, train), theta, cell.protocol.table_error, cell.seed, cell.live_model, scheduler)
    if not table.facts["used"]:
        _log.warning(
            "No table of the executor is accurate enough, so compilers train through rollouts, which can take hours. "
            "To avoid that, raise protocol.table_error or keep protocol.chart_rank at 4 or less. "
            "Scores come from the real executor either way."
        )
    return joined(fitted, Bundle(prefixed("table", table.arrays), facts={"table": table.facts}))


def instrument(fitted: Bundle, train: Bundle) -> Bundle:
    """What compilers train through, and no more, so that nothing else can cause a miss in the cache."""
    kept = ("table/",) if fitted.facts.get("table", {}).get("used") else _EXECUTOR
    arrays = {name: array for name, array in fitted.arrays.items() if name.startswith(kept)}
    for word in fitted.facts["fit_words"]:
        arrays |= {name: train.arrays[name] for name in (f"actions/{word}", f"scored/{word}")}
    return Bundle(arrays, facts={name: fitted.facts[name] for name in _INSTRUMENT_FACTS if name in fitted.facts})


def fit_compilers(
    kinds: Sequence[str], fitted: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler
) -> Bundle:
    """The fitted bundle, with compilers of these kinds trained on `train` and chosen on `dev`."""
    chart, fitted = response_chart(fitted), joined(fitted, Bundle(evidence_units(evidence_of(train))))
    splits = {
        split: (patched(evidence_of(part), fitted), chart.responses(part, chart.words))
        for split, part in (("train", train), ("dev", dev))
    }
    return joined(
        fitted,
        train_compilers(
            compiler_trainings(kinds, instrument(fitted, train), splits, cell.protocol, cell.seed), scheduler
        ),
    )
