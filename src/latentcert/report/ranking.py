"""A ranking of models as a report shows it: one figure, and two tables."""

import re
from collections.abc import Sequence

import polars as pl

from latentcert.checks.exhibits import Dots, Figure, Lines, Series, Table
from latentcert.checks.reasons import number
from latentcert.stored.records import RankedModel, ranking_frame

_FIGURES = {
    "planning": ("share of the reference's gain", "1 is as good as the true dynamics, and 0 as a blind planner."),
    "state": ("skill", "Skill is 1 for exact predictions of the state, and 0 for staying put."),
}
_LOWEST_DRAWN = -1.0
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:[kKM](?![A-Za-z]))?)")
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6}


def ranking_figure(ranking: Sequence[RankedModel], certificate: str) -> Figure:
    """Each model's figure with its interval, against the training step where the names give one."""
    axis, meaning = _FIGURES["planning" if certificate == "planning" else "state"]
    counted, steps = training_steps([each.model for each in ranking])
    models = sorted(ranking, key=lambda each: steps[each.model]) if steps else list(ranking)
    x = [steps[each.model] for each in models] if steps else []
    # On a curve every model is joined to the next, and the tied ones are drawn over them.
    lowest = min(_LOWEST_DRAWN, 4 * (ranking[0].value or 0.0))  # One that diverged must not flatten the others.
    tied = [each.tied_with_best for each in models]
    others = _series(
        "all models" if steps else "the others", models, [bool(steps) or not each for each in tied], x, lowest
    )
    both = _series("tied with the best", models, tied, x, lowest), others.model_copy(update={"role": "control"})
    drawn = [each for each in both if any(value is not None for value in each.values)]
    if steps:
        is_geometric = len(x) > 2 and x[0] > 0 and x[len(x) // 2] < x[-1] / 10
        panel: Lines | Dots = Lines(x_axis=counted, axis=axis, series=drawn, log_x=is_geometric)
    else:
        panel = Dots(axis=axis, categories=[each.model for each in models], series=drawn)
    caption = f"{meaning} The bars hold for all the models together, 95% of the time. Ties go by paired differences."
    if any((each.low or 0) < lowest for each in models):
        caption += f" What is under {number(lowest)} is drawn there."
    return Figure(name="ranking", title="The models", caption=caption, panels=[panel])


def ranking_tables(ranking: Sequence[RankedModel]) -> list[Table]:
    """The models, best first: one table with their figures and paired differences, and one with their reasons."""
    tied = pl.when("tied_with_best").then(pl.lit("yes")).otherwise(pl.lit("no"))
    frame = ranking_frame(ranking, whole=True).with_columns(tied_with_best=tied)
    paired = "Each difference is from the first model, on the same episodes or problems."
    tables = {
        ("ranking", "Ranking", paired): frame.drop("reason"),
        ("ranking-reasons", "Each model's reason", ""): frame.select("model", "verdict", "reason"),
    }
    return [
        Table(name=name, title=title, caption=caption, columns=rows.columns, rows=[*map(list, rows.rows())])
        for (name, title, caption), rows in tables.items()
    ]


def training_steps(names: Sequence[str]) -> tuple[str, dict[str, float]]:
    """What the names count, and each one's count, if they differ in one number alone. Otherwise there are none."""
    pieces = list(zip(*(_NUMBER.split(name) for name in names), strict=False))
    varying = [place for place, each in enumerate(pieces) if len(set(each)) > 1]
    if len({len(_NUMBER.split(name)) for name in names}) > 1 or len(varying) != 1 or varying[0] % 2 == 0:
        return "", {}
    counts = [float(text.rstrip("kKM")) * _MULTIPLES.get(text[-1], 1) for text in pieces[varying[0]]]
    word = re.split(r"[\W_]+", pieces[varying[0] - 1][0].rstrip("_-=/ "))[-1]
    return word if len(word) > 1 else "training step", dict(zip(names, counts, strict=True))


def _series(name: str, models: Sequence[RankedModel], shown: Sequence[bool], x: list[float], lowest: float) -> Series:
    """The figures and intervals of the models that are `shown`, with a gap for each of the others."""
    values, low, high = (
        [
            max(figure, lowest) if is_shown and (figure := getattr(each, end)) is not None else None
            for each, is_shown in zip(models, shown, strict=True)
        ]
        for end in ("value", "low", "high")
    )
    return Series(name=name, values=values, low=low, high=high, x=x)
