"""`calibrate`, `compare` and `schema`."""

import json
import shutil
import tomllib

import jsonschema
import numpy as np
import pytest

import latentcert
from latentcert.audit import audit_run
from latentcert.runs.studies import presets
from tests import sensors, worlds

pytestmark = pytest.mark.usefixtures("no_report")


def closure_run(folder, noise=0.05, trees=100, **options):
    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=trees, width=12, noise=noise)
    return latentcert.certify_closure(data.table, data.latents, out=folder, protocol={"diagnostics": []}, **options)


def substitution_run(folder):
    return latentcert.run(
        sensors.write(folder.with_name("files"), sensors.shared_latent(np.random.default_rng(0))), folder
    )


@pytest.mark.parametrize("make", [closure_run, substitution_run])
def test_calibration_fails_broken_links_and_passes_planted_ones_without_the_test_rows(cli, tmp_path, make):
    run = make(tmp_path / "run").path
    shutil.copytree(run, tmp_path / "copy")
    for sealed in (tmp_path / "copy").glob("data/test*"):
        shutil.rmtree(sealed)
    status, printed, _ = cli("calibrate", tmp_path / "copy", "--json", "--trials", 10, "--power-trials", 2)
    found = json.loads(printed)
    assert (status, found["null"]["trials"], found["null"]["passes"], found["null"]["untestable"]) == (0, 10, 0, 0)
    assert (found["power"][0]["passes"], found["power"][-1]["passes"]) == (2, 0)
    assert cli("calibrate", run, "--trials", 1, "--power-trials", 0)[0] == 0
    assert (tmp_path / "run.calibration/report.html").is_file()
    assert audit_run(run).passed


def test_calibration_exposes_gates_that_pass_anything(cli, tmp_path):
    run = closure_run(
        tmp_path / "run", gates={"one_step_error": 9.0, "shared_ratio": 9.0, "alpha": 1.0, "probe": -1.0}
    ).path
    assert json.loads(cli("calibrate", run, "--json", "--trials", 4, "--power-trials", 0)[1])["null"]["passes"] == 4


def test_compare_pairs_shared_items_and_warns_of_what_differs(cli, tmp_path):
    clean, noisy = closure_run(tmp_path / "clean"), closure_run(tmp_path / "noisy", 0.3, gates={"probe": 0.7})
    status, printed, errors = cli("compare", clean.path, noisy.path, "--json", "--out", tmp_path / "page.html")
    found = json.loads(printed)
    (name, items, units, difference, low, high, p) = found["paired"]["rows"][0]
    assert (status, name, items, units, p) == (0, "noisy", 180, 20, 2 / 2**20)
    assert low < difference < high
    assert difference == pytest.approx(
        noisy.metrics["one_step.relative"] - clean.metrics["one_step.relative"], rel=0.05
    )
    assert ['their gates: "probe"' in errors, "their data" in errors] == [True, True]
    assert "one_step.relative" in (tmp_path / "page.html").read_text()
    assert cli("compare", clean.path, "--out", clean.path / "page.html")[0] == 2
    assert cli("compare", clean.path, substitution_run(tmp_path / "other").path)[0] == 2


def test_the_schemas_accept_what_we_write_and_refuse_a_misspelt_key(cli, tmp_path):
    study, certificate = (json.loads(cli("schema", name)[1]) for name in ("study", "certificate"))
    run = closure_run(tmp_path / "run").path
    jsonschema.validate(json.loads((run / "certificate.json").read_text()), certificate)
    validator = jsonschema.Draft202012Validator(study)
    for text in (*presets().values(), (run / "study.toml").read_text()):
        validator.validate(tomllib.loads(text))
    assert not validator.is_valid(tomllib.loads(presets()["carrier"]) | {"gates": {"one_step_eror": 0.4}})
    statement = json.loads((run / "statement.intoto.json").read_text())
    assert statement["subject"][0]["digest"]["sha256"] == statement["predicate"]["digest"]
