"""Trials for `calibrate`, on a run's own `train` and `dev` entities, split afresh."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.method.contract import Method
from latentcert.method.judging import claims_of, passed, rehearse
from latentcert.numerics.charts import Standardiser
from latentcert.numerics.seeds import stable_hash, stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle, prefixed
from latentcert.schema.errors import InputError
from latentcert.substitution.model import stored_chart
from latentcert.substitution.settings import OpenedSubstitution

NULL = "One modality's evidence is permuted among the entities. A pass is substitution SUPPORTED."
POWER = (
    "The same entities get random coordinates in the run's own chart, seen by each modality along its own "
    "leading axes, plus noise as a share of the signal's RMS. A pass is substitution SUPPORTED."
)
NOISES = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)


@dataclass(frozen=True)
class _Pool:
    entities: pl.DataFrame
    evidence: dict[str, Floats]
    responses: Floats
    """To all queries. A `dev` entity's responses to the panels were never loaded, so it cannot be in `train`."""
    bridge: Array
    trained: Array

    @classmethod
    def of(cls, opened: OpenedSubstitution) -> Self:
        train, dev = opened.parts["train"], opened.parts["dev"]
        bridge = ~np.isin(train.facts["queries"], opened.cell.protocol.panel_queries)
        held = np.full((len(dev.arrays["responses"]), *train.arrays["responses"].shape[1:]), np.nan)
        held[:, bridge] = dev.arrays["responses"]
        entities = pl.concat([train.tables["entities"], dev.tables["entities"]])
        evidence = {
            name: np.concatenate([array, dev.under("evidence")[name]])
            for name, array in train.under("evidence").items()
        }
        responses = np.concatenate([train.arrays["responses"], held])
        return cls(entities, evidence, responses, bridge, np.arange(entities.height) < entities.height - len(held))

    def judge(self, method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> bool | None:
        group = self.entities["group"].rank("dense").to_numpy()
        order = stream(opened.cell.seed, "calibration-split", trial).permutation(np.unique(group))
        fitting = order[np.isin(order, group[self.trained])][: len(order) * 3 // 5]
        rest = order[~np.isin(order, fitting)]
        if len(rest) < 4:
            raise InputError("train and dev have too few groups to be split afresh. Calibration needs ten or more.")
        chosen = {"train": fitting, "dev": rest[::2], "test_evidence": rest[1::2], "test_responses": rest[1::2]}
        parts = {}
        for name, groups in chosen.items():
            rows = np.isin(group, groups)
            responses = self.responses[rows] if name == "train" else self.responses[rows][:, self.bridge]
            arrays = prefixed("evidence", {modality: array[rows] for modality, array in self.evidence.items()})
            parts[name] = Bundle(
                arrays | {"responses": responses}, {"entities": self.entities.filter(rows)}, opened.parts["train"].facts
            )
        cell = replace(opened.cell, seed=stable_hash(opened.cell.seed, trial) % 2**32)
        return passed(claims_of(method, rehearse(method, cell, parts, opened.scheduler).earlier)["substitution"])


def null_trial(method: Method[Any, Any], opened: OpenedSubstitution, trial: int) -> bool | None:
    pool = _Pool.of(opened)
    modality = list(pool.evidence)[trial % len(pool.evidence)]
    shuffled = stream(opened.cell.seed, "calibration-null", trial).permutation(pool.evidence[modality])
    return replace(pool, evidence=pool.evidence | {modality: shuffled}).judge(method, opened, trial)


def power_trial(method: Method[Any, Any], opened: OpenedSubstitution, trial: int, noise: float) -> bool | None:
    pool, rng = _Pool.of(opened), stream(opened.cell.seed, "calibration-power", trial)
    chart, spread = stored_chart(opened.fitted), opened.fitted.arrays["coordinates"].std(axis=0)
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
    return replace(pool, evidence=evidence, responses=noisy(chart.decode(white * spread, len(pool.bridge)))).judge(
        method, opened, trial
    )
