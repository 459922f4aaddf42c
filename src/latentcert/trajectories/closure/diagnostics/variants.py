"""Diagnostics that look at other representations: a subspace, an untrained network, the true state, other sites."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, norms, rms
from latentcert.checks.check import all_pass, any_fail
from latentcert.checks.exhibits import Table, dots
from latentcert.checks.findings import Findings
from latentcert.checks.reasons import number
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, Moves, all_rows, lengths
from latentcert.inputs.state import State
from latentcert.method import OPEN_PARTS, SPLITS, Explanation, NotApplicable, Opened, Parts
from latentcert.stored.records import Diagnostic
from latentcert.trajectories.closure.composition import composition_checks
from latentcert.trajectories.closure.diagnostics.contents import Contents
from latentcert.trajectories.closure.diagnostics.context import (
    MOST_ROWS,
    ByAction,
    DiagnosticContext,
    Steps,
    done,
    figure,
    finding,
    mean,
    required,
)
from latentcert.trajectories.closure.diagnostics.wording import TEMPLATE
from latentcert.trajectories.closure.fitting import fit
from latentcert.trajectories.closure.language import causal_checks
from latentcert.trajectories.closure.level import is_readable, level_checks
from latentcert.trajectories.closure.remarks import describe_subspace
from latentcert.trajectories.closure.scoring import ScoringContext, score_held, stored_evidence
from latentcert.trajectories.closure.settings import HEADLINE_PARTS
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.closure.untrained import untrained_parts
from latentcert.trajectories.settings import MOST_COLUMNS, narrow_state

_STEPS_A_COLUMN = 2
"""With fewer training steps than this for each column of the true state, a miss is put down to a lack of rows."""


@dataclass(frozen=True)
class _Variant:
    """The study fitted and scored again at its primary site, with other representations or settings."""

    fit: SiteFit
    found: Findings
    figures: dict[str, float | None]

    @classmethod
    def of(cls, context: DiagnosticContext, parts: Parts, held: str, **protocol: str) -> Self:
        """Fit on these parts with the protocol changed as given, and score the part named `held`."""
        cell, scheduler = context.cell, replace(context.opened.scheduler, progress=False)
        cell = replace(cell, protocol=cell.protocol.model_copy(update=protocol), live_model=None)
        parts = {name: replace(part, facts=part.facts | {"sites": [context.site]}) for name, part in parts.items()}
        fitted = fit(cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
        scoring = ScoringContext(Opened(cell, parts, fitted, {}, scheduler), held)
        found = score_held(scoring)
        return cls(scoring.fitted.sites[context.site], found, _figures(context, found))

    def passes(self, *claims: str) -> bool:
        """Whether every check of all these claims passed in the variant."""
        return all(all_pass(self.found.checks[claim]) for claim in claims)


def _figures(context: DiagnosticContext, found: Findings, prefix: str = "") -> dict[str, float | None]:
    """The probe's score and the one- and two-step errors of a stage, whose metrics' names start with `prefix`."""
    kind = context.cell.protocol.error
    names = {"probe": "probe.accuracy", "one_step": f"one_step.{kind}", "composition": f"composition.{kind}"}
    return {name: found.metrics.get(prefix + metric) for name, metric in names.items()}


def _stated(figures: dict[str, float | None]) -> str:
    """A clause that states the probe's score and the two errors, where they were measured."""
    words = {"probe": "the probe scores", "one_step": "the one-step error is", "composition": "the two-step error is"}
    stated = [f"{words[name]} {number(value)}" for name, value in figures.items() if value is not None]
    return ", ".join(stated) or "nothing can be scored"


def subspace(context: DiagnosticContext) -> Explanation:
    """Say whether maps that fail on the whole site would pass in its closed subspace.

    It is judged on `dev`, so that its advice is not chosen by the test rows.
    """
    if context.fit.subspace:
        raise NotApplicable("The study is in a subspace already.")
    if not context.parts["dev"].steps():
        raise NotApplicable("It needs steps in dev.")
    if "test" in context.opened.earlier:
        own = context.evaluation(context.site).endpoints.from_user
        fails = any(any_fail(context.found.checks[claim]) for claim in ("one_step", "composition"))
    else:
        rehearsed = context.opened.earlier["development"].metrics
        own = "dev.one_step.control.fitted" in rehearsed
        fails = rehearsed.get("dev.closure") == 0
    if own or not fails:
        raise NotApplicable("It is for fitted maps that fail on the whole representation.")
    variant = _Variant.of(context, {name: context.opened.parts[name] for name in OPEN_PARTS}, "dev", subspace="closed")
    assert variant.fit.subspace is not None
    metrics: dict[str, float | None] = {"rank": variant.fit.subspace.rank, "variance": variant.fit.subspace_variance}
    if not variant.fit.subspace.rank:
        return done("No part of the representation is closed.", metrics, label="NO_CLOSED_SUBSPACE")
    summary = f"The closed subspace has {describe_subspace(variant.fit)}. There, on dev, {_stated(variant.figures)}."
    # Without states, or without two-step paths, one step is all that can be asked.
    closes = variant.passes("one_step", *(["composition"] if variant.figures["composition"] is not None else []))
    passes = closes and (variant.fit.state is None or variant.passes("state_available"))
    advice = 'Set protocol.subspace = "closed". That is a second look at these test rows, so use new ones if you can.'
    if "test" not in context.opened.earlier:
        advice = 'Set protocol.subspace = "closed".'
    contents = Contents.of(context, variant.fit.subspace)
    label, findings = "SUBSPACE_FAILS", []
    if passes:
        label, findings = (
            "SUBSPACE_PASSES",
            [finding(0.95, f"A part of the representation passes on dev. {summary}", advice)],
        )
    elif closes and contents.instead:
        text = f"A part of the representation is closed, and holds {contents.instead}. {summary}"
        advice = 'Set protocol.subspace = "closed" and give other variables as the state, to learn what else it holds.'
        label, findings = "SUBSPACE_HOLDS_OTHER", [finding(0.9, f"{text} {contents.sentence}", advice)]
    metrics |= variant.figures | contents.metrics
    return done(f"{summary} {contents.sentence}", metrics, contents.table, findings=findings, label=label)


def untrained(context: DiagnosticContext) -> Explanation:
    """Run the same study on the same architecture with random weights, to show what training did not teach."""
    opened = context.opened
    held = "test" if "test" in opened.earlier else "dev"
    if not context.parts[held].steps():
        raise NotApplicable(f"It needs steps in {held}.")
    if (parts := untrained_parts(opened)) is None:
        raise NotApplicable("It needs a live language model, or untrained= beside your own arrays.")
    variant = _Variant.of(context, parts, held)
    ours = (
        _figures(context, context.found) if held == "test" else _figures(context, opened.earlier["development"], "dev.")
    )
    passed = [claim for claim in HEADLINE_PARTS if variant.passes(claim)]
    summary = f"With random weights, at {context.site} and on {held}, {_stated(variant.figures)}."
    findings = []
    if passed:
        text = f"The same architecture with random weights passes {' and '.join(passed)}. {summary}"
        advice = "Read those claims as facts of the prompts and the architecture, and not of what training taught."
        findings.append(finding(0.9, text, advice))
    gates = context.cell.gates
    panels = [
        dots(
            axis,
            [label for label, _ in rows],
            {
                "the model": [ours[name] for _, name in rows],
                "random weights": [variant.figures[name] for _, name in rows],
            },
            gate,
        )
        for axis, gate, rows in (
            ("probe score", gates.probe, [("probe", "probe")]),
            ("error", gates.one_step_error, [("one step", "one_step"), ("two steps", "composition")]),
        )
    ]
    caption = "Errors are in each network's own space, so a lower one need not be a better one."
    return done(
        summary,
        variant.figures | {f"passes.{claim}": float(claim in passed) for claim in HEADLINE_PARTS},
        figure("untrained", "The floor: random weights", caption, *(panel for panel in panels if panel.series)),
        findings=findings,
        label="UNTRAINED_PASSES_"
        + ("CLOSURE" if len(passed) == len(HEADLINE_PARTS) else "IN_PART" if passed else "NOTHING"),
    )


def true_state(context: DiagnosticContext) -> Explanation:
    """Fit affine maps on the true state itself, to tell a world that is not affine from a poor representation."""
    state, gates = narrow_state(context.fit.state), context.cell.gates
    part = "test" if "test" in context.parts else "dev"
    forest, train = context.parts[part], _state_steps(context, state, context.parts["train"])
    metric = context.fresh_metric(train)
    maps = context.select_each(train, _state_steps(context, state, context.parts["dev"]), metric)
    errors = context.errors(maps, _state_steps(context, state, forest), metric)
    worst = required(max(errors.values(), default=None), f"No {part} step changes the state.")

    rows = all_rows((moves for word, moves in forest.paths().items() if set(word) <= maps.keys()), 2)
    rows, composed = rows[evenly_spaced(len(rows), MOST_ROWS)], []
    array = _state_features(state, forest)(used := np.unique(rows))
    for (a, b), moves in forest.by_word(rows).items():
        walks = Moves(np.searchsorted(used, moves.rows))
        ends = maps[b](maps[a](array[walks.start], moves.input(0)), moves.input(1))
        composed.append(metric.error(norms(ends - array[walks.target]), lengths(array, walks), (a, b)))
    two_steps = mean(composed)

    fails = worst >= gates.one_step_error or (two_steps or 0.0) >= gates.composition_error
    figures = f"an error of {worst:.3g} for the worst action" + (
        f", and {two_steps:.3g} over two steps" if two_steps else ""
    )
    findings = []
    fitted_maps_fail = (
        part == "test"
        and not context.evaluation(context.site).endpoints.from_user
        and (context.failed("one_step") or context.failed("composition"))
    )
    fewest = min(train, key=lambda action: len(train[action].rows))
    count, width = len(train[fewest].rows), array.shape[1]
    if fails and fitted_maps_fail and count < _STEPS_A_COLUMN * width:
        text = (
            f'The action "{fewest}" has {count} training steps, which may be too few: even maps of the true state, of '
            f"width {width}, have {figures}."
        )
        findings.append(finding(1.0, text, "Record more episodes."))
    elif fails and fitted_maps_fail:
        text = (
            f"The world is not affine in the true state, or that state is noisy or incomplete: maps of it have "
            f"{figures}. So this verdict alone is no fault of the representation."
        )
        findings.append(finding(1.0, text, "Certify a predictor of your own, or add what the state leaves out."))
    return done(
        f"On the true state itself, affine maps have {figures}, on {part}.",
        {"one_step": mean(errors.values()), "worst_action": worst, "composition": two_steps},
        findings=findings,
        label="WORLD_NOT_AFFINE" if fails else "WORLD_AFFINE",
    )


def _state_features(state: State, forest: Forest) -> Callable[[Array], Floats]:
    """A function from a forest's row numbers to their true states, as numbers and one-hot labels."""
    states = state.encode(forest.table)
    return lambda rows: state.features(states[rows], MOST_COLUMNS)


def _state_steps(context: DiagnosticContext, state: State, forest: Forest) -> dict[str, Steps]:
    """A sample of each scored action's steps in a forest, with the true state in place of the representation."""
    sampled = {a: m[evenly_spaced(len(m), MOST_ROWS)] for a, m in forest.steps().items() if a in context.fit.scored}
    features = _state_features(state, forest)
    return {action: Steps(features(m.start), features(m.target), m.all_inputs, m.rows) for action, m in sampled.items()}


def site_statistics(context: DiagnosticContext) -> Explanation:
    """Give each site's norms, its participation ratio, and its one-step error after two ways of rescaling."""
    train = context.parts["train"]
    statistics = {}
    for site, site_fit in context.fitted.sites.items():
        parts = [context.steps(part, site) for part in SPLITS]
        steps = Steps.joined(list(parts[0].values()))
        scalar = rms(np.vstack([steps.before, steps.after])) or 1.0
        steps = steps[np.unique(steps.rows[:, 0], return_index=True)[1]]
        tags = (
            train.table[TEMPLATE].fill_null("").gather(steps.rows[:, 0]).to_numpy()
            if train.has(TEMPLATE)
            else np.empty(0)
        )
        statistics[site] = {
            "norm": site_fit.scales.norm,
            "displacement": site_fit.scales.displacement,
            "participation": _participation_ratio(steps.before),
            "participation_within_template": mean(
                _participation_ratio(steps.before[tags == tag]) for tag in np.unique(tags)
            ),
            "rms_scaled_error": mean(context.fresh_errors(*(_rescaled(part, scalar) for part in parts)).values()),
            "normalised_error": mean(context.fresh_errors(*map(_rescaled, parts)).values()),
        }
    columns = ["site", *(name.replace("_", " ") for name in statistics[context.site])]
    caption = (
        "Norms are RMS over training rows. The last two columns refit the maps: after dividing the site by its "
        "training RMS, and after scaling every row to unit length."
    )
    return done(
        f"At {context.site}, starts have an RMS norm of {context.fit.scales.norm:.3g}, and steps of "
        f"{context.fit.scales.displacement:.3g}.",
        {f"{site}.{name}": value for site, each in statistics.items() for name, value in each.items()},
        Table(
            name="site-statistics",
            title="Each site",
            caption=caption,
            columns=columns,
            rows=[[s, *each.values()] for s, each in statistics.items()],
        ),
    )


def _participation_ratio(rows: Floats) -> float | None:
    """About how many directions hold the rows' variance: (tr C)² / tr(C²), for their covariance C."""
    values = Spectrum.of(Matrix.of(rows)).values
    return float(values.sum() ** 2 / np.square(values).sum()) if len(values) else None


def _rescaled(parts: ByAction, scalar: float | None = None) -> ByAction:
    """A copy of the steps with every start and end divided by one scalar, or else by its own length."""

    def scaled(rows: Floats) -> Floats:
        """The rows, each divided by the scalar or by its length."""
        return rows / (scalar or np.maximum(norms(rows), 1e-300)[:, None])

    return {action: Steps(scaled(s.before), scaled(s.after), s.inputs, s.rows) for action, s in parts.items()}


def causal_depth(context: DiagnosticContext) -> Explanation:
    """Say at which sites a patch has a specific effect on the model's answer."""
    outcomes = {site: _is_causal(context, site) for site in context.fitted.sites}
    if len(outcomes) < 2 or None in outcomes.values():
        raise NotApplicable("It needs patches at two or more sites, over enough units.")
    figures = {
        site: [context.found.metrics[f"site.{site}.causal.{n}"] for n in ("effect", "effect.low", "effect.high", "p")]
        for site in outcomes
    }
    used = [site for site, causal in outcomes.items() if causal]
    return done(
        f"A patch has a specific effect at {', '.join(used) or 'no site'}. Sweep the seed to see whether that "
        "replicates.",
        {f"causal.{site}": float(bool(causal)) for site, causal in outcomes.items()}
        | {f"effect.{site}": each[0] for site, each in figures.items()},
        Table(
            name="causal-depth",
            title="Patching by depth",
            columns=["site", "effect", "low", "high", "p"],
            rows=[[s, *each] for s, each in figures.items()],
        ),
        label="CAUSAL_DEPTH_PATTERN_FROM_ONE_SEED",
    )


def replicated_causal_depth(each: Sequence[Diagnostic]) -> Diagnostic:
    """Merge the replicates' `causal_depth` diagnostics, and label whether every site has one outcome in all of them."""
    metrics = {name: float(np.mean([one.metrics[name] for one in each])) for name in each[0].metrics}
    shares = {name.removeprefix("causal."): share for name, share in metrics.items() if name.startswith("causal.")}
    counts = ", ".join(f"{site} {round(share * len(each))}" for site, share in shares.items())
    same = all(share in (0, 1) for share in shares.values())
    return Diagnostic(
        status="done",
        summary=f"Of {len(each)} replicates, a patch has a specific effect in: {counts}.",
        label="CAUSAL_DEPTH_PATTERN_REPLICATED" if same else "CAUSAL_DEPTH_PATTERN_NOT_REPLICATED",
        metrics=metrics,
    )


def early_sites(context: DiagnosticContext) -> Explanation:
    """Say whether the first half of the sites has low one-step errors, yet neither composes nor affects the answer."""
    early = list(context.fitted.sites)[: len(context.fitted.sites) // 2]
    if not early:
        raise NotApplicable("It needs two or more sites.")
    metrics: dict[str, float | None] = {}
    verdicts = []
    for site in early:
        evidence = stored_evidence(context, context.found, site)
        readable = is_readable(level_checks(evidence, every_stratum=False)[0])
        composes = all_pass(composition_checks(evidence, readable)[0])
        worst, causal = context.found.metrics.get(f"site.{site}.one_step.worst_action"), _is_causal(context, site)
        verdicts.append(worst is not None and worst < context.gate and not composes and not causal)
        metrics |= {
            f"{site}.worst_action": worst,
            f"{site}.composes": float(composes),
            f"{site}.causal": None if causal is None else float(causal),
        }
    names = " and ".join(early)
    if not all(verdicts):
        summary = (
            f"At {names}, it is not so that low errors stand alone: some site misses the gate, composes, or has a "
            "causal effect."
        )
        return done(summary, metrics, label="EARLY_LAYER_NOT_GEOMETRY_ONLY")
    patched = all(metrics[f"{site}.causal"] is not None for site in early)
    summary = (
        f"At {names}, every action is under the one-step gate, yet the maps do not compose, and "
        f"{'no patch meets the causal gate' if patched else 'no patch could be tested'}."
    )
    advice = "Do not read a low early error as a mechanism."
    return done(summary, metrics, label="EARLY_LAYER_GEOMETRY_ONLY", findings=[finding(0.2, summary, advice)])


def _is_causal(context: DiagnosticContext, site: str) -> bool | None:
    """Whether the patches at a site pass `causal_use`. None if that cannot be tested."""
    checks, _ = causal_checks(context.cell, context.found.tables.get(f"patches/{site}"))
    return False if any_fail(checks) else all_pass(checks) or None
