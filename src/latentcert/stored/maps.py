"""Fitted maps and probes as a user takes them away: frozen callables that know where they came from."""

import sys
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.ridge import Affine
from latentcert.errors import InputError
from latentcert.inputs.state import as_given
from latentcert.trajectories.closure.maps import ActionMap, Design
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.closure.subspace import Subspace

R = TypeVar("R", Affine, Design)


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
    """The map of one action, or of several in turn. Call it on representations of shape (..., width).

    A tensor gives a tensor, on its device and with gradients. A map that was fitted in a subspace takes whole
    representations too, and moves that part of them alone.
    """

    actions: tuple[str, ...]
    model: str | None
    site: str | None
    _steps: tuple[ActionMap, ...]
    _subspaces: tuple[Subspace | None, ...] = ()
    """Of each step, unless none has one."""

    def __repr__(self) -> str:
        return f"Map({' then '.join(self.actions)}, site={self.site!r})"

    def __call__(self, h: Any, *inputs: Any) -> Any:
        """A map of continuous actions also takes, for each step, their components: (..., components)."""
        _refuse_foreign(self, h, "The array")
        library = _Tensors(h) if hasattr(h, "detach") else _Arrays()
        values = library.given(h)
        _require_width(self, values, self._width)
        needed = len(self._steps) if self._steps[0].design else 0
        if len(inputs) != needed:
            raise InputError(f"{self!r} takes {needed} arrays of action components after the representations.")
        rows = values.reshape(-1, self._width)
        for index, (step, subspace) in enumerate(self._placed):
            features = rows if subspace is None else rows @ library.given(subspace.reader)
            if step.design:
                components = _components(library, step.design, inputs[index], values.shape[:-1])
                features = library.record(step.design)(features, components, library.join)
            moved = library.record(step.displacement)(features)
            rows = rows + (moved if subspace is None else moved @ library.given(subspace.writer).T)
        rows = rows.reshape(values.shape)
        return (
            library.returned(rows) if isinstance(library, _Tensors) else Latents(rows, model=self.model, site=self.site)
        )

    @property
    def matrix(self) -> Floats:
        """(width, width), such that the map is `h @ matrix.T + bias`."""
        self._require_discrete()
        product = np.eye(self._width)
        for step, subspace in self._placed:
            left, right = step.displacement.left, step.displacement.right
            if subspace is not None:
                left, right = subspace.reader @ left, right @ subspace.writer.T
            product = product + product @ left @ right
        return product.T

    @property
    def bias(self) -> Floats:
        """(width,)"""
        self._require_discrete()
        return np.asarray(self(np.zeros(self._width)))

    def then(self, other: "Map") -> "Map":
        """This map, and then `other`."""
        _refuse_foreign(self, other, repr(other))
        steps, subspaces = zip(*self._placed, *other._placed, strict=True)
        return Map(self.actions + other.actions, self.model, self.site, steps, subspaces)

    @property
    def _placed(self) -> list[tuple[ActionMap, Subspace | None]]:
        return list(zip_longest(self._steps, self._subspaces))

    @property
    def _width(self) -> int:
        step, subspace = self._placed[0]
        return len(step.displacement.bias if subspace is None else subspace.reader)

    def _require_discrete(self) -> None:
        if self._steps[0].design:
            raise InputError(f"{self!r} has another matrix and bias for each action. Call it, with the components.")


@dataclass(frozen=True, eq=False, repr=False)
class StateProbe:
    """A run's probe. Call it on representations (..., width) for their states, as the run was given them.

    One label gives text (...), or whole numbers if all its values are such.
    Several variables, or numbers, give (..., variables): floats if all are numbers, and
    else objects.
    """

    variables: tuple[str, ...]
    model: str | None
    site: str | None
    _fit: SiteFit
    _labels: tuple[str, ...]

    def __repr__(self) -> str:
        return f"Probe({', '.join(self.variables)}, site={self.site!r})"

    def __call__(self, h: Any) -> Array:
        _refuse_foreign(self, h, "The array")
        values, fit = _Arrays().given(h), self._fit
        _require_width(self, values, len(fit.subspace.reader if fit.subspace else fit.probes["true"].centre))
        rows = values.reshape(-1, values.shape[-1])
        if not np.isfinite(rows).all():
            raise InputError(f"{self!r} got a value that is not finite. Leave such rows out.")
        read = fit.read(fit.subspace.coordinates(rows) if fit.subspace else rows, "true")
        states = fit.state.decode(read) if fit.state else as_given(self._labels)[read] if read.ndim == 1 else read
        return states.reshape((*values.shape[:-1], *states.shape[1:]))


class _Arrays:
    join, spread = staticmethod(np.hstack), staticmethod(np.broadcast_to)

    def given(self, values: Any) -> Any:
        return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)

    def record(self, record: R) -> R:
        return record


class _Tensors:
    """The same arithmetic on a tensor's own device."""

    def __init__(self, like: Any) -> None:
        self._torch, self._like = sys.modules["torch"], like
        self._dtype = self._torch.float32 if like.device.type == "mps" else self._torch.float64
        self.join, self.spread = self._torch.hstack, self._torch.broadcast_to

    def given(self, values: Any) -> Any:
        tensor = values if hasattr(values, "detach") else self._torch.tensor(np.array(values), dtype=self._dtype)
        return tensor.to(self._like.device).to(self._dtype)

    def record(self, record: R) -> R:
        return replace(record, **{field.name: self.given(getattr(record, field.name)) for field in fields(record)})

    def returned(self, values: Any) -> Any:
        return values.to(self._like.dtype) if self._like.is_floating_point() else values


def _refuse_foreign(own: Map | StateProbe, other: object, name: str) -> None:
    if not isinstance(other, Latents | Map):
        return
    for what, ours, theirs in (("model", own.model, other.model), ("site", own.site, other.site)):
        if ours is not None and theirs is not None and ours != theirs:
            raise InputError(
                f'{name} comes from the {what} "{theirs}", and {own!r} was fitted on "{ours}". '
                "Use that origin's own maps, or pass np.asarray(h) to apply this one all the same."
            )


def _require_width(own: Map | StateProbe, values: Any, width: int) -> None:
    if values.shape[-1:] != (width,):
        raise InputError(f"{own!r} takes representations of width {width}, and got shape {tuple(values.shape)}.")


def _components(library: _Arrays | _Tensors, design: Design, inputs: Any, shape: tuple[int, ...]) -> Any:
    needed, given = (*shape, len(design.input_mean)), library.given(inputs)
    try:
        return library.spread(given, needed).reshape(-1, needed[-1])
    except (ValueError, RuntimeError):
        raise InputError(f"The action has shape {tuple(given.shape)}. Give its components as {needed}.") from None
