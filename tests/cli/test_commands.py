import json
import re
import tomllib

import numpy as np
import polars as pl
import pytest

from latentcert.papers import CATALOGUE
from tests import worlds

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def data():
    return worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12)


def test_freeze_prints_the_digest_that_the_run_certifies(cli, data, tmp_path):
    study, out = data.write(tmp_path), tmp_path / "run"
    status, digest, _ = cli("freeze", study, "--out", out)
    assert (status, list(out.glob("data"))) == (0, [])
    assert tomllib.loads((out / "study.toml").read_text())["gates"]["one_step_error"] == 0.5
    text = (out / "preregistration.txt").read_text()
    assert digest.strip() in text
    assert str(tmp_path) not in text
    status, printed, _ = cli("run", study, "--out", out, "--json", "--require", "closure")
    assert (status, json.loads(printed)) == (0, json.loads((out / "certificate.json").read_text()))
    assert json.loads(printed)["digest"] == digest.strip()


def test_exit_statuses(cli, data, tmp_path):
    study, out = data.write(tmp_path), tmp_path / "run"
    status, printed, _ = cli("run", study, "--out", out)
    assert (status, printed.splitlines()[-1]) == (0, f"Report: {out / 'report.html'}")
    assert cli("run", study, "--out", out, "--require", "behaviour")[0] == 3
    assert cli("run", study, "--out", out, "--require", "closur")[0] == 2
    assert cli("run", study, "--out", out, "--set", "seed=1")[0] == 4
    assert cli("run")[0] == 2


def test_an_interrupt_exits_130(cli, data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("latentcert.runs.pipeline.Pipeline.fit", interrupt)
    assert cli("run", data.write(tmp_path), "--out", tmp_path / "run")[0] == 130


def test_check_shows_the_splits_and_writes_nothing(cli, data, tmp_path, home):
    status, printed, _ = cli("check", data.write(tmp_path))
    assert status == 0
    assert re.search(r"test\s+100\s+90\s+10\s+10", printed)
    assert "of disk" in printed
    assert not list(home.iterdir())


@pytest.mark.parametrize("preset", CATALOGUE.presets)
def test_init_writes_the_preset_with_its_other_settings_as_comments(cli, tmp_path, preset):
    assert preset in cli("init")[1]
    assert cli("init", preset, tmp_path)[0] == 0
    text = (tmp_path / "study.toml").read_text()
    assert {key: value for key, value in tomllib.loads(text).items() if value != {}} == tomllib.loads(
        CATALOGUE.presets[preset]
    )
    assert "# alpha = 0.05" in text
    assert cli("init", preset, tmp_path)[0] == 2


def _cell(column, row, value):
    return lambda table: table.with_columns(table[column].clone().scatter(row, value))


BAD_TABLES = {
    "missing column": (lambda table: table.drop("action"), r'observations\.csv has no column "action"'),
    "cycle": (_cell("parent", 0, "t0/0"), r"observations\.csv, row \d+: .* cycle"),
    "unknown parent": (_cell("parent", 3, "nobody"), r'row 5: the parent "nobody"'),
    "repeated id": (_cell("id", 3, "t0"), r'row 5: the id "t0" is used twice'),
    "tree in two splits": (_cell("split", 2, "test"), r"row 4: the split is .* whole tree"),
    "unknown split": (_cell("split", 2, "holdout"), r'row 4: the split is "holdout"'),
    "group in two splits": (lambda table: table.with_columns(group=pl.lit("g")), r'the group "g" is in dev here'),
    "action on a root": (_cell("action", 0, "turn"), r"row 2: a root has an action"),
    "no action": (_cell("action", 1, None), r"row 3: the action is empty"),
    "fewer rows": (lambda table: table.head(490), r"latents\.npy has 500 rows, and observations\.csv has 490"),
    "no test": (lambda table: table.with_columns(split=pl.lit("train")), "no step in test"),
}


@pytest.mark.parametrize("fault", BAD_TABLES)
def test_a_bad_table_is_refused_with_its_place(cli, data, tmp_path, fault):
    spoil, message = BAD_TABLES[fault]
    study = data.write(tmp_path)
    spoil(data.table).write_csv(tmp_path / "observations.csv")
    status, printed, error = cli("run", study, "--out", tmp_path / "run")
    assert (status, printed, (tmp_path / "run").exists()) == (2, "", False)
    assert re.search(message, error), error


def test_a_nan_is_refused_even_in_a_sealed_row(cli, data, tmp_path):
    data.latents[41, 7] = np.nan
    status, _, error = cli("run", data.write(tmp_path), "--out", tmp_path / "run")
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert 'latents.npy, row 41 (id "t4/0"), column 7: the value is nan' in error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("gates.one_step_eror=0.4", 'unknown key "gates.one_step_eror". Did you mean "one_step_error"?'),
        ("sede=1", 'Did you mean "seed"?'),
        ("protocol.error=absolute", "'relative' or 'nrmse'"),
        ("gates.probe=nan", "finite"),
        ("gates.probe=true", "gates.probe"),
        ("protocol.site=h9", 'protocol.site is "h9"'),
        ('protocol.inverses={trun="flip"}', 'Did you mean "turn"?'),
        ('protocol.diagnostics=["nothing"]', 'protocol.diagnostics names "nothing"'),
        ("source.kind=file", 'Did you mean "files"?'),
        ("source.observations=gone.csv", "gone.csv"),
        ("format=2", "format"),
        ("seed", "dotted.key=VALUE"),
        ("seed.x=1", "seed"),
    ],
)
def test_a_bad_setting_is_refused_with_the_way_out(cli, data, tmp_path, change, message):
    status, _, error = cli("run", data.write(tmp_path), "--out", tmp_path / "run", "--set", change)
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert message in error


@pytest.mark.slow
def test_exporting_a_users_own_data_is_refused_before_a_look_is_spent(cli, data, tmp_path, home):
    small = ("directions=[0,90]", "speeds=[40,60]", "forces=[500]", "path_mm=12")
    assert cli("export", "haptic-synthetic", tmp_path / "rig", *(f"--set=source.{each}" for each in small))[0] == 0
    looks = set(home.glob("data/looks/*"))
    for study in (data.write(tmp_path / "files"), tmp_path / "rig"):
        status, _, error = cli("export", study, tmp_path / "again")
        assert (status, "already reads files" in error, set(home.glob("data/looks/*"))) == (2, True, looks)
