"""Choosing the executor on the development words, and what to advise when none is good enough."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from latentcert.checks.arrays import Array, Bundle, Json, prefixed
from latentcert.execution import state_space
from latentcert.execution.checks import oracle_nmse
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.evaluation import FrozenExecutor, oracle_rows
from latentcert.execution.parts import merge_bundles, script_of
from latentcert.execution.readout_chart import stored_chart
from latentcert.execution.training import checkpoints, executor_training
from latentcert.workers.scheduler import Scheduler

_CLEARLY = 0.8
"""A richer executor replaces a simpler one only with an error under this share of its, as `dev` has few words."""
_GOOD_ENOUGH = 0.005
"""At this oracle NMSE no verdict can gain from a better executor, so no network is trained."""
_FAIR_TRIAL = 1_500
"""The network's error says little of where it will end until it has had so many updates."""


@dataclass(frozen=True)
class _Tried:
    """A fitted executor, with each development entity's errors on the development words."""

    fitted: Bundle
    rows: pl.DataFrame

    @property
    def nmse(self) -> float:
        """Its oracle NMSE, or infinity where that has no value."""
        nmse = oracle_nmse(self.rows)
        return math.inf if nmse is None or math.isnan(nmse) else nmse


def fit_executor(
    frame: Bundle, train: Bundle, dev: Bundle, cell: ExecutionCell, scheduler: Scheduler
) -> tuple[Bundle, pl.DataFrame]:
    """Add the executor that is best on `dev` to the fitted `frame`, and return it with its errors there."""
    protocol, chart = cell.protocol, stored_chart(frame)
    script = script_of(dev, protocol.dev_words)

    def tried(kind: str, arrays: dict[str, Array], updates: int = 0) -> _Tried:
        """Score an executor of this kind, with these arrays, on the development words."""
        fitted = merge_bundles(
            frame, Bundle(prefixed("executor", arrays), facts={"executor": kind, "updates": updates})
        )
        return _Tried(fitted, oracle_rows(FrozenExecutor(fitted, script, cell.live_model), chart, dev, script.words))

    def networks() -> Iterator[_Tried]:
        """Train the network, for as long as its checkpoints are asked for."""
        for updates, weights in checkpoints(executor_training(train, frame, protocol, cell.seed), scheduler):
            yield tried(protocol.network, weights, updates)

    simple, trained = None, []
    if cell.live_model:
        chosen = tried("own", {})
    elif protocol.executor != "auto":
        trained = list(networks())
        chosen = min(trained, key=lambda each: each.nmse)
    else:
        readout = frame.under("readout")
        observed = [(train.arrays[f"observed/{word}"] - readout["mean"]) * readout["gain"] for word in chart.words]
        fits = state_space.candidates(script_of(train, chart.words), observed, chart.coordinates(train))
        simple = chosen = _simplest(tried("state_space", arrays) for arrays in fits)
        for each in networks() if simple.nmse > _GOOD_ENOUGH else ():
            trained.append(each)
            if is_hopeless(_curve(trained), simple.nmse, protocol.executor_updates):
                break
        if trained:
            chosen = _simplest([simple, min(trained, key=lambda each: each.nmse)])
    curve = [[updates, None if math.isinf(nmse) else nmse] for updates, nmse in _curve(trained)]
    chosen.fitted.facts.update(checkpoints=curve, state_space=None if simple is None else oracle_nmse(simple.rows))
    return chosen.fitted, chosen.rows


def _curve(trained: Sequence[_Tried]) -> list[tuple[int, float]]:
    """Each checkpoint's updates and its oracle NMSE on `dev`."""
    return [(each.fitted.facts["updates"], each.nmse) for each in trained]


def _simplest(growing: Iterable[_Tried]) -> _Tried:
    """The first of these executors that none is clearly better than."""
    listed = list(growing)
    least = min(each.nmse for each in listed)
    return next(each for each in listed if _CLEARLY * each.nmse <= least)


def is_hopeless(curve: Sequence[tuple[int, float]], rival: float, budget: int) -> bool:
    """Whether to stop training the network, given each checkpoint's updates and error on `dev` so far.

    It stops once four times the updates of its best checkpoint have not beaten that; or if it could not catch the
    `rival` error within the budget, even were its own to halve with each doubling of the updates.
    """
    updates, (best_at, least) = curve[-1][0], min(curve, key=lambda point: point[1])
    return updates >= _FAIR_TRIAL and (updates >= 4 * best_at or least * updates / budget > rival)


def oracle_advice(facts: Mapping[str, Json], fit_nmse: float | None, cell: ExecutionCell) -> str:
    """What to try if the executor fails on `dev`, from the fitted facts and its oracle NMSE on the fitting words.

    It advises more updates only if the network fails on its own words, and was still gaining at the end of its budget.
    """
    protocol = cell.protocol
    others = "" if protocol.executor == "auto" or cell.live_model else ', or set protocol.executor = "auto"'
    if (fit_nmse or 0.0) < cell.gates.oracle_nmse:
        return (
            f"It does predict the words that it was fitted on (NMSE {fit_nmse or 0.0:.3g}), so it has learnt those and "
            f"not their actions. Fit on more varied words{others}."
        )
    fails = f"It even fails on the words that it was fitted on (NMSE {fit_nmse:.3g})."
    if cell.live_model:
        return f"{fails} Check how it uses theta, and that it returns the next observation."
    remedies, curve = [], [(error, updates) for updates, error in facts["checkpoints"] if error is not None]
    if protocol.network == "step":
        remedies.append(
            f"If the observations hide part of the state, set protocol.history, to {protocol.history + 2} say"
        )
    else:
        remedies.append('Leave protocol.chart_rank at "auto"')
    remedies[-1] += f"{others}."
    if len(curve) > 1 and min(curve)[1] == protocol.executor_updates:
        remedies.append("The network was still gaining when it stopped, so raising protocol.executor_updates may help.")
    return " ".join([fails, *remedies])
