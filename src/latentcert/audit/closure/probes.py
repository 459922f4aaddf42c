"""Refits the state probe and its control, and reads states with them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse

from latentcert.audit.cell import Cell
from latentcert.audit.closure.forest import Forest
from latentcert.audit.closure.ridge import Ridge, Source, Span, behaves_alike, rows_of, spans
from latentcert.audit.figures import Near
from latentcert.audit.findings import Findings
from latentcert.audit.inference import stream
from latentcert.schema.base import Array, Floats

_PENALTIES = (1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass(frozen=True)
class Probe:
    centre: Floats
    weights: Floats
    bias: Floats
    labels: Array | None

    def scores(self, points: Floats) -> Floats:
        return (points - self.centre) @ self.weights + self.bias

    def blur(self, points: Floats) -> Floats:
        """How far rounding, in the points or in the sums, could move each row's scores."""
        size = np.linalg.norm(points, axis=1) + np.linalg.norm(self.centre)
        return 1e-12 * (size * np.linalg.norm(self.weights, axis=0).max() + np.abs(self.bias).max())

    def read(self, points: Floats, claimed: Array | None = None) -> Array:
        """A claimed label stands where it ties with the best up to rounding."""
        scores = self.scores(points)
        if self.labels is None:
            return scores
        best = self.labels[scores.argmax(axis=1)]
        if claimed is None:
            return best
        tied = scores >= (scores.max(axis=1) - self.blur(points))[:, None]
        return np.where((tied & (self.labels == claimed[:, None])).any(axis=1), claimed, best)


def score(states: Array, reads: Array) -> float | None:
    """Accuracy, or R² over the columns that vary."""
    if not len(states):
        return None
    if states.ndim == 1:
        return float(np.mean(states == reads))
    varies = np.ptp(states, axis=0) > 0
    missed = np.sum((states - reads)[:, varies] ** 2, axis=0) / (len(states) * states[:, varies].var(axis=0))
    return Near(1 - missed.mean(), 1e-12) if varies.any() else None


def read_rows(probe: Probe, site: Array, rows: Array, claimed: Array | None = None) -> Array:
    reads = [probe.read(np.empty((0, site.shape[1])))]
    for block, points in rows_of(site, rows).blocks(len(probe.bias)):
        reads.append(probe.read(points, None if claimed is None else claimed[block]))
    return np.concatenate(reads)


def _discriminant(span: Span, states: Array) -> Callable[[float], Probe]:
    labels, index, counts = np.unique(states, return_inverse=True, return_counts=True)
    members = sparse.csc_array((1 / counts[index], (index, np.arange(len(index)))))
    means = sum(members[:, rows] @ span.coordinates(block) for rows, block in span.source.blocks())
    within = np.diag(span.values) - means.T @ (counts[:, None] * means)
    if span.trial:
        noise = np.random.default_rng(span.trial).standard_normal(within.shape) / np.sqrt(8 * len(within) + 1)
        within += 1e-15 * span.values.max(initial=0) * (noise + noise.T)
    values, axes = np.linalg.eigh(within)

    def probe(penalty: float) -> Probe:
        weights = axes @ (axes.T @ means.T / (values + penalty * span.unit)[:, None])
        return Probe(span.mean, span.axes @ weights, -np.sum(means.T * weights, axis=0) / 2, labels)

    return probe


def _regression(span: Span, states: Floats) -> Callable[[float], Probe]:
    ridge = Ridge(span, Source(len(states), states.shape[1], lambda rows: states[rows]))
    return lambda penalty: Probe(span.mean, span.axes @ ridge.weights(penalty), ridge.intercept, None)


def dev_range(probe: Probe, penalty: float, dev: Forest, site: Array) -> tuple[float, float] | None:
    """The least and the most that the probe could score on dev, if near ties fell either way."""
    rows = np.flatnonzero(dev.plain)
    if dev.states is None or not len(rows):
        return None
    states = dev.states[rows]
    if probe.labels is None:
        found = score(states, read_rows(probe, site, rows))
        doubt = 1e-9 + 1e-15 / penalty
        return None if found is None else (found - doubt * (2 - found), found + doubt * (2 - found))
    least = most = 0
    for block, points in rows_of(site, rows).blocks(len(probe.bias)):
        scores = probe.scores(points)
        blur = probe.blur(points) + 1e-14 / penalty * np.abs(scores).max(axis=1)
        tied = scores >= (scores.max(axis=1) - blur)[:, None]
        right = (tied & (probe.labels == states[block, None])).any(axis=1)
        least, most = least + np.sum(right & (tied.sum(axis=1) == 1)), most + np.sum(right)
    return least / len(rows), most / len(rows)


def _choices(ranges: list[tuple[float, float] | None]) -> list[float]:
    known = [each for each in ranges if each is not None]
    if not known:
        return [1e-3]
    low, high = np.array(known).T
    certain, possible = np.flatnonzero(low >= high.max() - 1e-6), np.flatnonzero(high >= low.max() - 1e-6)
    return [_PENALTIES[place] for place in possible[possible >= certain.max(initial=0)]]


def check_probes(cell: Cell, name: str, train: Forest, dev: Forest, here: Findings) -> dict[str, Probe]:
    fitted = cell.bundle("fitted")
    facts, rows = fitted.facts["sites"][name], np.flatnonzero(train.plain)
    if train.states is None:
        here.require(not facts["probes"], "holds probes, though there is no state to read")
        return {}
    span = spans(rows_of(train.site(name), rows))
    order = stream(cell.seed, "permuted-labels").permutation(len(rows))
    probes = {}
    for kind, states in (("true", train.states[rows]), ("permuted", train.states[rows[order]])):
        stored = Probe(**{key: array and fitted.arrays[array] for key, array in facts["probes"][kind].items()})
        about = here.about(f"the {kind} probe")
        with here.verifying("Probes refitted from train, with their selection on dev: {}."):
            probes[kind] = _settle(stored, facts["probe_penalties"][kind], span, states, dev, dev.site(name), about)
    return probes


def _settle(
    stored: Probe, penalty: float, span: Callable[[int], Span], states: Array, dev: Forest, site: Array, here: Findings
) -> Probe:
    fit = cache(lambda trial: (_discriminant if states.ndim == 1 else _regression)(span(trial), states))
    allowed = _choices([dev_range(fit(0)(each), each, dev, site) for each in _PENALTIES])
    if not here.require(penalty in allowed, f"has the penalty {penalty}, but dev selects {allowed[-1]}"):
        return fit(0)(allowed[-1])
    mine = fit(0)(penalty)
    reach = np.sqrt(span(0).values.sum() / len(states)) or 1.0
    size = np.abs(states).max() if mine.labels is None else 0.0
    same = np.array_equal(np.asarray(stored.labels), np.asarray(mine.labels)) and behaves_alike(
        stored.scores, lambda trial: fit(trial)(penalty).scores, span(0), reach, size
    )
    return stored if here.require(same, "does not behave as its refit on train does") else mine
