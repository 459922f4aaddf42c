"""A model's files: finding them in the Hugging Face cache or on the hub, and hashing them."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

import huggingface_hub

from latentcert.work.digests import file_digest, json_digest

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER = ("adapter_config.json", "adapter_model.*")
_DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken")
_TOKENIZER = (*_VOCABULARY, "tokenizer*", "merges*", "*_tokens*.json", "chat_template*")


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def weight_files(folder: Path) -> list[Path]:
    return _files(folder, _WEIGHTS[0]) or _files(folder, _WEIGHTS[1])


def adapter_files(folder: Path) -> list[Path]:
    """Transformers applies an adapter that lies beside the weights, without being asked."""
    return _files(folder, *_ADAPTER) if _files(folder, _ADAPTER[0]) else []


def _is_whole(folder: Path) -> bool:
    """A download that was cut short, or a load of the weights alone, leaves part of a model in the cache."""
    weights = weight_files(folder)
    if not (weights and _files(folder, "config.json") and _files(folder, *_VOCABULARY)):
        return False
    if len(adapter_files(folder)) == 1:
        return False
    if "-of-" not in weights[0].name:
        return True
    indexes = _files(folder, f"*{weights[0].suffix}.index.json")
    shards = {name for index in indexes for name in json.loads(index.read_bytes())["weight_map"].values()}
    return bool(shards) and all((folder / name).is_file() for name in shards)


def hub_folder(name: str, revision: str | None) -> Path:
    """A cached copy is preferred, so that a run needs no network and its model does not move."""

    def snapshot(weights: str, offline: bool) -> Path:
        wanted = [*_DESCRIPTIONS, *_ADAPTER, weights]
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"], local_files_only=offline
            )
        )

    for weights in _WEIGHTS:
        with suppress(OSError):
            if _is_whole(folder := snapshot(weights, offline=True)):
                return folder
    for weights in _WEIGHTS:
        if _files(folder := snapshot(weights, offline=False), weights):
            return folder
    raise FileNotFoundError("it has no safetensors or PyTorch weights")


@cache
def _digest_at(path: Path, stamp: tuple[int, ...]) -> str:
    return file_digest(path)


def _files_digest(paths: list[Path]) -> str:
    """A file is read once a process, and again only if it was written to."""
    stats = {path: path.stat() for path in paths}
    stamps = {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
    return json_digest({path.name: _digest_at(path, stamp) for path, stamp in stamps.items()})


def content_digests(folder: Path) -> dict[str, str]:
    return {
        "weights": _files_digest([*weight_files(folder), *adapter_files(folder)]),
        "config": _files_digest([folder / "config.json"]),
        "tokenizer": _files_digest(_files(folder, *_TOKENIZER)),
    }
