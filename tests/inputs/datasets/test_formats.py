"""Stored data sets, made as their sources describe them, and Minari's. `test_writers.py` has the other libraries'."""

import io
import json
import shutil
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
    (folder / "meta/info.json").write_text(json.dumps({"total_episodes": len(H), "features": {}}))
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
    monkeypatch.setattr("latentcert.inputs.datasets.columnar._WINDOW_BYTES", 2_000)
    table, latents = read_episodes(lerobot(tmp_path, in_each_file), **KEYS)
    assert digest(table, latents) == expected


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


def image_file(level, kind):
    pixels = np.full((8, 6), 300 * level, np.uint16) if kind == "TIFF" else np.full((8, 6, 3), level, np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "scale"), [("PNG", 1), ("TIFF", 300)])
def test_lerobots_images_are_decoded(tmp_path, kind, scale):
    def with_images(rows):
        return rows.with_columns(
            image=pl.Series([{"bytes": image_file(t, kind), "path": ""} for t in rows["frame_index"]])
        )

    table, latents = read_episodes(
        lerobot(tmp_path, 20, with_images),
        observation="image",
        action="action",
        encoder=lambda x: x[:, 3].reshape(len(x), -1),
    )
    assert latents[:, 0].tolist() == (table["step"].cast(pl.Int64) * scale).to_list()


@pytest.mark.parametrize("kind", ["JPEG", "JPEG without its first segment", "PNG", "TIFF"])
@pytest.mark.parametrize("stored", ["padded rows", "fixed strings", "ragged rows"])
def test_image_files_in_hdf5_are_decoded_however_they_are_stored(h5py, tmp_path, kind, stored):
    images = [image_file(level, kind.split()[0]) for level in range(0, 200, 40)]
    expected = np.stack([np.asarray(Image.open(io.BytesIO(each))) for each in images])
    images = [each[:2] + each[20:] for each in images] if "without" in kind else images
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["action"] = np.zeros((5, 1))
        if stored == "ragged rows":
            file.create_dataset("rgb", (5,), h5py.vlen_dtype(np.uint8))
            for row, each in enumerate(images):
                file["rgb"][row] = np.frombuffer(each, np.uint8)
        else:
            strings = np.array(images, f"S{max(map(len, images)) + 7}")
            file["rgb"] = strings if stored == "fixed strings" else strings.view(np.uint8).reshape(5, -1)
    np.testing.assert_array_equal(read_episodes(tmp_path / "log.h5", observation="rgb", action="action")[1], expected)


def test_a_feature_of_two_axes_keeps_them_and_names_reach_the_table(tmp_path):
    def with_grid(rows):
        return rows.with_columns(grid=pl.Series(np.array(rows["true"].to_list()).reshape(-1, 3, 2).tolist()))

    folder, names = lerobot(tmp_path, 20, with_grid), ["Wrist.pos", "base", "c", "b", "a", "grip"]
    (folder / "meta/info.json").write_text(json.dumps({"features": {"true": {"names": {"motors": names}}}}))
    table, latents = read_episodes(folder, observation="grid", action="action", state="true")
    np.testing.assert_array_equal(latents, np.vstack(S).reshape(-1, 3, 2))
    np.testing.assert_array_equal(table.select(f"state_{name.lower()}" for name in names).to_numpy(), np.vstack(S))


def strike(folder, lengths):
    lines = (json.dumps({"episode_index": float(index), "length": str(n)}) for index, n in lengths.items())
    (folder / "meta/episodes.jsonl").write_text("\r\n".join(lines), "utf-8-sig")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "data/chunk-000/file-1.parquet").unlink(), 'lacks the episodes "20", "21"'),
        (lambda f: strike(f, dict(list(enumerate(LENGTHS))[:40])), 'holds the episodes "40", .* does not list'),
        (lambda f: strike(f, dict(enumerate(LENGTHS + (np.arange(45) == 30)))), "gives episode 30"),
    ],
)
def test_a_lerobot_folder_must_match_its_metadata_but_for_episodes_that_are_not_asked_for(tmp_path, damage, message):
    damage(folder := lerobot(tmp_path, 20))
    with pytest.raises(InputError, match=message):
        read_episodes(folder, **KEYS)
    table, latents = read_episodes(folder, **KEYS, episodes=[3, 7])
    assert table["episode"].unique().to_list() == [3, 7]
    np.testing.assert_array_equal(latents, np.vstack([H[3], H[7]]))


def test_a_pointer_of_git_lfs_is_named_as_one(tmp_path):
    folder = lerobot(tmp_path, 20)
    (folder / "data/chunk-000/file-1.parquet").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(InputError, match=r"file-1\.parquet is a pointer of Git LFS.*git lfs pull"):
        read_episodes(folder, **KEYS)


def test_groups_are_episodes_only_if_they_hold_the_keys_and_are_named_so(h5py, tmp_path, expected):
    with h5py.File(path := grouped_file(h5py, tmp_path / "demos.h5"), "a") as file:
        file["episode_lengths"], file["data/camera0/lens"] = LENGTHS, np.eye(3)
    assert (
        digest(*read_episodes(path, observation=["obs/first", "obs/rest"], action="actions", state="states"))
        == expected
    )
    with h5py.File(path := tmp_path / "arms.h5", "w") as file:
        file.update({f"arm{n}/{key}": values for n in (1, 2) for key, values in {"q": H[0] + n, "u": TAKEN[0]}.items()})
    table, _ = read_episodes(path, observation=["arm1/q", "arm2/q"], action=["arm1/u", "arm2/u"])
    assert table["episode"].n_unique() == 1
    with pytest.raises(InputError, match='name one or several of "arm1/q", "arm2/q"'):
        read_episodes(path, observation="q", action="u")


def test_a_file_that_its_writer_holds_open_is_called_locked(h5py, tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with (path := flat_file(h5py, tmp_path / "flat.h5", ep_len=LENGTHS)).open("r+b") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(InputError, match=r"flat\.h5 is locked"):
            read_episodes(path, **KEYS)


@pytest.mark.parametrize("damage", ["cut short", "no such key"])
def test_one_bad_file_of_a_folder_is_named_before_anything_is_encoded(tmp_path, damage):
    for index in range(3):
        np.savez(tmp_path / f"ep{index}.npz", seen=H[index], **({} if index == 2 else {"action": A[index]}))
    if damage == "cut short":
        (tmp_path / "ep2.npz").write_bytes((tmp_path / "ep1.npz").read_bytes()[:-50])
    with pytest.raises(InputError, match=r"ep2\.npz (is damaged|has no key)"):
        read_episodes(tmp_path, observation="seen", action="action", encoder=pytest.fail)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_is_read_from_a_folder_or_a_zip_and_a_lost_chunk_is_named(tmp_path, version, expected):
    root = pytest.importorskip("zarr").open_group(store := tmp_path / "buffer.zarr", mode="w", zarr_format=version)
    for key, values in {"seen": H, "action": TAKEN, "true": S}.items():
        root.create_array(f"data/{key}", data=np.vstack(values), chunks=(100, 100))
    root.create_array("meta/episode_ends", data=LENGTHS.cumsum())
    for path in (store, shutil.make_archive(str(store), "zip", store)):
        assert digest(*read_episodes(path, **KEYS)) == expected
    (store / "data/seen" / ("1.0" if version == 2 else "c/1/0")).unlink()
    with pytest.raises(
        InputError, match=r"buffer\.zarr/data/seen/(1\.0|c/1/0) is missing, and with it the rows from 100"
    ):
        read_episodes(store, **KEYS)


def test_whole_numbered_observations_keep_their_type_and_the_reading_is_told(capsys):
    tokens = np.arange(40).reshape(20, 2).astype(np.int16)
    log = {
        "tokens": tokens,
        "act": np.arange(20) % 3,
        "x": np.arange(20.0),
        "v": np.ones((20, 2)),
        "done": tokens[:, 0] == 18,
    }
    _, latents = read_episodes(log, observation="tokens", action="act", state=["x", "v"])
    assert latents.dtype == np.int16
    said = capsys.readouterr().err
    for part in (
        'end by "done"',
        "2 episodes of 10 frames",
        "3 labels",
        'numbers: "state_x", "state_v_0"',
        "taken from",
    ):
        assert part in said


def test_observations_are_encoded_in_bounded_batches_and_large_latents_go_to_disk(h5py, tmp_path, monkeypatch):
    monkeypatch.setattr("latentcert.inputs.datasets.marks.BATCH_BYTES", 4 * H[0][0].nbytes)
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
        ({"ep_len": LENGTHS[:-1]}, f"flat.h5 has {LENGTHS.sum()} frames, and by ep_len the episodes have"),
        ({"ep_len": LENGTHS, "true": np.vstack(S)[:-2]}, 'flat.h5: "true" has'),
        (
            {"episode_index": np.repeat(np.arange(45) % 40, LENGTHS)},
            f'row {LENGTHS[:40].sum()}: the episode "0" returns',
        ),
        ({"dones": LAST[:-3]}, "dones has 316 rows, for 319 frames"),
    ],
)
def test_a_flat_file_that_does_not_add_up_is_refused_by_place(h5py, tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        read_episodes(flat_file(h5py, tmp_path / "flat.h5", **more), **KEYS)


def test_an_episode_whose_keys_differ_in_length_is_named(h5py, tmp_path):
    with h5py.File(path := grouped_file(h5py, tmp_path / "demos.h5"), "a") as file:
        del file["data/demo_12/actions"]
        file["data/demo_12/actions"] = A[12][:2]
    with pytest.raises(InputError, match=f'demo_12: "actions" has 2 rows, and "obs/rest" has {LENGTHS[12]}'):
        read_episodes(path, observation="obs/rest", action="actions")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda rows: rows.with_columns(pl.col("episode_index") % 40),
            r'file-2.parquet, row 1: the episode "0" returns',
        ),
        (lambda rows: rows.sort("episode_index", pl.col("frame_index") % 3), "by frame_index, .* not in time order"),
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
