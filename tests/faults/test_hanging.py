"""Hanging transactions, made by Kafka itself: it skips the marker of a partition that has no leader.

A broker is slow to restart, so every scenario runs on its own thread and they share one outage.
"""

import json
import random
import shlex
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from stream_rita.backends.kafka import publishing, relaying
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.kafka.producing import TransactionalProducer
from stream_rita.backends.kafka.publishing import Manifest
from stream_rita.backends.kafka.relay_position import Bookmark, read_position, write_bookmarks
from stream_rita.backends.kafka.relaying import Pending, RelayPublisher
from stream_rita.backends.kafka.writer import JournalPublisher, ShardPublisher
from stream_rita.backends.partitioning import shard_of
from stream_rita.core.errors import Unavailable
from stream_rita.local import KafkaServer, Servers, running
from stream_rita.local.install import KAFKA_LOGGER, KAFKA_VERSION, java, maven_jars
from tests.support.live import Live
from tests.support.servers import wait_until

STEADY, STOPPED = 1, 2  # The brokers' ids.
PATIENCE_S = 120
SHARDS = 2
KEYS = [key for key in map(str, range(40)) if shard_of(key, SHARDS) == 0]
APPENDED = ["history", "snapshots"]
SHARD_WRITES = ["decisions", "periods", "rejected", "journal", *APPENDED]


class Crash(Exception):
    pass


def create(admin, name, partitions, broker):
    admin.create_topics([NewTopic(name, partitions, replica_assignment=[[broker]] * partitions)])[
        name
    ].result()


class Outage:
    """Stops a broker once every scenario is ready, and starts it once each has ended its transaction."""

    def __init__(self, broker, admin, scenarios):
        def stop():
            broker.stop()
            wait_until(lambda: STOPPED not in admin.list_topics(timeout=30).brokers, "the broker has left")

        self._ready = threading.Barrier(scenarios, stop, PATIENCE_S)
        self._ended = threading.Barrier(scenarios, broker.start, PATIENCE_S)

    def during(self, end_transaction):
        self._ready.wait()
        try:
            end_transaction()
        finally:
            self._ended.wait()

    def call_off(self):
        """If a scenario fails early, the others must not wait for it."""
        self._ready.abort()


class Scene:
    """One scenario's experiment. The topics in `leaderless` are on the broker that stops."""

    def __init__(self, live, outage, leaderless):
        self.live, self.log, self.outage, self.leaderless = live, live.connection.log, outage, leaderless
        self.log.patience_s = PATIENCE_S
        counts = {"decisions": 4, "periods": 1, "rejected": 1, "control": 1, "bookmarks": 1}
        brokers = {
            topic: STOPPED if topic in leaderless else STEADY for topic in (*TOPICS, "bookmarks", "source")
        }
        # Brokers learn of topics in order, so one that serves its last topic knows of all the others.
        last = {"last-1": STEADY, "last-2": STOPPED}
        for topic, broker in (brokers | last).items():
            create(self.log.admin, f"{live.name}.{topic}", counts.get(topic, SHARDS), broker)
        for topic in last:
            self.log.offsets(f"{live.name}.{topic}", [0], "end")

    def end_in_outage(self, publisher, how, crash=True):
        """Makes the publisher's next commit end that way during the outage, and then crash if told to."""
        producer = publisher._producer
        end = {"commit": producer.commit, "abort": producer.abort}[how]

        def commit():
            self.outage.during(end)
            self.assert_hanging()
            if crash:
                raise Crash

        producer.commit = commit

    def assert_hanging(self):
        for topic in self.leaderless:
            name, partitions = (
                f"{self.live.name}.{topic}",
                range(self.log.describe([topic])[topic].partitions),
            )
            assert self.log.offsets(name, partitions, "stable") != self.log.offsets(name, partitions, "end")

    def assert_published(self, *labels):
        """Exactly these transactions of `write`, each once, in order within each key and partition."""
        decisions = {key: [] for key in KEYS}
        for record in self.live.messages("decisions"):
            decisions[record.key().decode()].append(record.value())
        assert decisions == {key: list(labels) for key in KEYS}
        for topic in SHARD_WRITES[1:]:
            assert self.values(topic) == [label + part for label in labels for part in (b"1", b"2")], topic

    def values(self, topic):
        return [record.value() for record in self.live.messages(topic)]


def write(writer, label):
    """Writes to every topic of shard 0, and returns the journal entries to commit."""
    both = [label + b"1", label + b"2"]
    writer.publish("decisions", (KEYS, [label] * len(KEYS)))
    for topic in ("periods", "rejected"):
        writer.publish(topic, ([None, None], both))
    for topic in APPENDED:
        writer.append(topic, both)
    return both


def commit(writer, label):
    return writer.commit(write(writer, label))


def start_shard(scene):
    writer = scene.log.writer(0)
    commit(writer, b"first")
    return closing(writer)


def resume_shard(scene):
    scene.log.writer(0).close()  # A second repair must find nothing left to do.
    with closing(scene.log.writer(0)) as writer:
        assert commit(writer, b"last") == scene.log.ends("journal", [0])[0]


def abort_by_hand(command):
    """Runs the kafka-transactions.sh command at the end of this text."""
    tools = maven_jars(
        f"kafka-tools-{KAFKA_VERSION}", f"org.apache.kafka:kafka-tools:{KAFKA_VERSION}", KAFKA_LOGGER
    )
    tool = [
        java(),
        "-XX:TieredStopAtLevel=1",
        "-cp",
        tools / "*",
        "org.apache.kafka.tools.TransactionsCommand",
    ]
    arguments = shlex.split(command.partition("kafka-transactions.sh")[2])
    done = subprocess.run([*tool, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# A shard


def a_commit_does_not_return_while_it_hangs(scene):
    with start_shard(scene) as writer:
        scene.end_in_outage(writer._publisher, "commit", crash=False)
        with pytest.raises(Unavailable, match=rf"left it hanging on {scene.live.name}\.decisions partition"):
            commit(writer, b"hung")
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def a_crash_after_the_manifest(scene, how):
    with start_shard(scene) as writer, pytest.raises(Crash):
        scene.end_in_outage(writer._publisher, how)
        commit(writer, b"hung")
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def a_skipped_abort_is_not_exposed_by_the_next_commit(scene):
    with start_shard(scene) as writer:
        writer.append("journal", write(writer, b"aborted"))
        writer._publisher.manifest()
        scene.outage.during(writer._publisher._producer.abort)
        scene.assert_hanging()
    resume_shard(scene)
    scene.assert_published(b"first", b"last")


def a_commit_that_an_operator_aborted_is_published(scene):
    with start_shard(scene) as writer, pytest.raises(Crash):
        scene.end_in_outage(writer._publisher, "commit")
        commit(writer, b"hung")
    name = f"{scene.live.name}.decisions"
    offset = scene.log.offsets(name, [2], "stable")[2]
    abort_by_hand(
        f"kafka-transactions.sh --bootstrap-server {scene.live.servers.bootstrap} abort "
        f"--topic {name} --partition 2 --start-offset {offset}"
    )
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def a_repair_whose_own_commit_hangs_is_repaired(scene):
    with start_shard(scene) as writer, pytest.raises(Crash):
        writer._publisher._producer.commit = crash
        commit(writer, b"hung")
    with closing(ShardPublisher(scene.log, 0)) as repairer, pytest.raises(Crash):
        repairer.settle()
        scene.end_in_outage(repairer, "commit")
        repairer.complete(repairer.last_manifest())
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def crash():
    raise Crash


def another_shards_records_are_left_alone(scene):
    """Shard 1's aborted rejection lies among shard 0's, whose abort marker must not be taken for its own."""
    with closing(scene.log.writer(1)) as other, start_shard(scene) as writer, pytest.raises(Crash):
        journal = write(writer, b"hung")
        other.publish("rejected", ([None], [b"never committed"]))
        other._publisher.manifest()
        other._publisher._producer.abort()
        scene.end_in_outage(writer._publisher, "commit")
        writer.commit(journal)
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def an_earlier_releases_hang_is_named_and_not_guessed_at(scene):
    settings = scene.live.client_settings() | {
        "transactional.id": f"{scene.live.name}.shard-0",
        "log_level": 0,
    }
    earlier = Producer(settings)
    earlier.init_transactions(PATIENCE_S)
    earlier.begin_transaction()
    earlier.produce(f"{scene.live.name}.journal", b"entry", partition=0)
    earlier.commit_transaction(PATIENCE_S)
    earlier.begin_transaction()
    earlier.produce(f"{scene.live.name}.decisions", b"aborted", KEYS[0], partition=0)
    assert earlier.flush(PATIENCE_S) == 0
    scene.outage.during(partial(earlier.abort_transaction, PATIENCE_S))
    with pytest.raises(Unavailable, match=r"decisions partition 0 for over .* an earlier release") as error:
        scene.log.writer(0)
    scene.assert_hanging()
    abort_by_hand(str(error.value))
    resume_shard(scene)
    assert scene.values("decisions") == [b"last"] * len(KEYS)


def a_hang_under_an_expired_id_needs_a_hand_and_loses_nothing(scene):
    """Once an id has expired it gets a new producer id, whose markers do not touch the old one's records."""
    with start_shard(scene) as writer, pytest.raises(Crash):
        writer._publisher._producer = TransactionalProducer(scene.log.clients, "expired", SHARD_WRITES, {})
        scene.end_in_outage(writer._publisher, "commit")
        commit(writer, b"hung")
    with pytest.raises(Unavailable, match="aborting it has no effect") as error:
        scene.log.writer(0)
    abort_by_hand(str(error.value))
    resume_shard(scene)
    scene.assert_published(b"first", b"hung", b"last")


def a_restores_hang_is_left_for_the_restore(scene):
    with closing(JournalPublisher(scene.log, "restore", 0)) as restore, pytest.raises(Crash):
        restore.finish_last()
        restore.write_all("decisions", KEYS, [b"restored"] * len(KEYS))
        restore.write("journal", b"mark", partition=1)
        scene.end_in_outage(restore, "commit")
        restore.commit_with([b"mark"])
    with pytest.raises(Unavailable, match="running `stream-rita restore` repairs it"):
        scene.log.writer(0)
    with closing(JournalPublisher(scene.log, "restore", 0)) as restore:
        restore.finish_last()
    scene.log.writer(0).close()
    assert (scene.values("decisions"), scene.values("journal")) == ([b"restored"] * len(KEYS), [b"mark"] * 2)


# A relay


class Relay:
    """Reads source partitions 0 and 1. Its batch `n` lies between offsets `n` and `n + 1` of each."""

    def __init__(self, scene):
        self._log, self.source = scene.log, f"{scene.live.name}.source"
        self._member = scene.log.clients.consumer("relay")
        self.publisher = RelayPublisher(scene.log, self._member)

    def bookmarks(self, offset):
        return [Bookmark(self.source, "", partition, offset) for partition in (0, 1)]

    def write(self, batch):
        self.publisher.write_all("outcomes", list(map(str, range(10))), [b"%d" % batch] * 10)
        self.publisher.write("rejected", b"%d" % batch)
        write_bookmarks(self.publisher, self.bookmarks(batch + 1))

    def copy(self, batch):
        self.write(batch)
        self.publisher.commit_batch(dict(enumerate(self.bookmarks(batch))), self.bookmarks(batch + 1))

    def offsets(self, stable=False):
        return [bookmark.offset for bookmark in read_position(self._log, self.source, stable).values()]

    def close(self):
        self._member.close()


def relay_three_batches(scene, offsets):
    """Two relays share out the partitions of one that failed at batch 1, and go on from these offsets."""
    with closing(Relay(scene)) as one, closing(Relay(scene)) as other:
        assert one.offsets() == [1, 1]  # They never pass a batch that is not readable.
        one.publisher.take_over(one.source, [0])
        other.publisher.take_over(one.source, [1])
        assert one.offsets(stable=True) == offsets
        for batch in range(offsets[0], 3):
            one.copy(batch)
    assert sorted(scene.values("outcomes")) == sorted([b"0", b"1", b"2"] * 10)
    assert scene.values("rejected") == [b"0", b"1", b"2"]
    assert [json.loads(value)["offset"] for value in scene.values("bookmarks")] == [1, 1, 2, 2, 3, 3]


def a_relay_crashes_after_the_manifest(scene, how):
    with closing(Relay(scene)) as relay, pytest.raises(Crash):
        relay.copy(0)
        scene.end_in_outage(relay.publisher, how)
        relay.copy(1)
    with pytest.raises(Unavailable, match="part way through a transaction"):
        relay.offsets(stable=True)
    relay_three_batches(scene, [2, 2])


def a_dead_relays_skipped_abort_is_cleared(scene):
    with closing(Relay(scene)) as relay:
        relay.copy(0)
        relay.write(1)
        relay.publisher.manifest()
        scene.outage.during(relay.publisher._producer.abort)
        scene.assert_hanging()
    relay_three_batches(scene, [1, 1])


SCENARIOS = {
    "a live shard": (a_commit_does_not_return_while_it_hangs, ["decisions"]),
    "commit on the journal": (partial(a_crash_after_the_manifest, how="commit"), ["journal"]),
    "commit on the outputs": (partial(a_crash_after_the_manifest, how="commit"), ["periods", *APPENDED]),
    "commit everywhere": (partial(a_crash_after_the_manifest, how="commit"), SHARD_WRITES),
    "abort after the manifest": (partial(a_crash_after_the_manifest, how="abort"), ["decisions", "journal"]),
    "abort before the manifest": (a_skipped_abort_is_not_exposed_by_the_next_commit, SHARD_WRITES),
    "aborted by hand": (a_commit_that_an_operator_aborted_is_published, ["decisions"]),
    "a repair hangs": (a_repair_whose_own_commit_hangs_is_repaired, ["decisions"]),
    "a shared partition": (another_shards_records_are_left_alone, ["rejected"]),
    "an earlier release": (an_earlier_releases_hang_is_named_and_not_guessed_at, ["decisions"]),
    "an expired id": (a_hang_under_an_expired_id_needs_a_hand_and_loses_nothing, ["journal"]),
    "a restore": (a_restores_hang_is_left_for_the_restore, ["decisions", "journal"]),
    "relay commit": (partial(a_relay_crashes_after_the_manifest, how="commit"), ["outcomes"]),
    "relay abort after the manifest": (
        partial(a_relay_crashes_after_the_manifest, how="abort"),
        ["rejected"],
    ),
    "relay abort before the manifest": (
        a_dead_relays_skipped_abort_is_cleared,
        ["outcomes", "rejected", "bookmarks"],
    ),
}


@pytest.mark.timeout(600)
def test_a_hanging_transaction_loses_and_repeats_nothing(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "BLOCKED_AFTER_S", 5)
    monkeypatch.setattr(publishing, "ABORT_ATTEMPTS", 2)
    monkeypatch.setattr(relaying, "ABANDONED_AFTER_S", 1)
    steady = KafkaServer({"node.id": STEADY})
    stopped = KafkaServer({"node.id": STOPPED, "process.roles": "broker"})
    stopped.settings["listeners"] = f"BROKER://{stopped.bootstrap}"
    stopped.settings["controller.quorum.voters"] = steady.settings["controller.quorum.voters"]

    def play(scenario, leaderless):
        ours = Servers(steady.bootstrap, servers.redis_url)
        try:
            scenario(Scene(Live(ours, tmp_path, shards=SHARDS), outage, leaderless))
        finally:
            outage.call_off()

    with running(steady, stopped):
        admin = AdminClient({"bootstrap.servers": steady.bootstrap, "log_level": 0})
        wait_until(lambda: len(admin.list_topics(timeout=30).brokers) == 2, "both brokers have joined")
        for name in ("__consumer_offsets", "__transaction_state"):
            create(admin, name, 2, STEADY)
        outage = Outage(stopped, admin, len(SCENARIOS))
        with ThreadPoolExecutor(len(SCENARIOS)) as pool:
            played = {name: pool.submit(play, *scenario) for name, scenario in SCENARIOS.items()}
    if failures := {name: error for name, result in played.items() if (error := result.exception())}:
        raise BaseExceptionGroup(", ".join(failures), list(failures.values()))


def test_a_slow_commit_is_read_back(live):
    """Between the commit and the check, a successor or an operator may have aborted what was hanging."""
    connection = live(shards=SHARDS).connection
    connection.prepare()
    with closing(connection.log.writer(0)) as writer:
        producer = writer._publisher._producer

        def slowly(end):
            time.sleep(publishing.TRUSTED_FOR_S)
            end()

        producer.commit = partial(slowly, producer.commit)
        commit(writer, b"first")
        producer.commit = partial(slowly, producer.abort)
        with pytest.raises(Unavailable, match="A committed transaction was aborted on"):
            commit(writer, b"aborted")


def test_a_manifest_that_the_brokers_will_not_store_names_their_limit(live):
    connection = live().connection
    connection.prepare()
    log, rng = connection.log, random.Random(0)
    bookmark = Bookmark(log.clients.topic("decisions"), "", 0, 0)
    with closing(log.clients.consumer("relay")) as member, closing(RelayPublisher(log, member)) as publisher:

        def commit_spanning(partitions):
            starts = {partition: rng.randrange(10**11) for partition in range(partitions)}
            manifest = Manifest(publisher.name, {"outcomes": {p: (at, at + 99) for p, at in starts.items()}})
            publisher._save([bookmark.as_group_offset(Pending(manifest, bookmark).pack())])

        commit_spanning(150)
        with pytest.raises(Unavailable, match=r"Raise the brokers' offset\.metadata\.max\.bytes"):
            commit_spanning(1000)
