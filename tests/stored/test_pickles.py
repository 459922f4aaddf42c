"""Maps, latents and charts that users pickled under the release."""

import pickle
import pkgutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentcert
from tests.stored.cases import FIXTURES


def unpickled(name):
    """The object, the arguments that the release called it with, and what came of that."""
    with np.load(FIXTURES / "pickles" / f"{name}.npz") as file:
        arrays = dict(file)
    arguments = [arrays[key] for key in sorted(arrays) if key.startswith("argument")]
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pickle").read_bytes()), arguments, arrays


@pytest.mark.parametrize(
    ("name", "actions", "origin"),
    [
        ("discrete", ("double",), (None, "late")),
        ("discrete-composed", ("up", "double"), (None, "late")),
        ("continuous", ("all",), ("cart", "encoder")),
        ("continuous-composed", ("all", "all"), ("cart", "encoder")),
    ],
)
def test_a_pickled_map_gives_what_it_gave_and_knows_its_origin(name, actions, origin):
    action_map, (h, *components), expected = unpickled(name)
    result = action_map(h, *components)
    assert_allclose(result, expected["result"], rtol=1e-9, atol=1e-12)
    assert (action_map.actions, (result.model, result.site)) == (actions, origin)
    with pytest.raises(latentcert.InputError, match="elsewhere"):
        action_map(latentcert.Latents(h, site="elsewhere"), *components)


def test_a_pickled_map_composes_with_one_from_its_run():
    double, (h,), _ = unpickled("discrete")
    up = latentcert.load(FIXTURES / "closure-labels" / "finished").maps()["up"]
    assert_allclose(up.then(double)(h), unpickled("discrete-composed")[2]["result"], rtol=1e-9, atol=1e-12)


def test_pickled_latents_keep_their_values_and_a_map_takes_them():
    latents, _, expected = unpickled("latents")
    assert isinstance(latents, latentcert.Latents)
    assert_array_equal(latents, expected["result"], strict=True)
    action_map, (_, action), mapped = unpickled("continuous")
    assert_allclose(action_map(latents, action), mapped["result"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "case"), [("substitution-chart", "substitution-sensors"), ("execution-chart", "execution-ovens")]
)
def test_a_chart_gives_what_it_gave_from_its_pickle_and_from_its_run(name, case):
    pickled, (responses,), expected = unpickled(name)
    for chart in (pickled, latentcert.load(FIXTURES / case / "finished").chart()):
        assert_allclose(chart(responses), expected["result"], rtol=1e-9, atol=1e-12)
        assert_allclose(chart.decode(expected["result"]), expected["decoded"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "name",
    [
        "substitution.portable:PortableChart",
        "substitution.model:ResponseChart",
        "execution.chart:ResponseChart",
        "numerics.charts:Chart",
        "numerics.charts:Standardiser",
    ],
)
def test_a_class_that_pickled_charts_name_is_still_there(name):
    assert isinstance(pkgutil.resolve_name(f"latentcert.{name}"), type)
