"""A study that an earlier release wrote, froze or finished is judged by today's rules, and loses nothing."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import latentcert
from latentcert import InputError, IntegrityError
from latentcert.audit.run import audit_run
from latentcert.checks.arrays import Bundle
from latentcert.runs.studies import find_method
from latentcert.stored.digests import bundle_digest
from latentcert.stored.studies import earlier_part_digest
from tests.stored import scripts, scripts_0_2_0
from tests.stored.cases import contents, copied

pytestmark = pytest.mark.usefixtures("no_report")

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCRIPTS = {"format-1": scripts, "0.2.0": scripts_0_2_0}
QUICK = ("closure-predictor", "rollout-model", "substitution-compiler", "closure-version-1")
LABELS = FIXTURES / "0.2.0" / "closure-labels"
BELIEFS = ("fusion_closure", "ordered_execution", "off_diagonal", "execution")
ORACLE = ("oracle_development", "oracle_execution", "attribute_access")
JUDGED_OTHERWISE = {
    "closure-prompts": {"closure": "UNTESTABLE"},  # The last action alone decides its state.
    # Ten updates of a GRU lose to kernel ridge. Twelve entities leave the probe's interval across its gate.
    "execution-executor": dict.fromkeys(BELIEFS, "SUPPORTED") | {"attribute_access": "UNTESTABLE"},
    "execution-history": dict.fromkeys(BELIEFS + ORACLE, "SUPPORTED"),  # A state-space executor beats the network.
    "substitution-categories": dict.fromkeys(["within_category", "substitution"], "UNTESTABLE"),  # A hollow pair.
}
# Every case is finished in place. Judging beside a folder differs only by these: own code, sweeps and sealed parts.
BESIDE = ("labels", "predictor", "model", "compiler", "executor", "sweep", "sealed", "version-1", "folds")


def stored(*stages, cases=""):
    """Each fixture at these stages whose inputs were kept, and whose name ends in one of `cases`."""
    runs = sorted(run for stage in stages for run in FIXTURES.glob(f"*/*/{stage}") if (run.parent / "inputs").is_dir())
    return [
        pytest.param(run, id="/".join(run.parts[-3:]), marks=[] if run.parent.name in QUICK else pytest.mark.slow)
        for run in runs
        if run.parent.name.endswith(cases)
    ]


def frozen(run):
    return json.loads((run / "frozen.json").read_text())


def run_again(run, out, **options):
    """The study of a fixture, as its user would repeat it."""
    case = run.parent
    if case.name.startswith("execution") or case.name == "closure-prompts":
        pytest.importorskip("transformers" if case.name == "closure-prompts" else "torch")
    if (case / "inputs" / "study.toml").exists():
        return latentcert.run(case / "inputs" / "study.toml", out, **options)
    return getattr(SCRIPTS[case.parent.name], case.name.replace("-", "_"))(case / "inputs", out=out, **options)


def assert_continues(certificate, run):
    old = frozen(run)
    assert (certificate.release, certificate.earlier_digest) == (latentcert.__version__, old["digest"])
    assert certificate.standing == old["standing"]
    assert audit_run(certificate.path, digest=old["digest"]).faults == []


def assert_same_result(certificate, run):
    """The verdicts of release 0.2.0's second rules. Those on trajectories are other rules, with the same headline."""
    finished = run.parent / "finished" / "certificate.json"
    old = json.loads((finished if finished.exists() else run.parent / "certificate.json").read_text())
    if old.get("method_version") == 2:
        kind = run.parent.name.partition("-")[0]
        names = [kind] if kind in ("closure", "rollout") else old["claims"]
        expected = {name: old["claims"][name]["verdict"] for name in names} | JUDGED_OTHERWISE.get(run.parent.name, {})
        assert {name: certificate.claims[name].verdict for name in names} == expected


@pytest.mark.parametrize("run", stored("frozen", "fitted"))
def test_a_folder_that_was_never_opened_is_finished_in_place(run, tmp_path):
    out = copied(run, tmp_path)
    certificate = run_again(run, out)
    assert certificate.path == out
    assert_continues(certificate, run)
    assert_same_result(certificate, run)
    after = contents(out)
    for name, content in contents(run).items() - {(Path(".lock"), b"")}:
        assert after[name].startswith(content) if name.name == "ledger.jsonl" else after[name] == content
    assert run_again(run, out) == certificate
    assert contents(out) == after


@pytest.mark.parametrize("run", stored("finished", "opened", cases=BESIDE))
def test_a_folder_that_was_opened_stays_as_it_is_and_the_study_is_judged_beside_it(run, tmp_path):
    out = copied(run, tmp_path)
    certificate = run_again(run, out)
    assert certificate.path == tmp_path / f"{out.name}-{latentcert.__version__}"
    assert contents(out) == contents(run)
    assert_continues(certificate, run)
    assert run_again(run, out) == certificate


def test_the_earlier_releases_own_look_does_not_cost_the_standing(tmp_path):
    run_again(LABELS / "finished", tmp_path / "a look under any other digest", set={"gates.probe": 0.7})
    assert run_again(LABELS / "finished", copied(LABELS / "finished", tmp_path)).standing == "first_look"


@pytest.fixture
def other_rules(monkeypatch):
    """A stricter default for one gate, and one claim fewer."""
    method = find_method("closure")

    class Stricter(method.gates_type):
        one_step_error: float = 0.25

    rules = tuple(rule for rule in method.rules if rule.name != "inverse")
    monkeypatch.setattr(
        "latentcert.trajectories.closure.method.METHOD", replace(method, gates_type=Stricter, rules=rules)
    )


@pytest.mark.usefixtures("other_rules")
@pytest.mark.parametrize("stage", ["frozen", "finished"])
def test_a_changed_default_gate_and_a_removed_check_change_the_rules_and_not_the_study(stage, tmp_path):
    certificate = run_again(LABELS / stage, copied(LABELS / stage, tmp_path))
    assert (certificate.earlier_digest, certificate.standing) == (frozen(LABELS / stage)["digest"], "first_look")
    assert {check.threshold for check in certificate.claims["one_step"].checks if check.name == "error"} == {0.25}
    assert (certificate.gates_changed, "inverse" in certificate.claims) == ({}, False)


@pytest.mark.usefixtures("other_rules")
def test_a_default_that_an_earlier_release_wrote_out_gives_way_to_todays(tmp_path):
    own = copied(FIXTURES / "0.2.0" / "closure-carrier" / "frozen", tmp_path) / "study.toml"
    certificate = latentcert.run(own, tmp_path / "new", set={"unseal": "never", "protocol.diagnostics": []})
    assert certificate.gates_changed == {}
    assert any("gates.one_step_error = 0.5, an earlier release's default, was dropped" in n for n in certificate.notes)


@pytest.mark.parametrize("stage", ["frozen", "finished"])
@pytest.mark.parametrize(
    ("case", "change", "what"),
    [
        ("closure-labels", {"gates.probe": 0.7}, "gates.probe"),
        ("closure-labels", {"seed": 5}, "seed"),
        ("closure-labels", {"unseal": "always"}, "unseal"),
        ("closure-labels", {"protocol.ranks": [2]}, "protocol.ranks"),
        ("closure-continuous", {"gates": {}}, r"gates\.\w+"),
        ("closure-version-1", {"protocol.subspace": "closed"}, "protocol.subspace"),
    ],
)
def test_another_study_is_refused_by_an_earlier_releases_folder(case, change, what, stage, tmp_path):
    run = FIXTURES / "0.2.0" / case / stage
    with pytest.raises(IntegrityError, match=f"a different study: {what} differs"):
        run_again(run, out := copied(run, tmp_path), set=change)
    assert contents(out) == contents(run)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("release", SCRIPTS)
@pytest.mark.parametrize("edit", ["latents", "predictor"])
def test_other_data_or_another_model_is_refused_by_an_earlier_releases_folder(release, edit, tmp_path):
    case = FIXTURES / release / "closure-predictor"
    with np.load(case / "inputs" / "episodes.npz") as file:
        latents, actions, states = file["latents"], file["actions"], file["states"]
    latents[-1, -1, 0] += edit == "latents"
    given = latentcert.Latents(latents, model="ring", site="cells") if release == "0.2.0" else latents

    def predictor(h, action):
        return np.roll(h, action + (edit == "predictor"), axis=1)

    with pytest.raises(IntegrityError, match="the predictor or the input data differs"):
        latentcert.certify_closure(
            given, actions=actions, states=states, predictor=predictor, out=copied(case / "frozen", tmp_path)
        )


def test_a_predictor_edited_for_the_test_rows_alone_loses_the_earlier_releases_standing(tmp_path):
    case = FIXTURES / "0.2.0" / "closure-predictor"
    old = latentcert.load(case / "finished")
    trained = {row.tobytes() for row in np.asarray(old.latents("train"), np.float64)}

    def predictor(h, action):
        known = np.array([row.tobytes() in trained for row in h.astype(np.float64)])
        return np.where(known[:, None], np.roll(h, action, axis=1), h)

    with np.load(case / "inputs" / "episodes.npz") as file:
        latents = latentcert.Latents(file["latents"], model="ring", site="cells")
        given = {"actions": file["actions"], "states": file["states"], "predictor": predictor}
    again = latentcert.certify_closure(latents, **given, out=copied(case / "finished", tmp_path))
    assert (old.standing, again.standing) == ("first_look", "outcome_aware")
    assert audit_run(again.path).passed


@pytest.mark.parametrize("edited", ["model", "readout"])
def test_a_model_or_readout_edited_for_the_test_rows_loses_the_earlier_releases_standing(edited, tmp_path, monkeypatch):
    run, certify = FIXTURES / "0.2.0" / "rollout-model" / "finished", latentcert.certify_rollout
    train, test = ({row.tobytes() for row in np.float64(latentcert.load(run).latents(s))} for s in ("train", "test"))

    def with_the_edit(*data, **given):
        def shifted(frames, *actions):
            last = np.float64(frames[:, -1] if actions else frames)
            answers = given[edited](frames, *actions)
            return (answers.T + [row.tobytes() in test and row.tobytes() not in train for row in last]).T

        return certify(*data, **given | {edited: shifted})

    monkeypatch.setattr(latentcert, "certify_rollout", with_the_edit)
    assert run_again(run, copied(run, tmp_path)).standing == "outcome_aware"


def test_an_edited_frozen_record_is_refused(tmp_path):
    out = copied(LABELS / "frozen", tmp_path)
    (out / "frozen.json").write_text((out / "frozen.json").read_text().replace("first_look", "outcome_aware"))
    with pytest.raises(IntegrityError, match="changed after the freeze"):
        run_again(LABELS / "frozen", out)


def test_a_folder_of_a_later_release_is_refused(study, cli, tmp_path):
    out = tmp_path / "run"
    assert cli("freeze", study, "--out", out)[0] == 0
    (out / "frozen.json").write_text((out / "frozen.json").read_text().replace(latentcert.__version__, "9.0.0"))
    with pytest.raises(InputError, match=r"frozen by latentcert 9\.0\.0.*Upgrade"):
        latentcert.run(study, out)


def test_freezing_again_gives_the_digest_that_was_posted(cli, tmp_path):
    out = copied(LABELS / "frozen", tmp_path)
    status, printed, _ = cli("freeze", LABELS / "inputs", "--out", out)
    assert (status, printed.strip(), contents(out)) == (0, frozen(out)["digest"], contents(LABELS / "frozen"))


@pytest.mark.slow
def test_the_default_folder_of_an_earlier_release_is_found_again(tmp_path, monkeypatch):
    carrier = FIXTURES / "format-1" / "closure-carrier"
    (old,) = copied(carrier / "runs", tmp_path).iterdir()
    (damaged := tmp_path / "runs" / "study-damaged").mkdir()
    (damaged / "frozen.json").write_text("{")
    monkeypatch.chdir(tmp_path)
    assert [run_again(carrier / "frozen", None).path for _ in range(2)] == [old, old]
    other = run_again(carrier / "frozen", None, set={"unseal": "never"})
    assert (other.path.parent, other.path == old, other.earlier_digest) == (old.parent, False, None)


@pytest.mark.parametrize("case", ["closure-carrier/frozen", "closure-version-1/inputs"])
def test_a_study_file_loses_its_method_version_with_a_note(case, cli):
    status, printed, _ = cli("check", FIXTURES / "0.2.0" / case)
    version = tomllib.loads((FIXTURES / "0.2.0" / case / "study.toml").read_text())["method_version"]
    assert (status, f"method_version = {version} was dropped" in printed) == (0, True)


def test_a_method_version_in_a_call_is_refused_with_the_upgrade_step(study, data, cli, tmp_path):
    step = "no longer exists.*Drop it, or install the release that had those rules"
    calls = [
        lambda: latentcert.run(study, tmp_path / "run", set={"method_version": 2}),
        lambda: latentcert.run(tomllib.loads(study.read_text()) | {"method_version": 1}, tmp_path / "run"),
        lambda: latentcert.certify_closure(data.table, data.latents, method_version=1),
        lambda: latentcert.score_rollout(data.table, data.latents, method_version=2),
        lambda: latentcert.certify_substitution({}, method_version=1),
        lambda: latentcert.certify_execution(None, {}, method_version=1),
    ]
    for call in calls:
        with pytest.raises(InputError, match=step):
            call()
    status, _, message = cli("run", study, "--set", "method_version=1", "--out", tmp_path / "run")
    assert (status, "Drop it" in message, (tmp_path / "run").exists()) == (2, True, False)


@pytest.mark.parametrize("gate", ["shown_change", "missed_effect", "overlap"])
def test_a_retired_gate_is_refused_in_a_call_and_dropped_from_a_file(gate, study, data, cli):
    for certify in (latentcert.certify_closure, latentcert.certify_rollout):
        with pytest.raises(InputError, match=rf'"gates\.{gate}" no longer exists\..*Drop it'):
            certify(data.table, data.latents, gates={gate: 0.3})
    study.write_text(study.read_text() + f"[gates]\n{gate} = 0.3\n")
    status, printed, _ = cli("check", study)
    assert (status, f"gates.{gate} = 0.3 was dropped" in printed) == (0, True)


def test_the_names_of_state_columns_are_no_part_of_an_earlier_releases_digest():
    part = Bundle({"site/h": np.eye(3)}, {}, {"sites": ["h"]})
    named = replace(part, facts=part.facts | {"names": {"state_0": "state_q2", "state_1": "state_q10"}})
    assert earlier_part_digest({"method_version": 2}, {}, "test", named) == bundle_digest(part) != bundle_digest(named)


def test_calibrating_an_earlier_releases_run_says_how_to_get_one_of_todays(cli, tmp_path):
    status, _, message = cli("calibrate", copied(LABELS / "finished", tmp_path))
    assert (status, "judged by latentcert 0.2.0" in message) == (2, True)
