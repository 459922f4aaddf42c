"""What this user's earlier work leaves outside any run folder: the test rows seen, and where inputs lay.

The record of looks decides a study's standing. None of it is published with a run.
"""

import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from latentcert.checks.arrays import Array, Bundle
from latentcert.checks.records import Check
from latentcert.errors import IntegrityError
from latentcert.inputs.source import Coincidences, Inventory
from latentcert.stored.digests import array_digest
from latentcert.stored.files import json_text, load_bundle, read_json, save_bundle, write_file
from latentcert.stored.folder import now, read_frozen
from latentcert.workers.machine import data_folder

SCORES = "score"
"""Stands in place of a digest for all calls of the `score_*` functions."""

_LOOK = re.compile(r"[0-9a-f]{64}-[0-9a-f]{12}")
_SAME_FIGURE = 1e-3


def record_look(digest: str, title: str, fingerprints: Sequence[Array]) -> None:
    """Record that the study with this digest opens the observations with these fingerprints."""
    seen = np.unique(np.concatenate(fingerprints))
    folder = data_folder() / "looks" / f"{digest}-{array_digest(seen)[:12]}"
    if not folder.exists():
        save_bundle(Bundle({"seen": seen}, facts={"digest": digest, "title": title, "time": now()}), folder)


def record_score(fingerprints: Array) -> None:
    """Record that a score used these episodes. All scores share one file, since there may be one for every epoch."""
    file = data_folder() / "looks" / f"{SCORES}.npy"
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_suffix(".lock")):
        known = _read_look(file) if file.exists() else fingerprints[:0]
        seen = np.union1d(known, fingerprints)
        if len(seen) > len(known):
            np.save(content := io.BytesIO(), seen)
            write_file(file, content.getvalue())


def earlier_looks(digest: str, inventories: Sequence[Inventory[Any]]) -> list[str]:
    """The digests of the other studies that have opened any of these test observations, and `SCORES` if a score has."""
    ours = np.unique(np.concatenate([inventory.fingerprints for inventory in inventories]))
    coincidences = [each for inventory in inventories for each in inventory.coincidences]
    looks = []
    for place in sorted((data_folder() / "looks").glob("*")):
        if place.name == f"{SCORES}.npy" or (_LOOK.fullmatch(place.name) and not place.name.startswith(digest)):
            shared = np.intersect1d(ours, _read_look(place), assume_unique=True)
            if _beyond_chance(shared, coincidences):
                looks.append(place.stem.partition("-")[0])
    return list(dict.fromkeys(looks))


def gave_other_results(digest: str, checks: Sequence[Check]) -> bool:
    """Whether an earlier run of the study with this digest ended with other checks. The first run's are recorded.

    A digest knows a user's code by a sample of its answers, so only results can show an edit that the sample missed.
    """
    file = data_folder() / "results" / f"{digest}.json"
    if not file.exists():
        write_file(file, json_text([[check.passed, check.value] for check in checks]))
    earlier = read_json(file)
    return len(earlier) != len(checks) or not all(
        passed == check.passed
        and math.isclose(value or 0, check.value or 0, rel_tol=_SAME_FIGURE, abs_tol=_SAME_FIGURE)
        for (passed, value), check in zip(earlier, checks, strict=True)
    )


def remember_inputs(digest: str, places: Mapping[str, str]) -> None:
    """Keep the whole path of each input of a study, which its run folder gives only by a short name."""
    file = data_folder() / "inputs" / f"{digest}.json"
    known = read_json(file) if file.exists() else {}
    if known | dict(places) != known:
        write_file(file, json_text(known | dict(places)))


def remembered_inputs(run: Path) -> dict[str, str]:
    """The whole path of each input that a run folder gives by a short name, where this user made the run."""
    digest = read_frozen(run)["digest"]
    file = data_folder() / "inputs" / f"{Path(str(digest)).name}.json"
    places = read_json(file) if file.exists() else {}
    return {name: place for name, place in places.items() if Path(place).parent.exists()}


def remembered_model(run: Path) -> str | None:
    """The folder of the local language model that a run read, where this user made the run."""
    return remembered_inputs(run).get(read_frozen(run)["study"]["source"].get("model"))


def _read_look(place: Path) -> Array:
    """The fingerprints in one record of a look."""
    try:
        return np.load(place) if place.is_file() else load_bundle(place).arrays["seen"]
    except Exception as error:  # Skipping it could grant a first look that was spent.
        raise IntegrityError(
            f"{place}: this record of an earlier look cannot be read ({error}). "
            "Restore or delete it, or run with --no-record."
        ) from None


def _beyond_chance(shared: Array, coincidences: Sequence[Coincidences]) -> bool:
    """Whether two studies share more fingerprints than fresh data from a small world would by chance."""
    unexplained = np.ones(len(shared), bool)
    for each in coincidences:
        among = np.isin(shared, each.fingerprints)
        if among.sum() >= each.needed:
            return True
        unexplained &= ~among
    return bool(unexplained.any())
