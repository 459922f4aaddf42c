"""Pages in a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

WIDTHS = (400, 1400)
_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def blank_page():
    executable = next(filter(None, map(shutil.which, _NAMES)), None)
    if executable is None:
        pytest.skip("no Chromium on PATH to open the page in")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_QUIET) as browser,
    ):
        yield browser.new_page(offline=True)


def faults_of(page, path):
    """What is wrong with the file at `path`, with every collapsed part opened."""
    address = Path(path).resolve().as_uri()
    faults = []

    def on_console(message):
        if message.type == "error":
            faults.append(f"console error: {message.text}")

    def on_request(request):
        if request.url != address and not request.url.startswith("data:"):
            faults.append(f"request: {request.url}")

    page.on("console", on_console)
    page.on("request", on_request)
    page.on("pageerror", lambda error: faults.append(f"script error: {error}"))
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        if excess := page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"):
            faults.append(f"overflow: {excess} pixels at a width of {width}")
    return list(faults)


def assert_page_is_sound(path):
    """No console error, no request but for the file itself, and no sideways scrolling."""
    with blank_page() as page:
        faults = faults_of(page, path)
    assert not faults, f"{path}: {faults}"
