"""Data and predictors in memory."""

import html

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import RidgeCV
from sklearn.svm import SVR

import latentcert
from latentcert import InputError, Latents, certify_closure, certify_substitution
from latentcert.audit.run import audit_run
from tests import sensors, worlds

pytestmark = pytest.mark.usefixtures("no_report")
QUIET = {"protocol": {"diagnostics": []}}


@pytest.fixture(scope="module")
def turning():
    """Trajectories on which each of three actions is a rotation."""
    rng = np.random.default_rng(0)
    turns, actions = np.linalg.qr(rng.standard_normal((3, 6, 6)))[0], rng.integers(3, size=(100, 5))
    h = [rng.standard_normal((100, 6))]
    for step in actions.T:
        h.append(np.einsum("nd,nde->ne", h[-1], turns[step]))
    return np.stack(h, axis=1), actions, turns


def bilinear(rng, components):
    turn, inputs = np.linalg.qr(rng.standard_normal((5, 5)))[0], rng.standard_normal((100, 4, components))
    gains, shifts = 0.3 / components * rng.standard_normal((components, 5, 5)), rng.standard_normal((components, 5))

    def step(h, u):
        return h @ turn + np.einsum("nk,nd,kde->ne", u, h, gains) + u @ shifts

    h = [rng.standard_normal((100, 5))]
    for u in inputs.swapaxes(0, 1):
        h.append(step(h[-1], u))
    return np.stack(h, axis=1), inputs, step


def test_pandas_polars_torch_and_files_give_one_certificate(tmp_path):
    data = worlds.carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12, noise=0.05)
    from_files = latentcert.run(data.write(tmp_path), tmp_path / "run")
    frame = pd.DataFrame(data.table.to_dict(as_series=False))
    for table in (data.table, frame):
        assert certify_closure(table, data.latents).model_dump() == from_files.model_dump()
    tensor = pytest.importorskip("torch").tensor(data.latents, requires_grad=True)
    assert certify_closure(frame, tensor).model_dump() == from_files.model_dump()


def test_maps_can_be_taken_away_composed_and_applied(turning):
    h, actions, turns = turning
    certificate = certify_closure(h, actions=actions, **QUIET)
    maps = latentcert.load(certificate.path).maps()
    np.testing.assert_allclose(maps["0"].then(maps["2"])(h), h @ turns[0] @ turns[2], atol=1e-7)
    assert [certificate.claims[name].verdict for name in ("one_step", "composition")] == ["SUPPORTED"] * 2
    with pytest.raises(InputError, match="width 6"):
        maps["0"](h[..., :5])


def test_a_map_refuses_another_sites_or_models_arrays(turning):
    h, actions, _ = turning
    sites = certify_closure(representations={"early": h, "late": 2 * h}, actions=actions, **QUIET)
    early, late = sites.maps("early")["0"], sites.maps("late")["0"]
    assert early(early(sites.latents("dev", "early")[:3])).shape == (3, 6)
    for foreign in (lambda: early(sites.latents("dev", "late")[:3]), lambda: early(late(h)), lambda: early.then(late)):
        with pytest.raises(InputError, match='comes from the site "late"'):
            foreign()
    named = certify_closure(Latents(h, model="ours"), actions=actions, **QUIET).maps()["0"]
    with pytest.raises(InputError, match='comes from the model "theirs"'):
        named(Latents(h, model="theirs"))


@pytest.mark.parametrize(("shift", "verdict"), [(0, "SUPPORTED"), (1, "NOT_SUPPORTED")])
def test_a_predictor_is_judged_in_place_of_the_maps(turning, shift, verdict):
    h, actions, turns = turning
    turns = np.roll(turns, shift, axis=0)
    one = np.einsum("etd,etdf->etf", h[:, :-1], turns[actions])
    two = np.einsum("etd,etdf->etf", one[:, :-1], turns[actions[:, 1:]])
    live = certify_closure(h, actions=actions, predictor=lambda x, action: x @ turns[action], **QUIET)
    stored = certify_closure(h, actions=actions, predictions=one, two_step_predictions=two, **QUIET)
    for certificate in (live, stored):
        assert [certificate.claims[name].verdict for name in ("one_step", "composition")] == [verdict] * 2
        assert certificate.metrics["one_step.control.fitted"] < 1e-6
        assert audit_run(certificate.path).faults == []
    assert live.metrics["composition.relative"] == pytest.approx(stored.metrics["composition.relative"], abs=1e-12)
    assert certify_closure(h, actions=actions, predictions=one, **QUIET).claims["composition"].verdict == "UNTESTABLE"


def test_continuous_actions_and_numeric_states():
    rng = np.random.default_rng(0)
    h, inputs, step = bilinear(rng, 2)
    certificate = certify_closure(h, actions=inputs, states=h[..., :2], protocol={"diagnostics": "all"})
    assert certificate.verdict == "SUPPORTED"
    assert "failed" not in {diagnostic.status for diagnostic in certificate.diagnostics.values()}
    np.testing.assert_allclose(certificate.maps()["all"](h[:, 0], inputs[:, 1]), step(h[:, 0], inputs[:, 1]), atol=1e-6)
    assert audit_run(certificate.path).faults == []
    unrelated = certify_closure(h, actions=rng.permutation(inputs), states=h[..., :2], **QUIET)
    # The fitted map rightly gives these actions next to no effect, and an effect that is not there cannot be tested.
    assert (unrelated.claims["one_step"].verdict, unrelated.verdict) == ("UNTESTABLE", "UNTESTABLE")


def test_an_action_component_that_never_varies_changes_no_verdict_and_breaks_no_diagnostic():
    h, inputs, _ = bilinear(np.random.default_rng(0), 2)
    padded = np.concatenate([inputs, np.full_like(inputs[..., :1], 0.1)], axis=-1)
    certificate = certify_closure(h, actions=padded, states=h[..., :2], protocol={"diagnostics": ["references"]})
    references = certificate.diagnostics["references"].metrics
    assert certificate.verdict == "SUPPORTED"
    assert references["affine"] < 1e-6 < references["rbf"] < 0.5


def test_a_predictor_gets_twelve_components_in_their_own_order():
    h, inputs, step = bilinear(np.random.default_rng(0), 12)
    assert certify_closure(h, actions=inputs, predictor=step, **QUIET).metrics["one_step.relative"] < 1e-9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda h, a: {"actions": np.zeros((100, 6), int)}, "action_timing"),
        (lambda h, a: {}, "Give the trajectories' actions"),
        (lambda h, a: {"actions": a, "states": a}, r"states has shape \(100, 5\)"),
        (lambda h, a: {"actions": a, "predictor": lambda x, _: x[:, :2]}, r"predictor\(h: .* returned float"),
        (lambda h, a: {"actions": a, "predictor": lambda x, _: x * np.nan}, "not finite"),
        (lambda h, a: {"actions": a, "gate": {}}, 'Did you mean "gates"'),
    ],
)
def test_a_wrong_call_says_what_to_do(turning, arguments, message):
    h, actions, _ = turning
    with pytest.raises(InputError, match=message):
        certify_closure(h, **arguments(h, actions))


def test_a_forest_from_an_environment_keeps_each_action_with_the_step_it_led_to():
    env = pytest.importorskip("gymnasium").make("FrozenLake-v1", is_slippery=False)
    table, latents = latentcert.collect_forest(env, lambda seen: np.eye(16)[seen], episodes=20, steps=6)
    assert latents.argmax(axis=1).tolist() == table["state"].cast(int).to_list()
    for before, after in zip(table.iter_rows(named=True), table[1:].iter_rows(named=True), strict=False):
        if after["step"]:
            assert env.unwrapped.P[int(before["state"])][int(after["action"])][0][1] == int(after["state"])
    assert table.equals(latentcert.collect_forest(env, lambda seen: np.eye(16)[seen], episodes=20, steps=6)[0])


@pytest.mark.parametrize(("compiler", "verdict"), [(SVR(), "SUPPORTED"), ({"sound": DummyRegressor()}, "NOT_TESTED")])
def test_any_regressor_can_be_a_compiler(compiler, verdict):
    arrays = sensors.shared_latent(np.random.default_rng(0))
    modalities = {"touch": sensors.as_table(arrays["touch"]), "sound": sensors.NAMES | {"sound": arrays["sound"]}}
    certificate = certify_substitution(modalities, sensors.entities(), compiler=compiler, unseal="always")
    assert certificate.verdict == verdict
    assert certificate.metrics["fitted.nmmse.test.sound.0"] < certificate.metrics["nmmse.test.sound.0"]
    assert audit_run(certificate.path).faults == []


def test_a_chart_can_be_taken_away_and_gives_responses_back_in_their_units():
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((sensors.ENTITIES, 3))
    arrays = {name: 50 + 7 * sensors.seen(latent, rng, features=4, noise=0.0) for name in ("touch", "sound")}
    chart = certify_substitution(arrays).chart()
    responses = arrays["touch"][:, [int(query) for query in chart.queries], 0]
    assert chart(responses).shape == (sensors.ENTITIES, 3)
    np.testing.assert_allclose(chart.decode(chart(responses)), responses)


def test_a_notebook_shows_the_report(turning):
    certificate = certify_closure(turning[0], actions=turning[1], **QUIET)
    assert html.escape(certificate.report.read_text()) in certificate._repr_html_()


def test_a_curved_predictor_that_ignores_the_action_is_refused():
    rng = np.random.default_rng(0)
    h = [rng.standard_normal((100, 4))]
    for _ in range(3):
        h.append(2 * np.sin(2 * h[-1][:, ::-1]))
    certificate = certify_closure(
        np.stack(h, axis=1),
        actions=rng.integers(2, size=(100, 3)),
        predictor=lambda x, _: 2 * np.sin(2 * x[:, ::-1]),
        **QUIET,
    )
    assert [check.name for check in certificate.claims["one_step"].checks if not check.passed] == ["guard_action"]
    assert audit_run(certificate.path).faults == []


def test_copied_entities_and_a_shared_row_number_are_refused():
    noise = np.random.default_rng(0).standard_normal((2, 80, 12, 8))
    with pytest.raises(InputError, match="very same measurements"):
        certify_substitution({"a": noise[0, np.arange(80) % 10], "b": noise[1, np.arange(80) % 10]})
    noise[..., 3] = np.arange(80 * 12).reshape(80, 12)
    with pytest.raises(InputError, match="feature 3 is also in"):
        certify_substitution({"a": noise[0], "b": noise[1]})


def test_a_dropped_query_or_another_regressor_is_a_second_look():
    arrays = sensors.shared_latent(np.random.default_rng(0))
    assert certify_substitution(arrays, compiler=RidgeCV(alphas=[0.1])).standing == "first_look"
    assert certify_substitution(arrays, compiler=RidgeCV(alphas=[9.0])).standing == "outcome_aware"
    assert certify_substitution({name: each[:, :-1] for name, each in arrays.items()}).standing == "outcome_aware"


def test_huge_values_and_a_folder_inside_a_run_are_refused(turning):
    h, actions, _ = turning
    with pytest.raises(InputError, match="under 1e100"):
        certify_closure(h * 1e160, actions=actions)
    with pytest.raises(InputError, match="inside a run folder"):
        certify_closure(h, actions=actions, out=certify_closure(h, actions=actions, **QUIET).path / "more")
