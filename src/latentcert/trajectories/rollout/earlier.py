"""Setting what a user's model and readout answer today beside their answers in an earlier release's run.

Releases choose their own starts and fit their own readers. So answers are matched by their rows, and nothing that
latentcert fitted is compared.
"""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.inputs.calling import same_answers

_STEP_KEYS = ["step", "row"]


def answers_in_common(now: Bundle, earlier: Bundle, model: bool, readout: bool) -> list[tuple[Array, Array]]:
    """Pairs of (today's, the earlier) answers about the same test rows, from the bundles of one stage.

    `model` and `readout` say which of the two are the user's own and can be compared.
    """
    pairs = []
    # Today's readings of an angle or a rotation are wrapped, and the earlier ones are as the readout gave them.
    kinds = now.tables["variables"]["kind"] if "variables" in now.tables else None
    readout = readout and kinds is not None and bool(kinds.is_in(["number", "label"]).all())
    if readout and "probe" in now.tables.keys() & earlier.tables.keys():
        pairs.append(_matched(now.tables["probe"], earlier.tables["probe"], ["row"], "^read_.*$"))
    if model and "steps" in now.tables.keys() & earlier.tables.keys():
        # What counts as diverged is a rule of the release, and a step that diverged today has no answer to compare.
        steps = now.tables["steps"].filter(~pl.col("diverged")), earlier.tables["steps"]
        distances = [np.sqrt(each) for each in _matched(*steps, _STEP_KEYS, "staying", "error")]
        # Unless staying put costs the same, the two releases measured in different coordinates.
        if same_answers(distances[0][:, 0], distances[1][:, 0]):
            pairs.append((distances[0], distances[1]))
        if readout:
            pairs.append(_matched(*steps, _STEP_KEYS, "^read_.*$"))
    return pairs


def _matched(now: pl.DataFrame, earlier: pl.DataFrame, keys: list[str], *columns: str) -> tuple[Array, Array]:
    """Some columns of two tables, as numbers, for the rows whose `keys` are in both and in the same order."""
    ours, theirs = (
        one.join(other, on=keys, how="semi").sort(keys).select(*columns).to_numpy().astype(np.float64)
        for one, other in ((now, earlier), (earlier, now))
    )
    return ours, theirs
