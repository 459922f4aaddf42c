"""How often each certificate gives the right verdict, on the synthetic families of `tests/families.py`."""

import math
from collections import Counter

import numpy as np
from joblib import Parallel, delayed

from benchmarks.timing import print_table
from latentcert.checks.resampling import binomial_interval
from tests.families import FAMILIES, MUST_NEVER_PASS_IN_A_SUBSPACE, without_predictor
from tests.worlds import judge_closure, judge_rollout

IN_A_SUBSPACE = "closure in the closed subspace"
JUDGES = {
    "closure": judge_closure,
    "rollout": judge_rollout,
    IN_A_SUBSPACE: lambda data, seed: judge_closure(
        without_predictor(data), seed=seed, protocol={"subspace": "closed"}
    ),
}
NULL_TRIALS, POWER_SEEDS = 1_000, 20
# The tests use the seeds under this, and the rules were written with those in view.
FIRST_SEED = 2_000


def verdict(certificate: str, name: str, seed: int) -> str:
    claims, _, _ = JUDGES[certificate](FAMILIES[name].make(np.random.default_rng(seed)), seed=seed)
    return str(list(claims.values())[-1].verdict)


def measure(certificate: str, names: list[str], deserving: bool) -> None:
    seeds = range(FIRST_SEED, FIRST_SEED + (POWER_SEEDS if deserving else math.ceil(NULL_TRIALS / len(names))))
    with Parallel(-1) as parallel:
        counts = {name: Counter(parallel(delayed(verdict)(certificate, name, s) for s in seeds)) for name in names}
    verdicts = ("SUPPORTED", "NOT_SUPPORTED", "UNTESTABLE", "NOT_TESTED")
    title = f"{certificate}: {'should' if deserving else 'must never'} pass"
    print_table([title, *verdicts], ([name, *(count[v] for v in verdicts)] for name, count in counts.items()))
    passes, trials = sum(count["SUPPORTED"] for count in counts.values()), len(names) * len(seeds)
    low, high = binomial_interval(passes, trials)
    print(f"{passes} of {trials} trials over {len(names)} families pass (95% interval {low:.2%} to {high:.2%}).\n")


if __name__ == "__main__":
    for certificate in ("closure", "rollout"):
        for deserving in (False, True):
            measure(
                certificate,
                [n for n, family in FAMILIES.items() if getattr(family, certificate) is deserving],
                deserving,
            )
    measure(IN_A_SUBSPACE, MUST_NEVER_PASS_IN_A_SUBSPACE, deserving=False)
