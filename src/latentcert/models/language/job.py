"""What is asked of a language model about some tokenised prompts, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentcert.schema.base import Array, Json
from latentcert.work.digests import array_digest


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Array]
    answers: Array
    """(n, k): the first token of each answer after each prompt."""
    position: int
    depths: tuple[int, ...] = ()
    """The sites to capture."""
    patch_depth: int | None = None
    vectors: Array | None = None
    """(n, width): what replaces the residual at `patch_depth`."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def lengths(self) -> Array:
        return np.array([len(prompt) for prompt in self.prompts])

    @property
    def asks(self) -> bool:
        return self.answers.shape[1] > 0

    def take(self, rows: Array | slice) -> "Job":
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            prompts=[self.prompts[int(row)] for row in index],
            answers=self.answers[index],
            vectors=None if self.vectors is None else self.vectors[index],
        )

    def key(self) -> Json:
        return {
            "tokens": array_digest(np.concatenate(self.prompts)),
            "lengths": array_digest(self.lengths),
            "answers": self.answers.tolist(),
            "position": self.position,
            "depths": list(self.depths),
            "patch": None if self.vectors is None else [self.patch_depth, array_digest(self.vectors)],
        }


@dataclass(frozen=True)
class Outputs:
    activations: dict[int, Array]
    """Depth → (n, width)."""
    logits: Array
    mass: Array

    @classmethod
    def blank(cls, job: Job, width: int) -> "Outputs":
        def missing(*shape: int) -> Array:
            return np.full(shape, np.nan, np.float32)

        activations = {depth: missing(len(job), width) for depth in job.depths}
        return cls(activations, missing(*job.answers.shape), missing(len(job)))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (*self.activations.values(), self.logits))
