"""Effect: is the change because of the action?

Each start is predicted twice, with its own action and with one that was taken from a state like it. The effect is the
slope of the real difference on the predicted one: 1 for a right model, 0 where the predicted difference is imaginary,
and 5 for a model that feels a fifth of the force. Drift and noise are the same in both predictions, and cancel.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check, untestable
from latentcert.dynamics.change import bounded_ratio, overall_ratio
from latentcert.dynamics.gates import StateGates
from latentcert.dynamics.state import State
from latentcert.numerics.inference import figure_interval
from latentcert.schema.base import Array, Floats

_OF_OVERLAP = 0.1
"""A representation may hold its past actions, and smooth actions are mostly foretold by those."""


def advantages(state: State, own: Floats, matched: Floats, target: Floats) -> Floats:
    """(rows, variables): how much nearer `target` the own action's reading lies than the matched action's."""
    return state.losses(matched, target) - state.losses(own, target)


@dataclass(frozen=True)
class Effects:
    """One entry for each held start. Both advantages are summed over the variables that move."""

    real: Floats
    """The advantage at the true state."""
    predicted: Floats
    """The advantage at the predicted state."""
    unexplained: Mapping[str, Floats]
    """As in `Matching`, and each of those rows' `unit`."""
    surprises: Floats
    """(starts, columns): what the representation does not foretell of each action."""
    units: Array


def effect_checks(name: str, effects: Effects | None, gates: StateGates, seed: int) -> ChecksAndMetrics:
    """`effects` is None where no variable moves. The checks' values are the ends of the interval that decide them."""
    if effects is None:
        lacks = "No variable of the state is shown to change in enough test units to measure the actions' effect."
        return [untestable(name, lacks, origin="ours")], {}
    terms = [effects.real, effects.predicted, np.ones(len(effects.real))]
    effect = overall_ratio(terms)
    interval = figure_interval(bounded_ratio, terms, effects.units, seed)
    low, high = interval or (None, None)
    spread = effects.unexplained["mean"]
    left = min(effects.unexplained["ridge"], effects.unexplained["neighbours"], key=np.sum)
    overlap = float(left.sum() / spread.sum()) if spread.sum() > 0 else 0.0
    metrics: Metrics = {"effect": effect, "effect.low": low, "effect.high": high, "overlap": overlap}
    unforetold = float(effects.surprises.var(axis=0).sum() / spread.mean()) if spread.sum() > 0 else 0.0
    metrics["unforetold"] = unforetold
    # Neighbours guess wrongly near a fixed policy's thresholds, and a few such rows must not pass for exploration.
    bounds = figure_interval(np.divide, [left, spread], effects.unexplained["unit"], seed)
    least = metrics["overlap.low"] = min(overlap, bounds[0]) if bounds else overlap
    if least < gates.overlap:
        lacks = (
            f"The state may decide {1 - least:.0%} of the action, so nothing shows what another action would have "
            "done. Record some random actions."
        )
        return [untestable(name, lacks, origin="ours")], metrics
    if unforetold < _OF_OVERLAP * gates.overlap:
        lacks = (
            f"The representation foretells {1 - unforetold:.1%} of the action, so what it holds may be the cause in "
            "the action's place. Record some random actions, or use longer steps."
        )
        return [untestable(name, lacks, origin="ours")], metrics
    if low is None or high is None or len(np.unique(effects.units)) < gates.min_units:
        lacks = f"The actions' effect needs {gates.min_units} independent units. Hold out more."
        return [untestable(name, lacks, origin="ours")], metrics
    lacks = (
        f"The actions' real effect is between {low:.3g} and {high:.3g} times the predicted one, and must be shown to "
        f"lie within {gates.effect_low:g} to {gates.effect_high:g}. Record more episodes, or use longer steps."
    )
    imaginary = "The actions do not have the effect that is predicted of them"
    if effects.predicted.sum() <= 0:
        imaginary = "The predictions do not depend on the action"
    return [
        check(
            name,
            low if low >= gates.effect_low else high if high < gates.effect_low else None,
            ">=",
            gates.effect_low,
            origin="ours",
            scope={"bound": "lower"},
            measure=f"real ÷ predicted, {'high' if high < gates.effect_low else 'low'} end",
            fails=imaginary,
            lacks=lacks,
            interval=interval,
        ),
        check(
            name,
            high if high <= gates.effect_high else low if low > gates.effect_high else None,
            "<=",
            gates.effect_high,
            origin="ours",
            scope={"bound": "upper"},
            measure=f"real ÷ predicted, {'low' if low > gates.effect_high else 'high'} end",
            fails="The actions do much more in the world than in the predictions",
            lacks=lacks,
            interval=interval,
        ),
    ], metrics
