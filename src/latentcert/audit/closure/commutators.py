"""The claim `commutativity`."""

import itertools
import math
from functools import cache

import numpy as np
import polars as pl
from scipy.stats import mannwhitneyu

from latentcert.audit.blocks import norms, take
from latentcert.audit.cell import Cell
from latentcert.audit.closure.bounds import MOST_WORD_STARTS, Pair, commutator_pairs
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.figures import Near, Stage
from latentcert.audit.forest import spread_evenly
from latentcert.audit.inference import Paired
from latentcert.checks.arrays import Array, Floats

_CLAIM = "commutativity"


def commutativity(stage: Stage, cell: Cell, rows: SiteRows, steps: Walked) -> None:
    maps, triples = rows.site.maps, cell.protocol["matched_pairs"]
    if triples:
        triples = [triple for triple in triples if all(maps.get("action", action) for action in triple)]
        pairs = {(a, other): other == c for a, b, c in triples for other in (b, c)}
        known: dict[Pair, bool | None] = dict(pairs)
    else:
        known = {pair: rows.algebra.commute(*pair) for pair in itertools.combinations(rows.site.scored, 2)}
        known = commutator_pairs(known, cell.seed)
    sources = np.unique(rows.part.parent[steps.kept["row"].astype(np.int64)])
    sources = sources[spread_evenly(len(sources), MOST_WORD_STARTS)]
    if not rows.algebra.discrete or not len(sources) or (rows.own and not rows.live):
        known = {}
    table = _table(rows, known, sources)
    values = dict(zip(known, table["commutator"].to_numpy().reshape(len(known), -1), strict=True)) if known else {}
    if triples and values:
        _matched(stage, cell, [(values[a, b], values[a, c]) for a, b, c in triples], rows.part.unit[sources])
        return
    apart, together = (
        np.array([values[pair].mean() for pair in known if known[pair] is kind]) for kind in (False, True)
    )
    if not len(apart) or not len(together):
        stage.untestable(_CLAIM, "auroc")
        return
    auroc, p = _ranking(stage, apart, together)
    stage.measure(f"{_CLAIM}.p", p)
    if 1 / math.comb(len(apart) + len(together), len(apart)) >= cell.gates["alpha"]:
        stage.untestable(_CLAIM, "rank_test", origin="ours")
        return
    stage.check(_CLAIM, "auroc", auroc, ">=", cell.gates["commutator_auroc"])
    stage.check(_CLAIM, "rank_test", p, "<", cell.gates["alpha"], "ours")


def _table(rows: SiteRows, known: dict[Pair, bool | None], sources: Array) -> pl.DataFrame:
    h, maps, scales = take(rows.points, sources), rows.site.maps, rows.site.scales
    moved = cache(lambda action: maps.action(action)(h))
    found, slack = [np.zeros(0)], [np.zeros(0)]
    for number, (a, b) in enumerate(known):
        one, other = maps.action(b)(moved(a)), maps.action(a)(moved(b))
        composed, single = (
            np.mean([norms(end - h) for end in ends], axis=0) for ends in ((one, other), (moved(a), moved(b)))
        )
        divisor = np.maximum(np.maximum(composed, single), scales.floor)
        commutator = norms(one - other) / divisor
        if rows.live:
            rows.here.on_trust("The live predictor's commutators: its outputs for them are not stored.")
            claimed = rows.stored("commutators", "commutator", slice(number * len(h), (number + 1) * len(h)))
            commutator = commutator if claimed is None else claimed
        slack.append(1e-11 * (scales.norm + scales.displacement) / divisor)
        found.append(commutator)
    pairs = pl.DataFrame(
        [(a, b, commute) for (a, b), commute in known.items()],
        {"a": pl.String, "b": pl.String, "commute": pl.Boolean},
        orient="row",
    )
    mine = pairs[np.arange(len(known)).repeat(len(h))].with_columns(
        row=np.tile(sources, len(known)),
        unit=np.tile(rows.part.unit[sources], len(known)),
        commutator=np.concatenate(found),
    )
    return rows.settle("commutators", mine, np.concatenate(slack))


def _ranking(stage: Stage, apart: Floats, together: Floats) -> tuple[float, float]:
    """The AUROC and its p. Means that differ only in their last digits may rank either way, or tie."""
    method = "exact" if len(apart) * len(together) <= 2500 else "asymptotic"
    untied = [values * (1 + 1e-13 * np.linspace(0, 1, len(values))) for values in (apart, together)]
    readings = [(apart, together), (untied[0] * (1 - 1e-12), untied[1]), (untied[0] * (1 + 1e-12), untied[1])]
    readings += [(apart.round(12), together.round(12))] * (method == "asymptotic")
    tests = [mannwhitneyu(*reading, alternative="greater", method=method) for reading in readings]
    areas, ps = [test.statistic / (len(apart) * len(together)) for test in tests], [test.pvalue for test in tests]
    auroc = Near(areas[0], np.ptp(areas))
    stage.measure(f"{_CLAIM}.auroc", auroc)
    stage.measure(f"{_CLAIM}.commuting", together.mean())
    stage.measure(f"{_CLAIM}.non_commuting", apart.mean())
    return auroc, Near(ps[0], np.ptp(ps))


def _matched(stage: Stage, cell: Cell, triples: list[tuple[Floats, Floats]], units: Array) -> None:
    apart, together = np.array(triples).transpose(1, 0, 2)
    _ranking(stage, apart.mean(axis=1), together.mean(axis=1))
    gap = Paired.of(apart.ravel(), together.ravel(), np.tile(units, len(triples)))
    stage.measure(f"{_CLAIM}.difference", gap.mean())
    stage.measure_interval(f"{_CLAIM}.difference", gap.interval())
    stage.measure(f"{_CLAIM}.dz", gap.dz())
    stage.measure(f"{_CLAIM}.share_positive", np.mean(apart > together))
    stage.check(_CLAIM, "beats_matched", gap.p(cell.gates["min_units"]), "<=", cell.gates["alpha"])
    stage.check(_CLAIM, "effect_size", gap.dz(), ">=", cell.gates["commutator_effect"], "ours")
