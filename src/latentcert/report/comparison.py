"""`compare`: finished runs side by side, with paired differences where they share test items."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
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
from latentcert.runs.folder import require_outside_runs
from latentcert.stored.digests import table_digest
from latentcert.stored.files import write_file
from latentcert.stored.pickles import public
from latentcert.stored.predictions import read_losses
from latentcert.stored.records import CellResult
from latentcert.stored.run import StoredRun
from latentcert.study import label
from latentcert.workers.machine import user_path

_TITLE = "Runs compared"
_KEY_METRICS = {
    "closure": (
        *("probe.accuracy", "behaviour.accuracy", "causal.effect", "causal.flip_rate.target", "subspace.rank"),
        *("one_step.relative", "one_step.nrmse", "one_step.captured", "one_step.effect"),
        *("composition.relative", "composition.nrmse", "composition.captured", "composition.direct_gap"),
        *("commutativity.auroc", "inverse.error"),
    ),
    "rollout": (
        *("probe.accuracy", "reach", "captured", "effect", "overlap", "intervention.*captured"),
        *("missed", "missed_step", "choice"),  # Only runs of release 0.2.0 have these.
    ),
    "planning": ("relative*", "success*", "return*", "problems"),
    "substitution": (
        *("nmmse.dev.*", "nmmse.test.*[01]", "unfamiliar.*"),
        "nmmse.category_mean",  # Only runs of release 0.2.0 have this.
        *("distance.same", "distance.wrong", "distance.population"),
    ),
    "execution": (
        *("oracle.nmse.dev", "oracle.nmse.test", "energy.*"),
        *("nmse.fused", "commutator.fused", "checks.passed"),
    ),
}
"""By certificate, the patterns of the metrics that a comparison shows."""
_EPISODE_COLUMNS = "^(id|parent|prompt|action(_.*)?|state(_.*)?)$"
_OWN_SPACES = (
    "Each error is a distance in its own run's representation, so a lower one need not mean a better model: "
    "random weights often have the lower. Compare the verdicts and the probe: "
    "captured counts only the variables that a run can read."
)


@public
class Comparison(Record):
    """Runs side by side. Print it for the tables that the command shows."""

    table: Table
    """The standing, release, verdicts, caveats and key figures of each run, and of each cell of a sweep. It has
    `columns` and `rows`."""
    paired: Table
    """Each later run's difference in loss from the first, on the test items that they share. A sweep has a row for
    each cell."""
    warnings: list[str]
    """Where the runs differ in their releases, gates, protocols or data, and their caveats."""

    def __str__(self) -> str:
        """Give the tables and then the warnings, as plain text."""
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
    page = None if out is None else user_path(out)
    if page:
        require_outside_runs(page)
        require_page_or_nothing(page, _TITLE)
    opened = _open_runs([run.path if isinstance(run, Certificate) else user_path(run) for run in runs])
    paired, unpaired = _paired_table(opened)
    warnings = [*_differences(opened), *unpaired, *_scale_warnings(opened), *_caveat_warnings(opened)]
    comparison = Comparison(table=_side_by_side(opened), paired=paired, warnings=warnings)
    if page:
        _write_page(comparison, page)
    return comparison


def shown_tables(comparison: Comparison) -> list[Table]:
    """Return the tables of a comparison that have any rows."""
    return [table for table in (comparison.table, comparison.paired) if table.rows]


@dataclass(frozen=True)
class _Run:
    """One of the runs being compared, under the name that the tables give it."""

    name: str
    stored: StoredRun
    certificate: Certificate

    @cached_property
    def cells(self) -> list["_Cell"]:
        """Every cell of the run, in order. A run without a sweep has one."""
        return [_Cell(self, index) for index in range(len(self.stored.cells))]

    @property
    def primary(self) -> "_Cell":
        """The run's first primary cell."""
        return self.cells[self.stored.first_primary]

    @property
    def is_sweep(self) -> bool:
        """Whether the run has several cells."""
        return len(self.cells) > 1


@dataclass(frozen=True, eq=False)
class _Cell:
    """One cell of a run being compared."""

    run: _Run
    index: int

    @property
    def settings(self) -> dict[str, Json]:
        """The cell's values on its sweep's axes; empty without a sweep."""
        return self.run.certificate.cells[self.index].settings if self.run.is_sweep else {}

    @property
    def name(self) -> str:
        """The run's name, followed in a sweep by the cell's settings."""
        return f"{self.run.name} ({label(self.settings)})" if self.run.is_sweep else self.run.name

    @property
    def frozen(self) -> dict[str, Json]:
        """The cell's entry in the frozen study."""
        return self.run.stored.cells[self.index]

    @property
    def data(self) -> Json:
        """A value that is equal for two cells exactly when all their data is, latents included."""
        return self.frozen["parts"] or [self.frozen["inputs"], self.frozen["source"], self.frozen["seed"]]

    @property
    def horizon(self) -> int | None:
        """The number of steps that a rollout predicts; None for other certificates."""
        return self.frozen["protocol"]["horizon"] if self.run.stored.certificate == "rollout" else None


def _open_runs(folders: Sequence[Path]) -> list[_Run]:
    """Open runs of one kind of certificate. Each is named after its folder, or its path if two folders share a name."""
    short = len({folder.resolve().name for folder in folders}) == len(folders)
    named = {folder.resolve().name if short else str(folder): folder for folder in folders}
    runs = [_Run(name, StoredRun(folder), load(folder)) for name, folder in named.items()]
    kinds = sorted({run.stored.certificate for run in runs})
    if len(kinds) > 1:
        raise InputError(f"The runs are of different certificates: {listed(kinds)}. Compare those of one kind.")
    return runs


def _side_by_side(runs: Sequence[_Run]) -> Table:
    """Tabulate verdicts and key figures, with a column for each run and after it one for each cell of its sweep."""
    columns: list[tuple[str, Certificate, Certificate | CellResult]] = []
    for run in runs:
        columns.append((run.name, run.certificate, run.certificate))
        if run.is_sweep:
            columns += [(cell.name, run.certificate, run.certificate.cells[cell.index]) for cell in run.cells]
    names, certificates, results = zip(*columns, strict=True)

    rows: list[Row] = [
        ["standing", *(certificate.standing for certificate in certificates)],
        ["judged by", *(certificate.judged_by for certificate in certificates)],
    ]
    for claim in dict.fromkeys(claim for result in results for claim in result.claims):
        rows.append([claim, *(each.claims[claim].verdict.value if claim in each.claims else "" for each in results)])
    if any(result.caveats for result in results):
        rows.append(["caveats", *(", ".join(result.caveats) or "none" for result in results)])
    metrics = dict.fromkeys(metric for result in results for metric in result.metrics)
    for pattern in _KEY_METRICS[runs[0].stored.certificate]:
        shown = [metric for metric in metrics if fnmatchcase(metric, pattern)]
        rows += [[metric, *(result.metrics.get(metric) for result in results)] for metric in shown]
    return Table(name="runs", title="Side by side", columns=["", *names], rows=rows)


def _pairs(runs: Sequence[_Run]) -> Iterator[tuple[_Cell, _Cell]]:
    """Yield every cell but the first run's first primary one, with the cell of the first run that it is set against.

    That is the cell with the same settings, if there is another, and else the first primary one.
    """
    first = runs[0]
    for run in runs:
        for cell in run.cells:
            alike = [other for other in first.cells if other is not cell and other.settings == cell.settings]
            if cell is not first.primary:
                yield cell, alike[0] if alike else first.primary


def _paired_table(runs: Sequence[_Run]) -> tuple[Table, list[str]]:
    """Tabulate the paired differences in loss, and warn of cells that could not be paired, or not at their horizon."""
    sweeps = any(run.is_sweep for run in runs)
    rows: list[Row] = []
    warnings = []
    for cell, reference in _pairs(runs):
        both = f"{cell.name} and {reference.name}"
        step = min(cell.horizon, reference.horizon) if cell.horizon and reference.horizon else None
        ours, theirs = (read_losses(each.run.stored, each.index, step) for each in (cell, reference))
        shared = None if ours is None or theirs is None else theirs.join(ours, on="item").sort("item")
        if shared is None or shared.is_empty():
            warnings.append(f"{both} share no opened test item, so they have no paired difference.")
            continue
        if cell.horizon != reference.horizon:
            warnings.append(f"{both} are paired at step {step}, the last that both have.")
        rows.append([cell.name, *_paired_difference(shared), *([reference.name] if sweeps else [])])
    against = 'the cell under "against"' if sweeps else runs[0].name
    caption = (
        f"Each run's loss minus that of {against}, on the test items that both have, averaged within units. "
        "Lower is better. The interval is a 95% bootstrap, and p is a two-sided sign-flip test."
    )
    columns = ["run", "items", "units", "difference", "low", "high", "p", *(["against"] if sweeps else [])]
    return Table(name="paired", title="Paired differences", caption=caption, columns=columns, rows=rows), warnings


def _paired_difference(shared: pl.DataFrame) -> Sequence[int | float]:
    """Return the numbers of items and units, and the mean of `loss_right − loss` over units with its interval and p."""
    units = shared["unit"].rank("dense").to_numpy()
    differences = unit_means((shared["loss_right"] - shared["loss"]).to_numpy(), units)
    p = min(1.0, 2 * min(sign_flip_p(differences, 0), sign_flip_p(-differences, 0)))
    return shared.height, len(differences), float(differences.mean()), *bootstrap_interval(differences, 0), p


def _differences(runs: Sequence[_Run]) -> Iterator[str]:
    """Yield a warning for each way in which a later run's rules, settings or data differ from the first run's."""
    first = runs[0]
    for run in runs[1:]:
        differ = f"{run.name} and {first.name} differ in"
        releases = run.certificate.judged_by, first.certificate.judged_by
        if releases[0] != releases[1]:
            yield f"{differ} their releases, {' and '.join(releases)}, so other rules may have given their verdicts."
        for table in ("gates", "protocol"):
            ours, theirs = run.primary.frozen[table], first.primary.frozen[table]
            keys = [key for key in ours if key in theirs and ours[key] != theirs[key]]
            if keys:
                yield f"{differ} their {table}: {listed(keys, 10)}."
        if not _same_data(run.primary, first.primary):
            yield f"{differ} their data."


def _same_data(one: _Cell, other: _Cell) -> bool:
    """Return whether two cells have the same measurements, or the same episodes whatever their latents."""
    if one.data == other.data:
        return True
    if one.run.stored.certificate in ("closure", "rollout", "planning"):
        ours, theirs = _episode_digests(one), _episode_digests(other)
        return all(ours[part] == theirs[part] for part in ours.keys() & theirs.keys())
    # Another release may store more of the same measurements in some parts.
    return (
        one.run.certificate.judged_by != other.run.certificate.judged_by
        and bool(one.frozen["parts"].items() & other.frozen["parts"].items())
        and one.frozen["counts"] == other.frozen["counts"]
    )


def _episode_digests(cell: _Cell) -> dict[str, str]:
    """Return, for each opened part of a cell of episodes, a digest of its ids, links, actions and states."""
    stored, digests = cell.run.stored, {}
    for part in stored.places("loaded", cell.index, ("train", "dev", "test")):
        observations = stored.bundle("loaded", cell.index, part).tables["observations"]
        digests[part] = table_digest(observations.select(pl.col(_EPISODE_COLUMNS)))
    return digests


def _scale_warnings(runs: Sequence[_Run]) -> list[str]:
    """Warn that closure's errors are not on one scale, if any two compared cells have different representations."""

    def space(cell: _Cell) -> Json:
        """Return a value that is equal for two cells whose errors are distances in the same representation."""
        return cell.data, cell.frozen["protocol"].get("site"), cell.frozen["protocol"].get("subspace", "whole")

    different = any(space(cell) != space(reference) for cell, reference in _pairs(runs))
    return [_OWN_SPACES] if different and runs[0].stored.certificate == "closure" else []


def _caveat_warnings(runs: Sequence[_Run]) -> Iterator[str]:
    """Yield a warning for each caveat of each run."""
    for run in runs:
        for code, text in run.certificate.caveats.items():
            yield f"{run.name} has the caveat {code}. {text}"


def _write_page(comparison: Comparison, page: Path) -> None:
    """Write a comparison as one HTML file, with its tables and a plot of each key figure."""
    names = comparison.table.columns[1:]
    numeric = [row for row in comparison.table.rows if not any(isinstance(value, str) for value in row[1:])]
    panels = [dots(str(row[0]), names, {"run": [None if v is None else float(v) for v in row[1:]]}) for row in numeric]
    exhibits: list[Exhibit] = [*shown_tables(comparison)]
    exhibits.append(Figure(name="metrics", title="Key figures", caption="One mark a run or cell.", panels=[*panels]))
    write_file(page, exhibit_page(_TITLE, "Finished runs, side by side.", comparison.warnings, exhibits))
