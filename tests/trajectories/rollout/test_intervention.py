"""A simulator's branches: the claim `intervention`, and what repeats show of the world's own noise."""

import threading

import numpy as np
import pytest

import latentcert
from latentcert import InputError
from latentcert.inputs.episodes.branching import branch
from latentcert.inputs.episodes.playing import Simulator
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.rollout.intervention import Branched, intervention_checks
from latentcert.trajectories.rollout.settings import RolloutGates
from latentcert.trajectories.space import Quantity, Space

gymnasium = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.usefixtures("no_report")


def tanks(h, action, gains=(1.0, 0.5)):
    return 0.8 * h + np.multiply(gains, action)


class Tanks(gymnasium.Env):
    """Two leaking tanks with a pump each. Only the second is disturbed."""

    def __init__(self, noise=0.0, draw=lambda env: env.np_random.standard_normal()):
        self.action_space, self.noise, self.draw = gymnasium.spaces.Box(-1, 1, (2,)), noise, draw

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.own, self.level = np.random.default_rng(seed + 1), self.np_random.standard_normal(2)
        return self.level, {}

    def step(self, action):
        self.level = tanks(self.level, action) + np.array([0, self.noise * self.draw(self)])
        return self.level, 0.0, False, False, {}


class Locked(Tanks):
    """It cannot be copied."""

    lock = None

    def reset(self, seed=None):
        self.lock = threading.Lock()
        return super().reset(seed)


class Forgetful(Tanks):
    """Its copies start afresh, as MuJoCo's do."""

    def __deepcopy__(self, memo):
        fresh = Forgetful(self.noise)
        fresh.reset(0)
        return fresh


class Ring(gymnasium.Env):
    """Seven places, and moves that sometimes slip. The episode ends at random."""

    def __init__(self, slip):
        self.action_space, self.slip = gymnasium.spaces.Discrete(3, start=-1), slip

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(7))
        return self.place, {}

    def step(self, action):
        self.place = int(self.place + action * (self.np_random.random() >= self.slip)) % 7
        return self.place, 0.0, self.slip and self.np_random.random() < 0.03, False, {}


def named(seen):
    return {"upper": seen[0], "lower": seen[1]}


def scored(env, *log, branches=40, **options):
    options = {"encoder": np.asarray, "state": named, "predictor": tanks, "horizon": 2, "steps": 8} | options
    size = {} if log else {"episodes": 100}
    return latentcert.score_rollout(*log, simulator=env, source={"branches": branches}, **size, **options)


def branches_of(env, state=None):
    return branch(Simulator(env, np.asarray, state, None, 6), 5, 2, 3, 0)


def failing(checks):
    return [(made.name, made.scope.get("variable")) for made in checks if not made.passed]


@pytest.mark.parametrize("noise", [0.0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_the_right_model_passes_and_a_reversed_pump_is_named(noise):
    right = scored(Tanks(noise), branches=60)
    assert right.claims["intervention"].verdict == "SUPPORTED"
    assert right.metrics["intervention.repeats"] == (8 if noise else 2)
    wrong = scored(Tanks(noise), predictor=lambda h, action: tanks(h, action, (1.0, -0.5))).claims["intervention"]
    assert wrong.verdict == "NOT_SUPPORTED"
    assert 'At step 1 under drawn actions, the model misses the change of "lower"' in wrong.reason
    assert failing(wrong.checks) == [("captured", "lower"), ("effect_captured", "lower")]


@pytest.mark.parametrize(
    ("slip", "sign", "verdict"), [(0, 1, "SUPPORTED"), (0.3, 1, "SUPPORTED"), (0.3, -1, "NOT_SUPPORTED")]
)
def test_a_model_that_names_a_label_need_only_name_the_likeliest(slip, sign, verdict):
    def encoder(seen):
        # The steps so far make every frame new, so that no start repeats a training one.
        return np.column_stack([np.eye(7)[seen], np.sin(np.cumsum(seen + 1.0))])

    def predictor(h, action):
        return np.column_stack([np.roll(h[:, :7], sign * action, axis=1), h[:, 7]])

    score = scored(Ring(slip), encoder=encoder, state=None, predictor=predictor, horizon=1, steps=20, branches=80)
    assert score.claims["intervention"].verdict == verdict


def test_a_confounded_log_passes_rollout_and_the_simulator_refutes_it():
    # A hidden leak makes the operator pump harder, so in the log the pump seems to drain the lower tank.
    rng = np.random.default_rng(0)
    actions, h = rng.uniform(-1, 1, (100, 8, 2)), rng.standard_normal((100, 9, 2))
    for step in range(8):
        h[:, step + 1] = tanks(h[:, step], actions[:, step]) - [0, 1] * actions[:, step]
    log = {"actions": actions, "states": {"lower": h[..., 1], "upper": h[..., 0]}}
    log["predictor"] = lambda h, action: tanks(h, action, (1.0, -0.5))
    alone, both = latentcert.score_rollout(h, horizon=2, **log), scored(Tanks(0.3), h, **log)
    assert (alone.verdict, alone.claims["intervention"].verdict) == ("SUPPORTED", "NOT_TESTED")
    assert "hidden cause of both action and outcome" in alone.claims["intervention"].reason
    assert (both.verdict, both.claims["intervention"].verdict) == ("SUPPORTED", "NOT_SUPPORTED")
    assert failing(both.claims["intervention"].checks) == [("captured", "lower"), ("effect_captured", "lower")]


def test_a_table_is_matched_by_its_own_names_and_order():
    table, h = latentcert.collect_forest(Tanks(), np.asarray, steps=8, state=named)
    table = table.rename({"action_0": "action_upper", "action_1": "action_lower"})
    for state in (named, None):
        assert scored(Tanks(), table, h, state=state).metrics["intervention.effect_captured"] > 0.999


@pytest.mark.slow
def test_a_model_with_a_history_gets_tensors_like_the_encoders_and_the_actions_between():
    torch = pytest.importorskip("torch")

    def model(context, actions):
        assert (context.dtype, actions.dtype) == (torch.float32, torch.float32)
        frames = [context[:, 0]]
        for action in actions.unbind(1):
            frames.append(0.8 * frames[-1] + torch.tensor([1.0, 0.5]) * action)
        return torch.stack(frames[3:], dim=1)

    score = scored(Tanks(), encoder=lambda seen: torch.tensor(seen).float(), predictor=None, model=model, history=3)
    assert score.metrics["intervention.captured"] > 0.999


def test_what_looks_like_noise_counts_against_the_model_where_repeats_agree():
    def chaos(env):
        return np.sin(1e4 * env.level[0])

    table, h = latentcert.collect_forest(Tanks(1.5, chaos), np.asarray, steps=8, state=named)
    claim = scored(Tanks(1.5, chaos), table, h).claims["state_change"]
    assert (claim.verdict, failing(claim.checks)[0]) == ("NOT_SUPPORTED", ("captured", "state_lower"))


@pytest.mark.parametrize("kind", [Locked, Forgetful])
def test_replay_gives_the_branches_that_faithful_copies_do(kind):
    copied, replayed = branches_of(Tanks(0.5)), branches_of(kind(0.5))
    assert copied.rows.shape == (5, 2, 8, 5)
    np.testing.assert_array_equal(copied.latents[""], replayed.latents[""])


def test_a_state_that_is_read_from_the_environment_itself_follows_each_branch():
    env = Tanks()
    made = branches_of(env, lambda seen: env.level)
    np.testing.assert_array_equal(made.states, made.latents[""])


@pytest.mark.parametrize("draw", [lambda env: env.own.normal(), lambda env: np.random.normal()])
def test_noise_is_fresh_in_each_repeat_and_shared_by_the_sequences_wherever_it_is_drawn(draw):
    made = branches_of(Tanks(1.0, draw))
    h, first = made.latents[""], made.rows[..., 2]
    actions = made.actions[np.cumsum(made.parent >= 0)[first] - 1]
    noise = (h[first] - tanks(h[made.parent[first]], actions))[..., 1]
    np.testing.assert_allclose(noise[:, 0], noise[:, 1], atol=1e-12)
    assert len(np.unique(noise[:, 0].round(9))) == 5 * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": Tanks(1.0, lambda env: np.random.default_rng().normal())}, "does not repeat"),
        ({"env": "Pendulum-v1"}, "Give one from gymnasium.make"),
        ({"env": None}, "encoder is for a simulator"),
        ({"encoder": None}, "needs encoder="),
        ({"encoder": lambda seen: seen[:, :1]}, r"have shape \(1,\), and the log's have \(2,\)"),
        ({"state": lambda seen: {"upper": seen[0]}}, 'lacks "state_lower"'),
        ({"state": lambda seen: seen[0]}, "has 1 variables, and the log's has 2"),
        ({"stride": 2}, "cannot be given a stride"),
    ],
)
def test_a_simulator_that_cannot_serve_is_refused_in_words(options, message):
    log, options = latentcert.collect_forest(Tanks(), np.asarray, episodes=20, steps=8, state=named), dict(options)
    with pytest.raises(InputError, match=message):
        scored(options.pop("env", Tanks()), *log, branches=3, **options)


def planted(gain=1.0, noise=0.0, shown=1.0, drift=0.0, starts=400):
    """Branches of one step, in which "x" moves by the action and "goal" stays. The model moves "x" by `gain` of it."""
    rng = np.random.default_rng(0)
    actions, truth = rng.standard_normal((starts, 2)), np.zeros((starts, 2, 8, 2, 2))
    truth[..., 1, 0] = actions[..., None] + noise * rng.standard_normal((starts, 1, 8))
    predicted = np.stack([gain * actions, drift + 0 * actions], axis=-1)[:, :, None]
    quantities = tuple(Quantity(name, "number", (place,)) for place, name in enumerate(("x", "goal")))
    space = Space(State((Variable("x"), Variable("goal"))), quantities)
    return Branched(space, np.ones((starts, 2, 8, 1), bool), truth, shown * truth, predicted)


def judged(branched):
    return intervention_checks(branched, np.zeros(2, bool), RolloutGates())


@pytest.mark.parametrize(("noise", "within"), [(0.0, 1e-9), (1.0, 0.03)])
def test_the_share_is_one_less_the_squared_miss_whatever_the_noise(noise, within):
    checks, metrics = judged(branched := planted(gain=0.7, noise=noise))
    assert metrics["intervention.captured"] == pytest.approx(0.91, abs=within)
    assert metrics["intervention.effect_captured"] == pytest.approx(0.91)
    assert (failing(checks), branched.exact.tolist()) == ([], [not noise, True])


def test_a_still_variable_is_judged_against_those_that_move():
    assert failing(judged(planted(drift=0.3))[0]) == []
    assert failing(judged(planted(drift=0.7))[0]) == [("captured", "goal")]


def test_a_model_that_agrees_with_a_blind_reader_neither_passes_nor_fails():
    _, change, *_ = judged(planted(gain=0.0, shown=0.0))[0]
    assert change.passed is None
    assert 'does not show the change of "x"' in change.note


def test_a_wild_answer_fails_and_too_few_starts_decide_nothing():
    branched = planted()
    branched.predicted[7, 1] = 1e3
    assert (judged(branched)[0][0].passed, judged(branched)[0][0].value) == (False, 1)
    assert [made.passed for made in judged(planted(starts=7))[0]] == [True, None]


@pytest.mark.slow
def test_the_branches_are_stored_and_the_same_call_is_the_same_study(tmp_path):
    def certified():
        world = Tanks(0.3, lambda env: np.random.normal())
        options = {"horizon": 2, "steps": 8, "source": {"branches": 40}, "out": tmp_path / "run"}
        return latentcert.certify_rollout(simulator=world, encoder=np.asarray, state=named, predictor=tanks, **options)

    first = certified()
    assert (first.verdict, first.claims["intervention"].verdict) == ("SUPPORTED", "SUPPORTED")
    assert certified().metrics == first.metrics


@pytest.mark.slow
def test_reacher_passes_as_its_own_model_and_fails_with_a_motor_reversed():
    pytest.importorskip("mujoco")
    from benchmarks.mujoco import Joints, physics

    env = Joints("Reacher-v5")
    right, wrong = (
        scored(env, state=env.state, predictor=physics("Reacher-v5", motor), branches=20).claims for motor in (None, 1)
    )
    assert (right["rollout"].verdict, right["intervention"].verdict) == ("SUPPORTED", "SUPPORTED")
    for claim in (wrong["rollout"], wrong["intervention"]):
        assert claim.verdict == "NOT_SUPPORTED"
        assert '"joint1' in claim.reason
