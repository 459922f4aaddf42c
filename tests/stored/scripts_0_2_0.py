"""Users' scripts, as release 0.2.0 ran them to make the fixtures. What they compute must never change.

A user's model enters the digest by its outputs. These work on binary fractions, where every machine is exact.
"""

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, RegressorMixin

import latentcert


def _fraction(values, bits):
    return np.round(values * 2**bits) / 2**bits


def closure_predictor(inputs, **options):
    def predictor(h, action):
        return np.roll(h, action, axis=1)

    with np.load(inputs / "episodes.npz") as episodes:
        return latentcert.certify_closure(
            latentcert.Latents(episodes["latents"], model="ring", site="cells"),
            actions=episodes["actions"],
            states=episodes["states"],
            predictor=predictor,
            title="A ring with its own predictor (synthetic)",
            **options,
        )


def rollout_model(inputs, **options):
    """A frame shows where a puck is, and its speed takes two frames to see."""

    def model(context, actions):
        before, now, frames = context[:, -2, :2], context[:, -1, :2], []
        for push in actions[:, 1:].swapaxes(0, 1):
            before, now = now, _fraction(now - now / 8 + (now - before) / 2 + push / 2, 8)
            frames.append(np.hstack([now, now[:, :1] - now[:, 1:]]))
        return np.stack(frames, axis=1)

    def readout(latents):
        return latents[:, :2] * 2

    with np.load(inputs / "episodes.npz") as episodes:
        return latentcert.certify_rollout(
            episodes["latents"],
            actions=episodes["actions"],
            states=episodes["states"],
            model=model,
            readout=readout,
            history=2,
            horizon=3,
            title="A puck with its own model and readout (synthetic)",
            **options,
        )


def rollout_predictor(inputs, **options):
    """The predictor turns the ring the same way whatever the action."""

    def predictor(h, action):
        return np.roll(h, 1, axis=1)

    with np.load(inputs / "episodes.npz") as episodes:
        return latentcert.certify_rollout(
            episodes["latents"],
            actions=episodes["actions"],
            states=episodes["states"],
            predictor=predictor,
            horizon=2,
            title="A ring whose predictor ignores the action (synthetic)",
            **options,
        )


class Shrunk(RegressorMixin, BaseEstimator):
    """Its parameters enter the digest, and those of scikit-learn's own regressors change with that library."""

    def __init__(self, penalty=1.0):
        self.penalty = penalty

    def fit(self, x, y):
        self.weights_ = _fraction(np.linalg.solve(x.T @ x + self.penalty * np.eye(x.shape[1]), x.T @ y), 10)
        return self

    def predict(self, x):
        return _fraction(np.asarray(x, np.float64), 10) @ self.weights_


def substitution_compiler(inputs, **options):
    with np.load(inputs / "sensors.npz") as sensors:
        return latentcert.certify_substitution(
            dict(sensors), compiler={"tap": Shrunk(0.5)}, title="Bars with their own compiler (synthetic)", **options
        )


class Bilinear:
    def _features(self, observation, action, theta):
        terms = np.column_stack([np.ones(len(theta)), _fraction(theta, 6)])
        given = _fraction(np.hstack([observation, action]), 12)
        return (given[:, :, None] * terms[:, None]).reshape(len(theta), -1)

    def fit(self, observation, action, theta, following):
        self.weights = _fraction(np.linalg.lstsq(self._features(observation, action, theta), following)[0], 10)

    def __call__(self, observation, action, theta):
        return self._features(observation, action, theta) @ self.weights


def execution_executor(inputs, **options):
    tables = {file.stem: pl.read_parquet(file) for file in sorted(inputs.glob("*.parquet"))}
    trajectories, entities = tables.pop("trajectories"), tables.pop("entities")
    protocol = {
        "fit_words": ["heat", "cool", "fan", "heat cool", "cool heat"],
        "dev_words": ["cool fan", "fan cool"],
        "test_words": ["heat fan", "fan heat"],
        "chart_rank": 2,
        "compiler_updates": 10,
        "compiler_rate": 0.01,
        "table_error": 1.0,
    }
    return latentcert.certify_execution(
        trajectories,
        tables,
        entities,
        executor=Bilinear(),
        protocol=protocol,
        title="Ovens with their own executor (synthetic)",
        **options,
    )
