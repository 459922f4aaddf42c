"""Users' scripts, as release c2fb6a2 ran them to make the fixtures. What they compute must never change.

A user's model enters the digest by its outputs. These work on binary fractions, where every machine is exact.
"""

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, RegressorMixin

import latentcert


def closure_predictor(inputs, **options):
    def predictor(h, action):
        return np.roll(h, action, axis=1)

    with np.load(inputs / "episodes.npz") as episodes:
        return latentcert.certify_closure(
            episodes["latents"], actions=episodes["actions"], states=episodes["states"], predictor=predictor, **options
        )


def closure_controlled(inputs, **options):
    def predictor(h, action):
        return h - h / 8 + np.tile(action, 3) / 2

    with np.load(inputs / "episodes.npz") as episodes:
        latents = latentcert.Latents(episodes["latents"], model="cart", site="encoder")
        return latentcert.certify_closure(
            latents, actions=episodes["actions"], states=episodes["states"], predictor=predictor, seed=3, **options
        )


class Shrunk(RegressorMixin, BaseEstimator):
    """Its parameters enter the digest, and those of scikit-learn's own regressors change with that library."""

    def __init__(self, penalty=1.0):
        self.penalty = penalty

    def fit(self, x, y):
        self.weights_ = np.linalg.solve(x.T @ x + self.penalty * np.eye(x.shape[1]), x.T @ y)
        return self

    def predict(self, x):
        return x @ self.weights_


def substitution_compiler(inputs, **options):
    with np.load(inputs / "sensors.npz") as sensors:
        return latentcert.certify_substitution(dict(sensors), compiler={"knock": Shrunk(0.5)}, **options)


def _fraction(values, bits):
    return np.round(values * 2**bits) / 2**bits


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
        trajectories, tables, entities, executor=Bilinear(), protocol=protocol, **options
    )
