"""The null and power trials that `calibrate` runs for substitution, on a run's open entities split afresh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, prefixed
from latentcert.checks.records import Check
from latentcert.checks.resampling import stable_hash, stream
from latentcert.checks.spectrum import Matrix, Spectrum, Standardiser
from latentcert.checks.verdicts import DEVELOPMENT, decide
from latentcert.errors import InputError
from latentcert.method import (
    OPEN_PARTS,
    Method,
    Null,
    Parts,
    Power,
    TrialResult,
    Trials,
    matching_noise,
    trial_result,
)
from latentcert.substitution.checks import CHECKS, RULES, group_numbers
from latentcert.substitution.fitting import ResponseChart, fold_fits, select_entities
from latentcert.substitution.heldout import HeldOut
from latentcert.substitution.screening import filled, with_nan
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell, as_list

_NOISES = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)


@dataclass(frozen=True)
class Pool:
    """All the open entities of a study together, from which fresh splits are drawn."""

    entities: pl.DataFrame
    evidence: dict[str, Floats]
    """Each modality's evidence on both panels."""
    responses: Floats
    """The responses to all queries."""
    repeated: Floats
    """Another repeat of those to the bridge; NaN where the run stored none."""
    bridge: Array
    """Which of all the queries are in the bridge."""
    facts: dict[str, Json]

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        """Gather the entities of a cell's `train` and `dev`. With folds, `dev` alone has them all."""
        protocol, facts = opened.cell.protocol, opened.parts["train"].facts
        parts = [opened.parts[name] for name in OPEN_PARTS[bool(protocol.folds) :]]
        bridge = np.array(protocol.in_bridge(facts["queries"]))
        apart = as_list(protocol.evidence_repeat) != as_list(protocol.response_repeat)

        def repeated(part: Bundle) -> Floats:
            """A part's other repeat. That of `train` is in its survey of the evidence, if anywhere."""
            survey = part.arrays.get(f"survey/{protocol.response}") if apart else None
            other = np.nan * part.arrays["responses"] if survey is None else survey
            return part.arrays.get("repeated", other[:, bridge])

        return cls(
            pl.concat(part.tables["entities"] for part in parts),
            {m: np.concatenate([part.arrays[f"evidence/{m}"] for part in parts]) for m in facts["modalities"]},
            np.concatenate([part.arrays["responses"] for part in parts]),
            np.concatenate([repeated(part) for part in parts]),
            bridge,
            facts,
        )

    def split(self, train: Array, dev: Array, test: Array) -> Parts:
        """Cut the pool into a study's four parts, given the numbers of each split's groups."""
        arrays = prefixed("evidence", self.evidence) | {"responses": self.responses, "repeated": self.repeated}
        whole, groups = Bundle(arrays, {"entities": self.entities}, self.facts), group_numbers(self.entities)
        sealed = replace(whole, arrays=arrays | {"responses": self.responses[:, self.bridge]})
        chosen = {"train": train, "dev": dev, "test_evidence": test, "test_responses": test}
        return {
            name: select_entities(whole if name in OPEN_PARTS else sealed, np.isin(groups, members))
            for name, members in chosen.items()
        }


def _refit(pool: Pool, cell: SubstitutionCell, trial: int) -> HeldOut:
    """Split the pool's groups afresh for one trial, and fit the study on that split."""
    groups = group_numbers(pool.entities)
    order = stream(cell.seed, "calibration-split", trial).permutation(groups.max() + 1)
    if cell.protocol.folds:
        entities = pool.entities.with_columns(fold=np.argsort(order)[groups] % cell.protocol.folds)
        parts = replace(pool, entities=entities).split(order, order, order)
    else:
        fitting, rest = np.split(order, [len(order) * 3 // 5])
        if len(rest) < 4:
            raise InputError("train and dev have too few groups to be split afresh. Calibration needs ten or more.")
        parts = pool.split(fitting, rest[::2], rest[1::2])
    return HeldOut.fit(replace(cell, seed=stable_hash(cell.seed, trial) % 2**32), parts)


def _judge(pool: Pool, cell: SubstitutionCell, trial: int) -> TrialResult:
    """Fit and judge the study on a fresh split of the pool, and say whether its headline passes."""
    held = _refit(pool, cell, trial)
    checks = {claim: held.checks(claim) for claim in CHECKS}
    headline = decide(RULES, checks, {rule.stage for rule in RULES}, {})["substitution"]
    return trial_result([headline], held.test.entities["group"].n_unique(), cell.gates.min_units)


def _strata(opened: OpenedSubstitution, column: str) -> Array:
    """Number each open entity by its value in a column. Entities that are alone in theirs share the number 0."""
    names = Pool.of(opened).entities[column]
    return np.where(names.is_duplicated(), names.rank("dense").fill_null(0), 0)


def _has_strata(column: str, opened: OpenedSubstitution) -> bool:
    """Whether the open entities fall into more than one stratum of a column of the entities table."""
    return column in opened.parts["train"].tables["entities"].columns and len(np.unique(_strata(opened, column))) > 1


def _exchanged(strata: Array, rng: np.random.Generator) -> Array:
    """For each entity, the row of another in its stratum. A plain permutation would leave many in place."""
    donors = np.arange(len(strata))
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        donors[members] = np.roll(members, 1)
    return donors


def _null_trial(within: str | None, method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> TrialResult:
    """Run one trial with one modality's evidence shuffled among entities, freely or `within` a column's strata."""
    pool, rng = Pool.of(opened), stream(opened.cell.seed, "calibration-null", trial)
    modality = list(pool.evidence)[trial % len(pool.evidence)]
    donors = _exchanged(_strata(opened, within), rng) if within else rng.permutation(pool.entities.height)
    evidence = pool.evidence | {modality: pool.evidence[modality][donors]}
    return _judge(replace(pool, evidence=evidence), opened.cell, trial)


def _planted(opened: OpenedSubstitution, trial: int, noise: float) -> Pool:
    """Replace the open entities' data by a noisy linear system in the run's own chart, which should pass."""
    pool, rng = Pool.of(opened), stream(opened.cell.seed, "calibration-power", trial)
    fitted = fold_fits(opened.fitted)[0]
    chart, spread = ResponseChart.stored(fitted), fitted.arrays["coordinates"].std(axis=0)
    white = rng.standard_normal((pool.entities.height, len(spread)))

    def noisy(signal: Floats) -> Floats:
        """Add Gaussian noise to a signal, with an SD of `noise` times the signal's own."""
        return signal + noise * np.sqrt(signal.var(axis=0).mean()) * rng.standard_normal(signal.shape)

    def sensed(own: Floats) -> Floats:
        """Make up a modality's evidence, which shows the planted coordinates along its real leading axes."""
        rows = with_nan(own).reshape(len(own), -1)
        rows = filled(rows, rows)
        spectrum = Spectrum.of(Matrix.of(Standardiser.of(rows)(rows)))
        rank = min(spectrum.rank, len(spread))
        signal = white[:, :rank] * np.sqrt(spectrum.values[:rank] / len(own)) @ spectrum.axes[:, :rank].T
        return noisy(signal).reshape(own.shape)

    evidence = {modality: sensed(own) for modality, own in pool.evidence.items()}
    clean = chart.decode(white * spread, len(pool.bridge))
    return replace(pool, evidence=evidence, responses=noisy(clean), repeated=noisy(clean)[:, pool.bridge])


def _power_trial(method: Method[Any, Any], opened: OpenedSubstitution, trial: int, noise: float) -> TrialResult:
    """Run one trial on a planted system with this much noise."""
    return _judge(_planted(opened, trial, noise), opened.cell, trial)


def _mean_nmmse(checks: Sequence[Check]) -> float | None:
    """The mean of the branches' NMMSE among these checks, or None if none was computed."""
    values = [made.value for made in checks if made.name == "nmmse" and made.value is not None]
    return fmean(values) if values else None


def _noises(method: Method[Any, Any], opened: OpenedSubstitution) -> tuple[tuple[float, ...], float | None]:
    """The noise levels for the power trials, and the level at which a planted system is as noisy as the run."""

    def error(noise: float) -> float | None:
        """The mean `dev` NMMSE of a planted system with this much noise."""
        return _mean_nmmse(_refit(_planted(opened, 0, noise), opened.cell, 0).checks("development"))

    own = _mean_nmmse(opened.earlier[DEVELOPMENT].checks["development"])
    return _NOISES, matching_noise(error, own, _NOISES[-1])


def _null_within(column: str) -> Null:
    """The null in which one modality knows only each entity's category, its session or its group."""
    excuse = " That is no error, since a group is held out whole: knowing the group is enough." * (column == "group")
    return Null(
        f"within_{column}",
        f"One modality's evidence is exchanged among the entities of each {column}, so it tells the {column} and no "
        f"more. A pass is substitution SUPPORTED.{excuse}",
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
        _null_within("session"),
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
