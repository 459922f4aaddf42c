"""A run folder answers only for the predictor, compiler or executor that it judged."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import latentcert
from latentcert import IntegrityError
from tests import sensors
from tests.stored import cases, scripts

pytestmark = pytest.mark.usefixtures("no_report")
EDITED = "holds a different study: the {}"
CEILING = 9.0


def with_compiler(compiler, out, **options):
    return latentcert.certify_substitution(
        sensors.shared_latent(np.random.default_rng(0)), compiler=compiler, out=out, **options
    )


def clipping(floor, power=1):
    def features(x):
        return np.clip(x, floor, CEILING) ** power

    return make_pipeline(FunctionTransformer(features), Ridge())


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_closure_or_global_is_another_study(tmp_path, monkeypatch, version):
    first = with_compiler(clipping(-9), tmp_path, method_version=version)
    assert with_compiler(clipping(-9), tmp_path).model_dump() == first.model_dump()
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        with_compiler(clipping(-9, power=3), tmp_path)
    monkeypatch.setitem(globals(), "CEILING", 0.5)
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        with_compiler(clipping(-9), tmp_path)


def test_an_edited_compiler_in_a_new_folder_is_a_second_look(tmp_path):
    assert with_compiler(clipping(-9), tmp_path / "a").standing == "first_look"
    assert with_compiler(clipping(0), tmp_path / "b").standing == "outcome_aware"


@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_method_is_refused_by_a_folder_of_the_release(tmp_path, monkeypatch, finished):
    out = cases.copied(cases.FIXTURES / "substitution-compiler" / ("finished" if finished else "frozen"), tmp_path)
    if not finished:
        with monkeypatch.context() as patch:
            patch.setattr("latentcert.run.pipeline.record_look", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                cases.run("substitution-compiler", out)
    before = cases.contents(out)
    monkeypatch.setattr(scripts.Shrunk, "predict", lambda self, x: np.tanh(x) @ self.weights_)
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        cases.run("substitution-compiler", out)
    assert cases.contents(out) == before


SCRIPT = """
import sys
import latentcert.report.files
from tests.run.test_own_code import clipping, with_compiler
latentcert.report.files.report_files = lambda *_: {"report.html": ""}
print(with_compiler(clipping(-9), sys.argv[1]).model_dump_json())
"""


def test_an_unchanged_script_gives_its_stored_certificate_in_a_new_process(tmp_path):
    first, before = with_compiler(clipping(-9), tmp_path), cases.contents(tmp_path)
    root = Path(__file__).parents[2]
    again = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=root, capture_output=True, check=True)
    assert latentcert.Certificate.model_validate_json(again.stdout).model_dump() == first.model_dump()
    assert cases.contents(tmp_path) == before


def test_a_random_compiler_gets_its_stored_certificate_with_a_warning_under_version_1(tmp_path, caplog):
    rng = np.random.default_rng(0)
    noisy = make_pipeline(FunctionTransformer(lambda x: x + rng.normal(0, 0.1, x.shape)), Ridge())
    first = with_compiler(noisy, tmp_path / "old", method_version=1)
    assert with_compiler(noisy, tmp_path / "old").model_dump() == first.model_dump()
    assert "compiler answers differently each time" in caplog.text


@pytest.mark.parametrize("everywhere", [True, False], ids=["everywhere", "only off the training rows"])
def test_an_edited_predictor_is_another_study(tmp_path, everywhere):
    out = cases.copied(cases.FIXTURES / "closure-predictor" / "finished", tmp_path)
    trained = {row.tobytes() for row in np.asarray(latentcert.load(out).latents("train"), np.float64)}

    def predictor(h, action):
        edited = [everywhere or row.tobytes() not in trained for row in h.astype(np.float64)]
        return np.where(np.array(edited)[:, None], h, np.roll(h, action, axis=1))

    with np.load(cases.FIXTURES / "closure-predictor" / "inputs" / "episodes.npz") as episodes:
        given = {"actions": episodes["actions"], "states": episodes["states"], "predictor": predictor}
        with pytest.raises(IntegrityError, match=EDITED.format("predictor or" if everywhere else "predictor no")):
            latentcert.certify_closure(episodes["latents"], **given, out=out)


def test_an_edited_executor_is_another_study(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    out = cases.copied(cases.FIXTURES / "execution-executor" / "frozen", tmp_path)
    assert cases.run("execution-executor", out).model_dump() == cases.run("execution-executor", out).model_dump()
    call = scripts.Bilinear.__call__
    for everywhere, words in ((True, "executor or"), (False, "executor no")):

        def edited(self, observation, action, theta, everywhere=everywhere):
            # No training entity has θ = 0, so the digest misses an edit there.
            return call(self, observation, action, theta) + (everywhere | ~theta.any(axis=1))[:, None]

        monkeypatch.setattr(scripts.Bilinear, "__call__", edited)
        with pytest.raises(IntegrityError, match=EDITED.format(words)):
            cases.run("execution-executor", out)
