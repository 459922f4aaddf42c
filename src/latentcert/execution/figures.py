"""The figures and tables of an execution report."""

from collections.abc import Mapping, Sequence

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, finite
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Lines, Panel, Table, dots, series
from latentcert.checks.resampling import evenly_spaced
from latentcert.execution.parts import Script, attribute_names, reverse_pairs
from latentcert.execution.settings import ExecutionCell

Metrics = Mapping[str, float | None]
WORD_SETS = {"fit": "fitting words", "dev": "development words", "test": "test words"}
_MOST_OBSERVABLES, _MOST_POINTS = 3, 200
_LABELS = {
    "prior": "population prior",
    "diagonal": "diagonal, fused",
    "point": "points, averaged",
    "wrong": "fused with a wrong entity",
    "direct": "direct, no chart",
}
_COLUMNS = {"energy": "energy score", "nmse": "NMSE", "commutator": "commutator error"}


def budget_lines(title: str, curves: Mapping[str, Mapping[int, float | None]], gate: float) -> Lines:
    """For each curve, updates → oracle NMSE."""
    drawn = [series(name, curve.values(), curve) for name, curve in curves.items()]
    gates = [Gate(label="gate", value=gate)]
    return Lines(
        title=title, x_axis="executor updates", axis="oracle NMSE", series=drawn, gates=gates, log_x=True, log=True
    )


def oracle(cell: ExecutionCell, checkpoints: Sequence[tuple[int, float | None]], metrics: Metrics) -> Figure:
    shown = [name for name in WORD_SETS if f"oracle.nmse.{name}" in metrics]
    values = {
        label: [metrics.get(f"oracle.{baseline}.{name}") for name in shown]
        for baseline, label in (("blind", "against the entity-blind mean"), ("centre", "against the chart's centre"))
    }
    errors = dots("oracle NMSE", [WORD_SETS[n] for n in shown], values, cell.gates.oracle_nmse, "The chosen executor")
    panels: list[Panel] = [errors.model_copy(update={"log": True})]
    if len(checkpoints) > 1:
        panels.append(budget_lines("Its checkpoints", {WORD_SETS["dev"]: dict(checkpoints)}, cell.gates.oracle_nmse))
    caption = (
        "The executor is given each held-out entity's exact coordinate. Unless it is under the gate, "
        "nothing that is executed through it is evidence about the sensors."
    )
    return Figure(name="oracle", title="Does the instrument work?", caption=caption, panels=panels)


def _label(row: str) -> str:
    return f"{row.removeprefix('modality.')} alone" if row.startswith("modality.") else _LABELS.get(row, row)


def comparison(rows: Sequence[str], metrics: Metrics, split: str) -> list[Exhibit]:
    title = f"Beliefs and controls on the {WORD_SETS[split]}"
    caption = (
        "Lower is better. NMSE is that of the belief's mean response, relative to the prior's. "
        "A commutator error of 1 is that of predicting no effect of order. The direct network enters no check."
    )
    labels = [_label(row) for row in rows]
    values = {name: [finite(metrics.get(f"{name}.{row}")) for row in rows] for name in _COLUMNS}
    drawn = [dots(axis, labels, {axis: values[name]}) for name, axis in _COLUMNS.items()]
    panels: list[Panel] = [panel.model_copy(update={"log": True}) for panel in drawn if panel.series]
    cells = [list(line) for line in zip(labels, *values.values(), strict=True)]
    return [
        Table(name="belief-scores", title=title, caption=caption, columns=["belief", *_COLUMNS.values()], rows=cells),
        Figure(name="beliefs", title="The same scores, on log scales", caption="Lower is better.", panels=panels),
    ]


def trajectories(part: Bundle, script: Script, true: Floats, predicted: Floats, errors: Floats) -> Figure:
    entity, observables = int(np.argsort(errors, kind="stable")[len(errors) // 2]), part.facts["observables"]
    pairs = reverse_pairs(script.words)
    panels: list[Panel] = []
    for column, observable in enumerate(observables[:_MOST_OBSERVABLES]):
        drawn = []
        for word in pairs[0] if pairs else script.words[:2]:
            for name, responses, role in (("measured", true, "truth"), ("predicted", predicted, "subject")):
                values = script.readout(responses[entity], word)[column :: len(observables)]
                steps = evenly_spaced(len(values), _MOST_POINTS)
                drawn.append(series(f"{word}, {name}", values[steps], steps + 1, role))
        panels.append(Lines(title=observable, x_axis="readout step", axis="standardised", series=drawn))
    name = part.tables["entities"]["entity"][entity]
    caption = f'The held-out entity with the median fused score, "{name}", and the mean response of its fused belief.'
    if len(observables) > _MOST_OBSERVABLES:
        caption += f" These are the first {_MOST_OBSERVABLES} of {len(observables)} observables."
    return Figure(name="trajectories", title="True and predicted readouts", caption=caption, panels=panels)


def probes(test: Bundle, metrics: Metrics, gate: float) -> list[Exhibit]:
    names = attribute_names(test.tables["entities"])
    sources = ["together", *(f"modality.{name}" for name in test.facts["modalities"])]
    values = {_label(source): [metrics.get(f"probe.{source}.{name}") for name in names] for source in sources}
    panel = dots("R² on test entities", names, values, gate)
    caption = (
        "Linear probes of the compilers' GRU states. Reading an attribute is the first rung, and implies no other."
    )
    return (
        [Figure(name="attributes", title="Attribute access", caption=caption, panels=[panel])] if panel.series else []
    )
