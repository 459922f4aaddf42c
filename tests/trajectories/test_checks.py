"""The checks on the state, against hand algebra and scikit-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor

from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.state import UNSEEN, State, Variable
from latentcert.trajectories.change import Walks, change_checks, changes
from latentcert.trajectories.effect import Effects, Responses, Starts, advantages, effect_checks, match, missed_checks
from latentcert.trajectories.probes import Candidates, Readings, availability_checks, read_state
from latentcert.trajectories.settings import StateGates

GATES = StateGates()
NUMBER = State((Variable("state_x", changes=True),))
LABEL = State((Variable("state", ["a", "b", "c"], changes=True),))


def walk(rng, rows=400, step=0.05):
    start = rng.standard_normal((rows, 1))
    return start, start + step * rng.standard_normal((rows, 1)), np.arange(rows) % 20


def outcomes(checks):
    return [made.passed for made in checks]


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
    checks, _ = availability_checks(state, [False, True], Readings(truth, read, 0 * read, np.arange(600)), GATES, 0)
    assert checks[0].value == pytest.approx(r2_score(number, read[:, 1]))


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


@pytest.mark.parametrize(("unseen", "passed"), [(20, [True] * 3), (21, [None])])
def test_unseen_labels_are_left_out_up_to_a_fifth(unseen, passed):
    read = (np.arange(100) % 3.0)[:, None]
    truth = np.where(np.arange(100)[:, None] < unseen, UNSEEN, read)
    checks, metrics = availability_checks(LABEL, [True], Readings(truth, read, 0 * read, np.arange(100)), GATES, 0)
    assert (outcomes(checks), metrics["probe.left_out.unseen"]) == (passed, unseen)


@given(st.floats(-1, 2), st.sampled_from([1e-3, 0.05, 0.3]))
def test_a_model_that_makes_a_share_of_each_step_captures_the_same_however_slow_the_state(share, step):
    start, end, units = walk(np.random.default_rng(0), step=step)
    (change,) = changes(NUMBER, Walks(start, end, start, end, start + share * (end - start), units), GATES, 0)
    assert change.moves
    assert change.captured == pytest.approx(1 - (1 - share) ** 2, abs=1e-6)


@pytest.mark.parametrize(("right", "passed"), [(True, [True]), (False, [True, None])])
def test_a_variable_that_changes_in_few_units_stops_a_pass_only_if_it_is_missed(right, passed):
    start, end, units = walk(np.random.default_rng(0))
    rare = np.where(units[:, None] < 3, end, start)
    state = State((Variable("state_x"), Variable("state_y")))
    before, after = np.hstack([start, start]), np.hstack([end, rare])
    found = changes(
        state, Walks(before, after, before, after, np.hstack([end, rare if right else start]), units), GATES, 0
    )
    assert outcomes(change_checks("change", state, found, GATES)) == passed


def test_where_nothing_moves_change_cannot_be_computed():
    start, _, units = walk(np.random.default_rng(0))
    found = changes(NUMBER, Walks(start, start, start, start, start, units), GATES, 0)
    assert outcomes(change_checks("change", NUMBER, found, GATES)) == [None]


def test_matching_agrees_with_scikit_learns_neighbours():
    rng = np.random.default_rng(0)
    state = State((Variable("state_x"), Variable("state_y")))
    train, held = (Starts(rng.standard_normal((n, 2)), rng.standard_normal((n, 3))) for n in (300, 100))
    outside = KNeighborsRegressor(5).fit(train.states, train.actions)
    matching = match(state, train, held, 0)
    places = (outside.kneighbors(held.states)[1] == matching.matched[:, None]).nonzero()[1]
    assert (len(places), set(places)) == (100, set(range(5)))
    assert matching.unexplained["neighbours"] == pytest.approx(
        np.square(held.actions - outside.predict(held.states)).sum(axis=1)
    )


def test_among_equal_labels_any_training_start_may_be_matched():
    train, held = (Starts((np.arange(n) % 3.0)[:, None], np.zeros((n, 1))) for n in (60, 900))
    matched = match(LABEL, train, held, 0).matched
    assert (matched % 3 == np.arange(900) % 3).all()
    assert len(set(matched)) == 60


@pytest.mark.parametrize(
    ("real", "felt", "noise", "overlap", "passed"),
    [
        (1, 1, 0.5, 1.0, [True, True]),
        (0, 1, 0.5, 1.0, [False, True]),
        (1, 0, 0.5, 1.0, [False, True]),
        (1, 0.2, 0.5, 1.0, [True, False]),
        (1, 1, 60.0, 1.0, [None, None]),
        (1, 1, 0.5, 0.05, [None]),
    ],
)
def test_the_effect_passes_fails_or_asks_for_more(real, felt, noise, overlap, passed):
    own, other, drift, unexpected = np.random.default_rng(1).standard_normal((4, 1000, 1))
    truth, ours, theirs = 9 * drift + real * own + noise * unexpected, 9 * drift + felt * own, 9 * drift + felt * other
    unexplained = {"mean": np.ones(1000), "ridge": np.ones(1000), "neighbours": np.full(1000, overlap)}
    units = np.arange(1000) % 40
    terms = (advantages(NUMBER, ours, theirs, at)[:, 0] for at in (truth, ours))
    checks, _ = effect_checks("effect", Effects(*terms, unexplained | {"unit": units}, own, units), GATES, 0)
    assert outcomes(checks) == passed


@pytest.mark.parametrize(("felt", "missed"), [(1, 0), (0.75, 0.25), (0, 1), (-1, 2), (4, 0.75)])
def test_the_missed_effect_is_the_share_of_one_components_slope_that_the_model_lacks(felt, missed):
    rng = np.random.default_rng(0)
    start, actions = rng.standard_normal((20_000, 1)), rng.standard_normal((20_000, 2))
    end, predicted = (0.9 * start + actions @ [[1], [gain]] for gain in (1, felt))
    end += 0.1 * rng.standard_normal(end.shape)
    responses = Responses(["first", "second"], actions, start, end, predicted, np.arange(20_000) % 50)
    (made,), _ = missed_checks("missed", "effect missed", NUMBER, [responses], GATES)
    assert made.value == pytest.approx(missed, abs=0.06)
    assert made.passed or '"second"' in made.note


def test_noise_alone_shows_no_missed_effect():
    start, end, predicted, actions = np.random.default_rng(0).standard_normal((4, 200, 1))
    responses = Responses(["only"], actions, start, end, predicted, np.arange(200) % 10)
    assert missed_checks("missed", "effect missed", NUMBER, [responses], GATES)[1] == {"missed": 0}
