"""Telling a data set's format by its files, and what Minari and LeRobot declare beside their data."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentcert.readers import hdf5, limits
from latentcert.readers.datasets.base import Column, Dataset
from latentcert.readers.datasets.columnar import Columnar
from latentcert.readers.datasets.hdf5_layouts import hdf5_dataset
from latentcert.readers.table import natural
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError

_MINARI_FILE, _MINARI_METADATA, _LEROBOT_INFO = "main_data.hdf5", "metadata.json", "meta/info.json"


@contextmanager
def open_dataset(path: Path) -> Iterator[Dataset]:
    minari = next(
        (p for p in (path / "data", path) if any((p / f).is_file() for f in (_MINARI_FILE, _MINARI_METADATA))), None
    )
    file = path if minari is None else minari / _MINARI_FILE
    if file.is_file() or not path.is_dir():
        with hdf5.opened(file, file.name) as opened:
            dataset = hdf5_dataset(opened, file.name)
            yield _Minari(dataset, file.parent) if file.name == _MINARI_FILE else dataset
    elif minari is not None:
        yield _Minari(Columnar(minari, _files(minari, "[0-9]*/part-*"), None), minari)
    elif files := _files(path, "data/**/*.parquet"):
        yield _LeRobot(path, files)
    else:
        raise InputError(
            f"{path} is no data set that can be read. Give an HDF5 file, a Minari folder (with "
            f"data/{_MINARI_METADATA}), or a LeRobot folder (with Parquet files under data/)."
        )


def _files(folder: Path, pattern: str) -> list[Path]:
    found = (path for path in folder.glob(pattern) if not path.name.startswith("."))
    return sorted(found, key=lambda path: natural(path.as_posix()))


def _declared(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    limits.check_file(path, limits.METADATA_BYTES)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is cut short or damaged ({limits.first_line(error)}). Copy it again.") from None


class _LeRobot(Columnar):
    def __init__(self, folder: Path, files: list[Path]) -> None:
        super().__init__(folder, files, "episode_index", "frame_index")
        self._features = _declared(folder / _LEROBOT_INFO).get("features", {})

    def column(self, key: str, streamed: bool) -> Column:
        if self._features.get(key, {}).get("dtype") == "video":
            raise InputError(
                f'{self.name}: "{key}" is stored as video, which is not read. Encode its frames yourself, in the order '
                "of the data's rows, and give the latents to certify_* with the table that another key yields."
            )
        return super().column(key, streamed)


class _Minari(Dataset):
    """Its spaces say which whole numbers are labels, and the shapes that its Arrow files flatten."""

    def __init__(self, stored: Dataset, folder: Path) -> None:
        self.name, self.episodes, self._stored = stored.name, stored.episodes, stored
        metadata = _declared(folder / _MINARI_METADATA)
        self._spaces = {
            f"{kind}s": json.loads(metadata.get(f"{kind}_space") or "{}") for kind in ("observation", "action")
        }

    def column(self, key: str, streamed: bool) -> Column:
        column = self._stored.column(key, streamed)
        space: Any = {"subspaces": self._spaces}
        for part in key.split("/"):
            inner = space.get("subspaces", {})
            space = inner.get(part, {}) if isinstance(inner, dict) else inner[int(part.removeprefix("_index_"))]

        def read(episode: int, rows: slice) -> Array:
            values = column.read(episode, rows)
            return values.reshape(-1, *space["shape"]) if "shape" in space else values

        return replace(column, read=read, discrete=space.get("type") in ("MultiDiscrete", "MultiBinary"))
