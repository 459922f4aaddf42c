"""The substitution certificate as the pipeline runs it: three stages of scoring, and its methods paragraph.

The stages are `development`, then the test entities' evidence, and only then their responses.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.check import Metrics, advised, all_pass
from latentcert.checks.exhibits import Figure
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check, Verdict
from latentcert.checks.resampling import bootstrap_interval, pearson, unit_means
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, IntegrityError, listed
from latentcert.inputs.calling import same_answers
from latentcert.inputs.splits import unlabelled_scope
from latentcert.method import OPEN_PARTS, Guide, Method, claims_of
from latentcert.substitution import figures
from latentcert.substitution.calibration import TRIALS
from latentcert.substitution.checks import (
    CHECKS,
    RULES,
    STRATA,
    Responses,
    SubstitutionGates,
    describe_checks,
    group_numbers,
)
from latentcert.substitution.diagnostics import query_worth
from latentcert.substitution.fitting import fit
from latentcert.substitution.heldout import DISTANCES, HeldOut
from latentcert.substitution.pairs import add_pairs
from latentcert.substitution.settings import (
    OpenedSubstitution,
    SubstitutionCell,
    SubstitutionProtocol,
    as_list,
    has_papers_fit,
    papers_ranks,
)


def _refuse_exploring_with_folds(cell: SubstitutionCell, widths: Mapping[str, int]) -> None:
    """Refuse `unseal = "never"` with folds, which would spend the holdout and give no verdict for it."""
    if cell.protocol.folds and cell.unseal == "never":
        raise InputError(
            'unseal = "never" cannot keep a holdout with protocol.folds, because cross-fitting fits on every entity, '
            "whatever its split. To explore with the test entities unseen, leave out protocol.folds. "
            'To judge all entities now, set unseal = "if-ready".'
        )


def _score_development(opened: OpenedSubstitution) -> Findings:
    """Score every branch on the development entities, before anything is unsealed."""
    held, cell, facts = HeldOut.of(opened), opened.cell, opened.parts["train"].facts
    checks = _stage_checks(held, DEVELOPMENT)
    advice = [] if all_pass(checks["development"]) else _on_large(held.large_entities(*OPEN_PARTS), "train and dev")
    if cell.unseal == "if-ready" and len(facts["modalities"]) > 2:
        advice.append('To judge each pair of sensors all the same, set unseal = "always".')
    checks["development"] = advised(checks["development"], " ".join(advice))
    metrics = _nmmse_metrics(held.dev, "dev") | {
        "ceiling.dev": _repeat_nmmse(held),
        "chart.rank": min(fold.bridge.chart.rank for fold in held.folds),
    }
    for compiler in opened.fitted.facts.get("compilers", []):
        if not compiler["own"]:
            metrics[f"ridge.{compiler['modality']}.{compiler['panel']}"] = compiler["ridge"]
    return Findings(
        checks=checks,
        metrics=metrics,
        tables={"errors": _error_rows(held.dev)},
        exhibits=[
            figures.query_grid(facts["queries"], cell.protocol),
            figures.nmmse_figure(cell, list(held.dev.errors), metrics),
            figures.compiler_table([fold.fitted for fold in held.folds]),
        ],
        notes=["Agreement and accuracy are your own regressors', where you gave them."] if held.own_modalities else [],
    )


def _score_evidence(opened: OpenedSubstitution) -> Findings:
    """Score how well the sensors agree on the test entities, whose responses are still sealed."""
    held = HeldOut.of(opened)
    # In the process that fitted them, the user's compilers are those very ones. Elsewhere they are fitted again.
    if not all(same_answers(answer, opened.fitted.arrays[name]) for name, answer in held.predict("dev", "own").items()):
        raise IntegrityError(
            "The compiler was fitted in another process, and answers differently when fitted again here. "
            "Seed it, or run with one worker, into a new folder."
        )
    answers = held.predict("test", "ridge") | held.predict("test", "own")
    held = replace(held, answers={**held.answers, **answers})
    found = Findings(checks=_stage_checks(held, "test_evidence"), arrays=answers)
    found.checks["agreement"] = _with_weaker_sensor(found.checks["agreement"], held.dev)
    if (rows := held.distances) is not None:
        found.tables["distances"] = rows
        found.exhibits = figures.distance_exhibits(rows)
        found.metrics = _distance_metrics(rows, "distance", opened.cell.seed)
        pairs = rows.partition_by("a", "b", as_dict=True)
        if len(pairs) > 1:
            for (a, b), own in pairs.items():
                found.metrics |= _distance_metrics(own, f"distance.{a}.{b}", opened.cell.seed)
    return found


def _with_weaker_sensor(checks: list[Check], dev: Responses) -> list[Check]:
    """The checks of `agreement`, each failure with advice that names the sensor of its pair that did worse on `dev`."""
    errors = {name: sum(dev.errors[name, panel].sum() for panel in (0, 1)) for name, _ in dev.errors}
    advice = {
        ", ".join(sorted(pair)): 'On dev, "{}" predicts better than "{}", so give the latter better features or more '
        "queries.".format(*pair)
        for pair in itertools.combinations(sorted(errors, key=errors.__getitem__), 2)
    }
    return [each for made in checks for each in advised([made], advice.get(made.scope.get("pair", ""), ""))]


def _score_responses(opened: OpenedSubstitution) -> Findings:
    """Score every branch against the test entities' measured responses, as it was fitted and under the controls."""
    held, cell = HeldOut.of(opened), opened.cell
    test, modalities = held.test, opened.parts["train"].facts["modalities"]
    found = Findings(_stage_checks(held, "test_responses"), _nmmse_metrics(test, "test"), {"errors": _error_rows(test)})
    found.tables |= {"controls": held.controls.terms, "refits": held.controls.refits}
    found.metrics["lost.test"] = _lost_share(held)
    for made in found.checks["individual"]:
        if made.scope:
            found.metrics[f"{made.name}.{made.scope['modality']}"] = made.value
    if held.own_modalities:
        answers = {name: each for name, each in held.answers.items() if "own/" not in name}
        by_ridge = _nmmse_metrics(replace(held, answers=answers).test, "test")
        found.metrics |= {f"fitted.{name}": value for name, value in by_ridge.items() if name.startswith("nmmse")}
    errors = np.mean(list(test.errors.values()), axis=0)
    if (distances := opened.earlier["test_evidence"].tables.get("distances")) is not None:
        same = distances["same"].to_numpy().reshape(-1, len(errors)).mean(axis=0)
        found.metrics["distance.error_correlation"] = pearson(same, errors)
    for made in found.checks["accuracy"]:
        if made.name == "nmmse":
            name = f"nmmse.test.{made.scope['modality']}.{made.scope['panel']}"
            found.metrics[f"{name}.low"], found.metrics[f"{name}.high"] = made.interval or (None, None)
    claims = claims_of(METHOD, {**opened.earlier, "test_responses": found})
    found.remarks = _remarks(held, found, claims["substitution"].verdict == Verdict.SUPPORTED)
    found.exhibits = [
        figures.nmmse_figure(cell, list(test.errors), opened.earlier[DEVELOPMENT].metrics | found.metrics),
        *figures.controls_figure(found.checks["individual"], cell.gates.explained),
        _median_entity_figure(held, errors),
    ]
    if len(modalities) > 2:
        add_pairs(claims, found)
    return found


def _stage_checks(held: HeldOut, stage: str) -> dict[str, list[Check]]:
    """Make the checks of every claim that is decided at this stage, by claim."""
    return {rule.name: held.checks(rule.name) for rule in RULES if rule.stage == stage and rule.name in CHECKS}


def _error_rows(responses: Responses) -> pl.DataFrame:
    """The table of each entity's squared error for each branch, beside the population's and the chart's floor."""
    return pl.concat(
        responses.entities.with_columns(
            modality=pl.lit(modality),
            panel=pl.lit(panel),
            error=errors,
            population=responses.population,
            floor=responses.floor,
        )
        for (modality, panel), errors in responses.errors.items()
    )


def _nmmse_metrics(responses: Responses, split: str) -> Metrics:
    """Each branch's NMMSE on a split, and the floor: the NMMSE of the best coordinates that the chart has."""
    metrics = {
        f"nmmse.{split}.{modality}.{panel}": responses.nmmse(errors)
        for (modality, panel), errors in responses.errors.items()
    }
    return metrics | {f"floor.{split}": responses.nmmse(responses.floor)}


def _lost_share(held: HeldOut) -> float:
    """The share of the test responses' values that are lost or screened out, and so not scored."""
    each = [np.isnan(fold.bridge.offsets(fold.parts["test_responses"].arrays["responses"])) for fold in held.folds]
    return float(np.concatenate(each).mean())


def _repeat_nmmse(held: HeldOut) -> float | None:
    """The NMMSE of one repeat as a prediction of another, over the development responses that have both."""
    error = population = 0.0
    for fold in held.folds:
        arrays, bridge = fold.parts["dev"].arrays, fold.bridge
        if "repeated" in arrays:
            again, measured = bridge.offsets(arrays["repeated"]), bridge.offsets(arrays["responses"])
            error += np.nansum(np.square(again - measured))
            population += np.nansum(np.square(measured[~np.isnan(again)]))
    return float(error / population) if population else None


def _distance_metrics(rows: pl.DataFrame, prefix: str, seed: int) -> Metrics:
    """The mean and the interval of each of the three distances, and how the same-entity one compares with the wrong."""
    metrics: Metrics = {}
    for name in DISTANCES:
        values = rows[name].to_numpy()
        low, high = bootstrap_interval(unit_means(values, group_numbers(rows)), seed)
        metrics |= {f"{prefix}.{name}": values.mean(), f"{prefix}.{name}.low": low, f"{prefix}.{name}.high": high}
    same, wrong = rows["same"].to_numpy(), rows["wrong"].to_numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        metrics[f"{prefix}.median_ratio"] = float(np.median(wrong / same))
    return metrics | {f"{prefix}.wins": float(np.mean(same < wrong))}


def _on_large(names: list[str], where: str) -> list[str]:
    """The sentences that name the large entities of a split, if it has any."""
    if not names:
        return []
    return [
        f"In {where}, most responses of {listed(names)} are far from the usual ones. Such an entity counts as real: "
        "if its readings are faults, leave them empty, and if it is of another kind, study that kind apart."
    ]


def _shares_explained(accuracy: list[Check]) -> str:
    """A clause on each sensor's 1 − NMMSE, as a range where its panels differ; "" if none was computed."""
    shares: dict[str, list[float]] = {}
    for made in accuracy:
        if made.name == "nmmse" and made.value is not None:
            shares.setdefault(made.scope["modality"], []).append(max(1 - made.value, 0))
    spans = {name: " to ".join(dict.fromkeys(f"{x:.0%}" for x in sorted(each))) for name, each in shares.items()}
    return ", ".join(f'"{name}" explains {span}' for name, span in spans.items())


def _remarks(held: HeldOut, found: Findings, passed: bool) -> dict[str, str]:
    """The sentences to add to the reasons of claims, by claim. `passed` is whether the headline is supported."""
    protocol, remarks, sentences = held.cell.protocol, {}, _on_large(held.large_entities("test_responses"), "test")
    sentences = sentences or _on_large(held.large_entities(*OPEN_PARTS), "train and dev, though not in test")
    if all_pass(found.checks["within_category"]):
        remarks["within_category"] = f"That holds within a {held.controls.strata}."
    if passed and (scope := unlabelled_scope(held.test.entities, STRATA)):
        sentences.insert(0, scope)
    if shares := _shares_explained(found.checks["accuracy"]):
        remarks["accuracy"] = f"Of the variation among unseen entities, {shares}."
        before = f"Before the controls, of all the variation among unseen entities, {shares}."
        sentences.append(remarks["accuracy"] if passed else before)
    if (lost := found.metrics["lost.test"] or 0.0) >= 0.01:
        sentences.append(f"That leaves out the {lost:.0%} of the test responses that are lost or gross outliers.")
    if as_list(protocol.evidence_repeat) == as_list(protocol.response_repeat):
        sentences.append("Evidence and response come from one repeat, so they may share that recording's noise.")
    return {"substitution": " ".join(sentences), **remarks}


def _median_entity_figure(held: HeldOut, errors: Floats) -> Figure:
    """Draw the decoded responses of the test entity whose error is the median."""
    typical = held.test.entities.row(int(np.argsort(errors, kind="stable")[len(errors) // 2]), named=True)
    fold = held.folds[typical.get("fold", 0)]
    part = fold.parts["test_responses"]
    row = part.tables["entities"]["entity"].to_list().index(typical["entity"])
    return figures.decoded_figure(fold.bridge, part, fold.coordinates("test", held.answers), row)


def _describe(cell: SubstitutionCell) -> str:
    """Write the methods paragraph of a substitution study."""
    protocol = cell.protocol
    scored = f"{len(protocol.bridge)} fixed queries" if protocol.bridge else "the queries"
    papers = has_papers_fit(cell)
    ranks = papers_ranks(protocol) if papers else (protocol.basis_rank, protocol.chart_rank)
    basis, chart = ("a rank chosen on dev" if rank == "auto" else f"rank at most {rank}" for rank in ranks)
    screened = "" if papers else ", without gross outliers and channels of pure noise"
    paragraph = (
        "The training entities' standardised "
        f"{protocol.response} responses ({_describe_repeats(protocol.response_repeat)}{screened}) gave a basis of "
        f"{basis} and a chart of {chart}, which were then frozen. For each "
        f"modality and each of two disjoint panels ({len(protocol.panel_queries)} queries in all, from "
        f"{_describe_repeats(protocol.evidence_repeat)}), {_describe_compilers(cell)} was fitted from that evidence to "
        f"the chart, with no matching loss and no entity identifier. All figures were taken on {scored} outside both "
        f"panels. {describe_checks(cell.gates, sealed=not protocol.folds)}"
    )
    if protocol.folds:
        paragraph += (
            f" All of this was cross-fitted: groups were dealt into {protocol.folds} folds, each of which was the test "
            "split once, with the next as the development split. Every fold was fitted before any was scored, and "
            "each check pooled all entities' held-out losses. Every entity was open to some fit."
        )
    return paragraph


def _describe_compilers(cell: SubstitutionCell) -> str:
    """Say which kind of compiler was fitted, as a phrase of the methods paragraph."""
    if not has_papers_fit(cell):
        return "a kernel ridge compiler (with its features, its kernel and its penalty chosen on train and dev)"
    ridge = "chosen on train and dev" if cell.protocol.ridge == "auto" else f"{cell.protocol.ridge:g}"
    fitted = f"a linear-kernel ridge compiler (penalty {ridge})"
    if cell.live_model is None:
        return fitted
    own = cell.live_model.description()
    return f"a compiler of our own ({own}; {fitted} for any other modality, and for reference)"


def _describe_repeats(repeats: int | list[int] | None) -> str:
    """Say which repeats were used, as a phrase of the methods paragraph."""
    *others, last = as_list(repeats)
    if not others:
        return f"repeat {last}"
    return f"the mean of those present of repeats {', '.join(map(str, others))} and {last}"


GUIDE = Guide(
    lambda cell: "Each sensor's prediction of an entity's responses to queries that it was not shown",
    shown={
        "substitution": ("decoded", "controls"),
        "development": ("nmmse",),
        "agreement": ("distances", "decoded"),
        "accuracy": ("nmmse", "decoded"),
        "individual": ("controls", "decoded"),
    },
    advice={
        "development": "Give that sensor better features or an encoder. The test rows are still unseen.",
        "accuracy": "Give that sensor better features, more repeats or more queries.",
        "individual": "Record entities that differ within a category and a session, each of them once.",
    },
    after_a_pass="Check that the errors are small enough for your task: a pass does not say so.",
)
METHOD: Method[SubstitutionProtocol, SubstitutionGates] = Method(
    protocol_type=SubstitutionProtocol,
    gates_type=SubstitutionGates,
    rules=RULES,
    sealed=("test_evidence", "test_responses"),
    validate=_refuse_exploring_with_folds,
    fit=fit,
    stages={DEVELOPMENT: _score_development, "test_evidence": _score_evidence, "test_responses": _score_responses},
    diagnostics={"queries": query_worth},
    cheap=("queries",),
    trials=TRIALS,
    describe=_describe,
    guide=GUIDE,
    tests="substitution (Tan et al., arXiv:2608.19492)",
    limits=(
        "It holds for this apparatus, these queries and entities like those held out.",
        "The sensors are shown to agree on what the low-rank chart keeps, and to beat the population. "
        "That is not to say that they are equally accurate, or accurate enough for a given task.",
        "A cause that both sensors feel and that differs by query, such as a day's gain, counts as a property of the "
        "entity unless the column session or category names it.",
    ),
)
