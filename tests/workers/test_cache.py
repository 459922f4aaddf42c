"""The cache's bound, and the command that shows and empties it."""

import os
import subprocess
import sys

import numpy as np
import pytest

import latentcert
from latentcert.checks.arrays import Bundle
from latentcert.workers.cache import Cache, entries, evict, leased
from tests.sensors import related

KEYS = [str(number) * 64 for number in range(4)]


@pytest.fixture
def cache(home):
    """Four entries of a megabyte, used in the order of their keys."""
    filled = Cache(home / "cache" / "capture-1")
    for age, key in enumerate(KEYS):
        filled.put(key, Bundle({"values": np.zeros(10**6, np.uint8)}))
        os.utime(filled.folder / key, (age, age))
    return filled


def kept(cache):
    return [index for index, key in enumerate(KEYS) if cache.has(key)]


def test_the_entries_used_longest_ago_go_when_a_study_ends(cache, monkeypatch, no_report):
    monkeypatch.setenv("LATENTCERT_CACHE_GB", "0.0025")
    cache.get(KEYS[0])
    certificate = latentcert.certify_substitution(related(np.random.default_rng(0), 50))
    assert kept(cache) == [0, 3]
    assert latentcert.load(certificate.path).digest == certificate.digest


def test_nothing_goes_while_another_study_runs_and_a_killed_one_holds_nothing(cache, cli, monkeypatch):
    monkeypatch.setenv("LATENTCERT_CACHE_GB", "0")
    script = (
        "import sys, pathlib; from latentcert.workers.cache import leased\n"
        "with leased(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, cache.folder.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with leased(cache.folder.parent):
            pass
        status, _, error = cli("cache", "--clear")
        assert (kept(cache), status, "A running study" in error) == ([0, 1, 2, 3], 2, True)
        other.kill()
    assert (evict(cache.folder.parent, 0), kept(cache)) == (True, [])
    assert not list(cache.folder.parent.rglob("*.lease"))


def test_clearing_removes_results_and_leaves_runs_and_a_users_files(cache, cli):
    root = cache.folder.parent
    others = [root / "notes.txt", cache.folder / KEYS[0] / "notes.txt", root / "runs" / KEYS[0] / "bundle.json"]
    for file in others:
        file.parent.mkdir(exist_ok=True, parents=True)
        file.write_text("mine")
    assert "capture-1: 5 MB" in cli("cache")[1]
    status, said, _ = cli("cache", "--clear")
    assert (status, "holds 0 MB" in said, "They are kept" in said, entries(root)) == (0, True, True, [])
    assert all(file.read_text() == "mine" for file in others)


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_a_bound_that_is_no_size_is_refused(cli, monkeypatch, text):
    monkeypatch.setenv("LATENTCERT_CACHE_GB", text)
    status, _, error = cli("cache")
    assert (status, f'LATENTCERT_CACHE_GB is "{text}"' in error) == (2, True)
