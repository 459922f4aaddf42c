"""The executor's history and the shared tail, forged so that every hash matches."""

import numpy as np
import pytest

from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, edit, edit_array, facts, nudge, rewrite_all

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("columns", [slice(0, 6), slice(6, 12)], ids=["observations", "actions"])
def test_an_executor_that_reads_the_newest_first(copy, columns):
    def reverse_lags(weights):
        weights[:, columns] = np.flip(weights[:, columns].reshape(-1, 3, 2), axis=1).reshape(-1, 6)
        return weights

    run = copy("history")
    for layer in ("w1", "skip"):
        edit_array(bundle(run, "fitted"), f"executor/mlp/{layer}", reverse_lags)
    rewrite_all(run)
    assert caught(run, "table oracle_test")
    assert caught(run, "metric table.error")


def test_another_history_than_was_frozen(copy):
    run = copy("own_history")
    edit(bundle(run, "fitted") / "bundle.json", ["facts", "history"], 3)
    rewrite_all(run)
    assert caught(run, "fitted/", "the fact history")


def test_a_changed_answer_of_the_users_executor(copy):
    run = copy("own_history")
    edit_array(bundle(run, "scored", "test"), "test/fused/responses", nudge)
    rewrite_all(run)
    assert caught(run, "table beliefs")


def checks_of_order(run):
    return facts(bundle(run, "scored", "test"))["checks"]["ordered_execution"]


@pytest.mark.parametrize(
    ("name", "donor", "words"),
    [
        ("no_shared_tail", "history", ("shared_tail", "is missing")),
        ("history", "no_shared_tail", ("shared_tail", "not one that the auditor makes")),
        ("history", "no_shared_tail", ("commutator_beats_zero", "is missing")),
    ],
)
def test_order_is_decided_only_where_words_share_their_tails(copy, built, name, donor, words):
    run = copy(name)
    index = bundle(run, "scored", "test") / "bundle.json"
    edit(index, ["facts", "checks", "ordered_execution"], checks_of_order(built(donor)))
    rewrite_all(run)
    assert caught(run, *words)


def test_reversed_words_must_differ_in_order_alone(built):
    run = built("more_than_order")
    assert audit_run(run).faults == []
    assert [check["name"] for check in checks_of_order(run)] == ["shared_tail"]
