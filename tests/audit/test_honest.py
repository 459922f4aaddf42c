import subprocess
import sys

import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests.audit.forging import caught, certificate, files, rewrite_all, sha256
from tests.audit.studies import BUILDERS

NOT_RECOMPUTED = {
    "step_executor": ("table.error", "executor."),
    "state_space_executor": ("executor.",),
    "executor_sweep": ("executor.",),
    "lost_values": ("chart.residual",),
    "carrier_sweep": ("stress.", "reproduction."),
    "learned": ("learned.", "h5."),
}
LEARNT = ("overlap", "last_action", "samples")


@pytest.mark.parametrize("name", BUILDERS)
def test_an_honest_run_passes_after_being_moved(copy, name):
    run = copy(name)
    before = {file: sha256(run / file) for file in files(run)}
    audit, stored = audit_run(run), certificate(run)
    assert audit.faults == []
    assert audit.passed
    assert audit.digest == stored["digest"]
    listed = {
        metric for sentence in audit.not_verified for metric in sentence.removesuffix(".").replace(",", "").split()
    }
    for metric in [metric for metric in stored["metrics"] if metric.startswith(NOT_RECOMPUTED.get(name, ()))]:
        assert metric in listed
        del stored["metrics"][metric]
    for metric in [metric for metric in stored["metrics"] if metric.endswith(LEARNT) and metric in listed]:
        del stored["metrics"][metric]
    assert audit.recomputed == pytest.approx(stored["metrics"], rel=1e-7, abs=1e-9)
    assert {file: sha256(run / file) for file in files(run)} == before


@pytest.mark.parametrize("name", ["noisy", "two_sensors"])
def test_covering_traces_is_not_itself_what_gives_a_forgery_away(copy, name):
    run = copy(name)
    rewrite_all(run)
    assert audit_run(run).faults == []


@pytest.mark.slow
def test_a_preset_passes_with_its_report_and_diagnostics(tmp_path):
    latentcert.run("carrier", tmp_path / "run", set={"source.embedding": 0, "source.fold": 0, "source.tree_paths": 1})
    audit = audit_run(tmp_path / "run")
    assert audit.faults == []
    assert any("diagnostics" in sentence for sentence in audit.not_verified)


def test_a_posted_digest(built):
    run = built("sealed")
    digest = certificate(run)["digest"]
    assert audit_run(run, digest=digest).passed
    assert audit_run(run, digest=f"sha256:{digest.upper()}\n").passed
    for wrong in (digest[::-1], digest[:12], ""):
        assert caught(run, "frozen.json", "not the posted", digest=wrong)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("live_predictor", "live predictor"),
        ("against_a_control", "untrained network"),
        ("two_sensors", "the screen"),
        ("two_sensors", "compilers that were chosen"),
        ("two_sensors", "tables controls and refits"),
        ("three_sensors", "own regressors"),
        ("own_executor", "energy scores"),
        ("lost_values", "filled"),
        ("one_query", "lost evidence"),
        ("lost_repeats", "repeat_share"),
        ("learned", "Events over training"),
    ],
)
def test_it_says_what_it_took_on_trust(built, name, word):
    assert any(word in sentence for sentence in audit_run(built(name)).not_verified)


@pytest.mark.slow
def test_it_needs_neither_torch_nor_our_fitting_code(built):
    script = (
        "import sys; from pathlib import Path; from latentcert.audit import audit_run\n"
        "assert all(audit_run(Path(run)).passed for run in sys.argv[1:])\n"
        "print(*(name for name, module in list(sys.modules.items()) if vars(module).get('__file__')))"
    )
    runs = [built(name) for name in ("prompts", "two_sensors", "step_executor")]
    modules = subprocess.run([sys.executable, "-c", script, *runs], capture_output=True, text=True, check=True)
    loaded = [name.split(".") for name in modules.stdout.split()]
    assert {name[1] for name in loaded if name[0] == "latentcert" and name[1:]} == {
        "audit",
        "checks",
        "errors",
        "stored",
    }
    assert not {"torch", "transformers", "sklearn"} & {name[0] for name in loaded}
