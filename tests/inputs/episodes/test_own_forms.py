"""Variables keep the user's names, and actions and latents reach the user's code in the form that they were given."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from latentcert.inputs.episodes.values import OwnActions

EPISODES, FRAMES = 40, 6
RNG = np.random.default_rng(0)
PUSHES = RNG.integers(-1, 2, (EPISODES, FRAMES - 1, 2)) * [1, 10]
AT = np.cumsum(np.concatenate([RNG.integers(-99, 99, (EPISODES, 1, 2)), PUSHES], axis=1), axis=1)
H = AT.astype(np.float32)
SCORES = [latentcert.score_closure, lambda *data, **more: latentcert.score_rollout(*data, horizon=2, **more)]


class Called(Exception):
    pass


def first_call(score, *data, **options):
    def predictor(h, action):
        raise Called(h, action)

    with pytest.raises(Called) as caught:
        score(*data, predictor=predictor, **options)
    return caught.value.args


def table_of(**actions):
    """Each frame's row, with the action that is taken from it."""
    padded = {name: np.concatenate([each, each[:, :1]], axis=1).ravel() for name, each in actions.items()}
    return pl.DataFrame({"episode": np.repeat(np.arange(EPISODES), FRAMES), **padded, "state_0": H[..., 0].ravel()})


def variables(score):
    return {name.removeprefix("captured.1.") for name in score.metrics if name.startswith("captured.1.")}


@pytest.mark.parametrize(
    ("states", "names"),
    [
        ({"x": H[..., 0], "depth": H[..., 1]}, {"x", "depth"}),
        ([{"at": each} for each in H], {"at_0", "at_1"}),
        ([pl.DataFrame({"x": each[:, 0], "depth": each[:, 1]}) for each in H], {"x", "depth"}),
        (np.rec.fromarrays([H[..., 0], H[..., 1]], names="x,depth"), {"x", "depth"}),
    ],
)
def test_variables_are_judged_under_their_own_names(states, names):
    score = SCORES[1](H, actions=PUSHES, states=states, predictor=lambda h, push: h + push * [1, -1])
    assert variables(score) == names
    assert f'"{min(names - {"at_0"})}"' in score.claims["state_change"].reason


def test_a_table_keeps_names_that_do_not_sort_as_they_count_and_a_readout_may_use_them():
    table = table_of(action_0=PUSHES[..., 0], action_1=PUSHES[..., 1]).rename({"state_0": "state_q2"})
    score = SCORES[1](
        table.with_columns(state_q10=H[..., 1].ravel()),
        H.reshape(-1, 2),
        action_timing="from",
        readout=lambda h: {"q10": h[:, 1], "state_q2": h[:, 0]},
    )
    assert (variables(score), score.metrics["probe.accuracy"]) == ({"state_q2", "state_q10"}, pytest.approx(1))


def test_whole_numbers_in_a_dictionary_are_labels_and_a_name_is_given_once():
    score = SCORES[1](H, actions=PUSHES, states={"x": H[..., 0], "side": (AT[..., 0] > 0).astype(int)})
    assert 'as numbers: "x"; as labels: "side"' in score.notes[0]
    with pytest.raises(InputError, match="Name each once"):
        SCORES[1](H, actions=PUSHES, states={"at": H, "at_0": H[..., 0]})


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("latents", "actions"), [(np.float32, np.float64), (np.int16, np.int8), (np.float16, np.float32)]
)
def test_arrays_keep_their_dtypes(score, latents, actions):
    h, action = first_call(score, AT.astype(latents), actions=PUSHES.astype(actions), states=H)
    assert (h.dtype, action.dtype) == (latents, actions)


@pytest.mark.parametrize("score", SCORES)
def test_components_keep_the_order_of_their_columns(score):
    table = table_of(action_throttle=PUSHES[..., 0], action_steer=PUSHES[..., 1])
    _, action = first_call(score, table, H.reshape(-1, 2), action_timing="from")
    assert (action.dtype, np.abs(action).max(axis=0).tolist()) == (np.int64, [1, 10])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("dtype", "saved", "expected"), [(int, False, int), (float, False, int), (float, True, int), (str, False, str)]
)
def test_labels_keep_their_type(score, dtype, saved, expected, tmp_path):
    table = table_of(action=PUSHES[..., 0].astype(dtype))
    table.write_csv(tmp_path / "log.csv")
    _, action = first_call(score, tmp_path / "log.csv" if saved else table, H.reshape(-1, 2), action_timing="from")
    assert type(action) is expected


def test_a_drawn_component_is_a_whole_number_of_the_log_where_all_are():
    log = pl.DataFrame({"action_0": [None, 0.0, 1.0, 5.0], "action_1": [None, 0.5, 1.0, 2.0]})
    call = OwnActions().taking([log]).for_predictor(lambda h, action: action)
    assert call(np.zeros((2, 1)), np.array([[0.99, 0.99], [7.2, 7.2]])).tolist() == [[1, 0.99], [5, 7.2]]
