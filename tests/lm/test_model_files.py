import json
import shutil

import pytest
import transformers

from latentcert import InputError
from latentcert.lm.model_files import Address, Checkpoint, hub_folder
from tests.tiny_models import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    tiny_model("llama").save_pretrained(folder, max_shard_size="100KB")
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lacking", [None, "tokenizer*", "config.json", "model-00002-*", "*.index.json"])
def test_the_hub_is_asked_only_if_the_cached_copy_lacks_a_file(whole, tmp_path, monkeypatch, lacking):
    cached = shutil.copytree(whole, tmp_path / "cached", ignore=lacking and shutil.ignore_patterns(lacking))
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, local_files_only, **_: cached if local_files_only else whole
    )
    assert hub_folder("owner/model", None) == (whole if lacking else cached)


def test_the_weights_that_the_config_names_are_those_that_are_hashed(whole, tmp_path):
    folder, digests = shutil.copytree(whole, tmp_path / "model"), set()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))
    for shard in sorted(folder.glob("model-*"))[:2]:
        shutil.copy(shard, folder / "tuned.safetensors")
        digests.add(Checkpoint(Address(str(folder), None, "float32")).digests["weights"])
    assert len(digests) == 2


def test_a_folder_with_an_encoder_and_a_decoder_is_refused(whole, tmp_path):
    transformers.BartConfig().save_pretrained(folder := shutil.copytree(whole, tmp_path / "model"))
    with pytest.raises(InputError, match="both an encoder and a decoder"):
        Checkpoint(Address(str(folder), None, "float32"))
