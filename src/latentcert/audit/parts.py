"""Checks parts that are forests of observations against what was frozen."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.digests import table_digest
from latentcert.audit.forest import Forest

_FROM_THE_MODEL = ("final_token", "model_answer", "answer_mass")


def check_forests(cell: Cell, parts: Mapping[str, Forest]) -> None:
    counts, names = {}, {key: dict[str, pl.Series]() for key in ("id", "group")}
    for part, forest in parts.items():
        with cell.about("loaded", part).reading():
            table = forest.table
            counts[part] = {
                "observations": table.height,
                "steps": int(np.sum(forest.parent >= 0)),
                "groups": table["group"].n_unique(),
                "units": table["unit"].n_unique(),
            }
            for key, by_part in names.items():
                by_part[part] = table[key]
    cell.check_parts(counts, names)
    prompts = cell.identity["inputs"].get("prompts")
    for part, forest in parts.items():
        here, facts = cell.about("loaded", part), forest.bundle.facts
        with here.reading():
            for key in ("sites", "model", "precision"):
                here.equal(f"the fact {key}", facts[key], parts["train"].bundle.facts[key])
            for site in facts["sites"]:
                here.equal(f"the number of rows of site {site}", len(forest.site(site)), forest.table.height)
        if prompts:
            same = table_digest(forest.table.drop(_FROM_THE_MODEL, strict=False)) == prompts[part]
            here.require(same, "does not hold the prompts that frozen.json fixed")
