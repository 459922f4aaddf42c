"""Checks that their intervals decide, and what an undecided one says."""

import math
import re

import numpy as np
import pytest

from latentcert.checks.check import check, untestable
from latentcert.checks.findings import Findings, decide_all
from latentcert.checks.resampling import ratio_interval
from latentcert.checks.undecided import entity_noun, undecided_reason
from latentcert.checks.verdicts import Rule


def made(value, interval, op=">=", gate=0.75, **options):
    words = {"origin": "ours", "measure": "share", "fails": "Too little"}
    return check("x", value, op, gate, interval=interval, **words | options)


@pytest.mark.parametrize(
    ("interval", "outcomes"),
    [
        ((0.76, 0.9), [True, True, False, False]),
        ((0.75, 0.9), [True, None, None, False]),
        ((0.7, 0.9), [None, None, None, None]),
        ((0.7, 0.75), [None, False, True, None]),
        ((0.7, 0.74), [False, False, True, True]),
    ],
)
def test_both_ends_must_agree(interval, outcomes):
    checks = [made(sum(interval) / 2, interval, op) for op in (">=", ">", "<=", "<")]
    assert [each.passed for each in checks] == outcomes
    assert all((each.interval, each.undecided) == (interval, each.passed is None) for each in checks)


def test_an_endless_interval_cannot_be_computed():
    one = made(0.9, (-math.inf, math.inf), units=1)
    assert (one.value, one.interval, one.passed, one.undecided) == (None, None, None, False)
    assert "Hold out more" in one.note


def test_the_note_gives_the_place_the_figures_and_the_data_needed():
    scope = {"variable": "speed", "step": "3", "where": "task = 2"}
    # The gate is .98 standard errors away. With 23.1 times the data, Φ(−1.39 / 1.02) + Φ(0.57 / 1.02) = .80.
    assert made(0.8, (0.7, 0.86), scope=scope, form="percent", units=24).note == (
        'For the variable "speed" at step 3 where task = 2, the share is undecided: it is 80%, but its interval, '
        "70% to 86%, holds the gate of 75%. "
        "About 540 more test episodes that go there, beyond these 24, would likely settle it."
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scope": {"modality": "touch", "panel": "0"}}, 'For the sensor "touch" on panel 0, the share is'),
        ({"scope": {"action": "fill", "variable": "x"}}, 'For the action "fill" and the variable "x", the share is'),
        ({"scope": {"bound": "lower", "check": "2"}}, "The share is undecided"),
        ({"scope": {"step": "2"}}, "At step 2, the share is"),
        ({"units": 10, "unit": entity_noun(np.arange(10))}, "230 more test entities, beyond these 10"),
        ({"units": 2, "unit": entity_noun(np.arange(10) % 2)}, "45 more test groups of entities, beyond these 2"),
        ({}, "About 24 times the test episodes"),
        ({"gate": 0.8, "op": ">"}, "About 61 times the test episodes"),
        ({"gate": 0.70004}, "About 4 times the test episodes"),
        ({"lacks": "Use a simulator."}, "Use a simulator."),
    ],
)
def test_the_note_fits_any_check(options, words):
    assert words in made(0.8, (0.7, 0.86), **options).note


@pytest.mark.parametrize("units", [10, 40])
def test_the_data_asked_for_settles_about_four_studies_in_five(units):
    rng = np.random.default_rng(0)

    def study(truth, units):
        """A check on a ratio of sums of skewed terms."""
        size = rng.gamma(4, size=units)
        value, *interval = map(float, ratio_interval(size * rng.gamma(4, truth / 4, size=units), size))
        return made(value, tuple(interval), "<", 0.25, units=units)

    settled = []
    for truth in 0.25 * np.exp(rng.uniform(-3, 3, 800) / np.sqrt(units)):
        if (first := study(truth, units)).undecided:
            more = int(re.search(r"About (\S+) more", first.note)[1].replace(",", ""))
            settled.append(not study(truth, units + more).undecided)
    assert len(settled) > 200 and 0.72 < np.mean(settled) < 0.88


def test_the_reason_says_when_another_check_needs_far_more_data():
    cheap, dear = made(0.5, (0.2, 0.76), units=20), made(0.76, (0.6, 0.9), units=20)
    assert re.search(r"undecided too, and one would need about \d\d times", undecided_reason([cheap, dear]))
    assert undecided_reason([dear, dear]).endswith("1 other check is undecided too.")


@pytest.mark.parametrize(("scope", "begins"), [({"where": "x > 0"}, "The share is undecided"), ({}, "Too few")])
def test_a_figure_near_its_gate_comes_before_a_part_that_few_episodes_reach(scope, begins):
    rule, checks = (
        Rule("claim", "Is it?", "It is.", "test"),
        [untestable("x", "Too few.", scope), made(0.8, (0.7, 0.9))],
    )
    claims = decide_all([rule], Findings(), Findings(checks={"claim": checks}))
    assert claims["claim"].reason.startswith(begins)
