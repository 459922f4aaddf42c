"""All that a run's report shows, each under a name of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Self

from latentcert.report.gates import gates_figure
from latentcert.report.tables import derived_tables
from latentcert.schema.certificate import CertificateRecord, Dossier
from latentcert.schema.exhibits import Exhibit


def named_apart(exhibits: Iterable[Exhibit], taken: set[tuple[str, str]]) -> list[Exhibit]:
    """Names are file stems and ids, so one that is in `taken` gets a number. Each is added to it."""
    named = []
    for exhibit in exhibits:
        name, copy = exhibit.name, 1
        while (exhibit.kind, name) in taken:
            copy += 1
            name = f"{exhibit.name}-{copy}"
        taken.add((exhibit.kind, name))
        named.append(exhibit.model_copy(update={"name": name}))
    return named


@dataclass(frozen=True)
class RunExhibits:
    derived: list[Exhibit]
    """From the certificate alone. The first is the figure of the gates."""
    evidence: list[Exhibit]
    diagnostics: dict[str, list[Exhibit]]

    @classmethod
    def of(cls, certificate: CertificateRecord, dossier: Dossier) -> Self:
        taken: set[tuple[str, str]] = set()
        return cls(
            named_apart([gates_figure(certificate), *derived_tables(certificate)], taken),
            named_apart(dossier.exhibits, taken),
            {name: named_apart(own, taken) for name, own in dossier.diagnostic_exhibits.items()},
        )

    def __iter__(self) -> Iterator[Exhibit]:
        return chain(self.derived, self.evidence, *self.diagnostics.values())
