"""Fitted maps as a user takes them away: frozen callables that know where they came from."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from latentcert.closure.maps import ActionMap
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError


class Latents(np.ndarray[Any, Any]):
    """An array of representations that carries its origin, so that a map from elsewhere refuses it."""

    model: str | None
    site: str | None

    def __new__(cls, array: ArrayLike, *, model: str | None = None, site: str | None = None) -> Self:
        latents = np.asarray(array).view(cls)
        latents.model, latents.site = model, site
        return latents

    def __array_finalize__(self, parent: Any) -> None:
        self.model, self.site = getattr(parent, "model", None), getattr(parent, "site", None)

    def __reduce__(self) -> tuple[Any, ...]:
        # An array's own pickle holds its values alone.
        return partial(type(self), model=self.model, site=self.site), (np.asarray(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Map:
    """The map of one action, or of several in turn. Call it on representations of shape (..., width)."""

    actions: tuple[str, ...]
    model: str | None
    site: str | None
    _steps: tuple[ActionMap, ...]

    def __repr__(self) -> str:
        return f"Map({' then '.join(self.actions)}, site={self.site!r})"

    def __call__(self, h: ArrayLike, *inputs: ArrayLike) -> Latents:
        """A map of continuous actions also takes, for each step, their components: (..., components)."""
        self._refuse_foreign(h, "The array")
        values = np.asarray(h.detach().cpu().double() if hasattr(h, "detach") else h, np.float64)
        width = len(self._steps[0].displacement.bias)
        if values.shape[-1:] != (width,):
            raise InputError(f"{self!r} takes representations of width {width}, and got shape {values.shape}.")
        needed = len(self._steps) if self._steps[0].design else 0
        if len(inputs) != needed:
            raise InputError(f"{self!r} takes {needed} arrays of action components after the representations.")
        rows = values.reshape(-1, width)
        for index, step in enumerate(self._steps):
            rows = step(rows, _components(step, inputs[index], values.shape[:-1]) if inputs else None)
        return Latents(rows.reshape(values.shape), model=self.model, site=self.site)

    def then(self, other: "Map") -> "Map":
        """This map, and then `other`."""
        self._refuse_foreign(other, repr(other))
        return Map(self.actions + other.actions, self.model, self.site, self._steps + other._steps)

    def _refuse_foreign(self, other: object, name: str) -> None:
        if not isinstance(other, Latents | Map):
            return
        for what, ours, theirs in (("model", self.model, other.model), ("site", self.site, other.site)):
            if ours is not None and theirs is not None and ours != theirs:
                raise InputError(
                    f'{name} comes from the {what} "{theirs}", and {self!r} was fitted on "{ours}". '
                    "Use that origin's own maps, or pass np.asarray(h) to apply this one all the same."
                )


def _components(step: ActionMap, inputs: ArrayLike, shape: tuple[int, ...]) -> Floats:
    count = len(step.design.input_mean) if step.design else 0
    try:
        return np.broadcast_to(np.asarray(inputs, np.float64), (*shape, count)).reshape(-1, count)
    except ValueError:
        raise InputError(
            f"The action has shape {np.shape(inputs)}. Give its components as {(*shape, count)}."
        ) from None
