"""Every form of trajectories, read into one type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latentcert.readers.arrays import StoredArray, read_arrays
from latentcert.readers.in_memory import UNNAMED
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.episodes.cutting import in_blocks, strided
from latentcert.sources.episodes.doubts import layout_notes
from latentcert.sources.episodes.framing import Framing, Ragged, is_listed, only_array
from latentcert.sources.episodes.settings import EpisodeSettings
from latentcert.sources.episodes.values import OwnActions, as_numpy
from latentcert.sources.observations import Observations

Locate = Callable[[str], tuple[Any, str]]


@dataclass(frozen=True)
class Placed:
    """An array whose rows need not be in the table's order."""

    stored: StoredArray
    rows: Array
    """For each row of the table as it was given, its row of the array, or −1."""
    each_frame: bool = True


@dataclass(frozen=True)
class Episodes:
    observations: Observations
    sites: dict[str, Placed]
    predictions: Callable[[Any, str, int], Placed]
    """Reads an array, by its origin and name, that predicts so many steps ahead."""
    actions: OwnActions | None = None
    """None where they came as a table's text."""
    notes: list[str] = field(default_factory=list)


def read_trajectories(settings: EpisodeSettings, locate: Locate, seed: int) -> Episodes:
    episodes = (_from_arrays if settings.observations is None else _from_table)(settings, locate, seed)
    observations, actions, notes = episodes.observations, episodes.actions, []
    if settings.stride > 1:
        observations, actions = strided(observations, settings.stride), actions and replace(actions, shape=(-1,))
        notes.append(
            f"With a stride of {settings.stride}, a step spans that many of yours, and their actions are joined."
        )
    if settings.blocks is not None:
        observations = in_blocks(observations, settings.blocks, settings.shares)
        notes.append(
            "The episodes are blocks in time order, with a gap between the splits. Neighbouring blocks count as "
            "independent, which holds only if each is longer than the system's memory."
        )
    return replace(episodes, observations=observations, actions=actions, notes=[*notes, *episodes.notes])


def _from_table(settings: EpisodeSettings, locate: Locate, seed: int) -> Episodes:
    if given := [name for name in ("actions", "states", "lengths", "episode") if getattr(settings, name) is not None]:
        raise InputError(
            f"With a table of observations, {given[0]} belongs in its columns. Put it there, or leave the table out."
        )
    table = Observations.read(
        *locate(settings.observations or ""),
        seed,
        settings.renamed,
        settings.encoding,
        timing=settings.action_timing,
        shares=settings.shares,
    )
    parent = table.rows["parent"].to_numpy()

    def placed(stored: StoredArray, ahead: int) -> Placed:
        if stored.values.ndim >= 2 and len(stored.values) != len(parent):
            raise InputError(
                f"{stored.name} has {len(stored.values):,} rows, and {table.name} has {len(parent):,}. "
                "Give one row of the array for each row of the table, in the same order."
            )
        rows = start = np.arange(len(parent))
        for _ in range(ahead):
            start = np.where(start < 0, -1, parent[start])
        return Placed(stored, start if settings.action_timing == "from" else np.where(start < 0, -1, rows))

    sites = {site: placed(stored, 0) for site, stored in read_arrays(*locate(settings.representations)).items()}
    return Episodes(table, sites, lambda origin, name, ahead: placed(only_array(origin, name), ahead))


def _from_arrays(settings: EpisodeSettings, locate: Locate, seed: int) -> Episodes:
    if settings.actions is None:
        raise InputError("Give the trajectories' actions, or else a table of observations beside the representations.")
    given, framing = _sites(settings, locate)

    def placed(ragged: Ragged, ahead: int = 0) -> Placed:
        stored = StoredArray(ragged.values, ragged.precision, ragged.name)
        return Placed(stored, *framing.rows(ragged, ahead, settings.action_timing))

    sites = {site: placed(ragged) for site, ragged in given.items()}
    actions, states = (
        None if setting is None else Ragged.of_values(*locate(setting), framing.flat)
        for setting in (settings.actions, settings.states)
    )
    assert actions is not None
    table, taken = framing.table(actions, states, settings.action_timing)
    first = next(iter(sites.values()))
    return Episodes(
        replace(Observations.read(table, "the episodes", seed, shares=settings.shares), used=[]),
        sites,
        lambda origin, name, ahead: placed(Ragged.of_numbers(origin, name, framing.flat), ahead),
        OwnActions.of_values(taken),
        layout_notes(framing, first.stored.values, first.rows, padding_known=settings.lengths is not None),
    )


def _sites(settings: EpisodeSettings, locate: Locate) -> tuple[dict[str, Ragged], Framing]:
    origin, name = locate(settings.representations)
    if settings.episode is not None and settings.lengths is not None:
        raise InputError("Give either lengths, for padded episodes, or episode, for flat arrays, and not both.")
    given: dict[str, Any] = {}
    for site, value in origin.items() if isinstance(origin, Mapping) else [(None, origin)]:
        called = name if site is None else f"{name}:{site}"
        # A list of single frames is one flat array.
        if settings.episode is None and is_listed(value) and any(map(_has_frames, value)):
            given[UNNAMED if site is None else str(site)] = Ragged.of_numbers(value, called, False)
        else:
            given |= read_arrays(value if site is None else {site: value}, name)
    if not given:
        raise InputError(f"{name} holds no arrays. Give at least one.")
    first, lengths = (
        next(iter(given.values())),
        None if settings.lengths is None else _lengths(*locate(settings.lengths)),
    )
    if first.values.dtype.kind != "f":
        raise InputError(f"{first.name} holds text. Give numbers; for a file an episode, give a list of their arrays.")
    rows, whole = len(first.values), isinstance(first, StoredArray)
    if settings.episode is not None:
        framing = Framing.of_ids(*locate(settings.episode))
    elif whole and lengths is not None and rows == lengths.sum() != len(lengths):
        framing, lengths = Framing.of_lengths(lengths, flat=True), None
    elif whole and first.values.ndim < 3:
        if lengths is not None and len(lengths) > 1:
            raise InputError(
                f"lengths sum to {lengths.sum():,}, and {first.name} has {rows:,} rows. Give each episode's number of "
                "frames: not of its actions, and not where it ends."
            )
        framing = Framing.of_lengths(np.array([rows]), flat=True)
    else:
        framing = Framing.of_lengths(np.full(rows, first.values.shape[1]) if whole else first.counts)
    if not framing.frames.max(initial=0) > 1:
        raise InputError(
            f"{first.name}: each of the {len(framing.frames):,} episodes was read as a single frame. An episode's "
            "first axis is its steps, and episode= is only for flat arrays, with an id in each row."
        )
    sites = {
        site: Ragged.of(each.values, each.name, framing.flat, each.precision) if isinstance(each, StoredArray) else each
        for site, each in given.items()
    }
    return sites, framing if lengths is None else framing.cut_to(lengths, "lengths")


def _has_frames(value: Any) -> bool:
    return is_listed(value) or len(getattr(value, "shape", ())) > 1


def _lengths(origin: Any, name: str) -> Array:
    lengths = np.asarray(as_numpy(origin, name))
    if (
        lengths.ndim != 1
        or lengths.dtype.kind not in "iuf"
        or not ((lengths >= 0) & (lengths == np.floor(lengths))).all()
    ):
        raise InputError(f"{name} must be one whole number for each episode, its frames. For a mask, give its sums.")
    return lengths.astype(np.int64)
