"""How often the test passes data like a run's own: with the link broken, and with an exact one planted.

A certificate's `calibration` module gives `null_trial` and `NULL`, and perhaps `power_trial`, `POWER` and `NOISES`.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

from latentcert.numerics.inference import binomial_interval
from latentcert.runs.steps import Step
from latentcert.runs.stored import StoredRun
from latentcert.schema.base import Record
from latentcert.schema.bundle import Bundle
from latentcert.work.scheduler import Scheduler, Task


class Rate(Record):
    trials: int
    passes: int
    untestable: int
    """Trials whose fresh split was too small to decide. They are no evidence, so the interval leaves them out."""
    low: float
    high: float
    """The Clopper–Pearson 95% interval of the rate of passes."""


class PowerPoint(Rate):
    noise: float


class Calibration(Record):
    digest: str
    """Of the run's study."""
    null: Rate
    power: list[PowerPoint]
    methods: dict[str, str]


@dataclass(frozen=True)
class _Trial:
    step: Step
    number: int
    noise: float | None


def _trials_of(certificate: str) -> ModuleType:
    return importlib.import_module(f"latentcert.{certificate}.calibration")


def _run(trial: _Trial, scheduler: Scheduler) -> Bundle:
    module, opened = _trials_of(trial.step.certificate), trial.step.opened(replace(scheduler, progress=False))
    if trial.noise is None:
        return Bundle(facts={"passed": module.null_trial(trial.step.method, opened, trial.number)})
    return Bundle(facts={"passed": module.power_trial(trial.step.method, opened, trial.number, trial.noise)})


def _key(digest: str, trial: _Trial) -> list[str | float | None]:
    return [digest, trial.number, trial.noise]


def _rate(outcomes: Sequence[bool | None]) -> dict[str, float]:
    decided = [outcome for outcome in outcomes if outcome is not None]
    low, high = binomial_interval(sum(decided), len(decided))
    return {
        "trials": len(outcomes),
        "passes": sum(decided),
        "untestable": len(outcomes) - len(decided),
        "low": low,
        "high": high,
    }


def calibrate(run: StoredRun, trials: int | None, power_trials: int, scheduler: Scheduler) -> Calibration:
    step, module = run.step(sealed=False), _trials_of(run.certificate)
    task = Task("calibration-2", _run, partial(_key, run.frozen["digest"]), on_device=True)

    def rate(count: int, noise: float | None, label: str) -> dict[str, float]:
        return _rate(
            [
                result.facts["passed"]
                for result in scheduler.map(task, [_Trial(step, n, noise) for n in range(count)], label)
            ]
        )

    noises = getattr(module, "NOISES", ()) if power_trials else ()
    return Calibration(
        digest=run.frozen["digest"],
        null=Rate.model_validate(rate(trials or getattr(module, "TRIALS", 100), None, "Null trials")),
        power=[
            PowerPoint.model_validate(rate(power_trials, noise, f"Power at {noise:g}") | {"noise": noise})
            for noise in noises
        ],
        methods={"null": module.NULL} | ({"power": module.POWER} if noises else {}),
    )
