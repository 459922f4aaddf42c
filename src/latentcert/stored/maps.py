"""The maps, probes and latents that a user takes away from a run. Each knows the model and site that it came from."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from latentcert.checks.arrays import Array, Floats, Json, row_blocks
from latentcert.errors import InputError, plain
from latentcert.stored.pickles import public

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@public
class Latents(np.ndarray[Any, Any]):
    """An array of representations that carries its origin, so that a map from elsewhere refuses it."""

    model: str | None
    """The name of the model that made the representations, if it is known."""
    site: str | None
    """The place in the model at which they were taken, if it is known."""

    def __new__(cls, array: ArrayLike, *, model: str | None = None, site: str | None = None) -> Self:
        """View `array` as latents of this model and site, without copying it."""
        latents = np.asarray(array).view(cls)
        latents.model, latents.site = model, site
        return latents

    def __array_finalize__(self, parent: Any) -> None:
        """Give a slice or a copy the origin of the array that it was made from."""
        self.model, self.site = getattr(parent, "model", None), getattr(parent, "site", None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the origin too, which NumPy's own pickle would drop."""
        return partial(type(self), model=self.model, site=self.site), (np.asarray(self),)


@public
@dataclass(frozen=True, eq=False, repr=False)
class Map:
    """The map of one action, or of several in turn. Call it on representations of shape (..., width).

    A tensor gives a tensor, on its device and with gradients. A map that was fitted in a subspace takes whole
    representations too, and moves that part of them alone.
    """

    actions: tuple[str, ...]
    """The actions, in the order in which they are applied."""
    model: str | None
    """The model on whose representations the map was fitted, if it is known."""
    site: str | None
    """The site at which the map was fitted."""
    _steps: tuple[dict[str, Array], ...]
    """Each action's arrays: `centre`, `left`, `right` and `bias`; for a continuous action `state_mean`, `state_scale`,
    `input_mean` and `input_scale`; in a subspace `reader` and `writer`."""

    def __repr__(self) -> str:
        """Name the map's actions and site."""
        return plain(f"Map({' then '.join(self.actions)}, site={self.site!r})")

    def __call__(self, h: Any, *inputs: Any) -> Any:
        """Apply the map to `h`. With continuous actions, also give each step's components: (..., components)."""
        _refuse_foreign(self, h, "The array")
        library = _Torch(h) if hasattr(h, "detach") else _NumPy()
        values = library.convert(h)
        _require_width(self, values, self._width)
        needed = len(self._steps) if self._continuous else 0
        if len(inputs) != needed:
            raise InputError(f"{self!r} takes {needed} arrays of action components after the representations.")
        rows = values.reshape(-1, self._width)
        for index, arrays in enumerate(self._steps):
            step = {name: library.convert(array) for name, array in arrays.items()}
            features = rows @ step["reader"] if "reader" in step else rows
            if "input_mean" in step:
                components = _components(library, inputs[index], (*values.shape[:-1], len(step["input_mean"])))
                features = _continuous_features(library, step, features, components)
            moved = (features - step["centre"]) @ step["left"] @ step["right"] + step["bias"]
            rows = rows + (moved @ step["writer"].T if "writer" in step else moved)
        rows = rows.reshape(values.shape)
        if isinstance(library, _Torch):
            return rows.to(h.dtype) if h.is_floating_point() else rows
        return Latents(rows, model=self.model, site=self.site)

    @property
    def matrix(self) -> Floats:
        """The matrix (width, width) such that the map is `h @ matrix.T + bias`. Only discrete actions have one."""
        self._require_discrete()
        product = np.eye(self._width)
        for step in self._steps:
            left, right = step["left"], step["right"]
            if "reader" in step:
                left, right = step["reader"] @ left, right @ step["writer"].T
            product = product + product @ left @ right
        return product.T

    @property
    def bias(self) -> Floats:
        """The vector (width,) such that the map is `h @ matrix.T + bias`. Only discrete actions have one."""
        self._require_discrete()
        return np.asarray(self(np.zeros(self._width)))

    def then(self, other: "Map") -> "Map":
        """Return the map that applies this one and then `other`."""
        _refuse_foreign(self, other, repr(other))
        return Map(self.actions + other.actions, self.model, self.site, self._steps + other._steps)

    @property
    def _width(self) -> int:
        """The width of the representations that the map takes."""
        return len(self._steps[0].get("reader", self._steps[0]["bias"]))

    @property
    def _continuous(self) -> bool:
        """Whether the map's actions are numbers rather than labels."""
        return "input_mean" in self._steps[0]

    def _require_discrete(self) -> None:
        """Raise an `InputError` if the actions are continuous, so that no one matrix and bias describe the map."""
        if self._continuous:
            raise InputError(f"{self!r} has another matrix and bias for each action. Call it, with the components.")


@public
@dataclass(frozen=True, eq=False, repr=False)
class StateProbe:
    """A run's probe. Call it on representations (..., width) for their states, as the run was given them.

    One label gives text (...), or whole numbers if all its values are such.
    Several variables, or numbers, give (..., variables): floats if all are numbers, and
    else objects.
    """

    variables: tuple[str, ...]
    """The names of the state's variables, in the order in which they are returned."""
    model: str | None
    """The model on whose representations the probe was fitted, if it is known."""
    site: str | None
    """The site at which the probe was fitted."""
    _arrays: dict[str, Array]
    """`centre`, `weights` and `bias`, which give a score for each number and each label; in a subspace, `reader`."""
    _state: list[Json]
    """For each variable, its `labels`, or None and the `mean` and `scale` by which a number was standardised.

    The first variable of an angle or a quaternion that is read from further scores has `turned`: its `kind`, an angle's
    `period` and `low` end, and the place of the `first` such score."""

    def __repr__(self) -> str:
        """Name the probe's variables and site."""
        return plain(f"Probe({', '.join(self.variables)}, site={self.site!r})")

    def __call__(self, h: Any) -> Array:
        """Read the state from each representation in `h`."""
        _refuse_foreign(self, h, "The array")
        values, arrays = _NumPy().convert(h), self._arrays
        _require_width(self, values, len(arrays.get("reader", arrays["centre"])))
        rows = values.reshape(-1, values.shape[-1])
        if not np.isfinite(rows).all():
            raise InputError(f"{self!r} got a value that is not finite. Leave such rows out.")
        readings = self._readings(rows @ arrays["reader"] if "reader" in arrays else rows)
        columns = [_as_given(variable, read) for variable, read in zip(self._state, readings.T, strict=True)]
        if all(variable["labels"] is None for variable in self._state):
            states = np.column_stack(columns)
        else:
            states = columns[0] if len(columns) == 1 else np.column_stack([each.astype(object) for each in columns])
        return states.reshape((*values.shape[:-1], *states.shape[1:]))

    @property
    def weights(self) -> Floats:
        """The matrix (width, scores) such that the scores are `h @ weights + bias`, for whole representations h."""
        weights = self._arrays["weights"] * self._units[0]
        return self._arrays["reader"] @ weights if "reader" in self._arrays else weights

    @property
    def bias(self) -> Floats:
        """The vector (scores,) such that the scores are `h @ weights + bias`."""
        scale, mean = self._units
        return (self._arrays["bias"] - self._arrays["centre"] @ self._arrays["weights"]) * scale + mean

    @property
    def scores(self) -> list[tuple[str, str | None]]:
        """The variable and the label of each column of `weights`. Of a variable's labels, the highest is read.

        A number has the label None, and its score is its reading, in your own units. An angle that is read on the
        circle has two further scores at the end, "cos" and "sin", and a rotation has those of its outer product.
        """
        named = zip(self.variables, self._state, strict=True)
        scores = [(name, label) for name, variable in named for label in variable["labels"] or [None]]
        return scores + self._further

    @property
    def _further(self) -> list[tuple[str, str | None]]:
        """The names of the scores that follow those of the state's variables."""
        count = self._arrays["weights"].shape[1] - sum(len(each["labels"] or [None]) for each in self._state)
        further: list[tuple[str, str | None]] = [("", "unused")] * count
        for name, variable in zip(self.variables, self._state, strict=True):
            if how := variable.get("turned"):
                size = {"quaternion": 4, "half_angle": 2}.get(how["kind"], 0)
                parts = [f"{i}×{j}" for i in range(size) for j in range(size)] or ["cos", "sin"]
                further[how["first"] : how["first"] + len(parts)] = [(name, part) for part in parts]
        return further

    @property
    def _units(self) -> Floats:
        """For each score, the scale and then the mean that undo a number's standardising: (2, scores)."""
        units = [
            (1.0, 0.0) if variable["labels"] else (variable["scale"], variable["mean"])
            for variable in self._state
            for _ in variable["labels"] or [None]
        ]
        return np.array(units + [(1.0, 0.0)] * len(self._further)).T

    def _readings(self, rows: Floats) -> Floats:
        """Return (rows, variables): each number as standardised, and the index of each best-scoring label."""
        centre, weights, bias = (self._arrays[name] for name in ("centre", "weights", "bias"))
        edges = np.cumsum([len(variable["labels"] or [None]) for variable in self._state])
        readings = np.empty((len(rows), len(self._state)))
        # Thousands of labels would make the scores far larger than the rows.
        for block in row_blocks(len(rows), 8 * max(weights.shape)):
            *scores, further = np.split((rows[block] - centre) @ weights + bias, edges, axis=1)
            for index, (variable, own) in enumerate(zip(self._state, scores, strict=True)):
                readings[block, index] = own[:, 0] if variable["labels"] is None else own.argmax(axis=1)
            for first, variable in enumerate(self._state):
                for index, values in enumerate(_turned(variable.get("turned"), further), start=first):
                    readings[block, index] = (values - self._state[index]["mean"]) / self._state[index]["scale"]
        return readings


def _turned(how: Json, scores: Floats) -> list[Floats]:
    """The angles that have these cosines and sines, or the components that have these outer products.

    `how` says which, and where among the `scores`. Without it, there are none.
    """
    if how is None:
        return []
    own = scores[:, how["first"] :]
    if size := {"quaternion": 4, "half_angle": 2}.get(how["kind"]):
        return list(np.linalg.eigh(own[:, : size**2].reshape(-1, size, size))[1][..., -1].T)
    angles = np.arctan2(own[:, 1], own[:, 0]) * how["period"] / (2 * np.pi)
    return [(angles - how["low"]) % how["period"] + how["low"]]


def _as_given(variable: Json, readings: Floats) -> Array:
    """Convert one variable's readings to the user's own units or labels. Labels that were whole numbers are again."""
    labels = variable["labels"]
    if labels is None:
        return readings * variable["scale"] + variable["mean"]
    return np.array(labels).astype(np.int64 if all(map(_WHOLE_NUMBER.fullmatch, labels)) else str)[readings.astype(int)]


class _NumPy:
    """The operations that a map needs, on NumPy arrays."""

    hstack, broadcast_to = staticmethod(np.hstack), staticmethod(np.broadcast_to)

    def convert(self, values: Any) -> Any:
        """Return an array or a tensor as a NumPy array of float64."""
        return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


class _Torch:
    """The operations that a map needs, on tensors."""

    def __init__(self, like: Any) -> None:
        """Compute on the device of the tensor `like`, in the widest float that the device has."""
        self._torch, self._device = sys.modules["torch"], like.device
        self._dtype = self._torch.float32 if like.device.type == "mps" else self._torch.float64
        self.hstack, self.broadcast_to = self._torch.hstack, self._torch.broadcast_to

    def convert(self, values: Any) -> Any:
        """Return an array or a tensor as a float tensor on the device, keeping its gradients."""
        tensor = values if hasattr(values, "detach") else self._torch.tensor(np.array(values), dtype=self._dtype)
        return tensor.to(self._device).to(self._dtype)


def _components(library: _NumPy | _Torch, inputs: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast a continuous action's components to `shape`, and return them as rows (n, components)."""
    given = library.convert(inputs)
    try:
        return library.broadcast_to(given, shape).reshape(-1, shape[-1])
    except (ValueError, RuntimeError):
        raise InputError(f"The action has shape {tuple(given.shape)}. Give its components as {shape}.") from None


def _continuous_features(library: _NumPy | _Torch, step: dict[str, Any], h: Any, components: Any) -> Any:
    """Return the features [z, v, v₁z, …, v_k z] of the standardised start z and the standardised action v."""
    v = (components - step["input_mean"]) / step["input_scale"]
    if not step["state_scale"][0]:  # A translation ignores the start.
        return v
    z = (h - step["state_mean"]) / step["state_scale"]
    return library.hstack([z, v, *(component[:, None] * z for component in v.T)])


def _refuse_foreign(own: Map | StateProbe, other: object, name: str) -> None:
    """Raise an `InputError` if `other` is known to come from another model or site than the map or probe `own`."""
    if not isinstance(other, Latents | Map):
        return
    for what, ours, theirs in (("model", own.model, other.model), ("site", own.site, other.site)):
        if ours is not None and theirs is not None and ours != theirs:
            raise InputError(
                f'{name} comes from the {what} "{plain(theirs)}", and {own!r} was fitted on "{plain(ours)}". '
                "Use that origin's own maps, or pass np.asarray(h) to apply this one all the same."
            )


def _require_width(own: Map | StateProbe, values: Any, width: int) -> None:
    """Raise an `InputError` unless the last axis of `values` has the width that the map or probe takes."""
    if values.shape[-1:] != (width,):
        raise InputError(f"{own!r} takes representations of width {width}, and got shape {tuple(values.shape)}.")
