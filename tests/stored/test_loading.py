"""Runs stored by earlier versions open whole. Never regenerate these folders; add new ones for a new format."""

import json

import pytest

import latentcert
from latentcert.audit.run import audit_run
from latentcert.run.studies import find_method, find_source, read_study
from latentcert.study import Study, validated
from tests.stored.cases import FIXTURES, folders

RUNS = [pytest.param(FIXTURES / name, id=name) for name in ("closure", "substitution", "execution")]
RUNS += folders("finished")


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_loads_and_passes_its_audit(run):
    certificate, audit = latentcert.load(run), audit_run(run)
    assert certificate.model_dump(mode="json", exclude_unset=True) == json.loads(
        (run / "certificate.json").read_bytes()
    )
    assert (certificate.method_version, certificate.caveats) == (1, {})
    assert audit.faults == []
    assert audit.recomputed == pytest.approx(certificate.metrics, rel=1e-6, abs=1e-7)
    fitted = list(certificate.maps().values()) if certificate.certificate == "closure" else [certificate.chart()]
    assert fitted and all(map(callable, fitted))


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_gives_its_figures_its_rows_and_its_details(run, cli):
    certificate = latentcert.load(run)
    assert set(certificate.figures) == {"gates", *(file.stem for file in run.glob("figures/*.svg"))}
    assert certificate.figure().axes
    if certificate.unsealed and certificate.certificate != "execution":
        assert certificate.predictions().height
    assert str(certificate.verdict) in cli("show", run)[1]


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_study_file_still_means_what_it_did(run):
    study = validated(Study, read_study(run, {}).document)
    method, (cell,) = (
        find_method(study.certificate, 1),
        json.loads((run / "frozen.json").read_bytes())["identity"]["cells"],
    )
    validated(find_source(study.certificate, study.source["kind"]).settings_type, study.source)
    assert validated(method.protocol_type, study.protocol).model_dump(mode="json").items() >= cell["protocol"].items()
    assert validated(method.gates_type, study.gates).model_dump().items() >= cell["gates"].items()
