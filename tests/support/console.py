"""A console to test: served from this process, and opened in Chromium."""

import os
import shutil
import threading
import urllib.error
import urllib.request
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

from stream_rita.analysis.console.access import address_of, listen_safely
from stream_rita.analysis.console.service import serve_console
from stream_rita.config import load_config
from tests.support.browser import CHROMIUMS, QUIET


@contextmanager
def console_of(path):
    """Yields its address, without the last slash."""
    config, stopping = load_config(path), threading.Event()
    with listen_safely("127.0.0.1", 0, config.console.password) as listener, ThreadPoolExecutor(1) as pool:
        address, running = address_of(listener), pool.submit(serve_console, config, listener, stopping)
        try:
            yield address.rstrip("/")
        finally:
            stopping.set()
            running.result()


def basic(credentials):
    return f"Basic {b64encode(credentials.encode()).decode()}"


def get(url, **headers):
    """The status and the text, or 0 if nothing listens."""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return 0, ""


@contextmanager
def chromium():
    names = [os.environ.get("RITA_TEST_BROWSER", ""), *CHROMIUMS]
    found = next((path for path in map(shutil.which, names) if path and "firefox" not in path.lower()), None)
    assert found, "The console is tested in Chromium. Install it, or name it in RITA_TEST_BROWSER."
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=found, args=QUIET)) as browser,
    ):
        yield browser
