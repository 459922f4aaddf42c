"""The figure of every gated value, and figures that stay legible with many actions."""

import json
from collections import Counter

import numpy as np
import pytest

import latentcert
from latentcert.report.exhibits import derived_tables, gates_figure
from tests import families
from tests.report import samples


def rows_of(certificate):
    return {claim.name: claim.rows for panel in gates_figure(certificate).panels for claim in panel.claims}


@pytest.fixture(scope="module")
def sixty(tmp_path_factory):
    rng = np.random.default_rng(0)
    turns, keys = np.linalg.qr(rng.normal(size=(60, 3, 3)))[0], rng.integers(60, size=(300, 16))
    states = families.play(lambda x, key: np.einsum("nij,nj->ni", turns[key], x), rng.normal(size=(300, 3)), keys)
    pairs = [[str(a), str(a + 1)] for a in range(59)]
    return latentcert.certify_closure(
        **families.episodes(families.embed(rng, states, width=6), keys, states),
        protocol={"diagnostics": [], "commuting": pairs, "inverses": {str(a): str(a) for a in range(60)}},
        out=tmp_path_factory.mktemp("sixty") / "run",
    )


@pytest.mark.slow
def test_every_computed_check_has_one_mark_on_the_side_of_its_outcome(sixty):
    rows = rows_of(sixty)
    for name, claim in sixty.claims.items():
        marks = [mark for row in rows.get(name, []) for mark in row.margins]
        assert Counter(passed for _, passed in marks) == Counter(c.passed for c in claim.checks if c.value is not None)
        assert all(margin >= 0 if passed else margin <= 0 for margin, passed in marks if passed is not None)
    error = rows["one_step"][0]
    assert (error.label, error.gate, len(error.margins)) == ("error", "< 0.5", 60)
    assert float(error.value) == pytest.approx(sixty.metrics["one_step.worst_action"], rel=0.01)
    assert error.interval[0] <= error.margins[0][0] <= error.interval[1]


@pytest.mark.slow
def test_sixty_actions_give_no_figure_that_outgrows_a_page(sixty):
    assert {"gates", "one-step", "commutators", "inverse"} <= set(sixty.figures)
    for name in set(sixty.figures) - {"arrows"}:
        # The trajectories have a row for each of the worst two variables, however many actions there are.
        assert sixty.figure(name).get_figheight() < (7 if name == "trajectories" else 6), name
    exhibits = {e["name"]: e for e in json.loads((sixty.path / "dossier.json").read_text())["exhibits"]}
    curves, worst = exhibits["one-step"]["panels"]
    errors = {c.scope["action"]: c.value for c in sixty.claims["one_step"].checks if c.name == "error"}
    assert curves["series"][0]["values"] == sorted(errors.values())
    assert worst["categories"][0] == max(errors, key=errors.get)


def test_a_check_without_words_or_a_value_keeps_its_name():
    checks = [samples.check(0.1, name="direct_gap"), samples.check(None, name="direct_gap")]
    certificate = samples.certificate()
    certificate.claims["one_step"] = samples.claim(samples.UNTESTABLE, checks=checks)
    shown = [(row.label, row.value) for row in rows_of(certificate)["one_step"]]
    assert shown == [("direct gap", "0.1"), ("direct gap", "1 not computed")]


def test_an_undecided_check_leads_its_row_with_a_mark_of_its_own_and_an_interval_across_the_gate():
    (row,) = rows_of(samples.undecided())["one_step"]
    assert (row.value, [passed for _, passed in row.margins]) == ("45%?", [None, True])
    assert row.interval == pytest.approx((-0.06, 0.2))
    (table,) = (each for each in derived_tables(samples.undecided()) if each.name == "checks")
    assert [row[-3:] for row in table.rows if row[0] == "one_step"] == [["yes", None, None], ["undecided", 0.4, 0.53]]
