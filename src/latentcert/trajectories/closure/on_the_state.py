"""Closure's use of the checks on the state: which starts are tried, and which claim takes each check."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, prefixed
from latentcert.checks.check import ChecksAndMetrics, Metrics, untestable
from latentcert.checks.exhibits import Exhibit
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.inputs.forest import Forest
from latentcert.trajectories.closure.evidence import STORED, SiteEvidence
from latentcert.trajectories.closure.settings import HEADLINE_PARTS, ClosureGates
from latentcert.trajectories.closure.subject import MapsOnTrial
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.figures import state_exhibits
from latentcert.trajectories.reader import Reader
from latentcert.trajectories.skill import add_skill
from latentcert.trajectories.state_checks import (
    Shares,
    captured_checks,
    captured_shares,
    effect_checks,
    shown_checks,
    state_metrics,
    suspect_check,
    wild_check,
)
from latentcert.trajectories.transitions import Transitions
from latentcert.trajectories.trial import most_starts, try_model

_CLAIM_OF_STEP = ("one_step", "composition")
_FOLDS = 3


@dataclass(frozen=True)
class Tried:
    """The held-out evidence on how a site's predictions move the state."""

    evidence: Evidence
    held: Transitions
    reader: Reader
    gates: ClosureGates

    @cached_property
    def shares(self) -> Shares:
        """The share of each variable's change that is captured, and that is shown, at each step."""
        return captured_shares(self.evidence, self.gates)

    def store(self, found: Findings) -> None:
        """Add the evidence to a stage's findings."""
        following = {f"row_{step}": rows for step, rows in enumerate(self.held.future.T, start=1)}
        starts = {"row": self.held.start, "unit": self.held.forest.units[self.held.start]} | following
        found.arrays |= prefixed("state", self.evidence.arrays())
        found.tables |= self.evidence.tables(self.reader.unfinished, self.reader.flexible)
        found.tables["starts"] = pl.DataFrame(starts)
        add_skill(found, self.evidence, self.gates)

    def exhibits(self, gates: ClosureGates) -> list[Exhibit]:
        """The figures and tables of the evidence, which name starts and episodes as the user does."""
        starts = self.held.forest.table[self.held.start]
        return state_exhibits(self.evidence, self.shares, starts["id"].to_list(), starts["unit"].to_list(), gates)

    def checks(self, gates: ClosureGates) -> dict[str, list[Check]]:
        """The checks of each claim: the reading's are `state_available`'s, and the model's go by their step."""
        evidence, unfinished = self.evidence, self.reader.unfinished
        checks = {"state_available": shown_checks(evidence, self.shares, unfinished, gates)}
        for step, claim in enumerate(_CLAIM_OF_STEP[: evidence.valid.shape[1]]):
            checks[claim] = [wild_check(evidence, [step]), *captured_checks(evidence, self.shares, [step], gates)]
        checks["one_step"] += effect_checks(evidence, gates)
        for suspect in evidence.suspects:
            claim = "state_available" if suspect.what == "reading" else _CLAIM_OF_STEP[suspect.step]
            checks[claim].append(suspect_check(evidence, suspect, unfinished, gates))
        return checks

    def metrics(self, level: list[Check], gates: ClosureGates) -> dict[str, Metrics]:
        """The metrics of `one_step` and `composition`, given the checks of the linear probe."""
        figures = state_metrics(self.evidence, self.shares, level, effect_checks(self.evidence, gates))
        metrics: dict[str, Metrics] = {claim: {} for claim in _CLAIM_OF_STEP}
        for step, claim in enumerate(_CLAIM_OF_STEP, start=1):
            own = (name for name in figures if name.startswith(f"captured.{step}"))
            metrics[claim] = {f"{claim}.captured{name.removeprefix(f'captured.{step}')}": figures[name] for name in own}
        metrics["one_step"] |= {f"one_step.{name}": figures[name] for name in ("effect", "overlap", "last_action")}
        return metrics


def try_site(site: SiteEvidence) -> Tried | None:
    """Challenge what is on trial at a site, over two steps where it can be. None without a state or enough starts."""
    evaluation, cell, probes = site.evaluation, site.cell, site.fit.probes
    if probes is None or not site.fit.scored:
        return None
    is_stored = evaluation.endpoints.stored is not None
    # Stored predictions are never read for `train`, and may be missing for `dev`.
    known = [forest for forest in evaluation.known if len(forest) and _covers(forest, 1, is_stored)]
    for horizon in (2, 1):
        most, rows = most_starts(probes.space, horizon), sum(map(len, known))
        held = _starts(site, evaluation.held, horizon, most, ~evaluation.repeats)
        opened = [_starts(site, forest, horizon, most * len(forest) // rows + 1) for forest in known]
        covered = all(_covers(forest, horizon, is_stored) for forest in (*known, evaluation.held))
        learnable = horizon == 1 or sum(map(_lasting_units, opened or [held])) >= cell.gates.min_units
        if covered and learnable and _lasting_units(held) >= cell.gates.min_units:
            subject, folds = MapsOnTrial.of(evaluation, probes), None if any(map(len, opened)) else _FOLDS
            evidence = try_model(subject, probes.space, opened, held, cell.gates.captured, cell.seed, folds)
            return Tried(evidence, held, subject.reader, cell.gates)
    return None


def state_findings(
    site: SiteEvidence, tried: Tried | None, level: list[Check], readable: bool
) -> dict[str, ChecksAndMetrics]:
    """What the checks on the state add to each part of the headline. They gate only where the state is `readable`."""
    checks = tried.checks(site.cell.gates) if tried and readable else {}
    metrics = tried.metrics(level, site.cell.gates) if tried else {}
    for claim in _CLAIM_OF_STEP:
        if readable and claim not in checks:
            checks[claim] = [untestable("captured", _why_untried(site, claim), origin="ours")]
    return {claim: (checks.get(claim, []), metrics.get(claim, {})) for claim in HEADLINE_PARTS}


def _starts(site: SiteEvidence, forest: Forest, horizon: int, most: int, first: Array | None = None) -> Transitions:
    """A part's starts whose actions all have a training step, and whose first step ends where `first` marks."""
    trained = tuple(action for (action,) in site.fit.maps["action"])
    usable = None if forest.inputs is not None else forest.action_codes(trained) >= 0
    return Transitions.of(forest, 1, horizon, most, usable, first)


def _covers(forest: Forest, steps: int, is_stored: bool) -> bool:
    """Whether walks of so many steps can be predicted in a part: always, unless the predictions are stored."""
    return not is_stored or STORED[steps] in forest.bundle.arrays


def _lasting_units(starts: Transitions) -> int:
    """The number of units with a start that lasts to the horizon."""
    return len(np.unique(starts.forest.units[starts.start[starts.valid[:, -1]]]))


def _why_untried(site: SiteEvidence, claim: str) -> str:
    """The reason, with advice, why the state's change cannot be judged over a claim's steps."""
    table, walks = ("steps", "steps") if claim == "one_step" else ("paths", "two steps in a row")
    needed, units = site.cell.gates.min_units, site.without_repeats(table)["unit"].n_unique()
    if units >= needed:
        return f"The change of the state is learnt on train and dev, which hold too few {walks}. Put more there."
    return too_many_repeats(site, table) or (
        f"The test rows have {walks} in {units} independent units, and {needed} are needed. Hold out more."
    )


def too_many_repeats(site: SiteEvidence, table: str) -> str:
    """A reason, with advice, if the table has enough units and would not without its repeats. Otherwise empty."""
    every, kept = site.tables[table], site.without_repeats(table)
    if not kept["unit"].n_unique() < site.cell.gates.min_units <= every["unit"].n_unique():
        return ""
    return (
        f"Of the {every.height:,} test {table}, {every.height - kept.height:,} repeat a train or dev start, so the "
        "episodes are copies or the world is very small. Hold out new starts."
    )
