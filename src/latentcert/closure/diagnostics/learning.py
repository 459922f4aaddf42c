"""The learning curve: is a miss a lack of rows, or of structure? It uses `train` and `dev` alone."""

from collections.abc import Mapping

from latentcert.claims.drawing import series
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.closure.diagnostics.steps import MOST_ROWS, ByAction, Steps
from latentcert.closure.maps import ActionMap
from latentcert.dynamics.forest import Moves
from latentcert.method.contract import Explanation
from latentcert.numerics.seeds import evenly_spaced, stream
from latentcert.schema.exhibits import Gate, Lines

HALVINGS = (8, 4, 2, 1)
MOST_CURVE_ROWS = 8_000
_STILL_FALLING = 0.05


def _refitted(context: DiagnosticContext, train: Mapping[str, Moves], dev: ByAction) -> dict[str, ActionMap]:
    array = context.parts["train"].at(context.site)
    if context.rules.sampling.whole_grids:
        return context.select_each({action: Steps.of(array, moves, len(moves)) for action, moves in train.items()}, dev)
    fitter, maps = context.fitter(array), {}
    for action, moves in train.items():
        # A penalty is a multiple of a sum over rows, so this is the same prior on the weights.
        own = context.fit.map(action)
        penalty = (own.penalty or 0.0) * own.rows / len(moves)
        maps[action] = own if len(moves) == own.rows else fitter.refit(moves, penalty, own.rank)
    return maps


def learning_curve(context: DiagnosticContext) -> Explanation:
    dev = context.steps("dev", most=min(MOST_ROWS, context.rules.sampling.dev_walks))
    steps, train = context.parts["train"].steps(), {}
    for action in context.fit.scored:
        moves = steps[action][evenly_spaced(len(steps[action]), MOST_CURVE_ROWS)]
        # The same order for every action, so that actions which share their starts lose the same ones.
        train[action] = moves[stream(context.cell.seed, "learning-curve").permutation(len(moves))]
    rows, errors = [], []
    for divisor in HALVINGS:
        kept = {action: moves[: max(len(moves) // divisor, 1)] for action, moves in train.items()}
        rows.append(required(mean(map(len, kept.values()))))
        maps = _refitted(context, kept, dev)
        errors.append(required(mean(context.errors(maps, dev).values()), "It needs dev steps that move."))
    half, full = errors[-2:]
    fall = 1 - full / half if half else 0.0
    told = f"Doubling the training rows to {rows[-1]:.0f} an action took the dev error from {half:.3g} to {full:.3g}"
    if full < context.gate:
        label, findings = "GATE_MET", []
    elif fall >= _STILL_FALLING:
        label = "LACKS_ROWS"
        findings = [
            finding(
                0.5 + fall,
                f"{told}, so it is still falling.",
                "Add training rows before concluding anything about the model.",
            )
        ]
    else:
        label = "LACKS_STRUCTURE"
        findings = [
            finding(0.65, f"{told}, so more rows are unlikely to help.", "Try another site, or a nonlinear predictor.")
        ]
    panel = Lines(
        x_axis="training steps an action",
        axis="dev error",
        series=[series("maps", errors, rows)],
        gates=[Gate(label="gate", value=context.gate)],
        log_x=True,
    )
    return done(
        f"{told}.",
        {f"share.{1 / divisor:g}": error for divisor, error in zip(HALVINGS, errors, strict=True)}
        | {"last_fall": fall},
        figure(
            "learning-curve",
            "The learning curve",
            "A curve that is still falling lacks rows; a flat one lacks structure.",
            panel,
        ),
        findings=findings,
        label=label,
    )
