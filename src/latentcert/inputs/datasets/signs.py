"""Which of a data set's keys say where its episodes end: those that the user names, or else those called so."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs.clocks import CLOCKS, TIMES
from latentcert.inputs.datasets.dataset import (
    ENDS,
    FIRST,
    IDS,
    LAST,
    LENGTHS,
    TERMINATED,
    TRUNCATED,
    keys_called,
    no_such_key,
)
from latentcert.inputs.datasets.marks import Marks, whole

_NOT_LAST = ("not_done", "not_dones", "notdone")
_LOG_GROUPS = ("data", "meta", "info", "infos", "extras", "next", "collector", "obs", "observation", "observations")
_HINT = re.compile(
    r"(^|[/._])(ep|episode|traj|trajectory|demo|rollout|done|reset|terminal|first|last|mask|discount)s?($|_)", re.I
)


@dataclass
class Signs:
    """The keys that mark episodes, by their kind. Flags come with the rows at which they are up."""

    lengths: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    firsts: dict[str, Array] = field(default_factory=dict)
    lasts: dict[str, Array] = field(default_factory=dict)
    clocks: list[str] = field(default_factory=list)
    of_parts: list[str] = field(default_factory=list)
    """Those of the clocks that may belong to one part, such as a camera, and not to the log."""
    are_named: bool = False

    @classmethod
    def called(cls, marks: Marks, used: Sequence[str]) -> Self:
        """The keys whose names say what they are. `used` are the keys of the observations and the actions."""
        keys = marks.dataset.keys
        own = [key for key in keys if _is_the_logs(key, used)]
        clocks = sorted(keys_called(keys, CLOCKS), key=lambda key: (key not in own, _depth(key)))
        times = keys_called(clocks, TIMES)
        # Of the times, and of the counters, only the nearest to the top count.
        kinds = (times, [key for key in clocks if key not in times])
        clocks = [k for kind in kinds for k in kind if (k in own, _depth(k)) == (kind[0] in own, _depth(kind[0]))]
        return cls(
            lengths=keys_called(keys, LENGTHS),
            ends=keys_called(keys, ENDS),
            ids=keys_called(keys, IDS),
            firsts=marks.flags(keys_called(own, FIRST) or keys_called(keys, FIRST)),
            clocks=clocks,
            of_parts=[key for key in clocks if key not in own],
        )

    def read_lasts(self, marks: Marks, used: Sequence[str]) -> None:
        """Read the flags of last steps. A part's flag counts only for a kind of ending that the log's own leave out."""
        keys = keys_called(marks.dataset.keys, (*LAST, *_NOT_LAST))
        own = [key for key in keys if _is_the_logs(key, used)]
        # Any other flag, such as "done", covers both kinds.
        covers_all = len(keys_called(own, (*TERMINATED, *TRUNCATED))) < len(own)
        lacking = [kind for kind in (TERMINATED, TRUNCATED) if not covers_all and not keys_called(own, kind)]
        found = marks.flags([*own, *(key for kind in lacking for key in keys_called(keys, kind))] if own else keys)
        self.lasts = {key: ~flags if keys_called([key], _NOT_LAST) else flags for key, flags in found.items()}

    @classmethod
    def named(cls, marks: Marks, keys: Sequence[str]) -> Self:
        """The keys that the user named. Where a name does not say what its key holds, the values do."""
        signs = cls(are_named=True)
        for key in keys:
            if key not in marks.dataset.keys:
                raise no_such_key(marks.dataset.name, key, marks.dataset.keys)
            values = None if keys_called([key], (*LENGTHS, *ENDS)) else marks.per_row(key)
            if values is None:
                signs._add_sizes(marks, key)
            else:
                signs._add_rows(marks, key, values)
        if len(declaring := signs.lengths + signs.ends + signs.ids) > 1:
            raise InputError(f"ends names {listed(declaring)}, and each gives all the episodes. Name one of them.")
        return signs

    def _add_sizes(self, marks: Marks, key: str) -> None:
        """Take a key with a value for each episode for their lengths, or for the rows before which they end."""
        values, total = whole(marks.dataset.column(key)), marks.counts.sum()
        are_numbers = values.dtype.kind in "iuf" and values.size == len(values)
        if keys_called([key], LENGTHS) or (are_numbers and values.sum() == total and values.min() > 0):
            self.lengths.append(key)
        elif keys_called([key], ENDS) or (are_numbers and values.max() == total):
            self.ends.append(key)
        else:
            raise InputError(
                f'{marks.dataset.name}: ends names "{key}", which has shape {values.shape}, for {total:,} frames. Name '
                "a key with a flag, an id or a count for each row, or with lengths or ends that add up to the frames."
            )

    def _add_rows(self, marks: Marks, key: str, values: Array) -> None:
        """Take a key with a value for each row for a flag, an id or a clock."""
        changes = (values[1:] != values[:-1]) & (marks.row[1:] > 0)
        are_numbers = values.dtype.kind in "biuf"
        up = np.nan_to_num(values) != 0 if are_numbers else np.zeros(len(values), bool)
        # Two episodes' ids are 0 and 1 too.
        two_ids = len(marks.counts) == 1 == changes.sum() and not changes[0] and not changes[-1]
        is_flag = are_numbers and len(np.unique(values[up])) < 2 and not two_ids and not keys_called([key], IDS)
        if are_numbers and keys_called([key], (*FIRST, *LAST)):
            (self.firsts if keys_called([key], FIRST) else self.lasts)[key] = up
        elif is_flag:
            # An episode's second row is rarely its last, and so shows which value means nothing.
            up ^= 2 * up[marks.row == 1].sum() > (marks.row == 1).sum()
            (self.firsts if up[marks.row == 0].all() else self.lasts)[key] = up
        elif are_numbers and changes.sum() > len(changes) / 2 and not keys_called([key], IDS):
            self.clocks.append(key)
        elif np.array_equal(marks.dataset.column(key).counts, marks.counts):
            self.ids.append(key)
        else:
            raise InputError(f'{marks.dataset.name}: ends names "{key}", which is no flag. Give an id for each frame.')


def refuse_unknown_signs(marks: Marks, used: Sequence[str]) -> None:
    """Refuse one long recording that nothing has divided, if a key of another name looks as if it would."""
    if len(marks.counts) > 1 or marks.keys or marks.cut_by or marks.dataset.by_episode:
        return
    for key in marks.dataset.keys:
        if key in used or not _HINT.search(key) or not np.array_equal(marks.dataset.column(key).counts, marks.counts):
            continue
        values = marks.per_row(key) if marks.dataset.column(key).first_row().size == 1 else None
        if values is not None and 0 < (values[1:] != values[:-1]).sum() < len(values) / 2:
            raise InputError(
                f'{marks.dataset.name}: no key of a known name ends an episode, and "{key}" may. If it does, give '
                f'ends="{key}". If the log is one episode, give ends=[].'
            )


def _depth(key: str) -> int:
    """In how many groups a key lies."""
    return len(re.findall(r"[/.]", key))


def _is_the_logs(key: str, used: Sequence[str]) -> bool:
    """Whether a key speaks of the whole log, as "infos/done" does, and not of a part, as "gripper/done" does."""
    shared = {group for each in used for group in re.split(r"[/.]", each)[:-1]}
    groups = [group for group in re.split(r"[/.]", key)[:-1] if group not in shared]
    return not groups or groups[0].lower() in _LOG_GROUPS
