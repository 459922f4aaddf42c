"""How often substitution gives the right verdict, on synthetic pairs of sensors: `python -m benchmarks.sensors`."""

import argparse
from collections import Counter

from joblib import Parallel, delayed

from benchmarks.sensor_pairs import draw
from benchmarks.timing import print_table
from latentcert.checks.resampling import binomial_interval
from tests.sensors import judge

VERDICTS = ("SUPPORTED", "NOT_SUPPORTED", "UNTESTABLE", "NOT_TESTED")
FIRST_SEED = 8_200_000
"""The rules were frozen before these seeds were drawn. After a change of the rules, take new ones."""


def outcome(seed: int) -> tuple[str, str, str]:
    """The row of the table that a study counts in, its verdict, and its factors."""
    pair = draw(seed)
    verdict = str(judge(**pair.arguments, seed=seed)[0]["substitution"].verdict)
    # Copies make fewer objects than names, so they have a row of their own.
    size = "with copies" if "copies" in pair.factors["confounds"] else f"{pair.factors['entities']:3} entities"
    return f"honest, {size}" if pair.honest else "hollow", verdict, ", ".join(map(str, pair.factors.values()))


def measure(studies: int, jobs: int) -> None:
    """Print each study that gets a wrong verdict, as it comes, and then the rates."""
    seeds, tally = range(FIRST_SEED, FIRST_SEED + studies), Counter[tuple[str, str]]()
    outcomes = Parallel(jobs, return_as="generator")(delayed(outcome)(seed) for seed in seeds)
    for seed, (row, verdict, factors) in zip(seeds, outcomes, strict=True):
        tally[row, verdict] += 1
        if verdict == ("SUPPORTED" if row == "hollow" else "NOT_SUPPORTED"):
            print(f"- {seed}: {row}, {verdict} ({factors})", flush=True)

    def cells(row: str) -> list[str]:
        """A row's number of studies, how many got each verdict, and the rate of passes with its 95% interval."""
        counts = [tally[row, verdict] for verdict in VERDICTS]
        low, high = binomial_interval(counts[0], sum(counts))
        return [row, *map(str, (sum(counts), *counts)), f"{counts[0] / sum(counts):.1%} ({low:.1%} to {high:.1%})"]

    print_table(["Pairs", "Studies", *VERDICTS, "Pass"], map(cells, sorted({row for row, _ in tally})))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1_000)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    measure(given.studies, given.jobs)
