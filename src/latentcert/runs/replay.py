"""Holding a user's predictor, compiler or executor to the answers that a run folder has stored of it.

The digest knows such code by a sample of its answers at most, so an edit may leave the digest as it was.
"""

import logging
from fnmatch import fnmatchcase

import numpy as np

from latentcert.claims.verdicts import DEVELOPMENT
from latentcert.method.contract import OPEN_PARTS
from latentcert.numerics.answers import same_answers
from latentcert.runs.folder import RunFolder
from latentcert.runs.plan import Plan
from latentcert.runs.steps import FIT, SCORE, Step
from latentcert.schema.base import Array
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import IntegrityError
from latentcert.sources.base import FITTED
from latentcert.work.scheduler import Scheduler
from latentcert.work.storage import load_bundle

_log = logging.getLogger("latentcert")


def require_same_code(plan: Plan, folder: RunFolder, scheduler: Scheduler) -> None:
    """Each recorded step that called the code is made again, from parts that the folder has already opened."""
    for index, planned in enumerate(plan.cells):
        own = planned.source.own_code
        if own is None or planned.cell.live_model is None:
            continue
        for stage, pattern in own.answers.items():
            task, event, subject = (FIT, "fitted", "") if stage == FITTED else (SCORE, "scored", stage)
            if (place := folder.place_of(event, index, subject)) is None:
                continue
            step = _step(plan, folder, index, stage)
            again = task.run(step, scheduler)
            if _agree(load_bundle(place), again, pattern):
                continue
            if _agree(again, task.run(step, scheduler), pattern):
                raise IntegrityError(
                    f"{folder.path} holds a different study: the {own.name} no longer gives the answers stored there. "
                    f"Use a new --out folder, with --follows {folder.path} if this study builds on it."
                )
            _log.warning(
                "The %s answers differently each time, so nothing shows that it is the one stored in %s. "
                "Seed it, and use a new folder after any change to it.",
                *(own.name, folder.path),
            )
            return


def _step(plan: Plan, folder: RunFolder, index: int, stage: str) -> Step:
    """The step as the pipeline made it, with nothing that came after."""
    stages = (FITTED, DEVELOPMENT, *plan.method.sealed)
    before = stages[: stages.index(stage)]
    return Step(
        plan.study.certificate,
        plan.version,
        plan.cells[index].cell,
        folder.places("loaded", index, (*OPEN_PARTS, *before, stage)),
        folder.place_of("fitted", index) if before else None,
        folder.places("scored", index, before),
        (stage,),
    )


def _agree(first: Bundle, second: Bundle, pattern: str) -> bool:
    def answers(bundle: Bundle) -> dict[str, Array]:
        return {name: np.asarray(array) for name, array in bundle.arrays.items() if fnmatchcase(name, pattern)}

    old, new = answers(first), answers(second)
    return old.keys() == new.keys() and all(same_answers(new[name], old[name]) for name in old)
