"""The checks of `state_available` on the level of each variable: can it be read from held-out rows?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import NOT_FINITE, ChecksAndMetrics, Metrics, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import ratio_interval
from latentcert.inputs.state import UNSEEN, State
from latentcert.trajectories.challenger import LARGEST_MISREADING
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import Space

_CONSTANT, _MOST_JITTER = 1e-12, 0.75


@dataclass(frozen=True)
class Readings:
    """Encoded states (rows, variables) of some held-out rows: the true ones, and what two probes read."""

    truth: Floats
    read: Floats
    permuted: Floats
    """By the probe that was fitted on shuffled states."""
    units: Array

    def table(self, state: State, rows: Array) -> pl.DataFrame:
        """These readings of the part's `rows`, as a table of evidence."""
        named = {"state": self.truth, "read": self.read, "permuted_read": self.permuted}
        columns = {key: each for name, states in named.items() for key, each in state.as_columns(name, states).items()}
        return pl.DataFrame({"row": rows, "unit": self.units} | columns)


def probe_checks(
    space: Space,
    rows: Readings,
    excusable: Array,
    unfinished: Array,
    gates: StateGates,
    who: str,
    stratum: Mapping[str, str] | None = None,
    jitter: Floats | None = None,
) -> ChecksAndMetrics:
    """`probe`: each variable is read with an accuracy, or an R² of bounded losses, that reaches the gate.

    It must also beat the probe of shuffled states and, for a label, the commonest one. An `excusable` variable that is
    read badly is left out. `who` names what read the state, and one that is `unfinished` cannot refute.
    `jitter` is the variance of each variable's noise in the logged truth, which the R² leaves out.
    """
    truth, read, permuted = (space.embed(each) for each in (rows.truth, rows.read, rows.permuted))
    where = "".join(f' on the "{value}" rows of {column}' for column, value in (stratum or {}).items())
    checks: list[Check] = []
    metrics: Metrics = {}
    for place, quantity in enumerate(space.quantities):
        own, is_label, called = space.owner == place, quantity.kind == "label", space.called(place)
        scope, codes = {**(stratum or {}), **space.scope(place)}, rows.truth[:, quantity.variables[0]]
        known = codes != UNSEEN if is_label else np.ones(len(codes), bool)
        if is_label:
            metrics["probe.left_out.unseen"] = max(metrics.get("probe.left_out.unseen") or 0, int((~known).sum()))
        if (~known).mean() > gates.unseen_labels:
            lacks = (
                f"{(~known).mean():.0%} of the test rows have a label of {called} that no training row has. "
                "Give the state as several variables, each with a few labels that recur."
            )
            checks += [] if excusable[place] and len(space) > 1 else [untestable("probe", lacks, scope, "ours")]
            continue
        ours, theirs, constant, whole = (
            unit_sums(losses[known], rows.units[known])
            for losses in reading_losses(truth[:, own], (read[:, own], permuted[:, own]), is_label)
        )
        if whole.sum() <= _CONSTANT * known.sum():
            continue
        variance = 0.0 if jitter is None else min(jitter[place], _MOST_JITTER * whole.sum() / known.sum())
        noise = unit_sums(np.full(known.sum(), variance), rows.units[known])
        missed, least, most = map(float, ratio_interval(ours - noise, whole - noise, tail=gates.tail))
        missed, most = max(missed, 0.0), max(most, 0.0)
        control = 1 - float(theirs.sum() / whole.sum())
        if len(space) > 1:
            metrics[f"probe.{quantity.name}"] = 1 - missed
        if excusable[place] and len(space) > 1 and most > 1 - gates.probe:
            continue
        if 1 - missed <= (metrics.get("probe.accuracy") or np.inf):
            metrics |= {"probe.accuracy": 1 - missed, "probe.control": control}
        score = "accuracy" if is_label else "R²"
        gate = partial(
            check,
            origin="ours" if stratum else "paper",
            scope=scope,
            form="percent" if is_label else "number",
            units=len(ours),
            lacks=still_learning(called) if unfinished[place] else NOT_FINITE,
        )
        interval = 1 - most, 1.0 if unfinished[place] else 1 - max(least, 0)
        checks.append(
            gate(
                "probe",
                1 - missed,
                ">=",
                gates.probe,
                measure=f"probe {score}",
                fails=f"{who} cannot read {called}{where}",
                interval=interval,
            )
        )
        # A label that hardly leaves its commonest value leaves a probe nothing to beat.
        if np.count_nonzero(constant) < min(gates.min_units, len(ours)):
            continue
        fails = f"{who} reads {called}{where} no better than a probe of shuffled states"
        # With a clean code of few labels, a probe of shuffled states may read them all by luck.
        chance = 1 - float(constant.sum() / whole.sum()) if theirs.sum() < constant.sum() / 2 else control
        measure = f"{score} against shuffled states"
        with_noise = 1 - float(ours.sum() / whole.sum())
        checks.append(gate("probe_over_permuted", with_noise, ">", chance, measure=measure, fails=fails))
        if is_label and not stratum:
            missed, least, most = map(float, ratio_interval(ours, constant, tail=gates.tail))
            fails = f"{who} reads {called} little better than always answering its commonest label"
            interval = 1 - most, 1.0 if unfinished[place] else 1 - max(least, 0)
            checks.append(
                gate(
                    "probe_gain",
                    1 - missed,
                    ">=",
                    gates.probe_gain,
                    origin="ours",
                    measure="gain over the commonest label",
                    fails=fails,
                    interval=interval,
                )
            )
    none = "No variable both varies on the test rows and has a change that can be foreseen. Hold out more states."
    return checks or [untestable("probe", none, stratum, "ours" if stratum else "paper")], metrics


def still_learning(called: str) -> str:
    """Why a check on the reading of this variable is undecided, where the reader is unfinished."""
    return (
        f"The reading of {called} is not shown to be good enough, but the reader still improves with more data. "
        "Train it on more episodes, or give a readout."
    )


def reading_losses(truth: Floats, readings: Sequence[Floats], is_label: bool) -> list[Floats]:
    """Each row's loss under each reading and under the best constant, and the loss that counts as a score of 0."""
    if is_label:
        labels, counts = np.unique(truth, axis=0, return_counts=True)
        return [
            *(np.any(each != truth, axis=1) * 1.0 for each in (*readings, labels[counts.argmax()])),
            np.ones(len(truth)),
        ]
    losses = [
        np.minimum(np.square(each - truth).sum(axis=1), LARGEST_MISREADING) for each in (*readings, truth.mean(axis=0))
    ]
    return [*losses, losses[-1]]
