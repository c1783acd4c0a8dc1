import re
import shlex
import signal
import subprocess

import psutil

from tests.support.console import get
from tests.support.live import COMMAND, PATIENCE_S
from tests.support.servers import wait_until


def test_the_demo_runs_shows_three_verdicts_takes_an_event_and_leaves_nothing_after_ctrl_c(
    tmp_path, monkeypatch
):
    # Settings meant for a real experiment must not redirect the demo.
    monkeypatch.setenv("STREAM_RITA_EXPERIMENT__NAME", "production")
    arguments = ["demo", "--keep", "--individuals", "1500", "--periods", "5"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            lines = []
            for line in demo.stdout:
                lines.append(line.strip())
                if line.startswith("Metrics are at"):
                    break
            assert any(line.startswith("Gain over the RCT baseline: +") for line in lines), lines
            assert "Wrote report.html. Open it in a browser." in lines
            assert "Holdout on" in (tmp_path / "report.html").read_text()
            children = psutil.Process(demo.pid).children(recursive=True)
            assert {"java", "redis-server"} <= {child.name() for child in children}

            unset, send, close, show = (shlex.split(line) for line in lines[-5:-1])
            monkeypatch.delenv(unset[1])
            subprocess.run(send, check=True)
            subprocess.run([*COMMAND, *close[1:]], check=True)
            shown = subprocess.run([*COMMAND, *show[1:]], check=True, capture_output=True, text=True)
            assert "1 outcome, total 0.9" in shown.stdout

            address = lines[0].removeprefix("Watch it in the console, at ")
            expected = {
                "hints": "Helps",
                "button-colour": "No clear difference",
                "lesson-length": "Does harm",
            }

            def verdicts():
                return dict(re.findall(r'(?s)"experiment-([\w-]+)".*?"label \w+">([^<]*)', get(address)[1]))

            wait_until(lambda: verdicts().items() >= expected.items(), "it has the verdicts", 2 * PATIENCE_S)
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 130
    assert psutil.wait_procs(children, timeout=30)[1] == []
