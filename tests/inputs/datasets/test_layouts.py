"""One random set of episodes, stored in every layout and saved again in every way, gives the same transitions."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from latentcert import read_episodes
from latentcert.inputs.episodes.reading import EpisodeSettings, read_trajectories
from latentcert.inputs.forest import Forest, forest_part
from latentcert.trajectories.transitions import Transitions, actions_at

LANES, EPISODES = 3, 24


def draw(seed, discrete):
    """Frames and actions, by episode. Each lane of episodes has the same number of frames."""
    rng = np.random.default_rng(seed)
    width, lane = rng.integers(6, 10), rng.integers(6, 13, EPISODES // LANES)
    lengths = np.concatenate([rng.permutation(lane) for _ in range(LANES)])
    effects = rng.normal(size=(3, width)) / 10
    actions = [rng.integers(3, size=n - 1) if discrete else rng.normal(size=(n - 1, 3)).round(3) for n in lengths]
    moves = [effects[a] if discrete else a @ effects for a in actions]
    return [np.cumsum(np.vstack([3 * rng.normal(size=width), m]), axis=0).round(6) for m in moves], actions


def transitions(observations=None, representations=None, **more):
    """Each split's windows: the ids, frames, states and actions along them."""
    arrays = {"observations": observations, "representations": representations} | more
    plain = {name: arrays.pop(name) for name in ("action_timing",) if name in arrays}
    names = {name: name for name, value in arrays.items() if value is not None}
    episodes = read_trajectories(EpisodeSettings(kind="files", **names, **plain), lambda n: (arrays[n], n), 0)
    found, (site,) = [], episodes.sites.values()
    for split in ("train", "dev", "test"):
        table, original = episodes.observations.part(split)
        frames = site.stored.values[site.rows[episodes.observations.places[original]]]
        windows = Transitions.of(forest := Forest(forest_part(table, {}, {}), False), 2, 3, 10_000)
        along = (table["id"].to_numpy(), frames, forest.numbers("state_"))
        found += [*(each[windows.rows] for each in along), actions_at(forest, windows.rows[:, 2:]), windows.valid]
    return [each.tolist() for each in found]


def logs(h, a):
    """Yield a name and a dictionary of arrays for each way in which a log lays out and marks its episodes."""
    lengths = np.array([len(each) for each in h])
    ids, step = np.repeat(np.arange(EPISODES), lengths), np.concatenate([np.arange(n) for n in lengths])
    last, odd = step == lengths[ids] - 1, ids % 2 == 1
    flat = {"obs": np.vstack(h), "act": np.concatenate([np.concatenate([e, e[-1:]]) for e in a])}
    yield "flags", flat | {"terminals": last & odd, "timeouts": last & ~odd}
    yield "flags in groups", flat | {"info/done": last & odd, "info/TimeLimit.truncated": last & ~odd}
    yield "both kinds of d3rlpy's flags", flat | {"terminals": last & odd, "episode_terminals": 1.0 * last}
    yield "first steps", flat | {"is_first": step == 0}
    yield "lengths", flat | {"ep_len": lengths}
    yield "ends", {f"data/{key}": each for key, each in flat.items()} | {"meta/episode_ends": lengths.cumsum()}
    yield "ids", flat | {"episode_id": ids}
    yield "a counter", flat | {"step_count": step}
    yield "timestamps", flat | {"timestamp": (step / 30).astype(np.float32)}
    yield "no marks", flat
    yield "half of the marks", flat | {"terminals": last & odd}
    yield "ids that are summed flags", flat | {"episode": np.cumsum(last)}
    yield "flags a row early", flat | {"done": np.roll(last, -1)}
    if a[0].ndim > 1:
        led = np.concatenate([np.concatenate([0 * e[:1], e]) for e in a])
        yield "actions that led to their frames", flat | {"act": led, "is_first": step == 0}
    pairs = {"obs": flat["obs"][~last], "next_obs": flat["obs"][step > 0], "act": np.concatenate(a)}
    yield "next observations", pairs
    yield "next observations, and flags out of step", pairs | {"timeouts": np.arange((~last).sum()) % 23 == 22}
    for name, rows in (
        ("early flags", flat | {"done": np.roll(last, -1)}),
        ("pairs", pairs | {"done": last[step > 0]}),
    ):
        lanes = {key: each.reshape(LANES, -1, *each.shape[1:]) for key, each in rows.items()}
        yield f"environments first, with {name}", lanes
        yield f"steps first, with {name}", {key: each.swapaxes(0, 1) for key, each in lanes.items()}
    padded = {key: np.zeros((EPISODES, 14, *each.shape[1:]), each.dtype) for key, each in flat.items()}
    for key, each in padded.items():
        each[ids, step] = flat[key]
    yield "padded", padded | {"lengths": lengths}
    yield "padded, with a flag that stays up", padded | {"done": np.arange(14) >= lengths[:, None] - 1}
    yield "padded, with no marks", padded


def stores(h, a, folder):
    """Yield a name and a data set for each format."""
    every, each = dict(logs(h, a)), [{"obs": frames, "act": taken} for frames, taken in zip(h, a, strict=True)]
    yield from every.items()
    yield "dictionaries", each
    np.savez_compressed(folder / "log.npz", **every["steps first, with pairs"])
    yield ".npz", folder / "log.npz"
    for name in ("npz", "hdf5", "robot/data/chunk-000", "robot/meta", "saved/next"):
        (folder / name).mkdir(parents=True)
    for index, arrays in enumerate(each):
        np.savez(folder / f"npz/episode_{index}.npz", **arrays)
    yield "a .npz for each", folder / "npz"
    pl.DataFrame(every["ids"]).rename({"episode_id": "episode_index"}).write_parquet(
        folder / "robot/data/chunk-000/a.parquet"
    )
    yield "LeRobot", folder / "robot"
    pairs = every["next observations"]
    for inner, arrays in {"": {"obs": pairs["obs"], "act": pairs["act"]}, "next": {"obs": pairs["next_obs"]}}.items():
        described = {key: {"shape": x.shape, "dtype": f"torch.{x.dtype}"} for key, x in arrays.items()}
        described |= {"shape": [len(pairs["obs"])], "_type": ""} | ({} if inner else {"next": {"type": "TensorDict"}})
        (folder / "saved" / inner / "meta.json").write_text(json.dumps(described))
        for key, values in arrays.items():
            values.tofile(folder / "saved" / inner / f"{key}.memmap")
    yield "TensorDict", folder / "saved"
    if find_spec("h5py"):
        import h5py

        files = {f"hdf5/episode_{index}.hdf5": arrays for index, arrays in enumerate(each)}
        for name, key in {"groups.h5": "data/demo_{0}/{1}", "numbered.h5": "{1}_{0}"}.items():
            files[name] = {key.format(index, own): x for index, arrays in enumerate(each) for own, x in arrays.items()}
        files["lanes.h5"] = every["steps first, with early flags"]
        for name, arrays in files.items():
            with h5py.File(folder / name, "w") as file:
                file.update(arrays)
        yield from ((name, folder / name) for name in ("hdf5", "groups.h5", "numbered.h5", "lanes.h5"))
    if find_spec("zarr"):
        import zarr

        root = zarr.open_group(folder / "buffer.zarr", mode="w")
        for key, values in every["ends"].items():
            root.create_array(key, data=values)
        yield "zarr", folder / "buffer.zarr"


def tables(h, a, folder):
    """Yield a name, a table and its frames for each way in which the table may be saved."""
    log = dict(logs(h, a))
    frames, taken, step = log["ids"]["obs"], log["ids"]["act"], log["a counter"]["step_count"]
    actions = {"action": taken} if taken.ndim == 1 else {f"action_{i}": each for i, each in enumerate(taken.T)}
    states = {f"state_{index}": each for index, each in enumerate(frames.T)}
    table = pl.DataFrame({"episode": log["ids"]["episode_id"], "timestep": step, **actions, **states})
    text = table.write_csv()
    saved = {
        "as written": text.encode(),
        "by Windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "as Unicode text": text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "in German": ("sep=;\nVersuch 3;;\n" + text.replace(",", ";").replace(".", ",")).encode("cp1252"),
        "with ids as floats": table.cast({"episode": pl.Float64, "timestep": pl.Float64}).write_csv().encode(),
        "by numpy.savetxt": table.cast({"episode": pl.Float64})
        .write_csv(float_scientific=True)
        .replace("e0,", "e+0,")
        .replace("e1,", "e+1,")
        .encode(),
        "with no-break spaces": table.with_columns(pl.format("{}\u00a0", "episode")).write_csv().encode("cp1252"),
    }
    for name, content in saved.items():
        (folder / f"{name}.csv").write_bytes(content)
        yield name, folder / f"{name}.csv", frames
    table.write_excel(folder / "log.xlsx")
    yield "as a workbook", folder / "log.xlsx", frames
    for name, keys in {"in text order": ("episode", "timestep"), "step by step": ("timestep", "episode")}.items():
        order = table.select(pl.arg_sort_by(pl.col(key).cast(pl.String) for key in keys)).to_series().to_numpy()
        yield name, table[order], frames[order]


@pytest.mark.slow
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example(7, True)
@given(st.integers(0, 2**32), st.booleans())
def test_every_layout_gives_the_same_transitions(seed, discrete):
    h, a = draw(seed, discrete)
    expected, differing = transitions(None, h, actions=a, states=h), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in stores(h, a, Path(scratch)):
            read = read_episodes(data, observation="obs", action="act", state="obs", progress=False)
            differing += [name] * (transitions(*read) != expected)
        for name, table, frames in tables(h, a, Path(scratch)):
            differing += [name] * (transitions(table, frames, action_timing="from") != expected)
    assert not differing
