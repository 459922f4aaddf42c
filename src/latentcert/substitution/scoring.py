"""The three stages of a substitution study: development, test evidence, and then test responses."""

import numpy as np
import polars as pl

from latentcert.claims.checks import any_fail, untestable
from latentcert.claims.findings import Findings
from latentcert.numerics.correlation import pearson
from latentcert.schema.base import Floats
from latentcert.substitution import exhibits
from latentcert.substitution.accuracy import Responses, accuracy_checks, within_category_checks
from latentcert.substitution.agreement import agreement_checks, distance_rows
from latentcert.substitution.compilers import Branch, stored_compiler
from latentcert.substitution.fitting import branches, evidence, own_coordinates
from latentcert.substitution.model import Bridge, stored_chart
from latentcert.substitution.settings import OpenedSubstitution


def _bridge(opened: OpenedSubstitution) -> Bridge:
    queries = opened.parts["train"].facts["queries"]
    return Bridge(stored_chart(opened.fitted), ~np.isin(queries, opened.cell.protocol.panel_queries))


def _compiled(opened: OpenedSubstitution, part: str, own: dict[int, Floats]) -> dict[Branch, Floats]:
    """Each branch's coordinates for a part. `own` holds those of the user's regressors, by branch number."""
    held, protocol = opened.parts[part], opened.cell.protocol
    return {
        branch: own[number]
        if number in own
        else stored_compiler(opened.fitted, number)(evidence(held, protocol, branch))
        for number, branch in enumerate(branches(held))
    }


def _own_numbers(opened: OpenedSubstitution) -> list[int]:
    return [number for number, compiler in enumerate(opened.fitted.facts["compilers"]) if compiler["own"]]


def _responses(opened: OpenedSubstitution, bridge: Bridge, part: str, coordinates: dict[Branch, Floats]) -> Responses:
    held = opened.parts[part]
    decoded = {branch: bridge.place(each) for branch, each in coordinates.items()}
    return Responses(held.tables["entities"], decoded, *bridge.locate(held.arrays["responses"]))


def _ceiling(opened: OpenedSubstitution, bridge: Bridge, dev: Responses) -> float | None:
    """The NMMSE of one repeat as a prediction of the other, over the entities that have both."""
    arrays, standardised = opened.parts["dev"].arrays, bridge.chart.standardiser
    if "repeated" not in arrays:
        return None
    errors = np.square(standardised(arrays["repeated"]) - standardised(arrays["responses"])).sum(axis=(1, 2))
    whole = np.isfinite(errors)
    population = dev.errors(0.0)[whole].sum()
    return float(errors[whole].sum() / population) if population else None


def score_development(opened: OpenedSubstitution) -> Findings:
    bridge, cell = _bridge(opened), opened.cell
    own = {number: opened.fitted.arrays[f"own/{number}/dev"] for number in _own_numbers(opened)}
    dev = _responses(opened, bridge, "dev", _compiled(opened, "dev", own))
    metrics = dev.metrics("dev") | {
        "ceiling.dev": _ceiling(opened, bridge, dev),
        "chart.rank": bridge.chart.chart.axes.shape[1],
    }
    metrics |= {
        f"ridge.{c['modality']}.{c['panel']}": c["ridge"] for c in opened.fitted.facts["compilers"] if not c["own"]
    }
    return Findings(
        checks={"development": dev.nmmse_checks(cell.gates.development_nmmse)},
        metrics=metrics,
        tables={"errors": dev.rows()},
        exhibits=[
            exhibits.query_grid(opened.parts["train"].facts["queries"], cell.protocol),
            exhibits.nmmse_figure(cell, list(dev.decoded), metrics),
        ],
        notes=["The claims are about your own regressors, where you gave them."] if own else [],
    )


def score_evidence(opened: OpenedSubstitution) -> Findings:
    bridge, train, test = _bridge(opened), opened.parts["train"], opened.parts["test_evidence"]
    trained = opened.fitted.arrays["coordinates"]
    own = {n: own_coordinates(opened.cell, train, test, branches(test)[n], trained) for n in _own_numbers(opened)}
    found = Findings(arrays={f"own/{number}/test": coordinates for number, coordinates in own.items()})
    normaliser = float(np.square(bridge.place(trained)).sum(axis=1).mean())
    if not normaliser:
        found.checks["agreement"] = [
            untestable("same_under_wrong", "The training responses do not vary. Check the response modality.")
        ]
        return found
    points = {branch: bridge.place(each) for branch, each in _compiled(opened, "test_evidence", own).items()}
    rows = found.tables["distances"] = distance_rows(test.tables["entities"], points, normaliser)
    found.checks["agreement"], found.metrics = agreement_checks(opened.cell, rows)
    found.exhibits = exhibits.distance_exhibits(rows)
    return found


def score_responses(opened: OpenedSubstitution) -> Findings:
    bridge, cell, agreed = _bridge(opened), opened.cell, opened.earlier["test_evidence"]
    coordinates = _compiled(opened, "test_evidence", {n: agreed.arrays[f"own/{n}/test"] for n in _own_numbers(opened)})
    test = _responses(opened, bridge, "test_responses", coordinates)
    checks = {"accuracy": accuracy_checks(cell, test), "within_category": within_category_checks(cell, test)}
    metrics = test.metrics("test")
    if _own_numbers(opened):
        fitted = _responses(opened, bridge, "test_responses", _compiled(opened, "test_evidence", {}))
        metrics |= {
            f"fitted.{name}": value for name, value in fitted.metrics("test").items() if name.startswith("nmmse")
        }
    errors = np.mean([test.errors(points) for points in test.decoded.values()], axis=0)
    if (distances := agreed.tables.get("distances")) is not None:
        metrics["distance.error_correlation"] = pearson(
            distances["same"].to_numpy().reshape(-1, len(errors)).mean(axis=0), errors
        )

    remarks = []
    if any_fail(checks["within_category"]):
        remarks.append("The evidence is at the category level only: it does not tell entities of one category apart.")
    if cell.protocol.evidence_repeat == cell.protocol.response_repeat:
        remarks.append("Evidence and response come from one repeat, so they may share that recording's noise.")
    typical = int(np.argsort(errors, kind="stable")[len(errors) // 2])
    return Findings(
        checks=checks,
        metrics=metrics,
        tables={"errors": test.rows()},
        exhibits=[
            exhibits.nmmse_figure(cell, list(test.decoded), opened.earlier["development"].metrics | metrics),
            exhibits.decoded_figure(bridge, opened.parts["test_responses"], coordinates, typical),
        ],
        remarks={"substitution": " ".join(remarks)},
    )


def entity_losses(opened: OpenedSubstitution) -> pl.DataFrame:
    """Each test entity's share of the NMMSE, averaged over the branches."""
    rows = (
        opened.earlier["test_responses"]
        .tables["errors"]
        .with_columns(loss=pl.col("error") / pl.col("population").mean())
    )
    return rows.group_by(item="entity", unit="group").agg(pl.col("loss").mean())
