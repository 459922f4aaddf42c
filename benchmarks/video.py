"""Time and memory of encoding a LeRobot data set of synthetic video, at two sizes: `python -m benchmarks.video`."""

import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np
import polars as pl

from benchmarks.timing import hardware, measure, print_table

KEY, FPS = "observation.images.top", 30

_ROUNDS, _LENGTH, _IN_EACH_FILE, _IMAGE = 3, 200, 10, (240, 320, 3)
_ENCODER = """
import time, av, latentcert, numpy as np
from pathlib import Path
def encoder(images):
    return images[:, ::60, ::80].astype(np.float32).reshape(len(images), -1)
read_episodes = latentcert.read_episodes
start = time.process_time()
"""
_WAYS = {
    "read_episodes": f"""
_, latents = read_episodes("robot", observation="{KEY}", action="action", encoder=encoder, progress=False)
""",
    "PyAV, 64 frames at a time": """
parts, batch = [], []
for path in sorted(Path("robot/videos").rglob("*.mp4")):
    with av.open(path) as container:
        for frame in container.decode(video=0):
            batch.append(frame.to_ndarray(format="rgb24"))
            if len(batch) == 64:
                parts.append(encoder(np.stack(batch)))
                batch = []
latents = np.concatenate([*parts, encoder(np.stack(batch))])
""",
}
_SAVE = "np.savez('found.npz', latents=latents, seconds=time.process_time() - start)"


def write_dataset(folder: Path, frames: Iterator[np.ndarray], episodes: int, length: int, in_each_file: int) -> Path:
    """A data set of version 3. Once the frames run out, the last file is used again."""
    for name in ("data", "meta/episodes", f"videos/{KEY}"):
        (folder / name / "chunk-000").mkdir(parents=True)
    for number in range(episodes // in_each_file):
        video = folder / f"videos/{KEY}/chunk-000/file-{number:03d}.mp4"
        if (first := next(frames, None)) is None:
            video.hardlink_to(video.with_name(f"file-{number - 1:03d}.mp4"))
            continue
        with av.open(video, "w") as container:
            stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "g": "8", "crf": "12"})
            stream.height, stream.width = first.shape[:2]
            for frames_now in ([first], islice(frames, in_each_file * length - 1)):
                for pixels in frames_now:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    episode, step = np.divmod(np.arange(episodes * length), length)
    actions = np.random.default_rng(0).normal(size=(len(step), 2))
    steps = {"action": actions, "timestamp": np.float32(step / FPS), "frame_index": step, "episode_index": episode}
    pl.DataFrame(steps).write_parquet(folder / "data/chunk-000/file-000.parquet")
    file, place = np.divmod(np.arange(episodes), in_each_file)
    listed = {"episode_index": np.arange(episodes), "length": length, f"videos/{KEY}/chunk_index": 0}
    listed |= {f"videos/{KEY}/file_index": file, f"videos/{KEY}/from_timestamp": place * length / FPS}
    pl.DataFrame(listed).write_parquet(folder / "meta/episodes/chunk-000/file-000.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {KEY: {"dtype": "video"}}}
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def main() -> None:
    print(hardware("av"), end="\n\n")
    scene = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    rows = []
    for episodes in (_IN_EACH_FILE, 10 * _IN_EACH_FILE):
        with tempfile.TemporaryDirectory() as scratch:
            folder, frames = Path(scratch), (np.roll(scene, 2 * step, 1) for step in range(_IN_EACH_FILE * _LENGTH))
            write_dataset(folder / "robot", frames, episodes, _LENGTH, _IN_EACH_FILE)
            seconds, peaks, latents = np.empty((_ROUNDS, 2)), [0.0, 0.0], [None, None]
            for turn, way in np.ndindex(_ROUNDS, 2):
                peaks[way] = measure(folder, "-c", _ENCODER + list(_WAYS.values())[way] + _SAVE)[1]
                with np.load(folder / "found.npz") as found:
                    seconds[turn, way], latents[way] = found["seconds"], found["latents"]
        np.testing.assert_array_equal(*latents)
        ratios = np.median(seconds / seconds[:, 1:], axis=0)
        for name, spent, ratio, peak in zip(_WAYS, np.median(seconds, axis=0), ratios, peaks, strict=True):
            rows.append([f"{episodes * _LENGTH:,}", name, f"{spent:.1f}", f"{ratio:.2f}×", f"{peak:.2f}"])
    print_table(
        [f"Frames of {_IMAGE[1]} × {_IMAGE[0]}", "", "CPU seconds, after imports", "Over PyAV", "Peak GB"], rows
    )


if __name__ == "__main__":
    main()
