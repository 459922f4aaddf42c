"""Whole substitution studies, on real data and on sensors whose right verdicts are known."""

import json

import numpy as np
import pytest

import latentcert
from tests.sensors import ENTITIES, seen, shared_latent
from tests.substitution.conftest import SEEDS

pytestmark = pytest.mark.usefixtures("no_report")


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
    assert certificate.caveats == {}


@pytest.mark.parametrize("seed", SEEDS[1:])
@pytest.mark.parametrize("family", UNSUPPORTED)
def test_sensors_without_the_response_are_never_supported(certify, family, seed):
    certificate = certify(UNSUPPORTED[family](np.random.default_rng(seed)), seed=seed, unseal="always")
    assert certificate.verdict != "SUPPORTED"
    # The test rows refuse it too. One claim alone may pass by chance, at its level of 5%.
    assert not all(
        check.passed for name in ("agreement", "accuracy", "individual") for check in certificate.claims[name].checks
    )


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
