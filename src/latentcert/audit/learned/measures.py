"""A checkpoint's behavioural figures and chart, from the stored answers and sites."""

import math

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.audit.blocks import take
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, Stage, compare_metrics
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.checks.arrays import Array, Floats, Json

_SHAPES = {"tiny": (4, 64, 4), "small": (4, 256, 4), "medium": (8, 512, 8), "large": (12, 768, 12)}


def shape(source: Json) -> tuple[int, ...]:
    """Layers, width and heads."""
    keys = ("layers", "width", "heads")
    return tuple(source.get(key) or usual for key, usual in zip(keys, _SHAPES[source["scale"]], strict=True))


def steps(source: Json) -> int:
    return math.ceil(source["examples"] / source["batch"])


def examples(source: Json) -> int:
    return source["batch"] * math.ceil(source["checkpoint"] * steps(source))


def measures(cell: Cell, parts: dict[str, Forest]) -> dict[str, float]:
    source, test, here = cell.identity["source"], parts["test"].bundle, cell.about("loaded", "test")
    transitions, found = test.arrays["transitions"], Stage()
    with here.verifying("Checkpoints whose behavioural tests and chart were recomputed: {}."):
        for name, part in parts.items():
            _check_trees(part, test.facts, transitions, cell.about("loaded", name))
        _behaviour(found, test.tables["behaviour"], transitions, source["length"], here)
        (states, actions), (layers, width, _) = transitions.shape, shape(source)
        tokens = states + actions + 2 * source["length"] + 1
        blocks = layers * (12 * width**2 + 13 * width)
        found.measure("learned.parameters", tokens * width + blocks + 2 * width + states * (width + 1))
        found.measure("learned.examples", examples(source))
        charts = [_chart(parts, test.facts["states"], depth) for depth in (1, 2)]
        for depth, chart in enumerate(charts, 1):
            found.measure(f"learned.chart.depth.{depth}", chart)
        found.measure("learned.chart", Near(min(charts), max(chart.slack for chart in charts)))
        compare_metrics(test.facts["measures"], found.metrics, here)
    here.on_trust("The training of the transformers, and their sites and answers: a run holds no weights.")
    return found.metrics


def _numbers(names: pl.Series, known: list[str]) -> Array:
    return names.replace_strict(known, range(len(known)), return_dtype=pl.Int64).to_numpy()


def _check_trees(part: Forest, facts: Json, transitions: Array, here: Findings) -> None:
    state, rows = _numbers(part.table["state"], facts["states"]), np.flatnonzero(part.parent >= 0)
    reached = transitions[state[part.parent[rows]], _numbers(part.action.gather(rows), facts["actions"])]
    true = np.array_equal(reached, state[rows]) and (part.table["answer"] == part.table["state"]).all()
    here.require(true, "a state or an answer is not the world's")


def _behaviour(found: Stage, words: pl.DataFrame, transitions: Array, length: int, here: Findings) -> None:
    table, ends = transitions.tolist(), []
    for state, word in words.select("start", "word").iter_rows():
        for action in (word or "").split():
            state = table[state][int(action)]
        ends.append(state)
    here.require(ends == words["answer"].to_list(), "an answer in the table behaviour is not where its word ends")
    cases = words.group_by("case").agg(
        pl.col("test", "length").first(),
        right=(pl.col("answer") == pl.col("model_answer")).all(),
        split=pl.col("model_answer").n_unique() > 1,
    )
    test, lengths, right, split = (cases[name].to_numpy() for name in ("test", "length", "right", "split"))
    trained = lengths <= length

    def share(values: Array, chosen: Array) -> float | None:
        return float(values[chosen].mean()) if chosen.any() else None

    for name in ("endpoints", "loops", "routes", "pairs"):
        found.measure(f"learned.{name}", share(right, (test == name) & trained))
        found.measure(f"learned.{name}.longer", share(right, (test == name) & ~trained))
    for each in np.unique(lengths):
        found.measure(f"learned.endpoints.length.{each}", share(right, (test == "endpoints") & (lengths == each)))
    loops = found.metrics.get("learned.loops")
    terms = [None if loops is None else 1 - loops, share(split, (test == "routes") & trained)]
    if known := [term for term in terms if term is not None]:
        found.measure("learned.incoherence", float(np.mean(known)))


def _centroids(parts: dict[str, Forest], states: list[str], depth: int) -> Floats:
    """By state; NaN where it has no row."""
    sums, counts = np.zeros((1, 1)), np.zeros(len(states))
    for part in parts.values():
        site, state = part.site(part.bundle.facts["sites"][0]), _numbers(part.table["state"], states)
        away = (part.table["group"] != part.table["state"]).to_numpy()
        rows = np.flatnonzero((part.depth == depth) & (away | (depth == 0)))
        own = np.zeros((len(states), site.shape[1]))
        np.add.at(own, state[rows], take(site, rows))
        sums, counts = sums + own, counts + np.bincount(state[rows], minlength=len(states))
    return sums / counts[:, None]


def _chart(parts: dict[str, Forest], states: list[str], depth: int) -> Near:
    roots, deeper = _centroids(parts, states, 0), _centroids(parts, states, depth)
    fitting, held = (np.unique(_numbers(parts[name].table["group"], states)) for name in ("train", "test"))
    present = np.isfinite(deeper[:, 0])
    fitting, asked = fitting[present[fitting]], held[present[held]]
    if not len(fitting) or not len(asked):
        return Near(0.0, 0.0)
    x, y = deeper[fitting].mean(axis=0), roots[fitting].mean(axis=0)
    left, singular, right = np.linalg.svd((deeper[fitting] - x).T @ (roots[fitting] - y))
    rank = int(np.sum(singular > 1e-9 * singular[0]))
    p, _, q = np.linalg.svd(left[:, rank:].T @ right[rank:].T)
    motion = left[:, :rank] @ right[:rank] + left[:, rank:] @ p @ q @ right[rank:]
    distances = cdist((deeper[asked] - x) @ motion + y, roots)
    own = distances[np.arange(len(asked)), asked].copy()
    distances[np.arange(len(asked)), asked] = np.inf
    margin = np.nanmin(distances, axis=1) - own
    return Near(np.sum(margin > 0) / len(held), np.sum(np.abs(margin) < 1e-7 * own) / len(held))
