"""`development`, `accuracy` and `within_category`: decoded responses against measured ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import beats, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import matching_p, unit_means
from latentcert.substitution.fitting import Branch, side_by_side
from latentcert.substitution.settings import SubstitutionCell

_NO_VARIATION = "The measured responses do not differ from the population's. Check the response modality."


def scope_of(branch: Branch) -> dict[str, str]:
    return {"modality": branch[0], "panel": str(branch[1])}


def _called(branch: Branch) -> str:
    return f'"{branch[0]}" (panel {branch[1]})'


@dataclass(frozen=True)
class Responses:
    """One split's decoded and measured responses, as points in the bridge."""

    entities: pl.DataFrame
    decoded: Mapping[Branch, Floats]
    measured: Floats
    off_chart: Floats
    """Each measured response's squared distance from the chart."""

    @classmethod
    def pooled(cls, each: Sequence[Self]) -> Self:
        """Folds' entities, in the order of their names. Only a row's own distances mean anything, since each fold
        has a chart of its own.
        """
        entities = pl.concat(fold.entities for fold in each)
        order = entities["entity"].arg_sort().to_numpy()
        return cls(
            entities[order],
            {branch: side_by_side([fold.decoded[branch] for fold in each])[order] for branch in each[0].decoded},
            side_by_side([fold.measured for fold in each])[order],
            np.concatenate([fold.off_chart for fold in each])[order],
        )

    @property
    def groups(self) -> Array:
        return self.entities["group"].rank("dense").to_numpy()

    def errors(self, points: Floats | float) -> Floats:
        return np.square(points - self.measured).sum(axis=1) + self.off_chart

    def nmmse(self, errors: Floats) -> float | None:
        population = self.errors(0.0).sum()
        return float(errors.sum() / population) if population else None

    def rows(self) -> pl.DataFrame:
        return pl.concat(
            self.entities.with_columns(
                modality=pl.lit(modality),
                panel=pl.lit(panel),
                error=self.errors(points),
                population=self.errors(0.0),
                floor=self.off_chart,
            )
            for (modality, panel), points in self.decoded.items()
        )

    def metrics(self, split: str) -> dict[str, float | None]:
        each = {
            f"nmmse.{split}.{m}.{panel}": self.nmmse(self.errors(points)) for (m, panel), points in self.decoded.items()
        }
        return each | {f"floor.{split}": self.nmmse(self.off_chart)}

    def nmmse_checks(self, gate: float, response: str | None) -> list[Check]:
        return [
            check(
                "nmmse",
                self.nmmse(self.errors(points)),
                "<",
                gate,
                origin="paper",
                scope=scope_of(branch),
                measure="NMMSE",
                fails=f'The sensor {_called(branch)} explains too little of how entities differ in "{response}"',
                lacks=_NO_VARIATION,
            )
            for branch, points in self.decoded.items()
        ]


def accuracy_checks(cell: SubstitutionCell, test: Responses) -> list[Check]:
    return test.nmmse_checks(cell.gates.test_nmmse, cell.protocol.response) + [
        beats(
            "beats_population",
            unit_means(test.errors(0.0) - test.errors(points), test.groups),
            cell.gates,
            cell.seed,
            origin="ours",
            scope=scope_of(branch),
            control="the average entity",
            fails=f"What the sensor {_called(branch)} gains over the average entity's response could be chance",
        )
        for branch, points in test.decoded.items()
    ]


def within_category_checks(cell: SubstitutionCell, test: Responses) -> list[Check]:
    """All of `test` must lie in one frame."""
    categories = test.entities["category"]
    if not categories.count():
        return [
            untestable(
                "permutation", "There are no categories. Add a category column to the entities table.", origin="ours"
            )
        ]
    _, codes, sizes = np.unique(
        categories.fill_null("").rank("dense").to_numpy(), return_inverse=True, return_counts=True
    )
    shuffled = test.entities.filter(sizes[codes] > 1)["group"].n_unique()
    if shuffled < cell.gates.min_units or sum(math.lgamma(size + 1) for size in sizes) <= -math.log(
        cell.gates.alpha or 1e-300
    ):
        lacks = f"Only {shuffled} test units share a category with another entity, too few to permute. Hold out more."
        return [untestable("permutation", lacks, origin="ours")]
    return [
        check(
            "permutation",
            matching_p(points, test.measured, codes, cell.seed),
            "<",
            cell.gates.alpha,
            origin="ours",
            scope=scope_of(branch),
            measure="p against its category",
            form="p",
            fails=f"The sensor {_called(branch)} is not shown to tell entities of one category apart",
        )
        for branch, points in test.decoded.items()
    ]
