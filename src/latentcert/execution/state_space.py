"""The state-space executor: a few hidden states that the input drives, read out with weights that depend on θ.

Each *mode* is a state that leaks, perhaps faster while an input is on, and perhaps swings. All entities share the
modes, so only their few rates need a search, and the readout is least squares. It never feeds an observation back, so
it needs no history, and it has too few parameters to learn the fitting words by heart.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.execution.parts import Script

MOST_MODES = 4
_MOST_ROWS, _MOST_TARGETS, _MOST_TRIES = 600, 6, 15
"""The search for modes sees so many steps and principal targets, and takes so many steps of its own."""
_STARTS = 7
_UNSCORED_WEIGHT = 0.3
_PENALTY = 1e-7
_ENTITIES_A_TERM = 4
_FASTEST = 5.0
"""A state that leaks at this rate keeps under 1% from one step to the next."""

Mode = tuple[float, ...]
"""The log of its leak a step; its turn a step in radians; and for each input, the log of the leak that a unit adds."""
_NO_GATE = -np.inf


def terms(theta: Floats, count: int) -> Floats:
    """The first `count` of 1, each coordinate of θ, and each product of two: (n, rank) → (n, count)."""
    left, right = np.triu_indices(theta.shape[1])
    return np.column_stack([np.ones(len(theta)), theta, theta[:, left] * theta[:, right]])[:, :count]


def readout_terms(executor: Mapping[str, Array], script: Script) -> Floats:
    """What each of the `terms` of θ adds to the standardised response to a script: (terms, width)."""
    drive = _Drive(script, executor["rest"], executor["scale"], executor["mixing"])
    design = drive.design([tuple(mode) for mode in executor["modes"]])[drive.scored]
    return np.einsum("sc,cjd->jsd", design, executor["weights"]).reshape(executor["weights"].shape[1], -1)


def candidates(script: Script, observed: Sequence[Floats], theta: Floats) -> Iterator[dict[str, Array]]:
    """Fit state-space executors of growing size, and yield the arrays of each, for `dev` to choose from.

    `observed` has the training entities' standardised observations of each word, (entities, steps + 1, observables).
    """
    actions = np.vstack(script.actions)
    rest = np.median(actions[np.concatenate(script.scored)], axis=0)
    scale = np.abs(actions - rest).max(axis=0)
    scale[scale == 0] = 1
    values, rank = np.concatenate(observed, axis=1), theta.shape[1]
    counts = [rank + 1]
    if len(theta) >= _ENTITIES_A_TERM * (quadratic := (rank + 1) * (rank + 2) // 2):
        counts.append(quadratic)
    # Every entity has the same steps, so their observations can first be reduced to one course for each term of θ.
    courses = [np.einsum("jn,nsd->sjd", np.linalg.pinv(terms(theta, count)), values) for count in counts]
    drives = [_Drive(script, rest, scale, mixing) for mixing in _mixings((actions - rest) / scale)]
    searches = [_Search(drive, gated, courses[0]).grow() for gated in (False, True) for drive in drives]
    for grown in zip(*searches, strict=True):
        for drive, modes in zip(drives * 2, grown, strict=True):
            design = drive.design(modes) * drive.weights
            for course in courses:
                weights = _ridge(design, course.reshape(len(design), -1) * drive.weights)
                units = {"rest": rest, "scale": scale, "mixing": drive.mixing}
                yield units | {"modes": np.array(modes), "weights": weights.reshape(-1, *course.shape[1:])}


def _shapes(inputs: Floats) -> Floats:
    """Each input, its size, and its signed square, side by side. All are zero at rest."""
    return np.concatenate([inputs, np.abs(inputs), inputs * np.abs(inputs)], axis=-1)


def _mixings(inputs: Floats) -> list[Floats]:
    """Matrices that mix the `_shapes` of the inputs into drives: the inputs alone, and all shapes that differ here."""
    plain = np.eye(3 * inputs.shape[1], inputs.shape[1])
    curved = scipy.linalg.orth(_shapes(np.unique(inputs, axis=0)).T, rcond=1e-6)
    return [plain, curved] if curved.shape[1] > np.linalg.matrix_rank(inputs) else [plain]


def _ridge(design: Floats, targets: Floats) -> Floats:
    """Least-squares weights (columns, targets), with a slight penalty that keeps twin columns from cancelling."""
    gram = design.T @ design
    return np.asarray(np.linalg.solve(gram + np.diag(_PENALTY * gram.diagonal() + 1e-30), design.T @ targets), float)


class _Drive:
    """The inputs of a script, and the course of any mode under them. Rows are the words' steps, from step 0."""

    def __init__(self, script: Script, rest: Floats, scale: Floats, mixing: Floats) -> None:
        lengths = np.array([len(actions) for actions in script.actions])
        inputs = np.zeros((lengths.max() + 1, len(lengths), len(rest)))
        for word, actions in enumerate(script.actions):
            inputs[1 : len(actions) + 1, word] = (actions - rest) / scale
        self.mixing, self.longest, self._sizes = mixing, int(lengths.max()), np.abs(inputs)
        # The last drive is a kick at step 0, for a system that does not start in balance.
        kick = np.zeros((*inputs.shape[:2], 1))
        kick[0] = 1
        self._drives = np.concatenate([_shapes(inputs) @ mixing, kick], axis=2)
        self._words, self._steps = np.nonzero(np.arange(len(inputs)) <= lengths[:, None])
        self._direct = np.column_stack([np.ones(len(self._steps)), self._drives[self._steps, self._words, :-1]])
        self.scored = np.concatenate([np.pad(marks, (1, 0)) for marks in script.scored])
        self.weights = np.where(self.scored, 1.0, _UNSCORED_WEIGHT)[:, None]

    @property
    def inputs(self) -> int:
        """The number of the action's components."""
        return self._sizes.shape[2]

    def course(self, mode: Mode) -> Floats:
        """A mode's state under each drive, s ← s · exp(−leak − gates · |u| + i · turn) + drive: (rows, columns)."""
        leak, turn, *gates = mode
        kept = np.exp(-np.exp(leak) - self._sizes @ np.exp(gates) + (1j * turn if turn else 0))[..., None]
        states = self._drives.astype(kept.dtype)
        for step in range(1, len(states)):
            states[step] += kept[step] * states[step - 1]
        rows = states[self._steps, self._words]
        return np.hstack([rows.real, rows.imag]) if turn else rows

    def design(self, modes: Sequence[Mode]) -> Floats:
        """All that the readout sees at each row: a constant, the drives themselves, and the modes' states."""
        return np.hstack([self._direct, *map(self.course, modes)])


@dataclass
class _Search:
    """Finds the modes under which a least-squares readout follows the training courses best."""

    drive: _Drive
    gated: bool
    courses: Floats
    """(rows, terms, observables)"""

    def __post_init__(self) -> None:
        """Keep an even sample of the rows, and the leading principal targets."""
        drive = self.drive
        rows = evenly_spaced(len(self.courses), _MOST_ROWS)
        weights = drive.weights[rows]
        left, sizes, _ = np.linalg.svd(self.courses[rows].reshape(len(rows), -1) * weights, full_matrices=False)
        self._targets = (left * sizes)[:, :_MOST_TARGETS] / np.linalg.norm(sizes)
        self._direct = drive.design([])[rows] * weights
        # A numerical derivative moves one mode at a time, so the others' courses are known.
        self._course: Callable[[Mode], Floats] = lru_cache(4 * MOST_MODES)(lambda m: drive.course(m)[rows] * weights)

    def grow(self) -> Iterator[list[Mode]]:
        """Yield the best single mode, then the best two, and so on. Each new mode may leak, or also swing."""
        rates = np.geomspace(0.3 / self.drive.longest, 2.0, _STARTS)
        gates = [[gate] * self.drive.inputs for gate in (np.log(rates[1::2]) if self.gated else [_NO_GATE])]
        leaking = [(np.log(rate), 0.0, *gate) for rate in rates for gate in gates]
        turns = np.geomspace(1 / self.drive.longest, 2.5, 2 * _STARTS)
        swinging = [(np.log(turn / 4), turn, *gates[0]) for turn in turns]
        modes: list[Mode] = []
        for _ in range(MOST_MODES):
            tried = [self._refined(min(([*modes, m] for m in new), key=self._error)) for new in (leaking, swinging)]
            # A swing has twice the weights, so it must do twice as well.
            modes = tried[2 * self._error(tried[1]) < self._error(tried[0])]
            yield modes

    def _misses(self, modes: Sequence[Mode]) -> Floats:
        """What the best readout of these modes misses of each target, flattened."""
        design = np.hstack([self._direct, *map(self._course, modes)])
        return (design @ _ridge(design, self._targets) - self._targets).ravel()

    def _error(self, modes: Sequence[Mode]) -> float:
        """The share of the targets' squares that the best readout of these modes misses."""
        return float(np.square(self._misses(modes)).sum())

    def _refined(self, modes: list[Mode]) -> list[Mode]:
        """The nearest best rates of all these modes together. A mode with no turn or no gate stays without."""
        start = np.array(modes)
        free = np.isfinite(start)
        free[:, 1] = start[:, 1] != 0
        low, high = np.full_like(start, np.log(1e-3 / self.drive.longest)), np.full_like(start, np.log(_FASTEST))
        low[:, 1], high[:, 1] = 1e-2 / self.drive.longest, np.pi

        def with_rates(rates: Floats) -> list[Mode]:
            """The modes with these in place of their free rates."""
            moved = start.copy()
            moved[free] = rates
            return [tuple(mode) for mode in moved.tolist()]

        found = scipy.optimize.least_squares(
            lambda rates: self._misses(with_rates(rates)),
            start[free],
            bounds=(low[free], high[free]),
            ftol=1e-2,
            gtol=1e-12,
            max_nfev=_MOST_TRIES,
        )
        return with_rates(found.x)
