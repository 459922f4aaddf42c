"""A study of several models: that they share their episodes, their ranking, and the model that leads it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import stdtrit

from latentcert.audit.cell import Cell, Outcome
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.folder import table_digest
from latentcert.audit.ledger import LEDGER, Ledger, failed
from latentcert.checks.arrays import Floats, Json
from latentcert.checks.records import Verdict
from latentcert.stored.records import CertificateRecord, RankedModel

_TIE = 1e-9
_FIGURES = ("value", "low", "high", "difference", "difference_low", "difference_high")


def influences(rows: pl.DataFrame, moves: Floats) -> pl.DataFrame:
    """The table `ranking`: how far the rows of each unit move a figure, from how far each row does."""
    unit = pl.concat_str([name for name in ("part", "unit") if name in rows.columns], separator="/")
    return rows.select(unit=unit, influence=pl.Series(moves)).group_by("unit").sum().sort("unit")


def standard_error(moves: Floats) -> Floats:
    """A figure's standard error, from the units' influences along the last axis."""
    count = moves.shape[-1]
    return np.sqrt(np.sum(moves**2, axis=-1) * count / (count - 1))


def check_episodes(cells: Iterable[Cell]) -> None:
    """Checks that each part holds the same episodes for every model."""
    first: dict[str, str] = {}
    for cell in cells:
        for part in cell.parts:
            here = cell.about("loaded", part)
            with here.reading(), here.verifying("Parts with the same episodes for every model: {}."):
                found = table_digest(cell.bundle("loaded", part).tables["observations"]["id", "parent", "unit"])
                here.require(first.setdefault(part, found) == found, "has other episodes than the first model")


def _rank(identity: Json, cells: list[Outcome], headline: str) -> list[RankedModel]:
    """The ranking that is due, without its reasons."""
    name = "dev." * (identity["unseal"] == "never") + ("relative" if headline == "planning" else "skill")
    rows: dict[str, Json] = {model: {"cell": None, "verdict": Verdict.NOT_TESTED} for model in identity["models"]}
    for number, cell in enumerate(cells):
        rows[cell.identity["model"]] = {"cell": number, "verdict": cell.claims[headline].verdict}
    ranked = sorted((cell for cell in cells if cell.influences), key=lambda cell: -cell.figure(name))
    if ranked:
        units = sorted({unit for cell in ranked for unit in cell.influences})
        moves = np.array([[cell.influences.get(unit, 0.0) for unit in units] for cell in ranked])
        values = np.array([cell.figure(name) for cell in ranked])
        quantile = stdtrit(len(units) - 1, 1 - 0.025 / max(len(ranked) - 1, 1))
        for cell, value, own in zip(ranked, values, moves, strict=True):
            margins, gap = quantile * standard_error(moves - own), value - values[0]
            ends = cell.figure(f"{name}.low"), cell.figure(f"{name}.high")
            row = rows[cell.identity["model"]]
            row |= zip(_FIGURES, (value, *ends, gap, gap - margins[0], gap + margins[0]), strict=True)
            row["tied_with_best"] = not (values - value > margins + _TIE).any()
    order = dict.fromkeys([*(cell.identity["model"] for cell in ranked), *rows])
    return [RankedModel(model=model, reason="", **rows[model]) for model in order]


def check_ranking(record: CertificateRecord, identity: Json, cells: list[Outcome], here: Findings) -> list[RankedModel]:
    """Compares the certificate's ranking with the one that follows from the cells, and returns the latter."""
    mine, stored = _rank(identity, cells, list(cells[0].claims)[-1]), {each.model: each for each in record.models}
    here.equal("the order of the models", *([each.model for each in ranking] for ranking in (record.models, mine)))
    for due in (each for each in mine if each.model in stored):
        about, theirs = here.about(f"model {due.model}"), stored[due.model]
        with here.verifying("Models whose figures in the ranking were recomputed: {}."):
            for key in ("cell", "verdict", "tied_with_best"):
                about.equal(key, getattr(theirs, key), getattr(due, key))
            for key in _FIGURES:
                found, figure = getattr(theirs, key), getattr(due, key)
                same = agrees(found, None if figure is None else Near(figure, _TIE))
                about.require(same, f"{key} is {found}, recomputed as {figure}")
    return mine


def led_by_first(ranking: list[RankedModel], cells: list[Outcome], ledger: Ledger, findings: Findings) -> list[Outcome]:
    """The cells, with only the leading model's as primary, after a check that no other was diagnosed."""
    here = findings.about(LEDGER)
    standing = [each.cell for each in ranking if each.cell is not None and not failed(ledger.cells[each.cell])]
    if not standing:
        raise here.fatal("ends with a certificate, though every model failed")
    if len(standing) < len(ranking):
        here.on_trust("That the models which are said to have failed did fail, and with those errors.")
    for number, events in enumerate(ledger.cells):
        may_be = number == standing[0] or ("diagnosed", "") not in events
        here.require(may_be, f"cell {number} was diagnosed, though its model does not lead")
    return [replace(cell, identity=cell.identity | {"primary": n == standing[0]}) for n, cell in enumerate(cells)]
