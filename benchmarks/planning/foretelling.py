"""Train 27 world models a task, judge each from logs alone, and plan with it in the real simulator."""

import argparse

import joblib
import numpy as np
import polars as pl
import torch
from scipy import stats

import latentcert
from benchmarks.planning.models import RECIPES, train
from benchmarks.planning.tasks import SEEN, UNSEEN, task
from benchmarks.planning.truth import baselines, real_outcome
from benchmarks.timing import hardware, print_table
from tests.worlds import judge_planning

EPISODES = 300
# Each rival figure, signed so that more should be better.
_RIVALS = {"captured": 1, "latent error": -1, "training loss": -1}


def logged(name, network):
    """The arguments that rollout and planning share, and those of planning alone. Every model gets the same log."""
    simulated, rng = task(name), np.random.default_rng(4)
    states, actions = simulated.play(rng, EPISODES)
    latents, lengths = network.encoder(torch.as_tensor(simulated.sensor()(rng, states))), simulated.lengths(states)
    shared = {"representations": latents, "actions": actions, "states": states, "lengths": lengths, "model": network}
    if simulated.goal:
        own = {"goal": simulated.goal, "tolerance": simulated.tolerance}
    else:
        alive = simulated.alive(states)
        own = {"rewards": 1.0 * alive[:, 1:], "terminated": ~alive.all(1), "reward_model": network.reward}
    return shared | {"horizon": simulated.horizon}, own


def trained(name, number):
    """A model, and all that is known of it without the planning certificate."""
    network, loss = train(task(name), RECIPES[number], number)
    rollout, horizon = latentcert.score_rollout(**logged(name, network)[0], record=False), task(name).horizon
    (_, _, reference, blind), real = baselines(name), real_outcome(name, network)
    return network, {
        "real": real,
        "real relative": (real - blind) / (reference - blind),
        "captured": rollout.metrics.get("captured"),
        "latent error": rollout.metrics.get(f"latent_error.{horizon}"),
        "training loss": loss,
    }


def trial(name, number, memory):
    torch.set_num_threads(1)
    network, known = memory.cache(trained)(name, number)
    shared, own = logged(name, network)
    claims, found, _ = judge_planning(**shared, **own)
    metrics = found.metrics
    # A return is put on the scale of a success rate, as a share of the most that an attempt can earn.
    scale = 1 if task(name).goal else 2 * task(name).horizon
    found = {"task": name, "model": number, "verdict": str(claims["planning"].verdict)}
    found |= {"accepted": claims["stand_in"].verdict == "SUPPORTED", "relative": metrics["relative"]}
    return (
        found
        | known
        | {"foretold": metrics.get("success", metrics.get("return")) / scale, "real": known["real"] / scale}
    )


def share(of):
    return f"{of.sum()} of {len(of)}"


def spearman(rows, figure, sign=1, truth="real relative"):
    # A figure is absent where a model diverged or could not be judged, which ranks last.
    values = (sign * rows[figure].cast(pl.Float64)).fill_null(-np.inf)
    return f"{stats.spearmanr(values, rows[truth]).statistic:.2f}"


def report(models):
    groups = {name: rows for (name,), rows in models.group_by("task", maintain_order=True)}
    groups |= {name: models.filter(pl.col("task").is_in(tasks)) for name, tasks in (("seen", SEEN), ("unseen", UNSEEN))}
    passes, real = pl.col("verdict") == "SUPPORTED", pl.col("real relative")
    print_table(
        [
            "Task",
            "Stand-in accepted",
            "Passes that reach 70%",
            "Reaching 90% that pass, where accepted",
            "Refusals that reach 90%",
            "Mean miss",
            "Spearman",
            *_RIVALS,
        ],
        (
            [
                name,
                share(rows["accepted"]),
                share(rows.filter(passes)["real relative"] >= 0.7),
                share(rows.filter(real >= 0.9, "accepted").select(passes).to_series()),
                share(rows.filter(verdict="NOT_SUPPORTED")["real relative"] >= 0.9),
                f"{(rows['foretold'] - rows['real']).abs().mean():.3f}",
                spearman(rows, "relative"),
                *(spearman(rows, *each) for each in _RIVALS.items()),
            ]
            for name, rows in groups.items()
            if rows.height
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*SEEN, *UNSEEN])
    parser.add_argument("--keep", help="A folder in which the trained models and their real success are kept.")
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    print(hardware("torch"), end="\n\n")
    kept, trials = (
        joblib.Memory(given.keep, verbose=0),
        [(name, n) for name in given.tasks for n in range(len(RECIPES))],
    )
    results = pl.DataFrame(joblib.Parallel(given.jobs)(joblib.delayed(trial)(*each, kept) for each in trials))
    print_table(results.columns, results.with_columns(pl.col(pl.Float64).round(3)).rows())
    report(results)
