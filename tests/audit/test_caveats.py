"""Closure's caveat `misread_action`, on a synthetic dial."""

import json

import numpy as np
import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, edit, rewrite_all


def dial(rng):
    """The representation turns with the dial, but backwards for one action of thirty."""
    start, actions = rng.uniform(0, 2 * np.pi, (1500, 1)), rng.integers(30, size=(1500, 2))
    turns = np.linspace(-2, 2, 30)[actions]
    angles = np.hstack([start, turns]).cumsum(axis=1)
    shown = np.hstack([start, np.where(actions == 18, -turns, turns)]).cumsum(axis=1)
    states, latents = (np.stack([np.cos(each), np.sin(each)], axis=-1) for each in (angles, shown))
    return {"representations": latents, "actions": actions, "states": states}


@pytest.mark.slow
def test_a_misread_action_has_a_caveat_that_cannot_be_dropped(tmp_path, no_report):
    run = tmp_path / "run"
    latentcert.certify_closure(**dial(np.random.default_rng(0)), out=run, protocol={"diagnostics": []})
    assert list(json.loads((run / "certificate.json").read_text())["caveats"]) == ["misread_action"]
    assert audit_run(run).faults == []
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "caveats"], {})
    edit(run / "certificate.json", ["caveats"], {})
    rewrite_all(run)
    assert caught(run, "evidence/", "caveats", "misread_action")
    assert caught(run, "certificate.json", "caveats", "misread_action")
