"""Systems of which only a part is observed, and words whose readouts could show an order without any memory."""

import numpy as np
import polars as pl
import pytest

import latentcert
from benchmarks import hidden_state
from examples import hotplates
from latentcert.checks.arrays import Bundle
from latentcert.execution import state_space
from latentcert.execution.claims import ExecutionGates
from latentcert.execution.executors import is_hopeless, oracle_advice
from latentcert.execution.parts import Script
from latentcert.execution.readout_chart import ReadoutChart
from latentcert.execution.settings import ExecutionProtocol
from latentcert.method import Cell
from tests.execution.judging import judged

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = hotplates.WORDS | {"chart_rank": 2, "compiler_updates": 0}


def certified(out, change=lambda table: table, protocol=None, **options):
    made = hotplates.tables(60)
    trajectories = change(made.pop("trajectories"))
    return latentcert.certify_execution(trajectories, made, protocol=QUICK | (protocol or {}), out=out, **options)


@pytest.mark.slow
def test_the_plates_pass_by_default_and_no_network_is_trained():
    certificate = hotplates.main()
    assert (certificate.verdict, certificate.metrics["chart.rank"]) == ("SUPPORTED", 2)
    assert "executor.updates" not in certificate.metrics


def test_the_state_space_executor_carries_a_hysteresis_over_to_a_new_order():
    made = judged(hidden_state.study("battery", 0), executor_updates=10, compiler_updates=0)
    assert (made.facts["executor"], made.metrics["oracle.nmse.test"] < 0.05) == ("state_space", True)


@pytest.mark.slow
def test_the_network_is_chosen_where_the_state_saturates():
    rng, made = np.random.default_rng(0), hotplates.tables(60)
    table, gain = made.pop("trajectories"), rng.uniform(0.7, 1.3, 60)
    level, levels = np.zeros(60), []
    for step, action in table[::60].select("step", "action").rows():
        level = 2 * np.tanh((0.95 * level + gain * action) / 2) if step else np.zeros(60)
        levels.append(level * gain)
    given = {"trajectories": table.with_columns(kelvin=np.concatenate(levels)), "modalities": made, "protocol": QUICK}
    made = judged(given, executor_updates=1000, executor_width=32, executor_rate=0.01)
    assert (made.facts["executor"], [updates for updates, _ in made.facts["checkpoints"]]) == ("step", [500, 1000])
    assert made.metrics["oracle.nmse.dev"] < made.metrics["executor.state_space"] / 2


def test_a_gated_leak_is_recovered_exactly():
    def observed(inputs, gain):
        states = [0 * gain]
        for u in inputs:
            states.append(states[-1] * np.exp(-0.1 - 0.5 * abs(u)) + gain * u)
        return np.transpose(states)[..., None]

    def script(words):
        return Script(
            [str(w) for w in words], [np.array(w, float)[:, None] for w in words], [np.ones(9, bool)] * len(words)
        )

    theta, fitting, new = (
        np.linspace(-1, 1, 9)[:, None],
        [[1, 1] + [0] * 7, [-2, 0, 1] + [0] * 6],
        [1, -2, -2] + [0] * 6,
    )
    fits = state_space.candidates(script(fitting), [observed(w, 2 + theta[:, 0]) for w in fitting], theta)
    one_mode = [fit for fit in fits if len(fit["modes"]) == 1 and fit["weights"].shape[1] == 2]
    predicted = [state_space.terms(theta, 2) @ state_space.readout_terms(fit, script([new])) for fit in one_mode]
    assert min(np.abs(each - observed(new, 2 + theta[:, 0])[:, 1:, 0]).max() for each in predicted) < 1e-3


@pytest.mark.parametrize("rank", [1, 2, 6])
def test_the_rank_is_that_of_the_signal_and_not_of_the_noise(rank):
    rng = np.random.default_rng(rank)
    loadings = rng.standard_normal((rank, 41)) * 0.7 ** np.arange(rank)[:, None]

    def part(count):
        observed = rng.standard_normal((count, rank)) @ loadings + 0.15 * rng.standard_normal((count, 41))
        arrays = {"observed/A": observed[..., None], "scored/A": np.ones(40, bool)}
        return Bundle(arrays, {"entities": pl.DataFrame({"entity": range(count)})})

    assert ReadoutChart.chosen(part(90), part(30), ["A"], "auto").rank == rank


@pytest.mark.parametrize(
    ("errors", "rival", "stops"),
    [
        ([9.0, 3.0], 0.001, False),
        ([0.3, 0.1, 0.05], 0.01, False),
        ([0.3, 0.2, 0.19], 0.01, True),
        ([0.3, 0.1, 0.15], 0.5, False),
        ([0.3, 0.1, 0.15, 0.12], 0.5, True),
    ],
)
def test_training_stops_when_it_overfits_or_cannot_catch_up(errors, rival, stops):
    assert is_hopeless([(500 << n, error) for n, error in enumerate(errors)], rival, 32_000) == stops


@pytest.mark.parametrize(
    ("fit_nmse", "errors", "more"),
    [(0.01, [2.0, 1.9], False), (0.01, [1.0, 3.0], False), (2.0, [1.0, 3.0], False), (2.0, [3.0, 1.0], True)],
)
def test_more_updates_are_advised_only_to_a_network_that_underfits_and_still_gains(fit_nmse, errors, more):
    cell = Cell(0, "if-ready", ExecutionProtocol(**hotplates.WORDS, executor="step"), ExecutionGates())
    advice = oracle_advice({"checkpoints": list(zip([15_000, 30_000], errors, strict=True))}, fit_nmse, cell)
    assert ("executor_updates" in advice, "history" in advice, '"auto"' in advice) == (more, fit_nmse > 1, True)


class Lagged:
    """Least squares on the lags and their products with θ. The true system is of this form, nearly."""

    def features(self, observation, action, theta):
        lags, terms = np.hstack([observation[..., 0], action[..., 0]]), np.column_stack([np.ones(len(theta)), theta])
        return (lags[:, :, None] * terms[:, None]).reshape(len(theta), -1)

    def fit(self, observation, action, theta, next_observation):
        # The oldest comes first, and before a word the plate rests.
        assert action[:3, :, 0].tolist() == [row[-action.shape[1] :] for row in ([0, 0, 1], [0, 1, 1], [1, 1, 1])]
        assert observation[1:3, -1].tolist() == next_observation[:2].tolist()
        self.weights = np.linalg.lstsq(self.features(observation, action, theta), next_observation)[0]

    def __call__(self, observation, action, theta):
        return self.features(observation, action, theta) @ self.weights


def test_an_own_executor_gets_the_same_history_in_rollouts_as_in_training(tmp_path):
    assert certified(tmp_path, protocol={"history": 3}, executor=Lagged()).metrics["oracle.nmse.test"] < 0.2


class Remembering(Lagged):
    """`Lagged` with two steps of history, which it keeps itself."""

    def fit(self, observation, action, theta, next_observation):
        def lags(words, mode):
            padded = [np.pad(each, ((0, 0), (1, 0), (0, 0)), mode) for each in words]
            return np.hstack([np.stack([each[:, :-1], each[:, 1:]], axis=2) for each in padded]).reshape(-1, 2, 1)

        following = np.hstack(next_observation)
        rows = self.features(lags(observation, "edge"), lags(action, "constant"), theta.repeat(following.shape[1], 0))
        self.weights = np.linalg.lstsq(rows, following.reshape(-1, 1))[0]

    def __call__(self, observation, action, theta, state):
        seen, taken = state or (observation, 0 * action)
        lags = np.stack([seen, observation], axis=1), np.stack([taken, action], axis=1)
        return super().__call__(*lags, theta), (observation, action)


def test_an_own_executor_that_keeps_a_state_equals_one_that_is_given_the_history(tmp_path):
    kept = certified(tmp_path / "kept", executor=Remembering())
    given = certified(tmp_path / "given", protocol={"history": 2}, executor=Lagged())
    assert kept.metrics == pytest.approx(given.metrics)


def test_reversed_words_that_are_scored_on_different_inputs_show_no_order(tmp_path):
    def driven(table):
        return table.with_columns(scored=pl.col("step") > 0)

    options = {"protocol": {"history": 3, "compiler_updates": 10}, "executor": Lagged()}
    certificate = certified(tmp_path / "new", driven, **options)
    claim = certificate.claims["ordered_execution"]
    assert (claim.verdict, "shared tail" in claim.reason) == ("UNTESTABLE", True)
    assert any(note.startswith("ordered_execution will be UNTESTABLE") for note in certificate.notes)
    assert certified(tmp_path / "tail", **options).claims["ordered_execution"].checks[0].name == "commutator_error"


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
