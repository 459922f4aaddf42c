"""What is asked of a language model about some tokenised prompts, and what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentcert.models.language.sites import Site
from latentcert.schema.base import Array, Json
from latentcert.work.digests import array_digest


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Array]
    answers: Array
    """(n, k): the first token of each answer after each prompt."""
    position: int | Array | None
    """The token that is read and patched: in every prompt, or in each. None is the mean over all tokens."""
    sites: tuple[Site, ...] = ()
    """Those to capture."""
    patch_site: Site | None = None
    vectors: Array | None = None
    """(n, width): what replaces the activation at `patch_site`."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def lengths(self) -> Array:
        return np.array([len(prompt) for prompt in self.prompts], np.int64)

    @property
    def asks(self) -> bool:
        return self.answers.shape[1] > 0

    @property
    def places(self) -> Array:
        """Of each prompt's marked token, from its start. For a mean it is the last, up to which that reads."""
        return (-1 if self.position is None else self.position) % self.lengths

    @property
    def tapped(self) -> list[Site]:
        return sorted({*self.sites, *([] if self.patch_site is None else [self.patch_site])})

    def take(self, rows: Array | slice) -> "Job":
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            prompts=[self.prompts[int(row)] for row in index],
            answers=self.answers[index],
            position=self.position[index] if isinstance(self.position, np.ndarray) else self.position,
            vectors=None if self.vectors is None else self.vectors[index],
        )

    def key(self) -> Json:
        return {
            "tokens": array_digest(np.concatenate(self.prompts)),
            "lengths": array_digest(self.lengths),
            "answers": self.answers.tolist(),
            "position": np.asarray(self.position).tolist(),
            "depths": [_key(site) for site in self.sites],
            "patch": [_key(self.patch_site), array_digest(self.vectors)]
            if self.patch_site and self.vectors is not None
            else None,
        }


def _key(site: Site) -> int | str:
    return str(site) if site.part else site.depth


@dataclass(frozen=True)
class Outputs:
    activations: dict[Site, Array]
    """Site → (n, width)."""
    logits: Array
    mass: Array

    @classmethod
    def blank(cls, job: Job, width_of: Callable[[Site], int]) -> "Outputs":
        def missing(*shape: int) -> Array:
            return np.full(shape, np.nan, np.float32)

        activations = {site: np.zeros((len(job), width_of(site)), np.float32) for site in job.sites}
        return cls(activations, missing(*job.answers.shape), missing(len(job)))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (*self.activations.values(), self.logits))
