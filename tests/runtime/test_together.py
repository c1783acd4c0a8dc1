"""How the services of `run` end together."""

import json
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import sys, threading
from functools import partial
import structlog
from stream_rita.core.errors import RitaError
from stream_rita.runtime.process import stop_on_signals
from stream_rita.runtime.together import run_together

def service(fails):
    stop_on_signals(stopping := threading.Event())
    structlog.get_logger().info("up")
    while not stopping.wait(0.05):
        if fails:
            raise RitaError("The port is taken.")
    structlog.get_logger().info("down")

if __name__ == "__main__":
    try:
        run_together("app", {"one": partial(service, False), "two": partial(service, sys.argv[1] == "fails")})
    except RitaError as error:
        sys.exit(str(error))
"""


@pytest.fixture
def start(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return lambda how: subprocess.Popen([sys.executable, path, how], stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_every_service_stops_cleanly_with_the_command(start, number, code):
    with start("works") as run:
        first = [json.loads(run.stderr.readline()) for _ in range(3)]
        assert {line.get("service") for line in first} == {None, "one", "two"}
        run.send_signal(number)
        rest = list(map(json.loads, run.stderr))  # It ends once no process holds the pipe.
    assert {line["service"] for line in rest if line["event"] == "down"} == {"one", "two"}
    assert run.returncode == code


def test_a_service_that_fails_stops_the_others_and_is_named(start):
    with start("fails") as run:
        log = run.stderr.read()
    assert run.returncode == 1
    assert "The port is taken." in log and "`two` stopped" in log and "Traceback" not in log
