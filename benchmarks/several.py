"""Several synthetic models in one study: how often the ranking and the verdicts are right, and what the study costs."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed

import latentcert
from benchmarks.timing import hardware, measure, print_table
from latentcert.checks.resampling import binomial_interval
from tests.several import Drift, askew

MODELS = 20
FIRST_SEED = 7_000_000
MISSES = 0.52 + 0.002 * np.arange(MODELS)
"""The share of the actions' effect that each model misses. The gate allows half, so all are wrong, and barely apart."""

# Each runs in a process of its own. A checkpoint has latents of its own, and 64 MB of weights that do nothing.
_STUDIES = """
import sys, functools, numpy as np, latentcert
sys.path.insert(0, {root!r})
from tests.several import Drift
world = Drift.of(episodes=200, frames=30, width=192)
gains = {{f"e{{10 * n}}": gain for n, gain in enumerate(np.linspace({lowest}, 1, {models}), start=1)}}
def latents(name):
    return world.latents(scale=1 + gains[name]).astype(np.float32)
def model(name):
    weights, step = np.ones(2**23), world.predictor(gains[name], scale=1 + gains[name])
    return lambda h, action: weights[0] * step(h, action)
each = lambda load: {{name: functools.partial(load, name) for name in gains}}
options = dict(**world.log, progress=False, record=False)
if {together}:
    made = latentcert.certify_rollout(each(latents), predictor=each(model), **options)
    assert made.ranking()["value"].null_count() == 0
else:
    for name in gains:
        latentcert.certify_rollout(latents(name), predictor=model(name), **options)
"""


def trial(seed: int) -> tuple[bool, bool, int, bool]:
    """Whether the truly best is tied with the best, and is first; how many are tied; and whether any model passes."""
    world, rng = Drift.of(seed, episodes=60, frames=6), np.random.default_rng([seed, 1])
    models = {f"m{place}": world.predictor(askew(MISSES[place], rng)) for place in rng.permutation(MODELS)}
    ranking = latentcert.score_rollout(
        world.latents(), **world.log, predictor=models, horizon=1, record=False
    ).ranking()
    tied = ranking.filter("tied_with_best")["model"]
    return "m0" in tied, ranking["model"][0] == "m0", len(tied), "SUPPORTED" in ranking["verdict"]


def rates(trials: int, jobs: int) -> None:
    """Print how often the truly best model is kept, and how often a wrong one passes."""
    tally = Counter[str]()
    for kept, first, tied, passed in Parallel(jobs, return_as="generator")(
        delayed(trial)(FIRST_SEED + number) for number in range(trials)
    ):
        tally.update({"trials": 1, "best is tied": kept, "best is first": first, "any passes": passed, "tied": tied})
        if tally["trials"] % 25 == 0:
            print(dict(tally), flush=True)
    rows = [
        [name, f"{tally[name]} of {trials}", "{:.1%} to {:.1%}".format(*binomial_interval(tally[name], trials))]
        for name in ("best is tied", "best is first", "any passes")
    ]
    print_table(["", "Trials", "95% interval"], [*rows, ["mean number tied", f"{tally['tied'] / trials:.1f}", ""]])


def costs() -> None:
    """Print the time and memory of one study of 20 checkpoints, beside 20 studies of one."""
    print(hardware("numpy"), "\n")
    rows = []
    for name, lowest in (("From bad to right", 0.05), ("All nearly right", 0.85)):
        spent = []
        for models, together in ((MODELS, True), (MODELS, False), (1, False)):
            script = _STUDIES.format(
                root=str(Path(__file__).parents[1]), lowest=lowest, models=models, together=together
            )
            with tempfile.TemporaryDirectory() as folder:
                spent.append(measure(Path(folder), "-c", script))
        (seconds, peak), (apart, _), (_, alone) = spent
        rows.append([name, f"{seconds:.0f} s", f"{seconds / apart:.2f}×", f"{peak:.2f} GB", f"{peak / alone:.2f}×"])
    print_table(["Checkpoints", "One study", "Over 20 studies", "Peak", "Over one model's study"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("rates", "costs"))
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    if given.only != "rates":
        costs()
    if given.only != "costs":
        rates(given.trials, given.jobs)
