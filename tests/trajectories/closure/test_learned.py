"""The claim `learned`: a network against its untrained self, on synthetic recurrent networks."""

import numpy as np
import pytest

import latentcert
from benchmarks.untrained import random_network, task_states
from latentcert import InputError
from latentcert.checks.findings import Findings
from latentcert.checks.verdicts import decide
from latentcert.method import OPEN_PARTS, SPLITS, Opened
from latentcert.runs.arguments import closure_draft
from latentcert.runs.plan import make_plan
from latentcert.stored.run import StoredRun
from latentcert.trajectories.closure.learned import learned_checks, with_learned
from latentcert.trajectories.closure.method import RULES
from latentcert.trajectories.closure.scoring import ScoringContext
from latentcert.trajectories.closure.settings import ClosureGates
from latentcert.workers.scheduler import Scheduler
from tests.worlds import as_table

RNG = np.random.default_rng(0)
SYMBOLS = RNG.integers(2, size=(80, 14))
COUNT = np.cumsum(np.pad(1 + SYMBOLS, ((0, 0), (1, 0))), axis=1) % 3
UNTRAINED, ANOTHER = (random_network("gru", 12, 1, SYMBOLS, RNG) for _ in range(2))
# What training would add: a code of the count, beside all else that the network keeps of its inputs.
TRAINED = np.dstack([np.eye(3)[COUNT], ANOTHER[..., :9]]) + 0.02 * RNG.standard_normal(ANOTHER.shape)
DATA = {"representations": TRAINED, "actions": SYMBOLS, "states": COUNT.astype(str), "untrained": UNTRAINED}


def learned(options=None, **changes):
    """The claim and its findings, without the work of the other claims."""
    scheduler = Scheduler()
    plan = make_plan(closure_draft(options or {}, **DATA | changes), scheduler)
    (planned,) = plan.cells
    parts = {name: planned.source.load(name, scheduler).in_memory() for name in SPLITS}
    fitted = plan.method.fit(planned.cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
    found = with_learned(ScoringContext(Opened(planned.cell, parts, fitted, {}, scheduler)), Findings())
    return decide([rule for rule in RULES if rule.name == "learned"], found.checks, ["test"], {})["learned"], found


def test_a_network_that_counts_beats_one_that_cannot_whatever_the_form_of_the_rows():
    claim, found = learned()
    assert claim.verdict == "SUPPORTED"
    assert found.metrics["state_error"] < 0.05 < 0.7 < found.metrics["state_error.untrained"]
    table, rows = as_table(TRAINED, SYMBOLS, DATA["states"])
    flat = {"observations": table, "representations": rows, "actions": None, "states": None}
    assert learned(**flat, untrained=UNTRAINED.reshape(rows.shape))[1].metrics == found.metrics
    assert learned(untrained=list(1e6 * UNTRAINED))[1].metrics == pytest.approx(found.metrics)


def test_without_a_control_or_a_state_nothing_is_said_of_training():
    claim, found = learned(untrained=None)
    assert (claim.verdict, found.metrics, found.tables) == ("NOT_TESTED", {}, {})
    assert "untrained=" in claim.reason
    assert learned(states=None)[0].verdict == "UNTESTABLE"


def test_an_untrained_network_that_holds_the_state_is_not_called_learned():
    states = task_states("recent symbols", SYMBOLS, RNG)
    claim, found = learned(representations=ANOTHER, states=states)
    assert claim.verdict == "NOT_SUPPORTED"
    assert found.metrics["state_error"] < 0.2


LOUD = np.dstack([1e-9 * TRAINED[..., :3], TRAINED[..., 3:]])
HANDICAPS = {
    "a faint code": ({}, {"untrained": LOUD}),
    "ranks that suit one network": ({"protocol": {"ranks": [3]}}, {"untrained": TRAINED * np.repeat([1, 99], [3, 9])}),
    "directions of the other network": ({"protocol": {"subspace": np.eye(12, 3)}}, {"untrained": TRAINED[..., ::-1]}),
    "the state at another site": (
        {},
        {"representations": {"a": TRAINED, "b": ANOTHER}, "untrained": {"a": UNTRAINED, "b": TRAINED}},
    ),
}


@pytest.mark.parametrize(("options", "changes"), HANDICAPS.values(), ids=HANDICAPS)
def test_a_control_that_is_as_good_is_not_beaten_by_a_handicap(options, changes):
    claim, found = learned(options, **changes)
    assert claim.verdict == "NOT_SUPPORTED"
    assert max(found.metrics["state_error"], found.metrics["state_error.untrained"]) < 0.1


def test_a_predictor_of_your_own_lends_the_network_nothing():
    def predictor(h, action):
        return np.hstack([np.roll(h[:, :3], 1 + action, axis=1), h[:, 3:]])

    assert learned(predictor=predictor, untrained=TRAINED)[0].verdict == "NOT_SUPPORTED"


REFUSED = {
    "shuffled episodes": (UNTRAINED[::-1], "looks shuffled"),
    "noise": (RNG.standard_normal(UNTRAINED.shape), "looks shuffled"),
    "zeros": (0 * UNTRAINED, "looks shuffled"),
    "a buffer half filled": (np.concatenate([UNTRAINED[:60], 0 * UNTRAINED[60:]]), "whole episodes, from row 900"),
    "a step late": (np.concatenate([UNTRAINED[:, :1], UNTRAINED[:, :-1]], axis=1), "one step late"),
    "a step early": (np.concatenate([UNTRAINED[:, 1:], UNTRAINED[:, -1:]], axis=1), "one step early"),
    "narrower": (UNTRAINED[..., :4], r"shape \(4,\), and the representations \(12,\)"),
    "fewer episodes": (UNTRAINED[1:], "untrained has shape"),
    "not finite": (np.where(UNTRAINED > 0.5, np.nan, UNTRAINED), "untrained, row"),
    "a flag": (True, "True or False, beside a language model"),
}


@pytest.mark.parametrize(("control", "message"), REFUSED.values(), ids=REFUSED)
def test_rows_that_do_not_match_are_refused(control, message):
    with pytest.raises(InputError, match=message):
        learned(untrained=control)


@pytest.mark.parametrize("change", [3 * np.eye(12), np.diag([1, -1, -1] + [1] * 9)], ids=["scale", "basis"])
def test_a_control_whose_test_rows_were_treated_otherwise_is_refused(change):
    table, rows = as_table(TRAINED, SYMBOLS, DATA["states"])
    split = np.repeat(["train", "dev", "test"], [40 * 15, 20 * 15, 20 * 15])
    study = {"observations": table.with_columns(split=split), "representations": rows, "actions": None, "states": None}
    with pytest.raises(InputError, match="the test rows are on another scale"):
        learned(**study, untrained=np.where((split == "test")[:, None], rows @ change, rows))


def test_shuffled_trees_are_refused_though_their_actions_agree():
    actions, starts = np.tile(SYMBOLS[0], (80, 1)), RNG.standard_normal((80, 1, 12))
    ours, theirs = (each[0] + starts @ RNG.standard_normal((12, 12)) for each in (TRAINED, UNTRAINED))
    study = {"representations": ours, "actions": actions, "states": None}
    assert learned({"jumps": "keep"}, **study, untrained=theirs)[0].verdict == "UNTESTABLE"
    with pytest.raises(InputError, match="looks shuffled"):
        learned({"jumps": "keep"}, **study, untrained=theirs[::-1])


def test_the_control_needs_every_site_that_could_be_chosen():
    sites = {"a": TRAINED, "b": ANOTHER}
    with pytest.raises(InputError, match='lacks "b"'):
        learned(representations=sites, untrained={"a": UNTRAINED})
    assert learned({"protocol": {"site": "a"}}, representations=sites)[0].verdict == "SUPPORTED"


@pytest.mark.parametrize(
    ("ours", "theirs", "passed"),
    [(0.1, 0.9, [True, True]), (0.02, 0.2, [False, True]), (0.6, 1.0, [True, False]), (0.05, 0.3, [None, True])],
)
def test_a_sure_difference_is_not_enough(ours, theirs, passed):
    noise = 0.01 * np.tile([1, -1], 20)
    losses = np.stack([np.full(40, ours), theirs + noise, np.ones(40)])[..., None]
    assert [made.passed for made in learned_checks(losses, np.arange(40), ClosureGates())[0]] == passed


@pytest.mark.slow
def test_a_study_of_files_stores_the_evidence_of_its_checks_and_is_audited(cli, tmp_path, no_report):
    first = latentcert.certify_closure(**DATA, protocol={"diagnostics": ["untrained"]}, out=tmp_path / "arrays")
    assert first.diagnostics["untrained"].label != "UNTRAINED_PASSES_CLOSURE"
    assert cli("export", first.path, tmp_path / "files")[0] == 0
    assert 'untrained = "untrained.npz"' in (tmp_path / "files" / "study.toml").read_text()
    again = latentcert.run(tmp_path / "files" / "study.toml", tmp_path / "again")
    assert (again.claims["learned"].verdict, again.metrics["state_error.gain"]) == (
        "SUPPORTED",
        first.metrics["state_error.gain"],
    )

    tables = StoredRun(again.path).bundle("scored", 0, "test").tables
    rows, kept = tables["learned"], [tables[f"{name}/latent"].filter(repeat=False) for name in ("steps", "paths")]
    for column in ("row", "unit", "state_0", "read_0"):
        assert rows[column].to_list() == [value for each in kept for value in each[column]]
    truth = rows["state_0"].to_numpy()
    ours, theirs = ((rows[name].to_numpy() != truth).sum() for name in ("read_0", "untrained_read_0"))
    constant = len(truth) - np.bincount(truth).max()
    assert again.metrics["state_error.gain"] == pytest.approx((min(theirs, constant) - ours) / constant)
    assert cli("audit", again.path)[0] == 0
