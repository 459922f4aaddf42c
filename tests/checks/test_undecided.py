"""Checks that their intervals decide, and what an undecided one says."""

import math
import re

import numpy as np
import pytest

from latentcert.checks.check import check
from latentcert.checks.resampling import ratio_interval
from latentcert.checks.undecided import entity_noun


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
    # The lower end is twice as far as the gate: 4 times the data to reach it, and 2.04 times that to be likely to.
    assert made(0.8, (0.7, 0.86), scope=scope, form="percent", units=24).note == (
        'For the variable "speed" at step 3 where task = 2, the share is undecided: it is 80%, but its interval, '
        "70% to 86%, holds the gate of 75%. "
        "About 180 more test episodes that go there, beyond these 24, would likely settle it."
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scope": {"modality": "touch", "panel": "0"}}, 'For the sensor "touch" on panel 0, the share is'),
        ({"scope": {"action": "fill", "variable": "x"}}, 'For the action "fill" and the variable "x", the share is'),
        ({"scope": {"bound": "lower", "check": "2"}}, "The share is undecided"),
        ({"scope": {"step": "2"}}, "At step 2, the share is"),
        ({"units": 10, "unit": entity_noun(np.arange(10))}, "72 more test entities, beyond these 10"),
        ({"units": 2, "unit": entity_noun(np.arange(10) % 2)}, "15 more test groups of entities, beyond these 2"),
        ({}, "About 9 times the test episodes"),
        ({"gate": 0.799}, "100 times the test episodes might not"),
        ({"gate": 0.8}, "100 times the test episodes might not"),
        ({"lacks": "Use a simulator."}, "Use a simulator."),
    ],
)
def test_the_note_fits_any_check(options, words):
    assert words in made(0.8, (0.7, 0.86), **options).note


@pytest.mark.parametrize("gate", [0.22, 0.28])
def test_the_data_asked_for_settles_about_four_studies_in_five(gate):
    rng = np.random.default_rng(0)

    def ratios(units, studies):
        """Ratios of sums of skewed terms, whose true value is .25."""
        size = rng.gamma(4, size=(units, studies))
        return ratio_interval(size * rng.gamma(4, 0.25 / 4, size=size.shape), size)

    value, low, high = ratios(30, 400)
    reach = float(np.median(high - value))
    note = made(0.25, (0.25 - reach, 0.25 + reach), "<", gate, units=30).note
    _, low, high = ratios(30 + int(re.search(r"About (\d+) more", note)[1]), 1000)
    assert 0.75 < np.mean((low > gate) | (high < gate)) < 0.9
