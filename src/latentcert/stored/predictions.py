"""A run's test evidence, joined to the ids, labels and units that the user gave: its predictions, and its losses."""

import polars as pl

from latentcert.checks.arrays import Json
from latentcert.stored.run import StoredRun

_ENTITY_TABLES = {
    "planning": ("test", "problems"),
    "substitution": ("test_responses", "errors"),
    "execution": ("test", "beliefs"),
}
"""For the certificates that judge entities or problems: the stage, and its table, that hold the main test evidence."""
_ENCODED = "^(key|row|unit|state(_.*)?|(.*_)?read(_.*)?|surprise_.*)$"
"""The columns of evidence that mean nothing without the run's own numbering and scales."""
_STILL = 1e-6
"""A step shorter than this share of the training steps' RMS length has no relative error."""


def read_predictions(run: StoredRun, cell: int | None = None) -> pl.DataFrame | None:
    """Return a cell's main table of test evidence, or None if no test row was predicted."""
    rows, fit = _test_evidence(run, cell)
    if rows is None or run.certificate in _ENTITY_TABLES:
        return rows
    observations = _observations(run, cell, rows)
    given = observations.select("id", "unit", pl.col("^action(_.*)?$"), *state_columns(observations))
    # A user's name may be that of another column here, and then the stored one stays.
    names = run.bundle("loaded", cell, "test").facts.get("names", {})
    taken = {*given.columns, *rows.select(pl.exclude(_ENCODED)).columns} - names.keys()
    given = given.rename(names if taken.isdisjoint(names.values()) else {}, strict=False)
    for index, variable in enumerate(fit.get("state") or []):
        if f"read_{index}" in rows.columns:
            given = given.with_columns(_decoded(variable, rows[f"read_{index}"]).alias(f"predicted_{variable['name']}"))
    return given.hstack(rows.select(pl.exclude(_ENCODED)))


def read_losses(run: StoredRun, cell: int, step: int | None = None) -> pl.DataFrame | None:
    """Return each test `item` of a cell with its `unit` and `loss`, or None if it has no losses.

    An item has the same name in every run, so two runs' losses can be joined on it. A rollout's are taken after
    `step` steps.
    """
    rows, fit = _test_evidence(run, cell)
    if rows is None:
        return None
    if run.certificate == "planning":
        # A problem is the same only under the same task and horizon.
        targets = run.bundle("scored", cell, "test").arrays["targets"]
        items = [f"{start}|{target.round(6).tolist()}" for start, target in zip(rows["id"], targets, strict=True)]
        return rows.select("unit", item=pl.Series(items), loss=-pl.col("model"))
    if run.certificate == "execution":
        return rows.filter(row="fused").select(item="entity", unit="group", loss="energy")
    if run.certificate == "substitution":
        rows = rows.select(item="entity", unit="group", loss=pl.col("error") / pl.col("population").mean())
    else:
        rows = _step_losses(rows, fit) if run.certificate == "closure" else _state_losses(rows, fit, step)
        if rows is None:
            return None
        item = pl.concat_str(pl.col("^(id|action.*|state.*)$").cast(pl.String), separator="|")
        rows = _observations(run, cell, rows).select("unit", item=item, loss=rows["loss"])
    # An entity has a row for each branch, and rollouts that fork later share their first steps.
    return rows.group_by("item", "unit").agg(pl.col("loss").mean())


def state_columns(observations: pl.DataFrame) -> list[str]:
    """Return the names of the columns that hold the state, in the order of its variables."""
    names = observations.columns
    return ["state"] if "state" in names else sorted(name for name in names if name.startswith("state_"))


def _test_evidence(run: StoredRun, cell: int | None) -> tuple[pl.DataFrame | None, Json]:
    """Return a cell's main table of test evidence, or None, and the facts of the fit behind a table of steps."""
    stage, table = _ENTITY_TABLES.get(run.certificate, ("test", "steps"))
    if not run.places("scored", cell, [stage]):
        return None, {}
    fit = {} if run.certificate in _ENTITY_TABLES else run.bundle("fitted", cell).facts
    if run.certificate == "closure":
        table, fit = f"steps/{fit['primary']}", fit["sites"][fit["primary"]]
    tables = run.bundle("scored", cell, stage).tables
    rows, starts = tables.get(table), tables.get("starts")
    if rows is not None and starts is not None and "part" in starts.columns and (starts["part"] != "test").any():
        rows = rows.with_columns(starts["part"].gather(rows["start"]))  # With folds, every part's starts are judged.
    return rows, fit


def _observations(run: StoredRun, cell: int | None, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the observation at which each row of evidence ends. It is of `test`, unless the row names its `part`."""
    parts = rows.partition_by("part", as_dict=True) if "part" in rows.columns else {("test",): rows}
    return pl.concat(run.bundle("loaded", cell, str(n)).tables["observations"][r["row"]] for (n,), r in parts.items())


def _decoded(variable: Json, readings: pl.Series) -> pl.Series:
    """Convert one variable's stored readings to the user's units, or to the text of its labels."""
    if variable["labels"] is None:
        return readings.cast(pl.Float64) * variable["scale"] + variable["mean"]
    # A rollout that diverged, or a readout's unknown label, is stored as -1.
    return pl.Series(variable["labels"]).gather(readings.cast(pl.Int64).set(readings < 0, None))


def _step_losses(steps: pl.DataFrame, fit: Json) -> pl.DataFrame:
    """Return the `row` and relative error, as `loss`, of each closure step that moved and repeats no known start."""
    moved = pl.col("moved")
    judged = steps.filter(~pl.col("repeat"), moved > 0, moved >= _STILL * fit["scales"]["displacement"])
    return judged.select("row", loss=pl.col("map" if "map" in steps.columns else "moved") / moved)


def _state_losses(steps: pl.DataFrame, fit: Json, step: int | None) -> pl.DataFrame | None:
    """Return each rollout's `row` after `step` steps, and its `loss` there; None if the run had no state.

    The loss is the mean over variables of the squared distance between standardised numbers or one-hot labels. It is
    in the state's terms, so that different latents can be compared.
    """
    losses = []
    for index, variable in enumerate(fit["state"] or []):
        read, true = pl.col(f"read_{index}"), pl.col(f"state_{index}")
        losses.append((read - true) ** 2 if variable["labels"] is None else 2.0 * (read != true))
    return steps.filter(step=step).select("^(row|part)$", loss=pl.mean_horizontal(losses)) if losses else None
