"""The untrained network's representations of a study's rows: given by the user, or captured from random weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, prefixed
from latentcert.checks.resampling import evenly_spaced, ratio_interval
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.errors import InputError, listed
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.episodes.reading import Placed
from latentcert.inputs.forest import Forest, roots_and_depths, take
from latentcert.inputs.in_memory import as_mapping
from latentcert.method import Parts
from latentcert.trajectories.closure.language_model import Reinitialising, positions
from latentcert.trajectories.closure.settings import OpenedClosure
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.transitions import ActionCode, actions_at

UNTRAINED = "untrained"
"""What the names of a part's arrays from the untrained network begin with."""

_MOST_ROWS, _COMPONENTS, _ROWS_A_COLUMN = 1_500, 24, 10
_LEAST_EIGENVALUE, _PENALTY = 1e-10, 1e-2
_LEAST_UNITS = 8
_MUCH_BETTER, _LEAST_GAIN = 2.0, 0.05
_CLEARLY_READ = 0.25


def untrained_parts(opened: OpenedClosure) -> Parts | None:
    """The opened parts with the untrained network's sites in place of their own. None if there is no such network."""
    live_model, parts = opened.cell.live_model, opened.parts
    if isinstance(live_model, Reinitialising):
        twin, sites = live_model.untrained(opened.cell.seed, opened.scheduler.device), {}
        for name, part in parts.items():
            table = part.tables["observations"]
            order = table["text"].arg_sort().to_numpy()  # So prompts that share a prefix are neighbours.
            reading = twin.answer(table[order]["text"].to_list(), opened.scheduler, positions=positions(table[order]))
            sites[name] = {site: values[np.argsort(order)] for site, values in reading.activations.items()}
    else:
        sites = {name: part.under(UNTRAINED) for name, part in parts.items()}
    if not sites["train"]:
        return None
    # A stored bundle does not keep the order of its arrays.
    names = [site for site in parts["train"].facts["sites"] if site in sites["train"]]
    return {
        name: replace(part, arrays=prefixed("site", sites[name]), facts=part.facts | {"sites": names})
        for name, part in parts.items()
    }


def read_untrained(
    origin: Any, name: str, place: Callable[..., Placed], trained: Mapping[str, Placed], primary: str | None
) -> dict[str, Placed]:
    """Read the user's arrays from an untrained network, by site, and refuse any that are not shaped like `trained`.

    `place` aligns one array to the observations. Every site is needed, unless the protocol names the `primary` one.
    """
    given = (
        {k: v.values for k, v in read_arrays(origin, name).items()} if isinstance(origin, Path) else as_mapping(origin)
    )
    if given is None or (len(given) == 1 == len(trained)):
        if len(trained) > 1 and primary is None:
            raise InputError(f"{name} is one array, and there are {len(trained)} sites. Give a dictionary by site.")
        given = {primary or next(iter(trained)): origin if given is None else next(iter(given.values()))}
    given = {str(site): values for site, values in given.items()}
    if lacking := [site for site in ([primary] if primary else trained) if site not in given]:
        raise InputError(
            f"{name} lacks {listed(lacking)}. The untrained network must get the same choice of sites as the trained "
            "one: give them all, or name one in protocol.site."
        )
    if others := [site for site in given if site not in trained]:
        raise InputError(f"{name} has {listed(others)}, which the representations lack. Give the same sites.")
    sites = {
        site: place(given[site], f"{name}:{site}" if len(given) > 1 else name, 0) for site in trained if site in given
    }
    for site, placed in sites.items():
        shape, needed = placed.stored.values.shape[1:], trained[site].stored.values.shape[1:]
        if shape != needed or placed.stored.values.dtype.kind != "f":
            raise InputError(
                f"{placed.stored.name} has rows of shape {shape}, and the representations {needed}. Give the numbers "
                "of the same architecture, at the same site."
            )
    return sites


def require_same_rows(parts: Mapping[str, Forest], originals: Mapping[str, Array], name: str) -> None:
    """Refuse an untrained network's rows that are of other inputs, out of order or of step, blank, or rescaled.

    Such rows would hold no state, and any network would beat them. `originals` has each row's place as it was given.
    """
    samples = {split: _Sample.of(part, originals[split]) for split, part in parts.items() if len(part)}
    train, sites = samples.pop("train"), list(parts["train"].bundle.under(UNTRAINED))
    held = {split: sample for split, sample in samples.items() if len(np.unique(sample.units)) >= _LEAST_UNITS}
    linked = next((site for site in sites if _is_linked(train, list(held.values()), site, len(sites))), None)
    if linked is None:
        raise InputError(
            f"Nothing in {name} follows the actions or the representations of the same rows, so it looks shuffled, "
            "constant, or made from other inputs. Give the untrained network's rows for the same inputs, in the same "
            "order."
        )
    for split, part in parts.items():
        if len(part) and len(rows := _unfilled(part, linked)):
            raise InputError(
                f"{name} is all zeros for whole episodes, from row {originals[split][rows].min()} on (counting frames "
                "from 0), where the representations are not. Give the untrained network's rows for every episode."
            )
        if split in held and _is_recoded(train, held[split], linked):
            raise InputError(
                f"In {name}, the {split} rows are on another scale or in another basis than the train rows. Take all "
                "of them from one network, and treat them alike."
            )
    if shift := _shift(parts["train"], linked):
        raise InputError(
            f"The rows of {name} look one step {shift}. Give each row the frame that the representations have there."
        )


@dataclass(frozen=True)
class _Sample:
    """Some rows of one part, with each one's place in its tree."""

    forest: Forest
    rows: Array
    places: Array

    @classmethod
    def of(cls, forest: Forest, original: Array) -> Self:
        """An even sample of a part. A row's place counts the rows of its tree that the user gave before it."""
        trees = pl.DataFrame({"root": roots_and_depths(forest.parent)[0], "original": original})
        places = trees.select(pl.col("original").rank("ordinal").over("root")).to_series().to_numpy()
        rows = evenly_spaced(len(forest), _MOST_ROWS)
        return cls(forest, rows, places[rows])

    @property
    def units(self) -> Array:
        """The unit of each sampled row."""
        return self.forest.units[self.rows]

    def centred(self, values: Floats) -> Floats:
        """The values less their mean at each common place, since shuffled trees would still agree in that."""
        place = np.where(np.bincount(self.places)[self.places] >= _LEAST_UNITS, self.places, 0)
        place = np.unique(place, return_inverse=True)[1]
        return values - (unit_sums(values, place) / np.bincount(place)[:, None])[place]

    def networks(self, site: str) -> list[Floats]:
        """The sampled rows of the untrained network and of the trained one, each centred."""
        arrays = self.forest.bundle.arrays[f"{UNTRAINED}/{site}"], self.forest.at(site)
        return [self.centred(take(array, self.rows)) for array in arrays]


def _is_linked(train: _Sample, held: list[_Sample], site: str, tries: int) -> bool:
    """Whether a site's untrained rows correlate with the actions and the trained rows, in each of the `held` parts.

    The pair of directions that correlate most is found on `train`.
    """
    code = ActionCode.of(train.forest, np.flatnonzero(train.forest.parent >= 0))

    def sides(sample: _Sample) -> list[Floats]:
        """The sample's untrained rows, trained rows and actions, each centred."""
        return [*sample.networks(site), sample.centred(code(actions_at(sample.forest, sample.rows)))]

    known = sides(train)
    readers = [_white(values) for values in known]
    if not readers[0].size:
        return False
    y, *xs = (values @ reader for values, reader in zip(known, readers, strict=True))
    weights = _regression(np.hstack(xs), y)
    fitted = np.hstack(xs) @ weights
    direction = np.linalg.eigh(fitted.T @ fitted)[1][:, -1]
    for sample in held:
        y, *xs = (values @ reader for values, reader in zip(sides(sample), readers, strict=True))
        a, b = y @ direction, np.hstack(xs) @ weights @ direction
        if not (a.any() and b.any()):
            return False
        a, b = a / a.std(), b / b.std()
        if ratio_interval(unit_sums(2 * a * b, sample.units), unit_sums(a**2 + b**2, sample.units), tries)[1] <= 0:
            return False
    return True


def _unfilled(part: Forest, site: str) -> Array:
    """The rows of the trees in which the untrained network is zero throughout, and the trained one is not."""
    roots = roots_and_depths(part.parent)[0]

    def filled(array: Array) -> Array:
        """Whether each row's tree has a number that is not zero."""
        rows = Matrix.of(array)
        return np.isin(roots, roots[np.concatenate([rows.read(block).any(axis=1) for block in rows.slices()])])

    return np.flatnonzero(~filled(part.bundle.arrays[f"{UNTRAINED}/{site}"]) & filled(part.at(site)))


def _is_recoded(train: _Sample, held: _Sample, site: str) -> bool:
    """Whether the untrained rows foretell the trained ones within a held part, and not at all by a fit on `train`."""

    def missed(x: Floats, y: Floats, other_x: Floats, other_y: Floats) -> float:
        """The squared error, on the other rows, of a regression of y on x."""
        reader = _white(x)
        return float(np.square(other_y - other_x @ reader @ _regression(x @ reader, y)).sum())

    (known_x, known_y), (x, y) = train.networks(site), held.networks(site)
    even = np.unique(held.units, return_inverse=True)[1] % 2 == 0
    within = sum(missed(x[half], y[half], x[~half], y[~half]) for half in (even, ~even))
    return missed(known_x, known_y, x, y) > np.square(y).sum() > within / (1 - _CLEARLY_READ)


def _shift(train: Forest, site: str) -> str | None:
    """The word "late" or "early", if the trained step before or after explains the untrained steps much the best."""
    walks = train.ordinary_walks(3)
    walks = walks[evenly_spaced(len(walks), _MOST_ROWS)]
    if len(walks) < _ROWS_A_COLUMN**2:
        return None
    code = ActionCode.of(train, walks[:, 2])

    def news(array: Array, step: int) -> Floats:
        """The leading part of the rows after this step that the rows before it do not foretell."""
        before, after = (take(array, walks[:, at]) for at in (step, step + 1))
        reader = _white(before)
        before, after = ((values - values.mean(axis=0)) @ reader for values in (before, after))
        return after - before @ _regression(before, after)

    own = news(train.bundle.arrays[f"{UNTRAINED}/{site}"], 1)
    if not own.any():
        return None
    explained = []
    for step in range(3):
        causes = np.hstack([news(train.at(site), step), code(actions_at(train, walks[:, step + 1]))])
        causes = (causes - causes.mean(axis=0)) @ _white(causes, 2 * _COMPONENTS)
        explained.append(np.square(causes @ _regression(causes, own)).sum() / np.square(own).sum())
    late, aligned, early = explained
    if max(late, early) <= _MUCH_BETTER * aligned + _LEAST_GAIN:
        return None
    return "late" if late > early else "early"


def whitening(rows: Floats, most: int) -> Floats:
    """The matrix (width, k) that takes these rows to at most `most` leading components, each of variance 1.

    The columns are brought to one scale first, so that their units do not matter.
    """
    spread = rows.std(axis=0)
    scale = np.where(spread > _LEAST_EIGENVALUE * np.abs(rows).max(axis=0), spread, np.inf)
    spectrum = Spectrum.of(Matrix.of(rows / scale))
    count = min(most, int((spectrum.values > _LEAST_EIGENVALUE * spectrum.values[:1]).sum()))
    return spectrum.axes[:, :count] / np.sqrt(spectrum.values[:count] / len(rows)) / scale[:, None]


def _white(rows: Floats, most: int = _COMPONENTS) -> Floats:
    """The whitening of a few components: too few to fit these rows by chance."""
    return whitening(rows, min(most, max(len(rows) // _ROWS_A_COLUMN, 1)))


def _regression(x: Floats, y: Floats) -> Floats:
    """The weights of a lightly penalised regression of y on centred columns x of variance 1."""
    return np.asarray(np.linalg.solve(x.T @ x + _PENALTY * len(x) * np.eye(x.shape[1]), x.T @ y), np.float64)
