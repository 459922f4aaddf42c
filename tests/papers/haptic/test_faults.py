import shutil
import sys
import zipfile

import numpy as np
import pytest

from latentcert.errors import InputError
from latentcert.papers.haptic.features import AccelCut
from latentcert.workers.scheduler import Scheduler
from tests.papers.haptic.recordings import SIGNAL, features, file_of, first_of, mirror_file, plan_of, planned, zipped


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


def first_half(content):
    return content[: len(content) // 2]


def keep_rows(choose):
    return lambda content: b"".join(choose(content.splitlines(keepends=True)))


def refusal(*arguments, **settings):
    with pytest.raises(InputError) as error:
        planned(*arguments, **settings)
    return str(error.value)


@pytest.fixture
def reduced(monkeypatch):
    """The names of the accelerometer files whose features are computed."""
    names, compute = [], AccelCut.features
    monkeypatch.setattr(AccelCut, "features", lambda cut: names.append(cut.log.name) or compute(cut))
    return names


def test_one_error_lists_every_offender_in_every_split(root):
    for sensor, surface, change in [
        ("accel", "1", keep_rows(lambda rows: rows[: len(rows) // 2])),
        ("accel", "2", lambda content: content[: content.rindex(b",")]),
        ("accel", "3", keep_rows(lambda rows: [*rows[:9], b"0.001,nan,0,0\n", *rows[9:]])),
        ("accel", "4", keep_rows(lambda rows: rows[:1200] + rows[1900:])),
        ("accel", "5", keep_rows(lambda rows: rows + rows[1:])),
        ("accel", "6", lambda content: b""),
        ("audio", "1", lambda content: content[:-100]),
        ("audio", "2", lambda content: b"<html>Not found</html>"),
        ("position", "7", keep_rows(lambda rows: rows[:4])),
        ("position", "8", keep_rows(lambda rows: rows[:10])),
    ]:
        rewrite(file_of(root, sensor, surface), change)
    file_of(root, "audio", "0").unlink()
    file_of(root, "position", "9").unlink()
    rewrite(mirror_file(file_of(root, "accel", "0")), first_half)
    rewrite(mirror_file(file_of(root, "audio", "3")), lambda content: content[:-100])
    file_of(root, "audio", "4").unlink()
    file_of(root, "audio", "4").symlink_to(root / "gone.wav")

    message = refusal(root)
    for fault in [
        "15 recordings cannot be used",
        "accel/0_0_40_500_0.parquet cannot be read as Parquet",
        "accel/1_0_40_500_0.csv is cut short",
        "accel/2_0_40_500_0.csv, row",
        'accel/3_0_40_500_0.csv, row 10: "nan"',
        "accel/4_0_40_500_0.csv has a gap of",
        "accel/5_0_40_500_0.csv: the clock goes back",
        "accel/6_0_40_500_0.csv is empty",
        "audio/0_0_40_500_0 is missing",
        "audio/1_0_40_500_0.wav is cut short",
        "audio/2_0_40_500_0.wav is cut short, or is no WAV",
        "audio/3_0_40_500_0.flac is cut short",
        "4_0_40_500_0.wav: there is no such file",
        "position/7_0_40_500_0.csv shows no stroke",
        "position/8_0_40_500_0.csv is cut short",
        "position/9_0_40_500_0 is missing",
    ]:
        assert fault in message


def test_features_survive_a_fault_and_mending_a_file_redoes_only_its_batch(root, reduced):
    cell = planned(root)
    before = features(cell)
    surface = first_of(cell, "train")
    file = file_of(root, "accel", surface)
    good = file.read_bytes()
    rewrite(file, first_half)
    assert "1 recording cannot be used" in refusal(root)

    reduced.clear()
    file.write_bytes(good + b"\n")
    after = features(planned(root))
    assert sorted(reduced) == [f"accel/{surface}_{scan}_500_0.csv" for scan in ("0_40", "0_60", "90_40")]
    assert all(np.array_equal(after[name], before[name]) for name in before)

    reduced.clear()
    assert features(planned(root, audio_bands=8))["dev/evidence/audio"].shape[-1] == 8
    assert not reduced
    planned(root, spatial_bins=8).source.load("dev", Scheduler())
    assert reduced


def test_a_sealed_scan_is_reduced_only_when_its_part_is_loaded(original, reduced):
    cell = planned(original)
    assert not reduced
    test = set(cell.source.entities.filter(split="test")["entity"])

    def sealed_repeats():
        return {name[-5] for name in reduced if name.removeprefix("accel/").split("_")[0] in test}

    for part, repeats in [("train", ""), ("dev", ""), ("test_evidence", "0"), ("test_responses", "01")]:
        cell.source.load(part, Scheduler())
        assert sealed_repeats() == set(repeats)
    assert len(set(cell.inventory.fingerprints)) == len(test) * (3 * 2 + 2)


def test_a_file_that_changes_after_the_freeze_is_refused(root):
    cell = planned(root)
    shutil.copy(file_of(root, "accel", first_of(cell, "dev")), file_of(root, "accel", first_of(cell, "test")))
    with pytest.raises(InputError, match="changed during the run"):
        cell.source.load("test_evidence", Scheduler())
    assert len(set(cell.inventory.fingerprints) - set(planned(root).inventory.fingerprints)) == 1


def test_a_scan_that_only_the_noise_ceiling_uses_may_be_absent(root):
    file_of(root, "accel", first_of(planned(root), "dev"), "90_60_500_0").unlink()
    repeated = planned(root).source.load("dev", Scheduler()).arrays["repeated"]
    assert np.isnan(repeated).all(axis=(1, 2)).tolist() == [True, False]


def test_damaged_and_overblown_members_of_a_zip_are_named(root, tmp_path):
    file_of(root, "accel", "1").unlink()
    path = zipped(root, tmp_path / "all.zip", compression=zipfile.ZIP_STORED)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("any name/sensor_data/accel/1/1_0_40_500_0.csv", bytes(2**25))
    rows = file_of(root, "accel", "2").read_bytes()
    rewrite(path, lambda content: content.replace(rows, rows.replace(b"1", b"2")))
    message = refusal(path)
    assert "accel/1_0_40_500_0.csv unpacks to 32.0 MiB" in message
    assert "accel/2_0_40_500_0.csv does not match its checksum" in message
    rewrite(path, first_half)
    assert "all.zip is no folder and no whole zip" in refusal(path)


def test_only_compressed_audio_needs_the_extra_and_its_lack_drops_no_surface(root, monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "soundfile", None)
        surfaces = planned(root).source.entities.height
    mirror_file(file_of(root, "audio", "3"))
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "soundfile", None)
        assert 'audio/3_0_40_500_0.flac is no uncompressed WAV, and reading it needs the "audio" extra' in refusal(
            root, missing="drop"
        )
    assert planned(root, missing="drop").source.entities.height == surfaces


def test_a_wrong_place_is_explained(root, tmp_path):
    assert "but nothing is there" in refusal(tmp_path / "absent")
    assert 'no recordings under "raw_audio"' in refusal(root, audio_folder="raw_audio")
    shutil.copytree(root / "sensor_data/accel/0", root / "backup/accel")
    assert "holds some recordings twice" in refusal(root)


def test_the_papers_preset_says_how_to_get_the_data(cli):
    status, _, message = cli("check", "cluster-haptic")
    assert status == 2
    assert "figshare" in message and "source.path" in message


def test_wrong_settings_are_explained(original):
    assert "source.reference is [0, 45, 500], but no scan" in refusal(original, reference=[0, 45, 500])
    assert "Give the lower end first" in refusal(original, audio_hz=[900, 100])
    assert "holds no whole cycle" in refusal(original, window_mm=0.5)
    source = {"kind": "haptic", "path": str(original), **SIGNAL}
    with pytest.raises(InputError, match="Keep the panels disjoint"):
        plan_of(source, panels=[["d000_v040_f0500"], ["d000_v040_f0500"]])
    with pytest.raises(InputError, match="the bridge is empty"):
        plan_of({"kind": "haptic-synthetic", "directions": [0], "forces": [500]})


def test_missing_drop_leaves_out_the_surfaces_with_a_lost_or_broken_recording(root, original):
    whole = planned(original).source.entities
    lost, broken = whole.filter(split="train")["entity"][:2]
    file_of(root, "audio", lost).unlink()
    rewrite(file_of(root, "accel", broken), first_half)
    cell = planned(root, missing="drop")
    assert set(whole["entity"]) - set(cell.source.entities["entity"]) == {lost, broken}
    assert any("2 entities lack a measurement and are dropped" in note for note in cell.inventory.notes)
    assert all(np.isfinite(array).all() for array in features(cell).values())
    file_of(root, "audio", first_of(cell, "test")).unlink()
    assert 'after missing = "drop" left out 3' in refusal(root, missing="drop")
