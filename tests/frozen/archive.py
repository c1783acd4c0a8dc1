"""A stored project as a file, and the means to run workers on it."""

import gzip
import random
from concurrent.futures import Future
from pathlib import Path

import msgspec

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.store import RedisStore
from stream_rita.core.events.commands import decode_command
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.packing import unpack
from stream_rita.core.state.lookup import ArmReader
from stream_rita.worker.runner import Runner
from tests.simulated.log import Broker, Entry, MemoryLog, Transaction
from tests.simulated.store import Client, Server
from tests.support.driver import settings_of
from tests.support.projects import COURSES

FOLDER = Path(__file__).parent
OUTPUTS = ("decisions", "periods", "rejected")
_QUIET_TURNS = 200  # Of a tenth of a second, so longer than any of the runner's timers.

Keys = dict[str, dict[bytes, bytes]]  # Redis hashes.
Row = tuple[int, bytes | None, bool]  # Timestamp, value (None for a marker), and whether it was aborted.


class Archive(msgspec.Struct):
    """Holds a project at the moment of its freeze, and what its release did next."""

    settings: dict  # The first config. Format 1 has only its `[experiment]`.
    topics: dict[str, list[list[Row]]]  # By partition and offset.
    redis: Keys
    older_redis: Keys
    # The input that comes next: topic, partition, timestamp, value.
    sequel: list[tuple[str, int, int, bytes | None]]
    published: dict[str, list[bytes]]  # All the output, once the sequel is in.
    # Format 1 has none of the rest.
    topic_ids: dict[str, str] = {}
    answers: dict[str, dict[str, list]] = {}  # Of lookups.
    bookmarks: list[bytes] = []
    backup: bytes = b""

    @property
    def first_settings(self):
        if "project" in self.settings:
            return decode_command(self.topics["control"][0][0][1])
        return settings_of({"experiment": self.settings})

    @classmethod
    def read(cls, path):
        return msgspec.msgpack.decode(gzip.decompress(path.read_bytes()), type=cls)

    def write(self, path):
        with path.open("xb") as file:
            file.write(gzip.compress(msgspec.msgpack.encode(self), mtime=0))


def copy_topics(log):
    """The committed records of a project on Kafka. Every other offset becomes a marker."""
    topics = {}
    for topic, info in log.describe().items():
        partitions = range(info.partitions)
        starts, ends = log.starts(topic, partitions), log.ends(topic, partitions)
        batches = read_batches(log, topic, starts, ends)
        found = {(each.partition, each.offset): each for batch in batches for each in batch.rows()}
        topics[topic] = [[] for _ in partitions]
        for p, rows in enumerate(topics[topic]):
            timestamp_ms = 0
            for record in (found.get((p, offset)) for offset in range(ends[p])):
                timestamp_ms = record.timestamp_ms if record else timestamp_ms
                rows.append((timestamp_ms, record and record.value, False))
    return topics


def answers_of(stores, names):
    """What lookups answer for these individuals and some strangers, in every experiment."""
    contexts = dict.fromkeys(names) | {f"stranger{n}": {"course": COURSES[n % 3]} for n in range(12)}
    answers = {}
    for name, context in contexts.items():
        found = stores[shard_of(name, len(stores))].look_up([name])
        reader = ArmReader(unpack(found.directory, Directory, "It"), unpack(found.notice, Notice, "It"))
        arms = reader.arms([name], found.records, range(len(reader.experiments)), [context])
        answers[name] = {
            experiment: [str(arm), arm.period, arm.probability, arm.reason]
            for experiment, arm in zip(reader.experiments, arms, strict=True)
        }
    return answers


class Stack:
    """The production runner and store, on the log and Redis that the seeded simulation uses."""

    def __init__(self, first_settings, partitions):
        self.first_settings = first_settings
        name, shards = first_settings.project.name, first_settings.project.shards
        self.broker, self.server = Broker(random.Random(0), partitions, shards), Server()
        self.log = MemoryLog(self.broker)
        self.stores = [RedisStore(Client(self.server), name, shard) for shard in range(shards)]

    @classmethod
    def of(cls, archive, redis):
        stack = cls(archive.first_settings, len(archive.topics["outcomes"]))
        if archive.topic_ids:
            stack.broker.id_of = archive.topic_ids.get
        for topic, partitions in archive.topics.items():
            for partition, rows in zip(stack.broker.topics[topic], partitions, strict=True):
                partition.entries = [
                    Entry(ms, value, Transaction(not aborted)) for ms, value, aborted in rows
                ]
        stack.server.restore({key.encode(): fields for key, fields in redis.items()})
        return stack

    @property
    def experiment(self):
        return self.first_settings.project.only_experiment()

    def published(self):
        topics = self.broker.topics
        return {topic: [r.value for each in topics[topic] for r in each.committed()] for topic in OUTPUTS}

    def send(self, records):
        for topic, partition, timestamp_ms, value in records:
            self.broker.now_ms = timestamp_ms
            self.broker.append(topic, partition, value)

    def work(self):
        """Takes every shard, and runs until nothing more is written."""
        broker, quiet, written = self.broker, 0, None
        runners = [
            Runner(self.log, store, self.first_settings, shard, self, lambda: broker.now_ms / 1000)
            for shard, store in enumerate(self.stores)
        ]
        runs = [runner.run() for runner in runners]
        while quiet < _QUIET_TURNS or not all(runner.gauges for runner in runners):
            broker.now_ms += 100
            for run in runs:
                next(run)
            while broker.ending:
                broker.write_marker()
            quiet = quiet + 1 if written == (written := (broker.appended, len(self.server.history))) else 0
        for run in runs:
            run.close()

    def submit(self, call, *arguments):
        future = Future()
        future.set_result(call(*arguments))
        return future
