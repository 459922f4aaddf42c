"""Synthetic closure datasets whose right verdicts are known."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from latentcert.checks.findings import Findings, decide_all
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.method import SPLITS, Opened, claims_of, judge_in_memory
from latentcert.papers.worlds import World, symmetric
from latentcert.runs.arguments import closure_draft, planning_draft, rollout_draft
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import Catalogue, Draft
from latentcert.trajectories.planning.scoring import score_held
from latentcert.workers.scheduler import Scheduler


@dataclass(frozen=True)
class Data:
    table: pl.DataFrame
    latents: np.ndarray
    state: np.ndarray
    tree: np.ndarray
    depth: np.ndarray
    last: np.ndarray
    """Each row's action, or -1."""

    def with_latents(self, latents):
        return replace(self, latents=latents)

    @property
    def is_test(self):
        return (self.table["split"] == "test").to_numpy()

    def write(self, folder, extra=""):
        folder.mkdir(parents=True, exist_ok=True)
        self.table.write_csv(folder / "observations.csv")
        np.save(folder / "latents.npy", self.latents)
        study = folder / "study.toml"
        study.write_text(
            'format = 1\ncertificate = "closure"\n[source]\nkind = "files"\n'
            f'observations = "observations.csv"\nrepresentations = "latents.npy"\n{extra}'
        )
        return study


def grow(world, rng, trees=100, hold_states=False):
    """Every action from each root, and two more from each child."""
    actions, states = len(world.actions), len(world.states)
    rows = []
    order = rng.permutation(states)
    for tree in range(trees):
        split = ("train", "train", "train", "dev", "test")[tree % 5]
        pool = order[{"train": slice(0, None, 2), "dev": slice(1, None, 4), "test": slice(3, None, 4)}[split]]
        start = int(rng.choice(pool if hold_states else order))
        rows.append((f"t{tree}", None, -1, start, tree, 0, split))
        for a in range(actions):
            middle = int(world.table[start, a])
            rows.append((f"t{tree}/{a}", f"t{tree}", a, middle, tree, 1, split))
            for b in rng.choice([b for b in range(actions) if b != a], min(2, actions - 1), replace=False):
                rows.append((f"t{tree}/{a}/{b}", f"t{tree}/{a}", int(b), int(world.table[middle, b]), tree, 2, split))
    ids, parents, last, state, tree, depth, split = zip(*rows, strict=True)
    table = pl.DataFrame(
        {
            "id": ids,
            "parent": parents,
            "action": [world.actions[a] if a >= 0 else None for a in last],
            "state": [world.states[s] for s in state],
            "split": split,
        }
    )
    return Data(table, np.empty(0), *map(np.array, (state, tree, depth, last)))


def carried(world, code, rng, trees=100, width=40, noise=0.0, hold_states=False):
    """The states' code beside a context for each tree, turned into `width` dimensions."""
    data = grow(world, rng, trees, hold_states)
    carrier = np.hstack([code[data.state], 0.5 * rng.standard_normal((trees, 6))[data.tree]])
    latents = carrier @ np.linalg.qr(rng.standard_normal((max(width, carrier.shape[1]), carrier.shape[1])))[0].T
    return data.with_latents(latents + noise * np.sqrt(latents.var(axis=0).mean()) * rng.standard_normal(latents.shape))


def permutations(size):
    world = symmetric(size)
    return world, np.array([np.eye(size)[[int(d) - 1 for d in state]].ravel() for state in world.states])


def dihedral(sides=6):
    states = list(itertools.product(range(sides), (1, -1)))
    actions = {
        "turn": lambda s: ((s[0] + 1) % sides, s[1]),
        "flip": lambda s: (-s[0] % sides, -s[1]),
        "turn_twice": lambda s: ((s[0] + 2) % sides, s[1]),
    }
    angles = [(2 * np.pi * k / sides, sign) for k, sign in states]
    code = np.array([[np.cos(t), np.sin(t), -sign * np.sin(t), sign * np.cos(t)] for t, sign in angles])
    return World.of(states, str, actions), code


def abelian(size=4):
    states = list(itertools.product(range(size), repeat=2))
    steps = {"x": (1, 0), "y": (0, 1), "both": (1, 1)}
    actions = {name: lambda s, d=d: ((s[0] + d[0]) % size, (s[1] + d[1]) % size) for name, d in steps.items()}
    angles = 2 * np.pi * np.array(states) / size
    return World.of(states, str, actions), np.hstack([np.cos(angles), np.sin(angles)])


def setters(count=5):
    return World.of(range(count), str, {f"set_{k}": lambda s, k=k: k for k in range(count)}), np.eye(count)


def walled_grid(size=3):
    states = list(itertools.product(range(size), repeat=2))
    steps = {"right": (1, 0), "left": (-1, 0), "up": (0, 1), "down": (0, -1)}

    def move(d):
        return lambda s: tuple(min(max(x + dx, 0), size - 1) for x, dx in zip(s, d, strict=True))

    return World.of(states, str, {name: move(d) for name, d in steps.items()}), np.eye(len(states))


def with_no_op():
    world, code = dihedral()
    table = np.column_stack([world.table, np.arange(len(world.states))])
    return World(world.states, (*world.actions, "wait"), table), code


def as_table(latents, actions, states):
    """(episode, step, ...) arrays as a table of observations, and its representations."""
    framing = Framing.of_lengths(np.full(len(latents), latents.shape[1]))
    given = (None if values is None else Ragged.of(values, "values", flat=False) for values in (actions, states))
    return framing.table(*given, None)[0], latents.reshape(-1, *latents.shape[2:])


def judge(data, seed=0, live_model=None, gates=None, **protocol):
    """The claims and metrics, by the pipeline's own steps but with no folder and no report."""
    source = {"kind": "files", "observations": "memory:table", "representations": "memory:latents"}
    source |= {"predictor": "memory:predictor"} if live_model else {}
    document = {"certificate": "closure", "seed": seed, "source": source, "protocol": protocol, "gates": gates or {}}
    attachments = {"table": data.table, "latents": data.latents, "predictor": live_model}
    return judge_draft(Draft(document, "test", Catalogue(), (Path(),), attachments=attachments))


def judge_closure(arguments, **options):
    """The same, from the arguments of `certify_closure`."""
    return judge_draft(closure_draft(options, **arguments))


def judge_rollout(arguments, **options):
    return judge_draft(rollout_draft(options, **arguments))


def judge_planning(explain=False, **arguments):
    """The claims, findings and opened study of a planning certificate. Only with `explain` is a failure looked into."""
    options = {key: arguments.pop(key) for key in ("lengths", "seed", "protocol", "gates") if key in arguments}
    scheduler = Scheduler()
    plan = make_plan(planning_draft(options, **arguments), scheduler)
    (planned,) = plan.cells
    parts = {name: planned.source.load(name, scheduler).in_memory() for name in SPLITS}
    opened = Opened(planned.cell, parts, plan.method.fit(planned.cell, parts, scheduler), {}, scheduler)
    found = score_held(opened, "test", explain)
    return decide_all(plan.method.rules, Findings(), found), found, opened


def judge_draft(draft):
    scheduler = Scheduler()
    plan = make_plan(draft, scheduler)
    (planned,) = plan.cells
    parts = {name: planned.source.load(name, scheduler).in_memory() for name in ("train", "dev", *plan.method.sealed)}
    opened = judge_in_memory(plan.method, planned.cell, parts, scheduler)
    metrics = {name: value for found in opened.earlier.values() for name, value in found.metrics.items()}
    return claims_of(plan.method, opened.earlier), metrics, opened
