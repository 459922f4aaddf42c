"""Plain (episode, step, width) trajectories, as a table of observations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.readers.arrays import read_arrays
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError


def is_episodes(value: object) -> bool:
    return getattr(value, "ndim", 0) >= 3


def table_actions(actions: Array) -> Array:
    """A table's labels are text. Those that are whole numbers go to a model as such, to index its embedding."""
    if actions.dtype.kind == "f":
        return actions
    numbers = pl.Series(actions.ravel(), dtype=pl.String).cast(pl.Int64, strict=False)
    return actions.astype(str) if numbers.null_count() else numbers.to_numpy(writable=True).reshape(actions.shape)


def described(name: str, values: Array) -> dict[str, pl.Series]:
    """One value a row as the column `name`; floats, or several numbers a row, as `name_0`, `name_1`, …"""
    if values.ndim == 1 and values.dtype.kind != "f":
        return {name: pl.Series([str(value) for value in values.tolist()], dtype=pl.String)}
    try:
        numbers = values.reshape(len(values), -1).astype(np.float64)
    except ValueError:
        if name == "state" and values.dtype.kind in "USTO":
            columns = values.reshape(len(values), -1).T
            return {f"state_{index}": described(name, column)[name] for index, column in enumerate(columns)}
        raise InputError(f"{name}s with several components must be numbers. Join labels into one text.") from None
    return {f"{name}_{index}": pl.Series(column) for index, column in enumerate(numbers.T)}


def as_numpy(value: Any, name: str) -> Array:
    try:
        if hasattr(value, "detach"):
            return (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
        return np.asarray(value)
    except ValueError:
        raise InputError(
            f"The episodes of {name} differ in length. Use a table with episode and step columns."
        ) from None


def _flat(value: Any, shape: tuple[int, int]) -> Any:
    """Tensors and arrays are reshaped as they are, so that they keep their dtype and their origin."""
    return value.reshape(shape[0] * shape[1], *value.shape[2:])


@dataclass(frozen=True)
class Episodes:
    shape: tuple[int, int]
    table: pl.DataFrame
    representations: Any
    labels: dict[str, Any]
    """Each discrete action's name → the value that the user gave."""
    action_shape: tuple[int, ...]

    @classmethod
    def of(cls, representations: Any, actions: Any, states: Any) -> Self:
        given = representations if isinstance(representations, Mapping) else {"": representations}
        sites = {site: h if hasattr(h, "ndim") else as_numpy(h, "representations") for site, h in given.items()}
        shapes = [tuple(h.shape) for h in sites.values()]
        if any(len(shape) < 3 for shape in shapes) or len({shape[:2] for shape in shapes}) != 1 or actions is None:
            raise InputError(
                f"Without a table of observations, give representations as (episode, step, width), with actions; "
                f"they have shape {', '.join(map(str, shapes))}."
            )
        episodes, steps = shape = shapes[0][0], shapes[0][1]
        actions = as_numpy(actions, "actions")
        if actions.shape[:2] != (episodes, steps - 1) or steps < 2:
            raise InputError(
                f"actions has shape {actions.shape}, and {steps} steps need {(episodes, steps - 1)}: "
                "one action between each two. "
                "Pass actions[:, :-1] if each is taken from its step, or actions[:, 1:] if it led to it."
            )
        episode, step = np.indices(shape).reshape(2, -1)
        led_by = pl.Series(episode * (steps - 1) + step - 1).set(pl.Series(step == 0), None)
        columns = {"episode": pl.Series(episode), "step": pl.Series(step)}
        columns |= {
            name: c.gather(led_by) for name, c in described("action", actions.reshape(-1, *actions.shape[2:])).items()
        }
        if states is not None:
            if (states := as_numpy(states, "states")).shape[:2] != shape:
                raise InputError(f"states has shape {states.shape}. Give one for each episode and step: {shape}.")
            columns |= described("state", states.reshape(-1, *states.shape[2:]))
        flat = {site: _flat(h, shape) for site, h in sites.items()}
        labels = {str(value).strip(): value for value in set(actions.ravel().tolist())} if "action" in columns else {}
        return cls(shape, pl.DataFrame(columns), flat.get("", flat), labels, actions.shape[2:])

    def rows(self, predictions: Any, skipped: int) -> Array | None:
        """Predictions in the table's row order. They may leave out the first `skipped` steps, which have none."""
        if predictions is None:
            return None
        (stored,) = read_arrays(predictions, "predictions").values()
        episodes, steps = self.shape
        if stored.values.ndim < 3 or stored.values.shape[:2] not in (self.shape, (episodes, steps - skipped)):
            raise InputError(
                f"The predictions have shape {stored.values.shape}. Give ({episodes}, {steps - skipped}, width)."
            )
        padding = [(0, 0)] * stored.values.ndim
        padding[1] = (steps - stored.values.shape[1], 0)
        return _flat(np.pad(stored.values, padding), self.shape)

    def in_own_terms(self, predictor: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """The predictor, handed each discrete action as the user wrote it, such as 2 and not "2"."""
        return lambda h, action: predictor(h, self.labels[action] if isinstance(action, str) else action)

    def own_actions(self, actions: Array) -> Array:
        """(n, steps) names or (n, steps, components), as the user's own values in the user's own shape."""
        if not self.labels:
            return actions.reshape(*actions.shape[:2], *self.action_shape)
        names, index = np.unique(actions, return_inverse=True)
        return np.array([self.labels[name] for name in names])[index.reshape(actions.shape)]
