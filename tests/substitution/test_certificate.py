import json
import os
import tomllib

import numpy as np
import polars as pl
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import latentcert
from latentcert.checks.spectrum import Chart
from latentcert.inputs.splits import assign_splits
from latentcert.substitution.agreement import distance_rows
from latentcert.substitution.fitting import RIDGES, fit_compiler
from tests import sensors
from tests.sensors import ENTITIES, seen, shared_latent

pytestmark = pytest.mark.usefixtures("no_report")
SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "2")))


@pytest.fixture
def certify(tmp_path):
    def call(modalities, name="run", **changes):
        return latentcert.run(sensors.write(tmp_path / f"{name}-files", modalities), tmp_path / name, set=changes)

    return call


def test_pulsebat_is_supported_with_the_expected_figures(shared_data, tmp_path):
    certificate = latentcert.run(shared_data / "pulsebat/study.toml", tmp_path)
    expected = json.loads((shared_data / "pulsebat/expected.json").read_text())
    assert {name: certificate.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert certificate.verdict == "SUPPORTED"
    assert "one repeat" in certificate.claims["substitution"].reason


def test_wisdm_is_refused_with_its_holdout_sealed(shared_data, tmp_path):
    study = shared_data / "wisdm/study.toml"
    refused = latentcert.run(study, tmp_path / "refused")
    assert (refused.claims["development"].verdict, refused.verdict, refused.unsealed) == (
        "NOT_SUPPORTED",
        "NOT_TESTED",
        False,
    )
    assert not list(refused.path.glob("data/test*"))
    forced = latentcert.run(study, tmp_path / "forced", set={"unseal": "always"})
    expected = json.loads((shared_data / "wisdm/expected.json").read_text())
    assert {name: forced.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert forced.verdict == "NOT_TESTED"


def test_the_estimators_average_38_684_and_76_terms_for_19_entities():
    rng = np.random.default_rng(0)
    points = {(modality, panel): rng.standard_normal((19, 3)) for modality in "ab" for panel in (0, 1)}
    crossed = [(points["a", 0], points["b", 1]), (points["a", 1], points["b", 0])]
    terms = {
        "same": [u[i] - v[i] for u, v in crossed for i in range(19)],
        "wrong": [u[i] - v[j] for u, v in crossed for i in range(19) for j in range(19) if i != j],
        "population": [u[i] for u in points.values() for i in range(19)],
    }
    assert [len(each) for each in terms.values()] == [38, 684, 76]
    rows = distance_rows(pl.DataFrame({"entity": range(19)}), points, 2.0)
    for name, each in terms.items():
        assert rows[name].mean() == pytest.approx(np.square(each).sum(axis=1).mean() / 2)


@pytest.mark.parametrize(("width", "group_size"), [(40, 2), (3, 10)])
def test_auto_ridge_equals_scikit_learn_leaving_out_groups(width, group_size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30, width))
    y, groups = x[:, :2] + 1.5 * rng.standard_normal((30, 2)), np.arange(30) // group_size
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    models = {r: KernelRidge(alpha=r, kernel="poly", degree=1, gamma=1 / width, coef0=1) for r in RIDGES}
    errors = {
        r: np.square(cross_val_predict(m, z, y, groups=groups, cv=LeaveOneGroupOut()) - y).sum()
        for r, m in models.items()
    }
    compiler, ridge = fit_compiler(x, y, groups, "auto")
    assert ridge == min(errors, key=errors.get) != RIDGES[0]
    np.testing.assert_allclose(compiler(x), models[ridge].fit(z, y).predict(z), atol=1e-9)


def test_a_chart_keeps_its_axes_under_shuffled_rows_and_tied_singular_values():
    rows = (
        np.vstack([np.eye(5), -np.eye(5)])
        * [3, 2, 2, 2, 1]
        @ np.linalg.qr(np.random.default_rng(0).standard_normal((5, 5)))[0]
    )
    chart = Chart.of(rows, 3)
    np.testing.assert_allclose(Chart.of(rows[np.random.default_rng(1).permutation(10)], 3).axes, chart.axes, atol=1e-9)
    assert (chart.axes[np.abs(chart.axes).argmax(axis=0), range(3)] > 0).all()


def _noise(rng):
    return seen(np.zeros((ENTITIES, 1)), rng)


def _shared_nuisance(rng):
    """Both sensors' evidence shows one thing, and the response repeat another."""
    modalities, other = shared_latent(rng), seen(rng.standard_normal((ENTITIES, 3)), rng)
    modalities["touch"][:, :, 1] = other[:, :, 1]
    return modalities


UNSUPPORTED = {
    "noise": lambda rng: {"touch": _noise(rng), "sound": _noise(rng)},
    "one_uninformative": lambda rng: shared_latent(rng) | {"sound": _noise(rng)},
    "a_third_uninformative": lambda rng: shared_latent(rng) | {"smell": _noise(rng)},
    "shared_nuisance": _shared_nuisance,
    "constant": lambda rng: {name: np.ones_like(values) for name, values in shared_latent(rng).items()},
}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_shared_latent_is_supported(certify, seed):
    certificate = certify(shared_latent(np.random.default_rng(seed)), seed=seed)
    assert {claim.verdict for claim in certificate.claims.values()} == {"SUPPORTED"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", UNSUPPORTED)
def test_sensors_without_the_response_are_never_supported(certify, family, seed):
    certificate = certify(UNSUPPORTED[family](np.random.default_rng(seed)), seed=seed, unseal="always")
    assert certificate.verdict != "SUPPORTED"
    # The test rows refuse it too. One claim alone may pass by chance, at its level of 5%.
    assert not all(check.passed for name in ("agreement", "accuracy") for check in certificate.claims[name].checks)


@pytest.mark.parametrize("seed", SEEDS)
def test_category_alone_fails_within_category(certify, seed):
    rng = np.random.default_rng(seed)
    latent = rng.standard_normal((sensors.CATEGORIES, 3))[sensors.CATEGORY]
    certificate = certify({"touch": seen(latent, rng), "sound": seen(latent, rng)}, seed=seed)
    assert (certificate.verdict, certificate.claims["within_category"].verdict) == ("SUPPORTED", "NOT_SUPPORTED")
    assert "category level only" in certificate.claims["substitution"].reason


def test_swapping_one_sensors_test_entities_fails_agreement_and_changes_no_fit(certify):
    modalities = shared_latent(np.random.default_rng(0))
    honest = certify(modalities, "honest")
    modalities["sound"][76:] = np.roll(modalities["sound"][76:], 1, axis=0)
    swapped = certify(modalities, "swapped")
    assert [swapped.claims[name].verdict for name in ("development", "agreement", "accuracy")] == [
        "SUPPORTED",
        *["NOT_SUPPORTED"] * 2,
    ]
    assert [path.name for path in honest.path.glob("fitted/*")] == [path.name for path in swapped.path.glob("fitted/*")]
    events = [
        (e["event"], e["subject"]) for e in map(json.loads, (honest.path / "ledger.jsonl").read_text().splitlines())
    ]
    assert events.index(("decided", "test_evidence")) < events.index(("unsealed", "test_responses"))


def test_panels_are_chosen_by_the_seed_and_frozen(cli, tmp_path):
    study = sensors.write(tmp_path, shared_latent(np.random.default_rng(0)), panels=None)
    chosen = []
    for seed in (0, 1):
        assert cli("freeze", study, "--out", tmp_path / f"run{seed}", "--set", f"seed={seed}")[0] == 0
        chosen.append(tomllib.loads((tmp_path / f"run{seed}/study.toml").read_text())["protocol"]["panels"])
    assert chosen[0] != chosen[1]
    assert len({*chosen[0][0], *chosen[0][1]}) == 4


def test_every_fault_of_the_panels_is_listed_at_once(certify):
    queries = sensors.NAMES["queries"]
    with pytest.raises(
        latentcert.InputError, match=r'(?s)"q99", which is no query.*"q04", "q05" twice.*bridge is empty'
    ):
        certify(shared_latent(np.random.default_rng(0)), **{"protocol.panels": [[*queries[:6], "q99"], queries[4:]]})


def test_missing_measurements_are_named_or_dropped(certify):
    modalities = shared_latent(np.random.default_rng(0))
    modalities["sound"][1, 2, 0, 2] = modalities["touch"][90, 8, 1, 0] = np.nan
    with pytest.raises(
        latentcert.InputError,
        match=r'(?s)sound\.csv, row 30: entity "e001", query "q02".*touch\.csv, row 2179: entity "e090"',
    ):
        certify(modalities)
    assert (
        '2 entities lack a measurement and are dropped: "e001", "e090".'
        in certify(modalities, **{"source.missing": "drop"}).notes
    )


def test_splits_keep_groups_whole_and_balance_categories():
    groups = pl.Series([f"g{i // 2}" for i in range(200)])
    categories = pl.Series([f"c{i // 50}" for i in range(200)])
    rows = pl.DataFrame({"group": groups, "category": categories, "split": assign_splits(groups, categories, 0)})
    assert rows.unique().height == 100
    assert sorted(rows.unique().group_by("category", "split").len()["len"]) == [5] * 8 + [15] * 4
    assert assign_splits(groups.reverse(), categories.reverse(), 0).reverse().equals(rows["split"])
    assert not assign_splits(groups, categories, 1).equals(rows["split"])
