"""One cell of a run as stored, and what a certificate's auditor must provide."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from latentcert.audit.figures import Stage, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.folder import Folder
from latentcert.audit.ledger import Events
from latentcert.audit.store import read_bundle
from latentcert.audit.verdicts import Decided, Rule
from latentcert.checks.arrays import Bundle, Json


@dataclass(frozen=True)
class Cell:
    number: int
    identity: dict[str, Json]
    unseal: str
    events: Events
    folder: Folder
    findings: Findings
    _bundles: dict[str, Bundle] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.identity["seed"]

    @property
    def protocol(self) -> dict[str, Json]:
        return self.identity["protocol"]

    @property
    def gates(self) -> dict[str, Json]:
        return self.identity["gates"]

    @property
    def parts(self) -> list[str]:
        """The parts that were loaded, in order."""
        return [subject for event, subject in self.events if event == "loaded"]

    def bundle(self, event: str, subject: str = "") -> Bundle:
        path = self.events[event, subject]["path"]
        if path not in self._bundles:
            self._bundles[path] = read_bundle(self.folder, path)
        return self._bundles[path]

    def about(self, event: str, subject: str = "") -> Findings:
        return self.findings.about(self.events[event, subject]["path"])

    def check_parts(
        self, counts: Mapping[str, Mapping[str, int]], names: Mapping[str, Mapping[str, pl.Series]]
    ) -> None:
        """`names` gives, for each kind of thing that is held out whole, what each split holds."""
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
                    if len(shared := held.filter(held.is_in(seen.implode())).unique().sort()):
                        text = f'shares the {what} "{shared[0]}" with an earlier split ({len(shared)} in all)'
                        self.about("loaded", part).fault(text)
                    seen = pl.concat([seen, held])
        if not self.identity["parts"]:
            self.findings.on_trust("That the stored data came from its generator or model: the audit starts from it.")


@dataclass(frozen=True)
class Outcome:
    """What the audit of one cell arrives at."""

    settings: dict[str, Json]
    identity: dict[str, Json]
    opened: bool
    claims: dict[str, Decided]
    caveats: set[str]
    metrics: dict[str, float]
    """Recomputed."""
    stored: dict[str, float]
    """As in the evidence, with any that were not recomputed."""
    diagnostics: dict[str, Json]

    def figure(self, name: str) -> float:
        """A recomputed metric, with the stored last digits where it agrees, since ranks and thresholds turn on them."""
        return self.stored[name] if agrees(self.stored.get(name), self.metrics[name]) else self.metrics[name]


@dataclass(frozen=True)
class Summary:
    """What spans a sweep's cells."""

    metrics: dict[str, float] = field(default_factory=dict)
    """Recomputed."""
    as_stored: tuple[str, ...] = ()
    """How the names begin of the metrics that are not recomputed. The audit lists each as not verified."""
    has_events: bool = False
    """Whether the certificate may hold events over training, which are not recomputed either."""


@dataclass(frozen=True)
class Method:
    rules: dict[str, Rule]
    sealed: tuple[str, ...]
    gates: dict[str, float] | None
    """The default gates; None for another release's run."""
    stages: Callable[[Cell], Iterator[tuple[str, Stage]]]
    summary: Callable[[list[Outcome]], Summary] = lambda _: Summary()


SHARED_GATES = {"alpha": 0.05, "min_units": 8}
