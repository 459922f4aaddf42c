"""A run folder can be published: it tells nothing of the author's machine or other studies, and its text is inert."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import latentcert
from latentcert.audit.run import audit_run
from latentcert.runs.paths import _short_name
from latentcert.runs.studies import find_method
from tests import sensors
from tests.families import joints
from tests.stored.cases import FIXTURES

ESCAPE = "\x1b]0;owned\x07\x1b[2J"


def files_with(run, text):
    return [file.name for file in run.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.slow
def test_a_folder_holds_no_path_and_nothing_of_another_study_but_its_digest(data, tmp_path, home):
    study = data.write(tmp_path / "private", "[protocol]\ndiagnostics = []\n")
    first = latentcert.run(study, tmp_path / "first", set={"title": "A secret idea", "gates.probe": 0.7})
    second = latentcert.run(study, tmp_path / "second", follows=first.path)
    for private in (tmp_path.name, "private", home.name, "A secret idea"):
        assert files_with(second.path, private) == []
    assert json.loads((second.path / "frozen.json").read_text())["earlier_looks"] == [{"digest": first.digest}]
    assert (second.standing, audit_run(second.path).faults) == ("outcome_aware", [])


@pytest.mark.usefixtures("no_report")
def test_whole_paths_in_a_sweep_or_a_protocol_are_shortened_and_still_found(data, tmp_path):
    study = data.write(tmp_path / "private")
    paths = [str(tmp_path / "private" / name / "latents.npy") for name in ("early", "late")]
    for scale, path in enumerate(paths, start=1):
        (tmp_path / path).parent.mkdir()
        np.save(path, scale * data.latents)
    np.save(directions := tmp_path / "private" / "directions.npy", np.eye(12)[:, :6])
    changes = {
        "source.observations": tmp_path / "private" / "observations.csv",
        "protocol": {"subspace": str(directions), "diagnostics": []},
        "sweep": [{"source.representations": paths}],
        "primary": {"source.representations": paths[1]},
    }
    made = latentcert.run(study, tmp_path / "run", set=changes)
    assert files_with(made.path, "private") == []
    assert [(cell.settings["source.representations"], cell.primary) for cell in made.cells] == [
        ("early/latents.npy", False),
        ("late/latents.npy", True),
    ]
    assert latentcert.run(made.path, tmp_path / "again").digest == made.digest


def test_a_folder_that_holds_all_the_inputs_of_one_name_is_not_named():
    paths = ["/home/private/d.npz", "/home/private/late/d.npz", "/data/other.npz"]
    assert [_short_name(path, paths) for path in paths] == ["d.npz", "late/d.npz", "other.npz"]


@pytest.mark.usefixtures("no_report")
def test_a_reader_runs_a_published_study_with_its_inputs_beside_it(study, tmp_path, monkeypatch):
    made = latentcert.run(study, tmp_path / "run")
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "another user"))
    with pytest.raises(latentcert.InputError, match=r"observations\.csv"):
        latentcert.run(made.path, tmp_path / "again")
    for name in ("observations.csv", "latents.npy"):
        shutil.copy(study.parent / name, made.path)
    assert latentcert.run(made.path, tmp_path / "again").digest == made.digest


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_local_model_is_named_by_its_folder_alone_and_is_still_recaptured(cli, tmp_path):
    pytest.importorskip("transformers")
    inputs = shutil.copytree(FIXTURES / "closure-prompts" / "inputs", tmp_path / "private")
    made = latentcert.run(inputs, tmp_path / "run")
    assert files_with(made.path, "private") == []
    assert cli("audit", made.path, "--recapture", 2)[0] == 0


@pytest.mark.usefixtures("no_report")
def test_a_failed_diagnostic_names_no_folder(study, tmp_path, monkeypatch):
    def failing(opened):
        raise ValueError(f"cannot read '{tmp_path / 'private' / 'x.npy'}' at 1/2")

    method = replace(find_method("closure"), diagnostics={"failing": failing})
    monkeypatch.setattr("latentcert.trajectories.closure.method.METHOD", method)
    made = latentcert.run(study, tmp_path / "run", set={"protocol.diagnostics": ["failing"]})
    assert made.diagnostics["failing"].summary == "ValueError: cannot read 'x.npy' at 1/2"


def test_terminal_escapes_in_a_title_or_a_name_reach_no_text_file_terminal_or_error(data, cli, tmp_path):
    table = data.table.rename({"state": f"state_{ESCAPE}"})
    made = latentcert.certify_closure(table, data.latents, title=f"A{ESCAPE}\nDigest: 0", out=tmp_path / "run")
    texts = [file for file in made.path.rglob("*.*") if file.suffix not in (".parquet", ".safetensors", ".npy")]
    assert [file.name for file in texts if b"\x1b" in file.read_bytes()] == []
    assert (made.path / "preregistration.txt").read_text().count("\nDigest: ") == 1
    with pytest.raises(latentcert.InputError) as error:
        latentcert.certify_closure(table, data.latents, protocol={"strata": [ESCAPE]})
    for shown in (str(made), repr(made), str(error.value), cli("show", made.path)[1]):
        assert "\x1b" not in shown


def closure_of_arrays(out):
    data = joints(np.random.default_rng(0), felt=1) | {"predictor": None}
    return latentcert.certify_closure(**data, protocol={"subspace": np.eye(data["states"].shape[-1])}, out=out)


def rollout_of_arrays(out):
    return latentcert.certify_rollout(
        **joints(np.random.default_rng(0), felt=1) | {"predictor": None}, horizon=3, out=out
    )


def substitution_of_arrays(out, **protocol):
    return latentcert.certify_substitution(sensors.shared_latent(np.random.default_rng(0)), protocol=protocol, out=out)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    "certify",
    [closure_of_arrays, rollout_of_arrays, substitution_of_arrays, lambda out: substitution_of_arrays(out, folds=3)],
    ids=["closure", "rollout", "substitution", "folds"],
)
def test_a_run_that_was_given_arrays_is_exported_as_files_with_the_same_result(certify, cli, tmp_path, caplog):
    made = certify(tmp_path / "run")
    status, _, message = cli("export", made.path, tmp_path / "files")
    assert status == 0, message
    assert "code of your own" not in caplog.text
    again = latentcert.run(tmp_path / "files", tmp_path / "again")
    assert (again.verdict, again.metrics) == (made.verdict, pytest.approx(made.metrics, abs=1e-9))


@pytest.mark.usefixtures("no_report")
def test_a_run_of_arrays_that_stayed_sealed_says_why_it_cannot_be_exported_or_run_from_its_file(cli, tmp_path):
    made = latentcert.certify_closure(**joints(np.random.default_rng(0), felt=1), unseal="never", out=tmp_path / "run")
    status, _, message = cli("export", made.path, tmp_path / "files")
    assert (status, "stayed sealed" in message, (tmp_path / "files").exists()) == (2, True, False)
    assert "was given in Python, and is in no file" in cli("check", made.path)[2]
