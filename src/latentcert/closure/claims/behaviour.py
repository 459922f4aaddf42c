"""`behaviour`: does the model itself give the right answers?"""

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check, untestable
from latentcert.closure.settings import ClosureCell
from latentcert.dynamics.forest import SCAFFOLD, Forest
from latentcert.schema.base import Array

_CONDITION = "tag_condition"
_DEPTHS = ("0_actions", "1_action", "2_actions", "3_or_more_actions")


def answers(forest: Forest) -> bool:
    return forest.has("answer") and forest.has("model_answer")


def accuracy(forest: Forest, rows: Array) -> float | None:
    """Over those of the rows that have a right answer."""
    asked = forest.table.select("answer", "model_answer")[rows].drop_nulls("answer")
    return float(asked["answer"].eq_missing(asked["model_answer"]).to_numpy().mean()) if asked.height else None


def scaffold_accuracies(forest: Forest) -> dict[str, float]:
    if not forest.has(SCAFFOLD):
        return {}
    tags = forest.table[SCAFFOLD]
    return {
        name: (accuracy(forest, tags.eq_missing(name).arg_true().to_numpy()) if answers(forest) else None) or 0.0
        for name in tags.drop_nulls().unique().sort()
    }


def best_scaffold(dev: Forest) -> str | None:
    """The wording of inverse prompts that the model answers best; the first of a tie."""
    scores = scaffold_accuracies(dev)
    return max(scores, key=scores.__getitem__, default=None)


def _conditions(forest: Forest) -> pl.Series:
    if forest.has(_CONDITION):
        return forest.table[_CONDITION]
    return pl.Series(_DEPTHS).gather(forest.depths(len(_DEPTHS) - 1))


def behaviour_checks(cell: ClosureCell, held: Forest) -> ChecksAndMetrics:
    if not answers(held) or not held.table["answer"].count():
        lacks = "No model answered. Give a causal model prompts and answers, or add answer and model_answer."
        return [untestable("accuracy", lacks)], {}
    conditions = _conditions(held)
    checks = []
    metrics: Metrics = {"behaviour.accuracy": accuracy(held, np.flatnonzero(held.ordinary))}
    for name in conditions.filter(held.ordinary).drop_nulls().unique().sort():
        score = accuracy(held, np.flatnonzero(conditions.eq_missing(name).to_numpy() & held.ordinary))
        metrics[f"behaviour.{name}"] = score
        checks.append(
            check(
                "accuracy",
                score,
                ">=",
                cell.gates.behaviour,
                origin="paper" if name in _DEPTHS else "ours",
                scope={"condition": name},
                measure="accuracy",
                form="percent",
                fails=f'The model itself does not answer well enough in the condition "{name}"',
                advice="Try a stronger model, or for prompts a few-shot prefix.",
                lacks=f'No test prompt in the condition "{name}" has an answer. Fill them in.',
            )
        )
    if held.has("answer_mass") and len(mass := held.table["answer_mass"].filter(held.ordinary).drop_nulls()):
        metrics["behaviour.answer_mass"] = float(mass.to_numpy().mean())
    return checks, metrics
