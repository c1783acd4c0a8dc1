"""Kafka in memory: transactions, markers, fencing, expiry, and reads of any size."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.ports import TopicInfo
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.journal import Snapshotted
from stream_rita.core.formats.packing import pack
from stream_rita.core.records import Record, Records


@dataclass(eq=False)
class Transaction:
    committed: bool | None = None  # None while it is open.
    partitions: list = field(default_factory=list)  # Those that still lack its marker.


class Entry(NamedTuple):
    timestamp_ms: int
    value: bytes | None  # None for a marker.
    transaction: Transaction | None
    stamped: bool = True


class Partition:
    """It keeps the entries before `start` for the checkers. No reader gets them."""

    def __init__(self, number):
        self.number, self.entries, self.start = number, [], 0
        self.unmarked = {}  # The first offset of each transaction that has no marker here yet.

    @property
    def stable_end(self):
        return min(self.unmarked.values(), default=len(self.entries))

    def committed(self, start=0, end=None):
        return [
            Record(self.number, offset, entry.timestamp_ms, entry.value, entry.stamped)
            for offset, entry in enumerate(self.entries[start:end], start)
            if entry.value is not None and (entry.transaction is None or entry.transaction.committed)
        ]

    def first_since(self, time_ms):
        offsets = range(self.start, self.stable_end)
        return next((at for at in offsets if self.entries[at].timestamp_ms >= time_ms), self.stable_end)


class Broker:
    def __init__(self, rng, partitions, shards):
        self.rng, self.now_ms, self.appended = rng, 1_700_000_000_000, 0
        counts = dict.fromkeys(("control", "periods", "rejected"), 1)
        counts |= {
            "outcomes": partitions,
            "decisions": partitions,
            "journal": shards,
            "snapshots": shards,
            "history": shards,
        }
        self.topics = {topic: list(map(Partition, range(count))) for topic, count in counts.items()}
        self.writers = {}  # The one that may write, by shard.
        self.ending = []  # Transactions whose outcome is decided, with markers still to write.
        self.deleted = defaultdict(list)  # The partitions of each earlier topic of a name.
        self.trims = []  # Each one's topic and partition, new start, and last stable offset at the time.

    def recreate(self, topic):
        """A transaction that was writing to it fails."""
        partitions = self.topics[topic]
        self.deleted[topic].append(partitions)
        self.topics[topic] = list(map(Partition, range(len(partitions))))
        for writer in self.writers.values():
            if writer.is_writing_to(topic, partitions):
                self.complete(writer.transaction)
                writer.transaction = Transaction(committed=False)

    def id_of(self, topic):
        return topic + "'" * len(self.deleted[topic])

    def add_partitions(self, topic, count):
        partitions = self.topics[topic]
        partitions += map(Partition, range(len(partitions), len(partitions) + count))

    def append(self, topic, number, value, transaction=None, dated_ms=None):
        """`dated_ms` is the producer's timestamp, for a topic that keeps it."""
        partition = self.topics[topic][number]
        if transaction and transaction not in partition.unmarked:
            partition.unmarked[transaction] = len(partition.entries)
            transaction.partitions.append(partition)
        partition.entries.append(Entry(dated_ms or self.now_ms, value, transaction, dated_ms is None))
        self.appended += 1
        return len(partition.entries) - 1

    def end(self, transaction, committed):
        if transaction.committed is None:
            transaction.committed = committed
            self.ending += [transaction] * len(transaction.partitions)

    def write_marker(self, transaction=None):
        """Makes one ended transaction readable in one partition."""
        transaction = transaction or self.rng.choice(self.ending)
        self.ending.remove(transaction)
        partition = transaction.partitions.pop(self.rng.randrange(len(transaction.partitions)))
        partition.entries.append(Entry(self.now_ms, None, transaction))
        del partition.unmarked[transaction]

    def complete(self, transaction):
        """Aborts it if it is open, and writes its markers."""
        self.end(transaction, False)
        while transaction.partitions:
            self.write_marker(transaction)


class MemoryLog:
    """One process's `Log`. `effect` runs before each call that leaves the process, and may raise or pause."""

    def __init__(self, broker, effect=lambda name: None):
        self.broker, self.effect = broker, effect

    def describe(self):
        self.effect("log")
        broker = self.broker
        return {topic: TopicInfo(broker.id_of(topic), len(each)) for topic, each in broker.topics.items()}

    def starts(self, topic, partitions):
        self.effect("log")
        return {number: self.broker.topics[topic][number].start for number in partitions}

    def stable_ends(self, topic, partitions):
        self.effect("log")
        return {number: self.broker.topics[topic][number].stable_end for number in partitions}

    def offsets_at(self, topic, partitions, time_ms):
        return {number: self.broker.topics[topic][number].first_since(time_ms) for number in partitions}

    def trim(self, topic, partition, offset):
        trimmed = self.broker.topics[topic][partition]
        self.effect("trim")
        if offset > len(trimmed.entries):
            raise Unavailable("The offset is out of range.")
        self.broker.trims.append((topic, trimmed, offset, trimmed.stable_end))
        trimmed.start = max(trimmed.start, offset)

    def ends(self, topic, partitions):
        self.effect("log")
        return {number: len(self.broker.topics[topic][number].entries) for number in partitions}

    def reader(self, topic):
        return MemoryReader(self, topic)

    def writer(self, shard):
        self.effect("log")
        if last := self.broker.writers.get(shard):
            self.broker.complete(last.transaction)
        self.broker.writers[shard] = writer = MemoryWriter(self, shard)
        return writer


class MemoryReader:
    def __init__(self, log, topic):
        self._log, self._partitions, self._rng = log, log.broker.topics[topic], log.broker.rng
        self._topic, self._positions, self._paused = topic, {}, set()
        self._speeds = {}  # How often a read brings anything from each partition.

    def follow(self, partition, offset):
        self._positions[partition], self._speeds[partition] = offset, self._rng.choice([0.2, 0.7, 1, 1])

    def read(self, timeout_s):
        self._log.effect("log")
        if self._partitions is not self._log.broker.topics[self._topic]:
            raise Unavailable("The topic was deleted.")
        arrived = {}
        for number, start in self._positions.items():
            partition = self._partitions[number]
            if not partition.start <= start <= len(partition.entries):
                raise Unavailable("The offset is out of range.")
            end = partition.stable_end
            if end > start and number not in self._paused and self._rng.random() < self._speeds[number]:
                self._positions[number] = end = min(end, start + self._rng.choice([1, 3, 10, 1000]))
                if records := partition.committed(start, end):
                    arrived[number] = Records.of(records)
        return arrived

    def positions(self):
        return self._positions.copy()

    def pause(self, partition, paused):
        (self._paused.add if paused else self._paused.discard)(partition)

    def close(self):
        pass


class MemoryWriter:
    def __init__(self, log, shard):
        self.log, self._broker, self._shard = log, log.broker, shard
        self.transaction = Transaction()
        self._queued = defaultdict(list)

    def publish(self, topic, messages):
        count = len(self._broker.topics[topic])
        for key, value in zip(*messages, strict=True):
            self._queued[topic, shard_of(key or "", count)].append(value)
        self._send([place for place in self._queued if self._broker.rng.random() < 0.5])

    def append(self, topic, values):
        self._queued[topic, self._shard] += values
        self._send([place for place in self._queued if self._broker.rng.random() < 0.5])

    def is_writing_to(self, topic, partitions):
        is_open = self.transaction.committed is None
        sent = is_open and any(partition in partitions for partition in self.transaction.partitions)
        return sent or any(queued == topic for queued, _ in self._queued)

    def commit(self, journal):
        of = "snapshot " if journal == [pack(Snapshotted())] else ""
        self._queued["journal", self._shard] += journal
        self._send(list(self._queued))
        journal_partition = self._broker.topics["journal"][self._shard]
        end = len(journal_partition.entries) + 1
        self._request(f"{of}commit")
        self._broker.end(self.transaction, True)
        self.log.effect(f"{of}committed")
        # Kafka's writer returns only once the offset that it gives exists. Other markers may still be due.
        while self.transaction in journal_partition.unmarked:
            self._broker.write_marker(self.transaction)
        return end

    def note_progress(self, offsets):
        pass

    def close(self):
        if self._broker.rng.random() < 0.5:  # The abort is only an attempt.
            self._broker.end(self.transaction, False)

    def _send(self, places):
        self._broker.rng.shuffle(places)
        for place in places:
            self._request("snapshot" if place[0] == "snapshots" else "log")
            if self.transaction.committed:  # A transaction begins only when the last has all its markers.
                self._broker.complete(self.transaction)
                self.transaction = Transaction()
            for value in self._queued.pop(place):
                self._broker.append(*place, value, self.transaction)

    def _request(self, name):
        self.log.effect(name)
        if self._broker.writers[self._shard] is not self or self.transaction.committed is False:
            raise Unavailable("This producer is fenced.")
