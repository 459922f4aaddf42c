"""LeRobot's videos, in synthetic data sets that are made to its description."""

import json

import numpy as np
import polars as pl
import pytest

from latentcert import InputError, read_episodes

pytest.importorskip("av")
from benchmarks.video import KEY, write_dataset

KEYS = {"observation": KEY, "action": "action"}


def shades(frames):
    return frames.mean(axis=(1, 2, 3))[:, None]


@pytest.fixture
def folder(tmp_path):
    frames = (np.full((32, 48, 3), 4 * row, np.uint8) for row in range(60))
    return write_dataset(tmp_path / "robot", frames, episodes=6, length=10, in_each_file=3)


def test_each_row_gets_the_frame_of_its_time_in_any_order(folder):
    np.testing.assert_allclose(read_episodes(folder, **KEYS, encoder=shades)[1][:, 0], 4 * np.arange(60), atol=1.9)
    _, frames = read_episodes(folder, **KEYS, episodes=[2, 4])
    assert (frames.shape, frames.dtype) == ((20, 32, 48, 3), np.uint8)
    np.testing.assert_allclose(shades(frames)[:, 0], 4 * np.r_[20:30, 40:50], atol=1.9)


def remove_frames(folder):
    listed = pl.read_parquet(path := folder / "meta/episodes/chunk-000/file-000.parquet")
    listed.with_columns(pl.col(f"videos/{KEY}/from_timestamp") + 0.2 * (pl.col("episode_index") == 5)).write_parquet(
        path
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, video: video.unlink(), ": there is no such file"),
        (lambda folder, video: video.write_bytes(video.read_bytes()[:-300]), " is cut short or damaged"),
        (lambda folder, video: video.write_text("version https://git-lfs.github.com/spec/v1\n"), " is a pointer"),
        (lambda folder, video: remove_frames(folder), " .* no whole frame at 1.167 s"),
    ],
)
def test_a_bad_video_is_named_before_anything_is_encoded(folder, damage, message):
    damage(folder, folder / f"videos/{KEY}/chunk-000/file-001.mp4")
    with pytest.raises(InputError, match=f"{KEY}/chunk-000/file-001.mp4{message}"):
        read_episodes(folder, **KEYS, encoder=pytest.fail)


def test_damage_within_a_video_is_never_painted_over(folder):
    content = bytearray((video := folder / f"videos/{KEY}/chunk-000/file-001.mp4").read_bytes())
    end = content.index(b"moov") - 60
    content[end - 120 : end] = bytes(120)
    video.write_bytes(content)
    with pytest.raises(InputError, match=r"file-001\.mp4 is cut short or damaged"):
        read_episodes(folder, **KEYS, encoder=shades)


def test_a_video_outside_the_data_set_is_not_opened(folder):
    info = json.loads((folder / "meta/info.json").read_text())
    (folder / "meta/info.json").write_text(json.dumps(info | {"video_path": "../{video_key}.mp4"}))
    with pytest.raises(InputError, match="leads out of the data set's folder"):
        read_episodes(folder, **KEYS)
