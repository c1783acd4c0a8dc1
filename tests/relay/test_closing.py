"""Closes, `status` and the recorded mapping, with a relay between real topics."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from stream_rita.admin.close import close_periods
from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.backends.status import read_status
from stream_rita.config import config_from
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Boundary
from stream_rita.core.mapping.source import MetricMapping, SourceTable
from stream_rita.core.settings import Design, Schedule
from stream_rita.relay.mapping import mapping_in_force
from stream_rita.worker.schedule import Scheduler
from tests.relay.app import FIELDS, done
from tests.support.commands import printed


def record(app, **changes):
    connection = app.experiment.connection
    connection.command(replace(connection.timeline().recorded, **changes))


def mapping(app, **changes):
    return SourceTable(**app.experiment.tables["source"] | changes).resolved({"value": MetricMapping()})


def period(app):
    return app.experiment.connection.timeline().of(None).period


def test_a_close_waits_for_a_stopped_relay_and_status_shows_why(app):
    app = app(source={"fields": FIELDS | {"arm": "hint"}})
    experiment = app.experiment
    experiment.worker()
    with app.relaying():
        app.send([{"type": "login"}, done(0, hint="A", result={}), done(1, userId="outside")])
        experiment.wait_until(lambda: read_status(experiment.connection).relay.lag == 0)
    app.send([done(n, hint="A") for n in range(100)])
    text = experiment.run("status").stdout
    assert f"100 offsets of {app.topic} not yet relayed" in text
    assert "3: 1 skipped, 1 no_arm, 1 rejected" in text and "1 missing_field" in text

    said = []
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(close_periods, Connection(app.config), None, False, True, say=said.append)
        experiment.wait_until(lambda: said)
        assert period(app) == 1
        with app.relaying():
            summary = closing.result(60)[0].summary
    assert said[0] == f"The close waits for the relay, which has 100 offsets of {app.topic} to pass."
    assert summary.events["applied"] + summary.events["wrong_arm"] == 100
    assert set(experiment.decisions()) == {f"u{n}" for n in range(50)}
    relay = read_status(experiment.connection).relay
    assert (relay.lag, relay.events) == (0, {"copied": 100, "skipped": 1, "no_arm": 1, "rejected": 1})


def test_a_close_can_go_ahead_without_the_relay(app):
    app = app()
    record(app, source=mapping(app))
    app.send([done(0)])
    assert "No relay has read" in read_status(app.experiment.connection).relay.problem
    assert "Sent the boundary of period 1" in app.experiment.run("close", "--without-relay").stdout


def test_a_discard_that_another_boundary_overtakes_says_so(app, monkeypatch):
    app = app()
    record(app, source=mapping(app))
    monkeypatch.setattr(RelayWait, "waiting_for", lambda *_: app.experiment.boundary())
    with pytest.raises(RitaError, match=r"period 1 of \w+ first, so it was not discarded"):
        close_periods(app.experiment.connection, None, discard=True, wait=False)
    assert period(app) == 2


def test_a_scheduled_close_waits_also_for_what_arrived_during_a_long_wait(app):
    app = app()
    record(app, source=mapping(app), schedule=Schedule(cron="* * * * * *"))
    scheduler, now_s = Scheduler(app.experiment.connection), time.time() + 2

    def waiting_after(seconds):
        scheduler.tend(now_s + seconds)
        return scheduler.waiting_for

    def relay_everything():
        with app.relaying():
            app.experiment.wait_until(lambda: read_status(app.experiment.connection).relay.lag == 0)

    app.send([done(0)])
    assert waiting_after(0) == f"The close waits for a relay to start reading {app.topic}."
    relay_everything()
    app.send([done(1), done(2)])
    assert "2 offsets" in waiting_after(100)
    relay_everything()
    app.send([done(3)])
    assert period(app) == 1
    # This wait was no shorter than the last, so waiting for more might never end.
    assert (waiting_after(200), period(app)) == (None, 2)


def test_a_changed_mapping_holds_from_the_next_boundary_whatever_the_file_says(app):
    app = app()
    experiment = app.experiment

    def send(*numbers):
        app.send([done(n, seconds=100 + n) for n in numbers])

    with capture_logs() as running, app.relaying():
        record(app, source=mapping(app, fields=FIELDS | {"value": "seconds"}))
        send(1)
        app.ids(1)
        assert 'metrics.value.value = "seconds"' in experiment.run("status").stdout
        experiment.connection.command(Boundary())
        send(2)
        app.ids(2)
    with capture_logs() as logs, app.relaying():
        send(3)
        app.ids(3)
    assert {each["id"]: each["values"]["value"] for each in app.copied()} == {1: 1, 2: 102, 3: 103}
    assert not any("stream-rita apply" in log["event"] for log in running)
    assert any("stream-rita apply" in log["event"] for log in logs if log["log_level"] == "warning")


def test_a_new_source_topic_is_read_from_the_boundary_that_changed_it(app):
    app, other = app(), app()
    with app.relaying():
        other.send([done(100)])
    record(app, source=mapping(app, topic=other.topic))
    app.experiment.connection.command(Boundary())
    other.send([done(0), done(1)])
    with app.relaying():
        assert app.ids(2) == [0, 1]


def test_a_mapping_that_was_removed_is_not_recorded_again(app):
    app = app()
    connection = Connection(app.config)
    assert mapping_in_force(connection).source == mapping(app) == connection.timeline().source
    record(app, source=None)
    with pytest.raises(Unavailable, match="stream-rita apply"):
        mapping_in_force(connection)
    assert connection.timeline().source is None


def test_an_added_metric_and_experiment_are_relayed_without_a_restart(app):
    app = app()
    tables, name = app.experiment.tables, app.experiment.name
    with app.relaying():
        project = app.config.settings.project
        own = project.only_experiment().model_dump(include=set(Design.model_fields))
        grown = config_from(
            {
                "project": {"name": name, "shards": project.shards, "salt": project.salt},
                "metrics": {"value": dict(project.metrics["value"]), "views": {"measure": "sum", "value": 1}},
                "experiments": {name: own, "new": {"arms": ["a", "b"], "metric": "views"}},
                "source": tables["source"] | {"fields": FIELDS | {"arms": "flags"}},
            }
        ).settings
        record(app, project=grown.project, source=grown.source)
        app.send([done(1, flags={"new": "b"})])
        assert app.ids(1) == [1]
    (outcome,) = app.copied()
    assert (outcome["values"], outcome["arms"]) == ({"value": 1, "views": 1}, {"new": "b"})


def test_a_misspelt_topic_is_refused_by_apply_and_has_a_remedy_once_it_is_recorded(app):
    app = app()
    experiment = app.experiment
    record(app, source=mapping(app, topic="misspelt"))  # As a worker would.
    assert "from the next boundary" in printed(experiment.path, "apply")
    with pytest.raises(Unavailable, match="run `stream-rita close --all`"):
        mapping_in_force(Connection(app.config))
    printed(experiment.path, "close", "--all")
    assert mapping_in_force(Connection(app.config)).source.topic == app.topic

    experiment.tables["source"]["topic"] = "misspelt"
    assert "has no topic misspelt" in printed(experiment.config_file(), "apply")
    assert experiment.connection.recorded().source.topic == app.topic
