"""Planning a study of several models: one at a time, each with its data set aside on disk before the next is loaded."""

import logging
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, plain
from latentcert.inputs.loading import unload
from latentcert.runs.paths import with_short_names
from latentcert.runs.plan import MODEL_AXIS, Plan, PlannedCell, make_plan
from latentcert.runs.steps import failure_text, is_models_own
from latentcert.runs.studies import Draft, find_method
from latentcert.stored.digests import json_digest
from latentcert.stored.files import holds_bundle, save_bundle
from latentcert.study import MOST_CELLS, Study, validated
from latentcert.workers.scheduler import Scheduler

_CUT_OTHERWISE = (
    "Its representations show padding or resets where the other models' do not, so its episodes would be others. "
    'Give lengths, or set jumps="keep".'
)

_log = logging.getLogger("latentcert")


def plan_study(draft: Draft, scheduler: Scheduler) -> Plan:
    """Validate a study of one model or of several, and check and hash its inputs."""
    models = model_drafts(draft)
    if not models:
        return make_plan(draft, scheduler)
    shelf, drafts, plans, errors = _Shelf(scheduler), dict[str, Draft](), dict[str, Plan](), Failures()
    for name in scheduler.counting(list(models), "Trying the models"):
        try:
            drafts[name], plans[name] = _set_aside(models[name](), name, shelf, scheduler)
        except Exception as error:
            errors.add(name, error)
        unload()
    errors.require_survivor(len(models))
    counts = {name: json_digest(plan.first_primary.inventory.counts) for name, plan in plans.items()}
    ((usual, _),) = Counter(counts.values()).most_common(1)
    for name in (name for name in counts if counts[name] != usual):
        errors.add(name, InputError(_CUT_OTHERWISE))
        del plans[name]
    first = next(iter(plans.values()))
    whole = with_short_names(_joined(draft, drafts, list(models)), first.method)
    cells = [plan.first_primary for plan in plans.values()]
    return replace(first, draft=whole, study=validated(Study, whole.document), cells=cells, failures=errors.texts)


def model_drafts(draft: Draft) -> dict[str, Callable[[], Draft]]:
    """For each model of a study, a function that makes its own draft. A study of one model has none."""
    models = draft.models
    if not models and draft.document.get("models"):
        try:
            study = validated(Study, draft.document)
            if study.sweep or study.primary:
                raise InputError("[models] cannot go with [[sweep]] or [primary]. Run a study for each setting.")
            if find_method(study.certificate).ranked_by is None:
                raise InputError(f"{study.certificate} takes no [models]. Use a [[sweep]], or compare separate runs.")
        except InputError as error:
            raise InputError(f"{draft.name}: {error}") from None
        models = {name: partial(_from_table, draft, name) for name in study.models}
    if len(models) > MOST_CELLS:
        raise InputError(f"There are {len(models):,} models; the limit is {MOST_CELLS:,}. Split the study.")
    return {name: partial(_among, make, len(models)) for name, make in models.items()}


class Failures:
    """The errors of the models that failed, each told to the user as it happens."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._first: Exception | None = None

    def add(self, name: str, error: Exception) -> None:
        """Note a model's error, or raise it if it is the machine's and would befall the others too."""
        if not is_models_own(error):
            raise error
        text = failure_text(error)
        if text not in self.texts.values():
            _log.warning('The model "%s" failed, and is left unranked. %s', plain(name), plain(text))
        self.texts[name], self._first = text, self._first or error

    def require_survivor(self, models: int) -> None:
        """Raise the first error if all of so many models failed."""
        if self._first and len(self.texts) == models:
            self._first.add_note(f'Every model failed. This is the error of "{plain(next(iter(self.texts)))}".')
            raise self._first


class _Shelf:
    """A temporary folder of parts, which lasts as long as a cell refers to it."""

    def __init__(self, scheduler: Scheduler) -> None:
        scheduler.cache.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix="models-", dir=scheduler.cache))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def place(self, digest: str) -> Path:
        """The folder of the part with this digest."""
        return self.path / digest


def _from_table(draft: Draft, name: str) -> Draft:
    """The draft of one model of a study file, whose own table is laid over `[source]`."""
    document = {key: value for key, value in draft.document.items() if key != "models"}
    return replace(draft, document=document | {"source": document["source"] | draft.document["models"][name]})


def _among(make: Callable[[], Draft], models: int) -> Draft:
    """One model's draft, with the gates and the protocol of a study of so many."""
    draft = make()
    study = validated(Study, draft.document)
    required = find_method(study.certificate).several_protocol
    for key in (key for key, value in required.items() if study.protocol.get(key, value) != value):
        raise InputError(f"Several models must meet the same test. Leave out protocol.{key}.")
    asked = study.gates.get("models", 1)
    gates = study.gates | {"models": max(asked, models) if isinstance(asked, int) else asked}
    return replace(draft, document=draft.document | {"gates": gates, "protocol": study.protocol | dict(required)})


def _set_aside(draft: Draft, name: str, shelf: _Shelf, scheduler: Scheduler) -> tuple[Draft, Plan]:
    """Plan one model's study, and return its draft and its plan with none of its arrays in memory."""
    plan = make_plan(draft, scheduler)
    planned: PlannedCell = replace(plan.first_primary, settings={MODEL_AXIS: name}, model=name)
    # A source that cannot hash its parts beforehand, as of prompts, has not made them yet.
    if digests := planned.inventory.part_digests:
        source = planned.source
        for part, digest in digests.items():
            if not holds_bundle(shelf.place(digest)):
                save_bundle(source.load(part, scheduler), shelf.place(digest))
        unread = type(source)(source.settings, source.protocol, source.seed, {})
        planned = replace(planned, source=unread, place_of=shelf.place)
    return replace(draft, attachments={}), replace(plan, draft=replace(plan.draft, attachments={}), cells=[planned])


def _joined(study: Draft, drafts: Mapping[str, Draft], names: list[str]) -> Draft:
    """The study of all the models, with what their sources share in `[source]` and the rest in `[models]`."""
    first, *others = (draft.document for draft in drafts.values())
    if "models" in study.document:
        return replace(study, document=study.document | {key: first[key] for key in ("gates", "protocol")})
    shared: dict[str, Json] = {
        key: value for key, value in first["source"].items() if all(each["source"].get(key) == value for each in others)
    }
    sources: dict[str, Json] = {name: drafts[name].document["source"] if name in drafts else {} for name in names}
    models = {name: {key: value for key, value in own.items() if key not in shared} for name, own in sources.items()}
    return replace(study, document=first | {"source": shared, "models": models}, models={})
