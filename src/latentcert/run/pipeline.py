"""The order of a run: fit every cell, decide the development claims, open each sealed part once, diagnose."""

from collections.abc import Sequence
from dataclasses import replace

from latentcert.checks.arrays import Bundle, Json
from latentcert.checks.findings import Findings
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import IntegrityError
from latentcert.method import OPEN_PARTS, claims_of
from latentcert.run.folder import RunFolder
from latentcert.run.looks import record_look
from latentcert.run.plan import Plan
from latentcert.run.steps import DIAGNOSE, FIT, LOAD, SCORE, Step
from latentcert.stored.files import load_facts
from latentcert.workers.scheduler import Scheduler, Task


class Pipeline:
    """Every move is recorded in the ledger, and one that is already recorded is not made again."""

    def __init__(self, plan: Plan, folder: RunFolder, scheduler: Scheduler, record: bool) -> None:
        self._plan, self._folder, self._scheduler, self._record = plan, folder, scheduler, record
        self._stages = (DEVELOPMENT, *plan.method.sealed)

    def run(self, diagnostics: Sequence[str]) -> None:
        cells = list(range(len(self._plan.cells)))
        unfitted = [self._plan.cells[i].source for i in cells if not self._folder.ledger.find("fitted", i)]
        if unfitted:
            type(unfitted[0]).prepare(unfitted, self._scheduler)
        seen = [cell.inventory.fingerprints for cell in self._plan.cells if cell.inventory.all_seen]
        if seen and self._record:
            record_look(self._plan.digest, self._plan.study.title, seen)
        for part in OPEN_PARTS:
            self._load(cells, part)
        self._do(FIT, cells, "fitted", "fitted", "Fitting")
        self._score(cells, DEVELOPMENT)

        ready = [cell for cell in cells if self._is_ready(cell)]
        for part in self._plan.method.sealed if ready else ():
            self._unseal(ready, part)
            self._load(ready, part)
            self._score(ready, part)
        if diagnostics:
            self._do(DIAGNOSE, cells, "diagnostics", "diagnosed", "Diagnosing", names=tuple(diagnostics))

    def findings(self, cell: int) -> dict[str, Findings]:
        """Each scored stage's findings, without their evidence rows."""
        places = self._folder.places("scored", cell, self._stages)
        return {stage: Findings.from_bundle(Bundle(facts=load_facts(place))) for stage, place in places.items()}

    def claims(self, cell: int) -> dict[str, Claim]:
        return claims_of(self._plan.method, self.findings(cell))

    def diagnosed(self, cell: int) -> dict[str, Json]:
        place = self._folder.place_of("diagnosed", cell)
        return load_facts(place) if place else {}

    def _is_ready(self, cell: int) -> bool:
        if self._plan.study.unseal != "if-ready":
            return self._plan.study.unseal == "always"
        claims = self.claims(cell)
        development = [rule.name for rule in self._plan.method.rules if rule.stage == DEVELOPMENT]
        return all(claims[name].verdict == Verdict.SUPPORTED for name in development)

    def _unseal(self, cells: Sequence[int], part: str) -> None:
        """The look is spent before the part is read, so that no crash can hide it."""
        cells = [cell for cell in cells if not self._folder.ledger.find("loaded", cell, part)]
        if cells and self._record:
            seen = [self._plan.cells[cell].inventory.fingerprints for cell in cells]
            record_look(self._plan.digest, self._plan.study.title, seen)
        for cell in cells:
            self._folder.ledger.record("unsealed", cell, part, recorded=self._record)

    def _load(self, cells: Sequence[int], part: str) -> None:
        todo = [cell for cell in cells if not self._folder.ledger.find("loaded", cell, part)]
        sources = [self._plan.cells[cell].source for cell in todo]
        if len(sources) > 1 and sources[0].generated:
            # On this machine alone: what `prepare` made lies in its cache.
            loaded = replace(self._scheduler, ray=None).map(
                LOAD, [(source, part) for source in sources], f"Loading {part}"
            )
        else:
            loaded = (
                source.load(part, self._scheduler) for source in self._scheduler.counting(sources, f"Loading {part}")
            )
        for cell, bundle in zip(todo, loaded, strict=True):
            self._folder.keep(bundle, "data", "loaded", cell, part)
        for cell in cells:
            frozen = self._plan.cells[cell].inventory.part_digests.get(part)
            if frozen not in (None, self._folder.digest_of("loaded", cell, part)):
                raise IntegrityError(f"The {part} data changed after the freeze. Use a new --out folder.")

    def _score(self, cells: Sequence[int], stage: str) -> None:
        self._do(SCORE, cells, "evidence", "scored", f"Scoring {stage}", subject=stage, names=(stage,))
        names = [rule.name for rule in self._plan.method.rules if rule.stage == stage]
        for cell in cells:
            claims = self.claims(cell)
            self._folder.ledger.record("decided", cell, stage, verdicts={n: claims[n].verdict.value for n in names})

    def _do(
        self,
        task: Task[Step],
        cells: Sequence[int],
        subfolder: str,
        event: str,
        label: str,
        subject: str = "",
        names: tuple[str, ...] = (),
    ) -> None:
        todo = [cell for cell in cells if not self._folder.ledger.find(event, cell, subject)]
        steps = [
            Step(
                self._plan.study.certificate,
                self._plan.version,
                self._plan.cells[cell].cell,
                self._folder.places("loaded", cell, (*OPEN_PARTS, *self._plan.method.sealed)),
                self._folder.place_of("fitted", cell),
                self._folder.places("scored", cell, self._stages),
                names,
            )
            for cell in todo
        ]
        for cell, result in zip(todo, self._scheduler.map(task, steps, label), strict=True):
            self._folder.keep(result, subfolder, event, cell, subject)
