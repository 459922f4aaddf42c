"""The learning curve: is a miss a lack of rows, or of structure? It uses `train` and `dev` alone."""

from latentcert.claims.drawing import series
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.method.contract import Explanation
from latentcert.numerics.seeds import stream
from latentcert.schema.exhibits import Gate, Lines

_HALVINGS = (8, 4, 2, 1)
_MOST_ROWS = 8_000
_STILL_FALLING = 0.05


def learning_curve(context: DiagnosticContext) -> Explanation:
    dev = context.steps("dev")
    # The same order for every action, so that actions which share their starts lose the same ones.
    train = {
        action: steps[stream(context.cell.seed, "learning-curve").permutation(len(steps))]
        for action, steps in context.steps("train", most=_MOST_ROWS).items()
    }
    rows, errors = [], []
    for divisor in _HALVINGS:
        kept = {action: steps[: max(len(steps) // divisor, 1)] for action, steps in train.items()}
        rows.append(required(mean(map(len, kept.values()))))
        errors.append(
            required(
                mean(context.errors(context.select_each(kept, dev), dev).values()), "It needs dev steps that move."
            )
        )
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
        {f"share.{1 / divisor:g}": error for divisor, error in zip(_HALVINGS, errors, strict=True)}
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
