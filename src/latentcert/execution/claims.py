"""The claims of the execution certificate, and its gates."""

from latentcert.checks.check import GateSettings
from latentcert.checks.records import Positive, Share
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.execution.settings import ExecutionProtocol
from latentcert.method import Cell, Opened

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
        "The fused belief predicts most of the effect of order, and better than the prior does.",
        "test",
        requires=_ORACLE,
    ),
    Rule(
        "belief_form",
        "Does the fused belief inform every coordinate, and predict the effect of order better than point estimates?",
        "The fused information has full rank, and the belief predicts the commutator better than point estimates do.",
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
        "Fused beliefs beat each sensor on unseen entities in unseen orders, and predict most of the order's effect.",
        "test",
        requires=_ORACLE,
        parts=("fusion_closure", "ordered_execution"),
        # The last two describe the belief's form, and not whether it executes.
        paper_parts=("fusion_closure", "ordered_execution", "belief_form", "off_diagonal"),
    ),
)


class ExecutionGates(GateSettings):
    """The thresholds of the execution claims."""

    oracle_nmse: Positive = 0.8
    """Given an entity's exact coordinate, the executor's NMSE must be under this, on `dev` and on `test`."""
    fusion_gain: Positive = 0.98
    """The fused energy score must be under this share of each sensor's alone, and of that with a session's swap."""
    commutator_error: Positive = 0.5
    """The RMS error of the fused commutator must be under this share of the true commutator's RMS."""
    attribute_r2: Share = 0.8
    """The modalities together must reach this R² on every attribute."""
    information_floor: Positive = 1e-3
    """The fused information has full rank if its least eigenvalue is above this. The prior's is 1."""


ExecutionCell = Cell[ExecutionProtocol, ExecutionGates]
OpenedExecution = Opened[ExecutionProtocol, ExecutionGates]
