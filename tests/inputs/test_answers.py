"""The mistakes that users make in their own code. Each is met before anything is frozen, and shows the call."""

import re

import numpy as np
import pytest

import latentcert
from latentcert.inputs.answers import Call
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import Layout
from tests.trajectories.planning.worlds import GOAL, earning, gliding

torch = pytest.importorskip("torch")

GIVEN = gliding(episodes=30)
LOG = {"actions": GIVEN["actions"], "states": GIVEN["states"]}
LOG["representations"] = torch.as_tensor(GIVEN["representations"], dtype=torch.float32)
LINEAR = torch.nn.Linear(2, 2)


def right(context, actions):
    return context + 0.3 * actions.cumsum(1)


def refusal(certify, tmp_path, kind=latentcert.InputError, **given):
    with pytest.raises(kind) as caught:
        certify(**given, out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


MISTAKES = {
    "a tuple": (lambda z: (z, None), r"a tuple of 2 \[float32 tensor \(.*\), None\]; .* only the frames"),
    "a dictionary": (lambda z: {"z": z, "reward": 0}, r"a dict of 2 \['z': float32 tensor \(.*\), 'reward': 0\]"),
    "nothing": (lambda z: None, "None; it should return one array of shape"),
    "too narrow": (lambda z: z[..., :1], r"float32 tensor \(.*, 1\); it should return one array of shape \(.*, 2\)"),
    "whole numbers": (lambda z: z.long(), r"int64 tensor \(.*\); it should return floats"),
    "truth values": (lambda z: z > 0, r"bool tensor \(.*\); it should return floats"),
    "no real device": (lambda z: z.to("meta"), r"float32 tensor \(.*\) on meta; .* has no values"),
}
OF_TIME = {
    "one step": (lambda z: z[:, -1], r"float32 tensor \(\d+, 2\); .* \(\d+, 4, 2\)\. .* goes in predictor="),
    "time first": (lambda z: z.transpose(0, 1), r"float32 tensor \(4, \d+, 2\); .* The batch comes first"),
    "a list of steps": (lambda z: list(z.unbind(1)), r"a list of 4 \[.*, …\]; .* The batch comes first"),
}
TASKS = {"rollout": (latentcert.certify_rollout, {"horizon": 4}), "planning": (latentcert.certify_planning, GOAL)}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("mistake", MISTAKES | OF_TIME)
def test_a_models_wrong_answer_is_shown_beside_its_call(task, mistake, tmp_path):
    (certify, more), (spoil, message) = TASKS[task], (MISTAKES | OF_TIME)[mistake]
    said = refusal(certify, tmp_path, **LOG, **more, model=lambda context, actions: spoil(right(context, actions)))
    call = r"model\(context: float32 tensor \((\d+), 1, 2\), actions: float32 tensor \(\1, 4, 2\)\) returned "
    assert re.match(call + message, said), said


@pytest.mark.parametrize("mistake", MISTAKES)
def test_so_is_a_predictors(mistake, tmp_path):
    spoil, message = MISTAKES[mistake]
    said = refusal(latentcert.certify_closure, tmp_path, **LOG, predictor=lambda h, action: spoil(h + action))
    assert re.match(r"predictor\(h: float32 tensor \((\d+), 2\), action: float32 tensor \(\1, 2\)\) returned ", said)
    assert re.search(message, said), said


@pytest.mark.parametrize(
    ("given", "name", "call"),
    [
        (GIVEN, "cost", r"cost\(latents: float64 array \(16, 2\), goals: float64 array \(16, 2\)\)"),
        (GIVEN, "planner", r"planner\(context: .* \(16, 1, 2\), actions: .* \(16, 0, 2\), goals: .* \(16, 2\)\)"),
        (GIVEN, "encoder", r"encoder\(states: float64 array \(\d+, 2\)\)"),
        (earning(), "reward_model", r"reward_model\(latents: float64 array \(16, 2\)\)"),
        (LOG | {"horizon": 4}, "readout", r"readout\(latents: float32 tensor \(\d+, 2\)\)"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isidentifier() else "",
)
def test_every_other_function_shows_its_call_whether_it_raises_or_answers_wrongly(given, name, call, tmp_path):
    certify = latentcert.certify_rollout if name == "readout" else latentcert.certify_planning
    said = refusal(certify, tmp_path, **given | {name: lambda *each: (torch.as_tensor(each[0]), {})})
    assert re.match(call + r" returned a tuple of 2 .*; it should return ", said), said
    said = refusal(certify, tmp_path, **given | {name: lambda *each: torch.zeros(len(each[0]), device="meta")})
    assert re.match(call + " returned .* on meta; .* has no values", said), said
    said = refusal(certify, tmp_path, ZeroDivisionError, **given | {name: lambda *each: 1 / 0})
    assert re.search("The call was " + call, said), said


@pytest.mark.parametrize("certify", [latentcert.certify_rollout, latentcert.certify_planning])
def test_a_simulators_encoder_shows_its_call(certify, tmp_path):
    world = {"simulator": pytest.importorskip("gymnasium").make("Pendulum-v1"), "steps": 12}
    said = refusal(certify, tmp_path, **world, encoder=lambda seen: seen[-1])
    assert said.startswith("encoder(observations: float32 array (13, 3)) returned float32 array (3,); it should")
    said = refusal(certify, tmp_path, TypeError, **world, encoder=lambda seen, actions: LINEAR(seen))
    assert "encoder(observations: float32 array (13, 3), actions: float32 array (12, 1)). A torch module gets" in said


def test_float64_that_a_function_hands_to_a_float32_module_is_named(tmp_path):
    wide = LOG | {"representations": LOG["representations"].double(), "horizon": 4}
    said = refusal(latentcert.certify_rollout, tmp_path, RuntimeError, **wide, model=lambda c, a: LINEAR(right(c, a)))
    assert "The call was model(context: float64 tensor (16, 1, 2), actions: float64 tensor (16, 4, 2))" in said


def test_a_module_gets_its_own_type_even_from_a_model_of_another(tmp_path):
    class Stop(Exception):
        pass

    class Reward(torch.nn.Linear):
        def forward(self, latents):
            if len(super().forward(latents)) > 16:  # These are the model's frames.
                raise Stop
            return latents[:, 0]

    given = earning(model=right, reward_model=Reward(2, 1))
    given["representations"] = torch.as_tensor(given["representations"])
    assert "reward_model(latents: float32 tensor" in refusal(latentcert.certify_planning, tmp_path, Stop, **given)


def test_a_swap_is_seen_where_the_horizon_is_the_size_of_the_first_batch(tmp_path):
    actions = np.random.default_rng(0).normal(size=(30, 17, 2))
    states = np.pad(actions.cumsum(1), [(0, 0), (1, 0), (0, 0)])
    given = {"representations": states, "actions": actions, "states": states, "horizon": 16}
    said = refusal(latentcert.certify_rollout, tmp_path, **given, model=lambda c, a: right(c, a).swapaxes(0, 1))
    assert "The batch comes first" in said


def test_a_model_that_squeezes_fails_before_the_plans_have_grown_short(tmp_path):
    said = refusal(latentcert.certify_planning, tmp_path, **LOG, **GOAL, model=lambda c, a: right(c, a).squeeze())
    assert re.search(r"actions: float32 tensor \((\d+), 1, 2\)\) returned float32 tensor \(\1, 2\)", said), said


def test_whole_numbers_may_predict_frames_that_are_whole():
    layout = Layout.of(read_arrays(np.eye(3), "the latents")["latent"])
    call = Call("predictor", lambda h: h.astype(int), h=np.eye(3))
    np.testing.assert_array_equal(call.flat_frames(layout, (3,)), np.eye(3))
