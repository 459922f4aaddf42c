"""H5: across checkpoints, does algebraic violation go with behavioural incoherence?"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from latentcert.builtin.learned.events import Trajectory, eligible
from latentcert.method.contract import Outcome
from latentcert.numerics.correlation import spearman
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Floats
from latentcert.schema.certificate import Diagnostic

_ERRORS = ("one_step.nrmse", "composition.nrmse", "inverse.nrmse")
_NEEDED = (*_ERRORS[:2], "learned.incoherence", "learned.endpoints")
# Beyond an intercept and two covariates, fewer points leave next to nothing to correlate.
_LEAST_POINTS = 6
_DRAWS = 2_000
_SCOPES = {"all": "trained checkpoints", "eligible": "checkpoints that pass E"}


def _point(outcome: Outcome) -> list[float]:
    """Violation, incoherence, and the two that are held fixed."""
    metrics = outcome.result.metrics
    violation = fmean(metrics[name] for name in _ERRORS if name in metrics)
    return [violation, metrics["learned.incoherence"], math.log(outcome.source.seen), metrics["learned.endpoints"]]


def _rho(clusters: Sequence[Floats]) -> float | None:
    points = np.concatenate(clusters)
    return spearman(*points.T) if len(np.unique(points, axis=0)) >= _LEAST_POINTS else None


def association(clusters: Sequence[Floats], seed: int) -> dict[str, float]:
    """The partial rank correlation, and its 95% interval over clusters resampled whole. Each is (points, 4)."""
    figures: dict[str, float] = {"checkpoints": sum(map(len, clusters)), "trajectories": len(clusters)}
    if not clusters or (rho := _rho(clusters)) is None:
        return figures
    figures["rho"] = rho
    if len(clusters) > 1:
        draws = np.sort(stream(seed, "h5").integers(len(clusters), size=(_DRAWS, len(clusters))), axis=1)
        distinct, which = np.unique(draws, axis=0, return_inverse=True)
        each = [_rho([clusters[index] for index in draw]) for draw in distinct]
        if defined := [value for index in which.ravel() if (value := each[index]) is not None]:
            figures["low"], figures["high"] = map(float, np.percentile(defined, [2.5, 97.5]))
    return figures


def h5(every: Sequence[Trajectory]) -> Diagnostic:
    metrics: dict[str, float] = {}
    sentences = []
    for scope, words in _SCOPES.items():
        clusters: dict[tuple[int, str], list[list[float]]] = {}
        for o in (outcome for trajectory in every for outcome in trajectory.checkpoints):
            if o.source.seen and all(m in o.result.metrics for m in _NEEDED) and (scope == "all" or eligible(o)):
                # Two sites or protocols of one training run are not independent, so they are drawn together.
                clusters.setdefault((o.seed, o.source.training), []).append(_point(o))
        figures = association([np.array(points) for points in clusters.values()], every[0].checkpoints[0].seed)
        metrics |= {f"{scope}.{name}": value for name, value in figures.items()}
        sentences.append(_sentence(words, figures))
    return Diagnostic(
        status="done" if "all.rho" in metrics else "not_applicable",
        summary="Partial Spearman correlation of violation with incoherence, given examples and accuracy. "
        + " ".join(sentences),
        metrics=metrics,
    )


def _sentence(words: str, figures: dict[str, float]) -> str:
    opening = f"Over {words} ({figures['checkpoints']})"
    if "rho" not in figures:
        return f"{opening} it is undefined: it needs {_LEAST_POINTS} or more, across which both figures vary."
    if "low" not in figures:
        return f"{opening} it is {figures['rho']:.2f}; an interval needs several trajectories."
    return (
        f"{opening} it is {figures['rho']:.2f}, with a 95% interval of {figures['low']:.2f} to {figures['high']:.2f} "
        f"from {figures['trajectories']} trajectories."
    )
