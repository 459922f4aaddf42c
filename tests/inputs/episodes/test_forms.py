"""One system, stored in every form, gives the same parts and so the same figures."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentcert
from latentcert.runs.arguments import closure_draft
from latentcert.runs.plan import make_plan
from latentcert.workers.scheduler import Scheduler
from tests.families import joints, wheel
from tests.worlds import judge_closure, judge_rollout


def system(seed, continuous, count=45):
    """Lists of latents, actions and states, of episodes of 5 to 9 frames."""
    rng = np.random.default_rng(seed)
    data = joints(rng, felt=1) if continuous else wheel(rng)
    lengths = rng.integers(5, 10, count)
    cut = {"representations": 0, "actions": 1, "states": 0}
    return [[each[: n - fewer] for each, n in zip(data[name], lengths, strict=False)] for name, fewer in cut.items()]


def padded(episodes, size, fill):
    return np.stack([np.concatenate([e, np.full((size - len(e), *e.shape[1:]), fill, e.dtype)]) for e in episodes])


def forms(h, a, s):
    lengths = [len(each) for each in h]
    ids, flat = np.repeat(np.arange(len(h)), lengths), {"representations": np.vstack(h), "states": np.vstack(s)}
    taken, led = [np.concatenate([e, e[:1]]) for e in a], [np.concatenate([e[-1:], e]) for e in a]
    listed = {"representations": h, "actions": a, "states": s}
    pads = {"representations": padded(h, 11, np.nan), "states": padded(s, 11, 0), "lengths": lengths}

    def table(actions):
        actions, states = np.concatenate(actions), flat["states"]
        columns = {f"action_{i}": c for i, c in enumerate(actions.T)} if actions.ndim > 1 else {"action": actions}
        columns |= {"episode": ids} | {f"state_{i}": column for i, column in enumerate(states.T)}
        return {"observations": pl.DataFrame(columns), "representations": flat["representations"]}

    yield "lists", listed
    yield "lists by position", listed | {"observations": h, "representations": None}
    yield "plain lists", {name: [each.tolist() for each in values] for name, values in listed.items()}
    yield "taken from each frame", listed | {"actions": taken, "action_timing": "from"}
    yield "led to each frame", listed | {"actions": led, "action_timing": "to"}
    yield "padded", pads | {"actions": padded(a, 10, 0)}
    yield "padded, from", pads | {"actions": padded(taken, 11, -1), "action_timing": "from"}
    yield "padded, masked", pads | {"actions": np.ma.masked_equal(padded(a, 10, -999), -999)}
    yield "flat", flat | {"actions": np.concatenate(a), "episode": ids}
    yield "flat, from", flat | {"actions": np.concatenate(taken), "episode": ids.astype(str), "action_timing": "from"}
    yield "flat, by lengths", flat | {"actions": np.concatenate(led), "lengths": lengths, "action_timing": "to"}
    yield "table, from", table(taken) | {"action_timing": "from"}
    yield "table, to", table(led) | {"action_timing": "to"}
    yield "patch tokens", listed | {"representations": [each.reshape(len(each), 2, -1) for each in h]}
    yield "sites by position", listed | {"observations": {"latent": h}, "representations": None}
    # Between each two frames lie two others, which a stride must pass over. A held action is one label.
    dense = {name: [np.repeat(e, 3, axis=0)[: 3 * len(e) - 2] for e in listed[name]] for name in flat}
    for episode in dense["representations"]:
        episode[np.arange(len(episode)) % 3 > 0] = np.nan
    between = [np.repeat(e, 3) if e.ndim == 1 else e.reshape(-1, 1) for e in a]
    yield "stride", dense | {"actions": between, "stride": 3}


def split_arguments(arguments):
    settings = ("lengths", "episode", "action_timing", "stride", "blocks", "jumps")
    options = {name: arguments[name] for name in settings if name in arguments}
    return {name: value for name, value in arguments.items() if name not in options}, options


def plan_of(arguments):
    inputs, options = split_arguments(arguments)
    return make_plan(closure_draft(options, **inputs), Scheduler())


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.booleans())
def test_every_form_is_the_same_study(seed, continuous):
    digests = {name: plan_of(arguments).digest for name, arguments in forms(*system(seed, continuous))}
    assert digests == dict.fromkeys(digests, digests["lists"])


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_every_form_gives_the_same_figures(continuous):
    found = {}
    for name, arguments in forms(*system(0, continuous)):
        inputs, options = split_arguments(arguments)
        found[name] = judge_closure(inputs, **options)[1], judge_rollout(inputs | {"horizon": 3}, **options)[1]
    assert found == dict.fromkeys(found, found["lists"])
    assert found["lists"][1]["captured"] > 0.99


@pytest.mark.slow
def test_a_study_file_takes_the_same_settings(tmp_path, cli):
    arguments = dict(forms(*system(0, False)))["padded, from"]
    np.savez(tmp_path / "data.npz", **{name: value for name, value in arguments.items() if name != "action_timing"})
    keys = "".join(f'{name} = "data.npz:{name}"\n' for name in ("actions", "states", "lengths"))
    np.save(tmp_path / "latents.npy", arguments["representations"])
    (tmp_path / "study.toml").write_text(
        f'certificate = "closure"\n[source]\nkind = "files"\nrepresentations = "latents.npy"\n{keys}'
        'action_timing = "from"\n'
    )
    status, text, _ = cli("check", tmp_path)
    assert (status, plan_of(arguments).digest in text.replace("\n", "")) == (0, True)
    said = " ".join(text.split())
    assert "Read 45 episodes of 5 to 9 frames" in said
    assert 'The actions are 4 labels: "0", "1", "2", "3". The state\'s variables are read as numbers' in said
    assert cli("run", tmp_path, "--out", tmp_path / "run", "--set", "source.stride=2")[0] == 0
    assert cli("audit", tmp_path / "run")[0] == 0
    assert "Read 45 episodes of 3 to 5 frames" in (tmp_path / "run/report.html").read_text()


def test_a_stride_joins_the_actions_in_order_for_the_users_model():
    data = joints(np.random.default_rng(0), felt=1)
    step = data["predictor"]
    claims, metrics, _ = judge_rollout(
        data | {"horizon": 4, "predictor": lambda h, u: step(step(h, u[:, :3]), u[:, 3:])}, stride=2
    )
    assert (claims["rollout"].verdict, metrics["latent_error.4"]) == ("SUPPORTED", pytest.approx(0, abs=1e-9))


def test_a_stride_makes_words_of_discrete_actions():
    data, seen = wheel(np.random.default_rng(0)), set()

    def predictor(h, action):
        seen.update(map(tuple, action.tolist()))
        return h

    assert judge_rollout(data | {"horizon": 3}, stride=2)[0]["rollout"].verdict == "SUPPORTED"
    judge_closure(data | {"predictor": predictor}, stride=2)
    assert seen == {(first, second) for first in range(4) for second in range(4)}


def recording(steps, seed=0):
    actions = np.random.default_rng(seed).integers(3, size=steps)
    angle = np.cumsum(np.r_[0, np.array([0.31, 0.73, 1.19])[actions]])
    circle = np.column_stack([np.cos(angle), np.sin(angle)]) * (1 + np.arange(steps + 1)[:, None] / steps)
    return {"representations": circle, "actions": actions, "states": circle}


def test_blocks_cut_recordings_in_time_order_with_a_gap_between_splits():
    parts = [recording(steps, seed) for seed, steps in enumerate((3000, 2000))]
    plan = plan_of({name: [part[name] for part in parts] for name in parts[0]} | {"blocks": 50})
    source, times = plan.first_primary.source, {}
    for split, count in (("train", 30), ("dev", 10), ("test", 10)):
        table = source.load(split, Scheduler()).tables["observations"]
        assert (table["unit"].n_unique(), (table["parent"] < 0).sum()) == (count, count)
        times[split] = [3001 * int(episode) + int(step) for episode, step in table["id"].str.split("/")]
    # Train ends with the first recording, so only dev and test need a gap.
    assert (max(times["train"]), min(times["dev"])) == (3000, 3001)
    assert min(times["test"]) - max(times["dev"]) > 90


@pytest.mark.usefixtures("no_report")
def test_one_long_recording_is_offered_blocks_and_then_passes():
    with pytest.raises(latentcert.InputError, match="set blocks"):
        latentcert.certify_closure(**{name: values[None] for name, values in recording(200_000).items()})
    assert latentcert.certify_rollout(**recording(4000), blocks=100).verdict == "SUPPORTED"
    assert latentcert.score_closure(**recording(4000), blocks=100).metrics["one_step.relative"] < 0.01


@pytest.mark.parametrize("timing", ["from", "to"])
def test_stored_predictions_with_a_row_for_each_frame_follow_the_timing(timing):
    data = joints(np.random.default_rng(0), felt=1)
    step, h, a = data.pop("predictor"), data["representations"], data["actions"]
    one = np.stack([step(h[:, t], a[:, t]) for t in range(13)], axis=1)
    two = np.stack([step(one[:, t], a[:, t + 1]) for t in range(12)], axis=1)
    expected = judge_closure(data | {"predictions": one, "two_step_predictions": two})[1]
    one, two = (np.concatenate([p, 9 * h[:, :n]][:: 1 if timing == "from" else -1], 1) for n, p in ((1, one), (2, two)))
    stored = data | {"predictions": one, "two_step_predictions": two}
    assert judge_closure(stored, action_timing=timing)[1] == expected
    assert expected["one_step.relative"] < 1e-12
    if timing == "to":
        assert judge_closure(stored)[1] == expected
    else:
        with pytest.raises(latentcert.InputError, match=r'frame t \+ 1. Set action_timing="from"'):
            judge_closure(stored)
