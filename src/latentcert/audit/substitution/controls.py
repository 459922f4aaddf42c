"""The claims that rest on substitution's controls. Their rows are evidence, and all that follows is recomputed."""

from collections import Counter
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Near, Stage
from latentcert.audit.findings import Findings
from latentcert.audit.inference import codes
from latentcert.audit.state.ratios import ROUNDING, ratio
from latentcert.audit.substitution.fit import RESPONSES, Split

_CLAIM = "individual"


def individual(stage: Stage, cell: Cell, split: Split) -> None:
    """Adds the checks and metrics of `individual`. The metrics of `accuracy` must be in the stage already."""
    if len(split.folds[0].fit.bridge) < 2:
        stage.untestable(_CLAIM, "explained", origin="ours")
        return
    parts = pl.concat(cell.bundle("loaded", part).tables["entities"] for part in cell.parts)
    named = any(column.is_not_null().any() for column in parts if column.name in ("category", "session"))
    controls = ["explained", *["within_category"] * named, "typical", "unfamiliar"]
    modalities = {branch.modality: branch.own for branch in split.branches}
    tables, here = cell.bundle("scored", RESPONSES).tables, cell.about("scored", RESPONSES)
    with here.reading():
        rows, refits = tables["controls"], tables["refits"]
        _check_rows(rows, refits, [(name, each) for name in controls for each in modalities], split, here)
        for modality, own in modalities.items():
            made = Stage(claimed=stage.claimed)
            _controls(made, cell, controls, modality, rows.filter(modality=modality), refits.filter(modality=modality))
            excused, passed = own and not made.passes(_CLAIM, "explained"), made.passes(_CLAIM)
            if passed:
                _doubts(made, cell, modality, stage.metrics, rows, refits)
            for check in made.checks[_CLAIM]:
                stage.measure(f"{check.name}.{modality}", check.value)
                found = replace(check, excused=excused or check.name not in controls)
                stage.checks.setdefault(_CLAIM, []).append(found)


def within_category(stage: Stage) -> None:
    """Adds the checks of `within_category`, which are those of that name in `individual`."""
    stage.checks["within_category"] = [check for check in stage.checks[_CLAIM] if check.name == "within_category"]
    if not stage.checks["within_category"]:
        stage.untestable("within_category", "within_category", origin="ours")


def _check_rows(
    rows: pl.DataFrame, refits: pl.DataFrame, due: list[tuple[str, str]], split: Split, here: Findings
) -> None:
    """Checks that each control that is due was fitted, and that its rows are of test entities, in their own groups."""
    here.on_trust("The controls' fits, the entities that they keep and their copies: the tables controls and refits.")
    with here.verifying("Rows of the controls that are of test entities, in their groups: {}.", rows.height):
        fitted = Counter(refits.select("control", "modality").rows()) == Counter(due * len(split.folds))
        here.require(fitted, "table refits: has not one row for each fold, modality and control")
        here.require((refits["free"] >= 1).all(), "table refits: free is under 1")
        here, keys = here.about("table controls"), [name for name in split.entities.columns if name != "group"]
        known = rows.join(split.entities.rename({"group": "given"}), on=keys, nulls_equal=True)
        here.require(known.height == rows.height, "has a row that is not a test entity's")
        here.require(not rows.select("control", "modality", "entity").is_duplicated().any(), "has an entity twice")
        here.require((rows["repeatable"] >= 0).all(), "repeatable is negative")
        # Only `unfamiliar` may join groups, and no control may split one.
        moved = (pl.col("control") != "unfamiliar") & (pl.col("copied") | (pl.col("group") != pl.col("given")))
        torn = pl.col("group").n_unique().over("control", "modality", "given") > 1
        here.require(known.filter(moved | torn).is_empty(), "the groups are not those of the entities")


def _controls(
    stage: Stage, cell: Cell, controls: list[str], modality: str, rows: pl.DataFrame, refits: pl.DataFrame
) -> None:
    """Adds one modality's check for each control: it explains enough of what is left and repeatable."""
    scope = {"modality": modality}
    for name in controls:
        own, free = rows.filter(control=name), refits.filter(control=name)["free"].to_numpy()
        if own["group"].n_unique() < cell.gates["min_units"] or not len(free):
            stage.untestable(_CLAIM, name, scope, "ours")
        else:
            value, bounds = _share(own, 5 / free.min())
            stage.check(_CLAIM, name, value, ">", cell.gates["explained"], "ours", scope, interval=bounds)


def _share(rows: pl.DataFrame, allowance: float) -> tuple[float, Interval]:
    """Σ gain ÷ Σ repeatable, with Student's interval over groups, which the allowance widens."""
    gain, repeatable = rows["gain"].to_numpy(), rows["repeatable"].to_numpy()
    found = ratio(gain, repeatable, codes(rows["group"]))
    value, low, high = (found.value, found.low, found.high) if repeatable.any() else np.zeros(3)
    low, high = low - allowance * rows["copied"].to_numpy().mean(), np.maximum(high, 0) + allowance
    return Near(value, ROUNDING), (Near(low, ROUNDING), Near(high, ROUNDING))


def _doubts(
    stage: Stage, cell: Cell, modality: str, metrics: dict[str, float], rows: pl.DataFrame, refits: pl.DataFrame
) -> None:
    """Adds `stability` and `lost_repeats`, for a modality whose controls all pass."""
    scope, last = {"modality": modality}, {"modality": modality, "control": "unfamiliar"}
    share = refits.filter(**last)["gain"].to_numpy().mean() / rows.filter(**last)["repeatable"].to_numpy().mean()
    stage.check(_CLAIM, "stability", Near(share, ROUNDING), ">", cell.gates["explained"], "ours", scope)
    if repeats := cell.bundle("loaded", "train").facts.get("repeat_share"):
        cell.findings.on_trust("The fact repeat_share, which decides lost_repeats: the single repeats are not stored.")
        worst = np.max([metrics.get(f"nmmse.test.{modality}.{panel}", np.nan) for panel in (0, 1)])
        stage.check(_CLAIM, "lost_repeats", repeats, "<", Near((1 - worst) / 2, 1e-15), "ours", scope)
