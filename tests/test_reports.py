"""Real reports, in a real browser."""

import csv
import re
import sys
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests import sensors, worlds
from tests.report.browser import assert_page_is_sound

AWKWARD = ["<script>alert(1)</script>", "[/bold]", "$\\frac$", "=1+1"]


@pytest.mark.slow
def test_the_demo_ends_with_a_page_that_links_a_sound_report_of_each_certificate(cli, tmp_path, home):
    pytest.importorskip("torch")
    status, printed, _ = cli("demo", "--out", tmp_path)
    assert (status, printed.split()[-1]) == (0, str(tmp_path / "report.html"))
    assert not (home / "data").exists()
    assert_page_is_sound(tmp_path / "report.html")
    for name in ("closure", "rollout", "planning", "substitution", "execution"):
        assert f'href="{name}/report.html"' in (tmp_path / "report.html").read_text()
        assert latentcert.load(tmp_path / name).standing == "unrecorded"
        assert audit_run(tmp_path / name).faults == []
        assert_page_is_sound(tmp_path / name / "report.html")


def test_without_torch_the_demo_leaves_out_execution_and_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr("latentcert.papers.demo._STUDIES", {"execution": ("oscillator", {})})
    status, printed, _ = cli("demo", "--out", tmp_path)
    assert (status, "left out" in printed, '".[torch]"' in printed) == (0, True, True)
    assert [path.name for path in tmp_path.glob("*.html")] == ["report.html"] and not (tmp_path / "execution").exists()


@pytest.mark.slow
def test_awkward_action_names_stay_text_everywhere(cli, tmp_path):
    data = worlds.carried(*worlds.setters(4), np.random.default_rng(0), trees=50, width=12, noise=0.5)
    study = data.write(tmp_path, "[gates]\none_step_error = 0.01\n[[sweep]]\nseed = [0, 1]\n")
    names = {f"set_{index}": name for index, name in enumerate(AWKWARD)}
    data.table.with_columns(pl.col("action").replace(names)).write_csv(tmp_path / "observations.csv")
    run = tmp_path / "run"
    status, printed, _ = cli("run", study, "--out", run, "--set", "title=[/bold] <script> \x1b[31m")
    assert (status, "[/bold] <script>" in printed, "$\\frac$" in printed, "\x1b" in printed) == (0, True, True, False)
    assert "<script" not in (run / "report.html").read_text()
    drawn = "".join(text.strip() for text in ElementTree.parse(run / "figures/one-step.svg").getroot().itertext())
    assert [name for name in AWKWARD if name not in drawn] == []
    with (run / "tables/actions.csv").open(encoding="utf-8-sig") as file:
        assert [row[0] for row in csv.reader(file)][1:] == ["$\\frac$", AWKWARD[0], "'=1+1", "[/bold]"]
    assert "$\\frac$" not in (run / "tables/actions.tex").read_text()

    assert cli("compare", run, run / ".." / "run", "--out", tmp_path / "compared.html")[0] == 0
    assert cli("calibrate", run, "--trials", 1, "--power-trials", 1)[0] == 0
    for page in (run / "report.html", tmp_path / "compared.html", tmp_path / "run.calibration/report.html"):
        assert_page_is_sound(page)


def test_whatever_a_sweep_exports_of_one_cell_names_it(tmp_path):
    study = sensors.write(tmp_path / "files", sensors.shared_latent(np.random.default_rng(0)))
    run = latentcert.run(study, tmp_path / "run", set={"sweep": [{"seed": [3, 4]}]}).path
    whole = {"gates", "claims", "checks", "metrics", "cells", "cell_metrics"}
    single = [file for file in (*run.glob("tables/*"), *run.glob("figures/*")) if file.stem not in whole]
    assert len(single) > 5
    for file in single:
        assert "seed=3" in re.sub(r"<title>.*</title>|aria-label=\"[^\"]*\"| ", "", file.read_text()), file.name
    assert "sweep of 2 cells, over seed" in (run / "methods.txt").read_text()
