"""A Hugging Face model as closure loads, identifies, reads and patches it."""

import json
import pickle
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from latentcert.errors import InputError
from latentcert.lm import jobs as trie
from latentcert.lm.model_files import Checkpoint
from latentcert.lm.prompts import ModelSettings
from latentcert.lm.runner import Runner
from latentcert.trajectories.closure.language_model import LiveLanguageModel, PromptModel
from latentcert.workers.scheduler import Scheduler
from tests.lm.conftest import device as device
from tests.lm.reference import ANSWERS, TEXTS, assert_close, assert_reads_as_reference, model_of
from tests.tiny_models import WIDTH, save_tiny, tiny_model, tiny_multimodal, tiny_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(trie, "_SHARD_TOKENS", (10, 20))


def model_at(folder, **settings):
    return PromptModel(ModelSettings(model=str(folder), **settings), ANSWERS)


def test_a_saved_model_reads_as_it_did_and_its_subject_stays_small(folder, device):
    live_model = model_at(folder)
    assert isinstance(live_model, LiveLanguageModel)
    assert_reads_as_reference(live_model.answer(TEXTS, Scheduler(device=device)), tiny_model("llama").to(device), TEXTS)
    assert len(pickle.dumps(live_model)) < 2000
    assert pickle.loads(pickle.dumps(live_model)).identity() == live_model.identity()


def test_a_saved_multimodal_model_loads(tmp_path):
    model = tiny_multimodal()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_reads_as_reference(model_at(tmp_path).answer(TEXTS, Scheduler()), model, TEXTS)


def test_workers_give_what_one_process_does(folder, small_shards):
    assert_reads_as_reference(model_at(folder).answer(TEXTS, Scheduler(workers=2)), tiny_model("llama"), TEXTS)


def test_default_sites_span_the_model_and_named_ones_are_ordered(tmp_path):
    save_tiny("gpt2", tmp_path, n_layer=30)
    assert model_at(tmp_path).sites == ["h3", "h13", "h23", "h30"]
    assert model_at(tmp_path, sites=["h10", "h2", "h0", "h2"]).sites == ["h0", "h2", "h10"]
    with pytest.raises(InputError, match=r'no site "h31".*"h30"'):
        model_at(tmp_path, sites=["h31"]).validate(TEXTS, range(len(TEXTS)))


def test_identity_follows_content_and_not_place_or_batch_size(folder, tmp_path):
    identity = model_at(folder).identity()
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert json.loads(json.dumps(model_at(copy, batch_size=3).identity())) == identity
    for change in ({"dtype": "bfloat16"}, {"prefix": "a"}, {"position": -2}, {"answer_prefix": ""}):
        assert model_at(folder, **change).identity() != identity
    tiny_tokenizer(chat_template="{{ messages }}").save_pretrained(copy)
    assert model_at(copy).identity()["tokenizer"] != identity["tokenizer"]


def test_new_weights_at_the_same_path_miss_the_cache(tmp_path):
    digests = set()
    for seed in (0, 1):
        live_model = model_at(save_tiny("llama", tmp_path, seed))
        assert_reads_as_reference(live_model.answer(TEXTS, Scheduler()), tiny_model("llama", seed), TEXTS)
        digests.add(live_model.weights_digest)
    assert len(digests) == 2


def test_a_loaded_model_that_is_trained_further_misses_the_cache():
    model = tiny_model("llama")
    live_model = model_of(model)
    live_model.answer(TEXTS, Scheduler())
    assert live_model.identity() == model_of(tiny_model("llama")).identity()
    model.load_state_dict(tiny_model("llama", seed=1).state_dict())
    assert_reads_as_reference(live_model.answer(TEXTS, Scheduler()), model, TEXTS)


def test_a_resume_at_another_batch_size_computes_only_the_rest(folder, small_shards, monkeypatch):
    run, done = Runner.run, []

    def interrupted_once(self, job, batch_size):
        if done and batch_size == 1:
            raise KeyboardInterrupt
        done.append(len(job))
        return run(self, job, batch_size)

    monkeypatch.setattr(Runner, "run", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        model_at(folder, batch_size=1).answer(TEXTS, Scheduler())
    reading = model_at(folder, batch_size=64).answer(TEXTS, Scheduler())
    assert sum(done) == len(TEXTS)
    assert reading.precision == np.finfo(np.float32).eps
    assert_reads_as_reference(reading, tiny_model("llama"), TEXTS)


def test_checking_and_costing_load_no_weights(folder, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    live_model, texts = model_at(folder), ["the jar is", "the jar is red and"]
    live_model.validate(texts, ["a", "b"])
    parameters = tiny_model("llama").num_parameters()
    assert live_model.cost(texts) == {"tokens": 8, "trie_tokens": 5, "parameters": parameters, "bytes": 4 * parameters}
    assert live_model.provenance()["torch"] == torch.__version__


def test_embed_is_the_mean_of_the_last_input_embeddings(folder, device):
    table, texts = tiny_model("llama").model.embed_tokens.weight.detach().numpy(), [TEXTS[2], "the jar"]
    want = np.stack([table[tiny_tokenizer().encode(text)[-3:]].mean(0) for text in texts])
    assert_close(model_at(folder).embed(texts, 3, Scheduler(device=device)), want)


def test_no_prompts_give_empty_arrays(folder):
    live_model = model_at(folder)
    assert live_model.answer([], Scheduler()).logits.shape == (0, 3)
    assert live_model.patch([], "h1", np.empty((0, WIDTH)), Scheduler()).shape == (0, 3)
    assert live_model.embed([], 2, Scheduler()).shape == (0, WIDTH)


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_a_bad_device_is_an_input_error(folder, name):
    with pytest.raises(InputError, match=f'"{name}" is not available here. Use cpu'):
        model_at(folder).answer(TEXTS, Scheduler(device=name))


def test_a_patch_of_the_wrong_width_is_refused(folder):
    with pytest.raises(InputError, match=r"shape \(1, 5\)"):
        model_at(folder).patch(TEXTS[:1], "h1", np.zeros((1, 5)), Scheduler())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "SafetensorError"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit_config(folder, num_hidden_layers=5), "lack the weights"),
        (lambda folder: edit_config(folder, model_type="own", auto_map={"AutoConfig": "a.B"}), "custom code"),
    ],
)
def test_a_model_that_does_not_load_is_an_input_error(folder, tmp_path, damage, reason):
    copy = shutil.copytree(folder, tmp_path / "copy")
    damage(copy)
    with pytest.raises(InputError, match=f"does not load .*{reason}.*save_pretrained"):
        model_at(copy).answer(TEXTS, Scheduler())


def test_a_template_that_only_the_processor_has_is_used(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }} now:"}))
    reading = model_at(copy, chat_template=True).answer(["the jar"], Scheduler())
    assert_reads_as_reference(reading, tiny_model("llama"), ["the jar now:"], gap="")


def adapted():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))


def test_an_adapter_beside_the_weights_makes_another_model(folder, tmp_path, monkeypatch):
    copy, model = shutil.copytree(folder, tmp_path / "copy"), adapted()
    model_at(copy).answer(TEXTS, Scheduler())
    model.save_pretrained(copy)
    assert model_at(copy).weights_digest != model_at(folder).weights_digest
    assert_reads_as_reference(model_at(copy).answer(TEXTS, Scheduler()), model.merge_and_unload(), TEXTS)
    monkeypatch.setattr("transformers.utils.is_peft_available", lambda: False)
    with pytest.raises(InputError, match=r"has an adapter.*peft"):
        model_at(copy).answer(TEXTS, Scheduler())


def test_a_loaded_peft_model_keeps_the_fast_path():
    model = adapted()
    reading = model_of(model).answer(TEXTS, Scheduler())
    assert reading.notes == []
    assert_reads_as_reference(reading, model.merge_and_unload(), TEXTS)


def test_weights_that_are_offloaded_to_disk_are_refused_in_words(tmp_path):
    model = pytest.importorskip("accelerate").disk_offload(tiny_model("llama"), tmp_path, torch.device("cpu"))
    with pytest.raises(InputError, match=r"offloaded.*Load it whole"):
        model_of(model).answer(TEXTS, Scheduler())


def test_a_model_too_large_to_load_says_so(tmp_path, monkeypatch):
    live_model = model_at(save_tiny("llama", tmp_path, seed=7))
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="does not fit in memory"):
        live_model.answer(TEXTS, Scheduler())


def test_pytorch_weights_load_only_if_they_hold_nothing_but_tensors(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    model = tiny_model("llama")
    torch.save(model.state_dict(), copy / "pytorch_model.bin")
    assert_reads_as_reference(model_at(copy).answer(TEXTS, Scheduler()), model, TEXTS)
    torch.save({**model.state_dict(), "extra": tmp_path}, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="UnpicklingError"):
        model_at(copy).answer(TEXTS, Scheduler())


@pytest.mark.parametrize("bad", [{"sites": []}, {"sites": ["layer4"]}, {"batch_size": 0}, {"thinking": True}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        ModelSettings(model="tiny", **bad)


def test_without_torch_the_subject_imports_and_names_the_extra():
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from latentcert.lm.prompts import ModelSettings\n"
        "from latentcert.trajectories.closure.language_model import PromptModel\n"
        "PromptModel(ModelSettings(model='tiny'), []).sites"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert 'InputError: Running a language model needs the "lm" extra' in result.stderr
