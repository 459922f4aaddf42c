"""Past the exact search, the product may miss a near repeat, but may not invent one or miss an exact one."""

import numpy as np

from latentcert.audit.closure.scales import EXACT_SEARCH, repeats


def test_the_approximate_search_is_tolerant_one_way():
    rng = np.random.default_rng(0)
    known = rng.standard_normal((EXACT_SEARCH + 1, 8))
    exact, near, far = known[:2], known[2:4] + 1e-3, rng.standard_normal((2, 8)) + 50
    claimed = np.tile([True, False], 3)
    pool = [(known, np.arange(len(known)))]
    found, unchecked = repeats(np.vstack([exact, near, far]), np.arange(6), pool, 0.01, claimed, np.ones(6))
    assert found.tolist() == [True, True, True, False, False, False]
    assert unchecked == 0
