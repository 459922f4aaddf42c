"""The events E, D, J and K over each trajectory's checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latentcert.builtin.learned.settings import LearnedSettings
from latentcert.method.contract import Outcome
from latentcert.schema.certificate import Event
from latentcert.schema.claim import Verdict

_CHECKPOINT = "source.checkpoint"


def _reaches(outcome: Outcome, metric: str, least: float) -> bool:
    """A figure that is sealed or missing reaches nothing."""
    return metric in outcome.result.metrics and outcome.result.metrics[metric] >= least


def probed(outcome: Outcome) -> bool:
    return _reaches(outcome, "probe.accuracy", outcome.source.event_probe)


def eligible(outcome: Outcome) -> bool:
    settings: LearnedSettings = outcome.source
    lengths = ("", ".longer") if settings.needs_longer else ("",)
    tests = [f"learned.{test}{suffix}" for test in settings.event_tests for suffix in lengths]
    able = all(_reaches(outcome, test, settings.event_accuracy) for test in tests)
    return able and probed(outcome)


def charted(outcome: Outcome) -> bool:
    return _reaches(outcome, "learned.chart", outcome.source.event_chart)


def _closed(outcome: Outcome) -> bool:
    """An untrained model's errors can be spuriously low, so it is barred whatever the thresholds are."""
    passed = all(outcome.result.claims[name].verdict == Verdict.SUPPORTED for name in ("one_step", "composition"))
    return outcome.source.seen > 0 and eligible(outcome) and passed


EVENTS: dict[str, tuple[str, Callable[[Outcome], bool]]] = {
    "E": ("The model does the task, and a probe reads the state.", eligible),
    "D": (
        "The model gets both orders of non-commuting actions right.",
        lambda outcome: _reaches(outcome, "learned.pairs", outcome.source.event_order),
    ),
    "J": ("One rigid chart identifies held states after zero, one and two actions.", charted),
    "K": ("E holds, and affine maps step and compose on held source states.", _closed),
}


@dataclass(frozen=True)
class Trajectory:
    name: str
    checkpoints: list[Outcome]
    """In order of training examples, one for each count."""
    counted: bool
    """Whether the events rest on it."""

    def onset(self, event: str) -> float | None:
        """Examples at the first checkpoint from which the event stays true."""
        time = None
        for outcome in reversed(self.checkpoints):
            if not EVENTS[event][1](outcome):
                break
            time = float(outcome.source.seen)
        return time


def trajectories(outcomes: Sequence[Outcome]) -> list[Trajectory]:
    """Cells that differ in nothing but their checkpoint."""
    groups: dict[tuple[object, ...], list[Outcome]] = {}
    for o in outcomes:
        source = o.source.model_dump_json(exclude={"checkpoint"})
        groups.setdefault((o.seed, source, o.protocol.model_dump_json(), o.gates.model_dump_json()), []).append(o)
    return [_trajectory(cells) for cells in groups.values()]


def _trajectory(cells: Sequence[Outcome]) -> Trajectory:
    axes = {key.removeprefix("source."): v for key, v in cells[0].result.settings.items() if key != _CHECKPOINT}
    # In a short budget, several shares round to one step and so to one model.
    by_examples = {cell.source.seen: cell for cell in cells}
    return Trajectory(
        name=", ".join(f"{key}={value}" for key, value in (axes | {"seed": cells[0].seed}).items()),
        checkpoints=[by_examples[seen] for seen in sorted(by_examples)],
        counted=any(cell.result.primary for cell in cells) and not cells[0].source.control,
    )


def event(name: str, every: Sequence[Trajectory]) -> Event:
    times = {trajectory.name: trajectory.onset(name) for trajectory in every if trajectory.counted}
    reached = [time for time in times.values() if time is not None]
    observed = len(reached) == len(times) > 0
    return Event(
        status="OBSERVED" if observed else "RIGHT_CENSORED",
        meaning=EVENTS[name][0],
        time=max(reached) if observed else None,
        replicates=times,
    )
