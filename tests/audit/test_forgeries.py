"""Forgeries whose hashes all match, so that only recomputation can find them."""

import numpy as np
import polars as pl
import pytest

from latentcert.audit.run import audit_run
from tests.audit.forging import (
    bundle,
    caught,
    double,
    edit,
    edit_array,
    edit_table,
    facts,
    first,
    ledger,
    nudge,
    rewrite_all,
    rewrite_manifest,
)


@pytest.mark.parametrize(
    ("name", "keys", "new", "word"),
    [
        ("two_sensors", ["metrics", "distance.same.high"], double, "distance.same.high"),
        ("own_executor", ["metrics", "energy.fused"], nudge, "energy.fused"),
        ("step_executor", ["metrics", "table.error"], nudge, "table.error"),
        ("carrier_sweep", ["metrics", "h5.all.rho"], 1.0, "h5.all.rho has no source"),
        ("learned", ["cells", 1, "metrics", "learned.parameters"], nudge, "cell 1"),
    ],
)
def test_a_changed_certificate(copy, name, keys, new, word):
    run = copy(name)
    edit(run / "certificate.json", keys, new)
    rewrite_all(run)
    assert caught(run, "certificate.json", word)


CHANGED_CERTIFICATE = {
    "the verdict of one_step": (["claims", "one_step", "verdict"], "NOT_TESTED"),
    "paper_verdict of composition": (["claims", "composition", "paper_verdict"], "NOT_TESTED"),
    "number of checks of composition": (["claims", "composition", "checks"], lambda checks: checks[:-1]),
    "differs in its threshold": (["claims", "one_step", "checks", 0, "threshold"], 0.9),
    "requires of inverse": (["claims", "inverse", "requires"], []),
    "metric one_step.relative": (["metrics", "one_step.relative"], nudge),
    "invented has no source": (["metrics", "invented"], 1.0),
    "stress.parity.passed has no source": (["metrics", "stress.parity.passed"], 1.0),
    "one_step_error": (["gates_changed"], {}),
    "unsealed": (["unsealed"], False),
    "standing": (["standing"], lambda old: "outcome_aware" if old == "first_look" else "first_look"),
    "events": (["events", "K"], {"status": "OBSERVED", "meaning": "", "time": 1.0, "replicates": {}}),
}


def unnoticed(run, place, changes):
    """The words that no fault of that place has. Independent changes share one audit, which is the cost."""
    faults = [fault for fault in audit_run(run).faults if place in fault]
    return [words for words in changes if not any(words in fault for fault in faults)]


def test_each_change_to_a_certificate_is_named(copy):
    run = copy("noisy")
    for keys, new in CHANGED_CERTIFICATE.values():
        edit(run / "certificate.json", keys, new)
    rewrite_all(run)
    assert unnoticed(run, "certificate.json", CHANGED_CERTIFICATE) == []


def test_a_certificate_changed_under_the_manifest_alone(copy):
    run = copy("sealed")
    edit(run / "certificate.json", ["title"], "Another")
    rewrite_manifest(run)
    assert caught(run, "certificate.json", "ledger.jsonl")
    assert caught(run, "statement.intoto.json", "predicate")


CHANGED_EVIDENCE = {
    "metric composition.order_advantage": (["metrics", "composition.order_advantage"], nudge),
    "of inverse: is 0.": (["checks", "inverse", 0, "value"], nudge),
    "has the threshold": (["checks", "one_step", 0, "threshold"], 0.5),
    "passed is": (["checks", "state_available", 0, "passed"], False),
    "origin is": (["checks", "one_step", 0, "origin"], "ours"),
    "op is": (["checks", "one_step", 0, "op"], "<="),
    "of one_step is missing": (["checks", "one_step"], lambda checks: checks[:-1]),
    "twice": (["checks", "composition"], lambda checks: checks + checks[:1]),
}


def test_each_change_to_the_evidence_is_named(copy):
    run = copy("noisy")
    evidence = bundle(run, "scored", "test")
    for keys, new in CHANGED_EVIDENCE.values():
        edit(evidence / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)
    assert unnoticed(run, evidence.name, CHANGED_EVIDENCE) == []


@pytest.mark.parametrize(
    ("name", "stage", "table", "change"),
    [
        ("noisy", "test", "steps/latent", first("map", nudge)),
        ("noisy", "test", "steps/latent", first("repeat", lambda repeat: ~repeat)),
        ("noisy", "test", "steps/latent", lambda table: table[1:]),
        ("noisy", "test", "probe/latent", first("permuted_read_0", lambda read: read + 1)),
        ("noisy", "test", "commutators/latent", first("commutator", nudge)),
        ("two_sensors", "test_evidence", "distances", first("wrong", nudge)),
    ],
)
def test_a_changed_row(copy, name, stage, table, change):
    run = copy(name)
    edit_table(bundle(run, "scored", stage), table, change)
    rewrite_all(run)
    assert caught(run, f"table {table}")


def scale_map(run, kind, factor):
    fitted = bundle(run, "fitted")
    entry = next(entry for entry in next(iter(facts(fitted)["sites"].values()))["maps"] if entry["kind"] == kind)
    edit_array(fitted, entry["displacement"]["right"], lambda right: right * factor)
    rewrite_all(run)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("noisy", "action"),
        ("noisy", "random"),
        ("noisy", "shared"),
        ("target_noise", "action"),
        ("continuous", "direct"),
    ],
)
def test_a_changed_map(copy, name, kind):
    run = copy(name)
    scale_map(run, kind, 1 + 1e-5)
    assert caught(run, "fitted/", f"the {kind} map", "refit")


def test_a_map_that_rounding_leaves_open_is_said_to_be(copy):
    """On exact float32 data, the random control regresses on rounding errors."""
    run = copy("exact_float32")
    scale_map(run, "random", 1.001)
    assert any("over 0.01%" in sentence for sentence in audit_run(run).not_verified)
    scale_map(run, "action", 1.001)
    assert caught(run, "fitted/", "the action map", "refit")


@pytest.mark.parametrize(
    ("keys", "new", "word"),
    [
        (["maps", 0, "penalty"], 10.0, "dev selects"),
        (["maps", 0, "dev_errors", 0], nudge, "dev errors"),
        (["probe_penalties", "true", 0], 1e-10, "dev selects"),
        (["scales", "variance"], nudge, "variance"),
        (["left_out"], {"flip": "awkward"}, "left out"),
    ],
)
def test_a_changed_choice(copy, keys, new, word):
    run = copy("sealed")
    edit(bundle(run, "fitted") / "bundle.json", ["facts", "sites", "latent", *keys], new)
    rewrite_all(run)
    assert caught(run, "fitted/", word)


def test_another_primary_site(copy):
    run = copy("continuous")
    edit(bundle(run, "fitted") / "bundle.json", ["facts", "primary"], "half")
    rewrite_all(run)
    assert caught(run, "fitted/", "primary site")


@pytest.mark.parametrize(
    ("name", "array", "change", "word"),
    [
        ("two_sensors", "ridge/1/dev", nudge, "table errors"),
        ("two_sensors", "standardiser/gain", nudge, "standardiser/gain"),
        ("two_sensors", "chart/axes", lambda axes: np.ascontiguousarray(axes[:, ::-1]), "chart/axes"),
        ("own_executor", "chart/scales", nudge, "chart/scales"),
    ],
)
def test_a_changed_fit(copy, name, array, change, word):
    run = copy(name)
    edit_array(bundle(run, "fitted"), array, change)
    rewrite_all(run)
    assert caught(run, word)


def test_a_changed_gate(copy):
    run = copy("sealed")
    edit(run / "frozen.json", ["study", "gates", "probe"], 0.1)
    rewrite_all(run)
    assert caught(run, "frozen.json", "gates.probe")
    assert caught(run, "study.toml", "gates")
    edit(run / "frozen.json", ["identity", "cells", 0, "gates", "probe"], 0.1)
    rewrite_all(run)
    assert caught(run, "frozen.json", "the digest")


@pytest.mark.parametrize(
    ("name", "table", "column"), [("sealed", "observations", "group"), ("own_executor", "entities", "entity")]
)
def test_a_changed_split(copy, name, table, column):
    run = copy(name)
    held = pl.read_parquet(next(bundle(run, "loaded", "dev").glob("*.parquet")).read_bytes())[column][0]
    edit_table(bundle(run, "loaded", "train"), table, first(column, lambda _: pl.lit(held)))
    rewrite_all(run)
    assert caught(run, "data/train", "frozen.json fixed")
    assert caught(run, "data/dev", f'shares the {column} "{held}"')


def test_opening_before_fitting(copy):
    run = copy("noisy")
    lines = ledger(run)
    events = [line["event"] for line in lines]
    lines.insert(events.index("fitted"), lines.pop(events.index("unsealed")))
    rewrite_all(run, lines)
    assert caught(run, "ledger.jsonl", "unsealed before")


def test_opening_against_the_study(copy):
    run = copy("constant")
    for section in ("study", "identity"):
        edit(run / "frozen.json", [section, "unseal"], "if-ready")
    rewrite_all(run)
    assert caught(run, "ledger.jsonl", 'opened against unseal = "if-ready"')


def test_a_broken_chain(copy):
    run = copy("sealed")
    lines = (run / "ledger.jsonl").read_text().splitlines(keepends=True)
    (run / "ledger.jsonl").write_text("".join([*lines[:-2], lines[-1]]).replace('"time": "2', '"time": "1', 1))
    rewrite_manifest(run)
    assert caught(run, "ledger.jsonl", "line 1 does not match its hash")
    assert caught(run, "ledger.jsonl", "does not follow")
