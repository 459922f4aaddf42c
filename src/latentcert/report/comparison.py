"""Finished runs side by side, with paired differences where they share test items."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import polars as pl
from rich.console import Console

from latentcert.checks.arrays import Json
from latentcert.checks.exhibits import Exhibit, Figure, Row, Table, dots
from latentcert.checks.records import Record
from latentcert.checks.resampling import bootstrap_interval, sign_flip_p, unit_means
from latentcert.errors import InputError, listed, plain
from latentcert.report.certificate import Certificate, load
from latentcert.report.page import exhibit_page, require_page_or_nothing
from latentcert.report.terminal import print_table
from latentcert.run.folder import require_outside_runs
from latentcert.run.studies import find_method
from latentcert.stored.files import write_file
from latentcert.stored.records import CertificateRecord
from latentcert.stored.run import StoredRun
from latentcert.workers.machine import user_path


class ComparisonRecord(Record):
    table: Table
    """Each run's standing, verdicts, caveats and key figures. It has `columns` and `rows`."""
    paired: Table
    """Each later run's difference in loss from the first, on the test items that they share."""
    warnings: list[str]
    """Where the runs differ in their gates, protocols or data, and their caveats."""


def shown_tables(comparison: ComparisonRecord) -> list[Table]:
    return [table for table in (comparison.table, comparison.paired) if table.rows]


def side_by_side(runs: Mapping[str, tuple[StoredRun, CertificateRecord]]) -> ComparisonRecord:
    """Each run is set against the first."""
    records = [record for _, record in runs.values()]
    if len(kinds := sorted({record.certificate for record in records})) > 1:
        raise InputError(f"The runs are of different certificates: {listed(kinds)}. Compare those of one kind.")
    method = find_method(kinds[0], max(record.method_version for record in records))
    patterns = method.key_metrics
    metrics = [
        name for p in patterns for name in dict.fromkeys(n for r in records for n in r.metrics if fnmatchcase(n, p))
    ]
    rows: list[Row] = [["standing", *(record.standing for record in records)]]
    rows += [
        [name, *(record.claims[name].verdict.value if name in record.claims else "" for record in records)]
        for name in dict.fromkeys(name for record in records for name in record.claims)
    ]
    if any(record.caveats for record in records):
        rows.append(["caveats", *(", ".join(record.caveats) or "none" for record in records)])
    rows += [[name, *(record.metrics.get(name) for record in records)] for name in metrics]

    (first_name, (first, _)), *others = runs.items()
    reference, paired, warnings = _losses(first), [], []
    for name, (run, _) in others:
        warnings += [f"{name} and {first_name} differ in {what}." for what in _differences(run, first)]
        losses = _losses(run)
        shared = None if reference is None or losses is None else reference.join(losses, on="item").sort("item")
        if shared is None or not shared.height:
            warnings.append(f"{name} and {first_name} share no opened test item, so they have no paired difference.")
        else:
            paired.append([name, *_paired(shared)])
    if method.own_spaces and any(_space(run) != _space(first) for _, (run, _) in others):
        warnings.append(method.own_spaces)
    for name, (_, record) in runs.items():
        warnings += [f"{name} has the caveat {code}. {text}" for code, text in record.caveats.items()]
    caption = (
        f"Each run's loss minus that of {first_name}, on the test items that both have, averaged within units. "
        "Lower is better. The interval is a 95% bootstrap, and p is a two-sided sign-flip test. "
        "A sweep gives its first primary cell."
    )
    columns = ["run", "items", "units", "difference", "low", "high", "p"]
    return ComparisonRecord(
        table=Table(name="runs", title="Side by side", columns=["", *runs], rows=rows),
        paired=Table(name="paired", title="Paired differences", caption=caption, columns=columns, rows=paired),
        warnings=warnings,
    )


def _losses(run: StoredRun) -> pl.DataFrame | None:
    return run.test_rows(lambda method: method.losses)


def _paired(shared: pl.DataFrame) -> Sequence[int | float]:
    differences = unit_means(
        (shared["loss_right"] - shared["loss"]).to_numpy(), shared["unit"].rank("dense").to_numpy()
    )
    p = min(1.0, 2 * min(sign_flip_p(differences, 0), sign_flip_p(-differences, 0)))
    return shared.height, len(differences), float(differences.mean()), *bootstrap_interval(differences, 0), p


def _differences(one: StoredRun, other: StoredRun) -> list[str]:
    ours, theirs = (run.cells[run.first_primary] for run in (one, other))
    found = [
        f"their {table}: {listed(keys, 10)}"
        for table in ("gates", "protocol")
        if (keys := [key for key in ours[table] if theirs[table].get(key, ours[table][key]) != ours[table][key]])
    ]
    if one.version != other.version:
        found.insert(0, f"their method versions, {one.version} and {other.version}, so other rules gave their verdicts")
    # A later version may store more of the same measurements in some parts.
    alike = one.version != other.version and ours["parts"].items() & theirs["parts"].items()
    same = _data(ours) == _data(theirs) or (alike and ours["counts"] == theirs["counts"])
    return found + ([] if same else ["their data"])


def _data(cell: dict[str, Json]) -> Json:
    return cell["parts"] or [cell["inputs"], cell["source"], cell["seed"]]


def _space(run: StoredRun) -> Json:
    cell = run.cells[run.first_primary]
    return _data(cell), cell["protocol"].get("site"), cell["protocol"].get("subspace", "whole")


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
