import numpy as np
import pytest
from scipy.integrate import solve_ivp

import latentcert
from latentcert.execution.design import design_checks
from latentcert.execution.parts import script_of, sensitivities
from latentcert.execution.readout_chart import ReadoutChart
from latentcert.papers import CATALOGUE
from latentcert.papers import oscillator as physics
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_report")
SMALL = {
    "source.levels": 3,
    "protocol.fit_words": ["A", "B", "C"],
    "protocol.dev_words": ["A C"],
    "protocol.executor_updates": 20,
    "protocol.executor_width": 8,
    "protocol.compiler_updates": 3,
    "protocol.table_error": 1.0,
    "protocol.chart_rank": 2,
}


@pytest.fixture(scope="module")
def world():
    source = make_plan(read_study("oscillator", {}, CATALOGUE), Scheduler()).first_primary.source
    return source.protocol, {part: source.load(part, Scheduler()) for part in ("train", "dev", "test")}


def test_the_chart_and_the_commutator_are_those_of_the_paper(world):
    protocol, parts = world
    assert [part.tables["entities"].height for part in parts.values()] == [125, 64, 64]
    chart = ReadoutChart.of(parts["train"], protocol.fit_words, 3)
    assert (len(chart.chart.mean), round(chart.residual(parts["train"]), 6)) == (3060, 0.102265)
    true = chart.responses(parts["test"], protocol.test_words)
    commutators = script_of(parts["test"], protocol.test_words).commutators(true)
    assert np.sqrt(np.square(commutators).mean()) == pytest.approx(0.62016, rel=0.02)
    paper = {"sensitivity.stiffness": 0.09509, "sensitivity.damping": 0.03925, "sensitivity.yield_force": 0.09041}
    assert sensitivities(parts["test"].tables["entities"], true) == pytest.approx(paper, rel=0.1)


@pytest.mark.parametrize(("modality", "blind"), [("decay", 2), ("hysteresis", 1)])
def test_each_modality_is_exactly_blind_to_one_attribute_and_sees_the_others(world, modality, blind):
    for part in world[1].values():
        evidence = part.arrays[f"evidence/{modality}"]
        grid = evidence.reshape(*[round(len(evidence) ** (1 / 3))] * 3, -1)
        assert [not np.ptp(grid, axis=axis).any() for axis in range(3)] == [axis == blind for axis in range(3)]


def test_design_holds_and_would_refuse_a_false_blindness(world):
    protocol, parts = world
    assert [made.passed for made in design_checks(protocol, parts["train"], parts["dev"])] == [True] * 5
    false = protocol.model_copy(update={"blind": {"decay": ["damping"]}})
    assert design_checks(false, parts["train"], parts["dev"])[-1].passed is False


def test_the_elastic_swing_follows_the_differential_equation():
    materials = physics.Materials(*np.array([[2.0], [0.3], [0.2]]))
    times = physics.TIME_STEP * np.arange(1, 201)
    exact = solve_ivp(lambda _, y: [y[1], -0.3 * y[1] - 2 * y[0]], (0, 1), [0.035, 0], t_eval=times, rtol=1e-9)
    assert physics.free_decay(materials)[0, :, 1:] == pytest.approx(exact.y.T, abs=2e-4)


def test_a_seen_adjacency_fails_design_naming_both_words(tmp_path):
    pytest.importorskip("torch")
    certificate = latentcert.run("oscillator", tmp_path, set=SMALL | {"protocol.fit_words": ["A", "C", "C A B"]})
    design = certificate.claims["design"]
    assert (design.verdict, certificate.verdict, certificate.unsealed) == ("NOT_SUPPORTED", "NOT_TESTED", False)
    assert all(text in design.reason for text in ('test word "A B"', 'fitting word "C A B"'))


def test_a_refused_study_never_simulates_a_test_word(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    simulated, simulate = [], physics.simulate
    monkeypatch.setattr(physics, "simulate", lambda m, u, *rest: simulated.append(set(u)) or simulate(m, u, *rest))
    assert latentcert.run("oscillator", tmp_path, set=SMALL).claims["oracle_development"].verdict == "NOT_SUPPORTED"
    assert simulated
    assert not [pushes for pushes in simulated if {physics.PULSES["A"], physics.PULSES["B"]} <= pushes]


@pytest.mark.slow
def test_the_export_gives_the_same_figures_with_any_number_of_workers(cli, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    changes = SMALL | {"unseal": "always"}
    options = [text for key, value in changes.items() for text in ("--set", f"{key}={value}")]
    assert cli("export", "oscillator", tmp_path / "files", *options)[0] == 0
    built_in = latentcert.run("oscillator", tmp_path / "built-in", set=changes)
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "no-cache"))
    exported = latentcert.run(tmp_path / "files/study.toml", tmp_path / "exported", workers=2)
    assert "energy.fused" in built_in.metrics
    numbers = {made.scope.get("check") for claim in built_in.claims.values() for made in claim.checks}
    assert numbers - {None} == {str(number) for number in range(1, 17)}
    assert exported.metrics == built_in.metrics


@pytest.mark.parametrize(("words", "said"), [('["AB", "BA"]', 'hold "AB"'), ('["A"]', "no order to test")])
def test_test_words_need_two_primitives_with_a_space_between(cli, words, said):
    status, _, message = cli("check", "oscillator", "--set", f"protocol.test_words={words}")
    assert (status, said in message) == (2, True)


def test_the_sweep_holds_the_registered_budget_and_rests_on_the_converged_cells():
    cells = make_plan(read_study("oscillator-sweep", {}, CATALOGUE), Scheduler()).cells
    budgets = [(cell.cell.protocol.executor, cell.cell.protocol.executor_updates) for cell in cells]
    assert budgets.count(("step", 1200)) == budgets.count(("program", 30_000)) == 3
    assert [budget for budget, cell in zip(budgets, cells, strict=True) if cell.primary] == [("step", 30_000)] * 3
