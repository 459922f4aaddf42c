"""The metrics that a sweep of the exact carrier adds."""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

from latentcert.audit.cell import Outcome, Summary
from latentcert.audit.figures import Near, Stage
from latentcert.checks.arrays import Json
from latentcert.checks.records import Verdict

_PASSING = ("one_step", "composition", "commutativity", "inverse", "closure")
_CURVES = {"one_step": "one_step.nrmse", "two_step": "composition.nrmse"}
_REPRODUCED = (*_CURVES.values(), "inverse.nrmse", "commutativity.auroc", "probe.accuracy")


def _source(cell: Outcome, key: str) -> Json:
    return cell.identity["source"][key]


def _noise(cell: Outcome) -> float:
    return cell.identity["protocol"]["target_noise"]


def _replicate(cell: Outcome) -> Json:
    return cell.identity["seed"], _source(cell, "fold"), _source(cell, "embedding")


def _passed(cells: list[Outcome]) -> float | None:
    passing = [all(cell.claims[name].verdict == Verdict.SUPPORTED for name in _PASSING) for cell in cells]
    return float(np.mean(passing)) if cells else None


def carrier_summary(cells: list[Outcome]) -> Summary:
    found, opened = Stage(), [cell for cell in cells if cell.opened]
    folds = [cell for cell in opened if _source(cell, "split") == "folds"]
    for family in ("warp", "conjugacy"):
        members = [cell for cell in folds if _source(cell, "stress") == family]
        _family(found, family, members, lambda cell: _source(cell, "strength"))
    plain = [cell for cell in folds if _source(cell, "stress") == "none"]
    noisy = {_replicate(cell) for cell in plain if _noise(cell)}
    _family(found, "noise", [cell for cell in plain if _replicate(cell) in noisy], _noise)
    found.measure("stress.parity.passed", _passed([cell for cell in opened if _source(cell, "split") == "parity"]))

    firsts: dict[Json, Outcome] = {}
    agreeing = []
    for cell in folds:
        if _source(cell, "stress") == "none" and not _noise(cell):
            first = firsts.setdefault(_replicate(cell)[:2], cell)
            if first is not cell:
                agreeing.append(_reproduces(cell, first))
    found.measure("reproduction.agrees", float(np.mean(agreeing)) if agreeing else None)
    return Summary(found.metrics)


def _family(found: Stage, family: str, cells: list[Outcome], strength: Callable[[Outcome], float]) -> None:
    levels = {level: [cell for cell in cells if strength(cell) == level] for level in sorted(map(strength, cells))}
    if len(levels) < 2:
        return
    for level, members in levels.items():
        found.measure(f"stress.{family}.passed.{level:g}", _passed(members))
    for curve, metric in _CURVES.items():
        points = {}
        for level, members in levels.items():
            if values := [cell.figure(metric) for cell in members if metric in cell.metrics]:
                points[level] = float(np.mean(values) if family == "noise" else np.median(values))
                found.measure(f"stress.{family}.{curve}.{level:g}", points[level])
        if len(set(points.values())) > 1:
            rho = np.corrcoef(rankdata(list(points)), rankdata(list(points.values())))[0, 1]
            found.measure(f"stress.{family}.{curve}.spearman", Near(rho, 1e-12))


def _reproduces(cell: Outcome, first: Outcome) -> bool:
    same = all(claim.verdict == first.claims[name].verdict for name, claim in cell.claims.items())
    pairs = [(cell.metrics.get(name), first.metrics.get(name)) for name in _REPRODUCED]
    return same and all(a is b if a is None or b is None else abs(a - b) <= max(0.05 * abs(b), 1e-6) for a, b in pairs)
