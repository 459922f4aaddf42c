"""The rules on the state that closure and rollout share, each on synthetic episodes where it decides a check."""

import json
import shutil
from functools import cache, partial

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests import families
from tests.audit.forging import bundle, caught, double, edit, facts, nudge, rewrite_all

pytestmark = pytest.mark.slow

PREFIX = {"closure": "one_step.", "rollout": ""}
CHANGE = {"closure": ("one_step", "guard_change"), "rollout": ("state_change", "change")}
EFFECT = {"closure": ("one_step", "guard_effect"), "rollout": ("action_effect", "effect")}


def strange_weather(rng):
    """The latent lacks the weather, and half of the test rows have one that training never saw."""
    data = families.cursor(rng, obeys=True)
    weather = rng.choice(["dry", "wet"], (120, 13))
    weather[96:, ::2] = "icy"
    table = pl.DataFrame(
        {
            "episode": np.arange(120).repeat(13),
            "step": np.tile(np.arange(13), 120),
            "action": np.column_stack([np.full(120, None), data["actions"].astype(str)]).ravel().tolist(),
            "state_weather": weather.ravel(),
            "state_x": data["states"][..., 0].ravel(),
            "split": np.repeat(["train", "dev", "test"], [72 * 13, 24 * 13, 24 * 13]),
        }
    )
    return {"observations": table, "representations": data["representations"].reshape(-1, 20)}


STUDIES = {
    "jitter": partial(families.cursor_and_goal, jitter=1e-4),
    "policy": lambda rng: families.regulated_spring(rng, force=0.4, exploration=0.25) | {"gates": {"overlap": 0.55}},
    "foretold": partial(families.passenger, noise=0.0),
    "weather": strange_weather,
}


@pytest.fixture(params=list(PREFIX))
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(kind, name):
        out, certify = tmp_path_factory.mktemp(name) / "run", getattr(latentcert, f"certify_{kind}")
        protocol = {"diagnostics": []} | ({"horizon": 2} if kind == "rollout" else {})
        certify(**STUDIES[name](np.random.default_rng(0)), out=out, protocol=protocol)
        assert audit_run(out).faults == []
        return out

    return make


@pytest.fixture
def fresh(made, kind, no_report, tmp_path):
    """A run that has passed the audit, where a test may spoil it."""
    return lambda name: shutil.copytree(made(kind, name), tmp_path / name)


def metrics(run, kind):
    stored = json.loads((run / "certificate.json").read_text())["metrics"]
    return {name.removeprefix(PREFIX[kind]): value for name, value in stored.items()}


def forge(run, keys, new):
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)


def test_a_change_that_is_only_noise_has_no_check(fresh, kind):
    run, (claim, name) = fresh("jitter"), CHANGE[kind]
    stored = [check for check in facts(bundle(run, "scored", "test"))["checks"][claim] if check["name"] == name]
    assert sorted(check["scope"]["variable"] for check in stored) == ["state_0", "state_1", "state_2"]
    added = stored[0] | {"scope": stored[0]["scope"] | {"variable": "state_3"}}
    forge(run, ["checks", claim], lambda checks: [*checks, added])
    assert caught(run, "state_3", "is not one that the auditor makes")


def test_a_change_that_is_shown_by_luck_has_a_stand_in(tmp_path):
    """The block's *shown* is over its gate, and the low end of its interval is under it."""
    run, study = tmp_path / "run", families.FAMILIES["encoder blind to the block"].make(np.random.default_rng(1033))
    latentcert.certify_closure(**study, out=run, seed=1033, protocol={"diagnostics": []})
    assert audit_run(run).faults == []


@pytest.mark.parametrize(
    ("study", "ample", "scant", "gate"),
    [("policy", "overlap", "overlap.low", 0.55), ("foretold", "overlap.low", "unforetold", 0.01)],
)
def test_an_effect_that_cannot_be_told_is_not_passed(fresh, kind, study, ample, scant, gate):
    run, (claim, name) = fresh(study), EFFECT[kind]
    assert metrics(run, kind)[scant] < gate < metrics(run, kind)[ample]
    passed = {"value": 1.0, "op": ">=", "threshold": 0.5, "scope": {"bound": "lower"}, "passed": True}
    forge(run, ["checks", claim], lambda checks: [each | passed if each["name"] == name else each for each in checks])
    assert caught(run, f"check {name} of {claim} is missing")


@pytest.mark.parametrize("metric", ["overlap.low", "unforetold"])
def test_a_changed_figure_of_overlap(fresh, kind, metric):
    run = fresh("policy")
    forge(run, ["metrics", PREFIX[kind] + metric], double if metric == "overlap.low" else nudge)
    assert caught(run, "evidence/", f"{metric} is", "recomputed as")


def test_a_variable_with_a_stand_in_does_not_count_in_the_accuracy(fresh, kind):
    run = fresh("weather")
    stored = metrics(run, kind)
    assert stored["probe.state_weather"] < stored["probe.state_x"] == stored["probe.accuracy"]
    forge(run, ["metrics", "probe.accuracy"], stored["probe.state_weather"])
    assert caught(run, "evidence/", "metric probe.accuracy ")
