"""A slip in `columns` or `ignore` is refused by the certificates of trajectories too."""

import numpy as np
import pytest

import latentcert

LATENTS = np.random.default_rng(0).standard_normal((30, 4, 2))


def test_a_name_that_the_observations_lack_is_refused():
    episode, step = np.divmod(np.arange(120), 4)
    table = {"episode": episode, "step": step, "action": ["go"] * 120, "Subject": episode // 3}
    with pytest.raises(latentcert.InputError, match=r'no column of observations\. Did you mean "Subject"'):
        latentcert.certify_closure(table, LATENTS.reshape(120, 2), source={"columns": {"Subjet": "group"}})


def test_a_name_is_refused_where_there_is_no_table():
    with pytest.raises(latentcert.InputError, match='ignore names "reward", but the study has no table'):
        latentcert.certify_rollout(LATENTS, actions=np.zeros((30, 3), int), source={"ignore": ["reward"]})
