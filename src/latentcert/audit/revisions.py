"""Which commit of a hub model a cell ran, since a branch may have moved on."""

import os
import re
from pathlib import Path

from latentcert.audit.cell import Cell
from latentcert.audit.frozen import cell_study
from latentcert.checks.arrays import Json
from latentcert.errors import InputError

_COMMIT = re.compile(r"[0-9a-f]{40}")


def recorded_revision(cell: Cell, frozen: Json) -> str:
    """The revision that the provenance gives for a cell's model: a commit, or `local`. Empty if it does not say."""
    sources = (cell_study(frozen["study"], settings)["source"] for settings in frozen["settings"])
    asked = [(source.get("model"), source.get("revision")) for source in sources]
    distinct = list(dict.fromkeys(asked))
    # The provenance of a sweep lists each different revision once, in the order of the cells.
    recorded = str(cell.folder.json("provenance.json").get("revision")).split("; ")
    if len(recorded) == 1:
        return recorded[0]
    return recorded[distinct.index(asked[cell.number])] if len(recorded) == len(distinct) else ""


def locate_model(cell: Cell, frozen: Json, given: str | None) -> tuple[str, str | None]:
    """The folder or hub name of a cell's model, or the one `given` in its place, and the revision to load."""
    source = cell_study(frozen["study"], frozen["settings"][cell.number])["source"]
    address = os.path.expanduser(given or source["model"])  # noqa: PTH111 (a hub name is no path)
    asked, recorded = source.get("revision"), recorded_revision(cell, frozen)
    if given is None and recorded == "local" and not Path(address).is_dir():
        raise InputError(
            f'The run used a local model, of which it holds only the folder\'s name, "{address}". There is no such '
            "folder here. Say where the model is with --model."
        )
    # A branch may have moved on since the run, but another repository need not have the run's commit.
    pinned = given in (None, source["model"]) and _COMMIT.fullmatch(recorded) and not _COMMIT.fullmatch(asked or "")
    return address, recorded if pinned else asked
