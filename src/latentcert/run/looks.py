"""The user's record of opened holdouts, which decides a study's standing."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.errors import IntegrityError
from latentcert.inputs.source import Coincidences, Inventory
from latentcert.stored.digests import array_digest
from latentcert.stored.files import load_bundle, save_bundle
from latentcert.stored.folder import now
from latentcert.workers.machine import data_folder

_LOOK = re.compile(r"[0-9a-f]{64}-[0-9a-f]{12}")


def record_look(digest: str, title: str, fingerprints: Sequence[Array]) -> None:
    """Note that the study with this digest opens these observations."""
    seen = np.unique(np.concatenate(fingerprints))
    folder = data_folder() / "looks" / f"{digest}-{array_digest(seen)[:12]}"
    if not folder.exists():
        save_bundle(Bundle({"seen": seen}, facts={"digest": digest, "title": title, "time": now()}), folder)


def earlier_looks(digest: str, inventories: Sequence[Inventory[Any]]) -> list[dict[str, Json]]:
    """Each different study that has opened these test observations, with how many fingerprints it shares."""
    ours = np.unique(np.concatenate([inventory.fingerprints for inventory in inventories]))
    coincidences = [each for inventory in inventories for each in inventory.coincidences]
    looks = {}
    for folder in sorted((data_folder() / "looks").glob("*")):
        if folder.name.startswith(digest) or not _LOOK.fullmatch(folder.name):
            continue
        try:
            look = load_bundle(folder)
        except Exception as error:  # Skipping it could grant a first look that was spent.
            raise IntegrityError(
                f"{folder}: this record of an earlier look cannot be read ({error}). "
                "Restore or delete it, or run with --no-record."
            ) from None
        shared = np.intersect1d(ours, look.arrays["seen"], assume_unique=True)
        if _beyond_chance(shared, coincidences):
            looks[look.facts["digest"]] = look.facts | {"shared": len(shared)}
    return list(looks.values())


def _beyond_chance(shared: Array, coincidences: Sequence[Coincidences]) -> bool:
    unexplained = np.ones(len(shared), bool)
    for each in coincidences:
        if (among := np.isin(shared, each.fingerprints)).sum() >= each.needed:
            return True
        unexplained &= ~among
    return bool(unexplained.any())
