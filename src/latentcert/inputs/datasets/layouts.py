"""Finding the recordings in stores of arrays: end to end, in a group each, or side by side as a vector environment's.

The keys that the user names decide it, so that whatever else a file holds is never taken for an episode.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs.datasets.dataset import (
    ENDS,
    FIRST,
    IDS,
    LAST,
    LENGTHS,
    Column,
    Dataset,
    decoded,
    keys_called,
    next_key,
    no_such_key,
)
from latentcert.inputs.datasets.stores import Index, Store
from latentcert.inputs.tables.table import natural

_EPISODE_WORD = re.compile(r"(^|[/_-])(\d+$|demo|ep|traj|rollout|run|trial|seq|data/)", re.IGNORECASE)
_NUMBERED_KEY = re.compile(r"([a-z]+)_(\d+)(_\d+)?")
_FEW_GROUPS, _SHORTEST_AXIS, _CORNER, _CORNER_VALUES = 4, 8, 12, 2**22


@dataclass(frozen=True)
class _Recording:
    """Where one recording lies in a store."""

    store: Store
    name: str
    keys: Mapping[str, str]
    """The store's key for each of the recording's."""
    is_episode: bool = False
    lane: tuple[int, int, int] | None = None
    """For one of several that lie side by side: the axis that counts them, its place on that, and their number."""

    def rows(self, key: str) -> int:
        """How many rows a key has. A single value for the whole recording is one row."""
        shape = self.store.shapes[self.keys[key]]
        if self.lane is not None and (axis := self._lane_axis(shape)) is not None:
            shape = shape[:axis] + shape[axis + 1 :]
        return shape[0] if shape else 1

    def read(self, key: str, rows: slice) -> Array:
        """Read some rows of a key."""
        shape = self.store.shapes[self.keys[key]]
        index: Index = (rows,)[: len(shape)]
        if self.lane is not None and (axis := self._lane_axis(shape)) is not None:
            index = ((rows, self.lane[1]) if axis else (self.lane[1], rows))[: len(shape)]
        values = np.atleast_1d(self.store.read(self.keys[key], index))
        return decoded(values, f"{self.store.name}:{self.keys[key]}, from row {rows.start},")

    def _lane_axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis of an array that counts the recordings, or None if they all share the array."""
        axis, _, count = self.lane or (0, 0, -1)
        return 0 if shape == (count,) else axis if len(shape) > 1 and shape[axis] == count else None


class Stored(Dataset):
    """A data set in one store of arrays or in many, such as a file for each episode."""

    def __init__(self, stores: Sequence[Store], name: str, observation: str, action: str) -> None:
        """Find the recordings that have the keys `observation` and `action`."""
        self._recordings = [each for store in stores for each in _recordings(store, observation, action)]
        self.name, self.by_episode = name, all(each.is_episode for each in self._recordings)
        first, count = self._recordings[0], len(self._recordings)
        self.keys = [key for key in first.keys if all(key in each.keys for each in self._recordings)]
        names = [each.name for each in self._recordings]
        if len(stores) > 1:
            stems = (re.sub(r"\.\w+$", "", each.store.name.partition("/")[2]) for each in self._recordings)
            names = [f"{stem}/{own}".strip("/") for stem, own in zip(stems, names, strict=True)]
        # By their numbers, the episodes fall into the same splits as they would from arrays.
        numbers = [re.fullmatch(r".*?(\d+)\D*", each) for each in names]
        are_numbered = all(numbers) and (len(stores) == 1 or len({re.sub(r"\d+$", "", each) for each in names}) == 1)
        short = [str(int(match[1])) for match in numbers if match] if are_numbered else names
        self.recordings = (short if len(set(short)) == count else names) if any(names) else ["0"]
        how = "a group for each episode" if self.by_episode else "end to end"
        if first.lane:
            how = f"as ({'step, environment' if first.lane[0] else 'episode or environment, step'}, ...)"
        self.layout = f"{first.store.kind}, {how}" if len(stores) == 1 else f"{len(stores):,} × {first.store.kind}"

    def place(self, recording: int) -> str:
        """Where a recording is, for messages: its file, and its group or its place among those side by side."""
        own = self._recordings[recording]
        return own.store.name + (f", environment {own.name}" if own.lane else f":{own.name}" * own.is_episode)

    def column(self, key: str, streamed: bool = False) -> Column:
        """Open one key for reading in every recording, once it is known to be whole and within the limits."""
        held: dict[Store, dict[str, None]] = defaultdict(dict)
        for index, each in enumerate(self._recordings):
            if key not in each.keys:
                raise no_such_key(self.place(index), key, each.keys)
            held[each.store][each.keys[key]] = None
        for store, keys in held.items():
            store.check(list(keys), f"{store.name}:{key}", streamed)
        counts = np.array([each.rows(key) for each in self._recordings])
        return Column(counts, lambda recording, rows: self._recordings[recording].read(key, rows))


def _recordings(store: Store, observation: str, action: str) -> list[_Recording]:
    """A store's recordings: itself if it has the keys at its top, and else the groups that have them."""
    keys = {key: key for key in store.shapes}
    if observation not in keys and any(f"data/{key}" in keys for key in (observation, action)):
        keys = {key.removeprefix("data/"): key for key in keys}
    if observation in keys:
        whole = _Recording(store, "", keys)
        axis = _lane_axis(whole, observation, action) if action in keys else None
        count = 0 if axis is None else store.shapes[keys[observation]][axis]
        return [replace(whole, name=str(lane), lane=(axis or 0, lane, count)) for lane in range(count)] or [whole]
    groups = _numbered_keys(store, (observation, action)) or _groups(store, (observation, action))
    if not groups:
        raise no_such_key(store.name, observation, keys)
    return [_Recording(store, name, groups[name], True) for name in sorted(groups, key=natural)]


def _numbered_keys(store: Store, wanted: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each episode's keys, if they carry its number as d3rlpy's do: "actions_7", or "observations_7_0" of a tuple."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED_KEY.fullmatch, store.shapes)):
        groups[match[2]][match[1] + (match[3] or "")] = match[0]
    return groups if wanted[1] in groups.get("0", ()) else {}


def _groups(store: Store, wanted: Sequence[str]) -> dict[str, dict[str, str]]:
    """The keys of each group that is an episode: those nearest the top that hold a wanted key, and their like."""
    holders = {key.removesuffix(f"/{w}") for key in store.shapes for w in wanted if key.endswith(f"/{w}")}
    # With both keys wrong, the numbered groups still give the keys that would be right.
    holders = holders or {match[1] for key in store.shapes if (match := re.match(r"(.*?\d+)/", key))}
    depth = min((name.count("/") for name in holders), default=0) + 1
    kinds = {re.sub(r"\d+", "0", name) for name in holders}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in store.shapes:
        *above, own = key.split("/", depth)
        if len(above) == depth and re.sub(r"\d+", "0", name := "/".join(above)) in kinds:
            groups[name][own] = key
    if 0 < len(groups) <= _FEW_GROUPS and not all(map(_EPISODE_WORD.search, groups)):
        if inside := [own[wanted[0]] for own in groups.values() if wanted[0] in own]:
            raise InputError(
                f'{store.name} has "{wanted[0]}" in the groups {listed(list(groups))}, whose names do not say that '
                f"they are episodes. If they are parts of one, name one or several of {listed(inside)}. If they are "
                'episodes, call them "episode_0", "episode_1" and so on.'
            )
        return {}
    return groups


def _lane_axis(whole: _Recording, observation: str, action: str) -> int | None:
    """If the arrays hold several recordings side by side, the one of their first two axes that counts those."""
    store, shapes = whole.store, {key: whole.store.shapes[own] for key, own in whole.keys.items()}
    seen, taken = shapes[observation], shapes[action]
    if (store.batch_axes or 0) > 2:
        raise InputError(f"{store.name} has {store.batch_axes} batch axes. Reshape it to (environment, step).")
    if min(len(seen), len(taken)) < 2 or store.batch_axes == 1 or 0 in seen:
        return None
    fewer = [seen[axis] - taken[axis] for axis in (0, 1)]
    if sorted(fewer) not in ([0, 0], [0, 1]):
        return None

    def read(key: str, *index: slice) -> Array:
        """A part of one array."""
        store.check([whole.keys[key]], f"{store.name}:{key}", streamed=bool(index))
        return store.read(whole.keys[key], index)

    marks = keys_called(shapes, (*LAST, *FIRST, *IDS))
    flags = [
        k for k in marks if shapes[k][:2] in (seen[:2], taken[:2]) and math.prod(shapes[k]) == math.prod(shapes[k][:2])
    ]
    flags = [key for key in flags if shapes[key][1] > 1]
    lengths = keys_called(shapes, (*LENGTHS, *ENDS))
    if any(shapes[key] == seen[:1] and read(key).max() > 1 for key in lengths):
        return 0
    if not flags and store.batch_axes != 2:
        is_label = len(taken) == 2 and read(action, slice(0, 1)).dtype.kind in "iu"
        is_long = min(seen[fewer[1] : 2]) >= _SHORTEST_AXIS
        if (
            lengths
            or (marks and not any(fewer[1:]))
            or len(seen) < 3
            or not is_long
            or not (len(taken) > 2 or is_label)
        ):
            return None
    if any(fewer):
        return fewer.index(0)
    if 1 in seen[:2]:
        return seen.index(1)
    side = int(np.clip(math.isqrt(_CORNER_VALUES // max(math.prod(seen[2:]), 1)), 3, _CORNER))
    corner = [slice(max(size - side, 0) // 2, max(size - side, 0) // 2 + side) for size in seen[:2]]
    frames = read(observation, *corner).astype(np.float64)
    following = next_key(observation, shapes)
    later = frames if following is None else read(following, *corner).astype(np.float64)
    # Along time, a frame is like the one before it, and the same as that one's next.
    apart = [np.nanmean(np.abs(a - b)) for a, b in ((later[:-1], frames[1:]), (later[:, :-1], frames[:, 1:]))]
    for key in keys_called(flags, (*LAST, *FIRST)) if following is None else ():
        # Environments may all reach their time limit at once, but none ends at every step.
        flagged = read(key).reshape(shapes[key][:2]) != 0
        if len(across := [axis for axis in (0, 1) if flagged.all(axis).any()]) == 1:
            return across[0]
    if min(apart) < 0.7 * max(apart):
        return int(np.argmax(apart))
    raise InputError(
        f"{store.name}:{observation} has shape {seen}, and nothing shows which of its first two axes is time. Save "
        'the arrays as (environment, step, ...), with each one\'s number of steps as "lengths".'
    )
