"""The events and H5, on planted figures."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, stats

from latentcert.checks.resampling import stream
from latentcert.method import Outcome
from latentcert.papers.learned.events import summarise_training
from latentcert.papers.learned.source import LearnedSettings
from latentcert.trajectories.closure.settings import ClosureGates, ClosureProtocol

TESTS = ("endpoints", "loops", "routes", "pairs", "chart")
GOOD = {"probe.accuracy": 1.0} | {f"learned.{name}": 1.0 for name in TESTS}
BAD = dict.fromkeys(GOOD, 0.5)


def outcome(seed, checkpoint, metrics, verdicts=("SUPPORTED", "SUPPORTED"), **source):
    claims = {name: SimpleNamespace(verdict=v) for name, v in zip(("one_step", "composition"), verdicts, strict=True)}
    axes = {f"source.{key}": value for key, value in source.items()}
    result = SimpleNamespace(
        settings=axes, primary=checkpoint == 1, unsealed=bool(metrics), claims=claims, metrics=metrics
    )
    settings = LearnedSettings(kind="learned", examples=800, batch=100, checkpoint=checkpoint, **source)
    return Outcome(result, f"seed={seed}", axes, seed, settings, ClosureProtocol(), ClosureGates())


def course(seed, *metrics, **more):
    return [outcome(seed, at, each, **more) for at, each in zip((0.0, 0.25, 0.5, 1.0), metrics, strict=True)]


def test_an_event_dates_from_when_it_stays_true_in_the_last_replicate():
    cells = course(0, BAD, GOOD, GOOD, GOOD) + course(1, BAD, GOOD, BAD, GOOD)
    for event in summarise_training(cells[::-1]).events.values():
        assert (event.status, event.time, event.replicates) == ("OBSERVED", 800, {"seed=0": 200, "seed=1": 800})


@pytest.mark.parametrize(
    ("last", "censored"),
    [
        ({}, "EDJK"),
        (GOOD | {"learned.routes": 0.949}, "EK"),
        (GOOD | {"probe.accuracy": 0.79}, "EK"),
        ({name: value for name, value in GOOD.items() if name != "learned.loops"}, "EK"),
        (GOOD | {"learned.pairs": 0.94}, "D"),
        (GOOD | {"learned.chart": 0.75}, "J"),
        (GOOD | {"learned.pairs": 0.95, "learned.chart": 0.8}, ""),
    ],
)
def test_one_replicate_that_ends_false_or_sealed_censors_the_event(last, censored):
    events = summarise_training(course(0, BAD, GOOD, GOOD, GOOD) + course(1, BAD, GOOD, GOOD, last)).events
    assert "".join(name for name, event in events.items() if event.status == "RIGHT_CENSORED") == censored
    assert all((event.time is None) == (name in censored) for name, event in events.items())


@pytest.mark.parametrize("verdicts", [("SUPPORTED", "UNTESTABLE"), ("NOT_SUPPORTED", "SUPPORTED")])
def test_k_needs_both_claims(verdicts):
    events = summarise_training(course(0, BAD, GOOD, GOOD, GOOD, verdicts=verdicts)).events
    assert (events["E"].status, events["K"].status) == ("OBSERVED", "RIGHT_CENSORED")


def test_controls_stay_out_and_z11_needs_longer_words():
    control = course(0, BAD, BAD, BAD, BAD, control=True)
    assert summarise_training(course(0, BAD, GOOD, GOOD, GOOD) + control).events["E"].replicates == {"seed=0": 200}
    alone = summarise_training(course(0, GOOD, GOOD, GOOD, GOOD, control=True))
    assert alone.events["E"].status == "RIGHT_CENSORED"
    longer = GOOD | {f"learned.{name}.longer": 1.0 for name in TESTS[:3]}
    assert summarise_training(course(0, BAD, GOOD, longer, longer, world="z11")).events["E"].time == 400


def test_h5_equals_a_regression_on_ranks_with_whole_trajectories_resampled():
    rng, cells, points = np.random.default_rng(0), [], []
    for seed in range(3):
        for step in range(9):
            error, noise, accuracy = rng.random(3)
            figures = dict.fromkeys(("one_step.nrmse", "composition.nrmse"), error)
            figures |= {"learned.incoherence": error + noise, "learned.endpoints": 0.9 + accuracy / 10}
            cells.append(outcome(seed, step / 8, GOOD | figures))
            points += [[error, error + noise, step, accuracy]] if step else []

    def partial(rows):
        ranks = stats.rankdata(rows, axis=0)
        design = np.column_stack([np.ones(len(rows)), ranks[:, 2:]])
        return stats.pearsonr(*(ranks[:, :2] - design @ linalg.lstsq(design, ranks[:, :2])[0]).T)[0]

    points, metrics = np.array(points), summarise_training(cells).metrics
    assert (metrics["h5.all.checkpoints"], metrics["h5.all.rho"]) == (24, pytest.approx(partial(points)))
    assert metrics["h5.eligible.rho"] == pytest.approx(partial(points[points[:, 3] >= 0.5]))
    draws = [tuple(sorted(draw)) for draw in stream(0, "h5").integers(3, size=(2000, 3))]
    rho = {draw: partial(np.concatenate(points.reshape(3, 8, 4)[list(draw)])) for draw in set(draws)}
    interval = np.percentile([rho[draw] for draw in draws], [2.5, 97.5])
    assert [metrics["h5.all.low"], metrics["h5.all.high"]] == pytest.approx(interval)
    assert summarise_training(cells[:4]).diagnostics["h5"].status == "not_applicable"


def test_a_chart_that_the_probe_does_not_bear_out_gets_a_note():
    assert summarise_training(course(0, BAD, GOOD, GOOD, GOOD)).notes == []
    (note,) = summarise_training(course(0, BAD, BAD | {"learned.chart": 1.0}, GOOD, GOOD)).notes
    assert note.startswith("In 1 of 4 cells J holds, but the probe does not")
