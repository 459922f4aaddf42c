"""A user's scikit-learn regressors and torch modules in place of kernel ridge."""

import json

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import latentcert
from latentcert import InputError
from latentcert.stored.run import StoredRun
from tests.sensors import related
from tests.substitution.conftest import FOLDS

pytestmark = pytest.mark.usefixtures("no_report")


class Moody(BaseEstimator):
    """Each fit draws a bias of its own, from a generator that nothing seeds."""

    biases = []

    def fit(self, x, y):
        self.biases.append(bias := np.random.default_rng().normal())
        self.bias_ = bias
        return self

    def predict(self, x):
        return np.full(len(x), self.bias_)


def test_a_users_compiler_is_fitted_once_and_that_fit_scores_dev_and_test(rng, tmp_path):
    Moody.biases.clear()
    certificate = latentcert.certify_substitution(
        related(rng), compiler={"sound": Moody()}, unseal="always", out=tmp_path
    )
    assert len(Moody.biases) == 2 * 3
    run = StoredRun(certificate.path)
    dev, test = (
        run.bundle("fitted").arrays["own/1/dev"],
        run.bundle("scored", None, "test_evidence").arrays["own/1/test"],
    )
    assert dev[0].tolist() == test[0].tolist()
    assert "of our own (for sound, Moody;" in json.loads((tmp_path / "dossier.json").read_text())["methods"]


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.slow
def test_a_torch_module_is_trained_as_a_compiler_and_left_as_it_was(outputs, rng, tmp_path):
    torch = pytest.importorskip("torch")
    data, options = related(rng), {"protocol": {"diagnostics": []}, "out": tmp_path}
    module = torch.nn.Sequential(torch.nn.LazyLinear(8), torch.nn.Tanh(), torch.nn.Linear(8, outputs))
    weights = module[2].weight.clone()
    certificate = latentcert.certify_substitution(data, compiler={"sound": module}, **options)
    assert certificate.metrics["nmmse.test.sound.0"] == pytest.approx(
        certificate.metrics["fitted.nmmse.test.sound.0"], abs=0.1
    )
    assert (certificate.verdict, torch.equal(weights, module[2].weight)) == ("SUPPORTED", True)
    with pytest.raises(InputError, match=r"shape \(entities, 30\).*LazyLinear"):
        latentcert.certify_substitution(data, compiler=torch.nn.Linear(7, 3))


def test_a_compiler_works_with_folds(rng, tmp_path):
    certificate = latentcert.certify_substitution(related(rng, 30), compiler=Ridge(), protocol=FOLDS, out=tmp_path)
    assert certificate.verdict == "SUPPORTED"
    assert certificate.metrics["nmmse.test.sound.0"] != certificate.metrics["fitted.nmmse.test.sound.0"]


@pytest.mark.parametrize("compiler", [LogisticRegression(), KNeighborsRegressor(500)])
def test_an_estimator_that_cannot_be_a_compiler_is_named(compiler, rng, tmp_path):
    with pytest.raises(InputError, match='The compiler of "touch" must be a regressor'):
        latentcert.certify_substitution(related(rng), compiler={"touch": compiler}, out=tmp_path)
