"""LeRobot data sets of versions 2 and 3: Parquet files of steps, videos, and metadata that lists the episodes."""

import itertools
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs import files
from latentcert.inputs.datasets.columnar import Columnar, ColumnarFile
from latentcert.inputs.datasets.dataset import Column, find_files, json_object, read_metadata
from latentcert.inputs.datasets.video import Player

INFO = "meta/info.json"

_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")
_PICK = "To read only some episodes, name them in episodes=."


class LeRobot(Columnar):
    """A LeRobot folder, checked against its metadata."""

    def __init__(self, folder: Path, only: Collection[str], stack: ExitStack) -> None:
        """Open the episodes `only`, or else all. `stack` closes any video."""
        super().__init__(folder, find_files(folder, "data/**/*.parquet"), "episode_index", only)
        self._folder, self._stack, self._info = folder, stack, read_metadata(folder / INFO)
        self._features: dict[str, Any] = self._info.get("features") or {}
        self._listed, self._list_name = _listed_episodes(folder)
        self.keys += [key for key in self._features if self._is_video(key) and key not in self.keys]
        self.layout = f"LeRobot {self._info.get('codebase_version', '')}".strip()
        self._require_as_listed(only)

    def _require_as_listed(self, only: Collection[str]) -> None:
        """Refuse data whose episodes or frames are not those that the metadata gives."""
        found, total = dict(zip(self.recordings, self._counts.tolist(), strict=True)), self._info.get("total_episodes")
        names = list(self._listed) or [str(index) for index in range(min(total or 0, len(found) + 10**5))]
        where = f"{self.name}/{self._list_name if self._listed else INFO}"
        is_short = bool(self._listed) or len(found) < (total or 0)
        if absent := [name for name in only or (names if is_short else ()) if name not in found]:
            file = self._path("data_path", absent[0], "data") if "data_path" in self._info else None
            which = f" {file.relative_to(self._folder).as_posix()} should hold the first." if file else ""
            raise InputError(
                f"{self.name} lacks the episodes {listed(absent)}, and {where} has {len(names):,} in all.{which} "
                f"Copy the data set again. {_PICK}"
            )
        if self._listed and (extra := [name for name in found if name not in self._listed]):
            raise InputError(
                f"{self.name}/data holds the episodes {listed(extra)}, which {where} does not list. Delete their "
                f"rows, or list them. {_PICK}"
            )
        for name, count in found.items():
            if (length := self._listed.get(name, {}).get("length", count)) != count:
                raise InputError(
                    f"{where} gives episode {name} {length} frames, and the data has {count}. Copy it again. {_PICK}"
                )
        stated = (total or len(found), self._info.get("total_frames") or sum(found.values()))
        if not only and not self._listed and stated != (len(found), sum(found.values())):
            raise InputError(
                f"{where} counts {stated[0]:,} episodes and {stated[1]:,} frames, and the data has {len(found):,} and "
                f"{sum(found.values()):,}. Copy the data set again. {_PICK}"
            )

    def _is_video(self, key: str) -> bool:
        """Whether a key is stored as video."""
        return self._features.get(key, {}).get("dtype") == "video"

    def column(self, key: str, streamed: bool = False) -> Column:
        """Open one key for reading, with the names of its components."""
        if self._is_video(key):
            return self._video(key)
        names = self._features.get(key, {}).get("names") or []
        # Version 2 nests them, as in {"motors": [...]}.
        names = [name for each in names.values() for name in np.atleast_1d(each)] if isinstance(names, dict) else names
        return replace(super().column(key, streamed), names=[name for name in names if isinstance(name, str)])

    def _video(self, key: str) -> Column:
        """Open a key that is stored as video, once all its files are known to be there and long enough."""
        if any(
            name.endswith("is_depth_map") and flag for name, flag in (self._features[key].get("info") or {}).items()
        ):
            raise InputError(
                f'{self.name}: "{key}" is a video of quantised depths, which is not read. Store it as images.'
            )
        if not self._info.get("fps") or not self._info.get("video_path"):
            raise InputError(f"{self.name}/{INFO} lacks fps or video_path, which its videos need. Copy it again.")
        player, stamps = Player(self._stack, self._folder, 1 / self._info["fps"]), super().column("timestamp")
        paths = [self._path("video_path", name, f"videos/{key}", key) for name in self.recordings]
        times = [
            stamps.read(index, slice(0, count)).ravel().astype(np.float64)
            + self._listed.get(name, {}).get(f"videos/{key}/from_timestamp", 0.0)
            for index, (name, count) in enumerate(zip(self.recordings, self._counts, strict=True))
        ]
        ends: dict[Path, float] = {}
        for path, own in zip(paths, times, strict=True):
            ends[path] = max(ends.get(path, 0.0), own.max())
        for path, end in ends.items():
            player.require(path, end)

        def read(episode: int, rows: slice) -> Array:
            """Decode some frames of one episode."""
            return player.frames(paths[episode], times[episode][rows])

        return Column(self._counts, read)

    def _path(self, template: str, episode: str, prefix: str, key: str = "") -> Path:
        """An episode's file, by one of the metadata's templates. `prefix` begins the list's columns that number it."""
        entry, number = self._listed.get(episode, {}), int(episode) if episode.isdigit() else 0
        fields = {"episode_index": number, "episode_chunk": number // (self._info.get("chunks_size") or 1000)}
        fields |= {name: entry.get(f"{prefix}/{name}", 0) for name in ("chunk_index", "file_index")}
        text = {name: str(value) for name, value in fields.items()} | {"video_key": key}
        path = Path(_FIELD.sub(lambda m: text.get(m[1], m[0]).zfill(int(m[2] or 0)), str(self._info[template])))
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{self.name}/{INFO}: {template} leads out of the data set's folder. Correct it.")
        return self._folder / path


def _listed_episodes(folder: Path) -> tuple[dict[str, dict[str, Any]], str]:
    """What the metadata says of each episode, by its index, and the name of that list. Empty if there is none."""
    entries, name = list[dict[str, Any]](), "meta/episodes"
    for path in find_files(folder, f"{name}/**/*.parquet"):
        with ColumnarFile(path, path.relative_to(folder.parent).as_posix()).scan() as scan:
            entries += scan.select(pl.col("^(episode_index|length|data/.*|videos/.*)$")).collect().to_dicts()
    if not entries and (path := folder / f"{name}.jsonl").is_file():
        name, lines = f"{name}.jsonl", enumerate(files.read_text(path, files.METADATA_BYTES).split("\n"), start=1)
        entries = [json_object(line, f"{path}, line {number},") for number, line in lines if line.strip()]
    for entry, key in itertools.product(entries, ("episode_index", "length")):
        # A list that was edited by way of a data frame may have these as 3.0 or "3".
        with suppress(LookupError, ValueError, TypeError, OverflowError):
            entry[key] = int(float(entry[key]))
    return {str(entry.get("episode_index")): entry for entry in entries}, name
