"""Five references that say whether the family of maps, or the held-out domain, is what limits them."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np

from latentcert.claims.drawing import dots
from latentcert.closure.diagnostics.context import DiagnosticContext, Predict
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.closure.diagnostics.steps import Steps
from latentcert.method.contract import SPLITS, Explanation
from latentcert.numerics.charts import Chart, Standardiser
from latentcert.numerics.norms import norms, rms
from latentcert.numerics.seeds import stable_hash
from latentcert.schema.base import Array, Floats

FOLDS = 5
_NETWORK_WIDTH = 128
_LEAST_BANK_ROWS = 2
_NAMES = {
    "affine": "affine maps",
    "mlp": "residual MLP",
    "rbf": "RBF kernel ridge",
    "cross_fit": "cross-fit in the test domain*",
    "gated_bank": "bank gated by true state*",
    "ceiling": "in-sample ceiling*",
}


def references(context: DiagnosticContext) -> Explanation:
    train, dev, test = (context.steps(part) for part in SPLITS)

    def on_test(candidates: Callable[[Steps], Iterable[Predict]]) -> float | None:
        def best(action: str) -> Predict:
            held = {action: dev.get(action) or train[action]}
            return min(
                candidates(train[action]), key=lambda each: context.errors({action: each}, held).get(action, 0.0)
            )

        return mean(context.errors({action: best(action) for action in test}, test).values())

    affine = required(mean(context.errors(context.maps, test).values()))
    errors = {
        "affine": affine,
        "mlp": on_test(lambda steps: _networks(steps, context.cell.seed)),
        "rbf": on_test(_kernels),
        "cross_fit": mean(
            cross_fit(context, action, steps, context.test.units[steps.rows[:, 0]]) for action, steps in test.items()
        ),
        "gated_bank": _gated_bank(context, train, dev, test),
        "ceiling": mean(
            context.errors({action: context.select(steps, steps) for action, steps in test.items()}, test).values()
        ),
    }
    findings = []
    if context.failed("one_step"):
        curved = min(error for error in (errors["mlp"], errors["rbf"], affine) if error is not None)
        if curved < 0.8 * affine:
            text = (
                f"A nonlinear map cuts the one-step error from {affine:.3g} to {curved:.3g}, so the affine family "
                "is too narrow."
            )
            findings.append(
                finding(1 - curved / affine, text, "Certify a nonlinear predictor of your own, or try another site.")
            )
        if (within := errors["cross_fit"]) is not None and within < 0.8 * affine:
            text = (
                f"Maps fitted inside the test domain reach {within:.3g}, against {affine:.3g}: they exist, but do "
                "not transfer."
            )
            findings.append(
                finding(
                    1 - within / affine, text, "Train on more varied groups, so that the held-out ones are less new."
                )
            )
    shown = {_NAMES[name]: error for name, error in errors.items() if error is not None}
    caption = "Those marked * see test rows or true states. They are not deployable, and only locate the difficulty."
    return done(
        "One-step error: " + "; ".join(f"{name} {error:.3g}" for name, error in shown.items()) + ". * Not deployable.",
        errors,
        figure(
            "references",
            "References",
            caption,
            dots("one-step error", list(shown), {"error": list(shown.values())}, context.gate),
        ),
        findings=findings,
    )


def cross_fit(context: DiagnosticContext, action: str, steps: Steps, units: Array) -> float | None:
    """Five folds of whole units: three fit, the next selects, and the last is scored."""
    distinct, index = np.unique(units, return_inverse=True)
    if len(distinct) < FOLDS:
        return None
    folds, distances = index % FOLDS, np.empty(len(steps))
    for fold in range(FOLDS):
        held, chooses = folds == fold, folds == (fold + 1) % FOLDS
        fitted = context.select(steps[~held & ~chooses], steps[chooses])
        distances[held] = norms(fitted(steps[held].before, steps[held].inputs) - steps[held].after)
    return context.metric.error(distances, steps.moved, (action,))


def _features(steps: Steps, most: int) -> Callable[[Floats, Floats | None], Floats]:
    """The starts' leading coordinates at unit RMS, beside any standardised action components."""
    chart = Chart.of(steps.before, most)
    scale = np.sqrt(np.square(chart(steps.before)).sum() / max(chart(steps.before).size, 1)) or 1.0

    def features(h: Floats, inputs: Floats | None) -> Floats:
        columns = [chart(h) / scale, np.zeros((len(h), 1))]
        if inputs is not None and steps.inputs is not None:
            columns.append(Standardiser.of(steps.inputs)(inputs))
        return np.hstack(columns)

    return features


def _networks(steps: Steps, seed: int) -> Iterable[Predict]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    features, moves = _features(steps, _NETWORK_WIDTH), Chart.of(steps.after - steps.before, 2 * _NETWORK_WIDTH)
    targets = moves(steps.after - steps.before)
    if not targets.size:
        yield lambda h, _: h + moves.mean
        return
    scale = rms(targets)
    for decay in (1e-2, 1.0):
        network = MLPRegressor(
            hidden_layer_sizes=(_NETWORK_WIDTH,),
            alpha=decay,
            solver="lbfgs",
            max_iter=150,
            random_state=stable_hash(seed, "mlp") % 2**32,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The budget is fixed on purpose.
            network.fit(
                features(steps.before, steps.inputs),
                targets[:, 0] / scale if targets.shape[1] == 1 else targets / scale,
            )

        def predict(h: Floats, inputs: Floats | None, network: MLPRegressor = network) -> Floats:
            return h + moves.decode(scale * network.predict(features(h, inputs)).reshape(len(h), -1))

        yield predict


def _kernels(steps: Steps) -> Iterable[Predict]:
    from sklearn.kernel_ridge import KernelRidge

    features = _features(steps, len(steps))
    x, moves = features(steps.before, steps.inputs), steps.after - steps.before
    for width in (0.1, 0.5, 2.5):
        for penalty in (1e-4, 1e-2, 1.0):
            model = KernelRidge(alpha=penalty, kernel="rbf", gamma=width / x.shape[1]).fit(
                x, moves - moves.mean(axis=0)
            )

            def predict(h: Floats, inputs: Floats | None, model: KernelRidge = model) -> Floats:
                return h + moves.mean(axis=0) + model.predict(features(h, inputs))

            yield predict


def _gated_bank(context: DiagnosticContext, *parts: dict[str, Steps]) -> float | None:
    """One map for each action and true start state. A state with too few rows falls back on the action's map."""
    states = [context.parts[name].states(context.fitted.labels) for name in SPLITS]
    if any(each is None or each.ndim > 1 for each in states):
        return None
    errors = []
    for action, test in parts[2].items():
        samples = [part.get(action) for part in parts]
        labels = [
            np.empty(0) if s is None or each is None else each[s.rows[:, 0]]
            for s, each in zip(samples, states, strict=True)
        ]
        ends = context.fit.map(action)(test.before, test.inputs)
        for state in np.unique(labels[2]):
            train, dev, held = (None if s is None else s[own == state] for s, own in zip(samples, labels, strict=True))
            if train and held and len(train) >= _LEAST_BANK_ROWS:
                ends[labels[2] == state] = context.select(train, dev)(held.before, held.inputs)
        errors.append(context.metric.error(norms(ends - test.after), test.moved, (action,)))
    return mean(errors)
