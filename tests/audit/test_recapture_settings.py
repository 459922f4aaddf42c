"""Recapture at every kind of site and position, and with every way of making tokens and loading weights."""

import json
import shutil

import polars as pl
import pytest

from latentcert.audit.run import audit_run
from latentcert.errors import InputError
from tests.audit.forging import bundle, caught, edit, edit_table, rewrite_all
from tests.audit.studies import ask, jars

tiny = pytest.importorskip("tests.tiny_models")
pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]

PARTS = ["h1.attn", "h2.attn.1", "h3.mlp"]
TEMPLATE = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}{% if add_generation_prompt %} so{% endif %}"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Runs a study beside its model, where the audit finds that by its folder's name."""
    monkeypatch.chdir(tmp_path)

    def run(model="llama", table=None, protocol=None, options=None, **source):
        if model in tiny.ARCHITECTURES:
            model = tiny.save_tiny(model, tmp_path / "model")
        table, protocol = jars(10) if table is None else table, {"patch_pairs": 3} | (protocol or {})
        ask(tmp_path / "run", table, model, {"sites": ["h2"]} | source, protocol, **options or {"unseal": "always"})
        return tmp_path / "run"

    return run


def saved(folder, **tokenizer):
    tiny.tiny_model("llama").save_pretrained(folder)
    tiny.tiny_tokenizer(**tokenizer).save_pretrained(folder)
    return folder


def recaptures(run, patches=True, **options):
    audit = audit_run(run, recapture=20, **options)
    assert audit.faults == []
    assert any(sentence.startswith("Prompts run again") for sentence in audit.verified)
    assert any(sentence.startswith("Patches run again") for sentence in audit.verified) == patches


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neo", "gemma2", "bloom"])
def test_the_parts_of_a_block(study, architecture):
    recaptures(study(architecture, sites=PARTS, position=-3))


def test_all_sites(study):
    run = study(sites=["h0", "all"])
    recaptures(run)
    for part in ("train", "dev", "test"):
        edit(bundle(run, "loaded", part) / "bundle.json", ["facts", "sites"], lambda sites: sites[:-1])
    rewrite_all(run)
    assert caught(run, "the set of sites", recapture=1)


def test_a_head_of_the_wrong_index(study, tmp_path):
    """Two heads that share their keys change places, which changes nothing else that the model computes."""
    model, order = tiny.tiny_model("llama"), [*range(8, 16), *range(8), *range(16, tiny.WIDTH)]
    attention = model.model.layers[1].self_attn
    attention.q_proj.weight.data = attention.q_proj.weight.data[order]
    attention.o_proj.weight.data = attention.o_proj.weight.data[:, order].contiguous()
    model.save_pretrained(saved(tmp_path / "swapped"))
    run = study(tmp_path / "swapped", sites=["h2.attn.1", "h2.attn.2", "h2.attn"])
    faults = audit_run(run, recapture=20, model=str(saved(tmp_path / "true"))).faults
    assert any("site h2.attn.1 differs from the model's" in fault for fault in faults)
    assert any("at h2.attn.1: the margin" in fault for fault in faults)
    assert all("h2.attn.1" in fault for fault in faults)


def test_a_site_that_the_given_model_lacks(study, tmp_path):
    with pytest.raises(InputError, match="cannot find the site"):
        audit_run(study(sites=PARTS), recapture=1, model=str(tiny.save_tiny("mamba", tmp_path / "other")))


def test_the_mean(study):
    recaptures(study(sites=["h0", "h2", *PARTS], position="mean", prefix="now "))


def test_a_position_for_each_row(study):
    run = study(table=jars(10).with_columns(position=pl.Series([-3, 2, -2, 4]).gather([n % 4 for n in range(100)])))
    recaptures(run)
    for part in ("train", "dev", "test"):
        edit_table(bundle(run, "loaded", part), "observations", lambda table: table.with_columns(position=0))
    rewrite_all(run)
    assert caught(run, "site h2 differs from the model's", recapture=1)


@pytest.mark.parametrize("position", [2, "mean"])
def test_an_encoder(study, tmp_path, position):
    tiny.tiny_model("bert").save_pretrained(tmp_path / "bert")
    tiny.tiny_tokenizer(f"{tiny.BEGIN} $A {tiny.END}").save_pretrained(tmp_path / "bert")
    recaptures(study(tmp_path / "bert", sites=["h0", "h4", *PARTS], position=position), patches=False)


def test_a_decoder_that_attends_both_ways(study, tmp_path):
    model = tiny.save_tiny("gemma3_text", tmp_path / "both", use_bidirectional_attention=True)
    recaptures(study(model, position=0), patches=False)


@pytest.mark.parametrize(
    ("subspace", "position"), [("closed", -3), ("closed", 0), ([[1.0, n] for n in range(32)], "mean")]
)
def test_patches_in_a_subspace(study, subspace, position):
    recaptures(study(protocol={"subspace": subspace}, position=position))


def test_patches_of_an_action_that_is_not_scored(study):
    first_step, still = pl.col("id").str.ends_with("/0"), pl.col("state") == pl.col("state").shift()
    idle = first_step & (pl.col("id").str.count_matches("/") == 1) & (still | (pl.col("split") == "test"))
    table = jars(10).with_columns(action=pl.when(idle).then(pl.lit("idle")).otherwise("action"))
    recaptures(study(table=table, protocol={"patch_pairs": 20}, position=-2))


def test_the_patches_of_a_rehearsal(study):
    run = study(options={"unseal": "never"})
    recaptures(run)
    evidence = bundle(run, "scored", "development")
    edit_table(evidence, "dev/patches/h2", lambda table: table.with_columns(pl.col("wrong") - 0.1))
    rewrite_all(run)
    assert caught(run, "evidence/", "the donor wrong", recapture=3)


def test_a_tokenizer_that_appends_an_end_token(study, tmp_path):
    recaptures(study(saved(tmp_path / "ends", wrap=f"{tiny.BEGIN} $A {tiny.END}")))


def test_a_prompt_that_has_its_beginning_token(study, tmp_path):
    recaptures(study(saved(tmp_path / "begins", wrap=f"{tiny.BEGIN} $A"), prefix=tiny.BEGIN))


@pytest.mark.parametrize("date", [{}, {"date": "2011-12-13"}])
def test_a_template_that_prints_the_date(study, tmp_path, date):
    model = saved(tmp_path / "dated", wrap=f"{tiny.BEGIN} $A", chat_template=TEMPLATE)
    recaptures(study(model, chat_template=True, **date))


def test_a_template_in_a_file_of_its_own(study, tmp_path):
    model = saved(tmp_path / "filed")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    recaptures(study(model, chat_template=True))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder in an offline cache of the hub, as the newest commit of a model."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(folder, commit):
        repository = tmp_path / "hub" / "models--org--tiny"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return "org/tiny"

    return put


def test_a_branch_that_has_moved(study, publish, tmp_path):
    run = study(publish(tiny.save_tiny("llama", tmp_path / "old"), "a" * 40))
    name = publish(tiny.save_tiny("llama", tmp_path / "new", seed=1), "b" * 40)
    recaptures(run)
    recaptures(run, model=name)
    edit(run / "provenance.json", ["revision"], "b" * 40)
    rewrite_all(run)
    assert caught(run, "differs from the model's", recapture=1)


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_an_adapter_beside_the_weights(study, publish, tmp_path, on_the_hub):
    peft = pytest.importorskip("peft")
    bare = tiny.save_tiny("llama", tmp_path / "bare")
    model = shutil.copytree(bare, tmp_path / "adapted")
    config = peft.LoraConfig(r=2, target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.tiny_model("llama"), config).save_pretrained(model)
    run = study(publish(model, "a" * 40) if on_the_hub else model, sites=PARTS)
    recaptures(run)
    assert caught(run, "differs from the model's", recapture=1, model=str(bare))
