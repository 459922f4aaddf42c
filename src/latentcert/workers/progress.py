"""Progress on standard error: a bar in a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from latentcert.errors import plain

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 15.0
_BAR_SECONDS = 0.1


@contextmanager
def progress(label: str, total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Show a loop's progress, and yield the function to call after each item. Under two seconds prints nothing."""
    if not shown:
        yield lambda: None
        return
    label, bars, start = plain(label), _bars(), time.monotonic()
    # FORCE_COLOR makes rich take a log for a terminal.
    terminal = sys.stderr.isatty() and bars.console.is_interactive
    bar = bars.add_task(label, total=total, visible=False, status="")
    done, due = 0, start + _QUIET_SECONDS

    def advance() -> None:
        """Count one item as done, and update the bar or print a line if one is due."""
        nonlocal done, due
        done += 1
        now = time.monotonic()
        if now < due or done >= total:
            return
        status = f"{done}/{total}, about {duration((now - start) / done * (total - done))} left"
        if terminal:
            bars.update(bar, completed=done, visible=True, status=status, refresh=bars.live.is_started)
            bars.start()
        else:
            bars.console.out(f"{label}: {status}", highlight=False)
        due = now + (_BAR_SECONDS if terminal else _LOG_SECONDS)

    try:
        yield advance
    finally:
        bars.remove_task(bar)
        if any(task.visible for task in bars.tasks):
            bars.refresh()
        elif bars.live.is_started:
            bars.stop()
    elapsed = time.monotonic() - start
    if elapsed >= _QUIET_SECONDS:
        bars.console.out(f"{label}: done in {duration(elapsed)}", highlight=False)


def tell(text: str) -> None:
    """Print a paragraph on standard error, where progress is shown."""
    _bars().console.out(plain(text), highlight=False)


def duration(seconds: float) -> str:
    """A length of time in its most readable unit, such as "40 s" or "1.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:.0f} days"


@cache
def _bars() -> Progress:
    """The one display that all progress bars share, so that an inner loop's bar stands under the outer one's."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
        console=Console(stderr=True, force_jupyter=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
