"""A score: a study that is fitted on `train` and judged on `dev`, in memory, for one model or for several."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from latentcert.checks.arrays import Bundle
from latentcert.checks.findings import Findings, decide_all, measured
from latentcert.checks.ranking import RANKING
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.inputs.fingerprints import part_fingerprints
from latentcert.inputs.loading import unload
from latentcert.method import OPEN_PARTS, Opened
from latentcert.runs.history import record_score
from latentcert.runs.plan import make_plan
from latentcert.runs.ranking import Entrant, leader, led_claims, rank
from latentcert.runs.several import Failures, model_drafts
from latentcert.runs.steps import FAILED, surviving
from latentcert.runs.studies import Draft, find_method
from latentcert.stored.records import Score
from latentcert.workers.scheduler import Scheduler, Task


def score_draft(draft: Draft, scheduler: Scheduler, record: bool) -> Score:
    """Judge a study's `dev` as its test rows would be judged. With `record`, the episodes enter the record of looks."""
    method, models = find_method(draft.document["certificate"]), model_drafts(draft)
    if not models:
        found = _recorded(_rehearse(lambda: draft, scheduler), record)
        return Score(measured(found.metrics), decide_all(method.rules, found, found), found.notes)
    scored, entrants, failures = dict[str, Findings](), dict[str, Entrant](), Failures()
    for name, result in zip(models, scheduler.map(_REHEARSE, list(models.values()), "Scoring"), strict=True):
        if FAILED in result.facts:
            failures.add(name, InputError(result.facts[FAILED]))
            entrants[name] = Entrant.of(method, None, {}, result.facts[FAILED])
        else:
            scored[name] = _recorded(result, record)
            entrants[name] = Entrant.of(method, None, {rule.stage: scored[name] for rule in method.rules}, "")
    unload()
    failures.require_survivor(len(models))
    ranking = rank(entrants)
    found = scored[leader(ranking, entrants)]
    return Score(measured(found.metrics), led_claims(ranking, entrants), found.notes, ranking)


def _rehearse(make: Callable[[], Draft], scheduler: Scheduler) -> Bundle:
    """Fit and rehearse one model. The result has both stages' findings, and the fingerprints of what was `seen`."""
    plan = make_plan(make(), scheduler)
    method, planned = plan.method, plan.first_primary
    parts = {name: planned.load(name, scheduler).in_memory() for name in OPEN_PARTS}
    opened = Opened(planned.cell, parts, method.fit(planned.cell, parts, scheduler), {}, scheduler)
    development = method.stages[DEVELOPMENT](opened)
    held = method.rehearsal(replace(opened, earlier={DEVELOPMENT: development})) if method.rehearsal else None
    if held is None:
        raise InputError("A score is measured on dev, which has nothing to predict. Put more or longer episodes in it.")
    return Findings(
        checks=development.checks | held.checks,
        metrics=development.metrics | held.metrics,
        tables={name: table for name, table in held.tables.items() if name == RANKING},
        arrays={"seen": np.concatenate([part_fingerprints(part) for part in parts.values()])},
        remarks=held.remarks,
        notes=[*plan.notes, *development.notes],
    ).to_bundle()


def _recorded(result: Bundle, record: bool) -> Findings:
    """A rehearsal's findings, once what it saw is in the record of looks."""
    if record:
        record_score(result.arrays["seen"])
    return Findings.from_bundle(result)


_REHEARSE = Task("rehearse", partial(surviving, _rehearse), on_device=True)
