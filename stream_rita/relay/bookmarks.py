"""Decides where to begin in a source topic for which the relay has no position."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
import structlog
from confluent_kafka import Message

from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.kafka.ranges import Offsets, read_range
from stream_rita.backends.kafka.relay_position import Bookmark, read_bookmarks
from stream_rita.backends.ports import TopicInfo

_HEADER = "rita-relay"
logger = structlog.get_logger()


class _OldPosition(msgspec.Struct):
    """Release 0.1 kept its position in this header, on the first outcome of each transaction."""

    topic: str
    topic_id: str
    offsets: Offsets


def first_bookmarks(
    log: KafkaLog, topic: str, found: TopicInfo, period_began_s: float, keep_alive: Callable[[], None]
) -> list[Bookmark]:
    """One for each partition. `keep_alive` is called often during a long search."""
    partitions = range(found.partitions)
    offsets = log.offsets(topic, partitions, "end")
    if read_bookmarks(log):
        logger.info("The mapping names a new topic. Starting where the open period began.", topic=topic)
        dated = log.offsets(topic, partitions, int(period_began_s * 1000))
        offsets |= {partition: offset for partition, offset in dated.items() if offset >= 0}
    elif (resumed := _from_headers(log, topic, found, keep_alive)) is not None:
        logger.warning("The group's offsets are gone. Resuming after the last outcomes relayed.")
        offsets = resumed
    else:
        logger.info("Starting at the end of the source topic.", topic=topic)
    return [Bookmark(topic, found.id, partition, offsets[partition]) for partition in partitions]


def _from_headers(
    log: KafkaLog, topic: str, found: TopicInfo, keep_alive: Callable[[], None]
) -> Offsets | None:
    offsets: Offsets | None = None
    for header in _headers(log, keep_alive):
        if header.topic == topic:
            offsets = offsets or dict.fromkeys(range(found.partitions), 0)
            for partition, offset in header.offsets.items():
                passed = Bookmark(topic, header.topic_id, partition, offset).next_offset(found)
                offsets[partition] = max(offsets.get(partition, 0), passed)
    return offsets


def _headers(log: KafkaLog, keep_alive: Callable[[], None]) -> Iterator[_OldPosition]:
    partitions = range(log.describe(["outcomes"])["outcomes"].partitions)
    starts, ends = log.starts("outcomes", partitions), log.ends("outcomes", partitions)
    for batch, messages in enumerate(read_range(log, log.clients.topic("outcomes"), starts, ends), 1):
        keep_alive()
        if batch % 250 == 0:
            logger.info("Searching the outcomes for a position that an earlier relay left.")
        for headers in filter(None, map(Message.headers, messages)):
            with suppress(ValueError):  # Apps write here too, with headers of their own.
                yield msgspec.json.decode(dict(headers).get(_HEADER) or b"", type=_OldPosition)
