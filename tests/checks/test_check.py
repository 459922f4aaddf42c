"""Beating a control."""

import numpy as np
import pytest

from latentcert.checks.check import GateSettings, beats


@pytest.mark.parametrize(
    ("advantages", "passed", "note"),
    [
        (np.ones(30), True, ""),
        (-np.ones(30), False, "No better"),
        (np.ones(2), None, "2 independent units"),
        (np.append(-np.ones(30), np.nan), None, "not a finite number"),
    ],
)
def test_only_enough_finite_advantages_beat_a_control(advantages, passed, note):
    made = beats("beats_it", advantages, GateSettings(), 0, origin="ours", control="it", fails="No better")
    assert made.passed is passed
    assert note in made.note
