"""What a model answered: the claim `behaviour`, and the choice of a scaffold."""

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.checks.records import Origin

_BY_DEPTH = ("0_actions", "1_action", "2_actions", "3_or_more_actions")


def check_answers(part: Forest, here: Findings) -> None:
    logits = part.bundle.arrays.get("answer_logits")
    if logits is not None and logits.size:
        largest = pl.Series(part.bundle.facts["answers"]).gather(logits.argmax(axis=1))
        here.require(largest.eq_missing(part.table["model_answer"]).all(), "a model_answer is not the largest logit")


def choose_scaffold(train: Forest, dev: Forest) -> str | None:
    part = dev if dev.table.height else train
    names = train.text("tag_scaffold").drop_nulls().unique().sort()
    return max(names, key=lambda name: part.accuracy(np.flatnonzero(part.in_scaffold(name))) or 0.0, default=None)


def behaviour(stage: Stage, cell: Cell, test: Forest) -> None:
    rows = np.flatnonzero(test.plain & test.text("answer").is_not_null().to_numpy())
    if not test.has_answers or not len(rows):
        stage.untestable("behaviour", "accuracy")
        return
    by_depth = pl.Series(_BY_DEPTH).gather(test.depth.clip(max=3))
    conditions = test.text("tag_condition").fill_null(by_depth).gather(rows)
    for condition in conditions.unique().sort():
        accuracy = test.accuracy(rows[(conditions == condition).to_numpy()])
        origin: Origin = "paper" if condition in _BY_DEPTH else "ours"
        stage.measure(f"behaviour.{condition}", accuracy)
        stage.check("behaviour", "accuracy", accuracy, ">=", cell.gates["behaviour"], origin, {"condition": condition})
    stage.measure("behaviour.accuracy", test.accuracy(rows))
    if len(mass := test.text("answer_mass").filter(test.plain).drop_nulls()):
        stage.measure("behaviour.answer_mass", mass.to_numpy().mean())
