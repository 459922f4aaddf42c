"""Small studies, each of which takes the auditor down another branch of the manual."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import latentcert
from benchmarks.worlds import draw
from tests import families, sensors, worlds
from tests.execution import tanks
from tests.execution.test_own_executor import Bilinear

BUILDERS = {}
QUICK = {"compiler_updates": 2, "table_error": 1.0}
QUICK_NETWORK = tanks.NETWORK | {"executor_updates": 40, "executor_width": 8}


def study(build):
    BUILDERS[build.__name__] = build
    return build


def rng():
    return np.random.default_rng(0)


def hexagon(noise=0.05):
    return worlds.carried(*worlds.dihedral(), rng(), trees=60, width=12, noise=noise)


def closure(out, data, latents=None, protocol=None, **options):
    latents = data.latents if latents is None else latents
    latentcert.certify_closure(data.table, latents, out=out, protocol={"diagnostics": []} | (protocol or {}), **options)


@study
def noisy(out):
    closure(out, hexagon(), gates={"one_step_error": 0.4})


@study
def far_from_the_origin(out):
    data = hexagon(noise=0.005)
    closure(out, data, data.latents + 1e6)


@study
def exact_float32(out):
    data = worlds.carried(*worlds.walled_grid(), rng(), trees=60, width=20)
    closure(out, data, data.latents.astype(np.float32) + 3)


@study
def target_noise(out):
    closure(out, hexagon(noise=0), protocol={"error": "nrmse", "target_noise": 0.1})


@study
def drift(out):
    data = hexagon()
    closure(out, data, rng().standard_normal((60, 12))[data.tree] + data.depth[:, None])


@study
def lookup(out):
    data = hexagon()
    closure(out, data, np.where(data.tree[:, None] % 2, np.eye(12)[data.state], data.latents))


@study
def constant(out):
    data = hexagon()
    closure(out, data, np.full_like(data.latents, 0.1), unseal="always")


@study
def sealed(out):
    closure(out, hexagon(), unseal="never")


@study
def stratum_not_in_test(out):
    data = hexagon()
    split = pl.Series(["train"] * 36 + ["dev"] * 12 + ["test"] * 12).gather(data.tree)
    table = data.table.with_columns(split=split, tag_batch=pl.Series(np.where(data.tree < 9, "early", "late")))
    closure(out, replace(data, table=table), protocol={"strata": ["tag_batch"]})


@study
def stored_predictions(out):
    data = worlds.carried(*worlds.setters(3), rng(), trees=60, width=10, noise=0.05)
    guesses = data.latents + 0.02 * rng().standard_normal(data.latents.shape)
    closure(out, data, predictions=guesses, two_step_predictions=guesses)


@study
def live_predictor(out):
    data = hexagon()
    closure(
        out, replace(data, table=data.table.drop("state")), predictor=lambda h, action: np.roll(h, len(action), axis=1)
    )


@study
def continuous(out):
    random, episodes, steps = rng(), 50, 6
    pushes, states = random.standard_normal((episodes, steps, 2)), [random.standard_normal((episodes, 4))]
    for push in pushes.transpose(1, 0, 2):
        states.append(0.9 * states[-1] + np.tile(push, 2) + 0.2 * push[:, :1] * np.roll(states[-1], 1, axis=1))
    states = np.stack(states, axis=1)
    sites = {"clear": states + 0.01 * random.standard_normal(states.shape), "half": states[..., :2]}
    latentcert.certify_closure(representations=sites, actions=pushes, states=states[..., 1:], out=out)


def lamp_and_cursor(rng):
    """Numbers and labels, a constant, a policy, a step that does nothing, and a predictor that falls a little short."""
    moves = np.array([[0.4, 0], [0, 0.4], [-0.3, -0.3], [0, 0]])
    x, frames, keys = np.column_stack([rng.standard_normal((60, 2)), np.zeros(60)]), [], []

    def step(x, key, felt=1.0):
        return np.column_stack([x[:, :2] + felt * moves[key], np.where(key == 3, 1, np.where(key == 0, 0, x[:, 2]))])

    for _ in range(12):
        frames.append(x)
        keys.append(np.where(rng.random(60) < 0.3, 2 * (x[:, 0] > 0), rng.integers(4, size=60)))
        x = step(x, keys[-1])
    states, keys = np.stack(frames, axis=1), np.stack(keys[:-1], axis=1)
    lamp = np.where(states[..., 2] > 0, "lit", "dark").astype(object)
    lamp[np.arange(60), -1] = [f"broken {episode}" if episode % 10 == 4 else "lit" for episode in range(60)]
    episode, time = np.divmod(np.arange(60 * 12), 12)
    table = {
        "id": [f"{e:02}/{t:02}" for e, t in zip(episode, time, strict=True)],
        "parent": [f"{e:02}/{t - 1:02}" if t else None for e, t in zip(episode, time, strict=True)],
        "action": [str(keys[e, t - 1]) if t else None for e, t in zip(episode, time, strict=True)],
        "split": np.array(["train", "train", "train", "dev", "test"])[episode % 5],
        "state_x": states[..., 0].ravel(),
        "state_y": states[..., 1].ravel(),
        "state_lamp": lamp.ravel().astype(str),
        "state_mass": rng.standard_normal(60)[episode],
    }
    latents = states.reshape(-1, 3) + 0.005 * rng.standard_normal((60 * 12, 3))
    return table, latents, lambda h, key: step(h, np.full(len(h), int(key)), felt=0.85)


@study
def lamp(out):
    table, latents, predictor = lamp_and_cursor(rng())
    latentcert.certify_closure(table, latents, predictor=predictor, protocol={"diagnostics": []}, out=out)


@study
def few_steps(out):
    """Each map has fewer training steps than it needs."""
    closure(
        out,
        worlds.carried(*worlds.dihedral(), rng(), trees=60, width=12, noise=0.3),
        gates={"min_units": 12},
        source={"shares": [5, 15, 80]},
    )


def blurred(latents, noise):
    """A control that follows the same rows, and holds less of their state."""
    return latents + noise * np.random.default_rng(1).standard_normal(latents.shape)


@study
def against_a_control(out):
    data = hexagon()
    closure(out, data, untrained=blurred(data.latents, 0.6))


@study
def control_beside_a_predictor(out):
    """The fitted maps are compared, and not the predictor. The control is worse than a constant at some variables."""
    table, latents, predictor = lamp_and_cursor(rng())
    options = {"predictor": predictor, "untrained": blurred(latents * [1, 0, 0], 0.2), "gates": {"models": 3}}
    latentcert.certify_closure(table, latents, protocol={"diagnostics": []}, out=out, **options)


@study
def rehearsed_control(out):
    data = clocked()
    sites = {"all": data["representations"], "turn": data["representations"][..., :2]}
    data |= {"representations": sites, "untrained": {name: blurred(site, 0.5) for name, site in sites.items()}}
    latentcert.certify_closure(**data, out=out, protocol={"diagnostics": []}, unseal="never")


def counter(out, actions, starts, splits, noise, control=None, **options):
    """A count modulo the number of `starts`, in one-hot, to which each action adds one more than its number."""
    size, (episodes, steps) = starts.max() + 1, actions.shape
    states = np.column_stack([starts, actions + 1]).cumsum(axis=1) % size
    latents = np.eye(size)[states] + noise * rng().standard_normal((episodes, steps + 1, size))
    table, rows = worlds.as_table(latents, actions, states.astype(str))
    table = pl.DataFrame(table).with_columns(split=pl.Series(splits.repeat(steps + 1)))
    options |= {"untrained": blurred(rows, control)} if control else {}
    latentcert.certify_closure(table, rows, out=out, protocol={"diagnostics": []}, **options)


@study
def tied_labels(out):
    """Every label is as common as the others, so any could be the constant guess."""
    actions, splits = (
        rng().integers(2, size=(20, 6)).repeat(3, axis=0),
        np.repeat(["train", "dev", "test"], [36, 12, 12]),
    )
    counter(out, actions, np.arange(60) % 3, splits, 0.02, control=0.6)


@study
def rare_actions(out):
    """Four actions of eight are short of training steps, and their p-values differ."""
    random, splits = rng(), np.repeat(["train", "dev", "test"], [120, 60, 20])
    rare = random.random((200, 6)) < np.where(splits == "train", 0.05, 0.4)[:, None]
    actions = random.integers(4, size=rare.shape) + 4 * rare
    counter(out, actions, random.integers(11, size=200), splits, 0.3, gates={"min_units": 4})


@study
def one_failed_part(out):
    """Noisy enough that dev selects a penalty, and with a gate that only `composition` fails."""
    closure(out, hexagon(noise=0.15), gates={"composition_error": 0.01})


def rollout(out, arguments, protocol=None, **options):
    latentcert.certify_rollout(**arguments | options, out=out, protocol={"diagnostics": []} | (protocol or {}))


def few(arguments, episodes=50, steps=7):
    """The first steps of the first episodes."""
    lengths = {"representations": steps + 1, "states": steps + 1, "actions": steps}
    return arguments | {name: arguments[name][:episodes, :length] for name, length in lengths.items()}


def joints(felt=1.0):
    """A joint swings by itself, under a motor. The predictor multiplies the torque by `felt`."""

    def swing(x, torque, felt=felt):
        return x @ [[0.86, 0.47], [-0.47, 0.86]] + felt * torque * [0, 0.15]

    random = rng()
    torques = random.standard_normal((50, 7, 1))
    states = families.play(partial(swing, felt=1.0), random.standard_normal((50, 2)), torques)
    return families.episodes(states, torques, states, horizon=2, predictor=swing)


@study
def linear_rollout(out):
    rollout(out, few(families.wheel(rng())), history=2, horizon=3)


@study
def deaf(out):
    """The predictor feels a third of the torque, so there are suspects."""
    rollout(out, joints(felt=0.3))


@study
def sampled(out):
    """The model is noisy, and gives NaN far from the origin."""
    data = joints()
    step = data.pop("predictor")

    def model(context, actions):
        frames = families.play(step, context[:, -1], actions[:, 1:])[:, 1:]
        frames += 0.05 * np.random.standard_normal(frames.shape)
        return np.where(np.abs(frames[..., :1]) > 1.8, np.nan, frames)

    rollout(out, data, model=model, history=2)


def noisy_log():
    """The joint's state is logged with noise, and its frames have a fainter noise of their own."""
    data = joints()
    logged, seen = np.random.default_rng(5).standard_normal((2, *data["states"].shape))
    return data | {"states": data["states"] + [0.4, 0.5] * logged, "representations": data["states"] + 0.25 * seen}


@study
def jittery(out):
    rollout(out, noisy_log())


@study
def jittery_folds(out):
    rollout(out, noisy_log(), {"folds": 2})


@study
def glitchy(out):
    """The state is logged with noise, and one value in fifty is far off. The frames have a noise of their own."""
    random = rng()
    pushes = random.standard_normal((200, 7, 2))
    states = families.play(lambda x, push: 0.8 * x + 0.6 * push, random.standard_normal((200, 2)), pushes)
    glitches = (random.random(states.shape) < 0.02) * random.choice([-5, 5], states.shape)
    logged = states + glitches + 0.5 * random.standard_normal(states.shape)
    rollout(out, {"representations": blurred(states, 0.4), "actions": pushes, "states": logged}, horizon=2)


@study
def seldom_wraps(out):
    """An angle stays a little under π, and now and then passes it."""
    random = rng()
    pushes = random.standard_normal((50, 7, 1))
    turn = np.pi - 0.8 + families.play(lambda x, push: 0.9 * x + 0.15 * push, random.normal(0, 0.4, (50, 1)), pushes)
    logged = (turn + np.pi) % (2 * np.pi) - np.pi
    rollout(out, {"representations": turn, "actions": pushes, "states": logged}, horizon=2)


@study
def stumbling(out):
    """The model is right, but that its third frame of four is the start again."""
    data = joints()
    step = data.pop("predictor")

    def model(context, actions):
        frames = families.play(step, context[:, -1], actions)[:, 1:]
        frames[:, 2:3] = context[:, -1:]
        return frames

    rollout(out, data, model=model, horizon=4)


@study
def dithered(out):
    """The predictor is right on average."""
    data, random = joints(), rng()
    rollout(out, data, {"samples": 4}, predictor=lambda x, a: data["predictor"](x, a) + random.normal(0, 0.1, x.shape))


@study
def readout(out):
    rollout(out, joints(), predictor=None, readout=lambda frames: frames)


@study
def rollout_folds(out):
    rollout(out, few(joints(felt=0.2), episodes=25), {"folds": 2})


@study
def rehearsed_rollout(out):
    rollout(out, joints(), predictor=None, unseal="never")


@study
def stateless_rollout(out):
    rollout(out, joints(), states=None)


@study
def wide(out):
    """Projected, at the better of two sites."""
    data = joints()
    frames = data["states"] @ rng().standard_normal((2, 400)) + 3
    rollout(out, data, representations={"half": data["states"][..., :1], "wide": frames}, predictor=None, history=3)


@study
def spanned(out):
    """The frames hold the future, which the model never outputs, so the reader is held to a span."""
    factors = {"world": "linear", "encoder": "future", "policy": "random", "noise": "none", "fault": "none"}
    rollout(out, draw(4, **factors, history=2, episodes=50, steps=8, horizon=2).arguments)


def rough_patch():
    """A push is noisy in a fifth of the places, and exact in the others."""
    random = rng()

    def step(x, push):
        return x * [0.9, 1] + push * [1, 0]

    def rough(x, push):
        return step(x, push + 0.4 * (x[:, 1:] < -0.6) * random.standard_normal(push.shape))

    pushes = random.uniform(-1, 1, (150, 6, 1))
    states = families.play(rough, random.uniform(-1, 1, (150, 2)), pushes)
    return families.episodes(states, pushes, states, predictor=step)


@study
def rough_rollout(out):
    rollout(out, rough_patch(), horizon=2)


@study
def rough_closure(out):
    latentcert.certify_closure(**rough_patch(), out=out, protocol={"diagnostics": []})


def knife_edge():
    """Faint noise now and then decides on which side of an edge the next step starts."""
    random = rng()

    def step(x, push):
        return 0.9 * x - np.sign(x) + push

    def noisy_step(x, push):
        return step(x, push) + random.normal(0, 0.02, x.shape)

    pushes = random.uniform(-1, 1, (150, 8, 1))
    states = families.play(noisy_step, random.uniform(-1, 1, (150, 1)), pushes)
    return families.episodes(states, pushes, states, predictor=step)


@study
def edgy_rollout(out):
    rollout(out, knife_edge(), horizon=5)


@study
def edgy_closure(out):
    latentcert.certify_closure(**knife_edge(), out=out, protocol={"diagnostics": []})


@study
def branching_labels(out):
    """Trees that branch, in an exact code, so that some starts repeat those of train."""
    data = hexagon()
    rollout(
        out,
        {"observations": data.table, "representations": np.eye(12)[data.state] + data.tree[:, None] % 8 / 16},
        horizon=2,
    )


def compass(episodes, steps):
    """A heading in degrees, an attitude whose sign is arbitrary, and a lamp of three colours."""
    random = rng()
    keys = random.integers(3, size=(episodes, steps))
    heading = random.uniform(-3, 3, (episodes, 1)) + np.pad(0.6 * keys - 0.4, [(0, 0), (1, 0)]).cumsum(axis=1)
    colour = np.pad(keys == 0, [(0, 0), (1, 0)]).cumsum(axis=1) % 3
    attitude = np.dstack([np.cos(heading / 2), *(np.sin(heading / 2) * part for part in (0.48, 0.6, 0.64))])
    attitude *= random.choice([-1, 1], (episodes, steps + 1, 1))
    latents = np.dstack([np.cos(heading), np.sin(heading), np.eye(3)[colour]])
    table = {
        "episode": np.arange(episodes).repeat(steps + 1),
        "step": np.tile(np.arange(steps + 1), episodes),
        "action": np.column_stack([np.full(episodes, None), keys.astype(str)]).ravel().tolist(),
        "state_heading": np.degrees(heading).ravel() % 360,
        "state_lamp": np.array(["red", "green", "blue"])[colour].ravel(),
    } | {f"state_q{n}": attitude[..., n].ravel() for n in range(4)}
    latents = (latents + 0.003 * random.standard_normal(latents.shape)).reshape(-1, 5)
    return {"observations": pl.DataFrame(table), "representations": latents}


@study
def long_compass_rollout(out):
    rollout(out, compass(episodes=10, steps=110), horizon=2)


@study
def long_compass(out):
    latentcert.certify_closure(**compass(episodes=10, steps=110), out=out, protocol={"diagnostics": []})


def clocked():
    """A clock, a turn that is logged as half an angle, a place, and a count that is faster in some episodes."""
    random, time = rng(), np.tile(np.arange(7, dtype=np.float32), (50, 1))
    pushes = random.standard_normal((50, 6, 2))
    moved = families.play(lambda x, push: x + push / 4, random.standard_normal((50, 2)), pushes)
    turn = np.pi + moved[..., 0]
    half = np.dstack([np.cos(turn / 2), np.sin(turn / 2)]) * np.sign(np.cos(turn / 2))[..., None]
    count = time * np.where(np.arange(50) % 5, 1, 1.1)[:, None]
    states = {"time": time / 50, "half": half, "place": moved[..., 1], "count": count}
    return {
        "representations": np.dstack([np.cos(turn), np.sin(turn), moved[..., 1], count]),
        "actions": pushes,
        "states": states,
    }


@study
def clocked_rollout(out):
    rollout(out, clocked(), horizon=2)


@study
def clocked_closure(out):
    latentcert.certify_closure(**clocked(), out=out, protocol={"diagnostics": []})


@study
def unseen_action(out):
    data = compass(episodes=50, steps=5)
    table = data["observations"].select("episode", "step", "action", "state_lamp")
    split = pl.Series(["train", "train", "train", "dev", "test"]).gather(table["episode"] % 5)
    action = pl.when(episode=4, step=2).then(pl.lit("new")).otherwise("action")
    rollout(out, data, observations=table.with_columns(split=split, action=action), horizon=2)


def simulate(out, slip, **options):
    """A cart on a slope, beside a lamp that a push turns on. With the chance `slip`, a push does nothing."""
    gymnasium = pytest.importorskip("gymnasium")

    class Cart(gymnasium.Env):
        action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Box(-99, 99, (3,), float)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.seen = np.array([self.np_random.standard_normal(), 1, 0])
            return self.seen, {}

        def step(self, action):
            felt = action if self.np_random.random() >= slip else 0
            self.seen = np.array([0.8 * self.seen[0] + felt - 0.5, 1 - felt, felt])
            return self.seen, 0.0, bool(self.seen[0] > 1.7), False, {}

    def state(seen):
        return {"place": seen[0], "lamp": "lit" if seen[2] else "dark"}

    arguments = {"simulator": Cart(), "encoder": np.asarray, "state": state, "episodes": 50, "steps": 7}
    rollout(out, arguments, horizon=2, source={"branches": 30}, **options)


@study
def simulated(out):
    simulate(out, slip=0.0, history=2)


@study
def slippery(out):
    """The predictor knows nothing of slipping."""
    simulate(
        out, slip=0.2, predictor=lambda h, push: np.tile([push - 0.5, 1 - push, push], (len(h), 1)) + h * [0.8, 0, 0]
    )


def on_a_ring(out, moves, episodes, steps):
    """Each action is a sign and a shift of a place on a ring of eleven, so only some pairs commute."""
    random = rng()
    actions, states = random.integers(len(moves), size=(episodes, steps)), [random.integers(11, size=episodes)]
    for sign, shift in np.array(moves)[actions].transpose(1, 2, 0):
        states.append((sign * states[-1] + shift) % 11)
    states = np.stack(states, axis=1)
    latents = np.eye(11)[states] + 0.02 * random.standard_normal((*states.shape, 11))
    latentcert.certify_closure(
        representations=latents, actions=actions, states=states.astype(str), out=out, protocol={"diagnostics": []}
    )


@study
def long_dev(out):
    """Each action and each pair has over 500 dev walks."""
    on_a_ring(out, [(1, 1), (1, 3), (-1, 0)], 1500, 30)


@study
def many_actions(out):
    on_a_ring(out, [(sign, shift) for sign in (1, -1) for shift in range(1, 10)], 150, 16)


def beside_noise(continuous=False):
    """Episodes of a system of three dimensions, mixed with five of noise."""
    random = rng()
    turn, pushes = 0.9 * np.linalg.qr(random.standard_normal((3, 3)))[0], random.standard_normal((2, 3))
    actions = random.standard_normal((50, 8, 2)) if continuous else random.integers(2, size=(50, 8))
    states = families.play(
        lambda x, a: x @ turn + (a @ pushes if continuous else pushes[a]), random.standard_normal((50, 3)), actions
    )
    latents = np.dstack([states + 0.01 * random.standard_normal(states.shape), random.standard_normal((50, 9, 5))])
    return families.episodes(latents @ random.standard_normal((8, 8)) + 5, actions, states)


def in_subspace(out, arguments, subspace="closed", **options):
    latentcert.certify_closure(**arguments, out=out, protocol={"diagnostics": [], "subspace": subspace}, **options)


@study
def closed(out):
    in_subspace(out, beside_noise())


@study
def closed_continuous_sites(out):
    """One site has no closed part."""
    arguments = beside_noise(continuous=True)
    sites = {"hiss": np.random.default_rng(1).standard_normal((50, 9, 4)), "mixed": arguments["representations"]}
    in_subspace(out, arguments | {"representations": sites}, gates={"subspace_unexplained": 0.2})


@study
def nothing_closed(out):
    data = hexagon()
    closure(out, data, rng().standard_normal(data.latents.shape), {"subspace": "closed"}, unseal="always")


@study
def closed_on_dev(out):
    data = hexagon()
    sites = {"all": data.latents, "half": data.latents[:, :6].astype(np.float32)}
    closure(out, data, sites, {"subspace": "closed"}, unseal="never")


@study
def directions(out):
    """One is given twice, one is faint and one is zero."""
    in_subspace(out, beside_noise(), rng().standard_normal((8, 4))[:, [0, 1, 1, 2, 3]] * [1, 1, 2, 1e-9, 0])


@study
def written_directions(out):
    protocol = f"[protocol]\ndiagnostics = []\nsubspace = {np.eye(12, 3).tolist()}\n"
    latentcert.run(hexagon().write(out.with_name("study"), protocol), out)


@study
def carrier_sweep(out):
    path = out.with_suffix(".toml")
    path.write_text(
        'certificate = "closure"\n[primary]\n"source.strength" = 0.0\n[protocol]\ndiagnostics = []\n'
        '[source]\nkind = "carrier"\ntree_paths = 1\nstress = "warp"\n[[sweep]]\n"source.strength" = [0.0, 0.4]\n'
    )
    latentcert.run(path, out)


@study
def learned(out):
    pytest.importorskip("torch")
    path = out.with_suffix(".toml")
    path.write_text(
        'certificate = "closure"\n[protocol]\nsources = "roots"\nerror = "nrmse"\ndiagnostics = []\n'
        '[source]\nkind = "learned"\nexamples = 512\nlayers = 1\nwidth = 8\ntest_cases = 4\ntree_paths = 2\n'
        "event_accuracy = 0.0\nevent_probe = 0.0\n"
        '[[sweep]]\nseed = [0, 1]\n"source.checkpoint" = [0.25, 0.5, 1.0]\n'
    )
    latentcert.run(path, out)


def jars(trees=20):
    data, names = worlds.grow(worlds.setters(3)[0], rng(), trees=trees), ("red", "green", "blue")
    return data.table.with_columns(
        text=pl.Series([f"jar {row} holds {names[state]} and is" for row, state in enumerate(data.state)]),
        answer=pl.Series(names).gather(data.state),
    )


def ask(out, table, model, source, protocol=None, **options):
    protocol = {"diagnostics": [], "patch_pairs": 10} | (protocol or {})
    latentcert.certify_closure(table, out=out, model=str(model), source=source, protocol=protocol, **options)


@study
def prompts(out):
    from tests.tiny_models import save_tiny

    ask(out, jars(), save_tiny("llama", out.with_name("model")), {"sites": ["h0", "h2"], "position": -3})


def tables(values):
    return {name: sensors.as_table(each) for name, each in values.items()}


@study
def two_sensors(out):
    latentcert.certify_substitution(tables(sensors.shared_latent(rng())), sensors.entities(), out=out)


@study
def three_sensors(out):
    """One is pure noise, and has the user's regressor."""
    values = sensors.shared_latent(rng())
    values["hiss"] = rng().standard_normal(values["touch"].shape)
    options = {"compiler": {"hiss": Ridge()}, "unseal": "always", "protocol": {"response": "touch", "diagnostics": []}}
    latentcert.certify_substitution(tables(values), sensors.entities().drop("category"), out=out, **options)


def sense(out, values, protocol=None, group=1, stratum="category", **options):
    number = np.arange(len(values["touch"]))
    entities = pl.DataFrame({"entity": number, "group": number // group, stratum: number // group % 4})
    protocol = {"diagnostics": [], "response": "touch"} | (protocol or {})
    latentcert.certify_substitution(values, entities.cast(pl.String), out=out, protocol=protocol, **options)


@study
def category_only(out):
    random = rng()
    latent = random.standard_normal((4, 3))[np.arange(150) % 4]
    sense(out, {name: sensors.sensed(latent, random, features=4) for name in ("touch", "sound")})


@study
def folds(out):
    """Some values are empty or absurd, and one channel of the response is pure noise."""
    random = rng()
    values = sensors.related(random, 48, features=6)
    values["touch"][..., 0] = random.standard_normal(values["touch"].shape[:3])
    for each in values.values():
        for lost in (np.nan, 9999, 1e200):
            each[random.random(each.shape) < 0.003] = lost
    sense(out, values, {"folds": 4}, group=2, stratum="session")


@study
def folds_own_compiler(out):
    """The third sensor is an embedding of pure noise."""
    values = sensors.related(rng(), 30, repeats=3) | {"hiss": np.random.default_rng(1).standard_normal((30, 7))}
    protocol = {"folds": 3, "bridge": ["9", "12", "7"], "response_repeat": [1, 2]}
    sense(out, values, protocol, compiler={"sound": Ridge()}, unseal="always")


@study
def one_query(out):
    """The paper's fit, with the user's rank and some lost evidence, and too few entities to fail a strict gate."""
    values = sensors.related(rng(), 30)
    values["sound"][::3, 0, :, 0] = np.nan
    protocol = {"ridge": 0.01, "chart_rank": 2, "panels": [["0", "1"], ["2", "3"]], "bridge": ["9"]}
    sense(out, values, protocol, gates={"test_nmmse": 1e-3})


@study
def lost_repeats(out):
    """The last repeat has drifted, and half of the entities have lost it."""
    values = sensors.related(rng(), 36, repeats=3)
    values["touch"][:, :, 2] += 1.5
    values["touch"][::2, :, 2] = np.nan
    values["touch"][1::4, :, 1] = np.nan
    sense(out, values, {"folds": 3, "response_repeat": [1, 2]})


def press(out, repeats, **protocol):
    """Presses 150 objects, of which some in train and in test are hard, and spoils some readings of each split.

    None is hard in dev, since responses would have no limits if most of its outliers came again.
    """
    random = rng()
    stiffness = np.exp(0.3 * random.standard_normal((150, 1, 1, 1)))
    stiffness[np.r_[:90:10, 120:150:10]] = random.uniform(8, 30, (12, 1, 1, 1))
    force = stiffness * np.linspace(0.25, 3, 12)[:, None, None] ** random.normal(1.3, 0.15, (150, 1, 1, 1))
    touch, sound = (each * random.normal(1, 0.02, (150, 12, repeats, 1)) for each in (force, force ** (2 / 3)))
    response = touch[:, :, -1]
    response[[20, 120], 7] *= 100  # A spike in a hard object.
    response[[30, 130], 9] = np.nan
    response[[1, 91, 121], 4:] = -999  # Marks.
    response[[2, 92, 122], 8:] += 100  # Just half of the bridge.
    response[[3, 123], :7] += 100  # Most of the queries, but not most of the bridge.
    touch[94, 4:, 0] += 100  # All of the bridge, in one repeat.
    entities = pl.DataFrame({"entity": np.arange(150), "split": np.repeat(["train", "dev", "test"], [90, 30, 30])})
    protocol |= {"diagnostics": [], "response": "touch", "panels": [["0", "1"], ["2", "3"]]}
    values = {"touch": touch, "sound": sound}
    latentcert.certify_substitution(values, entities.cast(pl.String), out=out, protocol=protocol, unseal="always")


@study
def pressed_once(out):
    press(out, repeats=1)


@study
def pressed_twice(out):
    press(out, repeats=2)


@study
def pressed_folds(out):
    press(out, repeats=1, folds=3)


def execution(out, protocol=None, made=None, **options):
    """The tanks, by default with a given executor and one step of evidence, so that no network is trained."""
    pytest.importorskip("torch")
    made = made or tanks.tables()
    modalities = {name: made[name].filter(step=0) for name in ("drip", "hum")}
    options = {"executor": Bilinear(), "unseal": "always"} | options
    options["protocol"] = tanks.PROTOCOL | QUICK | ({} if options["executor"] else QUICK_NETWORK) | (protocol or {})
    latentcert.certify_execution(made["trajectories"], modalities, made["entities"], out=out, **options)


@study
def step_executor(out):
    execution(out, {"executor": "step", "compiler": "gru"}, executor=None)


@study
def state_space_executor(out):
    execution(out, {"chart_rank": "auto"}, executor=None, unseal="never")


@study
def own_executor(out):
    """Its information is under this floor, which costs the paper's verdict alone."""
    execution(out, gates={"information_floor": 1e6, "alpha": 0.1})


@study
def lost_values(out):
    """Readouts, a test word, a sensor and sessions are lost, among entities in groups of three."""
    made, row = tanks.tables(), pl.int_range(pl.len())
    kept = made["trajectories"].filter((pl.col("entity") != "150") | (pl.col("word") != "fill top"))
    made["trajectories"] = kept.with_columns(level_1=pl.when(row % 41 > 0).then("level_1"))
    made["hum"] = made["hum"].filter(~pl.col("entity").is_in(["003", "160"]))
    made["hum"] = made["hum"].with_columns(session=pl.format("day {}", pl.col("entity").cast(int) % 5))
    made["entities"] = made["entities"].with_columns(group=pl.format("g{}", row // 3))
    execution(out, made=made)


@study
def no_shared_tail(out):
    """Its chart also has rank 1, and its entities no attributes, so that it has each placeholder."""
    made = tanks.tables()
    made["trajectories"] = made["trajectories"].with_columns(scored=pl.col("step") > 0)
    execution(out, {"chart_rank": 1}, made | {"entities": made["entities"].select("entity", "split")})


@study
def more_than_order(out):
    """The tails are shared, but one word pushes harder than its reverse. Its entities lie on a grid."""
    made, row = tanks.tables(), pl.int_range(pl.len())
    harder = pl.col("action_1") * pl.when(pl.col("word") == "fill top").then(1.5).otherwise(1.0)
    made["trajectories"] = made["trajectories"].with_columns(harder)
    made["entities"] = made["entities"].with_columns(attribute_leak=row % 4, attribute_pump=row // 4 % 3)
    execution(out, {"match_on": ["pump"], "blind": {"drip": ["pump"]}}, made)


class Memoryless(Bilinear):
    """Reads only the earlier of the two steps that it is shown."""

    def features(self, observation, action, theta):
        return super().features(observation[:, 0, :0], action[:, 0], theta)


@study
def shifted_log(out):
    """A device with no memory, whose response is logged a step after its action."""
    made = tanks.tables()
    rows = made["trajectories"].join(made["entities"], on="entity")
    first, second = (pl.col(f"action_{n}").shift(fill_value=0).over("entity", "word", order_by="step") for n in "12")
    rows = rows.with_columns(level_1=first * pl.col("attribute_pump"), level_2=second * pl.col("attribute_leak"))
    made["trajectories"] = rows.select(made["trajectories"].columns)
    execution(out, {"history": 2}, made, executor=Memoryless())


@study
def executor_sweep(out):
    pytest.importorskip("torch")
    files = tanks.write(
        out.parent / "files", tanks.tables(), **QUICK | QUICK_NETWORK | {"executor": "program", "compiler_updates": 0}
    )
    sweep = {"sweep": [{"protocol.executor_updates": [10, 20]}], "gates": {"oracle_nmse": 1e3}}
    latentcert.run(files | sweep, out)
