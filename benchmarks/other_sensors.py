"""Synthetic pairs of sensors with true answers, written without sight of the substitution certificate's rules.

An object has three properties, and each sensor reads them through a physical law. Each property is part shared by the
sensors and part private. A pair is honest if the shared, individual part explains a third or more of the response's
repeatable variation, and hollow if it explains under a twentieth, however that variation is centred. Unlabelled
confounds appear only in forms that data can reveal: a level, near twins, a failure, or what changes between repeats.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from latentcert.runs.arguments import draft_of
from tests.worlds import judge_draft

CONFOUNDS = [
    "none",
    "faint",  # a real shared property that explains next to nothing
    "category",  # labelled materials differ in their properties
    "session",  # the labelled day's humidity changes the properties
    "category and session",
    "ageing",  # both gains drift through the labelled days
    "daily level",  # each day has its zero, and nobody noted the days
    "drifting level",  # the zero wanders from one object to the next
    "labelled aliases",  # one object under several names, with a `group`
    "aliases",  # the same, without
    "dead",  # both sensors read their floor on some objects
    "railed",  # or their ceiling
    "take",  # the room's temperature during one repeat reaches both sensors
    "hum",  # both pick up the same noise, louder for some objects
]


def resonator(a, b, c, x):
    """Log amplitude and phase of a damped spring, by driving frequency."""
    ratio = np.exp(2 * x - 1 - 0.35 * a)
    stiffness = 1 - ratio**2 + 1j * ratio * np.exp(0.5 * b - 0.7)
    return 0.3 * c - np.log(abs(stiffness)), np.angle(stiffness)


def gel(a, b, c, x):
    """Force and hysteresis of a viscoelastic gel, by depth of indentation."""
    force = np.exp(0.3 * a) * (0.2 + 1.6 * x) ** (1.3 * np.exp(0.25 * b))
    return force, force * np.exp(-x * np.exp(0.6 * c))


def battery(a, b, c, x):
    """Resistance and reactance of a cell, by frequency."""
    impedance = np.exp(0.3 * a) / (1 + (1j * np.exp(6 * x - 3 + b)) ** (0.75 + 0.2 * np.tanh(c)))
    return impedance.real, 2 * impedance.imag


def dye(a, b, c, x):
    """Transmission and scatter of a dye, by wavelength."""
    absorbance = np.exp(0.4 * a - ((x - 0.5 - 0.15 * b) / 0.3) ** 2)
    return np.exp(-absorbance), 0.4 * absorbance + 0.15 * c * (1 - 2 * x)


def cooling(a, b, c, x):
    """Core and skin temperature of a heated block, by delay."""
    core = np.exp(0.25 * a - 2 * x * np.exp(0.5 * b))
    return core, core * (1 - np.exp(-(0.1 + 3 * x) * np.exp(0.7 * c)))


LAWS = {law.__name__: law for law in (resonator, gel, battery, dye, cooling)}


@dataclass(frozen=True)
class Study:
    arguments: dict
    factors: dict
    honest: bool


def make_sensor(rng, law, features, settings, factors):
    """A function from properties (entity, 3) to readings (entity, query, feature) whose objects differ by about 1."""
    mixing = rng.normal(size=(2, features))

    def raw(properties):
        channels = LAWS[law](*(factors["curvature"] * properties).T[:, :, None], settings)
        return np.stack(channels, axis=-1) @ mixing

    reference = raw(rng.normal(size=(300, 3)))
    curve = reference.mean(0)
    scale = (reference - curve).std((0, 1))
    baseline = factors["baseline"] * (curve - curve.mean(0))
    knee = factors["saturation"]
    return lambda properties: knee * np.tanh((raw(properties) - curve + baseline) / scale / knee)


def draw_factors(rng, honest, confound, entities):
    shared = np.zeros(3)
    if honest:
        count = rng.integers(1, 4)
        shared[rng.permutation(3)[:count]] = rng.uniform(0.6, 1, count)
    elif confound == "faint":
        shared[rng.integers(3)] = rng.uniform(0.02, 0.15)
    return {
        "confound": confound,
        "strength": round(rng.uniform(0.3, 1) if honest else rng.uniform(0.7, 3), 2),
        "entities": entities,
        "queries": int(rng.choice([6, 8, 12, 16, 24])),
        "repeats": int(rng.integers(2 if confound == "take" else 1, 5)),
        "laws": rng.choice(list(LAWS), 2).tolist(),
        "features": rng.choice([1, 2, 3, 6, 12], 2).tolist(),
        "shared": shared.round(2).tolist(),
        "curvature": float(rng.choice([0.3, 0.7, 1.2])),
        "saturation": float(rng.choice([2, 5, 100])),
        "baseline": float(rng.choice([0.1, 0.4, 1])),
        "noise": rng.choice([0.05, 0.15, 0.3, 0.6], 2).tolist(),
        "spikes": float(rng.choice([0, 0, 0.005, 0.02])),
        "lost": float(rng.choice([0, 0, 0.03, 0.12])),
        "categories": int(rng.integers(2, max(4, entities // 8))),
        "sessions": int(rng.integers(2, max(4, entities // 8))),
        "names": int(rng.integers(2, 6)) if "aliases" in confound else 1,
        "failed": round(rng.uniform(0.03, 0.08 if honest else 0.25), 2) if confound in ("dead", "railed") else 0,
        "idle labels": bool(rng.random() < 0.25),
        "embedding": bool(rng.random() < 0.12),
        "rig": int(rng.integers(2**31)),
    }


def shares(part, whole):
    """The part's share of the whole about the grand mean, about each query's mean, and about each entity's too."""
    found = []
    for axes in ([(0, 1)], [0], [0, 1]):
        for axis in axes:
            part, whole = part - part.mean(axis, keepdims=True), whole - whole.mean(axis, keepdims=True)
        found.append(round(float((part**2).sum() / (whole**2).sum()), 3))
    return found


def legibility(rng, sensors, factors):
    """How much of the shared properties' effect on the response a linear map recovers from the worse of the sensors."""
    weight, found = np.array(factors["shared"]), []
    shared = np.sqrt(weight) * rng.normal(size=(300, 3))
    effect = sensors[0](shared).reshape(300, -1)
    effect -= effect.mean(0)
    for sensor, noise in zip(sensors, factors["noise"], strict=True):
        seen = sensor(shared + np.sqrt(1 - weight) * rng.normal(size=(300, 3))).reshape(300, -1)[:, :64]
        seen += noise * rng.normal(size=seen.shape)
        components = np.linalg.svd(seen - seen.mean(0), full_matrices=False)[0][:, :6]
        found.append(((components.T @ effect) ** 2).sum() / (effect**2).sum())
    return round(float(min(found)), 2)


def build(factors):
    """The arguments, the noiseless response, its part due to shared individual properties, and their legibility."""
    rig, rng = (np.random.default_rng([factors["rig"], stream]) for stream in (0, 1))
    n, queries, repeats = factors["entities"], factors["queries"], factors["repeats"]
    confound, strength = factors["confound"], factors["strength"]
    settings = rig.permutation(np.linspace(0, 1, queries)) if rig.random() < 0.5 else np.linspace(0, 1, queries)
    designs = zip(factors["laws"], factors["features"], strict=True)
    sensors = [make_sensor(rig, law, features, settings, factors) for law, features in designs]

    body = rng.permutation(n) // factors["names"]
    category = rng.integers(factors["categories"], size=n)[body]
    session = np.arange(n) * factors["sessions"] // n
    table = {"entity": np.arange(n)}
    centre, gain, level = np.zeros((n, 3)), np.ones(n), np.zeros(n)
    for name, labels in (("category", category), ("session", session)):
        if name in confound:
            centre += strength * rng.normal(size=(n, 3))[labels]
        if name in confound or (factors["idle labels"] and confound != "daily level"):
            table[name] = [f"{name} {label}" for label in labels]
    if confound == "ageing":
        gain = np.exp(0.3 * strength * np.linspace(1, -1, n))
        table["session"] = [f"session {label}" for label in session]
    elif confound == "daily level":
        level = strength * rng.normal(size=n)[session]
    elif confound == "drifting level":
        walk = rng.normal(size=n).cumsum()
        level = strength * (walk - walk.mean()) / walk.std()
    elif confound == "labelled aliases":
        table["group"] = [f"object {label}" for label in body]
    failed = rng.permutation(n) < factors["failed"] * n
    stuck = 4.0 if confound == "railed" else -2.0
    weight = np.array(factors["shared"])
    shrink = 1 / np.sqrt(1 + centre.var(0) / 2)  # keeps the properties within the laws' physical range

    def individual():
        return rng.normal(size=(n, 3))[body]

    def read(sensor, shared, private, room=0):
        properties = shrink * (centre + np.sqrt(weight) * shared + np.sqrt(1 - weight) * private + room)
        reading = gain[:, None, None] * (sensor(properties) + 2) - 2 + level[:, None, None]
        return np.where(failed[:, None, None], stuck, reading)

    shared, privates = individual(), [individual(), individual()]
    rooms = strength * (confound == "take") * rng.normal(size=(repeats, n, 1)) * rig.normal(size=3) / 2
    hum = strength * (confound == "hum") * rng.normal(size=(n, queries, repeats, 1)) * rng.random((n, 1, 1, 1))
    modalities = {}
    for name, sensor, private, noise in zip(("first", "second"), sensors, privates, factors["noise"], strict=True):
        values = np.stack([read(sensor, shared, private, room) for room in rooms], axis=2) + hum
        values += noise * rng.normal(size=values.shape)
        values += 10 * rng.normal(size=values.shape) * (rng.random((n, queries, repeats, 1)) < factors["spikes"])
        values = (values + rig.normal(0, 5, values.shape[-1])) * 10 ** rig.uniform(-2, 2)
        if name == "second" and factors["embedding"]:
            values = values[:, :, 0].reshape(n, -1)[:, :64]
        else:
            values[rng.random((n, queries)) < factors["lost"]] = np.nan
        modalities[name] = values

    # Average over the private properties, with the shared ones held and with them drawn anew. Opposite draws cancel.
    draws = [(sign * s, sign * p) for s, p in [(individual(), individual()) for _ in range(16)] for sign in (1, -1)]
    part = sum(read(sensors[0], shared, p) - read(sensors[0], s, p) for s, p in draws) / len(draws)
    arguments = {"modalities": modalities, "entities": pd.DataFrame(table) if len(table) > 1 else None}
    legible = legibility(rig, sensors, factors) if weight.any() else 0.0
    return arguments, read(sensors[0], shared, privates[0]), part, legible


def draw(seed):
    """Even seeds are honest, and every third of those has 100 entities. Pairs between the two truths are redrawn."""
    rng = np.random.default_rng(seed)
    honest = seed % 2 == 0
    confound = CONFOUNDS[seed // 2 % len(CONFOUNDS)]
    if honest and (confound == "faint" or rng.random() < 0.3):
        confound = "none"
    entities = 100 if seed % 6 == 0 else int(rng.choice([30, 40, 50, 60, 80, 120, 150, 200]))
    while True:
        factors = draw_factors(rng, honest, confound, entities)
        arguments, whole, part, factors["legibility"] = build(factors)
        factors["shares"] = shares(part, whole)
        if min(*factors["shares"], factors["legibility"]) >= 1 / 3 if honest else max(factors["shares"]) < 1 / 20:
            return Study(arguments, factors, honest)


if __name__ == "__main__":
    rows = []
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 300):
        study = draw(seed)
        source = {"modalities": study.arguments["modalities"], "compilers": {}}
        try:
            draft = draft_of("substitution", "files", {"entities": study.arguments["entities"]}, source, {})
            claim = judge_draft(draft)[0]["substitution"]
            verdict, reason = str(claim.verdict), claim.reason
        except Exception as error:  # a refusal or a crash is counted, and does not end the run
            verdict, reason = "ERROR", repr(error)
        rows.append((study.honest, study.factors["entities"], verdict))
        if verdict == "ERROR" or (verdict == "SUPPORTED") != study.honest:
            print(seed, "honest" if study.honest else "hollow", verdict, study.factors, reason, flush=True)
    results = pd.DataFrame(rows, columns=["honest", "entities", "verdict"])
    passed = results[~results.honest].verdict == "SUPPORTED"
    low, high = binomtest(int(passed.sum()), len(passed)).proportion_ci(method="exact")
    print(f"Hollow pairs that pass: {passed.sum()} of {len(passed)} (95% interval {low:.1%} to {high:.1%})")
    print(pd.crosstab([results.honest, results.entities], results.verdict, margins=True).to_string())
