"""Inputs that would give a wrong verdict: copied evidence, glitches, shifted logs, stray labels and idle settings."""

import numpy as np
import polars as pl
import pytest

from latentcert.errors import InputError
from latentcert.execution.copied_evidence import refuse_copied_evidence
from latentcert.execution.outliers import gross_outliers
from latentcert.execution.parts import Script
from latentcert.execution.sensors import Sensor
from latentcert.workers.scheduler import Scheduler
from tests.execution import tanks
from tests.execution.judging import judged, planned
from tests.execution.test_files import ROW, put
from tests.execution.test_own_executor import Bilinear
from tests.execution.test_sensors import MADE, U, V, noisy, sensed

RNG = np.random.default_rng(0)
Z, NOISE, JUNK = RNG.standard_normal((160, 3)), *RNG.standard_normal((2, 160, 3))
READOUTS = (Z @ RNG.standard_normal((3, 20)) + 0.01 * RNG.standard_normal((160, 20)))[..., None]
X = np.where(RNG.random((160, 1)) < 0.15, RNG.standard_normal((160, 3)), Z + 0.05 * RNG.standard_normal((160, 3)))
WIDE = Z @ RNG.standard_normal((3, 700)) + RNG.standard_normal((160, 700))


def screened(*sensors):
    names = list(range(len(Z)))
    refuse_copied_evidence([Sensor.of_array(each, "sensor", names, names, None) for each in sensors], READOUTS)


COPIES = {
    "itself": (X, X),
    "other units and order": (X, 1 - 2.54 * X[:, ::-1]),
    "another scale": (X, np.exp(X)),
    "other axes": (X, X @ RNG.standard_normal((3, 3))),
    "rounded": (X, X.round(1)),
    "a little noise": (X, X + 0.05 * NOISE),
    "one of its values": (X, X[:, :1]),
    "as steps": (X, X[..., None]),
    "with gaps": (X, np.where(NOISE > 1.5, np.nan, X)),
    "with marks": (X, np.where(NOISE > 2, 9999, X)),
    "each beside noise": (np.c_[X, NOISE], np.c_[X, JUNK]),
    "wider than the entities": (WIDE, 3 * WIDE),
    "among three": (X, Z + NOISE, X),
}
SEPARATE = {
    "two precise views": (Z + 0.04 * NOISE, Z + 0.04 * JUNK),
    "one exact value in common": (Z[:, :2], Z[:, 1:]),
    "marks for the same entities": tuple(np.where(X > 2, -999, Z + 0.3 * each) for each in (NOISE, JUNK)),
    "two wide views": (WIDE[:, :350], WIDE[:, 350:]),
    "a constant in common": (np.c_[Z[:, 0], np.full(160, 0.1)], np.c_[JUNK, np.full(160, 0.1)]),
}


@pytest.mark.parametrize("name", COPIES)
def test_the_same_evidence_twice_is_refused(name):
    with pytest.raises(InputError, match="cannot be fused with itself"):
        screened(*COPIES[name])


@pytest.mark.parametrize("name", SEPARATE)
def test_sensors_that_were_read_separately_are_not(name):
    assert screened(*SEPARATE[name]) is None


def test_a_study_that_would_fuse_a_copy_is_refused_before_any_fit():
    read = noisy(np.random.default_rng(0), U, V)
    with pytest.raises(InputError, match=r'modalities\[b\].*"feature_\d" at step 0 is also in'):
        planned(sensed(a=read, b=3 * read - 1))
    assert planned(sensed(a=read, b=read), compiler_updates=0).digest


@pytest.mark.parametrize(
    ("where", "values", "lost"),
    [
        (np.s_[3, 7], 9999, True),
        (np.s_[3, 0], -30, True),
        (np.s_[3, 2:9], -999, True),
        (np.s_[::4, 5], 99, True),
        (np.s_[3], 40 * READOUTS[3], False),
        (np.s_[:16, 10:], 200 + READOUTS[:16, 10:], False),
        (np.s_[:60, 5], 200 + READOUTS[:60, 5].round(1), False),
    ],
    ids=["a mark", "a spike", "a run of marks", "many marks", "a large entity", "a latch", "impacts"],
)
def test_glitches_are_lost_and_unusual_responses_are_kept(where, values, lost):
    observed, expected = READOUTS.copy(), np.zeros(READOUTS.shape, bool)
    observed[where], expected[where] = values, lost
    assert np.array_equal(gross_outliers([observed])[0], expected)


@pytest.mark.parametrize(
    ("part", "row"), [("train", ROW), ("test", (pl.col("entity") == "150") & (pl.col("step") == 7))]
)
def test_a_mark_in_the_trajectories_gives_the_study_of_a_blank(part, row):
    marked, blank = (
        planned(tanks.arguments(MADE | {"trajectories": put(row, level_1=value)(MADE["trajectories"])}))
        for value in (9999.0, None)
    )
    assert marked.first_primary.inventory.part_digests == blank.first_primary.inventory.part_digests
    first = MADE["trajectories"].select(row.arg_true().min()).item()
    assert any(f"row {first + 1} has a gross outlier" in note for note in marked.notes)
    earlier = marked.first_primary.source.as_read_earlier(part, Scheduler())
    assert max(each.max() for each in earlier.under("observed").values()) == 9999


@pytest.mark.parametrize(
    ("effect", "error", "rest", "shifted"),
    [
        ([1, 0, 0], 0.0, 0, True),
        ([1, 0, 0], 0.01, 0, True),
        ([1], 0.01, 0, True),
        ([1, 0.2, 0.04], 0.01, 0, False),
        ([1, 0, 0], 0.01, 1, False),
        ([1, 0, 0], 1.0, 0, False),
    ],
    ids=["exact", "noisy", "one step", "a short memory", "scored a step later", "fails anyway"],
)
def test_an_effect_of_order_must_outlast_the_first_step_of_the_tail(effect, error, rest, shifted):
    actions = [np.array([*pushes, *[0.0] * (rest + len(effect))])[:, None] for pushes in ([2, -1], [-1, 2])]
    script = Script(["A B", "B A"], actions, [np.arange(len(each)) >= 2 + rest for each in actions])
    predicted = np.outer(Z[:, 0], np.repeat([*effect, *np.zeros(len(effect))], 2))
    true = predicted + error * np.random.default_rng(0).standard_normal(predicted.shape)
    assert (script.shifted_order(predicted, true, 0.5) is not None) == shifted


def test_a_device_with_no_memory_does_not_pass_on_a_log_of_the_actions_taken_from_each_row():
    class Delayed(Bilinear):
        def features(self, observation, action, theta):
            return super().features(observation[:, 0, :0], action[:, 0], theta)

    before = pl.col("action_1", "action_2").shift(fill_value=0).over("entity", "word")
    rows = MADE["trajectories"].join(MADE["entities"], on="entity").with_columns(before.name.suffix("_before"))
    rows = rows.with_columns(
        level_1=pl.col("action_1_before") * pl.col("attribute_pump"),
        level_2=pl.col("action_2_before") * pl.col("attribute_leak"),
    )
    rng, made = np.random.default_rng(0), MADE | {"trajectories": rows.select(MADE["trajectories"].columns)}
    claims = judged(sensed(made, a=noisy(rng, U), b=noisy(rng, V)) | {"executor": Delayed()}, history=2).claims
    assert (claims["fusion_closure"].verdict, claims["execution"].verdict) == ("SUPPORTED", "UNTESTABLE")
    assert "taken from it" in claims["ordered_execution"].reason


@pytest.mark.parametrize("table", ["hum", "trajectories"])
@pytest.mark.parametrize("label", ["session", "category", "group"])
def test_a_label_counts_in_whichever_table_it_stands(label, table):
    bare, column = MADE | {"entities": MADE["entities"].drop("split")}, pl.col("entity").str.head(2).alias(label)
    here, there, nowhere = (
        planned(tanks.arguments(bare | {name: bare[name].with_columns(column) for name in names}))
        for names in ([table], ["entities"], [])
    )
    digests = [plan.first_primary.inventory.part_digests for plan in (here, there, nowhere)]
    assert digests[0] == digests[1] != digests[2]
    assert not any("passed over" in note for note in here.notes)


@pytest.mark.parametrize("setting", [{"executor_updates": 7}, {"executor_rate": 0.1}, {"executor": "program"}])
def test_a_setting_of_our_executor_is_refused_beside_the_users_own(setting):
    with pytest.raises(InputError, match=f"nothing would use protocol.{next(iter(setting))}"):
        planned(tanks.with_executor(Bilinear(), **setting))


def test_the_settings_that_an_earlier_release_stored_beside_it_are_taken():
    assert planned(tanks.with_executor(Bilinear(), executor_updates=30_000, table_error=1.0), executor="step").digest
