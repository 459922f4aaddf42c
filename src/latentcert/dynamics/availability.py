"""`state_available`: can a linear probe read each variable of the state?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, Interval, Metrics, check, untestable
from latentcert.claims.verdicts import Rule
from latentcert.dynamics.gates import StateGates
from latentcert.dynamics.state import State, Variable
from latentcert.numerics.inference import figure_interval
from latentcert.schema.base import Array, Floats
from latentcert.schema.claim import Check

STATE_AVAILABLE = Rule(
    "state_available",
    "Can a linear probe read the state?",
    "A linear probe reads the state from unseen rows.",
    "test",
)
NO_STATE = "There are no state labels. Add a state column, or state_* columns."
_CONSTANT = 1e-12


@dataclass(frozen=True)
class Readings:
    """What was read from some held rows, beside the truth."""

    truth: Floats
    read: Floats
    permuted: Floats
    """By the probe that was fitted on permuted states."""
    units: Array

    @classmethod
    def of(cls, state: State, rows: pl.DataFrame, units: Array) -> Self:
        """From a probe's table of evidence."""
        truth, read, permuted = (state.from_columns(name, rows) for name in ("state", "read", "permuted_read"))
        return cls(truth, read, permuted, units)


def score(variable: Variable, read: Floats, truth: Floats) -> float | None:
    """Accuracy over the rows whose label training has, or R². None where there is nothing to read."""
    known = variable.known(truth)
    if not known.any():
        return None
    if variable.labels is not None:
        return float(np.mean(read[known] == truth[known]))
    return float(1 - np.square(read - truth).mean() / truth.var()) if truth.var() > _CONSTANT else None


def score_interval(variable: Variable, read: Floats, truth: Floats, units: Array, seed: int) -> Interval:
    if variable.labels is not None:
        known = variable.known(truth)
        return figure_interval(np.divide, [(read == truth) & known, known], units, seed)

    def r2(missed: Floats, squares: Floats, total: Floats, count: Floats) -> Floats:
        scatter = squares - total**2 / count
        return np.where(scatter > _CONSTANT * count, 1 - missed / scatter, np.nan)

    centred = truth - truth.mean() if len(truth) else truth
    return figure_interval(r2, [np.square(read - truth), np.square(centred), centred, np.ones(len(truth))], units, seed)


def on_rows(stratum: Mapping[str, str] | None) -> str:
    return "".join(f' on the "{value}" rows of {column}' for column, value in (stratum or {}).items())


def availability_checks(
    state: State, gated: Array, rows: Readings, gates: StateGates, seed: int, stratum: Mapping[str, str] | None = None
) -> ChecksAndMetrics:
    """`gated` marks the variables to check. The figures are those of the one that is read worst."""
    checks: list[Check] = []
    metrics: Metrics = {}
    figures = []
    for is_gated, (variable, truth, read, permuted) in zip(
        gated, state.each(rows.truth, rows.read, rows.permuted), strict=True
    ):
        ours, control = score(variable, read, truth), score(variable, permuted, truth)
        if len(state) > 1:
            metrics[f"probe.{variable.name}"] = ours
        if not is_gated:
            continue
        scope, called = {**(stratum or {}), **state.scope(variable)}, state.called(variable)
        unseen = ~variable.known(truth)
        metrics["probe.left_out.unseen"] = max(metrics.get("probe.left_out.unseen") or 0, int(unseen.sum()))
        if unseen.sum() > gates.unseen_labels * len(truth):
            lacks = (
                f"{unseen.mean():.0%} of the test rows have a label of {called} that no training row has. "
                "Give the state as several variables, each with a few labels that recur."
            )
            checks.append(untestable("probe", lacks, scope, "ours"))
            continue
        figures += [] if ours is None else [(ours, control)]
        lacks = f"{called[0].upper()}{called[1:]} does not vary on the test rows. Hold out more states."
        gate = partial(check, origin="ours" if stratum else "paper", scope=scope, lacks=lacks, form=variable.score_form)
        where = on_rows(stratum)
        interval = score_interval(variable, read, truth, rows.units, seed)
        chance = f"The probe reads {called}{where} no better than one fitted on shuffled states"
        checks += [
            gate(
                "probe",
                ours,
                ">=",
                gates.probe,
                measure=f"probe {variable.score_name}",
                fails=f"A linear probe cannot read {called}{where}",
                advice="" if variable.labels else "If it is an angle, give its cosine and sine instead.",
                interval=interval,
            ),
            gate(
                "probe_over_permuted",
                ours,
                ">",
                control,
                measure=f"{variable.score_name} against shuffled states",
                fails=chance,
            ),
        ]
        if variable.labels is not None and not stratum:
            gain, interval = _gain(read, truth, ~unseen, rows.units, seed)
            fails = f"The probe reads {called} little better than always answering its commonest label"
            checks.append(
                gate(
                    "probe_gain",
                    gain,
                    ">=",
                    gates.probe_gain,
                    origin="ours",
                    measure="gain over the commonest label",
                    fails=fails,
                    interval=interval,
                )
            )
    ours, control = min(figures, key=lambda pair: pair[0], default=(None, None))
    return checks, {"probe.accuracy": ours, "probe.control": control} | metrics


def _gain(read: Floats, truth: Floats, known: Array, units: Array, seed: int) -> tuple[float | None, Interval]:
    """(accuracy − majority) / (1 − majority)"""
    commonest = np.bincount(truth[known].astype(np.int64), minlength=1).argmax()
    wrong, others = known & (read != truth), known & (truth != commonest)
    if not others.any():
        return None, None
    return 1 - wrong.sum() / others.sum(), figure_interval(lambda a, b: 1 - a / b, [wrong, others], units, seed)
