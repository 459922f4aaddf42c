"""Runs of earlier releases: intact ones pass with nothing recomputed, and tampering shows."""

import json
import shutil
from pathlib import Path

import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, edit, facts, ledger, nudge, rewrite_all

FIXTURES = Path(__file__).parents[1] / "fixtures"
FINISHED = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("SUCCESS"))
UNFINISHED = [
    f"{release}/closure-labels/{state}" for release in ("format-1", "0.2.0") for state in ("frozen", "fitted")
]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(params=FINISHED)
def old(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "run")


@pytest.mark.parametrize("name", FINISHED)
def test_an_intact_run_passes_and_says_that_nothing_was_recomputed(name):
    run, release = FIXTURES / name, "0.2.0" if name.startswith("0.2.0") else "0.1.0"
    digest = read(run / "certificate.json")["digest"]
    audit = audit_run(run, digest=digest)
    assert (audit.faults, audit.release, audit.digest, audit.recomputed) == ([], release, digest, {})
    assert audit.not_verified[0].startswith("Nothing was recomputed")
    assert f"audit it with latentcert {release}" in audit.not_verified[0]
    assert not any("recomputed" in sentence or "refitted" in sentence for sentence in audit.verified)


def test_tampering_shows_even_where_the_hashes_are_rewritten(old):
    path, evidence = old / "certificate.json", bundle(old, "scored", "development")
    stored = read(path)
    headline, metric, claim = stored["headline"], next(iter(stored["metrics"])), next(iter(facts(evidence)["checks"]))
    other = "UNTESTABLE" if stored["claims"][headline]["verdict"] == "SUPPORTED" else "SUPPORTED"
    edit(path, ["claims", headline, "verdict"], other)
    assert caught(old, "certificate.json", "manifest")

    edit(path, ["metrics", metric], lambda value: value + 1)
    edit(path, ["metrics", "invented"], 1.0)
    rewrite_all(old)
    faults = " ".join(audit_run(old, digest="0" * 64).faults)
    for words in (f"verdict of {headline}", f"metric {metric} is", "metric invented has no source", "not the posted"):
        assert words in faults

    edit(evidence / "bundle.json", ["facts", "checks", claim, 0, "passed"], lambda passed: not passed)
    rewrite_all(old)
    assert caught(old, evidence.name, "passed is")


@pytest.fixture
def labels(tmp_path):
    return shutil.copytree(FIXTURES / "0.2.0/closure-labels/finished", tmp_path / "run")


def test_a_verdict_changed_in_the_ledger_too(labels):
    verdict = read(labels / "certificate.json")["claims"]["one_step"]["verdict"]
    other, lines = "UNTESTABLE" if verdict == "SUPPORTED" else "SUPPORTED", ledger(labels)
    decided = next(line for line in lines if (line["event"], line["subject"]) == ("decided", "test"))
    decided["data"]["verdicts"]["one_step"] = other
    edit(labels / "certificate.json", ["claims", "one_step", "verdict"], other)
    rewrite_all(labels, lines)
    assert caught(labels, "ledger.jsonl", "verdict of one_step")
    assert caught(labels, "certificate.json", "verdict of one_step")


@pytest.mark.parametrize(
    ("keys", "new", "words"),
    [
        (["claims", "one_step", "checks", 0, "value"], nudge, "differs in its value"),
        (["claims", "one_step", "checks"], lambda checks: checks[1:], "number of checks"),
        (["claims", "one_step", "requires"], [], "requires of one_step"),
        (["caveats"], {"weak": "Invented."}, "caveats"),
        (["standing"], "outcome_aware", "standing"),
    ],
)
def test_a_certificate_that_departs_from_its_evidence(labels, keys, new, words):
    edit(labels / "certificate.json", keys, new)
    rewrite_all(labels)
    assert caught(labels, "certificate.json", words)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_is_a_fault_and_still_gives_its_digest(name):
    audit = audit_run(FIXTURES / name)
    assert any("unfinished" in fault for fault in audit.faults)
    assert audit.digest == read(FIXTURES / name / "frozen.json")["digest"]


def test_todays_run_names_the_installed_release(built):
    audit = audit_run(built("sealed"))
    assert audit.release == latentcert.__version__
    assert audit.recomputed
    assert not any("Nothing was recomputed" in sentence for sentence in audit.not_verified)
