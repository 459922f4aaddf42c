"""The generator of synthetic rollout studies, on cases whose answer is known without it."""

import numpy as np
import pytest

from benchmarks.worlds import draw, worlds
from benchmarks.worlds.encoders import Rotated, Space
from benchmarks.worlds.faults import Belief, latent_model
from benchmarks.worlds.noise import Calm, Gusts, Resets, forecast
from benchmarks.worlds.policies import Policy, play
from benchmarks.worlds.truth import true_miss
from tests.worlds import judge_rollout

# Two variables that the actions move, and one that stays still.
GLIDE = worlds.World(
    worlds.box([-1, -1, -1], [1, 1, 1]), lambda x, a: x + 0.1 * np.c_[a, np.zeros(len(a))], None, components=2
)
SMALL = {"episodes": 30, "steps": 12, "horizon": 4}


def glide_miss(step, noise=None):
    """The miss of a model that believes `step` and knows nothing of the noise."""
    rng = np.random.default_rng(0)
    policy, noise = Policy("random", GLIDE, rng), noise or Calm()
    encoder = Rotated(Space(GLIDE, play(policy, noise, rng, 500, 12)), rng, 4)
    model = latent_model(Belief(lambda x, a, _: step(x, a)), encoder, Calm(), 4, 0)
    return true_miss(model, encoder, policy, noise, rng, steps=12, horizon=4, history=1)


@pytest.mark.parametrize("gain", [-1, 0, 0.8, 1, 1.5])
@pytest.mark.parametrize("noise", [Calm(), Gusts(GLIDE, np.array([0.2, 0.2, 0]))], ids=["calm", "gusts"])
def test_a_gain_misses_by_its_distance_from_one(gain, noise):
    assert glide_miss(lambda x, a: GLIDE.step(x, gain * a), noise).worst == pytest.approx(abs(1 - gain), abs=1e-6)


def test_a_fault_in_a_part_is_not_averaged_away():
    miss = glide_miss(lambda x, a: GLIDE.step(x, a * (x[:, 2:] < 0.7)))
    assert miss.worst == pytest.approx(1) and "tenth 10 of variable 2" in miss.where


def test_a_still_variable_is_judged_against_those_that_move():
    miss = glide_miss(lambda x, a: GLIDE.step(x, a) + np.array([0, 0, 0.01]))
    # Four steps of drift against four random steps of RMS .063, in variables of about one SD.
    assert miss.worst == pytest.approx(0.04 / (2 * 0.063), rel=0.15) and "change of variable 2 at step 4" in miss.where


def test_branches_give_the_mean_over_resets():
    rng = np.random.default_rng(0)
    space = Space(GLIDE, play(Policy("random", GLIDE, rng), Calm(), rng, 30, 12))
    noise, rest = Resets(0.05, 0, np.linspace(-1, 1, 1001)), np.zeros((200, 5, 2))
    branches = noise.branches(rng, 5, 200, effort=2)
    mean = forecast(space, noise, branches, lambda x, a, _: x, np.ones((200, 3)), rest, rest[:, 0])
    assert space.states(mean)[..., 0].mean(0) == pytest.approx(0.95 ** np.arange(1, 6), abs=0.005)


@pytest.mark.parametrize("world", worlds.WORLDS)
def test_the_true_dynamics_miss_nothing(world):
    if "mujoco" in world:
        pytest.importorskip("mujoco")
    encoder = ("state", "curved", "nuisance", "future")[len(world) % 4]
    study = draw(1, world=world, encoder=encoder, noise="none", fault="none", **SMALL)
    assert study.miss < 1e-4 and study.truth == "right"


def test_replaying_the_future_follows_the_log_and_is_wrong():
    study = draw(2, world="linear", encoder="future", noise="none", fault="peek", **SMALL)
    assert study.miss == pytest.approx(1) and study.where.startswith("effect")


def test_a_seed_is_one_study():
    first, second = (draw(3, world="curved", noise="process", history=1, **SMALL) for _ in range(2))
    assert (first.factors, first.miss, first.where) == (second.factors, second.miss, second.where)
    for name in ("representations", "actions", "states"):
        np.testing.assert_array_equal(first.arguments[name], second.arguments[name])
    inputs = first.arguments["representations"][:, :1], first.arguments["actions"][:, :4]
    np.testing.assert_array_equal(first.arguments["model"](*inputs), second.arguments["model"](*inputs))


@pytest.mark.parametrize(
    ("make", "name"),
    [(worlds.pendulum, "Pendulum-v1"), (worlds.cart_pole, "CartPole-v1"), (worlds.mountain_car, "MountainCar-v0")],
)
def test_classic_control_is_gymnasium_s(make, name):
    env, rng = pytest.importorskip("gymnasium").make(name).unwrapped, np.random.default_rng(0)
    world = make(rng)
    for x, a, after in zip(*play(Policy("smooth", world, rng), Calm(), rng, 10, 60).steps(), strict=True):
        env.reset(seed=0)
        env.state = x.copy()
        env.step(int(a) if world.choices else 2 * a)
        assert world.wrapped(np.array(env.state) - after) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("history", [1, 2])
def test_an_exact_model_passes_though_it_never_outputs_the_future_that_its_encoder_holds(history):
    factors = {"world": "linear", "encoder": "future", "policy": "random", "noise": "none", "fault": "none"}
    claims, _, opened = judge_rollout(draw(4, **factors, history=history, episodes=60, steps=14, horizon=4).arguments)
    assert claims["rollout"].verdict == "SUPPORTED", claims["rollout"].reason
    assert opened.fitted.arrays["span"].shape[1] < opened.fitted.arrays["span"].shape[0]
