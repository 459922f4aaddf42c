"""Getting a language model, from its files or as the user loaded it, and hashing it."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from latentcert.errors import InputError, listed
from latentcert.lm.activations import is_encoder, unwrapped
from latentcert.stored.digests import file_digest, json_digest
from latentcert.workers.devices import out_of_memory

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER = ("adapter_config.json", "adapter_model.*")
_DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken")
_TOKENIZER = (*_VOCABULARY, "tokenizer*", "merges*", "*_tokens*.json", "chat_template*")

_NOT_CONTENT = ("_name_or_path", "transformers_version", "architectures")
_SAMPLE_TOKENS = 3
"""The length of the sample pass, so short that even a toy model has the tokens and the positions."""


@dataclass(frozen=True)
class Address:
    """The name, revision, dtype and hash by which another process loads the same model."""

    name: str
    revision: str | None
    dtype: str
    digest: str = ""


class Checkpoint:
    """A language model in a local folder or on the hub. Only `load` reads the weights into memory."""

    hooked = False

    def __init__(self, address: Address) -> None:
        name, folder = address.name, Path(address.name).expanduser()
        with _loading(name):
            if folder.is_dir():
                self.folder = folder.resolve()
                self._address = replace(address, name=str(self.folder), revision=None)
            elif folder.is_absolute() or name.startswith((".", "~")):
                raise FileNotFoundError("there is no such folder")
            else:
                self.folder = hub_folder(name, address.revision)
                self._address = replace(address, revision=self.folder.name)
            adapted = bool(_adapter_files(self.folder))
            if adapted and not (_weight_files(self.folder) and transformers.utils.is_peft_available()):
                raise InputError(
                    f'model = "{name}" has an adapter, which needs its base weights beside it and the package peft. '
                    "Or load it yourself and pass it to certify_closure, or save it merged."
                )
            if not _weight_files(self.folder):
                raise FileNotFoundError("the folder has no model.safetensors")
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if self.config.is_encoder_decoder:
            raise InputError(
                f'model = "{name}" has both an encoder and a decoder, so no one stack of blocks reads the text. Give a '
                "causal language model or an encoder, or give its activations as arrays."
            )
        self.dtype = address.dtype
        self.revision = self._address.revision

    @cached_property
    def digests(self) -> dict[str, str]:
        """The hashes of the model's `weights`, `config` and `tokenizer` files."""
        return _content_digests(self.folder)

    @property
    def address(self) -> Address:
        """The address by which a worker loads this model, with the hash of its weights and config."""
        return replace(self._address, digest=json_digest([self.digests["weights"], self.digests["config"]]))

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, with its chat template."""
        with _loading(self._address.name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            # Without its files, a tokenizer loads all the same, with an empty vocabulary.
            if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                raise FileNotFoundError("it has no tokenizer files")
            # Multimodal models keep their template for the processor, where the tokenizer does not look.
            if not tokenizer.chat_template and (template := self.folder / "chat_template.json").is_file():
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        return tokenizer

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules on the meta device, with no weights."""
        with _loading(self._address.name), torch.device("meta"):
            return _auto_class(self.config).from_config(self.config, trust_remote_code=False)

    @property
    def parameters(self) -> int:
        """The number of the model's parameters."""
        return self.skeleton.num_parameters()

    def load(self, device: torch.device) -> Any:
        """Load the model onto a device for inference. Refuses files that lack some of its weights."""
        with _loading(self._address.name):
            model, report = _auto_class(self.config).from_pretrained(
                self.folder,
                dtype=getattr(torch, self.dtype),
                attn_implementation=_attention(self.config),
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
            # An encoder's pooler comes after every site.
            if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
                raise ValueError(f"its files lack the weights {listed(missing)}")
            return model.to(device).eval()


class Borrowed:
    """A language model that the user has loaded, with the interface of a `Checkpoint`."""

    revision = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        config: Any = getattr(model, "config", None)
        if not hasattr(config, "get_text_config") or config.is_encoder_decoder:
            raise InputError(
                f"The model is a {type(model).__name__}, not a Hugging Face causal language model or encoder. Load "
                "one with AutoModelForCausalLM or AutoModel, or give its activations as arrays."
            )
        if not hasattr(tokenizer, "special_tokens_map"):
            raise InputError(f"The tokenizer is a {type(tokenizer).__name__}. Load one with AutoTokenizer.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError(
                "Some of the model's weights are offloaded, or were never loaded, so they cannot be hashed. "
                'Load it whole, perhaps with dtype="bfloat16", or capture its activations yourself.'
            )
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.skeleton = unwrapped(model)
        self._stamp: list[tuple[int, int]] | None = None
        self._digests: dict[str, str] = {}

    @property
    def dtype(self) -> str:
        """The name of the model's dtype, such as "float32"."""
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def parameters(self) -> int:
        """The number of the model's parameters."""
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def digests(self) -> dict[str, str]:
        """The hashes of the model's `weights`, `config` and `tokenizer`, made again after any weight has changed."""
        state = self.model.state_dict()
        stamp = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in state.values()]
        if stamp != self._stamp:
            self._stamp = stamp
            self._digests = {
                "weights": json_digest({name: _tensor_digest(tensor) for name, tensor in state.items()}),
                "config": _text_digest(_config_content(self.config.to_dict())),
                "tokenizer": _text_digest(_tokenizer_content(self.tokenizer)),
            }
        return self._digests

    @property
    def hooked(self) -> bool:
        """Whether the user's own code runs inside the model, in hooks or a replaced `forward`."""
        return is_hooked(self.model)

    @property
    def address(self) -> Address:
        """An address that identifies this model in cache keys by its content. No other process can load from it."""
        content = [self.digests["weights"], self.digests["config"], None if self.hooked else self._sample_digest()]
        return Address("", None, self.dtype, json_digest(content))

    def _sample_digest(self) -> str:
        """A hash of the model's output on a few tokens, which shows such things as an adapter that is off."""
        ids = torch.arange(_SAMPLE_TOKENS, device=self.model.device)[None]
        with evaluating(self.model):
            return _tensor_digest(self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0])


def untrained_model(config: Any, dtype: str, seed: int, device: torch.device) -> Any:
    """A model of this architecture with freshly initialised weights, drawn from the seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = _auto_class(config).from_config(
                copy.deepcopy(config),
                dtype=getattr(torch, dtype),
                attn_implementation=_attention(config),
                trust_remote_code=False,
            )
        except ValueError:
            raise InputError(f"transformers cannot build a model from a {type(config).__name__} alone.") from None
    return model.to(device).eval()


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Run a model with no dropout, gradients or caller's autocast, and then restore each module's training mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def is_hooked(model: Any) -> bool:
    """Whether the user's own code runs inside a model, in hooks or a replaced `forward`, which no hash covers."""
    for module in model.modules():
        # Transformers leaves idle hooks of its own after a call with output_hidden_states.
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                return True
        # A device_map replaces `forward` too, but only to move tensors.
        if "forward" in vars(module) and type(getattr(module, "_hf_hook", None)).__name__ != "AlignDevicesHook":
            return True
    return False


def hub_folder(name: str, revision: str | None) -> Path:
    """The local folder of a hub model, downloaded only if the cache lacks a whole copy.

    So a repeated run needs no network, and its model does not change.
    """

    def snapshot(weights: str, offline: bool) -> Path:
        """The folder of the model's descriptions and matching weights, which are downloaded unless `offline`."""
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


def _is_whole(folder: Path) -> bool:
    """Whether a folder has all of a model: config, tokenizer and every shard of the weights.

    A download that was cut short, or a load of the weights alone, leaves part of a model in the cache.
    """
    weights = _weight_files(folder)
    if not (weights and _files(folder, "config.json") and _files(folder, *_VOCABULARY)):
        return False
    if len(_adapter_files(folder)) == 1:
        return False
    if "-of-" not in weights[0].name:
        return True
    indexes = _files(folder, f"*{weights[0].suffix}.index.json")
    shards = {name for index in indexes for name in json.loads(index.read_bytes())["weight_map"].values()}
    return bool(shards) and all((folder / name).is_file() for name in shards)


def _weight_files(folder: Path) -> list[Path]:
    """A model folder's files of weights: those that its config names, or else safetensors, or else PyTorch's."""
    config = folder / "config.json"
    if named := config.is_file() and json.loads(config.read_bytes()).get("transformers_weights"):
        index = json.loads((folder / named).read_bytes())["weight_map"] if named.endswith(".index.json") else {}
        return [folder / name for name in sorted({named, *index.values()}) if (folder / name).is_file()]
    return _files(folder, _WEIGHTS[0]) or _files(folder, _WEIGHTS[1])


def _adapter_files(folder: Path) -> list[Path]:
    """The files of a PEFT adapter in a model's folder, which transformers applies without being asked."""
    return _files(folder, *_ADAPTER) if _files(folder, _ADAPTER[0]) else []


def _files(folder: Path, *patterns: str) -> list[Path]:
    """The files in a folder that match any of these glob patterns, sorted."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Silence transformers' progress bars while a model loads, and turn its many errors into an InputError."""
    logging = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise InputError(
                f'model = "{name}" does not fit in memory. '
                'Set dtype = "bfloat16", or use fewer workers or a larger device.'
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f'model = "{name}" does not load ({type(error).__name__}: {reason}). Give a folder written by '
            "save_pretrained, or the hub name of a causal language model or an encoder that needs no code of its own. "
            "A first download needs the network, and a gated one `hf auth login`."
        ) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _auto_class(config: Any) -> Any:
    """The transformers Auto class that loads a model with this config: multimodal, encoder or causal."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel if is_encoder(config) else transformers.AutoModelForCausalLM


def _attention(config: Any) -> str | None:
    """The attention implementation to ask for: "eager" if the model soft-caps attention, else None for the default.

    Fused attention kernels leave soft-capping out.
    """
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def _content_digests(folder: Path) -> dict[str, str]:
    """Hash a model folder's `weights` (with any adapter), its `config` and its `tokenizer` files."""
    return {
        "weights": _files_digest([*_weight_files(folder), *_adapter_files(folder)]),
        "config": _files_digest([folder / "config.json"]),
        "tokenizer": _files_digest(_files(folder, *_TOKENIZER)),
    }


def _files_digest(paths: list[Path]) -> str:
    """One hash of some files' names and contents. A process reads a file again only if it was written to."""
    stats = {path: path.stat() for path in paths}
    stamps = {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
    return json_digest({path.name: _digest_at(path, stamp) for path, stamp in stamps.items()})


@cache
def _digest_at(path: Path, stamp: tuple[int, ...]) -> str:
    """The hash of a file, remembered for as long as its `stamp` of inode, size and times stays the same."""
    return file_digest(path)


def _text_digest(value: Any) -> str:
    """The SHA-256 of a value's JSON, with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _tensor_digest(tensor: torch.Tensor) -> str:
    """The SHA-256 of a tensor's dtype, shape and bytes."""
    digest = hashlib.sha256(f"{tensor.dtype}|{tuple(tensor.shape)}|".encode())
    digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _config_content(config: Any) -> Any:
    """A config's dictionary without the entries that do not affect results, such as its path."""
    if not isinstance(config, dict):
        return config
    return {str(key): _config_content(value) for key, value in config.items() if key not in _NOT_CONTENT}


def _tokenizer_content(tokenizer: Any) -> Any:
    """All that decides a tokenizer's output, for hashing: its rules, special tokens and chat template."""
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call of a tokenizer overwrites its padding and truncation.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    return [rules, tokenizer.special_tokens_map, tokenizer.chat_template]
