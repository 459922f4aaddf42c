"""Execution's evidence, checks and verdicts, forged so that every hash matches."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from latentcert.audit.cell import Outcome
from latentcert.audit.execution.method import EXECUTION
from latentcert.audit.run import audit_run
from tests.audit.forging import (
    bundle,
    caught,
    certificate,
    edit,
    edit_array,
    edit_table,
    facts,
    first,
    forge_check,
    nudge,
    read_table,
    rewrite_all,
)
from tests.audit.test_releases import relabel


def lose_first(values):
    values[0] = np.nan
    return values


@pytest.mark.parametrize(
    ("name", "array", "change", "words"),
    [
        ("own_executor", "oracle/responses", nudge, "table oracle_test"),
        ("own_executor", "oracle/theta", nudge, "oracle/theta"),
        ("own_executor", "prior/theta", lambda theta: theta + 1e-4, "prior/theta"),
        ("own_executor", "fused/responses", nudge, "table beliefs"),
        ("own_executor", "fused/responses", lose_first, "not finite"),
        ("own_executor", "fused/theta", nudge, "fused/theta is not the fusion"),
        ("own_executor", "wrong.hum/theta", nudge, "wrong.hum/theta is not the fusion"),
        ("own_executor", "wrong.hum/donors", lambda donors: np.roll(donors, 1), "wrong.hum/donors"),
        ("own_executor", "modality.hum/information", nudge, "table information"),
        ("lost_values", "session.drip/donors", lambda donors: donors.clip(0), "session.drip/donors"),
        ("step_executor", "direct/responses", nudge, "table beliefs"),
    ],
)
def test_a_changed_prediction(copy, name, array, change, words):
    run = copy(name)
    edit_array(bundle(run, "scored", "test"), f"test/{array}", change)
    rewrite_all(run)
    assert caught(run, words)


def energy_of(row, change):
    changed = pl.when(row=row, entity="120").then(change(pl.col("energy"))).otherwise("energy")
    return lambda table: table.with_columns(energy=changed)


@pytest.mark.parametrize(
    ("table", "change", "words"),
    [
        ("beliefs", energy_of("fused", nudge), "check fusion_gain"),
        ("beliefs", energy_of("fused", lambda energy: -energy), "an energy of fused"),
        ("beliefs", energy_of("fused", lambda _: None), "an energy of fused"),
        ("beliefs", energy_of("point", nudge), "table beliefs: column energy"),
        ("probes", first("true", nudge), "table probes"),
        ("probes", first("read", nudge), "metric probe.modality.drip.leak"),
        ("probes", first("read", lambda _: None), "a reading is not finite"),
    ],
)
def test_a_changed_row(copy, table, change, words):
    run = copy("own_executor")
    edit_table(bundle(run, "scored", "test"), table, change)
    rewrite_all(run)
    assert caught(run, words)


@pytest.mark.parametrize(
    ("name", "keys", "new", "words"),
    [
        ("own_executor", ["executor"], "state_space", "the executor is not own"),
        ("own_executor", ["compilers"], {}, "modalities with compilers"),
        ("own_executor", ["rank"], 1, "the fact rank"),
        ("step_executor", ["checkpoints"], lambda tried: [[n, nudge(nmse)] for n, nmse in tried], "dev NMSE"),
        ("step_executor", ["updates"], 1, "checkpoint"),
        ("step_executor", ["compilers", "hum"], "ridge", "rules out"),
        ("step_executor", ["table", "error"], nudge, "metric table.error"),
        ("state_space_executor", ["state_space"], nudge, "dev NMSE"),
    ],
)
def test_a_changed_fact_of_the_fit(copy, name, keys, new, words):
    run = copy(name)
    edit(bundle(run, "fitted") / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)
    assert caught(run, words)


@pytest.mark.parametrize(
    ("name", "claim", "check", "change", "words"),
    [
        ("own_executor", "fusion_closure", "fusion_gain", lambda c: [c | {"interval": None}], "has the interval"),
        ("own_executor", "belief_form", "full_rank", lambda c: [c | {"passed": True}], "passed is"),
        ("own_executor", "ordered_execution", "commutator_error", lambda _: [], "is missing"),
        ("lost_values", "fusion_closure", "within_session", lambda _: [], "is missing"),
        ("no_shared_tail", "belief_form", "shared_tail", lambda _: [], "is missing"),
    ],
)
def test_a_changed_check(copy, name, claim, check, change, words):
    run = copy(name)
    forge_check(run, claim, check, change)
    assert caught(run, check, words)


def test_the_interval_of_a_ratio_has_unequal_tails(built):
    """With `alpha` = .1, the tails are .02 and .08."""
    evidence = bundle(built("own_executor"), "scored", "test")
    fused, prior = (read_table(evidence, "beliefs").filter(row=row)["energy"] for row in ("fused", "prior"))
    value = fused.sum() / prior.sum()
    ends = value + stats.t.ppf([0.02, 0.92], len(prior) - 1) * stats.sem(fused - value * prior) / prior.mean()
    (check,) = (each for each in facts(evidence)["checks"]["fusion_closure"] if each["name"] == "fused_beats_prior")
    assert check["interval"] == pytest.approx(ends)


@pytest.mark.parametrize("release", [None, "0.2.9"])
def test_the_form_of_the_belief_counts_in_the_papers_verdict_alone(copy, release):
    run = copy("own_executor")
    if release:
        relabel(run, release)
    headline = certificate(run)["claims"]["execution"]
    assert (headline["verdict"], headline["paper_verdict"], audit_run(run).faults) == ("SUPPORTED", "NOT_SUPPORTED", [])
    edit(run / "certificate.json", ["claims", "execution", "paper_verdict"], "SUPPORTED")
    rewrite_all(run)
    assert caught(run, "paper_verdict of execution")


def test_a_budget_at_which_a_replicate_stayed_sealed_does_not_count_for_the_test_words():
    def cell(budget, dev, test=None):
        identity = {"protocol": {"executor": "step", "executor_updates": budget}, "gates": {"oracle_nmse": 0.8}}
        metrics = {"oracle.nmse.dev": dev} | ({"oracle.nmse.test": test} if test else {})
        return Outcome({}, identity, bool(test), {}, set(), metrics, metrics, {})

    found = EXECUTION.summary([cell(10, 0.5, 0.4), cell(10, 1.5), cell(20, 0.25, 0.25), cell(20, 0.75, 0.5)]).metrics
    assert found == {
        "sweep.step.dev.10": 1,
        "sweep.step.dev.20": 0.5,
        "sweep.step.test.20": 0.375,
        "crossing.step.dev.before": 10,
        "crossing.step.dev.after": 20,
        "crossing.step.test.after": 20,
    }


def checks_of_order(run):
    return facts(bundle(run, "scored", "test"))["checks"]["ordered_execution"]


def test_a_commutator_that_passes_only_on_the_first_step_of_the_tail_has_the_stand_in(built):
    run = built("shifted_log")
    assert [check["name"] for check in checks_of_order(run)] == ["shared_tail"]
    assert audit_run(run).faults == []


@pytest.mark.parametrize(
    ("name", "donor", "words"),
    [
        ("no_shared_tail", "own_executor", ("shared_tail", "is missing")),
        ("more_than_order", "own_executor", ("shared_tail", "is missing")),
        ("own_executor", "no_shared_tail", ("shared_tail", "not one that the auditor makes")),
    ],
)
@pytest.mark.slow
def test_order_is_decided_only_where_words_share_their_tails_and_differ_in_order_alone(copy, built, name, donor, words):
    run = copy(name)
    index = bundle(run, "scored", "test") / "bundle.json"
    edit(index, ["facts", "checks", "ordered_execution"], checks_of_order(built(donor)))
    rewrite_all(run)
    assert caught(run, *words)
