"""Runs side by side, with paired differences where they share test items."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import polars as pl

from latentcert.numerics.inference import bootstrap_interval, sign_flip_p, unit_means
from latentcert.runs.registry import find_method
from latentcert.runs.stored import StoredRun
from latentcert.schema.base import Json, Record
from latentcert.schema.certificate import CertificateRecord
from latentcert.schema.errors import InputError, listed
from latentcert.schema.exhibits import Row, Table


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
