"""Stored data sets: Minari's as its own package writes them, and the others as their sources describe them."""

import io
import json
import sys

import numpy as np
import polars as pl
import pytest
from PIL import Image

import latentcert
from latentcert import InputError, read_episodes
from tests.inputs.episodes.test_forms import plan_of, system

pytestmark = pytest.mark.usefixtures("no_report")
H, A, S = system(0, continuous=True)
LENGTHS = np.array([len(each) for each in H])
TAKEN = [np.vstack([each, np.full((1, 3), np.nan)]) for each in A]
KEYS = {"observation": "seen", "action": "action", "state": "true"}


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


def digest(table, latents):
    return plan_of({"observations": table, "representations": latents}).digest


def flat_file(h5py, path, **bounds):
    with h5py.File(path, "w") as file:
        for key, values in ({"seen": np.vstack(H), "action": np.vstack(TAKEN), "true": np.vstack(S)} | bounds).items():
            file.create_dataset(key, data=values, chunks=True, compression="gzip")
    return path


def grouped_file(h5py, path):
    with h5py.File(path, "w") as file:
        file["mask/train"] = [b"demo_0"]
        for index, (h, a, s) in enumerate(zip(H, TAKEN, S, strict=True)):
            for key, values in {"obs/first": h[:, :2], "obs/rest": h[:, 2:], "actions": a, "states": s}.items():
                file[f"data/demo_{index}/{key}"] = values
    return path


def lerobot(folder, in_each_file, edit=lambda table: table):
    table = pl.DataFrame(
        {
            "seen": pl.Series(np.vstack(H)),
            "action": pl.Series(np.vstack(TAKEN)).arr.to_list(),
            "true": np.vstack(S).tolist(),
            "episode_index": np.repeat(np.arange(len(H)), LENGTHS),
            "frame_index": np.concatenate([np.arange(n) for n in LENGTHS]),
        }
    )
    (folder / "data/chunk-000").mkdir(parents=True)
    for (number,), rows in table.group_by((pl.col("episode_index") // in_each_file).alias("file"), maintain_order=True):
        edit(rows).write_parquet(folder / f"data/chunk-000/file-{number}.parquet")
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps({"features": {"observation.images.top": {"dtype": "video"}}}))
    return folder


@pytest.fixture(scope="module")
def expected():
    return plan_of({"representations": H, "actions": A, "states": S}).digest


LAST = np.isin(np.arange(LENGTHS.sum()), LENGTHS.cumsum() - 1)
ODD = np.arange(len(LAST)) % 2 == 1


@pytest.mark.parametrize(
    "bounds",
    [
        {"terminals": LAST & ODD, "timeouts": (LAST & ~ODD)[:, None].astype(np.float32)},
        {"terminated": LAST & ODD, "truncated": LAST & ~ODD},
        {"dones": LAST & ODD, "infos/TimeLimit.truncated": LAST & ~ODD},
        {"done": LAST & ODD, "is_first": np.roll(LAST, 1)},
        {"ep_len": LENGTHS, "ep_offset": LENGTHS.cumsum() - LENGTHS},
        {"episode_ends": LENGTHS.cumsum()},
        {"episode_index": np.repeat(np.arange(len(H)), LENGTHS)},
    ],
    ids=["D4RL", "Gymnasium", "time limits in infos", "first steps", "stable-worldmodel", "ends", "ids"],
)
def test_a_flat_hdf5_file_is_the_same_study_as_its_arrays(h5py, tmp_path, bounds, expected):
    assert digest(*read_episodes(flat_file(h5py, tmp_path / "flat.h5", **bounds), **KEYS)) == expected


def test_a_robomimic_file_with_several_keys_joined_is_the_same_study(h5py, tmp_path, expected):
    path = grouped_file(h5py, tmp_path / "demos.hdf5")
    assert (
        digest(*read_episodes(path, observation=["obs/first", "obs/rest"], action="actions", state="states"))
        == expected
    )


@pytest.mark.parametrize("in_each_file", [1, 20])
def test_a_lerobot_folder_is_the_same_study(tmp_path, in_each_file, expected, monkeypatch):
    monkeypatch.setattr("latentcert.inputs.episodes.formats._WINDOW_BYTES", 2_000)
    table, latents = read_episodes(lerobot(tmp_path, in_each_file), **KEYS)
    assert digest(table, latents) == expected
    assert latentcert.certify_rollout(table, latents, horizon=3).verdict == "SUPPORTED"


def test_an_array_in_an_hdf5_file_serves_anywhere(h5py, tmp_path, expected):
    path = flat_file(h5py, tmp_path / "flat.h5", **{"meta/names": np.repeat(np.arange(len(H)), LENGTHS).astype("S")})
    given = {"actions": f"{path}:action", "states": f"{path}:true", "episode": f"{path}:meta/names"}
    with h5py.File(path) as file:
        for latents in (file["seen"], {"latent": file["seen"]}):
            assert plan_of(given | {"representations": latents, "action_timing": "from"}).digest == expected
    assert list(
        plan_of(given | {"representations": f"{path}:seen", "action_timing": "from"}).cells[0].source._sites
    ) == ["seen"]


def test_a_dataset_of_three_axes_is_read(h5py, tmp_path):
    cube, actions = np.stack([each[:5] for each in H]), np.stack([each[:4] for each in A])
    with h5py.File(tmp_path / "cube.h5", "w") as file:
        stored = {
            "observations": file.create_dataset("h", data=cube),
            "actions": file.create_dataset("a", data=actions),
        }
        assert plan_of(stored).digest == plan_of({"representations": cube, "actions": actions}).digest


@pytest.fixture
def minari_folder(tmp_path, monkeypatch, h5py):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(observations, actions, observation_space, action_space, **options):
        buffers = [
            minari.data_collector.EpisodeBuffer(
                observations=seen,
                actions=a,
                rewards=[0.0] * len(a),
                terminations=[False] * len(a),
                truncations=[False] * len(a),
            )
            for seen, a in zip(observations, actions, strict=True)
        ]
        with pytest.warns(UserWarning):
            minari.create_dataset_from_buffers(
                "made/here-v0", buffers, observation_space=observation_space, action_space=action_space, **options
            )
        return tmp_path / "made/here-v0"

    return write


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minaris_own_files_go_to_a_certificate(minari_folder, data_format):
    from gymnasium import spaces

    if data_format != "hdf5":
        pytest.importorskip("pyarrow")
    h, a, s = system(0, continuous=False, count=100)
    observations = [{"tokens": own.reshape(-1, 4, 5), "true": true} for own, true in zip(h, s, strict=True)]
    space = spaces.Dict(tokens=spaces.Box(-9, 9, (4, 5), np.float64), true=spaces.Box(-9, 9, (2,), np.float64))
    switches = [np.column_stack(np.divmod(each, 2)) for each in a]
    folder = minari_folder(observations, switches, space, spaces.MultiDiscrete([2, 2]), data_format=data_format)

    table, latents = read_episodes(
        folder, observation="observations/tokens", action="actions", state="observations/true"
    )
    assert latentcert.certify_closure(table, latents).verdict == "SUPPORTED"
    np.testing.assert_array_equal(latents, np.vstack(h).reshape(-1, 4, 5))
    assert table["action"].drop_nulls().to_list() == [f"[{k // 2}|{k % 2}]" for k in np.concatenate(a)]
    with pytest.raises(InputError, match=r'"observations" is a group\. Name one or several of "observations/tokens"'):
        read_episodes(folder, observation="observations", action="actions")


@pytest.mark.parametrize("grain", [0, 20], ids=["files of one size", "ragged files"])
def test_minaris_jpeg_frames_reach_the_encoder_as_images(minari_folder, grain):
    from gymnasium import spaces

    frames = 100 + np.random.default_rng(0).integers(grain + 1, size=(3, 4, 32, 32, 3), dtype=np.uint8)
    folder = minari_folder(frames, np.zeros((3, 3), int), spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2))
    _, latents = read_episodes(folder, observation="observations", action="actions", encoder=lambda x: x.mean((1, 2)))
    assert latents == pytest.approx(frames.mean((2, 3)).reshape(12, 3), abs=2)


def test_lerobots_images_are_decoded_and_its_videos_are_refused(tmp_path):
    def png(level):
        Image.new("RGB", (6, 4), (level,) * 3).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": "frame.png"}

    folder = lerobot(tmp_path, 20, lambda rows: rows.with_columns(image=pl.Series(map(png, rows["frame_index"]))))
    table, latents = read_episodes(folder, observation="image", action="action", encoder=lambda x: x[:, 3, 5])
    assert latents[:, 0].tolist() == table["step"].to_list()
    with pytest.raises(InputError, match="stored as video, which is not read"):
        read_episodes(folder, observation="observation.images.top", action="action")


def test_observations_are_encoded_in_bounded_batches_and_large_latents_go_to_disk(h5py, tmp_path, monkeypatch):
    monkeypatch.setattr("latentcert.inputs.episodes.collecting._BATCH_BYTES", 4 * H[0][0].nbytes)
    monkeypatch.setattr("latentcert.inputs.in_memory.IN_MEMORY_BYTES", 1_000)
    sizes, path = [], flat_file(h5py, tmp_path / "flat.h5", ep_len=LENGTHS)
    _, latents = read_episodes(path, **KEYS, encoder=lambda batch: sizes.append(len(batch)) or 2 * batch)
    np.testing.assert_array_equal(latents, 2 * np.vstack(H))
    assert (max(sizes), latents.flags.writeable) == (4, False)


def test_a_wrong_key_lists_those_that_exist(h5py, tmp_path):
    for path, keys in (
        (flat_file(h5py, tmp_path / "flat.h5", ep_len=LENGTHS), '"action", "ep_len", "seen", "true"'),
        (grouped_file(h5py, tmp_path / "demos.h5"), '"actions", "obs/first", "obs/rest", "states"'),
        (lerobot(tmp_path / "robot", 20), '"action", "episode_index", "frame_index", "seen", "true"'),
    ):
        with pytest.raises(InputError, match=f'has no key "pixels". Its keys are {keys}'):
            read_episodes(path, observation="pixels", action="action")


def test_a_file_that_is_cut_short_is_named(h5py, tmp_path):
    flat, folder = flat_file(h5py, tmp_path / "flat.h5", ep_len=LENGTHS), lerobot(tmp_path / "robot", 20)
    for path, file in ((flat, flat), (folder, folder / "data/chunk-000/file-1.parquet")):
        file.write_bytes(file.read_bytes()[:-200])
        with pytest.raises(InputError, match=f"{file.name} is cut short"):
            read_episodes(path, **KEYS)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"ep_len": LENGTHS[:-1]}, f"flat.h5:seen has {LENGTHS.sum()} rows, and by ep_len the episodes have"),
        ({"ep_len": LENGTHS, "true": np.vstack(S)[:-2]}, "flat.h5:true has"),
        (
            {"episode_index": np.repeat(np.arange(45) % 40, LENGTHS)},
            f'row {LENGTHS[:40].sum()}: the episode "0" returns',
        ),
        ({}, 'does not say where its episodes end.* as "flat.h5:key"'),
    ],
)
def test_a_flat_file_that_does_not_add_up_is_refused_by_place(h5py, tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        read_episodes(flat_file(h5py, tmp_path / "flat.h5", **more), **KEYS)


def test_an_episode_whose_keys_differ_in_length_is_named(h5py, tmp_path):
    with h5py.File(path := grouped_file(h5py, tmp_path / "demos.h5"), "a") as file:
        del file["data/demo_12/actions"]
        file["data/demo_12/actions"] = A[12][:2]
    with pytest.raises(InputError, match=f"with 2 rows for episode 12, which has {LENGTHS[12]} frames"):
        read_episodes(path, observation="obs/rest", action="actions")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda rows: rows.with_columns(pl.col("episode_index") % 40),
            r'file-2.parquet, row 1: the episode "0" returns',
        ),
        (lambda rows: rows.filter(pl.col("frame_index") != 2), "file-0.parquet, row 3: frame_index jumps from 1 to 3"),
        (lambda rows: rows.with_columns(pl.col("true").list.head(6 - pl.col("frame_index") // 4)), "another length"),
    ],
)
def test_a_lerobot_folder_that_does_not_add_up_is_refused_by_place(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        read_episodes(lerobot(tmp_path, 20, edit), **KEYS)


@pytest.mark.parametrize("kind", ["link", "virtual", "external", "huge", "huge chunk"])
def test_other_files_are_never_followed_and_the_size_limits_hold(h5py, tmp_path, kind):
    other, shape = flat_file(h5py, tmp_path / "other.h5"), np.vstack(H).shape
    with h5py.File(path := flat_file(h5py, tmp_path / "flat.h5", ep_len=LENGTHS), "a") as file:
        del file["seen"]
        if kind == "link":
            file["far"], file["seen"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/far/seen")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(shape, float)
            layout[:] = h5py.VirtualSource(other, "seen", shape)
            file.create_virtual_dataset("seen", layout)
        elif kind == "external":
            file.create_dataset("seen", shape, float, external=[(str(other), 0, h5py.h5f.UNLIMITED)])
        else:
            file.create_dataset("seen", (10**10, 6), float, chunks=(10**3 if kind == "huge" else 5 * 10**7, 6))
    message = "limit" if "huge" in kind else "link to another file"
    for encoder in (None, np.tanh):
        with pytest.raises(InputError, match=message):
            read_episodes(path, **KEYS, encoder=encoder)
    with pytest.raises(InputError, match=message):
        plan_of({"representations": f"{path}:seen", "actions": A})


def test_without_h5py_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match='needs the "hdf5" extra'):
        read_episodes(tmp_path / "any.h5", **KEYS)
