"""A fitted bundle's networks, replayed in float64. Arrays go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.execution.neural.compiler_training import direct_responses
from latentcert.execution.neural.networks import (
    Factor,
    Weights,
    WordReader,
    encode,
    executor_of,
    factor,
    nodes,
    posterior,
    run,
    tensor,
    tensors,
)
from latentcert.execution.parts import Evidence, Script
from latentcert.execution.settings import OwnStep


@dataclass(frozen=True)
class FrozenExecutor:
    """The real executor on some words."""

    fitted: Bundle
    script: Script
    own: OwnStep | None
    record: dict[str, Array] = field(default_factory=dict)
    """What a user's own executor was asked and answered, which an audit cannot make again."""

    def __call__(self, name: str, theta: Floats) -> Floats:
        responses = run(executor_of(self.fitted, self.script, self.own), theta)
        if self.own is not None:
            self.record.update({f"{name}/theta": theta, f"{name}/responses": responses})
        return responses


class Compilers:
    """The trained compilers, given some entities' evidence."""

    def __init__(self, fitted: Bundle, evidence: Evidence) -> None:
        self._fitted, self._sequences = fitted, [tensor(each, dtype=torch.float64) for each in evidence]

    def _weights(self, name: str) -> Weights:
        return tensors(self._fitted.under(name), dtype=torch.float64)

    def factors(self, kind: str) -> list[Factor]:
        """One for each modality."""
        rank, factors = self._fitted.facts["rank"], []
        for number, sequences in enumerate(self._sequences):
            # Equal evidence must give equal bits, whatever its row, so that it is executed once.
            distinct, index = torch.unique(sequences, dim=0, return_inverse=True)
            each = factor(self._weights(f"{kind}/{number}"), kind, distinct, rank)
            factors.append(Factor(each.centre[index], each.information[index]))
        return factors

    def nodes(self, kind: str, modalities: Sequence[int], swap: tuple[int, Array] | None = None) -> Floats:
        """(entities, nodes, rank). `swap` is a modality, and the entity from which each takes that evidence."""
        factors = self.factors(kind)
        if swap is not None:
            number, donors = swap
            factors[number] = Factor(factors[number].centre[donors], factors[number].information[donors])
        return nodes(kind, [factors[number] for number in modalities]).numpy()

    def trace(self, modalities: Sequence[int]) -> Floats:
        factors = self.factors("full")
        return posterior([factors[number] for number in modalities])[1].diagonal(dim1=1, dim2=2).sum(dim=1).numpy()

    def least_information(self) -> Floats:
        """The least eigenvalue of the summed information, without the prior's."""
        total = torch.stack([each.information for each in self.factors("full")]).sum(dim=0)
        return torch.linalg.eigvalsh(total)[:, 0].numpy()

    def states(self) -> list[Floats]:
        """Each modality's representation: the last state of its compiler's GRU."""
        return [encode(self._weights(f"full/{n}"), each).numpy() for n, each in enumerate(self._sequences)]

    def direct(self, script: Script) -> Floats:
        facts = self._fitted.facts
        reader = WordReader(script, facts["primitives"], facts["readout"], "cpu", torch.float64)
        return direct_responses(self._weights("direct"), reader, self._sequences).numpy()
