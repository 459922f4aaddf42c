"""Reading an array a block at a time, against reading it whole."""

import numpy as np
import pytest

from latentcert.checks.arrays import Rows
from latentcert.stored.blocks import read_blocks, read_bytes


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("index", [[], [4], [0, 1, 2, 3, 4, 5, 6], [0, 2, 1, 3, 5, 6, 7, 8, 8], [3, 2, 1]])
def test_the_blocks_of_chosen_rows_make_up_those_rows(index, order):
    array = np.asarray(np.random.default_rng(0).random((9, 2, 30_000), np.float32), order=order)
    rows = Rows(array, np.array(index, int))
    assert b"".join(read_bytes(rows)) == b"".join(read_bytes(rows[:])) == array[index].tobytes()
    assert all(np.array_equal(values, rows[block]) for block, values in read_blocks(rows))


def test_consecutive_rows_are_not_copied():
    array = np.zeros((9, 3))
    ((_, values),) = read_blocks(Rows(array, np.arange(2, 7)))
    assert np.shares_memory(values, array)
