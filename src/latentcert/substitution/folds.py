"""Cross-fitting. Every part then holds every entity, and a fold's number says which rows play which role."""

from collections.abc import Sequence

import numpy as np

from latentcert.method.contract import Parts
from latentcert.schema.base import Array
from latentcert.schema.bundle import Bundle


def some_entities(part: Bundle, chosen: Array) -> Bundle:
    arrays = {name: array[chosen] for name, array in part.arrays.items()}
    return Bundle(arrays, {"entities": part.tables["entities"].filter(chosen)}, part.facts)


def fold_parts(parts: Parts, folds: int | None) -> list[Parts]:
    """Each fold is `test` once, with the next as `dev` and the others as `train`. Without folds, there is one."""
    if folds is None:
        return [parts]
    fold = parts["train"].tables["entities"]["fold"].to_numpy()

    def role(name: str, number: int) -> Array:
        test, dev = fold == number, fold == (number + 1) % folds
        return {"train": ~test & ~dev, "dev": dev}.get(name, test)

    return [{name: some_entities(part, role(name, number)) for name, part in parts.items()} for number in range(folds)]


def prefix(number: int, folds: int | None) -> str:
    """Of the names of a fold's arrays."""
    return "" if folds is None else f"fold/{number}/"


def joined_fits(fits: Sequence[Bundle], folds: int | None) -> Bundle:
    arrays = {prefix(k, folds) + name: array for k, fit in enumerate(fits) for name, array in fit.arrays.items()}
    return Bundle(arrays, facts=fits[0].facts if folds is None else {"folds": [fit.facts for fit in fits]})


def fold_fits(fitted: Bundle) -> list[Bundle]:
    if "folds" not in fitted.facts:
        return [fitted]
    return [Bundle(fitted.under(f"fold/{number}"), facts=facts) for number, facts in enumerate(fitted.facts["folds"])]


def side_by_side(points: Sequence[Array]) -> Array:
    """Folds' rows end to end. A chart of lower rank gets zeros, which change no distance."""
    width = max(each.shape[1] for each in points)
    return np.vstack([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in points])
