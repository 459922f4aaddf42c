"""The summary of a sweep over checkpoints: when the events E, D, J and K occur, hypothesis H5, and training curves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel, Table, series
from latentcert.checks.records import Verdict
from latentcert.checks.resampling import spearman, stream
from latentcert.method import Outcome, Summary
from latentcert.stored.records import Diagnostic, Event

_CHECKPOINT = "source.checkpoint"

_ERRORS = ("one_step.nrmse", "composition.nrmse", "inverse.nrmse")
_H5_METRICS = (*_ERRORS[:2], "learned.incoherence", "learned.endpoints")
# Beyond an intercept and two covariates, fewer points leave next to nothing to correlate.
_MIN_POINTS = 6
_DRAWS = 2_000
_SCOPES = {"all": "trained checkpoints", "eligible": "checkpoints that pass E"}

_TIMELINE_LEGEND = ["sealed", "does not hold", "holds, and is lost later", "holds from here on"]
_BEHAVIOUR_CURVES = {
    "endpoints": "learned.endpoints",
    "inverse loops": "learned.loops",
    "equivalent routes": "learned.routes",
    "ordered pairs": "learned.pairs",
    "longer words": "learned.endpoints.longer",
}
_STATE_CURVES = {"probe": "probe.accuracy", "shared chart": "learned.chart"}
_ERROR_CURVES = {"one step": "one_step.nrmse", "two steps": "composition.nrmse", "round trip": "inverse.nrmse"}


def summarise_training(outcomes: Sequence[Outcome]) -> Summary:
    """Summarise the cells of a sweep over checkpoints as events, the H5 correlation, exhibits and notes."""
    runs = _trajectories(outcomes)
    diagnostic = _h5(runs)
    summary = Summary(
        events={name: _event(name, runs) for name in EVENTS},
        metrics={f"h5.{name}": value for name, value in diagnostic.metrics.items()},
        diagnostics={"h5": diagnostic},
        exhibits=[_onset_table(runs), _timelines(runs), *_curves(runs)],
    )
    if controls := sum(not trajectory.counted for trajectory in runs):
        summary.notes.append(
            f"The events rest on {len(runs) - controls} of {len(runs)} trajectories. "
            "The others are capacity controls, or have no primary cell."
        )
    if sealed := sum(not outcome.result.unsealed for outcome in outcomes):
        summary.notes.append(f"{sealed} of {len(outcomes)} cells stayed sealed, and no event counts as true in those.")
    if unprobed := sum(_shares_chart(outcome) and not _probe_reads_state(outcome) for outcome in outcomes):
        summary.notes.append(
            f"In {unprobed} of {len(outcomes)} cells J holds, but the probe does not read the state. J compares "
            "centroids, and those can line up in a model that keeps only the start state."
        )
    return summary


def _reaches(outcome: Outcome, metric: str, least: float) -> bool:
    """Whether a cell's metric is at least this value. A sealed or missing metric is not."""
    return metric in outcome.result.metrics and outcome.result.metrics[metric] >= least


def _probe_reads_state(outcome: Outcome) -> bool:
    """Whether the state probe's accuracy at a checkpoint reaches `event_probe`."""
    return _reaches(outcome, "probe.accuracy", outcome.source.event_probe)


def _does_task(outcome: Outcome) -> bool:
    """Whether event E holds at a checkpoint: the behavioural tests and the state probe reach their thresholds."""
    settings = outcome.source
    lengths = ("", ".longer") if settings.needs_longer else ("",)
    tests = [f"learned.{test}{suffix}" for test in settings.event_tests for suffix in lengths]
    able = all(_reaches(outcome, test, settings.event_accuracy) for test in tests)
    return able and _probe_reads_state(outcome)


def _shares_chart(outcome: Outcome) -> bool:
    """Whether event J holds at a checkpoint: the shared chart identifies enough held states."""
    return _reaches(outcome, "learned.chart", outcome.source.event_chart)


def _closes(outcome: Outcome) -> bool:
    """Whether event K holds at a checkpoint: E holds, and `one_step` and `composition` are SUPPORTED.

    An untrained model's errors can be spuriously low, so it never counts.
    """
    passed = all(outcome.result.claims[name].verdict == Verdict.SUPPORTED for name in ("one_step", "composition"))
    return outcome.source.seen > 0 and _does_task(outcome) and passed


EVENTS: dict[str, tuple[str, Callable[[Outcome], bool]]] = {
    "E": ("The model does the task, and a probe reads the state.", _does_task),
    "D": (
        "The model gets both orders of non-commuting actions right.",
        lambda outcome: _reaches(outcome, "learned.pairs", outcome.source.event_order),
    ),
    "J": ("One rigid chart identifies held states after zero, one and two actions.", _shares_chart),
    "K": ("E holds, and affine maps step and compose on held source states.", _closes),
}
"""Each event's meaning, and the test of whether it holds at a checkpoint."""


@dataclass(frozen=True)
class Trajectory:
    """The cells of a sweep that differ in nothing but their checkpoint."""

    name: str
    checkpoints: list[Outcome]
    """One cell for each number of training examples, in rising order."""
    counted: bool
    """Whether the events rest on this trajectory: it has a primary cell, and is no capacity control."""

    def onset(self, _event: str) -> float | None:
        """The training examples at the first checkpoint from which an event stays true, or None if there is none."""
        time = None
        for outcome in reversed(self.checkpoints):
            if not EVENTS[_event][1](outcome):
                break
            time = float(outcome.source.seen)
        return time


def _trajectories(outcomes: Sequence[Outcome]) -> list[Trajectory]:
    """Group a sweep's cells into trajectories, whose cells differ in nothing but their checkpoint."""
    groups: dict[tuple[object, ...], list[Outcome]] = {}
    for o in outcomes:
        source = o.source.model_dump_json(exclude={"checkpoint"})
        groups.setdefault((o.seed, source, o.protocol.model_dump_json(), o.gates.model_dump_json()), []).append(o)
    return [_trajectory(cells) for cells in groups.values()]


def _trajectory(cells: Sequence[Outcome]) -> Trajectory:
    """Make a trajectory of one training run's cells, named by their settings and ordered by checkpoint."""
    axes = {key.removeprefix("source."): v for key, v in cells[0].result.settings.items() if key != _CHECKPOINT}
    # In a short budget, several shares round to one step and so to one model.
    by_examples = {cell.source.seen: cell for cell in cells}
    return Trajectory(
        name=", ".join(f"{key}={value}" for key, value in (axes | {"seed": cells[0].seed}).items()),
        checkpoints=[by_examples[seen] for seen in sorted(by_examples)],
        counted=any(cell.result.primary for cell in cells) and not cells[0].source.control,
    )


def _event(name: str, runs: Sequence[Trajectory]) -> Event:
    """The record of an event: OBSERVED at the latest onset if every counted trajectory has one, else censored."""
    times = {trajectory.name: trajectory.onset(name) for trajectory in runs if trajectory.counted}
    reached = [time for time in times.values() if time is not None]
    observed = len(reached) == len(times) > 0
    return Event(
        status="OBSERVED" if observed else "RIGHT_CENSORED",
        meaning=EVENTS[name][0],
        time=max(reached) if observed else None,
        replicates=times,
    )


def _h5_point(outcome: Outcome) -> list[float]:
    """A checkpoint's four values for H5: mean map error, incoherence, log training examples, and accuracy."""
    metrics = outcome.result.metrics
    violation = fmean(metrics[name] for name in _ERRORS if name in metrics)
    return [violation, metrics["learned.incoherence"], math.log(outcome.source.seen), metrics["learned.endpoints"]]


def _rho(clusters: Sequence[Floats]) -> float | None:
    """The partial Spearman correlation of the pooled clusters' points, or None where it is undefined."""
    points = np.concatenate(clusters)
    return spearman(*points.T) if len(np.unique(points, axis=0)) >= _MIN_POINTS else None


def _association(clusters: Sequence[Floats], seed: int) -> dict[str, float]:
    """The partial Spearman correlation over clusters, each (points, 4), and its 95% interval by cluster bootstrap."""
    figures: dict[str, float] = {"checkpoints": sum(map(len, clusters)), "trajectories": len(clusters)}
    if not clusters or (rho := _rho(clusters)) is None:
        return figures
    figures["rho"] = rho
    if len(clusters) > 1:
        draws = np.sort(stream(seed, "h5").integers(len(clusters), size=(_DRAWS, len(clusters))), axis=1)
        distinct, which = np.unique(draws, axis=0, return_inverse=True)
        each = [_rho([clusters[index] for index in draw]) for draw in distinct]
        resampled = (each[index] for index in which.ravel())
        if defined := [value for value in resampled if value is not None]:
            figures["low"], figures["high"] = map(float, np.percentile(defined, [2.5, 97.5]))
    return figures


def _h5(runs: Sequence[Trajectory]) -> Diagnostic:
    """The diagnostic H5: whether larger map errors go with less coherent answers, at equal training and accuracy."""
    trained = (outcome for trajectory in runs for outcome in trajectory.checkpoints if outcome.source.seen)
    measured = [outcome for outcome in trained if all(name in outcome.result.metrics for name in _H5_METRICS)]
    metrics: dict[str, float] = {}
    sentences = []
    for scope, words in _SCOPES.items():
        clusters: dict[tuple[int, str], list[list[float]]] = {}
        for outcome in measured if scope == "all" else filter(_does_task, measured):
            # Two sites or protocols of one training run are not independent, so they are drawn together.
            clusters.setdefault((outcome.seed, outcome.source.training), []).append(_h5_point(outcome))
        figures = _association([np.array(points) for points in clusters.values()], runs[0].checkpoints[0].seed)
        metrics |= {f"{scope}.{name}": value for name, value in figures.items()}
        sentences.append(_h5_sentence(words, figures))
    return Diagnostic(
        status="done" if "all.rho" in metrics else "not_applicable",
        summary="Partial Spearman correlation of violation with incoherence, given examples and accuracy. "
        + " ".join(sentences),
        metrics=metrics,
    )


def _h5_sentence(words: str, figures: dict[str, float]) -> str:
    """A sentence that reports the H5 correlation over the checkpoints that `words` describes."""
    opening = f"Over {words} ({figures['checkpoints']})"
    if "rho" not in figures:
        return f"{opening} it is undefined: it needs {_MIN_POINTS} or more, across which both figures vary."
    if "low" not in figures:
        return f"{opening} it is {figures['rho']:.2f}; an interval needs several trajectories."
    return (
        f"{opening} it is {figures['rho']:.2f}, with a 95% interval of {figures['low']:.2f} to {figures['high']:.2f} "
        f"from {figures['trajectories']} trajectories."
    )


def _onset_table(runs: Sequence[Trajectory]) -> Table:
    """A table of the training examples at which each trajectory reached each event."""

    def time(trajectory: Trajectory, name: str) -> int | str:
        """The training examples seen at the onset of an event, or "censored" if it has none."""
        onset = trajectory.onset(name)
        return "censored" if onset is None else int(onset)

    return Table(
        name="event_times",
        title="When each trajectory reached each event",
        caption="Training examples at the first checkpoint from which the event stays true. It began at some time "
        "since the checkpoint before, so close times give no order of emergence.",
        columns=["Trajectory", "Counted", "Last checkpoint", *EVENTS],
        rows=[
            [t.name, "yes" if t.counted else "no", t.checkpoints[-1].source.seen, *(time(t, name) for name in EVENTS)]
            for t in runs
        ],
    )


def _timelines(runs: Sequence[Trajectory]) -> Figure:
    """A figure with a grid for each event, which shows at which checkpoints of each trajectory it holds."""
    times = sorted({outcome.source.seen for trajectory in runs for outcome in trajectory.checkpoints})

    def row(trajectory: Trajectory, name: str) -> list[float | None]:
        """For each checkpoint, how many hold: it was unsealed, the event holds, and its onset has come."""
        onset, states = trajectory.onset(name), {}
        for outcome in trajectory.checkpoints:
            stays = onset is not None and outcome.source.seen >= onset
            states[outcome.source.seen] = outcome.result.unsealed + EVENTS[name][1](outcome) + stays
        return [states.get(time) for time in times]

    panels: list[Panel] = [
        Grid(
            title=f"{name}: {meaning}",
            rows=[trajectory.name for trajectory in runs],
            columns=[f"{time:,}" for time in times],
            values=[row(trajectory, name) for trajectory in runs],
            legend=_TIMELINE_LEGEND,
        )
        for name, (meaning, _) in EVENTS.items()
    ]
    caption = "One row a trajectory, and one column a checkpoint, named by its training examples."
    return Figure(name="event_timelines", title="Events over training", caption=caption, panels=panels)


def _curves(runs: Sequence[Trajectory]) -> list[Exhibit]:
    """Figures of accuracy and closure error against training examples, one for each set of replicates."""
    families: dict[str, list[Outcome]] = {}
    for trajectory in runs:
        axes = trajectory.checkpoints[0].condition
        name = ", ".join(f"{key}={value}" for key, value in axes.items() if key != _CHECKPOINT)
        families.setdefault(name, []).extend(o for o in trajectory.checkpoints if o.result.unsealed)
    return [
        Figure(
            name=f"training_{number}",
            title=f"Accuracy and closure over training{f' ({name})' if name else ''}",
            caption="Means over replicates. Errors are on held source states; a low one says nothing until the "
            "model has learned the task.",
            panels=[
                _lines("Behaviour", "accuracy", _BEHAVIOUR_CURVES, cells, cells[0].source.event_accuracy),
                _lines("State", "accuracy", _STATE_CURVES, cells, cells[0].source.event_probe),
                _lines("Closure", "NRMSE", _ERROR_CURVES, cells, cells[0].gates.one_step_error),
            ],
        )
        for number, (name, cells) in enumerate(families.items(), start=1)
        if len({cell.source.seen for cell in cells}) > 1
    ]


def _lines(title: str, axis: str, metrics: Mapping[str, str], cells: Sequence[Outcome], gate: float) -> Lines:
    """A panel that plots some metrics, averaged over replicates, against training examples."""
    times = sorted({cell.source.seen for cell in cells})

    def mean(metric: str, time: int) -> float | None:
        """A metric's mean over the replicates at one checkpoint, or None if any of them lacks it."""
        each = [cell.result.metrics for cell in cells if cell.source.seen == time]
        return fmean(m[metric] for m in each) if all(metric in m for m in each) else None

    drawn = [series(name, [mean(metric, time) for time in times], times) for name, metric in metrics.items()]
    return Lines(
        title=title,
        x_axis="training examples",
        axis=axis,
        series=[each for each in drawn if any(value is not None for value in each.values)],
        gates=[Gate(label="gate", value=gate)],
        log_x=True,
    )
