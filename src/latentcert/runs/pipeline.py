"""A whole run, in order: freeze, fit, judge `dev`, unseal and judge the test rows, diagnose, write."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from latentcert.checks.arrays import Bundle, Json
from latentcert.checks.findings import Findings
from latentcert.checks.ranking import RANKING
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, IntegrityError, plain
from latentcert.inputs.source import FITTED
from latentcert.method import OPEN_PARTS, claims_of
from latentcert.runs.folder import RunFolder, writing
from latentcert.runs.freezing import freeze, same_study
from latentcert.runs.history import gave_other_results, record_look
from latentcert.runs.own_code import answered_otherwise_before, require_same_code, with_stored_answers
from latentcert.runs.placing import earlier_freeze, place_run
from latentcert.runs.plan import Plan, PlannedCell, too_large
from latentcert.runs.ranking import Entrant, leader, rank
from latentcert.runs.several import Failures
from latentcert.runs.steps import DIAGNOSE, FAILED, FIT, LOAD, SCORE, Step, surviving
from latentcert.runs.summary import CellFindings, certificate_files, provenance, summarise
from latentcert.stored.files import load_facts, load_tables
from latentcert.stored.folder import LEDGER, Frozen, Ledger, is_finished, verify_files
from latentcert.stored.records import CertificateRecord, Dossier, Standing
from latentcert.workers.scheduler import Scheduler, Task

Render = Callable[[CertificateRecord, Dossier], Mapping[str, str]]
"""Gives the report's files, by their paths in the run folder."""

_log = logging.getLogger("latentcert")


def freeze_plan(plan: Plan, out: Path, follows: Path | None, scheduler: Scheduler) -> Frozen:
    """Freeze a plan without running it, and return the frozen record. One that is already there stays as it is."""
    if earlier := earlier_freeze(plan, out, scheduler):
        return earlier
    if is_finished(out):
        return same_study(plan, out, follows)
    with writing(out) as folder:
        return freeze(plan, folder, follows, record=True)


def run_plan(plan: Plan, out: Path, scheduler: Scheduler, render: Render, follows: Path | None, record: bool) -> Path:
    """Start or resume a run, and return its folder. A finished run is left exactly as it is."""
    started = time.monotonic()
    out, earlier = place_run(plan, out, follows, scheduler)
    plan = with_stored_answers(plan, out)
    if is_finished(out):
        frozen = same_study(plan, out, follows)
        verify_files(out, LEDGER)
        require_same_code(plan, out, Ledger(out / LEDGER), scheduler)
    else:
        if refusal := too_large(plan, scheduler):
            raise InputError(refusal)
        with writing(out) as folder:
            frozen = freeze(plan, folder, follows, record, earlier)
            folder.require_room_to_finish()
            require_same_code(plan, out, folder.ledger, scheduler)
            pipeline = Pipeline(plan, folder, scheduler, record)
            pipeline.fit()
            pipeline.judge(DEVELOPMENT)
            for part in plan.method.sealed:
                pipeline.unseal(part)
                pipeline.judge(part)
            pipeline.diagnose(frozen["diagnostics"])
            pipeline.write(frozen, render, started)
    if (frozen["diagnostics"], frozen["study"]["title"]) != (plan.diagnostics, plan.study.title):
        _log.warning(
            "%s keeps the title and diagnostics that it was frozen with. "
            "To change them, run into a new folder with --follows %s.",
            *[plain(str(out))] * 2,
        )
    return out


class Pipeline:
    """The moves of a frozen run. Each is recorded in the ledger, and one that is already there is not made again."""

    def __init__(self, plan: Plan, folder: RunFolder, scheduler: Scheduler, record: bool) -> None:
        self._plan, self._folder, self._scheduler, self._record = plan, folder, scheduler, record
        self._ledger = folder.ledger

    @property
    def _cells(self) -> list[int]:
        """The cells that the run goes on with: all but those whose model has failed."""
        failed = {entry["cell"] for entry in self._ledger.every(FAILED)}
        return [cell for cell in range(len(self._plan.cells)) if cell not in failed]

    def fit(self) -> None:
        """Load `train` and `dev`, and fit every cell on them."""
        unfitted = self._without("fitted", self._cells)
        sources = [self._plan.cells[cell].source for cell in unfitted]
        if sources and not self._plan.study.models:  # Each of several models is on its own, since it may fail.
            type(sources[0]).prepare(sources, self._scheduler)
        self._record_look([cell for cell in self._cells if self._plan.cells[cell].inventory.all_seen])
        for part in OPEN_PARTS:
            self._load(self._cells, part)
        steps = {cell: self._step(FITTED, cell) for cell in self._without("fitted", self._cells)}
        self._run(FIT, steps, "Fitting", "fitted")

    def unseal(self, part: str) -> None:
        """Open a sealed part of each cell that is ready. The look is recorded first, so that no crash can hide it."""
        ready = [cell for cell in self._cells if self._is_ready(cell)]
        closed = self._without("loaded", ready, part)
        self._record_look(closed)
        for cell in closed:
            self._ledger.record("unsealed", cell, part, recorded=self._record)
        self._load(ready, part)

    def judge(self, stage: str) -> None:
        """Score a stage in each cell that has reached it, and record the verdicts of that stage's claims."""
        cells = [cell for cell in self._cells if stage == DEVELOPMENT or self._ledger.find("loaded", cell, stage)]
        steps = {cell: self._step(stage, cell) for cell in self._without("scored", cells, stage)}
        self._run(SCORE, steps, f"Scoring {stage}", "scored", stage)
        for cell in sorted({*cells} & {*self._cells}):
            verdicts = {name: claim.verdict.value for name, claim in self._claims(cell, stage).items()}
            self._ledger.record("decided", cell, stage, verdicts=verdicts)

    def diagnose(self, names: Sequence[str]) -> None:
        """Run the named diagnostics in every cell, or for the leading one of several models."""
        cells = self._cells
        if entrants := self._entrants():
            cells = [cell for cell in cells if cell == entrants[leader(rank(entrants), entrants)].cell]
        cells = self._without("diagnosed", cells) if names else []
        steps = {cell: replace(self._step(None, cell), names=tuple(names)) for cell in cells}
        self._run(DIAGNOSE, steps, "Diagnosing", "diagnosed")

    def write(self, frozen: Frozen, render: Render, started: float) -> None:
        """Write the certificate and its report, and close the folder. `started` is when this process began the run."""
        if not self._ledger.find("finished"):
            opened = {entry["cell"] for entry in self._ledger.every("unsealed")}
            cells = range(len(self._plan.cells))
            found = [CellFindings(self._findings(cell), self._diagnostics(cell), cell in opened) for cell in cells]
            lines = provenance(self._plan, self._scheduler, frozen["time"], started)
            record, dossier = summarise(
                self._plan, found, frozen, self._standing(frozen, found), lines, self._entrants()
            )
            self._folder.add_files("finished", {**certificate_files(record, dossier), **render(record, dossier)})
        if not is_finished(self._folder.path):
            self._folder.close()

    def _standing(self, frozen: Frozen, found: Sequence[CellFindings]) -> Standing:
        """The run's standing: that of the freeze, unless opening the test rows has shown it to be less."""
        openings, digest = self._ledger.every("unsealed"), self._plan.digest
        if not all(entry["data"]["recorded"] for entry in openings):
            return "unrecorded"
        if openings and self._record and any(cell.answers is not None for cell in self._plan.cells):
            stages = [stage for cell in found for stage in cell.stages.values()]
            checks = [check for stage in stages for each in stage.checks.values() for check in each]
            edited = frozen["earlier"] and answered_otherwise_before(self._plan, self._folder.path, self._ledger)
            if gave_other_results(digest, checks) or edited:
                self._ledger.record("earlier_look", subject=digest, digest=digest)
        seen_before = frozen["standing"] == "first_look" and self._ledger.every("earlier_look")
        return "outcome_aware" if seen_before else frozen["standing"]

    def _findings(self, cell: int) -> dict[str, Findings]:
        """What each scored stage of a cell found, without its rows of evidence."""
        places = self._ledger.places("scored", cell, (DEVELOPMENT, *self._plan.method.sealed))
        return {stage: Findings.from_bundle(Bundle(facts=load_facts(place))) for stage, place in places.items()}

    def _entrants(self) -> dict[str, Entrant]:
        """What was found of each of several models, in the order in which they were given."""
        failures = {entry["cell"]: entry["data"]["error"] for entry in self._ledger.every(FAILED)}
        entrants = {name: Entrant.of(self._plan.method, None, {}, text) for name, text in self._plan.failures.items()}
        for cell, planned in enumerate(self._plan.cells):
            if planned.model is not None:
                stages = self._findings(cell)
                for stage, place in self._ledger.places("scored", cell, list(stages)).items():
                    stages[stage].tables = load_tables(place, (RANKING, f"dev/{RANKING}"))
                entrants[planned.model] = Entrant.of(self._plan.method, cell, stages, failures.get(cell, ""))
        return {name: entrants[name] for name in self._plan.study.models}

    def _diagnostics(self, cell: int) -> dict[str, Json]:
        """What each diagnostic of a cell found, as it is stored."""
        place = self._ledger.place("diagnosed", cell)
        return load_facts(place) if place else {}

    def _claims(self, cell: int, stage: str) -> dict[str, Claim]:
        """A cell's claims that are decided at this stage."""
        claims = claims_of(self._plan.method, self._findings(cell))
        return {rule.name: claims[rule.name] for rule in self._plan.method.rules if rule.stage == stage}

    def _is_ready(self, cell: int) -> bool:
        """Whether the study's `unseal` setting lets this cell's test rows be opened."""
        if self._plan.study.unseal != "if-ready":
            return self._plan.study.unseal == "always"
        return all(claim.verdict == Verdict.SUPPORTED for claim in self._claims(cell, DEVELOPMENT).values())

    def _record_look(self, cells: Sequence[int]) -> None:
        """Add the test observations of these cells to the user's record of looks."""
        if cells and self._record:
            seen = [self._plan.cells[cell].inventory.fingerprints for cell in cells]
            record_look(self._plan.digest, self._plan.study.title, seen)

    def _load(self, cells: Sequence[int], part: str) -> None:
        """Store a part of each cell's data in the run folder, and hold it to the digest that was frozen."""
        unloaded, label = self._without("loaded", cells, part), f"Loading {part}"
        planned = [self._plan.cells[cell] for cell in unloaded]
        sources = [each.source for each in planned]
        if len(sources) > 1 and sources[0].generated and not self._plan.study.models:
            # On this machine alone: what `prepare` made lies in its cache.
            bundles = replace(self._scheduler, ray=None).map(LOAD, [(source, part) for source in sources], label)
        else:
            bundles = (self._loaded(each, part) for each in self._scheduler.counting(planned, label))
        self._store(unloaded, bundles, "loaded", part)
        for cell in cells:
            frozen = self._plan.cells[cell].inventory.part_digests.get(part)
            entry = self._ledger.find("loaded", cell, part)
            if entry and frozen not in (None, entry["data"]["digest"]):
                raise IntegrityError(f"The {part} data changed after the freeze. Use a new --out folder.")

    def _loaded(self, planned: PlannedCell, part: str) -> Bundle:
        """A part of one cell's data, or the error of a model among several that could not give it."""
        return (
            planned.load(part, self._scheduler)
            if planned.model is None
            else surviving(planned.load, part, self._scheduler)
        )

    def _without(self, event: str, cells: Sequence[int], subject: str = "") -> list[int]:
        """The cells among `cells` for which the ledger does not yet record `event`."""
        return [cell for cell in cells if not self._ledger.find(event, cell, subject)]

    def _step(self, stage: str | None, cell: int) -> Step:
        """The work item for a stage of a cell."""
        return Step.at(stage, self._plan.study.certificate, self._plan.cells[cell].cell, self._ledger, cell)

    def _run(self, task: Task[Step], steps: Mapping[int, Step], label: str, event: str, subject: str = "") -> None:
        """Run a task on each cell's step, and store each result in the run folder as it arrives."""
        task = replace(task, run=partial(surviving, task.run)) if self._plan.study.models else task
        self._store(list(steps), self._scheduler.map(task, list(steps.values()), label), event, subject)

    def _store(self, cells: Sequence[int], results: Iterable[Bundle], event: str, subject: str) -> None:
        """Store each cell's result as it arrives. Failures come last, so that a run in which all fail can resume."""
        failures, cell_of = Failures(), {planned.model: cell for cell, planned in enumerate(self._plan.cells)}
        for cell, result in zip(cells, results, strict=True):
            if (model := self._plan.cells[cell].model) is not None and FAILED in result.facts:
                failures.add(model, InputError(result.facts[FAILED]))
            else:
                self._folder.add_bundle(result, event, cell, subject)
        failures.require_survivor(len(self._cells))
        for model, error in failures.texts.items():
            self._ledger.record(FAILED, cell_of[model], subject or event, error=error)
