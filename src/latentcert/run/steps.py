"""The work on one cell, as tasks that any worker can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from latentcert.checks.arrays import Bundle
from latentcert.checks.findings import EXHIBITS, Findings
from latentcert.inputs.source import Source
from latentcert.method import Cell, Explanation, Method, NotApplicable, Opened
from latentcert.run.studies import find_method
from latentcert.stored.files import load_bundle
from latentcert.stored.records import Diagnostic
from latentcert.workers.scheduler import Scheduler, Task

Stored = Path | Bundle


def _open(stored: Stored) -> Bundle:
    return load_bundle(stored) if isinstance(stored, Path) else stored


def _open_all(stored: Mapping[str, Stored]) -> dict[str, Bundle]:
    return {name: _open(place) for name, place in stored.items()}


@dataclass(frozen=True)
class Step:
    """It names the bundles that the step may read, and it is handed no others."""

    certificate: str
    version: int
    cell: Cell[Any, Any]
    parts: Mapping[str, Stored]
    fitted: Stored | None = None
    earlier: Mapping[str, Stored] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    """The stage to score, or the diagnostics to run."""

    @property
    def method(self) -> Method[Any, Any]:
        return find_method(self.certificate, self.version)

    def packed(self) -> Self:
        """The step with its bundles in hand, for a worker that cannot see the run folder."""
        fitted = _open(self.fitted) if self.fitted else None
        return replace(self, parts=_open_all(self.parts), fitted=fitted, earlier=_open_all(self.earlier))

    def opened(self, scheduler: Scheduler) -> Opened[Any, Any]:
        earlier = {stage: Findings.from_bundle(bundle) for stage, bundle in _open_all(self.earlier).items()}
        return Opened(self.cell, _open_all(self.parts), _open(self.fitted or Bundle()), earlier, scheduler)


def _load(item: tuple[Source[Any, Any], str], scheduler: Scheduler) -> Bundle:
    source, part = item
    return source.load(part, scheduler)


def _fit(step: Step, scheduler: Scheduler) -> Bundle:
    return step.method.fit(step.cell, _open_all(step.parts), scheduler)


def _score(step: Step, scheduler: Scheduler) -> Bundle:
    (stage,) = step.names
    return step.method.stages[stage](step.opened(scheduler)).to_bundle()


def _diagnose(step: Step, scheduler: Scheduler) -> Bundle:
    opened = step.opened(scheduler)
    facts = {}
    for name in step.names:
        try:
            found = step.method.diagnostics[name](opened)
        except NotApplicable as lack:
            found = Explanation(Diagnostic(status="not_applicable", summary=str(lack)))
        except OSError:
            raise  # A full disk is no finding: stop, so that the run can resume.
        except Exception as error:
            found = Explanation(Diagnostic(status="failed", summary=f"{type(error).__name__}: {error}"))
        facts[name] = {
            "diagnostic": found.diagnostic.model_dump(mode="json"),
            "exhibits": EXHIBITS.dump_python(found.exhibits, mode="json"),
        }
    return Bundle(facts=facts)


# The run folder is these tasks' record, so they are not cached a second time.
LOAD = Task("load", _load)
FIT = Task("fit", _fit, on_device=True, pack=Step.packed)
SCORE = Task("score", _score, on_device=True, pack=Step.packed)
DIAGNOSE = Task("diagnose", _diagnose, on_device=True, pack=Step.packed)
