import joblib
import polars as pl

from latentcert.work.local import run_locally


def test_polars_gets_a_workers_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("POLARS_MAX_THREADS", "64")
    assert set(run_locally(lambda _: pl.thread_pool_size(), [0, 1], 2)) == {max(1, joblib.cpu_count() // 2)}
