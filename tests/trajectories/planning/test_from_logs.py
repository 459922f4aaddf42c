"""Planning in a stand-in: right and wrong models, what is blamed, and stand-ins that cannot be right."""

import numpy as np
import pytest

import latentcert
from benchmarks.planning import limits
from tests.trajectories.planning.worlds import SEARCH, earning, glide, gliding
from tests.worlds import judge_planning


def verdict(given, explain=False):
    claim = judge_planning(explain, **given)[0]["planning"]
    return claim.verdict, claim.reason


def test_an_exact_model_with_the_task_s_own_cost_does_just_as_the_reference():
    claims, found, _ = judge_planning(**gliding())
    assert {claim.verdict for claim in claims.values()} == {"SUPPORTED"} and "stand-in" in claims["planning"].reason
    np.testing.assert_allclose(found.arrays["model/paths"], found.arrays["reference/paths"], atol=1e-4)
    assert (found.metrics["relative"], found.metrics["problems"]) == (1, 60)
    assert found.metrics["success"] > 0.9 and found.metrics["success.blind"] < 0.5
    assert (np.linalg.norm(found.arrays["model/paths"][:, 0] - found.arrays["targets"], axis=1) > 0.15).all()


@pytest.mark.parametrize(
    "given", [gliding(model=None), earning(), earning(model=None)], ids=["linear", "return", "both"]
)
def test_fitted_dynamics_and_returns_pass(given):
    assert verdict(given)[0] == "SUPPORTED"


def loud_nuisance():
    """An exact model, of a latent in which a variable that is no part of the goal is far louder than the goal's."""
    given = gliding(goal=["x"], tolerance=0.05)
    return given | {
        "representations": given["representations"] * [1, 100],
        "model": lambda c, a: glide()(c, a * [1, 100]),
    }


def blind_to_y():
    given = gliding()
    return given | {"representations": given["representations"] * [1, 0], "model": lambda c, a: glide()(c, a * [1, 0])}


def shortcut():
    """A model that is exact for the logged actions, and believes in a magic one that the log never takes."""
    given = earning()
    actions = given["actions"].copy()
    actions[..., 1] = np.where(actions[..., 0] < 0, -np.abs(actions[..., 1]), actions[..., 1])
    states = np.cumsum(np.concatenate([given["representations"][:, :1], 0.3 * actions], axis=1), axis=1)

    def model(context, taken):
        return glide()(context, taken + ((taken[..., :1] < 0) & (taken[..., 1:] > 0)) * [20, 0])

    named = {"x": states[..., 0], "y": states[..., 1]}
    return given | {
        "representations": states,
        "states": named,
        "actions": actions,
        "rewards": states[:, 1:, 0],
        "model": model,
    }


@pytest.mark.parametrize(
    ("make", "blamed"),
    [
        (lambda: gliding(model=glide(-1)), "The dynamics are"),
        (loud_nuisance, "The cost is"),
        (lambda: earning(reward_model=lambda z: z[:, 1]), "The reward model is"),
        (shortcut, "Exploitation is"),
        (lambda: earning(model=lambda context, actions: glide()(context, actions[..., ::-1])), "The dynamics are"),
        (blind_to_y, "The representation is"),
        (
            lambda: gliding(planner=lambda context, actions, goals: 0.9 * np.sign(context - goals[:, None])),
            "Your planner is",
        ),
    ],
)
def test_a_failure_names_the_one_thing_to_blame(make, blamed):
    found, reason = verdict(make(), explain=True)
    assert (found, blamed in reason, reason.count("to blame")) == ("NOT_SUPPORTED", True, 1), reason


def test_a_cost_that_heeds_the_goal_mends_that():
    assert verdict(loud_nuisance() | {"cost": lambda z, goals: np.abs(z - goals)[:, 0]})[0] == "SUPPORTED"


@pytest.mark.parametrize("make", [gliding, earning])
def test_nan_loses_its_problem_and_no_other(make):
    def model(context, actions):
        return np.where(context[..., 1:] > 0, np.nan, glide()(context, actions))

    claims, found, _ = judge_planning(True, **make(model=model))
    rows = found.tables["problems"]
    assert claims["planning"].verdict == "NOT_SUPPORTED" and "returns NaN" in claims["planning"].reason
    assert 0 < rows["lost"].mean() < 1 and (rows["model"] <= rows["blind"]).filter(rows["lost"]).all()
    assert (rows["model"] - rows["reference"]).filter(~rows["lost"]).abs().max() < 0.1


def test_a_random_model_is_averaged_until_it_can_plan():
    def model(context, actions):
        return glide()(context, actions) + 0.3 * np.random.normal(size=(len(context), 1, 2))

    (claims, averaged, _), (_, single, _) = (judge_planning(**gliding(model=model, samples=n)) for n in (None, 1))
    assert claims["planning"].verdict == "SUPPORTED" and averaged.metrics["samples"] > 4
    assert single.metrics["relative"] < averaged.metrics["relative"]


def test_a_model_with_a_history_gets_the_frames_and_actions_that_really_came_before():
    def model(context, actions):
        np.testing.assert_allclose(np.diff(context, axis=1), 0.3 * actions[:, :2], atol=1e-3)
        return glide()(context, actions)

    assert verdict(gliding(model=model, history=3))[0] == "SUPPORTED"


def test_labels_reach_the_model_and_the_planner_as_they_were_given_and_a_goal_may_be_whole_numbers():
    rng, moves = np.random.default_rng(0), {"left": -1, "right": 1, "stay": 0}
    actions = rng.choice(list(moves), (150, 8))
    steps = np.vectorize(moves.get)(actions)
    places = np.cumsum(np.c_[rng.integers(-3, 4, 150), steps], axis=1)[..., None] * 1.0
    given = gliding(representations=places, actions=actions, states={"x": places[..., 0]}, goal="x", tolerance=0.5)

    def planner(context, past, goals):
        assert past.shape == (len(context), 0)
        return np.where(goals > context[:, -1], "right", "left")

    for code in (
        {"model": lambda context, taken: context + np.vectorize(moves.get)(taken).cumsum(axis=1)[..., None]},
        {"model": None, "predictor": lambda h, action: h + moves[action]},
        {"model": None, "planner": planner},
    ):
        assert judge_planning(**given | code)[1].metrics["success"] == 1


def test_a_torch_model_keeps_its_tensors_and_equals_the_plain_one():
    torch = pytest.importorskip("torch")

    class Glide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64))

        def forward(self, context, actions):
            return context + self.gain * actions.cumsum(1)

    tensors = judge_planning(**earning(model=Glide(), reward_model=lambda z: z.select(1, 0)))[1]
    np.testing.assert_allclose(
        tensors.arrays["model/paths"], judge_planning(**earning())[1].arrays["model/paths"], atol=1e-6
    )


def test_an_encoder_gets_the_states_in_the_order_given():
    given = gliding()
    given["states"] = dict(reversed(given["states"].items()))
    claims, found, _ = judge_planning(**given, encoder=lambda states: states[:, ::-1])
    assert (claims["planning"].verdict, "stand_in/encoder_misfit" in found.arrays) == ("SUPPORTED", False)
    with pytest.raises(latentcert.InputError, match="does not give the logged representations"):
        judge_planning(**given, encoder=lambda states: states)


def test_an_angle_is_reached_the_short_way_round():
    given = gliding(goal="x")
    angles = 3 * given["states"]["x"] % (2 * np.pi)
    latents = np.stack([np.cos(angles), np.sin(angles)], axis=-1)

    def model(context, actions):
        turned = np.arctan2(context[..., 1], context[..., 0]) + 0.9 * actions[..., 0].cumsum(axis=1)
        return np.stack([np.cos(turned), np.sin(turned)], axis=-1)

    claims, found, _ = judge_planning(**given | {"representations": latents, "states": {"x": angles}, "model": model})
    assert claims["planning"].verdict == "SUPPORTED" and found.arrays["periods"] == pytest.approx([2 * np.pi])


def test_a_stand_in_ends_episodes_where_the_log_does():
    given = earning()
    x = given["states"]["x"]
    lengths = np.minimum((np.maximum.accumulate(x, axis=1) <= 1).sum(axis=1) + 1, 9)
    given |= {"rewards": np.ones((150, 8)), "lengths": lengths, "reward_model": lambda z: 1.0 * (z[:, 0] <= 1)}
    with pytest.raises(latentcert.InputError, match="Give terminated="):
        judge_planning(**given)
    given = given | {"terminated": (x > 1).any(axis=1), "reward_model": lambda z: z[:, 0]}
    metrics = judge_planning(**given)[1].metrics
    assert metrics["return.reference"] == pytest.approx(8, abs=0.1) and metrics["return"] < 6


@pytest.mark.parametrize("make", limits.KINDS, ids=lambda make: make.__name__)
@pytest.mark.slow
def test_a_stand_in_that_cannot_be_right_is_untestable_and_says_why(make):
    found, reason = verdict(make(np.random.default_rng(0)) | {"protocol": SEARCH, "problems": 40})
    assert found == "UNTESTABLE" and any(cause in reason for cause in limits.KINDS[make]), reason


def test_an_encoder_that_cannot_be_fitted_is_untestable():
    given = gliding()
    # Narrow place fields show the state exactly, but there are too many for a small network to fit.
    fields = np.linspace(-3, 3, 120)
    latents = np.exp(-np.square((given["representations"][..., None] - fields) / 0.05)).reshape(150, 9, -1)
    checks = judge_planning(**given | {"representations": latents, "model": None, "problems": 30})[0]["stand_in"].checks
    assert [made.name for made in checks if made.passed is False] == ["encoder_misfit"]


def moved_by(actions, move, **changes):
    """The gliding point's study under other actions, each of which moves it by `move` of itself."""
    start = gliding()["representations"][:, :1]
    states = np.cumsum(np.concatenate([start, move(actions)], axis=1), axis=1)
    named = {"x": states[..., 0], "y": states[..., 1]}
    return gliding(representations=states, actions=actions, states=named, **changes)


def test_components_that_always_move_together_say_nothing_of_either_alone():
    together = gliding()["actions"][..., [0, 0]]
    found, reason = verdict(moved_by(together, lambda a: 0.3 * a))
    assert found == "UNTESTABLE" and "too narrow" in reason


def test_one_hot_actions_are_planned_as_such():
    moves = 0.3 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def model(context, actions):
        assert set(np.unique(actions)) == {0, 1} and (actions.sum(axis=2) == 1).all()
        return context + (actions @ moves).cumsum(axis=1)

    actions = np.eye(4)[np.random.default_rng(0).integers(4, size=(150, 8))]
    assert verdict(moved_by(actions, lambda a: a @ moves, model=model))[0] == "SUPPORTED"


def test_a_planner_that_leaves_the_log_s_range_is_neither_clipped_nor_believed():
    found, reason = verdict(gliding(planner=lambda context, actions, goals: 10 * (goals[:, None] - context)))
    assert found == "UNTESTABLE" and "actions beyond any in the log" in reason


def test_a_latent_that_remembers_is_shown_as_its_encoder_would_show_it():
    states = gliding()["representations"]
    latents = np.concatenate([states, 20 * (states - states[:, :1])], axis=2)
    metrics = judge_planning(**gliding(representations=latents, model=lambda c, a: glide()(c, np.dstack([a, 20 * a]))))[
        1
    ].metrics
    assert metrics["relative"] > 0.95


def test_where_actions_cost_something_doing_nothing_is_no_gain_and_a_reward_model_may_see_them():
    given = earning()
    given["rewards"] = -np.abs(given["rewards"]) - 0.5 * np.square(given["actions"]).sum(axis=2)

    def reward(latents, actions):
        return -np.abs(latents[:, 0]) - 0.5 * np.square(actions).sum(axis=1)

    assert verdict(given | {"reward_model": reward})[0] == "SUPPORTED"
    idle = judge_planning(**given | {"planner": lambda context, actions, goals: 0 * context})[1].metrics
    assert idle["relative"] == 0


def test_a_planner_may_take_gradients():
    torch = pytest.importorskip("torch")

    def planner(context, actions, goals):
        step = torch.zeros_like(context, requires_grad=True)
        (context + 0.3 * step - goals[:, None]).square().sum().backward()
        return (-step.grad / 0.18).clamp(-0.99, 0.99)

    given = gliding(planner=planner, model=None)
    assert verdict(given | {"representations": torch.as_tensor(given["representations"])})[0] == "SUPPORTED"


def test_a_task_that_actions_do_not_matter_to_is_untestable():
    claims = judge_planning(**earning(rewards=np.ones((150, 8))))[0]
    assert (claims["separation"].verdict, claims["planning"].verdict) == ("NOT_SUPPORTED", "UNTESTABLE")
    assert "does not tell planners apart" in claims["planning"].reason


def test_goals_that_a_drift_reaches_by_itself_are_no_problems():
    given = gliding(goal="x")
    drift = given["states"]["x"][:, :1] + 0.2 * np.arange(9)
    found, reason = verdict(given | {"states": given["states"] | {"x": drift}})
    assert found == "UNTESTABLE" and "solved by doing nothing" in reason


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"goal": ["x", "why"]}, 'The goal names "why", which is no variable'),
        ({"goal": [2]}, "The state's are 0 to 1"),
        ({"tolerance": 5}, r"Every start is already within the tolerance of 5: in 4 steps, .* never moves by more"),
        ({"tolerance": None}, "a goal needs a tolerance"),
        ({"goal": None, "tolerance": None}, "There is no task"),
        ({"goal": None, "tolerance": None, "reward_model": np.sum}, "Or give rewards="),
        ({"reward_model": np.sum}, "and not both"),
        ({"states": None}, "A goal speaks of the true state"),
        ({"horizon": 9}, "need episodes of 10 frames"),
        ({"model": lambda context, actions: context}, r"model\(context: .* returned float64 array \(\d+, 1, 2\)"),
        ({"cost": lambda z, goals: z - goals}, "should return one number for each"),
        ({"planner": lambda context, actions, goals: goals}, r"should return actions of shape \(16, steps, 2\)"),
        ({"simulator": object(), "encoder": np.asarray}, "takes no log"),
    ],
)
def test_bad_input_is_refused_before_anything_is_frozen(changes, message, tmp_path):
    with pytest.raises(latentcert.InputError, match=message):
        latentcert.certify_planning(**gliding(**changes), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
