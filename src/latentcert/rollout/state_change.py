"""The checks of `state_change`: at the horizon, on the way to it, and of the variables that stay."""

from collections.abc import Iterator

import numpy as np

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check
from latentcert.claims.reasons import worst
from latentcert.dynamics.change import bounded_ratio, overall_ratio
from latentcert.dynamics.state import Variable
from latentcert.numerics.inference import figure_interval
from latentcert.rollout.rollouts import Rollouts
from latentcert.schema.base import Floats
from latentcert.schema.claim import Check

_CONSTANT = 1e-12
_MEASURES = {"throughout": "change captured on the way", "kept": "still state kept"}


def state_change(rollouts: Rollouts) -> ChecksAndMetrics:
    horizon = rollouts.cell.protocol.horizon
    metrics: Metrics = {"reach": rollouts.reach}
    for step in range(1, horizon + 1):
        captured = rollouts.captured(step)
        metrics[f"captured.{step}"] = min(captured.values(), default=None)
        if len(rollouts.state) > 1:
            metrics |= {f"captured.{step}.{name}": value for name, value in captured.items()}
    metrics["captured"] = metrics[f"captured.{horizon}"]
    checks = sorted(rollouts.change_checks[-1], key=lambda made: np.inf if made.value is None else made.value)
    checks = [made.model_copy(update={"scope": made.scope | {"step": str(horizon)}}) for made in checks]
    for name, fails, ratios in (
        ("throughout", "On the way to the horizon, the predictions do not change {} as the world does", _throughout),
        (
            "kept",
            "At the horizon the true frames still show {}, which hardly moves, and the predictions lose it",
            _kept,
        ),
    ):
        made = [_share_check(rollouts, name, fails, *each) for each in ratios(rollouts)]
        checks, metrics[name] = checks + made, min((each.value or 0.0 for each in made), default=None)
    return checks, metrics


def _share_check(rollouts: Rollouts, name: str, fails: str, variable: Variable, gains: Floats) -> Check:
    """`gains` is (2, starts): those of the predictions, and of the true frames."""
    state, terms = rollouts.state, [*gains, np.ones(gains.shape[1])]
    return check(
        name,
        overall_ratio(terms),
        ">=",
        rollouts.cell.gates.captured,
        origin="ours",
        scope=state.scope(variable),
        measure=_MEASURES[name],
        form="percent",
        fails=fails.format(state.called(variable)),
        interval=figure_interval(bounded_ratio, terms, rollouts.units, rollouts.cell.seed),
    )


def _throughout(rollouts: Rollouts) -> Iterator[tuple[Variable, Floats]]:
    """Change, summed over the steps at which a variable moves. A model may be right at the horizon alone."""
    for index, variable in enumerate(rollouts.state):
        if rollouts.counted[:-1, :, index].any():
            gains = np.zeros((2, len(rollouts.units)))
            for found, counted in zip(rollouts.changes, rollouts.counted[..., index], strict=True):
                if found[index].moves and (own := found[index].gains) is not None:
                    gains[:, counted] += own
            yield variable, gains


def _kept(rollouts: Rollouts) -> Iterator[tuple[Variable, Floats]]:
    """A variable that does not move, such as a goal, must still be there at the horizon, if true frames show it."""
    if len(np.unique(rollouts.units)) < rollouts.cell.gates.min_units:
        return  # With so few, even a variable that travels far is not shown to move.
    ends = rollouts.state.each(*(rollouts.by_step(name)[-1] for name in ("state", "read", "true_read")))
    for change, (variable, truth, *readings) in zip(rollouts.changes[-1], ends, strict=True):
        known = variable.known(truth)
        blind = variable.loss(variable.commonest, truth) * known
        gains = np.stack([blind - variable.loss(read, truth) * known for read in readings])
        if not change.moves and blind.mean() > _CONSTANT and gains[1].sum() >= rollouts.cell.gates.probe * blind.sum():
            yield variable, gains


def course(rollouts: Rollouts) -> str:
    """The reach, where the rollouts give way after it, and any failure before it."""
    reach, horizon = rollouts.reach, rollouts.cell.protocol.horizon
    failures = {}
    for step, checks in enumerate(rollouts.change_checks, start=1):
        if (made := worst(checks)) and not made.passed:
            failures[step] = f'"{made.scope["variable"]}"' if made.scope else "the state"
    sentences = [f"The reach is {reach} of {horizon} steps"]
    if later := [step for step in failures if step > reach]:
        unjudged = ", and the steps between cannot be judged" * (later[0] > reach + 1)
        sentences[0] += f": {failures[later[0]]} fails at step {later[0]}{unjudged}"
    if earlier := [step for step in failures if step < reach]:
        sentences.append(f"Before it begins to hold, {failures[earlier[-1]]} fails, as late as step {earlier[-1]}")
    return ". ".join(sentences) + "."
