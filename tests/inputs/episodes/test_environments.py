"""`collect_forest` follows the declared spaces, and keeps a copy of whatever it is given."""

import numpy as np
import pytest

import latentcert
from latentcert import InputError

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces
pytestmark = pytest.mark.usefixtures("no_report")
ANGLES = np.array([0.3, 1.7, 0.9, -0.6])  # No sum of a turn for each of two switches.


class Dial(gymnasium.Env):
    """It writes every observation into one array, inside one dictionary."""

    def __init__(self, action_space, observe=lambda held: held["at"]):
        self.action_space, self.observe, self.held = action_space, observe, {"at": np.zeros(2)}

    def reset(self, seed=None):
        self.held["at"][:] = np.random.default_rng(seed).standard_normal(2)
        return self.observe(self.held), {}

    def step(self, action):
        at = complex(*self.held["at"]) * np.exp(1j * ANGLES[np.ravel(action) @ [2, 1][-np.size(action) :]])
        self.held["at"][:] = at.real, at.imag
        return self.observe(self.held), 0.0, False, False, {}


def collected(env, encoder=lambda seen: seen, **options):
    return latentcert.collect_forest(env, encoder, episodes=60, steps=8, **options)


def test_every_row_keeps_its_own_values_though_all_is_written_in_place():
    buffer = np.empty((9, 2))

    def encoder(seen):
        buffer[:] = [each["at"] for each in seen]
        return buffer

    expected = collected(Dial(spaces.Discrete(4)))
    table, latents = collected(Dial(spaces.Discrete(4), lambda held: held), encoder, state=lambda held: held["at"])
    assert table.equals(expected[0])
    np.testing.assert_array_equal(latents, expected[1])
    assert latents.reshape(60, 9, 2).std(axis=1).min() > 0 < latents.reshape(60, 9, 2).std(axis=0).min()


def test_an_encoder_that_works_in_place_leaves_the_state_alone():
    table, latents = collected(Dial(spaces.Discrete(4)), lambda seen: np.multiply(seen, 2, out=seen))
    np.testing.assert_array_equal(2 * table.select("state_0", "state_1").to_numpy(), latents)


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2), spaces.Tuple([spaces.Discrete(2)] * 2)]
)
def test_several_discrete_components_are_one_label_and_reach_a_model_as_they_were(space):
    table, latents = collected(Dial(space))
    assert sorted(table["action"].drop_nulls().unique()) == ["[0|0]", "[0|1]", "[1|0]", "[1|1]"]
    assert latentcert.score_closure(table, latents).metrics["one_step.relative"] < 1e-6

    def exact(h, switches):
        turned = (h[:, 0] + 1j * h[:, 1]) * np.exp(1j * ANGLES[(switches @ [2, 1]).astype(int)])
        return np.column_stack([turned.real, turned.imag])

    assert latentcert.score_closure(table, latents, predictor=exact).verdict == "SUPPORTED"
    assert latentcert.score_rollout(table, latents, predictor=exact, horizon=4).verdict == "SUPPORTED"


def test_a_discrete_action_is_a_label_however_the_policy_wraps_it():
    table, _ = collected(Dial(spaces.Discrete(4)), policy=lambda at: np.array([int(at[0] > 0)]))
    assert sorted(table["action"].drop_nulls().unique()) == [0, 1]


@pytest.mark.parametrize(
    ("space", "action"), [(spaces.Discrete(4), np.array(3)), (spaces.MultiDiscrete([2, 2]), (1, 1))]
)
def test_a_policy_may_return_its_own_state_beside_the_action(space, action):
    plain, paired = (collected(Dial(space), policy=lambda at, own=own: own)[0] for own in (action, (action, None)))
    assert plain.equals(paired)


class Restarting(Dial):
    """Its last step resets it, and returns the next episode's first observation."""

    def reset(self, seed=None):
        self.steps = 0
        return super().reset(seed)

    def step(self, action):
        seen, self.steps = super().step(action)[0].copy(), self.steps + 1
        if self.steps < 8:
            return seen, 0.0, False, False, {}
        return self.reset(int(1e6 * abs(seen[0])))[0], 0.0, False, True, {"final_obs": seen}


def test_the_final_observation_takes_the_place_of_a_resets():
    for found, expected in zip(
        collected(Restarting(spaces.Discrete(4))), collected(Dial(spaces.Discrete(4))), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def cart_pole(h, action):
    _, speed, angle, spin = h.astype(np.float64).T
    push = ((10.0 if action == 1 else -10.0) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
    return h + 0.02 * np.column_stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn])


def test_a_discrete_action_reaches_a_predictor_as_the_environment_takes_it():
    table, latents = collected(gymnasium.make("CartPole-v1"))
    assert latentcert.score_closure(table, latents, predictor=cart_pole).verdict == "SUPPORTED"
    assert latentcert.score_rollout(table, latents, predictor=cart_pole, horizon=4).verdict == "SUPPORTED"


def test_a_dictionary_of_states_names_the_columns():
    table, latents = collected(Dial(spaces.Discrete(4)), state=lambda at: {"at": at, "side": "LR"[int(at[0] > 0)]})
    assert table.columns[-3:] == ["state_at_0", "state_at_1", "state_side"]
    np.testing.assert_array_equal(table["state_side"] == "R", latents[:, 0] > 0)


def test_mixed_tuples_patch_tokens_and_sites_are_read():
    def encoder(seen):
        at = np.stack([at for at, _ in seen])
        return {"tokens": np.stack([at, -at], axis=1), "mean": at}

    table, latents = collected(Dial(spaces.Discrete(4), lambda held: (held["at"], 3)), encoder, state=lambda o: o[0])
    assert {site: values.shape for site, values in latents.items()} == {"tokens": (540, 2, 2), "mean": (540, 2)}
    assert latentcert.score_closure(table, latents, protocol={"site": "tokens"}).verdict == "SUPPORTED"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dial(spaces.Dict(turn=spaces.Discrete(4))), "Dict of unlike parts"),
        (lambda: Dial(spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2,))])), "Tuple of unlike parts"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "vector environment"),
        (
            lambda: Dial(spaces.Discrete(4), lambda held: held),
            r"returned dict array \(9,\); it should return one row of numbers",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_in_words(make, message):
    with pytest.raises(InputError, match=message):
        collected(make())
