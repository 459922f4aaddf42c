"""Runs of earlier releases: intact ones pass with nothing recomputed, and tampering shows."""

import json
import shutil
from pathlib import Path

import pytest

import latentcert
from latentcert.audit.folder import json_digest
from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, edit, facts, ledger, nudge, rewrite_all

FIXTURES = Path(__file__).parents[1] / "fixtures"
FINISHED = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("SUCCESS"))
UNFINISHED = [
    f"{release}/closure-labels/{state}" for release in ("format-1", "0.2.0") for state in ("frozen", "fitted")
]


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", FINISHED)
def test_an_intact_run_passes_and_says_that_nothing_was_recomputed(name):
    run, release = FIXTURES / name, "0.2.0" if name.startswith("0.2.0") else "0.1.0"
    digest = read(run / "certificate.json")["digest"]
    audit = audit_run(run, digest=digest)
    assert (audit.faults, audit.release, audit.digest, audit.recomputed) == ([], release, digest, {})
    assert audit.not_verified[0].startswith("Nothing was recomputed")
    assert f"audit it with latentcert {release}" in audit.not_verified[0]
    assert not any("recomputed" in sentence or "refitted" in sentence for sentence in audit.verified)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_tampering_shows_even_where_the_hashes_are_rewritten(name, tmp_path):
    old = shutil.copytree(FIXTURES / name, tmp_path / "run")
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


def relabel(run, release):
    """Makes a run say throughout that another release judged it."""
    old = read(run / "frozen.json")["digest"]
    for section in ("identity", "study"):
        edit(run / "frozen.json", [section, "release"], release)
    edit(run / "certificate.json", ["release"], release)
    edit(run / "provenance.json", ["latentcert"], release)
    new = json_digest(read(run / "frozen.json")["identity"])
    for name in ("frozen.json", "certificate.json", "statement.intoto.json", "preregistration.txt", "ledger.jsonl"):
        (run / name).write_text((run / name).read_text().replace(old, new))
    study = run / "study.toml"
    study.write_text(study.read_text().replace(f'release = "{latentcert.__version__}"', f'release = "{release}"'))
    rewrite_all(run)
    return old


def test_a_relabelled_run_says_that_nothing_was_recomputed_and_loses_its_digest(copy, cli):
    run = copy("sealed")
    posted = relabel(run, "0.2.0")
    audit = audit_run(run)
    assert (audit.faults, audit.release, audit.recomputed) == ([], "0.2.0", {})
    assert caught(run, "not the posted", digest=posted)
    assert "Nothing was recomputed" in "".join(cli("audit", run)[1:])
    told = json.loads(cli("audit", run, "--json")[1])
    assert (told["release"], told["not_verified"][0]) == ("0.2.0", audit.not_verified[0])


def test_provenance_does_not_decide_the_release_of_format_2(copy):
    run = copy("sealed")
    edit(run / "provenance.json", ["latentcert"], "0.2.0")
    rewrite_all(run)
    assert audit_run(run).recomputed


def test_format_1_cannot_pass_for_the_installed_release(labels):
    edit(labels / "provenance.json", ["latentcert"], latentcert.__version__)
    rewrite_all(labels)
    assert caught(labels, "provenance.json", "did not write format 1")


def test_other_answers_than_were_frozen(copy):
    run = copy("live_predictor")
    edit(bundle(run, "sampled") / "bundle.json", ["facts", "more"], 1)
    rewrite_all(run)
    assert caught(run, "ledger.jsonl", "other answers than were frozen")
    rewrite_all(run, [line for line in ledger(run) if line["event"] != "sampled"])
    assert caught(run, "ledger.jsonl", "sampled", "is due")


def test_a_late_look_makes_a_run_outcome_aware(copy):
    run = copy("sealed")
    lines, digest = ledger(run), read(run / "frozen.json")["digest"]
    look = lines[-1] | {"event": "earlier_look", "subject": digest, "data": {"digest": digest}}
    edit(run / "certificate.json", ["standing"], "first_look")
    rewrite_all(run, [*lines[:-1], look, lines[-1]])
    assert caught(run, "certificate.json", "the standing")
    edit(run / "certificate.json", ["standing"], "outcome_aware")
    rewrite_all(run)
    assert audit_run(run).faults == []


@pytest.fixture
def refrozen(tmp_path, no_report):
    """A study that release 0.2.0 froze and fitted, and this one finished."""
    case = FIXTURES / "0.2.0/substitution-categories"
    study = shutil.copytree(case / "inputs", tmp_path / "inputs") / "study.toml"
    return latentcert.run(study, shutil.copytree(case / "fitted", tmp_path / "run")).path


def test_a_study_that_was_frozen_again_has_both_digests(refrozen):
    for name in ("frozen.json", "refrozen.json"):
        audit = audit_run(refrozen, digest=read(refrozen / name)["digest"])
        assert (audit.faults, audit.ignored, audit.release) == ([], [], latentcert.__version__)
        changed = [sentence.split(": ")[1] for sentence in audit.not_verified if "since the digest was" in sentence]
        # The study left these at their defaults, which have changed.
        assert changed == ["protocol.basis_rank, protocol.chart_rank, source.missing."] * (name == "frozen.json")
    assert caught(refrozen, "not the posted", digest="0" * 64)


def test_a_study_that_was_frozen_again_cannot_depart_from_the_first(refrozen):
    lines, record = ledger(refrozen), refrozen / "refrozen.json"
    opening = next(line for line in lines if line["event"] == "unsealed")
    edit(record, ["identity", "cells", 0, "seed"], 7)
    edit(record, ["identity", "cells", 0, "gates", "test_nmmse"], 2.0)
    edit(record, ["earlier", "standing"], "outcome_aware")
    edit(refrozen / "certificate.json", ["earlier_digest"], None)
    rewrite_all(refrozen, [lines[0], dict(opening), *lines[1:]])
    audit = audit_run(refrozen, digest=read(refrozen / "frozen.json")["digest"])
    for words in ("each cell's seed", "its standing is not that of", "unsealed before the study was", "earlier_digest"):
        assert any(words in fault for fault in audit.faults), words
    assert any("gates.test_nmmse" in sentence for sentence in audit.not_verified)
