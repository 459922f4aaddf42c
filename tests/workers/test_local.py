import joblib
import polars as pl

from latentcert.workers.scheduler import run_locally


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
