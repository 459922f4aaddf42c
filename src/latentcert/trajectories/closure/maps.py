"""Action maps, A(h) = h + W h + b: how they are fitted, and the error by which they are chosen and judged."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, rms, row_blocks
from latentcert.checks.resampling import stream, unit_means
from latentcert.checks.ridge import PENALTY_WITHOUT_DEV, Affine, Basis, Errors, Rank, Ridge, first_best, full_rank_fit
from latentcert.checks.spectrum import Matrix, Moments, Spectrum
from latentcert.checks.tridiagonal import Tridiagonal
from latentcert.inputs.forest import Moves, displacements, lengths, take
from latentcert.trajectories.closure.settings import Bounds, ClosureProtocol, ErrorKind

ERROR_NAMES = {"relative": "relative error", "nrmse": "NRMSE"}
STILL = 1e-6
"""A row that moves less than this share of the training RMS displacement has not moved."""
_TRANSLATION_PENALTY = 1e-10

Sample = tuple[Array, Moves]
"""Walks, with the array that their row numbers point into."""


@dataclass(frozen=True)
class ActionMap:
    """A fitted map from a representation to the next: h plus an affine displacement.

    With a `design`, for continuous actions, the displacement is affine in the design's features.
    """

    displacement: Affine
    design: "Design | None" = None
    penalty: float | None = None
    rank: Rank = None
    rows: int = 0
    """How many training rows the map was fitted on."""
    dev_errors: list[float] = field(default_factory=list)
    """For each rank of the grid, the best error on `dev`."""

    def __call__(self, h: Floats, inputs: Floats | None = None) -> Floats:
        """The predicted endpoints of starts h (n, width), under continuous actions `inputs` (n, components) if any."""
        if self.design is None or inputs is None:
            moved = self.displacement(h)
        else:
            moved = self.displacement.finish(self.design.times(h, inputs, self.displacement.left))
        moved += h
        return moved


@dataclass(frozen=True)
class Design:
    """The features of a map of continuous actions: [z, v, v₁z, …, v_k z], for standardised start z and action v."""

    state_mean: Floats
    state_scale: Floats
    """The starts' RMS, as one number for all coordinates. Zero leaves the start out, as a translation does."""
    input_mean: Floats
    input_scale: Floats

    @classmethod
    def of(cls, starts: Matrix, inputs: Floats, with_state: bool) -> Self:
        """The design that standardises these training starts and actions. Without state, its features are v alone."""
        mean = starts.mean()
        scale = np.sqrt(starts.scatter(mean) / starts.width) if with_state else 0.0
        spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
        return cls(mean, np.array([scale]), inputs.mean(axis=0), spread)

    def __call__(self, h: Floats, inputs: Floats) -> Floats:
        """The features (n, features) of starts h (n, width) under actions (n, components)."""
        z, v = self._standardised(h, inputs)
        (rows, width), components = z.shape, v.shape[1]
        features = np.empty((rows, width + components + components * width))
        features[:, :width], features[:, width : width + components] = z, v
        products = features[:, width + components :].reshape(rows, components, width)
        np.einsum("nk,nw->nkw", v, z, out=products)
        return features

    def times(self, h: Floats, inputs: Floats, weights: Floats) -> Floats:
        """The rows' features times `weights`, without forming the features."""
        z, v = self._standardised(h, inputs)
        of_z, of_v, *of_products = np.split(
            weights, np.cumsum([z.shape[1], v.shape[1], *[z.shape[1]] * (v.shape[1] - 1)])
        )
        total = z @ of_z + v @ of_v
        for component, own in zip(v.T, of_products, strict=True):
            total += component[:, None] * (z @ own)
        return total

    def products(self, h: Floats, inputs: Floats, others: Floats | None = None) -> Floats:
        """The inner products of the rows' features with each other, or with rows of `others`, without forming them."""
        z, v = self._standardised(h, inputs)
        their_z, their_v = (z, v) if others is None else np.hsplit(others, np.cumsum([z.shape[1], v.shape[1]]))[:2]
        products, of_actions = z @ their_z.T, v @ their_v.T
        products *= 1 + of_actions
        products += of_actions
        return products

    def _standardised(self, h: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        """z, which has no column if the start is left out, and v."""
        z = (h - self.state_mean) / self.state_scale if self.state_scale[0] else h[:, :0]
        return z, (inputs - self.input_mean) / self.input_scale


@dataclass(frozen=True)
class ErrorMetric:
    """Turns distances from the natural endpoints into a site's relative error or NRMSE.

    Tables of evidence have the columns `key` (an action or a pair), `unit`, `moved` and a distance for each predictor.
    """

    kind: ErrorKind
    floor: float
    """The least length that counts as a move."""
    variance: float
    """The variance of the training endpoints, summed over coordinates, which NRMSE divides by."""
    least_share: float = 0.0
    """A step counts as at least this share of its action's RMS training step."""
    step_sizes: Mapping[str, float] = field(default_factory=dict)
    """The RMS length of each action's training steps."""

    def divisors(self, moved: Floats, word: Sequence[str] = (), size: float = 0.0) -> Floats:
        """The lengths that a relative error divides by: `moved`, raised to a share of the word's usual step.

        So a step that does nothing is not noise over noise.
        """
        least = self.least_share * max([size, *(self.step_sizes.get(action, 0.0) for action in word)])
        return np.maximum(moved, least)

    def counts(self, moved: Floats) -> Array:
        """A mask of the rows that the error is taken over: for a relative error, those that move."""
        return (
            (moved >= self.floor) & (moved > 0) if self.kind == "relative" else np.full(len(moved), self.variance > 0)
        )

    def units(self, rows: pl.DataFrame) -> int:
        """The number of units that have a row which counts."""
        return rows["unit"].filter(self.counts(rows["moved"].to_numpy())).n_unique()

    def losses(self, distances: Floats, moved: Floats) -> Floats:
        """Per-row terms whose mean `finish` turns into the error. The last axis is the rows."""
        return distances / moved if self.kind == "relative" else np.square(distances) / self.variance

    def finish(self, mean_loss: Floats) -> Floats:
        """The error from the mean of its per-row terms: that mean itself, or its root for NRMSE."""
        return mean_loss if self.kind == "relative" else np.sqrt(mean_loss)

    def error(self, distances: Floats, moved: Floats, word: Sequence[str] = ()) -> float | None:
        """The error pooled over some walks of one word. None if no walk counts."""
        moved = self.divisors(moved, word)
        kept = self.counts(moved)
        return float(self.finish(self.losses(distances[kept], moved[kept]).mean())) if kept.any() else None

    def by_key(self, rows: pl.DataFrame, column: str) -> dict[str, float]:
        """The error of one column of distances within each action or pair that has rows which count."""
        if column not in rows.columns:
            return {}
        moved, distances = rows["moved"].to_numpy(), rows[column].to_numpy()
        kept = np.flatnonzero(self.counts(moved) & rows[column].is_not_null().to_numpy())
        keys = rows["key"].rank("dense").to_numpy()[kept]
        first = np.sort(np.unique(keys, return_index=True)[1])  # Each key's first row, in the table's order.
        sums = np.bincount(keys, self.losses(distances[kept], moved[kept]))[keys[first]]
        counts = np.bincount(keys)[keys[first]]
        return dict(zip(rows["key"].gather(kept[first]), self.finish(sums / counts).tolist(), strict=True))

    def overall(self, rows: pl.DataFrame, column: str) -> float | None:
        """The error of one column of distances, taken within each action or pair and then averaged across them."""
        errors = self.by_key(rows, column)
        return fmean(errors.values()) if errors else None

    def terms(self, rows: pl.DataFrame, column: str) -> tuple[Floats, Floats]:
        """Each row's weighted loss and weight, such that the ratio of their sums is the overall error.

        They are what an interval resamples. NRMSE's root is taken to first order.
        """
        kept, key = self.counts(rows["moved"].to_numpy()), rows["key"].rank("dense").to_numpy()
        losses, weights = np.zeros(rows.height), np.zeros(rows.height)
        losses[kept] = self.losses(rows[column].to_numpy()[kept], rows["moved"].to_numpy()[kept])
        weights[kept] = 1 / np.bincount(key, kept)[key[kept]]
        if self.kind == "nrmse":
            errors = np.sqrt(np.bincount(key, losses * weights))[key]
            losses = (np.divide(losses, errors, out=np.zeros(rows.height), where=errors > 0) + errors) / 2
        return losses * weights, weights

    @property
    def rms(self) -> "ErrorMetric":
        """The metric whose error is the plain RMS distance."""
        return ErrorMetric("nrmse", self.floor, 1.0)

    def advantages(self, rows: pl.DataFrame, control: str, unit: str = "unit") -> Floats:
        """For each unit, the control's mean loss minus the map's."""
        rows = rows.filter(self.counts(rows["moved"].to_numpy()))
        moved = rows["moved"].to_numpy()
        gains = self.losses(rows[control].to_numpy(), moved) - self.losses(rows["map"].to_numpy(), moved)
        return unit_means(gains, rows[unit].to_numpy())

    def rms_ratio(self, rows: pl.DataFrame, control: str) -> float | None:
        """The map's RMS distance over a control's. The floor keeps two rounding errors from having a ratio."""
        ours, theirs = self.rms.overall(rows, "map"), self.rms.overall(rows, control)
        if ours is None or theirs is None or theirs + self.floor == 0:
            return None
        return (ours + self.floor) / (theirs + self.floor)


class MapFitter:
    """Fits action maps on one site's training rows. Walks that share their starts share one decomposition."""

    def __init__(self, array: Array, protocol: ClosureProtocol, metric: ErrorMetric, seed: int) -> None:
        """Prepare to fit on rows of `array` (rows, width), choosing among maps by `metric`."""
        self._array, self._protocol, self._metric, self._seed = array, protocol, metric, seed
        self._spectra: dict[bytes, Spectrum] = {}
        self._designed: tuple[Moves, Design, Basis] | None = None

    def spectrum(self, starts: Array, moments: Moments | None = None) -> Spectrum:
        """The principal components of the rows numbered `starts`, computed once, from their `moments` if known."""
        key, rows = starts.tobytes(), Matrix.of(self._array, starts)
        if key not in self._spectra:
            self._spectra[key] = Spectrum.of_moments(rows, moments) if moments else Spectrum.of(rows)
        return self._spectra[key]

    def forget(self) -> None:
        """Free the decompositions made so far."""
        self._spectra, self._designed = {}, None

    def ridge(self, train: Moves, name: str = "") -> Ridge:
        """The ridge problem of predicting these walks' displacements. `name` seeds any target noise."""
        starts, moved = Matrix.of(self._array, train.start), displacements(self._array, train)
        if train.inputs is not None:
            return Ridge.of(self._basis(train)[1], moved)
        if self._protocol.target_noise or starts.rows <= starts.width or train.start.tobytes() in self._spectra:
            spectrum = self.spectrum(train.start)
            return Ridge.of(spectrum, self._noisy(moved, spectrum, name))
        moments = Moments.of(starts, moved)
        return Ridge.of_moments(self.spectrum(train.start, moments), moments)

    def blind_ridge(self, pooled: Moves, each: Sequence[Ridge]) -> Ridge:
        """The ridge problem of all actions' steps pooled, built where possible from `each` action's own."""
        # A direction too faint for one action's spectrum may count among them all, and the sums have lost it.
        whole = all(ridge.spectrum.rank == self._array.shape[1] for ridge in each)
        if pooled.inputs is None and whole and not self._protocol.target_noise:
            return each[0] if len(each) == 1 else Ridge.pooled(each, Matrix.of(self._array, pooled.start))
        return self.ridge(Moves(pooled.rows))

    def select(
        self, train: Moves, dev: Sample | None, name: str = "", ridge: Ridge | None = None, size: float | None = None
    ) -> ActionMap:
        """Fit the map whose penalty and rank do best on `dev`.

        `ridge` and `size`, the RMS length of the training walks, are computed unless given.
        """
        design = None if train.inputs is None else self._basis(train)[0]
        ridge = ridge or self.ridge(train, name)
        if size is None:
            size = rms(lengths(self._array, train)) if self._metric.least_share else 0.0
        penalties, ranks = self._protocol.penalties, self._protocol.rank_grid
        (penalty, rank), dev_errors = self._without_dev(), []
        if dev and (errors := self._dev_errors(ridge, design, dev, size)):
            if train.rows.shape[1] > 2:  # Direct maps are many, so they try the ranks at their best penalty alone.
                penalties = [penalties[first_best(errors(penalties, ranks[-1:]))[0]]]
            grid = errors(penalties, ranks)
            best = first_best(grid)
            penalty, rank, dev_errors = penalties[best[0]], ranks[best[1]], grid.min(axis=0).tolist()
        return ActionMap(ridge.fit(penalty, rank).merged(), design, penalty, rank, len(train), dev_errors)

    def refit(
        self, train: Moves, penalty: float, rank: Rank, order: Array | None = None, weights: Floats | None = None
    ) -> ActionMap:
        """Fit a map with a given penalty and rank. `order` shuffles the displacements among the starts."""
        design, spectrum = self._basis(train, weights)
        targets = displacements(self._array, train if order is None else train[order])
        return ActionMap(Ridge.of(spectrum, targets).fit(penalty, rank).merged(), design, penalty, rank, len(train))

    def growing(self, train: Moves, counts: Iterable[int], penalty: float, rank: Rank) -> Iterator[ActionMap]:
        """Fit a map on each of these rising counts of the first walks, at `penalty` over the count.

        Where the walks outnumber the columns, each fit adds only its further walks to the sums of the last.
        """
        sums: list[Moments] = []
        for count in counts:
            kept, own = train[:count], penalty / count
            if train.inputs is not None or count <= self._array.shape[1]:
                yield self.refit(kept, own, rank)
                continue
            if len(more := kept[int(sums[0].count) if sums else 0 :]):
                further = Moments.of(Matrix.of(self._array, more.start), displacements(self._array, more))
                sums = [Moments.joined([*sums, further])]
            if rank is None and (solved := full_rank_fit(sums[0], own)):
                yield ActionMap(solved, None, own, rank, count)
            else:
                ridge = Ridge.of_moments(self.spectrum(kept.start, sums[0]), sums[0])
                yield ActionMap(ridge.fit(own, rank), None, own, rank, count)

    def translation(self, train: Moves, mean: Floats | None = None) -> ActionMap:
        """Fit the map that adds the mean displacement, or for continuous actions one that is linear in the action.

        That `mean` is computed unless given.
        """
        moved = displacements(self._array, train)
        if (inputs := train.all_inputs) is None:
            width, mean = moved.width, moved.mean() if mean is None else mean
            constant = Affine(np.zeros(width), np.zeros((width, 0)), np.zeros((0, width)), mean)
            return ActionMap(constant, rank=0, rows=len(train))
        design = Design.of(Matrix.of(self._array, train.start), inputs, with_state=False)
        ridge = Ridge.of(Spectrum.of(Matrix.of(design(inputs, inputs))), moved)
        return ActionMap(ridge.fit(_TRANSLATION_PENALTY), design, _TRANSLATION_PENALTY, None, len(train))

    def _without_dev(self) -> tuple[float, Rank]:
        """The penalty and rank to use where no `dev` walk can choose them."""
        penalty = min(self._protocol.penalties, key=lambda p: abs(np.log(p / PENALTY_WITHOUT_DEV)))
        return penalty, self._protocol.rank_grid[-1]

    def _basis(self, train: Moves, weights: Floats | None = None) -> tuple[Design | None, Basis]:
        """The design (for continuous actions) and a basis of these walks' regression inputs."""
        starts = Matrix.of(self._array, train.start)
        if (inputs := train.all_inputs) is None:
            return None, self.spectrum(train.start) if weights is None else Spectrum.of(starts, weights)
        if weights is None and self._designed and self._designed[0] is train:
            return self._designed[1:]
        design = Design.of(starts, inputs, with_state=True)
        basis = _designed_basis(design, starts, inputs, weights)
        self._designed = (train, design, basis) if weights is None else None
        return design, basis

    def _noisy(self, targets: Matrix, spectrum: Spectrum, name: str) -> Matrix:
        """The training targets plus the protocol's `target_noise`, which lies in the span of the starts."""
        if not self._protocol.target_noise:
            return targets
        rng = stream(self._seed, "target-noise", name)
        spread = self._protocol.target_noise * np.sqrt(spectrum.scale / targets.rows)

        def read(block: slice) -> Floats:
            """One block of the targets, with noise added."""
            clean = targets.read(block)
            return clean + spread * (rng.standard_normal(clean.shape) @ spectrum.axes @ spectrum.axes.T)

        return Matrix(targets.rows, targets.width, read)

    def _dev_errors(self, ridge: Ridge, design: Design | None, dev: Sample, size: float) -> Errors | None:
        """A function that gives the `dev` error of each penalty at each rank. None if no `dev` walk counts."""
        array, moves = dev
        if len(moves) > Bounds.dev_walks:
            moves = moves[np.sort(stream(self._seed, "dev-sample").permutation(len(moves))[: Bounds.dev_walks])]
        moved = self._metric.divisors(lengths(array, moves), size=size)
        kept = self._metric.counts(moved)
        moves, moved = moves[kept], moved[kept]
        blocks, cells = [], len(self._protocol.penalties) * len(self._protocol.ranks)
        for block in row_blocks(len(moves), max(ridge.spectrum.rows.width, array.shape[1], cells)):
            h, inputs = take(array, moves.start[block]), moves[block].all_inputs
            features = h if design is None or inputs is None else design(h, inputs)
            blocks.append((ridge.errors_on(features, take(array, moves.target[block]) - h), moved[block]))

        def grid(penalties: Sequence[float], ranks: Sequence[Rank]) -> Floats:
            """The `dev` errors, as (penalties, ranks)."""
            losses = [self._metric.losses(np.sqrt(squares(penalties, ranks)), own) for squares, own in blocks]
            return self._metric.finish(np.concatenate(losses, axis=-1).mean(axis=-1))

        return grid if len(moves) else None


def _designed_basis(design: Design, starts: Matrix, inputs: Floats, weights: Floats | None) -> Basis:
    """The cheapest basis of a design's features at these starts and actions."""
    width = design(starts.read(slice(0, 1)), inputs[:1]).shape[1]
    features = Matrix(starts.rows, width, lambda block: design(starts.read(block), inputs[block]))
    # A map that is written out in full is the smaller only if its features' rank exceeds its width.
    if weights is not None or min(features.rows - 1, width) <= starts.width:
        return Spectrum.of(features, weights)
    if features.rows <= width:
        products = partial(design.products, starts.whole(), inputs)
        return Tridiagonal.of_products(features, products(), products) or Spectrum.of(features)
    moments = Moments.of(features)
    return Tridiagonal.of_scatter(features, moments) or Spectrum.of_moments(features, moments)
