"""A trial version 3 of closure, with one more gate and one more claim, leaves version 1 as it was."""

import json
import tomllib
from dataclasses import replace
from typing import Annotated

import pytest

import latentcert
from latentcert import InputError
from latentcert.audit import audit_run
from latentcert.audit import verdicts as audit_verdicts
from latentcert.audit.closure.method import CLOSURE
from latentcert.claims.checks import check
from latentcert.claims.verdicts import Rule
from latentcert.closure.method import VERSIONS
from latentcert.schema.base import Since
from tests.audit import forging
from tests.stored import cases

pytestmark = pytest.mark.usefixtures("no_report")

CASE = "closure-stateless"
FIRST, FIRST_AUDIT = VERSIONS[1], CLOSURE[1]


class Gates(FIRST.gates_type):
    tight_error: Annotated[float, Since(3)] = 0.3


def score_test(opened):
    found = FIRST.stages["test"](opened)
    error, gate = found.metrics["one_step.relative"], opened.cell.gates.tight_error
    found.checks["tight"] = [
        check("error", error, "<", gate, origin="ours", measure="error", fails="The steps are loose.")
    ]
    return found


def audit_stages(cell):
    for name, stage in FIRST_AUDIT.stages(cell):
        if name == "test":
            stage.check("tight", "error", stage.metrics["one_step.relative"], "<", cell.gates["tight_error"], "ours")
        yield name, stage


@pytest.fixture(autouse=True)
def third(monkeypatch):
    """The versions share one class of gates, as they do when a field is added to it."""
    first = replace(FIRST, gates_type=Gates)
    rules = (Rule("tight", "Are the steps tight?", "They are.", "test"), *FIRST.rules)
    monkeypatch.setitem(VERSIONS, 1, first)
    monkeypatch.setitem(VERSIONS, 3, replace(first, rules=rules, stages={**FIRST.stages, "test": score_test}))
    audited = replace(
        FIRST_AUDIT,
        rules={"tight": audit_verdicts.Rule("test"), **FIRST_AUDIT.rules},
        gates=FIRST_AUDIT.gates | {"tight_error": 0.3},
        stages=audit_stages,
    )
    monkeypatch.setitem(CLOSURE, 3, audited)


def run(out, **changes):
    return cases.run(CASE, out, set={"protocol.diagnostics": [], **changes})


def test_it_is_the_default_decides_its_claim_both_ways_and_passes_its_audit(tmp_path):
    loose, strict = run(tmp_path / "loose"), run(tmp_path / "strict", gates={"tight_error": 0.01})
    assert [(c.method_version, c.claims["tight"].verdict, list(c.gates_changed)) for c in (loose, strict)] == [
        (3, "SUPPORTED", []),
        (3, "NOT_SUPPORTED", ["tight_error"]),
    ]
    assert loose.digest != strict.digest
    assert tomllib.loads((loose.path / "study.toml").read_text())["gates"]["tight_error"] == 0.3
    assert audit_run(loose.path).faults == audit_run(strict.path).faults == []

    forging.edit(strict.path / "certificate.json", ["claims", "tight", "verdict"], "SUPPORTED")
    forging.rewrite_all(strict.path)
    assert forging.caught(strict.path, "the verdict of tight")


@pytest.mark.parametrize(
    "changes",
    [{"gates.tight_error": 0.3}, {"sweep": [{"gates.tight_error": [0.1, 0.2]}]}],
    ids=["set to its default", "swept"],
)
def test_its_gate_is_an_error_under_version_1(changes, tmp_path):
    stored = cases.copied(cases.FIXTURES / CASE / "frozen", tmp_path)
    for out, named in ((tmp_path / "new", {"method_version": 1}), (stored, {})):
        with pytest.raises(InputError, match=r'"gates\.tight_error" needs method_version 3'):
            run(out, **changes, **named)


def test_version_1_is_unchanged_meanwhile(tmp_path):
    stored = cases.copied(cases.FIXTURES / CASE / "frozen", tmp_path)
    for out, named in ((stored, {}), (tmp_path / "new", {"method_version": 1})):
        assert cases.moved(CASE, cases.run(CASE, out, set=named)) == {}
        assert audit_run(out).faults == []
        assert not [name for name, content in cases.contents(out).items() if b"tight_error" in content]


def test_a_claim_can_be_required_only_of_a_version_that_has_it(cli, tmp_path):
    study, stored = cases.FIXTURES / CASE / "inputs", cases.copied(cases.FIXTURES / CASE / "frozen", tmp_path)
    status, _, message = cli("run", study, "--out", stored, "--require", "tight")
    assert (status, '--require names "tight"' in message) == (2, True)
    assert cli("run", study, "--out", tmp_path / "new", "--require", "tight")[0] == 0


def test_a_comparison_leaves_the_new_claim_blank_for_the_old_run(cli, tmp_path):
    old, new = run(tmp_path / "old", method_version=1), run(tmp_path / "new")
    compared = json.loads(cli("compare", old.path, new.path, "--out", tmp_path / "page.html", "--json")[1])
    assert ["tight", "", "SUPPORTED"] in compared["table"]["rows"]
    assert ["method versions, 3 and 1" in warning for warning in compared["warnings"]] == [True]


def test_without_it_its_run_still_loads_and_nothing_judges_it_by_other_rules(tmp_path, monkeypatch):
    run(tmp_path)
    monkeypatch.delitem(VERSIONS, 3)
    monkeypatch.delitem(CLOSURE, 3)
    assert latentcert.load(tmp_path).claims["tight"].verdict == "SUPPORTED"
    assert forging.caught(tmp_path, "method version 3 is not one")
    with pytest.raises(InputError, match="upgrade latentcert"):
        run(tmp_path)
