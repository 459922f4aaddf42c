import polars as pl
import pytest

from latentcert.audit.run import audit_run
from latentcert.errors import InputError
from tests.audit.forging import bundle, caught, edit_array, edit_table, rewrite_all
from tests.tiny_models import save_tiny

pytestmark = [pytest.mark.usefixtures("beside_the_model"), pytest.mark.slow]


def test_an_honest_run_is_recaptured(built):
    audit = audit_run(built("prompts"), recapture=12)
    assert audit.faults == []
    assert [sentence for sentence in audit.verified if "again" in sentence and sentence.endswith(": 12.")] == [
        "Prompts run again through a plain forward pass: 12.",
        "Patches run again, with each donor: 12.",
    ]


def test_altered_activations(copy):
    run = copy("prompts")
    for part in ("train", "dev", "test"):
        edit_array(bundle(run, "loaded", part), "site/h2", lambda site: site * site.dtype.type(1.01))
    rewrite_all(run)
    assert caught(run, "data/", "site h2 differs from the model's", recapture=1)


def test_altered_margins(copy):
    run = copy("prompts")
    edit_table(bundle(run, "scored", "test"), "patches/h2", lambda table: table.with_columns(pl.col("wrong") - 0.1))
    rewrite_all(run)
    assert caught(run, "evidence/", "the donor wrong", recapture=40)


def test_another_model(built, tmp_path):
    assert caught(built("prompts"), "differs from the model's", recapture=1, model=str(save_tiny("llama", tmp_path, 1)))


def test_a_tilde_in_the_models_folder_is_the_home_folder(built, tmp_path, monkeypatch):
    run, folder = built("prompts"), save_tiny("llama", tmp_path, 1)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder.parent))
    assert caught(run, "differs from the model's", recapture=1, model=f"~/{folder.name}")


def test_a_model_that_cannot_be_loaded_is_no_fault_of_the_run(built, tmp_path):
    with pytest.raises(InputError, match="could not load"):
        audit_run(built("prompts"), recapture=1, model=str(tmp_path))


def test_a_local_model_that_is_no_folder_here_must_be_given(built, tmp_path, monkeypatch):
    run = built("prompts")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r'local model.*"model".*--model'):
        audit_run(run, recapture=1)
    assert audit_run(run, recapture=1, model=str(run.with_name("model"))).passed


def test_a_study_without_a_model_has_nothing_to_recapture(built):
    audit = audit_run(built("sealed"), recapture=3)
    assert audit.passed
    assert any("nothing to run again" in sentence for sentence in audit.not_verified)
