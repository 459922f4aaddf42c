"""Comparing finished runs, in Python or on a page beside them."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from latentcert.api.certificate import Certificate, load
from latentcert.api.pages import require_page_or_nothing
from latentcert.claims.drawing import dots
from latentcert.report.page import exhibit_page
from latentcert.report.terminal import print_table
from latentcert.report.text import plain
from latentcert.runs.comparison import ComparisonRecord, shown_tables, side_by_side
from latentcert.runs.folder import require_outside_runs
from latentcert.runs.stored import StoredRun
from latentcert.schema.errors import InputError
from latentcert.schema.exhibits import Exhibit, Figure
from latentcert.work.folders import user_path
from latentcert.work.storage import write_file

_TITLE = "Runs compared"


class Comparison(ComparisonRecord):
    """Runs side by side. Print it for the tables that the command shows."""

    def __str__(self) -> str:
        console = Console(color_system=None)
        with console.capture() as printed:
            for table in shown_tables(self):
                print_table(table, console)
        return "\n".join([printed.get().rstrip(), *(f"Warning: {plain(warning)}" for warning in self.warnings)])


def compare(
    runs: Sequence[Certificate | str | os.PathLike[str]], out: str | os.PathLike[str] | None = None
) -> Comparison:
    """Set finished runs of one kind of certificate side by side, with paired differences from the first.

    Args:
        runs: Certificates, or their run folders.
        out: A page to write. By default nothing is written.
    """
    if isinstance(runs, Certificate | str | os.PathLike) or not runs:
        raise InputError('Give a list of certificates or run folders, such as compare(["first", "second"]).')
    folders = [run.path if isinstance(run, Certificate) else user_path(run) for run in runs]
    if page := None if out is None else user_path(out):
        require_outside_runs(page)
        require_page_or_nothing(page, _TITLE)
    short = len({run.resolve().name for run in folders}) == len(folders)
    stored = {run.resolve().name if short else str(run): (StoredRun(run), load(run)) for run in folders}
    comparison = Comparison(**dict(side_by_side(stored)))
    if page:
        _write_page(comparison, page)
    return comparison


def _write_page(comparison: Comparison, page: Path) -> None:
    names = comparison.table.columns[1:]
    numeric = [row for row in comparison.table.rows if not any(isinstance(value, str) for value in row[1:])]
    panels = [dots(str(row[0]), names, {"run": [None if v is None else float(v) for v in row[1:]]}) for row in numeric]
    exhibits: list[Exhibit] = [*shown_tables(comparison)]
    exhibits.append(Figure(name="metrics", title="Key figures", caption="One mark a run.", panels=[*panels]))
    write_file(page, exhibit_page(_TITLE, f"{len(names)} runs, side by side.", comparison.warnings, exhibits))
