"""The figures and tables of a substitution report."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Grid, Lines, Panel, Row, Table, dots, series
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.tables.table import natural
from latentcert.substitution.checks import Branch
from latentcert.substitution.heldout import DISTANCES, Bridge
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol

_MOST_ENTITIES, _MOST_QUERIES, _MOST_POINTS = 30, 600, 256
_SPECTRUM_FEATURES = 8
"""A response with this many features is drawn along its features, and one with fewer along the queries."""


def _label(branch: Branch) -> str:
    """A branch as a figure names it, such as `touch, panel 0`."""
    return f"{branch[0]}, panel {branch[1]}"


def query_grid(queries: Sequence[str], protocol: SubstitutionProtocol) -> Figure:
    """The figure that shows which queries are in each panel, and which in the bridge."""
    role = {query: float(index) for index, panel in enumerate(protocol.panels or []) for query in panel}
    shown = sorted((queries[i] for i in evenly_spaced(len(queries), _MOST_QUERIES).tolist()), key=natural)
    places, rows, columns = _grid_places(shown)
    scored = {query for query, inside in zip(queries, protocol.in_bridge(list(queries)), strict=True) if inside}
    cells = {place: role.get(query, 2.0 if query in scored else 3.0) for query, place in places.items()}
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


def _grid_places(queries: Sequence[str]) -> tuple[dict[str, tuple[str, ...]], list[str], list[str]]:
    """Lay queries out on a grid: each one's (row, column), and the labels of the rows and of the columns.

    Names such as `0_40_500` are placed by their first field and the rest, and others in reading order.
    """
    places = {query: tuple(query.split("_", 1)) for query in queries}
    if all(len(place) == 2 for place in places.values()):
        rows, columns = (sorted(set(names), key=lambda n: (len(n), n)) for names in zip(*places.values(), strict=True))
        if len(rows) * len(columns) <= 2 * len(queries):
            return places, rows, columns
    if len(queries) <= _MOST_ENTITIES:
        places = {query: (query, "") for query in queries}
    else:
        places = {query: (f"from {queries[i - i % 20]}", f"+{i % 20}") for i, query in enumerate(queries)}
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*places.values(), strict=True))
    return places, rows, columns


def nmmse_figure(cell: SubstitutionCell, branches: Sequence[Branch], metrics: Mapping[str, float | None]) -> Figure:
    """The figure of each branch's NMMSE on `dev` and `test`, beside the gate and the baselines."""
    panels: list[Panel] = []
    for split, gate in (("dev", cell.gates.development_nmmse), ("test", cell.gates.test_nmmse)):
        values = {
            label: [metrics.get(f"{prefix}nmmse.{split}.{modality}.{panel}") for modality, panel in branches]
            for label, prefix in (("branch", ""), ("kernel ridge instead", "fitted."))
        }
        values["chart's floor"] = [metrics.get(f"floor.{split}")] * len(branches)
        values["repeat to repeat"] = [metrics.get(f"ceiling.{split}")] * len(branches)
        panel = dots("NMMSE", [_label(branch) for branch in branches], values, gate, split)
        if panel.series:
            panels.append(panel)
    caption = (
        "NMMSE is the squared error over that of guessing the average entity. No compiler can go under the chart's "
        "floor: if that is high, raise the ranks. If one repeat predicts the other poorly, the sensor is noisy. A "
        "branch far above both lacks the information."
    )
    if folds := cell.protocol.folds:
        caption += f" Each figure pools {folds} folds, in which every entity is dev once and test once."
    return Figure(name="nmmse", title="Decoded against measured responses", caption=caption, panels=panels)


def compiler_table(fits: Sequence[Bundle]) -> Table:
    """The table of what was fitted, in each fold: the ranks, and each branch's kernel ridge."""
    rows: list[Row] = []
    for number, fitted in enumerate(fits):
        ranks = [fitted.arrays[f"{name}/axes"].shape[1] for name in ("basis", "chart")]
        features = int(np.count_nonzero(fitted.arrays["standardiser/gain"]))
        for how in fitted.facts["compilers"]:
            branch = _label((how["modality"], how["panel"])) + (f", fold {number}" if len(fits) > 1 else "")
            rows.append([branch, how["view"], how["kernel"], how["ridge"], features, *ranks])
    columns = ["branch", "evidence", "kernel", "penalty", "response features used", "basis rank", "chart rank"]
    return Table(name="compilers", title="The chart and the kernel ridge compilers", columns=columns, rows=rows)


def controls_figure(checks: Sequence[Check], gate: float) -> list[Figure]:
    """The figure of what each sensor explains under each control, if any of that could be computed."""
    shares = {(made.scope["modality"], made.name): made.value for made in checks if made.interval}
    if not shares:
        return []
    modalities, controls = (list(dict.fromkeys(names)) for names in zip(*shares, strict=True))
    values = {modality: [shares.get((modality, name)) for name in controls] for modality in modalities}
    panel = dots("share of the repeatable variation explained", controls, values, gate)
    caption = "Each control keeps those before it. The one at which a sensor's share drops names what it leans on."
    return [Figure(name="controls", title="What is left under the controls", caption=caption, panels=[panel])]


def distance_exhibits(rows: pl.DataFrame) -> list[Exhibit]:
    """The figure and the table that compare same-entity with wrong-entity distances, for each pair of sensors."""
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
    """The figure of one test entity's measured response, each sensor's prediction of it, and a wrong entity's."""
    names = test.tables["entities"]["entity"]
    # Each sensor once, on the two panels in turn.
    shown = [branch for at, branch in enumerate(coordinates) if branch[1] == at // 2 % 2]
    other = coordinates[shown[1]][[(entity + len(names) // 2) % len(names)]]

    def decoded(at: Floats) -> Floats:
        """The standardised responses to the bridge at one coordinate."""
        return bridge.chart.decode(at, len(bridge.queries))[0, bridge.queries]

    curves = {
        ("measured", "truth"): bridge.standardised(test.arrays["responses"][[entity]])[0],
        **{(_label(branch), "subject"): decoded(coordinates[branch][[entity]]) for branch in shown},
        ("a wrong entity", "control"): decoded(other),
    }
    queries = np.array(test.facts["queries"])[bridge.queries].tolist()
    order = sorted(range(len(queries)), key=lambda at: natural(queries[at]))
    by_feature = test.arrays["responses"].shape[2] >= _SPECTRUM_FEATURES
    fullest = int(np.isnan(curves["measured", "truth"]).sum(axis=1).argmin())
    drawn = []
    for (name, role), responses in curves.items():
        values = responses[fullest] if by_feature else responses[order, 0]
        x = evenly_spaced(len(values), _MOST_POINTS)
        drawn.append(series(name, values[x], x, role))
    title, x_axis = (
        (f"Entity {names[entity]}, query {queries[fullest]}", "feature")
        if by_feature
        else (
            f"Entity {names[entity]}, the first feature by name",
            f"query, from {queries[order[0]]} to {queries[order[-1]]}",
        )
    )
    return Figure(
        name="decoded",
        title="One unseen entity",
        caption="The test entity with the median error, as each sensor predicts it from one panel.",
        panels=[Lines(title=title, x_axis=x_axis, axis="standardised response", series=drawn)],
    )
