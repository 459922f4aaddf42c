"""Action maps: A(h) = h + W h + b, with terms in each action component where actions are continuous."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from latentcert.closure.metrics import ErrorMetric
from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.forest import Moves, displacements, lengths, rms, take
from latentcert.numerics.ridge import PENALTY_WITHOUT_DEV, Affine, Rank, Ridge, first_best
from latentcert.numerics.seeds import stream
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

_TRANSLATION_PENALTY = 1e-10


@dataclass(frozen=True)
class Design:
    """The features [z, v, v₁z, …, v_k z] of a standardised start z and a standardised action v."""

    state_mean: Floats
    state_scale: Floats
    """One number for all coordinates. Zero leaves the start out, as a translation does."""
    input_mean: Floats
    input_scale: Floats

    @classmethod
    def of(cls, starts: Matrix, inputs: Floats, with_state: bool) -> Self:
        mean = starts.mean()
        scale = np.sqrt(starts.scatter(mean) / starts.width) if with_state else 0.0
        spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
        return cls(mean, np.array([scale]), inputs.mean(axis=0), spread)

    def __call__(self, h: Floats, inputs: Floats, join: Callable[[list[Floats]], Floats] = np.hstack) -> Floats:
        v = (inputs - self.input_mean) / self.input_scale
        if not self.state_scale[0]:
            return v
        z = (h - self.state_mean) / self.state_scale
        return join([z, v, *(component[:, None] * z for component in v.T)])


@dataclass(frozen=True)
class ActionMap:
    displacement: Affine
    design: Design | None = None
    penalty: float | None = None
    rank: Rank = None
    rows: int = 0
    """How many training rows it was fitted on."""
    dev_errors: list[float] = field(default_factory=list)
    """For each rank of the grid, the best error on `dev`."""

    def __call__(self, h: Floats, inputs: Floats | None = None) -> Floats:
        return h + self.displacement(h if self.design is None or inputs is None else self.design(h, inputs))


Sample = tuple[Array, Moves]
"""Walks, with the array that their row numbers point into."""


class MapFitter:
    """Fits maps on one site's training rows. Walks that share their starts share one decomposition."""

    def __init__(self, array: Array, protocol: ClosureProtocol, metric: ErrorMetric, seed: int) -> None:
        self._array, self._protocol, self._metric, self._seed = array, protocol, metric, seed
        self._spectra: dict[bytes, Spectrum] = {}

    def spectrum(self, starts: Array) -> Spectrum:
        key = starts.tobytes()
        if key not in self._spectra:
            self._spectra[key] = Spectrum.of(Matrix.of(self._array, starts))
        return self._spectra[key]

    def select(self, train: Moves, dev: Sample | None, name: str = "", blind: bool = False) -> ActionMap:
        """The map whose penalty and rank do best on `dev`. `blind` hides continuous actions from it."""
        design, spectrum = self._basis(Moves(train.rows) if blind else train)
        ridge = Ridge(spectrum, self._noisy(displacements(self._array, train), spectrum, name, design))
        grid = self._grid(ridge, design, dev, train) if dev else None
        penalty, rank = self._without_dev()
        if grid is not None:
            best = first_best(grid)
            penalty, rank = self._protocol.penalties[best[0]], self._protocol.rank_grid[best[1]]
        dev_errors = [] if grid is None else grid.min(axis=0).tolist()
        return ActionMap(ridge.fit(penalty, rank), design, penalty, rank, len(train), dev_errors)

    def refit(
        self, train: Moves, penalty: float, rank: Rank, order: Array | None = None, weights: Floats | None = None
    ) -> ActionMap:
        """A map with given settings. `order` shuffles the displacements among the starts."""
        design, spectrum = self._basis(train, weights)
        targets = displacements(self._array, train if order is None else train[order])
        return ActionMap(Ridge(spectrum, targets).fit(penalty, rank), design, penalty, rank, len(train))

    def translation(self, train: Moves) -> ActionMap:
        """The mean displacement; for continuous actions, linear in the action."""
        moved = displacements(self._array, train)
        if (inputs := train.all_inputs) is None:
            width = moved.width
            constant = Affine(np.zeros(width), np.zeros((width, 0)), np.zeros((0, width)), moved.mean())
            return ActionMap(constant, rank=0, rows=len(train))
        design = Design.of(Matrix.of(self._array, train.start), inputs, with_state=False)
        ridge = Ridge(Spectrum.of(Matrix.of(design(inputs, inputs))), moved)
        return ActionMap(ridge.fit(_TRANSLATION_PENALTY), design, _TRANSLATION_PENALTY, None, len(train))

    def _without_dev(self) -> tuple[float, Rank]:
        penalty = min(self._protocol.penalties, key=lambda p: abs(np.log(p / PENALTY_WITHOUT_DEV)))
        return penalty, self._protocol.rank_grid[-1]

    def _basis(self, train: Moves, weights: Floats | None = None) -> tuple[Design | None, Spectrum]:
        starts = Matrix.of(self._array, train.start)
        if (inputs := train.all_inputs) is None:
            return None, self.spectrum(train.start) if weights is None else Spectrum.of(starts, weights)
        design = Design.of(starts, inputs, with_state=True)
        width = design(starts.read(slice(0, 1)), inputs[:1]).shape[1]
        features = Matrix(len(train), width, lambda block: design(starts.read(block), inputs[block]))
        return design, Spectrum.of(features, weights)

    def _noisy(self, targets: Matrix, spectrum: Spectrum, name: str, design: Design | None) -> Matrix:
        if not self._protocol.target_noise or design is not None:
            return targets
        rng = stream(self._seed, "target-noise", name)
        spread = self._protocol.target_noise * np.sqrt(spectrum.scale / targets.rows)

        def read(block: slice) -> Floats:
            clean = targets.read(block)
            return clean + spread * (rng.standard_normal(clean.shape) @ spectrum.axes @ spectrum.axes.T)

        return Matrix(targets.rows, targets.width, read)

    def _grid(self, ridge: Ridge, design: Design | None, dev: Sample, train: Moves) -> Floats | None:
        """The `dev` error of every penalty and rank."""
        array, moves = dev
        size = rms(lengths(self._array, train)) if self._metric.least_share else 0.0
        moved = self._metric.divisors(lengths(array, moves), size=size)
        kept = self._metric.counts(moved)
        if not kept.any():
            return None
        moves, moved = moves[kept], moved[kept]
        total = np.zeros((len(self._protocol.penalties), len(self._protocol.ranks)))
        for block in row_blocks(len(moves), max(ridge.spectrum.rows.width, array.shape[1], total.size)):
            h, inputs = take(array, moves.start[block]), moves[block].all_inputs
            squares = ridge.squared_errors(
                h if design is None or inputs is None else design(h, inputs),
                take(array, moves.target[block]) - h,
                self._protocol.penalties,
                self._protocol.rank_grid,
            )
            total += self._metric.losses(np.sqrt(squares), moved[block]).sum(axis=-1)
        return self._metric.finish(total / len(moves))
