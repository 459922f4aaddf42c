"""A part's windows and starts, and the starts that repeat a training window."""

import hashlib
from collections.abc import Iterator

import numpy as np

from latentcert.audit.blocks import rows_of
from latentcert.audit.forest import Forest, Walks, spread_evenly
from latentcert.checks.arrays import Array, row_blocks

MOST_WINDOWS = 50_000
_MOST_OF_A_TREE = 64


def _ends(part: Forest, frames: int) -> Array:
    """The last rows of all windows of that many frames, in their order."""
    rows = np.flatnonzero(part.depth >= frames - 1)
    return rows[np.lexsort((rows, part.depth[rows], part.root[rows]))]


def _ending(part: Forest, frames: int, ends: Array) -> Walks:
    return part.walks(frames - 1, roots_only=False, ends=ends)


def windows(part: Forest, frames: int, most: int = MOST_WINDOWS) -> Walks:
    ends = _ends(part, frames)
    return _ending(part, frames, ends[spread_evenly(len(ends), most)])


def starts(part: Forest, frames: int, most: int) -> Walks:
    ends = _ends(part, frames)
    trees = np.split(ends, np.flatnonzero(np.diff(part.root[ends])) + 1)
    ends = np.concatenate([tree[spread_evenly(len(tree), _MOST_OF_A_TREE)] for tree in trees])
    return _ending(part, frames, ends[spread_evenly(len(ends), most)])


def action_codes(*parts: Forest) -> list[Array]:
    """For each part, a number for each row, which is the same just where the actions that led to them are."""
    found = [part.action.fill_null("").to_numpy() if part.inputs is None else part.inputs for part in parts]
    known: dict[object, int] = {}
    keys = ([(row + 0.0).tobytes() for row in each] if each.ndim > 1 else each for each in found)
    return [np.array([known.setdefault(key, len(known)) for key in each], np.int64) for each in keys]


def _digests(site: Array, rows: Array) -> Iterator[bytes]:
    # Adding zero turns -0.0 into 0.0, which it equals.
    return (hashlib.sha256(row).digest() for _, block in rows_of(site, rows).blocks() for row in block + 0.0)


def repeats(held: Forest, walks: Walks, train: Forest, site: str, history: int) -> Array:
    """For each of these starts, whether some training window has its context's frames and its actions."""
    contexts, known = np.unique(walks.rows[:, :history]), dict[bytes, int]()
    own = np.full(len(held.parent), -1)
    own[contexts] = [known.setdefault(digest, len(known)) for digest in _digests(held.site(site), contexts)]
    theirs = np.array([known.get(digest, -1) for digest in _digests(train.site(site), np.arange(len(train.parent)))])
    if theirs.max() < 0:
        return np.zeros(len(walks), bool)
    own_actions, their_actions = action_codes(held, train)

    def keys(frames: Array, actions: Array, rows: Array) -> list[bytes]:
        return [key.tobytes() for key in np.hstack([frames[rows[:, :history]], actions[rows[:, 1:]]])]

    wanted, ends = keys(own, own_actions, walks.rows), _ends(train, walks.length + 1)
    new = set(wanted)
    for block in row_blocks(len(ends), 8 * walks.length):
        new.difference_update(keys(theirs, their_actions, _ending(train, walks.length + 1, ends[block]).rows))
    return np.array([key not in new for key in wanted], bool)
