"""The figures of a substitution report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel, Row, Table, dots, series
from latentcert.checks.findings import measured
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.tables.table import natural
from latentcert.method import Explanation, NotApplicable
from latentcert.stored.records import Diagnostic
from latentcert.substitution.agreement import DISTANCES
from latentcert.substitution.fitting import Branch, fit_compiler
from latentcert.substitution.held import Fold
from latentcert.substitution.response_chart import Bridge
from latentcert.substitution.scoring import held_of
from latentcert.substitution.settings import OpenedSubstitution, SubstitutionCell, SubstitutionProtocol

_MOST_ENTITIES, _MOST_QUERIES, _MOST_POINTS = 30, 600, 256
_SPECTRUM_FEATURES = 8


def _name(branch: Branch) -> str:
    return f"{branch[0]}, panel {branch[1]}"


def query_grid(queries: Sequence[str], protocol: SubstitutionProtocol) -> Figure:
    """Names such as `0_40_500` are laid out by their first field and the rest; others in reading order."""
    role = {query: float(index) for index, panel in enumerate(protocol.panels or []) for query in panel}
    shown = sorted((queries[i] for i in evenly_spaced(len(queries), _MOST_QUERIES).tolist()), key=natural)
    places = {query: tuple(query.split("_", 1)) for query in shown}
    fields = [
        sorted({place[i] for place in places.values() if len(place) == 2}, key=lambda f: (len(f), f)) for i in (0, 1)
    ]
    if any(len(place) < 2 for place in places.values()) or math.prod(map(len, fields)) > 2 * len(shown):
        if len(shown) <= _MOST_ENTITIES:
            places = {query: (query, "") for query in shown}
        else:
            places = {query: (f"from {shown[i - i % 20]}", f"+{i % 20}") for i, query in enumerate(shown)}
        fields = [list(dict.fromkeys(place[i] for place in places.values())) for i in (0, 1)]
    scored = {query for query, inside in zip(queries, protocol.in_bridge(list(queries)), strict=True) if inside}
    cells = {place: role.get(query, 2.0 if query in scored else 3.0) for query, place in places.items()}
    rows, columns = fields
    grid = Grid(
        rows=rows,
        columns=columns,
        values=[[cells.get((r, c)) for c in columns] for r in rows],
        legend=["panel 0", "panel 1", "bridge", *(["not scored"] if 3.0 in cells.values() else [])],
    )
    caption = (
        f"Compilers see one panel each. Every figure is taken over the {len(scored)} bridge queries, which none sees."
    )
    return Figure(name="queries", title="The queries", caption=caption, panels=[grid])


def nmmse_figure(cell: SubstitutionCell, branches: Sequence[Branch], metrics: Mapping[str, float | None]) -> Figure:
    panels: list[Panel] = []
    for split, gate in (("dev", cell.gates.development_nmmse), ("test", cell.gates.test_nmmse)):
        values = {
            label: [metrics.get(f"{prefix}nmmse.{split}.{modality}.{panel}") for modality, panel in branches]
            for label, prefix in (("branch", ""), ("kernel ridge instead", "fitted."))
        }
        values["chart's floor"] = [metrics.get(f"floor.{split}")] * len(branches)
        values["category's mean"] = [metrics.get("nmmse.category_mean") if split == "test" else None] * len(branches)
        values["repeat to repeat"] = [metrics.get(f"ceiling.{split}")] * len(branches)
        if (panel := dots("NMMSE", [_name(branch) for branch in branches], values, gate, split)).series:
            panels.append(panel)
    caption = (
        "The population's response scores 1. No compiler can go under the chart's floor: if that is high, raise the "
        "ranks. If one repeat predicts the other poorly, the sensor is noisy. A branch far above both lacks the "
        "information."
    )
    if folds := cell.protocol.folds:
        caption += f" Each figure pools {folds} folds, in which every entity is dev once and test once."
    return Figure(name="nmmse", title="Decoded against measured responses", caption=caption, panels=panels)


def distance_exhibits(rows: pl.DataFrame) -> list[Exhibit]:
    panels: list[Panel] = []
    means: list[Row] = []
    for (a, b), pair in rows.partition_by("a", "b", as_dict=True).items():
        same, wrong, population = (float(pair[name].to_numpy().mean()) for name in DISTANCES)
        means.append([f"{a}, {b}", same, wrong, population, int((pair["same"] < pair["wrong"]).sum()), pair.height])
        shown = pair.sort("same", "entity")[evenly_spaced(pair.height, _MOST_ENTITIES)]
        values = {"same entity": shown["same"].to_list(), "wrong entities": shown["wrong"].to_list()}
        panel = dots("distance between decoded responses", shown["entity"].to_list(), values, title=f"{a} and {b}")
        panels.append(panel.model_copy(update={"log": True, "gates": [Gate(label="population", value=population)]}))
    caption = f"Test entities by their same-entity distance; at most {_MOST_ENTITIES} are shown, evenly spread."
    columns = ["pair", "same entity", "wrong entity", "population", "entities nearer themselves", "of"]
    return [
        Figure(name="distances", title="Same against wrong entity", caption=caption, panels=panels),
        Table(name="distances", title="The three distances", columns=columns, rows=means),
    ]


def decoded_figure(bridge: Bridge, test: Bundle, coordinates: Mapping[Branch, Floats], entity: int) -> Figure:
    names = test.tables["entities"]["entity"]
    # Each sensor once, on the two panels in turn.
    shown = [branch for at, branch in enumerate(coordinates) if branch[1] == at // 2 % 2]
    other = coordinates[shown[1]][[(entity + len(names) // 2) % len(names)]]
    curves = {
        ("measured", "truth"): bridge.chart.standardiser(test.arrays["responses"][entity]),
        **{(_name(branch), "subject"): bridge.decode(coordinates[branch][[entity]])[0] for branch in shown},
        ("a wrong entity", "control"): bridge.decode(other)[0],
    }
    queries = np.array(test.facts["queries"])[bridge.queries].tolist()
    order = sorted(range(len(queries)), key=lambda at: natural(queries[at]))
    by_feature = test.arrays["responses"].shape[2] >= _SPECTRUM_FEATURES
    drawn = []
    for (name, role), responses in curves.items():
        values = responses[0] if by_feature else responses[order, 0]
        x = evenly_spaced(len(values), _MOST_POINTS)
        drawn.append(series(name, values[x], x, role))
    title, x_axis = (
        (f"{names[entity]}, {queries[0]}", "feature")
        if by_feature
        else (f"{names[entity]}, the first feature by name", f"query, from {queries[order[0]]} to {queries[order[-1]]}")
    )
    return Figure(
        name="decoded",
        title="One unseen entity",
        caption="The test entity with the median error, as each sensor predicts it from one panel.",
        panels=[Lines(title=title, x_axis=x_axis, axis="standardised response", series=drawn)],
    )


_MOST_QUERIES_WORTH, _MOST_ENTITIES_WORTH, _LEAST_ENTITIES = 100, 500, 3


def _sums(fold: Fold, query: int, modalities: list[str]) -> Floats:
    """(modalities, 2): the `dev` error of a compiler that sees this query alone, and the population's.

    The query itself is not scored, or a sensor would earn something by repeating it.
    """
    train, dev, sums = fold.parts["train"], fold.parts["dev"], np.zeros((len(modalities), 2))
    bridge = replace(fold.bridge, queries=fold.bridge.queries & (np.arange(len(fold.bridge.queries)) != query))
    if not bridge.queries.any():
        return sums
    known, held = (evenly_spaced(part.tables["entities"].height, _MOST_ENTITIES_WORTH) for part in (train, dev))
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
    shown = evenly_spaced(len(names), _MOST_QUERIES_WORTH).tolist()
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
