"""How a site's state is read, under any method version."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.blocks import Tall, rows_of
from latentcert.audit.columns import Columns
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Forest
from latentcert.audit.probes import Probe, read_points
from latentcert.checks.arrays import Array
from latentcert.checks.records import Origin

CLAIM = "state_available"
_COLUMNS = {"true": "read", "permuted": "permuted_read", "reader": "reader_read"}


@dataclass(frozen=True)
class Sample:
    """Points, and the row of their part whose state each should be read as."""

    points: Tall
    rows: Array


class Readout(ABC):
    """A site's probes, once they have been checked."""

    probes: dict[str, Probe]

    @property
    @abstractmethod
    def reader(self) -> Probe:
        """What reads predictions."""

    @abstractmethod
    def check_reader(self, sample: Callable[[], Sample]) -> None:
        """It is checked last, since its sample depends on which site is primary."""

    @abstractmethod
    def states(self, part: Forest) -> Array:
        """By row, as the evidence gives them."""

    @abstractmethod
    def slack(self, column: str, size: float) -> float:
        """Of a numbered column of states or readings, where the points are of this size."""

    @abstractmethod
    def judge(
        self, stage: Stage, part: Forest, rows: pl.DataFrame, origin: Origin, scope: dict[str, str]
    ) -> float | None:
        """Adds the checks on these rows of the probe's table, and gives their score. A stratum has a scope."""

    def columns(self, part: Forest, site: str, claimed: Callable[[str], Array | None] = lambda _: None) -> Columns:
        """The probe's table."""
        rows = np.flatnonzero(part.plain)
        found = {"row": rows, "state": self.states(part)[rows]}
        for kind, probe in self.probes.items():
            found[_COLUMNS[kind]] = read_points(probe, rows_of(part.site(site), rows), claimed(_COLUMNS[kind]))
        return found
