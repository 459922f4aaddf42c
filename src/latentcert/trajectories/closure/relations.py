"""The claims `commutativity` and `inverse`: do the maps obey the relations that hold among the actions?"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats, norms
from latentcert.checks.check import NOT_FINITE, ChecksAndMetrics, Metrics, beats, check, untestable
from latentcert.checks.resampling import (
    auroc,
    bootstrap_interval,
    effect_size,
    evenly_spaced,
    rank_test_p,
    stable_hash,
    unit_means,
)
from latentcert.inputs.forest import Moves, Word, take
from latentcert.trajectories.closure.evidence import (
    ROUND_TRIP,
    Columns,
    SiteEvaluation,
    SiteEvidence,
    Spread,
    without_repeats,
)
from latentcert.trajectories.closure.language import accuracy, has_answers
from latentcert.trajectories.closure.settings import Bounds, ClosureCell


def commutator_rows(cell: ClosureCell, evaluation: SiteEvaluation, steps: pl.DataFrame) -> pl.DataFrame | None:
    """The table of each pair's commutator at each new test start. None if the maps cannot be applied freely.

    A commutator is ‖A_b A_a h − A_a A_b h‖ over the mean length of the displacements.
    """
    matched, commute = cell.protocol.matched_pairs, evaluation.algebra.commute
    pairs = (
        list(dict.fromkeys((a, other) for a, *others in matched for other in others))
        if matched
        else sampled_pairs(list(itertools.combinations(evaluation.fit.scored, 2)), commute, cell.seed)
    )
    starts = np.unique(evaluation.held.parent[without_repeats(steps)["row"].to_numpy()])
    starts = starts[evenly_spaced(len(starts), Bounds.probing_starts)]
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


def sampled_pairs(
    pairs: Sequence[tuple[str, str]], commute: Callable[[str, str], bool | None], seed: int
) -> list[tuple[str, str]]:
    """At most `Bounds.pairs` of the pairs of actions, in their order.

    Half the places go to pairs that commute, since a plain sample would lose the few that do.
    """
    if len(pairs) <= Bounds.pairs:
        return list(pairs)
    kinds: dict[bool | None, list[tuple[str, str]]] = {True: [], False: [], None: []}
    for pair in sorted(pairs, key=lambda pair: stable_hash(seed, "pair", *pair)):
        kinds[commute(*pair)].append(pair)
    chosen = {*kinds[True][: Bounds.pairs // 2], *kinds[False][: Bounds.pairs // 2]}
    return [pair for pair in pairs if pair in chosen] or kinds[None][:1]


def by_pair(rows: pl.DataFrame) -> pl.DataFrame:
    """Each pair of actions' mean commutator, and whether the pair is known to commute."""
    return rows.group_by("a", "b", "commute", maintain_order=True).agg(pl.col("commutator").mean())


def commutativity_checks(cell: ClosureCell, rows: pl.DataFrame | None) -> ChecksAndMetrics:
    """Check that commutators rank the non-commuting pairs higher: AUROC ≥ `commutator_auroc`, and p < `alpha`."""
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
            f"and {len(apart)}. They are found where a state of labels is logged after both orders. "
            "Otherwise list the first in protocol.commuting."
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
    """Check that in triples (a, b, c), the commutator of (a, b) beats that of (a, c) by d_z ≥ `commutator_effect`."""
    groups = rows.partition_by("a", "b", as_dict=True)

    def commutators(position: int) -> Floats:
        """The commutators (triples, starts) of each triple's first action with its action at `position`."""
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


def round_trip_rows(evaluation: SiteEvaluation) -> pl.DataFrame:
    """The table of held steps whose action has an inverse, with how far the round trip ends from its start."""
    inverses = {a: b for a, b in _inverses(evaluation).items() if evaluation.endpoints.knows(b, ("undo", "action"))}

    def columns(word: Word, moves: Moves, h: Floats, natural: Floats) -> Columns:
        """The distance from each start to where its action and then the inverse are predicted to end."""
        back = evaluation.endpoints.after(h, (word[0], inverses[word[0]]), use=ROUND_TRIP)
        return {} if back is None else {"map": norms(back - h)}

    return evaluation.rows(
        {word: moves for word, moves in evaluation.held.walks(1).items() if word[0] in inverses}, columns
    )


def inverse_checks(evidence: SiteEvidence, scaffold: str | None) -> ChecksAndMetrics:
    """Check that each round trip's relative error < `inverse_error`, and that a model which answers can undo too."""
    cell, evaluation = evidence.cell, evidence.evaluation
    inverses = _inverses(evaluation)
    if not inverses:
        return [untestable("round_trip", "No action is known to have an inverse. Name some in protocol.inverses.")], {}
    rows = evidence.without_repeats("round_trips")
    relative = evaluation.fit.scales.metric("relative")
    errors = relative.by_key(rows, "map")
    checks = [
        check(
            "round_trip",
            errors.get(action),
            "<",
            cell.gates.inverse_error,
            origin="paper",
            scope={"action": action},
            measure="round trip's error",
            fails=f'The maps of "{action}" and then "{undo}" do not lead back to the start',
            lacks=(
                f'The round trip of "{action}" needs new test steps of it, and a map of "{undo}" that can be applied.'
                if action not in errors
                else NOT_FINITE
            ),
            **(evidence.error_interval(rows.filter(key=action), "map", relative) if action in errors else Spread()),
        )
        for action, undo in inverses.items()
    ]
    metrics: Metrics = {
        "inverse.error": relative.overall(rows, "map"),
        "inverse.nrmse": evaluation.fit.scales.metric("nrmse").overall(rows, "map"),
    }
    if has_answers(evaluation.held):
        undone = (
            evaluation.held.undoing(scaffold).values()
            if scaffold
            else (moves for (a, b), moves in evaluation.held.walks(2, anywhere=True).items() if inverses.get(a) == b)
        )
        score = metrics["inverse.behaviour"] = accuracy(
            evaluation.held, np.concatenate([np.empty(0, np.int64), *(m.target for m in undone)])
        )
        checks.append(
            check(
                "behaviour",
                score,
                ">=",
                cell.gates.behaviour,
                origin="paper",
                prerequisite=True,
                measure="accuracy on undoing",
                form="percent",
                fails="The model itself cannot follow an action and its undoing, so there is no inverse to look for",
                lacks="No test prompt holds an action and then its inverse. Add some, with answers.",
            )
        )
    return checks, metrics


def _inverses(evaluation: SiteEvaluation) -> dict[str, str]:
    """Each action's known inverse, but for actions that are left out of the scoring."""
    return {
        a: b for a, b in evaluation.algebra.inverses(evaluation.fit.scored).items() if a not in evaluation.fit.left_out
    }
