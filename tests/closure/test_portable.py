"""Arrays and maps keep their origin wherever they are taken."""

import copy
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import latentcert
from latentcert import InputError, Latents

STORED = Path(__file__).parents[1] / "fixtures" / "format-1" / "closure"


def pickled(protocol, value):
    return pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("moved", [copy.copy, copy.deepcopy, *(partial(pickled, n) for n in (2, 4, 5))])
def test_a_copy_or_a_pickle_keeps_the_model_and_the_site(moved):
    certificate = latentcert.load(STORED)
    turn, h = certificate.maps()["turn"], certificate.latents()
    assert (moved(turn).model, moved(turn).site) == (turn.model, turn.site)
    np.testing.assert_array_equal(moved(turn)(moved(h)), turn(h))
    foreign = moved(Latents(h[::2].T, model="another", site="h3"))
    assert (type(foreign), foreign.model, foreign.site) == (Latents, "another", "h3")
    np.testing.assert_array_equal(foreign, h[::2].T)
    with pytest.raises(InputError, match="comes from the"):
        moved(turn)(foreign.T)


def test_a_pickle_that_holds_no_origin_still_loads():
    class AsAnyArray:
        def __reduce__(self):
            return np.ndarray.__reduce__(Latents([1.0, 2.0], site="h3"))

    loaded = pickled(4, AsAnyArray())
    assert (type(loaded), loaded.tolist(), loaded.model, loaded.site) == (Latents, [1.0, 2.0], None, None)
