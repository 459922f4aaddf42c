import polars as pl
import pytest

from tests.audit.forging import bundle, caught, edit, edit_table, first, rewrite_all

pytest.importorskip("transformers")
pytestmark = [pytest.mark.usefixtures("beside_the_model"), pytest.mark.slow]


def forged(run, change):
    edit_table(bundle(run, "scored", "test"), "patches/h2", change)
    rewrite_all(run)
    return run


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (first("flip_unpatched", lambda flip: ~flip), "flip_unpatched that is not the stored logits'"),
        (lambda table: table.with_columns(~pl.col("flip_target")), "causal.flip_rate.target"),
        (lambda table: table.with_columns(flip_wrong=True), "flip_wrong that its margin rules out"),
        (lambda table: table.drop("flip_map"), "boolean columns"),
    ],
)
def test_altered_flips(copy, change, words):
    assert caught(forged(copy("prompts"), change), "evidence/", words)


def test_a_flip_that_only_the_model_can_refute(copy):
    hidden = pl.when("flip_unpatched").then(False).otherwise("flip_target").alias("flip_target")
    run = forged(copy("prompts"), lambda table: table.with_columns(hidden))
    assert not caught(run)
    assert caught(run, "evidence/", "flip_target is False", recapture=40)


@pytest.mark.parametrize("metric", ["causal.flippable", "causal.flip_rate.map"])
def test_an_altered_metric(copy, metric):
    run = copy("prompts")
    edit(run / "certificate.json", ["metrics", metric], lambda value: value + 1)
    rewrite_all(run)
    assert caught(run, "certificate.json", metric)
