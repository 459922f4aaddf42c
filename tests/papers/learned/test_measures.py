"""The behavioural tests and the shared chart, on planted answers and codes."""

import numpy as np
import polars as pl
import pytest
from scipy import linalg, stats

from latentcert.papers.learned.measures import alignment, behaviour_measures, chart_measures, identified, questions
from latentcert.papers.worlds import WORLDS


def test_the_chart_identifies_held_states_under_a_rigid_motion_alone():
    rng, train, held = np.random.default_rng(0), np.arange(30), np.arange(30, 50)
    roots = rng.normal(size=(50, 8))
    moved = roots @ stats.ortho_group.rvs(8, random_state=rng) + 5
    assert identified(roots, moved + rng.normal(0, 0.05, moved.shape), train, held) == 1
    assert identified(roots, np.vstack([moved[train], np.roll(moved[held], 1, axis=0)]), train, held) == 0
    assert identified(roots, rng.normal(size=(50, 8)), train, held) < 0.2
    assert identified(roots, moved * np.geomspace(0.02, 50, 8), train, held) < 0.5
    assert identified(np.ones((50, 8)), np.ones((50, 8)), train, held) == 0
    assert identified(roots, np.vstack([moved[:40], np.full((10, 8), np.nan)]), train, held) == 0.5
    assert alignment(moved, roots) == pytest.approx(linalg.orthogonal_procrustes(moved, roots)[0])
    # Three states leave five directions open, and those are left where they are.
    assert alignment(roots[:3], roots[:3]) == pytest.approx(np.eye(8))


def test_a_code_for_the_start_state_shares_no_chart():
    state, start = np.tile(np.arange(12), 4), np.tile(np.arange(12), 4)
    depth, code = np.repeat([0, 1, 2, 2], 12), np.eye(12)
    start[12:36] = (start[12:36] + 1) % 12
    split = {"train": np.arange(8), "held": np.arange(8, 12)}
    assert chart_measures(code[state], start, depth, state, **split)["learned.chart"] == 1
    assert chart_measures(code[start], start, depth, state, **split)["learned.chart.depth.2"] < 0.8


@pytest.mark.parametrize("name", ["s4", "z11"])
def test_the_questions_are_what_their_tests_say(name):
    world = WORLDS[name]()
    rows = questions(world, 0, 3, 16).table
    for start, word, answer in rows.select("start", "word", "answer").rows()[::7]:
        for action in word.split():
            start = world.table[start, int(action)]
        assert start == answer
    assert rows.filter(test="loops").select((pl.col("start") == pl.col("answer")).all()).item()
    cases = rows.group_by("test", "case").agg(pl.col("start", "word", "answer").n_unique()).drop("case").unique()
    assert set(cases.rows()) == {("endpoints", 1, 1, 1), ("loops", 1, 1, 1), ("routes", 1, 2, 1), ("pairs", 1, 2, 2)}

    # This model ignores the order of two actions, and fails on words longer than it was trained on.
    blind = pl.when(pl.col("length") > 3).then(-1).otherwise(pl.col("answer").first().over("case"))
    measures = behaviour_measures(rows.with_columns(model_answer=blind), 3)
    shown = ("endpoints", "loops", "routes", "pairs", "endpoints.longer", "incoherence")
    assert [measures[f"learned.{each}"] for each in shown] == [1, 1, 1, 0, 0, 0]
    torn = behaviour_measures(rows.with_columns(model_answer=pl.int_range(pl.len()) + 1000), 3)
    assert torn["learned.incoherence"] == 1
