"""Variables keep the user's names, and actions and latents reach the user's code in the form that they were given."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from latentcert.inputs.episodes.values import OwnActions
from tests.inputs.episodes.test_forms import plan_of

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


def test_a_readouts_array_is_in_the_order_of_the_tables_columns():
    table = table_of(action_0=PUSHES[..., 0], action_1=PUSHES[..., 1]).rename({"state_0": "state_x"})
    table = table.with_columns(state_depth=H[..., 1].ravel())
    score = SCORES[1](table, H.reshape(-1, 2), action_timing="from", readout=lambda h: h)
    assert score.metrics["probe.accuracy"] == pytest.approx(1)


def read(*data, **more):
    given = dict(zip(["observations", "representations"][-len(data) :], data, strict=True))
    return plan_of(given | more).first_primary


def test_fractions_and_counts_are_numbers_and_the_cells_of_a_board_are_not():
    table = table_of(action=PUSHES[..., 0]).with_columns(state=pl.col("state_0") / 8).drop("state_0")
    assert 'as numbers: "state"' in read(table, H.reshape(-1, 2), action_timing="from").inventory.notes[0]
    across, down = AT[..., 0] % 100 // 12 + np.arange(FRAMES) % 2, AT[..., 1] // 10
    for states, said in (
        (AT[..., 0], 'as numbers: "state"'),
        ({"stock": AT[..., 0], "side": AT[..., 0] % 2}, 'as numbers: "stock"; as labels: "side"'),
        (10 * down + across, "one label"),
        (AT[..., 0] % 11, "one label"),
    ):
        assert said in read(H, actions=PUSHES, states=states).inventory.notes[0]


def test_a_lone_column_of_many_fractions_is_a_continuous_action():
    taken = RNG.normal(size=(EPISODES, FRAMES - 1))
    _, action = first_call(SCORES[1], table_of(action=taken), H.reshape(-1, 2), action_timing="from")
    assert action.dtype == np.float64 and np.isin(action, taken).all()


def test_columns_of_vectors_are_their_components(tmp_path):
    pandas, rows = pytest.importorskip("pandas"), H.reshape(-1, 2) / 4
    taken, ids = (
        np.concatenate([PUSHES, PUSHES[:, :1]], axis=1).reshape(-1, 2) / 2,
        np.repeat(np.arange(EPISODES), FRAMES),
    )
    frame = pandas.DataFrame({"episode": ids, "action": list(taken), "state": list(rows), "h": list(rows)})
    frame.to_csv(tmp_path / "log.csv")
    expected = read(rows, actions=taken, states=rows, episode=ids, action_timing="from").inventory.part_digests
    for data, more in (
        ((frame, frame["h"]), {}),
        ((tmp_path / "log.csv", rows), {}),
        ((pl.DataFrame({"episode": ids, "action": taken, "state": rows}), rows), {}),
        ((frame["h"],), {"actions": frame["action"], "states": frame["state"], "episode": frame["episode"]}),
    ):
        assert read(*data, action_timing="from", **more).inventory.part_digests == expected
    said = read(rows, actions=taken, states=frame[["state", "h"]], episode=ids, action_timing="from").inventory.notes[0]
    assert '"state_0", "state_1", "h_0", "h_1"' in said


class Cache:
    """Like a dictionary, but no `Mapping`. Iterating over it gives its rows, as a TensorDict's does."""

    def __init__(self, **arrays):
        self.keys, self._arrays = arrays.keys, arrays

    def __getitem__(self, key):
        return self._arrays[key]

    def __iter__(self):
        return iter(range(EPISODES))


def test_what_is_like_a_dictionary_is_read_as_one():
    given = {"actions": PUSHES, "states": Cache(x=H[..., 0], y=H[..., 1])}
    assert list(read(Cache(early=2 * H, late=3 * H), **given).inventory.widths) == ["early", "late"]
    score = SCORES[1](H, **given, model=lambda context, pushes: Cache(z=context + pushes.cumsum(axis=1)))
    assert (score.metrics["latent_error.2"], variables(score)) == (0, {"x", "y"})
    with pytest.raises(InputError, match=r"returned a Cache of 2 .* Wrap it"):
        SCORES[1](H, **given, model=lambda context, pushes: Cache(z=context, reward=pushes))
