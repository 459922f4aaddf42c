"""Trials for `calibrate`, on a run's own `train` and `dev` trees at its primary site, split afresh."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from latentcert.closure.endpoints import endpoints_for
from latentcert.closure.fitted import Fitted
from latentcert.closure.fitting import forests
from latentcert.closure.probes import sampled_walks
from latentcert.closure.settings import ClosureCell, OpenedClosure
from latentcert.closure.sites import SiteFit, fit_site
from latentcert.dynamics.forest import Forest, lengths, norms, take
from latentcert.dynamics.nulls import (
    PERMUTED_ACTIONS,
    REMEMBERED_ACTIONS,
    with_permuted_actions,
    with_remembered_actions,
)
from latentcert.dynamics.parts import bare_forest, forest_part
from latentcert.dynamics.planted import PlantedSystem
from latentcert.dynamics.pool import Pool
from latentcert.dynamics.state import state_columns
from latentcert.method.contract import Method, Null, Parts, Power, TrialResult, Trials
from latentcert.method.judging import claims_of, matching_noise, rehearse, trial_result
from latentcert.numerics.seeds import stable_hash, stream
from latentcert.schema.base import Floats

_NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9)
"""For a system whose steps are as long as its points are far apart. A slower one is given less."""
_MOST_NOISE = 4.0


@dataclass(frozen=True)
class _Steps:
    """A sample of single steps, with what a model made of them."""

    starts: Floats
    predicted: Floats
    ends: Floats
    error: float | None

    @classmethod
    def of(
        cls, cell: ClosureCell, fit: SiteFit, held: Forest, site: str, recorded: Floats | None = None
    ) -> Self | None:
        """By a live predictor's `recorded` answers, else by stored predictions, else by the fitted maps."""
        if not (sample := sampled_walks(fit, held, held.walks(1), 1)):
            return None
        array, endpoints, metric = held.at(site), endpoints_for(fit, held, None), fit.scales.metric(cell.protocol.error)
        starts, ends = ([take(array, moves.rows[:, end]) for moves in sample.values()] for end in (0, 1))
        predicted: list[Any] = (
            [endpoints.observed(h, *walks) for h, walks in zip(starts, sample.items(), strict=True)]
            if recorded is None
            else np.split(recorded, np.cumsum([len(h) for h in starts])[:-1])
        )
        errors = [
            error
            for (word, moves), guess, end in zip(sample.items(), predicted, ends, strict=True)
            if (error := metric.error(norms(guess - end), lengths(array, moves), word)) is not None
        ]
        return cls(np.vstack(starts), np.vstack(predicted), np.vstack(ends), fmean(errors) if errors else None)


def _site(opened: OpenedClosure) -> str:
    site: str = opened.fitted.facts["primary"]
    return site


def _pool(opened: OpenedClosure, trial: int) -> Pool:
    parts = forests(opened.cell, opened.parts)
    return Pool.of(parts["train"], parts["dev"], _site(opened), opened.cell.seed, trial)


def _parts(opened: OpenedClosure, pool: Pool) -> Parts:
    site = _site(opened)
    precision = {site: opened.parts["train"].facts["precision"][site]}
    return {name: forest_part(table, {site: values}, precision) for name, (table, values) in pool.parts().items()}


def _fresh_cell(opened: OpenedClosure, trial: int) -> ClosureCell:
    # What the study knows of its actions is not true of permuted or planted ones.
    unknown = {"commuting": None, "inverses": None, "matched_pairs": None, "target_noise": 0.0}
    return replace(
        opened.cell,
        seed=stable_hash(opened.cell.seed, trial) % 2**32,
        protocol=opened.cell.protocol.model_copy(update=unknown),
    )


def _judge(method: Method[Any, Any], opened: OpenedClosure, pool: Pool, trial: int, whole: bool) -> TrialResult:
    """By `one_step`. With `whole`, also by the other parts of the headline that such data can test."""
    cell, parts = _fresh_cell(opened, trial), _parts(opened, pool)
    rehearsed = rehearse(method, cell, parts, opened.scheduler)
    claims, test = claims_of(method, rehearsed.earlier), forests(cell, parts)["test"]
    asked = {
        "one_step": True,
        "state_available": whole and state_columns(pool.table),
        "composition": whole and test.paths(),
    }
    # Each action is tested apart, so the rarest decides whether the split is large enough.
    scored, steps = Fitted.from_bundle(rehearsed.fitted).sites[_site(opened)].scored, test.steps()
    units = [len(np.unique(test.units[steps[action].start])) if action in steps else 0 for action in scored]
    fewest = min(units, default=len(np.unique(test.units)))
    return trial_result([claims[name] for name in asked if asked[name]], fewest, cell.gates.min_units)


def _permuted_trial(method: Method[Any, Any], opened: OpenedClosure, trial: int) -> TrialResult:
    pool = with_permuted_actions(_pool(opened, trial), stream(opened.cell.seed, "calibration-null", trial))
    return _judge(method, opened, pool, trial, whole=False)


def _remembered_trial(method: Method[Any, Any], opened: OpenedClosure, trial: int) -> TrialResult:
    pool = with_remembered_actions(_pool(opened, trial), stream(opened.cell.seed, "calibration-remembered", trial))
    return _judge(method, opened, pool, trial, whole=True)


def _system(opened: OpenedClosure) -> tuple[PlantedSystem | None, float | None]:
    """The one that the run's model found, and that model's error on `dev`."""
    cell, fitted, site = opened.cell, Fitted.from_bundle(opened.fitted), _site(opened)
    parts, fit = forests(cell, opened.parts), fitted.sites[site]
    on_dev = _Steps.of(cell, fit, parts["dev"], site, fitted.dev_predictions.get("one_step"))
    if (steps := on_dev or _Steps.of(cell, fit, parts["train"], site)) is None:
        return None, None
    system = PlantedSystem.of(parts["train"], site, steps.starts, steps.predicted, steps.ends)
    return system, on_dev.error if on_dev else None


def _planted(system: PlantedSystem, opened: OpenedClosure, trial: int, noise: float) -> Pool:
    pool = _pool(opened, trial)
    return system.plant(pool, bare_forest(pool.table), noise, stream(opened.cell.seed, "calibration-power", trial))


def _power_trial(method: Method[Any, Any], opened: OpenedClosure, trial: int, noise: float) -> TrialResult:
    if (system := _system(opened)[0]) is None:
        return TrialResult.FAILED
    return _judge(method, opened, _planted(system, opened, trial, noise), trial, whole=True)


def _noises(method: Method[Any, Any], opened: OpenedClosure) -> tuple[list[float], float | None]:
    system, own = _system(opened)
    if system is None:
        return list(_NOISES), None
    cell, site = _fresh_cell(opened, 0), _site(opened)
    least_share = Fitted.from_bundle(opened.fitted).sites[site].scales.least_share

    def error(noise: float) -> float | None:
        parts = forests(cell, _parts(opened, _planted(system, opened, 0, noise)))
        fit = fit_site(cell, parts["train"], parts["dev"], site, None, least_share, idle=())
        steps = _Steps.of(cell, fit, parts["dev"], site)
        return steps.error if steps else None

    scale = system.step if cell.protocol.error == "relative" else 1.0
    return [float(f"{scale * noise:.2g}") for noise in _NOISES], matching_noise(error, own, _MOST_NOISE * scale)


_WHOLE = "A pass is SUPPORTED in every part of closure that such data can test."
TRIALS = Trials(
    nulls=(
        Null("permuted", f"{PERMUTED_ACTIONS} A pass is one_step SUPPORTED, which closure needs.", _permuted_trial),
        Null(
            "remembered_action",
            f"{REMEMBERED_ACTIONS} {_WHOLE} Without states, no check can tell such a code from dynamics.",
            _remembered_trial,
        ),
    ),
    power=Power(
        "The same trees carry an exact system with the spectrum and the step length that the run's model explains, "
        f"plus isotropic noise as a share of its RMS. Where the run has states, so has the system. {_WHOLE} "
        "At the run's own noise, the system's one-step error on dev is the run's.",
        _power_trial,
        _noises,
    ),
)
