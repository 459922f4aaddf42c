"""Systems of which only a part is observed, and words whose readouts could show an order without any memory."""

import numpy as np
import polars as pl
import pytest

import latentcert
from examples import hotplates
from latentcert.execution.parts import Script

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("no_report")
QUICK = hotplates.WORDS | {"chart_rank": 2, "executor_updates": 1, "compiler_updates": 0}


def certified(out, change=lambda table: table, protocol=None, **options):
    made = hotplates.tables(60)
    trajectories = change(made.pop("trajectories"))
    return latentcert.certify_execution(trajectories, made, protocol=QUICK | (protocol or {}), out=out, **options)


@pytest.mark.slow
def test_the_plate_alone_fails_with_advice_that_then_works():
    without, with_history = hotplates.main()
    assert (without.claims["oracle_development"].verdict, without.unsealed) == ("NOT_SUPPORTED", False)
    assert "Set protocol.history, to 3" in without.claims["execution"].reason
    assert with_history.metrics["oracle.nmse.test"] < 0.2
    assert with_history.claims["ordered_execution"].verdict == "SUPPORTED"


class Lagged:
    """Least squares on the lags and their products with θ. The true system is of this form, nearly."""

    def features(self, observation, action, theta):
        lags, terms = np.hstack([observation[..., 0], action[..., 0]]), np.column_stack([np.ones(len(theta)), theta])
        return (lags[:, :, None] * terms[:, None]).reshape(len(theta), -1)

    def fit(self, observation, action, theta, next_observation):
        # The oldest comes first, and before a word the plate rests.
        assert action[:3, :, 0].tolist() == [[0, 0, 1], [0, 1, 1], [1, 1, 1]]
        assert observation[1:3, -1].tolist() == next_observation[:2].tolist()
        self.weights = np.linalg.lstsq(self.features(observation, action, theta), next_observation)[0]

    def __call__(self, observation, action, theta):
        return self.features(observation, action, theta) @ self.weights


def test_an_own_executor_gets_the_same_history_in_rollouts_as_in_training(tmp_path):
    assert certified(tmp_path, protocol={"history": 3}, executor=Lagged()).metrics["oracle.nmse.test"] < 0.2


def test_reversed_words_that_are_scored_on_different_inputs_show_no_order(tmp_path):
    def driven(table):
        return table.with_columns(scored=pl.col("step") > 0)

    options = {"protocol": {"history": 3, "compiler_updates": 10}, "executor": Lagged()}
    certificate = certified(tmp_path / "new", driven, **options)
    claim = certificate.claims["ordered_execution"]
    assert (claim.verdict, "shared tail" in claim.reason) == ("UNTESTABLE", True)
    assert any(note.startswith("ordered_execution will be UNTESTABLE") for note in certificate.notes)
    assert certified(tmp_path / "tail", **options).claims["ordered_execution"].verdict != "UNTESTABLE"


def test_history_is_refused_where_nothing_would_use_it(tmp_path):
    with pytest.raises(latentcert.InputError, match="for the step executor"):
        certified(tmp_path, protocol={"history": 2, "executor": "program"})


@pytest.mark.parametrize(
    ("reverse", "fault"),
    [
        ([-1, 2, 0, 0], None),
        ([-1, 2, 0, 1], "different inputs on their scored steps"),
        ([-1, 1.4, 0, 0], "size or the length"),
        ([-1, 2, 0, 0, 0], "size or the length"),
    ],
)
def test_reversed_words_must_differ_in_order_alone(reverse, fault):
    actions = [np.array(inputs, float)[:, None] for inputs in ([2, -1, 0, 0], reverse)]
    why = Script(["A B", "B A"], actions, [np.arange(len(a)) >= len(a) - 2 for a in actions]).false_order()
    assert why is None if fault is None else fault in why
