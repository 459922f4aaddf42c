"""The state's variables and its linear probes, against scikit-learn."""

import numpy as np
import polars as pl
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.state import UNSEEN, State, Variable
from latentcert.trajectories.probes import Candidates, read_state
from latentcert.trajectories.space import Space

NUMBER = State((Variable("state_x", changes=True),))
LABEL = State((Variable("state", ["a", "b", "c"], changes=True),))


def test_variables_are_told_apart_by_how_they_change():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(3000)
    table = pl.DataFrame(
        {
            "state_a": np.cumsum(noise),
            "state_b": noise,
            "state_c": np.full(3000, 0.1),
            "state_d": ["on", "off", "off"] * 1000,
        }
    )
    rows = np.arange(3000)
    state = State.of(
        table, rows, np.column_stack([rows[:-1], rows[1:]]), np.column_stack([rows[:-2], rows[1:-1], rows[2:]])
    )
    assert [v.lasting for v in state][:2] == pytest.approx([1, 0], abs=0.05)
    assert [v.changes for v in state] == [True, True, False, True]
    assert (state.variables[3].labels, state.variables[3].commonest) == (["off", "on"], 0)
    assert state.encode(table.head(1).with_columns(state_d=pl.lit("new")))[0, 3] == UNSEEN


def test_a_mixed_state_is_read_as_scikit_learn_reads_each_variable():
    rng = np.random.default_rng(0)
    h = rng.standard_normal((600, 5))
    number, label = h[:, 0] + 0.3 * rng.standard_normal(600), (h[:, 1:4] + rng.standard_normal((600, 3))).argmax(axis=1)
    state, truth = State(LABEL.variables + NUMBER.variables), np.column_stack([label, number])
    least_penalised = Candidates.of(state, Spectrum.of(Matrix.of(h)), truth).probes[-1]
    read = read_state(state, least_penalised, h)
    assert (read[:, 0] == LinearDiscriminantAnalysis(priors=[1 / 3] * 3).fit(h, label).predict(h)).all()
    assert read[:, 1] == pytest.approx(LinearRegression().fit(h, number).predict(h), abs=1e-4)


def test_the_reader_is_regularised_for_predictions_that_lie_off_the_data():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 1))
    h = np.hstack([x + 0.05 * rng.standard_normal(x.shape), 1e-3 * x])
    off = h + 0.01 * rng.standard_normal(h.shape)
    candidates = Candidates.of(NUMBER, Spectrum.of(Matrix.of(h)), x)
    natural, predicted = (Matrix.of(h), x), (Matrix.of(off), x)
    probe, reader = candidates.best([natural])[0], candidates.best([natural, predicted])[0]
    assert r2_score(x, read_state(NUMBER, probe, off)) < 0
    assert r2_score(x, read_state(NUMBER, reader, off)) > 0.99


@pytest.mark.parametrize(("start", "kind"), [(np.pi - 0.3, "angle"), (40.0, "number")])
def test_an_angle_that_seldom_wraps_is_known_by_its_seam(start, kind):
    moving = np.linspace(-1, 1, 3000)
    steps = np.column_stack([moving, moving + 0.1]) + (start - np.pi + 0.3)
    steps[:3] = np.array([0.25, 0.35 - 2 * np.pi]) + start
    state = State((Variable("x"),))
    assert Space.of(state, steps[..., None]).quantities[0].kind == kind
