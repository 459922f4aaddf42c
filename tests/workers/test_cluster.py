"""The one `map` on a real Ray cluster."""

import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import threadpoolctl

import latentcert
from latentcert.checks.arrays import Bundle
from latentcert.errors import InputError
from latentcert.workers.scheduler import Scheduler, Task
from tests.several import Drift
from tests.workers.loopback_cluster import CONFINED, NODES, loopback_cluster

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason='needs the "ray" extra')]

SWEEP = {"source.tree_paths": 2, "protocol.diagnostics": [], "sweep": [{"source.fold": [0, 1, 2]}]}


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CONFINED.items():
            patch.setenv(name, value)
        import ray

        # In case another test imported Ray first.
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        yield ray


@pytest.fixture(scope="module")
def head(ray):
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    with loopback_cluster() as cluster:
        try:
            yield cluster
        finally:
            ray.shutdown()
    signal.signal(signal.SIGTERM, handler)
    sys.excepthook = hook


@pytest.fixture
def cluster(head):
    head.second_node("start")
    return head


@pytest.fixture
def scheduler(cluster):
    return Scheduler(ray=cluster.address)


def _meeting(folder):
    """A function for tasks to call. It gives their node's name, once both nodes have called it."""
    folder.mkdir()

    # Whatever a worker runs is defined inside a function, so that it travels as code.
    def meet(scheduler):
        node, deadline = scheduler.cache.parent.name, time.monotonic() + 120
        if node in NODES:
            (folder / node).touch()
            while len(list(folder.iterdir())) < len(NODES) and time.monotonic() < deadline:
                time.sleep(0.02)
        return node

    return meet


def _assert_same(ours, local):
    assert ours.digest == local.digest
    for cell, expected in zip(ours.cells, local.cells, strict=True):
        assert {n: claim.verdict for n, claim in cell.claims.items()} == {
            n: claim.verdict for n, claim in expected.claims.items()
        }
        assert cell.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("address", ["local", "127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999", "http://127.0.0.1:1"])
def test_a_malformed_address_is_refused(ray, address):
    ray.shutdown()
    with pytest.raises(InputError, match="is not the address of a Ray cluster"):
        Scheduler(ray=address).one(Task("none", lambda *_: Bundle()), 0, "")


@pytest.mark.parametrize("listens", [False, True])
def test_an_address_with_no_cluster_is_refused(ray, cli, tmp_path, listens):
    def answer():
        with server.accept()[0] as client:
            client.recv(100)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    ray.shutdown()
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
            threading.Thread(target=answer, daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        status, _, error = cli(
            "run", "carrier", "--set=source.tree_paths=1", "--out", tmp_path / "run", "--ray", address
        )
    assert status == 2
    assert f'No Ray cluster answers at "{address}"' in error
    assert not (tmp_path / "run").exists()


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"\.\[ray\]"):
        Scheduler(ray="127.0.0.1:1").one(Task("none", lambda *_: Bundle()), 0, "")


def test_a_connection_of_the_users_is_used_and_left_open(ray, cluster):
    ray.shutdown()
    ray.init(cluster.address)
    kept = ray.put("mine")
    pids = Scheduler(ray="auto").map(Task("pid", lambda *_: Bundle(facts={"pid": os.getpid()})), [0, 1], "")
    assert {result.facts["pid"] for result in pids} <= {process.pid for process in cluster.processes()}
    assert ray.get(kept) == "mine"
    ray.shutdown()


def test_both_nodes_work_and_the_driver_caches_their_results_in_order(scheduler, tmp_path):
    meet, packed, results = _meeting(tmp_path / "met"), [], []

    def describe(item, scheduler):
        threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()] + [pl.thread_pool_size()]
        facts = {"node": meet(scheduler), "threads": max(threads), "cache": scheduler.cache.is_dir()}
        return Bundle({"item": np.array([item])}, facts=facts)

    task = Task("describe-1", describe, key=lambda item: item, pack=lambda item: packed.append(item) or item)
    for result in scheduler.map(task, range(12), ""):
        assert len(packed) <= len(results) + 4
        results.append(result)
    assert [result.arrays["item"][0] for result in results] == packed == list(range(12))
    assert {result.facts["node"] for result in results} == set(NODES)
    assert {(result.facts["threads"], result.facts["cache"]) for result in results} == {(1, True)}
    assert [result.facts for result in scheduler.map(task, range(12), "")] == [result.facts for result in results]
    assert len(packed) == 12


def test_the_cluster_stays_on_loopback(scheduler, cluster):
    list(scheduler.map(Task("none", lambda *_: Bundle()), [0, 1], ""))
    ends = [
        end.ip for p in cluster.processes() for link in p.net_connections() for end in (link.laddr, link.raddr) if end
    ]
    assert {ip.removeprefix("::ffff:") for ip in ends} == {"127.0.0.1"}


def test_only_a_task_on_the_device_takes_a_gpu_and_its_worker_is_kept(scheduler):
    def describe(item, scheduler):
        import ray

        return Bundle(facts={"gpus": len(ray.get_gpu_ids()), "device": scheduler.device, "pid": os.getpid()})

    on_gpu, task = replace(scheduler, device="cuda:3"), Task("gpu", describe, on_device=True)
    first, second = (on_gpu.one(task, item, "").facts for item in range(2))
    assert first == second
    assert (first["gpus"], first["device"]) == (1, "cuda")
    for results in (scheduler.map(task, [0, 1], ""), on_gpu.map(replace(task, on_device=False), [0, 1], "")):
        assert [result.facts["gpus"] for result in results] == [0, 0]


def test_several_models_are_loaded_on_the_nodes(cluster, no_report):
    world, driver = Drift.of(episodes=40, frames=4), os.getpid()
    code = world.code

    def load(gain):
        if gain is None and os.getpid() != driver:
            raise FileNotFoundError("this node lacks the checkpoint")
        return lambda h, action: 0.95 * h + 0.4 * (gain or 1) * action @ code

    models = {name: partial(load, gain) for name, gain in {"poor": 0.2, "local": None, "good": 1.0}.items()}
    made = latentcert.certify_rollout(world.latents(), **world.log, predictor=models, horizon=1, ray=cluster.address)
    assert made.ranking()["model"].to_list() == ["good", "poor", "local"]
    assert "this node lacks" in made.models[-1].reason


def test_a_workers_error_arrives_as_itself(scheduler):
    def refuse(error, scheduler):
        raise error

    with pytest.raises(InputError) as caught:
        list(scheduler.map(Task("refuse", refuse), [InputError("Row 3 is empty."), InputError("Later.")], ""))
    assert (type(caught.value), str(caught.value)) == (InputError, "Row 3 is empty.")
    with pytest.raises(KeyError, match="in refuse"):
        list(scheduler.map(Task("refuse", refuse), [KeyError(), KeyError()], ""))


def test_a_node_must_have_the_same_code(scheduler, monkeypatch, tmp_path):
    (tmp_path / "only_here.py").write_text("def run(item, work): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="No module named 'only_here'"):
        list(scheduler.map(Task("absent", __import__("only_here").run), [0, 1], ""))
    monkeypatch.setattr("latentcert.workers.cluster._version", lambda: "0.0.0")
    with pytest.raises(InputError, match="Install one version everywhere"):
        list(scheduler.map(Task("none", lambda *_: Bundle()), [0, 1], ""))


def test_a_task_that_kills_every_worker_stops_the_run(scheduler, monkeypatch):
    monkeypatch.setattr("latentcert.workers.cluster._RETRIES", 0)
    with pytest.raises(ChildProcessError, match="lost a task"):
        list(
            scheduler.map(Task("fatal", lambda fatal, scheduler: os._exit(1) if fatal else Bundle()), [True, False], "")
        )


def test_a_capture_gives_the_local_figures(cluster, tmp_path, monkeypatch, no_report):
    from latentcert.lm import runner as shard_tasks
    from tests.tiny_models import save_tiny

    sizes = {"source.train_contexts": 10, "source.dev_contexts": 2, "source.test_contexts": 8}
    study = {"source.model": str(save_tiny("llama", tmp_path / "model")), "protocol.patch_pairs": 8, **sizes}
    monkeypatch.setattr("latentcert.lm.jobs._SHARD_TOKENS", (500, 1000))
    local = latentcert.run("alchemy", tmp_path / "local", set=study, record=False)

    forward, log, meet = shard_tasks.FORWARD, tmp_path / "log", _meeting(tmp_path / "met")

    def logged(shard, scheduler):
        node, result = meet(scheduler), forward.run(shard, scheduler)
        (runner,) = shard_tasks._kept.values()
        with log.open("a") as file:
            print(node, os.getpid(), vars(runner).setdefault("mark", os.urandom(8).hex()), file=file)
        return result

    monkeypatch.setattr(shard_tasks, "FORWARD", replace(forward, run=logged))
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "driver"))
    _assert_same(latentcert.run("alchemy", tmp_path / "ray", set=study, record=False, ray=cluster.address), local)
    shards = [tuple(line.split()) for line in log.read_text().splitlines() if not line.startswith("driver")]
    assert {node for node, *_ in shards} == set(NODES)
    # A model that was loaded again would bear a new mark.
    assert len(shards) > len(set(shards)) == len({pid for _, pid, _ in shards})


def test_training_runs_give_the_local_figures(cluster, tmp_path, monkeypatch, no_report):
    from latentcert.papers.learned.training import TRAIN

    sizes = {"source.examples": 64, "source.batch": 8, "source.layers": 1, "source.width": 24, "source.test_cases": 8}
    sweep = {"sweep": [{"seed": [0, 1], "source.checkpoint": [0.5, 1.0]}], "source.tree_paths": 2}
    study = sizes | sweep | {"protocol.diagnostics": []}
    local = latentcert.run("learned-s4", tmp_path / "local", set=study, record=False)
    meet = _meeting(tmp_path / "met")
    waiting = replace(TRAIN, run=lambda stretch, scheduler: meet(scheduler) and TRAIN.run(stretch, scheduler))
    monkeypatch.setattr("latentcert.papers.learned.training.TRAIN", waiting)
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "driver"))
    _assert_same(latentcert.run("learned-s4", tmp_path / "ray", set=study, record=False, ray=cluster.address), local)
    assert {path.name for path in (tmp_path / "met").iterdir()} == set(NODES)


def test_recordings_give_the_local_figures_on_nodes_that_read_no_file(cluster, cli, tmp_path, monkeypatch, no_report):
    from latentcert.papers.haptic.features import EXTRACT
    from tests.papers.haptic.recordings import TINY

    sizes = [f"--set=source.{key}={value}" for key, value in (TINY | {"surfaces": 40}).items()]
    assert cli("export", "haptic-synthetic", tmp_path / "files", *sizes)[0] == 0
    local = latentcert.run(tmp_path / "files", tmp_path / "local", record=False)
    meet = _meeting(tmp_path / "met")

    def extract(batch, scheduler):
        if meet(scheduler) in NODES:
            assert all(file.content for scan in batch.scans for file in scan)
        return EXTRACT.run(batch, scheduler)

    monkeypatch.setattr("latentcert.papers.haptic.source.EXTRACT", replace(EXTRACT, run=extract))
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "driver"))
    ours = latentcert.run(tmp_path / "files", tmp_path / "ray", record=False, ray=cluster.address)
    _assert_same(ours, local)
    assert ours.claims["substitution"].paper_verdict == "SUPPORTED"
    assert {path.name for path in (tmp_path / "met").iterdir()} == set(NODES)


def test_certify_and_calibrate_give_the_local_figures(cluster, cli, tmp_path, monkeypatch, no_report):
    from latentcert.workers import scheduler
    from tests.sensors import related

    sent, send = [], scheduler.run_on_cluster
    monkeypatch.setattr(scheduler, "run_on_cluster", lambda *given: sent.append(given[2]) or send(*given))
    data, rates = related(np.random.default_rng(0), 50), []
    certificate = latentcert.certify_substitution(data, out=tmp_path / "run", ray=cluster.address)
    for name, options in {"local": (), "ray": ("--ray", cluster.address)}.items():
        monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / name))
        rates.append(cli("calibrate", certificate.path, "--trials", 3, "--power-trials", 0, "--json", *options)[:2])
    assert (rates[0][0], rates[0], set(sent)) == (0, rates[1], {cluster.address})
    with pytest.raises(InputError, match="nowhere"):
        latentcert.certify_substitution(data, ray="nowhere")


def test_a_sweep_survives_the_loss_of_a_node(cluster, tmp_path, monkeypatch, no_report):
    from latentcert.audit.run import audit_run
    from latentcert.runs import pipeline
    from latentcert.runs.steps import SCORE

    local = latentcert.run("carrier", tmp_path / "local", set=SWEEP, record=False)
    log, meet = tmp_path / "log", _meeting(tmp_path / "met")

    def score(step, scheduler):
        assert not any(isinstance(part, Path) for part in step.parts.values())
        node = scheduler.cache.parent.name
        with log.open("a") as file:
            print(node, step.names[0], file=file)
        if step.names == ("test",):
            meet(scheduler)
            if node == "second":
                time.sleep(120)  # Until it is killed.
        return SCORE.run(step, scheduler)

    def kill():
        while not over.wait(0.05):
            if (tmp_path / "met" / "second").exists():
                return cluster.second_node("kill")
        return None

    monkeypatch.setattr(pipeline, "SCORE", replace(SCORE, run=score))
    over, killer = threading.Event(), threading.Thread(target=kill)
    killer.start()
    try:
        ours = latentcert.run("carrier", tmp_path / "ray", set=SWEEP, record=False, ray=cluster.address)
    finally:
        over.set()
        killer.join()
    _assert_same(ours, local)
    assert audit_run(ours.path).passed
    tries = log.read_text().splitlines()
    assert (tries.count("second test"), tries.count("head test")) == (1, len(local.cells))

    # The only GPU went with that node.
    with pytest.raises(InputError, match="no node that offers a GPU"):
        latentcert.run("carrier", tmp_path / "gpu", set=SWEEP, record=False, ray=cluster.address, device="cuda")
