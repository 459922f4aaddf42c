"""Whether a user's predictor, model, compiler or executor is still the one that a run folder judged.

Code has no content to hash, so it is known by its answers. Those move in their last digits from one processor to
another, so they are compared within a tolerance, and never by their hashes alone.
"""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from latentcert.checks.arrays import Array, Bundle
from latentcert.errors import IntegrityError
from latentcert.inputs.calling import same_answers
from latentcert.inputs.source import FITTED, OwnCode
from latentcert.method import OPEN_PARTS
from latentcert.runs.freezing import other_failures
from latentcert.runs.plan import RELEASE, Plan
from latentcert.runs.steps import FAILED, FIT, SCORE, Step, surviving
from latentcert.stored.files import load_bundle
from latentcert.stored.folder import FROZEN, LEDGER, Ledger
from latentcert.workers.scheduler import Scheduler


def with_stored_answers(plan: Plan, run: Path) -> Plan:
    """The plan with the folder's sampled answers in place of its own, where the two agree, so that the digests do."""
    if not (run / FROZEN).is_file() or all(cell.answers is None for cell in plan.cells):
        return plan
    ledger, cells = Ledger(run / LEDGER), []
    for index, cell in enumerate(plan.cells):
        place = ledger.place("sampled", index)
        if place and cell.answers is not None:
            stored = load_bundle(place)
            if stored.facts == cell.answers.facts and _agree(cell.answers.arrays, stored.arrays):
                cell = replace(cell, answers=stored)
        cells.append(cell)
    return replace(plan, cells=cells)


def require_same_code(plan: Plan, run: Path, ledger: Ledger, scheduler: Scheduler) -> None:
    """Repeat each recorded step that called the user's code, and refuse the folder if an answer has changed."""
    failed = {entry["cell"]: entry["subject"] for entry in ledger.every(FAILED)}
    for index, stage in failed.items():
        planned, task = plan.cells[index], FIT if stage == FITTED else SCORE
        if planned.answers is not None and stage not in OPEN_PARTS:
            step = Step.at(stage, plan.study.certificate, planned.cell, ledger, index)
            if FAILED not in surviving(task.run, step, scheduler).facts:
                raise other_failures(run, [str(planned.model)])
    for task in (FIT, SCORE):
        recorded = []
        for index, planned in enumerate(plan.cells):
            own = planned.source.own_code
            for stage in own.stages if own and planned.answers is not None and index not in failed else ():
                event, subject = ("fitted", "") if stage == FITTED else ("scored", stage)
                if (stage == FITTED) == (task is FIT) and (place := ledger.place(event, index, subject)):
                    recorded.append((own, place, Step.at(stage, plan.study.certificate, planned.cell, ledger, index)))
        repeated = scheduler.map(task, [step for *_, step in recorded], "Checking that your code is the same")
        for (own, place, _), again in zip(recorded, repeated, strict=True):
            if own and not _agree(_answers(own, again), _answers(own, load_bundle(place))):
                raise IntegrityError(
                    f"{run} holds a different study: the {own.name} no longer gives the answers stored there. "
                    f"Use a new --out folder, with --follows {run} if this study builds on it."
                )


def answered_otherwise_before(plan: Plan, run: Path, ledger: Ledger) -> bool:
    """Whether the user's code gave other answers in the earlier release's folder that this run was put beside."""
    before = run.with_name(run.name.removesuffix(f"-{RELEASE}"))
    if before == run or not (before / LEDGER).is_file():
        return False
    for index, planned in enumerate(plan.cells):
        if (own := planned.source.own_code) is None or planned.answers is None:
            continue
        for stage in own.stages:
            event, subject = ("fitted", "") if stage == FITTED else ("scored", stage)
            places = [each.place(event, index, subject) for each in (ledger, Ledger(before / LEDGER))]
            if places[0] and places[1]:
                now, then = (load_bundle(place) for place in places if place)
                pairs = planned.source.comparable_answers(planned.cell, now, then)
                if pairs is None:
                    ours, theirs = _answers(own, now), _answers(own, then)
                    pairs = [(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
                if not all(same_answers(*pair) for pair in pairs if pair[0].shape == pair[1].shape):
                    return True
    return False


def _answers(own: OwnCode, bundle: Bundle) -> dict[str, Array]:
    """The arrays and the columns of a stage's bundle that hold what the user's code answered."""
    columns = {f"{name}/{column.name}": column for name, table in bundle.tables.items() for column in table}
    return {
        name: np.asarray(values, np.float64)
        for name, values in (bundle.arrays | columns).items()
        if any(fnmatchcase(name, pattern) for pattern in own.answers)
    }


def _agree(again: dict[str, Array], stored: dict[str, Array]) -> bool:
    """Whether two sets of named answers have the same names and, but for rounding, the same values."""
    return again.keys() == stored.keys() and all(same_answers(again[name], stored[name]) for name in stored)
