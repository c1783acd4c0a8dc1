"""Who may see the console, and what it says when there is nothing to show."""

import os
import threading
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace

from stream_rita.analysis.console.access import listen_safely
from stream_rita.analysis.console.analyst import Analyst
from stream_rita.analysis.console.studies import Study
from stream_rita.analysis.console.watcher import Watcher
from stream_rita.core.errors import RitaError
from stream_rita.local import Servers, free_port
from stream_rita.runtime.children import in_child
from tests.support.commands import LiveProject, design
from tests.support.console import basic, console_of, get
from tests.support.servers import wait_until


@pytest.fixture
def empty(servers, tmp_path):
    with closing(LiveProject(servers, tmp_path, {})) as project:
        yield project


def test_another_address_than_loopback_needs_a_password():
    with pytest.raises(RitaError, match=r"needs a password .* Set STREAM_RITA_CONSOLE__PASSWORD"):
        listen_safely("0.0.0.0", 0, None)


def test_a_password_guards_everything_but_the_probes(empty, monkeypatch):
    monkeypatch.setenv("STREAM_RITA_CONSOLE__PASSWORD", "sésame:1\n")
    with console_of(empty.path) as address:
        for path in ("/", "/individual?id=u1", "/experiments/x/export.csv.zip", "/static/console.css", "/x"):
            assert get(address + path)[0] == 401
        style = f"{address}/static/console.css"
        for wrong in (basic("ann:sesame:1"), basic("sésame:1"), "Basic ???", "Bearer x"):
            assert get(style, Authorization=wrong)[0] == 401
        assert get(style, Authorization=basic("ann:sésame:1"), Host="console.example")[0] == 200
        assert get(f"{address}/healthz")[0] == 200


def test_without_a_password_it_answers_only_to_loopback_names(empty):
    with console_of(empty.path) as address:
        statuses = {"localhost:1": 200, "[::1]:1": 200, "console.example": 403, "127.0.0.1.example": 403}
        assert {host: get(f"{address}/static/console.css", Host=host)[0] for host in statuses} == statuses


def test_an_empty_project_says_what_to_do_and_the_console_writes_nothing(empty):
    with console_of(empty.path) as address:
        wait_until(lambda: "This project has not started" in get(address)[1], "it says so")
        assert empty.connection.log.describe() == {} and empty.redis_bytes() == {}
        empty.connection.prepare()
        wait_until(lambda: get(address)[0] == 200, "it sees the topics")
        text = get(address)[1]
    assert "This project has no experiments yet" in text and "No worker is running" in text


def test_a_project_that_is_made_again_shows_nothing_of_the_old_one(empty, monkeypatch):
    empty.experiments = {"first": design()}
    empty.apply()
    watcher = Watcher(empty.connection.config)
    analyst = Analyst(empty.connection.config, watcher, empty.directory)
    watcher.look()
    watcher.view.checkpointed.append(old := replace(watcher.view.timeline.of("first"), period=2))
    held = Study(old, None, None, None)
    monkeypatch.setattr("stream_rita.analysis.console.analyst.in_child", lambda *_: [("first", held)])
    analyst.catch_up(threading.Event())
    assert analyst.study_of(old) is held and not analyst.is_behind(old)
    assert analyst.is_behind(replace(old, period=3)) and analyst.is_behind(old.noting(1, "off"))

    empty.printed("destroy", "--confirm", empty.name)
    empty.experiments = {"second": design()}
    empty.apply()
    watcher.look()
    assert watcher.problem is None and list(watcher.view.timeline.lifecycles) == ["second"]
    assert analyst.study_of(old) is None


def test_a_kafka_that_is_away_is_named(servers, tmp_path):
    project = LiveProject(Servers(f"127.0.0.1:{free_port()}", servers.redis_url), tmp_path, {})
    with console_of(project.path) as address:
        assert "Connecting to Kafka and Redis" in get(address)[1]
        wait_until(lambda: "Kafka is away" in get(address)[1], "it says so")
        assert get(f"{address}/individual?id=u1")[0] == 503 and get(f"{address}/healthz")[0] == 200


def test_a_child_that_dies_is_an_error_and_not_a_short_result():
    with pytest.raises(RitaError, match="stopped early"):
        list(in_child(partial(os._exit, 1), threading.Event()))
