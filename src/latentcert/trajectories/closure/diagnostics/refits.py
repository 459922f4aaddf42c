"""Diagnostics that fit the maps again in other ways: the learning curve, references and the refit bridge."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from latentcert.checks.arrays import Array, Floats, norms, rms
from latentcert.checks.check import all_pass
from latentcert.checks.exhibits import Gate, Lines, Row, Table, dots, series
from latentcert.checks.resampling import evenly_spaced, stable_hash, stream
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.inputs.forest import Moves
from latentcert.method import SPLITS, Explanation
from latentcert.trajectories.closure.composition import composition_checks
from latentcert.trajectories.closure.diagnostics.context import (
    DiagnosticContext,
    Predict,
    Steps,
    done,
    figure,
    finding,
    mean,
    required,
)
from latentcert.trajectories.closure.evidence import Endpoints
from latentcert.trajectories.closure.level import is_readable
from latentcert.trajectories.closure.maps import ActionMap, MapFitter
from latentcert.trajectories.closure.scoring import stored_evidence
from latentcert.trajectories.closure.settings import Bounds

HALVINGS = (8, 4, 2, 1)
"""The learning curve divides the training rows by each of these."""
MOST_CURVE_ROWS = 8_000
_STILL_FALLING = 0.05

FOLDS = 5
_NETWORK_WIDTH = 128
_LEAST_BANK_ROWS = 2
_REFERENCE_NAMES = {
    "affine": "affine maps",
    "mlp": "residual MLP",
    "rbf": "RBF kernel ridge",
    "cross_fit": "cross-fit in the test domain*",
    "gated_bank": "bank gated by true state*",
    "ceiling": "in-sample ceiling*",
}

_MOST_BRIDGE_ROWS = 20_000
_LEAST_GAIN = 0.01


def learning_curve(context: DiagnosticContext) -> Explanation:
    """Give the `dev` error as the training rows double, and say whether a miss lacks rows or lacks structure."""
    dev = context.steps("dev", most=Bounds.dev_walks)
    steps, train = context.parts["train"].steps(), {}
    for action in context.fit.scored:
        moves = steps[action][evenly_spaced(len(steps[action]), MOST_CURVE_ROWS)]
        # The same order for every action, so that actions which share their starts lose the same ones.
        train[action] = moves[stream(context.cell.seed, "learning-curve").permutation(len(moves))]
    counts = {action: [max(len(moves) // divisor, 1) for divisor in HALVINGS] for action, moves in train.items()}
    rows = [required(mean(each)) for each in zip(*counts.values(), strict=True)]
    fitter, errors = context.fitter(context.parts["train"].at(context.site)), []
    growing = [_refits(fitter, context.fit.map(action), moves, counts[action]) for action, moves in train.items()]
    for each in zip(*growing, strict=True):
        by_action = context.errors(dict(zip(train, each, strict=True)), dev)
        errors.append(required(mean(by_action.values()), "It needs dev steps that move."))
        fitter.forget()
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


def _refits(fitter: MapFitter, own: ActionMap, moves: Moves, counts: list[int]) -> Iterator[ActionMap]:
    """An action's map on each count of its first steps, keeping its rank and its prior on the weights."""
    fewer = [count for count in counts if count < own.rows]
    # A penalty is a multiple of a sum over rows, so this is the same prior on the weights.
    yield from fitter.growing(moves, fewer, (own.penalty or 0.0) * own.rows, own.rank)
    yield from [own] * (len(counts) - len(fewer))


def references(context: DiagnosticContext) -> Explanation:
    """Compare the maps' one-step error with that of nonlinear maps, and of maps that see test rows or true states."""
    train, dev, test = (context.steps(part) for part in SPLITS)

    def on_test(candidates: Callable[[Steps], Iterable[Predict]]) -> float | None:
        """The mean test error of each action's best candidate predictor."""
        best = {a: best_on_dev(context, a, candidates(train[a]), dev.get(a) or train[a]) for a in test}
        return mean(context.errors(best, test).values())

    affine = required(mean(context.errors(context.maps, test).values()))
    errors = {
        "affine": affine,
        "mlp": on_test(lambda steps: networks(steps, context.cell.seed)),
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
    shown = {_REFERENCE_NAMES[name]: error for name, error in errors.items() if error is not None}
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


def best_on_dev(context: DiagnosticContext, action: str, candidates: Iterable[Predict], dev: Steps) -> Predict:
    """The candidate predictor of one action that has the least error on these steps."""
    return min(candidates, key=lambda each: context.errors({action: each}, {action: dev}).get(action, 0.0))


def cross_fit(context: DiagnosticContext, action: str, steps: Steps, units: Array) -> float | None:
    """One action's error in five folds of whole units: three fit, one selects, one is scored. None with fewer."""
    distinct, index = np.unique(units, return_inverse=True)
    if len(distinct) < FOLDS:
        return None
    folds, distances = index % FOLDS, np.empty(len(steps))
    for fold in range(FOLDS):
        held, chooses = folds == fold, folds == (fold + 1) % FOLDS
        fitted = context.select(steps[~held & ~chooses], steps[chooses])
        distances[held] = norms(fitted(steps[held].before, steps[held].inputs) - steps[held].after)
    return context.metric.error(distances, steps.moved, (action,))


def networks(steps: Steps, seed: int) -> Iterable[Predict]:
    """Yield residual MLPs fitted on these steps, one for each weight decay."""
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
            """The starts plus the network's predicted displacements."""
            return h + moves.decode(scale * network.predict(features(h, inputs)).reshape(len(h), -1))

        yield predict


def _kernels(steps: Steps) -> Iterable[Predict]:
    """Yield RBF kernel ridge regressions of these steps' displacements, one for each width and penalty."""
    from sklearn.kernel_ridge import KernelRidge

    features = _features(steps, len(steps))
    x, moves = features(steps.before, steps.inputs), steps.after - steps.before
    for width in (0.1, 0.5, 2.5):
        for penalty in (1e-4, 1e-2, 1.0):
            model = KernelRidge(alpha=penalty, kernel="rbf", gamma=width / x.shape[1]).fit(
                x, moves - moves.mean(axis=0)
            )

            def predict(h: Floats, inputs: Floats | None, model: KernelRidge = model) -> Floats:
                """The starts plus the regression's predicted displacements."""
                return h + moves.mean(axis=0) + model.predict(features(h, inputs))

            yield predict


def _features(steps: Steps, most: int) -> Callable[[Floats, Floats | None], Floats]:
    """A function that gives a nonlinear map its inputs: up to `most` principal coordinates, and any action."""
    chart = Chart.of(steps.before, most)
    scale = np.sqrt(np.square(chart(steps.before)).sum() / max(chart(steps.before).size, 1)) or 1.0

    def features(h: Floats, inputs: Floats | None) -> Floats:
        """The starts' leading coordinates at unit RMS, beside any standardised action components."""
        columns = [chart(h) / scale, np.zeros((len(h), 1))]
        if inputs is not None and steps.inputs is not None:
            columns.append(Standardiser.of(steps.inputs)(inputs))
        return np.hstack(columns)

    return features


def _gated_bank(context: DiagnosticContext, *parts: dict[str, Steps]) -> float | None:
    """The one-step test error with a map for each action and true start state. None unless the state is a label.

    A state with too few rows falls back on the action's map.
    """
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


def refit_bridge(context: DiagnosticContext) -> Explanation:
    """Compare the selected maps with full-rank refits: plain, weighted by step length, with `dev`, and both."""
    train, dev, test = (context.steps(part, most=_MOST_BRIDGE_ROWS) for part in SPLITS)
    wider = {
        action: Steps.joined([steps, *([dev[action]] if action in dev else [])]) for action, steps in train.items()
    }
    refits = {
        "full": (train, False),
        "weighted": (train, True),
        "train_plus_dev": (wider, False),
        "both": (wider, True),
    }
    variants = {"selected": context.maps} | {
        name: {action: _full_rank_refit(context, action, steps, weighted) for action, steps in rows.items()}
        for name, (rows, weighted) in refits.items()
    }
    errors = {name: context.errors(maps, test) for name, maps in variants.items()}
    one_step = {name: required(mean(each.values())) for name, each in errors.items()}
    composed = {name: _composition(context, maps) for name, maps in variants.items()}

    def gain(before: str, after: str) -> float:
        """The median over actions of how much the one-step error falls from one refit to another."""
        return median(errors[before][action] - errors[after][action] for action in errors[before])

    weighting, widening = max(gain("full", "weighted"), gain("train_plus_dev", "both")), gain("full", "train_plus_dev")
    composing = [name for name in refits if composed[name][0]]
    labels = (
        "WEIGHTING_ATTRIBUTION_NOT_SUPPORTED" if weighting < _LEAST_GAIN else "WEIGHTING_HELPS",
        "A_REFIT_COMPOSES" if composing else "METRIC_ALIGNED_COMPOSITION_NOT_SUPPORTED",
    )
    findings = []
    passing = [name for name in refits if max(errors[name].values()) < context.gate]
    if passing and max(errors["selected"].values()) >= context.gate:
        text = (
            f"The refit named {passing[0]} would meet the one-step gate ({one_step[passing[0]]:.3g}, against "
            f"{one_step['selected']:.3g})."
        )
        findings.append(
            finding(0.45, text, "That is outcome-aware. Confirm it on new test rows, with more training rows.")
        )
    rows: list[Row] = [
        [
            name,
            one_step[name],
            figures.get(f"composition.{context.metric.kind}"),
            figures.get("composition.direct_gap"),
            "yes" if passes else "no",
        ]
        for name, (passes, figures) in composed.items()
    ]
    return done(
        f"Always outcome_aware. Weighting gains a median {weighting:.3g}, and fitting on dev too {widening:.3g}; "
        f"{len(composing)} of {len(refits)} refits pass composition.",
        {f"one_step.{name}": error for name, error in one_step.items()}
        | {
            f"composition.{name}": figures.get(f"composition.{context.metric.kind}")
            for name, (_, figures) in composed.items()
        }
        | {"gain.weighting": weighting, "gain.train_plus_dev": widening},
        Table(
            name="refit-bridge",
            title="The refit bridge",
            columns=["fit", "one step", "two steps", "direct gap", "composes"],
            rows=rows,
        ),
        findings=findings,
        label="; ".join(labels),
    )


def _full_rank_refit(context: DiagnosticContext, action: str, steps: Steps, weighted: bool) -> ActionMap:
    """Fit one action's map at full rank with its chosen penalty, weighting rows by 1 / length² if `weighted`."""
    array, moves = steps.stacked()
    weights = None
    if weighted:
        moving = context.fit.scales.metric("relative").counts(steps.moved)
        # A row that does not move has no relative error, so it must not get a boundless weight.
        weights = 1 / np.square(np.where(moving, steps.moved, np.median(steps.moved[moving])))
    return context.fitter(array).refit(moves, context.fit.map(action).penalty or 0.0, None, weights=weights)


def _composition(context: DiagnosticContext, maps: dict[str, ActionMap]) -> tuple[bool, dict[str, float | None]]:
    """Whether `composition` passes, and its metrics, with nothing changed but the one-step maps."""
    fit = replace(
        context.fit, maps=context.fit.maps | {"action": {(action,): fitted for action, fitted in maps.items()}}
    )
    stored = stored_evidence(context, context.found, context.site)
    evaluation = replace(stored.evaluation, fit=fit, endpoints=Endpoints(fit))
    evidence = replace(stored, evaluation=evaluation, tables={**stored.tables, "paths": evaluation.path_rows()})
    checks, metrics = composition_checks(evidence, is_readable(context.found.checks["state_available"]))
    return all_pass(checks), metrics
