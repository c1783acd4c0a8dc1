"""How a relay commits its output together with its place in the source topic, even if Kafka skips a marker.

Offsets inside a transaction can hang where no client can read them, so they stay outside. The relay stores
the transaction's manifest in the metadata of its old offsets. Kafka refuses that from a member that the group
has evicted, which fences a former owner. Once the manifest is stored, the transaction must be published in
full. The new offsets are committed when its records are readable.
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
from stream_rita.backends.kafka.relay_position import GROUP, Bookmark
from stream_rita.backends.kafka.topic_definitions import BOOKMARKS

# A transaction is open only while its records are written, so a relay that holds one up this long has failed.
ABANDONED_AFTER_S = 8.0
_DEFAULTS = {"transaction.timeout.ms": 20_000, "linger.ms": 5}
_TOPICS = ("outcomes", "rejected", BOOKMARKS)


class Pending(msgspec.Struct):
    """A transaction that must be published, and the bookmark that its source partition has then reached."""

    manifest: Manifest
    bookmark: Bookmark

    def pack(self) -> str:
        """Compressed, because brokers allow an offset only 4,096 bytes of metadata by default."""
        return base64.b85encode(zlib.compress(msgspec.json.encode(self))).decode()

    @classmethod
    def of(cls, place: TopicPartition) -> "Pending | None":
        _, _, packed = (place.metadata or "").partition("\n")
        return msgspec.json.decode(zlib.decompress(base64.b85decode(packed)), type=cls) if packed else None


class _Clearing(Publisher):
    """A publisher that ends the transactions which failed relays left in its way."""

    def __init__(self, log: KafkaLog, name: str) -> None:
        super().__init__(log, name, _TOPICS, _DEFAULTS)

    def on_blocked(self, holders: Holders, seconds: float) -> None:
        """Aborting is safe: if a transaction has a manifest, its partitions' next owner completes it."""
        if seconds < ABANDONED_AFTER_S:
            return
        for name in {self.writer_of(record) for _, record in holders}:
            if name and name.startswith(f"{GROUP}-"):
                with closing(_Clearing(self.log, name)) as owner:
                    owner.abort_hanging([held for held in holders if self.writer_of(held[1]) == name])


class RelayPublisher(_Clearing):
    """Holds a relay's transactions, and the group member through which it commits its offsets."""

    def __init__(self, log: KafkaLog, member: Consumer) -> None:
        self._member = member
        # Each start takes a new name, so that a repair under an old one meets no later transaction.
        super().__init__(log, f"{GROUP}-{uuid.uuid4().hex[:12]}")

    def take_over(self, topic: str, share: Iterable[int]) -> None:
        """Finishes the transactions that these partitions' last owners left. Call it before reading."""
        asked, doing = [TopicPartition(topic, p) for p in share], "asking how far the relay has read"
        with kafka_errors(doing):
            places = _answered(self._member.committed(asked, PATIENCE_S), doing) if asked else []
        if pending := list(filter(None, map(Pending.of, places))):
            for manifest in {each.manifest.writer: each.manifest for each in pending}.values():
                with closing(_Clearing(self.log, manifest.writer)) as owner:
                    owner.settle()
                    owner.complete(manifest)
            self._save([each.bookmark.as_group_offset() for each in pending])
        self.settle()

    @property
    def outcome_partitions(self) -> int:
        """How many `.outcomes` had at the last commit or take-over."""
        return self._counts["outcomes"]

    def commit_batch(self, before: dict[int, Bookmark], after: list[Bookmark]) -> None:
        """Publishes what was written, which came from between these bookmarks."""
        manifest = self.manifest()
        self._save([before[each.partition].as_group_offset(Pending(manifest, each).pack()) for each in after])
        self.commit()
        self._save([bookmark.as_group_offset() for bookmark in after])

    def commit_position(self, bookmarks: list[Bookmark]) -> None:
        """For a transaction that holds nothing but bookmarks, which the next owner would write again."""
        self._save([bookmark.as_group_offset() for bookmark in bookmarks])
        self.commit()

    def _save(self, places: list[TopicPartition]) -> None:
        with kafka_errors(doing := "noting how far the relay has read"):
            _answered(self._member.commit(offsets=places, asynchronous=False), doing)


def _answered(places: list[TopicPartition], doing: str) -> list[TopicPartition]:
    """The driver raises only if every partition failed."""
    if error := next(filter(None, (at.error for at in places)), None):
        raise failure(error, doing)
    return places
