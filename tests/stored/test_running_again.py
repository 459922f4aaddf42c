"""A study that the release froze, fitted or finished keeps its rules and its figures, though it names no version."""

import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests.stored import cases

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("stored", cases.folders("frozen") + cases.folders("fitted"))
def test_an_unfinished_run_ends_as_it_did_under_the_release(stored, tmp_path):
    case, out = stored.parent.name, cases.copied(stored, tmp_path)
    certificate = cases.run(case, out)
    assert cases.moved(case, certificate) == {}
    assert audit_run(out, digest=certificate.digest).faults == []
    after = cases.contents(out)
    for name, content in cases.contents(stored).items():
        assert after[name].startswith(content) if name.name == "ledger.jsonl" else after[name] == content


@pytest.mark.parametrize("stored", cases.folders("finished"))
def test_a_finished_run_gives_its_stored_certificate_and_no_byte_changes(stored, tmp_path, caplog):
    out = cases.copied(stored, tmp_path)
    certificate = cases.run(stored.parent.name, out)
    assert certificate.model_dump() == latentcert.load(stored).model_dump()
    assert cases.contents(out) == cases.contents(stored)
    assert caplog.messages == []


def test_naming_version_1_gives_the_releases_result_in_a_new_folder(tmp_path):
    certificate = cases.run("closure-curved", tmp_path, set={"method_version": 1})
    assert cases.moved("closure-curved", certificate) == {}
    assert audit_run(tmp_path).faults == []
