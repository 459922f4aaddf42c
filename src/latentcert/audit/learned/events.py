"""The events over training, and the H5 figures, from a sweep's cells."""

import numpy as np
from scipy.stats import rankdata

from latentcert.audit.cell import Outcome, Summary
from latentcert.audit.digests import json_digest
from latentcert.audit.figures import Near, Stage
from latentcert.audit.inference import stream
from latentcert.audit.learned.measures import examples, shape, steps
from latentcert.checks.arrays import Floats, Json
from latentcert.checks.records import Verdict

_NEEDED = ("one_step.nrmse", "composition.nrmse", "learned.incoherence", "learned.endpoints")
_RECIPE = ("batch", "learning_rate", "weight_decay", "supervise", "length")


def _time(cell: Outcome) -> int:
    return examples(cell.identity["source"])


def _true(cell: Outcome) -> dict[str, bool]:
    source = cell.identity["source"]

    def reaches(metric: str, threshold: str) -> bool:
        return cell.figure(metric) >= source[threshold] if metric in cell.metrics else False

    longer = source["event_longer"]
    if longer is None:
        longer = source["world"] == "z11" and not cell.identity["inputs"].get("table")
    tests = [f"learned.{test}{end}" for test in source["event_tests"] for end in (("", ".longer") if longer else ("",))]
    able = all(reaches(test, "event_accuracy") for test in tests) and reaches("probe.accuracy", "event_probe")
    closed = all(cell.claims[claim].verdict == Verdict.SUPPORTED for claim in ("one_step", "composition"))
    return {
        "E": able,
        "D": reaches("learned.pairs", "event_order"),
        "J": reaches("learned.chart", "event_chart"),
        "K": able and closed and _time(cell) > 0,
    }


def _name(cell: Outcome) -> str:
    settings = {axis: value for axis, value in cell.settings.items() if axis != "source.checkpoint"}
    settings.setdefault("seed", cell.identity["seed"])
    return ", ".join(f"{axis.removeprefix('source.')}={value}" for axis, value in settings.items())


def learned_summary(cells: list[Outcome]) -> Summary:
    grouped: dict[str, list[Outcome]] = {}
    for cell in cells:
        shared = [cell.identity[key] for key in ("seed", "protocol", "gates")]
        grouped.setdefault(json_digest([*shared, cell.identity["source"] | {"checkpoint": None}]), []).append(cell)
    times: dict[str, dict[str, float | None]] = {event: {} for event in "EDJK"}
    trajectories = []
    for members in grouped.values():
        by_time = {_time(cell): cell for cell in reversed(members)}
        trajectories.append([by_time[time] for time in sorted(by_time)])
        if any(cell.identity["primary"] for cell in members) and not members[0].identity["source"]["control"]:
            for event, found in times.items():
                found[_name(members[0])] = _onset(event, trajectories[-1])
    events = {}
    for event, found in times.items():
        reached = [time for time in found.values() if time is not None]
        last = max(reached) if reached and len(reached) == len(found) else None
        events[event] = {"status": "RIGHT_CENSORED" if last is None else "OBSERVED", "time": last, "replicates": found}

    figures = Stage()
    points = [c for each in trajectories for c in each if _time(c) > 0 and all(name in c.metrics for name in _NEEDED)]
    for scope, chosen in (("all", points), ("eligible", [cell for cell in points if _true(cell)["E"]])):
        _h5(figures, f"h5.{scope}", chosen, cells[0].identity["seed"])
    return Summary(figures.metrics, events)


def _onset(event: str, trajectory: list[Outcome]) -> float | None:
    onset = None
    for cell in reversed(trajectory):
        if not _true(cell)[event]:
            break
        onset = _time(cell)
    return onset


def _training(cell: Outcome) -> Json:
    source = cell.identity["source"]
    world = cell.identity["inputs"].get("table") or source["world"]
    return json_digest([cell.identity["seed"], world, shape(source), steps(source), [source[key] for key in _RECIPE]])


def _h5(figures: Stage, prefix: str, points: list[Outcome], seed: int) -> None:
    members: dict[str, list[list[float]]] = {}
    for cell in points:
        errors = [cell.figure(name) for name in (*_NEEDED[:2], "inverse.nrmse") if name in cell.metrics]
        point = [float(np.mean(errors)), cell.figure(_NEEDED[2]), np.log(_time(cell)), cell.figure(_NEEDED[3])]
        members.setdefault(_training(cell), []).append(point)
    clusters = [np.array(each) for each in members.values()]
    figures.measure(f"{prefix}.checkpoints", len(points))
    figures.measure(f"{prefix}.trajectories", len(clusters))
    if not clusters or (rho := _partial_spearman(np.concatenate(clusters))) is None:
        return
    figures.measure(f"{prefix}.rho", Near(rho, 1e-9))
    if len(clusters) < 2:
        return
    draws = np.sort(stream(seed, "h5").integers(len(clusters), size=(2000, len(clusters))), axis=1)
    distinct, counts = np.unique(draws, axis=0, return_counts=True)
    pooled = [_partial_spearman(np.concatenate([clusters[number] for number in draw])) for draw in distinct]
    if kept := [rho for rho, count in zip(pooled, counts, strict=True) if rho is not None for _ in range(count)]:
        for bound, value in zip(("low", "high"), np.percentile(kept, [2.5, 97.5]), strict=True):
            figures.measure(f"{prefix}.{bound}", Near(value, 1e-9))


def _partial_spearman(points: Floats) -> float | None:
    if len(np.unique(points, axis=0)) < 6:
        return None
    ranks = rankdata(points, axis=0)
    held_fixed = np.column_stack([np.ones(len(ranks)), ranks[:, 2:]])
    residuals = ranks[:, :2] - held_fixed @ np.linalg.lstsq(held_fixed, ranks[:, :2])[0]
    norms = np.linalg.norm(residuals, axis=0)
    if (norms <= 1e-10 * np.linalg.norm(ranks[:, :2], axis=0)).any():
        return None
    return float(residuals[:, 0] @ residuals[:, 1] / norms.prod())
