"""What a sweep over checkpoints shows: the events, H5, and figures over training."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from latentcert.builtin.learned.association import h5
from latentcert.builtin.learned.events import EVENTS, Trajectory, charted, event, probed, trajectories
from latentcert.claims.drawing import series
from latentcert.method.contract import Outcome, Summary
from latentcert.schema.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel, Table

_STATES = ["sealed", "does not hold", "holds, and is lost later", "holds from here on"]
_BEHAVIOUR = {
    "endpoints": "learned.endpoints",
    "inverse loops": "learned.loops",
    "equivalent routes": "learned.routes",
    "ordered pairs": "learned.pairs",
    "longer words": "learned.endpoints.longer",
}
_STATE = {"probe": "probe.accuracy", "shared chart": "learned.chart"}
_ERRORS = {"one step": "one_step.nrmse", "two steps": "composition.nrmse", "round trip": "inverse.nrmse"}


def summarise_training(outcomes: Sequence[Outcome]) -> Summary:
    every = trajectories(outcomes)
    association = h5(every)
    summary = Summary(
        events={name: event(name, every) for name in EVENTS},
        metrics={f"h5.{name}": value for name, value in association.metrics.items()},
        diagnostics={"h5": association},
        exhibits=[_onsets(every), _timelines(every), *_curves(every)],
    )
    if controls := sum(not trajectory.counted for trajectory in every):
        summary.notes.append(
            f"The events rest on {len(every) - controls} of {len(every)} trajectories. "
            "The others are capacity controls, or have no primary cell."
        )
    if sealed := sum(not outcome.result.unsealed for outcome in outcomes):
        summary.notes.append(f"{sealed} of {len(outcomes)} cells stayed sealed, and no event counts as true in those.")
    if hollow := sum(charted(outcome) and not probed(outcome) for outcome in outcomes):
        summary.notes.append(
            f"In {hollow} of {len(outcomes)} cells J holds, but the probe does not read the state. J compares "
            "centroids, and those can line up in a model that keeps only the start state."
        )
    return summary


def _onsets(every: Sequence[Trajectory]) -> Table:
    def time(trajectory: Trajectory, name: str) -> int | str:
        return "censored" if (onset := trajectory.onset(name)) is None else int(onset)

    return Table(
        name="event_times",
        title="When each trajectory reached each event",
        caption="Training examples at the first checkpoint from which the event stays true. It began at some time "
        "since the checkpoint before, so close times give no order of emergence.",
        columns=["Trajectory", "Counted", "Last checkpoint", *EVENTS],
        rows=[
            [t.name, "yes" if t.counted else "no", t.checkpoints[-1].source.seen, *(time(t, name) for name in EVENTS)]
            for t in every
        ],
    )


def _timelines(every: Sequence[Trajectory]) -> Figure:
    times = sorted({outcome.source.seen for trajectory in every for outcome in trajectory.checkpoints})

    def row(trajectory: Trajectory, name: str) -> list[float | None]:
        onset, states = trajectory.onset(name), {}
        for outcome in trajectory.checkpoints:
            stays = onset is not None and outcome.source.seen >= onset
            states[outcome.source.seen] = outcome.result.unsealed + EVENTS[name][1](outcome) + stays
        return [states.get(time) for time in times]

    panels: list[Panel] = [
        Grid(
            title=f"{name}: {meaning}",
            rows=[trajectory.name for trajectory in every],
            columns=[f"{time:,}" for time in times],
            values=[row(trajectory, name) for trajectory in every],
            legend=_STATES,
        )
        for name, (meaning, _) in EVENTS.items()
    ]
    caption = "One row a trajectory, and one column a checkpoint, named by its training examples."
    return Figure(name="event_timelines", title="Events over training", caption=caption, panels=panels)


def _curves(every: Sequence[Trajectory]) -> list[Exhibit]:
    """One figure for each set of replicates."""
    families: dict[str, list[Outcome]] = {}
    for trajectory in every:
        axes = trajectory.checkpoints[0].condition
        name = ", ".join(f"{key}={value}" for key, value in axes.items() if key != "source.checkpoint")
        families.setdefault(name, []).extend(o for o in trajectory.checkpoints if o.result.unsealed)
    return [
        Figure(
            name=f"training_{number}",
            title=f"Accuracy and closure over training{f' ({name})' if name else ''}",
            caption="Means over replicates. Errors are on held source states; a low one says nothing until the "
            "model has learned the task.",
            panels=[
                _lines("Behaviour", "accuracy", _BEHAVIOUR, cells, cells[0].source.event_accuracy),
                _lines("State", "accuracy", _STATE, cells, cells[0].source.event_probe),
                _lines("Closure", "NRMSE", _ERRORS, cells, cells[0].gates.one_step_error),
            ],
        )
        for number, (name, cells) in enumerate(families.items(), start=1)
        if len({cell.source.seen for cell in cells}) > 1
    ]


def _lines(title: str, axis: str, metrics: Mapping[str, str], cells: Sequence[Outcome], gate: float) -> Lines:
    times = sorted({cell.source.seen for cell in cells})

    def mean(metric: str, time: int) -> float | None:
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
