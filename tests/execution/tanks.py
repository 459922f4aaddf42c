"""A synthetic system that shares no dimension with the oscillator: two leaky tanks, the first draining into the second.

It has 2 observables, 2 action components, 4 primitives, 3 modalities, and words of unequal readouts.
"""

import numpy as np
import polars as pl

PRIMITIVES = {"fill": (1.0, 0.0), "top": (0.0, 1.0), "drain": (-0.7, 0.0), "swap": (0.6, -0.6)}
FIT = [*PRIMITIVES, "fill drain", "drain fill", "top swap", "swap top", "top drain", "drain top", "swap fill"]
DEV = ["drain swap", "swap drain"]
TEST = ["fill top", "top fill"]
PROTOCOL = {
    "fit_words": FIT,
    "dev_words": DEV,
    "test_words": TEST,
    "chart_rank": 2,
    "compiler_updates": 80,
    "compiler_rate": 1e-2,
}
NETWORK = {"executor_updates": 800, "executor_width": 32, "executor_batch": 128, "executor_rate": 5e-3}
SPLITS = ["train"] * 90 + ["dev"] * 30 + ["test"] * 60


def step(levels, action, leak, pump):
    passed = leak * levels[:, 0]
    return levels + pump[:, None] * action + np.column_stack([-passed, passed - 0.15 * levels[:, 1]])


def tables(seed=0):
    rng, count = np.random.default_rng(seed), len(SPLITS)
    u, v = rng.uniform(-1.7, 1.7, (2, count))
    leak, pump, names = 0.25 + 0.07 * u, 1 + 0.15 * v, np.array([f"{number:03d}" for number in range(count)])
    frames = []
    for word in FIT + DEV + TEST:
        pushes = [PRIMITIVES[name] for name in word.split() for _ in range(2)]
        actions = np.array([(0.0, 0.0), *pushes] + [(0.0, 0.0)] * (2 + len(word.split())))
        levels = [np.zeros((count, 2))]
        for action in actions[1:]:
            levels.append(step(levels[-1], action, leak, pump))
        steps = np.repeat(np.arange(len(actions)), count)
        columns = {"entity": np.tile(names, len(actions)), "word": word, "step": steps, "scored": steps > len(pushes)}
        values = np.hstack([actions[steps], np.concatenate(levels)]).T
        frames.append(
            pl.DataFrame(columns | dict(zip(["action_1", "action_2", "level_1", "level_2"], values, strict=True)))
        )
    made = {
        "trajectories": pl.concat(frames),
        "entities": pl.DataFrame({"entity": names, "split": SPLITS, "attribute_leak": leak, "attribute_pump": pump}),
    }
    for name, sensed, steps in (("drip", u, 3), ("hum", v, 2), ("weight", (u - v) / 2**0.5, 1)):
        readings = np.repeat(sensed, steps) + 0.2 * rng.standard_normal(count * steps)
        made[name] = pl.DataFrame(
            {"entity": np.repeat(names, steps), "step": list(range(steps)) * count, "x": readings}
        )
    return made


def study(place, **protocol):
    """`place` gives each table's path."""
    source = {"kind": "files", "trajectories": place("trajectories"), "entities": place("entities")}
    source["modalities"] = {name: place(name) for name in ("drip", "hum", "weight")}
    return {"certificate": "execution", "source": source, "protocol": PROTOCOL | NETWORK | protocol}


def write(folder, made, **protocol):
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in made.items():
        table.write_csv(folder / f"{name}.csv")
    return study(lambda name: str(folder / f"{name}.csv"), **protocol)


def arguments(made=None, **protocol):
    """Those of `certify_execution`."""
    made = dict(made or tables())
    given = {"trajectories": made.pop("trajectories"), "entities": made.pop("entities")}
    return given | {"modalities": made, "protocol": PROTOCOL | NETWORK | protocol}


def with_executor(executor, made=None, /, **protocol):
    """The same, with the user's own executor and so no setting of ours."""
    return arguments(made) | {"executor": executor, "protocol": PROTOCOL | protocol}
