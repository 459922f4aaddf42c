"""Short ways for a diagnostic to say what it found, or that it could find nothing."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from latentcert.claims.findings import measured
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.schema.certificate import Diagnostic, Finding
from latentcert.schema.exhibits import Exhibit, Figure, Panel


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def required(value: float | None, lack: str = "No row moves enough to be scored.") -> float:
    if value is None:
        raise NotApplicable(lack)
    return value


def finding(weight: float, text: str, advice: str) -> Finding:
    return Finding(weight=min(max(weight, 0.0), 1.0), text=text, advice=advice)


def figure(name: str, title: str, caption: str, *panels: Panel) -> Figure:
    return Figure(name=name, title=title, caption=caption, panels=list(panels))


def done(
    summary: str,
    metrics: Mapping[str, float | None],
    *exhibits: Exhibit,
    findings: Sequence[Finding] = (),
    label: str | None = None,
) -> Explanation:
    diagnostic = Diagnostic(
        status="done", summary=summary, label=label, metrics=measured(metrics), findings=list(findings)
    )
    return Explanation(diagnostic, list(exhibits))
