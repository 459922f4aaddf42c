"""`guard_effect`: each test start is predicted again, with an action that was taken from a like state in training."""

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, untestable
from latentcert.closure.evidence import SiteEvidence
from latentcert.closure.forest import Forest, all_rows, take
from latentcert.dynamics.change import Change
from latentcert.dynamics.effect import Effects, advantages, effect_checks
from latentcert.dynamics.matching import MOST_STARTS, Starts, match
from latentcert.numerics.charts import Standardiser
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

_NAME = "guard_effect"
_GUESSES = ("mean", "ridge", "neighbours")


def effect_rows(evidence: SiteEvidence) -> pl.DataFrame | None:
    """None where there is no state, no kept step, or no other action to match."""
    evaluation, fit, steps = evidence.evaluation, evidence.fit, evidence.kept("steps")
    if not fit.state or not steps.height or not fit.maps["shared"]:
        return None
    state, train, held, endpoints = fit.state, evaluation.known[0], evaluation.held, evaluation.endpoints
    steps = steps[evenly_spaced(steps.height, MOST_STARTS)]
    pool = all_rows((train.steps()[action] for action in fit.scored), 1)
    pool, ends = pool[evenly_spaced(len(pool), MOST_STARTS)], steps["row"].to_numpy()
    starts = held.parent[ends]

    def actions(forest: Forest, rows: Array) -> Floats:
        if forest.inputs is None or train.inputs is None:
            return np.eye(len(fit.scored))[forest.codes("action", fit.scored)[rows]]
        return Standardiser.of(train.inputs[pool[:, 1]])(forest.inputs[rows])

    def reading(forest: Forest, rows: Array, use: str | None = None) -> Floats:
        blocks = row_blocks(len(starts), evaluation.array.shape[1] * (1 + actions(forest, rows[:1]).shape[1]))
        return np.vstack(
            [fit.read(endpoints.step_each(take(evaluation.array, starts[b]), forest, rows[b], use)) for b in blocks]
        )

    known = Starts(state.encode(train.table[pool[:, 0]]), actions(train, pool[:, 1]))
    matching = match(state, known, Starts(evidence.truth[starts], actions(held, ends)), evidence.cell.seed)
    matched = pool[matching.matched, 1]
    own = state.from_columns("read", steps) if endpoints.stored is None else reading(held, ends)
    return pl.DataFrame(
        {"row": ends, "unit": steps["unit"], "matched_row": matched}
        | matching.unexplained
        | state.as_columns("state", evidence.truth[ends])
        | state.as_columns("read", state.from_columns("read", steps))
        | state.as_columns("own_read", own)
        | state.as_columns("matched_read", reading(train, matched, "matched"))
    )


def effect_guards(evidence: SiteEvidence, found: list[Change]) -> ChecksAndMetrics:
    if (rows := evidence.tables.get("effects")) is None:
        return [], {}
    state, cell, moving = evidence.state, evidence.cell, np.array([change.moves for change in found])
    truth, read, own, matched = (state.from_columns(n, rows) for n in ("state", "read", "own_read", "matched_read"))
    counted = moving & np.column_stack([variable.known(values) for variable, values in state.each(truth)])

    def judged(predicted: Floats) -> ChecksAndMetrics:
        real, expected = ((advantages(state, own, matched, end) * counted).sum(axis=1) for end in (truth, predicted))
        effects = Effects(real, expected, {name: rows[name].to_numpy() for name in _GUESSES}, rows["unit"].to_numpy())
        checks, metrics = effect_checks(_NAME, effects if moving.any() else None, cell.gates, cell.seed)
        return checks, {f"one_step.{name}": value for name, value in metrics.items()}

    checks, metrics = judged(read)
    if evidence.evaluation.endpoints.stored is not None and len(checks) > 1 and not judged(own)[0][0].passed:
        lacks = (
            "Stored predictions cannot be made again under another action, and the fitted maps find no effect of the "
            "actions to compare them with. Give the predictor as a callable."
        )
        checks = [untestable(_NAME, lacks, origin="ours")]
    return checks, metrics
