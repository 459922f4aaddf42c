"""Reads a cell's parts, and checks them against what was frozen."""

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.closure.answers import check_answers
from latentcert.audit.digests import table_digest
from latentcert.audit.forest import Forest, state_labels

_FROM_THE_MODEL = ("final_token", "model_answer", "answer_mass")
_MOST_TUPLES = 20_000


def read_parts(cell: Cell) -> tuple[dict[str, Forest], list[str]]:
    """The parts, and the state labels of train and dev."""
    bundles = {part: cell.bundle("loaded", part) for part in cell.parts}
    tables = {part: bundle.tables["observations"] for part, bundle in bundles.items()}
    known = [state_labels(tables[part]) for part in ("train", "dev")]
    labels = sorted({label for column in known if column is not None for label in column.drop_nulls().unique()})
    if len(labels) > _MOST_TUPLES and "state" not in tables["train"].columns:
        labels = []
    parts = {part: Forest(bundle, labels, cell.protocol["sources"] == "roots") for part, bundle in bundles.items()}
    counts = {
        part: {
            "observations": table.height,
            "steps": int(np.sum(parts[part].parent >= 0)),
            "groups": table["group"].n_unique(),
            "units": table["unit"].n_unique(),
        }
        for part, table in tables.items()
    }
    cell.check_parts(counts, {key: {part: table[key] for part, table in tables.items()} for key in ("id", "group")})
    prompts = cell.identity["inputs"].get("prompts")
    for part, forest in parts.items():
        here, facts = cell.about("loaded", part), forest.bundle.facts
        check_answers(forest, here)
        for key in ("sites", "model", "precision"):
            here.equal(f"the fact {key}", facts[key], bundles["train"].facts[key])
        for site in facts["sites"]:
            here.equal(f"the number of rows of site {site}", len(forest.site(site)), forest.table.height)
        if prompts:
            same = table_digest(forest.table.drop(_FROM_THE_MODEL, strict=False)) == prompts[part]
            here.require(same, "does not hold the prompts that frozen.json fixed")
    return parts, labels
