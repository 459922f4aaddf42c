"""The cached map, in this process and in local workers, and the bundles that it stores."""

import joblib
import numpy as np
import polars as pl
import pytest
import threadpoolctl

from latentcert.checks.arrays import Bundle
from latentcert.stored import files as storage
from latentcert.stored.digests import bundle_digest, file_digest
from latentcert.workers.scheduler import Scheduler, Task, run_locally


@pytest.mark.parametrize("own_file_bytes", [0, 2**30])
def test_any_memory_order_is_saved_as_its_values(tmp_path, monkeypatch, own_file_bytes):
    monkeypatch.setattr(storage, "_OWN_FILE_BYTES", own_file_bytes)
    values = np.arange(24.0).reshape(4, 6)
    arrays = {"transposed": values.T, "fortran": np.asfortranarray(values), "strided": values[::2, ::-1]}
    storage.save_bundle(Bundle(arrays), tmp_path / "b")
    for name, array in storage.load_bundle(tmp_path / "b").arrays.items():
        np.testing.assert_array_equal(array, arrays[name])


def test_the_same_content_has_the_same_digest_and_the_same_files(tmp_path):
    def bundle(order):
        arrays = {name: np.array([[1.0, 2], [3, 4]], order=order) for name in "abcdef"}
        return Bundle(arrays, {"t": pl.DataFrame({"x": ["é", None], "y": [1, 2]})}, {"k": [1, 0.5]})

    for order in "CF":
        storage.save_bundle(bundle(order), tmp_path / order)
    assert bundle_digest(storage.load_bundle(tmp_path / "F")) == bundle_digest(bundle("C"))
    assert [file_digest(f) for f in sorted((tmp_path / "C").iterdir())] == [
        file_digest(f) for f in sorted((tmp_path / "F").iterdir())
    ]


def test_the_digest_tells_where_one_cell_ends():
    digests = {
        bundle_digest(Bundle(tables={"t": pl.DataFrame({"x": x})}))
        for x in (["ab", "c"], ["a", "bc"], ["abc", ""], ["abc", None])
    }
    assert len(digests) == 4


def test_a_result_is_computed_once_unless_its_copy_is_damaged():
    calls = []
    task = Task("square-1", lambda n, scheduler: calls.append(n) or Bundle({"y": np.array([n * n])}), key=lambda n: n)
    scheduler = Scheduler()

    def squares(items):
        return [int(result.arrays["y"][0]) for result in scheduler.map(task, items, "")]

    assert squares([2, 3, 2]) == [4, 9, 4]
    assert squares([3, 4]) == [9, 16]
    assert calls == [2, 3, 4]
    for file in scheduler.cache.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    assert squares([3]) == [9]


def test_threads_are_limited_inside_each_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "64")

    def threads(item, scheduler):
        import os

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return Bundle(facts={"most": max([*pools, int(os.environ["OMP_NUM_THREADS"])]), "cores": os.cpu_count()})

    for result in Scheduler(workers=2).map(Task("threads", threads), [0, 1], ""):
        assert result.facts["most"] <= max(1, result.facts["cores"] // 2)


def test_polars_gets_a_workers_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("POLARS_MAX_THREADS", "64")
    assert set(run_locally(lambda _: pl.thread_pool_size(), [0, 1], 2)) == {max(1, joblib.cpu_count() // 2)}


def test_a_worker_that_is_replaced_for_its_memory_loses_no_task_where_warnings_are_errors():
    def grow(number):
        from joblib.externals.loky import process_executor

        # Any growth now counts as a leak, and at once.
        process_executor._MAX_MEMORY_LEAK_SIZE, process_executor._MEMORY_LEAK_CHECK_DELAY = -(10**12), 0
        return number

    assert list(run_locally(grow, range(8), 2)) == list(range(8))
