"""The deployment's files, the programs that check them, and a real Prometheus."""

import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from stream_rita.local import program
from stream_rita.local.install import install_once
from stream_rita.local.server import HOST, Server
from tests.support import apt
from tests.support.live import changed_program

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy" / "chart"
ALERTS = CHART / "files" / "alerts.yml"
DASHBOARD = CHART / "files" / "dashboard.json"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
# The command, unable to import what the Dockerfile uninstalls.
LEFT_OUT = re.findall(r"uninstall --yes (?:py-)?(\w+)", (ROOT / "deploy/Dockerfile").read_text())
IN_THE_IMAGE = changed_program(f"import sys; sys.modules.update(dict.fromkeys({LEFT_OUT}))")


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def promtool(*arguments, **options):
    found = shutil.which("promtool") or install_once("promtool", _unpack_promtool) / "usr/bin/promtool"
    return run(found, *arguments, **options)


def _unpack_promtool(target):
    """conda-forge's Prometheus leaves it out."""
    if not shutil.which("apt-get"):
        pytest.fail("Put promtool on PATH. It comes with Prometheus.", pytrace=False)
    # Newer releases give it a package of its own.
    apt.unpack(target, "download", "?or(?exact-name(prometheus),?exact-name(promtool))")


def helm(*arguments, **options):
    return run(program("helm", "kubernetes-helm"), *arguments, **options)


def compose_services(**variables):
    """The services as Compose resolves them, with every profile on."""
    command = [program("docker-compose", "docker-compose"), "--file", ROOT / "docker-compose.yml"]
    env = {name: value for name, value in os.environ.items() if "RITA" not in name} | variables
    done = run(*command, "--profile", "*", "config", "--format", "json", env=env)
    assert not done.stderr
    return json.loads(done.stdout)["services"]


class Prometheus(Server):
    """With compose's config and rules, but quicker, and with its targets given in place of DNS."""

    name = "Prometheus"
    ready_line = "Server is ready to receive web requests"

    def __init__(self, ports):
        super().__init__()
        self.config = yaml.safe_load((ROOT / "deploy/compose/prometheus.yml").read_text())
        self.config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        job = self.config["scrape_configs"][0]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"{HOST}:{port}" for port in ports]}]

    def prepare(self):
        shutil.copy(ALERTS, self.directory)
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(self.config))
        return [program("prometheus", "prometheus"), f"--web.listen-address={HOST}:{self.port}"]

    def api(self, path, **parameters):
        url = f"http://{HOST}:{self.port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as answer:
            return json.load(answer)["data"]

    def query(self, expression):
        """Values by their labels' values, which are in the order of the labels' names."""
        return {
            " ".join(value for name, value in sorted(row["metric"].items()) if name != "__name__"): float(
                row["value"][1]
            )
            for row in self.api("query", query=expression)["result"]
        }
