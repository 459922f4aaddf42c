"""What the sites say together: their scale and dimension, where patches work, and what early ones show."""

from collections.abc import Sequence

import numpy as np

from latentcert.claims.checks import all_pass, any_fail
from latentcert.closure.claims.causal import causal_checks
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, finding, mean
from latentcert.closure.diagnostics.steps import ByAction, Steps
from latentcert.closure.diagnostics.templates import TEMPLATE
from latentcert.closure.scoring import stored_evidence
from latentcert.method.contract import SPLITS, Explanation, NotApplicable
from latentcert.numerics.norms import norms
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats
from latentcert.schema.certificate import Diagnostic
from latentcert.schema.exhibits import Table


def _participation_ratio(rows: Floats) -> float | None:
    """(tr C)² / tr(C²): about how many directions hold the variance."""
    values = Spectrum.of(Matrix.of(rows)).values
    return float(values.sum() ** 2 / np.square(values).sum()) if len(values) else None


def _normalised(parts: ByAction) -> ByAction:
    def unit(rows: Floats) -> Floats:
        return rows / np.maximum(norms(rows), 1e-300)[:, None]

    return {action: Steps(unit(s.before), unit(s.after), s.inputs, s.rows) for action, s in parts.items()}


def site_statistics(context: DiagnosticContext) -> Explanation:
    train = context.parts["train"]
    statistics = {}
    for site, fit in context.fitted.sites.items():
        parts = [context.steps(part, site) for part in SPLITS]
        steps = Steps.joined(list(parts[0].values()))
        steps = steps[np.unique(steps.rows[:, 0], return_index=True)[1]]
        tags = (
            train.table[TEMPLATE].fill_null("").gather(steps.rows[:, 0]).to_numpy()
            if train.has(TEMPLATE)
            else np.empty(0)
        )
        statistics[site] = {
            "norm": fit.scales.norm,
            "displacement": fit.scales.displacement,
            "participation": _participation_ratio(steps.before),
            "participation_within_template": mean(
                _participation_ratio(steps.before[tags == tag]) for tag in np.unique(tags)
            ),
            "normalised_error": mean(context.fresh_errors(*map(_normalised, parts)).values()),
        }
    columns = ["site", *(name.replace("_", " ") for name in statistics[context.site])]
    caption = (
        "Norms are RMS over training rows. The last column refits the maps after scaling every row to unit length."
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


def _is_causal(context: DiagnosticContext, site: str) -> bool | None:
    checks, _ = causal_checks(context.cell, context.found.tables.get(f"patches/{site}"))
    return False if any_fail(checks) else all_pass(checks) or None


def causal_depth(context: DiagnosticContext) -> Explanation:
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
    """The label that only replicates can earn."""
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
    early = list(context.fitted.sites)[: len(context.fitted.sites) // 2]
    if not early:
        raise NotApplicable("It needs two or more sites.")
    metrics: dict[str, float | None] = {}
    verdicts = []
    for site in early:
        evidence = stored_evidence(context, context.found, site)
        available = all_pass(context.rules.state_available(evidence, every_stratum=False)[0])
        composes = all_pass(context.rules.composition(evidence, available)[0])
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
