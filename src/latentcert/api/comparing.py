"""Comparing finished runs, on a page beside them."""

from collections.abc import Sequence
from pathlib import Path

from latentcert.api.certificate import load
from latentcert.api.pages import require_page_or_nothing
from latentcert.claims.drawing import dots
from latentcert.report.page import exhibit_page
from latentcert.runs.comparison import Comparison, compare
from latentcert.runs.folder import require_outside_runs
from latentcert.runs.stored import StoredRun
from latentcert.schema.exhibits import Exhibit, Figure
from latentcert.work.storage import write_file

_TITLE = "Runs compared"


def compare_runs(runs: Sequence[Path], page: Path) -> Comparison:
    require_outside_runs(page)
    require_page_or_nothing(page, _TITLE)
    short = len({run.resolve().name for run in runs}) == len(runs)
    comparison = compare({run.resolve().name if short else str(run): (StoredRun(run), load(run)) for run in runs})
    names = comparison.table.columns[1:]
    numeric = [row for row in comparison.table.rows if not any(isinstance(value, str) for value in row[1:])]
    panels = [dots(str(row[0]), names, {"run": [None if v is None else float(v) for v in row[1:]]}) for row in numeric]
    exhibits: list[Exhibit] = [comparison.table, *([comparison.paired] if comparison.paired.rows else [])]
    exhibits.append(Figure(name="metrics", title="Key figures", caption="One mark a run.", panels=[*panels]))
    write_file(page, exhibit_page(_TITLE, f"{len(names)} runs, side by side.", comparison.warnings, exhibits))
    return comparison
