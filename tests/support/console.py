"""A console to test: served from this process."""

import threading
import urllib.error
import urllib.request
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from stream_rita.analysis.console.access import address_of, listen_safely
from stream_rita.analysis.console.service import serve_console
from stream_rita.config import load_config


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
