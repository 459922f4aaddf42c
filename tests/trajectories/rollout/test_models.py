"""How a user's own model and readout are called, and what becomes of their faults."""

import numpy as np
import pytest

from latentcert import InputError
from tests.families import _swing, embed, joints, play, wheel
from tests.several import Drift, pushed
from tests.worlds import judge_rollout


@pytest.fixture
def data():
    return joints(np.random.default_rng(0), felt=1) | {"predictor": None}


def simulator(context, actions):
    return play(_swing, context[:, -1], actions[:, context.shape[1] - 1 :])[:, 1:]


def test_a_model_gets_its_context_and_the_actions_between_its_frames(data):
    def model(context, actions):
        assert (context.shape[1:], actions.shape[1:]) == ((3, 6), (2 + 5, 3))
        np.testing.assert_allclose(play(_swing, context[:, 0], actions[:, :2]), context, atol=1e-12)
        return simulator(context, actions)

    claims, metrics, _ = judge_rollout(data | {"model": model, "history": 3, "horizon": 5})
    assert (claims["rollout"].verdict, metrics["starts"]) == ("SUPPORTED", 24 * (14 - 3))


def test_discrete_actions_come_as_the_user_gave_them():
    data, given = wheel(np.random.default_rng(0)), set()

    def model(context, actions):
        given.update(actions.ravel().tolist())
        return np.repeat(context, actions.shape[1], axis=1)

    judge_rollout(data | {"model": model, "horizon": 2, "actions": 10 * data["actions"] - 10})
    assert given == {-10, 0, 10, 20}


def test_a_model_that_works_in_place_alters_no_evidence(data):
    def model(context, actions):
        rolled = simulator(context, actions)
        context[:], actions[:] = 0, 0
        return rolled

    assert judge_rollout(data | {"model": model})[1] == judge_rollout(data | {"model": simulator})[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda c, a: simulator(c, a)[:, -1], r"array \(16, 6\); it should return one array of shape \(16, 10, 6\)"),
        (lambda c, a: np.concatenate([c, simulator(c, a)], 1), r"\(16, 11, 6\); .* \(16, 10, 6\).*not the context"),
        (lambda c, a: (simulator(c, a), None), "returned a tuple"),
        (lambda c, a: None, "returned None"),
        ("model.py", "Give a function"),
    ],
)
def test_a_wrong_result_is_named(data, model, message):
    with pytest.raises(InputError, match=message):
        judge_rollout(data | {"model": model})


@pytest.mark.parametrize("wild", [np.nan, np.inf, -1e300])
def test_a_model_that_diverges_fails_at_that_step(data, wild):
    def model(context, actions):
        rolled = simulator(context, actions)
        rolled[::5, 6, 0] = wild
        return rolled

    claims, metrics, _ = judge_rollout(data | {"model": model})
    assert (claims["rollout"].verdict, metrics["reach"]) == ("NOT_SUPPORTED", 6)
    assert "From step 7, the model answers plausible actions with NaN" in claims["rollout"].reason
    assert (metrics["diverged.6"], metrics["latent_error.7"]) == (None, None)
    assert metrics["diverged.10"] == pytest.approx(0.2, abs=0.02)


def test_a_markov_predictor_is_never_handed_what_has_diverged(data):
    def predictor(h, torque):
        assert np.isfinite(h).all()
        return 1e60 * _swing(h, torque)

    assert judge_rollout(data | {"predictor": predictor, "horizon": 7})[0]["state_change"].verdict == "NOT_SUPPORTED"


def noisy(context, actions):
    rolled = simulator(context, actions)
    return rolled + 1.5 * np.random.standard_normal(rolled.shape)


def test_a_sampled_model_gives_the_same_figures_again_and_leaves_the_generator_alone(data):
    found = []
    for seed in (1, 2):
        np.random.seed(seed)
        found.append(judge_rollout(data | {"model": noisy, "horizon": 1, "samples": 2})[1])
        assert np.random.random() == np.random.RandomState(seed).random()
    assert found[0] == found[1]


def test_a_readout_stands_in_for_the_reader(data):
    def bent(x):
        return np.sinh(2 * x)

    def unbent(h):
        return np.arcsinh(h) / 2

    curved = data | {"representations": bent(data["states"]), "model": lambda c, a: bent(simulator(unbent(c), a))}
    claims, metrics, _ = judge_rollout(curved | {"readout": unbent})
    assert (claims["rollout"].verdict, metrics["captured"]) == ("SUPPORTED", pytest.approx(1))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"readout": lambda h: h[:, :2]}, "gave 2 values a frame, and the state has 6"),
        ({"readout": lambda h: h[:1]}, r"returned float\d+ array \(1, 6\)"),
        ({"readout": lambda h: h, "states": None}, "needs the true states"),
        ({"model": simulator, "predictor": _swing}, "not both"),
        ({"history": 5}, "need episodes of 15 frames, and the longest of train in .* has 14"),
    ],
)
def test_arguments_that_cannot_work_are_refused(data, more, message):
    with pytest.raises(InputError, match=message):
        judge_rollout(data | more)


def test_wide_patch_tokens_reach_the_model_in_their_shape(data):
    basis = embed(np.random.default_rng(1), np.eye(6), noise=0.0, width=1200)

    def tokens(states):
        return (states @ basis).reshape(*states.shape[:-1], 30, 40).astype(np.float32)

    def model(context, actions):
        assert (context.shape[2:], context.dtype) == ((30, 40), np.float32)
        return tokens(simulator(context.reshape(len(context), 1, -1) @ basis.T, actions))

    small = {name: data[name][:60] for name in ("actions", "states")}
    claims, metrics, _ = judge_rollout(small | {"representations": tokens(small["states"]), "model": model})
    assert (claims["rollout"].verdict, metrics["captured"]) == ("SUPPORTED", pytest.approx(1, abs=1e-4))


def test_the_reader_does_not_lean_on_faint_directions_that_a_right_model_gets_slightly_wrong():
    world = Drift.of(episodes=80, noise=0)

    def code(states):
        """A gently bent code, and faint columns from which a line could undo the bend."""
        bent = np.tanh(0.25 * states) * 4
        return np.concatenate([bent, 0.01 * (states - bent)], axis=-1)

    def predictor(h, action):
        states = np.arctanh(np.clip(h[:, :2] / 4, -0.999, 0.999)) * 4
        return code(pushed(states, action)) + 0.01 * np.sin(9 * action[:, :1]) * [0, 0, 1, 1]

    claims, metrics, _ = judge_rollout(
        {"representations": code(world.states), "predictor": predictor, "horizon": 2} | world.log
    )
    assert (claims["rollout"].verdict, metrics["skill"]) == ("SUPPORTED", pytest.approx(1, abs=0.05))


def test_a_torch_module_gets_tensors_of_its_own_dtype_without_gradients(data):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.noise = torch.nn.Parameter(torch.tensor(0.1))

        def forward(self, context, actions):
            assert (context.dtype, actions.dtype, torch.is_grad_enabled()) == (torch.float32, torch.float32, False)
            rolled = torch.as_tensor(simulator(context.numpy(), actions.numpy()))
            return rolled + self.noise * torch.randn_like(rolled)

    before = torch.get_rng_state()
    first, second = (judge_rollout(data | {"model": Model(), "horizon": 2}) for _ in range(2))
    assert (first[0]["rollout"].verdict, first[1]) == ("SUPPORTED", second[1])
    assert torch.equal(torch.get_rng_state(), before)
