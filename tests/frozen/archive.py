"""A stored experiment as a file, and the means to run workers on it."""

import gzip
import random
from concurrent.futures import Future
from pathlib import Path

import msgspec

from stream_rita.backends.redis.store import RedisStore
from stream_rita.core.settings import Experiment
from stream_rita.worker.runner import Runner
from tests.simulated.log import Broker, Entry, MemoryLog, Transaction
from tests.simulated.store import Client, Server
from tests.support.driver import first_settings

FOLDER = Path(__file__).parent
OUTPUTS = ("decisions", "periods", "rejected")
_QUIET_TURNS = 200  # Of a tenth of a second, so longer than any of the runner's timers.

Keys = dict[str, dict[bytes, bytes]]  # Redis hashes.
Row = tuple[int, bytes | None, bool]  # Timestamp, value (None for a marker), and whether it was aborted.


class Archive(msgspec.Struct):
    settings: dict
    topics: dict[str, list[list[Row]]]  # By partition and offset.
    redis: Keys
    older_redis: Keys
    # The input that comes next: topic, partition, timestamp, value.
    sequel: list[tuple[str, int, int, bytes]]
    published: dict[str, list[bytes]]  # All the output, once the sequel is in.

    @classmethod
    def read(cls, path):
        return msgspec.msgpack.decode(gzip.decompress(path.read_bytes()), type=cls)

    def write(self, path):
        with path.open("xb") as file:
            file.write(gzip.compress(msgspec.msgpack.encode(self), mtime=0))


class Stack:
    """The production runner and store, on the log and Redis that the seeded simulation uses."""

    def __init__(self, settings, partitions):
        self.experiment = Experiment(**settings)
        self.broker, self.server = Broker(random.Random(0), partitions, self.experiment.shards), Server()
        self.log, shards = MemoryLog(self.broker), range(self.experiment.shards)
        self.stores = [RedisStore(Client(self.server), self.experiment.name, shard) for shard in shards]

    @classmethod
    def of(cls, archive, redis):
        stack = cls(archive.settings, len(archive.topics["outcomes"]))
        for topic, partitions in archive.topics.items():
            for partition, rows in zip(stack.broker.topics[topic], partitions, strict=True):
                partition.entries = [
                    Entry(ms, value, Transaction(not aborted)) for ms, value, aborted in rows
                ]
        stack.server.restore({key.encode(): fields for key, fields in redis.items()})
        return stack

    def topics(self):
        def row(entry):
            return (
                entry.timestamp_ms,
                entry.value,
                bool(entry.transaction and not entry.transaction.committed),
            )

        topics = self.broker.topics.items()
        return {topic: [list(map(row, each.entries)) for each in partitions] for topic, partitions in topics}

    def redis(self):
        return {key.decode(): fields for key, fields in self.server.keys.items()}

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
            Runner(
                self.log, store, first_settings(self.experiment), shard, self, lambda: broker.now_ms / 1000
            )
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
