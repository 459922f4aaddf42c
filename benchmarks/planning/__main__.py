"""Train, certify and plan with 36 world models a task: `python -m benchmarks.planning [tasks]`."""

import sys
import tempfile
from typing import Any

import polars as pl
import torch
from joblib import Parallel, delayed
from scipy import stats
from torch import Tensor

import latentcert
from benchmarks.planning.models import RECIPES, STEPS, WorldModel, train
from benchmarks.planning.planner import references, success
from benchmarks.planning.tasks import HORIZON, TASKS, UNSEEN, Task
from benchmarks.timing import hardware, print_table

_EPISODES = 200
_COSTS = {"latent": "the distance in the latent", "state": "the task's own, on the state that a linear probe reads"}
_SUPPORTED = pl.col("verdict") == "SUPPORTED"
_READINGS = {
    "SUPPORTED": _SUPPORTED,
    "and captured ≥ .9": _SUPPORTED & (pl.col("captured") >= 0.9),
}
# Each figure, signed so that more should be better.
_FIGURES = {
    "captured": 1,
    "reach": 1,
    f"latent_error.{HORIZON}": -1,
    "probe.accuracy": 1,
    "training loss": -1,
}


@torch.no_grad()
def plan(task: Task, model: WorldModel) -> dict[str, float]:
    """The planner's probe is its own, fitted on episodes that the certificate never sees."""

    def encode(states: Tensor) -> Tensor:
        return model.encoder(task.observe(states))

    states = task.play(_EPISODES, STEPS)[0].flatten(0, 1)
    h = encode(states)
    centred = (h - h.mean(0)).double()
    gram = centred.T @ centred
    ridge = 1e-4 * gram.trace() / len(gram) * torch.eye(len(gram))
    probe = torch.linalg.solve(gram + ridge, centred.T @ states.double()).float()
    return {
        "state": success(task, encode, model.step, lambda end, goal: task.distance(end @ probe, goal @ probe)),
        "latent": success(task, encode, model.step, lambda end, goal: (end - goal).norm(dim=-1)),
    }


def trial(name: str, number: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(1_000 + number)
    task, recipe = TASKS[name], RECIPES[number]
    model, loss = train(task, recipe)
    states, actions = task.play(_EPISODES, STEPS)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        certificate = latentcert.certify_rollout(
            model.encoder(task.observe(states)),
            actions=actions,
            states=states,
            model=model,
            horizon=HORIZON,
            protocol={"diagnostics": []},
            out=folder,
            record=False,
            progress=False,
        )
    metrics = certificate.metrics | {"training loss": loss}
    found = {"task": name, **vars(recipe), "verdict": str(certificate.verdict), **plan(task, model)}
    return found | {figure: metrics.get(figure) for figure in _FIGURES}


def share(of: pl.Series) -> str:
    return f"{of.sum()} of {len(of)}" + (f" ({of.sum() / len(of):.0%})" if len(of) else "")


def report(models: pl.DataFrame, cost: str) -> None:
    models = models.with_columns(relative=pl.col(cost) / pl.col("simulator"))
    tasks = {name: rows for (name,), rows in models.group_by("task", maintain_order=True)}
    print(f"The planner's cost is {_COSTS[cost]}. The unseen task is {UNSEEN}.\n")
    print_table(
        ["Passes", "Task", "Passes that reach 70%", "Reaching 90% that pass", "Under 50% that pass"],
        (
            [
                reading,
                name,
                share(rows.filter(passes)["relative"] >= 0.7),
                share(rows.filter(pl.col("relative") >= 0.9).select(passes).to_series()),
                share(rows.filter(pl.col("relative") < 0.5).select(passes).to_series()),
            ]
            for reading, passes in _READINGS.items()
            for name, rows in (tasks | {"all": models}).items()
        ),
    )

    def correlation(rows: pl.DataFrame, figure: str) -> str:
        # A figure is absent where a model diverged or could not be judged, which ranks last.
        values = (_FIGURES[figure] * rows[figure].cast(pl.Float64)).fill_null(-float("inf"))
        return f"{stats.spearmanr(values, rows[cost]).statistic:.2f}"

    rows = ([figure, *(correlation(each, figure) for each in tasks.values())] for figure in _FIGURES)
    print_table(["Spearman with success", *tasks], rows)


def main() -> None:
    print(hardware("torch"), end="\n\n")
    names = sys.argv[1:] or list(TASKS)
    known = pl.DataFrame([{"task": name} | references(TASKS[name]) for name in names])
    print_table(known.columns, known.with_columns(pl.exclude("task").round(2)).rows())
    models = pl.DataFrame(Parallel(-1)(delayed(trial)(name, n) for name in names for n in range(len(RECIPES))))
    print_table(models.columns, models.with_columns(pl.col(pl.Float64).round(3)).rows())
    for cost in _COSTS:
        report(models.join(known, on="task", maintain_order="left"), cost)


if __name__ == "__main__":
    main()
