"""What a report's first screen says and shows turns on the claim that decides the verdict."""

import json

import numpy as np
import pytest

import latentcert
from tests.several import Drift

WORLD = Drift.of(episodes=50, frames=4)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("changes", "tested", "advice", "shown"),
    [
        (
            {},
            "Linear dynamics fitted on the representation, rolled out for 1 step, on 10",
            "certify_planning",
            "captured",
        ),
        ({"predictor": WORLD.predictor(np.diag([1, -1]))}, "Your model", "worst episodes", "worst-episodes"),
        ({"unseal": "never"}, "on the development split alone", "if-ready", "dev-captured"),
    ],
)
def test_a_pass_a_failure_and_a_rehearsal_each_have_their_own_opening(changes, tested, advice, shown):
    made = latentcert.certify_rollout(WORLD.latents(), **WORLD.log, horizon=1, protocol={"diagnostics": []}, **changes)
    dossier = json.loads((made.path / "dossier.json").read_text())
    assert tested in dossier["opening"]["tested"]
    assert advice in dossier["opening"]["next"]
    assert shown in {*dossier["opening"]["exhibits"]} & {exhibit["name"] for exhibit in dossier["exhibits"]}
