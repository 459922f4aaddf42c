import pytest

import latentcert

pytestmark = pytest.mark.usefixtures("no_report")
ONE_CELL = {"source.embedding": 0, "source.fold": 0, "source.tree_paths": 6, "protocol.diagnostics": []}


def test_one_cell_of_the_carrier_is_exact(tmp_path):
    certificate = latentcert.run("carrier", tmp_path, set=ONE_CELL)
    assert certificate.claims["closure"].verdict == "SUPPORTED"
    assert certificate.metrics["one_step.nrmse"] < 1e-7


@pytest.mark.slow
def test_the_carrier_is_exact_and_its_export_gives_the_same_figures(cli, tmp_path):
    changes = {"source.embedding": 1, "source.tree_paths": 6}
    direct = latentcert.run("carrier", tmp_path / "direct", set=changes)
    assert [direct.claims[name].verdict for name in ("closure", "commutativity", "inverse")] == ["SUPPORTED"] * 3
    assert (direct.metrics["chart.rank"], direct.metrics["commutativity.auroc"]) == (23, 1)
    assert max(direct.metrics[f"{name}.nrmse"] for name in ("one_step", "composition", "inverse")) < 1e-7

    assert cli("export", "carrier", tmp_path / "files", *(f"--set={k}={v}" for k, v in changes.items()))[0] == 0
    assert latentcert.run(tmp_path / "files/study.toml", tmp_path / "exported").metrics == direct.metrics


@pytest.mark.slow
def test_embeddings_reproduce_each_other_in_a_study_that_names_no_inverses(cli, tmp_path):
    changes = {"source.fold": 0, "source.tree_paths": 6, "protocol.diagnostics": [], "protocol.inverses": {}}
    metrics = latentcert.run("carrier", tmp_path, set=changes).metrics
    assert ("inverse.nrmse" in metrics, metrics["reproduction.agrees"]) == (False, 1)
    assert cli("audit", tmp_path)[0] == 0


def test_target_noise_gives_the_error_that_least_squares_predicts(tmp_path):
    metrics = latentcert.run("carrier", tmp_path, set=ONE_CELL | {"protocol.target_noise": 0.4}).metrics
    # ratio × √(parameters / rows); the held contexts lie inside the simplex, which lowers it a little.
    assert metrics["one_step.nrmse"] == pytest.approx(0.4 * (24 / 576) ** 0.5, rel=0.15)


@pytest.mark.slow
def test_a_stress_sweep_passes_at_zero_and_fails_at_the_strongest_conjugacy(tmp_path):
    sweep = [{"source.stress": ["warp", "conjugacy"], "source.strength": [0.0, 0.1, 0.8]}, {"source.split": ["parity"]}]
    certificate = latentcert.run("carrier", tmp_path, set=ONE_CELL | {"sweep": sweep})
    metrics = certificate.metrics
    assert (
        metrics["stress.parity.passed"] == metrics["stress.warp.passed.0"] == metrics["stress.conjugacy.passed.0"] == 1
    )
    assert metrics["stress.conjugacy.passed.0.8"] == 0
    assert metrics["stress.warp.one_step.spearman"] == metrics["stress.conjugacy.two_step.spearman"] == pytest.approx(1)
    failed = sum(
        cell.claims["closure"].verdict != "SUPPORTED"
        for cell in certificate.cells
        if cell.settings.get("source.strength") == 0.8
    )
    assert (certificate.diagnostics["structured_stress"].label == "STRUCTURED_CALIBRATION_LIMITED") == (failed < 2)
