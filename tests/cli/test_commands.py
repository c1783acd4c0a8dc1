"""`init`, `close`, `show` and `status`, as a user runs them."""

import json
import subprocess
import sys

import pytest

from stream_rita.config import load_config
from stream_rita.core.errors import RitaError
from stream_rita.local import free_port
from tests.support.live import COMMAND


def run(*arguments, cwd):
    done = subprocess.run([*COMMAND, *arguments], cwd=cwd, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_init_writes_a_config_that_loads_and_never_overwrites_one(tmp_path):
    assert run("init", "tips", "--measure", "sum", "--arms", 'on, "off"', cwd=tmp_path).returncode == 0
    experiment = load_config(tmp_path / "rita.toml").experiment
    assert (experiment.name, experiment.measure, experiment.holdout) == ("tips", "sum", 0.1)
    assert experiment.arms == ("on", '"off"')
    assert "already exists" in run("init", cwd=tmp_path).stderr
    assert load_config(tmp_path / "rita.toml").experiment == experiment


def test_init_does_not_guess_the_measure(tmp_path):
    assert "choose a measure" in run("init", cwd=tmp_path).stdout
    with pytest.raises(RitaError, match='measure must be "level"'):
        load_config(tmp_path / "rita.toml")


def test_help_loads_no_heavy_library():
    probe = "import sys, stream_rita.cli; print({'numpy', 'pydantic', 'confluent_kafka'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


def test_servers_that_are_down_are_named(tmp_path):
    kafka, redis = f"127.0.0.1:{free_port()}", f"redis://:hunter2@127.0.0.1:{free_port()}"
    run("init", "--measure", "mean", "--kafka", kafka, "--redis", redis, cwd=tmp_path)
    closed, shown = run("close", cwd=tmp_path), run("show", "u1", cwd=tmp_path)
    assert (closed.returncode, shown.returncode) == (1, 1)
    assert f"Kafka at {kafka} does not answer" in closed.stderr
    assert "Check redis.url" in shown.stderr
    assert "hunter2" not in shown.stderr


def test_close_show_and_status_tell_one_story(live):
    experiment, odd = live(), "[bold]\x1b[2J é"
    assert "has no topic" in experiment.run("status", check=False).stderr
    assert "once a worker reads it" in experiment.run("close").stdout
    experiment.worker().ready()
    experiment.send([{"individual": odd, "value": 0.9}, {"individual": 7, "value": 0.1}, b"{"])
    summary = experiment.json("close")["summary"]
    assert (summary["period"], summary["ranked"]) == (2, 2)

    decision, shown = experiment.decisions()[odd][-1], experiment.json("show", odd)
    for field in ("individual", "arm", "period", "probability", "probabilities", "reason", "switched"):
        assert shown[field] == decision[field]
    assert (shown["response"], shown["rank"]) == (0.9, 1.0)
    text = experiment.run("show", odd).stdout
    assert "a response of 0.9" in text
    assert r"[bold]\x1b[2J é" in text
    assert "not enrolled" in experiment.run("show", "07", check=False).stderr

    assert "3: 2 applied, 1 rejected" in experiment.run("status").stdout
    command = [*COMMAND, "status", "--watch", "--json", "--config", experiment.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        watch.terminate()
    assert first["rejections"] == second["rejections"] == {"invalid_json": 1}
    assert (first["period"], first["enrolled"], first["workers"]) == (3, 2, 1)
