"""Transactions that take effect on every partition or on none, even if Kafka skips a marker.

A skipped commit or abort marker leaves records hanging, and the producer's next marker settles them its own
way. Three rules make that harmless. docs/kafka.md says when Kafka skips a marker, and what the rules cost.

1. Before it commits, a writer stores a manifest of the transaction. One that has a manifest must be
   published in full, whatever Kafka decided. One that has none was never committed.
2. A writer begins no transaction until all of its last one is readable, so only the last can be in doubt.
3. A writer that starts aborts whatever hangs under its name. Then it copies the unreadable records of the
   last manifest. It cannot commit them where they are, because that takes a record that consumers would see.
"""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec
import structlog
from confluent_kafka import Message

from stream_rita.backends.kafka.inspecting import Spans, headers_of, scan
from stream_rita.backends.kafka.producing import TransactionalProducer
from stream_rita.core.errors import Unavailable

if TYPE_CHECKING:
    from stream_rita.backends.kafka.log import KafkaLog
    from stream_rita.backends.kafka.offsets import Place

WRITER_HEADER, MANIFEST_HEADER = "rita-writer", "rita-manifest"
HANGS_AFTER_S = 3.0  # A marker takes milliseconds. One that is merely late costs a needless repair.
ABORT_ATTEMPTS = 3
BLOCKED_AFTER_S = 60.0  # How long to wait for another writer before saying what to do about it.
# Nobody aborts a writer's records until twice this long after fencing it. So if they stop being open within
# this long of a commit, it was the commit that ended them, and there is no need to read them back.
TRUSTED_FOR_S = 1.0
_REPAIR_FOLLOWS = "It will be repaired before anything else is published."

Offsets = dict[str, dict[int, int]]
Holders = list[tuple[str, Message]]  # The first record of each open transaction, with its topic.
logger = structlog.get_logger()


class Manifest(msgspec.Struct):
    """Where a transaction's records are. Other writers' records may lie among them."""

    writer: str
    spans: dict[str, Spans]


class Publisher:
    """Holds a transactional producer, and the spans that its open transaction has written.

    Call `settle` first. After an error, only `close` is safe.
    """

    def __init__(self, log: "KafkaLog", name: str, topics: Iterable[str], defaults: dict[str, Any]) -> None:
        self.log, self.name, self._topics = log, name, tuple(topics)
        self._producer = TransactionalProducer(log.clients, name, self._topics, defaults)
        self._fenced_s = time.monotonic()
        self._counts: dict[str, int] = {}  # How many partitions each topic had when last asked.
        self._starts: Offsets = {}  # The high watermarks before the transaction's first write to each topic.
        self._spans: dict[str, Spans] = {}
        self._unmeasured: set[str] = set()  # Topics that were written to since `_spans` was updated.

    # What differs between a shard and a relay

    def partitions(self, topic: str, count: int) -> Iterable[int]:
        """The partitions that this writer can write to, of a topic that has `count`."""
        return range(count)

    def signature(self, topic: str) -> dict[str, bytes]:
        """The headers by which `writer_of` knows this writer's records."""
        return {WRITER_HEADER: self.name.encode()}

    def writer_of(self, record: Message) -> str | None:
        return headers_of(record).get(WRITER_HEADER, b"").decode(errors="replace") or None

    def on_blocked(self, holders: Holders, seconds: float) -> None:
        """Called while other writers' open transactions, which begin with these records, hold this one up."""

    # Writing

    def write_all(self, topic: str, keys: Iterable[Any], values: Iterable[bytes]) -> None:
        self._note_start(topic)
        options = {"headers": signature} if (signature := self.signature(topic)) else {}
        self._producer.write_all(topic, keys, values, **options)

    def write(
        self, topic: str, value: bytes, headers: dict[str, bytes] | None = None, **options: Any
    ) -> None:
        """Writes one record, with options of `Producer.produce` such as `key` or `partition`."""
        self._note_start(topic)
        self._producer.write(topic, value, headers=self.signature(topic) | (headers or {}), **options)

    def flush(self) -> None:
        self._producer.flush()

    def manifest(self) -> Manifest:
        """Waits until the brokers hold all that was written, and says where it is."""
        self.flush()
        for topic, ends in self._ends(self._unmeasured).items():
            starts = self._starts[topic]
            self._spans[topic] = {
                p: (starts.get(p, 0), end) for p, end in ends.items() if end > starts.get(p, 0)
            }
        self._unmeasured.clear()
        return Manifest(self.name, self._spans.copy())

    def commit(self) -> Manifest:
        """Returns once every record is readable, at the offsets that it was written to."""
        manifest, began_s = self.manifest(), time.monotonic()
        self._producer.commit()
        self._starts, self._spans = {}, {}
        ends = {topic: {p: span[1] for p, span in spans.items()} for topic, spans in manifest.spans.items()}
        if hanging := self._wait_until_settled(ends):
            raise Unavailable(
                f"Kafka acknowledged a commit, but left it hanging on {_places(hanging)}. {_REPAIR_FOLLOWS}"
            )
        if time.monotonic() > began_s + TRUSTED_FOR_S:
            self._read_back(manifest, ends)
        return manifest

    def close(self) -> None:
        self._producer.close()

    # Repairing

    def settle(self) -> None:
        """Aborts whatever hangs under this name. The marker of that abort can be skipped too."""
        attempts = 0
        while hanging := self._wait_until_settled(self._ends(self._topics)):
            if (attempts := attempts + 1) > ABORT_ATTEMPTS:
                raise Unavailable(
                    f"A transaction of {self.name} hangs on {_places(hanging)}, and aborting it has no "
                    "effect, as when Kafka has expired its transactional id. Abort it by hand, which loses "
                    f"nothing: {self._abort_command(hanging[0][1])}"
                )
            self.abort_hanging(hanging)

    def abort_hanging(self, hanging: Holders) -> None:
        """Kafka marks only partitions that a transaction wrote to, so this repeats one record on each."""
        logger.warning("Ending a hanging transaction.", writer=self.name, on=_places(hanging))
        time.sleep(max(0.0, self._fenced_s + 2 * TRUSTED_FOR_S - time.monotonic()))
        for topic, record in hanging:
            self._producer.write(topic, **_copy_of(record))
        self._producer.flush()
        self._producer.abort()

    def complete(self, manifest: Manifest) -> None:
        """Publishes what is unreadable of this writer's last transaction. Call it after `settle`.

        One marker settles all the copies on a partition, so a repair that is cut short can be run again.
        """
        copied = 0
        for topic, ends in self._ends(manifest.spans).items():
            spans = {p: span for p, span in manifest.spans[topic].items() if p in ends}
            for record in scan(self.log, topic, self._unreadable(topic, spans, ends), self._is_ours):
                self.write(topic, **_copy_of(record))
                copied += 1
        if copied:
            self.commit()
            logger.warning("Completed an interrupted transaction.", writer=self.name, records=copied)

    def _read_back(self, manifest: Manifest, ends: Offsets) -> None:
        """Raises if a successor or an operator aborted records of this transaction while they hung."""
        aborted = [
            (topic, record)
            for topic, spans in manifest.spans.items()
            for record in scan(
                self.log, topic, self._unreadable(topic, spans, ends[topic]), self._is_ours, first_only=True
            )
        ]
        if aborted:
            raise Unavailable(f"A committed transaction was aborted on {_places(aborted)}. {_REPAIR_FOLLOWS}")

    def _unreadable(self, topic: str, spans: Spans, ends: dict[int, int]) -> Spans:
        """The spans that have no committed record of ours between their start and `ends`."""
        searched = {p: (start, ends[p]) for p, (start, _) in spans.items()}
        found = scan(self.log, topic, searched, self._is_ours, committed_only=True, first_only=True)
        readable = {record.partition() for record in found}
        return {p: span for p, span in spans.items() if p not in readable}

    def _wait_until_settled(self, ends: Offsets) -> Holders:
        """Waits until no transaction is open below `ends`, or returns the first records of ours that hang."""
        held: Offsets = {}
        held_since_s, looks, pause_s = time.monotonic(), 0, 0.001
        while True:
            earlier, held = held, self._held_below(ends)
            if held != earlier:
                held_since_s, looks = time.monotonic(), 0
            if not held:
                return []
            if (held_s := time.monotonic() - held_since_s) > HANGS_AFTER_S * (looks + 1):
                looks += 1
                holders = [
                    (topic, record)
                    for topic, offsets in held.items()
                    for record in scan(self.log, topic, {p: (at, at + 1) for p, at in offsets.items()})
                ]
                if ours := [(topic, record) for topic, record in holders if self._is_ours(record)]:
                    return ours
                if held_s > BLOCKED_AFTER_S or not holders:
                    raise self._blocked(held, holders)
                if looks == 1:
                    logger.info("Waiting for another writer's transaction.", on=_places(holders))
                self.on_blocked(holders, held_s)
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 0.05)

    def _held_below(self, ends: Offsets) -> Offsets:
        """The last stable offsets that are below these ends. An open transaction begins at each."""
        held: Offsets = {}
        for topic, wanted in ends.items():
            for partition, stable in self._offsets(topic, wanted, "stable").items():
                if stable < wanted[partition]:
                    held.setdefault(topic, {})[partition] = stable
        return held

    def _blocked(self, held: Offsets, holders: Holders) -> Unavailable:
        if not holders:
            names = ", ".join(map(self.log.clients.topic, held))
            return Unavailable(f"Records that were just written to {names} are no longer there.")
        record = holders[0][1]
        if writer := self.writer_of(record):
            whose = f"It belongs to {writer}, and running `stream-rita {_command_of(writer)}` repairs it."
        else:
            whose = "It belongs to another program or an earlier release; see docs/kafka.md."
        return Unavailable(
            f"A transaction has been open on {_places(holders[:1])} for over {BLOCKED_AFTER_S:.0f} s. "
            f"{whose} If it outlasts the process that began it, run: {self._abort_command(record)}"
        )

    def _abort_command(self, first: Message) -> str:
        return (
            f"kafka-transactions.sh --bootstrap-server {self.log.clients.servers} abort "
            f"--topic {first.topic()} --partition {first.partition()} --start-offset {first.offset()}"
        )

    def _note_start(self, topic: str) -> None:
        if topic not in self._starts:
            self._starts[topic] = self._offsets(topic, range(self._counts.get(topic, 0)), "end")
        self._unmeasured.add(topic)

    def _ends(self, topics: Iterable[str]) -> Offsets:
        """The high watermarks of our partitions, in those of these topics that exist."""
        names, ends = {self.log.clients.topic(topic): topic for topic in topics}, {}
        for name, info in self.log.describe_named(names).items() if names else ():
            topic = names[name]
            self._counts[topic] = info.partitions
            ends[topic] = self._offsets(topic, self.partitions(topic, info.partitions), "end")
        return ends

    def _offsets(self, topic: str, partitions: Iterable[int], at: "Place") -> dict[int, int]:
        return self.log.offsets(self.log.clients.topic(topic), partitions, at)

    def _is_ours(self, record: Message) -> bool:
        return self.writer_of(record) == self.name


def _command_of(writer: str) -> str:
    """The command that runs a writer of this name."""
    if writer in ("restore", "relay-restore"):
        return "restore"
    return "relay" if writer.startswith("relay-") else "worker"


def _places(records: Holders) -> str:
    return ", ".join(f"{record.topic()} partition {record.partition()}" for _, record in records)


def _copy_of(record: Message) -> dict[str, Any]:
    """A manifest stays with the original, whose offset it depends on."""
    headers = {key: value for key, value in headers_of(record).items() if key != MANIFEST_HEADER}
    return {"value": record.value(), "key": record.key(), "partition": record.partition(), "headers": headers}
