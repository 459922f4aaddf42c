"""The wrappers on stand-ins with each library's methods. They compute plain sums, so any slip in timing shows."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import latentcert
from latentcert import InputError, wrappers
from latentcert.inputs.calling import Layout
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.model import Model, OwnCode
from tests.trajectories.planning.worlds import earning
from tests.worlds import judge_planning

torch = pytest.importorskip("torch")
gymnasium = pytest.importorskip("gymnasium")

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (3, 6, 1))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def symexp(values):
    return np.sign(values) * np.expm1(np.abs(values))


class Part(torch.nn.Module):
    """A module with these attributes, which calls `function`."""

    def __init__(self, function=None, **attributes):
        super().__init__()
        self.weight, self.function = torch.nn.Parameter(torch.ones(1)), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.function(*arguments)


def late(frames, actions):
    """Each frame's successor is the window's first frame, plus the last action and ten times the first."""
    return frames[:, :1] + actions + 10 * actions[:, :1]


def late_rollout(context, actions):
    frames = list(context.swapaxes(0, 1))
    for step in range(1, actions.shape[1]):
        frames.append(frames[step - 1] + actions[:, step] + 10 * actions[:, step - 1])
    return np.stack(frames[2:], 1)


def lewm():
    def encode(info):
        return {"emb": info["pixels"][..., 0, 0], "size": sizes.append(info["pixels"].shape[3:])}

    sizes, embed = [], Part(lambda actions: actions @ torch.tensor([[1.0], [2.0]]), input_dim=2)
    return Part(encode=encode, predict=late, action_encoder=embed, predictor=Part(num_frames=2), sizes=sizes)


def test_lewm_pairs_each_frame_with_the_standardised_block_of_actions_that_leaves_it():
    wrapped = wrappers.LeWM(model := lewm(), {"action": np.array([1, 5, np.nan])}, image_size=2)
    assert (wrapped.history, wrapped.stride) == (2, 2)
    context, blocks = ACTIONS[:, :2] + 7, np.concatenate([ACTIONS, ACTIONS[::-1]], 2)
    close(wrapped.model(context, blocks), late_rollout(context, (blocks - 3) / 2 @ [[1], [2]]))
    frames = wrapped.encoder(np.full((1, 4, 6, 3), [255, 0, 51], np.uint8))
    close(frames, [[(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]])
    assert model.sizes == [(2, 3)]
    log = {"pixels": np.full((3, 7, 2, 2, 3), [255, 0, 51], np.uint8), "action": ACTIONS}
    episodes = [{key: each[episode] for key, each in log.items()} for episode in range(3)]
    _, read = latentcert.read_episodes(episodes, observation="pixels", action="action", encoder=wrapped.encoder)
    close(read, frames.expand(21, 3))
    with pytest.raises(InputError, match=r"Give stride=2 with a log, or simulator=FrameSkip\(env, 2\)"):
        wrapped.model(context, ACTIONS)
    with pytest.raises(InputError, match="as uint8"):
        wrapped.encoder(np.zeros((1, 4, 4, 3)))


@pytest.mark.parametrize("keys", [("proprio", "action"), ("action", "proprio")])
def test_dino_wm_puts_the_action_in_its_own_part_of_each_token(keys):
    place = 1 + keys.index("action")
    extras = torch.nn.ModuleDict({key: Part(lambda values: values, in_chans=1, emb_dim=1) for key in keys})
    model = Part(extra_encoders=extras, history_size=2, predict=lambda tokens: late(tokens, tokens[..., place, None]))
    wrapped = wrappers.DinoWM(model, dict.fromkeys(keys, np.array([-1, 1])))
    context = np.arange(48.0).reshape(3, 2, 4, 2)
    close(wrapped.model(context, ACTIONS), late_rollout(context, ACTIONS[..., None]))
    close(wrapped.cost(np.ones((1, 4, 2)) * [2, 3], np.zeros((1, 4, 2))), [2**2 + 3**2])


def dreamer(action_weights=(1.0,)):
    """Its memory adds the action to the last sample. Its posterior adds what is seen, and its prior doubles."""

    def recur(inputs, memory):
        return inputs[..., :1] + inputs[..., 1:] @ torch.tensor(action_weights)[:, None]

    def imagination(sample, memory, action):
        memory = recur(torch.cat([sample, action], -1), memory)
        return 2 * memory[..., None], memory

    rssm = Part(
        get_initial_states=lambda shape: (torch.zeros(*shape, 1), torch.full((*shape, 1, 1), 5.0)),
        _representation=lambda memory, seen: (None, (memory + seen)[..., None]),
        recurrent_model=recur,
        imagination=imagination,
        initial_recurrent_state=torch.zeros(1),
    )
    embed = Part(lambda seen: seen["rgb"][:, 0, 0, :1], cnn_keys=["rgb"], mlp_keys=[], cnn_input_dim=(3, 2, 2))
    heads = {"reward_model": lambda z: torch.cat([0 * z[:, :1], z[:, :1]], 1), "continue_model": lambda z: z[:, 1:]}
    return Part(rssm=rssm, encoder=embed, **heads)


def test_dreamer_takes_each_action_before_the_observation_that_it_led_to():
    wrapped = wrappers.DreamerV3(dreamer(), gymnasium.spaces.Box(0, 4, (1,)))
    seen, actions = np.uint8([255, 0, 255])[:, None, None, None] * np.ones((2, 2, 3), np.uint8), np.array([[4], [1]])
    latents = wrapped.encoder(seen, actions)
    close(latents, [[5.5, 5], [6, 6.5], [6, 5.5]])
    close(wrapped.model(latents[None, :2], np.array([[[4], [1], [3]]])), [[[11, 5.5], [23, 11.5]]])
    frames = np.array([[0.1, 1], [0.1, -1]])
    close(wrapped.reward_model(frames), [[symexp(20 * np.tanh(0.05))] * 2, [False, True]])
    with pytest.raises(InputError, match=r"3 observations and 3 actions.*actions\[:-1\]"):
        wrapped.encoder(seen, np.zeros((3, 1)))
    with pytest.raises(InputError, match=r"\(3, 2, 2\), and these have \(3, 4, 4\)"):
        wrapped.encoder(np.zeros((3, 4, 4, 3), np.uint8), actions)


def test_labels_reach_dreamer_as_one_hot_vectors_from_a_simulator_too():
    class Still(gymnasium.Env):
        action_space = gymnasium.spaces.MultiDiscrete([2, 2], start=[0, 3])

        def reset(self, seed=None):
            return np.zeros((2, 2, 3), np.uint8), {}

        def step(self, action):
            return self.reset()[0], 0, False, False, {}

    wrapped = wrappers.DreamerV3(dreamer((1.0, 2.0, 10.0, 20.0)), Still.action_space)
    _, latents = latentcert.collect_forest(Still(), wrapped.encoder, episodes=1, steps=1, policy=lambda _: [1, 3])
    close(latents[:, 1], [5, 4.5 + 2 + 10])
    with pytest.raises(InputError, match="chooses among 2 and 2"):
        wrapped.model(latents[None, :1], np.array([[[1, 5]]]))


class Tdmpc2(Part):
    def __init__(self, **settings):
        usual = {"multitask": False, "obs": "state", "obs_shape": {"state": (1,)}, "action_dim": 1, "num_bins": 0}
        super().__init__(cfg=SimpleNamespace(**usual | settings), drop=torch.nn.Dropout())

    def encode(self, seen, task):
        return self.drop(seen) * self.weight

    def next(self, z, action, task):
        return z + action * self.weight

    def reward(self, z, action, task):
        return 10 * z + action

    def termination(self, z, task):
        return (z > 1).float()


def test_tdmpc2_rewards_an_action_from_the_frame_before():
    wrapped, previous = wrappers.TDMPC2(Tdmpc2(episodic=True)), np.array([[0.5], [2]])
    close(wrapped.model(np.ones((3, 1, 1)), ACTIONS), 1 + ACTIONS.cumsum(1))
    close(wrapped.reward_model(previous[::-1], np.array([[3], [3]]), previous), [[8, 23], [True, False]])


def test_tdmpc2_pads_a_tasks_observations_and_actions():
    model = Tdmpc2(multitask=True, tasks="ab", obs_shape={"state": (2,)}, action_dim=2)
    model._action_masks = torch.tensor([[1, 1], [1, 0]])
    wrapped = wrappers.TDMPC2(model, task=1)
    for actions in ([[[3]]], [[[3, 9]]]):
        close(wrapped.model(wrapped.encoder(np.ones((1, 1)))[None], np.array(actions)), [[[4, 0]]])
    with pytest.raises(InputError, match="Give task=, from 0 to 1"):
        wrappers.TDMPC2(model)


def keyed(function, reads, writes):
    def keys(text):
        return [("next", key[:-1]) if key.endswith("'") else key for key in text.split()]

    return Part(function, in_keys=keys(reads), out_keys=keys(writes))


def test_torchrl_gives_each_part_the_keys_that_it_reads():
    parts = {"encoder": keyed(lambda x: 2 * x, "x", "z"), "dynamics": keyed(lambda a, z: z - a, "action z", "z'")}
    parts["reward_head"] = keyed(lambda z, a, after: z + 10 * a + 100 * after, "z action z'", "reward'")
    wrapped = wrappers.TorchRL(Part(**parts, done_head=keyed(lambda after: after - 3, "z'", "done'")))
    close(wrapped.model(wrapped.encoder({"x": np.ones(3)})[:, None], ACTIONS), 2 - ACTIONS.cumsum(1))
    close(wrapped.reward_model(np.array([[3], [4]]), np.full((2, 1), 2), np.ones((2, 1))), [[321, 421], [0, 1]])


def test_torchrl_dreamer_sees_the_first_observation_before_any_step():
    prior = Part(lambda state, belief, action: (2 * (state + action), state + action), state_dim=1, rnn_hidden_dim=1)
    posterior = keyed(None, "belief' seen'", "state'")
    posterior.module = lambda belief, seen: [belief + seen]
    rssm = Part(rssm_prior=Part(module=prior), rssm_posterior=posterior)
    heads = keyed(None, "state' belief'", "decoded'"), keyed(torch.sub, "state' belief'", "reward'")
    parts = torch.nn.ModuleList([keyed(torch.neg, "observation'", "seen'"), rssm, *heads])
    wrapped = wrappers.TorchRLDreamer(Part(module=parts, in_keys=[]))
    latents = wrapped.encoder(np.array([1, 2, 3]), np.array([10, 20]))
    close(latents, [[-1, 0], [7, 9], [24, 27]])
    close(wrapped.model(latents[None, 1:2], np.array([[20, 1]])), [[[54, 27], [110, 55]]])
    close(wrapped.reward_model(latents), [[-1, -2, -3], [False] * 3])


def test_a_wrapper_evaluates_the_present_weights_where_they_are_and_leaves_the_module_as_it_was():
    model, seen = Tdmpc2(), np.ones((50, 1))
    wrapped = wrappers.TDMPC2(model)
    model.weight.data *= 3
    close(pickle.loads(pickle.dumps(wrapped.encoder))(seen), 3 * seen)
    assert not wrapped.encoder(seen).requires_grad and model.training and model.drop.training
    plans = torch.zeros(50, 2, 1, requires_grad=True)
    wrapped.model(seen[:, None], plans)[:, -1].sum().backward()
    close(plans.grad, 3)
    model.to("meta", torch.float64)
    model.next = lambda z, action, task: action  # Arithmetic on "meta" takes seconds to import.
    rolled = wrapped.model(seen[:, None], np.zeros((50, 2, 1), np.float32))
    assert (rolled.device.type, rolled.dtype) == ("meta", torch.float64)


def test_a_random_encoder_repeats_itself_on_one_episode_and_not_on_another():
    model = Tdmpc2()
    model.encode = lambda seen, task: torch.rand_like(seen)
    first, again, other = map(wrappers.TDMPC2(model).encoder, np.array([[0, 1], [0, 1], [0, 2]]))
    assert torch.equal(first, again) and first[0] != other[0]


def test_another_librarys_model_is_refused():
    with pytest.raises(InputError, match="DreamerV3 wraps the world model of sheeprl's dreamer_v3, and this Tdmpc2"):
        wrappers.DreamerV3(Tdmpc2(), None)


def test_frame_skip_carries_out_its_actions_in_order_until_the_episode_ends():
    real, env = gymnasium.make("Pendulum-v1"), wrappers.FrameSkip(gymnasium.make("Pendulum-v1", max_episode_steps=3), 2)
    real.reset(seed=0), env.reset(seed=0)
    steps = [real.step(np.float32([torque])) for torque in (2, -1, 1)]
    first, last = env.step(np.float32([2, -1])), env.step(np.float32([1, 2]))
    close([first[0], last[0]], [steps[1][0], steps[2][0]])
    close([first[1], last[1]], [steps[0][1] + steps[1][1], steps[2][1]])
    assert (env.action_space.shape, first[3], last[3]) == ((2,), False, True)


def test_a_plan_earns_nothing_after_the_first_ending_that_the_reward_model_sees():
    own = OwnCode(Layout((1,), np.dtype(float)), ActionSet((), -np.ones(1), np.ones(1)))
    own = replace(own, reward_model=lambda z: (z[:, 0], z[:, 0] == 2))
    frames = np.array([[1, 2, 4, 8], [1, 4, 8, 2]], float)[..., None]
    close(Model(own, False).cost(frames[:, 0], frames)(frames, frames, np.arange(2)), [-3, -15])


@pytest.mark.slow
def test_planning_hands_a_reward_model_the_frame_before_each_step():
    rewarded = []

    class Gliding(Tdmpc2):
        def next(self, z, action, task):
            return z + 0.3 * action

        def reward(self, z, action, task):
            return -self.next(z, action, task)  # The wrong sign, so that the blame's own calls are made too.

    wrapped = wrappers.TDMPC2(Gliding())

    def reward_model(latents, actions, previous):
        rewarded.append(float((latents - previous - 0.3 * actions).abs().mean()))
        return wrapped.reward_model(latents, actions, previous)

    given = earning(model=wrapped.model, reward_model=reward_model, horizon=3, problems=20)
    claim = judge_planning(True, **given | {"representations": torch.tensor(given["representations"]).float()})[0]
    assert "The reward model is to blame" in claim["planning"].reason
    assert max(rewarded[1:]) < 0.02  # The first call is a trial on frames that stand still.
