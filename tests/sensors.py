"""Synthetic substitution datasets whose right verdicts are known."""

import numpy as np
import polars as pl

from latentcert.runs.arguments import draft_of
from tests.worlds import judge_draft

ENTITIES, QUERIES, CATEGORIES = 95, 12, 4
PANELS = [["q00", "q01", "q02"], ["q03", "q04", "q05"]]
NAMES = {"entities": [f"e{i:03d}" for i in range(ENTITIES)], "queries": [f"q{i:02d}" for i in range(QUERIES)]}
CATEGORY = np.arange(ENTITIES) % CATEGORIES


def seen(latent, rng, features=5, noise=0.3):
    """Measure a latent through a random linear map for each query, twice: (entities, queries, 2, features)."""
    clean = np.einsum("ek,kqf->eqf", latent, rng.standard_normal((latent.shape[1], QUERIES, features)))
    return clean[:, :, None] + noise * rng.standard_normal((ENTITIES, QUERIES, 2, features))


def shared_latent(rng):
    """Two sensors that both see one latent of 95 entities, so that each can stand in for the other."""
    latent = rng.standard_normal((ENTITIES, 3))
    return {"touch": seen(latent, rng), "sound": seen(latent, rng, 7)}


def entities():
    """The table of the 95 entities, with their categories and splits."""
    split = ["train"] * 57 + ["dev"] * 19 + ["test"] * 19
    return pl.DataFrame({"entity": NAMES["entities"], "category": [f"c{c}" for c in CATEGORY], "split": split})


def as_table(values):
    """An array (entities, queries, repeats, features) as the long table that a user would give."""
    index = np.indices(values.shape[:3]).reshape(3, -1)
    keys = {
        "entity": np.array(NAMES["entities"])[index[0]],
        "query": np.array(NAMES["queries"])[index[1]],
        "repeat": index[2],
    }
    return pl.DataFrame(keys | {f"f{k}": column for k, column in enumerate(values.reshape(-1, values.shape[3]).T)})


def write(folder, modalities, panels=PANELS):
    """Write modalities and a study that reads them into a folder, and return the study file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    entities().write_csv(folder / "entities.csv")
    for name, values in modalities.items():
        as_table(values).write_csv(folder / f"{name}.csv")
    files = ", ".join(f'{name} = "{name}.csv"' for name in modalities)
    protocol = f"[protocol]\npanels = {panels}\n" if panels else ""
    (folder / "study.toml").write_text(
        'certificate = "substitution"\n[source]\nkind = "files"\nentities = "entities.csv"\nmodalities = '
        f"{{ {files} }}\n{protocol}"
    )
    return folder / "study.toml"


def sensed(latent, rng, features=10, noise=0.25, queries=18, repeats=2):
    """Measure a latent of any size at about unit variance: (entities, queries, repeats, features)."""
    clean = np.einsum("ek,kqf->eqf", latent, rng.standard_normal((latent.shape[1], queries, features)))
    return clean[:, :, None] / latent.shape[1] ** 0.5 + noise * rng.standard_normal(
        (len(latent), queries, repeats, features)
    )


def related(rng, count=100, **options):
    """Two sensors that see one latent of `count` entities."""
    latent = rng.standard_normal((count, 3))
    return {"touch": sensed(latent, rng, **options), "sound": sensed(latent, rng, **options)}


def unrelated(rng, count=100):
    """Two sensors that each see a latent of their own."""
    return {name: sensed(rng.standard_normal((count, 3)), rng) for name in ("touch", "sound")}


def judge(modalities, entities=None, source=None, **options):
    """Judge a study in memory, with no folder and no report, and return its claims, metrics and opened cell."""
    options |= {"source": source or {}}
    return judge_draft(draft_of("substitution", "files", {"entities": entities}, {"modalities": modalities}, options))
