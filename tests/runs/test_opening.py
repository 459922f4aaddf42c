"""What a report's first screen says and shows turns on the claim that decides the verdict."""

import json

import numpy as np
import polars as pl
import pytest

import latentcert
from tests.several import Drift
from tests.worlds import carried, dihedral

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


@pytest.mark.usefixtures("no_report")
def test_a_pass_names_the_side_claims_that_failed_and_counts_groups_as_groups():
    data = carried(*dihedral(), np.random.default_rng(0), trees=200)
    table = data.table.with_columns(group=pl.Series(data.tree // 10 * 5 + data.tree % 5).cast(pl.String))
    protocol = {"diagnostics": [], "sources": "roots", "inverses": {"turn": "flip"}}
    made = latentcert.certify_closure(table, data.latents, protocol=protocol)
    opening = json.loads((made.path / "dossier.json").read_text())["opening"]
    failed = [name for name, claim in made.claims.items() if claim.verdict == "NOT_SUPPORTED"]
    assert (made.verdict, made.reason) == ("SUPPORTED", made.claims["closure"].reason)
    assert failed and all(f'"{name}"' in opening["next"] for name in failed)
    assert "20 held-out groups of episodes" in opening["tested"]
