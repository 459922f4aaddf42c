"""`commutativity`: do the maps commute where the actions do, and only there?"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, check, untestable
from latentcert.claims.controls import beats
from latentcert.closure.evidence import SiteEvaluation, without_repeats
from latentcert.closure.sampling import Sampling
from latentcert.closure.settings import ClosureCell
from latentcert.dynamics.forest import take
from latentcert.numerics.inference import auroc, bootstrap_interval, effect_size, rank_test_p, unit_means
from latentcert.numerics.norms import norms
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Floats


def commutator_rows(
    cell: ClosureCell, evaluation: SiteEvaluation, steps: pl.DataFrame, sampling: Sampling
) -> pl.DataFrame | None:
    """Each pair's commutator at each new test start."""
    matched, commute = cell.protocol.matched_pairs, evaluation.algebra.commute
    pairs = (
        list(dict.fromkeys((a, other) for a, *others in matched for other in others))
        if matched
        else sampling.commutators(list(itertools.combinations(evaluation.fit.scored, 2)), commute, cell.seed)
    )
    starts = np.unique(evaluation.held.parent[without_repeats(steps)["row"].to_numpy()])
    starts = starts[evenly_spaced(len(starts), sampling.probing_starts)]
    if not pairs or not len(starts) or not all(evaluation.endpoints.knows(a) for pair in pairs for a in pair):
        return None
    h, after = take(evaluation.array, starts), evaluation.endpoints.after
    single = {action: after(h, (action,)) for action in sorted({a for pair in pairs for a in pair})}
    frames = []
    for a, b in pairs:
        first, second = single[a], single[b]
        if first is None or second is None:
            return None
        one, other = np.asarray(after(first, (b,))), np.asarray(after(second, (a,)))
        # Two actions that undo each other end where they began, which would leave nothing to divide by.
        size = np.maximum(norms(one - h) + norms(other - h), norms(first - h) + norms(second - h)) / 2
        commutator = norms(one - other) / np.maximum(size, max(evaluation.fit.scales.metric("relative").floor, 1e-300))
        frame = pl.DataFrame({"row": starts, "unit": evaluation.held.units[starts], "commutator": commutator})
        frames.append(frame.with_columns(a=pl.lit(a), b=pl.lit(b), commute=pl.lit(commute(a, b), pl.Boolean)))
    return pl.concat(frames)


def by_pair(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("a", "b", "commute", maintain_order=True).agg(pl.col("commutator").mean())


def commutativity_checks(cell: ClosureCell, rows: pl.DataFrame | None) -> ChecksAndMetrics:
    if rows is None:
        lacks = "It needs two or more discrete actions whose maps can be applied in any order, and new test starts."
        return [untestable("auroc", lacks)], {}
    if cell.protocol.matched_pairs:
        return _matched_checks(cell, rows, cell.protocol.matched_pairs)
    pairs = by_pair(rows)
    apart, together = (pairs.filter(commute=value)["commutator"].to_numpy() for value in (False, True))
    if not len(apart) or not len(together):
        lacks = (
            f"The test needs pairs of actions known to commute, and pairs known not to. It has {len(together)} "
            f"and {len(apart)}. Only a state of labels shows which is which. List the first in protocol.commuting."
        )
        return [untestable("auroc", lacks)], {}
    area, p = auroc(apart, together), rank_test_p(apart, together)
    metrics: dict[str, float | None] = {
        "commutativity.auroc": area,
        "commutativity.p": p,
        "commutativity.commuting": together.mean(),
        "commutativity.non_commuting": apart.mean(),
    }
    if 1 / math.comb(len(apart) + len(together), len(apart)) >= cell.gates.alpha:
        lacks = f"No ranking of {len(apart) + len(together)} pairs of actions could be significant. Add actions."
        return [untestable("rank_test", lacks, origin="ours")], metrics
    fails = "The maps' commutators do not set the pairs that commute apart from those that do not"
    return [
        check("auroc", area, ">=", cell.gates.commutator_auroc, origin="paper", measure="AUROC", fails=fails),
        check("rank_test", p, "<", cell.gates.alpha, origin="ours", measure="p of the ranking", form="p", fails=fails),
    ], metrics


def _matched_checks(cell: ClosureCell, rows: pl.DataFrame, triples: Sequence[Sequence[str]]) -> ChecksAndMetrics:
    groups = rows.partition_by("a", "b", as_dict=True)

    def commutators(position: int) -> Floats:
        """(triples, starts)"""
        return np.stack([groups[triple[0], triple[position]]["commutator"].to_numpy() for triple in triples])

    apart, together = commutators(1), commutators(2)
    differences = unit_means((apart - together).mean(axis=0), next(iter(groups.values()))["unit"].to_numpy())
    low, high = bootstrap_interval(differences, cell.seed)
    size = effect_size(differences)
    fails = "Actions on one entity are not shown to commute less than their matched actions on two"
    return [
        beats(
            "beats_matched", differences, cell.gates, cell.seed, origin="paper", control="matched pairs", fails=fails
        ),
        check(
            "effect_size",
            size,
            ">=",
            cell.gates.commutator_effect,
            origin="ours",
            measure="effect size",
            fails=fails,
            lacks="An effect size needs two or more units. Hold out more.",
        ),
    ], {
        "commutativity.auroc": auroc(apart.mean(axis=1), together.mean(axis=1)),
        "commutativity.commuting": together.mean(),
        "commutativity.non_commuting": apart.mean(),
        "commutativity.difference": differences.mean(),
        "commutativity.difference.low": low,
        "commutativity.difference.high": high,
        "commutativity.dz": size,
        "commutativity.share_positive": np.mean(apart > together),
    }
