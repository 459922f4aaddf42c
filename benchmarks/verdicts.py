"""How often rollout gives the right verdict, on synthetic studies from two generators that know the true answer."""

import argparse
from collections import Counter

from joblib import Parallel, delayed

from benchmarks import other_worlds, worlds
from benchmarks.timing import print_table
from latentcert import InputError
from latentcert.checks.resampling import binomial_interval
from tests.worlds import judge_rollout

GENERATORS = {"worlds": worlds.draw, "other_worlds": other_worlds.draw}
VERDICTS = ("SUPPORTED", "NOT_SUPPORTED", "UNTESTABLE", "refused")
# The tests use seeds under this, and the rules were written with some of those in view.
FIRST_SEED = 15_000_000


def outcome(generator: str, seed: int) -> tuple[str | None, str, str]:
    """A study's true answer, its verdict, and its factors. One that is neither right nor wrong is not judged."""
    study = GENERATORS[generator](seed)
    try:
        verdict = str(judge_rollout(study.arguments)[0]["rollout"].verdict) if study.truth else ""
    except InputError:  # A variable that respawns can look like episodes that run together.
        verdict = "refused"
    return study.truth, verdict, ", ".join(map(str, study.factors.values()))


def measure(generator: str, studies: int, jobs: int) -> None:
    """Print each study that does not get the verdict that it deserves, as it comes, and then the rates."""
    seeds, tally = range(FIRST_SEED, FIRST_SEED + studies), Counter[tuple[str | None, str]]()
    outcomes = Parallel(jobs, return_as="generator")(delayed(outcome)(generator, seed) for seed in seeds)
    for seed, (truth, verdict, factors) in zip(seeds, outcomes, strict=True):
        tally[truth, verdict] += 1
        if truth and verdict != {"right": "SUPPORTED", "wrong": "NOT_SUPPORTED"}[truth]:
            print(f"- {seed}: {truth}, {verdict} ({factors})", flush=True)
        if tally.total() % 100 == 0:
            print(f"After {tally.total()}: {dict(tally)}", flush=True)

    def share(truth: str, verdict: str) -> str:
        """How many of the right or wrong models got a verdict, with the 95% interval of that rate."""
        trials = sum(number for (each, _), number in tally.items() if each == truth)
        low, high = binomial_interval(tally[truth, verdict], trials)
        return f"{tally[truth, verdict]} of {trials}, {tally[truth, verdict] / trials:.1%} ({low:.1%} to {high:.1%})"

    print_table([generator, *VERDICTS], ([truth, *(share(truth, v) for v in VERDICTS)] for truth in ("right", "wrong")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generator", choices=GENERATORS)
    parser.add_argument("--studies", type=int, default=2_000)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    for name in [given.generator] if given.generator else GENERATORS:
        measure(name, given.studies, given.jobs)
