"""A shard's `Writer` on Kafka. Each transaction's manifest is a header on its last journal entry."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, get_args

import msgspec
from confluent_kafka import KafkaException, Message, TopicPartition, murmur2

from stream_rita.backends.kafka.inspecting import headers_of, place_of, scan
from stream_rita.backends.kafka.producing import QUEUE
from stream_rita.backends.kafka.publishing import MANIFEST_HEADER, WRITER_HEADER, Manifest, Publisher
from stream_rita.core.formats.outputs import Messages
from stream_rita.core.records import Topic

if TYPE_CHECKING:
    from stream_rita.backends.kafka.log import KafkaLog

# A period's decisions go in one transaction, which must end within this. Brokers allow up to 15 minutes.
TRANSACTION_TIMEOUT_MS = 600_000
_WRITTEN = [topic for topic in get_args(Topic) if topic not in ("outcomes", "control")]


class JournalPublisher(Publisher):
    """A publisher that keeps its manifests in one partition of the journal."""

    def __init__(self, log: "KafkaLog", name: str, partition: int) -> None:
        self._partition = partition
        super().__init__(log, name, _WRITTEN, {**QUEUE, "transaction.timeout.ms": TRANSACTION_TIMEOUT_MS})

    def finish_last(self) -> None:
        """Returns once the last transaction under this name is readable in full, or not at all."""
        self.settle()
        if manifest := self.last_manifest():
            self.complete(manifest)

    def commit_with(self, journal: list[bytes]) -> int:
        """Commits what was written together with these entries, and returns the journal's next offset."""
        for entry in journal[:-1]:
            self.write("journal", entry, partition=self._partition)
        manifest = {MANIFEST_HEADER: msgspec.json.encode(self.manifest())}
        self.write("journal", journal[-1], manifest, partition=self._partition)
        return self.commit().spans["journal"][self._partition][1] + 1  # The commit marker takes an offset.

    def last_manifest(self) -> Manifest | None:
        """The journal's newest manifest, even if aborted, extended to cover the entry that carries it."""
        for offset, headers in self._journal_backwards():
            if headers.get(WRITER_HEADER) != self.name.encode():
                break
            if MANIFEST_HEADER in headers:
                manifest = msgspec.json.decode(headers[MANIFEST_HEADER], type=Manifest)
                spans = manifest.spans.setdefault("journal", {})
                first, _ = spans.get(self._partition, (offset, offset))
                spans[self._partition] = first, offset + 1
                return manifest
        return None

    def _journal_backwards(self) -> Iterator[tuple[int, dict[str, bytes]]]:
        """The offset and headers of each entry, committed or not."""
        p, length = self._partition, 4
        start, stop = self.log.starts("journal", [p])[p], self.log.ends("journal", [p])[p]
        while stop > start:
            records = scan(self.log, "journal", {p: (stop - length, stop)})
            yield from reversed([(place_of(record)[1], headers_of(record)) for record in records])
            stop, length = stop - length, 4 * length


class ShardPublisher(JournalPublisher):
    """Knows which partitions a shard writes to, and which records there are its own."""

    def __init__(self, log: "KafkaLog", shard: int) -> None:
        self._shard, self._shards = shard, log.clients.shards
        super().__init__(log, f"shard-{shard}", shard)

    def partitions(self, topic: str, count: int) -> Iterable[int]:
        match topic:
            case "decisions" if count % self._shards == 0:
                return range(self._shard, count, self._shards)
            case "decisions" | "rejected":
                return range(count)
            case "periods":
                return range(count if self._shard == 0 else 0)
            case _:  # The others have a partition for each shard.
                return range(count)[self._shard : self._shard + 1]

    def signature(self, topic: str) -> dict[str, bytes]:
        """A decision's key already tells its shard, and a header on each would slow every close."""
        return {} if topic == "decisions" else super().signature(topic)

    def writer_of(self, record: Message) -> str | None:
        if (signed := super().writer_of(record)) or record.topic() != self.log.clients.topic("decisions"):
            return signed
        if self._follows_earlier_release:  # It left no manifest, so nothing proves its outcome.
            return None
        return f"shard-{murmur2(record.key() or b'', self._shards)}"

    def commit_with(self, journal: list[bytes]) -> int:
        self._follows_earlier_release = False
        return super().commit_with(journal)

    @cached_property
    def _follows_earlier_release(self) -> bool:
        return any(WRITER_HEADER not in headers for _, headers in islice(self._journal_backwards(), 1))


class ShardOutput:
    """Writes one shard's records into a publisher's open transaction."""

    def __init__(self, publisher: JournalPublisher, shard: int) -> None:
        self._publisher, self._shard = publisher, shard

    def publish(self, topic: Topic, messages: Messages) -> None:
        self._publisher.write_all(topic, *messages)

    def append(self, topic: Topic, values: Iterable[bytes]) -> None:
        for value in values:
            self._publisher.write(topic, value, partition=self._shard)


class KafkaWriter(ShardOutput):
    """Holds a shard's publisher, and a consumer that reports its progress."""

    def __init__(self, log: "KafkaLog", shard: int) -> None:
        super().__init__(ShardPublisher(log, shard), shard)
        self._clients = log.clients
        with ExitStack() as on_failure:
            on_failure.callback(self._publisher.close)
            self._publisher.finish_last()
            on_failure.pop_all()
        self._progress = log.clients.consumer("progress")

    def commit(self, journal: list[bytes]) -> int:
        return self._publisher.commit_with(journal)

    def note_progress(self, offsets: dict[int, int]) -> None:
        topic = self._clients.topic("outcomes")
        with suppress(KafkaException):
            self._progress.commit(offsets=[TopicPartition(topic, *at) for at in offsets.items()])
            self._progress.poll(0)

    def close(self) -> None:
        self._publisher.close()
        self._progress.close()
