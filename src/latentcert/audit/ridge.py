"""Ridge regression on tall matrices, the affine maps that it gives, and how far rounding alone can move them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy.linalg

from latentcert.audit.findings import Findings
from latentcert.checks.arrays import Array, Floats, Json, row_blocks

Affine = Callable[[Floats], Floats]
# Each refit has three trials, with its sums disturbed at the level of rounding and its cut-offs times these factors.
# Trial 0 is the refit itself. How far the others land from it is the slack that a stored fit is given.
CUT_FACTORS = (1.0, 0.6, 1.6)
_DISTURBANCE = 1e-15
_MARGIN = 10.0
_FAINT = 1e-8
"""An eigenvalue under this share of the largest marks nearly collinear data."""
_CLEAR = 1e-6
_MOST_GAIN = 10.0


def small_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices over rows, small enough for the processor's cache and large enough for a matrix product."""
    return row_blocks(rows, max(width, min(8 * width, 4096)))


@dataclass(frozen=True)
class Tall:
    """A tall matrix that is read a block of rows at a time, in float64."""

    rows: int
    width: int
    read: Callable[[slice], Floats]

    def blocks(self, beside: int = 0) -> Iterator[tuple[slice, Floats]]:
        """Yields each block's slice and rows. `beside` is the width of whatever else is made for each row."""
        return ((rows, self.read(rows)) for rows in small_blocks(self.rows, max(self.width, beside)))

    def mean(self) -> Floats:
        """The mean of the matrix's rows."""
        # Summing departures from one row keeps a constant column exactly constant.
        first = self.read(slice(0, 1))[0]
        return first + sum((block - first).sum(axis=0) for _, block in self.blocks()) / self.rows

    def mean_square(self, about: Floats | float = 0.0) -> float:
        """The rows' mean squared distance from a point, by default the origin."""
        return float(sum(squares(block - about).sum() for _, block in self.blocks())) / self.rows


def take(array: Array, rows: Array | slice) -> Floats:
    """Reads some rows of an array as float64."""
    return array[rows].astype(np.float64)


def rows_of(array: Array, rows: Array) -> Tall:
    """Some rows of an array, as a tall matrix that is not yet read."""
    return Tall(len(rows), array.shape[1], lambda block: take(array, rows[block]))


def squares(rows: Floats) -> Floats:
    """Each row's squared length."""
    return np.einsum("ij,ij->i", rows, rows)


def norms(rows: Floats) -> Floats:
    """Each row's length."""
    return np.sqrt(squares(rows))


@dataclass(frozen=True)
class Span:
    """The principal axes of a tall matrix whose eigenvalues count as non-zero, in one trial of rounding."""

    data: Tall
    mean: Floats
    axes: Floats
    values: Floats
    trial: int

    @property
    def unit(self) -> float:
        """The mean eigenvalue, which is the unit of a ridge penalty."""
        return float(self.values.mean()) if len(self.values) else 0.0

    @property
    def clear(self) -> bool:
        """Whether no axis is dropped or faint, so that sums can be turned between bases without loss."""
        return len(self.values) == self.data.width and bool(self.values.min() > _CLEAR * self.values.max())

    def coordinates(self, rows: Floats) -> Floats:
        """The rows' centred coordinates on the principal axes."""
        return (rows - self.mean) @ self.axes

    def total(self, term: Callable[[slice, Floats], Floats], beside: int = 0) -> Floats:
        """Sums, over the blocks in order, a term that is some matrix times the block's coordinates."""
        # Turning the sum saves turning every row, but would let the rounding of strong axes into faint ones.
        turn_last = len(self.values) > self.data.width / 2 and self.values.min() > _FAINT * self.values.max()
        blocks = self.data.blocks(beside)
        if turn_last:
            return sum(term(rows, block - self.mean) for rows, block in blocks) @ self.axes
        return np.asarray(sum(term(rows, self.coordinates(block)) for rows, block in blocks))


def disturbance(values: Floats, trial: int) -> Floats:
    """Symmetric noise of the size of the rounding in a matrix with these eigenvalues."""
    noise = np.random.default_rng(trial).standard_normal((len(values),) * 2) / np.sqrt(8 * max(len(values), 1))
    return _DISTURBANCE * values.max(initial=0) * (noise + noise.T)


def spans(data: Tall) -> Callable[[int], Span]:
    """Finds a tall matrix's principal axes, and returns the function from a trial of rounding to its `Span`."""
    mean = data.mean()
    if data.rows < data.width:
        _, singular, right = np.linalg.svd(data.read(slice(0, data.rows)) - mean, full_matrices=False)
        values, axes = singular**2, right.T
    else:
        gram = np.zeros((data.width, data.width))
        for _, block in data.blocks():
            centred = block - mean
            gram += centred.T @ centred
        values, axes = np.linalg.eigh(gram)
    return _trials(data, mean, values, axes)


def _trials(data: Tall, mean: Floats, values: Floats, axes: Floats) -> Callable[[int], Span]:
    """The function from a trial of rounding to the `Span` of this eigendecomposition."""

    @cache
    def span(trial: int) -> Span:
        """The span in one trial. Trial 0 is undisturbed."""
        own_values, own_axes = values, axes
        if trial:
            own_values, turn = np.linalg.eigh(np.diag(values) + disturbance(values, trial))
            own_axes = axes @ turn
        keep = own_values > 1e-14 * CUT_FACTORS[trial] * max(own_values.max(), 0)
        return Span(data, mean, own_axes[:, keep], own_values[keep], trial)

    return span


class Ridge:
    """A ridge regression with an intercept, on the principal axes of its inputs, for any penalty."""

    def __init__(self, span: Span, targets: Tall, known: tuple[Floats, Floats] | None = None) -> None:
        """Takes the sums. `targets` is read once, in order, unless the cross-products and their mean are `known`."""
        self.span = span
        self._cross, self.intercept = (span.axes.T @ known[0], known[1]) if known else self._sums(targets)

    def _sums(self, targets: Tall) -> tuple[Floats, Floats]:
        """The centred cross-products of the inputs' coordinates with the targets, and the targets' mean."""
        span = self.span
        shift, total, squared = np.zeros(targets.width), np.zeros(targets.width), np.zeros(1)

        def products(rows: slice, coordinates: Floats) -> Floats:
            """One block's cross-products with the shifted targets, and in the last line with a constant."""
            wanted = targets.read(rows)
            squared[:] += np.vdot(wanted, wanted)
            if not rows.start:
                shift[:] = wanted.mean(axis=0)
            wanted = wanted - shift
            total[:] += wanted.sum(axis=0)
            return np.vstack([wanted.T @ coordinates, coordinates.sum(axis=0)])

        sums = span.total(products, targets.width)
        cross = sums[:-1].T - np.outer(sums[-1], total / targets.rows)
        if span.trial and len(span.values):
            # Rows far from the origin are rounded at the size of their mean, not of their spread.
            offset = np.linalg.norm(span.mean) * np.sqrt(targets.rows / span.values.max())
            noise = np.random.default_rng(span.trial).standard_normal(cross.shape)
            cross += _DISTURBANCE * offset * np.linalg.norm(cross) * noise / np.sqrt(noise.size)
            if span.data.rows <= span.data.width:
                # A fit from the rows' own inner products mixes each faint axis with the one that centring empties.
                mixed = _DISTURBANCE * span.values.max() / np.sqrt(span.values)
                cross += mixed[:, None] * noise * np.sqrt(squared[0] / noise.size)
        return cross, shift + total / targets.rows

    def cross_products(self) -> Floats:
        """The centred cross-products of inputs and targets, in the inputs' own basis."""
        return self.span.axes @ self._cross

    def _divisors(self, penalty: float) -> Floats:
        """The inputs' eigenvalues, with the penalty added."""
        return self.span.values + penalty * self.span.unit

    def weights(self, penalty: float) -> Floats:
        """The regression's weights, from coordinates on the principal axes to the targets."""
        return self._cross / self._divisors(penalty)[:, None]

    def slopes(self, penalty: float) -> Floats:
        """The slope of each target on its fitted values; 1 where those hardly vary."""
        weights = self.weights(penalty)
        fitted = self.span.values @ weights**2
        return np.where(fitted > 1e-12 * self.span.data.rows, np.sum(weights * self._cross, axis=0) / fitted, 1.0)

    def predict(self, coordinates: Floats, penalty: float) -> Floats:
        """The full-rank predictions at these coordinates, without the intercept."""
        return coordinates / self._divisors(penalty) @ self._cross

    def outputs(self, penalty: float, ranks: list[int | None]) -> tuple[Floats, list[int | None]]:
        """The fitted values' leading axes as orthonormal columns, and how many each rank keeps (None for all)."""
        cuts = [rank if rank is not None and rank < min(self._cross.shape) else None for rank in ranks]
        if all(rank is None for rank in cuts):
            return np.empty((len(self.intercept), 0)), cuts
        fitted = np.sqrt(self.span.values)[:, None] * self.weights(penalty)
        energies, left = _leading(fitted @ fitted.T, max(rank or 0 for rank in cuts) + 1)
        clear = np.flatnonzero(-np.diff(energies) > 1e-9 * CUT_FACTORS[self.span.trial] * max(energies[0], 0)) + 1
        kept = [None if rank is None else int(clear[clear <= rank].max(initial=0)) for rank in cuts]
        return np.linalg.qr(fitted.T @ left[:, : max(k or 0 for k in kept)])[0], kept


class Pooled:
    """The sums of several regressions, which give the regression on all their rows without another pass."""

    def __init__(self) -> None:
        """Starts with no rows."""
        self._gram = self._cross = np.zeros(())
        self._parts: list[tuple[int, Floats, Floats]] = []
        self.usable = True

    def add(self, ridge: Ridge) -> None:
        """Adds one regression's sums. One with a faint or dropped axis makes the pool unusable."""
        span = ridge.span
        self.usable = self.usable and span.clear
        if self.usable:
            root = span.axes * np.sqrt(span.values)
            self._gram, self._cross = self._gram + root @ root.T, self._cross + ridge.cross_products()
            self._parts.append((span.data.rows, span.mean, ridge.intercept))

    def sums(self, data: Tall) -> tuple[Callable[[int], Span], tuple[Floats, Floats]]:
        """The spans of `data`, which holds all the pooled rows, and the sums that `Ridge` may take as known."""
        counts, means, intercepts = map(np.array, zip(*self._parts, strict=True))
        mean, intercept = (each[0] + counts @ (each - each[0]) / data.rows for each in (means, intercepts))
        between = (means - mean).T * counts
        values, axes = np.linalg.eigh(self._gram + between @ (means - mean))
        return _trials(data, mean, values, axes), (self._cross + between @ (intercepts - intercept), intercept)


def _leading(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """At least `count` of a symmetric matrix's largest eigenvalues, in falling order, with their vectors."""
    size = len(matrix)
    if size >= max(4 * count, 128):
        with suppress(np.linalg.LinAlgError):
            values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1), check_finite=False)
            # LAPACK may return too few where the last of them is tied.
            if len(values) == count:
                return values[::-1], vectors[:, ::-1]
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


def first_lowest(errors: Floats, slack: Floats | float) -> Array:
    """The places that could be the first within 1e-6 of the lowest error, if each were off by its slack."""
    low, high = errors - slack, errors + slack
    certain = np.flatnonzero(high <= low.min() + 1e-6)
    possible = np.flatnonzero(low <= high.min() + 1e-6)
    return possible[possible <= certain.min(initial=len(low))]


def leeway(compute: Callable[[int], Floats]) -> Floats:
    """How far a result moves between the trials of rounding, with a margin."""
    return _MARGIN * np.max([np.abs(compute(trial) - compute(0)) for trial in range(1, len(CUT_FACTORS))], axis=0)


def behaves_alike(
    stored: Affine, refit: Callable[[int], Affine], span: Span, reach: float, size: float, here: Findings
) -> bool:
    """Whether two affine functions agree on points that pin them down. `size` is that of a typical output.

    Points along the data's axes are judged apart from those along every coordinate, since a fit is far better
    determined where there is data. Further trials are made only if the first does not settle it.
    """

    def gap_on(offsets: Floats) -> float:
        """The two functions' relative gap at these offsets from the mean; infinite if beyond rounding."""
        points = span.mean + offsets
        mine = refit(0)(points)
        gap, scale = np.abs(stored(points) - mine).max(), np.abs(mine).max() + 1e-4 * size
        if gap <= 1e-8 * scale:
            return 0.0
        return gap / scale if gap <= 1e-8 * scale + leeway(lambda trial: refit(trial)(points)).max() else np.inf

    along = (span.axes * np.sqrt(span.values / span.data.rows)).T
    gap = max(gap_on(np.vstack([np.zeros_like(span.mean), along])), gap_on(reach * np.eye(len(span.mean))))
    if 1e-4 < gap < np.inf:
        here.on_trust(
            "Some maps or probes differ from their refits by over 0.01%. Rounding alone can move them that far, "
            "since their data has directions at the edge of its precision."
        )
    return gap < np.inf


@dataclass(frozen=True)
class Design:
    """The means and scales with which a continuous action's map standardises its inputs."""

    state_mean: Floats
    state_scale: Floats
    input_mean: Floats
    input_scale: Floats

    def features(self, states: Floats, inputs: Floats) -> Floats:
        """The standardised state z and action v, with all their products; v alone where the state's scale is 0."""
        v = (inputs - self.input_mean) / self.input_scale
        if not self.state_scale.any():
            return v
        z = (states - self.state_mean) / self.state_scale
        return np.hstack([z, v, *(column[:, None] * z for column in v.T)])


@dataclass(frozen=True)
class Map:
    """The affine map h + (x − centre) · left · right + bias, where x is h or the features of its `design`."""

    centre: Floats
    left: Floats
    right: Floats | None
    bias: Floats
    design: Design | None = None

    def displacement(self, features: Floats) -> Floats:
        """The step that the map adds, given its input features."""
        inner = (features - self.centre) @ self.left
        return (inner if self.right is None else inner @ self.right) + self.bias

    def merged(self) -> "Map":
        """This map with its two factors multiplied out, if that is cheaper to apply and about as exact."""
        if self.right is None or len(self.left) * self.right.shape[1] >= self.left.size + self.right.size:
            return self
        if np.linalg.norm(self.left) * np.linalg.norm(self.right) > _MOST_GAIN * len(self.left):
            return self
        return replace(self, left=self.left @ self.right, right=None)

    def __call__(self, states: Floats, inputs: Floats | None = None) -> Floats:
        """Applies the map to representations, with their action vectors if it is continuous."""
        if self.design is None or inputs is None:
            return states + self.displacement(states)
        return states + self.displacement(self.design.features(states, inputs))


def stored_map(entry: Json, arrays: dict[str, Array]) -> Map:
    """Reads a map from its entry in the fitted bundle's facts."""
    design = entry["design"] and Design(**{key: arrays[name] for key, name in entry["design"].items()})
    return Map(**{key: arrays[name] for key, name in entry["displacement"].items()}, design=design)
