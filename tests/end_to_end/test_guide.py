"""Runs the guide's commands as printed, but for this test's own addresses, ports and names."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from stream_rita.local import free_port

GUIDE = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)


def test_the_guide_leads_from_a_topic_to_decisions(live, servers, tmp_path):
    experiment = live()
    admin, topic = experiment.connection.log.admin, f"{experiment.name}-events"
    admin.create_topics([NewTopic(topic, 2)])[topic].result()
    app = Producer({"bootstrap.servers": servers.bootstrap})
    app.produce(topic, blocks("json")[0])
    assert app.flush(60) == 0

    ours = {"localhost:9092": servers.bootstrap, "redis://localhost:6379/0": servers.redis_url}
    ours |= {"hints": experiment.name, '"events"': f'"{topic}"'}
    ours |= {port: str(free_port()) for port in ("9464", "9465", "8016")}
    script = re.sub("|".join(ours), lambda match: ours[match[0]], "".join(blocks("sh")))
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
    }
    shell = subprocess.Popen(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        printed = shell.communicate(timeout=240)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        admin.delete_topics([topic])[topic].result()  # Fails if the guide's clean-up took it.

    assert shell.returncode == 0, printed
    for words in (
        '{"individual": "u17", "value": true, "time": ',
        "None has hintStyle",
        '"metadata":{"period":1,"probability":0.5,',
        "Closed period 1: ",
        ", from period 2",
        "500: 500 applied",
        "500: 500 copied",
        "0 3 * * *",
        '{"key":"length","value":"standard","variant":"standard","reason":"DEFAULT"',
        "Closed period 1 of length: 12 ranked",
        "0.1 -> 0.5",
        'remove "long"',
        "length, running, period 4 open",
        "Deleted 9 topics",
    ):
        assert words in printed, printed
    assert re.search(r"Enrolled +\d\d \(standard [\d.]+%, short [\d.]+%\)\n", printed)
    assert "example.org" not in printed and "Warning" not in printed
