"""Sealing, standing, sweeps and the run folder."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import latentcert
from latentcert.trajectories.closure.source import ClosureFiles


def ledger(run):
    return [json.loads(line) for line in (run / "ledger.jsonl").read_text().splitlines()]


def recorded(run, event, subject=""):
    return [e["data"]["digest"] for e in ledger(run) if (e["event"], e["subject"]) == (event, subject)]


def test_a_run_folder_is_closed_by_a_manifest_that_sha256sum_accepts(study, tmp_path):
    certificate = latentcert.run(study, tmp_path / "run")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert latentcert.load(tmp_path / "moved").model_dump() == certificate.model_dump()
    listed = {line[66:] for line in (tmp_path / "moved/manifest-sha256.txt").read_text().splitlines()}
    present = {
        path.relative_to(tmp_path / "moved").as_posix() for path in (tmp_path / "moved").rglob("*") if path.is_file()
    }
    assert present - listed == {"SUCCESS", "manifest-sha256.txt", ".gitattributes"}
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--quiet", "-c", "manifest-sha256.txt"], cwd=tmp_path / "moved", check=True)


def test_changing_sealed_rows_changes_nothing_fitted_or_selected(data, study, tmp_path):
    other = np.where(data.is_test[:, None], np.random.default_rng(1).standard_normal(data.latents.shape), data.latents)
    first = latentcert.run(study, tmp_path / "first")
    second = latentcert.run(data.with_latents(other).write(tmp_path / "other"), tmp_path / "second")
    assert (first.verdict, second.verdict) == ("SUPPORTED", "NOT_SUPPORTED")
    assert recorded(first.path, "fitted") == recorded(second.path, "fitted")
    assert recorded(first.path, "scored", "development") == recorded(second.path, "scored", "development")


def test_a_failed_development_claim_leaves_the_holdout_sealed(data, tmp_path, no_report):
    study = data.with_latents(np.zeros_like(data.latents)).write(tmp_path / "zeros")
    sealed = latentcert.run(study, tmp_path / "sealed")
    assert (sealed.unsealed, sealed.verdict, list(sealed.path.glob("data/test*"))) == (False, "NOT_TESTED", [])
    forced = latentcert.run(study, tmp_path / "forced", set={"unseal": "always"})
    assert (forced.unsealed, forced.verdict, forced.standing) == (True, "NOT_TESTED", "first_look")
    assert forced.claims["state_available"].checks


def test_standing_follows_the_record_of_looks(data, study, tmp_path):
    def standing(name, study=study, **options):
        return latentcert.run(study, tmp_path / name, **options).standing

    assert standing("explored", set={"unseal": "never", "gates.probe": 0.5}) == "first_look"
    assert standing("unrecorded", set={"gates.probe": 0.6}, record=False) == "unrecorded"
    assert standing("first") == "first_look"
    assert standing("retitled", set={"title": "Another title"}) == "first_look"
    assert standing("follows", follows=tmp_path / "first") == "outcome_aware"
    resaved = data.with_latents(data.latents.astype(np.float32)).write(tmp_path / "resaved")
    assert standing("other", resaved) == "outcome_aware"
    assert [list(e["data"]) for e in ledger(tmp_path / "other") if e["event"] == "earlier_look"] == [["digest"]]


def test_paths_and_workers_are_no_part_of_the_digest_and_gates_are(study, tmp_path):
    first = latentcert.run(study, tmp_path / "a")
    shutil.copytree(study.parent, tmp_path / "elsewhere")
    assert latentcert.run(tmp_path / "elsewhere/study.toml", tmp_path / "a", workers=2).digest == first.digest
    assert latentcert.run(first.path / "study.toml", tmp_path / "a").digest == first.digest
    with pytest.raises(latentcert.IntegrityError, match=r"different study: gates\.probe differs"):
        latentcert.run(study, tmp_path / "a", set={"gates.probe": 0.7})
    changed = latentcert.run(study, tmp_path / "b", set={"gates.probe": 0.7}).gates_changed
    assert {name: (gate.default, gate.value) for name, gate in changed.items()} == {"probe": (0.8, 0.7)}


@pytest.mark.slow
def test_every_cell_is_fitted_before_any_is_unsealed_and_the_weakest_decides(study, tmp_path):
    study.write_text(
        study.read_text()
        + '[[sweep]]\nseed = [0, 1]\n"gates.one_step_error" = [0.5, 0.001]\n'
        + '[[sweep]]\nseed = [0]\n"gates.one_step_error" = [0.5]\n'
    )
    certificate = latentcert.run(study, tmp_path / "run")
    events = [entry["event"] for entry in ledger(certificate.path)]
    assert events[: events.index("unsealed")].count("fitted") == len(certificate.cells) == 4
    assert [cell.claims["closure"].verdict for cell in certificate.cells] == ["SUPPORTED", "NOT_SUPPORTED"] * 2
    assert certificate.verdict == "NOT_SUPPORTED"
    controls = [certificate.cells[i].metrics["one_step.control.random"] for i in (0, 2)]
    assert certificate.metrics["one_step.control.random"] == pytest.approx(np.mean(controls))
    exhibits = json.loads((certificate.path / "dossier.json").read_text())["exhibits"]
    (replicates,) = (exhibit for exhibit in exhibits if exhibit["name"] == "replicates")
    assert replicates["columns"][3:] == ["seed=0", "seed=1"]

    picked = latentcert.run(study, tmp_path / "picked", set={"primary": {"gates.one_step_error": 0.5}}, workers=2)
    assert picked.verdict == "SUPPORTED"
    for ours, theirs in zip(picked.cells, certificate.cells, strict=True):
        assert ours.metrics == pytest.approx(theirs.metrics)
    with pytest.raises(latentcert.InputError, match="every replicate counts"):
        latentcert.run(study, tmp_path / "cherry", set={"primary": {"seed": 1}})


def test_data_that_changes_after_the_freeze_is_refused(study, tmp_path, monkeypatch):
    original = ClosureFiles.load

    def altered(self, part, scheduler):
        bundle = original(self, part, scheduler)
        if (tmp_path / "run/frozen.json").exists():
            bundle.facts["precision"] = {"latent": 0.5}
        return bundle

    monkeypatch.setattr(ClosureFiles, "load", altered)
    with pytest.raises(latentcert.IntegrityError, match="changed after the freeze"):
        latentcert.run(study, tmp_path / "run")


def test_an_edited_certificate_does_not_load(study, tmp_path):
    path = latentcert.run(study, tmp_path / "run").path / "certificate.json"
    path.write_text(path.read_text().replace("first_look", "unrecorded"))
    with pytest.raises(latentcert.IntegrityError, match=r"certificate\.json"):
        latentcert.load(tmp_path / "run")
