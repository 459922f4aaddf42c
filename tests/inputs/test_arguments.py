"""Reading actions with arguments, and handing them back."""

import numpy as np
import polars as pl
import pytest

from latentcert import InputError
from latentcert.inputs.combinations import Combinations
from latentcert.inputs.episodes.arguments import planned_labels
from latentcert.runs.arguments import closure_draft
from latentcert.runs.plan import make_plan
from latentcert.workers.scheduler import Scheduler

RNG = np.random.default_rng(0)
LATENTS = RNG.standard_normal((20, 4, 3))
VERB, BEAKER = RNG.choice(["fill", "shake"], (20, 3)), RNG.integers(3, size=(20, 3)).astype(np.int16)
LACKS = VERB == "shake"
BLANKS = {
    "masked": np.ma.array(BEAKER, mask=LACKS),
    "none": np.where(LACKS, None, BEAKER),
    "nan": np.where(LACKS, np.nan, BEAKER),
    "empty": np.where(LACKS, "", BEAKER.astype(str)),
}


def table():
    columns = {"action_verb": VERB, "action_beaker": BLANKS["none"]}
    columns = {name: [value for row in each.tolist() for value in (None, *row)] for name, each in columns.items()}
    return pl.DataFrame({"episode": np.repeat(np.arange(20), 4), "step": np.tile(np.arange(4), 20), **columns})


def planned(**arguments):
    options = {key: arguments.pop(key) for key in ("stride", "lengths") if key in arguments}
    latents = LATENTS.reshape(80, 3) if "observations" in arguments else LATENTS
    return make_plan(closure_draft(options, representations=latents, **arguments), Scheduler())


def test_every_form_and_kind_of_blank_is_the_same_study(tmp_path):
    table().write_csv(tmp_path / "log.csv")
    plans = [planned(actions={"verb": VERB, "beaker": each}) for each in BLANKS.values()]
    plans += [planned(observations=each) for each in (table(), table().to_dict(as_series=False), tmp_path / "log.csv")]
    plans.append(planned(actions=[{"verb": a, "beaker": b} for a, b in zip(VERB, BLANKS["masked"], strict=True)]))
    assert len({str(plan.cells[0].inventory.part_digests) for plan in plans}) == 1
    said = '"verb" is one of "fill", "shake"; "beaker" is blank, or one of "0", "1", "2". They form 4 combinations'
    assert all(said in plan.notes[0] for plan in plans)


@pytest.mark.parametrize("form", ["arrays", "frame", "file"])
def test_a_predictor_gets_the_names_in_their_order_and_the_values_in_their_type(form, tmp_path):
    table().write_csv(tmp_path / "log.csv")
    given = {"actions": {"verb": VERB, "beaker": BLANKS["masked"]}}
    given = given if form == "arrays" else {"observations": table() if form == "frame" else tmp_path / "log.csv"}
    seen = set()
    planned(**given, predictor=lambda h, action: seen.add(repr(action)) or h)
    expected = [{"verb": "shake", "beaker": None}, *({"verb": "fill", "beaker": each} for each in range(3))]
    assert seen == set(map(repr, expected))


def test_arrays_of_labels_go_back_to_their_dtype_and_mask_and_a_planner_may_answer_so():
    combinations, labels = Combinations.of({"verb": VERB.ravel(), "beaker": BLANKS["masked"].ravel()}, "actions")
    given, known = combinations.as_given(labels.to_numpy().reshape(20, 3)), list(combinations.values)
    assert (given["beaker"].dtype, given["beaker"].tolist()) == (np.int16, BLANKS["masked"].tolist())
    assert [known[int(place)] for place in planned_labels(given, 20, combinations, known).ravel()] == labels.to_list()
    with pytest.raises(InputError, match='"verb=shake, beaker='):
        planned_labels({"verb": VERB, "beaker": BEAKER}, 20, combinations, known)
    with pytest.raises(InputError, match="dictionary of"):
        planned_labels(VERB, 20, combinations, known)


def test_padding_may_hold_anything_and_columns_of_numbers_stay_continuous():
    padded = np.where(np.arange(3) < 2, BEAKER, RNG.random((20, 3)))
    assert "form 6 combinations" in planned(actions={"verb": VERB, "beaker": padded}, lengths=[3] * 20).notes[0]
    numbers = table().with_columns(
        pl.col("action_verb").str.len_chars(), action_beaker=pl.col("action_verb").rank("dense")
    )
    assert "numbers, with 2 components" in planned(observations=numbers).notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": {"verb": VERB}}, "under two entries"),
        ({"actions": {"verb": VERB, "force": LATENTS[:, 1:, 0]}}, "60 different numbers"),
        ({"actions": {"verb": VERB, "force": LATENTS[:, 1:]}}, "one label a step"),
        ({"actions": {"verb": VERB, "beaker": np.zeros((20, 4), int)}}, "Give them alike"),
        ({"actions": {"verb": np.where(LACKS, "", VERB), "beaker": BLANKS["nan"]}}, r"on the way to episode \d+, step"),
        ({"actions": {"verb": VERB, "beaker": BEAKER}, "stride": 2}, "stride"),
        ({"actions": {"a": np.where(LACKS, "x, b=1", "x"), "b": np.where(LACKS, "", "1")}}, "both written"),
    ],
)
def test_what_is_no_verb_with_arguments_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        planned(**arguments)
