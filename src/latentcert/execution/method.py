"""The execution certificate as the pipeline runs it: its fit, its stages, its null and its methods paragraph."""

import pkgutil
from collections.abc import Callable
from typing import Any

from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import missing_extra
from latentcert.execution.claims import RULES, ExecutionCell, ExecutionGates
from latentcert.execution.figures import summarise
from latentcert.execution.settings import ExecutionProtocol
from latentcert.method import Guide, Method, Null, Trials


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
    rank = "whose rank was chosen on dev" if protocol.chart_rank == "auto" else f"of rank at most {protocol.chart_rank}"
    executor = f"A {protocol.network} executor was trained for up to {protocol.executor_updates:,} updates, chosen"
    if cell.live_model:
        executor = "Our own executor was checked"
    elif protocol.executor == "auto":
        executor = (
            "Among small state-space models and, unless one of those sufficed, the checkpoints of a step network "
            f"trained for up to {protocol.executor_updates:,} updates, an executor was chosen"
        )
    history = f" Steps were predicted from the last {protocol.history} observations and actions."
    compilers = {
        "auto": "For each modality, kernel ridge or a GRU was then chosen on dev to give a Gaussian belief",
        "gru": f"One GRU compiler a modality was then trained for {protocol.compiler_updates:,} updates on the energy "
        "score of its executed Gaussian belief",
    }
    beliefs = (
        f"{compilers[protocol.compiler]}, and the beliefs were fused as a product of experts. The fusion had to beat "
        f"each control, with an energy score under {gates.fusion_gain:g} of each modality's, and a relative error on "
        f"the commutator under {gates.commutator_error:g}."
    )
    return (
        f"The training entities' readouts of {len(protocol.fit_words)} fitting words gave a chart {rank}. "
        f"{executor} on {len(protocol.dev_words)} development words, and frozen.{history * (protocol.history > 1)} "
        f"Given exact coordinates, it had to reach an NMSE under {gates.oracle_nmse:g}, against both its own "
        "prediction at the chart's centre and the entity-blind mean, on those words and on "
        f"{len(protocol.test_words)} sealed words of unseen entities. "
        f"{beliefs if protocol.compiler_updates else 'No compilers were trained.'} "
        f"Each test ratio was judged by its {1 - gates.alpha:.0%} t interval over groups of entities."
    )


_PERMUTED = Null(
    "permuted",
    "Evidence is permuted across entities and the compilers are trained again, with the executor frozen and the "
    "development words as test words. A pass is fusion_closure's checks all passing.",
    _with_torch("calibration:null_trial"),
)
_BETTER_EXECUTOR = "This says nothing of the sensors. Give more fitting words, a history, or an executor of your own."
GUIDE = Guide(
    lambda cell: f"The sensors' fused prediction of {len(cell.protocol.test_words)} unseen orders of actions",
    shown={
        "execution": ("trajectories", "beliefs"),
        "oracle_development": ("oracle",),
        "oracle_execution": ("oracle",),
        "fusion_closure": ("beliefs",),
    },
    advice={
        "oracle_development": _BETTER_EXECUTOR,
        "oracle_execution": _BETTER_EXECUTOR,
        "fusion_closure": "Fusion needs sensors that each know something of their own. Replace one that adds nothing.",
        "ordered_execution": "Add a sensor of the property on which the order of actions depends.",
    },
    after_a_pass="Sweep the seed to see what training changes, and check that the errors suit your task.",
)
METHOD = Method(
    protocol_type=ExecutionProtocol,
    gates_type=ExecutionGates,
    rules=RULES,
    sealed=("test",),
    fit=_with_torch("fitting:fit"),
    stages={DEVELOPMENT: _with_torch("scoring:score_development"), "test": _with_torch("scoring:score_test")},
    describe=_describe,
    guide=GUIDE,
    tests="ordered execution (Tan et al., arXiv:2608.19492)",
    limits=(
        "It holds for this apparatus, these test words and entities like those held out, not for every new order.",
        "A failed oracle is a fault of the chart or the executor, and is no evidence about the sensors.",
        "Passing these gates is not being accurate enough for a given task.",
        "The tests vary the entities, with all that was fitted fixed. Sweep the seed to see what training changes.",
    ),
    summarise=summarise,
    trials=Trials((_PERMUTED,), count=20),
)
