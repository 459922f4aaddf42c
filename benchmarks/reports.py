"""Write a passing, a failing and an undecided report of each certificate, on synthetic data, to be looked at."""

import sys
from pathlib import Path

import numpy as np

import latentcert
from tests import sensors
from tests.execution import tanks
from tests.several import Drift
from tests.trajectories.planning.worlds import glide, gliding

RESULTS = ("pass", "failure", "undecided")


def closure(result, **options):
    """Fitted maps of a code that is whole, that is curved, or that has a noise near the gate."""
    world, rng = Drift.of(), np.random.default_rng(0)
    latents = world.latents()
    if result == "failure":
        latents = np.concatenate([latents, np.sin(4 * latents)], axis=2)
    latents += 0.052 * (result == "undecided") * rng.normal(size=latents.shape)
    return latentcert.certify_closure(latents, **world.log, **options)


def rollout(result, **options):
    """A model that is exact, that has one motor reversed, or that is just at the gate."""
    world = Drift.of(frames=16)
    predictor = world.predictor({"pass": 1.0, "failure": np.diag([1.0, -1.0]), "undecided": 0.52}[result])
    states = {"x": world.states[..., 0], "y": world.states[..., 1]}
    return latentcert.certify_rollout(
        world.latents(), actions=world.actions, states=states, predictor=predictor, **options
    )


def planning(result, **options):
    """A model that is exact, that goes backwards, or that is tried on too few problems."""
    changes = {"pass": {}, "failure": {"model": glide(-1)}, "undecided": {"model": glide(0.3), "problems": 14}}[result]
    return latentcert.certify_planning(**gliding(**changes), **options)


def substitution(result, **options):
    """Sensors that share a latent, that share only a category, or that were tried on few entities."""
    rng, count = np.random.default_rng(0), 50 if result == "undecided" else 150
    modalities, entities = sensors.related(rng, count, noise=1.5 if result == "undecided" else 0.25), None
    if result == "failure":
        kinds = np.arange(count) % 5
        typical = rng.normal(size=(5, 3))[kinds]
        modalities = {name: sensors.sensed(typical + 0.5 * rng.normal(size=(count, 3)), rng) for name in modalities}
        entities = {"entity": [str(place) for place in range(count)], "category": [f"kind {kind}" for kind in kinds]}
    return latentcert.certify_substitution(modalities, entities, **options)


def execution(result, **options):
    """Sensors of two properties, a sensor of nothing, or sensors that are very noisy."""
    given, rng = tanks.arguments(), np.random.default_rng(0)
    given["protocol"] = tanks.PROTOCOL | {"executor_updates": 200, "compiler_updates": 20}
    leak, pump = (given["entities"][f"attribute_{name}"].to_numpy()[:, None] for name in ("leak", "pump"))
    seen = {"drip": leak / leak.std(), "hum": pump / pump.std() * (result != "failure")}
    noise = 2.5 if result == "undecided" else 0.2
    given["modalities"] = {name: each + noise * rng.normal(size=each.shape) for name, each in seen.items()}
    return latentcert.certify_execution(**given, **options)


if __name__ == "__main__":
    folder, *wanted = sys.argv[1:]
    for make in (closure, rollout, planning, substitution, execution):
        for result in RESULTS:
            if not wanted or any(word in f"{make.__name__}-{result}" for word in wanted):
                made = make(result, out=Path(folder, f"{make.__name__}-{result}"), record=False, progress=False)
                print(f"{make.__name__}, {result}: {made.verdict}. {made.report}", flush=True)
