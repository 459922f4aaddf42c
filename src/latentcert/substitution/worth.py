"""The diagnostic `queries`: which are worth recording, with each sensor?"""

from dataclasses import replace

import numpy as np

from latentcert.claims.findings import measured
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Floats
from latentcert.schema.certificate import Diagnostic
from latentcert.schema.exhibits import Figure, Grid
from latentcert.substitution.compilers import fit_compiler
from latentcert.substitution.held import Fold
from latentcert.substitution.scoring import held_of
from latentcert.substitution.settings import OpenedSubstitution

_MOST_QUERIES, _MOST_ENTITIES, _LEAST_ENTITIES = 100, 500, 3


def _sums(fold: Fold, query: int, modalities: list[str]) -> Floats:
    """(modalities, 2): the `dev` error of a compiler that sees this query alone, and the population's.

    The query itself is not scored, or a sensor would earn something by repeating it.
    """
    train, dev, sums = fold.parts["train"], fold.parts["dev"], np.zeros((len(modalities), 2))
    bridge = replace(fold.bridge, queries=fold.bridge.queries & (np.arange(len(fold.bridge.queries)) != query))
    if not bridge.queries.any():
        return sums
    known, held = (evenly_spaced(part.tables["entities"].height, _MOST_ENTITIES) for part in (train, dev))
    points, off_chart = bridge.locate(dev.arrays["responses"][held])
    groups = train.tables["entities"]["group"].rank("dense").to_numpy()
    for total, modality in zip(sums, modalities, strict=True):
        seen, new = (part.arrays[f"survey/{modality}"][rows, query] for part, rows in ((train, known), (dev, held)))
        fitting, scored = (np.isfinite(each).all(axis=1) for each in (seen, new))
        if fitting.sum() >= _LEAST_ENTITIES:
            targets, units = fold.fitted.arrays["coordinates"][known[fitting]], groups[known[fitting]]
            compiler, _ = fit_compiler(seen[fitting], targets, units, fold.cell.protocol.ridge)
            misses = (bridge.place(compiler(new[scored])) - points[scored], points[scored])
            total += [np.square(miss).sum() + off_chart[scored].sum() for miss in misses]
    return sums


def queries(opened: OpenedSubstitution) -> Explanation:
    if not (modalities := list(opened.parts["train"].under("survey"))):
        raise NotApplicable("It needs tables or arrays. Recordings outside the panels are not read for it.")
    names, folds = opened.parts["train"].facts["queries"], held_of(opened).folds
    shown = evenly_spaced(len(names), _MOST_QUERIES).tolist()
    sums = np.array([np.sum([_sums(fold, query, modalities) for fold in folds], axis=0) for query in shown])
    worth = [[1 - error / population if population else None for error, population in row] for row in sums.tolist()]
    metrics = measured(
        {
            f"{m}.{names[query]}": value
            for query, row in zip(shown, worth, strict=True)
            for m, value in zip(modalities, row, strict=True)
        }
    )
    if not metrics:
        raise NotApplicable("No query leaves another to be scored.")
    best = []
    for column, modality in enumerate(modalities):
        if known := [(v, names[q]) for q, row in zip(shown, worth, strict=True) if (v := row[column]) is not None]:
            share, name = max(known)
            best.append(f'"{name}" with {modality} ({max(share, 0):.0%})')
    grid = Grid(axis="share explained", rows=[names[query] for query in shown], columns=modalities, values=worth)
    caption = (
        "The share of the dev responses to the other bridge queries that kernel ridge explains from one query alone. "
        "Panels that are chosen by it suit dev a little better than they will suit test."
    )
    return Explanation(
        Diagnostic(
            status="done", summary=f"On dev, the queries that explain most are {', '.join(best)}.", metrics=metrics
        ),
        [Figure(name="worth", title="What each query is worth", caption=caption, panels=[grid])],
    )
