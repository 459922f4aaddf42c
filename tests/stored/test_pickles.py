"""Every pickle that an earlier release made still opens, and a new pickle names nothing private."""

import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentcert
from latentcert.stored.pickles import OLD_MODULES
from tests.stored.answers import FIXTURES, finished_runs

FIRST = FIXTURES / "format-1" / "pickles"
PICKLES = sorted(FIXTURES.rglob("*.pickle"))
CLOSE = {"rtol": 1e-9, "atol": 1e-12}

every_pickle = pytest.mark.parametrize("file", PICKLES, ids=lambda file: str(file.relative_to(FIXTURES)))


def opened(file):
    return pickle.loads(file.read_bytes())


def recorded_call(file):
    """The arguments that the release called the pickled object with, and all the arrays recorded beside it."""
    with np.load(file.with_suffix(".npz")) as stored:
        arrays = dict(stored)
    return [arrays[key] for key in sorted(arrays) if key.startswith("argument")], arrays


def modules_named(value):
    """The modules of latentcert that a pickle of the value names. Protocol 3 spells each out beside its class."""
    found = (name for code, name, _ in pickletools.genops(pickle.dumps(value, 3)) if code.name == "GLOBAL")
    return {name.split()[0] for name in found if name.startswith("latentcert")}


def as_json(value):
    """Plain JSON, without the fields that a check has gained since it was pickled."""

    def fields(record):
        unset = isinstance(record, latentcert.Check)
        return record.model_dump(exclude_unset=unset) if hasattr(record, "model_dump") else str(record)

    return json.loads(json.dumps(value, default=fields))


def assert_gives_what_it_gave(value, file):
    if file.with_suffix(".json").exists():
        assert_has_what_it_had(value, json.loads(file.with_suffix(".json").read_bytes()))
    if not file.with_suffix(".npz").exists():
        return
    arguments, expected = recorded_call(file)
    if not callable(value):
        assert_array_equal(value[1] if isinstance(value, tuple) else value, expected["result"], strict=True)
    elif expected["result"].dtype.kind == "f":
        assert_allclose(value(*arguments), expected["result"], **CLOSE)
    else:
        assert_array_equal(value(*arguments), expected["result"], strict=True)
    for name in expected.keys() & {"matrix", "bias"}:
        assert_allclose(getattr(value, name), expected[name], **CLOSE)
    if "decoded" in expected:
        assert_allclose(value.decode(expected["result"]), expected["decoded"], **CLOSE)


def assert_has_what_it_had(value, recorded):
    assert type(value).__name__ == recorded["type"]
    assert as_json({name: getattr(value, name) for name in recorded["attributes"]}) == recorded["attributes"]
    if "verdicts" in recorded:
        assert {name: claim.verdict for name, claim in value.claims.items()} == recorded["verdicts"]
    # The other reprs list fields, which have grown, or showed a chart's private classes.
    if recorded["type"] in ("Map", "StateProbe", "Score", "Verdict", "InputError", "IntegrityError", "Table"):
        assert (repr(value), str(value)) == (recorded["repr"], recorded["str"])
    if recorded["type"] == "Certificate":
        assert repr(value) == f"{recorded['repr'][:-1]} Judged by {value.judged_by}.>"


@every_pickle
def test_an_old_pickle_gives_what_it_gave_and_so_does_a_new_pickle_of_it(file):
    value = opened(file)
    assert_gives_what_it_gave(value, file)
    assert_gives_what_it_gave(pickle.loads(pickle.dumps(value)), file)
    assert modules_named(value) <= {"latentcert"}
    if type(value).__module__.startswith("latentcert"):
        assert type(value) is getattr(latentcert, type(value).__name__)


def first_module(file):
    texts = (text for _, text, _ in pickletools.genops(file.read_bytes()) if isinstance(text, str))
    return next((text for text in texts if text.startswith("latentcert.")), None)


# Only the first module that a pickle names is imported before `latentcert` itself is, so one pickle stands for each.
FIRST_MODULES = {first_module(file): file for file in PICKLES if first_module(file)}


@pytest.mark.parametrize(
    "module",
    [pytest.param(name, marks=[] if "closure" in name else pytest.mark.slow) for name in sorted(FIRST_MODULES)],
)
def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing(module):
    script = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    done = subprocess.run([sys.executable, "-c", script, FIRST_MODULES[module]], capture_output=True, text=True)
    assert (done.stderr, done.stdout.strip()) == ("", type(opened(FIRST_MODULES[module])).__name__)


@pytest.mark.parametrize(
    ("file", "release", "method_version"),
    [
        ("0.1.0-pickles/certificate-closure", "0.1.0", 1),
        ("0.2.0/pickles/certificate-version-1", "0.2.0", 1),
        ("0.2.0/pickles/certificate-rollout", "0.2.0", 2),
    ],
)
def test_a_pickled_certificate_names_its_release_and_has_todays_fields(file, release, method_version):
    certificate = opened(FIXTURES / f"{file}.pickle")
    assert (certificate.release, certificate.method_version) == (release, method_version)
    assert f"Judged by: latentcert {release}" in str(certificate)
    assert vars(certificate).keys() == latentcert.Certificate.model_fields.keys()
    assert certificate.claims["informative"].checks[0].model_dump().keys() == latentcert.Check.model_fields.keys()


@pytest.mark.parametrize(
    ("name", "actions", "origin"),
    [
        ("discrete", ("double",), (None, "late")),
        ("discrete-composed", ("up", "double"), (None, "late")),
        ("continuous", ("all",), ("cart", "encoder")),
        ("continuous-composed", ("all", "all"), ("cart", "encoder")),
    ],
)
def test_a_pickled_map_knows_its_origin(name, actions, origin):
    action_map, ((h, *components), _) = opened(FIRST / f"{name}.pickle"), recorded_call(FIRST / name)
    result = action_map(h, *components)
    assert (action_map.actions, (result.model, result.site)) == (actions, origin)
    with pytest.raises(latentcert.InputError, match="elsewhere"):
        action_map(latentcert.Latents(h, site="elsewhere"), *components)


def test_a_pickled_map_composes_with_one_from_its_run():
    (h,), expected = recorded_call(FIRST / "discrete-composed")
    up = latentcert.load(finished_runs()["0.1.0-closure-labels"]).maps()["up"]
    assert_allclose(up.then(opened(FIRST / "discrete.pickle"))(h), expected["result"], **CLOSE)


def test_a_pickled_map_takes_pickled_latents():
    (_, action), expected = recorded_call(FIRST / "continuous")
    moved = opened(FIRST / "continuous.pickle")(opened(FIRST / "latents.pickle"), action)
    assert_allclose(moved, expected["result"], **CLOSE)


@pytest.mark.parametrize(
    ("name", "case"), [("substitution-chart", "substitution-sensors"), ("execution-chart", "execution-ovens")]
)
def test_a_runs_chart_gives_what_its_pickled_chart_gave(name, case):
    assert_gives_what_it_gave(latentcert.load(finished_runs()[f"0.1.0-{case}"]).chart(), FIRST / name)


def test_a_new_pickle_of_anything_that_a_user_can_hold_names_only_the_package():
    runs = {name.removeprefix("0.2.0-"): latentcert.load(run) for name, run in finished_runs().items()}
    sweep, subspace = runs["closure-sweep"], runs["closure-subspace"]
    rng = np.random.default_rng(0)
    held = [
        *runs.values(),
        *(subspace.maps(), subspace.probe(), subspace.latents(), runs["closure-continuous"].maps()),
        *(runs["substitution-folds"].chart(), runs["execution-history"].chart()),
        latentcert.compare([sweep, subspace]),
        latentcert.score_closure(rng.standard_normal((30, 4, 3)), actions=rng.integers(2, size=(30, 3))),
        *(latentcert.InputError("bad"), latentcert.IntegrityError("altered")),
        latentcert.Event(status="OBSERVED", meaning="It learned.", time=1.0, replicates={}),
    ]
    assert modules_named(held) == {"latentcert"}
    assert [type(each) for each in pickle.loads(pickle.dumps(held))] == [type(each) for each in held]


def test_no_real_module_has_the_name_of_an_old_one():
    source = Path(latentcert.__file__).parent
    places = [source.joinpath(*name.split(".")) for name in OLD_MODULES]
    assert [place for place in places if place.with_suffix(".py").exists() or (place / "__init__.py").exists()] == []
