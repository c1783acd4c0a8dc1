"""Opens a page in a real browser, and asks a script what the browser made of it."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stream_rita.local.install import program

PATIENCE_S = 120
CHROMIUMS = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
# The page allows no scripts, so the question is asked from a frame around it.
_FRAME = """<!DOCTYPE html><script>
function answer(frame) {
  let found;
  try { found = (%s)(frame.contentDocument); } catch (error) { found = {error: String(error)}; }
  fetch("/answer", {method: "POST", body: JSON.stringify(found)});
}
</script><iframe src="/page" width="900" height="900" onload="answer(this)"></iframe>"""


def _command(profile, url):
    """RITA_TEST_BROWSER, or a Chromium on PATH, or else Firefox, which is installed if need be."""
    found = os.environ.get("RITA_TEST_BROWSER") or next(filter(None, map(shutil.which, CHROMIUMS)), None)
    browser = found or str(program("firefox", "firefox"))
    if "firefox" in os.path.basename(browser).lower():
        return [browser, "--headless", "--no-remote", "--profile", profile, url]
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    return [browser, "--headless", *QUIET, *as_root, f"--user-data-dir={profile}", url]


def ask_browser(page, function):
    """What a JavaScript function of the document returns, and the other paths that were requested."""
    answers, others = queue.Queue(), []
    served = {"/": (_FRAME % function).encode(), "/page": page.read_bytes(), "/favicon.ico": b""}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in served:
                others.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(served.get(self.path, b""))

        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        tempfile.TemporaryFile() as log,
    ):
        command = _command(profile, f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            for _ in range(PATIENCE_S):
                with suppress(queue.Empty):
                    return answers.get(timeout=1), others
                if browser.poll() is not None:
                    break
            log.seek(0)
            raise AssertionError(
                f"{command[0]} gave no answer. Install Chromium, or name a browser in RITA_TEST_BROWSER.\n"
                + log.read()[-2000:].decode(errors="replace")
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.shutdown()
