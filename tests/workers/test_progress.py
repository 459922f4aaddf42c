"""Progress, by a clock that the tests move."""

import io
import re
import sys
from types import SimpleNamespace

import pytest

from latentcert.workers import progress as module
from latentcert.workers.progress import progress


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    module._bars.cache_clear()
    yield now
    module._bars.cache_clear()


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def loop(clock, label, items, each_seconds, shown=True):
    with progress(label, items, shown) as advance:
        for item in range(items):
            yield item
            clock.seconds += each_seconds
            advance()


@pytest.mark.parametrize("force_colour", [False, True])
def test_a_log_gets_a_plain_line_every_fifteen_seconds(clock, capsys, monkeypatch, force_colour):
    if force_colour:
        monkeypatch.setenv("FORCE_COLOR", "1")
    list(loop(clock, "[/b] :smile:", 320, 0.125))
    lines = ["16/320, about 38 s left", "136/320, about 23 s left", "256/320, about 8 s left", "done in 40 s"]
    assert capsys.readouterr() == ("", "".join(f"[/b] :smile:: {line}\n" for line in lines))


@pytest.mark.parametrize(("each_seconds", "shown"), [(0.1, True), (10, False)])
def test_quick_or_hidden_work_prints_nothing(clock, monkeypatch, each_seconds, shown):
    monkeypatch.setattr(sys, "stderr", Terminal())
    list(loop(clock, "Fitting", 10, each_seconds, shown))
    assert sys.stderr.getvalue() == ""


def test_bars_nest_in_a_terminal_and_leave_standard_output_alone(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    for cell in loop(clock, "Cells [/b]", 2, 1):
        list(loop(clock, "[red]Shards", 4, 1))
        print(cell)
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", sys.stderr.getvalue())
    assert re.search(r"Cells \[/b\] +[━╸╺ ]+1/2, about 5 s left *\n\[red\]Shards +[━╸╺ ]+3/4, about 1 s left", shown)
    assert shown.endswith("Cells [/b]: done in 10 s\n")
    assert capsys.readouterr().out == "0\n1\n"


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_an_escape_in_a_label_is_spelled_out(clock, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    list(loop(clock, "a\x1b]0;title\x07", 4, 1))
    assert "\x1b]" not in sys.stderr.getvalue() and r"a\x1b]0;title\x07: done" in sys.stderr.getvalue()


def test_an_interrupted_bar_gives_the_cursor_back(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with pytest.raises(KeyboardInterrupt), progress("Fitting", 5, True) as advance:
        clock.seconds += 3
        advance()
        raise KeyboardInterrupt
    assert re.findall(r"\x1b\[\?25([lh])", sys.stderr.getvalue()) == ["l", "h"]
    assert "done" not in sys.stderr.getvalue()
