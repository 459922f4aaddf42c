"""One update of a compiler through the table of the executor, against one through rollouts.

Run it as `python -m benchmarks.beliefs`. It first trains the `oscillator` preset's executor, unless that is cached.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from latentcert.checks.arrays import Bundle
from latentcert.execution.fitting import compiler_training, evidence_units, fit
from latentcert.execution.networks import one_thread
from latentcert.execution.parts import merge_bundles
from latentcert.execution.tabulating import with_table
from latentcert.execution.training import CompilerTraining, Learner, belief_loss, start_of_training
from latentcert.papers import CATALOGUE
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler

TARGET_RATIO, TARGET_ERROR = 15, 0.005


def updater(training: CompilerTraining) -> tuple[Callable[[], float], float, torch.Tensor]:
    """A function that times one update on every training entity; and the loss and gradient at the first weights."""
    loss, count = belief_loss(training, "train", "cpu")
    learner = Learner(start_of_training(training)[0], "cpu", training.rate)

    def update() -> float:
        start = time.perf_counter()
        learner.step(loss(learner.weights, np.arange(count)))
        return time.perf_counter() - start

    first = loss(learner.weights, np.arange(count))
    return update, float(first.detach()), torch.autograd.grad(first, learner.flat)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed updates of each kind, for each modality")
    parser.add_argument("--executor-updates", type=int, default=30_000)
    options = parser.parse_args()

    scheduler = Scheduler(progress=True)
    study = read_study("oscillator", {"protocol.executor_updates": options.executor_updates}, CATALOGUE)
    planned = make_plan(study, scheduler).first_primary
    cell, parts = planned.cell, {part: planned.source.load(part, scheduler) for part in ("train", "dev")}
    train = parts["train"]
    plain = fit(replace(cell, protocol=cell.protocol.model_copy(update={"compiler_updates": 0})), parts, scheduler)
    plain = merge_bundles(plain, Bundle(evidence_units(train)))
    tabled = with_table(plain, train, cell, scheduler)
    table = tabled.facts["table"]
    print(f"Synthetic oscillator, one thread. The table has {table['size']} points an axis.")
    print(f"Table error: {table['error']:.3%} (target: at most {TARGET_ERROR:.1%})")
    if not table["used"]:
        raise SystemExit("No table is accurate enough, so compilers would train through rollouts.")

    with one_thread():
        for number, modality in enumerate(train.facts["modalities"]):
            ways = [compiler_training("full", [number], each, train, parts["dev"], cell) for each in (tabled, plain)]
            (fast, loss, gradient), (slow, true_loss, true_gradient) = map(updater, ways)
            rounds = [(fast(), slow()) for _ in range(options.rounds)]
            quick, rolled = (median(times) for times in zip(*rounds, strict=True))
            print(
                f"{modality}: {quick * 1e3:.1f} ms through the table, {rolled * 1e3:.0f} ms through rollouts: "
                f"{rolled / quick:.0f}x (target: at least {TARGET_RATIO}x). "
                f"The first loss differs by {abs(loss / true_loss - 1):.3%}, "
                f"and its gradient by {float((gradient - true_gradient).norm() / true_gradient.norm()):.2%}."
            )


if __name__ == "__main__":
    main()
