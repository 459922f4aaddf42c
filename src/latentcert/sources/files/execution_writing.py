"""Writing an execution dataset as the tables that a user would give."""

from pathlib import Path

import numpy as np
import polars as pl

from latentcert.execution.parts import script_of
from latentcert.method.contract import SPLITS, Parts
from latentcert.schema.base import Floats, Json
from latentcert.schema.bundle import Bundle


def write_execution_files(parts: Parts, folder: Path) -> dict[str, Json]:
    """Returns their `[source]` table. The trajectories go to Parquet, since they run to millions of rows."""
    facts, bundles = parts["train"].facts, [parts[split] for split in SPLITS]
    entities = [parts[split].tables["entities"].with_columns(split=pl.lit(split)) for split in SPLITS]
    pl.concat(entities).write_csv(folder / "entities.csv")
    frames = [_trajectory_rows(part, word) for part in bundles for word in part.facts["words"]]
    pl.concat(frames).write_parquet(folder / "trajectories.parquet")
    files = {}
    for number, name in enumerate(facts["modalities"]):
        files[name] = f"modality-{name if name.isascii() and name.isalnum() else number}.csv"
        frames = [_long(part, part.arrays[f"evidence/{name}"], facts["features"][name]) for part in bundles]
        pl.concat(frames).write_csv(folder / files[name])
    return {
        "kind": "files",
        "trajectories": "trajectories.parquet",
        "entities": "entities.csv",
        "modalities": files,
    }


def _long(part: Bundle, values: Floats, columns: list[str]) -> pl.DataFrame:
    """(entities, steps, columns) as one row a step."""
    entities, steps, _ = values.shape
    names = part.tables["entities"]["entity"].gather(np.repeat(np.arange(entities), steps))
    keys = {"entity": names, "step": np.tile(np.arange(steps), entities)}
    return pl.DataFrame(keys | dict(zip(columns, np.reshape(values, (entities * steps, -1)).T, strict=True)))


def _trajectory_rows(part: Bundle, word: str) -> pl.DataFrame:
    script, observed = script_of(part, [word]), part.arrays[f"observed/{word}"]
    actions = np.tile(np.pad(script.actions[0], ((1, 0), (0, 0))), (len(observed), 1, 1))
    rows = _long(part, np.concatenate([actions, observed], axis=2), part.facts["actions"] + part.facts["observables"])
    scored = pl.Series("scored", np.tile(np.pad(script.scored[0], (1, 0)), len(observed)))
    return rows.select("entity", pl.lit(word).alias("word"), "step", scored, pl.exclude("entity", "step"))
