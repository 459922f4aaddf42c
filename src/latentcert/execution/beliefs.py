"""Executing each belief and each control on held-out words, and scoring it entity by entity."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.resampling import stream
from latentcert.execution.neural.frozen import Compilers, FrozenExecutor
from latentcert.execution.neural.networks import standard_nodes
from latentcert.execution.oracle import ratio, squared_error
from latentcert.execution.parts import attribute_values, classes, evidence_of, patched
from latentcert.execution.readout_chart import response_chart
from latentcert.execution.settings import ExecutionCell


@dataclass(frozen=True)
class Scores:
    """`rows` and `information` are as `Comparison` gives them. In each, every row lists the entities in one order."""

    cell: ExecutionCell
    modalities: Sequence[str]
    rows: pl.DataFrame
    information: pl.DataFrame

    def of(self, row: str, score: str) -> Floats:
        """One value an entity; NaN where there is none. The row `zero` predicts no effect of order."""
        if row == "zero":
            return self.information["commutator"].to_numpy()
        values = self.rows.filter(row=row)[score].to_numpy()
        return values if len(values) else np.full(self.information.height, np.nan)

    def mean(self, name: str) -> float:
        return float(self.information[name].to_numpy().mean())


def belief_metrics(scores: Scores) -> Mapping[str, float | None]:
    metrics: dict[str, float | None] = {}
    for row in scores.rows["row"].unique(maintain_order=True):
        if not (known := ~np.isnan(scores.of(row, "energy"))).any():
            continue
        energy, error, commutator, prior, zero = (
            float(scores.of(*which)[known].mean())
            for which in (
                (row, "energy"),
                (row, "squared_error"),
                (row, "commutator_error"),
                ("prior", "squared_error"),
                ("zero", "commutator_error"),
            )
        )
        metrics |= {
            f"energy.{row}": energy,
            f"nmse.{row}": ratio(error, prior),
            f"commutator.{row}": ratio(commutator**0.5, zero**0.5),
        }
    metrics |= {name: scores.mean(name) for name in scores.information.columns if name.startswith("trace.")}
    return metrics | {"information.least": scores.information["least_information"].to_numpy().min()}


def energy_score(nodes: Floats, weights: Floats, observed: Floats) -> Floats:
    """Energy score of a finite distribution, per √dimension. Lower is better.

    Σ_s w_s ‖x_s − y‖ − ½ Σ_st w_s w_t ‖x_s − x_t‖. The distribution is the forecast itself, so no "fair"
    correction for sampling applies. Distances come from differences, so a common offset changes nothing.

    nodes (..., m, d), weights (m,), observed (..., d) → (...)
    """

    def mean_distance(point: Floats) -> Floats:
        return np.linalg.norm(nodes - point[..., None, :], axis=-1) @ weights

    spread = sum(weight * mean_distance(nodes[..., node, :]) for node, weight in enumerate(weights))
    return (mean_distance(observed) - spread / 2) / np.sqrt(nodes.shape[-1])


SCORES = ("energy", "squared_error", "commutator_error")


def donors(entities: pl.DataFrame, measured: Floats, match_on: Sequence[str], rng: np.random.Generator) -> Array:
    """For each entity, one of another group that agrees on `match_on` and has other evidence; −1 if none does."""
    matched, sequences = classes(attribute_values(entities, match_on)), classes(measured)
    groups = entities["group"].rank("dense").to_numpy()
    chosen = np.full(entities.height, -1)
    for entity, draw in enumerate(rng.random(entities.height)):
        fitting = (matched == matched[entity]) & (sequences != sequences[entity]) & (groups != groups[entity])
        if len(candidates := np.flatnonzero(fitting)):
            chosen[entity] = candidates[int(draw * len(candidates))]
    return chosen


@dataclass
class Comparison:
    """The rows of the paper's table 4 on one part, for the words that `perform` executes."""

    cell: ExecutionCell
    part: Bundle
    perform: FrozenExecutor
    means: dict[str, Floats] = field(default_factory=dict)
    """The mean response of each row scored so far, for the figures."""

    def __post_init__(self) -> None:
        fitted, self._modalities = self.perform.fitted, self.part.facts["modalities"]
        self._entities = self.part.tables["entities"].select("entity", "group")
        self._compilers = Compilers(fitted, patched(evidence_of(self.part), fitted))
        self._every = range(len(self._modalities))
        self.true = response_chart(fitted).responses(self.part, self.perform.script.words)

    @property
    def beliefs(self) -> list[str]:
        """The rows that need only the full compilers."""
        return ["prior", *(f"modality.{name}" for name in self._modalities), "fused"]

    def rows(self, names: Sequence[str]) -> pl.DataFrame:
        """`entity`, `group`, `row` and the three scores, null where an entity has none."""
        frames = []
        for name in names:
            scores = self._wrong() if name == "wrong" else self._scores(name, self._responses(name))
            columns = [pl.Series(score, values, nan_to_null=True) for score, values in zip(SCORES, scores, strict=True)]
            frames.append(self._entities.with_columns(pl.lit(name).alias("row"), *columns))
        return pl.concat(frames)

    def information(self) -> pl.DataFrame:
        """Each entity's posterior traces, its fused information's least eigenvalue, and its true commutator."""
        traces = {f"trace.modality.{name}": self._compilers.trace([n]) for n, name in enumerate(self._modalities)}
        columns = traces | {
            "trace.fused": self._compilers.trace(self._every),
            "least_information": self._compilers.least_information(),
            "commutator": self._commutator_error(np.zeros_like(self.true)),
        }
        return self._entities.with_columns(pl.Series(name, v, nan_to_null=True) for name, v in columns.items())

    def _responses(self, name: str) -> Floats:
        """(entities, nodes, width), or one entity's worth for the prior."""
        if name == "direct":
            return self._compilers.direct(self.perform.script)[:, None]
        if name == "prior":
            theta = standard_nodes(self.perform.fitted.facts["rank"])[None]
        elif name.startswith("modality."):
            theta = self._compilers.nodes("full", [self._modalities.index(name.removeprefix("modality."))])
        else:
            theta = self._compilers.nodes("full" if name == "fused" else name, self._every)
        return self.perform(name, theta)

    def _scores(self, name: str, responses: Floats) -> Floats:
        """(3, entities)"""
        count = responses.shape[1]
        mean = self.means[name] = np.broadcast_to(responses.mean(axis=1), self.true.shape)
        energy = energy_score(responses, np.full(count, 1 / count), self.true)
        return np.array([energy, squared_error(mean, self.true), self._commutator_error(mean)])

    def _commutator_error(self, predicted: Floats) -> Floats:
        missed = self.perform.script.commutators(predicted - self.true)
        return np.full(len(self.true), np.nan) if missed is None else np.square(missed).mean(axis=1)

    def _swaps(self) -> Iterator[tuple[Floats, Array]]:
        entities, match_on = self.part.tables["entities"], self.cell.protocol.match_on
        for number, (name, measured) in enumerate(zip(self._modalities, evidence_of(self.part), strict=True)):
            chosen = donors(entities, measured, match_on, stream(self.cell.seed, "wrong", name))
            theta = self._compilers.nodes("full", self._every, (number, chosen))
            yield self._scores(f"wrong.{name}", self.perform(f"wrong.{name}", theta)), chosen >= 0

    def _wrong(self) -> Floats:
        """Each modality in turn comes from a wrong entity. The mean is over those that have a donor."""
        scores, valid = map(np.array, zip(*self._swaps(), strict=True))
        counts = valid.sum(axis=0)
        return np.where(counts > 0, (scores * valid[:, None]).sum(axis=0) / np.maximum(counts, 1), np.nan)
