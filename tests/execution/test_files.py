"""The tables of an execution study: what is refused, and what leaves the study the same."""

import re

import polars as pl
import pytest

from latentcert.errors import InputError
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler
from tests.execution import tanks

MADE = tanks.tables()
TEST, FILL = pl.col("entity") >= "120", pl.col("word") == "fill"
RUN = (pl.col("entity") == "007") & FILL
ROW = RUN & (pl.col("step") == 2)


def plan(folder, made=MADE, **protocol):
    return make_plan(read_study(tanks.write(folder, made, **protocol), {}), Scheduler())


def put(where, **values):
    return lambda t: t.with_columns(pl.when(where).then(v).otherwise(n).alias(n) for n, v in values.items())


def disguised(table):
    copy = table.filter(word="fill drain").with_columns(word=pl.lit("fill top"))
    return pl.concat([table.filter(pl.col("word") != "fill top"), copy])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("trajectories", lambda t: t.drop("scored"), 'no column "scored"'),
        ("trajectories", lambda t: t.drop("action_1", "action_2"), "no action column"),
        ("trajectories", lambda t: t.drop("level_1", "level_2"), "no numeric column"),
        ("trajectories", lambda t: t.with_columns(pl.col("step") + 1), 'no entity has step 0 of the word "fill"'),
        ("trajectories", put(ROW, step=-2), "row 369: the step is -2"),
        ("trajectories", lambda t: pl.concat([t, t.filter(ROW)]), 'entity "007", word "fill" has step 2 twice'),
        ("trajectories", lambda t: t.filter(~(TEST & FILL)), 'no rows of the word "fill" for "120"'),
        ("trajectories", put(RUN & (pl.col("step") == 5), step=6), 'step 6 has no value of "level_1" for "000"'),
        ("trajectories", put(pl.col("entity") == "007", level_1=None, level_2=None), 'any fitting word for "007"'),
        ("trajectories", lambda t: t.filter(pl.col("word") != "top fill"), 'no word "top fill". Did you mean'),
        ("trajectories", put(TEST & FILL, level_1=None), 'step 0 has no value of "level_1" for "120"'),
        ("trajectories", put(ROW, action_2=None), 'row 369: the column "action_2" is empty'),
        ("trajectories", put(ROW, action_1=0.9), 'row 369: at step 2 of the word "fill", the action of entity "007"'),
        ("trajectories", put(ROW, scored=True), '"scored" of entity "007"'),
        ("trajectories", put(pl.col("word") == "top", scored=False), '"top" has no scored step'),
        ("trajectories", put(pl.col("word") == "top fill", scored=True), 'its reverse "top fill" has 8'),
        ("trajectories", disguised, '"fill top" has the actions that "fill drain"'),
        ("drip", lambda t: t.with_columns(entity="tank " + pl.col("entity")), 'drip.csv has no rows for "000"'),
        ("drip", lambda t: t.filter(~TEST), 'drip.csv: step 0 has no value of "x" for "120"'),
        ("drip", put(TEST, step=pl.col("step") + 1), "only 60 of 180 entities have step 3"),
        ("entities", lambda t: t.tail(-1), 'no row for "000"'),
        ("entities", put(pl.col("split") == "dev", split=pl.lit("train")), "The dev split has 0 entities"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, name, damage, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(tmp_path, MADE | {name: damage(MADE[name])})


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ({"match_on": ["lake"]}, 'Did you mean "leak"?'),
        ({"blind": {"drop": ["leak"]}}, 'Did you mean "drip"?'),
        ({"test_words": ["fill top", "fill  top"]}, "listed twice"),
    ],
)
def test_a_bad_protocol_is_refused(tmp_path, protocol, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(tmp_path, **protocol)


def test_words_without_spaces_cannot_hide_a_seen_order(tmp_path):
    made = MADE | {"trajectories": MADE["trajectories"].with_columns(pl.col("word").str.replace(" ", ""))}
    words = {"fit_words": tanks.FIT, "dev_words": tanks.DEV, "test_words": tanks.TEST}
    with pytest.raises(InputError, match="no order to test"):
        plan(tmp_path, made, **{key: [word.replace(" ", "") for word in each] for key, each in words.items()})


def test_order_blank_first_actions_and_unneeded_rows_leave_the_study_the_same(tmp_path):
    rows = put(pl.col("step") == 0, action_1=None)(MADE["trajectories"])
    needed = rows.filter((pl.col("entity") >= "120") | ~pl.col("word").is_in(tanks.TEST))
    tidy = needed.with_columns(pl.col("word").str.replace(" ", "  "), attribute_leak=pl.col("level_1"))
    shuffled = {
        name: table.sample(fraction=1, shuffle=True, seed=0) for name, table in (MADE | {"trajectories": tidy}).items()
    }
    other = {name: table.select(reversed(table.columns)) for name, table in shuffled.items()}
    assert plan(tmp_path / "a").digest == plan(tmp_path / "b", other).digest


def test_the_open_parts_hold_no_test_word_and_no_test_entity(tmp_path):
    source = plan(tmp_path).first_primary.source
    for part in (source.load(name, Scheduler()) for name in ("train", "dev")):
        assert part.tables["entities"]["entity"].max() < "120"
        assert not [name for name in part.arrays if name.partition("/")[2] in tanks.TEST]


def test_a_sensor_with_one_row_for_each_entity_needs_no_step(tmp_path):
    single = MADE["drip"].filter(step=0)
    given = plan(tmp_path / "a", MADE | {"drip": single})
    assert plan(tmp_path / "b", MADE | {"drip": single.drop("step")}).digest == given.digest
    with pytest.raises(InputError, match='has no column "step"'):
        plan(tmp_path / "c", MADE | {"drip": MADE["drip"].drop("step")})


def test_the_entities_table_is_described_and_a_slip_in_its_names_refused(tmp_path):
    made = MADE | {"entities": MADE["entities"].with_columns(Date=pl.lit("Monday"))}
    (note,) = (each for each in plan(tmp_path, made).notes if each.startswith("In entities.csv"))
    assert 'passed over: "date".' in note
    with pytest.raises(InputError, match=r'Did you mean "Date", in entities\.csv'):
        make_plan(read_study(tanks.write(tmp_path, made), {"source.columns": {"Dat": "session"}}), Scheduler())


@pytest.mark.parametrize("table", ["entities", "hum", "trajectories"])
def test_a_session_that_only_some_rows_have_is_refused(table, tmp_path):
    made = MADE | {table: MADE[table].with_columns(session=pl.when(entity="000").then(pl.lit("Monday")))}
    with pytest.raises(InputError, match=f'{table}.*: the column "session" is empty in'):
        plan(tmp_path, made)


@pytest.mark.parametrize("labels", [["session"], ["session", "group"]])
def test_sessions_that_no_two_groups_share_are_refused(labels, tmp_path):
    names = pl.col("entity").str.head(2) if "group" in labels else pl.col("entity")
    entities = MADE["entities"].drop("split").with_columns(names.alias(label) for label in labels)
    with pytest.raises(InputError, match="share their session with no other group"):
        plan(tmp_path, MADE | {"entities": entities})
