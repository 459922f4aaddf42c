"""Choosing action maps against scikit-learn and himalaya: `python -m benchmarks.maps`.

The actions share their sources, so every peer gets their targets side by side and decomposes the sources once.
"""

import argparse
from dataclasses import dataclass
from functools import partial

import numpy as np
import sklearn.linear_model
from himalaya.kernel_ridge import KernelRidgeCV
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from benchmarks.timing import Laps, hardware, print_race
from latentcert.checks.arrays import Floats
from latentcert.checks.ridge import PENALTIES, Rank, Ridge, first_best
from latentcert.checks.spectrum import Matrix, Spectrum

ACTIONS, TRAIN, DEV, WIDTH = 5, 500, 100, 2560
RANKS = (1, 4, 16, 64, None)
OURS = "latentcert"


@dataclass(frozen=True)
class Problem:
    sources: Floats
    """(rows, width), the training rows first."""
    targets: Floats
    """(rows, actions × width)"""
    alphas: Floats
    """Our penalties, in the peers' absolute units."""


@dataclass(frozen=True)
class Choice:
    errors: Floats
    """(actions, penalties, ranks), on `dev`."""
    predicted: Floats
    """(dev rows, actions × width), by each action's best map."""


def make_problem() -> Problem:
    """Sources whose variances fall as a power, as activations' do, and noisy maps of rank 16."""
    rng = np.random.default_rng(0)
    sources = rng.standard_normal((TRAIN + DEV, WIDTH)) * np.arange(1, WIDTH + 1) ** -0.75 + rng.standard_normal(WIDTH)
    maps = [rng.standard_normal((WIDTH, 16)) @ rng.standard_normal((16, WIDTH)) for _ in range(ACTIONS)]
    targets = sources @ np.hstack(maps) + 6 * rng.standard_normal((TRAIN + DEV, ACTIONS * WIDTH))
    return Problem(sources, targets, np.array(PENALTIES) * Spectrum.of(Matrix.of(sources[:TRAIN])).scale)


def ours(problem: Problem, ranks: tuple[Rank, ...]) -> Choice:
    spectrum, dev = Spectrum.of(Matrix.of(problem.sources[:TRAIN])), problem.sources[TRAIN:]
    errors, predicted = [], []
    for targets in np.hsplit(problem.targets, ACTIONS):
        ridge = Ridge.of(spectrum, Matrix.of(targets[:TRAIN]))
        errors.append(ridge.squared_errors(dev, targets[TRAIN:], PENALTIES, ranks).mean(axis=-1))
        penalty, rank = first_best(errors[-1])
        predicted.append(ridge.fit(PENALTIES[penalty], ranks[rank])(dev))
    return Choice(np.array(errors), np.hstack(predicted))


def ridge_and_svd(problem: Problem) -> Choice:
    """One fit a penalty, and one randomised SVD of each action's fitted values for all the ranks."""
    errors = np.full((ACTIONS, len(PENALTIES), len(RANKS)), np.inf)
    best = [np.empty(0)] * ACTIONS
    for row, alpha in enumerate(problem.alphas):
        model = sklearn.linear_model.Ridge(alpha).fit(problem.sources[:TRAIN], problem.targets[:TRAIN])
        pairs = zip(
            np.hsplit(model.predict(problem.sources), ACTIONS), np.hsplit(problem.targets, ACTIONS), strict=True
        )
        for action, (fitted, targets) in enumerate(pairs):
            mean = fitted[:TRAIN].mean(axis=0)
            directions = randomized_svd(fitted[:TRAIN] - mean, max(filter(None, RANKS)), random_state=0)[2]
            along = (fitted[TRAIN:] - mean) @ directions.T
            for column, rank in enumerate(RANKS):
                predicted = along[:, :rank] @ directions[:rank] + mean if rank else fitted[TRAIN:]
                error = np.square(predicted - targets[TRAIN:]).sum(axis=1).mean()
                if error < errors[action].min():
                    best[action] = predicted
                errors[action, row, column] = error
    return Choice(errors, np.hstack(best))


def ridge_cv(problem: Problem) -> tuple[float, Floats]:
    """Its fast path, which chooses by leaving one training row out. Given a `dev` split, it refits every penalty."""
    model = sklearn.linear_model.RidgeCV(problem.alphas).fit(problem.sources[:TRAIN], problem.targets[:TRAIN])
    return model.alpha_, model.predict(problem.sources[TRAIN:])


def himalaya(problem: Problem) -> tuple[float, Floats]:
    """Its kernel solver, which it advises for wide data. It chooses on `dev`, and then refits on all the rows."""
    split = [(np.arange(TRAIN), np.arange(TRAIN, TRAIN + DEV))]
    model = KernelRidgeCV(problem.alphas, cv=split, fit_intercept=True, solver_params={"local_alpha": False})
    model.fit(problem.sources, problem.targets)
    return model.best_alphas_[0], model.predict(problem.sources[TRAIN:])


def _assert_near(got: Floats, wanted: Floats, tolerance: float) -> None:
    distance = np.linalg.norm(got - wanted) / np.linalg.norm(wanted - wanted.mean(axis=0))
    assert distance < tolerance, distance


def race_grid(problem: Problem, rounds: int) -> None:
    laps, peer = Laps(), "Ridge with randomised SVD"
    for _ in range(rounds):
        found = laps.round({OURS: partial(ours, problem, RANKS), peer: partial(ridge_and_svd, problem)})
        # A randomised SVD is inexact among the directions of noise, whose variances are nearly tied.
        np.testing.assert_allclose(found[peer].errors, found[OURS].errors, rtol=1e-2)
        assert list(map(first_best, found[peer].errors)) == list(map(first_best, found[OURS].errors))
        _assert_near(found[peer].predicted, found[OURS].predicted, 1e-2)
    print(f"{len(PENALTIES)} penalties × {len(RANKS)} ranks. Both choose the same maps; their errors agree to 1%.\n")
    print_race(laps, OURS)


def race_penalties(problem: Problem, rounds: int) -> None:
    laps = Laps()
    peers = {"RidgeCV": (ridge_cv, TRAIN), "himalaya": (himalaya, TRAIN + DEV)}
    for _ in range(rounds):
        choice = laps.time(OURS, partial(ours, problem, (None,)))
        found = laps.round({name: partial(peer, problem) for name, (peer, _) in peers.items()})
    np.testing.assert_allclose(found["himalaya"][0], problem.alphas[choice.errors.sum(axis=(0, 2)).argmin()])
    for name, (alpha, predicted) in found.items():
        rows = slice(peers[name][1])
        ridge = Ridge.of(Spectrum.of(Matrix.of(problem.sources[rows])), Matrix.of(problem.targets[rows]))
        _assert_near(predicted, ridge.fit(alpha / ridge.spectrum.scale)(problem.sources[TRAIN:]), 1e-6)
    print("The penalties alone. At its chosen penalty, each peer predicts what we do, to 1e-6.\n")
    print_race(laps, OURS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    print(f"{ACTIONS} actions at {TRAIN} × {WIDTH:,} in float64, chosen on {DEV} rows; one thread; {rounds} rounds.")
    print(hardware("numpy", "scikit-learn", "himalaya"), end="\n\n")
    with threadpool_limits(1):
        problem = make_problem()
        race_grid(problem, rounds)
        race_penalties(problem, rounds)


if __name__ == "__main__":
    main()
