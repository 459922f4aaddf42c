import sys

import numpy as np
import pytest

import latentcert
from latentcert.papers.haptic import synthetic
from tests.papers.haptic.recordings import TINY, first_of, plan_of

pytestmark = pytest.mark.usefixtures("no_report")
SMALL = {f"source.{key}": value for key, value in (TINY | {"surfaces": 40, "speeds": [30, 40, 60]}).items()}


def shuffle_among_surfaces(folder):
    surfaces = sorted(path.name for path in folder.iterdir())
    contents = {file.name: file.read_bytes() for file in folder.rglob("*.*")}
    for surface, other in zip(surfaces, np.random.default_rng(0).permutation(surfaces), strict=True):
        for file in (folder / surface).iterdir():
            file.write_bytes(contents[other + file.name.removeprefix(surface)])


@pytest.mark.slow
def test_it_is_supported_its_export_agrees_and_shuffled_audio_is_not(cli, tmp_path):
    direct = latentcert.run("haptic-synthetic", tmp_path / "direct", set=SMALL, progress=False)
    assert direct.claims["substitution"].verdict == "SUPPORTED"

    assert cli("export", "haptic-synthetic", tmp_path / "files", *(f"--set={k}={v}" for k, v in SMALL.items()))[0] == 0
    study = tmp_path / "files/study.toml"
    assert latentcert.run(study, tmp_path / "exported", progress=False).metrics == direct.metrics

    shuffle_among_surfaces(tmp_path / "files/synthetic-recordings/sensor_data/audio")
    shuffled = latentcert.run(study, tmp_path / "shuffled", set={"unseal": "always"}, progress=False)
    assert shuffled.claims["substitution"].verdict != "SUPPORTED"
    assert shuffled.metrics["nmmse.test.audio.0"] > 0.9 > 0.7 > direct.metrics["nmmse.test.audio.0"]
    assert shuffled.metrics["explained.accel"] == direct.metrics["explained.accel"]


def test_no_file_of_a_test_surface_is_written_while_it_is_sealed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)  # The preset needs no extra.
    files, write = [], synthetic.write_file
    monkeypatch.setattr(synthetic, "write_file", lambda path, content: files.append(path) or write(path, content))
    cell = plan_of({"kind": "haptic-synthetic", **TINY, "shares": [5, 1, 4]}).cells[0]  # As the preset splits.
    assert not files
    assert "synthetic" in cell.inventory.notes[0]
    changes = {f"source.{key}": value for key, value in TINY.items()} | {"unseal": "never"}
    latentcert.run("haptic-synthetic", tmp_path, set=changes, progress=False)
    written = {file.parent.name for file in files}
    assert not any(file.exists() for file in files)
    assert first_of(cell, "dev") in written
    assert not written & set(cell.source.entities.filter(split="test")["entity"])


def test_the_preset_has_enough_test_surfaces_and_its_seed_makes_them_new():
    source = {"kind": "haptic-synthetic"}
    cell = plan_of(source).cells[0]
    assert cell.inventory.counts["test_evidence"]["groups"] >= cell.cell.gates.min_units
    other = type(cell.source)(cell.source.settings, cell.cell.protocol, 1, {}).inventory(None)
    assert not set(cell.inventory.fingerprints) & set(other.fingerprints)
