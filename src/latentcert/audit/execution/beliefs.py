"""Replays the compilers, fuses their factors, and scores each row's executed belief."""

import itertools

import numpy as np
import polars as pl

from latentcert.audit.execution.design import PREFIX
from latentcert.audit.execution.networks import Network, patched, program
from latentcert.audit.execution.performance import Performance, mse
from latentcert.audit.inference import stream
from latentcert.checks.arrays import Array, Floats

Factor = tuple[Floats, Floats]
"""Each entity's centre and information."""

SCORES = ("energy", "squared_error", "commutator_error")


def _factor(kind: str, output: Floats, rank: int) -> Factor:
    centre, rest = output[:, :rank], output[:, rank:]
    gains = np.exp(3 * np.tanh(rest / 3))
    if kind == "diagonal":
        return centre, gains[:, :, None] ** 2 * np.eye(rank)
    columns = rest.shape[1] // (rank + 1)
    root = rest[:, columns:].reshape(len(output), rank, columns) * gains[:, None, :columns]
    return centre, root @ root.transpose(0, 2, 1)


def _corners(rank: int) -> Floats:
    if rank <= 5:
        return np.array(list(itertools.product((-1.0, 1.0), repeat=rank)))
    return np.sqrt(rank) * np.vstack([-np.eye(rank), np.eye(rank)])


def _covariance(factors: list[Factor]) -> Floats:
    information = np.sum([each for _, each in factors], axis=0)
    return np.linalg.inv(np.eye(information.shape[1]) + information)


def _nodes(factors: list[Factor]) -> Floats:
    covariance = _covariance(factors)
    mean = covariance @ sum(information @ centre[:, :, None] for centre, information in factors)
    return (mean + np.linalg.cholesky(covariance) @ _corners(covariance.shape[1]).T).transpose(0, 2, 1)


def _scores(performance: Performance, executed: Floats) -> Floats:
    """From (entities or 1, nodes, D) to the three scores by entity, NaN where there is none."""
    true, nodes = performance.true, executed.transpose(1, 0, 2)
    miss = np.mean([np.linalg.norm(node - true, axis=1) for node in nodes], axis=0)
    width = np.mean([np.linalg.norm(executed - node[:, None], axis=2).mean(axis=1) for node in nodes], axis=0)
    error = executed.mean(axis=1) - true
    commutators = performance.commutators(error)
    ordered = np.full(len(true), np.nan) if commutators is None else mse(commutators)
    return np.array([(miss - width / 2) / np.sqrt(true.shape[1]), mse(error), ordered])


def _donors(performance: Performance, modality: str) -> Array:
    """Each entity's wrong donor, or -1."""
    entities, evidence = performance.entities, performance.part.arrays[f"evidence/{modality}"]
    count, groups = entities.height, entities["group"].to_list()
    draws = stream(performance.cell.seed, "wrong", modality).random(count)
    matched = entities.select(
        pl.repeat(0, count), *(PREFIX + name for name in performance.cell.protocol["match_on"] or [])
    )
    alike = np.unique(evidence.reshape(count, -1), axis=0, return_inverse=True)[1].ravel().tolist()
    pools: dict[object, list[int]] = {}
    for entity, values in enumerate(matched.rows()):
        pools.setdefault(values, []).append(entity)
    donors = np.full(count, -1)
    for pool in pools.values():
        places: dict[str | int, list[int]] = {}
        for place, entity in enumerate(pool):
            for key in (groups[entity], alike[entity]):
                places.setdefault(key, []).append(place)
        for entity in pool:
            # The draw is stepped past the few places that are barred, so no list of candidates is made.
            barred = np.union1d(places[groups[entity]], places[alike[entity]])
            if candidates := len(pool) - len(barred):
                draw = int(draws[entity] * candidates)
                donors[entity] = pool[draw + np.searchsorted(barred - np.arange(len(barred)), draw, side="right")]
    return donors


def _wrong(performance: Performance, full: list[Factor]) -> Floats:
    found = []
    for number, name in enumerate(performance.part.facts["modalities"]):
        donors = _donors(performance, name)
        swapped = [*full[:number], (full[number][0][donors], full[number][1][donors]), *full[number + 1 :]]
        found.append(
            np.where(donors >= 0, _scores(performance, performance.execute(f"wrong.{name}", _nodes(swapped))), np.nan)
        )
    return np.nansum(found, axis=0) / np.isfinite(found).sum(axis=0)


def beliefs(performance: Performance) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The tables `beliefs` and `information`."""
    fitted, rank, names = performance.fitted, performance.fitted.facts["rank"], performance.part.facts["modalities"]
    evidence = [patched(performance.part.arrays[f"evidence/{name}"], fitted, n) for n, name in enumerate(names)]

    def compiled(kind: str) -> list[Floats]:
        networks = [Network(fitted, f"{kind}/{number}") for number in range(len(names))]
        return [network.mlp(network.gru("gru", x)) for network, x in zip(networks, evidence, strict=True)]

    full, diagonal = ([_factor(kind, output, rank) for output in compiled(kind)] for kind in ("full", "diagonal"))
    sets = {f"modality.{name}": [factor] for name, factor in zip(names, full, strict=True)} | {"fused": full}
    nodes = {"prior": _corners(rank)[None]} | {row: _nodes(factors) for row, factors in sets.items()}
    nodes |= {"diagonal": _nodes(diagonal), "point": np.mean(compiled("point"), axis=0)[:, None]}
    scores = {row: _scores(performance, performance.execute(row, theta)) for row, theta in nodes.items()}
    scores["wrong"] = _wrong(performance, full)
    direct = Network(fitted, "direct")
    summary = np.hstack([direct.gru(f"gru{number}", x) for number, x in enumerate(evidence)])
    scores["direct"] = _scores(
        performance, program(direct, fitted, performance.part, performance.words, summary)[:, None]
    )
    rows = [
        performance.frame(dict(zip(SCORES, each, strict=True))).with_columns(row=pl.lit(row))
        for row, each in scores.items()
    ]

    columns = {f"trace.{row}": np.trace(_covariance(factors), axis1=1, axis2=2) for row, factors in sets.items()}
    eigenvalues = np.linalg.eigvalsh(np.sum([information for _, information in full], axis=0))
    true = performance.commutators(performance.true)
    columns["least_information"] = eigenvalues[:, 0]
    columns["commutator"] = np.full(len(performance.true), np.nan) if true is None else mse(true)
    information = performance.settle(
        "information", performance.frame(columns), least_information=1e-13 * eigenvalues[:, -1]
    )
    return performance.settle("beliefs", pl.concat(rows)), information
