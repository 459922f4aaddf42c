"""Loading a model from its files. No code of theirs runs, and nothing but tensors is unpickled."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from latentcert.models.devices import out_of_memory
from latentcert.models.language.anatomy import is_encoder
from latentcert.models.language.model_files import adapter_files, content_digests, hub_folder, weight_files
from latentcert.schema.errors import InputError, listed
from latentcert.work.digests import json_digest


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


def _loader(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel if is_encoder(config) else transformers.AutoModelForCausalLM


def _attention(config: Any) -> str | None:
    """Fused attention kernels leave soft-capping out."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def untrained_model(config: Any, dtype: str, seed: int, device: torch.device) -> Any:
    """The architecture as its own initialiser leaves it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = _loader(config).from_config(
            copy.deepcopy(config),
            dtype=getattr(torch, dtype),
            attn_implementation=_attention(config),
            trust_remote_code=False,
        )
    return model.to(device).eval()


class Checkpoint:
    """A model on disk. Only `load` reads the weights into memory."""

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
            adapted = bool(adapter_files(self.folder))
            if adapted and not (weight_files(self.folder) and transformers.utils.is_peft_available()):
                raise InputError(
                    f'model = "{name}" has an adapter, which needs its base weights beside it and the package peft. '
                    "Or load it yourself and pass it to certify_closure, or save it merged."
                )
            if not weight_files(self.folder):
                raise FileNotFoundError("the folder has no model.safetensors")
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        self.dtype = address.dtype
        self.revision = self._address.revision

    @cached_property
    def digests(self) -> dict[str, str]:
        return content_digests(self.folder)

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
            # Multimodal models keep their template for the processor, where the tokenizer does not look.
            if not tokenizer.chat_template and (template := self.folder / "chat_template.json").is_file():
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        return tokenizer

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules, with no weights."""
        with _loading(self._address.name), torch.device("meta"):
            return _loader(self.config).from_config(self.config, trust_remote_code=False)

    @property
    def parameters(self) -> int:
        return self.skeleton.num_parameters()

    def load(self, device: torch.device) -> Any:
        with _loading(self._address.name):
            model, report = _loader(self.config).from_pretrained(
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
