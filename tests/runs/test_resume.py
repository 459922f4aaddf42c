"""A run that is stopped anywhere resumes to the same certificate."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import latentcert
from latentcert.runs.folder import writing


@pytest.mark.slow
def test_a_full_disk_at_any_write_loses_nothing(study, tmp_path, monkeypatch):
    expected = latentcert.run(study, tmp_path / "whole").model_dump()
    for failing in itertools.count():
        writes = itertools.count()

        def flaky(real, failing=failing, writes=writes):
            def call(*arguments):
                if next(writes) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments)

            return call

        out = tmp_path / f"run{failing}"
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", flaky(os.fsync))
            patch.setattr(Path, "rename", flaky(Path.rename))
            try:
                latentcert.run(study, out)
                break
            except OSError:
                assert not (out / "SUCCESS").exists()
        assert latentcert.run(study, out).model_dump() == expected
    assert failing > 25


KILLED = """
import os, signal, sys
import latentcert
from latentcert.stored.folder import Ledger
record = Ledger.record
def dying(self, event, *arguments, **data):
    if event == sys.argv[3]:
        with self._path.open("ab") as file:
            file.write(b'{"time": "20')
        os.kill(os.getpid(), signal.SIGKILL)
    return record(self, event, *arguments, **data)
Ledger.record = dying
latentcert.run(sys.argv[1], sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("event", ["frozen", "fitted", "unsealed", "finished"])
def test_a_process_killed_in_the_middle_of_a_line_resumes(study, tmp_path, event):
    out = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", KILLED, study, out, event], check=False).returncode == -signal.SIGKILL
    assert not (out / "SUCCESS").exists()
    assert latentcert.run(study, out).model_dump() == latentcert.run(study, tmp_path / "whole").model_dump()


def test_a_second_run_on_one_folder_is_refused(study, tmp_path):
    with writing(tmp_path / "run"), pytest.raises(latentcert.InputError, match="Another run is writing"):
        latentcert.run(study, tmp_path / "run")


def test_a_finished_run_is_never_rewritten(study, tmp_path):
    out = latentcert.run(study, tmp_path / "run").path
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    latentcert.run(study, out)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_a_folder_of_other_files_is_left_alone(study):
    before = study.read_text()
    with pytest.raises(latentcert.InputError, match="holds other files"):
        latentcert.run(study, study.parent)
    assert study.read_text() == before
