"""Trials for `calibrate`, on a run's own `train` and `dev` entities, split afresh."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stable_hash, stream
from latentcert.checks.spectrum import Matrix, Spectrum, Standardiser
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.method import (
    Method,
    Null,
    Power,
    TrialResult,
    Trials,
    claims_of,
    judge_in_memory,
    matching_noise,
    trial_result,
)
from latentcert.substitution.fitting import fold_fits
from latentcert.substitution.held import Pool
from latentcert.substitution.response_chart import stored_chart
from latentcert.substitution.scoring import STAGES
from latentcert.substitution.settings import OpenedSubstitution

_NOISES = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)


def _judged(pool: Pool, method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> OpenedSubstitution:
    order, folds = pool.shuffled(stream(opened.cell.seed, "calibration-split", trial)), opened.cell.protocol.folds
    if folds:
        parts = pool.dealt(order, folds)
    else:
        trainable = pool.groups[np.isfinite(pool.responses).all(axis=(1, 2))]
        fitting = order[np.isin(order, trainable)][: len(order) * 3 // 5]
        rest = order[~np.isin(order, fitting)]
        if len(rest) < 4:
            raise InputError("train and dev have too few groups to be split afresh. Calibration needs ten or more.")
        parts = pool.parts(fitting, rest[::2], rest[1::2])
    cell = replace(opened.cell, seed=stable_hash(opened.cell.seed, trial) % 2**32)
    # A trial asks for the headline alone, which version 2 decides as version 1 does.
    return judge_in_memory(replace(method, stages=STAGES), cell, parts, opened.scheduler)


def _judge(pool: Pool, method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> TrialResult:
    judged = _judged(pool, method, opened, trial)
    groups = judged.parts["test_responses"].tables["entities"]["group"].n_unique()
    return trial_result([claims_of(method, judged.earlier)["substitution"]], groups, opened.cell.gates.min_units)


def _strata(opened: OpenedSubstitution, column: str) -> Array:
    """Each open entity's category or group, numbered. Those that are alone in theirs are put together."""
    names = Pool.of(opened).entities[column]
    return np.where(names.is_duplicated(), names.rank("dense").fill_null(0), 0)


def _has_strata(column: str, opened: OpenedSubstitution) -> bool:
    return len(np.unique(_strata(opened, column))) > 1


def _exchanged(strata: Array, rng: np.random.Generator) -> Array:
    """For each entity, another of its stratum. A plain permutation of small strata would leave many in place."""
    donors = np.arange(len(strata))
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        donors[members] = np.roll(members, 1)
    return donors


def _null_trial(within: str | None, method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> TrialResult:
    pool, rng = Pool.of(opened), stream(opened.cell.seed, "calibration-null", trial)
    modality = list(pool.evidence)[trial % len(pool.evidence)]
    donors = _exchanged(_strata(opened, within), rng) if within else rng.permutation(pool.entities.height)
    return _judge(
        replace(pool, evidence=pool.evidence | {modality: pool.evidence[modality][donors]}), method, opened, trial
    )


def _planted(opened: OpenedSubstitution, trial: int, noise: float) -> Pool:
    pool, rng = Pool.of(opened), stream(opened.cell.seed, "calibration-power", trial)
    fitted = fold_fits(opened.fitted)[0]
    chart, spread = stored_chart(fitted), fitted.arrays["coordinates"].std(axis=0)
    white = rng.standard_normal((pool.entities.height, len(spread)))

    def noisy(signal: Floats) -> Floats:
        return signal + noise * np.sqrt(signal.var(axis=0).mean()) * rng.standard_normal(signal.shape)

    def seen(own: Floats) -> Floats:
        rows = own.reshape(len(own), -1)
        spectrum = Spectrum.of(Matrix.of(Standardiser.of(rows)(rows)))
        rank = min(spectrum.rank, len(spread))
        return noisy(white[:, :rank] * np.sqrt(spectrum.values[:rank] / len(own)) @ spectrum.axes[:, :rank].T).reshape(
            own.shape
        )

    evidence = {modality: seen(own) for modality, own in pool.evidence.items()}
    return replace(pool, evidence=evidence, responses=noisy(chart.decode(white * spread, len(pool.bridge))))


def _power_trial(method: Method[Any, Any], opened: OpenedSubstitution, trial: int, noise: float) -> TrialResult:
    return _judge(_planted(opened, trial, noise), method, opened, trial)


def _dev_nmmse(opened: OpenedSubstitution) -> float | None:
    values = [made.value for made in opened.earlier[DEVELOPMENT].checks["development"] if made.value is not None]
    return fmean(values) if values else None


def _noises(method: Method[Any, Any], opened: OpenedSubstitution) -> tuple[tuple[float, ...], float | None]:
    def error(noise: float) -> float | None:
        return _dev_nmmse(_judged(_planted(opened, 0, noise), method, opened, 0))

    return _NOISES, matching_noise(error, _dev_nmmse(opened), _NOISES[-1])


def _null_within(column: str) -> Null:
    return Null(
        f"within_{column}",
        f"One modality's evidence is exchanged among the entities of each {column}, so it tells the {column} and no "
        f"more. A pass is substitution SUPPORTED. That is no error of the test: it shows that knowing the {column} is "
        f"enough for the headline, which then says nothing of the entities within one.",
        partial(_null_trial, column),
        partial(_has_strata, column),
    )


TRIALS = Trials(
    nulls=(
        Null(
            "permuted",
            "One modality's evidence is permuted among the entities. A pass is substitution SUPPORTED.",
            partial(_null_trial, None),
        ),
        _null_within("category"),
        _null_within("group"),
    ),
    power=Power(
        "The same entities get random coordinates in the run's own chart, seen by each modality along its own "
        "leading axes, plus noise as a share of the signal's RMS. A pass is substitution SUPPORTED. "
        "At the run's own noise, the mean dev NMMSE is the run's.",
        _power_trial,
        _noises,
    ),
)
