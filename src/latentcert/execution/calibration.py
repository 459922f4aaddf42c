"""Execution's null trial for `calibrate`: would `fusion_closure` pass if no evidence belonged to its entity?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.check import all_pass, any_fail
from latentcert.checks.resampling import stable_hash, stream
from latentcert.errors import InputError
from latentcert.execution.checks import Scores, fusion_checks
from latentcert.execution.claims import OpenedExecution
from latentcert.execution.evaluation import Comparison, FrozenExecutor
from latentcert.execution.fitting import fit_compilers
from latentcert.execution.networks import one_thread
from latentcert.execution.parts import script_of
from latentcert.method import Method, TrialResult

_BY_ENTITY = ("observed/", "evidence/")
_CHOOSING_SHARE = 0.25


@one_thread()
def null_trial(method: Method[Any, Any], opened: OpenedExecution, trial: int, *, permute: bool = True) -> TrialResult:
    """Run one trial of whether `fusion_closure` passes with evidence permuted among the open entities.

    The chart, the executor and its table stay frozen, and the development words stand in for the test words.
    With `permute=False` the evidence stays true, which shows whether such a trial can pass at all.
    """
    if not opened.fitted.facts["compilers"]:
        raise InputError(
            "This run trained no compilers, so there is no test to calibrate. "
            "Use one that passed its development claims, with protocol.compiler_updates above 0."
        )
    if opened.fitted.facts["executor"] == "own":
        raise InputError(
            "This run judged your own executor, which a run folder does not hold, so no trial can execute a belief. "
            "Calibrate a run of the same data with the built-in executor."
        )
    cell = replace(opened.cell, seed=stable_hash(opened.cell.seed, "null", trial) % 2**53)
    train, dev, held = _split_afresh(opened, stream(cell.seed, "null-split"), permute)
    if held.tables["entities"]["group"].n_unique() < cell.gates.min_units:
        return TrialResult.TOO_SMALL
    script = script_of(opened.parts["dev"], cell.protocol.dev_words)

    # The claim is a conjunction, so its dearer checks are made only while none has failed.
    fitted, frames = opened.fitted, []
    for kind in ("full", "point"):
        fitted = fit_compilers([kind], fitted, train, dev, cell, opened.scheduler)
        comparison = Comparison(cell, held, FrozenExecutor(fitted, script, cell.live_model))
        frames.append(comparison.rows([*comparison.beliefs, *comparison.swaps] if kind == "full" else [kind]))
        checks = fusion_checks(
            Scores(cell.gates, held.facts["modalities"], pl.concat(frames), comparison.information())
        )
        if any_fail(checks):
            return TrialResult.FAILED
    return TrialResult.PASSED if all_pass(checks) else TrialResult.UNDECIDED


def _split_afresh(opened: OpenedExecution, rng: np.random.Generator, permute: bool) -> list[Bundle]:
    """Split the open entities into three parts: to fit on, to choose checkpoints on, and to hold out.

    As many groups are held out as `dev` has.
    """
    parts, protocol = [opened.parts["train"], opened.parts["dev"]], opened.cell.protocol
    groups = pl.concat([part.tables["entities"]["group"] for part in parts]).rank("dense").to_numpy()
    in_dev = np.arange(len(groups)) >= parts[0].tables["entities"].height
    # Where training entities lack the development words, only those of `dev` can be held out.
    able = in_dev | set(protocol.dev_words).issubset(parts[0].facts["words"])
    held = np.isin(groups, rng.permutation(np.unique(groups[able]))[: len(np.unique(groups[in_dev]))])
    rest = rng.permutation(np.unique(groups[~held]))
    if len(rest) < 2:
        raise InputError("The training entities form one group, which cannot be split afresh. Add groups.")
    choosing = np.isin(groups, rest[: max(1, int(_CHOOSING_SHARE * len(rest)))])
    # One permutation for all modalities: they agree with one another, and only the link to the responses is cut.
    sensed = rng.permutation(len(groups)) if permute else np.arange(len(groups))
    shares = ((~held & ~choosing, protocol.fit_words), (choosing, protocol.fit_words), (held, protocol.dev_words))
    return [_subset(parts, np.flatnonzero(share), sensed, words) for share, words in shares]


def _subset(parts: Sequence[Bundle], rows: Array, sensed: Array, words: Sequence[str]) -> Bundle:
    """A part with these rows of `train` and `dev` together. Row i takes its evidence from row `sensed[i]`."""
    train, dev = parts
    first = train.tables["entities"].height

    def take(name: str, wanted: Array) -> Array:
        """The wanted rows of a named array, counting through `train` and then `dev`."""
        return np.array([train.arrays[name][row] if row < first else dev.arrays[name][row - first] for row in wanted])

    arrays = {name: array for name, array in dev.arrays.items() if not name.startswith(_BY_ENTITY)}
    arrays |= {f"observed/{word}": take(f"observed/{word}", rows) for word in words}
    arrays |= {f"evidence/{name}": take(f"evidence/{name}", sensed[rows]) for name in dev.facts["modalities"]}
    return Bundle(arrays, {"entities": pl.concat([part.tables["entities"] for part in parts])[rows]}, dev.facts)
