"""Which commit of a hub model a cell ran, since a branch may have moved on."""

import re

from latentcert.audit.cell import Cell
from latentcert.audit.frozen import cell_study
from latentcert.checks.arrays import Json

_COMMIT = re.compile(r"[0-9a-f]{40}")


def revision_of(cell: Cell, frozen: Json) -> str | None:
    """The commit in the provenance, or else the study's own revision."""
    sources = (cell_study(frozen["study"], settings)["source"] for settings in frozen["settings"])
    asked = [(source.get("model"), source.get("revision")) for source in sources]
    own, distinct = asked[cell.number], list(dict.fromkeys(asked))
    # The provenance of a sweep lists each different revision once, in the order of the cells.
    recorded = str(cell.folder.json("provenance.json").get("revision")).split("; ")
    if len(recorded) == 1:
        recorded *= len(distinct)
    if _COMMIT.fullmatch(own[1] or "") or len(recorded) != len(distinct):
        return own[1]
    commit = recorded[distinct.index(own)]
    return commit if _COMMIT.fullmatch(commit) else own[1]
