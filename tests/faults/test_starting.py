"""What a worker does about the servers, topics and stored state that it finds at its start."""

import json
import signal
import socket
import time

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import keys_of
from stream_rita.local import RedisServer, Servers
from tests.faults.checking import assert_stops
from tests.support.servers import send

SOME = [{"individual": f"u{number}", "value": number} for number in range(20)]
YEAR_MS = 365 * 86_400_000


def create_outcomes(experiment, settings):
    name = f"{experiment.name}.outcomes"
    experiment.connection.log.admin.create_topics([NewTopic(name, 1, config=settings)])[name].result()
    return name


def with_history(experiment):
    """Returns the running worker."""
    worker = experiment.worker().ready()
    experiment.send(SOME)
    experiment.boundary()
    experiment.checkpointed(1)
    return worker


def test_it_waits_for_redis_and_says_so(live, servers):
    with RedisServer() as redis:
        experiment = live(Servers(servers.bootstrap, redis.url))
        redis.kill()
        worker = experiment.worker()
        experiment.wait_until(lambda: worker.log.count("Check redis.url") >= 2)
        assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
        redis.start()
        worker.ready()
    assert "Traceback" not in worker.log


def test_it_waits_for_kafka_and_says_so(live):
    experiment = live()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        worker = experiment.worker(env={"STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS": address})
        experiment.wait_until(lambda: f"Kafka at {address} does not answer" in worker.log)
        assert "Connection refused" in worker.log and "Trying again" in worker.log
        assert (worker.get("/healthz")[0], worker.get("/readyz")[0]) == (200, 503)
        assert worker.stop() == 0
    assert "Traceback" not in worker.log


def test_a_sigterm_does_not_wait_for_a_server_that_hangs(live, servers):
    with RedisServer() as redis:
        experiment = live(Servers(servers.bootstrap, redis.url))
        redis.process.send_signal(signal.SIGSTOP)
        worker = experiment.worker(env={"STREAM_RITA_REDIS__URL": f"{redis.url}?socket_timeout=1000"})
        experiment.wait_until(lambda: "Serving metrics" in worker.log)
        assert worker.stop() == 0


@pytest.mark.parametrize("config_command", ["+config", "-config"])
def test_an_evicting_redis_is_refused(live, servers, config_command):
    with RedisServer({"maxmemory-policy": "allkeys-lru"}) as redis:
        send(redis, "ACL", "SETUSER", "default", config_command)
        assert_stops(live(Servers(servers.bootstrap, redis.url)).worker(), "allkeys-lru", "noeviction")


def test_a_compacted_input_is_refused(live):
    experiment = live()
    name = create_outcomes(experiment, {"cleanup.policy": "compact"})
    assert_stops(experiment.worker(), f"{name} is compacted", "--add-config cleanup.policy=delete")


def test_records_that_their_producer_dated_next_year_hold_nothing_back(live):
    experiment = live()
    name = create_outcomes(experiment, {"message.timestamp.after.max.ms": str(2 * YEAR_MS)})
    producer, next_year_ms = Producer(experiment.client_settings()), int(time.time() * 1000) + YEAR_MS
    for event in SOME:
        producer.produce(name, json.dumps(event), event["individual"], timestamp=next_year_ms)
    assert producer.flush(60) == 0
    assert {message.timestamp()[1] for message in experiment.messages("outcomes")} == {next_year_ms}

    worker = with_history(experiment)
    assert [history[-1]["previous"]["outcomes"] for history in experiment.decisions().values()] == [2] * 20

    def stored():
        return experiment.connection.stores[0].look_up([event["individual"] for event in SOME])

    before = stored()
    assert worker.stop() == 0
    experiment.empty_redis()
    experiment.worker()
    experiment.checkpointed(1)
    assert stored() == before


def test_formats_from_a_later_release_are_refused(live):
    experiment = live()
    assert with_history(experiment).stop() == 0
    redis, (head, records, _) = connect_redis(experiment.connection.config), keys_of(experiment.name, 0)
    for key, field, what in [(head, "header", "The checkpoint"), (records, "u1", "A record")]:
        value = redis.hget(key, field)
        redis.hset(key, field, b"\x09" + value[1:])
        assert_stops(experiment.worker(), f"{what} in Redis is in format 9", "upgrade")
        redis.hset(key, field, value)

    experiment.send([b"\x09later"], topic="journal")
    assert_stops(experiment.worker(), "A journal entry is in format 9", "upgrade")


def test_a_control_topic_that_lost_commands_which_no_snapshot_covers_is_refused_by_workers_and_commands(live):
    experiment = live()
    assert with_history(experiment).stop() == 0
    experiment.boundary()
    asked = [TopicPartition(f"{experiment.name}.control", 0, 3)]
    for answer in experiment.connection.log.admin.delete_records(asked).values():
        answer.result()
    assert_stops(experiment.worker(), "control topic are gone", "new name")
    assert "control topic are gone" in experiment.run("close", check=False).stderr


def test_it_never_starts_again_from_period_one_on_its_own(live):
    experiment = live()
    worker, log = with_history(experiment), experiment.connection.log
    standby = experiment.worker().ready()
    for running in (worker, standby):
        running.process.send_signal(signal.SIGSTOP)
    experiment.wait_until(lambda: not log.workers())
    experiment.connection.topics.delete()
    assert_stops(experiment.worker(), "deleted or recreated", "destroy")  # Redis remembers.

    experiment.empty_redis()
    for running in (worker, standby):  # So do those.
        running.process.send_signal(signal.SIGCONT)
        assert_stops(running, "deleted or recreated", "destroy")
    assert not log.describe()
