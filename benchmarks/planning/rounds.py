"""In a simulator: how often does a model at the gate pass, and how many problems does a clear case take?"""

import argparse

import gymnasium
import numpy as np
from scipy import stats

from benchmarks.timing import print_table
from latentcert.trajectories.planning.settings import PlanningProtocol
from tests.worlds import judge_planning

# A small search, so that hundreds of studies take minutes.
SEARCH = {"candidates": 8, "elites": 2, "iterations": 2}


class Slider(gymnasium.Env):
    """A point on a line, beside a number that is drawn for each episode and does nothing."""

    def __init__(self):
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None):
        self.place, self.lot = np.random.default_rng(seed).random(2).tolist()
        return np.array([self.place, self.lot]), {}

    def step(self, action):
        self.place += float(action[0])
        return np.array([self.place, self.lot]), 0.0, False, False, {}


def model_that_gains(share):
    """Exact in this share of the episodes, and blind in the rest. So that share is its true `relative`."""

    def model(context, actions):
        exact = context + actions.cumsum(axis=1) * [1, 0]
        return np.where(context[..., 1:] < share, exact, np.random.normal(size=exact.shape))

    return model


def trial(share, seed):
    claims, found, _ = judge_planning(
        simulator=Slider(),
        encoder=np.asarray,
        model=model_that_gains(share),
        goal=0,
        tolerance=0.1,
        horizon=1,
        steps=1,
        samples=1,
        protocol=SEARCH,
        seed=seed,
    )
    return claims["planning"].verdict, found.metrics["problems"]


def fixed_design():
    """The problems with which one look has the power, 80%, that the default rounds have at their last."""
    protocol = PlanningProtocol(early_stop=True)
    one, several = (stats.norm.isf(0.025 / looks) + stats.norm.ppf(0.8) for looks in (1, len(protocol.rounds)))
    return round(protocol.problems * (one / several) ** 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials, rows = parser.parse_args().trials, []
    for share, count in ((0.7, trials), (1.0, trials // 10), (0.3, trials // 10)):
        verdicts, problems = zip(*(trial(share, seed) for seed in range(count)), strict=True)
        rows.append(
            [share, count, verdicts.count("SUPPORTED"), verdicts.count("NOT_SUPPORTED"), f"{np.mean(problems):.0f}"]
        )
    print_table(["True share", "Trials", "SUPPORTED", "NOT_SUPPORTED", "Mean problems"], rows)
    print(f"A fixed design of the same power needs {fixed_design()} problems.")
