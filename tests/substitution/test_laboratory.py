"""Data as laboratories have it: few objects, lost trials, unlike sensors, and ways to pass for the wrong reason."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge

import latentcert
from latentcert import InputError
from latentcert.stored.run import StoredRun
from tests.sensors import judge, related, sensed, unrelated
from tests.substitution.test_certificate import SEEDS

pytestmark = pytest.mark.usefixtures("no_report")
FOLDS = {"folds": 5}
PANELS = {"panels": [["0", "1", "2"], ["3", "4", "5"]]}


def caveats(modalities, entities=None, **options):
    claims, _, opened = judge(modalities, entities, **options)
    return claims["substitution"].verdict, set(opened.earlier["test_responses"].caveats)


def named(**columns):
    return {"entity": [str(index) for index in range(len(next(iter(columns.values()))))], **columns}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("seed", SEEDS)
def test_thirty_entities_are_too_few_for_one_split_and_enough_for_five_folds(seed):
    rng = np.random.default_rng(seed)
    assert caveats(data := related(rng, 30))[0] == "UNTESTABLE"
    assert caveats(data, protocol=FOLDS) == ("SUPPORTED", set())
    assert caveats(unrelated(rng, 30), protocol=FOLDS)[0] != "SUPPORTED"


def test_no_entity_is_scored_by_a_fit_that_saw_it_or_its_group(rng):
    data, entities = related(rng, 40), named(group=[f"g{index // 2}" for index in range(40)])

    def changed(kind, rows):
        """The errors that move when these entities' responses to the panels do. Only a fit reads those."""
        other = {name: values.copy() for name, values in data.items()}
        other["touch"][rows, :6, 1] += 50 * kind
        errors = judge(other, entities, protocol=FOLDS | PANELS)[2].earlier["test_responses"].tables["errors"]
        return errors.filter(modality="sound", panel=0)

    before = changed(0, [])
    assert sorted(before["entity"]) == sorted(entities["entity"])
    assert before.group_by("group").agg(pl.col("fold").n_unique())["fold"].max() == 1
    for row in (0, 13, 38):
        moved = (changed(1, [row])["error"] - before["error"]).abs() > 1e-9
        fold = before.filter(entity=str(row))["fold"][0]
        # Its own fold tests it, and the one before has it as dev.
        assert set(before.filter(~moved)["fold"]) == {fold, (fold - 1) % 5}


def test_each_fold_gives_the_errors_of_a_plain_study_with_that_split(rng):
    data = related(rng, 40)
    claims, metrics, opened = judge(data, protocol=FOLDS | PANELS)
    pooled = opened.earlier["test_responses"].tables["errors"]
    folds = dict(pooled.select("entity", "fold").rows())
    splits = [{2: "test", 3: "dev"}.get(folds[str(index)], "train") for index in range(40)]
    alone = judge(data, named(split=splits), protocol=PANELS)[2].earlier["test_responses"].tables["errors"]
    assert pooled.filter(fold=2)["error"].to_list() == pytest.approx(alone["error"].to_list())
    branch = pooled.filter(modality="touch", panel=1)
    assert metrics["nmmse.test.touch.1"] == pytest.approx(branch["error"].sum() / branch["population"].sum())
    assert metrics["nmmse.test.touch.1.low"] < metrics["nmmse.test.touch.1"] < metrics["nmmse.test.touch.1.high"]
    assert "The branches explain" in claims["substitution"].reason


def test_with_folds_even_exploring_spends_the_look_and_all_else_works(rng, cli, tmp_path):
    data = related(rng, 30)
    latentcert.certify_substitution(data, protocol=FOLDS, unseal="never", out=tmp_path / "first")
    assert latentcert.certify_substitution(data, out=tmp_path / "plain").standing == "outcome_aware"
    certificate = latentcert.certify_substitution(data, protocol=FOLDS, out=tmp_path / "run")
    methods = json.loads((certificate.path / "dossier.json").read_text())["methods"]
    assert ("5 folds" in methods, "before the test" in methods) == (True, False)
    chart = certificate.chart()
    responses = data["touch"][:, [int(query) for query in chart.queries], 1]
    assert chart(responses).mean(axis=0) == pytest.approx(0, abs=1e-9)
    found = json.loads(cli("calibrate", certificate.path, "--trials", 3, "--power-trials", 1, "--json")[1])
    assert (found["null"]["passes"], found["power"][0]["passes"]) == (0, 1)


@pytest.mark.parametrize("own", [0.0, 1.0])
def test_within_category_compares_entities_of_different_folds(own, rng):
    category = np.arange(60) % 12
    latent = rng.standard_normal((12, 3))[category] + own * rng.standard_normal((60, 3))
    data, entities = {name: sensed(latent, rng) for name in ("touch", "sound")}, named(category=category.astype(str))
    claims, metrics, opened = judge(data, entities, protocol=FOLDS)
    assert (claims["within_category"].verdict == "SUPPORTED") == bool(own)
    assert ("category_only" in opened.earlier["test_responses"].caveats) != bool(own)
    assert (metrics["nmmse.category_mean"] < metrics["nmmse.test.touch.0"]) != bool(own)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_way_to_pass_for_the_wrong_reason_has_its_caveat(seed):
    rng = np.random.default_rng(seed)
    assert caveats(related(rng)) == ("SUPPORTED", set())
    day = 2 * rng.standard_normal(20).repeat(5)[:, None, None, None]
    drifting = {name: values + day * rng.standard_normal(10) for name, values in unrelated(rng).items()}
    assert "offset_only" in caveats(drifting)[1]
    relisted = {name: sensed(rng.standard_normal((20, 3)).repeat(5, axis=0), rng) for name in ("touch", "sound")}
    assert "near_copies" in caveats(relisted)[1]
    faint = related(rng, 500, noise=0.0)
    faint["touch"] = faint["touch"] + 3 * rng.standard_normal((500, 18, 1, 10))
    assert "weak" in caveats(faint)[1]
    assert "near_copies" not in caveats(related(rng, noise=2.0))[1]


def test_a_pass_that_fresh_splits_do_not_repeat_is_borderline(rng):
    data, splits = related(rng), ["train"] * 60 + ["dev"] * 20 + ["test"] * 20
    # The microphone worked only on the entities that happen to be tested.
    data["sound"][:80] += 3.5 * rng.standard_normal(data["sound"][:80].shape)
    claims, metrics, opened = judge(data, named(split=splits))
    assert (claims["substitution"].verdict, metrics["stability"] < 0.5) == ("SUPPORTED", True)
    assert "fresh splits" in opened.earlier["test_responses"].caveats["borderline"]


def test_lists_of_repeats_are_averaged_over_those_that_are_present(rng):
    data = related(rng, repeats=5)
    for values in data.values():
        values[rng.integers(100, size=30), rng.integers(18, size=30), rng.choice([0, 2], 30), 3] = np.nan
    lists = judge(data, protocol={"evidence_repeat": [0, 1], "response_repeat": [2, 3, 4]})[1]
    by_hand = {}
    for name, values in data.items():
        lost = np.where(np.isnan(values).any(axis=3, keepdims=True), np.nan, values)
        by_hand[name] = np.stack([np.nanmean(lost[:, :, :2], 2), np.nanmean(lost[:, :, 2:], 2)], axis=2)
    assert lists["nmmse.test.sound.0"] == pytest.approx(judge(by_hand)[1]["nmmse.test.sound.0"])


def test_only_the_measurements_that_are_used_must_exist(rng):
    data = related(rng, repeats=5)
    expected = judge(data, protocol=PANELS)[1]["nmmse.test.sound.1"]
    data["touch"][7, :, 4] = data["sound"][:, :, 1] = np.nan
    assert judge(data | {"sound": data["sound"][:, :6]}, protocol=PANELS)[1]["nmmse.test.sound.1"] == expected
    assert judge(data | {"sound": data["sound"][:, :4]})[0]["substitution"].verdict == "SUPPORTED"
    with pytest.raises(InputError, match="has an empty or non-finite value"):
        judge(data, method_version=1)


def test_one_embedding_for_each_entity_is_evidence(rng):
    latent = rng.standard_normal((100, 3))
    touch, embedding = sensed(latent, rng), sensed(latent, rng, features=30)[:, 0, 0]
    claims, metrics, _ = judge({"touch": touch, "image": embedding})
    table = named(**{f"e{index}": column for index, column in enumerate(embedding.T)})
    assert (claims["substitution"].verdict, metrics["nmmse.test.image.0"]) == (
        "SUPPORTED",
        metrics["nmmse.test.image.1"],
    )
    assert judge({"touch": touch, "image": table})[1]["nmmse.test.image.0"] == metrics["nmmse.test.image.0"]
    assert judge({"touch": touch, "image": rng.permutation(embedding)})[0]["substitution"].verdict != "SUPPORTED"
    with pytest.raises(InputError, match="name another modality"):
        judge({"image": embedding, "touch": touch})


def test_a_clock_that_two_sensors_log_is_refused_and_a_setting_of_the_query_is_not(rng):
    data = related(rng)
    for values, scale in zip(data.values(), (1, 1000), strict=True):
        values[..., 0] = scale * np.arange(18)[:, None]
    assert judge(data)[0]["substitution"].verdict == "SUPPORTED"
    for values, scale in zip(data.values(), (1, 1000), strict=True):
        values[..., 4] = scale * (1.8e9 + 5 * np.arange(3600).reshape(100, 18, 2) + 0.01 * rng.random((100, 18, 2)))
    with pytest.raises(InputError, match=r"feature 4 is also in .*a clock|A clock"):
        judge(data)


def test_a_fixed_bridge_scores_different_panels_on_the_same_responses(rng):
    data, bridge = related(rng), {"bridge": ["12", "15", "17"]}
    one, other = (
        judge(data, protocol=bridge | panels)[2].earlier["test_responses"].tables["errors"]
        for panels in (PANELS, {"panels": [["6"], ["7"]]})
    )
    assert one["population"].to_list() == pytest.approx(other["population"].to_list())
    assert one["error"].sum() < other["error"].sum()


def test_each_pair_of_three_sensors_gets_a_verdict(rng):
    _, metrics, _ = judge(related(rng) | {"smell": unrelated(rng)["sound"]})
    pairs = {name: value for name, value in metrics.items() if name.startswith("pair.")}
    assert pairs == {"pair.smell.sound": 0, "pair.smell.touch": 0, "pair.sound.touch": 1}


def test_the_worth_of_a_query_is_nothing_where_the_sensor_is_deaf_to_it(rng, tmp_path):
    data = related(rng)
    data["sound"][:, 9] = rng.standard_normal(data["sound"][:, 9].shape)
    worth = latentcert.certify_substitution(data, unseal="never", out=tmp_path).diagnostics["queries"].metrics
    assert worth["sound.9"] < 0.1 < 0.3 < min(worth["touch.9"], worth["sound.10"])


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


def test_shares_set_the_sizes_of_the_splits(rng):
    parts = judge(related(rng), source={"shares": [5, 1, 4]})[2].parts
    assert [part.tables["entities"].height for part in parts.values()] == [50, 10, 40, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": {"evidence_repeat": [0, 1], "response_repeat": 1}}, "share a repeat"),
        ({"protocol": {"response_repeat": [1, 7]}}, "has no repeat 7"),
        ({"protocol": {"response_repeat": [1]}, "method_version": 1}, "needs method_version 2"),
        ({"protocol": PANELS | {"bridge": ["5", "6"]}}, '"5", which a panel holds too'),
        ({"protocol": {"folds": 60}}, "60 folds need 120"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, rng):
    with pytest.raises(InputError, match=message):
        judge(related(rng), **options)


def test_a_split_that_dropping_empties_says_so(rng):
    data, splits = related(rng), ["train"] * 90 + ["dev"] * 7 + ["test"] * 3
    data["sound"][97:] = np.nan
    with pytest.raises(InputError, match=r'test split has 0 .* after missing = "drop" left out 3'):
        judge(data, named(split=splits), {"missing": "drop"})
