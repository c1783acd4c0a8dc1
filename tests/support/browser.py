"""A real Chromium for the tests of the report and the console. It is installed on first use if need be."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

from stream_rita.local.install import install_once
from tests.support import apt

_NAMES = ("chromium", "chromium-browser", "chromium-headless-shell", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic"]
_PACKAGES = ("chromium-headless-shell", "chromium-common", "fonts-dejavu-core")


@contextmanager
def chromium():
    options = _launch_options()
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(args=_QUIET, **options)) as browser,
    ):
        yield browser


def _launch_options():
    """Picks RITA_TEST_BROWSER, a Chromium on PATH, Debian's package or Playwright's build, in that order."""
    if found := os.environ.get("RITA_TEST_BROWSER") or next(filter(None, map(shutil.which, _NAMES)), None):
        return {"executable_path": found}
    if sys.platform == "linux" and platform.freedesktop_os_release()["ID"] == "debian":
        root = install_once("chromium", _unpack)
        libraries = [
            *root.glob("**/lib/*-linux-gnu"),
            *root.glob("usr/lib/*/pulseaudio"),
            root / "usr/lib/chromium",
        ]
        found = {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "FONTCONFIG_FILE": str(root / "fonts.conf"),
        }
        return {
            "executable_path": root / "usr/lib/chromium/chromium-headless-shell",
            "env": os.environ | found,
        }
    subprocess.run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"], check=True)
    return {}


def _unpack(target):
    """With the libraries that the system lacks, and a font."""
    apt.unpack(target, "install", "--download-only", "--reinstall", "--no-install-recommends", *_PACKAGES)
    fonts = f"<dir>{target}/usr/share/fonts</dir><cachedir>{target}/font-cache</cachedir>"
    (target / "fonts.conf").write_text(f"<fontconfig>{fonts}</fontconfig>")
