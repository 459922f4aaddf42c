import itertools
import pickle
import re
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from latentcert.errors import InputError
from latentcert.papers import CATALOGUE
from latentcert.papers.haptic.features import Batch, extract, hash_members
from latentcert.papers.haptic.files import Member
from latentcert.papers.haptic.signals import SignalSettings
from latentcert.papers.haptic.source import Haptic, HapticSettings
from latentcert.runs.studies import read_study
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler
from tests.papers.haptic.recordings import SIGNAL, digest_of, features, file_of, first_of, mirrored, planned, zipped


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-9, err_msg=name)


def names_only(path, surfaces, texture_list=None):
    """The paper's preset on a zip that has the full grid's names. No file in it has content."""
    grid = itertools.product(range(0, 360, 45), range(20, 70, 10), (500, 1000), (0, 1))
    with zipfile.ZipFile(path, "w") as archive:
        for scan in grid:
            archive.writestr(f"sensor_data/accel/0_{'_'.join(map(str, scan))}.csv", "")
        for surface in range(surfaces):
            archive.writestr(f"sensor_data/position/{surface}_0_40_500_0.csv", "")
            archive.writestr(f"sensor_data/audio/{surface}_0_40_500_0.wav", "")
        if texture_list:
            archive.write(texture_list, "texture_list.csv")
    study = read_study("cluster-haptic", {"source.path": str(path)}, CATALOGUE).document
    return Haptic(HapticSettings(**study["source"]), SubstitutionProtocol(**study["protocol"]), 0, {})


def test_the_papers_grid_has_13_axis_and_67_bridge_queries(tmp_path):
    source = names_only(tmp_path / "grid.zip", 1)
    first, second = source.settled().panels
    assert (len(first), len(second), len(source.layout.queries) - 13) == (7, 6, 67)
    assert first[:3] == ["d000_v020_f0500", "d000_v040_f0500", "d000_v050_f0500"]
    assert second[:3] == ["d000_v030_f0500", "d000_v040_f1000", "d000_v060_f0500"]


def test_the_papers_surfaces_split_80_19_19_by_category(tmp_path, shared_data):
    entities = names_only(tmp_path / "grid.zip", 118, shared_data / "cluster-haptic/texture_list.csv").entities
    assert [entities.filter(split=split).height for split in ("train", "dev", "test")] == [80, 19, 19]
    assert entities["category"].n_unique() == 9
    for _, rows in entities.group_by("category"):
        assert abs(rows.filter(split="test").height - rows.height * 19 / 118) < 1.5


def test_a_zip_with_no_surface_folders_is_the_same_study_as_the_folder(original, expected, tmp_path):
    flat = zipped(original, tmp_path / "all.zip", lambda name: "v5/data/" + re.sub(r"/[0-9]+/", "/", name))
    cell, folder = planned(flat), planned(original, Scheduler(cache=tmp_path / "apart"))
    assert digest_of(flat) == digest_of(original)
    assert cell.inventory.fingerprints.tolist() == folder.inventory.fingerprints.tolist()
    assert_same(features(cell), expected)


def test_parquet_and_flac_give_the_same_features(original, expected, tmp_path):
    assert_same(features(planned(mirrored(original, tmp_path / "mirror"))), expected)


@pytest.mark.slow
def test_two_workers_give_the_same_features(original, expected):
    scheduler = Scheduler(workers=2)
    assert_same(features(planned(original, scheduler), scheduler), expected)


def test_a_packed_batch_needs_no_files(root):
    members = [Member("scan.csv", str(file_of(root, sensor, "0"))) for sensor in ("position", "accel")]
    batch = Batch("accel", [tuple(hash_members(members, Scheduler())[0].values())], SignalSettings(**SIGNAL))
    here, packed = extract(batch, Scheduler()), pickle.dumps(batch.packed())
    shutil.rmtree(root)
    assert np.array_equal(extract(pickle.loads(packed), Scheduler()).arrays["features"], here.arrays["features"])


def test_stray_members_of_a_zip_are_ignored_and_nothing_is_unpacked(original, tmp_path):
    path = zipped(original, tmp_path / "all.zip", compression=zipfile.ZIP_STORED)
    tail = "sensor_data/accel/0/0_0_40_500_0.csv"
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for name in (f"../{tail}", f"{tmp_path}/{tail}", f"C:/{tail}", f"__MACOSX/any name/{tail}"):
            archive.writestr(zipfile.ZipInfo(name), "not a recording")
        archive.writestr("any name/sensor_data/accel/0/._0_0_40_500_0.csv", "a resource fork")
        archive.writestr("any name/images/zeros.bin", bytes(2**25))
    assert digest_of(path) == digest_of(original)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, file: frame.to_csv(file, sep=";", decimal=",", index=False, encoding="utf-8-sig"),
        lambda frame, file: frame.rename(columns=str.swapcase).to_csv(file, lineterminator="\r\n"),
        lambda frame, file: frame[frame.columns[::-1]].rename(columns={"time": "t"}).to_csv(file, index=False),
    ],
    ids=["semicolons and a byte-order mark", "case and an index", "order and a mapped name"],
)
def test_scans_that_were_saved_again_read_the_same(root, save):
    before, digest = planned(root), digest_of(root)
    wanted = before.source.load("test_evidence", Scheduler()).arrays
    for sensor in ("accel", "position"):
        file = file_of(root, sensor, first_of(before, "test"))
        save(pd.read_csv(file), file)
    after = planned(root, columns={"t": "time"})
    assert digest_of(root, columns={"t": "time"}) != digest
    assert_same(after.source.load("test_evidence", Scheduler()).arrays, wanted)


def test_reading_other_columns_of_the_logs_makes_another_study(original):
    plain = digest_of(original)
    assert digest_of(original, columns={"X": "y", "Y": "x"}) != plain
    with pytest.raises(InputError, match='names "Kind"'):
        digest_of(original, columns={"Kind": "category"})


def test_the_texture_list_gives_categories_and_may_name_surfaces_that_were_not_downloaded(root):
    assert "not balanced by category" in planned(root).inventory.notes[0]
    pd.DataFrame({"Texture_id": range(11), "Category": ["soft", "hard"] * 5 + ["wet"]}).to_excel(
        root / "texture_list.xlsx", index=False, engine="xlsxwriter"
    )
    for path in (root, root / "sensor_data"):
        cell = planned(path)
        assert sorted(cell.source.entities.filter(split="test")["category"]) == ["hard", "soft"]
        assert cell.inventory.notes == [
            'texture_list.xlsx lists "10", of which there is no recording.',
            "Test has 2 independent units, which is too few to judge. Set protocol.folds, such as 5.",
        ]
    # A table that the study itself names is a promise.
    with pytest.raises(InputError, match="accel/10_0_40_500_0 is missing"):
        planned(root, entities=str(root / "texture_list.xlsx"))


def test_the_reference_scan_decides_the_panels(original):
    panels = planned(original, reference=[90, 60, 500]).cell.protocol.panels
    assert panels == [["d000_v060_f0500", "d090_v060_f0500"], ["d090_v040_f0500"]]
