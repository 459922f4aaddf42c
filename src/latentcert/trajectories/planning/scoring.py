"""The claims of a planning study, and the stage that scores them: three planners meet the same problems, in rounds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, Json, prefixed
from latentcert.checks.check import any_fail, check, untestable
from latentcert.checks.findings import Findings, with_rehearsal
from latentcert.checks.ranking import add_influences
from latentcert.checks.records import Check
from latentcert.checks.resampling import stable_hash
from latentcert.checks.verdicts import Rule
from latentcert.inputs.episodes.repeating import global_noise
from latentcert.inputs.forest import Forest
from latentcert.trajectories.planning.blame import blame
from latentcert.trajectories.planning.cem import CrossEntropy
from latentcert.trajectories.planning.checks import (
    Outcomes,
    headline_checks,
    is_settled,
    relative_check,
    scoreboard,
    separation_check,
)
from latentcert.trajectories.planning.earning import Trust, stand_in_checks
from latentcert.trajectories.planning.figures import attempts_figure
from latentcert.trajectories.planning.fitting import Setup
from latentcert.trajectories.planning.logged import LoggedWorld
from latentcert.trajectories.planning.loop import Attempts, World, close_loop
from latentcert.trajectories.planning.planners import blind_planner, idle_planner, model_planner, reference_planner
from latentcert.trajectories.planning.settings import OpenedPlanning
from latentcert.trajectories.planning.simulated import SimulatedWorld
from latentcert.trajectories.planning.task import Problems
from latentcert.workers.scheduler import Scheduler, Task

RULES = (
    Rule(
        "stand_in",
        "Can a stand-in that was fitted on the logs take the world's place?",
        "The stand-in follows held-out episodes, and a second one agrees with it where the planners went.",
        "test",
    ),
    Rule(
        "separation",
        "Does the task tell a planner that knows the world from a blind one?",
        "A planner with the world's own dynamics does clearly better than a blind one.",
        "test",
    ),
    Rule(
        "planning",
        "Does a planner do nearly as well with this model as with the world's own dynamics?",
        "With the model, a planner gets most of what the world's own dynamics gain over planning blind.",
        "test",
    ),
)
PLANNERS = ("model", "reference", "blind")

_BASELINES = {"reference": reference_planner, "blind": blind_planner, "idle": idle_planner}
_BLAMED = {LoggedWorld: 50, SimulatedWorld: 25}
"""On how many problems a failure is looked into."""
_NO_PROBLEMS = (
    "No held-out start gives a problem that needs planning: each is too near its episode's end, is solved already, or "
    "is solved by doing nothing. Lower the tolerance, change the horizon, or log bolder actions."
)


@dataclass(frozen=True)
class _Baseline:
    """A round of the reference or the blind planner, which every model that meets these problems shares."""

    name: str
    world: World
    problems: Problems
    search: CrossEntropy

    def key(self) -> Json:
        """All that the attempts depend on."""
        settings = self.search.protocol.as_json("site", "samples", "diagnostics")
        return [self.name, self.world.identity(self.problems), settings, str(self.search.seed)]

    def run(self, scheduler: Scheduler) -> Bundle:
        """Make the attempts."""
        planner = _BASELINES[self.name](self.search)
        label = f"Planning with the {self.name} planner" * scheduler.progress
        return Bundle(asdict(close_loop(self.world, self.problems, planner, self.search.protocol, label)))


_BASELINE = Task("planning-baseline-1", _Baseline.run, key=_Baseline.key)


def score_development(opened: OpenedPlanning) -> Findings:
    """The development stage has no claim. It says what is on trial, and rehearses if nothing is unsealed."""
    own = opened.cell.live_model
    if own and own.planner:
        note = "The claims are about your own planner. Any model or cost beside it serves only to say what is to blame."
    elif own and own.roll:
        note = (
            "The claims are about your own model. latentcert cannot tell whether it was trained on the test episodes."
        )
    else:
        note = "No model was given, so the claims are about linear dynamics fitted on the representation."
    return with_rehearsal(Findings(notes=[note]), score_dev(opened) if opened.cell.unseal == "never" else None, RULES)


def score_dev(opened: OpenedPlanning) -> Findings:
    """Score the claims on the problems of `dev`, as a rehearsal. A failure is not looked into."""
    return score_held(opened, "dev", explain=False)


def score_test(opened: OpenedPlanning) -> Findings:
    """The test stage: score the claims on the problems of `test`."""
    return score_held(opened, "test", explain=True)


def score_held(opened: OpenedPlanning, part: str, explain: bool) -> Findings:
    """Attempt a part's problems until the verdict is settled, and gather the checks, metrics and evidence."""
    cell, forests = opened.cell, {name: Forest(opened.parts[name], False) for name in ("train", "dev", part)}
    setup, seed = Setup.from_bundle(cell, forests["train"], opened.fitted), stable_hash(cell.seed, "planning", part)
    world = _world(setup, forests[part], seed)
    with global_noise(seed), np.errstate(all="ignore"):
        played = _play_rounds(setup, world, seed, opened.scheduler)
        if played is None:
            return Findings({rule.name: [untestable("problems", _NO_PROBLEMS, origin="ours")] for rule in RULES})
        problems, attempts, outcomes = played
        found = _evidence(world, problems, attempts, outcomes, setup.samples)
        separation, relative = separation_check(outcomes, cell.gates), relative_check(outcomes, cell.gates)
        conditions, found.checks = [separation], {"stand_in": [_not_needed()], "separation": [separation]}
        if isinstance(world, LoggedWorld):
            trust = Trust.of(setup, world, problems, attempts)
            earned = stand_in_checks(setup, world, problems, attempts, outcomes, trust, opened.fitted.facts["overlap"])
            found.checks["stand_in"], found.arrays = earned, found.arrays | prefixed("stand_in", trust.arrays())
            # A stand-in for returns is held to a share of the reference's gain, so there must first be one.
            is_first = separation.value is None or not world.task.has_goal
            conditions = [separation, *earned] if is_first else [*earned, separation]
        if relative.value is not None and not any_fail(conditions):
            add_influences(found, outcomes.units, outcomes.influences(relative.value))
        (headline,) = found.checks["planning"] = headline_checks(relative, conditions)
        remarks = [f"{scoreboard(outcomes)}."] if headline.passed is not False and headline.value is not None else []
        if headline.undecided and len(problems) == cell.protocol.problems:
            remarks.append(f"Raise problems too, since all {len(problems):,} that it allows were attempted.")
        if headline.passed is False and explain:
            some, search = slice(_BLAMED[type(world)]), CrossEntropy(world.actions, cell.protocol, seed)
            few = {name: each[some] for name, each in attempts.items()}
            given = problems[some], few, _outcomes(setup, world, problems[some], few)
            cause, figures = blame(setup, forests["dev"], world, search, *given, opened.scheduler)
            remarks, found.metrics = [cause], found.metrics | figures
    where = "a stand-in that was fitted on the logs" if isinstance(world, LoggedWorld) else "your simulator"
    if headline.value is not None:
        found.remarks["planning"] = " ".join([*filter(None, remarks), f"The world was {where}."])
    low, high = relative.interval or (None, None)
    found.metrics |= {"relative": relative.value, "relative.low": low, "relative.high": high}
    return found


def _world(setup: Setup, held: Forest, seed: int) -> LoggedWorld | SimulatedWorld:
    """The user's simulator, or else the stand-in with a held-out part."""
    own, protocol = setup.own, setup.cell.protocol
    if own.environment is not None:
        return SimulatedWorld(setup.task, own.actions, own.environment, protocol, seed)
    return LoggedWorld(setup.task, own.actions, setup.stand_in(), setup.encode, held, setup.fitted.site, protocol, seed)


def _play_rounds(
    setup: Setup, world: World, seed: int, scheduler: Scheduler
) -> tuple[Problems, dict[str, Attempts], Outcomes] | None:
    """The problems that were needed, each planner's attempts at them, and their outcomes. None without a problem."""
    protocol, rounds, played = setup.cell.protocol, list[tuple[Problems, dict[str, Attempts]]](), None
    here, blind = replace(scheduler, workers=1, ray=None), ["blind"]
    blind += [] if world.task.has_goal or world.actions.labels else ["idle"]
    for number, problems in enumerate(world.problems(protocol.rounds)):
        search, label = CrossEntropy(world.actions, protocol, seed + number), "Planning with the model"
        planner = model_planner(search, setup.model)
        with global_noise(search.seed):
            made = {"model": close_loop(world, problems, planner, protocol, label * here.progress)}
        for name in ("reference", *blind):
            made[name] = Attempts(**here.one(_BASELINE, _Baseline(name, world, problems, search), "Planning").arrays)
        # Where actions cost something, doing nothing earns more than acting at random, and takes no model either.
        blind = [max(blind, key=lambda name: made[name].paths[:, -1, 0].mean())]
        made["blind"] = made[blind[0]]
        rounds.append((problems, made))
        problems = Problems.joined([each for each, _ in rounds])
        attempts = {name: Attempts.joined([each[name] for _, each in rounds]) for name in PLANNERS}
        played = problems, attempts, _outcomes(setup, world, problems, attempts)
        if is_settled(played[2], setup.cell.gates):
            break
    return played


def _outcomes(setup: Setup, world: World, problems: Problems, attempts: Mapping[str, Attempts]) -> Outcomes:
    """What each planner achieved. For a return, a problem that the model lost counts as the worst of the three."""
    model, reference, blind = (world.task.outcomes(attempts[name].paths, problems.target) for name in PLANNERS)
    model = np.where(attempts["model"].lost, np.minimum(model, np.minimum(reference, blind)), model)
    unit = "episodes" if isinstance(world, LoggedWorld) else "problems"
    looks = len(setup.cell.protocol.rounds) * setup.cell.gates.models
    return Outcomes(model, reference, blind, problems.units, world.task.has_goal, looks, unit)


def _evidence(
    world: World, problems: Problems, attempts: Mapping[str, Attempts], outcomes: Outcomes, samples: int
) -> Findings:
    """The table, arrays, metrics and figure of the attempts."""
    achieved, task = {name: getattr(outcomes, name) for name in PLANNERS}, world.task
    table = {"id": problems.ids.tolist(), "unit": problems.units, **achieved, "lost": attempts["model"].lost}
    arrays = {"targets": problems.target, "periods": np.array(task.periods, np.float64)}
    for name, each in attempts.items():
        arrays |= prefixed(name, {"paths": each.paths, "actions": each.actions, "lengths": each.lengths})
    word = "success" if task.has_goal else "return"
    metrics = {f"{word}.{name}".removesuffix(".model"): float(each.mean()) for name, each in achieved.items()}
    metrics |= {"problems": len(problems), "lost": float(attempts["model"].lost.mean()), "samples": samples}
    return Findings(
        metrics=dict(metrics),
        tables={"problems": pl.DataFrame(table)},
        arrays=arrays,
        exhibits=[attempts_figure(task, problems, attempts, outcomes)],
    )


def _not_needed() -> Check:
    """The check that leaves `stand_in` NOT_TESTED in a simulator."""
    fails = "The world was your simulator, so none was fitted"
    return check("fitted", 0, ">", 0, origin="ours", measure="stand-ins", fails=fails, prerequisite=True)
