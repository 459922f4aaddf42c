import polars as pl

import latentcert
from latentcert.builtin.alchemy.prompts import AlchemySettings, alchemy_table
from latentcert.sources.splits import SPLITS
from tests.tiny_models import tiny_model, tiny_tokenizer


def test_a_single_possible_answer_earns_no_behaviour(cli, tmp_path, no_report):
    settings = AlchemySettings(kind="alchemy", model="none", train_contexts=8, dev_contexts=2, test_contexts=2)
    table = pl.concat(alchemy_table(settings, 0, split) for split in SPLITS).with_columns(answer=pl.lit("red"))
    certificate = latentcert.certify_closure(
        table,
        model=tiny_model("llama"),
        tokenizer=tiny_tokenizer(),
        source={"sites": ["h2"]},
        protocol={"diagnostics": []},
        out=tmp_path,
    )
    assert [certificate.claims[name].verdict for name in ("behaviour", "causal_use")] == ["UNTESTABLE"] * 2
    assert any('Every answer is "red"' in note for note in certificate.notes)
    assert cli("audit", tmp_path)[0] == 0
