"""`compare`."""

import json

import pytest

from tests.small_runs import closure_run, substitution_run

pytestmark = pytest.mark.usefixtures("no_report")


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
