"""Progress on standard error: a bar in a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 15.0
_BAR_SECONDS = 0.1
_BAR_WIDTH = 24


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:.0f} days"


@contextmanager
def progress(label: str, total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each item. Work that ends within two seconds prints nothing."""
    start = time.monotonic()
    due = start + _QUIET_SECONDS
    terminal = sys.stderr.isatty()
    done = 0

    def advance() -> None:
        nonlocal done, due
        done += 1
        now = time.monotonic()
        if not shown or now < due or done >= total:
            return
        status = f"{done}/{total}, about {duration((now - start) / done * (total - done))} left"
        if terminal:
            bar = ("█" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "·")
            print(f"\r{label} {bar} {status}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(f"{label}: {status}", file=sys.stderr, flush=True)
        due = now + (_BAR_SECONDS if terminal else _LOG_SECONDS)

    try:
        yield advance
    finally:
        if shown and terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    elapsed = time.monotonic() - start
    if shown and elapsed >= _QUIET_SECONDS:
        print(f"{label}: done in {duration(elapsed)}", file=sys.stderr, flush=True)
