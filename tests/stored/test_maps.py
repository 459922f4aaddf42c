"""Maps and probes to take away. They and their arrays keep their origin wherever they are taken."""

import copy
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import latentcert
from latentcert import InputError, Latents
from latentcert.stored.run import StoredRun
from latentcert.stored.upgrade import chart_of_all_entities, pooled_probe
from tests.families import FAMILIES

STORED = Path(__file__).parents[1] / "fixtures" / "format-1" / "closure"


def pickled(protocol, value):
    return pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("moved", [copy.copy, copy.deepcopy, *(partial(pickled, n) for n in (2, 4, 5))])
def test_a_copy_or_a_pickle_keeps_the_model_and_the_site(moved):
    certificate = latentcert.load(STORED)
    turn, h = certificate.maps()["turn"], certificate.latents()
    assert (moved(turn).model, moved(turn).site) == (turn.model, turn.site)
    np.testing.assert_array_equal(moved(turn)(moved(h)), turn(h))
    foreign = moved(Latents(h[::2].T, model="another", site="h3"))
    assert (type(foreign), foreign.model, foreign.site) == (Latents, "another", "h3")
    np.testing.assert_array_equal(foreign, h[::2].T)
    with pytest.raises(InputError, match="comes from the"):
        moved(turn)(foreign.T)


def test_a_pickle_that_holds_no_origin_still_loads():
    class AsAnyArray:
        def __reduce__(self):
            return np.ndarray.__reduce__(Latents([1.0, 2.0], site="h3"))

    loaded = pickled(4, AsAnyArray())
    assert (type(loaded), loaded.tolist(), loaded.model, loaded.site) == (Latents, [1.0, 2.0], None, None)


def certified(name, out):
    data = FAMILIES[name].make(np.random.default_rng(0))
    return data, latentcert.certify_closure(**data, protocol={"diagnostics": []}, out=out)


def test_a_map_is_its_matrix_and_bias_and_they_compose():
    certificate = latentcert.load(STORED)
    first, second = list(certificate.maps().values())[:2]
    h = np.asarray(certificate.latents())
    assert np.asarray(first(h)) == pytest.approx(h @ first.matrix.T + first.bias, abs=1e-9)
    assert first.then(second).matrix == pytest.approx(second.matrix @ first.matrix)
    assert first.then(second).bias == pytest.approx(second.matrix @ first.bias + second.bias)


@pytest.mark.slow
def test_a_tensor_gives_a_tensor_whose_gradient_is_the_matrix():
    torch = pytest.importorskip("torch")
    turn, h = latentcert.load(STORED).maps()["turn"], np.array(latentcert.load(STORED).latents()[:3])
    assert torch.autograd.functional.jacobian(turn, torch.tensor(h[0]).double()).numpy() == pytest.approx(turn.matrix)
    for dtype in (torch.float32, torch.bfloat16):
        moved = turn(torch.tensor(h).to(dtype))
        assert (moved.dtype, moved.float().numpy()) == (dtype, pytest.approx(np.asarray(turn(h)), abs=0.05))
    assert turn(torch.empty(2, h.shape[1], device="meta")).device.type == "meta"


@pytest.mark.slow
def test_continuous_actions_have_gradients_too_and_no_single_matrix(tmp_path, no_report):
    torch = pytest.importorskip("torch")
    data, certificate = certified("tanks with their pump", tmp_path)
    step, h, u = certificate.maps()["all"], data["representations"][:4, 0], data["actions"][:4, 0].reshape(4, -1)
    tensors = torch.tensor(h, requires_grad=True), torch.tensor(u, requires_grad=True)
    assert step(*tensors).detach().numpy() == pytest.approx(np.asarray(step(h, u)))
    assert torch.autograd.gradcheck(step, tensors)
    with pytest.raises(InputError, match="another matrix and bias for each action"):
        _ = step.matrix


@pytest.mark.parametrize("name", ["cursor that obeys", pytest.param("dials", marks=pytest.mark.slow)])
def test_the_probe_gives_states_as_they_were_given(name, tmp_path, no_report):
    data, certificate = certified(name, tmp_path)
    read, states = pickled(5, certificate.probe())(data["representations"]), data["states"]
    assert read.tolist() == states.tolist() if name == "dials" else read == pytest.approx(states, abs=0.02)
    with pytest.raises(InputError, match="takes representations of width"):
        certificate.probe()(np.zeros(3))
    with pytest.raises(InputError, match="not finite"):
        certificate.probe()(np.nan * data["representations"])


def test_a_probe_of_the_first_release_reads_its_labels():
    certificate = latentcert.load(STORED)
    states = StoredRun(STORED).bundle("loaded", None, "test").tables["observations"]["state"].to_numpy()
    assert (certificate.probe()(certificate.latents("test")).astype(str) == states).mean() == certificate.metrics[
        "probe.accuracy"
    ]


def test_a_probe_of_the_first_release_reads_numbers_in_their_own_units():
    stored = {
        "centre": np.array([1.0, 0.0]),
        "weights": np.array([[2.0, 0.0], [0.0, 3.0]]),
        "bias": np.array([5.0, 7.0]),
    }
    names = ("state_x", "state_y")
    probe = latentcert.StateProbe(names, None, None, *pooled_probe(stored, names, []))
    assert probe([[2.0, 1.0]]).tolist() == [[7.0, 10.0]]


def test_a_probe_of_the_first_release_never_reads_a_label_that_training_lacked():
    stored = {"centre": np.zeros(1), "weights": np.array([[-1.0, 1.0]]), "bias": np.full(2, -9.0), "labels": [0, 2]}
    probe = latentcert.StateProbe(("state",), None, None, *pooled_probe(stored, ["state"], ["low", "mid", "top"]))
    assert probe([[-1.0], [1.0]]).tolist() == ["low", "top"]


def test_the_chart_of_an_old_run_in_folds_is_defined_where_axes_tie_or_features_are_constant():
    corners = np.array([[1.0, 1.0, 4.0], [1.0, -1.0, 4.0], [-1.0, 1.0, 4.0], [-1.0, -1.0, 4.0]])[:, None]
    chart = latentcert.PortableChart(("q",), chart_of_all_entities(corners, basis_rank=3, chart_rank=3))
    assert chart(corners) == pytest.approx(corners[:, 0, :2])
    assert chart.decode(chart(corners)) == pytest.approx(corners)


def test_the_arrows_of_an_exact_system_end_on_the_true_steps_and_those_of_a_noisy_one_do_not(tmp_path, no_report):
    def miss(name):
        certified(name, tmp_path / name)
        exhibits = StoredRun(tmp_path / name).bundle("scored", None, "test").facts["exhibits"]
        panel = next(each for each in exhibits if each["name"] == "arrows")["panels"][0]
        starts, ends, predicted = (np.array(panel[key]) for key in ("starts", "ends", "predicted"))
        return np.linalg.norm(predicted - ends) / np.linalg.norm(ends - starts)

    assert miss("cursor that obeys") < 0.02 < 0.3 < miss("wheel with a flickering column")
