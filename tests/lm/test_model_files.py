import shutil

import pytest

from latentcert.lm.model_files import hub_folder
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
