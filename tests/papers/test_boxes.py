"""Boxes and its export, through a tiny random model."""

import re

import pytest

import latentcert
from latentcert.papers.boxes import BoxesSettings, boxes_table

pytestmark = pytest.mark.usefixtures("no_report")


def test_prompts_tell_the_truth_and_hold_objects_out():
    table = boxes_table(BoxesSettings(kind="boxes", model="none", train_contexts=24, test_contexts=8), 0)
    assert [table.filter(split=split)["group"].n_unique() for split in ("train", "dev", "test")] == [8, 2, 2]
    assert table["group"].n_unique() == 12
    for row in table.iter_rows(named=True):
        *sentences, query = row["text"].split(". ")
        box = None
        for sentence in sentences:
            named = re.findall(r"(\w+) box", sentence)
            if len(named) == 1:
                box = named[0] if f"The {row['group']} " in sentence else box
            elif box == named[0] or ("trade" in sentence and box == named[1]):
                box = named[box == named[0]]
        assert (row["answer"], query) == (box, f"So the {row['group']} is in the")
        assert not row["parent"] or named == [each for each in (row["action_source"], row["action_target"]) if each]


@pytest.mark.slow
def test_the_preset_runs_and_its_exported_prompts_are_read_with_their_arguments(cli, tmp_path):
    pytest.importorskip("transformers")
    from tests.tiny_models import save_tiny

    small = {"source.train_contexts": 12, "source.dev_contexts": 3, "source.test_contexts": 10}
    small |= {"source.model": str(save_tiny("llama", tmp_path / "llama")), "source.sites": ["h2"]}
    direct = latentcert.run("boxes", tmp_path / "direct", set=small)
    assert (direct.verdict, direct.claims["combinations"].verdict) == ("NOT_SUPPORTED", "NOT_TESTED")
    assert {"causal.effect", "one_step.relative", "combinations.held_out"} <= direct.metrics.keys()
    assert {"verb=put, target=red", "verb=swap, source=red, target=blue"} <= direct.maps().keys()

    assert cli("export", "boxes", tmp_path / "files", *(f"--set={key}={value}" for key, value in small.items()))[0] == 0
    status, said, _ = cli("check", tmp_path / "files")
    assert (status, '"source" is blank, or one of' in " ".join(said.split())) == (0, True)
