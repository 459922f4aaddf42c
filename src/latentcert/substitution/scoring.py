"""The three stages of a substitution study: development, test evidence, and then test responses."""

from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.checks.check import any_fail, untestable
from latentcert.checks.findings import Findings
from latentcert.checks.resampling import pearson
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.substitution import figures as exhibits
from latentcert.substitution.accuracy import accuracy_checks, within_category_checks
from latentcert.substitution.agreement import agreement_checks, distance_metrics
from latentcert.substitution.held import Held
from latentcert.substitution.settings import OpenedSubstitution, as_list


def held_of(opened: OpenedSubstitution) -> Held:
    agreed = opened.earlier.get("test_evidence")
    return Held.of(opened.cell, opened.parts, opened.fitted, agreed.arrays if agreed else {})


def _ceiling(held: Held) -> float | None:
    """The NMMSE of one repeat as a prediction of the other, over the entities that have both."""
    missed = population = 0.0
    for fold in (fold for fold in held.folds if "repeated" in fold.parts["dev"].arrays):
        again, measured = (fold.bridge.standardised(fold.parts["dev"].arrays[n]) for n in ("repeated", "responses"))
        errors = np.square(again - measured).sum(axis=(1, 2))
        whole = np.isfinite(errors)
        missed += errors[whole].sum()
        population += np.square(measured[whole].reshape(-1, len(fold.bridge.centre)) - fold.bridge.centre).sum()
    return float(missed / population) if population else None


def score_development(opened: OpenedSubstitution) -> Findings:
    held, cell = held_of(opened), opened.cell
    dev, compilers = held.responses("dev"), opened.fitted.facts.get("compilers", [])
    metrics = dev.metrics("dev") | {
        "ceiling.dev": _ceiling(held),
        "chart.rank": min(fold.bridge.chart.chart.axes.shape[1] for fold in held.folds),
    }
    metrics |= {f"ridge.{c['modality']}.{c['panel']}": c["ridge"] for c in compilers if not c["own"]}
    return Findings(
        checks={"development": dev.nmmse_checks(cell.gates.development_nmmse, cell.protocol.response)},
        metrics=metrics,
        tables={"errors": dev.rows()},
        exhibits=[
            exhibits.query_grid(opened.parts["train"].facts["queries"], cell.protocol),
            exhibits.nmmse_figure(cell, list(dev.decoded), metrics),
        ],
        notes=["The claims are about your own regressors, where you gave them."] if held.folds[0].own_numbers else [],
    )


def score_evidence(opened: OpenedSubstitution) -> Findings:
    held = held_of(opened)
    found = Findings(arrays={name: array for fold in held.folds for name, array in fold.ask_own("test").items()})
    if (rows := replace(held, answers=found.arrays).distances()) is None:
        found.checks["agreement"] = [
            untestable("same_under_wrong", "The training responses do not vary. Check the response modality.")
        ]
        return found
    found.tables["distances"] = rows
    found.checks["agreement"], found.metrics = agreement_checks(opened.cell, rows), distance_metrics(opened.cell, rows)
    found.exhibits = exhibits.distance_exhibits(rows)
    return found


def score_responses(opened: OpenedSubstitution) -> Findings:
    held, cell = held_of(opened), opened.cell
    test, first = held.responses("test"), held.folds[0]
    checks = {
        "accuracy": accuracy_checks(cell, test),
        "within_category": within_category_checks(
            cell, held.in_one_frame() if test.entities["category"].count() else test
        ),
    }
    metrics = test.metrics("test")
    if first.own_numbers:
        fitted = replace(held, answers={}).responses("test").metrics("test")
        metrics |= {f"fitted.{name}": value for name, value in fitted.items() if name.startswith("nmmse")}
    errors = np.mean([test.errors(points) for points in test.decoded.values()], axis=0)
    if (distances := opened.earlier["test_evidence"].tables.get("distances")) is not None:
        metrics["distance.error_correlation"] = pearson(
            distances["same"].to_numpy().reshape(-1, len(errors)).mean(axis=0), errors
        )

    remarks = []
    if any_fail(checks["within_category"]):
        remarks.append("The evidence is at the category level only: it does not tell entities of one category apart.")
    if as_list(cell.protocol.evidence_repeat) == as_list(cell.protocol.response_repeat):
        remarks.append("Evidence and response come from one repeat, so they may share that recording's noise.")
    typical = test.entities.row(int(np.argsort(errors, kind="stable")[len(errors) // 2]), named=True)
    fold = held.folds[typical.get("fold", 0)]
    part = fold.parts["test_responses"]
    entity = part.tables["entities"]["entity"].to_list().index(typical["entity"])
    return Findings(
        checks=checks,
        metrics=metrics,
        tables={"errors": test.rows()},
        exhibits=[
            exhibits.nmmse_figure(cell, list(test.decoded), opened.earlier["development"].metrics | metrics),
            exhibits.decoded_figure(fold.bridge, part, fold.coordinates("test", held.answers), entity),
        ],
        remarks={"substitution": " ".join(remarks)},
    )


STAGES = {DEVELOPMENT: score_development, "test_evidence": score_evidence, "test_responses": score_responses}


def entity_losses(opened: OpenedSubstitution) -> pl.DataFrame:
    """Each test entity's share of the NMMSE, averaged over the branches."""
    rows = (
        opened.earlier["test_responses"]
        .tables["errors"]
        .with_columns(loss=pl.col("error") / pl.col("population").mean())
    )
    return rows.group_by(item="entity", unit="group").agg(pl.col("loss").mean())
