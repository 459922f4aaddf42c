"""Synthetic rollout studies whose true answer is known: world × encoder × logging policy × noise × fault.

    study = draw(7)
    latentcert.certify_rollout(**study.arguments)    # should be SUPPORTED if study.truth is "right"

About 2% of the seeds need `gymnasium[mujoco]`, and raise an error without it, so that a seed means one study anywhere.
"""

from dataclasses import dataclass

import numpy as np

from benchmarks.worlds.encoders import ENCODERS, Space
from benchmarks.worlds.faults import LOCAL, believe, latent_model, peeking_model
from benchmarks.worlds.noise import Calm, as_logged, process_noise
from benchmarks.worlds.policies import Policy, play
from benchmarks.worlds.truth import true_miss
from benchmarks.worlds.worlds import WORLDS

RIGHT, GATE, WRONG = 0.3, 0.5, 0.7
# These get no process noise: bounces and chaos spread the branches so far that a few dozen do not give their mean.
ROUGH = ("ball", "rotor")


@dataclass(frozen=True)
class Study:
    """A synthetic study.

    Attributes:
        arguments: The keyword arguments of `latentcert.certify_rollout`.
        factors: What was drawn: world, encoder, policy, noise, fault, scope, size, episodes, steps, horizon, history.
        miss: The model's true worst miss.
        where: The measure, variable, step and part of the starts that have it.
        truth: "right" for a miss under .3, "wrong" for one over .7, and None between them.
    """

    arguments: dict
    factors: dict
    miss: float
    where: str
    truth: str | None


def draw(seed, **fixed):
    """The study of a seed. Keywords fix factors, as in `draw(0, world="linear", fault="none")`.

    A model that is wrong only through 1% of the starts is drawn again. A log of this size may hold no such start, and
    one row should decide nothing.
    """
    for attempt in range(20):
        study, trimmed = _attempt(np.random.default_rng([seed, attempt]), fixed)
        if study.truth != "wrong" or trimmed > GATE:
            return study
    raise ValueError(f"With {fixed}, every miss rests on a few starts.")


def _pick(rng, weights):
    """A key, with a chance in proportion to its weight."""
    chances = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(chances), p=chances / chances.sum())]


def _factors(rng, fixed):
    """A world, and factors that have a meaning in it."""
    factors = {}

    def choose(name, drawn):
        factors[name] = fixed.get(name, drawn)
        return factors[name]

    world = WORLDS[choose("world", _pick(rng, {name: share for name, (_, share) in WORLDS.items()}))][0](rng)
    numeric, fast = not world.labels, not world.slow
    encoder = choose("encoder", _pick(rng, {name: share for name, (_, share) in ENCODERS.items()}))
    choose("policy", _pick(rng, {"random": 3, "smooth": 3, "expert": 3, "targets": 4 * bool(world.position)}))
    smooth = fast and factors["world"] not in ROUGH
    noises = {"none": 45, "process": 20 * smooth, "logged": 14 * numeric, "glitches": 11, "resets": 10 * fast}
    choose("noise", _pick(rng, noises))
    faults = {
        "none": 30 if numeric else 42,
        "gain": 13 * numeric,
        "sign": 10,
        "delay": 8,
        "frozen": 9,
        "no contact": 14 * bool(world.free),
        "bias": 6 * numeric,
        "blow-up": 5 * numeric,
        "junk": 6,
        "undertrained": 7,
        "peek": 30 * (encoder == "future"),
    }
    fault = choose("fault", _pick(rng, faults))
    choose("scope", _pick(rng, {"everywhere": 4, "region": 4, "action": 3}) if fault in LOCAL else "everywhere")
    size = rng.uniform(*_pick(rng, {(0.01, 0.08): 36, (0.08, 0.85): 8, (0.85, 1): 56}))
    whole = fault == "peek" or (world.labels and fault not in ("junk", "undertrained"))
    choose("size", 0.0 if fault == "none" else 1.0 if whole else round(size, 3))
    if world.slow:
        shape = 60, 12, rng.integers(3, 6)
    elif rng.random() < 0.08:
        shape = 20, rng.integers(100, 201), rng.integers(3, 11)
    else:
        steps = rng.integers(12, 31)
        shape = rng.integers(60, 151), steps, rng.integers(3, min(10, steps - 4) + 1)
    for name, value in zip(("episodes", "steps", "horizon"), shape, strict=True):
        choose(name, int(value))
    choose("history", _pick(rng, {1: 3, 2: 1}))
    if unknown := fixed.keys() - factors.keys():
        raise TypeError(f"There is no factor {sorted(unknown)[0]!r}.")
    return world.with_targets() if factors["policy"] == "targets" else world, factors


def _attempt(rng, fixed):
    """A study, and its trimmed miss. The model's training, the study's log and the truth share no episode."""
    world, factors = _factors(rng, fixed)
    episodes, steps, horizon, history = (factors[name] for name in ("episodes", "steps", "horizon", "history"))
    policy = Policy(factors["policy"], world, rng)
    training = play(policy, Calm(), rng, episodes, steps)
    space = Space(world, training)
    noise = process_noise(factors["noise"], space, rng)
    if type(noise) is not Calm:
        training = play(policy, noise, rng, episodes, steps)
        space = Space(world, training)
    encoder = ENCODERS[factors["encoder"]][0](space, rng, horizon)
    belief = believe(factors["fault"], factors["scope"], factors["size"], space, training, rng)
    if factors["fault"] == "peek":
        model = peeking_model(encoder)
    else:
        model = latent_model(belief, encoder, noise, horizon, rng.integers(2**32))

    log = play(policy, noise, rng, episodes, steps + encoder.lookahead)
    arguments = {
        "representations": encoder.observe(log.states, rng),
        "actions": log.actions[:, :steps],
        "states": as_logged(factors["noise"], space, log.states[:, : steps + 1], rng),
        "model": model,
        "horizon": horizon,
        "history": history,
    }
    miss = true_miss(
        model, encoder, policy, noise, rng, steps=steps, horizon=horizon, history=history, region=belief.region
    )
    truth = "right" if miss.worst < RIGHT else "wrong" if miss.worst > WRONG else None
    return Study(arguments, factors, miss.worst, miss.where, truth), miss.trimmed
