"""States and actions as robots log them: with a clock, a quaternion of one sign, targets, or made after the fact."""

import numpy as np
import pytest

import latentcert
from latentcert.inputs.episodes.reading import EpisodeSettings, read_trajectories
from latentcert.inputs.forest import bare_forest
from latentcert.trajectories.derived_actions import are_derived
from tests.worlds import judge_rollout

RNG = np.random.default_rng(3)
A = RNG.normal(size=(70, 14, 2))
S = np.cumsum(np.concatenate([RNG.normal(size=(70, 1, 2)), A / 4], axis=1), axis=1)
CLOCK = np.broadcast_to(np.arange(15, dtype=np.float32) / 50, (70, 15))
ANGLE = np.pi + S[..., 0] / 3
HALF = np.stack([np.cos(ANGLE / 2), np.sin(ANGLE / 2)], axis=-1) * np.sign(np.cos(ANGLE / 2))[..., None]
CIRCLE = np.stack([np.cos(ANGLE), np.sin(ANGLE)], axis=-1)


def turned(h, angle):
    at = (h[:, 0] + 1j * h[:, 1]) * np.exp(1j * angle)
    return np.column_stack([at.real, at.imag])


CASES = {
    "a clock": (S, A, {"time": CLOCK, "at": S}, lambda h, a, gain: h + gain * a / 4),
    "half an angle": (CIRCLE, A[..., :1], HALF, lambda h, a, gain: turned(h, gain * a[:, 0] / 12)),
    "targets": (S, S[:, :-1] + A, S, lambda h, target, gain: h + gain * (target - h) / 4),
}


@pytest.mark.parametrize(("gain", "verdict"), [(1, "SUPPORTED"), (0.2, "NOT_SUPPORTED")])
@pytest.mark.parametrize("name", CASES)
def test_the_model_alone_decides_the_verdict(name, gain, verdict):
    latents, actions, states, step = CASES[name]
    data = {"representations": latents, "actions": actions, "states": states, "horizon": 2}
    claims, _, opened = judge_rollout(data | {"predictor": lambda h, a: step(h, a, gain)})
    assert claims["rollout"].verdict == verdict, claims["rollout"].reason
    assert ('Outside the claim: "time"' in " ".join(opened.earlier["test"].notes)) == (name == "a clock")


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_clock_and_half_an_angle_are_audited_and_the_probe_reads_the_rotation(tmp_path, cli):
    latents, states = np.dstack([CIRCLE, S[..., 1:]]), np.dstack([CLOCK, HALF, S[..., 1:]])
    made = latentcert.certify_closure(latents, actions=A, states=states, out=tmp_path / "run", unseal="always")
    assert cli("audit", tmp_path / "run")[0] == 0
    assert np.abs((made.probe()(latents)[..., 1:3] * HALF).sum(axis=-1)).min() > 0.99


def test_actions_that_were_worked_out_from_the_states_show_no_effect():
    data = {"representations": S, "actions": np.diff(S, axis=1), "states": S, "horizon": 2}
    claim = judge_rollout(data | {"predictor": lambda h, a: h + a})[0]["action_effect"]
    assert (claim.verdict, "to the last bit" in claim.reason) == ("UNTESTABLE", True)


@pytest.mark.parametrize("states", [np.float32, np.float64])
@pytest.mark.parametrize("commands", [A, A.astype(np.float32), A.round(), (4 * A).round() / 4])
def test_commands_that_are_simply_added_to_the_state_are_not_taken_for_those(states, commands):
    def derived(**arrays):
        settings = EpisodeSettings(kind="files", **{name: name for name in arrays})
        read = read_trajectories(settings, lambda name: (arrays[name], name), 0)
        return are_derived(bare_forest(read.observations.part("train")[0]))

    for start in (S[:, :1], 0 * S[:, :1]):
        path = np.cumsum(np.concatenate([start, commands], axis=1).astype(states), axis=1)
        assert not derived(representations=path, actions=commands, states=path)
    assert derived(representations=S, actions=np.diff(S.astype(states), axis=1), states=S.astype(states))
