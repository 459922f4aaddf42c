"""What informs the reader of a substitution report and changes no verdict: each query's worth."""

from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Figure, Grid
from latentcert.checks.findings import measured
from latentcert.checks.resampling import evenly_spaced
from latentcert.method import Explanation, NotApplicable
from latentcert.stored.records import Diagnostic
from latentcert.substitution.checks import group_numbers
from latentcert.substitution.compilers import RIDGES, Form, Ridge, designs, with_constant
from latentcert.substitution.heldout import Fold, HeldOut
from latentcert.substitution.settings import OpenedSubstitution

_MOST_QUERIES, _MOST_ENTITIES, _LEAST_ENTITIES = 100, 500, 3


def query_worth(opened: OpenedSubstitution) -> Explanation:
    """The diagnostic `queries`: how much of the `dev` responses each sensor explains from each query alone."""
    modalities = list(opened.parts["train"].under("survey"))
    if not modalities:
        raise NotApplicable("It needs tables or arrays. Recordings outside the panels are not read for it.")
    names, folds = opened.parts["train"].facts["queries"], HeldOut.of(opened).folds
    worth: dict[str, list[float | None]] = {}
    for query in evenly_spaced(len(names), _MOST_QUERIES).tolist():
        sums = np.sum([_single_query_errors(fold, query, modalities) for fold in folds], axis=0)
        worth[names[query]] = [1 - error / population if population else None for error, population in sums.tolist()]
    metrics = measured(
        {f"{m}.{name}": share for name, row in worth.items() for m, share in zip(modalities, row, strict=True)}
    )
    if not metrics:
        raise NotApplicable("No query leaves another to be scored.")
    best = []
    for modality in modalities:
        shares = [(metrics[f"{modality}.{name}"], name) for name in worth if f"{modality}.{name}" in metrics]
        if shares:
            share, name = max(shares)
            best.append(f'"{name}" with {modality} ({max(share, 0):.0%})')
    grid = Grid(axis="share explained", rows=list(worth), columns=modalities, values=list(worth.values()))
    caption = (
        "The share of the dev responses to the other bridge queries that kernel ridge explains from one query alone. "
        "Panels that are chosen by it suit dev a little better than they will suit test."
    )
    summary = f"On dev, the queries that explain most are {', '.join(best)}."
    return Explanation(
        Diagnostic(status="done", summary=summary, metrics=metrics),
        [Figure(name="worth", title="What each query is worth", caption=caption, panels=[grid])],
    )


def _single_query_errors(fold: Fold, query: int, modalities: list[str]) -> Floats:
    """The summed `dev` errors of a compiler that sees one query alone, and of the population: (modalities, 2).

    The query itself is not scored, or a sensor would earn something by repeating it.
    """
    train, dev, sums = fold.parts["train"], fold.parts["dev"], np.zeros((len(modalities), 2))
    bridge = replace(fold.bridge, queries=fold.bridge.queries & (np.arange(len(fold.bridge.queries)) != query))
    if not bridge.queries.any():
        return sums
    known, held = (evenly_spaced(part.tables["entities"].height, _MOST_ENTITIES) for part in (train, dev))
    groups = group_numbers(train.tables["entities"])
    for total, modality in zip(sums, modalities, strict=True):
        how = next(each for each in fold.fitted.facts["compilers"] if each["modality"] == modality)
        seen, new = (part.arrays[f"survey/{modality}"][rows, query] for part, rows in ((train, known), (dev, held)))
        fitting, scored = (np.isfinite(each).any(axis=1) for each in (seen, new))
        if fitting.sum() >= _LEAST_ENTITIES and scored.any():
            targets, units = fold.fitted.arrays["coordinates"][known[fitting]], groups[known[fitting]]
            ((_, ours, theirs),) = designs(seen[fitting, None], new[scored, None], Form(how["view"], how["kernel"]))
            ridge = Ridge.of(with_constant(ours))
            penalty = RIDGES[np.square(ridge.left_out(targets, units, RIDGES)).sum(axis=(1, 2)).argmin()]
            predicted = ridge.predict(with_constant(theirs), targets, penalty)
            population, _, error = bridge.errors(dev.arrays["responses"][held[scored]], [predicted]).sum(axis=1)
            total += [error, population]
    return sums
