"""Which method version judges a study. Nothing here depends on what a version after the first one does."""

import json
import tomllib

import pytest

import latentcert
from latentcert import InputError, IntegrityError
from latentcert.audit.run import audit_run
from latentcert.run.studies import method_versions, newest_version
from tests.audit import forging
from tests.stored import cases

pytestmark = pytest.mark.usefixtures("no_report")

NEWEST = newest_version("closure")
CARRIER = cases.FIXTURES / "closure-carrier"
LABELS = cases.FIXTURES / "closure-labels"


def frozen(run):
    return json.loads((run / "frozen.json").read_text())


def study_of(case):
    return cases.FIXTURES / case / "inputs" / "study.toml"


@pytest.fixture
def freeze(cli):
    def call(study, out, *changes):
        status, _, message = cli("freeze", study, "--out", out, *(f"--set={change}" for change in changes))
        assert status == 0, message
        return out

    return call


@pytest.mark.parametrize("case", ["closure-curved", "substitution-sensors", "execution-ovens"])
def test_a_new_study_gets_the_newest_version_and_freezing_writes_it_out(case, freeze, cli, tmp_path):
    newest = max(method_versions(case.partition("-")[0]))
    run = freeze(study_of(case), tmp_path / "run")
    assert frozen(run)["identity"]["method_version"] == newest
    assert frozen(run)["digest"] != frozen(cases.FIXTURES / case / "frozen")["digest"]
    assert tomllib.loads((run / "study.toml").read_text())["method_version"] == newest
    assert f"Method version: {newest}\n" in (run / "preregistration.txt").read_text()
    assert f"Method version: {newest}\nDigest: {frozen(run)['digest']}" in cli("check", study_of(case))[1]


@pytest.mark.parametrize("version", method_versions("closure"))
def test_a_study_that_names_none_takes_its_frozen_folders(version, study, freeze, tmp_path):
    run = freeze(study, tmp_path / "run", f"method_version={version}")
    digest = frozen(run)["digest"]
    assert tomllib.loads((run / "study.toml").read_text())["method_version"] == version
    assert frozen(freeze(study, run))["digest"] == digest
    certificate = latentcert.run(study, run)
    assert (certificate.method_version, certificate.digest) == (version, digest)
    assert audit_run(run, digest=digest).faults == []


@pytest.mark.parametrize("stage", ["frozen", "fitted", "finished"])
def test_a_newer_version_is_refused_for_the_releases_folder(stage, tmp_path):
    run = cases.copied(LABELS / stage, tmp_path)
    with pytest.raises(IntegrityError, match=r"method_version differs\. Use a new --out folder"):
        cases.run("closure-labels", run, set={"method_version": NEWEST})
    (run / ".lock").unlink(missing_ok=True)
    assert cases.contents(run) == cases.contents(LABELS / stage)


def test_an_older_version_is_refused_for_a_new_folder(study, freeze, tmp_path):
    with pytest.raises(IntegrityError, match="method_version differs"):
        latentcert.run(study, freeze(study, tmp_path / "run"), set={"method_version": 1})


def test_another_version_is_no_first_look_at_the_same_test_rows(study, freeze, tmp_path):
    assert latentcert.run(study, tmp_path / "first", set={"method_version": 1}).standing == "first_look"
    assert frozen(freeze(study, tmp_path / "second"))["standing"] == "outcome_aware"


def test_a_study_that_follows_an_old_run_gets_the_newest(study, cli, tmp_path):
    assert cli("freeze", study, "--out", tmp_path / "run", "--follows", LABELS / "finished")[0] == 0
    assert frozen(tmp_path / "run")["identity"]["method_version"] == NEWEST


def test_the_releases_default_folder_is_found_again(tmp_path, monkeypatch):
    (stored,) = cases.copied(CARRIER / "runs", tmp_path).iterdir()
    (damaged := tmp_path / "runs" / "study-damaged").mkdir()
    (damaged / "frozen.json").write_text("{")
    monkeypatch.chdir(tmp_path)

    resumed = cases.run("closure-carrier", None)
    assert (resumed.path, cases.moved("closure-carrier", resumed)) == (stored, {})
    assert cases.run("closure-carrier", None).path == stored

    quick = {"unseal": "never"}
    other = cases.run("closure-carrier", None, set=quick)
    assert (other.method_version, other.path.parent, other.path == stored) == (NEWEST, stored.parent, False)
    named = cases.run("closure-carrier", None, set=quick | {"method_version": 1})
    assert (named.method_version, named.path in (stored, other.path)) == (1, False)
    assert cases.run("closure-carrier", None, set=quick).path == other.path


@pytest.mark.parametrize("name", ["", "study.toml"], ids=["the folder", "its file"])
def test_a_run_folders_own_study_keeps_its_version(name, freeze, cli, tmp_path):
    own, digest = CARRIER / "frozen" / name, frozen(CARRIER / "frozen")["digest"]
    assert f"Method version: 1\nDigest: {digest}" in cli("check", own)[1]
    assert frozen(freeze(own, tmp_path / "again"))["digest"] == digest
    assert frozen(freeze(own, tmp_path / "new", f"method_version={NEWEST}"))["study"]["method_version"] == NEWEST


def test_an_unknown_version_is_refused_with_the_way_out(study, tmp_path):
    with pytest.raises(InputError, match=r"study\.toml: method_version is 99, .* has 1 .* upgrade latentcert"):
        latentcert.run(study, tmp_path / "run", set={"method_version": 99})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "1", "newest", [1]], ids=repr)
def test_a_bad_value_is_refused_and_never_replaced_by_the_folders(value, tmp_path):
    for out in (tmp_path / "new", cases.copied(CARRIER / "frozen", tmp_path)):
        with pytest.raises(InputError, match="method_version"):
            cases.run("closure-carrier", out, set={"method_version": value})


def test_a_sweep_cannot_vary_the_version(study, tmp_path):
    with pytest.raises(InputError, match='cannot vary "method_version"'):
        latentcert.run(study, tmp_path / "run", set={"sweep": [{"method_version": [1, NEWEST]}]})


@pytest.mark.parametrize("case", ["closure-predictor", "substitution-compiler", "execution-executor"])
def test_the_certify_functions_take_a_version(case, tmp_path):
    newest = newest_version(case.partition("-")[0])
    with pytest.raises(IntegrityError, match="method_version differs"):
        cases.run(case, cases.copied(cases.FIXTURES / case / "frozen", tmp_path), method_version=newest)
    with pytest.raises(InputError, match="method_version is 99"):
        cases.run(case, tmp_path / "unknown", method_version=99)
    for version, options in ((newest, {}), (1, {"method_version": 1})):
        assert cases.run(case, tmp_path / str(version), unseal="never", **options).method_version == version


@pytest.mark.parametrize(("folder", "version"), [("inputs", NEWEST), ("frozen", 1)])
def test_an_exported_study_names_its_version(folder, version, cli, tmp_path):
    assert cli("export", CARRIER / folder, tmp_path / "files")[0] == 0
    assert tomllib.loads((tmp_path / "files" / "study.toml").read_text())["method_version"] == version
    assert f"Method version: {version}\n" in cli("check", tmp_path / "files")[1]


def test_a_comparison_warns_of_different_versions_alone(cli, tmp_path):
    old = cases.FIXTURES / "substitution-sensors" / "finished"
    new = cases.run("substitution-sensors", tmp_path / "new")
    same = cases.run("substitution-sensors", tmp_path / "same", set={"method_version": 1})
    status, printed, _ = cli("compare", old, new.path, same.path, "--out", tmp_path / "page.html", "--json")
    (warning,) = json.loads(printed)["warnings"]
    assert status == 0
    assert warning.startswith(f"new and finished differ in their method versions, {new.method_version} and 1")


def relabel(run, name, version, *table):
    forging.edit_json(run / name, lambda content: forging.put(content, [*table, "method_version"], version))


@pytest.mark.parametrize(
    ("name", "table", "version", "words"),
    [
        ("certificate.json", [], NEWEST, ["certificate.json", "the method version"]),
        ("frozen.json", ["study"], NEWEST, ["frozen.json", "the study's method_version"]),
        ("frozen.json", ["identity"], NEWEST, ["frozen.json", "the digest"]),
        ("frozen.json", ["identity"], 99, ["method version 99 is not one"]),
        ("frozen.json", ["identity"], [1], ["frozen.json"]),
    ],
)
def test_a_forged_version_fails_the_audit(name, table, version, words, tmp_path):
    run = cases.copied(cases.FIXTURES / "closure-predictor" / "finished", tmp_path)
    relabel(run, name, version, *table)
    forging.rewrite_all(run)
    assert forging.caught(run, *words)


def test_a_certificate_that_drops_its_version_fails_the_audit(study, tmp_path):
    run = latentcert.run(study, tmp_path / "run", set={"unseal": "never"}).path
    forging.rewrite_all(run)
    assert audit_run(run).faults == []
    forging.edit_json(run / "certificate.json", lambda content: content.pop("method_version"))
    forging.rewrite_all(run)
    assert forging.caught(run, "the method version")
