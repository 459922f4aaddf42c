"""How often the test passes data like a run's own: with the link broken, and with an exact one planted."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from latentcert.checks.arrays import Bundle, Json
from latentcert.checks.records import Record
from latentcert.checks.resampling import binomial_interval
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.method import Cell, Opened, Power, TrialResult, Trials
from latentcert.runs.plan import RELEASE
from latentcert.runs.steps import Step
from latentcert.runs.studies import find_method
from latentcert.stored.folder import frozen_release
from latentcert.stored.run import StoredRun
from latentcert.workers.scheduler import Scheduler, Task


class Rate(Record):
    """How often one kind of trial passed."""

    trials: int
    passes: int
    untestable: int
    """Trials whose fresh split was too small to decide. They are no evidence, so the interval leaves them out."""
    low: float
    high: float
    """The Clopper–Pearson 95% interval of the rate of passes."""
    undecided: int
    """Trials in which the method could not tell. They did not pass, and the interval counts them."""


class NullRate(Rate):
    """How often the test passed data with no true link, and how that data was made."""

    method: str


class PowerPoint(Rate):
    """How often the test passed an exact system at one level of noise."""

    noise: float


class Calibration(Record):
    """The result of `calibrate`, and the content of `calibration.json`."""

    digest: str
    """The digest of the run that was calibrated."""
    null: Rate
    """The first of `nulls`, which breaks every link."""
    nulls: dict[str, NullRate]
    power: list[PowerPoint]
    own_noise: float | None
    """The run's own level of noise, which is one of the points of `power`."""
    methods: dict[str, str]


@dataclass(frozen=True)
class _Trial:
    """One trial of a null or of power, as a task's item."""

    step: Step
    number: int = 0
    null: str | None = None
    noise: float = 0.0
    """The noise of a trial of power. Such a trial names no null."""

    def opened(self, scheduler: Scheduler) -> Opened[Any, Any]:
        """The run's cell with its bundles loaded. A trial shows no progress of its own."""
        return self.step.opened(replace(scheduler, progress=False))

    def packed(self) -> "_Trial":
        """The trial with its bundles in memory, for a worker that cannot see the run folder."""
        return replace(self, step=self.step.packed())


def _trials(step: Step) -> Trials:
    """The trials that the step's certificate declares."""
    if step.method.trials is None:
        raise InputError(
            f"A {step.certificate} run has no trials to calibrate: its controls are attempted in the run itself. "
            "The manual's results give its error rates."
        )
    return step.method.trials


def _power(step: Step) -> Power:
    """How the step's certificate plants an exact system."""
    power = _trials(step).power
    assert power is not None
    return power


def _run(trial: _Trial, scheduler: Scheduler) -> Bundle:
    """Run one trial, and return its result as a fact."""
    given = trial.step.method, trial.opened(scheduler), trial.number
    if trial.null is None:
        return Bundle(facts={"result": _power(trial.step).trial(*given, trial.noise).value})
    (null,) = (null for null in _trials(trial.step).nulls if null.name == trial.null)
    return Bundle(facts={"result": null.trial(*given).value})


def _find_noises(trial: _Trial, scheduler: Scheduler) -> Bundle:
    """The levels of noise at which to measure power, and which of them is the run's own."""
    levels, own = _power(trial.step).noises(trial.step.method, trial.opened(scheduler))
    return Bundle(facts={"levels": sorted({*levels} if own is None else {*levels, own}), "own": own})


def _key(digest: str, trial: _Trial) -> list[Json]:
    """All that a trial's cached result depends on."""
    return [digest, trial.number, trial.null, trial.noise]


def _rate(results: list[str]) -> dict[str, Any]:
    """The fields of a `Rate`, from each trial's result."""
    passes, too_small = results.count(TrialResult.PASSED), results.count(TrialResult.TOO_SMALL)
    low, high = binomial_interval(passes, len(results) - too_small)
    counts = {"passes": passes, "untestable": too_small, "undecided": results.count(TrialResult.UNDECIDED)}
    return {"trials": len(results), "low": low, "high": high} | counts


def development_step(run: StoredRun) -> Step:
    """A finished run's first primary cell as it was just before its test rows were opened."""
    if (release := frozen_release(run.frozen)) != RELEASE:
        raise InputError(
            f"{run.path} was judged by latentcert {release}, and calibration measures the rules of {RELEASE}. "
            "Run its study again into that folder, and calibrate the new run."
        )
    method, frozen = find_method(run.certificate), run.cells[run.first_primary]
    protocol, gates = method.protocol_type(**frozen["protocol"]), method.gates_type(**frozen["gates"])
    cell = Cell(frozen["seed"], run.frozen["identity"]["unseal"], protocol, gates)
    step = Step.at(DEVELOPMENT, run.certificate, cell, run.ledger, run.first_primary)
    return replace(step, earlier=run.ledger.places("scored", run.first_primary, step.names))


def calibrate(run: StoredRun, trials: int | None, power_trials: int, scheduler: Scheduler) -> Calibration:
    """Run trials of each null, and of power at each level of noise, on a finished run's `train` and `dev`."""
    step, key = development_step(run), partial(_key, run.frozen["digest"])
    declared, opened = _trials(step), step.opened(scheduler)
    task = Task("calibration-6", _run, key, on_device=True, pack=_Trial.packed)

    def rate(count: int, label: str, null: str | None = None, noise: float = 0.0) -> dict[str, Any]:
        """Run `count` trials of the planted system or of a null, and return the fields of their `Rate`."""
        done = scheduler.map(task, [_Trial(step, number, null, noise) for number in range(count)], label)
        return _rate([each.facts["result"] for each in done])

    nulls = {
        null.name: NullRate(**rate(trials or declared.count, f"Null: {null.name}", null.name), method=null.description)
        for null in declared.nulls
        if null.applies(opened)
    }
    first = nulls[declared.nulls[0].name]
    methods, points, own_noise = {"null": first.method}, [], None
    if declared.power and power_trials:
        (found,) = scheduler.map(Task("calibration-noises-1", _find_noises, key), [_Trial(step)], "Estimating noise")
        methods["power"], own_noise = declared.power.description, found.facts["own"]
        points = [
            PowerPoint(**rate(power_trials, f"Power at {noise:g}", noise=noise), noise=noise)
            for noise in found.facts["levels"]
        ]
    return Calibration(
        digest=run.frozen["digest"],
        null=Rate(**first.model_dump(exclude={"method"})),
        nulls=nulls,
        power=points,
        own_noise=own_noise,
        methods=methods,
    )
