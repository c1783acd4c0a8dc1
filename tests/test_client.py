"""What the client sends. Its lookups are tested beside `serve`."""

import json
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from stream_rita import Arm, Client, RitaError, Unavailable
from stream_rita.backends.kafka.clients import Clients


def python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def experiment(live):
    made = live()
    made.connection.prepare()
    return made


def test_events_arrive_as_the_contract_has_them(experiment):
    with Client.from_config(experiment.path, send_timeout_s=60) as client:
        when = datetime(2027, 1, 1, tzinfo=UTC)
        client.enroll(7, {"grade": 4})
        client.record(np.int64(7), np.float32(0.5), arm=Arm("B", 1, 0.5, "enrolled"), time=when, id="e1")
        client.record("7", Decimal("0.25"))
        client.record("7", np.False_, time=type("Timestamp", (datetime,), {})(2027, 1, 1, tzinfo=UTC))
        client.forget("7")
        assert experiment.read("outcomes") == [
            {"individual": "7", "type": "enroll", "attributes": {"grade": 4}},
            {"individual": "7", "value": 0.5, "arm": "B", "time": "2027-01-01T00:00:00Z", "id": "e1"},
            {"individual": "7", "value": "0.25"},
            {"individual": "7", "value": False, "time": "2027-01-01T00:00:00+00:00"},
            {"individual": "7", "type": "forget"},
        ]


def test_threads_share_a_client_and_keys_follow_javas_partitioner(experiment):
    with Client.from_config(experiment.path, send_timeout_s=60) as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: client.record(n, 1, wait=n % 2 == 0), range(400)))
    messages = experiment.messages("outcomes")
    assert sorted(int(json.loads(message.value())["individual"]) for message in messages) == list(range(400))
    assert all(message.partition() == murmur2(message.key(), 4) for message in messages)


def test_threads_that_start_together_share_one_producer(experiment, monkeypatch):
    together, made, make = threading.Barrier(200), [], Clients.producer
    monkeypatch.setattr(Clients, "producer", lambda *a, **k: made.append(a) or make(*a, **k))

    def record(individual):
        together.wait()
        client.record(individual, 1)

    with Client.from_config(experiment.path, send_timeout_s=60) as client, ThreadPoolExecutor(200) as pool:
        list(pool.map(record, range(200)))
    assert (len(made), len(experiment.read("outcomes"))) == (1, 200)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.record("", 1), "An individual is"),
        (lambda c: c.record(True, 1), "An individual is"),
        (lambda c: c.record(4.0, 1), "An individual is"),
        (lambda c: c.record("\ud800", 1), "An individual is"),
        (lambda c: c.record("u", float("nan")), "`value` is nan; send a finite number.$"),
        (lambda c: c.record("u", np.float32("inf")), "`value` is inf; send a finite number.$"),
        (lambda c: c.record("u", None), "`value` is None; send a finite number.$"),
        (lambda c: c.record("u", 2), "outside the range"),
        (lambda c: c.record("u", object()), "neither text nor a number"),
        (lambda c: c.record("u", 1, arm="C"), "not in this experiment"),
        (lambda c: c.record("u", 1, time=datetime(2027, 1, 1)), "has no zone"),
        (lambda c: c.record("u", 1, time=np.datetime64("2027-01-01", "ns")), "datetime64"),
        (lambda c: c.enroll("u", {"a": [1]}), "attributes"),
        (lambda c: c.arm(None), "An individual is"),
        (lambda c: c.arms("u1"), "For one, use `arm`"),
        (lambda c: c.arms(17), "For one, use `arm`"),
        (lambda c: c.arms(None), "takes a list"),
        (lambda c: c.arms(["u1"], attributes=[{"course": "fr"}]), "attributes by individual"),
    ],
)
def test_what_the_worker_would_reject_is_refused_at_the_call(live, call, words):
    with pytest.raises(RitaError, match=words):
        call(Client.from_config(live(range=[0, 1]).path))


@pytest.mark.parametrize("seconds", [1e7, float("inf"), pytest.param(10**400, id="huge")])
def test_a_timeout_too_long_for_the_drivers_still_works(experiment, seconds):
    with Client.from_config(experiment.path, lookup_timeout_s=seconds, send_timeout_s=seconds) as client:
        client.record("u", 1)
        with pytest.raises(Unavailable, match="Redis does not hold shard"):
            client.arm("u")
    assert experiment.read("outcomes") == [{"individual": "u", "value": 1}]


@pytest.mark.parametrize("seconds", [0, None, "5", float("nan")])
def test_a_timeout_must_be_a_positive_number(live, seconds):
    with pytest.raises(RitaError, match="seconds above 0"):
        Client.from_config(live().path, send_timeout_s=seconds)


def test_a_missing_topic_is_an_error_until_it_exists(live):
    experiment = live()
    with Client.from_config(experiment.path, send_timeout_s=60) as client:
        with pytest.raises(Unavailable, match="a worker has created the topic"):
            client.record("u", 1)
        experiment.connection.prepare()
        client.record("u", 2)
    assert experiment.read("outcomes") == [{"individual": "u", "value": 2}]


def test_a_failed_send_is_raised_or_logged_even_at_exit(experiment, caplog):
    limit = ConfigEntry("max.message.bytes", "10", incremental_operation=AlterConfigOpType.SET)
    topic = ConfigResource("topic", f"{experiment.name}.outcomes", incremental_configs=[limit])
    experiment.connection.log.admin.incremental_alter_configs([topic])[topic].result()
    client = Client.from_config(experiment.path, send_timeout_s=60)

    def fails():
        try:
            client.record("u", 1)
        except Unavailable as error:
            return "too large" in str(error)

    experiment.wait_until(fails)
    client.record("u", 1, wait=False)
    experiment.wait_until(lambda: fails() and "too large" in caplog.text)
    with pytest.raises(Unavailable, match="writing an outcome"):
        client.flush()
    client.close()  # It is raised once.

    script = """
        import sys, stream_rita
        client = stream_rita.Client.from_config(sys.argv[1], send_timeout_s=60)
        client.record("u", 1, wait=False)
    """
    assert "too large" in python(script, experiment.path).stderr


def test_a_forked_child_with_producers_of_its_own_can_drop_an_inherited_client(experiment):
    script = """
        import gc, os, signal, sys, stream_rita
        inherited = stream_rita.Client.from_config(sys.argv[1], send_timeout_s=60)
        inherited.record("parent", 1)
        if not os.fork():
            signal.alarm(60)
            inherited.record("child", 1)
            another = stream_rita.Client.from_config(sys.argv[1], send_timeout_s=60)
            another.record("child", 1)
            del inherited
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0, "the child hung"
    """
    done = python(script, experiment.path)
    assert done.returncode == 0, done.stderr


def test_forked_children_send_their_own_and_nobody_sends_twice(experiment):
    script = """
        import multiprocessing, os, sys, stream_rita
        client = stream_rita.Client.from_config(sys.argv[1], send_timeout_s=60)
        client.record("parent", 1, wait=False)
        for name in ("forked", None):
            if not os.fork():
                if name:
                    client.record(name, 1, wait=False)
                sys.exit()
            assert os.wait()[1] == 0
        forking = multiprocessing.get_context("fork")
        child = forking.Process(target=lambda: client.record("pool", 1, wait=False))
        child.start()
        child.join()
        client.record("last", 1, wait=False)
    """
    done = python(script, experiment.path)
    assert done.returncode == 0, done.stderr
    sent = sorted(outcome["individual"] for outcome in experiment.read("outcomes"))
    assert sent == ["forked", "last", "parent", "pool"]
