"""Scores for a training loop: a certificate's own code, on `train` and `dev` alone, with nothing written."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from latentcert.api.drafts import EpisodeOptions, closure_draft, rollout_draft
from latentcert.api.running import make_scheduler
from latentcert.claims.findings import measured
from latentcert.claims.rehearsal import decide_all
from latentcert.claims.verdicts import DEVELOPMENT
from latentcert.method.contract import OPEN_PARTS, Opened
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import Draft
from latentcert.schema.claim import Claim, Verdict
from latentcert.schema.errors import InputError

_OF_A_RUN = ("out", "follows")


@dataclass(frozen=True)
class Score:
    """What the claims would be, were `dev` the holdout. It is no certificate, and has no standing.

    Its fits were chosen on `dev`, so it flatters them a little. With the same episodes and `seed`, a later certificate
    holds out the episodes that no score saw.
    """

    metrics: dict[str, float]
    """Under the certificate's names. One that cannot be computed is absent."""
    claims: dict[str, Claim]
    """By name; the last is the headline."""
    notes: list[str]
    """How the input was understood, and any sign that it was stored otherwise."""

    @property
    def verdict(self) -> Verdict:
        """The headline's."""
        return list(self.claims.values())[-1].verdict

    def __repr__(self) -> str:
        name, claim = list(self.claims.items())[-1]
        return f"<Score: on dev, {name} would be {claim.verdict}. {claim.reason}>"


def score_closure(observations: Any = None, representations: Any = None, **arguments: Any) -> Score:
    """Takes the data, model and settings of `certify_closure`. It writes nothing, and never scores a test row."""
    return _score(closure_draft, observations, representations, arguments)


def score_rollout(observations: Any = None, representations: Any = None, **arguments: Any) -> Score:
    """Takes the data, model and settings of `certify_rollout`. It writes nothing, and never scores a test row."""
    return _score(rollout_draft, observations, representations, arguments)


def _score(draft_of: Callable[..., Draft], observations: Any, representations: Any, arguments: dict[str, Any]) -> Score:
    for name in (name for name in _OF_A_RUN if arguments.get(name) is not None):
        raise InputError(f'A score writes nothing, so it takes no "{name}". Leave it out, or certify instead.')
    inputs = {name: arguments.pop(name) for name in draft_of.__kwdefaults__ or () if name in arguments}
    options = cast(EpisodeOptions, arguments | {"unseal": "always"})
    scheduler = make_scheduler(
        options.get("workers", 1), options.get("device", "cpu"), options.get("ray"), options.get("progress", False)
    )
    with TemporaryDirectory() as cache:
        scheduler = replace(scheduler, cache=Path(cache))
        plan = make_plan(draft_of(options, observations, representations, **inputs), scheduler)
        method, planned = plan.method, plan.first_primary
        parts = {name: planned.source.load(name, scheduler).in_memory() for name in OPEN_PARTS}
        opened = Opened(planned.cell, parts, method.fit(planned.cell, parts, scheduler), {}, scheduler)
        development = method.stages[DEVELOPMENT](opened)
        held = method.rehearsal(replace(opened, earlier={DEVELOPMENT: development})) if method.rehearsal else None
    if held is None:
        raise InputError("A score is measured on dev, which has nothing to predict. Put more or longer episodes in it.")
    claims, notes = decide_all(method.rules, development, held), [*planned.inventory.notes, *development.notes]
    return Score(measured(development.metrics | held.metrics), claims, notes)
