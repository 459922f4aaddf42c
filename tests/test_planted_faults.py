"""Faults planted in the fitting and scoring code make runs that the auditor refuses."""

import inspect
import pkgutil
import textwrap

import numpy as np
import pytest

import latentcert
from latentcert.audit import audit_run
from tests import sensors, worlds

pytestmark = pytest.mark.usefixtures("no_report")

FAULTS = {
    "closure": {
        "sign of the displacement": (
            "closure.maps:ActionMap.__call__",
            "h + self.displacement",
            "h - self.displacement",
        ),
        "swapped order": (
            "closure.evidence:SiteEvaluation._path_columns",
            "observed(h, word,",
            "observed(h, word[::-1],",
        ),
        "reversal that is none": (
            "closure.evidence:SiteEvaluation._path_columns",
            "after(h, (b, a),",
            "after(h, (a, b),",
        ),
        "unscaled penalty": ("numerics.ridge:Ridge._shrinkage", "penalty * self.spectrum.scale", "penalty"),
        "worst of the grid": ("closure.maps:MapFitter.select", "first_best(grid)", "first_best(-grid)"),
        "selection on train": ("closure.maps:MapFitter.select", "design, dev)", "design, (self._array, train))"),
        "unshuffled random map": ("closure.maps:MapFitter.refit", "train[order]", "train"),
        "unsquared NRMSE": ("closure.metrics:ErrorMetric.finish", "np.sqrt(mean_loss)", "mean_loss"),
        "backward sign-flip": ("numerics.inference:sign_flip_p", "sums <= tie", "sums >= -tie"),
        "rows as units": ("closure.metrics:ErrorMetric.advantages", "rows[unit]", 'rows["row"]'),
        "probe without its bias": ("numerics.probes:Probe.__call__", "+ self.bias", "+ 9 * self.bias[::-1]"),
        "strongest part": ("claims.verdicts:weakest", "return min(", "return max("),
    },
    "substitution": {
        "same panel on both sides": ("substitution.agreement:distance_rows", "1 - panel", "panel"),
        "own entity among the wrong": ("substitution.agreement:_from_the_others", "(count - 1)", "count"),
        "kernel without its 1/d": ("substitution.compilers:kernel_features", " / np.sqrt(standardised.shape[1])", ""),
        "sample SD": ("numerics.charts:Standardiser.of", "rows.std(axis=0)", "rows.std(axis=0, ddof=1)"),
        "error inside the chart alone": ("substitution.accuracy:Responses.errors", " + self.off_chart", ""),
    },
}


def plant(monkeypatch, target, old, new):
    """Swap the function's code for that of its source with one change, so that every importer sees it."""
    function = pkgutil.resolve_name(f"latentcert.{target}")
    function = getattr(function, "__func__", function)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    made = {}
    exec("from __future__ import annotations\n" + source.replace(old, new), function.__globals__, made)
    faulty = made[function.__name__]
    monkeypatch.setattr(function, "__code__", getattr(faulty, "__func__", faulty).__code__)


def run(certificate, folder):
    rng = np.random.default_rng(0)
    if certificate == "substitution":
        return latentcert.run(sensors.write(folder / "files", sensors.shared_latent(rng)), folder / "run").path
    data = worlds.carried(*worlds.dihedral(), rng, trees=50, width=12, noise=0.15)
    # One gate fails, so that a wrong way of combining verdicts shows.
    changes = {"protocol.diagnostics": [], "gates.composition_error": 0.01}
    return latentcert.run(data.write(folder / "files"), folder / "run", set=changes).path


@pytest.mark.parametrize("certificate", FAULTS)
def test_the_same_run_without_a_fault_passes(certificate, tmp_path):
    assert audit_run(run(certificate, tmp_path)).faults == []


@pytest.mark.parametrize(("certificate", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_planted_fault_is_caught(certificate, fault, tmp_path, monkeypatch):
    plant(monkeypatch, *FAULTS[certificate][fault])
    assert not audit_run(run(certificate, tmp_path)).passed


def test_one_test_row_in_a_fit_is_caught(tmp_path, monkeypatch, cli):
    from latentcert.dynamics.forest import Forest

    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12, noise=0.15)
    honest = Forest.at

    def leaking(self, site):
        array = np.array(honest(self, site))
        if inspect.stack()[1].function == "fit_site":
            array[1] = data.latents[data.is_test][1]
        return array

    monkeypatch.setattr(Forest, "at", leaking)
    status, _, errors = cli("audit", run("closure", tmp_path))
    assert (status, "fitted/" in errors) == (4, True)
