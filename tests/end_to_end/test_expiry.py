"""Records that expire, and a Kafka that goes away. The broker is private, and deletes without delay."""

import time
from datetime import datetime
from functools import partial

import pytest

from stream_rita.backends.individuals import _BROKER_CHECK_S
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.local import KafkaServer, Servers
from tests.support.live import changed_program

RETENTION_S = 6
BRIEF = {"topics": {"retention_days": RETENTION_S / 86_400, "partitions": 2}}
NAMES = [f"u{number}" for number in range(20)]
LEAVER = "someone-who-leaves"


@pytest.fixture(scope="module")
def broker():
    with KafkaServer({"log.retention.check.interval.ms": 200, "log.initial.task.delay.ms": 0}) as started:
        yield started


@pytest.fixture
def expiring(live, servers, broker):
    return lambda **options: live(Servers(broker.bootstrap, servers.redis_url), **options)


def outcomes(names):
    return [{"individual": name, "value": at % 7, "id": f"e{at}"} for at, name in enumerate(names)]


def places_with(experiment, name):
    """The topics and Redis keys that hold these bytes, in aborted records too."""
    found = {key.decode() for key, held in experiment.redis_bytes().items() if name in repr(held)}
    for topic in TOPICS:
        messages = experiment.messages(topic, isolation="read_uncommitted")
        if any(name in repr((each.key(), each.value(), each.headers())) for each in messages):
            found.add(topic)
    return found


def has_expired(experiment, topic):
    log = experiment.connection.log
    partitions = range(log.describe()[topic].partitions)
    return log.starts(topic, partitions) == log.ends(topic, partitions)


def test_a_forgotten_id_leaves_every_topic_and_key_by_the_stated_time(expiring):
    experiment = expiring(shards=2, min_ranked=2, tables={"topics": {"partitions": 2}})
    experiment.worker().ready()
    experiment.send([*outcomes([*NAMES, LEAVER]), {"individual": LEAVER, "value": "not a number"}])
    experiment.boundary()
    experiment.command("override", individual=LEAVER, arm="B")
    experiment.checkpointed(1, 22)
    brief = experiment.config_file(BRIEF)
    holders = {"outcomes", "control", "decisions", "rejected", "snapshots"}
    experiment.wait_until(lambda: places_with(experiment, LEAVER) > holders)  # Redis has it too.
    experiment.run("apply", config=brief)

    said = experiment.json("forget", LEAVER)
    # It allows for brokers that look for expired records every five minutes, and this one does not wait.
    allowed_s = datetime.fromisoformat(said["gone_by"]).timestamp() - _BROKER_CHECK_S - time.time()
    assert said["individual_was"] == "enrolled" and allowed_s < RETENTION_S + 2
    experiment.wait_until(lambda: not places_with(experiment, LEAVER))
    assert time.time() < datetime.fromisoformat(said["gone_by"]).timestamp()
    assert "forgotten" in experiment.run("show", LEAVER, check=False).stderr

    experiment.wait_until(lambda: has_expired(experiment, "outcomes"))
    status, verified = experiment.json("status"), experiment.json("verify")["equal"]
    assert (status["period"], status["enrolled"], status["records"], status["lag"]) == (2, 20, 22, 0)
    assert (verified["from_period"], verified["redis"], verified["histories"]) == (2, ["equal"] * 2, 20)


def records_of(experiment):
    return {key: held for key, held in experiment.redis_bytes().items() if key.endswith(b"records")}


def test_idle_and_ended_experiments_outlast_the_retention_with_no_worker_and_no_redis(expiring):
    idle, ended = experiments = [expiring(tables=BRIEF, min_ranked=2) for _ in range(2)]
    for worker in [experiment.worker() for experiment in experiments]:
        worker.ready()
    for experiment in experiments:
        experiment.send(outcomes(NAMES))
        experiment.boundary()
        experiment.send(outcomes(NAMES * 2))
        experiment.checkpointed(1, 60)
    ended.command("end", arm="A")
    ended.wait_until(lambda: ended.connection.headers()[0].state.experiments[ended.name].ended_in)
    before = list(map(records_of, experiments))
    assert ended.processes[0].stop() == 0
    # A worker that is killed writes no last snapshot, so it must have written one as it fell idle.
    log = idle.connection.log
    idle.wait_until(lambda: latest_trailer(log, 0).header.state.records == 60)
    idle.processes[0].kill()

    for experiment in experiments:
        experiment.empty_redis()
        experiment.wait_until(partial(has_expired, experiment, "outcomes"))
        experiment.wait_until(partial(has_expired, experiment, "decisions"))
        experiment.worker()
    for experiment, records in zip(experiments, before, strict=True):
        (header,) = experiment.checkpointed(1, 60)
        assert records_of(experiment) == records
        assert header.state.timeline.of(None).ended == ("A" if experiment is ended else None)
    idle.boundary()
    assert idle.summaries(2)[1]["ranked"] == 20


def test_an_owner_and_a_standby_are_unready_and_say_why_while_kafka_is_gone(expiring, broker):
    experiment = expiring()
    impatient = changed_program("from stream_rita.worker import waits; waits.FIRST_WARNING_S = 0")
    workers = [experiment.worker(program=impatient) for _ in range(2)]
    assert sorted(len(worker.ready().metric("rita_shard_live")) for worker in workers) == [0, 1]
    broker.kill()
    try:
        cause = f"Kafka at {broker.bootstrap} does not answer"
        experiment.wait_until(lambda: all(cause in worker.log for worker in workers))
        experiment.wait_until(
            lambda: all(each.metric("rita_wait_seconds", reason="kafka") for each in workers)
        )
        assert [worker.get("/readyz")[0] for worker in workers] == [503, 503]
        assert [worker.get("/healthz")[0] for worker in workers] == [200, 200]
    finally:
        broker.start()
    for worker in workers:
        worker.ready()
