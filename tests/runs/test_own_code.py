"""A run folder answers only for the predictor, compiler or executor that it judged."""

import contextlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import latentcert
from latentcert import IntegrityError
from latentcert.audit.run import audit_run
from latentcert.inputs.calling import same_answers
from latentcert.runs.pipeline import Pipeline
from tests import sensors
from tests.stored import cases, scripts

pytestmark = pytest.mark.usefixtures("no_report")
EDITED = "holds a different study: the {}"
CEILING = 9.0


def with_compiler(compiler, out, **options):
    return latentcert.certify_substitution(
        sensors.shared_latent(np.random.default_rng(0)), compiler=compiler, out=out, **options
    )


def clipping(floor, power=1):
    def features(x):
        return np.clip(x, floor, CEILING) ** power

    return make_pipeline(FunctionTransformer(features), Ridge())


def test_an_edited_closure_or_global_is_another_study(tmp_path, monkeypatch):
    first = with_compiler(clipping(-9), tmp_path)
    assert with_compiler(clipping(-9), tmp_path).model_dump() == first.model_dump()
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        with_compiler(clipping(-9, power=3), tmp_path)
    monkeypatch.setitem(globals(), "CEILING", 0.5)
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        with_compiler(clipping(-9), tmp_path)


def test_an_edited_compiler_in_a_new_folder_is_a_second_look(tmp_path):
    assert with_compiler(clipping(-9), tmp_path / "a").standing == "first_look"
    assert with_compiler(clipping(0), tmp_path / "b").standing == "outcome_aware"


@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_method_is_refused(tmp_path, monkeypatch, finished):
    with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
        if not finished:
            patch.setattr("latentcert.runs.pipeline.record_look", lambda *_: 1 / 0)
        with_compiler(scripts.Shrunk(), tmp_path)
    before = cases.contents(tmp_path)
    monkeypatch.setattr(scripts.Shrunk, "predict", lambda self, x: np.tanh(x) @ self.weights_)
    with pytest.raises(IntegrityError, match=EDITED.format("compiler")):
        with_compiler(scripts.Shrunk(), tmp_path)
    assert cases.contents(tmp_path) == before


SCRIPT = """
import sys
import latentcert.report.files
from tests.runs.test_own_code import clipping, with_compiler
latentcert.report.files.report_files = lambda *_: {"report.html": ""}
print(with_compiler(clipping(-9), sys.argv[1]).model_dump_json())
"""


@pytest.mark.slow
def test_an_unchanged_script_gives_its_stored_certificate_in_a_new_process(tmp_path):
    first, before = with_compiler(clipping(-9), tmp_path), cases.contents(tmp_path)
    root = Path(__file__).parents[2]
    again = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=root, capture_output=True, check=True)
    assert latentcert.Certificate.model_validate_json(again.stdout).model_dump() == first.model_dump()
    assert cases.contents(tmp_path) == before


def test_a_compiler_that_answers_differently_each_time_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    noisy = make_pipeline(FunctionTransformer(lambda x: x + rng.normal(0, 0.1, x.shape)), Ridge())
    with pytest.raises(IntegrityError, match="answers differently"):
        with_compiler(noisy, tmp_path)


@pytest.mark.parametrize("everywhere", [True, False], ids=["everywhere", "only off the training rows"])
def test_an_edited_predictor_is_another_study(tmp_path, everywhere):
    out = scripts.closure_predictor(cases.FIXTURES / "closure-predictor" / "inputs", out=tmp_path).path
    trained = {row.tobytes() for row in np.asarray(latentcert.load(out).latents("train"), np.float64)}

    def predictor(h, action):
        edited = [everywhere or row.tobytes() not in trained for row in h.astype(np.float64)]
        return np.where(np.array(edited)[:, None], h, np.roll(h, action, axis=1))

    with np.load(cases.FIXTURES / "closure-predictor" / "inputs" / "episodes.npz") as episodes:
        given = {"actions": episodes["actions"], "states": episodes["states"], "predictor": predictor}
        with pytest.raises(IntegrityError, match=EDITED.format("predictor or" if everywhere else "predictor no")):
            latentcert.certify_closure(episodes["latents"], **given, out=out)


def test_a_large_constant_coordinate_hides_no_edit():
    steps = 0.1 * np.random.default_rng(0).standard_normal((50, 3))
    answers = np.column_stack([steps, np.full(50, 1e4)])
    assert same_answers(answers * (1 + 2e-7) + 1e-3, answers)
    assert not same_answers(answers * [0, 0, 0, 1], answers)


@pytest.mark.slow
def test_an_edited_executor_is_another_study(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    run = partial(scripts.execution_executor, cases.FIXTURES / "execution-executor" / "inputs", out=tmp_path)
    assert run().model_dump() == run().model_dump()
    call = scripts.Bilinear.__call__
    for everywhere, words in ((True, "executor or"), (False, "executor no")):

        def edited(self, observation, action, theta, everywhere=everywhere):
            # No training entity has θ = 0, so the digest misses an edit there.
            return call(self, observation, action, theta) + (everywhere | ~theta.any(axis=1))[:, None]

        monkeypatch.setattr(scripts.Bilinear, "__call__", edited)
        with pytest.raises(IntegrityError, match=EDITED.format(words)):
            run()


MOVES = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1], [2, 2]])


def walkers(rare=0.15):
    """Points that take one of four moves, and seldom a fifth."""
    rng = np.random.default_rng(0)
    actions = rng.integers(4, size=(100, 12))
    actions[rng.random(100) < rare, 7] = 4
    states = np.cumsum(np.concatenate([3 * rng.normal(size=(100, 1, 2)), MOVES[actions]], axis=1), axis=1)
    return {"representations": states, "actions": actions, "states": states, "horizon": 3}


def exact(context, actions):
    return context[:, -1:] + np.cumsum(MOVES[actions], axis=1)


def lost_on_the_rare_move(context, actions):
    return np.where((actions == 4)[..., None], np.nan, exact(context, actions))


def in_test_episodes_alone(data, tmp_path):
    """A model that is exact but for the starts of a few test episodes, which no sample of training rows can show."""
    held = latentcert.certify_rollout(**data, record=False, out=tmp_path / "splits").latents("test")[20:150, 0]
    return lambda context, actions: np.where(np.isin(context[:, -1:, :1], held), np.nan, exact(context, actions))


def clipped(latents):
    return np.clip(latents, -30, 30)


@pytest.mark.parametrize(
    ("first", "edited"),
    [
        ({"model": exact, "readout": clipped}, {"model": exact, "readout": np.array}),
        ({"readout": clipped}, {"readout": np.array}),
        ({"model": exact, "readout": np.array}, {"model": lost_on_the_rare_move, "readout": np.array}),
    ],
    ids=["a clip that true frames never meet", "the same without a model", "NaN for a rare action"],
)
def test_an_edit_to_a_model_or_readout_is_another_study_with_another_digest(first, edited, tmp_path):
    data = walkers()
    made = latentcert.certify_rollout(**data, **first, out=tmp_path / "a")
    with pytest.raises(IntegrityError, match=EDITED.format("model or readout")):
        latentcert.certify_rollout(**data, **edited, out=tmp_path / "a")
    other = latentcert.certify_rollout(**data, **edited, out=tmp_path / "b")
    assert (made.standing, other.standing, other.digest == made.digest) == ("first_look", "outcome_aware", False)


@pytest.mark.slow
def test_an_edit_that_shows_only_on_test_rows_is_refused_and_is_no_first_look(tmp_path):
    data = walkers()
    edited = in_test_episodes_alone(data, tmp_path)
    made = latentcert.certify_rollout(**data, model=exact, out=tmp_path / "a")
    with pytest.raises(IntegrityError, match="no longer gives the answers stored there"):
        latentcert.certify_rollout(**data, model=edited, out=tmp_path / "a")
    other = latentcert.certify_rollout(**data, model=edited, out=tmp_path / "b")
    assert (made.verdict, made.standing) == ("SUPPORTED", "first_look")
    assert (other.verdict, other.standing) == ("NOT_SUPPORTED", "outcome_aware")
    assert audit_run(other.path).faults == []
    assert latentcert.certify_rollout(**data, model=exact, out=tmp_path / "c").standing == "first_look"


@pytest.mark.parametrize("certify", [latentcert.certify_closure, latentcert.certify_rollout])
@pytest.mark.parametrize("stopped_at", ["judge", "write"])
def test_a_run_resumes_on_a_processor_whose_last_digits_differ(certify, stopped_at, tmp_path, monkeypatch):
    data = {key: value for key, value in walkers(rare=0).items() if key != "horizon"}

    def predictor(drift):
        return lambda h, action: (h + MOVES[action]) * (1 + drift * np.cos(1e3 * h))

    real = getattr(Pipeline, stopped_at)

    def interrupted(self, *arguments):
        if arguments[0] != "development":
            raise KeyboardInterrupt
        real(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pipeline, stopped_at, interrupted)
        certify(**data, predictor=predictor(0), out=tmp_path)
    digest = json.loads((tmp_path / "frozen.json").read_text())["digest"]
    resumed = certify(**data, predictor=predictor(2e-7), out=tmp_path)
    assert (resumed.verdict, resumed.standing, resumed.digest) == ("SUPPORTED", "first_look", digest)
    assert certify(**data, predictor=predictor(-2e-7), out=tmp_path) == resumed
    assert audit_run(tmp_path).faults == []
    with pytest.raises(IntegrityError, match="a different study"):
        certify(**data, predictor=predictor(0.01), out=tmp_path)
