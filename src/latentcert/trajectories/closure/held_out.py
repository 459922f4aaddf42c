"""The side claim `combinations`: are the maps of combinations that training never had predicted by their parts?"""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, norms, prefixed
from latentcert.checks.check import ChecksAndMetrics, Metrics, all_pass, beats, check, joined, untestable
from latentcert.checks.findings import Findings
from latentcert.checks.resampling import evenly_spaced, ratio_interval
from latentcert.checks.spectrum import Matrix
from latentcert.checks.verdicts import Rule
from latentcert.inputs.forest import Forest, take
from latentcert.trajectories.closure.combinations import combination_checks, error_check
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence
from latentcert.trajectories.closure.fitting import idle_actions
from latentcert.trajectories.closure.level import is_readable
from latentcert.trajectories.closure.probing import Probes
from latentcert.trajectories.closure.settings import HEADLINE_PARTS
from latentcert.trajectories.closure.sharing import HELD_OUT
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.space import per_variable

COMBINATIONS = Rule(
    "combinations",
    "Are the maps of combinations of arguments that training never had predicted?",
    "Combinations of arguments that training never had are predicted, in the representation and in the state.",
    "test",
    requires=("state_available", "one_step"),
)
_STEPPED = "With no step of its own to learn from, a predicted step"
_IN_THE_STATE = {
    "captured": ("change captured", _STEPPED),
    "true_change": ("true change that is represented", "After a held-out combination, the representation itself"),
}
_MOST_STEPS = 10_000


def judge_held_out(evidence: SiteEvidence, found: Findings) -> None:
    """Add the claim's checks, metrics and evidence to a stage's findings, which have those of the headline already."""
    evaluation, gates = evidence.evaluation, evidence.cell.gates
    if not evaluation.held.combinations:
        found.checks[COMBINATIONS.name] = [untestable("error", "The actions have no arguments.", origin="ours")]
        return
    idle = idle_actions(evaluation.held)
    rows = _held_out_rows(evaluation, idle)
    moving = rows.filter(~pl.col("key").is_in(idle))
    count = moving.filter(evidence.metric.counts(moving["moved"].to_numpy()))["key"].n_unique()
    if count < gates.min_units or evidence.metric.units(moving) < gates.min_units:
        checks, metrics = [untestable("error", _too_few(evidence, count, moving), origin="ours")], Metrics()
    else:
        checks, metrics = joined(_in_the_representation(evidence, moving, rows), _in_the_state(evidence, rows, found))
        found.remarks[COMBINATIONS.name] = f"{count} held-out combinations that change the state were tested."
    found.checks[COMBINATIONS.name] = checks
    found.metrics |= metrics | {"combinations.held_out": count}
    found.tables |= {f"{HELD_OUT}/{evaluation.site}": rows} if rows.height else {}
    found.arrays |= prefixed("predicted", evaluation.endpoints.recordings())
    for claim, parts in (("one_step", ["one_step"]), ("closure", HEADLINE_PARTS)):
        if all(all_pass(found.checks[part]) for part in parts):
            found.remarks[claim] = f"{found.remarks.get(claim, '')} {_scope(evaluation)}".strip()


def _scope(evaluation: SiteEvaluation) -> str:
    """Sentences on what a pass of the headline says of actions with arguments."""
    untrained = sum(action not in evaluation.known[0].steps() for action in evaluation.held.steps())
    said = "The gate is met for each value of the arguments, and no one combination is shown to miss it."
    return said + f' The {untrained} that train lacks are left to the claim "combinations".' * bool(untrained)


def _held_out_rows(evaluation: SiteEvaluation, idle: list[str]) -> pl.DataFrame:
    """The table of the held-out combinations' steps, with each prediction's distance and the state read from it.

    A user's predictor may have seen all of `train` and `dev`, so for it only the combinations that both lack count.
    An `idle` combination has no step of its own to measure a miss by, so it takes the site's usual one.
    """
    fit, endpoints, held = evaluation.fit, evaluation.endpoints, evaluation.held
    metric, frames = fit.scales.metric("relative"), []
    for word, fitted in fit.maps[HELD_OUT].items():
        moves = held.walks(1).get(word)
        if moves is None or (endpoints.from_user and any(word in part.walks(1) for part in evaluation.known)):
            continue
        h, natural = take(evaluation.array, moves.start), take(evaluation.array, moves.target)
        ends = np.asarray(endpoints.observed(h, word, moves, HELD_OUT) if endpoints.from_user else fitted(h))
        length = norms(natural - h)
        moved = metric.divisors(length, size=fit.scales.displacement)
        columns = {
            "row": moves.target.astype(np.int64),
            "unit": held.units[moves.start],
            "moved": np.maximum(moved, fit.scales.displacement) if word[0] in idle else moved,
            "map": norms(ends - natural),
            "identity": length,
        }
        read = fit.probes.space.state.as_columns("read", fit.probes.read(ends)) if fit.probes else {}
        frames.append(pl.DataFrame({"key": word[0]} | columns | read))
    return (
        pl.concat(frames) if frames else pl.DataFrame(schema={"key": pl.String, "unit": pl.Int64, "moved": pl.Float64})
    )


def _too_few(evidence: SiteEvidence, count: int, rows: pl.DataFrame) -> str:
    """The reason, with advice, why so few held-out combinations or units test nothing."""
    advice = (
        "Your predictor may have learnt any that train or dev has, so keep some for the test rows alone."
        if evidence.evaluation.endpoints.from_user
        else "A fifth of the combinations are held out, so record more combinations, or more test episodes."
    )
    return (
        f"The test rows have {count} held-out combinations that change the state, in {evidence.metric.units(rows)} "
        f"independent units, and {evidence.cell.gates.min_units} of each are needed. {advice}"
    )


def _in_the_representation(evidence: SiteEvidence, moving: pl.DataFrame, rows: pl.DataFrame) -> ChecksAndMetrics:
    """Check the `moving` combinations' error and that their maps beat staying put, and search all `rows` for a miss."""
    cell, error = evidence.cell, error_check(evidence, moving, _STEPPED, {})
    unbeaten = beats(
        "beats_identity",
        evidence.metric.advantages(moving, "identity"),
        cell.gates,
        cell.seed,
        origin="ours",
        control="staying put",
        fails=f"{_STEPPED} is not shown to be better than leaving the representation as it is",
    )
    return [error, unbeaten, *combination_checks(evidence, rows, _STEPPED)], {"combinations.error": error.value}


def _in_the_state(evidence: SiteEvidence, rows: pl.DataFrame, found: Findings) -> ChecksAndMetrics:
    """Check for each variable whose change can be foreseen that 1 − Σ miss ÷ Σ size ≥ `captured`, over these steps.

    `captured` sets the prediction against the real representation. What the trained combinations also miss may be the
    world's noise, so that much cannot refute. `true_change` sets the real representation against the true state, less
    the error that the probe makes on trained combinations too.
    """
    evaluation, probes, variables = evidence.evaluation, evidence.fit.probes, found.tables.get("variables")
    judged = np.zeros(0, bool) if variables is None else (variables["moves"] & ~variables["is_clock"]).to_numpy()
    if probes is None or not judged.any() or not is_readable(found.checks["state_available"]):
        lacks = "The held-out combinations are judged by how they move the state, and that could not be checked."
        return [untestable("captured", lacks, origin="ours")], {}
    train = evaluation.known[0]
    steps, trained = train.ordinary_walks(1)[:, 1], evidence.without_repeats("steps")
    usual = _changes(probes, train, steps[evenly_spaced(len(steps), _MOST_STEPS)]).mean(axis=0)
    change = _changes(probes, evaluation.held, rows["row"].to_numpy())
    # A variable that these steps hardly move is judged by its usual change, or by the others' if that is less.
    floor = np.minimum(usual, change[:, judged].mean())
    size, units = change + np.maximum(floor - change.mean(axis=0), 0), rows["unit"].to_numpy()
    (missed, misread), (noise, usually_misread) = _misses(evaluation, probes, rows), np.zeros((2, len(judged)))
    if trained.height:
        noise, usually_misread = (each.mean(axis=0) for each in _misses(evaluation, probes, trained))
    gates, sizes, checks = evidence.cell.gates, unit_sums(size, units), []
    for name, miss, excused in (("captured", missed, noise), ("true_change", misread - usually_misread, 0 * noise)):
        ratio, least, most = ratio_interval(unit_sums(miss, units), sizes, int(judged.sum()), gates.tail)
        least = least - excused / np.maximum(size.mean(axis=0), 1e-300)
        ratio, least, most = (np.maximum(each, 0) for each in (ratio, least, most))
        measure, who = _IN_THE_STATE[name]
        checks += [
            check(
                name,
                1 - ratio[place],
                ">=",
                gates.captured,
                origin="ours",
                scope=probes.space.scope(place),
                measure=measure,
                form="percent",
                fails=f"{who} misses the change of {probes.space.called(place)} by {ratio[place] ** 0.5:.0%} of it",
                interval=(1 - most[place], 1 - least[place]),
                units=len(sizes),
            )
            for place in np.flatnonzero(judged).tolist()
        ]
    return checks, {"combinations.captured": min(made.value or 0.0 for made in checks if made.name == "captured")}


def _changes(probes: Probes, forest: Forest, rows: Array) -> Floats:
    """(steps, variables): the squared change of the true state in the steps that end at these rows."""
    space = probes.space
    start, end = (space.embed(space.state.encode(forest.table[each])) for each in (forest.parent[rows], rows))
    return per_variable(np.square(end - start), space.owner)


def _misses(evaluation: SiteEvaluation, probes: Probes, rows: pl.DataFrame) -> tuple[Floats, Floats]:
    """The squared distances from what is read at a table's natural ends, to the predicted reading and to the truth.

    Each is (steps, variables).
    """
    space, ends = probes.space, rows["row"].to_numpy()
    natural = Matrix.of(evaluation.array, ends)
    read = space.embed(np.vstack([probes.read(natural.read(block)) for block in natural.slices()]))
    predicted, true = space.state.from_columns("read", rows), space.state.encode(evaluation.held.table[ends])
    missed, misread = (per_variable(np.square(space.embed(each) - read), space.owner) for each in (predicted, true))
    return missed, misread
