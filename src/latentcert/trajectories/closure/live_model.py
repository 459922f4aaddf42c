"""What closure asks of a live model. Its outputs become evidence rows, so an audit loads no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.errors import InputError
from latentcert.workers.scheduler import Scheduler


def positions(prompts: pl.DataFrame) -> Array | None:
    """The token to read in each row, where the table says."""
    return prompts["position"].to_numpy() if "position" in prompts.columns else None


class NotFinite(InputError):
    """A predictor returned NaN or infinity."""


@dataclass(frozen=True)
class Reading:
    """What a model made of n prompts, each with the same k possible answers."""

    activations: dict[str, Array]
    """Site → (n, width), in float32."""
    logits: Array
    """(n, k): the logit of each answer's first token."""
    answer_mass: Array
    """(n,): the probability that the next token begins one of the answers. May be NaN where not measured."""
    final_tokens: list[str]
    """The last token of each prompt as the model saw it."""
    precision: float
    """The machine epsilon of the dtype that the model computed in."""
    notes: list[str]
    """What a reader should know, such as a fall back to the plain forward pass."""


@runtime_checkable
class LiveLanguageModel(Protocol):
    """A model that reads text."""

    @property
    def last_site(self) -> str:
        """The site after the last block, where a patch decides the answer by construction."""

    def answer(self, texts: Sequence[str], scheduler: Scheduler, *, positions: Array | None = None) -> Reading:
        """Read each prompt."""

    def patch(
        self, texts: Sequence[str], site: str, vectors: Array, scheduler: Scheduler, positions: Array | None = None
    ) -> Array:
        """Answer logits (n, k), with prompt i's activation at `site` replaced by `vectors[i]`."""

    def embed(self, texts: Sequence[str], last: int, scheduler: Scheduler) -> Array:
        """(n, width): the mean of the static input embeddings of each text's `last` tokens, with no template."""


@runtime_checkable
class Reinitialising(Protocol):
    """A network that can be built again with random weights."""

    def untrained(self, site: str, seed: int, device: str) -> LiveLanguageModel:
        """It reads that one site, and gives no answers."""


@runtime_checkable
class Dynamics(Protocol):
    """A user's own predictor, which stands in for the fitted maps."""

    def step(self, h: Array, action: str | Array) -> Array:
        """The next representations. h (n, width); `action` is one name, or (n, components) numbers."""


@runtime_checkable
class Rewording(Protocol):
    """A source of prompts that can tell the same contexts in other words, for diagnostics."""

    def reworded(self, part: str, variant: str, scheduler: Scheduler) -> Bundle:
        """An opened part's roots and single steps, as `held_template`, or as `gap_<tokens>`."""
