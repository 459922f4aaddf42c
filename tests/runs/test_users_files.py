"""A user's files are never deleted or replaced, and stop nothing unless they have the name of one of ours."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import latentcert
from latentcert import InputError, IntegrityError
from latentcert.audit.run import audit_run
from latentcert.checks.arrays import Bundle
from latentcert.runs import folder as run_folder
from latentcert.stored.folder import Ledger
from latentcert.workers.cache import Cache
from tests.small_runs import closure_run

STORED = Path(__file__).parents[1] / "fixtures" / "format-1" / "closure"
MINE = [
    ".DS_Store",
    ".draft-notes",
    ".ipynb_checkpoints/report-checkpoint.html",
    "data/.DS_Store",
    "data/raw/mine.csv",
    "data/train-0123456789abcdef/mine.csv",
    "figures/mine.svg",
    "receipt.pdf",
    "tables/mine.csv",
]
SMALL_CARRIER = ("carrier", "--set", "source.embedding=0", "--set", "source.fold=0")


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def intact(folder, *names):
    return all((folder / name).read_text() == "mine" for name in names)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def crash_at(event, study, out, monkeypatch):
    record = Ledger.record

    def dying(self, name, *arguments, **data):
        if name == event:
            raise KeyboardInterrupt
        record(self, name, *arguments, **data)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", dying)
        with pytest.raises(KeyboardInterrupt):
            latentcert.run(study, out)


@pytest.mark.parametrize("when", ["before the freeze", "after the freeze", "after a crash", "after the run"])
def test_other_files_survive_and_the_audit_lists_them(study, tmp_path, cli, monkeypatch, when):
    out, mine = tmp_path / "run", list(MINE)
    if when == "after the freeze":
        assert cli("freeze", study, "--out", out)[0] == 0
    elif when == "after a crash":
        crash_at("unsealed", study, out, monkeypatch)
    elif when == "after the run":
        latentcert.run(study, out)
    mine += [f"fitted/{bundle.name}/.DS_Store" for bundle in out.glob("fitted/*")]
    put(out, *mine)
    assert latentcert.run(study, out).verdict == latentcert.load(out).verdict == "SUPPORTED"
    assert intact(out, *mine)
    listed = {line[66:] for line in (out / "manifest-sha256.txt").read_text().splitlines()}
    assert set(files(out)) - listed == {*mine, "SUCCESS", "manifest-sha256.txt", ".gitattributes"}
    status, printed, _ = cli("audit", out, "--json")
    assert (status, json.loads(printed)["ignored"]) == (0, sorted(mine))


def test_the_terminal_names_what_was_ignored_and_a_link_is_not_followed(tmp_path, cli):
    out = shutil.copytree(STORED, tmp_path / "run")
    assert "Ignored" not in cli("audit", out)[1]
    put(out, *(f"notes/{number:02}.txt" for number in range(21)))
    (out / "link").symlink_to(tmp_path)
    status, printed, _ = cli("audit", out)
    assert status == 0
    assert "Ignored, as no part of the run:\n  - link\n  - notes/00.txt" in printed
    assert "And 2 more" in printed


def test_a_run_needs_no_hidden_file_to_pass(study, tmp_path):
    out = latentcert.run(study, tmp_path / "run").path
    assert audit_run(out).ignored == []
    (out / ".gitattributes").unlink()
    assert audit_run(out).faults == []


@pytest.mark.parametrize(
    "name",
    ["study.toml", "ledger.jsonl", "report.html", "tables/claims.csv", "SUCCESS", ".gitattributes", ".lock", "data"],
)
def test_a_new_run_refuses_a_file_with_one_of_its_names(study, tmp_path, name):
    put(out := tmp_path / "run", name)
    with pytest.raises(InputError, match=name):
        latentcert.run(study, out)
    assert files(out) == [name]
    assert intact(out, name)


@pytest.mark.parametrize("name", ["report.html", "tables/claims.csv", "manifest-sha256.txt", "SUCCESS", "figures"])
def test_a_frozen_run_refuses_such_a_file_before_it_spends_a_look(study, tmp_path, cli, home, name):
    cli("freeze", study, "--out", out := tmp_path / "run")
    put(out, name)
    with pytest.raises(InputError, match=name):
        latentcert.run(study, out)
    assert intact(out, name)
    assert not (home / "data" / "looks").exists()
    (out / name).unlink()
    assert latentcert.run(study, out).standing == "first_look"


def test_the_names_kept_free_are_those_that_runs_write():
    for run in map(STORED.with_name, ("closure", "substitution", "execution")):
        assert set(run_folder._LAST_FILES) <= set(files(run))
        assert {path.name for path in run.iterdir() if path.is_dir()} <= set(run_folder._SUBFOLDERS)


def test_a_figure_whose_name_is_known_only_at_the_end_is_not_replaced(study, tmp_path, monkeypatch):
    monkeypatch.setattr("latentcert.report.files.report_files", lambda *_: {"report.html": "", "figures/a.svg": ""})
    put(out := tmp_path / "run", "figures/a.svg")
    with pytest.raises(InputError, match=r"figures/a\.svg"):
        latentcert.run(study, out, set={"unseal": "never"})
    assert intact(out, "figures/a.svg")
    assert any(out.glob("fitted/*"))
    (out / "figures/a.svg").rename(out / "figures/mine.svg")
    assert audit_run(latentcert.run(study, out, set={"unseal": "never"}).path).faults == []


@pytest.mark.parametrize(("event", "name"), [("frozen", "preregistration.txt"), ("finished", "report.html")])
def test_after_a_crash_our_files_are_told_from_the_users(study, tmp_path, monkeypatch, event, name):
    crash_at(event, study, out := tmp_path / "run", monkeypatch)
    assert (out / name).exists()
    put(out, name)
    with pytest.raises(InputError, match=f'holds "{name}", where'):
        latentcert.run(study, out)
    assert intact(out, name)
    (out / name).unlink()
    audit = audit_run(latentcert.run(study, out).path)
    assert (audit.faults, audit.ignored) == ([], [])


def test_a_killed_writers_drafts_are_cleared(study, tmp_path):
    put(out := tmp_path / "run", f".draft-{'a' * 32}", f"data/.draft-{'b' * 32}/bundle.json")
    assert audit_run(latentcert.run(study, out).path).ignored == []


@pytest.mark.parametrize("before", [[], ["data/mine.csv", "receipt.pdf"]])
def test_bad_input_removes_only_what_the_run_wrote(study, tmp_path, monkeypatch, before):
    out, added = tmp_path / "run", []

    def refuse(*_):
        added.extend(["notes.txt", f"data/{next(out.glob('data/train-*')).name}/.DS_Store"])
        put(out, *added)
        raise InputError("bad input")

    put(out, *before)
    with monkeypatch.context() as patch:
        patch.setattr("latentcert.runs.pipeline.Pipeline.judge", refuse)
        with pytest.raises(InputError, match="bad input"):
            latentcert.run(study, out)
    assert files(out) == sorted(before + added)
    audit = audit_run(latentcert.run(study, out).path)
    assert (audit.faults, audit.ignored) == ([], sorted(before + added))


def test_a_folder_that_is_worked_in_does_not_become_a_run(study, tmp_path, monkeypatch):
    latentcert.run(study, tmp_path / "runs" / "first")
    monkeypatch.chdir(study.parent.parent)
    for out in ("runs", "."):
        with pytest.raises(InputError, match="a folder of its own"):
            latentcert.run(study, out)


def test_other_files_in_the_record_of_looks_stop_nothing(study, tmp_path, home):
    latentcert.run(study, tmp_path / "first")
    (look,) = (home / "data" / "looks").iterdir()
    put(look.parent, ".DS_Store", "desktop.ini", "backup/notes.txt", f"{look.name}/.DS_Store")
    assert latentcert.run(study, tmp_path / "second", set={"gates.probe": 0.55}).standing == "outcome_aware"


def test_a_damaged_cache_entry_is_replaced_around_a_users_file(tmp_path):
    cache, bundle = Cache(tmp_path), Bundle({"x": np.arange(3)})
    cache.put("key", bundle)
    put(tmp_path, "key/notes.txt", "key/arrays.safetensors")
    assert cache.get("key") is None
    assert not cache.has("key")
    cache.put("key", bundle)
    assert cache.get("key").arrays["x"].tolist() == [0, 1, 2]
    assert intact(tmp_path, "key/notes.txt")


def test_compare_replaces_its_own_page_and_nothing_else(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = shutil.copytree(STORED, tmp_path / "other")
    put(tmp_path, "notes.txt", "comparison.html")
    shutil.copy(STORED / "report.html", "kept.html")
    for out in (["--out", "notes.txt"], ["--out", "kept.html"], []):
        status, _, said = cli("compare", STORED, other, *out)
        assert (status, "that latentcert wrote" in said) == (2, True)
    assert intact(tmp_path, "notes.txt", "comparison.html")
    assert [cli("compare", STORED, other, "--out", "page.html")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["run.calibration/report.html", "run.calibration/calibration.json", "run.calibration"])
def test_calibrate_replaces_no_file_of_the_users(tmp_path, cli, name):
    put(tmp_path, name)
    status, _, said = cli("calibrate", shutil.copytree(STORED, tmp_path / "run"))
    assert (status, str(tmp_path / name) in said, intact(tmp_path, name)) == (2, True, True)


def test_calibrate_replaces_its_own_files(tmp_path, cli, no_report):
    run = closure_run(tmp_path / "run").path
    assert [cli("calibrate", run, "--trials", trials, "--power-trials", 0)[0] for trials in (1, 2)] == [0, 0]
    assert json.loads((tmp_path / "run.calibration/calibration.json").read_text())["null"]["trials"] == 2


def test_the_demo_replaces_only_its_own_index(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("latentcert.papers.demo._STUDIES", {})
    assert [cli("demo", "--out", tmp_path)[0] for _ in range(2)] == [0, 0]
    put(tmp_path, "report.html")
    assert cli("demo", "--out", tmp_path)[0] == 2
    assert intact(tmp_path, "report.html")


def test_init_leaves_even_a_broken_link(tmp_path, cli):
    (tmp_path / "study.toml").symlink_to(tmp_path / "unmounted")
    assert cli("init", "carrier", tmp_path)[0] == 2
    assert (tmp_path / "study.toml").is_symlink()


def test_export_fills_a_folder_that_exists_and_keeps_its_hidden_files(tmp_path, cli):
    put(tmp_path / "real", ".DS_Store")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert cli("export", *SMALL_CARRIER, tmp_path / "link")[0] == 0
    assert cli("check", tmp_path / "real")[0] == 0
    assert intact(tmp_path / "real", ".DS_Store")
    assert cli("export", *SMALL_CARRIER, tmp_path / "link")[0] == 2


@pytest.fixture
def tilde(tmp_path, monkeypatch):
    """`~` is `tmp_path`, and the working folder must stay empty."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("LATENTCERT_HOME", "~/kept")
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    yield
    assert list(working.iterdir()) == []


@pytest.mark.usefixtures("tilde")
@pytest.mark.slow
def test_a_tilde_is_the_home_folder_in_python(study, data, tmp_path):
    assert latentcert.run("~/study/study.toml", "~/a").path == latentcert.load("~/a").path == tmp_path / "a"
    assert latentcert.run("~/study", Path("~/b"), follows="~/a", set={"seed": 1}).standing == "outcome_aware"
    assert closure_run("~/c", follows="~/a").path == tmp_path / "c"
    data.table.write_csv(tmp_path / "rows.csv")
    np.savez(tmp_path / "h.npz", h=data.latents, other=data.latents[:1])
    assert latentcert.certify_closure("~/rows.csv", "~/h.npz:h", protocol={"diagnostics": []}).verdict == "SUPPORTED"
    assert (tmp_path / "kept/data/looks").is_dir()
    assert any((tmp_path / "kept/cache/runs").iterdir())


@pytest.mark.usefixtures("tilde")
@pytest.mark.slow
def test_a_tilde_is_the_home_folder_in_every_command(study, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("latentcert.papers.demo._STUDIES", {})
    for made, *command in [
        ("a/SUCCESS", "run", "~/study", "--out=~/a"),
        ("b/frozen.json", "freeze", "~/study", "--out=~/b", "--follows=~/a"),
        ("b/SUCCESS", "run", "~/b", "--out=~/b", "--follows=~/a"),
        ("a", "audit", "~/a"),
        ("page.html", "compare", "~/a", "~/b", "--out=~/page.html"),
        ("a.calibration", "calibrate", "~/a", "--trials=1", "--power-trials=0"),
        ("new/study.toml", "init", "carrier", "~/new"),
        ("files/study.toml", "export", *SMALL_CARRIER, "~/files"),
        ("demo/report.html", "demo", "--out=~/demo"),
    ]:
        assert cli(*command)[0] == 0, command
        assert (tmp_path / made).exists()


def through_git(run, name, only="."):
    """The run, committed and then cloned as git for Windows does by default."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    clone = run.parent.with_name(name)
    settings = ["core.autocrlf=true", "user.name=test", "user.email=test@example.invalid"]
    alone = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    alone |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["init"], ["add", run / only], ["commit", "-m", "Keep a run"], ["clone", ".", clone]):
        options = [word for setting in settings for word in ("-c", setting)]
        subprocess.run(["git", *options, *command], cwd=run.parent, env=alone, check=True, capture_output=True)
    return clone / run.name


def test_git_leaves_the_line_ends_of_a_run_alone(study, tmp_path, cli):
    cli("freeze", study, "--out", frozen := tmp_path / "repository" / "run")
    finished = latentcert.run(study, through_git(frozen, "clone")).path
    audit = audit_run(through_git(finished, "second clone"))
    assert (audit.faults, audit.ignored) == ([], [])


def test_converted_line_ends_are_one_fault_whose_way_out_works(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "repository" / "run")
    converted = through_git(run, "clone")
    (fault,) = audit_run(converted).faults
    assert all(words in fault for words in ("line ends", "core.autocrlf", '"* -text"', ".gitattributes"))
    with pytest.raises(IntegrityError, match=r"line ends.*core\.autocrlf.*\.gitattributes"):
        latentcert.load(converted)
    (converted / ".gitattributes").write_text("* -text\n")
    assert audit_run(through_git(converted, "second clone", ".gitattributes")).faults == []


def test_a_converted_frozen_run_says_so_and_one_without_attributes_resumes(study, tmp_path, cli):
    cli("freeze", study, "--out", run := tmp_path / "repository" / "run")
    (run / ".gitattributes").unlink()
    with pytest.raises(IntegrityError, match="line ends"):
        latentcert.run(study, through_git(run, "clone"))
    assert audit_run(latentcert.run(study, run).path).faults == []
