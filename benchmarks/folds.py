"""How often five folds pass synthetic sensors, related or not: `python -m benchmarks.folds`.

Folds share training entities, so their pooled test is not exact, and its rate of false passes has to be measured.
"""

import numpy as np
from joblib import Parallel, delayed

from benchmarks.timing import print_table
from benchmarks.verdicts import FIRST_SEED, NULL_TRIALS, POWER_SEEDS
from tests.sensors import judge, related, unrelated

_SIZES = (20, 30, 100)


def passes(shared: bool, count: int, seed: int) -> bool:
    modalities = (related if shared else unrelated)(np.random.default_rng(seed), count)
    return judge(modalities, seed=seed, protocol={"folds": 5})[0]["substitution"].verdict == "SUPPORTED"


if __name__ == "__main__":
    with Parallel(-1) as parallel:

        def rate(shared: bool, count: int, trials: int) -> str:
            seeds = range(FIRST_SEED, FIRST_SEED + trials)
            return f"{sum(parallel(delayed(passes)(shared, count, seed) for seed in seeds))} of {trials}"

        rows = ([count, rate(False, count, NULL_TRIALS), rate(True, count, POWER_SEEDS)] for count in _SIZES)
        print_table(["Entities", "Unrelated sensors pass", "Related sensors pass"], rows)
