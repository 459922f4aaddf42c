"""What could be misread is read rightly, refused by its place, or pointed out."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse

import latentcert
from latentcert import InputError
from latentcert.report.text import top_findings
from tests.families import joints, tanks, wheel
from tests.inputs.episodes.test_forms import plan_of
from tests.worlds import as_table, judge_rollout

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def data():
    return wheel(np.random.default_rng(0))


def notes(arguments):
    return " ".join(plan_of(arguments).first_primary.inventory.notes)


def with_item(values, item, dtype=object):
    values = values.astype(dtype)
    values[7, 3] = item
    return values


def flat(data):
    rows = {name: values.reshape(-1, *values.shape[2:]) for name, values in data.items()}
    return rows | {"episode": np.repeat(np.arange(120), 14)}


REFUSALS = {
    "masked actions": (
        lambda d: {"actions": np.ma.masked_equal(with_item(d["actions"], -999, int), -999)},
        "actions, on the way to episode 7, step 4: the value is masked",
    ),
    "None for an action": (lambda d: {"actions": with_item(d["actions"], None).tolist()}, "episode 7, step 4"),
    "NaN for a state": (lambda d: {"states": with_item(d["states"], np.nan, float)}, "states, episode 7, step 3"),
    "an action for each frame": (
        lambda d: {"actions": np.pad(d["actions"], ((0, 0), (0, 1)))},
        'action_timing="from" .* action_timing="to"',
    ),
    "time-major arrays": (lambda d: {name: each.swapaxes(0, 1) for name, each in d.items()}, "time-major"),
    "time-major actions": (lambda d: {"actions": d["actions"].T}, "time-major"),
    "skipped frames": (lambda d: {"actions": np.repeat(d["actions"], 5, axis=1)}, "5 for each step .* stride=5"),
    "one short episode": (
        lambda d: {"actions": [a[: 13 - (index == 9)] for index, a in enumerate(d["actions"])]},
        "12 rows for episode 9, which has 14 frames",
    ),
    "one narrow episode": (
        lambda d: {"representations": [h[:, : 20 - (i == 9)] for i, h in enumerate(d["representations"])]},
        r"episode 9 has shape \(14, 19\)",
    ),
    "a dictionary of actions": (lambda d: {"actions": {"turn": d["actions"]}}, "Join its parts"),
    "a dictionary in each action": (lambda d: {"actions": with_item(d["actions"], {})}, "Join their parts"),
    "complex states": (lambda d: {"states": d["states"] + 0j}, "complex128"),
    "lengths past the padding": (lambda d: {"lengths": [14] * 119 + [15]}, "episode 119 15 frames"),
    "a mask for lengths": (lambda d: {"lengths": np.ones((120, 14), bool)}, "give its sums"),
    "NaN padding": (
        lambda d: {"representations": with_item(d["representations"], np.nan, float)},
        '"7/3".* If it is padding, give lengths',
    ),
    "an id that returns": (
        lambda d: flat(d) | {"episode": np.repeat(np.arange(120) % 100, 14)},
        'episode, row 1400: the episode "0" returns',
    ),
    "flat arrays of unequal length": (lambda d: flat(d) | {"states": flat(d)["states"][1:]}, "Give it 1,680 rows"),
    "flat lengths that count actions": (
        lambda d: flat(d) | {"episode": None, "lengths": [13] * 120},
        "lengths sum to 1,560, and representations has 1,680 rows",
    ),
    "ids for stacked arrays": (lambda d: {"episode": np.arange(120)}, "read as a single frame"),
    "a list of paths": (lambda d: {"representations": ["a.npy", "b.npy"]}, "a list of their arrays"),
    "the state among the sites": (
        lambda d: {"representations": {"latents": d["representations"], "truth": d["states"].astype(np.float32)}},
        '"truth" is the true state itself',
    ),
    "filler for the first prediction from a frame": (
        lambda d: {
            "actions": np.pad(d["actions"], ((0, 0), (0, 1))),
            "predictions": np.pad(d["representations"][:, 1:], ((0, 0), (1, 0), (0, 0))),
            "action_timing": "from",
        },
        "first row is a filler",
    ),
    "a stride past the episodes": (lambda d: {"stride": 14}, "longest episode has 13 steps"),
    "too many blocks": (lambda d: {"blocks": 1500}, "leaves no step"),
    "no such timing": (lambda d: {"action_timing": "next"}, "'from' or 'to'"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_it_is_refused_with_its_place_and_the_way_out(name, data):
    change, message = REFUSALS[name]
    with pytest.raises(InputError, match=message):
        plan_of(data | change(data))


def test_the_state_may_be_a_site_where_the_study_names_the_one_to_test(data):
    sites = {"latents": data["representations"], "truth": data["states"]}
    score = latentcert.score_closure(**data | {"representations": sites}, protocol={"site": "latents"})
    assert score.metrics["one_step.relative"] == latentcert.score_closure(**data).metrics["one_step.relative"]
    assert score.notes[0].startswith("Read 120 episodes of 14 frames")


def test_a_null_in_a_row_that_is_not_read_leaves_labels_as_labels(data):
    taken = [action for episode in data["actions"].tolist() for action in (*episode, None)]
    for actions in (taken, pl.Series(taken), pytest.importorskip("pandas").Series(taken, dtype="Int64")):
        assert plan_of(flat(data) | {"actions": actions, "action_timing": "from"}).digest == plan_of(data).digest


def test_boolean_actions_in_a_table_reach_a_world_model_as_booleans(data):
    table, latents = as_table(data["representations"], data["actions"] > 1, data["states"])
    seen = set()

    def model(context, actions):
        seen.add(actions.dtype.kind)
        return np.repeat(context, actions.shape[1], axis=1)

    latentcert.score_rollout(table, latents, model=model, horizon=2)
    assert seen == {"b"}


def test_a_mistyped_argument_is_matched_to_the_nearest(data):
    with pytest.raises(InputError, match='Did you mean "horizon"'):
        latentcert.score_rollout(**data, horizn=5)
    with pytest.raises(InputError, match="as predictor"):
        latentcert.score_closure(**data, model=print)


def test_a_flat_table_whose_episode_returns_is_refused(data):
    table, latents = as_table(*data.values())
    with pytest.raises(InputError, match=r'observations, row 1401: the episode "0" returns'):
        plan_of({"observations": table.drop("step").with_columns(pl.col("episode") % 100), "representations": latents})


def test_bytes_a_saved_index_and_a_sparse_matrix_are_read(data):
    pandas = pytest.importorskip("pandas")
    names, rows = np.array(["far left", "left", "right", "déjà"]), flat(data)
    expected = plan_of(data | {"actions": names[data["actions"]]}).digest
    encoded = np.strings.encode(names, "utf-8")[rows["actions"]]
    saved = pandas.DataFrame(rows["representations"]).reset_index(names="Unnamed: 0")
    for change in (
        {"actions": encoded},
        {"actions": encoded.astype(object), "representations": saved},
        {"actions": encoded, "representations": scipy.sparse.csr_array(rows["representations"])},
    ):
        assert plan_of(rows | change).digest == expected


def test_whole_numbers_with_a_last_axis_stay_numbers_and_a_note_says_so(data):
    assert "whole numbers" not in notes(data)
    said = notes(data | {"actions": data["actions"][..., None]})
    assert "numbers, with 1 component." in said
    assert "If they are labels, give them as whole numbers with no last axis" in said

    def model(context, actions):
        return np.eye(4, 20)[actions[..., 0]]

    assert judge_rollout(data | {"actions": data["actions"][..., None], "model": model})[1]["reach"] == 0


def test_time_major_arrays_that_fit_by_their_shapes_are_refused(data):
    data["actions"] = np.pad(data["actions"], ((0, 0), (0, 1)))
    assert "taken from" in notes(data | {"action_timing": "from"})
    with pytest.raises(InputError, match="looks time-major"):
        plan_of({n: each.swapaxes(0, 1) for n, each in data.items()} | {"action_timing": "from"})


def test_rows_that_are_alike_at_one_position_as_a_transformers_are_not_time_major(data):
    latents = data["representations"]
    positions = 10 * latents.std() * np.random.default_rng(0).standard_normal(latents.shape[1:])
    changes = {"representations": latents + positions, "actions": np.pad(data["actions"], ((0, 0), (0, 1)))}
    assert "taken from" in notes(data | changes | {"action_timing": "from"})


def test_a_timing_that_cannot_hold_is_refused_and_never_ignored(data):
    table, latents = as_table(*data.values())
    rows = {name: each.reshape(-1, *each.shape[2:]) for name, each in data.items()}
    rows |= {"actions": np.pad(data["actions"], ((0, 0), (0, 1)), "edge").ravel(), "lengths": np.full(120, 14)}
    read, _ = latentcert.read_episodes(rows, observation="representations", action="actions", state="states")
    for given, message in (
        (data | {"action_timing": "to"}, "one action between each two frames"),
        ({"observations": table, "representations": latents, "action_timing": "from"}, "Leave action_timing out"),
        ({"observations": read, "representations": latents, "action_timing": "to"}, "Give it to read_episodes"),
    ):
        with pytest.raises(InputError, match=message):
            plan_of(given)
    assert (
        plan_of({"observations": read, "representations": latents, "action_timing": "from"}).digest
        == plan_of(data).digest
    )


def test_the_columns_that_were_passed_over_are_named(data):
    table, latents = as_table(*data.values())
    table = table.with_columns(cost=pl.lit(1.0), action_x=pl.lit(0.5))
    said = notes({"observations": table, "representations": latents})
    assert '"episode", "step", "action", "state_0", "state_1". Passed over: "cost", "action_x".' in said


@pytest.mark.parametrize("certify", [latentcert.certify_closure, latentcert.certify_rollout])
@pytest.mark.parametrize(("logged", "other"), [("from", "to"), ("to", "from")])
@pytest.mark.parametrize("family", [wheel, lambda rng: joints(rng, felt=1), lambda rng: tanks(rng, logged=True)])
@pytest.mark.slow
def test_a_log_that_is_off_by_one_says_so_first(certify, logged, other, family):
    data = family(np.random.default_rng(0))
    actions = data["actions"]
    data["actions"] = np.concatenate([actions, actions[::-1, :1]][:: 1 if logged == "from" else -1], axis=1)
    options = {"protocol": {"diagnostics": ["alignment", "true_state"]}, "unseal": "never"}
    with pytest.raises(InputError, match=f'Set action_timing="{logged}"'):
        certify(**data, action_timing=other, **options)
    # With one action between each two frames, nothing is refused: the world may answer a step late.
    shifted = data["actions"][:, 1:] if other == "to" else data["actions"][:, :-1]
    right, wrong = certify(**data, action_timing=logged, **options), certify(**data | {"actions": shifted}, **options)
    assert (right.diagnostics["alignment"].label, top_findings(right, 1)) == ("NO_SHIFT_SEEN", [])
    assert f'set action_timing="{logged}"' in top_findings(wrong, 1)[0].advice


def test_misalignment_comes_before_the_other_findings_of_a_failed_run(data):
    certificate = latentcert.certify_closure(**data | {"actions": np.roll(data["actions"], 1, axis=1)})
    assert (certificate.verdict != "SUPPORTED", len(top_findings(certificate, 3)) > 1) == (True, True)
    assert "misaligned" in top_findings(certificate, 1)[0].text


@pytest.mark.parametrize(
    "cells",
    [
        lambda values: [f"{value:.3f} rad" for value in values],
        lambda values: [[value, value] for value in values],
        lambda values: [f"[{value:.3f}, 1.5]" for value in values],
        lambda values: values + 1j,
    ],
)
def test_a_feature_that_is_no_plain_number_is_refused_by_name(cells):
    rng = np.random.default_rng(0)
    entity, query = np.indices((50, 8)).reshape(2, -1)
    keys = {"entity": entity, "query": query, "tone": [f"{10 * each} Hz" for each in query], "remark": ["fine"] * 400}
    sensors = {name: keys | {"level": rng.standard_normal(400)} for name in ("touch", "sound")}
    sensors["sound"] = sensors["sound"] | {"phase": cells(rng.standard_normal(400))}
    with pytest.raises(InputError, match=r'the column "phase" holds .* ignore = \["phase"\]'):
        latentcert.certify_substitution(sensors)
    said = latentcert.certify_substitution(sensors, unseal="never", source={"ignore": ["Phase"]}).notes
    left = 'These columns were passed over: "tone", "remark".'
    assert f'In modalities[sound], the numbers read are "level". {left}' in said
