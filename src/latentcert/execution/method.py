"""The execution certificate as the pipeline runs it: its fit, its stages, its null and its methods paragraph."""

import pkgutil
from collections.abc import Callable
from typing import Any

from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import missing_extra
from latentcert.execution.checks import RULES, ExecutionCell, ExecutionGates
from latentcert.execution.figures import summarise
from latentcert.execution.settings import ExecutionProtocol
from latentcert.method import Method, Null, Trials


def _with_torch(name: str) -> Callable[..., Any]:
    """Wrap a function of this package, named as "module:function", so that torch is imported only when it runs.

    Checking and freezing a study then need no torch.
    """

    def call(*arguments: Any) -> Any:
        """Import the function and call it, or say that the torch extra is missing."""
        try:
            import torch  # noqa: F401
        except ImportError:
            raise missing_extra("torch", "Running an execution study") from None
        return pkgutil.resolve_name(f"latentcert.execution.{name}")(*arguments)

    return call


def _describe(cell: ExecutionCell) -> str:
    """Write the methods paragraph of an execution study."""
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
        f"{len(protocol.test_words)} sealed words of unseen entities, there with its whole 95% bootstrap interval. "
        f"{beliefs if protocol.compiler_updates else 'No compilers were trained.'}"
    )


_PERMUTED = Null(
    "permuted",
    "Evidence is permuted across entities and the compilers are trained again, with the executor frozen and the "
    "development words as test words. A pass is fusion_closure's checks all passing.",
    _with_torch("calibration:null_trial"),
)
METHOD = Method(
    protocol_type=ExecutionProtocol,
    gates_type=ExecutionGates,
    rules=RULES,
    sealed=("test",),
    fit=_with_torch("fitting:fit"),
    stages={DEVELOPMENT: _with_torch("scoring:score_development"), "test": _with_torch("scoring:score_test")},
    describe=_describe,
    tests="ordered execution (Tan et al., arXiv:2608.19492)",
    limits=(
        "It holds for this apparatus, these test words and entities like those held out, not for every new order.",
        "A failed oracle is a fault of the chart or the executor, and is no evidence about the sensors.",
        "Beating a control is not being accurate enough for a given task.",
        "The tests vary the entities, with the trained networks fixed. Sweep the seed to see what training changes.",
    ),
    summarise=summarise,
    trials=Trials((_PERMUTED,), count=20),
)
