"""A model's files: finding, hashing and loading them. No code of theirs runs, and nothing is unpickled."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from latentcert.schema.errors import InputError, listed
from latentcert.work.digests import file_digest, json_digest

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_TOKENIZER = ("tokenizer*", "vocab*", "merges*", "*_tokens*.json", "chat_template*", "*.model", "*.tiktoken")


@dataclass(frozen=True)
class Address:
    """What another process needs to load the same model."""

    name: str
    revision: str | None
    dtype: str
    digest: str = ""


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Keep the library's progress bars quiet, and turn its many errors into ours."""
    logging = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f'model = "{name}" does not load ({type(error).__name__}: {reason}). Give a folder written by '
            "save_pretrained, or the hub name of a causal language model that needs no code of its own. "
            "A first download needs the network, and a gated one `hf auth login`."
        ) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_WEIGHTS[0])) or sorted(folder.glob(_WEIGHTS[1]))


def _locate(name: str, revision: str | None) -> Path:
    """A cached copy is preferred, so that a run needs no network and its model does not move."""
    for offline in (True, False):
        for weights in _WEIGHTS:
            with suppress(*([OSError] if offline else [])):
                folder = huggingface_hub.snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*_DESCRIPTIONS, weights],
                    ignore_patterns=["*/*"],
                    local_files_only=offline,
                )
                if _weight_files(Path(folder)):
                    return Path(folder)
    raise FileNotFoundError("it has no safetensors or PyTorch weights")


@cache
def _digest_at(path: Path, stamp: tuple[int, ...]) -> str:
    return file_digest(path)


def _files_digest(paths: list[Path]) -> str:
    """A file is read once a process, and again only if it was written to."""
    stats = {path: path.stat() for path in paths}
    stamps = {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
    return json_digest({path.name: _digest_at(path, stamp) for path, stamp in stamps.items()})


class Checkpoint:
    """A model on disk. Only `load` reads the weights into memory."""

    def __init__(self, address: Address) -> None:
        name, folder = address.name, Path(address.name).expanduser()
        with _loading(name):
            if folder.is_dir():
                self.folder = folder.resolve()
                self._address = replace(address, name=str(self.folder), revision=None)
            elif folder.is_absolute() or name.startswith((".", "~")):
                raise FileNotFoundError("there is no such folder")
            else:
                self.folder = _locate(name, address.revision)
                self._address = replace(address, revision=self.folder.name)
            if not _weight_files(self.folder):
                raise FileNotFoundError("the folder has no model.safetensors")
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        self.dtype = address.dtype
        self.revision = self._address.revision

    @cached_property
    def digests(self) -> dict[str, str]:
        return {
            "weights": _files_digest(_weight_files(self.folder)),
            "config": _files_digest([self.folder / "config.json"]),
            "tokenizer": _files_digest([path for pattern in _TOKENIZER for path in self.folder.glob(pattern)]),
        }

    @property
    def address(self) -> Address:
        return replace(self._address, digest=json_digest([self.digests["weights"], self.digests["config"]]))

    @cached_property
    def tokenizer(self) -> Any:
        with _loading(self._address.name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            # Without its files, a tokenizer loads all the same, with an empty vocabulary.
            if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                raise FileNotFoundError("it has no tokenizer files")
        return tokenizer

    @property
    def _loader(self) -> Any:
        if type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    @cached_property
    def parameters(self) -> int:
        with _loading(self._address.name), torch.device("meta"):
            return self._loader.from_config(self.config, trust_remote_code=False).num_parameters()

    def load(self, device: torch.device) -> Any:
        # Fused attention kernels leave soft-capping out.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with _loading(self._address.name):
            model, report = self._loader.from_pretrained(
                self.folder,
                dtype=getattr(torch, self.dtype),
                attn_implementation="eager" if capped else None,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
            if report["missing_keys"]:
                raise ValueError(f"its files lack the weights {listed(sorted(report['missing_keys']))}")
            return model.to(device).eval()
