"""`agreement`: do two sensors, on disjoint panels, decode to the same entity's responses?"""

import itertools
from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.check import check
from latentcert.checks.records import Check
from latentcert.checks.resampling import bootstrap_interval, unit_means
from latentcert.substitution.fitting import Branch
from latentcert.substitution.settings import SubstitutionCell

DISTANCES = ("same", "wrong", "population")


def _squared(points: Floats) -> Floats:
    return np.square(points).sum(axis=1)


def _from_the_others(own: Floats, others: Floats) -> Floats:
    """For each i, the mean over j ≠ i of ‖own_i − others_j‖², without forming every pair."""
    count, centre = len(own), others.mean(axis=0)
    every = count * _squared(own - centre) + _squared(others - centre).sum()
    return np.maximum(every - _squared(own - others), 0.0) / (count - 1)


def distance_rows(entities: pl.DataFrame, points: Mapping[Branch, Floats], normaliser: float) -> pl.DataFrame:
    """For each pair of modalities and each entity, its share of the three estimators."""
    frames = []
    for a, b in itertools.combinations(sorted({modality for modality, _ in points}), 2):
        crossed = [(points[a, panel], points[b, 1 - panel]) for panel in (0, 1)]
        both_ways = crossed + [(v, u) for u, v in crossed]
        distances = {
            "same": [_squared(u - v) for u, v in crossed],
            "wrong": [_from_the_others(u, v) for u, v in both_ways],
            "population": [_squared(u) for u, _ in both_ways],
        }
        columns = {name: np.mean(terms, axis=0) / normaliser for name, terms in distances.items()}
        frames.append(entities.with_columns(a=pl.lit(a), b=pl.lit(b), **columns))
    return pl.concat(frames)


def agreement_checks(cell: SubstitutionCell, rows: pl.DataFrame) -> list[Check]:
    checks = []
    for (a, b), own in rows.partition_by("a", "b", as_dict=True).items():
        same, wrong, population = (float(own[name].to_numpy().mean()) for name in DISTANCES)
        gate, scope = cell.gates.agreement_ratio, {"pair": f"{a}, {b}"}
        checks += [
            check(
                "same_under_wrong",
                same,
                "<",
                gate * wrong,
                origin="paper",
                scope=scope,
                measure="distance (gate: two entities)",
                fails=f'"{a}" and "{b}" agree no better on one entity than on two different ones',
            ),
            check(
                "same_under_population",
                same,
                "<",
                gate * population,
                origin="paper",
                scope=scope,
                measure="distance (gate: the average)",
                fails=f'On one entity, "{a}" and "{b}" are further apart than from the average entity, on average',
            ),
        ]
    return checks


def distance_metrics(cell: SubstitutionCell, rows: pl.DataFrame) -> dict[str, float | None]:
    pairs, metrics = rows.partition_by("a", "b", as_dict=True), _figures(cell, rows, "distance")
    for (a, b), own in pairs.items() if len(pairs) > 1 else ():
        metrics |= _figures(cell, own, f"distance.{a}.{b}")
    return metrics


def _figures(cell: SubstitutionCell, rows: pl.DataFrame, prefix: str) -> dict[str, float | None]:
    figures: dict[str, float | None] = {}
    for name in DISTANCES:
        values = rows[name].to_numpy()
        low, high = bootstrap_interval(unit_means(values, rows["group"].rank("dense").to_numpy()), cell.seed)
        figures |= {f"{prefix}.{name}": values.mean(), f"{prefix}.{name}.low": low, f"{prefix}.{name}.high": high}
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        figures[f"{prefix}.median_ratio"] = float(np.median(wrong / same))
    return figures | {f"{prefix}.wins": float(np.mean(same < wrong))}
