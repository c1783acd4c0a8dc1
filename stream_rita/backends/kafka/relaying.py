"""How a relay commits a batch together with its place in the source topic, even if Kafka skips a marker.

Offsets inside a transaction can hang where no client can read them, so they stay outside. The relay stores
the batch's manifest in the metadata of its old offsets, which Kafka refuses from an evicted group member.
From then on the batch must be published in full. The new offsets are committed once it is readable.
"""

import base64
import uuid
import zlib
from collections.abc import Iterable
from contextlib import closing

import msgspec
from confluent_kafka import Consumer, TopicPartition

from stream_rita.backends.kafka.clients import failure, kafka_errors
from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.backends.kafka.producing import PATIENCE_S
from stream_rita.backends.kafka.publishing import Holders, Manifest, Publisher

# A transaction is open only while a batch is written, so a relay that holds one up this long has failed.
ABANDONED_AFTER_S = 8.0
_DEFAULTS = {"transaction.timeout.ms": 20_000, "linger.ms": 5}
_PREFIX = "relay-"
_PENDING = "rita-pending:"


class Pending(msgspec.Struct):
    """A batch that must be published, and the offset that its source partition has then reached."""

    manifest: Manifest
    offset: int

    def pack(self) -> str:
        """Compressed, because brokers allow an offset only 4,096 bytes of metadata by default."""
        return _PENDING + base64.b85encode(zlib.compress(msgspec.json.encode(self))).decode()

    @classmethod
    def unpack(cls, metadata: str | None) -> "Pending | None":
        if not metadata or not metadata.startswith(_PENDING):
            return None
        return msgspec.json.decode(zlib.decompress(base64.b85decode(metadata[len(_PENDING) :])), type=cls)


class _Clearing(Publisher):
    """A publisher that ends the transactions which failed relays left in its way."""

    def __init__(self, log: KafkaLog, name: str, topics: Iterable[str]) -> None:
        super().__init__(log, name, topics, _DEFAULTS)

    def on_blocked(self, holders: Holders, seconds: float) -> None:
        """Aborting is always safe: if the batch has a manifest, its partitions' next owner completes it."""
        if seconds < ABANDONED_AFTER_S:
            return
        for name in {self.writer_of(record) for _, record in holders}:
            if name and name.startswith(_PREFIX):
                with closing(_Clearing(self.log, name, self._topics)) as owner:
                    owner.abort_hanging([held for held in holders if self.writer_of(held[1]) == name])


class RelayPublisher(_Clearing):
    """Holds a relay's transactions, and the group member through which it commits its offsets."""

    def __init__(self, log: KafkaLog, topics: Iterable[str], member: Consumer, source: str) -> None:
        self._member, self._source = member, source
        # Never used again after a failure, so that a repair under this name meets no later transaction.
        super().__init__(log, _PREFIX + uuid.uuid4().hex[:12], topics)

    def take_over(self, share: Iterable[int]) -> None:
        """Finishes the batches that these source partitions' last owners left. Call it before reading."""
        with kafka_errors("asking how far the relay has read"):
            places = self._member.committed([TopicPartition(self._source, p) for p in share], PATIENCE_S)
        if error := next(filter(None, (at.error for at in places)), None):
            raise failure(error, "asking how far the relay has read")
        batches = {at.partition: batch for at in places if (batch := Pending.unpack(at.metadata))}
        for manifest in {batch.manifest.writer: batch.manifest for batch in batches.values()}.values():
            with closing(_Clearing(self.log, manifest.writer, self._topics)) as owner:
                owner.settle()
                owner.complete(manifest)
        self._save({partition: batch.offset for partition, batch in batches.items()}, {})
        self.settle()

    def commit_batch(self, read_from: dict[int, int], read_to: dict[int, int]) -> None:
        """Publishes what was written, which came from between these offsets of the source topic."""
        manifest = self.manifest()
        if manifest.spans:
            notes = {partition: Pending(manifest, offset).pack() for partition, offset in read_to.items()}
            self._save({partition: read_from[partition] for partition in read_to}, notes)
            self.commit()
        self._save(read_to, {})

    def _save(self, offsets: dict[int, int], notes: dict[int, str]) -> None:
        places = [TopicPartition(self._source, p, offset, notes.get(p, "")) for p, offset in offsets.items()]
        if places:
            with kafka_errors("noting how far the relay has read"):
                answers = self._member.commit(offsets=places, asynchronous=False)
            if error := next(filter(None, (at.error for at in answers)), None):
                raise failure(error, "noting how far the relay has read")
