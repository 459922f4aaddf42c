"""Synthetic episodes of the kinds that users bring, each with its right verdicts.

A family gives the arguments of `certify_closure` and `certify_rollout` from a random generator.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

DIRECTIONS = np.vstack([np.eye(3), -np.eye(3)])


def play(step, start, actions):
    frames = [start]
    for time in range(actions.shape[1]):
        frames.append(step(frames[-1], actions[:, time]))
    return np.stack(frames, axis=1)


def embed(rng, *parts, noise=1e-3, width=20):
    joined = np.concatenate(parts, axis=-1)
    basis = np.linalg.qr(rng.standard_normal((width, width)))[0][: joined.shape[-1]]
    return joined @ basis + noise * rng.standard_normal((*joined.shape[:-1], width))


def episodes(latents, actions, states, **more):
    return {"representations": latents, "actions": actions, "states": states, **more}


def cursor(rng, obeys):
    """A cursor creeps through a cube, beside a loud code for the last key. It may follow other keys than the logged."""
    keys = rng.integers(6, size=(120, 13))
    pressed = keys[:, 1:] if obeys else rng.integers(6, size=(120, 12))
    places = play(lambda x, key: x + 0.15 * DIRECTIONS[key], rng.standard_normal((120, 3)), pressed)
    return episodes(embed(rng, places, np.eye(6)[keys]), keys[:, 1:], places)


def unseen_counter(rng):
    """Six readable constants would lift an average over the one variable that moves, which the latent lacks."""
    keys = rng.integers(3, size=(120, 13))
    constants = np.tile(rng.standard_normal((120, 1, 6)), (1, 13, 1))
    counter = 15 * rng.standard_normal((120, 1)) + np.cumsum(2 * keys - 1, axis=1)
    return episodes(embed(rng, constants, np.eye(3)[keys]), keys[:, 1:], np.dstack([constants, counter]))


def rare_alarms(rng):
    """Seven rows in eight are quiet, and the latent cannot tell the twelve alarms apart."""
    keys = rng.integers(8, size=(120, 13))
    alarms = np.char.add("alarm ", rng.integers(12, size=keys.shape).astype(str))
    context = np.tile(rng.standard_normal((120, 1, 4)), (1, 13, 1))
    return episodes(embed(rng, context, np.eye(8)[keys]), keys[:, 1:], np.where(keys == 7, alarms, "quiet"))


def regulated_spring(rng, force, exploration):
    """The logged push follows the position. With no `force` it does nothing, and the spring is a curved one."""
    x = rng.uniform(1.2, 2.2, (120, 1)) * np.exp(1j * rng.uniform(0, 2 * np.pi, (120, 1)))
    frames, pushes = [np.hstack([x.real, x.imag])], []
    for _ in range(12):
        position, speed = frames[-1].T
        rule = np.digitize(position, [-0.9, 0.9])
        pushes.append(np.where(rng.random(120) < exploration, rng.integers(3, size=120), rule))
        speed = speed - (0.4 * position + force * (pushes[-1] - 1) if force else np.tanh(position))
        frames.append(np.column_stack([position + 0.5 * speed, speed]))
    states = np.stack(frames, axis=1)
    return episodes(embed(rng, states), np.stack(pushes, axis=1), states)


def _shove(x, move, slides=True):
    paddle = x[:, :2] + 0.12 * move
    touches = np.linalg.norm(x[:, 2:] - paddle, axis=1, keepdims=True) < 0.35
    return np.hstack([paddle, x[:, 2:] + (0.09 * move * touches if slides else 0)])


def _shoved(rng):
    block = rng.uniform(-1.5, 1.5, (150, 2))
    moves = rng.uniform(-1, 1, (150, 16, 2))
    return play(_shove, np.hstack([block + rng.uniform(-0.3, 0.3, (150, 2)), block]), moves), moves


def paddle(rng, slides):
    """A paddle drags a block when near it. In the predictor, the block may stay where it is."""
    states, moves = _shoved(rng)
    return episodes(states, moves, states, predictor=partial(_shove, slides=slides))


def blind_encoder(rng):
    """The latent holds where the block began, which a probe reads well, and never sees it move."""
    states, moves = _shoved(rng)
    return episodes(embed(rng, states[..., :2], np.repeat(states[:, :1, 2:], 17, axis=1)), moves, states)


def _oscillate(x, push, substeps):
    position, speed = x.T
    for _ in range(substeps):
        speed = speed + 0.08 * (position - position**3 - 0.1 * speed + push[:, 0])
        position = position + 0.08 * speed
    return np.column_stack([position, speed])


def double_well(rng, substeps=1, felt=1.0, stored=False, force=0.3):
    """The predictor is the simulator, which may feel only a share of the push, or its stored predictions."""
    pushes = rng.uniform(-force, force, (120, 14, 1))
    states = play(partial(_oscillate, substeps=substeps), rng.uniform(-1.8, 1.8, (120, 2)), pushes)

    def predictor(x, push):
        return _oscillate(x, felt * push, substeps)

    if not stored:
        return episodes(states, pushes, states, predictor=predictor)
    first = np.stack([predictor(states[:, t], pushes[:, t]) for t in range(14)], axis=1)
    second = np.stack([predictor(first[:, t], pushes[:, t + 1]) for t in range(13)], axis=1)
    return episodes(states, pushes, states, predictions=first, two_step_predictions=second)


def tanks(rng, logged):
    """Two draining tanks under a slowly varying pump. The log holds the pump's flow, or white noise."""
    flow = play(lambda u, kick: 0.7 * u + kick, np.zeros((120, 1)), 0.1 * rng.standard_normal((120, 14, 1)))[:, 1:]

    def drain(levels, u):
        upper, lower = levels.T
        return np.column_stack([0.8 * upper + u[:, 0], 0.75 * lower + 0.25 * upper])

    levels = play(drain, rng.uniform(-3, 3, (120, 2)), flow)
    return episodes(embed(rng, levels, noise=1e-4), flow if logged else rng.standard_normal(flow.shape), levels)


def _spin(x, angles):
    turned = (x[..., 0] + 1j * x[..., 1]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=-1)


def wheel(rng, drift=0.25, turn=0.12, noise=0.0, flicker=0):
    """A wheel turns by itself, and four settings speed or slow it. `flicker` adds columns of pure noise."""
    settings = rng.integers(4, size=(120, 13))
    start = _spin(np.column_stack([rng.uniform(0.6, 1.4, 120), np.zeros(120)]), rng.uniform(0, 2 * np.pi, 120))
    states = play(lambda x, setting: _spin(x, drift + turn * (setting - 1.5)), start, settings)
    latents = np.dstack([embed(rng, states, noise=noise), 0.3 * rng.standard_normal((120, 14, flicker))])
    return episodes(latents, settings, states)


def swelling(rng):
    """The predictor turns the wheel rightly, and makes it 13% larger each time."""
    data = wheel(rng, drift=1.3, turn=0.5)
    return data | {
        "representations": data["states"],
        "predictor": lambda x, setting: 1.13 * _spin(x, 1.3 + 0.5 * (setting - 1.5)),
    }


def latch(rng):
    """Exactly affine, under a faint jitter. Most presses of the two switches find the latch already so."""
    keys = rng.choice(4, size=(120, 12), p=[0.25, 0.25, 0.1, 0.4])

    def press(x, key):
        return np.column_stack([x[:, 0] + (key == 0) - (key == 1), np.where(key < 2, x[:, 1], key == 2)])

    states = play(press, np.column_stack([4 * rng.standard_normal(120), np.zeros(120)]), keys)
    return episodes(embed(rng, states, noise=2e-4), keys, states)


def weighed_cursor(rng):
    """The state also lists a mass, which only the noise of weighing it changes."""
    data = cursor(rng, obeys=True)
    mass = np.tile(rng.standard_normal((120, 1, 1)), (1, 13, 1))
    return data | {
        "representations": np.dstack([data["representations"], mass]),
        "states": np.dstack([data["states"], mass + 0.02 * rng.standard_normal(mass.shape)]),
    }


def dials(rng, as_one=False):
    """Each action sets one of eight dials to one of three marks. As one label, the state hardly ever recurs."""
    keys = rng.integers(24, size=(1000, 5))

    def turn(marks, key):
        return np.where(np.arange(8) == (key // 3)[:, None], (key % 3)[:, None], marks)

    marks = play(turn, rng.integers(3, size=(1000, 8)), keys)
    latents = embed(rng, np.eye(3)[marks].reshape(1000, 6, 24), noise=0.0, width=32)
    return episodes(latents, keys, marks @ 3 ** np.arange(8) if as_one else np.array(["low", "mid", "high"])[marks])


def icy_cursor(rng, count=400):
    """The latent is the state, and one move in twelve goes astray. Such rare, large errors take many episodes."""
    keys = rng.integers(6, size=(count, 13))
    made = np.where(rng.random(keys.shape) < 1 / 12, rng.integers(6, size=keys.shape), keys)
    places = play(lambda x, key: x + DIRECTIONS[key], 4 * rng.standard_normal((count, 3)), made)
    return episodes(places, keys, places)


def _swing(x, torques):
    pairs = _spin(x.reshape(len(x), -1, 2), 0.5) * 0.98
    pairs[..., 1] += 0.15 * torques
    return pairs.reshape(x.shape)


def joints(rng, felt):
    """Three joints swing by themselves, each with a motor. The predictor multiplies the torques by `felt`."""
    torques = rng.standard_normal((120, 13, 3))
    states = play(_swing, 1.5 * rng.standard_normal((120, 6)), torques)
    return episodes(states, torques, states, predictor=lambda x, torque: _swing(x, torque * felt))


def _coast(x, force):
    return np.hstack([x[:, :2] + 0.3 * x[:, 2:], 0.6 * x[:, 2:] + force])


def coasting(rng):
    """The state is a position alone, on which a force shows only a step later."""
    forces = rng.standard_normal((120, 13, 2))
    frames = play(_coast, rng.standard_normal((120, 4)), forces)
    return episodes(embed(rng, frames), forces, frames[..., :2])


def passenger(rng, noise=0.2):
    """The logged steering copies a velocity that the state omits, and does nothing. The predictor credits it."""

    def step(x, velocity):
        return np.hstack([x[:, :2] + 0.4 * velocity, _spin(x[:, 2:], 0.2)])

    frames = play(lambda x, _: step(x, x[:, 2:]), rng.standard_normal((120, 4)) * [4, 4, 1, 1], np.zeros((120, 13)))
    return episodes(
        frames, frames[:, :-1, 2:] + noise * rng.standard_normal((120, 13, 2)), frames[..., :2], predictor=step
    )


def boxed_cursor(rng, stops):
    """A cursor in a box, beside a context. The predictor may go through the walls."""

    def step(x, key, wall=2):
        return np.hstack([np.clip(x[:, :3] + DIRECTIONS[key], -wall, wall), x[:, 3:]])

    keys = rng.integers(6, size=(120, 13))
    frames = play(step, np.hstack([rng.integers(-2, 3, (120, 3)), rng.standard_normal((120, 2))]), keys)
    return episodes(frames, keys, frames[..., :3], predictor=partial(step, wall=2 if stops else np.inf))


def resting_cursor(rng):
    """A seventh key does nothing, and both the latent and the measured state jitter."""
    keys = rng.integers(7, size=(120, 13))
    moves = np.vstack([DIRECTIONS, np.zeros(3)])
    places = play(lambda x, key: x + 0.4 * moves[key], rng.standard_normal((120, 3)), keys)
    return episodes(embed(rng, places, noise=0.006), keys, places + 0.002 * rng.standard_normal(places.shape))


def careless(rng, fault):
    """The double well's simulator as a model of whole rollouts, with a fault that its last step hardly shows."""

    def model(context, pushes):
        felt = {"first push only": [1] + [0] * 9, "last push reversed": [1] * 9 + [-1], "detour": [1] * 10}[fault]
        pushes = pushes * np.array(felt)[:, None]
        frames = play(partial(_oscillate, substeps=1), context[:, -1], pushes)[:, 1:]
        return frames + (fault == "detour") * (np.arange(10) < 9)[:, None]

    return double_well(rng) | {"predictor": None, "model": model}


def cursor_and_goal(rng, kept=1.0, jitter=0.0):
    """A goal stays where it is, and may be measured with a jitter. The predictor keeps only a share of it each step."""

    def step(x, key, kept=kept):
        return np.hstack([x[:, :3] + 0.3 * DIRECTIONS[key], kept * x[:, 3:]])

    keys = rng.integers(6, size=(120, 13))
    frames = play(partial(step, kept=1.0), rng.standard_normal((120, 5)), keys)
    measured = frames + jitter * rng.standard_normal(frames.shape) * (np.arange(5) >= 3)
    return episodes(frames + 0.005 * rng.standard_normal(frames.shape), keys, measured, predictor=step)


@dataclass(frozen=True)
class Family:
    """Whether each certificate should be SUPPORTED. None where it is not asked."""

    make: Any
    closure: bool | None
    rollout: bool | None


FAMILIES = {
    "cursor that obeys": Family(partial(cursor, obeys=True), True, True),
    "cursor that ignores its keys": Family(partial(cursor, obeys=False), False, False),
    "cursor with a noisy constant": Family(weighed_cursor, True, True),
    "cursor on ice": Family(icy_cursor, None, True),
    "counter that the latent lacks": Family(unseen_counter, False, False),
    "rare alarms": Family(rare_alarms, False, False),
    "fixed policy, no force": Family(partial(regulated_spring, force=0, exploration=0), False, False),
    "exploring policy, no force": Family(partial(regulated_spring, force=0, exploration=0.25), False, False),
    "exploring policy, real force": Family(partial(regulated_spring, force=0.4, exploration=0.25), True, True),
    "paddle simulator": Family(partial(paddle, slides=True), True, True),
    "paddle with a frozen block": Family(partial(paddle, slides=False), False, False),
    "encoder blind to the block": Family(blind_encoder, False, False),
    "double well simulator": Family(double_well, True, True),
    "double well simulator, long steps": Family(partial(double_well, substeps=10), True, True),
    "double well, deaf": Family(partial(double_well, felt=0.0), False, False),
    "double well, a quarter of the push": Family(partial(double_well, felt=0.25), False, False),
    "double well, thrice the push": Family(partial(double_well, felt=3.0), False, False),
    "double well, stored": Family(partial(double_well, stored=True, force=3), True, None),
    "double well, stored and deaf": Family(partial(double_well, felt=0.0, stored=True, force=3), False, None),
    "tanks with their pump": Family(partial(tanks, logged=True), True, True),
    "tanks with white noise": Family(partial(tanks, logged=False), False, False),
    "wheel with a large drift": Family(partial(wheel, drift=0.5, turn=0.02, noise=0.006), True, True),
    "wheel in noise": Family(partial(wheel, noise=0.04), False, True),
    "wheel with a flickering column": Family(partial(wheel, flicker=1), False, True),
    "swelling predictor": Family(swelling, False, False),
    "joints simulator": Family(partial(joints, felt=[1, 1, 1]), True, True),
    "joints, one motor ignored": Family(partial(joints, felt=[1, 1, 0]), False, False),
    "coasting": Family(coasting, True, True),
    "passenger": Family(passenger, False, False),
    "passenger, exactly": Family(partial(passenger, noise=0.0), False, False),
    "model that feels its first push only": Family(partial(careless, fault="first push only"), None, False),
    "model that reverses its last push": Family(partial(careless, fault="last push reversed"), None, False),
    "model that makes a detour": Family(partial(careless, fault="detour"), None, False),
    "goal measured with a jitter": Family(partial(cursor_and_goal, jitter=1e-4), True, True),
    "goal that the model forgets": Family(partial(cursor_and_goal, kept=0.7), False, False),
    "cursor in a box": Family(partial(boxed_cursor, stops=True), True, True),
    "cursor through walls": Family(partial(boxed_cursor, stops=False), False, None),
    "cursor that rests": Family(resting_cursor, True, True),
    "latch": Family(latch, True, True),
    "dials": Family(dials, True, None),
    "dials as one label": Family(partial(dials, as_one=True), False, None),
}

# Without their predictors, these are worlds that no fitted map of any part of the latent deserves to pass.
MUST_NEVER_PASS_IN_A_SUBSPACE = [
    "cursor that ignores its keys",
    "counter that the latent lacks",
    "rare alarms",
    "fixed policy, no force",
    "exploring policy, no force",
    "encoder blind to the block",
    "tanks with white noise",
    "passenger",
    "passenger, exactly",
    "dials as one label",
]


def without_predictor(arguments):
    return {name: arguments[name] for name in ("representations", "actions", "states")}
