"""Audits one cell of a run: what a certificate's auditor provides, and the way from its checks to verdicts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import polars as pl

from latentcert.audit.figures import Stage, agrees, compare_metrics, passes_by_value, settle_checks
from latentcert.audit.findings import Findings, settle_table
from latentcert.audit.folder import Folder, read_bundle
from latentcert.audit.frozen import FROZEN
from latentcert.audit.ledger import DEVELOPMENT, LEDGER, Events, failed
from latentcert.checks.arrays import Bundle, Json
from latentcert.checks.records import Check, Verdict

_WEAKEST_FIRST = (Verdict.NOT_SUPPORTED, Verdict.NOT_TESTED, Verdict.UNTESTABLE, Verdict.SUPPORTED)
SHARED_GATES = {"alpha": 0.05, "min_units": 8}
_INFLUENCE_SLACK = 1e-9
_ADDED_PARTS = ("individual",)
"""The parts of a headline that its `paper_verdict` leaves out, in the runs of any release."""


@dataclass(frozen=True)
class Rule:
    """Where a claim is decided: its stage, the claims that it requires and, for a headline, its parts."""

    stage: str
    after: tuple[str, ...] = ()
    """The claims that it requires, beside the development claims."""
    parts: tuple[str, ...] = ()
    paper_parts: tuple[str, ...] = ()
    """The further parts of its `paper_verdict`."""


@dataclass(frozen=True)
class Decided:
    """A claim's verdicts, with the requirements, parts and checks that gave them."""

    verdict: Verdict
    paper_verdict: Verdict
    requires: list[str]
    parts: list[str]
    checks: list[Check]


def weakest(verdicts: Iterable[Verdict]) -> Verdict:
    """The weakest of the verdicts, in the order NOT_SUPPORTED, NOT_TESTED, UNTESTABLE, SUPPORTED."""
    return min(verdicts, key=_WEAKEST_FIRST.index)


def decide(rules: Mapping[str, Rule], checks: Mapping[str, list[Check]], stages: Collection[str]) -> dict[str, Decided]:
    """Decides every claim from its checks, given the names of the stages that were scored."""
    development = [name for name, rule in rules.items() if rule.stage == DEVELOPMENT]
    only_ours = {name for name, own in checks.items() if own and all(check.origin == "ours" for check in own)}
    claims: dict[str, Decided] = {}
    # A development claim may be listed after a claim that requires it.
    for name in dict.fromkeys([*development, *rules]):
        rule = rules[name]
        own = checks.get(name, [])
        requires = list(dict.fromkeys([*(development if rule.stage != DEVELOPMENT else ()), *rule.after]))
        verdict = _verdict(
            rule.stage in stages,
            [claims[other].verdict for other in requires],
            [claims[part].verdict for part in rule.parts],
            own,
        )
        paper = _verdict(
            rule.stage in stages,
            [claims[other].paper_verdict for other in requires if other not in only_ours],
            [claims[part].paper_verdict for part in rule.parts + rule.paper_parts if part not in _ADDED_PARTS],
            own if name in only_ours else [_as_the_papers_judge(check) for check in own if check.origin == "paper"],
        )
        claims[name] = Decided(verdict, paper, requires, list(rule.parts), own)
    return {name: claims[name] for name in rules}


def _as_the_papers_judge(check: Check) -> Check:
    """The check with the outcome of its value alone."""
    return check.model_copy(update={"passed": passes_by_value(check)})


def _verdict(opened: bool, required: list[Verdict], parts: list[Verdict], checks: list[Check]) -> Verdict:
    """One claim's verdict, from whether its part was opened, its requirements' and parts' verdicts, and its checks."""
    failed = [check for check in checks if check.passed is False]
    if not opened or set(required) - {Verdict.SUPPORTED} or any(check.prerequisite for check in failed):
        return Verdict.NOT_TESTED
    if parts:
        return weakest(parts)
    if failed:
        return Verdict.NOT_SUPPORTED
    return Verdict.SUPPORTED if checks and all(check.passed for check in checks) else Verdict.UNTESTABLE


@dataclass(frozen=True)
class Cell:
    """One cell of a stored run: its frozen settings, its ledger events and the bundles that they name."""

    number: int
    identity: dict[str, Json]
    unseal: str
    events: Events
    folder: Folder
    findings: Findings
    _bundles: dict[str, Bundle] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """The cell's frozen seed."""
        return self.identity["seed"]

    @property
    def protocol(self) -> dict[str, Json]:
        """The cell's frozen `[protocol]` settings."""
        return self.identity["protocol"]

    @property
    def gates(self) -> dict[str, Json]:
        """The cell's frozen thresholds, by gate."""
        return self.identity["gates"]

    @property
    def parts(self) -> list[str]:
        """The names of the parts of the data that were loaded, in order."""
        return [subject for event, subject in self.events if event == "loaded"]

    @property
    def scored(self) -> list[str]:
        """The names of the stages that were scored, in order."""
        return [subject for event, subject in self.events if event == "scored"]

    def bundle(self, event: str, subject: str = "") -> Bundle:
        """Reads the bundle that a ledger event names, once."""
        path = self.events[event, subject]["path"]
        if path not in self._bundles:
            self._bundles[path] = read_bundle(self.folder, path)
        return self._bundles[path]

    def about(self, event: str, subject: str = "") -> Findings:
        """The findings, set to name in each fault the bundle of that ledger event."""
        return self.findings.about(self.events[event, subject]["path"])

    def check_parts(
        self, counts: Mapping[str, Mapping[str, int]], names: Mapping[str, Mapping[str, pl.Series]]
    ) -> None:
        """Checks the parts against their frozen counts and digests, and that no two splits share anything.

        `names` gives, for each kind of thing that is held out whole, what each split holds.
        """
        with self.findings.verifying(
            "Parts that match their frozen counts and digests, in disjoint splits: {}.", len(counts)
        ):
            for part, found in counts.items():
                here = self.about("loaded", part)
                for what, count in self.identity["counts"].get(part, {}).items():
                    here.equal(f"the number of {what}", found.get(what), count)
                if self.identity["parts"]:
                    same = self.events["loaded", part]["digest"] == self.identity["parts"][part]
                    here.require(same, f"is not the part {part} that frozen.json fixed")
            for what, splits in names.items():
                seen = pl.Series(dtype=pl.String)
                for part, held in splits.items():
                    shared = held.filter(held.is_in(seen.implode())).unique().sort()
                    if len(shared):
                        text = f'shares the {what} "{shared[0]}" with an earlier split ({len(shared)} in all)'
                        self.about("loaded", part).fault(text)
                    seen = pl.concat([seen, held])
        if not self.identity["parts"]:
            self.findings.on_trust("That the stored data came from its generator or model: the audit starts from it.")


@dataclass(frozen=True)
class Outcome:
    """The claims, caveats and metrics that the audit of one cell arrives at."""

    settings: dict[str, Json]
    identity: dict[str, Json]
    opened: bool
    claims: dict[str, Decided]
    caveats: set[str]
    metrics: dict[str, float]
    """The recomputed metrics."""
    stored: dict[str, float]
    """The metrics as the evidence has them, with any that were not recomputed."""
    diagnostics: dict[str, Json]
    influences: dict[str, float] = field(default_factory=dict)
    """How far each unit moves the figure by which models are ranked; empty if this one is not."""

    def figure(self, name: str) -> float:
        """A recomputed metric, with the stored last digits where it agrees, since thresholds turn on them."""
        return self.stored[name] if agrees(self.stored.get(name), self.metrics[name]) else self.metrics[name]


@dataclass(frozen=True)
class Summary:
    """The figures that span a sweep's cells."""

    metrics: dict[str, float] = field(default_factory=dict)
    """The recomputed metrics across cells."""
    as_stored: tuple[str, ...] = ()
    """How the names begin of the metrics that are not recomputed. The audit lists each as not verified."""
    has_events: bool = False
    """Whether the certificate may hold events over training, which are not recomputed either."""


@dataclass(frozen=True)
class Method:
    """What the auditor knows of one certificate: its claims, sealed parts and gates, and how to recompute a cell."""

    rules: dict[str, Rule]
    sealed: tuple[str, ...]
    gates: dict[str, float] | None
    """The default gates; None for another release's run."""
    stages: Callable[[Cell], Iterator[tuple[str, Stage]]]
    summary: Callable[[list[Outcome]], Summary] = lambda _: Summary()


_PRESET_SUMMARIES = {
    "carrier": Summary(as_stored=("stress.", "reproduction.")),
    "learned": Summary(as_stored=("h5.",), has_events=True),
}


def preset_summary(cells: list[Outcome]) -> Summary:
    """Names the figures that a preset adds across its cells, which decide no verdict and are not recomputed."""
    return _PRESET_SUMMARIES.get(cells[0].identity["source"].get("kind"), Summary())


def audit_cell(cell: Cell, method: Method, settings: dict[str, Json]) -> Outcome:
    """Recomputes a cell stage by stage, and compares its checks, metrics and caveats with the stored ones."""
    checks: dict[str, list[Check]] = {}
    metrics: dict[str, float] = {}
    stored: dict[str, float] = {}
    caveats: set[str] = set()
    influences: dict[str, float] = {}
    _check_gate_names(cell, method)
    for name, stage in islice(method.stages(cell), len(cell.scored) if failed(cell.events) else None):
        facts, here = cell.bundle("scored", name).facts, cell.about("scored", name)
        with here.reading():
            for claim in dict.fromkeys([*stage.checks, *facts["checks"]]):
                theirs = facts["checks"].get(claim, [])
                checks[claim] = settle_checks(claim, theirs, stage.checks.get(claim, []), here)
            compare_metrics(facts["metrics"], stage.metrics, here)
            _check_other_metrics(cell, stage, facts["metrics"], here)
            table, tables = "dev/ranking" if name == DEVELOPMENT else "ranking", cell.bundle("scored", name).tables
            ranking = settle_table(table, tables, stage.ranking, _INFLUENCE_SLACK, here)
            influences |= {row["unit"]: row["influence"] for row in ranking.to_dicts()}
        here.equal("the list of caveats", sorted(facts.get("caveats", {})), sorted(stage.caveats - caveats))
        caveats |= stage.caveats
        metrics |= stage.metrics
        stored |= facts["metrics"]
    if others := sorted(stored.keys() - metrics.keys()):
        cell.findings.on_trust(f"Metrics that were taken as stored: {', '.join(others)}.")
    return replace(decide_cell(cell, method, settings, checks, caveats, metrics, stored), influences=influences)


def _check_gate_names(cell: Cell, method: Method) -> None:
    """Faults each gate that the frozen study has and the auditor does not, or the reverse."""
    here, known = cell.findings.about(f"{FROZEN}: cell {cell.number}"), set(method.gates or ())
    for gate in sorted(cell.gates.keys() - known):
        here.fault(f"the gate {gate} is not one that the auditor knows for this certificate")
    if missing := sorted(known - cell.gates.keys()):
        raise here.fatal(f"lacks the gate {missing[0]}")


def _check_other_metrics(cell: Cell, stage: Stage, stored: dict[str, float], here: Findings) -> None:
    """Faults each stored metric that was not recomputed, unless the stage or a part's `measures` accounts for it."""
    given: dict[str, float] = {}
    for part in cell.parts:
        given |= cell.bundle("loaded", part).facts.get("measures", {})
    for name in sorted(stored.keys() - stage.metrics.keys() - stage.as_stored):
        if name in given:
            here.equal(f"metric {name}, which its source measured,", stored[name], given[name])
        else:
            here.fault(f"metric {name} is not one that the auditor makes for this run")


def decide_cell(
    cell: Cell,
    method: Method,
    settings: dict[str, Json],
    checks: dict[str, list[Check]],
    caveats: set[str],
    metrics: dict[str, float],
    stored: dict[str, float],
) -> Outcome:
    """Decides a cell's claims from their checks, and holds the ledger's verdicts and its unsealing to them."""
    scored, stopped = cell.scored, failed(cell.events)
    claims, opened = decide(method.rules, checks, scored), any(event == "unsealed" for event, _ in cell.events)
    here = cell.findings.about(f"{LEDGER}: cell {cell.number}")
    for name in scored:
        due = {claim: claims[claim].verdict.value for claim, rule in method.rules.items() if rule.stage == name}
        recorded = cell.events["decided", name]["verdicts"]
        for claim in dict.fromkeys([*due, *recorded]):
            here.equal(f"the verdict of {claim}", recorded.get(claim), due.get(claim))
    for claim, rule in method.rules.items():
        here.require(rule.stage in scored or not opened or stopped, f"was opened, and never decides {claim}")
    development = [claims[claim].verdict for claim, rule in method.rules.items() if rule.stage == DEVELOPMENT]
    unseal = cell.unseal
    allowed = unseal == "always" or (unseal == "if-ready" and set(development) <= {Verdict.SUPPORTED})
    if stopped and not scored:
        allowed = False
    with here.verifying("Cells opened, or left sealed, as `unseal` requires: {}."):
        here.require(opened == allowed, f'was {"opened" if opened else "left sealed"} against unseal = "{unseal}"')

    diagnosed = cell.bundle("diagnosed").facts if ("diagnosed", "") in cell.events else {}
    diagnostics = {name: entry["diagnostic"] for name, entry in diagnosed.items()}
    return Outcome(settings, cell.identity, opened, claims, caveats, metrics, stored, diagnostics)
