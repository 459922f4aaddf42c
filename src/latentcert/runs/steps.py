"""The work on one cell, as tasks that any worker can run."""

import errno
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from latentcert.checks.arrays import Bundle
from latentcert.checks.findings import EXHIBITS, Findings
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, IntegrityError
from latentcert.inputs.source import FITTED, Source
from latentcert.method import OPEN_PARTS, Cell, Explanation, Method, NotApplicable, Opened
from latentcert.runs.studies import find_method
from latentcert.stored.files import load_bundle
from latentcert.stored.folder import Ledger
from latentcert.stored.records import Diagnostic
from latentcert.workers.scheduler import Scheduler, Task

T = TypeVar("T")

FAILED = "failed"
"""The event of a model that failed among several, and the fact that holds its error in a task's result."""
Stored = Path | Bundle
"""A bundle, or the folder that holds it."""

_FOLDERS_OF_A_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:)?(?:[\\/]+[^\\/\s'"]+)+[\\/]+""")


@dataclass(frozen=True)
class Step:
    """One cell, with the bundles that a task on it may read. The task is handed no others."""

    certificate: str
    cell: Cell[Any, Any]
    parts: Mapping[str, Stored]
    fitted: Stored | None = None
    earlier: Mapping[str, Stored] = field(default_factory=dict)
    """The evidence of each stage that has been scored."""
    names: tuple[str, ...] = ()
    """The stage to score, or the diagnostics to run."""

    @classmethod
    def at(cls, stage: str | None, certificate: str, cell: Cell[Any, Any], ledger: Ledger, index: int) -> Self:
        """The step that makes a stage of the ledger's cell `index`, with nothing that comes after that stage.

        The stages are `FITTED`, `DEVELOPMENT` and the sealed parts. With None, the step has all that is recorded.
        """
        stages = (FITTED, DEVELOPMENT, *find_method(certificate).sealed)
        before = stages if stage is None else stages[: stages.index(stage)]
        names = () if stage is None else (stage,)
        return cls(
            certificate,
            cell,
            ledger.places("loaded", index, (*OPEN_PARTS, *before, *names)),
            ledger.place("fitted", index) if before else None,
            ledger.places("scored", index, before),
            names,
        )

    @property
    def method(self) -> Method[Any, Any]:
        """The `Method` of the step's certificate: its claims, its fit and its stages."""
        return find_method(self.certificate)

    def packed(self) -> Self:
        """The step with its bundles in memory, for a worker that cannot see the run folder."""
        fitted = _open(self.fitted) if self.fitted else None
        return replace(self, parts=_open_all(self.parts), fitted=fitted, earlier=_open_all(self.earlier))

    def opened(self, scheduler: Scheduler) -> Opened[Any, Any]:
        """The step's bundles loaded, as a certificate's code takes them."""
        earlier = {stage: Findings.from_bundle(bundle) for stage, bundle in _open_all(self.earlier).items()}
        return Opened(self.cell, _open_all(self.parts), _open(self.fitted or Bundle()), earlier, scheduler)


def failure_text(error: Exception) -> str:
    """An error and its notes as one text with no folder in it, since the run folder may be published."""
    message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return _FOLDERS_OF_A_PATH.sub("", " ".join([message, *getattr(error, "__notes__", ())]))


def is_models_own(error: Exception) -> bool:
    """Whether an error is one model's, and not of a damaged folder or a full disk, after which a run can resume."""
    return not isinstance(error, IntegrityError) and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT)


def surviving(run: Callable[[T, Scheduler], Bundle], item: T, scheduler: Scheduler) -> Bundle:
    """Run a task on one of several models. If the model fails, the result holds only its error."""
    try:
        return run(item, scheduler)
    except Exception as error:
        if not is_models_own(error):
            raise
        return Bundle(facts={FAILED: failure_text(error)})


def _open(stored: Stored) -> Bundle:
    """The bundle, loaded from its folder unless it is in memory."""
    return load_bundle(stored) if isinstance(stored, Path) else stored


def _open_all(stored: Mapping[str, Stored]) -> dict[str, Bundle]:
    """Each named bundle, loaded from its folder unless it is in memory."""
    return {name: _open(place) for name, place in stored.items()}


def _load(item: tuple[Source[Any, Any], str], scheduler: Scheduler) -> Bundle:
    """Make the named part of a source's data."""
    source, part = item
    return source.load(part, scheduler)


def _fit(step: Step, scheduler: Scheduler) -> Bundle:
    """Fit the step's cell on `train` and `dev`."""
    return step.method.fit(step.cell, _open_all(step.parts), scheduler)


def _score(step: Step, scheduler: Scheduler) -> Bundle:
    """Score the step's stage, and return its checks and evidence."""
    (stage,) = step.names
    return step.method.stages[stage](step.opened(scheduler)).to_bundle()


def _diagnose(step: Step, scheduler: Scheduler) -> Bundle:
    """Run the step's diagnostics. One that fails is reported as failed, since none can change a claim."""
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
            found = Explanation(Diagnostic(status="failed", summary=failure_text(error)))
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
