"""The execution certificate's claims, fit and stages."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl

from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.errors import missing_extra
from latentcert.execution.settings import ExecutionCell, ExecutionGates, ExecutionProtocol, OpenedExecution
from latentcert.execution.sweep import summarise
from latentcert.method import Method, Null, Trials

_ORACLE = ("oracle_execution",)
RULES = (
    Rule(
        "design",
        "Are the test words' orders, and the held-out entities, really unseen?",
        "No test adjacency occurs in a fitting or development word, and the splits are disjoint.",
        DEVELOPMENT,
    ),
    Rule(
        "attribute_access",
        "Can the true attributes be read from what the sensors encode?",
        "Together, the modalities let a linear probe read every attribute of unseen entities.",
        "test",
    ),
    Rule(
        "oracle_development",
        "Given an entity's exact coordinate, does the executor predict the development words?",
        "With exact coordinates, the executor beats entity-blind predictions of the development words.",
        DEVELOPMENT,
    ),
    Rule(
        "oracle_execution",
        "Given an entity's exact coordinate, does the executor predict the unseen orders?",
        "With exact coordinates, the executor beats entity-blind predictions of the test words.",
        "test",
    ),
    Rule(
        "fusion_closure",
        "Do the sensors together predict an unseen entity better than each alone?",
        "Each modality beats the prior, and their fusion beats each, wrong-entity fusion and point estimates.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "ordered_execution",
        "Does the fused belief predict what reversing the order changes?",
        "The fused belief predicts the commutator better than zero, the prior and point estimates do.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "off_diagonal",
        "Does the full information matrix do better than a diagonal one?",
        "The full information matrix beats a diagonal one, on the responses and on the commutator.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "execution",
        "Does evidence from several sensors predict what an unseen entity does in an unseen order?",
        "Fused beliefs predict unseen entities in unseen orders better than each sensor and each gated control.",
        "test",
        requires=_ORACLE,
        parts=("fusion_closure", "ordered_execution", "off_diagonal"),
    ),
)


def _with_torch(name: str) -> Callable[..., Any]:
    """A function that is imported when it is first called, so that checking and freezing need no torch."""

    def call(*arguments: Any) -> Any:
        try:
            import torch  # noqa: F401
        except ImportError:
            raise missing_extra("torch", "Running an execution study") from None
        return pkgutil.resolve_name(f"latentcert.execution.{name}")(*arguments)

    return call


def _describe(cell: ExecutionCell) -> str:
    protocol, gates = cell.protocol, cell.gates
    trained = f"A {protocol.executor} executor was trained for up to {protocol.executor_updates:,} updates, chosen"
    history = f" It saw its last {protocol.history} observations and actions." if protocol.history > 1 else ""
    beliefs = (
        f"One GRU compiler a modality was then trained for {protocol.compiler_updates:,} updates on the energy score "
        "of its executed Gaussian belief, and the beliefs were fused as a product of experts. Every comparison with "
        f"a control was a one-sided sign-flip test over groups of entities (p ≤ {gates.alpha:g})."
    )
    return (
        "The training entities' readouts of "
        f"{len(protocol.fit_words)} fitting words gave a chart of rank at most {protocol.chart_rank}. "
        f"{'Our own executor was checked' if cell.live_model else trained} on {len(protocol.dev_words)} development "
        f"words, and frozen.{history} Given exact coordinates, it had to reach an NMSE under "
        f"{gates.oracle_nmse:g}, against both its own prediction at the chart's centre and the entity-blind mean, "
        "on those words and on "
        f"{len(protocol.test_words)} sealed words of unseen entities. "
        f"{beliefs if protocol.compiler_updates else 'No compilers were trained.'}"
    )


def _energy_scores(opened: OpenedExecution) -> pl.DataFrame:
    """Each test entity's fused energy score; none where no compiler was trained."""
    rows = opened.earlier["test"].tables.get("beliefs")
    if rows is None:
        return pl.DataFrame(schema={"item": pl.String, "unit": pl.String, "loss": pl.Float64})
    return rows.filter(row="fused").select(item="entity", unit="group", loss="energy")


_PERMUTED = Null(
    "permuted",
    "Evidence is permuted across entities and the compilers are trained again, with the executor frozen and the "
    "development words as test words. A pass is fusion_closure's checks all passing.",
    _with_torch("calibration:null_trial"),
)
_FIRST = Method(
    protocol_type=ExecutionProtocol,
    gates_type=ExecutionGates,
    rules=RULES,
    sealed=("test",),
    fit=_with_torch("fitting:fit"),
    stages={DEVELOPMENT: _with_torch("scoring:score_development"), "test": _with_torch("scoring:score_test")},
    describe=_describe,
    tests="ordered execution (Tan et al., arXiv:2608.19492)",
    predictions=lambda opened: opened.earlier["test"].tables.get("beliefs"),
    limits=(
        "It holds for this apparatus, these test words and entities like those held out, not for every new order.",
        "A failed oracle is a fault of the chart or the executor, and is no evidence about the sensors.",
        "Beating a control is not being accurate enough for a given task.",
        "The tests vary the entities, with the trained networks fixed. Sweep the seed to see what training changes.",
    ),
    summarise=summarise,
    losses=_energy_scores,
    trials=Trials((_PERMUTED,), count=20),
    key_metrics=("oracle.nmse.dev", "oracle.nmse.test", "energy.*", "nmse.fused", "commutator.fused", "checks.passed"),
)

_SECOND = replace(
    _FIRST,
    stages={DEVELOPMENT: _with_torch("second:score_development"), "test": _with_torch("second:score_test")},
)

METHOD = _SECOND
