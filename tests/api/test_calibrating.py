"""`calibrate`."""

import json
import shutil

import pytest

from latentcert.audit import audit_run
from tests.small_runs import closure_run, substitution_run

pytestmark = pytest.mark.usefixtures("no_report")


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
