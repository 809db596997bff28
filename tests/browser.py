"""Pages in headless Chromium: the one that `CHROMIUM` names, or else one on the PATH."""

import contextlib
import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest

_PROGRAMS = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
_FLAGS = ["--disable-gpu", "--disable-quic"]


@contextlib.contextmanager
def launched():
    """A browser, for tests that open several pages."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def opened(place, browser=None, **settings):
    """A file or an address as a Playwright page. An error in its console fails the test."""
    errors = []

    def hear(message):
        if message.type == "error" and not message.location["url"].endswith("/favicon.ico"):
            errors.append(message.text)

    with contextlib.ExitStack() as stack:
        browser = browser or stack.enter_context(launched())
        page = stack.enter_context(contextlib.closing(browser.new_page(**settings)))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", hear)
        page.goto(place.absolute().as_uri() if isinstance(place, Path) else place)
        try:
            yield page
        finally:
            assert not errors, errors


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder):
    """The address of a folder on loopback, for pages that fetch or import other files."""
    handler = functools.partial(_QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
