"""Damaged, missing, added and malformed files."""

import shutil

import numpy as np
import pytest

from latentcert.audit.run import audit_run
from latentcert.errors import InputError
from tests.audit.forging import bundle, caught, edit, files, ledger, rewrite_manifest, write_ledger


@pytest.mark.slow
def test_changing_or_deleting_any_one_file_is_caught_by_name(copy):
    run = copy("deaf")
    for name in files(run):
        content = (run / name).read_bytes()
        middle = len(content) // 2
        (run / name).write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
        assert caught(run, name), name
        (run / name).unlink()
        assert caught(run, name, "missing"), name
        (run / name).write_bytes(content)


@pytest.mark.parametrize("name", ["notes.txt", "data/more/.hidden", ".lock"])
def test_an_added_file_is_listed_as_ignored_even_if_the_manifest_has_it(copy, name):
    run = copy("sealed")
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("x")
    assert (audit_run(run).faults, audit_run(run).ignored) == ([], [name])
    rewrite_manifest(run)
    (run / name).write_text("changed")
    assert (audit_run(run).faults, audit_run(run).ignored) == ([], [name])
    (run / name).unlink()
    assert (audit_run(run).faults, audit_run(run).ignored) == ([], [])


def test_a_file_of_the_run_that_the_manifest_leaves_out_is_a_fault(copy):
    run = copy("sealed")
    content = (run / "figures/one.svg").read_bytes()
    (run / "figures/one.svg").unlink()
    rewrite_manifest(run)
    assert caught(run, "figures/one.svg", "missing")
    (run / "figures/one.svg").write_bytes(content)
    assert caught(run, "figures/one.svg", "not listed")


def test_an_empty_lock_means_nothing(copy):
    run = copy("sealed")
    (run / ".lock").touch()
    assert audit_run(run).passed


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1}', b"\xff\x00", b"[" * 100_000])
def test_a_malformed_file_under_a_matching_manifest_is_a_fault(copy, content):
    run = copy("rehearsed_rollout")
    for name in set(files(run)) - {"SUCCESS", "manifest-sha256.txt"}:
        kept = (run / name).read_bytes()
        (run / name).write_bytes(content)
        rewrite_manifest(run)
        assert caught(run, name.removesuffix("/bundle.json")), name
        (run / name).write_bytes(kept)


def test_a_key_given_twice_is_a_fault(copy):
    run = copy("sealed")
    path = run / "certificate.json"
    path.write_text(path.read_text().replace('"verdict":', '"verdict": "SUPPORTED", "verdict":'))
    rewrite_manifest(run)
    assert caught(run, "certificate.json", "repeats a key")


def test_an_unfinished_run_is_a_fault(copy):
    run = copy("sealed")
    write_ledger(run, ledger(run)[:-1])
    assert caught(run, "ledger.jsonl", "unfinished")


@pytest.mark.parametrize("name", ["absent", "empty", "file"])
def test_what_is_no_run_is_bad_input(tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="not a run folder"):
        audit_run(tmp_path / name)


def test_no_path_leads_out_of_the_folder(copy):
    run = copy("sealed")
    train, lines = bundle(run, "loaded", "train"), ledger(run)
    outside = shutil.copytree(train, run.parent / "outside")

    index = (train / "bundle.json").read_text()
    edit(train / "bundle.json", ["tables", "observations"], lambda file: f"../../../outside/{file}")
    rewrite_manifest(run)
    assert caught(run, "../outside/", "missing from the run")
    (train / "bundle.json").write_text(index)

    for path in ("../outside", str(outside)):
        write_ledger(
            run,
            [line | {"data": line["data"] | {"path": path}} if line["subject"] == "train" else line for line in lines],
        )
        assert caught(run, f"{path}/bundle.json", "missing from the run")
    write_ledger(run, lines)

    shutil.rmtree(train)
    train.symlink_to(outside)
    assert caught(run, train.name, "is a link")


def test_an_array_of_objects_is_not_unpickled(copy):
    run = copy("sealed")
    train = bundle(run, "loaded", "train")
    np.save(train / "objects.npy", np.array([{}], object))
    edit(train / "bundle.json", ["arrays", "site/latent"], "objects.npy")
    rewrite_manifest(run)
    assert caught(run, "objects.npy", "cannot be read")
