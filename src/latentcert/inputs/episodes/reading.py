"""Reading trajectories, given as a table or as arrays, into one `Episodes`, with any stride or blocks applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Array, Rows
from latentcert.errors import InputError
from latentcert.inputs.arrays import StoredArray, read_arrays
from latentcert.inputs.episodes.arguments import read_actions
from latentcert.inputs.episodes.ends import ACTIONS, OF_STEPS, Jumps, kept_rows, refuse_wrong_timing, with_true_ends
from latentcert.inputs.episodes.framing import Framing, Ragged, is_listed, only_array, refuse_time_major
from latentcert.inputs.episodes.values import OwnActions, as_numpy, joined_label
from latentcert.inputs.episodes.variables import Variables, with_counts_as_numbers
from latentcert.inputs.forest import MOST_ACTIONS, REWARD, TERMINATED, bare_forest, leaves, roots_and_depths
from latentcert.inputs.in_memory import UNNAMED, as_mapping
from latentcert.inputs.observations import LOGGED_JUMPS, LOGGED_TIMING, Observations, Timing, renumbered
from latentcert.inputs.renaming import require_named_columns
from latentcert.inputs.source import TableSettings
from latentcert.method import SPLITS

Locate = Callable[[str], tuple[Any, str]]
"""Turns a path setting into the file or object in memory that it stands for, and its name for messages."""

_WITHOUT_A_TABLE = ("actions", "states", "rewards", "terminated", "lengths", "episode")


class EpisodeSettings(TableSettings):
    """The settings of a source that reads trajectories from a table or from arrays."""

    paths: ClassVar[tuple[str, ...]] = ("observations", "representations", *_WITHOUT_A_TABLE)
    # They only say how to read the data, and the digest covers what was read.
    incidental = (*TableSettings.incidental, "action_timing", "stride", "blocks", "state_names", "jumps")

    observations: str | None = None
    """A table with one row for each observation. Or give `actions`, and trajectories as arrays."""
    representations: str
    """The representations, in the table's row order or as (episode, step, ...). Each array in the file is a site."""
    actions: str | None = None
    """Without a table: an array, with one action between each two frames or one for each."""
    states: str | None = None
    """Without a table: an array, with one state for each frame."""
    state_names: list[str] = []
    """What to call the state's variables, in the order of their columns."""
    rewards: str | None = None
    """Without a table: an array, with a reward for each action."""
    terminated: str | None = None
    """Without a table: whether the world itself ended each episode, or an array with such a flag for each action."""
    lengths: str | None = None
    """For padded arrays: an array of each episode's real frames."""
    episode: str | None = None
    """For flat arrays: an array of each row's episode id."""
    action_timing: Timing | None = None
    """With one action or prediction for each frame: it is taken `from` that frame, or led `to` it."""
    stride: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Keep every so-many-th frame, and join the actions between."""
    blocks: Annotated[int, Field(ge=3, le=1_000_000)] | None = None
    """Cut a few long recordings into so many episodes, in time order."""
    jumps: Jumps | None = None
    """`keep` ends no episode at padding, at a gap in a clock, or at a reset that only the data shows. By default
    `cut`, or as `read_episodes` was told."""

    @property
    def has_predictions(self) -> bool:
        """Whether there are stored predictions, which `action_timing` times too."""
        return False


@dataclass(frozen=True)
class Placed:
    """An array of representations or predictions, and which of its rows belongs to each observation."""

    stored: StoredArray
    rows: Array
    """For each row of the table as it was given, its row of the array, or −1."""
    each_frame: bool = True
    """Whether the array has a row for every frame, and not only for those that it predicts."""


@dataclass(frozen=True)
class Episodes:
    """A user's trajectories as they were read: the observations, and the representations at each site."""

    observations: Observations
    sites: dict[str, Placed]
    predictions: Callable[[Any, str, int], Placed]
    """Reads an array of predictions, given its origin, its name and how many steps it looks ahead."""
    actions: OwnActions
    """The form in which the user gave the actions."""
    notes: list[str] = field(default_factory=list)


def read_trajectories(settings: EpisodeSettings, locate: Locate, seed: int, as_marked: bool = False) -> Episodes:
    """Read the trajectories that the settings name, settle where they end, and apply their stride and blocks.

    `as_marked` takes their ends and their labels at their word, as earlier releases did.
    """
    episodes = (_from_arrays if settings.observations is None else _from_table)(settings, locate, seed)
    observations, actions, notes = episodes.observations, episodes.actions, []
    if as_marked:
        observations = _as_marked(observations)
    else:
        observations, site = with_counts_as_numbers(observations), next(iter(episodes.sites.values()))
        if (
            (settings.jumps or observations.logged.get(LOGGED_JUMPS)) != "keep"
            and (values := site.stored.values).dtype.kind == "f"
            and values.ndim > 1
            and values.size
        ):
            latents = Rows(values.reshape(len(values), -1), site.rows)
            observations = with_counts_as_numbers(with_true_ends(observations, latents, seed, settings.shares))
        refuse_wrong_timing(observations)
    if settings.state_names and not as_marked:
        observations = _with_names(observations, settings.state_names)
    if observations.combinations:
        actions = OwnActions(combinations=observations.combinations)
        if settings.stride > 1:
            raise InputError("Actions with arguments cannot be given a stride, which would join them. Leave it out.")
    if settings.stride > 1:
        observations, actions = _strided(observations, settings.stride), replace(actions, shape=(-1,))
        notes.append(
            f"With a stride of {settings.stride}, a step spans that many of yours, and their actions are joined."
        )
    if settings.blocks is not None:
        observations = _in_blocks(observations, settings.blocks, settings.shares)
        notes.append(
            "The episodes are blocks in time order, with a gap between the splits. Neighbouring blocks count as "
            "independent, which holds only if each is longer than the system's memory."
        )
    actions = actions.taking([observations.rows])
    return replace(episodes, observations=observations, actions=actions, notes=notes)


def _as_marked(observations: Observations) -> Observations:
    """The observations with a lone column of fractions as labels, and without the names that a data set gave."""
    rows = observations.rows.drop(f"{kind}_0" for kind in observations.as_labels).with_columns(**observations.as_labels)
    if LOGGED_TIMING in observations.used and "state" not in rows.columns:
        numbered = {f"state_{index}": rows[column] for index, column in enumerate(observations.variables)}
        rows = rows.drop(observations.variables).with_columns(**renumbered("state_", numbered))
    return replace(observations, rows=rows, used=[c for c in observations.used if not c.startswith("state_")], names={})


def _with_names(observations: Observations, names: list[str]) -> Observations:
    """The observations with these names for their state's variables, in the user's order of the columns."""
    columns = observations.variables
    if len(set(names)) != len(names) or len(names) != len(columns):
        raise InputError(f"The state has {len(columns)} variables. Give state_names a different name for each.")
    return replace(observations, names=dict(zip(columns, names, strict=True)))


def _from_table(settings: EpisodeSettings, locate: Locate, seed: int) -> Episodes:
    """Read trajectories given as a table of observations, with a row of each array for each row of the table."""
    if given := [name for name in _WITHOUT_A_TABLE if getattr(settings, name) is not None]:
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
    if settings.action_timing not in (None, table.timing) and not settings.has_predictions:
        raise InputError(
            f'action_timing is "{settings.action_timing}", but read_episodes has already read these actions as '
            f'"{table.timing}". Give it to read_episodes, and leave it out here.'
            if LOGGED_TIMING in table.used
            else f'action_timing is "from", but no episode\'s first row in {table.name} has an action. So each row '
            "holds the action that led to it. Leave action_timing out."
        )

    def placed(stored: StoredArray, ahead: int) -> Placed:
        """Align an array that looks `ahead` steps ahead to the table's rows."""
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
    return Episodes(
        table, sites, lambda origin, name, ahead: placed(only_array(origin, name), ahead), OwnActions.of_table(table)
    )


def _from_arrays(settings: EpisodeSettings, locate: Locate, seed: int) -> Episodes:
    """Read trajectories given as arrays of representations, actions and perhaps states, with no table."""
    if settings.actions is None:
        raise InputError("Give the trajectories' actions, or else a table of observations beside the representations.")
    require_named_columns(settings.renamed, [])
    given, framing = _read_sites(settings, locate)

    def placed(ragged: Ragged, ahead: int = 0) -> Placed:
        """Align an input that looks `ahead` steps ahead to the frames."""
        stored = StoredArray(ragged.values, ragged.precision, ragged.name, ragged.given_as)
        return Placed(stored, *framing.rows(ragged, ahead, settings.action_timing))

    sites = {site: placed(ragged) for site, ragged in given.items()}
    actions, combinations = read_actions(*locate(settings.actions), framing, settings.action_timing)
    table, taken = framing.table(actions, None, settings.action_timing)
    states = Variables({}, {}) if settings.states is None else Variables.of(*locate(settings.states), framing)
    rewards = None if settings.rewards is None else Ragged.of_values(*locate(settings.rewards), framing.flat)
    ended = None if settings.terminated is None else _read_endings(*locate(settings.terminated), framing.flat)
    table = table.with_columns(**states.columns, **framing.outcomes(rewards, ended, settings.action_timing))
    read = Observations.read(table, "the episodes", seed, shares=settings.shares, combinations=combinations)
    each_frame = framing.rows(actions, 1, settings.action_timing)[1]
    others_are_timed = any(len(each.values) > len(actions.values) for each in (rewards, ended) if each is not None)
    if settings.action_timing == "to" and not (each_frame or others_are_timed or settings.has_predictions):
        raise InputError(
            f'{actions.name} has {actions.shape}, with one action between each two frames, so action_timing="to" '
            "cannot hold. Leave it out. If the actions are a step late, drop the first of them and the last frame."
        )
    timing = settings.action_timing if each_frame else None
    read = replace(read, used=[], names=states.names, rows=read.rows.with_columns(**states.labels), timing=timing)
    first = next(iter(given.values()))
    # Only with an action for each frame do the shapes fit either way.
    if each_frame and first.is_stacked and settings.lengths is None and len(framing.room) > 1:
        refuse_time_major(first.values, int(framing.room[0]), first.name)
    return Episodes(
        read,
        sites,
        lambda origin, name, ahead: placed(Ragged.of_numbers(origin, name, framing.flat), ahead),
        OwnActions.of_values(taken),
    )


def _read_sites(settings: EpisodeSettings, locate: Locate) -> tuple[dict[str, Ragged], Framing]:
    """Read the representations at each site, and work out from their shape where the episodes begin and end."""
    origin, name = locate(settings.representations)
    if settings.episode is not None and settings.lengths is not None:
        raise InputError("Give either lengths, for padded episodes, or episode, for flat arrays, and not both.")
    given: dict[str, Any] = {}
    for site, value in [(None, origin)] if (arrays := as_mapping(origin)) is None else arrays.items():
        called = name if site is None else f"{name}:{site}"
        # A list of single frames is one flat array.
        if settings.episode is None and is_listed(value) and any(map(_has_frames, value)):
            given[UNNAMED if site is None else str(site)] = Ragged.of_numbers(value, called, False)
        else:
            given |= read_arrays(value if site is None else {site: value}, name)
    if not given:
        raise InputError(f"{name} holds no arrays. Give at least one.")
    first = next(iter(given.values()))
    lengths = None if settings.lengths is None else _read_lengths(*locate(settings.lengths))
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
        site: Ragged.of_stored(each, framing.flat) if isinstance(each, StoredArray) else each
        for site, each in given.items()
    }
    return sites, framing if lengths is None else framing.cut_to(lengths, "lengths")


def _has_frames(value: Any) -> bool:
    """Whether an item of a list is a whole episode, with an axis of frames, and not a single frame."""
    return is_listed(value) or len(getattr(value, "shape", ())) > 1


def _read_endings(origin: Any, name: str, flat: bool) -> Ragged:
    """Read the flags of endings, of which there is one for each episode or one for each step."""
    if is_listed(origin):
        return Ragged.of_values(origin, name, flat)
    flags = as_numpy(origin, name)
    return Ragged.of(flags, name, flat or flags.ndim == 1)


def _read_lengths(origin: Any, name: str) -> Array:
    """Read the episodes' lengths. Refuses anything but a flat array of whole numbers of at least zero."""
    lengths = np.asarray(as_numpy(origin, name))
    if (
        lengths.ndim != 1
        or lengths.dtype.kind not in "iuf"
        or not ((lengths >= 0) & (lengths == np.floor(lengths))).all()
    ):
        raise InputError(f"{name} must be one whole number for each episode, its frames. For a mask, give its sums.")
    return lengths.astype(np.int64)


def _strided(observations: Observations, stride: int) -> Observations:
    """Keep every `stride`-th frame from each root, and join the actions between two frames, the earliest first."""
    rows = observations.rows
    depths = roots_and_depths(rows["parent"].to_numpy())[1]
    if depths.max() < stride:
        raise InputError(f"stride is {stride}, and the longest episode has {depths.max()} steps. Lower it.")
    kept = np.flatnonzero(depths % stride == 0)
    walks = bare_forest(rows).lineage(kept, stride)
    ends, parent = walks[:, -1], np.full(rows.height, -1)
    parent[ends] = walks[:, 0]
    between = [column.gather(step) for step in walks[:, 1:].T for column in rows.select(ACTIONS)]
    if "action" not in rows.columns:
        joined = renumbered("action_", {f"action_{index}": column for index, column in enumerate(between)})
    elif all(column.equals(between[0]) for column in between):
        joined = {"action": between[0]}
    else:
        joined = {"action": pl.Series([joined_label(word) for word in zip(*between, strict=True)])}
        if (count := joined["action"].n_unique()) > MOST_ACTIONS:
            raise InputError(
                f"With stride {stride}, the actions between two frames form {count:,} different words; the limit is "
                f"{MOST_ACTIONS}. Lower the stride, or give the actions as one-hot numbers."
            )
    if REWARD in rows.columns:
        joined[REWARD] = pl.Series(rows[REWARD].to_numpy()[walks[:, 1:]].sum(axis=1))
    if TERMINATED in rows.columns:
        rows = rows.with_columns(pl.Series(TERMINATED, _strided_endings(rows, depths % stride, parent)))
    led_by = pl.Series(np.searchsorted(ends, np.arange(rows.height))).set(pl.Series(parent < 0), None)
    rows = rows.drop(ACTIONS).with_columns(parent=parent, **{n: column.gather(led_by) for n, column in joined.items()})
    if not observations.branches:
        rows = rows.with_columns(id=observations.trees + "/" + pl.Series(depths // stride).cast(pl.String))
    return kept_rows(observations, rows, kept)


def _strided_endings(rows: pl.DataFrame, past_kept: Array, kept_parent: Array) -> Array:
    """The column `terminated` after a stride. An ending that lies after an episode's last kept frame goes to that.

    `past_kept` counts each row's steps from the kept frame before it, and `kept_parent` links the kept frames.
    """
    flags, parent = rows[TERMINATED].to_numpy(writable=True), rows["parent"].to_numpy()
    ends = np.flatnonzero(flags)
    while (between := past_kept[ends] > 0).any():
        ends = np.where(between, parent[ends], ends)
    flags[ends[leaves(kept_parent)[ends]]] = True
    return flags


def _in_blocks(observations: Observations, count: int, shares: Sequence[int]) -> Observations:
    """Cut long recordings into `count` episodes in time order: the first for `train`, and the last for `test`.

    Where one split gives way to the next within a recording, a block's worth of frames is left out.
    """
    rows, name = observations.rows, observations.name
    if observations.branches:
        raise InputError(f"{name} has rows with several children, and blocks cuts only recordings. Leave it out.")
    for column in ("split", "group", "unit"):
        if column in observations.used:
            raise InputError(f'blocks makes the splits and units itself, and {name} has "{column}". Drop either.')
    roots, depths = roots_and_depths(rows["parent"].to_numpy())
    order = np.lexsort((depths, roots))
    recordings = np.split(order, np.flatnonzero(np.diff(roots[order])) + 1)
    if count < len(recordings):
        raise InputError(f"blocks is {count}, and there are {len(recordings):,} episodes already. Leave it out.")
    edges = np.round(np.cumsum(shares)[:-1] / sum(shares) * count)
    split_of = np.searchsorted(np.minimum(edges, count - 1), np.arange(count), side="right")
    block, first = np.full(rows.height, -1), 0
    blocks_in = _apportioned(count, np.array([len(each) for each in recordings]))
    for recording, blocks in zip(recordings, blocks_in, strict=True):
        own = np.arange(first, first + blocks)
        first += blocks
        slots = np.insert(own, np.flatnonzero(np.diff(split_of[own])) + 1, -1)
        block[recording] = slots[np.arange(len(recording)) * len(slots) // len(recording)]
    if np.median(np.bincount(block[block >= 0], minlength=count)) < 2:
        raise InputError(
            f"blocks is {count:,}, which leaves no step within a block of {rows.height:,} frames. Lower it."
        )
    parent = rows["parent"].to_numpy()
    cut = (parent < 0) | (block != block[parent])
    names = "block " + pl.Series(block).cast(pl.String).str.zfill(len(str(count)))
    rows = rows.with_columns(
        *(column.set(pl.Series(cut), None) for column in rows.select(OF_STEPS)),
        parent=np.where(cut, -1, parent),
        group=names,
        unit=names,
        split=pl.Series(SPLITS).gather(split_of[block]),
    )
    return kept_rows(replace(observations, trees=names), rows, np.flatnonzero(block >= 0))


def _apportioned(count: int, sizes: Array) -> Array:
    """Share `count` blocks among recordings of these sizes: at least one each, and as even in length as can be."""
    shares = 1 + (count - len(sizes)) * sizes // sizes.sum()
    for _ in range(count - shares.sum()):
        shares[np.argmax(sizes / shares)] += 1
    return shares
