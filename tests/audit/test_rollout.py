"""The audit of rollouts: honest runs on synthetic episodes, and forgeries whose hashes all match."""

import json
import shutil
import tracemalloc
from functools import cache, partial

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.findings import Findings
from latentcert.audit.rollout.linear import Frames, check_projection, refit_projection
from latentcert.audit.run import audit_run
from tests import families
from tests.audit.forging import bundle, caught, edit, edit_array, edit_json, edit_table, first, nudge, rewrite_all

LETTERS = np.array(list("abcde"))


def cursor(rng):
    return families.cursor(rng, obeys=True) | {"horizon": 3}


def joints(rng):
    return families.joints(rng, felt=1) | {"horizon": 3}


def sampled(rng):
    """The model is noisy, and gives NaN far from the origin."""
    data = joints(rng)
    step = data.pop("predictor")

    def model(context, actions):
        frames = families.play(step, context[:, -1], actions[:, 1:])[:, 1:]
        frames += 0.1 * np.random.standard_normal(frames.shape)
        return np.where(np.abs(frames[..., :1]) > 2.5, np.nan, frames)

    return data | {"model": model, "history": 2, "samples": 3}


def labels(rng):
    """Some of its starts repeat training windows."""
    data = families.boxed_cursor(rng, stops=True)
    cells = data["states"].astype(int) + 2
    return families.episodes(np.eye(5)[cells].reshape(120, 14, 15), data["actions"], LETTERS[cells], horizon=2)


def wide(rng):
    """Projected, and with a predictor that diverges."""
    data, lift = joints(rng), rng.standard_normal((6, 400))
    back = np.linalg.pinv(lift)

    def predictor(frames, torques):
        return np.where(frames[:, :1] > 8, np.inf, data["predictor"]((frames - 3) @ back, torques) @ lift + 3)

    return data | {"representations": data["states"] @ lift + 3, "predictor": predictor, "history": 3}


def sites(rng):
    data = cursor(rng)
    return data | {"representations": {"few": data["representations"][..., :2], "whole": data["representations"]}}


def unseen_action(rng):
    data = cursor(rng)
    actions = np.column_stack([np.full(120, None), data["actions"].astype(str)])
    actions[100:, 5] = "new"
    table = pl.DataFrame(
        {
            "episode": np.arange(120).repeat(13),
            "step": np.tile(np.arange(13), 120),
            "action": actions.ravel().tolist(),
            "state_x": data["states"][..., 0].ravel(),
            "split": np.repeat(["train", "dev", "test"], [72 * 13, 24 * 13, 24 * 13]),
        }
    )
    return {"observations": table, "representations": data["representations"].reshape(-1, 20), "history": 2}


def only_repeats(rng):
    """The state is the last key."""
    keys = rng.integers(2, size=(120, 13))
    return families.episodes(np.eye(2)[keys], keys[:, 1:], LETTERS[keys], horizon=2)


def long(rng):
    """More steps than `missed_step` judges, with a motor that the predictor ignores."""
    torques = rng.standard_normal((60, 30, 3))
    data = families.joints(rng, felt=[1, 1, 0])
    states = families.play(families.joints(rng, felt=1)["predictor"], data["states"][:60, 0], torques)
    return data | families.episodes(states, torques, states, horizon=20)


def seesaw(rng):
    """The state is back at its start after every even step. The model is wrong at the fifth alone."""
    states = rng.standard_normal((120, 1, 2)) * (-1.0) ** np.arange(10)[:, None]

    def model(context, actions):
        return context[:, -1:] * np.array([-1, 1, -1, 1, 1, 1, -1])[: actions.shape[1], None]

    return families.episodes(states, rng.integers(2, size=(120, 9)), states, horizon=7, model=model)


STUDIES = {
    "discrete": cursor,
    "continuous": lambda rng: families.coasting(rng) | {"history": 3, "horizon": 3},
    "deaf": partial(families.double_well, felt=0.0),
    "sampled": sampled,
    "readout": lambda rng: joints(rng) | {"predictor": None, "readout": lambda frames: frames},
    "labels": labels,
    "stateless": lambda rng: cursor(rng) | {"states": None},
    "wide": wide,
    "sites": sites,
    "unseen_action": unseen_action,
    "only_repeats": only_repeats,
    "forgetful": lambda rng: families.cursor_and_goal(rng, kept=0.5) | {"horizon": 3},
    "just_enough_units": lambda rng: STUDIES["forgetful"](rng) | {"gates": {"min_units": 24}},
    "too_few_units": lambda rng: STUDIES["forgetful"](rng) | {"gates": {"min_units": 25}},
    "seesaw": seesaw,
    "long": long,
    "sealed": lambda rng: cursor(rng) | {"unseal": "never"},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(name):
        out = tmp_path_factory.mktemp(name) / "run"
        latentcert.certify_rollout(**STUDIES[name](np.random.default_rng(0)), out=out, protocol={"diagnostics": []})
        return out

    return make


@pytest.fixture
def fresh(made, no_report, tmp_path):
    """A run by name, where a test may spoil it."""
    return lambda name: shutil.copytree(made(name), tmp_path / name)


def certificate(run):
    return json.loads((run / "certificate.json").read_text())


@pytest.mark.parametrize(
    ("name", "verdict", "metric"),
    [
        ("discrete", "SUPPORTED", "reach"),
        ("continuous", "SUPPORTED", "reach"),
        ("deaf", "NOT_SUPPORTED", "missed"),
        ("sampled", "NOT_SUPPORTED", "diverged.1"),
        ("readout", "SUPPORTED", "reach"),
        ("labels", "SUPPORTED", "left_out.repeats"),
        ("stateless", "UNTESTABLE", "choice.3"),
        ("wide", "NOT_SUPPORTED", "diverged.3"),
        ("sites", "SUPPORTED", "reach"),
        ("unseen_action", "UNTESTABLE", "starts"),
        ("only_repeats", "UNTESTABLE", "last_action.accuracy"),
        ("forgetful", "NOT_SUPPORTED", "kept"),
        ("long", "NOT_SUPPORTED", "missed_step"),
        ("sealed", "NOT_TESTED", "dev.rollout"),
    ],
)
def test_an_honest_run_passes(fresh, name, verdict, metric):
    """The verdict and the metric show that the run took the branch that it is there for."""
    run = fresh(name)
    rewrite_all(run)
    audit, stored = audit_run(run), certificate(run)
    assert audit.faults == []
    assert audit.recomputed == pytest.approx(stored["metrics"], rel=1e-7, abs=1e-9)
    assert stored["claims"]["rollout"]["verdict"] == verdict
    assert audit.recomputed[metric] > 0


@pytest.mark.parametrize(("name", "judged"), [("just_enough_units", True), ("too_few_units", False)])
def test_kept_needs_enough_units(fresh, name, judged):
    run = fresh(name)
    audit, claim = audit_run(run), certificate(run)["claims"]["state_change"]
    assert audit.faults == []
    assert ("kept" in audit.recomputed) == judged
    assert claim["verdict"] == ("NOT_SUPPORTED" if judged else "UNTESTABLE")


def test_only_a_step_that_fails_ends_the_reach(fresh):
    audit = audit_run(fresh("seesaw"))
    assert audit.faults == []
    judged = {step: audit.recomputed[name] for step in range(1, 8) if (name := f"captured.{step}") in audit.recomputed}
    assert {step: value >= 0.5 for step, value in judged.items()} == {1: True, 3: True, 5: False, 7: True}
    assert audit.recomputed["reach"] == 3


@pytest.mark.slow
def test_a_sweep_of_the_pendulum_passes(tmp_path, no_report):
    path = tmp_path / "study.toml"
    path.write_text(
        'certificate = "rollout"\n[source]\nkind = "pendulum"\nepisodes = 10\nsteps = 14\n'
        '[[sweep]]\n"protocol.history" = [1, 2]\n'
    )
    latentcert.run(path, tmp_path / "run")
    audit = audit_run(tmp_path / "run")
    assert audit.faults == []
    assert "Cells of the sweep that agree with the certificate: 2." in audit.verified


@pytest.mark.parametrize(("name", "trusted"), [("discrete", []), ("sampled", ["model"]), ("readout", ["readout"])])
def test_it_says_what_it_took_as_stored(fresh, name, trusted):
    said = " ".join(audit_run(fresh(name)).not_verified)
    assert [word for word in ("model", "readout") if f"user's {word}" in said] == trusted


@pytest.mark.parametrize(
    ("name", "array", "change", "word"),
    [
        ("discrete", "map/2/right", nudge, "map 2"),
        ("continuous", "map/0/right", nudge, "map 0"),
        ("continuous", "actions/gain", nudge, "actions/gain"),
        ("discrete", "probe/reader/weights", nudge, "the reader"),
        ("labels", "probe/true/weights", nudge, "the true probe"),
        ("labels", "probe/reader/bias", lambda bias: bias[:-1], "the reader"),
        ("sampled", "probe/permuted/weights", nudge, "the permuted probe"),
        ("sampled", "predicted/windows", nudge, "predicted/windows"),
        ("wide", "frames/axes", lambda axes: np.ascontiguousarray(axes[:, ::-1]), "frames/axes"),
        ("wide", "frames/mean", nudge, "frames/mean"),
        ("discrete", "map/0/left", lambda left: left[1:], "malformed"),
    ],
)
def test_a_changed_fit(fresh, name, array, change, word):
    run = fresh(name)
    edit_array(bundle(run, "fitted"), array, change)
    rewrite_all(run)
    assert caught(run, "fitted/", word)


@pytest.mark.parametrize(
    ("name", "keys", "new", "word"),
    [
        ("discrete", ["map_penalties", 0], 10.0, "dev selects"),
        ("discrete", ["probe_penalties", "reader", 0], 10.0, "dev selects"),
        ("discrete", ["scale"], nudge, "scale"),
        ("discrete", ["sizes", "displacement"], nudge, "displacement"),
        ("sites", ["site"], "few", "the rule gives"),
    ],
)
def test_a_changed_choice(fresh, name, keys, new, word):
    run = fresh(name)
    edit(bundle(run, "fitted") / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)
    assert caught(run, "fitted/", word)


@pytest.mark.parametrize(
    ("name", "table", "change"),
    [
        ("discrete", "steps", first("read_0", nudge)),
        ("discrete", "steps", first("error", nudge)),
        ("discrete", "steps", first("diverged", lambda diverged: ~diverged)),
        ("continuous", "steps", first("matched_read_1", nudge)),
        ("labels", "steps", first("read_0", lambda label: (label + 1) % 5)),
        ("discrete", "starts", first("matched_row", lambda row: row + 1)),
        ("discrete", "steps", first("surprise_0", nudge)),
        ("continuous", "steps", lambda table: table.with_columns(pl.col("surprise_1").first().over("start"))),
        ("labels", "starts", lambda table: table[1:]),
        ("discrete", "probe", first("read_0", nudge)),
        ("discrete", "overlap", first("neighbours", nudge)),
        ("discrete", "overlap", first("unit", lambda unit: unit + 1)),
        ("discrete", "choices", first("choice", lambda choice: choice / 2)),
        ("deaf", "steps", first("read_0", nudge)),
        ("deaf", "choices", first("choice", lambda _: 0.9)),
        ("sampled", "steps", lambda table: table.with_columns(diverged=False)),
        ("sampled", "steps", lambda table: table.drop("matched_read_0")),
        ("readout", "steps", first("staying", nudge)),
        ("sealed", "dev/steps", first("read_0", nudge)),
    ],
)
def test_a_changed_row(fresh, name, table, change):
    run = fresh(name)
    edit_table(bundle(run, "scored", "development" if name == "sealed" else "test"), table, change)
    rewrite_all(run)
    assert caught(run, "evidence/", f"table {table}")


def test_changed_frames_of_a_model(fresh):
    run = fresh("sampled")
    edit_array(bundle(run, "scored", "test"), "predicted/frames", nudge)
    rewrite_all(run)
    assert caught(run, "table steps", "column error")
    assert caught(run, "table steps", "column read_0")


@pytest.mark.parametrize(
    ("name", "metric", "value"),
    [
        ("discrete", "reach", 2.0),
        ("sampled", "reach", 3.0),
        ("sampled", "latent_error.1", 0.1),
        ("deaf", "effect", 1.0),
        ("discrete", "choice", nudge),
        ("discrete", "throughout", nudge),
        ("forgetful", "kept", nudge),
        ("long", "missed_step", nudge),
        ("unseen_action", "reach", 10.0),
        ("labels", "left_out.repeats", 0.0),
        ("sealed", "dev.rollout", 0.0),
    ],
)
def test_a_metric_changed_in_both_the_evidence_and_the_certificate(fresh, name, metric, value):
    run = fresh(name)
    evidence = bundle(run, "scored", "development" if name == "sealed" else "test")
    edit(evidence / "bundle.json", ["facts", "metrics", metric], value)
    edit(run / "certificate.json", ["metrics", metric], value)
    rewrite_all(run)
    assert caught(run, evidence.name, f"metric {metric} ")


@pytest.mark.parametrize(
    ("name", "keys", "new", "word"),
    [
        ("deaf", ["claims", "rollout", "verdict"], "SUPPORTED", "verdict of rollout"),
        ("unseen_action", ["claims", "state_change", "verdict"], "SUPPORTED", "verdict of state_change"),
        ("only_repeats", ["caveats"], {}, "caveats"),
    ],
)
def test_a_changed_certificate(fresh, name, keys, new, word):
    run = fresh(name)
    edit(run / "certificate.json", keys, new)
    rewrite_all(run)
    assert caught(run, "certificate.json", word)


@pytest.mark.parametrize(
    ("name", "claim", "check", "change", "word"),
    [
        ("deaf", "action_effect", "effect", None, "is missing"),
        ("long", "action_effect", "missed_step", None, "is missing"),
        ("long", "action_effect", "missed_step", {"value": 0.1, "passed": True}, "is 0.1, recomputed"),
        ("discrete", "state_change", "throughout", None, "is missing"),
        ("discrete", "state_change", "throughout", {"interval": [0.9, 1.0]}, "has the interval"),
        ("forgetful", "state_change", "kept", None, "is missing"),
        ("forgetful", "state_change", "kept", {"value": 0.9, "passed": True}, "is 0.9, recomputed"),
    ],
)
def test_a_dropped_or_changed_check(fresh, name, claim, check, change, word):
    def forged(checks):
        others = [each for each in checks if each["name"] != check]
        return others + [each | change for each in checks if change and each["name"] == check]

    run = fresh(name)
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "checks", claim], forged)
    rewrite_all(run)
    assert caught(run, "evidence/", f"check {check} ", f"of {claim}", word)


def test_a_readout_is_clipped_on_true_frames_too(fresh):
    run = fresh("readout")
    edit_table(bundle(run, "scored", "test"), "steps", first("true_read_0", lambda _: 2e6))
    rewrite_all(run)
    assert caught(run, "table steps", "true_read do not hold readings")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "subject", "kind"), [("fitted", "", "arrays"), ("scored", "test", "tables"), ("scored", "test", "arrays")]
)
def test_whatever_a_bundle_lacks_is_a_fault_that_names_it(fresh, event, subject, kind):
    run = fresh("sampled")
    index = bundle(run, event, subject) / "bundle.json"
    whole = index.read_text()
    for name in json.loads(whole)[kind]:
        edit_json(index, lambda value, name=name: value[kind].pop(name))
        rewrite_all(run)
        assert caught(run, index.parent.name), name
        index.write_text(whole)


def test_wide_frames_are_never_all_in_memory(monkeypatch):
    monkeypatch.setattr("latentcert.checks.arrays._BLOCK_VALUES", 2**16)
    rng = np.random.default_rng(0)
    site = rng.integers(-9, 9, (300, 4), np.int8) @ rng.integers(-2, 3, (4, 30_000), np.int8)
    found = Findings()
    tracemalloc.start()
    try:
        projection = check_projection(site, 1, vars(refit_projection(site, 1)), found)
        scores = Frames(site, projection)[np.arange(300)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.faults, scores.shape) == ([], (300, 4))
    assert peak < site.nbytes
